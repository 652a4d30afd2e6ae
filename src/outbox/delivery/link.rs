//! The deadlines of the link to the broker.

use std::time::{Duration, Instant};

use super::events::Action;
use crate::outbox::backoff;

/// How long the broker may leave every message in flight unanswered. It doubles each time that it runs
/// out, so that a message too large for a slow link still gets through.
const CONFIRM_DEADLINE: Duration = Duration::from_secs(20);
const MAX_DOUBLINGS: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Down {
        retry_at: Instant,
    },
    /// The driver is connecting or disconnecting, and will say how that ends.
    Changing,
    Up {
        since: Instant,
    },
}

#[derive(Debug)]
pub struct Link {
    state: State,
    /// When the broker last answered, or had nothing to answer.
    heard_at: Instant,
    is_blocked: bool,
    /// Both count since the last verdict.
    failures: u32,
    deadlines_missed: u32,
}

impl Link {
    pub fn new(now: Instant) -> Self {
        Self {
            state: State::Down { retry_at: now },
            heard_at: now,
            is_blocked: false,
            failures: 0,
            deadlines_missed: 0,
        }
    }

    pub fn is_up(&self) -> bool {
        matches!(self.state, State::Up { .. })
    }

    /// After a missed deadline a new connection proves nothing. The next verdict does.
    pub fn is_in_trouble(&self) -> bool {
        self.is_blocked || self.deadlines_missed > 0 || (!self.is_up() && self.failures > 0)
    }

    pub fn failures(&self) -> u32 {
        self.failures
    }

    pub fn connected(&mut self, now: Instant) {
        self.state = State::Up { since: now };
        self.heard_at = now;
    }

    pub fn lost(&mut self, now: Instant) {
        if matches!(self.state, State::Up { since } if now - since > CONFIRM_DEADLINE) {
            self.failures = 0;
        }
        self.failures += 1;
        self.is_blocked = false;
        self.state = State::Down { retry_at: now + backoff::waiting(self.failures) };
    }

    pub fn set_blocked(&mut self, is_blocked: bool, now: Instant) {
        self.is_blocked = is_blocked;
        self.heard_at = now;
    }

    pub fn start_waiting(&mut self, now: Instant) {
        self.heard_at = now;
    }

    pub fn heard_verdict(&mut self, now: Instant) {
        self.heard_at = now;
        self.failures = 0;
        self.deadlines_missed = 0;
    }

    pub fn deadline(&self, in_flight: usize) -> Option<Instant> {
        match self.state {
            State::Down { retry_at } => Some(retry_at),
            // Under an alarm the broker still sends heartbeats, and a new connection would fare no better.
            State::Up { .. } if in_flight > 0 && !self.is_blocked => Some(self.heard_at + self.patience()),
            _ => None,
        }
    }

    pub fn poll(&mut self, in_flight: usize, now: Instant) -> Option<Action> {
        if now < self.deadline(in_flight)? {
            return None;
        }
        let was_up = self.is_up();
        self.state = State::Changing;
        if !was_up {
            return Some(Action::Connect);
        }
        let waited = self.patience();
        self.deadlines_missed += 1;
        Some(Action::Disconnect(waited))
    }

    fn patience(&self) -> Duration {
        CONFIRM_DEADLINE * (1 << self.deadlines_missed.min(MAX_DOUBLINGS))
    }
}
