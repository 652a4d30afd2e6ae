//! The outbox's rules, free of I/O: what a row means, what may be sent next, and what may be confirmed.

mod assignment;
pub mod backoff;
mod cloudevents;
mod collection;
pub mod cursor;
pub mod definition;
pub mod delivery;
mod expression;
pub mod failure;
mod field;
pub mod headers;
mod interval;
mod json_path;
mod layout;
pub mod lsn;
pub mod mapping;
pub mod mark;
pub mod message;
pub mod pattern;
mod property;
pub mod publishing_id;
pub mod receipt;
pub mod refusal;
pub mod role;
pub mod row;
mod schedule;
mod shape;
pub mod shard;
mod skip;
pub mod tableless;
pub mod template;
mod value;

/// Short text stays inline, which spares the hot path most of its allocations.
pub type Text = compact_str::CompactString;

/// A hash that is stored or sent, and so must not change between releases or machines.
pub fn stable_hash(bytes: &[u8]) -> u64 {
    murmur3::murmur3_x64_128_of_slice(bytes, 0) as u64
}

/// For short text, a scan without a branch is quicker than a search.
fn has_nul(text: &str) -> bool {
    text.bytes().fold(false, |has_nul, byte| has_nul | (byte == 0))
}

/// Users' text with its control characters escaped, so that it cannot drive a terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}
