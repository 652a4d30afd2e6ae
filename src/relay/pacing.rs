//! Gathers messages that come faster than the broker answers, so that they travel together.
//!
//! The broker's work for a write hardly depends on how many small messages are in it. So while a few small messages
//! await their acks, the source is left unread, and what has come meanwhile leaves in one write. A message that finds
//! nothing in flight never waits, and neither does a backlog.

use std::time::{Duration, Instant};

use crate::outbox::delivery::Window;

/// A write of this size already fills the broker's time well.
const SMALL_WRITE_BYTES: usize = 16 * 1024;
const FEW_IN_FLIGHT: usize = 32;
/// The most that a distant or a slow broker adds to a message's wait.
const LONGEST_PAUSE: Duration = Duration::from_millis(4);

#[derive(Default)]
pub struct Pacing {
    paused_until: Option<Instant>,
}

impl Pacing {
    pub fn wrote(&mut self, bytes: usize, window: &Window, now: Instant) {
        let has_sent_all = window.in_flight() == window.len();
        if (1..SMALL_WRITE_BYTES).contains(&bytes) && has_sent_all && window.in_flight() <= FEW_IN_FLIGHT {
            self.paused_until = Some(now + LONGEST_PAUSE);
        }
    }

    pub fn heard_from_broker(&mut self) {
        self.paused_until = None;
    }

    /// When reading goes on at the latest. `None` if it is not paused.
    pub fn paused_until(&self, now: Instant) -> Option<Instant> {
        self.paused_until.filter(|until| *until > now)
    }
}
