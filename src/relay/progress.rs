//! What the relay is doing, for those who only watch.

use std::{
    sync::{Mutex, PoisonError},
    time::Instant,
};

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
    pub left_out: Counter,
    /// In the order of [`Reason::ALL`].
    pub refused: [Counter; Reason::ALL.len()],
    pub postgres_reconnects: Counter,
    pub broker_reconnects: Counter,
    pub commit_to_ack: Histogram,
    snapshot: Mutex<Snapshot>,
}

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    /// The process has got as far as delivering or standing by, so its flags and logins were right once.
    pub has_run: bool,
    pub active: bool,
    pub postgres_up: bool,
    /// Saving progress fails, though the session goes on.
    pub store_down: bool,
    pub broker_up: bool,
    pub in_flight: usize,
    pub in_window: usize,
    pub backfill_left: u64,
    pub oldest_pending: Option<Timestamp>,
    pub held: Counts,
    pub paused_types: usize,
    pub lag_bytes: u64,
    pub retained_bytes: u64,
    pub safe_bytes: Option<i64>,
    pub tables: usize,
    pub waiting_tables: usize,
    /// When the walsender was last seen decoding, during which it may be silent for long.
    pub sender_busy_at: Option<Instant>,
    /// By [`Trouble`].
    blockers: [Option<Blocker>; Trouble::COUNT],
}

/// What a blocker can be about. `status` shows the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    Broker,
    Message,
    Store,
    AbsentStandby,
    CountsAsStandby,
    LockedRows,
    RowWithoutId,
    WaitingTable,
    Slowdown,
}

impl Trouble {
    const COUNT: usize = Self::Slowdown as usize + 1;
}

impl Default for Progress {
    fn default() -> Self {
        Self {
            published: Counter::default(),
            retried: Counter::default(),
            allowed_unroutable: Counter::default(),
            left_out: Counter::default(),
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

    /// Returns whether the blocker is news. The same trouble keeps the time it began.
    pub(super) fn block(&self, trouble: Trouble, mut blocker: Blocker) -> bool {
        self.update(|now| {
            let earlier = now.blockers[trouble as usize].take();
            if let Some(earlier) = earlier.as_ref().filter(|earlier| earlier.message_id == blocker.message_id) {
                blocker.since = earlier.since;
            }
            let is_news = earlier.is_none_or(|earlier| earlier.cause != blocker.cause);
            now.blockers[trouble as usize] = Some(blocker);
            is_news
        })
    }

    /// Sets or clears the blocker, and logs one that is news.
    pub(super) fn report(&self, trouble: Trouble, blocker: Option<Blocker>) {
        match blocker {
            Some(blocker) if self.block(trouble, blocker.clone()) => tracing::warn!("{blocker}"),
            Some(_) => {}
            None => self.update(|now| now.unblock(trouble)),
        }
    }
}

impl Snapshot {
    pub fn blocker(&self) -> Option<&Blocker> {
        self.blockers.iter().flatten().next()
    }

    pub fn has(&self, trouble: Trouble) -> bool {
        self.blockers[trouble as usize].is_some()
    }

    pub(super) fn unblock(&mut self, trouble: Trouble) {
        self.blockers[trouble as usize] = None;
    }

    /// Starts over for the next session. What was undelivered still is, and goes on ageing meanwhile.
    pub(super) fn reset(&mut self) {
        *self = Self { oldest_pending: self.oldest_pending, has_run: self.has_run, ..Self::default() };
    }
}
