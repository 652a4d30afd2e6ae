//! `outbox-cdc held add`

use std::time::{Duration, Instant};

use serde_json::json;

use crate::{
    cli::{
        output::{self, Format},
        target::Target,
    },
    outbox::{
        failure::{Failure, Result},
        printable,
    },
    postgres::{
        lock,
        state::{held::Filter, record::Record},
    },
};

/// Longer than a relay's pause between two attempts at the message that it waits on.
const ADD_PATIENCE: Duration = Duration::from_secs(20);
/// Longer than a relay takes to record what it waits on.
const RECORDING_TIME: Duration = Duration::from_secs(2);

pub async fn run(target: &Target<'_>, id: &str, format: &Format) -> Result<()> {
    let (store, started) = (target.held(), Instant::now());
    let filter = Filter { ids: vec![id.into()], ..Filter::default() };
    let id = loop {
        // The relay records what it waits on a moment after the refusal that it logs, and clears it a moment late too.
        let is_settled = started.elapsed() > RECORDING_TIME;
        let blocker = Record::load(&target.sql, target.name).await?.and_then(|record| record.blocker);
        let is_running = lock::owner(&target.sql, target.name).await?.is_some();
        let is_held = store.count(&filter).await?.0 > 0;
        let cause = match blocker.and_then(|blocker| blocker.message_id) {
            // A message of another table may be held under the same id.
            Some(stuck) if is_running && stuck.eq_ignore_ascii_case(id) && (!is_held || is_settled) => break stuck,
            _ if is_held => format!("the message {id} is held already"),
            _ if !is_running => "no relay is running, and only a relay can set a message aside".into(),
            Some(stuck) => format!("the relay is waiting on the message {stuck}, not on {id}"),
            None => "the relay is not waiting on any message".into(),
        };
        if is_settled {
            return Err(Failure::operator(cause, "see `outbox-cdc status`"));
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    };
    target.record_action("held add", &json!({"id": id})).await?;
    let filter = Filter { ids: vec![id.clone()], closed: true, ..Filter::default() };
    let earlier = store.count(&filter).await?.0;
    let held = output::busy("waiting for the relay", async {
        while store.count(&filter).await?.0 == earlier && started.elapsed() < ADD_PATIENCE {
            // Each time, because a relay that takes over starts with no request.
            store.request(Some(&id)).await?;
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        store.request(None).await?;
        Result::Ok(store.count(&filter).await?.0 > earlier)
    });
    if !held.await? {
        return Err(Failure::operator(
            "the relay has not set the message aside; it may have been delivered after all",
            "see `outbox-cdc status`",
        ));
    }
    let done = format!(
        "The message {} is held and will be retried. Later messages flow, those of its aggregate too.",
        printable(&id)
    );
    format.report(&json!({"slot": &**target.name, "id": id, "held": true}), done);
    Ok(())
}

/// It takes effect within a second on a running relay, and at the start of any other.
pub async fn pause(target: &Target<'_>, event_type: &str, format: &Format) -> Result<()> {
    if event_type.is_empty() {
        return Err(Failure::operator("--event-type is empty", "give the type as `outbox-cdc status` shows it"));
    }
    let (store, json) = (target.held(), json!({"slot": &**target.name, "event_type": event_type, "held": true}));
    let paused = async {
        store.pause(event_type).await?;
        target.record_action("held add", &json).await
    };
    target.sql.patiently(&store.begin_durably(), paused).await?;
    let done = format!(
        "Messages of the type {event_type} are set aside from now on, and later messages of their aggregates wait \
         behind them. To send them and end this: `outbox-cdc held retry --event-type {}`",
        shell_words::quote(event_type)
    );
    format.report(&json, printable(&output::for_slot(&done, target.name)));
    Ok(())
}
