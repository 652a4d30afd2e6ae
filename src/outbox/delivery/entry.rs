//! One message in the window.

use std::time::Instant;

use super::events::{HoldReason, Retry};
use crate::outbox::{
    message::{Message, OrderingKey},
    refusal::Refusal,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// Ready to be sent, or parked with its aggregate.
    Queued,
    InFlight,
    /// Under `wait`: refused, while other messages are still in flight.
    Refused,
    /// On its way into the store.
    Holding {
        reason: Box<HoldReason>,
        is_blocking: bool,
    },
    Done,
}

/// What few messages have is boxed, because a window of small entries stays in the CPU's caches.
#[derive(Debug)]
pub struct Entry {
    pub message: Box<Message>,
    /// How often it has been sent, or refused unsent.
    pub attempts: u32,
    /// The latest refusal.
    pub refusal: Option<Box<Refusal>>,
    pub retry: Option<Retry>,
    pub read_at: Instant,
    /// `None` if it owes no order to any other message.
    pub(super) key: Option<OrderingKey>,
    pub(super) state: State,
    pub(super) weight: usize,
}

impl Entry {
    pub(super) fn new(message: Box<Message>, retry: Option<Retry>, now: Instant) -> Self {
        let state = match (message.is_left_out, message.scheduled_for) {
            (true, _) => State::Done,
            (false, Some(_)) => State::Holding { reason: HoldReason::Scheduled.into(), is_blocking: false },
            (false, None) => State::Queued,
        };
        let key = retry.map_or_else(|| message.ordering_key(), |retry| retry.key).filter(|_| state == State::Queued);
        let attempts = retry.map_or(0, |retry| retry.attempts);
        Self { weight: message.weight(), message, attempts, refusal: None, retry, read_at: now, key, state }
    }

    /// Whether the broker has yet to take it from this window. An entry that is not open never opens again.
    pub(super) fn is_open(&self) -> bool {
        matches!(self.state, State::Queued | State::InFlight | State::Refused)
    }
}
