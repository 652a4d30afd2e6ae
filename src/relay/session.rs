//! One term as the slot's owner: stand by, set up, backfill, stream.

use std::{cell::Cell, time::Duration};

use tokio_util::sync::CancellationToken;

use super::{
    Options, deduplication,
    delivery::Delivery,
    holder,
    keeper::{Keeper, Ledger},
    link::Link,
    progress::Progress,
    retention, retrier,
    setup::{self, Intent, Setup},
    streaming::Streaming,
};
use crate::{
    outbox::{
        cursor::Checkpoint,
        failure::{Failure, Result},
        lsn::Lsn,
        role::Role,
        window::{Entry, Outcome, Policy},
    },
    postgres::{
        continuity::Identity,
        lock::Lock,
        outbox_table::OutboxTable,
        publication,
        replication::Replication,
        server::{Server, Sql},
        slot,
        state::{
            self, backfill,
            record::{Phase, Record},
        },
    },
};

const STANDBY_POLL: Duration = Duration::from_millis(400);
const GUARD_POLL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// By a signal, or to yield to a command.
    Stopped,
    Drained,
}

/// What all the parts of a session share.
pub struct Session<'a> {
    pub options: &'a Options,
    pub progress: &'a Progress,
    pub server: &'a Server,
    /// For set-up, and then the keeper's alone.
    pub sql: &'a Sql,
    pub outbox: &'a OutboxTable,
    pub stop: &'a CancellationToken,
    /// Whether the role may use the `outbox_cdc` schema.
    pub has_state: bool,
    pub ledger: Ledger,
    pub held: holder::Signals,
}

/// `remembered` stands in for the record where none can be stored.
pub async fn run(
    options: &Options,
    progress: &Progress,
    shutdown: &CancellationToken,
    remembered: &mut Option<Identity>,
) -> Result<Ending> {
    let Some(acquired) = shutdown.run_until_cancelled(acquire(options, progress, remembered)).await else {
        return Ok(Ending::Stopped);
    };
    let (server, lock) = acquired?;
    progress.update(|now| now.active = true);
    let stop = shutdown.child_token();
    let mut link = Link::new(&options.broker);
    let ending = tokio::select! {
        biased;
        failure = guard(&lock, &stop) => Err(failure.during(&server)),
        ending = own(options, progress, &server, &stop, &mut link, remembered) => ending,
    };
    if ending.is_ok() {
        link.close().await;
    }
    ending
}

async fn acquire(options: &Options, progress: &Progress, remembered: &mut Option<Identity>) -> Result<(Server, Lock)> {
    let (server, sql) = Server::connect(&options.database).await?;
    let lock = Lock::for_relay(sql, &options.slot).await?;
    progress.update(|now| now.postgres_up = true);
    if lock.try_own().await? {
        return Ok((server, lock));
    }
    tracing::info!("standing by: another process owns the slot {}", options.slot);
    // What this process knew of the slot goes stale while another one works on it.
    *remembered = None;
    progress.update(|now| now.oldest_pending = None);
    let wait = async {
        while !lock.try_own().await? {
            tokio::time::sleep(STANDBY_POLL).await;
        }
        Ok(())
    };
    // A standby with a wrong flag or password must fail now, and not on the night that it is needed.
    let rehearse = async {
        open_table(options, &lock.sql).await?;
        match options.broker.connect(None).await {
            Ok(publisher) => publisher.close().await,
            Err(failure) if failure.transient => tracing::warn!("{failure}"),
            Err(failure) => return Err(failure),
        }
        std::future::pending().await
    };
    tokio::select! {
        result = wait => result,
        result = rehearse => result,
    }?;
    Ok((server, lock))
}

/// Ends if the lock's connection does. That also frees a Postgres that is shutting down, which closes
/// ordinary sessions first and then waits for the walsender.
async fn guard(lock: &Lock, stop: &CancellationToken) -> Failure {
    loop {
        tokio::time::sleep(GUARD_POLL).await;
        match lock.is_wanted().await {
            Ok(true) if !stop.is_cancelled() => {
                tracing::info!("yielding the slot to a command");
                stop.cancel();
            }
            Ok(_) => {}
            Err(failure) => return failure,
        }
    }
}

