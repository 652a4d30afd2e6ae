//! Finds the transactions that are writing to some tables now.
//!
//! Such a transaction may have rows that the slot does not carry and that no query sees yet: it began before the table
//! joined the publication, or its commit is in the WAL and waits for a synchronous standby.

use super::{batches::LEAVES, outbox_table::OutboxTable, sql::Sql, state::record::Blocker};
use crate::outbox::failure::Result;

pub struct Writers {
    leaves: Vec<u32>,
    /// `None` before the first look. Writers that begin after it are not waited for.
    awaited: Option<Vec<String>>,
}

impl Writers {
    pub async fn of(sql: &Sql, tables: &[&OutboxTable]) -> Result<Self> {
        let oids: Vec<u32> = tables.iter().map(|outbox| outbox.table.oid).collect();
        Ok(Self { leaves: sql.values(&format!("{LEAVES} SELECT oid FROM leaves"), &[&oids]).await?, awaited: None })
    }

    /// Names those that have not ended yet.
    pub async fn remaining(&mut self, sql: &Sql) -> Result<Option<Blocker>> {
        let query = "
            SELECT coalesce(array_agg(DISTINCT virtualtransaction), '{}'), min(relation::regclass::text),
                   string_agg(DISTINCT coalesce('process ' || pid, 'a prepared transaction'), ', ')
            FROM pg_locks
            WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
              AND relation = ANY($1) AND mode = 'RowExclusiveLock' AND granted
              AND coalesce(virtualtransaction = ANY($2), true)";
        let row = sql.row(query, &[&self.leaves, &self.awaited]).await?;
        self.awaited = Some(row.try_get(0)?);
        let found = row.try_get::<_, Option<&str>>(1)?.zip(row.try_get::<_, Option<&str>>(2)?);
        Ok(found.map(|(table, who)| {
            Blocker::new(
                format!("waiting for {who}, whose write to {table} is open or waits for a synchronous standby"),
                "let it finish, or end it with pg_terminate_backend",
            )
        }))
    }
}
