//! Creates a slot, for the first time or in place of one that is lost.

use std::time::Duration;

use super::{Intent, Setup, first_list::FirstList, listing::Selection};
use crate::{
    outbox::{
        cursor::Checkpoint,
        failure::{Failure, Result},
        lsn::Lsn,
        role::Role,
        shard::Shard,
    },
    postgres::{
        audit::Pending,
        backlog::Backlog,
        continuity,
        outbox::Outbox,
        outbox_table, prune,
        publication::{self, Published},
        replication::Replication,
        slot,
        state::record::{Blocker, Phase, Record, Start},
    },
};

impl Setup<'_> {
    pub async fn check_is_only_slot(&self, outbox: &Outbox) -> Result<()> {
        // The slots first: a sibling shard that is starting too has its record before it has its slot.
        let oids = outbox.tables.iter().map(|table| table.table.oid).collect();
        let mut others = slot::namesakes_reading(self.sql, &oids).await?;
        for record in Record::all(self.sql).await? {
            others.retain(|name| **name != *record.slot);
            let is_sibling = Shard::are_siblings(record.definition.shard, outbox.definition.shard);
            if !is_sibling && !prune::read_by(self.sql, &record, &outbox.all()).await?.is_empty() {
                others.push(record.slot.to_string());
            }
        }
        let Some(other) = others.first() else { return Ok(()) };
        let name = self.slot;
        Err(Failure::operator(
            format!("there is no slot {name}, and the slot {other} already reads {}", outbox.label()),
            format!("pass --slot {other}; or, to add a second slot on purpose, run `outbox-cdc init --slot {name}`"),
        ))
    }

    /// Fails, having changed nothing, if the tables' rows could not be listed.
    pub async fn check_can_list(&self, outbox: &Outbox, start: Start) -> Result<()> {
        Published::read(self.server, self.sql, outbox).await?.check_leaves(&outbox.all())?;
        outbox_table::check_readable(self.sql, &outbox.all(), &self.server.settings.user).await?;
        if matches!(start, Start::Since(_)) {
            for table in &outbox.tables {
                table.required(Role::CreatedAt)?;
            }
        }
        Ok(())
    }

    /// Also returns the list, if a relay is to make it while it sends.
    pub(super) async fn create_first(
        &self,
        replication: &mut Replication,
        outbox: &Outbox,
        start: Option<Start>,
        intent: Intent,
    ) -> Result<(Record, Option<FirstList>)> {
        let start = if start == Some(Start::Now) { Start::Now } else { Start::First };
        let published = Published::read(self.server, self.sql, outbox).await?;
        published.check_leaves(&outbox.all())?;
        // A publication that someone else made is checked, not changed. What a pattern matches is added to it.
        let (matched, named): (Vec<_>, Vec<_>) = outbox.tables.iter().partition(|table| table.is_matched);
        if published.publication.is_some() {
            published.check(self.server, self.sql, outbox, &named).await?;
            publication::repair(self.server, self.sql, outbox, &matched).await?;
        } else {
            publication::repair(self.server, self.sql, outbox, &outbox.all()).await?;
        }
        let mut record = self.begin_creation(replication, outbox, None, Phase::Creating(start), Lsn(0)).await?;
        let build = async {
            let selection = self.provide_slot(replication, outbox, &mut record, start).await?;
            self.list_first(outbox, &mut record, selection, intent).await
        };
        let built = build.await;
        if built.as_ref().is_err_and(|failure| !failure.is_transient()) {
            slot::drop(self.server, self.sql, self.slot).await?;
            Record::forget(self.sql, self.slot).await?;
        }
        Ok((record, built?))
    }

    async fn list_first(
        &self,
        outbox: &Outbox,
        record: &mut Record,
        selection: Selection<'_>,
        intent: Intent,
    ) -> Result<Option<FirstList>> {
        let list = match &selection.snapshot {
            Some(snapshot) if selection.start == Start::First => FirstList::begin(self, outbox, snapshot).await?,
            _ => None,
        };
        match list {
            Some(list) if list.is_sliced() && intent == Intent::Relay => return Ok(Some(list)),
            Some(list) => {
                record.phase = Phase::listed(list.make(self.server, outbox, record, |_| {}).await?, 0);
                record.save(self.sql).await?;
            }
            None => self.list(record, selection, &[]).await?,
        }
        Ok(None)
    }

    /// Repairs the publication and replaces the slot.
    pub(super) async fn recreate(
        &self,
        replication: &mut Replication,
        outbox: &Outbox,
        record: Option<Record>,
        start: Start,
    ) -> Result<Record> {
        self.repair(outbox, start).await?;
        let record = self.begin_creation(replication, outbox, record, Phase::Dropping(start), Lsn(0)).await?;
        self.build(replication, outbox, record).await
    }

    pub(super) async fn repair(&self, outbox: &Outbox, start: Start) -> Result<()> {
        self.check_can_list(outbox, start).await?;
        publication::repair(self.server, self.sql, outbox, &outbox.all()).await
    }

    /// Once this is saved, any owner finishes the job. `resume` is how far a slot that is kept had been delivered.
    pub(super) async fn begin_creation(
        &self,
        replication: &mut Replication,
        outbox: &Outbox,
        record: Option<Record>,
        phase: Phase,
        resume: Lsn,
    ) -> Result<Record> {
        let published = Published::read(self.server, self.sql, outbox).await?;
        let identity = continuity::identify(replication, outbox, &published).await?;
        let mut record = self.renew(record, outbox, identity, phase);
        record.resume.lsn = resume;
        let saved = async {
            self.save_tables(outbox, &published).await?;
            record.save(self.sql).await
        };
        self.sql.patiently("BEGIN", saved).await?;
        Ok(record)
    }

    /// Takes the record from `Dropping` or `Creating` to `Backfill` or `Streaming`.
    pub(super) async fn build(
        &self,
        replication: &mut Replication,
        outbox: &Outbox,
        mut record: Record,
    ) -> Result<Record> {
        if let Phase::Dropping(start) = record.phase {
            slot::drop(self.server, self.sql, self.slot).await?;
            record.phase = Phase::Creating(start);
            record.save(self.sql).await?;
        }
        let Phase::Creating(start) = record.phase else { return Ok(record) };
        let selection = self.provide_slot(replication, outbox, &mut record, start).await?;
        self.list(&mut record, selection, &[]).await?;
        Ok(record)
    }

    /// Creates the slot unless it is there, and says how to tell the rows that it does not carry.
    async fn provide_slot<'s>(
        &'s self,
        replication: &mut Replication,
        outbox: &'s Outbox,
        record: &mut Record,
        start: Start,
    ) -> Result<Selection<'s>> {
        let mut selection = Selection { tables: outbox.all(), start, snapshot: None, pending: Pending::Nothing };
        match slot::terminate_stale_walsender(self.server, self.sql, self.slot).await? {
            // Without the slot's own snapshot, the rows that it carries are found by reading it.
            Some(slot) => {
                record.resume = Checkpoint { lsn: slot.usable()?.max(record.resume.lsn), count: 0 };
                self.await_writers(&outbox.all(), record).await?;
                selection.pending =
                    Pending::In(Backlog::of_idle_slot(self.server, self.slot, outbox, record.resume).await);
            }
            None => {
                let (position, snapshot) = self.create_slot(replication, record).await?;
                tracing::info!("created the slot {} at {position}", self.slot);
                record.resume = Checkpoint { lsn: position, count: 0 };
                selection.snapshot = Some(snapshot);
            }
        }
        record.blocker = None;
        Ok(selection)
    }

    async fn create_slot(&self, replication: &mut Replication, record: &mut Record) -> Result<(Lsn, String)> {
        let creator = replication.pid;
        let mut creation = std::pin::pin!(slot::create(self.server, replication, self.slot, self.failover));
        loop {
            if let Ok(created) = tokio::time::timeout(Duration::from_secs(1), &mut creation).await {
                return created;
            }
            if let Some(blockers) = slot::creation_blockers(self.sql, creator).await? {
                let cause = format!("creating the slot waits for {blockers}");
                self.show_wait(record, Blocker::new(cause, "let it finish, or end it with pg_terminate_backend"))
                    .await?;
            }
        }
    }
}
