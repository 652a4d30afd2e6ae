//! The steps of `slot advance`, `slot reset` and `slot drop`, in an order that a crash can interrupt anywhere.

use serde_json::Value;

use super::{Intent, Setup};
use crate::{
    outbox::{
        cursor::Checkpoint,
        definition::Definition,
        failure::{Failure, Result},
        lsn::Lsn,
    },
    postgres::{
        backlog::Backlog,
        continuity,
        lock::Lock,
        outbox::Outbox,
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

    /// Repairs the publication, and lists the rows to send. The slot is replaced, unless that would lose messages
    /// which wait in it and have no row. Returns the record, and whether the slot was kept.
    pub async fn reset(&self, outbox: &Outbox, start: Start, plan: &Value) -> Result<(Record, bool)> {
        state::prepare(self.sql).await?;
        let _lock = self.seize().await?;
        let record = self.claim(outbox).await?;
        if let Some(record) = record.as_ref().filter(|_| start == Start::Table) {
            self.check_none_left_behind(outbox, record).await?;
        }
        actions::record(self.sql, self.slot, "slot reset", plan).await?;
        let kept_at = match slot::terminate_stale_walsender(self.server, self.sql, self.slot).await? {
            Some(slot) if start == Start::Table => {
                let is_needed = self.reason_to_keep(outbox, record.as_ref()).await?.is_some();
                self.position_worth_keeping(outbox, &slot, record.as_ref(), is_needed).await?
            }
            _ => None,
        };
        let mut replication = Replication::connect(self.server).await?;
        let Some(position) = kept_at else {
            return Ok((self.recreate(&mut replication, outbox, record, start).await?, false));
        };
        self.repair(outbox, start).await?;
        let record = self.begin_creation(&mut replication, outbox, record, Phase::Creating(start), position).await?;
        Ok((self.build(&mut replication, outbox, record).await?, true))
    }

    /// Where a relay would start. A recorded position means nothing on another cluster, as after an upgrade.
    pub async fn position(&self, slot: &Slot, record: Option<&Record>) -> Result<Lsn> {
        let system_id = continuity::system_id(self.sql).await?;
        let recorded = record.filter(|record| record.identity.system_id == system_id).map(|record| record.resume.lsn);
        Ok(slot.usable()?.max(recorded.filter(|lsn| *lsn <= slot.wal_end).unwrap_or_default()))
    }

    /// Why a message without a row may commit at any moment. It would fall between the old slot and a new one.
    pub async fn reason_to_keep(&self, outbox: &Outbox, record: Option<&Record>) -> Result<Option<&'static str>> {
        let Some(record) = record.filter(|record| record.phase != Phase::Dropped) else { return Ok(None) };
        if record.identity.system_id != continuity::system_id(self.sql).await? {
            return Ok(Some("it is already on this cluster"));
        }
        if outbox.definition.message_prefix.is_some() {
            return Ok(Some("it carries tableless messages"));
        }
        if record.delivered == 0 {
            return Ok(None);
        }
        for table in &outbox.tables {
            if self.sql.value(&format!("SELECT EXISTS (SELECT FROM {})", table.table.qualified), &[]).await? {
                return Ok(None);
            }
        }
        Ok(Some("the table is empty, so its rows may be deleted as soon as they are inserted"))
    }

    /// `None` unless the slot can be read to its end, and is needed anyway or has messages that the table lacks.
    pub(super) async fn position_worth_keeping(
        &self,
        outbox: &Outbox,
        slot: &Slot,
        record: Option<&Record>,
        mut is_needed: bool,
    ) -> Result<Option<Lsn>> {
        let read = async {
            let from = Checkpoint { lsn: self.position(slot, record).await?, count: 0 };
            let mut messages = Backlog::of_idle_slot(self.server, self.slot, outbox, from).await?.read().await?;
            messages.find_rowless(self.sql, outbox, |_| is_needed = true).await?;
            Ok(from.lsn)
        };
        match read.await {
            Ok(position) => Ok(is_needed.then_some(position)),
            Err(Failure::Operator(_) | Failure::Unmappable(_)) => Ok(None),
            Err(failure) => Err(failure),
        }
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
        record.phase = Phase::Dropped;
        let recorded = async {
            record.save(self.sql).await?;
            row_lists::clear(self.sql, self.slot).await?;
            actions::record(self.sql, self.slot, "slot drop", plan).await
        };
        self.sql.patiently("BEGIN", recorded).await.map(drop)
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
