//! libpq's password file.

use std::{io::ErrorKind, path::Path};

use crate::{
    net::text_file,
    outbox::failure::{Failure, Result},
};

/// The password for a host, port, database and user. As with libpq, the file need not exist.
pub fn look_up(path: &Path, wanted: [&str; 4]) -> Result<Option<String>> {
    let text = match text_file::read(path) {
        Ok(text) => text,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        // The server may not ask for a password at all.
        Err(error) => {
            tracing::warn!("cannot read the password file {path:?}: {error}");
            return Ok(None);
        }
    };
    match first_match(&text, wanted) {
        Some(password) if password.contains(char::REPLACEMENT_CHARACTER) => {
            Err(Failure::operator(format!("the password in {} is not UTF-8", path.display()), "save the file as UTF-8"))
        }
        password => Ok(password),
    }
}

fn first_match(text: &str, wanted: [&str; 4]) -> Option<String> {
    let entries = text.split(['\r', '\n']).map(str::trim_start).filter(|line| !line.starts_with('#')).map(fields);
    for entry in entries {
        let is_match = entry.iter().zip(wanted).all(|(field, wanted)| field == "*" || field == wanted);
        if is_match && let Some(password) = entry.get(wanted.len()) {
            return Some(password.clone());
        }
    }
    None
}

fn fields(line: &str) -> Vec<String> {
    let mut fields = Vec::new();
    let mut field = String::new();
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match character {
            ':' => fields.push(std::mem::take(&mut field)),
            '\\' => field.push(characters.next().unwrap_or('\\')),
            _ => field.push(character),
        }
    }
    fields.push(field);
    fields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_matching_line_counts() {
        let file = "# comment\r\nother:*:*:*:no\r\nh:*:db:u:a\\:b\r\n*:*:*:*:fallback";
        assert_eq!(first_match(file, ["h", "1", "db", "u"]).as_deref(), Some("a:b"));
        assert_eq!(first_match(file, ["x", "1", "db", "u"]).as_deref(), Some("fallback"));
    }
}
