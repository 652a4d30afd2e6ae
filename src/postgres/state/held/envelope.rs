//! The stored form of all of a message but its body and its row.
//!
//! Most of a message repeats its names, which have columns of their own. So it is stored as a JSON array that leaves
//! out every repetition. Release 0.1.0 stored the whole [`Message`] as a JSON object, and that still opens.

use compact_str::ToCompactString;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use crate::outbox::{
    Text,
    headers::{Header, Headers},
    lsn::{Lsn, Position},
    message::Message,
};

const JSON: &str = "application/json";

/// What the columns of these names hold.
pub struct Names {
    pub id: Text,
    pub event_type: Option<Text>,
    pub aggregate_type: Option<Text>,
    pub aggregate_id: Option<Text>,
}

#[derive(Serialize, Deserialize)]
struct Packed(
    /// The exchange.
    Text,
    /// The routing key, unless it is the event type.
    Option<Text>,
    /// The position.
    Option<(u64, u64)>,
    /// The timestamp.
    i64,
    /// Whether the content type is JSON.
    bool,
    Vec<OwnHeader>,
    /// A message with all other fields, if any is set.
    Option<Box<RawValue>>,
    /// The custom headers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    Headers,
    /// Which of those the correlation id repeats.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    Option<usize>,
);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum OwnHeader {
    /// A place in [`usual_headers`].
    Usual(usize),
    Other(Text, Header),
}

/// Postgres cannot store a NUL in text. A name that has one is also kept whole in the envelope.
pub fn searchable(text: &str) -> Text {
    if text.contains('\0') { text.replace('\0', "?").into() } else { text.into() }
}

impl Names {
    pub fn of(message: &Message) -> Self {
        Self {
            id: searchable(&message.id),
            event_type: message.event_type.as_deref().map(searchable),
            aggregate_type: message.aggregate_type.as_deref().map(searchable),
            aggregate_id: message.aggregate_id.as_deref().map(searchable),
        }
    }
}

