//! What an active relay does beside delivering. None of it can confirm a position.

mod housekeeping;
mod watch;

pub use self::{housekeeping::Housekeeping, watch::Watch};
use crate::postgres::coverage::Leaf;

/// Partitions of one table that are new or rewritten, and so may have rows that did not pass through the slot.
pub struct ChangedLeaves {
    /// The table's place in the outbox.
    table: usize,
    leaves: Vec<Leaf>,
    /// The files of all its partitions now.
    files: Vec<u32>,
}
