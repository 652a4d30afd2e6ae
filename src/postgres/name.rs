//! Names of slots and tables, as users type them.

use std::{fmt, ops::Deref, str::FromStr};

use super::identifier;
use crate::outbox::failure::Failure;

const MAX_NAME_BYTES: usize = 63;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlotName(String);

impl FromStr for SlotName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, allowed) = (text.trim(), |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_');
        if (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(allowed) {
            return Ok(Self(name.into()));
        }
        let tidy = name.to_lowercase().replace(|c| !allowed(c), "_");
        let example = if tidy.is_empty() || tidy.len() > MAX_NAME_BYTES { "orders_outbox" } else { &tidy };
        Err(format!(
            "Postgres allows 1 to 63 lower-case letters, digits and underscores in a slot name, as in {example}"
        ))
    }
}

impl Deref for SlotName {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for SlotName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// `[schema.]table`, each part bare or in double quotes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableName {
    /// Each part as typed, and whether it was quoted.
    parts: Vec<(String, bool)>,
}

impl TableName {
    pub fn read(text: &str) -> crate::outbox::failure::Result<Self> {
        text.parse().map_err(|rule| Failure::operator(format!("--table {text} is no table name"), rule))
    }

    /// As SQL reads the name: bare parts are folded to lower case.
    pub fn folded(&self) -> String {
        self.join(|part, quoted| if quoted { part.into() } else { part.to_ascii_lowercase() })
    }

    /// As typed, for when a shell has eaten the quotes.
    pub fn verbatim(&self) -> String {
        self.join(|part, _| part.into())
    }

    /// Whether an unquoted part has a `*` in it.
    pub fn is_pattern(&self) -> bool {
        self.parts.iter().any(|(part, quoted)| !quoted && part.contains('*'))
    }

    /// The schema, if there is one, and the table, as patterns for LIKE.
    pub fn like(&self) -> (Option<String>, String) {
        let mut patterns = self.parts.iter().rev().map(|(part, quoted)| {
            let escaped = part.replace('\\', "\\\\").replace('%', "\\%").replace('_', "\\_");
            if *quoted { escaped } else { escaped.to_ascii_lowercase().replace('*', "%") }
        });
        let table = patterns.next().unwrap_or_default();
        (patterns.next(), table)
    }

    /// Whether `typed`, which may lack the schema, names the table that has this full name.
    pub fn is_named_by(&self, typed: &Self) -> bool {
        let mut pairs = self.parts.iter().rev().zip(typed.parts.iter().rev());
        pairs.all(|((own, _), (part, quoted))| own == part || (!quoted && *own == part.to_ascii_lowercase()))
    }

    pub fn schema_and_table(&self) -> Option<(String, String)> {
        let [(schema, _), (table, _)] = &self.parts[..] else { return None };
        Some((schema.clone(), table.clone()))
    }

    pub fn has_schema_pattern(&self) -> bool {
        matches!(&self.parts[..], [(schema, false), _] if schema.contains('*'))
    }

    pub fn quoted_schema(&self) -> Option<String> {
        (self.parts.len() == 2).then(|| Self { parts: self.parts[..1].to_vec() }.folded())
    }

    fn join(&self, spell: impl Fn(&str, bool) -> String) -> String {
        self.parts.iter().map(|(part, quoted)| quote(&spell(part, *quoted))).collect::<Vec<_>>().join(".")
    }
}

/// Quotes a name, unless it is plain and has an underscore, which no keyword that matters here does.
pub fn quote(name: &str) -> String {
    let is_plain =
        name.parse::<SlotName>().is_ok_and(|plain| *plain == *name) && !name.starts_with(|c: char| c.is_ascii_digit());
    let may_be_keyword =
        !name.contains('_') || ["current_", "session_", "system_"].iter().any(|word| name.starts_with(word));
    if is_plain && !may_be_keyword { name.into() } else { identifier(name) }
}

impl FromStr for TableName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut parts, mut in_quotes) = (vec![String::new()], false);
        for character in text.chars() {
            in_quotes ^= character == '"';
            match parts.last_mut() {
                Some(part) if in_quotes || character != '.' => part.push(character),
                _ => parts.push(String::new()),
            }
        }
        let unquote = |part: &String| match part.trim().strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
            Some(inner) => Some((inner.replace("\"\"", "\""), true)),
            None => (!part.contains('"')).then(|| (part.trim().to_owned(), false)),
        };
        let is_sound =
            |(part, _): &(String, bool)| (1..=MAX_NAME_BYTES).contains(&part.len()) && !part.contains(char::is_control);
        match parts.iter().map(unquote).collect::<Option<Vec<_>>>() {
            Some(parts) if !in_quotes && parts.len() <= 2 && parts.iter().all(is_sound) => Ok(Self { parts }),
            _ => Err("write TABLE or SCHEMA.TABLE, with double quotes around a part that needs them".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn table_names_are_read_as_sql_reads_them() {
        let folded = |text: &str| text.parse::<TableName>().map(|name| name.folded());
        assert_eq!(folded(" Outbox_Messages ").unwrap(), "outbox_messages");
        assert_eq!(folded(r#"App . "My ""Out.box""#).unwrap(), r#""app"."My ""Out.box""#);
        assert_eq!(folded("x; DROP TABLE y").unwrap(), r#""x; drop table y""#);
        for wrong in ["", "a.b.c", "\"open", "a\"b\"", "a."] {
            assert!(folded(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn a_mistyped_slot_name_gets_a_valid_one_suggested() {
        assert!("Orders-Outbox".parse::<SlotName>().unwrap_err().ends_with("orders_outbox"));
    }
}
