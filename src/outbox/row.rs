//! Turns a row into a message. The stream, backfill, replay and `slot peek` all come through here.

use std::{
    borrow::Cow,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use bytes::Bytes;
use compact_str::{ToCompactString, format_compact};

use super::{
    Text,
    failure::{Failure, Report, Result},
    headers::{self, Header, Headers, is_short_text},
    lsn::Position,
    mapping::{CloudEvents, Field, Mapping},
    message::Message,
    receipt::{self, IdKind, RowKey},
    role::{Column, Kind, Role},
    template::{self, Part},
};

/// A body that is smaller, or the lesser part of its row, is copied, so that it does not keep a larger buffer alive.
const SHARED_BODY_BYTES: usize = 256 * 1024;

/// A row's values as Postgres renders them, in the order of the layout's columns.
pub type Values<'a> = [Option<&'a [u8]>];

/// When a row came to be, and by which path it is being sent.
#[derive(Clone, Copy, Default)]
pub struct Origin<'a> {
    pub position: Option<Position>,
    pub timestamp: i64,
    pub replay: Option<&'a str>,
    /// What the row's values are slices of, if a large body may share it.
    pub buffer: Option<&'a Bytes>,
}

#[derive(Clone, Debug)]
enum Source {
    Column(usize),
    Header(String),
}

/// A mapping bound to one shape of the table.
#[derive(Clone, Debug)]
pub struct Layout {
    columns: Vec<Column>,
    roles: [Option<usize>; Role::ALL.len()],
    exchange: Vec<Part<Source>>,
    routing_key: Vec<Part<Source>>,
    header_columns: Vec<(Source, Text)>,
    cloudevents: Option<CloudEvents>,
    table: Arc<str>,
}

impl Layout {
    pub fn new(mapping: &Mapping, columns: Vec<Column>) -> Result<Self> {
        let index = |name: &str| columns.iter().position(|column| column.name == name);
        let missing = |name: &str| {
            Failure::Unmappable(Report::new(
                format!("a row in the WAL has no column {name}, which messages are made from"),
                "put the column back, or name the one that the row has with --column; \
                 `outbox-cdc slot reset` sends the waiting rows from the table as it is now",
            ))
        };
        let mut roles = [None; Role::ALL.len()];
        for role in Role::ALL {
            roles[role as usize] = match mapping.roles.get(&role) {
                Some(column) if mapping.required.contains(&role) => {
                    Some(index(&column.name).ok_or_else(|| missing(&column.name))?)
                }
                Some(column) => index(&column.name),
                // A standard column that was added while the relay runs.
                None => index(role.standard_column()).filter(|_| role.is_found_by_name()),
            };
        }
        let source = |field: &Field| match field {
            Field::Role(role) => {
                roles[*role as usize].map(Source::Column).ok_or_else(|| missing(role.standard_column()))
            }
            Field::Column(name) => index(name).map(Source::Column).ok_or_else(|| missing(name)),
            Field::Header(key) => Ok(Source::Header(key.clone())),
        };
        let header_columns = mapping.header_columns.iter().map(|(field, name)| Ok((source(field)?, name.clone())));
        Ok(Self {
            exchange: template::bind(&mapping.exchange, source)?,
            routing_key: template::bind(&mapping.routing_key, source)?,
            header_columns: header_columns.collect::<Result<_>>()?,
            cloudevents: mapping.cloudevents.clone(),
            table: mapping.source.qualified.clone(),
            roles,
            columns,
        })
    }

    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// Never fails: what cannot be mapped becomes the message's defect, so that it can be named and held.
    pub fn message(&self, values: &Values, origin: Origin) -> Message {
        let row = Row { layout: self, values };
        let custom = row.role(Role::Headers).map(|json| headers::from_column(&json)).unwrap_or_default();
        let text = |role| row.role(role).map(Text::from);
        let mut message = Message {
            id: text(Role::Id).unwrap_or_default(),
            event_type: text(Role::EventType),
            aggregate_type: text(Role::AggregateType),
            aggregate_id: text(Role::AggregateId),
            row: row.key(),
            position: origin.position,
            timestamp: origin.timestamp,
            own_headers: Headers::with_capacity(6 + self.header_columns.len()),
            ..Message::default()
        };
        row.set_body(&mut message, origin.buffer);
        row.set_own_headers(&mut message, &custom, origin);
        row.set_properties(&mut message);
        if let Some(cloudevents) = &self.cloudevents {
            add_cloudevents(&mut message, cloudevents);
        }
        row.set_destination(&mut message, &custom);
        if message.id.is_empty() {
            message.defect = Some("its id is NULL or empty".into());
            message.id = origin.position.map_or_else(|| "(no id)".into(), |position| position.to_compact_string());
        }
        let from_column = message.correlation_id.take();
        message.set_custom_headers(custom);
        message.correlation_id = from_column.or(message.correlation_id);
        message
    }
}

