//! Decides whether a stream's deduplication can be trusted with what the slot is about to send.
//!
//! The record says how many messages came before the position where reading starts. If the broker's last
//! id is beyond that, it is about to discard the messages in between. That is right only if they are the
//! ones that it stored. Its id names the last of them by a hash of its commit, and a WAL that holds that
//! commit at that number holds the same history before it. Otherwise the relay starts a new producer,
//! which can repeat a message and cannot lose one.

use std::time::Duration;

use super::{link::Link, shared::Session};
use crate::{
    outbox::{
        cursor::Checkpoint,
        failure::Result,
        lsn::Lsn,
        publishing_id::{self, MAX_SEQUENCE},
    },
    postgres::{reader::Reader, replication::Replication, slot, state::record::Record},
    rabbitmq::Publisher,
};

/// Returns the checkpoint to number messages from.
pub async fn establish(
    session: &Session<'_>,
    record: &mut Record,
    from: Checkpoint,
    link: &mut Link<'_>,
) -> Result<Checkpoint> {
    link.set_producer(&record.producer).await;
    let idle = session.delivery(from, &|_, _| {});
    let publisher = tokio::select! {
        publisher = link.connected(&idle) => publisher?,
        Err(failure) = watch_outage(session, record, from) => return Err(failure),
    };
    let Publisher::Stream(stream) = publisher else { return Ok(from) };
    let (last_id, has_hole) = (stream.last_id, stream.has_hole);
    let is_ahead = publishing_id::sequence(last_id) > from.count;
    let doubt = if has_hole {
        "a batch failed while a later one was stored"
    } else if from.count > MAX_SEQUENCE / 2 {
        "the producer is running out of publishing ids"
    } else if is_ahead && !wal_holds(session, from, last_id).await? {
        "the last message in the stream is not in this WAL"
    } else {
        return Ok(from);
    };
    tracing::warn!(
        "starting a new stream producer, because {doubt}; messages that were not confirmed to the slot may repeat"
    );
    record.change_producer();
    record.resume = Checkpoint { lsn: from.lsn, count: 0 };
    record.save(session.sql).await?;
    link.set_producer(&record.producer).await;
    Ok(record.resume)
}

async fn look<'a>(session: &Session<'a>, from: Checkpoint) -> Result<Reader<'a>> {
    let Session { server, sql, options, outbox, .. } = session;
    slot::vacate(server, sql, &options.slot).await?;
    Reader::start(Replication::connect(server).await?, &options.slot, outbox, from).await
}

async fn wal_holds(session: &Session<'_>, from: Checkpoint, last_id: u64) -> Result<bool> {
    let (end, mut reader) = (slot::committed_so_far(session.sql).await?, look(session, from).await?);
    let found = loop {
        match reader.next_before(end).await? {
            Some(message) if message.sequence < publishing_id::sequence(last_id) => {}
            last => break last,
        }
    };
    Ok(found.is_some_and(|message| publishing_id::of(&message) == last_id))
}

/// Nothing streams until the broker answers, but `status` and the metrics must still say what waits.
async fn watch_outage(
    session: &Session<'_>,
    record: &mut Record,
    from: Checkpoint,
) -> Result<std::convert::Infallible> {
    while record.blocker.is_none() {
        tokio::time::sleep(Duration::from_secs(1)).await;
        record.blocker = session.progress.snapshot().broker_blocker;
    }
    record.save(session.sql).await?;
    let oldest = look(session, from).await?.next_before(Lsn(u64::MAX)).await?;
    session.progress.update(|now| now.oldest_pending = oldest.map(|message| message.time()));
    std::future::pending().await
}
