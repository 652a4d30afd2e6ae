//! Brings what the slot knows of its tables up to date: renamed, replaced, dropped and new ones.

use super::{Setup, listing::Selection};
use crate::{
    outbox::failure::{Failure, Result},
    postgres::{
        audit::{Audit, Pending, Scope, State},
        backlog::Backlog,
        continuity::{self, Standing, Verified},
        first_start, identifier,
        outbox::Outbox,
        outbox_table::{self, OutboxTable},
        publication::{self, Published},
        slot,
        state::{
            record::{Phase, Record, Start},
            row_lists,
            tables::{self, KnownTable},
        },
        statements,
    },
};

impl Setup<'_> {
    /// Makes these the slot's tables, as they are now.
    pub(super) async fn save_tables(&self, outbox: &Outbox, published: &Published) -> Result<()> {
        let known = tables::load(self.sql, self.slot).await?;
        let mut now = Vec::new();
        for table in &outbox.tables {
            if let Some(former) = outbox.before_rename(table, &known) {
                tables::rename(self.sql, self.slot, &former.name, table.name()).await?;
            }
            now.push(KnownTable::new(table, published.coverage(table)?));
        }
        tables::keep_only(self.sql, self.slot, now.iter().map(|table| table.name.as_str()).collect()).await?;
        tables::save(self.sql, self.slot, &now).await
    }

    pub(super) async fn take_up_tables(
        &self,
        outbox: &mut Outbox,
        record: &mut Record,
        known: &[KnownTable],
        verified: Verified,
    ) -> Result<()> {
        self.check_none_left_behind(outbox, record).await?;
        let (mut changed, mut new) = (Vec::new(), Vec::new());
        for (table, standing) in outbox.tables.iter().zip(&verified.standings) {
            let mut now = KnownTable::new(table, verified.published.coverage(table)?);
            let earlier = tables::find(known, table.name());
            match standing {
                Standing::New => {
                    new.push(table.table.oid);
                    continue;
                }
                Standing::Renamed(former) => {
                    tracing::info!("{former} is now called {}", table.name());
                    self.sql.patiently("BEGIN", tables::rename(self.sql, self.slot, former, table.name())).await?;
                }
                Standing::Replaced => self.check_came_empty(outbox, table, record).await?,
                // The running relay looks into partitions that are new since.
                Standing::Carried => {
                    if let Some(earlier) = earlier.filter(|earlier| !earlier.files.is_empty()) {
                        now.files.clone_from(&earlier.files);
                    }
                }
            }
            if **table.name() != *table.table.qualified {
                tracing::warn!(
                    "{} is now called {}, and the relay follows it. Fix: pass the new name with --table",
                    table.name(),
                    table.table.qualified
                );
            }
            if earlier != Some(&now) {
                changed.push(now);
            }
        }
        tables::save(self.sql, self.slot, &changed).await?;
        let names = outbox.tables.iter().filter(|table| !new.contains(&table.table.oid)).map(|table| &**table.name());
        tables::keep_only(self.sql, self.slot, names.collect()).await?;
        if new.is_empty() { Ok(()) } else { self.join(outbox, record, new).await }
    }

    /// A backfill finds its rows by the table's name, so it would take those that a swap left behind for deleted.
    pub(super) async fn check_none_left_behind(&self, outbox: &Outbox, record: &Record) -> Result<()> {
        let Phase::Backfill { done, .. } = record.phase else { return Ok(()) };
        for earlier in tables::load(self.sql, self.slot).await? {
            let Some(table) = outbox.table(&earlier.name).filter(|it| it.table.oid != earlier.relation) else {
                continue;
            };
            let query = "SELECT (SELECT oid::regclass::text FROM pg_class WHERE oid = $1 AND relkind IN ('r', 'p'))";
            let Some(old) = self.sql.value::<Option<String>>(query, &[&earlier.relation]).await? else { continue };
            if !row_lists::are_present(self.sql, self.slot, done, table).await? {
                let new = &table.table.qualified;
                return Err(Failure::operator(
                    format!("{new} has replaced {old}, and lacks rows that were still to be sent from there"),
                    format!("copy the rows of {old} into {new}, and try again. To give them up, drop {old}"),
                ));
            }
        }
        Ok(())
    }

    /// A table that has taken over the name is read on without a word, unless it has rows that the slot has missed.
    async fn check_came_empty(&self, outbox: &Outbox, table: &OutboxTable, record: &Record) -> Result<()> {
        let count = async |audit: &mut Audit<'_>| {
            Ok(audit.judge(self.slot, self.backlog(outbox, record).await).await?.count(&State::MISSED))
        };
        match Audit::run(self.server, self.sql, Scope::of(&[table]), count).await? {
            0 => Ok(()),
            _ => Err(continuity::replaced(table)),
        }
    }

    async fn backlog<'a>(&'a self, outbox: &'a Outbox, record: &Record) -> Pending<'a> {
        let opened = async {
            slot::terminate_stale_walsender(self.server, self.sql, self.slot).await?;
            Backlog::of_idle_slot(self.server, self.slot, outbox, record.resume).await
        };
        Pending::In(opened.await)
    }

    /// Adds new tables to the publication, and lists the rows of theirs that the slot does not carry. A table that a
    /// pattern matched and that cannot be added waits, with its rows, while the others go on.
    async fn join(&self, outbox: &mut Outbox, record: &mut Record, mut new: Vec<u32>) -> Result<()> {
        // Only if they cannot be added together is each tried alone.
        let are_added = new.len() > 1 && self.publish(outbox, &among(outbox, &new)).await.is_ok();
        for oid in new.clone() {
            let Some(place) = outbox.tables.iter().position(|table| table.table.oid == oid) else { continue };
            let table = &outbox.tables[place];
            match self.admit(outbox, table, are_added).await {
                Ok(is_clear) => outbox.tables[place].marks.is_trusted &= is_clear,
                Err(failure) if table.is_matched && !matches!(failure, Failure::Outage(_)) => {
                    let published = Published::read_for(self.server, self.sql, outbox, &[table]).await?;
                    let is_carried = published.coverage(table).is_ok_and(|coverage| coverage.is_carried());
                    outbox.set_waiting(oid, failure, is_carried);
                    new.retain(|other| *other != oid);
                }
                Err(failure) => return Err(failure),
            }
        }
        let joining = among(outbox, &new);
        if joining.is_empty() {
            return Ok(());
        }
        let published = Published::read_for(self.server, self.sql, outbox, &joining).await?;
        let (mut known, mut added_late) = (Vec::new(), Vec::new());
        for table in &joining {
            let coverage = published.coverage(table)?;
            known.push(KnownTable::new(table, coverage));
            if coverage.carriers != ["all"] {
                added_late.push(*table);
            }
            tracing::info!("taking up the new table {}", table.table.qualified);
        }
        // Adding a table may have changed the publication's own settings.
        let publication = published.existing(outbox)?;
        record.identity.publication.clone_from(&publication.version);
        record.identity.publication_settings.clone_from(&publication.settings);
        record.save(self.sql).await?;
        self.await_writers(&added_late, record).await?;
        let pending = self.backlog(outbox, record).await;
        self.list(record, Selection { tables: joining, start: Start::Missed, snapshot: None, pending }, &known).await
    }

    /// Returns whether the table's marks are clear.
    async fn admit(&self, outbox: &Outbox, table: &OutboxTable, is_added: bool) -> Result<bool> {
        if !is_added {
            self.publish(outbox, &[table]).await?;
        }
        Ok(!table.marks.is_lone || first_start::doubt(self.sql, table).await?.is_none())
    }

    async fn publish(&self, outbox: &Outbox, tables: &[&OutboxTable]) -> Result<()> {
        let published = Published::read_for(self.server, self.sql, outbox, tables).await?;
        published.check_leaves(tables)?;
        if let Err(failure) = outbox_table::check_readable(self.sql, tables, &self.server.settings.user).await {
            // A role that may not read a table may not publish it either, and the operator should hear of both at once.
            return Err(match (tables, failure.remedy()) {
                ([table], Some(grants)) if !failure.is_transient() && !published.coverage(table)?.is_carried() => {
                    let publication = identifier(&outbox.definition.publication);
                    let table = statements::filtered(&table.table.qualified, table.row_filter.as_deref());
                    let remedy = format!("ALTER PUBLICATION {publication} ADD TABLE {table}; {grants}");
                    failure.with_remedy(remedy)
                }
                _ => failure,
            });
        }
        publication::repair(self.server, self.sql, outbox, tables).await
    }
}

fn among<'a>(outbox: &'a Outbox, oids: &[u32]) -> Vec<&'a OutboxTable> {
    outbox.tables.iter().filter(|table| oids.contains(&table.table.oid)).collect()
}
