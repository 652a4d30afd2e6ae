//! A connection URL, given outright or kept in a file.

use std::{cell::Cell, path::PathBuf};

use crate::outbox::failure::{Failure, Result};

/// Has no `Debug`, because it holds a password.
#[derive(Clone)]
pub enum Secret {
    Given(String),
    File { path: PathBuf, was_read: Cell<bool> },
}

impl Secret {
    pub fn file(path: PathBuf) -> Self {
        Self::File { path, was_read: Cell::new(false) }
    }

    /// Reads the file anew each time, so that a rotated password is used at the next connection.
    pub fn read(&self) -> Result<String> {
        let (path, was_read) = match self {
            Self::Given(text) => return Ok(bare(text).to_owned()),
            Self::File { path, was_read } => (path, was_read),
        };
        let unusable = |cause: &dyn std::fmt::Display| {
            let failure = Failure::outage(format!("cannot use {}: {cause}", path.display()));
            // A file that was good before is probably being replaced.
            if was_read.get() { failure } else { failure.needs("put the URL in it, as UTF-8 text") }
        };
        let text = std::fs::read_to_string(path).map_err(|error| unusable(&error))?;
        match bare(&text) {
            "" => Err(unusable(&"it is empty")),
            url => {
                was_read.set(true);
                Ok(url.to_owned())
            }
        }
    }
}

/// Without what editors and env files leave around a value: a byte order mark, space and quotes.
fn bare(text: &str) -> &str {
    let text = text.trim_start_matches('\u{feff}').trim();
    ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(text)
}