async fn open_table(options: &Options, sql: &Sql) -> Result<OutboxTable> {
    let stored = Record::load(sql, &options.slot).await?;
    let outbox = OutboxTable::open(sql, (options.define)(stored.as_ref().map(|record| &record.definition))?).await?;
    if options.rules.policy == Policy::HoldAggregate {
        outbox.mapping.require(Role::AggregateId).map_err(|failure| failure.during("--on-failure hold-aggregate"))?;
    }
    if outbox.definition.message_prefix.is_some() {
        publication::check_emit_is_restricted(sql).await?;
    }
    if options.mark_published {
        let probe = sql.execute(&outbox.mark_published()?, &[&Vec::<&str>::new()]).await.map_err(Failure::from);
        let grant = format!("GRANT UPDATE (status, published_at) ON {} to the role", outbox.table.qualified);
        probe.map_err(|failure| failure.during("--mark-published").if_denied(grant))?;
    }
    if let Some(retention) = options.retention {
        retention::check(sql, &outbox, retention).await.map_err(|failure| failure.during("--retention"))?;
    }
    Ok(outbox)
}

async fn own(
    options: &Options,
    progress: &Progress,
    server: &Server,
    stop: &CancellationToken,
    link: &mut Link<'_>,
    remembered: &mut Option<Identity>,
) -> Result<Ending> {
    let prepared = async {
        let describe = async {
            let sql = server.sql().await?;
            slot::check_wal_level(&sql).await?;
            let outbox = open_table(options, &sql).await?;
            Ok::<_, Failure>((sql, outbox))
        };
        let (described, replication) = tokio::join!(describe, Replication::connect(server));
        let ((sql, outbox), mut replication) = (described?, replication?);
        // A wrong password must show before there is a slot to hold WAL. An outage need not delay the slot.
        if let Err(failure) = link.try_connect(outbox.mapping.fixed_exchange().as_deref()).await
            && !failure.transient
        {
            return Err(failure);
        }
        let setup = Setup { server, sql: &sql, slot: &options.slot, outbox: &outbox, failover: options.failover };
        let has_state = has_state(options, &sql).await?;
        let opened = match has_state {
            true => setup.open(&mut replication, options.start, Intent::Relay).await?,
            false => setup.open_unrecorded(&mut replication, remembered.as_ref()).await?,
        };
        Ok((sql, outbox, replication, has_state, opened))
    };
    let Some(prepared) = stop.run_until_cancelled(prepared).await else { return Ok(Ending::Stopped) };
    let (sql, outbox, replication, has_state, (record, confirmed)) = prepared?;
    *remembered = Some(record.identity.clone());

    let (ledger, held) = Default::default();
    let session = Session { options, progress, server, sql: &sql, outbox: &outbox, stop, has_state, ledger, held };
    let ending = tokio::select! {
        ending = session.deliver(record, confirmed, replication, link) => ending,
        Err(failure) = retrier::run(&session) => Err(failure),
        never = retention::run(&session) => match never {},
    }?;
    if ending == Ending::Drained {
        retention::once(&session).await?;
    }
    Ok(ending)
}

async fn has_state(options: &Options, sql: &Sql) -> Result<bool> {
    let denial = match state::prepare(sql).await {
        Err(failure) if failure.is_denial() => failure,
        other => return other.map(|()| true),
    };
    let needs = [
        ("--on-failure", options.rules.policy != Policy::Wait),
        ("--retention", options.retention.is_some()),
        ("--stream", options.rules.to_stream),
        ("this slot's record", Record::load(sql, &options.slot).await?.is_some()),
    ];
    needs.iter().find(|(_, is_used)| *is_used).map_or(Ok(false), |(feature, _)| Err(denial.during(feature)))
}