struct Row<'a> {
    layout: &'a Layout,
    values: &'a Values<'a>,
}

impl Row<'_> {
    fn bytes(&self, index: usize) -> Option<&[u8]> {
        self.values.get(index).copied().flatten()
    }

    fn text(&self, index: usize) -> Option<Cow<'_, str>> {
        self.bytes(index).map(|bytes| str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::from))
    }

    fn role(&self, role: Role) -> Option<Cow<'_, str>> {
        self.text(self.layout.roles[role as usize]?)
    }

    fn key(&self) -> Option<RowKey> {
        let Layout { roles, columns, table, .. } = self.layout;
        let id_column = roles[Role::Id as usize]?;
        let id_kind = IdKind::of(columns[id_column].kind);
        let payload = roles[Role::Payload as usize].and_then(|index| self.bytes(index)).unwrap_or_default();
        let needs_checksum = id_kind.needs_checksum(roles[Role::CreatedAt as usize].is_some());
        Some(RowKey {
            table: table.clone(),
            id: self.text(id_column)?.into(),
            id_kind,
            created: self.role(Role::CreatedAt).map(Text::from),
            checksum: needs_checksum.then(|| receipt::checksum(payload)),
        })
    }

    fn typed(&self, index: usize) -> Option<Header> {
        let text = self.text(index)?;
        let typed = match self.layout.columns[index].kind {
            Kind::Integer | Kind::Decimal => Header::number(&text),
            Kind::Bool => Some(Header::Bool(text.starts_with('t'))),
            Kind::Json => Some(Header::from_json(&text)),
            _ => None,
        };
        Some(typed.unwrap_or_else(|| Header::Text(text.into())))
    }

    fn set_body(&self, message: &mut Message, buffer: Option<&Bytes>) {
        let Some(index) = self.layout.roles[Role::Payload as usize] else { return };
        let rendered = self.bytes(index).unwrap_or_default();
        let (content_type, raw) = match self.layout.columns[index].kind {
            Kind::Json => ("application/json", None),
            Kind::Bytes => {
                ("application/octet-stream", rendered.strip_prefix(b"\\x").and_then(|x| hex::decode(x).ok()))
            }
            _ => ("text/plain", None),
        };
        message.content_type = Some(Text::const_new(content_type));
        message.body = match (raw, buffer) {
            (Some(raw), _) => raw.into(),
            (None, Some(buffer)) if rendered.len() >= SHARED_BODY_BYTES.max(buffer.len() / 2) => {
                buffer.slice_ref(rendered)
            }
            _ => Bytes::copy_from_slice(rendered),
        };
    }

    fn set_own_headers(&self, message: &mut Message, custom: &Headers, origin: Origin) {
        let text = |value: &Option<Text>| value.clone().map(Header::Text);
        let version = |role: Role| self.typed(self.layout.roles[role as usize]?);
        let standard = [
            ("event_type", text(&message.event_type)),
            ("event_version", version(Role::EventVersion)),
            ("aggregate_type", text(&message.aggregate_type)),
            ("aggregate_id", text(&message.aggregate_id)),
            ("aggregate_version", version(Role::AggregateVersion)),
            ("outbox_position", origin.position.map(|position| Header::Text(position.to_compact_string()))),
            ("outbox_replay", origin.replay.map(|mark| Header::Text(mark.into()))),
        ];
        message
            .own_headers
            .extend(standard.into_iter().filter_map(|(name, value)| Some((Text::const_new(name), value?))));
        for (source, name) in &self.layout.header_columns {
            let value = match source {
                Source::Column(index) => self.typed(*index),
                Source::Header(key) => headers::find(custom, key).cloned(),
            };
            message.own_headers.extend(value.map(|value| (name.clone(), value)));
        }
    }

    /// A value that its property cannot hold travels as a header, so that the row is still delivered whole.
    fn set_properties(&self, message: &mut Message) {
        for role in [Role::ContentType, Role::CorrelationId, Role::ReplyTo, Role::Priority, Role::Expiration] {
            let Some(value) = self.role(role).filter(|value| !value.trim().is_empty()) else { continue };
            let short = || is_short_text(&value).then(|| Text::from(&*value));
            let fits = match role {
                Role::ContentType => short().map(|text| message.content_type = Some(text)),
                Role::CorrelationId => short().map(|text| message.correlation_id = Some(text)),
                Role::ReplyTo => short().map(|text| message.reply_to = Some(text)),
                Role::Priority => value.trim().parse().ok().map(|level| message.priority = Some(level)),
                _ => milliseconds(value.trim()).map(|span| message.expiration_ms = Some(span)),
            };
            if fits.is_none() {
                message.own_headers.push((format_compact!("outbox_{role}"), Header::Text(value.into())));
            }
        }
    }

    fn set_destination(&self, message: &mut Message, custom: &Headers) {
        let mut route = DefaultHasher::new();
        let exchange = self.render(&self.layout.exchange, custom, &mut route);
        let routing_key = self.render(&self.layout.routing_key, custom, &mut route);
        for (rendered, target) in [(exchange, &mut message.exchange), (routing_key, &mut message.routing_key)] {
            match rendered {
                Ok(text) => *target = text,
                Err(defect) => message.defect = Some(defect),
            }
        }
        message.exchange.hash(&mut route);
        message.route = route.finish();
    }

    fn render(
        &self,
        parts: &[Part<Source>],
        custom: &Headers,
        route: &mut impl Hasher,
    ) -> std::result::Result<Text, String> {
        let is_id =
            |index| [Role::Id, Role::AggregateId].iter().any(|role| self.layout.roles[*role as usize] == Some(index));
        let mut rendered = Text::default();
        for part in parts {
            match part {
                Part::Literal(text) => rendered.push_str(text),
                Part::Field(Source::Column(index)) => {
                    let name = &self.layout.columns[*index].name;
                    let value =
                        self.text(*index).ok_or_else(|| format!("its destination needs {name}, which is NULL"))?;
                    if !is_id(*index) {
                        value.hash(route);
                    }
                    rendered.push_str(&value);
                }
                Part::Field(Source::Header(key)) => {
                    let value = headers::find(custom, key).and_then(Header::to_text);
                    let value = value
                        .ok_or_else(|| format!("its destination needs the header {key}, which is missing or null"))?;
                    value.hash(route);
                    rendered.push_str(&value);
                }
            }
        }
        Ok(rendered)
    }
}

