//! When the next request to the database is due, and when a stop has waited long enough.

use std::time::{Duration, Instant};

/// Progress is saved this often while there is any.
const SAVE_INTERVAL: Duration = Duration::from_millis(400);
/// A fast run of messages is saved sooner, since a crash repeats all that is not saved.
const EARLY_SAVE_INTERVAL: Duration = Duration::from_millis(40);
const EARLY_SAVE_RECEIPTS: usize = 256;
/// Each table takes a row of receipts in each save, so a save comes early only if those rows are well filled.
const EARLY_SAVE_RECEIPTS_PER_TABLE: usize = 32;
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A drain ends after this long without a settled message, or after a tenth of it if the cause is known.
const DRAIN_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Schedule {
    pub saved_at: Instant,
    pub checked_at: Instant,
    /// When a message last settled, or the stop came.
    pub moved_at: Instant,
}

impl Schedule {
    pub fn new(now: Instant) -> Self {
        Self { saved_at: now, checked_at: now, moved_at: now }
    }

    pub fn save_at(&self, receipts: usize, tables: usize) -> Instant {
        let is_early = receipts >= EARLY_SAVE_RECEIPTS.max(tables * EARLY_SAVE_RECEIPTS_PER_TABLE);
        self.saved_at + if is_early { EARLY_SAVE_INTERVAL } else { SAVE_INTERVAL }
    }

    /// In trouble an operator is waiting to see the cause, or to have the message held.
    pub fn check_at(&self, is_in_trouble: bool) -> Instant {
        self.checked_at + if is_in_trouble { CHECK_INTERVAL / 4 } else { CHECK_INTERVAL }
    }

    pub fn give_up_at(&self, is_in_trouble: bool) -> Instant {
        self.moved_at + if is_in_trouble { DRAIN_PATIENCE / 10 } else { DRAIN_PATIENCE }
    }
}
