//! Notices when the rule of one message of an aggregate in flight is what makes delivery fall behind.

use std::time::{Duration, Instant};

use super::window::Window;

const PERIOD: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Slowdown {
    period_began: Instant,
    /// Verdicts in this period, and those of them that a backlog was waiting for because of the rule.
    verdicts: u32,
    awaited: u32,
    /// What the last whole period showed.
    was_slowed: bool,
}

impl Slowdown {
    pub fn new(now: Instant) -> Self {
        Self { period_began: now, verdicts: 0, awaited: 0, was_slowed: false }
    }

    pub fn is_slowed(&self, now: Instant) -> bool {
        self.was_slowed && now - self.period_began < 2 * PERIOD
    }

    /// Call it for each acknowledgement, before the window hears of it.
    pub fn observe(&mut self, window: &Window, now: Instant) {
        if now - self.period_began >= PERIOD {
            // A single verdict that was long in coming shows a slow broker, and says nothing of the rule.
            let was_slowed = self.awaited >= 10 && self.awaited > self.verdicts / 2;
            // The counts are stale if the verdicts stopped for a whole period.
            let was_slowed = was_slowed && now - self.period_began < 2 * PERIOD;
            *self = Self { was_slowed, ..Self::new(now) };
        }
        let has_backlog = !window.has_room() || window.oldest().is_some_and(|entry| now - entry.read_at > PERIOD / 2);
        self.verdicts += 1;
        if has_backlog && window.waits_for_aggregate() && !window.keeps_broker_busy() {
            self.awaited += 1;
        }
    }
}
