//! Finds a part of a JSON document without rewriting it.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::{
    Text,
    role::same_name,
    value::{MISSING, NOT_JSON, Problem},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spelling {
    Exact,
    /// As for the names of headers: `correlation_id` also finds `Correlation-ID`.
    Any,
}

/// One level of a document. Of two fields with one name the last counts, as in `jsonb`.
pub enum Level<'a> {
    Object(BTreeMap<Text, &'a RawValue>),
    Array(Vec<&'a RawValue>),
    Scalar,
}

impl<'a> Level<'a> {
    pub fn parse(json: &'a str) -> Result<Self, Problem> {
        let json = trim(json);
        let level = match json.as_bytes().first() {
            Some(b'{') => serde_json::from_str(json).map(Self::Object),
            Some(b'[') => serde_json::from_str(json).map(Self::Array),
            _ => serde_json::from_str::<&RawValue>(json).map(|_| Self::Scalar),
        };
        // The parser's own message is not used, because it can quote the document.
        level.map_err(|_| NOT_JSON)
    }

    pub fn get(&self, key: &str, spelling: Spelling) -> Option<&'a str> {
        let found = match self {
            Self::Object(fields) => fields.get(key).or_else(|| {
                let mut alike = fields.iter().filter(|(name, _)| spelling == Spelling::Any && same_name(name, key));
                alike.next().map(|(_, value)| value)
            }),
            Self::Array(items) => items.get(key.parse::<usize>().ok()?),
            Self::Scalar => None,
        };
        found.map(|value| value.get())
    }
}

/// The document without the byte order mark and the space around it.
pub fn trim(json: &str) -> &str {
    json.trim_start_matches('\u{feff}').trim()
}

/// Follows keys and indexes that are parted by dots. The last key may have dots of its own.
pub fn follow<'a>(mut json: &'a str, mut path: &str, spelling: Spelling) -> Result<&'a str, Problem> {
    loop {
        let level = Level::parse(json)?;
        if let Some(found) = level.get(path, spelling) {
            return Ok(found);
        }
        let (key, rest) = path.split_once('.').ok_or(MISSING)?;
        json = level.get(key, spelling).ok_or(MISSING)?;
        path = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_leads_through_objects_and_arrays_to_untouched_bytes() {
        let json = "\u{feff} {\"a\": [0, {\"b.c\": { \"n\" : 12.50 }}], \"X-Y\": 1}";
        assert_eq!(follow(json, "a.1.b.c", Spelling::Exact), Ok(r#"{ "n" : 12.50 }"#));
        assert_eq!(follow(json, "x_y", Spelling::Any), Ok("1"));
        for absent in ["x_y", "a.2", "a.0.b", "a.", ""] {
            assert_eq!(follow(json, absent, Spelling::Exact), Err(MISSING), "{absent}");
        }
        assert_eq!(follow(r#"{"a": 1, "#, "a", Spelling::Exact), Err(NOT_JSON));
    }
}
