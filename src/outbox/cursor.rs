//! Places in a source of messages.

use super::lsn::Lsn;

/// A message's number in the order of reading.
pub type Ticket = u64;

/// A point from which a source can be read again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Checkpoint {
    /// Zero in a source that is not the WAL.
    pub lsn: Lsn,
    /// How many messages the source had numbered at this point.
    pub count: u64,
}

impl Checkpoint {
    pub fn after(count: u64) -> Self {
        Self { lsn: Lsn(0), count }
    }
}
