//! Turns a row into a message. The stream, backfill, replay and `slot peek` all come through here.

mod reading;
#[cfg(test)]
mod tests;

use std::{
    borrow::Cow,
    fmt,
    hash::{BuildHasher, Hash, Hasher},
};

use bytes::Bytes;
use compact_str::ToCompactString;

use self::reading::{Fault, Reading, Row, blame, without_nul};
pub use super::layout::Layout;
use super::{
    Text,
    headers::{self, DELAY, Header, Headers},
    json_path,
    lsn::Position,
    message::{Message, Part},
    property,
    receipt::{self, IdKind, KeyText, RowKey},
    role::{Kind, Role},
    schedule,
    value::{MISSING, NOT_JSON, NULL, Problem, Value},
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

impl Layout {
    /// Never fails: what cannot be mapped becomes the message's defect, so that it can be named and held.
    pub fn message(&self, values: &Values, origin: Origin) -> Message {
        let row = Row::new(self, values);
        let message = Message {
            row: key(&row),
            tenant: self.tenant.clone(),
            position: origin.position,
            timestamp: origin.timestamp,
            own_headers: Headers::with_capacity(6 + self.shape.headers.len()),
            ..Message::default()
        };
        let mut draft = Draft { row, origin, message };
        draft.set_names();
        draft.set_body();
        let custom = draft.custom_headers();
        draft.add_standard_headers();
        draft.add_given_headers();
        draft.set_properties();
        if let Some(cloudevents) = &self.shape.cloudevents {
            cloudevents.add_to(&mut draft.message);
        }
        draft.set_destination(&custom);
        draft.adopt_headers(custom);
        draft.set_schedule();
        draft.leave_out_if_skipped();
        draft.message
    }
}

/// A row whose id is NULL, or is not UTF-8, has no key.
fn key(row: &Row) -> Option<RowKey> {
    let layout = row.layout;
    let text = |role| str::from_utf8(row.rendered(role)?).ok().map(KeyText::from);
    let id_kind = IdKind::of(layout.columns[layout.index_of(Role::Id)?].kind);
    let needs_checksum = id_kind.needs_checksum(layout.index_of(Role::CreatedAt).is_some());
    Some(RowKey {
        table: layout.table.clone(),
        id: text(Role::Id)?,
        id_kind,
        created: text(Role::CreatedAt),
        checksum: needs_checksum.then(|| receipt::checksum(row.rendered(Role::Payload).unwrap_or_default())),
    })
}

/// A message in the making.
struct Draft<'a> {
    row: Row<'a>,
    origin: Origin<'a>,
    message: Message,
}

