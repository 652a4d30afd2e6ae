//! The attributes of a CloudEvent in binary mode. `datacontenttype` is the content type.

use compact_str::{ToCompactString, format_compact};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{
    Text,
    headers::Header,
    message::{Message, Part},
};

const URI_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'_').remove(b'-');

#[derive(Clone, Debug)]
pub struct CloudEvents {
    /// The RabbitMQ binding's for an exchange, and the AMQP 1.0 binding's for a stream.
    prefix: &'static str,
    source: Text,
}

impl CloudEvents {
    pub fn new(table: &str, is_for_stream: bool) -> Self {
        Self {
            prefix: if is_for_stream { "cloudEvents_" } else { "ce-" },
            source: format_compact!("/outbox-cdc/{}", utf8_percent_encode(table, URI_SEGMENT)),
        }
    }

    /// An attribute that `--header` has given already is left as it is.
    pub fn add_to(&self, message: &mut Message) {
        let attributes = [
            ("specversion", Some("1.0".into())),
            ("id", Some(message.id.clone())),
            ("source", Some(self.source.clone())),
            ("type", message.event_type.clone()),
            ("subject", message.aggregate_id.clone().filter(|subject| !subject.is_empty())),
            ("time", Some(message.time().to_compact_string())),
        ];
        for (attribute, value) in attributes {
            let name = format_compact!("{}{attribute}", self.prefix);
            if let Some(value) = value
                && message.own_headers.iter().all(|(given, _)| *given != name)
            {
                message.own_headers.push((name, Header::Text(value)));
            }
        }
        if message.event_type.as_ref().is_none_or(Text::is_empty) {
            message
                .add_defect(Part::Destination, "a CloudEvent needs a type, and its event_type is NULL or empty".into());
        }
    }
}
