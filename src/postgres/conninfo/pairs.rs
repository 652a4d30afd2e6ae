//! Splits the two kinds of `key=value` list: libpq's, by spaces, and ADO.NET's, by semicolons.

use super::Pairs;
use crate::net::url_option::normalized;

const NO_LIST: &str = "it is neither a postgres:// URL nor a list of key=value";
const OPEN_QUOTE: &str = "a quoted value lacks its closing quote";

/// A semicolon is an ordinary character to libpq, but only a password or `options` has any use for one.
pub fn has_semicolons(text: &str) -> bool {
    let names_host = |(name, _): &(String, String)| ["host", "server"].contains(&normalized(name).as_str());
    let is_misread = |(name, value): &(String, String)| {
        let may_have_one = ["password", "sslpassword", "options", "application_name"].contains(&name.as_str());
        name.contains(';') || (value.contains(';') && !may_have_one)
    };
    match by_spaces(text) {
        Ok(pairs) if pairs.iter().any(is_misread) => true,
        Ok(pairs) if pairs.iter().any(names_host) => false,
        Ok(_) => by_semicolons(text).is_ok_and(|pairs| pairs.iter().any(names_host)),
        Err(_) => text.contains(';'),
    }
}

pub fn by_spaces(mut text: &str) -> Result<Pairs, &'static str> {
    let mut pairs = Pairs::new();
    while !text.trim().is_empty() {
        let pair = text.split_once('=').filter(|(name, _)| !name.trim().contains(char::is_whitespace));
        let (name, rest) = pair.ok_or(NO_LIST)?;
        let quoted = rest.trim_start().strip_prefix('\'');
        let mut characters = quoted.unwrap_or(rest.trim_start()).chars();
        let mut value = String::new();
        loop {
            match characters.next() {
                Some('\\') => value.extend(characters.next()),
                Some('\'') if quoted.is_some() => break,
                None if quoted.is_some() => return Err(OPEN_QUOTE),
                Some(character) if quoted.is_some() || !character.is_whitespace() => value.push(character),
                _ => break,
            }
        }
        pairs.push((name.trim().to_owned(), value));
        text = characters.as_str();
    }
    Ok(pairs)
}

pub fn by_semicolons(mut text: &str) -> Result<Pairs, &'static str> {
    let mut pairs = Pairs::new();
    loop {
        text = text.trim_start_matches(|character: char| character == ';' || character.is_whitespace());
        if text.is_empty() {
            return Ok(pairs);
        }
        let (name, rest) = text.split_once('=').filter(|(name, _)| !name.contains(';')).ok_or(NO_LIST)?;
        let (value, rest) = value_before_semicolon(rest.trim_start())?;
        // The host and the user are named in logs, and must not take in a password that follows a space.
        if value.to_ascii_lowercase().contains("password=") && !normalized(name).contains("password") {
            return Err("it separates its settings by both spaces and semicolons");
        }
        pairs.push((name.trim().to_owned(), value));
        text = rest;
    }
}

/// The value, and what follows it. Within quotes of either kind, that quote is written twice.
fn value_before_semicolon(text: &str) -> Result<(String, &str), &'static str> {
    let Some(quote) = text.chars().next().filter(|first| ['"', '\''].contains(first)) else {
        let (value, rest) = text.split_once(';').unwrap_or((text, ""));
        return Ok((value.trim_end().to_owned(), rest));
    };
    let mut value = String::new();
    let mut rest = &text[1..];
    loop {
        let (part, after) = rest.split_once(quote).ok_or(OPEN_QUOTE)?;
        value.push_str(part);
        let Some(after_doubled) = after.strip_prefix(quote) else { return Ok((value, after)) };
        value.push(quote);
        rest = after_doubled;
    }
}
