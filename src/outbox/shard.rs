//! Splits a table among relays by a hash of the aggregate id.
//!
//! The hash is written twice, because Postgres filters rows and the relay filters tableless messages.
//! It is the first byte of an MD5: never negative, and made of functions that a row filter may call.

use std::{fmt, str::FromStr};

use md5::{Digest, Md5};
use serde::{Deserialize, Serialize};

use super::role::Kind;

/// One byte of hash spreads evenly enough over this many.
const MAX_SHARDS: u8 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    pub index: u8,
    pub count: u8,
}

impl Shard {
    /// Whether the shard has this aggregate id, as it would be stored in a column of that kind. NULL falls to shard 0.
    pub fn owns(self, aggregate_id: Option<&str>, kind: Kind) -> bool {
        let hash = |id: &str| {
            let typed = match kind {
                Kind::Uuid => id.parse().ok().map(|uuid: uuid::Uuid| Md5::digest(uuid.as_bytes())),
                Kind::Integer => id.parse().ok().map(|integer: i64| Md5::digest(integer.to_be_bytes())),
                _ => None,
            };
            typed.unwrap_or_else(|| Md5::digest(id))[0]
        };
        aggregate_id.map_or(0, hash) % self.count == self.index
    }

    /// Whether two relays have different shards of one split, and so share no row.
    pub fn are_siblings(one: Option<Self>, other: Option<Self>) -> bool {
        one.zip(other).is_some_and(|(one, other)| one.count == other.count && one.index != other.index)
    }

    /// The hash values that the shard owns.
    pub fn buckets(self) -> impl Iterator<Item = u8> {
        (self.index..=u8::MAX).step_by(self.count.into())
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

impl FromStr for Shard {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.split_once('/')
            .and_then(|(index, count)| {
                Some(Self { index: index.trim().parse().ok()?, count: count.trim().parse().ok()? })
            })
            .filter(|shard| shard.index < shard.count && shard.count <= MAX_SHARDS)
            .ok_or_else(|| {
                format!("write INDEX/COUNT, counting from 0, such as 0/4 to 3/4, with at most {MAX_SHARDS} shards")
            })
    }
}
