//! Feeds what the broker says into the window, and tells the operator what it means.

use std::time::Instant;

use super::{delivery::Delivery, log};
use crate::{
    outbox::{
        cursor::Ticket,
        pattern, printable,
        refusal::{Reason, Refusal},
        window::{Outcome, Policy, Window},
    },
    postgres::state::record::Blocker,
    rabbitmq::Event,
};

/// A message that stays refused is logged again after this many attempts, which is about a minute.
const REMINDER_ATTEMPTS: u32 = 16;

pub fn take(delivery: &Delivery<'_>, window: &mut Window, event: Event, is_blocked: &mut bool, now: Instant) {
    match event {
        Event::Acked(ticket) => window.acked(ticket, Outcome::Published, now),
        Event::Refused(ticket, refusal) => {
            let key = window.entry(ticket).map_or("", |entry| &entry.message.routing_key);
            if refusal.reason == Reason::Unroutable
                && delivery.allow_unroutable.iter().any(|allowed| pattern::matches(allowed, key))
            {
                window.acked(ticket, Outcome::Unrouted, now);
            } else {
                report(delivery, window, ticket, &refusal);
                window.refused(ticket, refusal, now);
            }
        }
        Event::Interrupted(refusal) => {
            if let Some(culprit) = window.interrupted(refusal.clone(), now) {
                report(delivery, window, culprit, &refusal);
            }
        }
        Event::Blocked(reason) => {
            *is_blocked = true;
            let blocker =
                Blocker::new(format!("the broker has blocked publishing: {reason}"), "clear its memory or disk alarm");
            tracing::warn!(error_class = "retry", "{blocker}");
            block(delivery, Some(blocker));
        }
        Event::Unblocked => {
            *is_blocked = false;
            tracing::info!("the broker's alarm has cleared");
            block(delivery, None);
        }
    }
}

/// Names a refused message, the broker's reason and the way out.
pub fn report(delivery: &Delivery<'_>, window: &Window, ticket: Ticket, refusal: &Refusal) {
    let Some(entry) = window.entry(ticket) else { return };
    delivery.progress.refused[refusal.reason as usize].inc();
    let (message, remedy) = (&entry.message, refusal.reason.remedy());
    if delivery.rules.policy != Policy::Wait {
        return log::refused(entry, refusal, &format!("{remedy}. It is held and retried; see `outbox-cdc held list`"));
    }
    // Those behind the first will come again, and be reported then.
    if window.is_halted_before(ticket) {
        return;
    }
    // A replay waits out a full queue. Any other refusal ends it, with an error of its own.
    if !delivery.is_main {
        if refusal.reason == Reason::Rejected && entry.attempts % REMINDER_ATTEMPTS == 1 {
            log::refused(entry, refusal, remedy);
        }
        return;
    }
    let remedy = format!("{remedy}. To set it aside and go on: `outbox-cdc held add {}`", printable(&message.id));
    let blocker = Blocker::new(format!("{message} is refused, {refusal}"), &remedy);
    let is_news = delivery.progress.snapshot().broker_blocker.is_none_or(|known| known.cause != blocker.cause);
    if is_news || entry.attempts.is_multiple_of(REMINDER_ATTEMPTS) {
        log::refused(entry, refusal, &remedy);
    }
    block(
        delivery,
        Some(Blocker { message_id: Some(message.id.to_string()), reason: Some(refusal.reason), ..blocker }),
    );
}

/// Clears a blocker that is about the broker, and keeps one that is about a message.
pub fn end_outage(delivery: &Delivery<'_>) {
    if delivery.is_main {
        delivery.progress.update(|now| now.broker_blocker.take_if(|blocker| blocker.message_id.is_none()));
    }
}

pub fn block(delivery: &Delivery<'_>, blocker: Option<Blocker>) {
    if delivery.is_main {
        delivery.progress.block(blocker);
    }
}
