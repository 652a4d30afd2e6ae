//! The `outbox_cdc` schema: what the relay and the commands remember.

pub mod actions;
pub mod held;
pub mod receipts;
pub mod record;
pub mod row_lists;
pub mod tables;
pub mod unmarked;

use super::{lock::MIGRATION, name::quote, sql::Sql};
use crate::outbox::failure::{Failure, Report, Result};

/// Version n of the schema is the result of the first n. A released one is never edited.
const MIGRATIONS: [&str; 2] = [include_str!("../../../sql/state/1.sql"), include_str!("../../../sql/state/2.sql")];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Absent,
    /// It is there, and this role may not read it.
    Hidden,
    Version(usize),
}

pub const CURRENT: Access = Access::Version(MIGRATIONS.len());

pub async fn access(sql: &Sql) -> Result<Access> {
    let query = "
        SELECT has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT'),
               EXISTS (SELECT FROM pg_class WHERE relnamespace = n.oid AND relname = 'receipts')
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE nspname = 'outbox_cdc' AND relname = 'version'";
    let Some(row) = sql.optional_row(query, &[]).await? else { return Ok(Access::Absent) };
    if !row.try_get::<_, bool>(0)? {
        return Ok(Access::Hidden);
    }
    let version = sql.value::<i32>("SELECT version FROM outbox_cdc.version", &[]).await? as usize;
    if version > MIGRATIONS.len() {
        let cause =
            format!("the outbox_cdc schema is at version {version}, and this program knows {}", MIGRATIONS.len());
        return Err(Failure::operator(cause, "upgrade outbox-cdc"));
    }
    // The number stays at 1 for as long as a relay of release 0.1.0 may have to start beside this one.
    let has_receipts: bool = row.try_get(1)?;
    Ok(Access::Version(if has_receipts { version.max(2) } else { version }))
}

/// Creates the schema or brings it up to date. Fails with a denial if the role may not use it.
pub async fn prepare(sql: &Sql) -> Result<()> {
    let prepared = async {
        check_privileges(sql).await?;
        if access(sql).await? != CURRENT {
            sql.atomically(&format!("BEGIN; SELECT pg_advisory_xact_lock({MIGRATION}, 0)"), migrate(sql)).await?;
        }
        Ok::<_, Failure>(())
    };
    prepared.await.map_err(|failure| failure.during("cannot use the outbox_cdc schema"))
}

/// Fails, with the statement that an administrator has to run, unless the role may use the schema or create it.
pub async fn check_privileges(sql: &Sql) -> Result<()> {
    let query = "
        SELECT current_user::text, n.oid IS NOT NULL,
               coalesce(has_schema_privilege(n.oid, 'USAGE') AND has_schema_privilege(n.oid, 'CREATE'),
                        has_database_privilege(current_database(), 'CREATE')),
               (SELECT coalesce(bool_and(has_table_privilege(c.oid, privilege)), true)
                FROM pg_class c, unnest('{SELECT, INSERT, UPDATE, DELETE}'::text[]) privilege
                WHERE relnamespace = n.oid AND relkind = 'r' AND relpersistence = 'p')
        FROM (SELECT) one LEFT JOIN pg_namespace n ON nspname = 'outbox_cdc'";
    let row = sql.row(query, &[]).await?;
    let role = quote(row.try_get(0)?);
    let schema = format!("GRANT USAGE, CREATE ON SCHEMA outbox_cdc TO {role};");
    let tables = format!("GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA outbox_cdc TO {role};");
    let statement = match (row.try_get(1)?, row.try_get(2)?, row.try_get(3)?) {
        (_, true, true) => return Ok(()),
        (false, ..) => format!("CREATE SCHEMA outbox_cdc AUTHORIZATION {role};"),
        (true, false, true) => schema,
        (true, true, false) => tables,
        (true, false, false) => format!("{schema} {tables}"),
    };
    let cause =
        format!("the role {role} may not write in outbox_cdc, where the relay keeps its position and its receipts");
    Err(Failure::Denied(Report::new(cause, format!("have an administrator run: {statement}"))))
}

async fn migrate(sql: &Sql) -> Result<()> {
    let applied = match access(sql).await? {
        Access::Version(applied) => applied,
        Access::Hidden | Access::Absent => {
            // IF NOT EXISTS would still ask for the right to create schemas.
            if sql.optional_row("SELECT FROM pg_namespace WHERE nspname = 'outbox_cdc'", &[]).await?.is_none() {
                sql.script("CREATE SCHEMA outbox_cdc").await?;
            }
            0
        }
    };
    for migration in &MIGRATIONS[applied..] {
        sql.script(migration).await?;
    }
    raise_version(sql).await
}

/// Announces the current version once no slot is left to release 0.1.0, which refuses to start on a later one.
/// Call it last in a transaction.
pub async fn raise_version(sql: &Sql) -> Result<()> {
    // Of two slots that are upgraded at once, the second must see the first.
    sql.script(&format!("SELECT pg_advisory_xact_lock({MIGRATION}, 0)")).await?;
    let statement = r#"
        UPDATE outbox_cdc.version
        SET version = CASE WHEN EXISTS (SELECT FROM outbox_cdc.slots
                                        WHERE jsonb_typeof(horizon) = 'object' AND phase <> '"dropped"')
                           THEN version ELSE $1 END"#;
    sql.execute(statement, &[&(MIGRATIONS.len() as i32)]).await?;
    Ok(())
}

/// Bounds the life of closed held copies, the record of actions, and what a killed command left behind. It leaves
/// locked rows for next time.
pub async fn tidy(sql: &Sql) -> Result<()> {
    let statements = "
        WITH expired AS (
            DELETE FROM outbox_cdc.held_messages WHERE seq IN (
                SELECT seq FROM outbox_cdc.held_messages WHERE closed_at < now() - interval '7 days' FOR UPDATE SKIP LOCKED)
            RETURNING seq)
        DELETE FROM outbox_cdc.held_contents WHERE seq = ANY(ARRAY(SELECT seq FROM expired));
        DELETE FROM outbox_cdc.actions WHERE seq IN (
            SELECT seq FROM outbox_cdc.actions WHERE at < now() - interval '90 days' FOR UPDATE SKIP LOCKED);
        DELETE FROM outbox_cdc.row_lists WHERE list LIKE 'replay %' AND listed_at < now() - interval '30 days'";
    sql.patiently("BEGIN", sql.script(statements)).await
}
