//! Turns a row's JSON headers into message headers, dropping nothing.

use std::collections::BTreeMap;

use compact_str::format_compact;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{
    Text, has_nul,
    message::{Message, Part, SHORT_TEXT_BYTES},
    role::same_name,
    value::Problem,
};

pub type Headers = Vec<(Text, Header)>;

/// Holds the whole column when it is not a JSON object.
const WHOLE_COLUMN: &str = "headers_json";
/// Put before a name that the broker would act on, or that the relay uses itself.
const PREFIX: &str = "outbox_header_";
/// The delayed-message exchange reads this header, as a number of milliseconds.
pub const DELAY: &str = "x-delay";
/// Names that the broker acts on.
pub const BROKER_NAMES: [&str; 5] = ["CC", "BCC", "x-death", DELAY, "x-basic-type"];
/// Consumers rely on these even where the relay sets none.
const RESERVED_NAMES: [&str; 2] = ["outbox_position", "outbox_replay"];
/// Deeper values travel as JSON text, since clients decode tables by recursion.
const MAX_DEPTH: usize = 8;
/// The limits on one column's headers, which take many times their JSON's size in memory.
const MAX_BYTES: usize = 1024 * 1024;
const MAX_VALUES: usize = 10_000;
const TOO_LARGE: Problem = "is over the limit for headers of 1 MiB and 10,000 values";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Header {
    Null,
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(Text),
    Bytes(Vec<u8>),
    List(Vec<Header>),
    Table(Headers),
}

impl Header {
    /// Any text is accepted: what is not JSON, or fits no header type, stays text.
    pub fn from_json(json: &str) -> Self {
        Self::parse(json.trim(), 0)
    }

    /// The same, within the limits.
    pub fn from_row(json: &str) -> Result<Self, Problem> {
        if json.len() > MAX_BYTES || has_too_many_values(json) {
            return Err(TOO_LARGE);
        }
        Ok(Self::from_json(json))
    }

    fn parse(json: &str, depth: usize) -> Self {
        let parsed = match json.as_bytes().first() {
            // Within a value that was parsed, a string without escapes is what stands between its quotes.
            Some(b'"') if depth > 0 && memchr::memchr(b'\\', json.as_bytes()).is_none() => {
                json.get(1..json.len() - 1).map(|text| Self::Text(text.into()))
            }
            Some(b'"') => serde_json::from_str(json).ok().map(Self::Text),
            Some(b'{') if depth < MAX_DEPTH => {
                let fits = |fields: &Headers| depth == 0 || fields.iter().all(|(name, _)| is_short_text(name));
                object(json, depth + 1).filter(fits).map(Self::Table)
            }
            Some(b'[') if depth < MAX_DEPTH => serde_json::from_str::<Vec<&RawValue>>(json)
                .ok()
                .map(|items| Self::List(items.iter().map(|item| Self::parse(item.get(), depth + 1)).collect())),
            _ if json == "null" => Some(Self::Null),
            _ => json.parse().ok().map(Self::Bool).or_else(|| Self::number(json)),
        };
        parsed.unwrap_or_else(|| Self::Text(json.into()))
    }

    /// A number, if a 64-bit integer or float holds it without changing a digit.
    pub fn number(text: &str) -> Option<Self> {
        if let Ok(integer) = text.parse() {
            return Some(Self::Integer(integer));
        }
        let digits = |number: &str| {
            let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
            mantissa.replace(['.', '-', '+'], "").trim_matches('0').to_owned()
        };
        let float: f64 = text.parse().ok().filter(|_| text.contains(['.', 'e', 'E']))?;
        (float.is_finite() && digits(&format!("{float:e}")) == digits(text)).then_some(Self::Float(float))
    }

    /// Scalars as they read; lists and tables as JSON. `None` for a null.
    pub fn to_text(&self) -> Option<Text> {
        match self {
            Self::Null => None,
            Self::Text(text) => Some(text.clone()),
            other => Some(format_compact!("{}", other.to_json())),
        }
    }

    pub fn to_json(&self) -> serde_json::Value {
        match self {
            Self::Null => serde_json::Value::Null,
            Self::Bool(flag) => (*flag).into(),
            Self::Integer(integer) => (*integer).into(),
            Self::Float(float) => (*float).into(),
            Self::Text(text) => text.as_str().into(),
            Self::Bytes(bytes) => format!("\\x{}", hex::encode(bytes)).into(),
            Self::List(items) => items.iter().map(Self::to_json).collect(),
            Self::Table(fields) => fields.iter().map(|(name, value)| (name.as_str(), value.to_json())).collect(),
        }
    }

    /// Roughly the memory that the value takes.
    pub fn weight(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Text(text) => text.len(),
                Self::Bytes(bytes) => bytes.len(),
                Self::List(items) => items.iter().map(Self::weight).sum(),
                Self::Table(fields) => fields.iter().map(|(name, value)| name.len() + value.weight()).sum(),
                _ => 0,
            }
    }
}

/// Whether AMQP can carry the text as an id, a name or a routing key.
pub fn is_short_text(text: &str) -> bool {
    text.len() <= SHORT_TEXT_BYTES && !has_nul(text)
}

