//! A value as the application meant it, recovered from the text that Postgres renders.

use std::borrow::Cow;

use super::{collection, headers::Header, interval::Interval, json_path, role::Kind, schedule};

/// What is wrong with a value. It completes "which ...", and never quotes the value.
pub type Problem = &'static str;

pub const NULL: Problem = "is NULL";
pub const MISSING: Problem = "is missing";
pub const NOT_UTF8: Problem = "is not valid UTF-8";
pub const NOT_JSON: Problem = "cannot be read, because the column does not hold valid JSON";
const UNREADABLE: Problem = "is not in the form that Postgres gives its type";

#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    /// Its digits, as they were written.
    Number(Cow<'a, str>),
    Text(Cow<'a, str>),
    /// Its bytes, as they were written.
    Json(Cow<'a, str>),
    Bytes(Vec<u8>),
    Interval(Interval),
}

impl<'a> Value<'a> {
    pub fn read(kind: Kind, rendered: Option<&'a [u8]>) -> Result<Self, Problem> {
        let Some(rendered) = rendered else { return Ok(Self::Null) };
        if kind == Kind::Bytes {
            let digits = rendered.strip_prefix(b"\\x").ok_or(UNREADABLE)?;
            return hex::decode(digits).map(Self::Bytes).map_err(|_| UNREADABLE);
        }
        let text = simdutf8::basic::from_utf8(rendered).map_err(|_| NOT_UTF8)?;
        Ok(match kind {
            Kind::Json => Self::Json(text.into()),
            Kind::Padded => Self::Text(text.trim_end_matches(' ').into()),
            Kind::Integer | Kind::Decimal => Self::Number(text.into()),
            Kind::Bool => Self::Bool(text.starts_with('t')),
            Kind::Time => Self::Text(schedule::to_rfc3339(text)),
            // An interval can be `infinity`, which has no other form.
            Kind::Interval => Interval::parse(text).map_or(Self::Text(text.into()), Self::Interval),
            Kind::Hstore => Self::Json(collection::hstore_to_json(text).ok_or(UNREADABLE)?.into()),
            Kind::Array(element) => Self::Json(collection::array_to_json(text, element).ok_or(UNREADABLE)?.into()),
            _ => Self::Text(text.into()),
        })
    }

    /// What a piece of valid JSON stands for. A string loses its quotes; anything else keeps its bytes.
    pub fn from_json(json: &'a str) -> Result<Self, Problem> {
        let json = json.trim();
        Ok(match json.as_bytes().first() {
            Some(b'{' | b'[') => Self::Json(json.into()),
            Some(b'"') => Self::Text(Cow::Owned(serde_json::from_str(json).map_err(|_| NOT_UTF8)?)),
            Some(b'n') => Self::Null,
            Some(b't') => Self::Bool(true),
            Some(b'f') => Self::Bool(false),
            _ => Self::Number(json.into()),
        })
    }

    pub fn into_owned(self) -> Value<'static> {
        match self {
            Self::Null => Value::Null,
            Self::Bool(flag) => Value::Bool(flag),
            Self::Number(digits) => Value::Number(digits.into_owned().into()),
            Self::Text(text) => Value::Text(text.into_owned().into()),
            Self::Json(json) => Value::Json(json.into_owned().into()),
            Self::Bytes(bytes) => Value::Bytes(bytes),
            Self::Interval(interval) => Value::Interval(interval),
        }
    }

    /// `None` for a NULL, and for JSON's `null`.
    pub fn into_text(self) -> Result<Option<Cow<'a, str>>, Problem> {
        match self {
            Self::Json(json) if !json.starts_with(['{', '[']) => match Value::from_json(&json)?.into_owned() {
                Value::Null => Ok(None),
                value => value.into_source(),
            },
            other => other.into_source(),
        }
    }

    /// The same, but JSON stays as it was written, so that it can be parsed.
    pub fn into_source(self) -> Result<Option<Cow<'a, str>>, Problem> {
        Ok(Some(match self {
            Self::Null => return Ok(None),
            Self::Bool(flag) => Cow::Borrowed(if flag { "true" } else { "false" }),
            Self::Number(text) | Self::Text(text) | Self::Json(text) => text,
            Self::Bytes(bytes) => String::from_utf8(bytes).map_err(|_| NOT_UTF8)?.into(),
            Self::Interval(interval) => interval.to_string().into(),
        }))
    }

    /// The value at the end of a path into the JSON that this value holds.
    pub fn follow(self, path: &str, spelling: json_path::Spelling) -> Result<Self, Problem> {
        match self.into_source()?.ok_or(MISSING)? {
            Cow::Borrowed(json) => Value::from_json(json_path::follow(json, path, spelling)?),
            Cow::Owned(json) => Ok(Value::from_json(json_path::follow(&json, path, spelling)?)?.into_owned()),
        }
    }

    pub fn into_header(self) -> Result<Option<Header>, Problem> {
        Ok(Some(match self {
            Self::Null => return Ok(None),
            Self::Bool(flag) => Header::Bool(flag),
            Self::Number(digits) => Header::number(&digits).unwrap_or_else(|| Header::Text(digits.into())),
            Self::Text(text) => Header::Text(text.into()),
            Self::Json(json) => Header::from_row(&json)?,
            Self::Bytes(bytes) => Header::Bytes(bytes),
            Self::Interval(interval) => Header::Text(interval.to_string().into()),
        }))
    }
}