impl Session<'_> {
    async fn deliver(
        &self,
        record: Record,
        confirmed: Lsn,
        replication: Replication,
        link: &mut Link<'_>,
    ) -> Result<Ending> {
        let mut keeper = Keeper::new(self, record).await?;
        let mut replication = Some(replication);
        if let Phase::Backfill { total, done, .. } = keeper.record.phase {
            replication = None;
            if !self.backfill(&mut keeper, total, done, link).await? {
                return Ok(Ending::Stopped);
            }
        }
        let resume = keeper.record.resume;
        let mut from = Checkpoint { lsn: confirmed.max(resume.lsn), ..resume };
        if self.options.rules.to_stream {
            let established = deduplication::establish(self, &mut keeper.record, from, link);
            let Some(established) = self.stop.run_until_cancelled(established).await else {
                return Ok(Ending::Stopped);
            };
            from = established?;
        }
        keeper.inspect().await?;
        let end = if self.options.exit_when_drained { Some(slot::committed_so_far(self.sql).await?) } else { None };

        let settle = |entry, outcome| self.ledger.settle(entry, outcome);
        let delivery = self.delivery(from, &settle);
        let mut streaming = Streaming::start(self, &delivery, replication, from, end).await?;
        tracing::info!("relaying {} from {} of the slot {}", self.outbox.table.qualified, from.lsn, self.options.slot);
        self.drive(&delivery, &mut keeper, link, streaming.run()).await?;
        streaming.finish().await
    }

    /// Returns whether it got to the end.
    async fn backfill(&self, keeper: &mut Keeper<'_>, total: u64, done: u64, link: &mut Link<'_>) -> Result<bool> {
        tracing::info!("sending {} rows from {} first", total - done, self.outbox.table.qualified);
        self.outbox.check_readable(self.sql, &self.server.settings.user).await?;
        let settle = |entry, outcome| self.ledger.settle(entry, outcome);
        let delivery = self.delivery(Checkpoint { lsn: Lsn(0), count: done }, &settle);
        let is_finished = Cell::new(false);
        let source = async {
            let opening = backfill::scan(self.server, &self.options.slot, self.outbox, done);
            let Some(mut scan) = self.stop.run_until_cancelled(opening).await.transpose()? else { return Ok(()) };
            let (mut last, mut is_read) = (done, true);
            while let Some(message) = scan.next().await? {
                // Two rows with one id share a number, so a number is complete only when the next one comes.
                last = message.sequence;
                delivery.until(|window| window.has_room() && self.ledger.has_room()).await;
                if self.stop.is_cancelled() {
                    (last, is_read) = (last - 1, false);
                    break;
                }
                delivery.push_row(message);
            }
            delivery.update(|window, _| window.cursor.reach(Checkpoint { lsn: Lsn(0), count: last }));
            delivery.until(|window| window.is_empty()).await;
            is_finished.set(is_read);
            Ok(())
        };
        self.drive(&delivery, keeper, link, source).await?;
        if is_finished.get() {
            self.sql.atomically("BEGIN", setup::finish_backfill(self.sql, &mut keeper.record, self.outbox)).await?;
            self.progress.update(|now| now.backfill_left = 0);
        }
        Ok(is_finished.get())
    }

    pub fn delivery<'a>(&'a self, from: Checkpoint, settle: &'a dyn Fn(Entry, Outcome)) -> Delivery<'a> {
        Delivery::new(self.progress, self.options.rules, &self.outbox.definition.allow_unroutable, from, settle)
    }

    /// Runs a source until it has drained, or a stop has run out of patience, and records how far it got.
    async fn drive(
        &self,
        delivery: &Delivery<'_>,
        keeper: &mut Keeper<'_>,
        link: &mut Link<'_>,
        source: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        holder::load(self, delivery).await?;
        let ended = CancellationToken::new();
        let flow = async {
            let _ended = ended.drop_guard_ref();
            let give_up = async {
                self.stop.cancelled().await;
                delivery.give_up(self.options.shutdown_timeout).await;
            };
            tokio::select! {
                biased;
                () = give_up => Ok(()),
                Err(failure) = holder::run(self, delivery) => Err(failure),
                result = source => result,
                failure = link.publish(delivery) => Err(failure),
            }
        };
        tokio::try_join!(keeper.run(delivery, &ended), flow).map(drop)
    }
}
