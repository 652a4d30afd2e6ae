//! A message as a stream stores it, which is in AMQP 1.0's format.
//!
//! The protocol crate has an encoder for this, but it announces a small integer as one byte longer than it
//! writes it, which makes the broker drop the connection.

use bytes::{BufMut, BytesMut};

use crate::{
    net::wire::sized,
    outbox::{
        headers::{Header, is_short_text},
        message::Message,
    },
};

const ANNOTATIONS: u8 = 0x72;
const PROPERTIES: u8 = 0x73;
const APPLICATION_PROPERTIES: u8 = 0x74;
const DATA: u8 = 0x75;

const NULL: u8 = 0x40;
const TRUE: u8 = 0x41;
const FALSE: u8 = 0x42;
const LONG: u8 = 0x81;
const DOUBLE: u8 = 0x82;
const TIMESTAMP: u8 = 0x83;
/// These three have a one-byte length. Adding `WIDE` gives the type with a four-byte one.
const BINARY: u8 = 0xA0;
const STRING: u8 = 0xA1;
const SYMBOL: u8 = 0xA3;
const WIDE: u8 = 0x10;
const LIST: u8 = 0xD0;
const MAP: u8 = 0xD1;

/// There is no header section: RabbitMQ 3.10 fails on one when it serves an AMQP 0-9-1 consumer.
pub fn write(output: &mut BytesMut, message: &Message) {
    // The broker turns this annotation into the `type` property for an AMQP 0-9-1 consumer.
    if let Some(kind) = message.event_type.as_ref().filter(|kind| is_short_text(kind)) {
        compound(output, ANNOTATIONS, MAP, 2, |output| {
            variable(output, SYMBOL, b"x-basic-type");
            variable(output, STRING, kind.as_bytes());
        });
    }
    let properties = [
        (STRING, Some(&message.id)),
        (NULL, None), // user id
        (NULL, None), // to
        (STRING, message.event_type.as_ref()),
        (STRING, message.reply_to.as_ref()),
        (STRING, message.correlation_id.as_ref()),
        (SYMBOL, message.content_type.as_ref()),
        (SYMBOL, message.content_encoding.as_ref()),
        (NULL, None), // expiry
    ];
    compound(output, PROPERTIES, LIST, properties.len() + 1, |output| {
        for (kind, text) in properties {
            optional(output, kind, text.map(|text| text.as_str()));
        }
        fixed(output, TIMESTAMP, (message.timestamp.max(0) / 1000).to_be_bytes());
    });
    // A stream has neither priorities nor a time to live for one message, so these travel as headers.
    let numbers = [
        ("outbox_priority", message.priority.map(i64::from)),
        ("outbox_expiration", message.expiration_ms.and_then(|span| i64::try_from(span).ok())),
    ];
    let numbers = numbers.iter().filter_map(|(name, number)| Some((name, (*number)?)));
    let pairs = message.headers().count() + numbers.clone().count();
    compound(output, APPLICATION_PROPERTIES, MAP, 2 * pairs, |output| {
        for (name, header) in message.headers() {
            pair(output, name, header);
        }
        for (name, number) in numbers {
            pair(output, name, &Header::Integer(number));
        }
    });
    output.put_slice(&[0x00, 0x53, DATA]);
    variable(output, BINARY, &message.body);
}

/// AMQP 1.0 allows only scalars here, so lists and tables travel as JSON text.
fn pair(output: &mut BytesMut, name: &str, header: &Header) {
    variable(output, STRING, name.as_bytes());
    match header {
        Header::Bool(flag) => output.put_u8(if *flag { TRUE } else { FALSE }),
        Header::Integer(integer) => fixed(output, LONG, integer.to_be_bytes()),
        Header::Float(float) => fixed(output, DOUBLE, float.to_be_bytes()),
        Header::Text(text) => variable(output, STRING, text.as_bytes()),
        Header::Bytes(raw) => variable(output, BINARY, raw),
        other => optional(output, STRING, other.to_text().as_deref()),
    }
}

fn compound(output: &mut BytesMut, section: u8, kind: u8, count: usize, items: impl FnOnce(&mut BytesMut)) {
    output.put_slice(&[0x00, 0x53, section, kind]);
    sized(output, |output| {
        output.put_u32(count as u32);
        items(output);
    });
}

fn optional(output: &mut BytesMut, kind: u8, text: Option<&str>) {
    match text {
        Some(text) => variable(output, kind, text.as_bytes()),
        None => output.put_u8(NULL),
    }
}

fn fixed(output: &mut BytesMut, kind: u8, bytes: [u8; 8]) {
    output.put_u8(kind);
    output.put_slice(&bytes);
}

fn variable(output: &mut BytesMut, kind: u8, bytes: &[u8]) {
    match u8::try_from(bytes.len()) {
        Ok(length) => output.put_slice(&[kind, length]),
        Err(_) => {
            output.put_u8(kind + WIDE);
            output.put_u32(bytes.len() as u32);
        }
    }
    output.put_slice(bytes);
}
