//! Receipts: the evidence that a row of the table has been dealt with.
//!
//! An id alone does not name a row for good, since `TRUNCATE ... RESTART IDENTITY` hands it out again. So a
//! receipt covers a row only if the row is no younger than the newest that the receipt was written for. Where
//! that proves little, because the id is no uuid or the table has no creation time, the payload's checksum has to
//! match too.

use std::sync::Arc;

use md5::{Digest, Md5};
use serde::{Deserialize, Serialize};

use super::role::Kind;

/// A checksum covers this much of each end of a payload.
pub const CHECKSUM_BYTES: usize = 1024;

/// Has room for a uuid or a time, so that a key needs no allocation.
pub type KeyText = smallstr::SmallString<[u8; 40]>;

/// What a receipt says about the row that a message was made from. Held messages store it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RowKey {
    /// The name under which the slot knows the table.
    pub table: Arc<str>,
    /// The id column as Postgres renders it, whatever the message's id is.
    pub id: KeyText,
    pub id_kind: IdKind,
    /// The creation time as Postgres renders it.
    pub created: Option<KeyText>,
    pub checksum: Option<i32>,
}

/// How ids are packed in a receipt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IdKind {
    Uuid,
    Integer,
    Text,
}

impl IdKind {
    pub fn of(column: Kind) -> Self {
        match column {
            Kind::Uuid => Self::Uuid,
            Kind::Integer => Self::Integer,
            _ => Self::Text,
        }
    }

    /// For an id whose column's type is not known. Only a text that reads back the same is packed as a uuid.
    pub fn of_text(id: &str) -> Self {
        let is_uuid = id.parse::<uuid::Uuid>().is_ok_and(|uuid| uuid.to_string() == id);
        if is_uuid { Self::Uuid } else { Self::Text }
    }

    pub fn needs_checksum(self, has_creation_time: bool) -> bool {
        self != Self::Uuid || !has_creation_time
    }
}

/// The checksum of a payload column as Postgres renders it. `OutboxTable::checksum` is the same in SQL.
pub fn checksum(rendered: &[u8]) -> i32 {
    let (head, rest) = rendered.split_at(rendered.len().min(CHECKSUM_BYTES));
    let tail = &rest[rest.len().saturating_sub(CHECKSUM_BYTES)..];
    let digest = Md5::new().chain_update(head).chain_update(tail).finalize();
    i32::from_be_bytes([digest[0], digest[1], digest[2], digest[3]])
}
