//! The one place where a file's bytes become text.

use std::{fs, io, path::Path};

/// Reads UTF-8, or UTF-16 behind a byte order mark, and drops the mark. Bytes that are neither become U+FFFD, so
/// a stray one in a comment does no harm. A caller that needs a value exactly must refuse that character.
pub fn read(path: &Path) -> io::Result<String> {
    let bytes = fs::read(path)?;
    let (text, _encoding, _had_errors) = encoding_rs::UTF_8.decode(&bytes);
    Ok(text.into_owned())
}
