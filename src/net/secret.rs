//! A connection URL, given outright or kept in a file.

use std::path::PathBuf;

use crate::outbox::failure::{Failure, Result};

/// Has no `Debug`, because it holds a password.
#[derive(Clone)]
pub enum Secret {
    Given(String),
    File(PathBuf),
}

impl Secret {
    /// Reads the file anew each time, so that a rotated password is used at the next connection.
    pub fn read(&self) -> Result<String> {
        let path = match self {
            Self::Given(text) => return Ok(text.trim().to_owned()),
            Self::File(path) => path,
        };
        let unusable = |cause: &dyn std::fmt::Display| {
            Failure::operator(format!("cannot use {}: {cause}", path.display()), "put the URL in it, as UTF-8 text")
        };
        let text = std::fs::read_to_string(path).map_err(|error| unusable(&error))?;
        match text.trim_start_matches('\u{feff}').trim() {
            "" => Err(unusable(&"it is empty")),
            url => Ok(url.to_owned()),
        }
    }
}
