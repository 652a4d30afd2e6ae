//! A message as a stream stores it, which is in AMQP 1.0's format.

use rabbitmq_stream_protocol::message::{Message as Stored, SimpleValue};

use crate::outbox::{headers::Header, message::Message};

pub fn seal(message: &Message) -> Stored {
    let mut properties = Stored::builder().body(message.body.to_vec()).properties().message_id(message.id.to_string());
    if let Some(time) = chrono::DateTime::from_timestamp_micros(message.timestamp.max(0)) {
        properties = properties.creation_time(time);
    }
    if let Some(kind) = &message.event_type {
        properties = properties.subject(kind.as_str());
    }
    if let Some(content_type) = &message.content_type {
        properties = properties.content_type(content_type.as_str());
    }
    if let Some(id) = &message.correlation_id {
        properties = properties.correlation_id(id.to_string());
    }
    if let Some(address) = &message.reply_to {
        properties = properties.reply_to(address.as_str());
    }
    let mut builder = properties.message_builder();
    // The broker turns this annotation into the `type` property for an AMQP 0-9-1 consumer.
    if let Some(kind) = message.event_type.as_ref().filter(|kind| crate::outbox::headers::is_short_text(kind)) {
        builder = builder.message_annotations().insert("x-basic-type", kind.to_string()).message_builder();
    }
    let mut headers = builder.application_properties();
    for (name, header) in message.headers() {
        headers = headers.insert(name.as_str(), value(header));
    }
    // A stream has neither priorities nor a time to live for one message.
    for (name, number) in [
        ("outbox_priority", message.priority.map(i64::from)),
        ("outbox_expiration", message.expiration_ms.map(i64::from)),
    ] {
        if let Some(number) = number {
            headers = headers.insert(name, SimpleValue::Long(number));
        }
    }
    headers.message_builder().build()
}

/// AMQP 1.0 allows only scalars here, so lists and tables travel as JSON text.
fn value(header: &Header) -> SimpleValue {
    match header {
        Header::Bool(flag) => SimpleValue::Boolean(*flag),
        Header::Integer(integer) => SimpleValue::Long(*integer),
        Header::Float(float) => SimpleValue::Double((*float).into()),
        other => other.to_text().map_or(SimpleValue::Null, |text| SimpleValue::String(text.into())),
    }
}