/// Counts the commas outside strings, so that nothing is built for a column that will be refused.
fn has_too_many_values(json: &str) -> bool {
    if json.len() < MAX_VALUES {
        return false;
    }
    let mut commas = 0;
    let mut is_in_string = false;
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => {
                bytes.next();
            }
            b',' if !is_in_string => commas += 1,
            _ => {}
        }
    }
    commas >= MAX_VALUES
}

/// A JSON object's fields. Of two with one name the last counts, as in `jsonb`.
fn object(json: &str, depth: usize) -> Option<Headers> {
    let Fields(fields) = serde_json::from_str(json).ok()?;
    let mut headers = Headers::with_capacity(fields.len());
    for (name, value) in fields {
        headers.push((name, Header::parse(value.get(), depth)));
    }
    Some(headers)
}

#[derive(Deserialize)]
struct Fields<'a>(#[serde(borrow)] BTreeMap<Text, &'a RawValue>);

/// The headers that a row's headers column stands for.
pub fn from_column(json: &str) -> Result<Headers, Problem> {
    Ok(match Header::from_row(json)? {
        Header::Table(fields) => fields,
        Header::Null => Headers::new(),
        Header::Text(text) if text.is_empty() => Headers::new(),
        other => vec![(WHOLE_COLUMN.into(), other)],
    })
}

/// The header of that name, or failing that the same name in another case or spelling.
pub fn find<'a>(headers: &'a Headers, name: &str) -> Option<&'a Header> {
    let exact = headers.iter().find(|(candidate, _)| candidate == name);
    exact.or_else(|| headers.iter().find(|(candidate, _)| same_name(candidate, name))).map(|(_, value)| value)
}

impl Message {
    /// Replaces the row's own headers, which cures any defect in them.
    pub fn set_custom_headers(&mut self, headers: Headers) {
        self.adopt_headers(headers);
        self.cure(Part::Headers);
    }

    /// The relay's headers must be in place, since they keep their names in a clash.
    pub(super) fn adopt_headers(&mut self, mut headers: Headers) {
        if let Some(id) = find(&headers, "correlation_id").and_then(Header::to_text).filter(|id| is_short_text(id)) {
            self.correlation_id = Some(id);
        }
        headers.retain(|header| !self.own_headers.contains(header));
        for index in 0..headers.len() {
            let taken =
                |name: &str| RESERVED_NAMES.contains(&name) || self.own_headers.iter().any(|(own, _)| own == name);
            let mut name = headers[index].0.clone();
            if BROKER_NAMES.contains(&name.as_str()) || taken(&name) {
                while taken(&name) || headers.iter().any(|(other, _)| *other == name) {
                    name.insert_str(0, PREFIX);
                }
                headers[index].0 = name;
            }
        }
        self.custom_headers = headers;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn carried(column: &str) -> serde_json::Value {
        let own_headers = vec![("event_type".into(), Header::Text("paid".into()))];
        let mut message = Message { own_headers, ..Message::default() };
        message.set_custom_headers(from_column(column).unwrap());
        Header::Table(message.custom_headers).to_json()
    }

    #[test]
    fn each_json_type_keeps_its_type() {
        let headers = json!({"s": "é\n", "i": -7, "f": 0.1, "b": true, "n": null, "l": [1, "x"], "o": {"k": 2}});
        assert_eq!(carried(&headers.to_string()), headers);
    }

    #[test]
    fn a_number_that_would_change_travels_as_its_digits() {
        for digits in ["9223372036854775808", "0.12345678901234567890", "1e999", "1e-999"] {
            assert_eq!(carried(&format!(r#"{{"n": {digits}}}"#)), json!({"n": digits}));
        }
        assert_eq!(carried(r#"{"a": 1.50, "b": 1E3, "c": 0.0}"#), json!({"a": 1.5, "b": 1000.0, "c": 0.0}));
    }

    #[test]
    fn a_column_that_is_no_object_is_carried_whole() {
        assert_eq!(carried(" [1] "), json!({"headers_json": [1]}));
        assert_eq!(carried("{broken"), json!({"headers_json": "{broken"}));
        assert_eq!((carried("null"), carried("")), (json!({}), json!({})));
    }

    #[test]
    fn names_with_another_meaning_are_prefixed_and_none_is_lost() {
        assert_eq!(
            carried(r#"{"CC": ["x"], "outbox_header_CC": 1, "event_type": "other"}"#),
            json!({"outbox_header_outbox_header_CC": ["x"], "outbox_header_CC": 1, "outbox_header_event_type": "other"})
        );
        assert_eq!(carried(r#"{"event_type": "paid"}"#), json!({}));
    }

    #[test]
    fn headers_past_the_limits_are_refused() {
        let list = |count: usize| format!("[{}]", vec!["1"; count].join(","));
        assert!(from_column(&list(MAX_VALUES)).is_ok());
        assert_eq!(from_column(&list(MAX_VALUES + 1)), Err(TOO_LARGE));
        let text = |size: usize| format!(r#"{{"t": "\"{}"}}"#, ",".repeat(size));
        assert!(from_column(&text(MAX_BYTES / 2)).is_ok());
        assert_eq!(from_column(&text(MAX_BYTES)), Err(TOO_LARGE));
    }

    #[test]
    fn deep_nesting_becomes_text() {
        let deep = format!(r#"{{"d": {}1{}}}"#, "[".repeat(10_000), "]".repeat(10_000));
        assert!(carried(&deep).to_string().contains(&"[".repeat(9_000)));
    }
}
