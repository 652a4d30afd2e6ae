//! A message as the frames of a `basic.publish`, written straight into the connection's buffer.

use bytes::{BufMut, BytesMut};
use compact_str::ToCompactString;

use crate::{
    net::wire::{Wire, sized},
    outbox::{
        Text,
        headers::{Header, is_short_text},
        message::{Message, SHORT_TEXT_BYTES},
        refusal::{Reason, Refusal},
    },
};

const METHOD_FRAME: u8 = 1;
const HEADER_FRAME: u8 = 2;
const BODY_FRAME: u8 = 3;
const FRAME_END: u8 = 0xCE;
const FRAME_OVERHEAD: usize = 8;
const BASIC_CLASS: u16 = 60;
const PUBLISH_METHOD: u16 = 40;
const MANDATORY: u8 = 1;
const PERSISTENT: u8 = 2;

type Written = Result<(), Refusal>;

/// Appends all of the message or none of it. What would make the broker close the connection is refused.
pub fn write(wire: &mut Wire, channel: u16, frame_max: usize, message: &Message) -> Written {
    let start = wire.output.len();
    if let Err(refusal) = method_and_header(&mut wire.output, channel, frame_max, message) {
        wire.output.truncate(start);
        return Err(refusal);
    }
    for chunk in message.body.chunks(frame_max - FRAME_OVERHEAD) {
        start_frame(&mut wire.output, BODY_FRAME, channel);
        wire.output.put_u32(chunk.len() as u32);
        wire.append(&message.body, chunk);
        wire.output.put_u8(FRAME_END);
    }
    Ok(())
}

fn method_and_header(output: &mut BytesMut, channel: u16, frame_max: usize, message: &Message) -> Written {
    frame(output, METHOD_FRAME, channel, |output| {
        output.put_u16(BASIC_CLASS);
        output.put_u16(PUBLISH_METHOD);
        output.put_u16(0); // reserved
        short(output, "exchange", &message.exchange)?;
        short(output, "routing key", &message.routing_key)?;
        output.put_u8(MANDATORY);
        Ok(())
    })?;
    let start = output.len();
    frame(output, HEADER_FRAME, channel, |output| properties(output, message))?;
    let size = output.len() - start;
    if size > frame_max {
        return Err(Refusal::new(
            Reason::TooLarge,
            format!("its headers take {size} bytes, and the broker's frame_max is {frame_max}"),
        ));
    }
    Ok(())
}

/// The order is the protocol's, and each flag says that its property follows.
fn properties(output: &mut BytesMut, message: &Message) -> Written {
    // Only the type can be too long for its property, and it is a header as well.
    let kind = message.event_type.as_ref().filter(|kind| is_short_text(kind));
    let expiration = message.expiration_ms.map(|milliseconds| milliseconds.to_compact_string());
    let present = [
        message.content_type.is_some(),
        message.content_encoding.is_some(),
        true, // headers
        true, // delivery mode
        message.priority.is_some(),
        message.correlation_id.is_some(),
        message.reply_to.is_some(),
        expiration.is_some(),
        true, // message id
        true, // timestamp
        kind.is_some(),
    ];
    output.put_u16(BASIC_CLASS);
    output.put_u16(0);
    output.put_u64(message.body.len() as u64);
    output.put_u16(present.into_iter().zip((0..16).rev()).map(|(is_present, bit)| u16::from(is_present) << bit).sum());
    optional(output, "content type", message.content_type.as_ref())?;
    optional(output, "content encoding", message.content_encoding.as_ref())?;
    table(output, message.headers())?;
    output.put_u8(PERSISTENT);
    if let Some(priority) = message.priority {
        output.put_u8(priority);
    }
    optional(output, "correlation id", message.correlation_id.as_ref())?;
    optional(output, "reply address", message.reply_to.as_ref())?;
    optional(output, "expiration", expiration.as_ref())?;
    short(output, "id", &message.id)?;
    output.put_u64(u64::try_from(message.timestamp / 1_000_000).unwrap_or_default());
    optional(output, "type", kind)
}

fn optional(output: &mut BytesMut, what: &str, text: Option<&Text>) -> Written {
    match text {
        Some(text) => short(output, what, text),
        None => Ok(()),
    }
}

fn table<'a>(output: &mut BytesMut, fields: impl Iterator<Item = &'a (Text, Header)>) -> Written {
    sized(output, |output| {
        for (name, header) in fields {
            short(output, "longest header name", name)?;
            value(output, header)?;
        }
        Ok(())
    })
}

fn value(output: &mut BytesMut, header: &Header) -> Written {
    output.put_u8(match header {
        Header::Null => b'V',
        Header::Bool(_) => b't',
        Header::Integer(_) => b'l',
        Header::Float(_) => b'd',
        Header::Text(_) => b'S',
        Header::Bytes(_) => b'x',
        Header::List(_) => b'A',
        Header::Table(_) => b'F',
    });
    match header {
        Header::Null => Ok(()),
        Header::Bool(flag) => bytes(output, &[u8::from(*flag)]),
        Header::Integer(integer) => bytes(output, &integer.to_be_bytes()),
        Header::Float(float) => bytes(output, &float.to_be_bytes()),
        Header::Text(text) => sized(output, |output| bytes(output, text.as_bytes())),
        Header::Bytes(raw) => sized(output, |output| bytes(output, raw)),
        Header::List(items) => sized(output, |output| items.iter().try_for_each(|item| value(output, item))),
        Header::Table(fields) => table(output, fields.iter()),
    }
}

pub fn check_short(what: &str, text: &str) -> Written {
    if is_short_text(text) { Ok(()) } else { Err(not_short(what, text)) }
}

#[cold]
fn not_short(what: &str, text: &str) -> Refusal {
    let detail = format!("its {what} takes {} bytes, and AMQP allows {SHORT_TEXT_BYTES}, none of them NUL", text.len());
    Refusal::new(Reason::Invalid, detail)
}

fn short(output: &mut BytesMut, what: &str, text: &str) -> Written {
    check_short(what, text)?;
    output.put_u8(text.len() as u8);
    bytes(output, text.as_bytes())
}

fn bytes(output: &mut BytesMut, bytes: &[u8]) -> Written {
    output.extend_from_slice(bytes);
    Ok(())
}

fn frame(output: &mut BytesMut, kind: u8, channel: u16, content: impl FnOnce(&mut BytesMut) -> Written) -> Written {
    start_frame(output, kind, channel);
    sized(output, content)?;
    bytes(output, &[FRAME_END])
}

fn start_frame(output: &mut BytesMut, kind: u8, channel: u16) {
    let [high, low] = channel.to_be_bytes();
    output.extend_from_slice(&[kind, high, low]);
}
