//! The `outbox_cdc` schema: what the relay and the commands remember.

pub mod actions;
pub mod backfill;
pub mod held;
pub mod held_admin;
pub mod held_due;
pub mod proof;
pub mod record;

use super::{lock::MIGRATION, sql::Sql};
use crate::outbox::failure::{Failure, Result};

/// Version n of the schema is the result of the first n. A released one is never edited.
const MIGRATIONS: [&str; 1] = [include_str!("../../../sql/state/1.sql")];

pub const GRANT: &str = "give the role the outbox_cdc schema; `outbox-cdc init --sql` prints the statements";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Absent,
    /// It is there, and this role may not read it.
    Hidden,
    Version(usize),
}

pub async fn access(sql: &Sql) -> Result<Access> {
    let query = "
        SELECT has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE nspname = 'outbox_cdc' AND relname = 'version'";
    let Some(row) = sql.query_typed_opt(query, &[]).await? else { return Ok(Access::Absent) };
    if !row.try_get::<_, bool>(0)? {
        return Ok(Access::Hidden);
    }
    let version: i32 = sql.query_typed_one("SELECT version FROM outbox_cdc.version", &[]).await?.try_get(0)?;
    if version as usize > MIGRATIONS.len() {
        let cause =
            format!("the outbox_cdc schema is at version {version}, and this program knows {}", MIGRATIONS.len());
        return Err(Failure::operator(cause, "upgrade outbox-cdc"));
    }
    Ok(Access::Version(version as usize))
}

/// Creates the schema or brings it up to date. Fails with a denial if the role may not use it.
pub async fn prepare(sql: &Sql) -> Result<()> {
    let prepared = async {
        if access(sql).await? != Access::Version(MIGRATIONS.len()) {
            sql.atomically(&format!("BEGIN; SELECT pg_advisory_xact_lock({MIGRATION}, 0)"), migrate(sql)).await?;
        }
        Ok::<_, Failure>(sql.batch_execute("UPDATE outbox_cdc.slots SET slot = slot WHERE false").await?)
    };
    prepared.await.map_err(|failure| failure.during("cannot use the outbox_cdc schema").if_denied(GRANT))
}

async fn migrate(sql: &Sql) -> Result<()> {
    let applied = match access(sql).await? {
        Access::Version(applied) => applied,
        Access::Hidden => return Err(crate::postgres::errors::classify("42501", "permission denied", None)),
        Access::Absent => {
            // IF NOT EXISTS would still ask for the right to create schemas.
            if sql.query_opt("SELECT FROM pg_namespace WHERE nspname = 'outbox_cdc'", &[]).await?.is_none() {
                sql.batch_execute("CREATE SCHEMA outbox_cdc").await?;
            }
            0
        }
    };
    for (index, migration) in MIGRATIONS.iter().enumerate().skip(applied) {
        sql.batch_execute(&format!("{migration}; UPDATE outbox_cdc.version SET version = {}", index + 1)).await?;
    }
    Ok(())
}

/// Bounds the life of closed held copies and of the record of actions. It leaves locked rows for next time.
pub async fn tidy(sql: &Sql) -> Result<()> {
    let statements = "
        DELETE FROM outbox_cdc.held WHERE seq IN (
            SELECT seq FROM outbox_cdc.held WHERE closed_at < now() - interval '7 days' FOR UPDATE SKIP LOCKED);
        DELETE FROM outbox_cdc.actions WHERE seq IN (
            SELECT seq FROM outbox_cdc.actions WHERE at < now() - interval '90 days' FOR UPDATE SKIP LOCKED)";
    Ok(sql.batch_execute(statements).await?)
}
