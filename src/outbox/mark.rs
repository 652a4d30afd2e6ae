//! A test on one column of a row, as in `--sent-when status=SENT`. It is a value, never SQL.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub column: String,
    /// `None` stands for any value but NULL.
    pub value: Option<String>,
}

impl FromStr for Mark {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (column, value) = match text.split_once('=') {
            Some((column, value)) => (column.trim(), Some(value.trim().to_owned())),
            None => (text.trim(), None),
        };
        if column.is_empty() || text.contains(char::is_control) {
            return Err("write COLUMN or COLUMN=VALUE, as in status=SENT".into());
        }
        Ok(Self { column: column.into(), value })
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.value {
            Some(value) => write!(f, "{}={value}", self.column),
            None => f.write_str(&self.column),
        }
    }
}
