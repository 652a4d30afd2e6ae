//! The slot that a command is about.

use super::{flags, flags::Global, output};
use crate::{
    outbox::{
        definition::{Definition, Source},
        failure::{Failure, Result},
        lsn::Lsn,
    },
    postgres::{
        backlog::Backlog,
        continuity, lock,
        name::{SlotName, TableName},
        outbox::Outbox,
        outbox_table::{self, OutboxTable},
        replication::Replication,
        server::Server,
        slot::Slot,
        sql::Sql,
        state::{
            self, actions,
            held::Held,
            record::{Phase, Record},
            tables::{self, KnownTable},
        },
        table::Table,
    },
    relay::setup::Setup,
};

pub struct Target<'a> {
    pub name: &'a SlotName,
    pub server: Server,
    pub sql: Sql,
    pub slot: Option<Slot>,
    pub record: Option<Record>,
}

/// All of a slot's tables, and those of them that `--table` selects.
pub struct Narrowed {
    pub outbox: Outbox,
    /// `None` if it selects them all.
    oids: Option<Vec<u32>>,
}

impl Narrowed {
    pub fn tables(&self) -> Vec<&OutboxTable> {
        let is_selected = |table: &&OutboxTable| self.oids.as_ref().is_none_or(|oids| oids.contains(&table.table.oid));
        self.outbox.tables.iter().filter(is_selected).collect()
    }

    /// `None` if all are selected.
    pub fn names(&self) -> Option<Vec<&str>> {
        self.oids.as_ref().map(|_| self.tables().into_iter().map(|table| &**table.name()).collect())
    }

    pub fn label(&self) -> String {
        self.names().map_or_else(|| self.outbox.label(), |names| names.join(", "))
    }
}

impl<'a> Target<'a> {
    /// The slot need not exist.
    pub async fn connect(global: &'a Global) -> Result<Self> {
        let name = global.slot()?;
        let (server, sql) = Server::connect(&global.database()).await.map_err(Failure::or_check_server)?;
        let (slot, record) = (Slot::find(&sql, name).await?, Record::load(&sql, name).await?);
        Ok(Self { name, server, sql, slot, record })
    }

    /// The slot must exist, or have existed.
    pub async fn known(global: &'a Global) -> Result<Self> {
        let target = Self::connect(global).await?;
        target.check_is_known().await?;
        Ok(target)
    }

    /// For a command that reads or writes receipts or held messages.
    pub async fn with_receipts(global: &'a Global, flags: &flags::Outbox) -> Result<Self> {
        let mut target = Self::known(global).await?;
        target.upgrade(flags).await?;
        Ok(target)
    }

    pub async fn upgrade(&mut self, flags: &flags::Outbox) -> Result<()> {
        state::prepare(&self.sql).await?;
        if self.record.as_ref().is_none_or(|record| record.legacy.is_none()) {
            return Ok(());
        }
        if lock::owner(&self.sql, self.name).await?.is_some() {
            let cause = format!("the slot {} is run by outbox-cdc 0.1.0, or is being upgraded from it now", self.name);
            return Err(Failure::operator(cause, "upgrade its relay first, or run this command with release 0.1.0"));
        }
        self.record = output::busy("upgrading the slot", self.setup(false).upgrade(&self.definition(flags))).await?;
        Ok(())
    }

    pub async fn check_is_known(&self) -> Result<()> {
        if self.slot.is_some() || self.record.is_some() {
            return self.slot.iter().try_for_each(Slot::check_is_ours);
        }
        if state::access(&self.sql).await? == state::Access::Hidden {
            state::check_privileges(&self.sql).await?;
        }
        let names = slot_names(&self.sql).await?;
        let remedy = match names.is_empty() {
            true => "correct --database-url, or create the slot with `outbox-cdc init`".into(),
            false => format!("correct --slot; this database has {}", names.join(", ")),
        };
        let cause = format!("there is no slot {} in the database {}", self.name, self.server.settings.database);
        Err(Failure::operator(cause, remedy))
    }

    pub fn check_is_not_polled(&self) -> Result<()> {
        if self.stored_definition().source == Source::Wal {
            return Ok(());
        }
        Err(Failure::operator(
            format!("{} is relayed with --source poll, which has no replication slot", self.name),
            "see what waits with `outbox-cdc status`, send rows again with `outbox-cdc replay`, \
             and skip rows by marking them as sent",
        ))
    }

