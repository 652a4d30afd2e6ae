//! One term as the slot's owner. It has a round for each set of tables: set up, backfill, and then stream or poll.

use std::convert::Infallible;

use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use super::{
    Options, deduplication,
    driver::Pipeline,
    link::Link,
    ownership::Ownership,
    preflight,
    progress::Progress,
    reporter::{Reporter, Subject},
    retrier,
    setup::{FirstList, Intent, Setup},
    sources::{
        self, Batched,
        listed::{self, Listed, Rows},
        polling::{self, Polling},
        wal::{self, Wal},
    },
    store::{self, Position, Store},
    upkeep::{Housekeeping, Watch},
};
use crate::{
    outbox::{
        cursor::Checkpoint,
        definition::Source,
        delivery::Ending,
        failure::{Failure, Result},
    },
    postgres::{
        outbox::Outbox,
        replication::Replication,
        server::Server,
        slot,
        sql::Sql,
        state::{
            held::Held,
            record::{Phase, Record},
            row_lists::{self, Length},
            tables,
        },
    },
};

/// What the parts of one round share. None of it changes.
pub struct Round<'a> {
    pub options: &'a Options,
    pub progress: &'a Progress,
    pub server: &'a Server,
    pub outbox: &'a Outbox,
    pub stop: &'a CancellationToken,
    pub holds_stored: Notify,
}

/// What set-up hands to delivery.
struct Opened {
    sql: Sql,
    record: Record,
    replication: Option<Replication>,
    first_list: Option<FirstList>,
}

/// A transaction that was cut short by the rows of a new table, and how many messages were settled by then.
type CutShort = Option<(Checkpoint, u64)>;

pub async fn run(options: &Options, progress: &Progress, shutdown: &CancellationToken) -> Result<Ending> {
    let Some(acquired) = shutdown.run_until_cancelled(Ownership::acquire(options, progress)).await else {
        return Ok(Ending::Stopped);
    };
    let (server, ownership) = acquired?;
    progress.update(|now| now.active = true);
    let stop = shutdown.child_token();
    let mut link = Link::new(&options.broker);
    let ending = tokio::select! {
        biased;
        failure = ownership.guard(&stop) => return Err(failure.during(&server)),
        ending = own(options, progress, &server, &ownership, &stop, &mut link) => ending,
    };
    if ending.is_ok() {
        link.close().await;
    }
    ownership.release(&server).await;
    ending
}

async fn own(
    options: &Options,
    progress: &Progress,
    server: &Server,
    ownership: &Ownership,
    stop: &CancellationToken,
    link: &mut Link<'_>,
) -> Result<Ending> {
    let mut cut_short = None;
    loop {
        let Some(opened) = stop.run_until_cancelled(open(options, server, link)).await else {
            return Ok(Ending::Stopped);
        };
        let (outbox, opened) = opened?;
        progress.update(|now| now.has_run = true);
        let round = Round {
            options,
            progress,
            server,
            outbox: &outbox,
            stop: &stop.child_token(),
            holds_stored: Notify::new(),
        };
        match round.run(opened, ownership, link, &mut cut_short).await {
            Ok(Ending::Drained) => return Ok(Ending::Drained),
            Ok(Ending::Stopped) if stop.is_cancelled() => return Ok(Ending::Stopped),
            Ok(Ending::Stopped) => {}
            // A statement can fail because a migration has just changed a table. Set-up knows whether that matters.
            Err(Failure::Operator(_)) if round.is_stale().await => {}
            Err(failure) => return Err(failure),
        }
        // What this round left unanswered would be taken for the next one's.
        link.close().await;
    }
}