/// The order is part of the stored format.
fn usual_headers(message: &Message) -> [(&'static str, Option<Header>); 5] {
    [
        ("event_type", message.event_type.clone().map(Header::Text)),
        ("event_version", Some(Header::Integer(1))),
        ("aggregate_type", message.aggregate_type.clone().map(Header::Text)),
        ("aggregate_id", message.aggregate_id.clone().map(Header::Text)),
        ("outbox_position", message.position.map(|position| Header::Text(position.to_compact_string()))),
    ]
}

pub fn pack(message: &Message, names: &Names) -> serde_json::Result<Vec<u8>> {
    let usual = usual_headers(message);
    let own_headers = message.own_headers.iter().map(|(name, value)| {
        match usual.iter().position(|(usual_name, usual)| name == usual_name && usual.as_ref() == Some(value)) {
            Some(place) => OwnHeader::Usual(place),
            None => OwnHeader::Other(name.clone(), value.clone()),
        }
    });
    let unless_in = |column: &Option<Text>, name: &Option<Text>| name.clone().filter(|_| name != column);
    let correlation_id = message.correlation_id.clone().map(Header::Text);
    let correlation_at = message.custom_headers.iter().position(|(_, value)| Some(value) == correlation_id.as_ref());
    let rest = to_raw_value(&Message {
        id: if message.id == names.id { Text::default() } else { message.id.clone() },
        event_type: unless_in(&names.event_type, &message.event_type),
        aggregate_type: unless_in(&names.aggregate_type, &message.aggregate_type),
        aggregate_id: unless_in(&names.aggregate_id, &message.aggregate_id),
        exchange: Text::default(),
        routing_key: Text::default(),
        position: None,
        timestamp: 0,
        content_type: message.content_type.clone().filter(|kind| kind != JSON),
        correlation_id: message.correlation_id.clone().filter(|_| correlation_at.is_none()),
        custom_headers: Vec::new(),
        own_headers: Vec::new(),
        row: None,
        ..message.clone()
    })?;
    let has_rest = rest.get() != serde_json::to_string(&Message::default())?;
    serde_json::to_vec(&Packed(
        message.exchange.clone(),
        Some(message.routing_key.clone()).filter(|key| Some(key) != message.event_type.as_ref()),
        message.position.map(|position| (position.commit.0, position.index)),
        message.timestamp,
        message.content_type.as_deref() == Some(JSON),
        own_headers.collect(),
        has_rest.then_some(rest),
        message.custom_headers.clone(),
        correlation_at,
    ))
}

/// `None` if the bytes are no envelope.
pub fn unpack(stored: &[u8], names: &Names) -> Option<Message> {
    if stored.starts_with(b"{") {
        return serde_json::from_slice(stored).ok();
    }
    let Packed(exchange, routing_key, position, timestamp, is_json, own_headers, rest, custom_headers, correlation_at) =
        serde_json::from_slice(stored).ok()?;
    let rest: Message = match rest {
        Some(rest) => serde_json::from_str(rest.get()).ok()?,
        None => Message::default(),
    };
    let correlation_id = match correlation_at.and_then(|place| custom_headers.get(place)) {
        Some((_, Header::Text(id))) => Some(id.clone()),
        _ => rest.correlation_id,
    };
    let event_type = rest.event_type.or_else(|| names.event_type.clone());
    let mut message = Message {
        id: if rest.id.is_empty() { names.id.clone() } else { rest.id },
        routing_key: routing_key.or_else(|| event_type.clone())?,
        event_type,
        aggregate_type: rest.aggregate_type.or_else(|| names.aggregate_type.clone()),
        aggregate_id: rest.aggregate_id.or_else(|| names.aggregate_id.clone()),
        exchange,
        position: position.map(|(commit, index)| Position { commit: Lsn(commit), index }),
        timestamp,
        content_type: if is_json { Some(Text::const_new(JSON)) } else { rest.content_type },
        correlation_id,
        custom_headers,
        ..rest
    };
    let usual = usual_headers(&message);
    for header in own_headers {
        message.own_headers.push(match header {
            OwnHeader::Usual(place) => {
                let (name, value) = usual.get(place)?;
                (Text::const_new(name), value.clone()?)
            }
            OwnHeader::Other(name, value) => (name, value),
        });
    }
    Some(message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn usual_message() -> Message {
        let mut message = Message {
            id: "7".into(),
            event_type: Some("order.paid".into()),
            aggregate_type: Some("order".into()),
            aggregate_id: Some("o-1".into()),
            exchange: "shop".into(),
            routing_key: "order.paid".into(),
            position: Some(Position { commit: Lsn(90), index: 2 }),
            timestamp: 5,
            content_type: Some(JSON.into()),
            ..Message::default()
        };
        message.own_headers = usual_headers(&message).map(|(name, value)| (name.into(), value.unwrap())).into();
        message
    }

    #[track_caller]
    fn assert_opens_as(stored: &[u8], message: &Message) {
        let opened = unpack(stored, &Names::of(message)).unwrap();
        assert_eq!(serde_json::to_value(opened).unwrap(), serde_json::to_value(message).unwrap());
    }

    #[test]
    fn a_usual_message_is_stored_without_its_repetitions() {
        let (message, stored) = (usual_message(), r#"["shop",null,[90,2],5,true,[0,1,2,3,4],null]"#);
        assert_eq!(str::from_utf8(&pack(&message, &Names::of(&message)).unwrap()), Ok(stored));
        assert_opens_as(stored.as_bytes(), &message);
        assert_opens_as(&serde_json::to_vec(&message).unwrap(), &message);
    }

    #[test]
    fn a_correlation_id_that_a_header_repeats_is_stored_once() {
        let custom_headers = vec![("a".into(), Header::Integer(1)), ("trace".into(), Header::Text("c-1".into()))];
        for id in ["c-1", "c-2"] {
            let message =
                Message { correlation_id: Some(id.into()), custom_headers: custom_headers.clone(), ..usual_message() };
            let stored = pack(&message, &Names::of(&message)).unwrap();
            assert_eq!(str::from_utf8(&stored).unwrap().matches(id).count(), 1);
            assert_opens_as(&stored, &message);
        }
    }

    #[test]
    fn whatever_is_unusual_comes_back_as_it_was() {
        let mut message = Message {
            id: "a\0b".into(),
            event_type: Some("\0".into()),
            routing_key: "".into(),
            tenant: Some("acme".into()),
            content_type: Some("text/csv".into()),
            priority: Some(3),
            custom_headers: vec![("bytes".into(), Header::Bytes(vec![0, 255]))],
            ..usual_message()
        };
        message.own_headers[1].1 = Header::Integer(2);
        message.own_headers.push(("nested".into(), Header::from_json(r#"{"a": [null, 1.5, -9, "é"]}"#)));
        for message in [message, Message::default()] {
            assert_opens_as(&pack(&message, &Names::of(&message)).unwrap(), &message);
        }
    }
}