    /// For a command that only looks, and must answer while a migration has the table locked.
    pub async fn limit_lock_waits(&self) -> Result<()> {
        if self.server.is_pooled() { Ok(()) } else { self.sql.script("SET lock_timeout = '1s'").await }
    }

    pub fn definition(&self, flags: &flags::Outbox) -> Definition {
        flags.over(self.stored_definition())
    }

    pub fn stored_definition(&self) -> Definition {
        self.record.as_ref().map_or_else(|| Definition::standard(self.name), |record| record.definition.clone())
    }

    /// `--table` says here which tables the slot has.
    pub async fn outbox(&self, flags: &flags::Outbox) -> Result<Outbox> {
        Outbox::open(&self.sql, self.definition(flags), &self.known_tables().await?).await
    }

    pub async fn known_tables(&self) -> Result<Vec<KnownTable>> {
        tables::of(&self.sql, self.record.as_ref()).await
    }

    /// Fails if a relay could not read on from the slot. Returns the slot's position.
    pub async fn check_continuity(&self, replication: &mut Replication, outbox: &Outbox) -> Result<Lsn> {
        let slot = self.slot.as_ref().ok_or_else(|| continuity::lost(self.name))?;
        let (record, known) =
            (self.record.as_ref().filter(|record| record.phase != Phase::Dropped), self.known_tables().await?);
        let history = record.map(|record| (record, &known[..]));
        let verified = continuity::verify(&self.server, &self.sql, replication, slot, outbox, history).await?;
        if let Some(record) = record {
            continuity::check_unmoved(record, &verified)?;
        }
        Ok(verified.confirmed)
    }

    /// `--table` selects among the slot's tables here, if it names nothing else.
    pub async fn narrowed(&self, flags: &flags::Outbox) -> Result<Narrowed> {
        if self.record.is_some() && !flags.table.is_empty() {
            let mut unnarrowed = flags.clone();
            let mut oids = Vec::new();
            for typed in std::mem::take(&mut unnarrowed.table) {
                oids.extend(Table::find(&self.sql, &TableName::read(&typed)?).await?);
            }
            if let Ok(outbox) = self.outbox(&unnarrowed).await {
                let selected = outbox.tables.iter().filter(|table| oids.contains(&table.table.oid)).count();
                if selected > 0 && selected >= oids.len() {
                    let oids = (selected < outbox.tables.len()).then_some(oids);
                    return Ok(Narrowed { outbox, oids });
                }
            }
        }
        let outbox = self.outbox(flags).await?;
        if !flags.table.is_empty() {
            outbox.check_is_not_empty()?;
        }
        Ok(Narrowed { outbox, oids: None })
    }

    pub async fn check_readable(&self, tables: &[&OutboxTable]) -> Result<()> {
        match outbox_table::check_readable(&self.sql, tables, &self.server.settings.user).await {
            // Reading waits for a migration's lock by itself.
            Err(Failure::Contention(_)) => Ok(()),
            checked => checked,
        }
    }

    /// Where a relay would start.
    pub async fn position(&self) -> Result<Lsn> {
        let slot = self.slot.as_ref().ok_or_else(|| continuity::lost(self.name))?;
        self.setup(false).position(slot, self.record.as_ref()).await
    }

    pub async fn backlog<'b>(&'b self, outbox: &'b Outbox) -> Result<Backlog<'b>> {
        Backlog::of_copy(&self.server, self.name, outbox, self.position().await?).await
    }

    pub fn held(&self) -> Held<'_> {
        Held { sql: &self.sql, slot: self.name }
    }

    pub fn setup(&self, failover: bool) -> Setup<'_> {
        Setup { server: &self.server, sql: &self.sql, slot: self.name, failover }
    }

    pub async fn record_action(&self, action: &str, detail: &serde_json::Value) -> Result<i64> {
        actions::record(&self.sql, self.name, action, detail).await
    }
}

/// This database's logical slots, and the names that relays have kept a record under.
pub async fn slot_names(sql: &Sql) -> Result<Vec<String>> {
    let query =
        "SELECT slot_name::text FROM pg_replication_slots WHERE database = current_database() AND NOT temporary";
    let mut names: Vec<String> = sql.values(query, &[]).await?;
    names.extend(Record::all(sql).await?.iter().map(|record| record.slot.to_string()));
    names.sort();
    names.dedup();
    Ok(names)
}
