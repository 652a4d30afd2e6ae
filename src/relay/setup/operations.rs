//! The steps of `slot advance`, `slot reset` and `slot drop`, in an order that a crash can interrupt anywhere.

use serde_json::Value;

use super::{Intent, Setup};
use crate::{
    outbox::{
        cursor::Checkpoint,
        definition::Definition,
        failure::{Failure, Result},
        lsn::Lsn,
        message::Message,
    },
    postgres::{
        RESET,
        backlog::Backlog,
        continuity,
        lock::Lock,
        outbox::Outbox,
        publication::Published,
        replication::Replication,
        slot::{self, Slot},
        state::{
            self, actions,
            receipts::{self, Fate},
            record::{Identity, Phase, Record, Start},
            row_lists,
        },
        upgrade,
    },
};

const RECEIPT_BATCH: usize = 10_000;

/// What reading a slot has shown.
#[derive(Default)]
pub(super) struct Contents {
    /// Some of its messages have no row, and so cannot be sent from the table.
    pub has_rowless: bool,
    /// A column that messages are made from, and that some of its rows lack.
    pub absent_column: Option<String>,
    /// Why it cannot be read to its end.
    pub fault: Option<Failure>,
}

impl Setup<'_> {
    /// Makes the relays yield until the lock is dropped.
    pub async fn seize(&self) -> Result<Lock> {
        Lock::seize(self.server, self.slot).await
    }

    /// Returns the slot's position, which may be beyond `to`: a relay may have gone on while the question was open.
    /// `plan` goes into the record of actions, here and below.
    pub async fn advance(&self, outbox: &mut Outbox, to: Lsn, plan: &Value) -> Result<Lsn> {
        let _lock = self.seize().await?;
        let mut replication = Replication::connect(self.server).await?;
        let (mut record, _) = self.open(&mut replication, outbox, None, Intent::Operator).await?;
        drop(replication);
        if record.resume.lsn < to {
            // A row that is called skipped and is delivered after all has come to no harm.
            match self.skip_backlog(outbox, record.resume, to).await {
                Err(Failure::Operator(_) | Failure::Unmappable(_)) => self.skip_unsettled(outbox).await?,
                skipped => skipped?,
            }
            record.resume.lsn = to;
        }
        // The record comes before the slot and is what counts, because a crash can move the slot back.
        let recorded = async {
            record.save(self.sql).await?;
            actions::record(self.sql, self.slot, "slot advance", plan).await
        };
        self.sql.atomically("BEGIN", recorded).await?;
        let found = slot::terminate_stale_walsender(self.server, self.sql, self.slot).await?;
        if found.and_then(|slot| slot.confirmed) < Some(record.resume.lsn) {
            slot::advance(self.sql, self.slot, record.resume.lsn).await?;
        }
        Ok(record.resume.lsn)
    }

    async fn skip_backlog(&self, outbox: &Outbox, from: Checkpoint, to: Lsn) -> Result<()> {
        slot::terminate_stale_walsender(self.server, self.sql, self.slot).await?;
        let mut messages = Backlog::of_idle_slot(self.server, self.slot, outbox, from).await?.read_to(to).await?;
        let mut rows = Vec::new();
        loop {
            let message = messages.next().await?;
            let is_last = message.is_none();
            rows.extend(message.and_then(|message| message.row));
            if is_last || rows.len() == RECEIPT_BATCH {
                receipts::write(self.sql, self.slot, rows.iter().map(|row| (row, Fate::Skipped))).await?;
                rows.clear();
            }
            if is_last {
                return Ok(());
            }
        }
    }

    /// Why a reset cannot keep the slot. It does if it can, because a message without a row may commit at any moment,
    /// and would fall between the old slot and a new one. `found` gets those that are in the slot already.
    pub async fn reason_to_replace(
        &self,
        outbox: &Outbox,
        record: Option<&Record>,
        found: impl FnMut(Message),
    ) -> Result<Option<Failure>> {
        let Some(slot) = Slot::find(self.sql, self.slot).await?.filter(|slot| slot.confirmed.is_some()) else {
            return Ok(Some(continuity::lost(self.slot)));
        };
        let contents = match self.read_contents(outbox, &slot, record, found).await {
            // A relay is reading it, and will exit if it cannot read on.
            Err(Failure::NoFreeSlot(_) | Failure::Overloaded(_)) if slot.reader_pid.is_some() => Contents::default(),
            contents => contents?,
        };
        if contents.fault.is_some() {
            return Ok(contents.fault);
        }
        let published = Published::read(self.server, self.sql, outbox).await?;
        // Postgres cannot decode the WAL that is written while there is no publication.
        let publication = match published.existing(outbox) {
            Ok(publication) => publication,
            Err(missing) => return Ok(Some(missing)),
        };
        if contents.has_rowless {
            return Ok(None);
        }
        // The table has the columns that the slot's messages lack, or that those still to come would.
        if let Some(column) = contents.absent_column {
            return Ok(Some(Failure::operator(format!("rows in the slot lack the column {column}"), RESET)));
        }
        for table in &outbox.tables {
            if let Err(fault) = publication.check_columns(self.server, table, published.coverage(table)?) {
                return Ok(Some(fault));
            }
        }
        Ok(None)
    }

    /// Reads the slot to its end without moving it, and hands `found` each message that has no row.
    pub(super) async fn read_contents(
        &self,
        outbox: &Outbox,
        slot: &Slot,
        record: Option<&Record>,
        mut found: impl FnMut(Message),
    ) -> Result<Contents> {
        let mut has_rowless = false;
        let note = |message| {
            has_rowless = true;
            found(message);
        };
        let read = async {
            let lsn = self.position(slot, record).await?;
            let backlog = match Backlog::of_copy(self.server, self.slot, outbox, lsn).await {
                Err(Failure::NoFreeSlot(_)) if slot.reader_pid.is_none() => {
                    Backlog::of_idle_slot(self.server, self.slot, outbox, Checkpoint { lsn, count: 0 }).await?
                }
                copied => copied?,
            };
            let mut messages = backlog.read().await?;
            messages.find_rowless(self.sql, outbox, note).await?;
            Ok(messages.absent_column().map(String::from))
        };
        match read.await {
            Ok(absent_column) => Ok(Contents { has_rowless, absent_column, fault: None }),
            Err(fault @ (Failure::Operator(_) | Failure::Unmappable(_))) => {
                Ok(Contents { has_rowless, absent_column: None, fault: Some(fault) })
            }
            Err(failure) => Err(failure),
        }
    }

    /// Repairs the publication, keeps or replaces the slot, and lists the rows to send.
    pub async fn reset(&self, outbox: &Outbox, start: Start, keeps_slot: bool, plan: &Value) -> Result<Record> {
        state::prepare(self.sql).await?;
        let _lock = self.seize().await?;
        let record = self.claim(outbox).await?;
        if let Some(record) = record.as_ref().filter(|_| start == Start::Table) {
            self.check_none_left_behind(outbox, record).await?;
        }
        actions::record(self.sql, self.slot, "slot reset", plan).await?;
        let slot = slot::terminate_stale_walsender(self.server, self.sql, self.slot).await?;
        let mut replication = Replication::connect(self.server).await?;
        if !keeps_slot {
            return self.recreate(&mut replication, outbox, record, start).await;
        }
        let slot = slot.ok_or_else(|| continuity::lost(self.slot))?;
        let position = self.position(&slot, record.as_ref()).await?;
        self.repair(outbox, start).await?;
        slot::set_failover(self.server, &mut replication, &slot, self.failover).await?;
        let record = self.begin_creation(&mut replication, outbox, record, Phase::Creating(start), position).await?;
        self.build(&mut replication, outbox, record).await
    }

    /// Where a relay would start. A recorded position means nothing on another cluster, as after an upgrade.
    pub async fn position(&self, slot: &Slot, record: Option<&Record>) -> Result<Lsn> {
        let system_id = continuity::system_id(self.sql).await?;
        let recorded = record.filter(|record| record.identity.system_id == system_id).map(|record| record.resume.lsn);
        Ok(slot.usable()?.max(recorded.filter(|lsn| *lsn <= slot.wal_end).unwrap_or_default()))
    }

    /// `definition` is for a slot that no relay has read.
    pub async fn decommission(&self, definition: Definition, plan: &Value) -> Result<()> {
        state::prepare(self.sql).await?;
        let _lock = self.seize().await?;
        let mut record = match Record::claim(self.sql, self.slot).await? {
            Some(record) => record,
            None => Record::new(self.slot, definition.clone(), Identity::default(), Phase::Dropped),
        };
        upgrade::run(self.server, self.sql, &mut record, &definition).await?;
        // In this order, a crash in between leaves a lost slot, which a relay reports, and never a new one.
        record.save(self.sql).await?;
        slot::drop(self.server, self.sql, self.slot).await?;
        self.sql.patiently("BEGIN", self.record_drop(&mut record, plan)).await
    }

    /// Call it within a transaction.
    pub(super) async fn record_drop(&self, record: &mut Record, plan: &Value) -> Result<()> {
        record.phase = Phase::Dropped;
        record.save(self.sql).await?;
        row_lists::clear(self.sql, self.slot).await?;
        actions::record(self.sql, self.slot, "slot drop", plan).await.map(drop)
    }

    /// Moves a slot that release 0.1.0 left to receipts, for a command that needs them.
    pub async fn upgrade(&self, definition: &Definition) -> Result<Option<Record>> {
        state::prepare(self.sql).await?;
        let _lock = self.seize().await?;
        let mut record = Record::claim(self.sql, self.slot).await?;
        if let Some(record) = &mut record {
            upgrade::run(self.server, self.sql, record, definition).await?;
        }
        Ok(record)
    }
}