async fn open(options: &Options, server: &Server, link: &mut Link<'_>) -> Result<(Outbox, Opened)> {
    let sql = server.sql().await?;
    let mut outbox = preflight::open(options, &sql).await?;
    let mut replication = match options.source {
        Source::Wal => Some(Replication::connect(server).await?),
        Source::Poll => None,
    };
    // A wrong password must show before there is a slot to hold WAL. An outage need not delay the slot.
    link.set_producer(None);
    let exchange = outbox.tables.first().and_then(|table| table.mapping.fixed_exchange());
    if let Err(failure) = link.try_connect(exchange.as_deref()).await
        && !failure.is_transient()
    {
        return Err(failure);
    }
    let setup = Setup { server, sql: &sql, slot: &options.slot, failover: options.failover };
    let (record, first_list) = match &mut replication {
        Some(replication) => setup.open(replication, &mut outbox, options.start, Intent::Relay).await?,
        None => (setup.open_for_polling(&mut outbox, options.start, Intent::Relay).await?, None),
    };
    Ok((outbox, Opened { sql, record, replication, first_list }))
}

impl<'a> Round<'a> {
    pub fn store(&self, position: Position, sql: Option<Sql>, record: Record) -> Store<'_> {
        let settings = store::Settings {
            server: self.server,
            slot: &self.options.slot,
            outbox: self.outbox,
            progress: self.progress,
            position,
            max_attempts: self.options.max_attempts,
            marks_rows: self.options.marks_rows(),
            writes_receipts: true,
            holds_stored: &self.holds_stored,
        };
        Store::new(settings, sql, Some(record))
    }

    async fn is_stale(&self) -> bool {
        let asked = async {
            let sql = self.server.sql().await?;
            self.outbox.is_stale(&sql, &tables::load(&sql, &self.options.slot).await?).await
        };
        asked.await.unwrap_or(false)
    }

    /// A round that is stopped without the session is followed by another.
    async fn run(
        &self,
        opened: Opened,
        ownership: &Ownership,
        link: &mut Link<'_>,
        cut_short: &mut CutShort,
    ) -> Result<Ending> {
        let record = opened.record.clone();
        let has_held = Held { sql: &opened.sql, slot: &record.slot }.any().await?;
        let (mut watch, changed_leaves) = Watch::new(self, &record, ownership, &opened.sql).await?;
        let mut housekeeping = Housekeeping::new(self, &record, changed_leaves);
        let finish = CancellationToken::new();
        let new_messages = async {
            let _finish = finish.drop_guard_ref();
            self.deliver(opened, link, cut_short).await
        };
        let delivered = async { tokio::try_join!(new_messages, retrier::run(self, &record, has_held, &finish)) };
        let (ending, ()) = tokio::select! {
            delivered = delivered => delivered?,
            never = watch.run() => match never {},
            never = housekeeping.run() => match never {},
        };
        if ending == Ending::Drained {
            watch.look().await;
        }
        watch.result()?;
        if self.stop.is_cancelled() {
            return Ok(Ending::Stopped);
        }
        housekeeping.finish().await?;
        Ok(ending)
    }

    async fn deliver(&self, opened: Opened, link: &mut Link<'_>, cut_short: &mut CutShort) -> Result<Ending> {
        let Opened { mut sql, mut record, mut replication, first_list } = opened;
        if first_list.is_some() || matches!(record.phase, Phase::Backfill { .. }) {
            replication = None;
            let Some(saved) = self.backfill(sql, record, first_list, link).await? else { return Ok(Ending::Stopped) };
            (sql, record) = saved;
        }
        Held { sql: &sql, slot: &record.slot }.resume_tables(self.outbox.waiting_names()).await?;
        if self.options.source == Source::Poll {
            return self.poll(sql, record, link).await;
        }
        if self.options.rules.to_stream {
            let established = deduplication::establish(self, &sql, &mut record, link);
            if self.stop.run_until_cancelled(established).await.transpose()?.is_none() {
                return Ok(Ending::Stopped);
            }
        }
        let (slot, from) = (&self.options.slot, record.resume);
        let end = if self.options.exit_when_drained { Some(slot::committed_so_far(&sql).await?) } else { None };
        let settled = cut_short.filter(|(recorded, _)| *recorded == from).map_or(0, |(_, settled)| settled);
        let settings = wal::Settings {
            server: self.server,
            slot,
            outbox: self.outbox,
            progress: self.progress,
            from,
            end,
            settled,
        };
        let mut source = Wal::open(settings, &sql, replication).await?;
        tracing::info!("relaying {} from {} of the slot {slot}", self.outbox.label(), from.lsn);
        let (ending, store) = self.drive(&mut source, link, from, self.store(Position::Wal, Some(sql), record)).await?;
        if let Some(settled) = source.ended_at_new_table {
            let recorded = store.into_parts().1.filter(|_| ending == Ending::Drained);
            *cut_short = recorded.map(|record| (record.resume, settled));
            self.stop.cancel();
        }
        Ok(ending)
    }

    /// `None` if it was stopped before its end.
    async fn backfill(
        &self,
        sql: Sql,
        record: Record,
        first_list: Option<FirstList>,
        link: &mut Link<'_>,
    ) -> Result<Option<(Sql, Record)>> {
        let (reader, slot) = (self.server.sql().await?, &self.options.slot);
        let done = if let Phase::Backfill { done, .. } = record.phase { done } else { 0 };
        let rows = first_list.is_none().then_some(record.backfill_left());
        tracing::info!(rows, "first sending the rows that are waiting in {}", self.outbox.label());
        self.progress.update(|now| now.backfill_left = record.backfill_left());
        let mut listed = Listed::new(Rows::new(&reader, self.outbox, slot, done, None), None, None);
        let mut store = self.store(Position::Backfill, Some(sql), record.clone());
        let length = watch::Sender::default();
        if first_list.is_some() {
            listed.follow(length.subscribe());
            store.follow(length.subscribe());
        }
        let mut source = Batched::new(listed);
        let (ending, store) = tokio::select! {
            driven = self.drive(&mut source, link, Checkpoint::after(done), store) => driven?,
            failed = self.make_list(first_list, &record, &length) => match failed? {},
            never = listed::keep_slot_in_use(self.server, slot) => match never {},
        };
        let (Ending::Drained, (Some(sql), Some(mut record))) = (ending, store.into_parts()) else { return Ok(None) };
        record.phase = Phase::Streaming;
        let finished = async {
            row_lists::clear(&sql, slot).await?;
            record.save_progress(&sql).await
        };
        sql.patiently("BEGIN", finished).await?;
        Ok(Some((sql, record)))
    }

    /// Ends only if it fails.
    async fn make_list(
        &self,
        list: Option<FirstList>,
        record: &Record,
        length: &watch::Sender<Length>,
    ) -> Result<Infallible> {
        if let Some(list) = list {
            let grown = |rows: u64| {
                length.send_modify(|length| length.rows += rows);
                self.progress.update(|now| now.backfill_left += rows);
            };
            let rows = list.make(self.server, self.outbox, record, grown).await?;
            tracing::info!(rows, "listed all the rows that are waiting in {}", self.outbox.label());
            length.send_replace(Length { rows, is_final: true });
        }
        std::future::pending().await
    }

    async fn poll(&self, sql: Sql, record: Record, link: &mut Link<'_>) -> Result<Ending> {
        let Options { slot, poll_interval, exit_when_drained, .. } = self.options;
        let reader = self.server.sql().await?;
        let settings = polling::Settings {
            server: self.server,
            sql: &reader,
            slot,
            outbox: self.outbox,
            interval: *poll_interval,
            ends_when_drained: *exit_when_drained,
        };
        let mut source = Batched::new(Polling::open(settings).await?);
        tracing::info!("relaying {} by polling, as {slot}", self.outbox.label());
        let store = self.store(Position::Marks, Some(sql), record);
        Ok(self.drive(&mut source, link, Checkpoint::default(), store).await?.0)
    }

    async fn drive<'s>(
        &self,
        source: &mut impl sources::Source,
        link: &mut Link<'_>,
        start: Checkpoint,
        store: Store<'s>,
    ) -> Result<(Ending, Store<'s>)> {
        let reporter = Reporter::new(self.progress, Subject::NewMessages);
        Pipeline { source, link, reporter, rules: self.options.rules.clone(), start }.run(store, self.stop).await
    }
}
