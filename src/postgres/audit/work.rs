//! Unlogged tables for the work of one command. They are not temporary ones, which a pooler would lose.

use crate::{
    outbox::failure::{Failure, Result},
    postgres::sql::Sql,
};

pub struct Work {
    /// Has the server process and the time in it, by which [`drop_leftovers`] knows that nobody needs the tables.
    prefix: String,
    names: Vec<String>,
}

impl Work {
    pub async fn new(sql: &Sql) -> Result<Self> {
        drop_leftovers(sql).await?;
        let query = "SELECT format('work_%s_%s_%s', pg_backend_pid(), date_part('epoch', now())::bigint,
                                   (random() * 1e9)::bigint)";
        Ok(Self { prefix: sql.value(query, &[]).await?, names: Vec::new() })
    }

    pub fn next_name(&mut self) -> String {
        let name = format!("outbox_cdc.{}_{}", self.prefix, self.names.len());
        self.names.push(name.clone());
        name
    }

    pub async fn drop_all(&self, sql: &Sql) -> Result<()> {
        sql.script(&format!("DROP TABLE IF EXISTS {}", self.names.join(", "))).await
    }
}

/// Drops the tables of commands that were killed.
pub async fn drop_leftovers(sql: &Sql) -> Result<()> {
    let query = "
        SELECT oid::regclass::text FROM pg_class, regexp_match(relname, '^work_([0-9]+)_([0-9]+)_[0-9]+_[0-9]+$') part
        WHERE relnamespace = 'outbox_cdc'::regnamespace AND relkind = 'r' AND pg_has_role(relowner, 'USAGE')
          AND to_timestamp(part[2]::bigint) < now() - interval '10 minutes'
          AND part[1]::bigint NOT IN (SELECT pid FROM pg_stat_activity)";
    for table in sql.values::<String>(query, &[]).await? {
        match sql.script(&format!("SET LOCAL lock_timeout = '100ms'; DROP TABLE IF EXISTS {table}")).await {
            Ok(()) | Err(Failure::Contention(_)) => {}
            Err(failure) => return Err(failure),
        }
    }
    Ok(())
}
