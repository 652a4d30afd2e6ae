//! Reads a `pg_logical_emit_message` as if it were a row of the standard table.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use compact_str::ToCompactString;
use serde_json::value::RawValue;

use super::{
    Text,
    failure::Result,
    field::Input,
    lsn::Lsn,
    mapping::Mapping,
    message::Message,
    role::{Column, Kind, Role},
    row::{Layout, Origin},
};

const REQUIRED: [Role; 5] = [Role::Id, Role::AggregateType, Role::AggregateId, Role::EventType, Role::Payload];

pub struct Tableless {
    layout: Layout,
}

impl Tableless {
    /// The keys are the standard columns' names, and those of any other column that the mapping names.
    pub fn new(mapping: &Mapping) -> Result<Self> {
        let column = |role: Role| {
            let kind = match role {
                Role::Payload | Role::Headers => Kind::Json,
                Role::EventVersion | Role::AggregateVersion => Kind::Integer,
                Role::CreatedAt | Role::PublishedAt | Role::AvailableAt => Kind::Time,
                _ => Kind::Text,
            };
            Column { name: role.standard_column().into(), kind }
        };
        let mut columns = Role::ALL.map(column).to_vec();
        let mut standard = mapping.clone();
        standard.roles = Role::ALL.map(|role| (role, column(role))).into();
        standard.roles.retain(|role, _| !mapping.unmapped.contains(role));
        standard.required.clear();
        for input in &mut standard.inputs {
            let Input::Column { column: named, role } = input else { continue };
            match role {
                Some(role) => *named = column(*role),
                None if columns.iter().any(|known| known.name == named.name) => {}
                None => columns.push(Column { name: named.name.clone(), kind: Kind::Text }),
            }
        }
        // The content has the standard shape already, so it needs no template that unpacks a column of the table's own.
        let is_tables_own = |input: &Input| matches!(input, Input::Column { role: None, .. });
        let shape = Arc::make_mut(&mut standard.shape);
        shape.set.retain(|(_, template)| !mapping.inputs_of(template).any(is_tables_own));
        Ok(Self { layout: Layout::new(&standard, columns)? })
    }

    /// Content that is no outbox message comes back whole, with a defect and its LSN for an id.
    pub fn message(&self, content: &[u8], lsn: Lsn, transactional: bool, origin: Origin) -> Message {
        let parsed = if transactional {
            self.parse(content, origin)
        } else {
            Err("it was emitted outside its transaction, which may have rolled back".into())
        };
        parsed.unwrap_or_else(|defect| Message {
            id: lsn.to_compact_string(),
            position: origin.position,
            timestamp: origin.timestamp,
            body: Bytes::copy_from_slice(content),
            defect: Some(defect),
            ..Message::default()
        })
    }

    fn parse(&self, content: &[u8], origin: Origin) -> std::result::Result<Message, String> {
        // The parser's own message is not used, because it can quote the content.
        let object: HashMap<Text, &RawValue> =
            serde_json::from_slice(content).map_err(|_| "its content is not a JSON object in UTF-8")?;
        if let Some(role) = REQUIRED.iter().find(|role| !object.contains_key(role.standard_column())) {
            return Err(format!("its content has no key {}", role.standard_column()));
        }
        let columns = self.layout.columns();
        let raw = |column: &Column| object.get(column.name.as_str()).map(|value| value.get());
        let unquote = |column: &Column| serde_json::from_str(raw(column).filter(|_| column.kind != Kind::Json)?).ok();
        let unquoted: Vec<Option<Text>> = columns.iter().map(unquote).collect();
        if unquoted.iter().flatten().any(|text| text.contains('\0')) {
            return Err("one of its keys holds a NUL character".into());
        }
        let values = columns.iter().zip(&unquoted).map(|(column, unquoted)| {
            let is_value = |json: &&str| *json != "null" || column.kind == Kind::Json;
            unquoted.as_deref().or(raw(column).filter(is_value)).map(str::as_bytes)
        });
        let values: Vec<_> = values.collect();
        if values[Role::Id as usize].is_none_or(<[u8]>::is_empty) {
            return Err("its outbox_id is null or empty".into());
        }
        Ok(Message { row: None, ..self.layout.message(&values, origin) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::outbox::{definition::Definition, mapping::tests::columns};

    fn read(content: &str) -> Message {
        let definition = Definition { routing_key: "{aggregatetype}.{type}".into(), ..Definition::standard("slot") };
        let mapping =
            Mapping::resolve(&definition, Default::default(), &columns("id aggregatetype type payload")).unwrap();
        Tableless::new(&mapping).unwrap().message(content.as_bytes(), Lsn(0xAB), true, Origin::default())
    }

    #[test]
    fn standard_keys_serve_any_table_and_the_payload_is_untouched() {
        let message = read(
            r#"{"outbox_id": 7, "aggregate_type": "order", "aggregate_id": null, "event_type": "p\u00e9",
                "payload_json": {"b":  1.10, "a": "\u00e9"}}"#,
        );
        assert_eq!((message.id.as_str(), message.routing_key.as_str(), message.aggregate_id), ("7", "order.pé", None));
        assert_eq!(message.body, r#"{"b":  1.10, "a": "\u00e9"}"#);
    }

    #[test]
    fn constants_and_headers_apply_but_not_a_template_that_unpacks_the_tables_own_column() {
        let mut definition = Definition::standard("slot");
        definition.set.insert(Role::Payload, "{envelope.body}".into());
        definition.set.insert(Role::EventType, "v1.{type}".into());
        definition.headers.push(("region".into(), "{region | upper}".into()));
        let mapping = Mapping::resolve(&definition, Default::default(), &columns("id type envelope region")).unwrap();
        let content = br#"{"outbox_id": 7, "aggregate_type": "order", "aggregate_id": "a", "event_type": "paid",
                           "payload_json": [1], "region": "eu"}"#;
        let message = Tableless::new(&mapping).unwrap().message(content, Lsn(1), true, Origin::default());
        assert_eq!((message.routing_key.as_str(), &message.body[..]), ("v1.paid", &b"[1]"[..]));
        assert_eq!(message.own_headers.last().unwrap().1.to_text().unwrap(), "EU");
    }

    #[test]
    fn malformed_content_is_kept_whole_under_its_lsn() {
        for content in ["", "[1]", r#""secret""#, r#"{"outbox_id": "secret"}"#] {
            let message = read(content);
            assert_eq!((message.id.as_str(), &message.body[..]), ("0/AB", content.as_bytes()));
            assert!(!message.defect.unwrap().contains("secret"));
        }
    }
}
