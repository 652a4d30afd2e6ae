//! Sends held and scheduled messages when they are due. It has connections of its own, so that their refusals do not
//! disturb new messages.

use tokio_util::sync::CancellationToken;

use super::{
    driver::Pipeline,
    link::Link,
    reporter::{Reporter, Subject},
    session::Round,
    sources::{
        Batched,
        held::{Due, POLL},
    },
    store::Position,
};
use crate::{
    outbox::{
        cursor::Checkpoint,
        delivery::{Policy, Rules},
        failure::Result,
    },
    postgres::state::{held::Held, record::Record},
};

/// Ends when the round is stopped, or once `finish` is cancelled and what was due by then has been tried.
pub async fn run(round: &Round<'_>, record: &Record, has_any: bool, finish: &CancellationToken) -> Result<()> {
    // Most relays never hold a message, and need no connections for it.
    if !has_any && !wait_for_first(round, finish).await {
        return Ok(());
    }
    let sql = round.server.sql().await?;
    let held = Held { sql: &sql, slot: &record.slot };
    while !round.stop.is_cancelled() {
        let is_last = finish.is_cancelled();
        if held.is_any_due().await? {
            send(round, record, Batched::new(Due::new(held, finish))).await?;
        } else if !is_last {
            round.stop.run_until_cancelled(tokio::time::timeout(POLL, finish.cancelled())).await;
        }
        if is_last {
            break;
        }
    }
    Ok(())
}

/// Returns whether a message was stored before the round ended. A replay stores those that are scheduled, and they show
/// only in the counts.
async fn wait_for_first(round: &Round<'_>, finish: &CancellationToken) -> bool {
    while round.progress.snapshot().held.total() == 0 {
        tokio::select! {
            biased;
            () = round.holds_stored.notified() => break,
            () = round.stop.cancelled() => return false,
            () = finish.cancelled() => return false,
            () = tokio::time::sleep(POLL) => {}
        }
    }
    true
}

async fn send(round: &Round<'_>, record: &Record, mut source: Batched<'_>) -> Result<()> {
    let options = round.options;
    // The source bounds its batches. Each goes into the window whole, or a message could pass one that is refused again.
    let rules = Rules {
        policy: Policy::HoldAggregate,
        max_messages: usize::MAX,
        max_bytes: usize::MAX,
        ..options.rules.clone()
    };
    let reporter = Reporter::new(round.progress, Subject::HeldMessages { max_attempts: options.max_attempts });
    let mut link = Link::new(&options.broker);
    let pipeline = Pipeline { source: &mut source, link: &mut link, reporter, rules, start: Checkpoint::default() };
    pipeline.run(round.store(Position::None, None, record.clone()), round.stop).await?;
    link.close().await;
    Ok(())
}
