//! Decides whether a stream's deduplication can be trusted with what the slot is about to send.
//!
//! The record says how many messages came before the position where reading starts. If the broker's last
//! id is beyond that, it is about to discard the messages in between. That is right only if they are the
//! ones that it stored. Its id names the last of them by a hash of its commit, and a WAL that holds that
//! commit at that number holds the same history before it. Otherwise the relay starts a new producer,
//! which can repeat a message and cannot lose one.

use super::{
    link::Link,
    reporter::{Reporter, Subject},
    session::Round,
};
use crate::{
    outbox::{
        backoff,
        cursor::Checkpoint,
        failure::Result,
        publishing_id::{self, MAX_SEQUENCE},
    },
    postgres::{
        backlog::{Backlog, Messages},
        slot,
        sql::Sql,
        state::record::Record,
    },
    rabbitmq::Publisher,
};

/// Leaves the link connected under the record's producer.
pub async fn establish(round: &Round<'_>, sql: &Sql, record: &mut Record, link: &mut Link<'_>) -> Result<()> {
    // Those in memory stay too, in case the last session ended before it could store them.
    round.options.broker.holes.borrow_mut().extend(record.holes.iter().cloned());
    link.set_producer(Some(&record.producer));
    connect(round, sql, record, link).await?;
    let Some(Publisher::Stream(stream)) = link.publisher() else { return Ok(()) };
    let (last_id, from) = (stream.last_id, record.resume);
    let is_ahead = publishing_id::sequence(last_id) > from.count;
    let doubt = if stream.has_hole {
        "a batch failed while a later one was stored"
    } else if from.count > MAX_SEQUENCE / 2 {
        "the producer is running out of publishing ids"
    } else if is_ahead && !wal_holds(round, sql, from, last_id).await? {
        "the last message in the stream is not in this WAL"
    } else {
        return Ok(());
    };
    tracing::warn!(
        "starting a new stream producer, because {doubt}; messages that were not confirmed to the slot may repeat"
    );
    record.change_producer();
    record.resume.count = 0;
    record.save(sql).await?;
    link.close().await;
    link.set_producer(Some(&record.producer));
    Ok(())
}

/// Nothing streams until the broker answers, but `status` and the metrics must still say what waits.
async fn connect(round: &Round<'_>, sql: &Sql, record: &mut Record, link: &mut Link<'_>) -> Result<()> {
    let reporter = Reporter::new(round.progress, Subject::NewMessages);
    let mut failures = 0;
    while let Err(failure) = link.try_connect(None).await {
        failures += 1;
        reporter.lost(failure, failures)?;
        let now = round.progress.snapshot();
        if record.blocker.as_ref() != now.blocker() {
            record.blocker = now.blocker().cloned();
            record.save_progress(sql).await?;
        }
        // This also keeps the slot in use.
        let oldest = look(round, sql, record.resume).await?.next().await?;
        round.progress.update(|now| now.oldest_pending = oldest.map(|message| message.time()));
        tokio::time::sleep(backoff::waiting(failures)).await;
    }
    reporter.connected(failures);
    Ok(())
}

async fn look<'a>(round: &Round<'a>, sql: &Sql, from: Checkpoint) -> Result<Messages<'a>> {
    let slot = &round.options.slot;
    slot::terminate_stale_walsender(round.server, sql, slot).await?;
    Backlog::of_idle_slot(round.server, slot, round.outbox, from).await?.read().await
}

async fn wal_holds(round: &Round<'_>, sql: &Sql, from: Checkpoint, last_id: u64) -> Result<bool> {
    let mut messages = look(round, sql, from).await?;
    while let Some(message) = messages.next().await? {
        if message.sequence >= publishing_id::sequence(last_id) {
            return Ok(publishing_id::of(&message) == last_id);
        }
    }
    Ok(false)
}
