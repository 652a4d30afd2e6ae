//! A connection URL, given outright or kept in a file.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use super::text_file;
use crate::outbox::failure::{Failure, Result};

/// Has no `Debug`, because it holds a password.
#[derive(Clone)]
pub enum Secret {
    Given(String),
    File {
        path: PathBuf,
        /// Whether this or any clone has found a URL in the file.
        was_read: Arc<AtomicBool>,
    },
}

impl Secret {
    pub fn file(path: PathBuf) -> Self {
        Self::File { path, was_read: Arc::default() }
    }

    /// Reads the file anew each time, so that a rotated password is used at the next connection.
    pub fn read(&self) -> Result<String> {
        let (path, was_read) = match self {
            Self::Given(text) => return Ok(unquoted(text).to_owned()),
            Self::File { path, was_read } => (path, was_read),
        };
        let unusable = |cause: &dyn std::fmt::Display| {
            let failure = Failure::outage(format!("cannot use {}: {cause}", path.display()));
            // A file that was good before is probably being replaced.
            if was_read.load(Ordering::Relaxed) { failure } else { failure.needs("put the URL in it, as UTF-8 text") }
        };
        let text = text_file::read(path).map_err(|error| unusable(&error))?;
        let lines: Vec<&str> = text.lines().filter(|line| !line.trim_start().starts_with('#')).collect();
        match unquoted(&lines.join("\n")) {
            "" => Err(unusable(&"it is empty")),
            url if url.contains([char::REPLACEMENT_CHARACTER, '\0']) => Err(unusable(&"it is not UTF-8")),
            url => {
                was_read.store(true, Ordering::Relaxed);
                Ok(url.to_owned())
            }
        }
    }
}

/// Without what editors and env files leave around a value: a byte order mark, space and quotes.
fn unquoted(text: &str) -> &str {
    let text = text.trim_start_matches('\u{feff}').trim();
    ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(text)
}