impl Draft<'_> {
    /// What was read, or else nothing, and a defect that names the field.
    fn or_defect<T: Default>(&mut self, part: Part, what: impl fmt::Display, reading: Reading<T>) -> T {
        reading.unwrap_or_else(|Fault { name, problem }| {
            self.message.add_defect(part, format!("its {what} needs {name}, which {problem}"));
            T::default()
        })
    }

    fn name(&mut self, role: Role) -> Option<Text> {
        let reading = self.row.role(role, |value| value.into_text()?.map(without_nul).transpose());
        self.or_defect(Part::Row, role, reading).map(Text::from)
    }

    fn set_names(&mut self) {
        self.message.id = self.name(Role::Id).unwrap_or_default();
        if self.message.id.is_empty() {
            self.message.add_defect(Part::Destination, "its id is NULL or empty".into());
            self.message.id = match (&self.message.row, self.origin.position) {
                (Some(key), _) if !key.id.trim().is_empty() => key.id.as_str().into(),
                (_, Some(position)) => position.to_compact_string(),
                _ => "(no id)".into(),
            };
        }
        self.message.event_type = self.name(Role::EventType);
        self.message.aggregate_type = self.name(Role::AggregateType);
        self.message.aggregate_id = self.name(Role::AggregateId);
    }

    fn set_body(&mut self) {
        let layout = self.row.layout;
        let is_computed = self.row.is_computed(Role::Payload);
        let mut kind = layout.index_of(Role::Payload).map_or(Kind::Text, |index| layout.columns[index].kind);
        let buffer = self.origin.buffer;
        let reading = self.row.role(Role::Payload, |value| {
            match value {
                Value::Null if is_computed => return Err(NULL),
                Value::Json(_) if is_computed => kind = Kind::Json,
                Value::Bytes(bytes) => {
                    kind = Kind::Bytes;
                    return Ok(bytes.into());
                }
                _ if is_computed => kind = Kind::Text,
                _ => {}
            }
            Ok(body(value.into_source()?.unwrap_or_default(), buffer))
        });
        let is_defective = reading.is_err();
        self.message.body = self.or_defect(Part::Payload, Role::Payload, reading);
        if is_defective {
            // Once the message is held, this may be the only copy from which an operator can correct it.
            self.message.body = Bytes::copy_from_slice(self.row.rendered(Role::Payload).unwrap_or_default());
        }
        self.message.content_type = Some(Text::const_new(match kind {
            Kind::Json => "application/json",
            Kind::Bytes => "application/octet-stream",
            _ => "text/plain",
        }));
    }

    fn custom_headers(&mut self) -> Headers {
        let reading = self.row.role(Role::Headers, |value| match value.into_source()? {
            Some(json) => headers::from_column(json_path::trim(&json)),
            None => Ok(Headers::new()),
        });
        self.or_defect(Part::Headers, "table of headers", reading)
    }

    fn add_version(&mut self, name: &'static str, role: Role) {
        let is_computed = self.row.is_computed(role);
        let reading = self.row.role(role, |value| match value {
            // A template has no other way to write a number.
            Value::Text(digits) if is_computed && digits.parse::<i64>().is_ok() => Value::Number(digits).into_header(),
            other => other.into_header(),
        });
        let version = self.or_defect(Part::Row, role, reading);
        self.add_header(name, version);
    }

    fn add_standard_headers(&mut self) {
        self.add_header("event_type", self.message.event_type.clone().map(Header::Text));
        self.add_version("event_version", Role::EventVersion);
        self.add_header("aggregate_type", self.message.aggregate_type.clone().map(Header::Text));
        self.add_header("aggregate_id", self.message.aggregate_id.clone().map(Header::Text));
        self.add_version("aggregate_version", Role::AggregateVersion);
        self.add_header("outbox_position", self.origin.position.map(|at| Header::Text(at.to_compact_string())));
        self.add_header("outbox_replay", self.origin.replay.map(|mark| Header::Text(mark.into())));
    }

    fn add_header(&mut self, name: &'static str, value: Option<Header>) {
        if let Some(value) = value {
            self.message.own_headers.push((Text::const_new(name), value));
        }
    }

    fn add_given_headers(&mut self) {
        for rule in &self.row.layout.shape.headers {
            let convert = |value: Value| if rule.name == DELAY { property::delay(value) } else { value.into_header() };
            let reading = match self.row.template(&rule.template) {
                Ok(value) => convert(value).map_err(|problem| blame(&rule.template, problem)),
                Err(fault) if rule.may_be_missing && [MISSING, NOT_JSON].contains(&fault.problem) => continue,
                Err(fault) => Err(fault),
            };
            if let Some(value) = self.or_defect(Part::Row, format_args!("header {}", rule.name), reading) {
                self.message.own_headers.push((rule.name.clone(), value));
            }
        }
    }

    fn set_properties(&mut self) {
        for role in Role::PROPERTIES {
            if !self.row.has(role) {
                continue;
            }
            let reading = self.row.role(role, |value| property::set(&mut self.message, role, value));
            self.or_defect(Part::Row, role, reading);
        }
    }

    fn set_destination(&mut self, custom: &Headers) {
        let shape = &self.row.layout.shape;
        let mut route = foldhash::quality::FixedState::default().build_hasher();
        let exchange = self.row.destination(&shape.exchange, custom, &mut route);
        let routing_key = self.row.destination(&shape.routing_key, custom, &mut route);
        self.message.exchange = self.or_defect(Part::Destination, "destination", exchange);
        self.message.routing_key = self.or_defect(Part::Destination, "destination", routing_key);
        self.message.exchange.hash(&mut route);
        self.message.route = route.finish();
    }

    /// The `correlation_id` role outranks a header of that name.
    fn adopt_headers(&mut self, custom: Headers) {
        let from_role = self.message.correlation_id.take();
        self.message.adopt_headers(custom);
        if from_role.is_some() {
            self.message.correlation_id = from_role;
        }
    }

    fn set_schedule(&mut self) {
        let created = self.row.rendered(Role::CreatedAt);
        // Nearly every row has `now()` in both columns, and is spared the parsing.
        if !self.row.is_computed(Role::AvailableAt) && self.row.rendered(Role::AvailableAt) == created {
            return;
        }
        let created = created.and_then(|created| str::from_utf8(created).ok());
        let due = |value: Value| -> Result<Option<i64>, Problem> {
            let Some(available) = value.into_text()?.filter(|time| !time.is_empty()) else { return Ok(None) };
            schedule::due(&available, created, self.origin.timestamp, self.row.layout.zone.as_ref())
        };
        let reading = self.row.role(Role::AvailableAt, due);
        self.message.scheduled_for = self.or_defect(Part::Row, "schedule", reading);
    }

    /// A row that is not sent need not be well formed, and waits for nothing.
    fn leave_out_if_skipped(&mut self) {
        let mut skips = self.row.layout.shape.skip_when.iter();
        if skips.any(|skip| self.row.field(&skip.field).is_ok_and(|value| skip.matches(value))) {
            self.message.is_left_out = true;
            self.message.defect = None;
            self.message.defects.clear();
            self.message.scheduled_for = None;
        }
    }
}

fn body(text: Cow<str>, buffer: Option<&Bytes>) -> Bytes {
    match (text, buffer) {
        (Cow::Owned(text), _) => text.into(),
        (Cow::Borrowed(text), Some(buffer))
            if text.len() >= SHARED_BODY_BYTES.max(buffer.len() / 2)
                && buffer.as_ptr_range().contains(&text.as_ptr()) =>
        {
            buffer.slice_ref(text.as_bytes())
        }
        (Cow::Borrowed(text), _) => Bytes::copy_from_slice(text.as_bytes()),
    }
}
