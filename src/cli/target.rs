//! The slot that a command is about.

use super::{flags, flags::Global, output};
use crate::{
    outbox::{
        definition::Definition,
        failure::{Failure, Result},
        lsn::Lsn,
    },
    postgres::{
        lock::Lock,
        name::SlotName,
        outbox_table::OutboxTable,
        server::Server,
        slot::Slot,
        sql::Sql,
        state::{self, actions, held::Held, record::Record},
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

    pub async fn check_is_known(&self) -> Result<()> {
        if self.slot.is_some() || self.record.is_some() {
            return self.slot.iter().try_for_each(Slot::check_is_ours);
        }
        let query = "SELECT string_agg(slot_name, ', ' ORDER BY slot_name) FROM pg_replication_slots
                     WHERE database = current_database() AND NOT temporary";
        let remedy = match self.sql.query_one_scalar::<Option<String>, _>(query, &[]).await? {
            Some(others) => format!("correct --slot; this database has {others}"),
            None => "correct --database-url, or create the slot with `outbox-cdc init`".into(),
        };
        Err(Failure::operator(
            format!("there is no slot {} in the database {}", self.name, self.server.settings.database),
            remedy,
        ))
    }

    /// For a command that only looks, and must answer while a migration has the table locked.
    pub async fn limit_lock_waits(&self) -> Result<()> {
        Ok(self.sql.batch_execute("SET lock_timeout = '1s'").await?)
    }

    pub fn definition(&self, flags: &flags::Outbox) -> Definition {
        flags.over(self.stored_definition())
    }

    pub fn stored_definition(&self) -> Definition {
        self.record.as_ref().map_or_else(|| Definition::standard(self.name), |record| record.definition.clone())
    }

    pub async fn outbox(&self, flags: &flags::Outbox) -> Result<OutboxTable> {
        OutboxTable::open(&self.sql, self.definition(flags)).await
    }

    /// Where a relay would start.
    pub fn position(&self) -> Result<Lsn> {
        let slot = self.slot.as_ref().ok_or_else(|| crate::postgres::continuity::lost(self.name))?;
        Ok(slot.usable()?.max(self.record.as_ref().map_or(Lsn(0), |record| record.resume.lsn)))
    }

    pub fn held(&self) -> Held<'_> {
        Held { sql: &self.sql, slot: self.name }
    }

    pub fn setup<'b>(&'b self, outbox: &'b OutboxTable, failover: bool) -> Setup<'b> {
        Setup { server: &self.server, sql: &self.sql, slot: self.name, outbox, failover }
    }

    /// Makes the relays yield until the lock is dropped.
    pub async fn seize(&self) -> Result<Lock> {
        state::prepare(&self.sql).await?;
        output::busy("waiting for the relay to yield", Lock::seize(self.server.sql().await?, self.name)).await
    }

    pub async fn record_action(&self, action: &str, detail: &serde_json::Value) -> Result<i64> {
        actions::record(&self.sql, self.name, action, detail).await
    }
}
