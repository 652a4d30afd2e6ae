//! A message as AMQP 0-9-1 carries it.

use lapin::{
    BasicProperties,
    types::{AMQPValue, FieldTable, ShortString},
};

use crate::outbox::{
    Text,
    failure::{Reason, Refusal},
    headers::Header,
    message::{Message, SHORT_TEXT_BYTES},
};

const PERSISTENT: u8 = 2;
/// A header frame's own fields and the fixed-size properties, rounded up.
const FRAME_OVERHEAD: usize = 48;

pub struct Envelope {
    pub exchange: ShortString,
    pub routing_key: ShortString,
    pub properties: BasicProperties,
}

/// Refuses what would make the broker close the whole connection.
pub fn seal(message: &Message, frame_max: usize) -> Result<Envelope, Refusal> {
    let texts = [&message.event_type, &message.content_type, &message.correlation_id, &message.reply_to];
    let text_bytes: usize =
        texts.into_iter().flatten().chain([&message.id]).map(|text| 1 + text.len().min(SHORT_TEXT_BYTES)).sum();
    let size = FRAME_OVERHEAD + text_bytes + table_size(message.headers());
    if size > frame_max {
        return Err(Refusal::new(
            Reason::TooLarge,
            format!("its headers take {size} bytes, and the broker's frame_max is {frame_max}"),
        ));
    }
    let mut properties = BasicProperties::default()
        .with_message_id(short("id", &message.id)?)
        .with_delivery_mode(PERSISTENT)
        .with_timestamp(u64::try_from(message.timestamp / 1_000_000).unwrap_or_default())
        .with_headers(table(message.headers())?);
    type Setter = fn(BasicProperties, ShortString) -> BasicProperties;
    let setters: [Setter; 4] = [
        BasicProperties::with_type,
        BasicProperties::with_content_type,
        BasicProperties::with_correlation_id,
        BasicProperties::with_reply_to,
    ];
    for (text, set) in texts.into_iter().zip(setters) {
        // Only the type can be too long here, and it is a header as well.
        if let Some(text) = text.as_ref().and_then(|text| short("", text).ok()) {
            properties = set(properties, text);
        }
    }
    if let Some(priority) = message.priority {
        properties = properties.with_priority(priority);
    }
    if let Some(milliseconds) = message.expiration_ms {
        properties = properties.with_expiration(short("expiration", &milliseconds.to_string())?);
    }
    Ok(Envelope {
        exchange: short("exchange", &message.exchange)?,
        routing_key: short("routing key", &message.routing_key)?,
        properties,
    })
}

pub fn short(what: &str, text: &str) -> Result<ShortString, Refusal> {
    ShortString::try_new(text).ok().filter(|_| !text.contains('\0')).ok_or_else(|| {
        let detail =
            format!("its {what} takes {} bytes, and AMQP allows {SHORT_TEXT_BYTES}, none of them NUL", text.len());
        Refusal::new(Reason::Invalid, detail)
    })
}

fn table<'a>(fields: impl Iterator<Item = &'a (Text, Header)>) -> Result<FieldTable, Refusal> {
    let mut table = FieldTable::default();
    for (name, header) in fields {
        table.insert(short("longest header name", name)?, value(header)?);
    }
    Ok(table)
}

fn value(header: &Header) -> Result<AMQPValue, Refusal> {
    Ok(match header {
        Header::Null => AMQPValue::Void,
        Header::Bool(flag) => AMQPValue::Boolean(*flag),
        Header::Integer(integer) => AMQPValue::LongLongInt(*integer),
        Header::Float(float) => AMQPValue::Double(*float),
        Header::Text(text) => AMQPValue::LongString(text.as_bytes().into()),
        Header::List(items) => AMQPValue::FieldArray(items.iter().map(value).collect::<Result<Vec<_>, _>>()?.into()),
        Header::Table(fields) => AMQPValue::FieldTable(table(fields.iter())?),
    })
}

fn table_size<'a>(fields: impl Iterator<Item = &'a (Text, Header)>) -> usize {
    4 + fields.map(|(name, header)| 1 + name.len() + value_size(header)).sum::<usize>()
}

fn value_size(header: &Header) -> usize {
    1 + match header {
        Header::Null => 0,
        Header::Bool(_) => 1,
        Header::Integer(_) | Header::Float(_) => 8,
        Header::Text(text) => 4 + text.len(),
        Header::List(items) => 4 + items.iter().map(value_size).sum::<usize>(),
        Header::Table(fields) => table_size(fields.iter()),
    }
}
