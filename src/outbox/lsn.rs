//! Positions in the write-ahead log.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Lsn(pub u64);

impl Lsn {
    pub fn bytes_after(self, earlier: Lsn) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl FromStr for Lsn {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let half = |digits: &str| u32::from_str_radix(digits, 16).ok().filter(|_| !digits.starts_with('+'));
        text.trim()
            .split_once('/')
            .and_then(|(high, low)| Some(Lsn(u64::from(half(high)?) << 32 | u64::from(half(low)?))))
            .ok_or_else(|| "an LSN is two hexadecimal numbers with a slash between them, such as 16/B374D848".into())
    }
}

impl From<Lsn> for String {
    fn from(lsn: Lsn) -> String {
        lsn.to_string()
    }
}

impl TryFrom<String> for Lsn {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// A message's place in commit order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub commit: Lsn,
    /// Counts a transaction's messages from 1. It is 0 for a message outside any transaction.
    pub index: u64,
}

impl Position {
    /// The earliest slot position from which the message is no longer sent.
    pub fn passed_at(self) -> Lsn {
        // A commit is known by where its record starts, a message outside a transaction by where it ends.
        Lsn(self.commit.0.saturating_add(u64::from(self.index > 0)))
    }
}

/// Fixed width, so that the text sorts as the position does.
impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Every message has one, and a padded number is written a character at a time.
        let mut text = [b'-'; 27];
        hex::encode_to_slice(self.commit.0.to_be_bytes(), &mut text[..16]).map_err(|_| fmt::Error)?;
        hex::encode_to_slice(&self.index.to_be_bytes()[3..], &mut text[17..]).map_err(|_| fmt::Error)?;
        text.make_ascii_uppercase();
        f.write_str(str::from_utf8(&text).map_err(|_| fmt::Error)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_lsn_is_read_as_postgres_writes_it() {
        assert_eq!(" 16/b374d848 ".parse(), Ok(Lsn(0x16_B374_D848)));
        assert_eq!(Lsn(0x16_0000_0848).to_string(), "16/848");
        for wrong in ["", "16", "1/2/3", "G/0", "+1/0", "100000000/0", "1/"] {
            assert!(wrong.parse::<Lsn>().is_err(), "{wrong}");
        }
    }

    #[test]
    fn position_text_sorts_in_commit_order() {
        let text = |commit, index| Position { commit: Lsn(commit), index }.to_string();
        assert!(text(0xF, 9) < text(0xF, 16) && text(0xF, u64::from(u32::MAX)) < text(0x10, 1));
        assert!(text(1, 0xFFF_FFFF) < text(1, 0x1000_0000));
    }
}
