//! The chores that may take long: pruning, removing old receipts, and looking into new partitions. A failure here is
//! reported and tried again. It is no reason to stop delivering.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use tokio::sync::mpsc;

use super::ChangedLeaves;
use crate::{
    outbox::{
        definition::Source,
        failure::{Failure, Result},
    },
    postgres::{
        RESET,
        audit::{self, Audit, Part, Scope, State},
        pending, poll,
        prune::{self, Plan},
        sql::Sql,
        state::{
            self,
            held::Held,
            receipts,
            record::{Blocker, Record},
            tables,
            unmarked::Marker,
        },
        sweep,
    },
    relay::{progress::Trouble, session::Round},
};

const TICK: Duration = Duration::from_millis(500);
/// After a chore, rest at least this many times as long as it took.
const REST: u32 = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Chore {
    CountHeld,
    MarkLockedRows,
    FindRowWithoutId,
    Prune,
    Sweep,
    Tidy,
    ForgetDroppedTables,
}

impl Chore {
    /// How long after the start it is first done, and how often from then on.
    fn timing(self, round: &Round<'_>) -> (Duration, Duration) {
        let seconds = Duration::from_secs;
        let age = round.options.retention.map_or(Duration::MAX, |retention| retention.age);
        match self {
            Self::CountHeld | Self::MarkLockedRows => (seconds(0), seconds(1)),
            Self::FindRowWithoutId => (seconds(0), seconds(5)),
            Self::Prune => (seconds(1), age.clamp(seconds(1), seconds(60))),
            Self::Sweep => (seconds(2), seconds(5)),
            Self::Tidy => (seconds(5), seconds(3600)),
            // A table that a migration drops and restores keeps its receipts.
            Self::ForgetDroppedTables => (seconds(30), seconds(3600)),
        }
    }
}

pub struct Housekeeping<'a> {
    round: &'a Round<'a>,
    record: &'a Record,
    changed_leaves: mpsc::UnboundedReceiver<ChangedLeaves>,
    /// The one that is being looked into, which outlasts a failure or a cancellation.
    current_change: Option<ChangedLeaves>,
    /// The number of old rows, and the newest receipt, when pruning last found nothing to do.
    last_fruitless: Option<(u64, Option<i64>)>,
    /// Pruning starts at short intervals, which double.
    prunes: u32,
}

impl<'a> Housekeeping<'a> {
    pub fn new(
        round: &'a Round<'a>,
        record: &'a Record,
        changed_leaves: mpsc::UnboundedReceiver<ChangedLeaves>,
    ) -> Self {
        Self { round, record, changed_leaves, current_change: None, last_fruitless: None, prunes: 0 }
    }

    /// What a relay that exits when drained does once.
    pub async fn finish(&mut self) -> Result<()> {
        let sql = self.round.server.sql().await?;
        self.look_into_changed_leaves(&sql).await?;
        self.last_fruitless = None;
        for chore in [Chore::MarkLockedRows, Chore::Prune, Chore::Tidy] {
            self.do_chore(&sql, chore).await?;
        }
        if let Err(failure) = self.do_chore(&sql, Chore::Sweep).await {
            tracing::warn!("cannot remove old receipts: {failure}");
        }
        self.row_without_id(&sql).await?.map_or(Ok(()), Err)
    }

    pub async fn run(&mut self) -> Infallible {
        let chores = [
            Chore::CountHeld,
            Chore::MarkLockedRows,
            Chore::FindRowWithoutId,
            Chore::Prune,
            Chore::Sweep,
            Chore::Tidy,
            Chore::ForgetDroppedTables,
        ];
        let mut due = chores.map(|chore| Instant::now() + chore.timing(self.round).0);
        let mut connection = None;
        loop {
            tokio::time::sleep(TICK).await;
            let sql = match connection.take() {
                Some(sql) => sql,
                None => match self.round.server.sql().await {
                    Ok(sql) => sql,
                    Err(failure) => {
                        tracing::warn!("cannot prune or count held messages: {failure}");
                        tokio::time::sleep(TICK * REST).await;
                        continue;
                    }
                },
            };
            let mut result = self.look_into_changed_leaves(&sql).await;
            for (chore, due) in chores.iter().zip(&mut due) {
                if result.is_err() || Instant::now() < *due {
                    continue;
                }
                let started = Instant::now();
                result = self.do_chore(&sql, *chore).await;
                let mut interval = chore.timing(self.round).1;
                if *chore == Chore::Prune {
                    interval = interval.min(Duration::from_secs(1 << self.prunes.min(6)));
                }
                // Without an index a pass reads the whole table, and then they are rarer.
                *due = Instant::now()
                    + if result.is_ok() { interval.max(started.elapsed() * REST) } else { Duration::from_secs(60) };
            }
            match result {
                Ok(()) => connection = Some(sql),
                Err(failure) => tracing::warn!("housekeeping failed, and will be tried again: {failure}"),
            }
        }
    }

