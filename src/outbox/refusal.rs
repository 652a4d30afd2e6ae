//! Why the broker would not take one message.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::printable;

/// Why one message cannot be delivered, although the broker is there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub reason: Reason,
    pub detail: String,
    /// Set where the broker's reply calls for another remedy than its reason's usual one.
    remedy: Option<&'static str>,
}

/// The names are metric labels, and are stored with held messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Unroutable,
    Rejected,
    Forbidden,
    TooLarge,
    Invalid,
    NoDestination,
}

impl Reason {
    pub const ALL: [Reason; 6] =
        [Self::Unroutable, Self::Rejected, Self::Forbidden, Self::TooLarge, Self::Invalid, Self::NoDestination];

    pub fn name(self) -> &'static str {
        match self {
            Self::Unroutable => "unroutable",
            Self::Rejected => "rejected",
            Self::Forbidden => "forbidden",
            Self::TooLarge => "too_large",
            Self::Invalid => "invalid",
            Self::NoDestination => "no_destination",
        }
    }

    /// The usual remedy. [`Refusal::remedy`] may know a better one.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::Unroutable => "bind a queue to the exchange for this routing key, or pass --allow-unroutable",
            Self::Rejected => "a bound queue is full or unavailable: drain it, raise its limit or bring it back",
            Self::Forbidden => "let the broker user write to the exchange, with `rabbitmqctl set_permissions`",
            Self::TooLarge => {
                "raise the broker's size limit, or once it is held shrink it with `outbox-cdc held retry`"
            }
            Self::Invalid => "once it is held, correct it with `outbox-cdc held retry`, or discard it",
            Self::NoDestination => "declare the exchange and bind a queue to it",
        }
    }
}

impl Refusal {
    pub fn new(reason: Reason, detail: impl fmt::Display) -> Self {
        Self { reason, detail: detail.to_string(), remedy: None }
    }

    pub fn with_remedy(self, remedy: &'static str) -> Self {
        Self { remedy: Some(remedy), ..self }
    }

    /// What an operator can do about it.
    pub fn remedy(&self) -> &str {
        self.remedy.unwrap_or(self.reason.remedy())
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.reason.name(), printable(&self.detail))
    }
}
