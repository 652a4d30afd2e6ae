//! Brings a slot from whatever state it is in to one that can be read, and changes it on an operator's word. Each step
//! is recorded before it is taken, so that whoever owns the slot next can finish the job. The caller holds its lock.

mod creation;
mod first_list;
mod listing;
mod operations;
mod polling;
mod tables;

use std::time::{Duration, Instant};

pub use self::{first_list::FirstList, listing::Selection};
use crate::{
    outbox::{
        definition::Source,
        failure::{Failure, Result},
        lsn::Lsn,
        printable,
    },
    postgres::{
        batches, continuity, first_start,
        name::SlotName,
        outbox::Outbox,
        outbox_table::{self, OutboxTable},
        replication::Replication,
        server::Server,
        slot::{self, Slot},
        sql::Sql,
        state::{
            self,
            held::Held,
            record::{Blocker, Identity, Phase, Record, Start},
        },
        upgrade,
        writers::Writers,
    },
};

const WRITER_POLL: Duration = Duration::from_millis(50);
/// A wait that is shorter than this is not worth a word.
const QUIET_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Setup<'a> {
    pub server: &'a Server,
    pub sql: &'a Sql,
    pub slot: &'a SlotName,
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
    /// Creates the schema, unless this is a first start that has to be refused. `start` is what `--start-from` says.
    pub async fn prepare(&self, outbox: &mut Outbox, start: Option<Start>) -> Result<()> {
        state::check_privileges(self.sql)
            .await
            .map_err(|failure| failure.during("cannot use the outbox_cdc schema"))?;
        if Record::load(self.sql, self.slot).await?.is_none() {
            let is_adoption =
                outbox.definition.source == Source::Wal && Slot::find(self.sql, self.slot).await?.is_some();
            self.check_marks(outbox, if is_adoption { Some(Start::Now) } else { start }).await?;
        }
        state::prepare(self.sql).await
    }

    /// Decides whether each table's marks can be trusted. Fails if that matters, and the operator has not chosen.
    pub async fn check_marks(&self, outbox: &mut Outbox, start: Option<Start>) -> Result<()> {
        let definition = &outbox.definition;
        outbox_table::check_readable(self.sql, &outbox.all(), &self.server.settings.user).await?;
        let blocks = batches::blocks(self.sql, outbox.tables.iter().map(|table| table.table.oid).collect()).await?;
        // An empty table leaves nothing in doubt, and there may be thousands.
        for (table, _) in outbox.tables.iter_mut().zip(blocks).filter(|(_, blocks)| *blocks > 0) {
            // A poller has nothing but the marks to go by, so it cannot send all rows and distrust their marks.
            let needs_marks = definition.source == Source::Poll && table.marks.is_lone;
            let is_chosen = start == Some(Start::Now) || (start.is_some() && !needs_marks);
            if !definition.sent_when.is_empty() || (is_chosen && !table.marks.is_lone) {
                continue;
            }
            match first_start::doubt(self.sql, table).await? {
                Some(doubt) if !is_chosen => return Err(doubt),
                Some(_) => table.marks.is_trusted = false,
                None => {}
            }
        }
        Ok(())
    }

    /// The record, for the slot's new owner.
    pub async fn claim(&self, outbox: &Outbox) -> Result<Option<Record>> {
        let mut record = Record::claim(self.sql, self.slot).await?;
        if let Some(record) = &mut record {
            upgrade::run(self.server, self.sql, record, &outbox.definition).await?;
        }
        Ok(record)
    }

    /// Returns the record, whose `resume` is where to read from. A relay may also get a list that it has yet to make.
    pub async fn open(
        &self,
        replication: &mut Replication,
        outbox: &mut Outbox,
        start: Option<Start>,
        intent: Intent,
    ) -> Result<(Record, Option<FirstList>)> {
        let found = slot::terminate_stale_walsender(self.server, self.sql, self.slot).await?;
        found.iter().try_for_each(Slot::check_is_ours)?;
        if intent == Intent::Relay && found.is_none() && Record::load(self.sql, self.slot).await?.is_none() {
            self.check_is_only_slot(outbox).await?;
        }
        self.prepare(outbox, start).await?;
        let mut first_list = None;
        let record = match (self.claim(outbox).await?, &found) {
            (Some(record), _) if record.definition.source == Source::Poll && record.phase != Phase::Dropped => {
                tracing::info!("moving from polling to the WAL");
                self.recreate(replication, outbox, Some(record), Start::Missed).await?
            }
            (Some(record), _) if record.is_being_created() => self.build(replication, outbox, record).await?,
            (Some(record), None) if record.phase != Phase::Dropped => return Err(continuity::lost(self.slot)),
            (Some(_), None) if intent == Intent::Relay => return Err(continuity::decommissioned(self.slot)),
            (Some(record), None) => {
                self.recreate(replication, outbox, Some(record), start.unwrap_or(Start::Table)).await?
            }
            (None, None) => {
                let (record, list) = self.create_first(replication, outbox, start, intent).await?;
                first_list = list;
                record
            }
            (Some(record), Some(_)) if record.phase != Phase::Dropped => record,
            (record, Some(slot)) => self.adopt(replication, outbox, record, slot).await?,
        };
        Ok((self.carry_on(replication, outbox, record, intent).await?, first_list))
    }

    async fn adopt(
        &self,
        replication: &mut Replication,
        outbox: &Outbox,
        record: Option<Record>,
        slot: &Slot,
    ) -> Result<Record> {
        let verified = continuity::verify(self.server, self.sql, replication, slot, outbox, None).await?;
        let mut record = self.renew(record, outbox, verified.identity, Phase::Streaming);
        record.resume.lsn = verified.confirmed;
        let (name, confirmed) = (self.slot, verified.confirmed);
        tracing::warn!(
            "the slot {name} was made elsewhere, so rows from before {confirmed} are not sent. \
             `outbox-cdc slot reset --slot {name}` sends all, and `outbox-cdc replay` a selection"
        );
        // The tables come first and the record last, so that an adoption that is interrupted starts over.
        self.save_tables(outbox, &verified.published).await?;
        self.skip_unsettled(outbox).await?;
        record.save(self.sql).await?;
        Ok(record)
    }

    /// Checks that the slot has carried everything, and takes up what is new.
    async fn carry_on(
        &self,
        replication: &mut Replication,
        outbox: &mut Outbox,
        mut record: Record,
        intent: Intent,
    ) -> Result<Record> {
        let slot = Slot::find(self.sql, self.slot).await?.ok_or_else(|| continuity::lost(self.slot))?;
        let known = state::tables::load(self.sql, self.slot).await?;
        let verified =
            continuity::verify(self.server, self.sql, replication, &slot, outbox, Some((&record, &known))).await?;
        if let Err(failure) = continuity::check_unmoved(&record, &verified) {
            if intent == Intent::Relay {
                return Err(failure);
            }
            self.skip_unsettled(outbox).await?;
        }
        if record.resume.lsn > slot.wal_end {
            let cause = format!(
                "the relay had got to {}, and the WAL ends at {}, so this is another history",
                record.resume.lsn, slot.wal_end
            );
            return Err(Failure::operator(cause, crate::postgres::RESET));
        }
        if intent == Intent::Relay {
            self.check_reconfiguration(outbox, &record, &verified.identity).await?;
            announce_changed_flags(&record, outbox);
        }
        // The aggregate id chooses the partition, and each partition knows only its own last id.
        // After a failover, a relay on the old primary may still be using the old producer's ids.
        let (was, now) = (&record.definition, &outbox.definition);
        if was.columns != now.columns
            || was.set != now.set
            || was.skip_when != now.skip_when
            || record.identity.timeline != verified.identity.timeline
        {
            record.change_producer();
        }
        // A row that the slot was trusted with when its table was taken up must not be passed over under other flags.
        if record.definition.shaping_flags() != outbox.definition.shaping_flags() {
            let is_known = |table: &&mut OutboxTable| known.iter().any(|it| it.relation == table.table.oid);
            for table in outbox.tables.iter_mut().filter(is_known) {
                table.complete_at = Lsn(0);
            }
        }
        // The record is part of the WAL's history, so all that it says was read is in this history too.
        record.resume.lsn = record.resume.lsn.max(verified.confirmed);
        record.definition = outbox.definition.clone();
        record.identity = verified.identity.clone();
        Held { sql: self.sql, slot: self.slot }.follow_renames(outbox).await?;
        self.take_up_tables(outbox, &mut record, &known, verified).await?;
        record.save(self.sql).await?;
        Ok(record)
    }

    /// The record for a slot that starts afresh. Its receipts and held messages stay.
    fn renew(&self, record: Option<Record>, outbox: &Outbox, identity: Identity, phase: Phase) -> Record {
        let Some(mut record) = record else {
            return Record::new(self.slot, outbox.definition.clone(), identity, phase);
        };
        record.definition = outbox.definition.clone();
        record.identity = identity;
        record.phase = phase;
        record.resume = Default::default();
        record.change_producer();
        record
    }

    /// Returns once the transactions that are writing to the tables now have ended.
    async fn await_writers(&self, tables: &[&OutboxTable], record: &mut Record) -> Result<()> {
        let (mut writers, started) = (Writers::of(self.sql, tables).await?, Instant::now());
        while let Some(blocker) = writers.remaining(self.sql).await? {
            if started.elapsed() > QUIET_WAIT {
                self.show_wait(record, blocker).await?;
            }
            tokio::time::sleep(WRITER_POLL).await;
        }
        record.blocker = None;
        Ok(())
    }

    /// Logs what set-up is waiting for, and saves it for `status`.
    async fn show_wait(&self, record: &mut Record, blocker: Blocker) -> Result<()> {
        if record.blocker.as_ref().is_none_or(|known| known.cause != blocker.cause) {
            tracing::warn!("{blocker}");
            record.blocker = Some(blocker);
            record.save(self.sql).await?;
        }
        Ok(())
    }
}

fn announce_changed_flags(record: &Record, outbox: &Outbox) {
    let show = |values: &[String]| if values.is_empty() { "its default".into() } else { printable(&values.join(", ")) };
    for ((flag, was), (_, now)) in record.definition.shaping_flags().iter().zip(outbox.definition.shaping_flags()) {
        if *was != now {
            tracing::warn!("{flag} changed from {} to {}", show(was), show(&now));
        }
    }
}