    async fn do_chore(&mut self, sql: &Sql, chore: Chore) -> Result<()> {
        let Round { options, outbox, progress, .. } = *self.round;
        let slot = &options.slot;
        match chore {
            Chore::CountHeld => {
                let held = Held { sql, slot };
                let counts = held.counts(None, false).await?;
                let paused_types = held.paused_types().await?.len();
                progress.update(|now| {
                    now.held = counts;
                    now.paused_types = paused_types;
                });
            }
            Chore::MarkLockedRows if options.marks_rows() => {
                let marker = Marker { sql, slot, outbox, is_owned: self.record.is_owned() };
                progress.report(Trouble::LockedRows, marker.retry_all().await?);
            }
            Chore::MarkLockedRows => {}
            Chore::FindRowWithoutId => {
                progress.report(Trouble::RowWithoutId, self.row_without_id(sql).await?.as_ref().map(Blocker::from));
            }
            Chore::Prune => self.prune(sql).await?,
            Chore::Sweep => sweep::run(sql, slot, &outbox.all(), false).await?,
            Chore::Tidy => {
                state::tidy(sql).await?;
                audit::drop_leftovers(sql).await?;
            }
            Chore::ForgetDroppedTables => receipts::forget_dropped_tables(sql).await?,
        }
        Ok(())
    }

    /// From the WAL such a row comes as a message, and is refused as one.
    async fn row_without_id(&self, sql: &Sql) -> Result<Option<Failure>> {
        match self.round.options.source {
            Source::Wal => Ok(None),
            Source::Poll => poll::find_row_without_id(sql, &self.round.outbox.all()).await,
        }
    }

    async fn prune(&mut self, sql: &Sql) -> Result<()> {
        let Round { options, outbox, server, .. } = *self.round;
        let Some(retention) = options.retention else { return Ok(()) };
        self.prunes += 1;
        let (tables, request) = (outbox.all(), retention.request(sql).await?);
        // Planning writes, and an idle database must see no writes.
        let old_rows = prune::count_old(sql, &tables, request).await?;
        let state = (old_rows, sql.value("SELECT max(seq) FROM outbox_cdc.receipts", &[]).await?);
        if old_rows == 0 || self.last_fruitless == Some(state) {
            return Ok(());
        }
        let is_fruitless = Plan::make(server, sql, outbox, &tables, request, async |plan| {
            if let Some(obstacle) = plan.obstacles.first() {
                tracing::warn!("nothing is pruned, because {obstacle}");
                return Ok(false);
            }
            let pruned = plan.run(|_| {}).await?;
            tracing::debug!(rows = pruned.rows, "pruned");
            for partition in pruned.partitions {
                tracing::info!(
                    "{} the expired partition {partition}",
                    if retention.detach { "detached" } else { "dropped" }
                );
            }
            Ok(plan.would.rows == 0 && plan.would.partitions.is_empty())
        });
        self.last_fruitless = is_fruitless.await?.then_some(state);
        Ok(())
    }

    /// Rows that came with a partition, or were written while it was unlogged, are not in the WAL. That is over and
    /// done with, so it is no reason to stop.
    async fn look_into_changed_leaves(&mut self, sql: &Sql) -> Result<()> {
        let Round { outbox, server, .. } = *self.round;
        loop {
            if self.current_change.is_none() {
                self.current_change = self.changed_leaves.try_recv().ok();
            }
            let Some(changed) = &self.current_change else { return Ok(()) };
            let table = &outbox.tables[changed.table];
            for leaf in &changed.leaves {
                let Some(bounds) = leaf.bounds_unless_empty(sql).await? else { continue };
                let condition = format!("t.tableoid = {} AND {bounds} AND {}", leaf.oid, table.in_shard());
                let scope = Scope { parts: vec![Part::new(table, condition)], ..Scope::default() };
                let count = async |audit: &mut Audit<'_>| {
                    let on_its_way = pending::of(server, sql, self.record, outbox).await?;
                    Ok(audit.judge(&self.record.slot, on_its_way).await?.count(&State::MISSED))
                };
                let missed = Audit::run(server, sql, scope, count).await?;
                if missed > 0 {
                    tracing::warn!(
                        "{} was attached or rewritten with {missed} rows that did not pass through the slot. \
                         Fix: `outbox-cdc verify` lists them, and {RESET}",
                        leaf.qualified
                    );
                }
            }
            tables::save_files(sql, &self.record.slot, table.name(), &changed.files).await?;
            self.current_change = None;
        }
    }
}
