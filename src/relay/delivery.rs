//! The window, shared between a source that fills it and the link that empties it.

use std::{
    cell::{Cell, Ref, RefCell},
    time::{Duration, Instant},
};

use tokio::sync::{Notify, futures::Notified};

use super::{log, progress::Progress};
use crate::outbox::{
    cursor::Checkpoint,
    lsn::Lsn,
    message::Message,
    window::{Entry, Outcome, Rules, Window},
};

/// A drain ends after this long without a settled message, or after a tenth of it if the cause is known.
const DRAIN_PATIENCE: Duration = Duration::from_secs(10);

pub struct Delivery<'a> {
    pub progress: &'a Progress,
    pub rules: Rules,
    pub allow_unroutable: &'a [String],
    /// Whether the gauges and the blocker are about this delivery. Held retries only add to the counters.
    pub is_main: bool,
    window: RefCell<Window>,
    on_settled: &'a dyn Fn(Entry, Outcome),
    changed: Notify,
    /// When a message last settled, or the window was last empty.
    moved_at: Cell<Instant>,
}

impl<'a> Delivery<'a> {
    pub fn new(
        progress: &'a Progress,
        rules: Rules,
        allow_unroutable: &'a [String],
        start: Checkpoint,
        on_settled: &'a dyn Fn(Entry, Outcome),
    ) -> Self {
        let (window, moved_at) = (RefCell::new(Window::new(rules, start)), Cell::new(Instant::now()));
        Self { progress, rules, allow_unroutable, is_main: true, window, on_settled, changed: Notify::new(), moved_at }
    }

    pub fn window(&self) -> Ref<'_, Window> {
        self.window.borrow()
    }

    /// Changes the window, accounts for what that settled, and wakes whoever waits.
    pub fn update<T>(&self, change: impl FnOnce(&mut Window, Instant) -> T) -> T {
        let (mut window, now) = (self.window.borrow_mut(), Instant::now());
        if window.is_empty() {
            self.moved_at.set(now);
        }
        let result = change(&mut window, now);
        let mut clock = None;
        while let Some((entry, outcome)) = window.pop_settled() {
            self.moved_at.set(now);
            self.account(&entry, outcome, *clock.get_or_insert_with(|| jiff::Timestamp::now().as_microsecond()));
            (self.on_settled)(entry, outcome);
        }
        if self.is_main {
            self.progress.update(|snapshot| {
                (snapshot.in_flight, snapshot.in_window) = (window.in_flight(), window.len());
                snapshot.oldest_pending = window.oldest().map(|entry| entry.message.time());
                if clock.is_some() && window.stuck().is_none() {
                    snapshot.broker_blocker.take_if(|blocker| blocker.message_id.is_some());
                }
            });
        }
        self.wake();
        result
    }

    fn account(&self, entry: &Entry, outcome: Outcome, now_micros: i64) {
        log::settled(entry, outcome);
        match outcome {
            Outcome::Published => self.progress.published.inc(),
            Outcome::Unrouted => self.progress.allowed_unroutable.inc(),
            Outcome::Held => return,
        };
        if entry.message.position.is_some() {
            self.progress.commit_to_ack.observe(now_micros.saturating_sub(entry.message.timestamp).max(0) as f64 / 1e6);
        }
    }

    /// For a change outside the window that a condition given to [`Self::until`] reads.
    pub fn wake(&self) {
        self.changed.notify_waiters();
    }

    pub fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    /// Cancel-safe.
    pub async fn until(&self, holds: impl Fn(&Window) -> bool) {
        while !holds(&self.window()) {
            self.changed().await;
        }
    }

    /// How long messages have waited without one of them settling.
    pub fn stalled_for(&self) -> Duration {
        if self.window().is_empty() { Duration::ZERO } else { self.moved_at.get().elapsed() }
    }

    /// Adds a row from the table. Its checkpoint is the row before it, since two rows with one id share a number.
    pub fn push_row(&self, message: Message) {
        self.update(|window, now| {
            window.cursor.reach(Checkpoint { lsn: Lsn(0), count: message.sequence.saturating_sub(1) });
            window.push(message, now);
        });
    }

    /// Ends when waiting any longer for a drain is of no use.
    pub async fn give_up(&self, timeout: Duration) {
        let started = Instant::now();
        let patience =
            || if self.progress.snapshot().broker_blocker.is_some() { DRAIN_PATIENCE / 10 } else { DRAIN_PATIENCE };
        while started.elapsed() < timeout && self.stalled_for().min(started.elapsed()) < patience() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        tracing::warn!(
            unconfirmed = self.window().len(),
            "letting go before everything read was delivered; the slot keeps the rest"
        );
    }
}
