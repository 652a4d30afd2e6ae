//! Works out which rows of the table are surely delivered.
//!
//! A sample is the oldest running transaction id, and then the WAL position. Every older transaction
//! had ended by that position. So once the cursor reaches it, every row that the slot carried and
//! whose `xmin` is older is settled. Rows that the slot did not carry are recorded as exceptions.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::lsn::Lsn;

const MAX_SAMPLES: usize = 512;

/// What is proven about a table's rows. Transaction ids are 64 bits wide, so they do not wrap.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Horizon {
    /// Rows of older transactions are delivered, but for the exceptions. 0 proves nothing.
    pub below: u64,
    /// Exceptions too large to list by id.
    pub gaps: Vec<Gap>,
    pub partitions: Partitions,
}

/// The partitions that have been examined, by oid, each with the transaction that attached it and its file.
/// A table without partitions counts as its own, attached by 0.
pub type Partitions = BTreeMap<u32, (u32, u32)>;

/// Rows that the slot may not have carried. A row that matches by either measure is in doubt, because
/// an UPDATE gives a row a new transaction id and wraparound makes old ids look new.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gap {
    pub partition: Option<u32>,
    /// From the first up to, but without, the second.
    pub transactions: (u64, u64),
    /// The first and last creation time, as Postgres reads them, if the table records one.
    pub created: Option<(String, String)>,
}

#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub oldest_running: u64,
    pub next_transaction: u64,
    pub wal: Lsn,
}

/// Samples waiting for the cursor. They must not outlive a connection: a crash can reuse transaction ids.
#[derive(Debug, Default)]
pub struct Samples {
    waiting: VecDeque<Sample>,
    /// Storing a horizon is itself a transaction. It is worth one only until the horizon gets here.
    wanted: u64,
}

impl Samples {
    /// `rows_changed`: the table may have rows that no earlier sample covers.
    pub fn push(&mut self, sample: Sample, rows_changed: bool) {
        if rows_changed {
            self.wanted = sample.next_transaction;
        }
        if self.waiting.len() == MAX_SAMPLES {
            self.waiting = self.waiting.iter().copied().step_by(2).collect();
        }
        self.waiting.push_back(sample);
    }

    /// A horizon newer than `stored`, if the cursor proves one that is worth storing.
    pub fn reached(&mut self, cursor: Lsn, stored: u64) -> Option<u64> {
        let reached = std::iter::from_fn(|| self.waiting.pop_front_if(|sample| sample.wal <= cursor)).last()?;
        (reached.oldest_running > stored && stored < self.wanted).then_some(reached.oldest_running)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(oldest_running: u64, next_transaction: u64, wal: u64) -> Sample {
        Sample { oldest_running, next_transaction, wal: Lsn(wal) }
    }

    #[test]
    fn a_sample_counts_only_once_the_cursor_reaches_it() {
        let mut samples = Samples::default();
        samples.push(sample(10, 12, 100), true);
        samples.push(sample(20, 20, 200), true);
        assert_eq!(samples.reached(Lsn(99), 0), None);
        assert_eq!(samples.reached(Lsn(199), 0), Some(10));
        assert_eq!(samples.reached(Lsn(200), 10), Some(20));
    }

    #[test]
    fn the_relays_own_writes_do_not_call_for_more() {
        let mut samples = Samples::default();
        samples.push(sample(10, 10, 100), true);
        assert_eq!(samples.reached(Lsn(100), 0), Some(10));
        samples.push(sample(11, 11, 200), false);
        assert_eq!(samples.reached(Lsn(200), 10), None);
    }

    #[test]
    fn a_long_stall_keeps_a_bounded_number_of_samples() {
        let mut samples = Samples::default();
        (1..10_000).for_each(|n| samples.push(sample(n, n, n), true));
        assert!(samples.waiting.len() <= MAX_SAMPLES);
        assert_eq!(samples.reached(Lsn(10_000), 0), Some(9_999));
    }
}
