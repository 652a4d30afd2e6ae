//! A message as it is published, whichever path it took and whichever protocol carries it.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    Text,
    headers::{Header, Headers},
    lsn::Position,
    printable,
    receipt::RowKey,
    stable_hash,
};

/// AMQP's limit on ids, names and routing keys.
pub const SHORT_TEXT_BYTES: usize = 255;

/// Parts the names in a hash, since none of them can hold it.
const SEPARATOR: u8 = 0;

/// Names an aggregate. Two aggregates that collide merely share one order.
pub type OrderingKey = i64;

/// The `scheduled_for` of a row that is available at `infinity`: the last second of jiff's range, in the year 9999.
pub const NEVER: i64 = 253_402_207_200_000_000;

/// The part of a message that a defect is in, which decides the correction that cures it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    /// Also whatever an operator accepts by naming a destination, such as a missing id.
    Destination,
    Payload,
    Headers,
    /// Only a correction of the row cures it.
    Row,
}

/// Held messages are stored in this shape, so a change to it is a change to the stored format.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Message {
    pub id: Text,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub event_type: Option<Text>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub aggregate_type: Option<Text>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub aggregate_id: Option<Text>,
    /// The table's schema, if each tenant has its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tenant: Option<Text>,
    /// The exchange, or the stream.
    #[serde(default, skip_serializing_if = "Text::is_empty")]
    pub exchange: Text,
    #[serde(default, skip_serializing_if = "Text::is_empty")]
    pub routing_key: Text,
    /// A row read from the table has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub position: Option<Position>,
    /// Microseconds since 1970: the commit, or for a row read from the table its creation.
    pub timestamp: i64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content_type: Option<Text>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content_encoding: Option<Text>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub correlation_id: Option<Text>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub priority: Option<u8>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expiration_ms: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reply_to: Option<Text>,
    /// From the row's headers column.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub custom_headers: Headers,
    /// From the other columns and the relay.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub own_headers: Headers,
    /// Why the message could not be made whole. Such a message is refused without being sent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub defect: Option<String>,
    /// Every such reason, with the part that it concerns. `defect` repeats the first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub defects: Vec<(Part, String)>,
    /// The row that the message was made from. A tableless message, and a row without an id, have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub row: Option<RowKey>,
    /// Microseconds since 1970. Set only if the row asks to be sent later.
    #[serde(skip)]
    pub scheduled_for: Option<i64>,
    /// The row matches `--skip-when`, so it is settled without being sent.
    #[serde(skip)]
    pub is_left_out: bool,
    #[serde(skip)]
    pub body: Bytes,
    /// The destination without the parts that come from an id.
    #[serde(skip)]
    pub route: u64,
    /// The message's number in its source, from 1.
    #[serde(skip)]
    pub sequence: u64,
}

impl Message {
    pub fn headers(&self) -> impl Iterator<Item = &(Text, Header)> {
        self.custom_headers.iter().chain(&self.own_headers)
    }

    /// A message without an aggregate id has none, and owes no order to any other.
    pub fn ordering_key(&self) -> Option<OrderingKey> {
        let id = self.aggregate_id.as_ref()?.as_bytes();
        let kind = self.aggregate_type.as_deref().unwrap_or_default().as_bytes();
        let name = match &self.tenant {
            Some(tenant) => [tenant.as_bytes(), kind, id].join(&SEPARATOR),
            None => [kind, id].join(&SEPARATOR),
        };
        Some(stable_hash(&name) as OrderingKey)
    }

    /// Whether its row is in one of the tables. `None` stands for all, and takes in tableless messages too.
    pub fn is_from(&self, tables: Option<&[&str]>) -> bool {
        tables.is_none_or(|tables| self.row.as_ref().is_some_and(|row| tables.contains(&&*row.table)))
    }

    /// What the message counts for in the window's byte limit.
    pub fn weight(&self) -> usize {
        self.body.len() + self.headers().map(|(name, value)| name.len() + value.weight()).sum::<usize>()
    }

