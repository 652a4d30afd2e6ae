//! Retries held messages, on connections of its own, so that their refusals do not disturb the stream.

use std::{
    cell::RefCell,
    convert::Infallible,
    time::{Duration, Instant},
};

use super::{delivery::Delivery, link::Link, log, shared::Session};
use crate::{
    net::{WRITE_TIMEOUT, within},
    outbox::{
        backoff,
        cursor::Checkpoint,
        failure::Result,
        message::Message,
        window::{Entry, Outcome, Policy, Rules},
    },
    postgres::state::{held::Held, held_due::Due},
};

const POLL: Duration = Duration::from_millis(500);
const COUNT_INTERVAL: Duration = Duration::from_secs(2);
/// After a batch that released nothing, rest this many times as long as it took. Futile retries then
/// take little from the traffic that flows.
const REST: u32 = 15;

pub async fn run(session: &Session<'_>) -> Result<Infallible> {
    while !session.held.any_held.get() {
        tokio::time::sleep(POLL).await;
    }
    let sql = session.server.sql().await?;
    let store = Held { sql: &sql, slot: &session.options.slot };
    let (mut link, mut count_at) = (Link::new(&session.options.broker), Instant::now());
    loop {
        if Instant::now() >= count_at {
            let (started, counts) = (Instant::now(), store.counts().await?);
            session.progress.update(|now| now.held = counts);
            count_at = Instant::now() + COUNT_INTERVAL.max(started.elapsed() * 100);
        }
        let started = Instant::now();
        let mut due = if session.stop.is_cancelled() { Vec::new() } else { within(WRITE_TIMEOUT, store.due()).await? };
        session.held.nothing_due.set(due.is_empty());
        if due.is_empty() {
            // An idle connection that nobody reads would miss its heartbeats.
            link.close().await;
            tokio::time::sleep(POLL).await;
        } else if !attempt(session, store, &mut link, &mut due).await? {
            session.held.nothing_due.set(true);
            tokio::time::sleep((started.elapsed() * REST).min(POLL * 6)).await;
        }
    }
}

/// Returns whether any message was released.
async fn attempt(session: &Session<'_>, store: Held<'_>, link: &mut Link<'_>, due: &mut [Due]) -> Result<bool> {
    let verdicts = RefCell::new(Vec::<(Entry, Outcome)>::with_capacity(due.len()));
    let collect = |entry, outcome| verdicts.borrow_mut().push((entry, outcome));
    let rules = Rules { policy: Policy::HoldAggregate, ..session.options.rules };
    let mut delivery = Delivery::new(
        session.progress,
        rules,
        &session.outbox.definition.allow_unroutable,
        Checkpoint::default(),
        &collect,
    );
    delivery.is_main = false;
    delivery.update(|window, now| {
        for held in due.iter_mut() {
            let message: Message = std::mem::take(&mut held.message);
            window.push_again(message, held.lane, held.attempts.unsigned_abs(), now);
        }
    });
    let all_answered = async {
        while !delivery.window().is_empty() {
            delivery.until(|window| window.is_empty() || window.to_hold().next().is_some()).await;
            // These are in the store already.
            delivery.update(|window, _| window.stored(window.to_hold().count()));
        }
    };
    tokio::select! {
        biased;
        () = all_answered => {}
        failure = link.publish(&delivery) => return Err(failure),
    }

    let (mut released, mut refused, mut delivered) = (Vec::new(), Vec::new(), Vec::new());
    for (held, (entry, outcome)) in due.iter().zip(verdicts.take()) {
        let attempts = held.attempts.unsigned_abs() + 1;
        match (outcome, &entry.refusal) {
            (Outcome::Held, None) => {}
            (Outcome::Held, Some(refusal)) => {
                let pause = (attempts < session.options.max_attempts).then(|| backoff::held(attempts));
                if pause.is_none() {
                    log::failed(&entry);
                }
                refused.push((held, refusal.to_string(), pause));
            }
            _ => {
                // Those that were only queued behind it were never reported, and need no last word.
                if held.attempts > 0 || held.revision > 0 {
                    log::released(&entry);
                }
                released.push(held);
                delivered.push((entry, outcome));
            }
        }
    }
    within(WRITE_TIMEOUT, store.record(&released, &refused)).await?;
    delivered.into_iter().for_each(|(entry, outcome)| session.ledger.settle(entry, outcome));
    session.held.released.update(|earlier| earlier || !released.is_empty());
    Ok(!released.is_empty())
}
