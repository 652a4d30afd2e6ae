//! Sets a relay up for `--source poll`, for the first time or in place of a slot.

use serde_json::Value;

use super::{Intent, Setup, operations::Contents};
use crate::{
    outbox::{
        definition::Source,
        failure::{Failure, Result},
        shard::Shard,
    },
    postgres::{
        audit::{Audit, Pending, Scope, State},
        continuity,
        coverage::Coverage,
        first_start, lease,
        outbox::Outbox,
        outbox_table::{self, OutboxTable},
        prune,
        slot::{self, Slot},
        state::{
            receipts::Fate,
            record::{Identity, Phase, Record, Start},
            row_lists,
            tables::{self, KnownTable},
            unmarked::Marker,
        },
    },
};

impl Setup<'_> {
    pub async fn open_for_polling(&self, outbox: &mut Outbox, start: Option<Start>, intent: Intent) -> Result<Record> {
        self.prepare(outbox, start).await?;
        let earlier = self.claim(outbox).await?;
        if intent == Intent::Relay && earlier.as_ref().is_some_and(|record| record.phase == Phase::Dropped) {
            return Err(continuity::decommissioned(self.slot));
        }
        self.check_is_only_poller(outbox).await?;
        if earlier.is_none() {
            self.check_name_is_free().await?;
        }
        let was_wal = earlier.as_ref().is_some_and(|record| record.definition.source == Source::Wal);
        let skips_rows = earlier.is_none() && start == Some(Start::Now);
        if let Some(record) = earlier.as_ref().filter(|_| was_wal) {
            tracing::info!("moving from the WAL to polling");
            self.check_slot_can_go(outbox, record).await?;
        }
        let changed = self.take_up_polled_tables(outbox).await?;
        let identity =
            Identity { table_oid: outbox.tables.first().map_or(0, |first| first.table.oid), ..Identity::default() };
        let record = self.renew(earlier, outbox, identity, Phase::Streaming);
        if was_wal || skips_rows {
            self.bring_marks_up_to_date(outbox, &record, &changed, skips_rows).await?;
        } else {
            self.sql.patiently("BEGIN", self.save_polled(outbox, &record, &changed)).await?;
        }
        Marker { sql: self.sql, slot: self.slot, outbox, is_owned: record.is_owned() }.retry_all().await?;
        self.drop_unused_slot().await?;
        Ok(record)
    }

    /// Needs no lock, and so works through a pooler. The active relay loses its lease, and then finds the name dropped.
    pub async fn decommission_poller(&self, plan: &Value) -> Result<()> {
        let dropped = async {
            let claimed = Record::claim(self.sql, self.slot).await?;
            let Some(mut record) = claimed.filter(|record| record.definition.source == Source::Poll) else {
                return Err(Failure::operator(format!("{} is no longer polled", self.slot), "run the command again"));
            };
            self.record_drop(&mut record, plan).await?;
            lease::revoke(self.sql, self.slot).await
        };
        self.sql.patiently("BEGIN", dropped).await?;
        self.drop_unused_slot().await
    }

    /// Two pollers share one mark, so each would keep rows from the other.
    async fn check_is_only_poller(&self, outbox: &Outbox) -> Result<()> {
        for other in Record::all(self.sql).await? {
            let is_sibling = Shard::are_siblings(other.definition.shard, outbox.definition.shard);
            if *other.slot == **self.slot || is_sibling || !lease::is_taken(self.sql, &other.slot).await? {
                continue;
            }
            if !prune::read_by(self.sql, &other, &outbox.all()).await?.is_empty() {
                let name = &other.slot;
                return Err(Failure::operator(
                    format!(
                        "the relay {name} already polls {}, and each would take rows from the other",
                        outbox.label()
                    ),
                    format!(
                        "pass --slot {name} to stand by for it, or stop it; for a second destination, read the WAL"
                    ),
                ));
            }
        }
        Ok(())
    }

    /// A slot under a poller's name is dropped, which is right only for one that the relay used to read.
    async fn check_name_is_free(&self) -> Result<()> {
        if Slot::find(self.sql, self.slot).await?.is_none() {
            return Ok(());
        }
        Err(Failure::operator(
            format!("a replication slot {} exists that no relay has read, and polling has no use for it", self.slot),
            "pass another name with --slot, or drop that slot if nothing needs it",
        ))
    }

    /// A poller has only the marks to go by, so a row that has one for another reason would never be sent.
    async fn check_can_poll(&self, table: &OutboxTable, is_known_readable: bool) -> Result<()> {
        if !is_known_readable {
            outbox_table::check_readable(self.sql, &[table], &self.server.settings.user).await?;
        }
        let Some(column) = table.marks.columns.first().filter(|_| table.marks.is_lone && !table.marks.is_trusted)
        else {
            return Ok(());
        };
        if first_start::doubt(self.sql, table).await?.is_none() {
            return Ok(());
        }
        Err(Failure::operator(
            format!("polling goes by marks alone, and {column} of {} may not mean sent", table.table.qualified),
            "name the mark of a sent row with --sent-when COLUMN[=VALUE]",
        ))
    }

    /// Returns the tables that are new or have changed, for [`Self::save_polled`].
    async fn take_up_polled_tables(&self, outbox: &mut Outbox) -> Result<Vec<KnownTable>> {
        let known = tables::load(self.sql, self.slot).await?;
        // Only if they cannot all be read is each tried alone.
        let are_readable =
            outbox_table::check_readable(self.sql, &outbox.all(), &self.server.settings.user).await.is_ok();
        let (mut changed, mut unfit) = (Vec::new(), Vec::new());
        for table in &outbox.tables {
            // With no publication, a table stays the slot's for as long as it exists.
            let coverage = Coverage { carriers: vec!["all".into()], ..Coverage::default() };
            let now = KnownTable { trusts_marks: true, ..KnownTable::new(table, &coverage) };
            if tables::find(&known, table.name()) == Some(&now) {
                continue;
            }
            if let Some(former) = outbox.before_rename(table, &known) {
                self.sql.patiently("BEGIN", tables::rename(self.sql, self.slot, &former.name, table.name())).await?;
                changed.push(now);
                continue;
            }
            match self.check_can_poll(table, are_readable).await {
                Ok(()) => changed.push(now),
                Err(failure) if table.is_matched && !failure.is_transient() => unfit.push((table.table.oid, failure)),
                Err(failure) => return Err(failure),
            }
        }
        for (oid, failure) in unfit {
            outbox.set_waiting(oid, failure, true);
        }
        for table in &mut outbox.tables {
            table.marks.is_trusted = true;
        }
        Ok(changed)
    }

    /// Call it within a transaction, so that a switch that is interrupted leaves a slot that can still be read.
    async fn save_polled(&self, outbox: &Outbox, record: &Record, changed: &[KnownTable]) -> Result<()> {
        record.save(self.sql).await?;
        tables::save(self.sql, self.slot, changed).await?;
        tables::keep_only(self.sql, self.slot, outbox.tables.iter().map(|table| &**table.name()).collect()).await
    }

    /// Polling finds what waits in the slot, but for messages that have no row. Where the slot cannot be read from
    /// here, as through a pooler, the operator's word has to do.
    async fn check_slot_can_go(&self, outbox: &Outbox, record: &Record) -> Result<()> {
        let Some(slot) = Slot::find(self.sql, self.slot).await? else { return Ok(()) };
        match self.read_contents(outbox, &slot, Some(record), drop).await {
            Ok(Contents { has_rowless: true, .. }) => Err(Failure::operator(
                "messages wait in the slot whose rows have been deleted, and polling would never find them",
                "first run the relay once without --source poll, with --exit-when-drained",
            )),
            Err(Failure::Pooler(_) | Failure::Denied(_)) if record.definition.message_prefix.is_some() => {
                Err(Failure::operator(
                    "tableless messages may wait in the slot, and it cannot be read over this connection",
                    "start once with --source poll on a direct connection, as a role that has REPLICATION",
                ))
            }
            Ok(_) | Err(Failure::Pooler(_) | Failure::Denied(_)) => Ok(()),
            Err(failure) => Err(failure),
        }
    }

    /// Has every row marked that must not be sent, and saves the record in the same transaction.
    async fn bring_marks_up_to_date(
        &self,
        outbox: &Outbox,
        record: &Record,
        changed: &[KnownTable],
        skips_rows: bool,
    ) -> Result<()> {
        let (sql, slot) = (self.sql, self.slot);
        Audit::run(self.server, sql, Scope::of(&outbox.all()), async |audit| {
            let verdicts = audit.judge(slot, Pending::Nothing).await?;
            let unsent = [State::Listed, State::Missed, State::InNewTable];
            let mut unmarked = vec![State::Held, State::Scheduled, State::Failed];
            if !skips_rows {
                unmarked.extend(unsent);
            }
            let noted = async {
                if skips_rows {
                    audit.write_receipts(&verdicts.rows(&unsent), slot, Fate::Skipped).await?;
                }
                audit.note_unmarked(&audit.rows_but("NOT is_sent", &verdicts, &unmarked), slot).await?;
                row_lists::clear(sql, slot).await?;
                self.save_polled(outbox, record, changed).await
            };
            sql.patiently("BEGIN", noted).await
        })
        .await
    }

    /// A slot that nothing reads keeps WAL without end.
    async fn drop_unused_slot(&self) -> Result<()> {
        if Slot::find(self.sql, self.slot).await?.is_none_or(|slot| slot.foreign.is_some()) {
            return Ok(());
        }
        match slot::drop(self.server, self.sql, self.slot).await {
            Err(Failure::Denied(_)) => {
                let name = self.slot;
                tracing::warn!(
                    "the slot {name} is no longer read and keeps WAL. \
                     Fix: have an administrator run SELECT pg_drop_replication_slot('{name}')"
                );
                Ok(())
            }
            dropped => dropped,
        }
    }
}