    pub fn aggregate(&self) -> String {
        [&self.aggregate_type, &self.aggregate_id].into_iter().flatten().map(Text::as_str).collect::<Vec<_>>().join("/")
    }

    pub fn destination(&self) -> String {
        match (self.exchange.as_str(), self.routing_key.as_str()) {
            (exchange, "") => exchange.into(),
            ("", queue) => format!("queue {queue}"),
            (exchange, key) => format!("{exchange}/{key}"),
        }
    }

    pub fn time(&self) -> jiff::Timestamp {
        jiff::Timestamp::from_microsecond(self.timestamp).unwrap_or_default()
    }

    /// Sends the message somewhere else, which also cures the lack of a destination.
    pub fn redirect(&mut self, exchange: &str, routing_key: &str) {
        self.exchange = exchange.into();
        self.routing_key = routing_key.into();
        self.route = stable_hash(self.destination().as_bytes());
        self.cure(Part::Destination);
    }

    pub fn add_defect(&mut self, part: Part, reason: String) {
        if self.defect.is_none() {
            self.defect = Some(reason.clone());
        }
        self.defects.push((part, reason));
    }

    /// Forgets the defects of a part that has been replaced. Those of the other parts remain.
    pub fn cure(&mut self, part: Part) {
        // A stored defect that names no part is in the destination.
        if self.defects.is_empty() && part != Part::Destination {
            return;
        }
        self.defects.retain(|(flawed, _)| *flawed != part);
        self.defect = self.defects.first().map(|(_, reason)| reason.clone());
    }
}

/// Names the message. The payload and headers stay out of it, here and in `Debug`.
impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = self.event_type.as_deref().unwrap_or("no type");
        let aggregate = Some(self.aggregate()).filter(|name| !name.is_empty());
        let aggregate = aggregate.map(|name| format!(", aggregate {name}")).unwrap_or_default();
        let name = format!("message {} ({kind}{aggregate}) to {}", self.id, self.destination());
        f.write_str(&printable(&name))
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_first_release_stored_still_opens_and_is_stored_compactly() {
        let stored = r#"{"id":"7","event_type":null,"aggregate_type":null,"aggregate_id":"a","exchange":"",
            "routing_key":"","position":null,"timestamp":5,"content_type":null,"correlation_id":null,"priority":null,
            "expiration_ms":9,"reply_to":null,"custom_headers":[],"own_headers":[],"defect":"no route"}"#;
        let mut message: Message = serde_json::from_str(stored).unwrap();
        message.cure(Part::Payload);
        assert_eq!(message.defect.as_deref(), Some("no route"));
        message.redirect("x", "");
        let compact = serde_json::to_string(&message).unwrap();
        assert_eq!(compact, r#"{"id":"7","aggregate_id":"a","exchange":"x","timestamp":5,"expiration_ms":9}"#);
        assert_eq!(serde_json::from_str::<Message>(&compact).unwrap().expiration_ms, Some(9));
    }

    #[test]
    fn tenants_do_not_share_an_aggregate() {
        let key = |tenant: Option<&str>| {
            let mut message = Message { aggregate_type: Some("order".into()), ..Message::default() };
            message.aggregate_id = Some("7".into());
            message.tenant = tenant.map(Text::from);
            message.ordering_key().unwrap()
        };
        assert_eq!(key(None), murmur3::murmur3_x64_128(&mut &b"order\x007"[..], 0).unwrap() as i64);
        assert_ne!(key(Some("a")), key(Some("b")));
        assert_ne!(key(Some("a")), key(None));
    }

    #[test]
    fn a_correction_cures_only_the_part_that_it_replaces() {
        let mut message = Message::default();
        message.add_defect(Part::Destination, "no route".into());
        message.add_defect(Part::Payload, "no body".into());
        message.redirect("x", "y");
        assert_eq!(message.defect.as_deref(), Some("no body"));
        message.cure(Part::Payload);
        assert_eq!(message.defect, None);
    }
}
