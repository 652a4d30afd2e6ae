//! Copies refused messages into the store, and tells the window which aggregates are held.

use std::{convert::Infallible, time::Duration};

use super::{delivery::Delivery, shared::Session};
use crate::{
    net::{WRITE_TIMEOUT, within},
    outbox::failure::Result,
    postgres::{
        sql::Sql,
        state::held::{Copy, Held},
    },
};

const POLL: Duration = Duration::from_millis(500);

/// Must come before the first message, or that could pass a held one of its aggregate.
pub async fn load(session: &Session<'_>, delivery: &Delivery<'_>) -> Result<()> {
    let store = Held { sql: session.sql, slot: &session.options.slot };
    if session.has_state && store.any().await? {
        session.held.any_held.set(true);
        refresh(store, delivery).await?;
    }
    Ok(())
}

pub async fn run(session: &Session<'_>, delivery: &Delivery<'_>) -> Result<Infallible> {
    let signals = &session.held;
    delivery.until(|window| session.has_state && (signals.any_held.get() || window.has_refusals())).await;
    let sql: Sql = session.server.sql().await?;
    let store = Held { sql: &sql, slot: &session.options.slot };
    let mut poll = tokio::time::interval(POLL);
    poll.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            biased;
            _ = poll.tick() => {
                // In this loop, between two stores, so that no lane is missed for being halfway into the store.
                if signals.released.take() {
                    refresh(store, delivery).await?;
                }
                let stuck = delivery.window().stuck().map(|entry| entry.message.clone());
                if let Some(message) = stuck && within(WRITE_TIMEOUT, store.is_requested(&message)).await? {
                    delivery.update(|window, _| window.hold_stuck(&message.id));
                }
            }
            () = delivery.until(|window| window.to_hold().next().is_some()) => {
                let copies: Vec<Copy> = delivery.window().to_hold().map(Copy::from).collect();
                let stored = within(WRITE_TIMEOUT, store.store(&copies, session.options.max_attempts)).await;
                stored.map_err(|failure| failure.during("storing held messages on the synchronous standbys"))?;
                signals.any_held.set(true);
                delivery.update(|window, _| window.stored(copies.len()));
            }
        }
    }
}

async fn refresh(store: Held<'_>, delivery: &Delivery<'_>) -> Result<()> {
    let lanes = store.blocked_lanes().await?;
    delivery.update(|window, _| window.set_held_lanes(lanes));
    Ok(())
}
