//! The settings that delivery works under.

use std::time::Duration;

/// What happens to a message that the broker refuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    /// It is retried until it is taken, and nothing more is sent meanwhile.
    Wait,
    /// It is set aside, with the later messages of its aggregate.
    HoldAggregate,
    /// It alone is set aside.
    HoldMessage,
}

#[derive(Clone, Debug)]
pub struct Rules {
    pub policy: Policy,
    /// Messages that may be read and not yet settled.
    pub max_messages: usize,
    pub max_bytes: usize,
    pub max_in_flight_per_aggregate: usize,
    /// A stream never refuses a message that it was sent, and needs rising publishing ids.
    pub to_stream: bool,
    /// Patterns of the routing keys that need no queue.
    pub allow_unroutable: Vec<String>,
    pub shutdown_timeout: Duration,
}

impl Rules {
    pub const MAX_MESSAGES: usize = 2048;
    pub const MAX_BYTES: usize = 8 << 20;

    pub fn standard(to_stream: bool) -> Self {
        Self {
            policy: Policy::Wait,
            max_messages: Self::MAX_MESSAGES,
            max_bytes: Self::MAX_BYTES,
            max_in_flight_per_aggregate: 1,
            to_stream,
            allow_unroutable: Vec::new(),
            shutdown_timeout: Duration::from_secs(20),
        }
    }

    /// `hold-message` gives up the order around a refused message, which is all that the limit protects.
    pub(super) fn aggregate_limit(&self) -> usize {
        if self.to_stream || self.policy == Policy::HoldMessage { usize::MAX } else { self.max_in_flight_per_aggregate }
    }
}
