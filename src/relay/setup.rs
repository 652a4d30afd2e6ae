//! Brings a slot from whatever state it is in to one that can be read. The caller holds its lock.

use std::time::Duration;

use crate::{
    outbox::{
        cursor::Checkpoint,
        failure::{Failure, Result},
        horizon::Horizon,
        lsn::Lsn,
        printable,
    },
    postgres::{
        RESET,
        continuity::{self, Identity},
        literal,
        name::SlotName,
        outbox_table::OutboxTable,
        publication,
        replication::Replication,
        server::Server,
        slot::{self, Slot},
        sql::Sql,
        state::{
            self, backfill, proof,
            record::{Blocker, Phase, Record, Start},
        },
        table::Leaf,
        writers,
    },
};

#[derive(Clone, Copy)]
pub struct Setup<'a> {
    pub server: &'a Server,
    pub sql: &'a Sql,
    pub slot: &'a SlotName,
    pub outbox: &'a OutboxTable,
    pub failover: bool,
}

/// Who is asking, which decides what to make of a slot that is missing or has moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intent {
    /// A relay, whose slot name may be a typo.
    Relay,
    /// An operator who means it.
    Operator,
}

impl Setup<'_> {
    /// Returns the record, and the slot's position.
    pub async fn open(&self, replication: &mut Replication, start: Start, intent: Intent) -> Result<(Record, Lsn)> {
        let found = slot::vacate(self.server, self.sql, self.slot).await?;
        found.iter().try_for_each(Slot::check_is_ours)?;
        let record = match (Record::claim(self.sql, self.slot).await?, &found) {
            (Some(record), _) if matches!(record.phase, Phase::Dropping(_) | Phase::Creating(_)) => {
                Some(self.build(replication, record).await?)
            }
            (Some(record), None) if record.phase != Phase::Dropped => return Err(continuity::lost(self.slot)),
            (Some(_), None) if intent == Intent::Relay => return Err(continuity::decommissioned(self.slot)),
            (Some(record), None) => Some(self.reset(replication, Some(record), start).await?),
            (None, None) => Some(self.create_first(replication, start, intent).await?),
            (record, Some(_)) => record,
        };
        let slot = Slot::find(self.sql, self.slot).await?.ok_or_else(|| continuity::lost(self.slot))?;
        let known = record.as_ref().filter(|record| record.phase != Phase::Dropped).map(|record| &record.identity);
        let (confirmed, identity) =
            continuity::verify(self.server, self.sql, replication, &slot, self.outbox, known).await?;

        let is_adopted = known.is_none();
        if let Some(record) = record.as_ref().filter(|_| !is_adopted && intent == Intent::Relay) {
            record.check_unmoved(&identity, confirmed)?;
            let [last, now] = [&record.definition, &self.outbox.definition].map(|flags| flags.command_line(self.slot));
            if last != now {
                tracing::warn!("messages change with this start's flags; the slot last had `{}`", printable(&last));
            }
        }
        // The record as it was, since the new one may be saved only together with its doubts.
        let mut stored = record.clone();
        let mut record = self.carry_over(record, identity).await?;
        let has_jumped = is_adopted || confirmed > record.ceiling;
        if has_jumped {
            writers::await_current(self.sql, self.outbox, stored.as_mut()).await?;
        }
        if is_adopted {
            record.phase = Phase::Streaming;
            self.announce_adoption(confirmed);
        }
        record.ceiling = record.ceiling.max(confirmed);
        let saved = async {
            record.save(self.sql).await?;
            if has_jumped {
                proof::doubt_unproven(self.sql, &mut record, self.outbox).await?;
                record.save(self.sql).await?;
            }
            Ok(())
        };
        self.sql.atomically("BEGIN", saved).await?;
        Ok((record, confirmed))
    }

    /// For a role that cannot keep a record. `known` is what this process saw of the slot before.
    pub async fn open_unrecorded(
        &self,
        replication: &mut Replication,
        known: Option<&Identity>,
    ) -> Result<(Record, Lsn)> {
        let slot = slot::vacate(self.server, self.sql, self.slot).await?.ok_or_else(|| {
            let cause = format!(
                "the slot {} does not exist, and without the outbox_cdc schema it has to count as lost",
                self.slot
            );
            Failure::operator(cause, format!("{}. If the slot existed before, {RESET}", state::GRANT))
        })?;
        let (confirmed, identity) =
            continuity::verify(self.server, self.sql, replication, &slot, self.outbox, known).await?;
        if known.is_none() {
            self.announce_adoption(confirmed);
            tracing::warn!(
                "without the outbox_cdc schema there is no backfill, holding, pruning or reset, and a change to the \
                 slot or the publication between two runs goes unnoticed. Fix: {}",
                state::GRANT
            );
        }
        Ok((Record::new(self.slot, self.outbox.definition.clone(), identity, Phase::Streaming), confirmed))
    }

    /// Repairs the publication and replaces the slot. Once the record is saved, any owner finishes the job.
    pub async fn reset(&self, replication: &mut Replication, record: Option<Record>, start: Start) -> Result<Record> {
        self.check_can_backfill(start).await?;
        publication::repair(self.server, self.sql, self.outbox).await?;
        let identity = Identity::read(self.server, self.sql, replication.identify().await?, self.outbox).await?;
        let mut record = self.carry_over(record, identity).await?;
        (record.phase, record.resume) = (Phase::Dropping(start), Checkpoint::default());
        record.change_producer();
        record.save(self.sql).await?;
        self.build(replication, record).await
    }

    pub async fn check_can_backfill(&self, start: Start) -> Result<()> {
        self.outbox.leaves.iter().try_for_each(Leaf::check)?;
        backfill::owed_rows(None, self.outbox, start)?;
        if start == Start::Now {
            Ok(())
        } else {
            self.outbox.check_readable(self.sql, &self.server.settings.user).await
        }
    }

    fn announce_adoption(&self, confirmed: Lsn) {
        let slot = self.slot;
        tracing::warn!(
            "the slot {slot} was made elsewhere, so rows from before {confirmed} are not sent. \
             `outbox-cdc slot reset --slot {slot}` sends all, and `outbox-cdc replay` a selection"
        );
    }

    /// The record under today's definition. What was proven about another cluster or table is void.
    async fn carry_over(&self, record: Option<Record>, identity: Identity) -> Result<Record> {
        let definition = self.outbox.definition.clone();
        let Some(mut record) = record else {
            return Ok(Record::new(self.slot, definition, identity, Phase::Streaming));
        };
        if !record.proves_for(&identity.system_id, self.outbox) {
            (record.horizon, record.resume, record.ceiling) = (Horizon::default(), Checkpoint::default(), Lsn(0));
        }
        // The aggregate id chooses the partition, and each partition knows only its own last id.
        // After a failover, a relay on the old primary may still be using the old producer's ids.
        if record.definition.columns != definition.columns || record.identity.timeline != identity.timeline {
            record.change_producer();
        }
        (record.definition, record.identity) = (definition, identity);
        Ok(record)
    }

    async fn create_first(&self, replication: &mut Replication, start: Start, intent: Intent) -> Result<Record> {
        if intent == Intent::Relay {
            self.check_is_only_slot().await?;
        }
        self.check_can_backfill(start).await?;
        // A publication that someone else made is checked, not changed.
        match publication::fingerprint(self.server, self.sql, self.outbox).await? {
            Some(_) => publication::check(self.server, self.sql, self.outbox).await?,
            None => publication::create(self.server, self.sql, self.outbox).await?,
        }
        let identity = Identity::read(self.server, self.sql, replication.identify().await?, self.outbox).await?;
        let record = Record::new(self.slot, self.outbox.definition.clone(), identity, Phase::Creating(start));
        record.save(self.sql).await?;
        let built = self.build(replication, record).await;
        if built.as_ref().is_err_and(|failure| !failure.is_transient()) {
            slot::drop(self.server, self.sql, self.slot).await?;
            Record::forget(self.sql, self.slot).await?;
        }
        built
    }

    pub async fn check_is_only_slot(&self) -> Result<()> {
        // The slots first: a sibling shard that is starting too has its record before it has its slot.
        let mut others = slot::namesakes_reading(self.sql, self.outbox.table.oid).await?;
        for record in Record::on_table(self.sql, &self.outbox.table).await? {
            others.retain(|name| **name != *record.slot);
            let shards = record.definition.shard.zip(self.outbox.definition.shard);
            if !shards.is_some_and(|(theirs, ours)| theirs.count == ours.count && theirs.index != ours.index) {
                others.push(record.slot.to_string());
            }
        }
        others.first().map_or(Ok(()), |other| {
            let cause = format!(
                "there is no slot {}, and the slot {other} already reads {}",
                self.slot, self.outbox.table.qualified
            );
            Err(Failure::operator(
                cause,
                format!(
                    "pass --slot {other}; or, to add a second slot on purpose, run `outbox-cdc init --slot {}`",
                    self.slot
                ),
            ))
        })
    }

    /// Takes the record from `Dropping` or `Creating` to `Backfill` or `Streaming`.
    async fn build(&self, replication: &mut Replication, mut record: Record) -> Result<Record> {
        if let Phase::Dropping(start) = record.phase {
            slot::drop(self.server, self.sql, self.slot).await?;
            record.phase = Phase::Creating(start);
            record.save(self.sql).await?;
        }
        let Phase::Creating(start) = record.phase else { return Ok(record) };
        let (position, begin) = match slot::vacate(self.server, self.sql, self.slot).await? {
            // Its snapshot went with the process that made it. A later one repeats rows, and misses none.
            Some(slot) => {
                writers::await_current(self.sql, self.outbox, Some(&mut record)).await?;
                (slot.usable()?, "BEGIN".to_owned())
            }
            None => {
                let (position, snapshot) = self.create_slot(replication, &mut record).await?;
                (
                    position,
                    format!("BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT {}", literal(&snapshot)),
                )
            }
        };
        let listed = async {
            let total = backfill::list(self.sql, &record, self.outbox, start).await?;
            let covers = (start == Start::Table).then(|| proof::partitions(&self.outbox.leaves));
            if covers.is_none() {
                proof::doubt_unproven(self.sql, &mut record, self.outbox).await?;
            }
            (record.phase, record.ceiling, record.blocker) =
                (Phase::Backfill { total, done: 0, covers }, position, None);
            if total == 0 {
                finish_backfill(self.sql, &mut record, self.outbox).await
            } else {
                record.save(self.sql).await
            }
        };
        self.sql.atomically(&begin, listed).await?;
        tracing::info!("created the slot {} at {position}", self.slot);
        Ok(record)
    }

    async fn create_slot(&self, replication: &mut Replication, record: &mut Record) -> Result<(Lsn, String)> {
        let creator = replication.pid;
        let mut creation = std::pin::pin!(slot::create(self.server, replication, self.slot, self.failover));
        loop {
            if let Ok(created) = tokio::time::timeout(Duration::from_secs(1), &mut creation).await {
                return created;
            }
            let Some(blockers) = slot::creation_blockers(self.sql, creator).await? else { continue };
            let blocker = Blocker::new(
                format!("creating the slot waits for {blockers}"),
                "let it finish, or end it with pg_terminate_backend",
            );
            if record.blocker.as_ref().is_none_or(|known| known.cause != blocker.cause) {
                tracing::warn!("{blocker}");
                record.blocker = Some(blocker);
                record.save(self.sql).await?;
            }
        }
    }
}

/// Records that the last row of a backfill is settled. Call it within a transaction.
pub(super) async fn finish_backfill(sql: &Sql, record: &mut Record, outbox: &OutboxTable) -> Result<()> {
    if let Phase::Backfill { covers: Some(partitions), .. } = std::mem::replace(&mut record.phase, Phase::Streaming) {
        (record.horizon.gaps, record.horizon.partitions) = (Vec::new(), partitions);
        proof::clear_doubts(sql, record, None).await?;
        proof::doubt_failed(sql, record, outbox).await?;
    }
    backfill::clear(sql, &record.slot).await?;
    record.save(sql).await
}
