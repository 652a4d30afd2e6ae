//! What the relay is doing, for those who only watch.

use std::sync::{Mutex, PoisonError};

use jiff::Timestamp;
use prometheus_client::metrics::{counter::Counter, histogram::Histogram};

use crate::{
    outbox::refusal::Reason,
    postgres::state::{held::Counts, record::Blocker},
};

const LATENCY_BUCKETS: [f64; 14] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 15.0, 60.0, 300.0, 3600.0];

pub struct Progress {
    pub published: Counter,
    pub retried: Counter,
    pub allowed_unroutable: Counter,
    /// In the order of [`Reason::ALL`].
    pub refused: [Counter; Reason::ALL.len()],
    pub postgres_reconnects: Counter,
    pub broker_reconnects: Counter,
    pub commit_to_ack: Histogram,
    snapshot: Mutex<Snapshot>,
}

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub active: bool,
    pub postgres_up: bool,
    pub broker_up: bool,
    pub in_flight: usize,
    pub in_window: usize,
    pub backfill_left: u64,
    pub oldest_pending: Option<Timestamp>,
    pub held: Counts,
    pub lag_bytes: u64,
    pub retained_bytes: u64,
    pub safe_bytes: Option<i64>,
    pub broker_blocker: Option<Blocker>,
    pub postgres_blocker: Option<Blocker>,
}

impl Default for Progress {
    fn default() -> Self {
        Self {
            published: Counter::default(),
            retried: Counter::default(),
            allowed_unroutable: Counter::default(),
            refused: Default::default(),
            postgres_reconnects: Counter::default(),
            broker_reconnects: Counter::default(),
            commit_to_ack: Histogram::new(LATENCY_BUCKETS),
            snapshot: Mutex::default(),
        }
    }
}

impl Progress {
    pub fn snapshot(&self) -> Snapshot {
        self.update(|now| now.clone())
    }

    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Snapshot) -> T) -> T {
        change(&mut self.snapshot.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Sets what keeps the broker from taking messages. The same trouble keeps the time it began.
    pub(super) fn block(&self, blocker: Option<Blocker>) {
        self.update(|now| {
            let earlier = now.broker_blocker.take();
            now.broker_blocker = blocker.map(|blocker| {
                let since = earlier
                    .filter(|earlier| earlier.message_id == blocker.message_id)
                    .map_or(blocker.since, |earlier| earlier.since);
                Blocker { since, ..blocker }
            });
        });
    }
}

impl Snapshot {
    pub fn blocker(&self) -> Option<&Blocker> {
        self.broker_blocker.as_ref().or(self.postgres_blocker.as_ref())
    }
}
