//! Log lines about one message. They all carry the same fields, so that an id can be traced.

use std::sync::LazyLock;

use crate::outbox::{
    delivery::{Entry, Outcome},
    failure::Failure,
    refusal::Refusal,
};

/// Tells this process from other relays.
pub fn instance() -> &'static str {
    static INSTANCE: LazyLock<String> =
        LazyLock::new(|| format!("{}:{}", whoami::hostname().unwrap_or_default(), std::process::id()));
    &INSTANCE
}

macro_rules! about {
    ($level:ident, $entry:expr, $error_class:expr, $($text:tt)+) => {
        tracing::$level!(
            message_id = $entry.message.id.as_str(),
            event_type = $entry.message.event_type.as_deref().unwrap_or_default(),
            aggregate_type = $entry.message.aggregate_type.as_deref().unwrap_or_default(),
            aggregate_id = $entry.message.aggregate_id.as_deref().unwrap_or_default(),
            destination = $entry.message.destination(),
            correlation_id = $entry.message.correlation_id.as_deref().unwrap_or_default(),
            attempt = $entry.attempts,
            duration_ms = $entry.read_at.elapsed().as_micros() as f64 / 1e3,
            error_class = $error_class,
            instance = instance(),
            $($text)+
        )
    };
}

fn class(entry: &Entry) -> &'static str {
    entry.refusal.as_ref().map_or("none", |refusal| refusal.reason.name())
}

pub fn settled(entry: &Entry, outcome: Outcome) {
    match (outcome, &entry.refusal) {
        (Outcome::Published, None) => about!(debug, entry, "none", "published"),
        (Outcome::Published, Some(_)) => about!(info, entry, "none", "published after a refusal"),
        (Outcome::Unrouted, _) => {
            about!(debug, entry, "unroutable", "no queue is bound, which --allow-unroutable allows")
        }
        (Outcome::LeftOut, _) => about!(debug, entry, "none", "left out, as --skip-when says"),
        (Outcome::Held, _) => about!(debug, entry, class(entry), "held"),
    }
}

pub fn refused(entry: &Entry, refusal: &Refusal, way_out: &str) {
    about!(warn, entry, refusal.reason.name(), "refused, {refusal}. Fix: {way_out}");
}

pub fn released(entry: &Entry) {
    about!(info, entry, "none", "published a held message");
}

pub fn failed(entry: &Entry) {
    about!(
        error,
        entry,
        class(entry),
        "a held message is out of attempts. Fix: `outbox-cdc held retry` or `outbox-cdc held discard`"
    );
}

pub fn refused_login(failure: &Failure, attempt: u32) {
    tracing::error!(
        attempt,
        error_class = "operator",
        "{failure}. Trying again, in case the password is being changed"
    );
}