/// A count of milliseconds, or an `interval` as Postgres renders it.
fn milliseconds(text: &str) -> Option<u32> {
    text.parse().ok().or_else(|| {
        let span: jiff::Span = text.parse().ok()?;
        span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?.as_millis().try_into().ok()
    })
}

/// The attributes of a CloudEvent in binary mode. `datacontenttype` is the content type.
fn add_cloudevents(message: &mut Message, CloudEvents { prefix, source }: &CloudEvents) {
    let attributes = [
        ("specversion", Some("1.0".into())),
        ("id", Some(message.id.clone())),
        ("source", Some(source.clone())),
        ("type", message.event_type.clone()),
        ("subject", message.aggregate_id.clone().filter(|subject| !subject.is_empty())),
        ("time", Some(message.time().to_compact_string())),
    ];
    let present = attributes
        .into_iter()
        .filter_map(|(name, value)| Some((format_compact!("{prefix}{name}"), Header::Text(value?))));
    message.own_headers.extend(present);
    if message.event_type.as_ref().is_none_or(Text::is_empty) {
        message.defect = Some("a CloudEvent needs a type, and its event_type is NULL or empty".into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::outbox::{definition::Definition, mapping::tests::columns};

    fn message(routing_key: &str, values: [Option<&str>; 5]) -> Message {
        let columns = columns("id aggregate_id type headers payload");
        let definition = Definition { routing_key: routing_key.into(), ..Definition::standard("slot") };
        let layout =
            Layout::new(&Mapping::resolve(&definition, Default::default(), &columns).unwrap(), columns).unwrap();
        layout.message(&values.map(|value| value.map(str::as_bytes)), Origin::default())
    }

    #[test]
    fn a_route_leaves_out_ids_and_nothing_else() {
        let route = |aggregate, kind| {
            message("{type}.{aggregate_id}", [Some("1"), Some(aggregate), Some(kind), None, None]).route
        };
        assert_eq!(route("a", "paid"), route("b", "paid"));
        assert_ne!(route("a", "paid"), route("a", "sent"));
    }

    #[test]
    fn a_null_in_the_destination_is_a_defect_that_names_it() {
        assert!(message("{type}", [Some("1"), None, None, None, None]).defect.unwrap().contains("type"));
        let routed = |headers| message("{headers.region}", [Some("1"), None, None, Some(headers), None]);
        assert_eq!(routed(r#"{"Region": 7}"#).routing_key, "7");
        assert!(routed(r#"{"region": null}"#).defect.unwrap().contains("region"));
    }

    #[test]
    fn an_expiration_is_milliseconds_or_an_interval() {
        assert_eq!(
            ["1500", "00:01:00", "1 day", "-5", "soon"].map(milliseconds),
            [Some(1500), Some(60_000), Some(86_400_000), None, None]
        );
    }
}
