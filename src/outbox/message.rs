//! A message as it is published, whichever path it took and whichever protocol carries it.

use std::{fmt, io::Read};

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

/// Names an aggregate. Two aggregates that collide merely share one order.
pub type Lane = i64;

/// Held messages are stored in this shape, so a change to it is a change to the stored format.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Message {
    pub id: Text,
    pub event_type: Option<Text>,
    pub aggregate_type: Option<Text>,
    pub aggregate_id: Option<Text>,
    /// The exchange, or the stream.
    pub exchange: Text,
    pub routing_key: Text,
    /// A row read from the table has none.
    pub position: Option<Position>,
    /// Microseconds since 1970: the commit, or for a row read from the table its creation.
    pub timestamp: i64,
    pub content_type: Option<Text>,
    pub correlation_id: Option<Text>,
    pub priority: Option<u8>,
    pub expiration_ms: Option<u32>,
    pub reply_to: Option<Text>,
    /// From the row's headers column.
    pub custom_headers: Headers,
    /// From the other columns and the relay.
    pub own_headers: Headers,
    /// Why the message has no destination. Such a message is refused without being sent.
    pub defect: Option<String>,
    /// The row that the message was made from. A tableless message, and a row without an id, have none.
    #[serde(default)]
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

    /// A message without an aggregate id is in no lane, and owes no order to any other.
    pub fn lane(&self) -> Option<Lane> {
        let kind = self.aggregate_type.as_deref().unwrap_or_default().as_bytes();
        Some(stable_hash(kind.chain(&b"\0"[..]).chain(self.aggregate_id.as_ref()?.as_bytes())) as Lane)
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
        (self.exchange, self.routing_key, self.defect) = (exchange.into(), routing_key.into(), None);
        self.route = stable_hash(self.destination().as_bytes());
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
