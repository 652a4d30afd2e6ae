//! Copies what is needed of each row, as of one snapshot, in statements that each hold the table's lock briefly.

use crate::{
    outbox::{
        failure::{Failure, Report, Result},
        role::{Kind, Role},
    },
    postgres::{
        batches::{self, LEAVES},
        literal,
        lock::SWEEP,
        outbox_table::OutboxTable,
        server::Server,
        sql::Sql,
    },
};

const COLUMNS: &str = "
    created timestamptz, created_local timestamp, inserted bigint, command bigint, tbl integer, checksum integer,
    leaf oid, writer xid, place tid, bucket smallint, is_sent boolean, is_failed boolean,
    id text, aggregate text, version numeric, version_text text";

/// The snapshot's next transaction id, as a number.
const NEXT_TRANSACTION: &str = "(SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint)";
const ATTEMPTS: u32 = 5;

/// The rows of one table.
pub struct Part<'a> {
    pub table: &'a OutboxTable,
    /// A condition on the table `t`.
    pub condition: String,
    /// What to record as `is_sent`.
    pub is_sent: String,
}

#[derive(Default)]
pub struct Scope<'a> {
    pub parts: Vec<Part<'a>>,
    /// One that another session has exported. The default is a new one.
    pub snapshot: Option<String>,
    /// Whether the rows may have to be put in order.
    pub with_order: bool,
    /// Whether to record each row's aggregate even where their order does not depend on it.
    pub with_aggregate: bool,
    /// Whether an index finds the rows, though the planner may not believe it.
    pub prefers_index: bool,
    /// Whether to record the hash that shards go by.
    pub with_bucket: bool,
}

impl<'a> Part<'a> {
    pub fn new(table: &'a OutboxTable, condition: impl Into<String>) -> Self {
        Self { table, condition: condition.into(), is_sent: table.marks.is_sent() }
    }

    /// A query for the rows, with the columns that `order_by` goes by.
    pub fn select_for_order(&self) -> Result<String> {
        select(self, 1, &Scope { with_order: true, ..Scope::default() })
    }

    /// A row's `xmin`, widened to 64 bits.
    pub fn transaction() -> String {
        format!("({NEXT_TRANSACTION} - (({NEXT_TRANSACTION} - t.xmin::text::bigint) & 4294967295))")
    }
}

impl<'a> Scope<'a> {
    /// Every row that is the slot's to deliver.
    pub fn of(tables: &[&'a OutboxTable]) -> Self {
        Self { parts: tables.iter().map(|table| Part::new(table, table.in_shard())).collect(), ..Self::default() }
    }
}

/// Returns the number of rows, and the connection that holds the snapshot.
pub async fn run(server: &Server, sql: &Sql, scope: &Scope<'_>, target: &str) -> Result<(u64, Sql)> {
    for _ in 0..ATTEMPTS {
        let holder = server.sql().await?;
        holder.hold_open(&format!("BEGIN; SELECT pg_advisory_xact_lock_shared({SWEEP}, 0)")).await?;
        let snapshot = match &scope.snapshot {
            Some(snapshot) => snapshot.clone(),
            None => holder.value("SELECT pg_export_snapshot()", &[]).await?,
        };
        sql.script(&format!(
            "DROP TABLE IF EXISTS {target}; CREATE UNLOGGED TABLE {target} ({COLUMNS}) WITH (autovacuum_enabled = false)"
        ))
        .await?;
        let begin = format!("BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT {}", literal(&snapshot));
        let planner = if scope.prefers_index { "; SET LOCAL enable_seqscan = off" } else { "" };
        let copied = copy(sql, scope, target, &format!("{begin}{planner}")).await;
        // A tenant that was dropped meanwhile fails the copy, and is no fault.
        if sql.atomically(&begin, is_unchanged(sql, scope)).await? {
            return Ok((copied?, holder));
        }
        if scope.snapshot.is_some() {
            break;
        }
    }
    let cause = "the table was rewritten, truncated, renamed or dropped while it was being read";
    Err(Failure::Contention(Report::new(cause, "run this again once the migration has finished")))
}

fn oids(scope: &Scope<'_>) -> Vec<u32> {
    scope.parts.iter().map(|part| part.table.table.oid).collect()
}

/// A rewritten table looks empty to an older snapshot. `pg_class` is read as of the snapshot, and the functions
/// answer for now.
async fn is_unchanged(sql: &Sql, scope: &Scope<'_>) -> Result<bool> {
    let query = format!(
        "{LEAVES}
         SELECT NOT EXISTS (SELECT FROM leaves JOIN pg_class c USING (oid)
                            WHERE relkind = 'r' AND relfilenode <> pg_relation_filenode(c.oid))
            AND NOT EXISTS (SELECT FROM unnest($1, $2) t(oid, name) WHERE to_regclass(name) <> oid)
            AND NOT EXISTS (SELECT FROM unnest($1, $2) t(oid, name) WHERE to_regclass(name) IS NULL AND NOT $3)"
    );
    let names: Vec<&str> = scope.parts.iter().map(|part| part.table.table.qualified.as_str()).collect();
    let may_go = scope.parts.iter().all(|part| part.table.is_matched);
    sql.value(&query, &[&oids(scope), &names, &may_go]).await
}

async fn copy(sql: &Sql, scope: &Scope<'_>, target: &str, begin: &str) -> Result<u64> {
    let blocks = batches::blocks(sql, oids(scope)).await?;
    let mut total = 0;
    for (index, (part, blocks)) in scope.parts.iter().zip(blocks).enumerate().filter(|(_, (_, blocks))| *blocks > 0) {
        let statement = format!("INSERT INTO {target} {}", select(part, index + 1, scope)?);
        let copy_range = async |range: &str| sql.execute(&format!("{statement} AND {range}"), &[]).await;
        total += match batches::over_blocks(sql, begin, blocks, copy_range).await {
            Err(_) if part.table.is_matched && !part.table.exists(sql).await? => 0,
            copied => copied?.iter().sum(),
        };
    }
    Ok(total)
}

/// In the order of [`COLUMNS`].
fn select(part: &Part<'_>, number: usize, scope: &Scope<'_>) -> Result<String> {
    let Scope { with_order, with_aggregate, with_bucket, .. } = *scope;
    let outbox = part.table;
    let or_null = |expression: Option<String>| expression.unwrap_or_else(|| "NULL".into());
    let kind = |role: Role| outbox.mapping.roles.get(&role).map(|column| column.kind);
    let for_order = |role: Role| outbox.column(role).filter(|_| with_order);
    let created = or_null(outbox.column(Role::CreatedAt));
    let inserted =
        for_order(Role::Id).map(|id| if kind(Role::Id) == Some(Kind::Integer) { id } else { Part::transaction() });
    let command = for_order(Role::Id).map(|_| "t.cmin::text::bigint".into());
    let version = for_order(Role::AggregateVersion).filter(|_| kind(Role::AggregateId).is_some());
    let aggregate = for_order(Role::AggregateId)
        .filter(|_| with_aggregate || version.is_some())
        .map(|id| format!("concat({}, ' ') || {id}::text", or_null(outbox.column(Role::AggregateType))));
    let (number_version, text_version) = match kind(Role::AggregateVersion) {
        Some(Kind::Integer | Kind::Decimal) => (version, None),
        _ => (None, version),
    };
    let bucket = if with_bucket { outbox.shard_bucket().ok() } else { None };
    Ok(format!(
        "SELECT {created}::timestamptz created, {created}::timestamp created_local, {}::bigint inserted,
                {}::bigint command, {number} tbl, {}::integer checksum, t.tableoid leaf, t.xmin writer, t.ctid place,
                {}::smallint bucket, {} is_sent, {} is_failed, {} id, {}::text AS aggregate, {}::numeric AS version,
                {}::text version_text
         FROM {} t WHERE ({})",
        or_null(inserted),
        or_null(command),
        or_null(outbox.checksum()),
        or_null(bucket),
        part.is_sent,
        outbox.marks.is_failed(),
        outbox.id_text(),
        or_null(aggregate),
        or_null(number_version),
        or_null(text_version),
        outbox.table.qualified,
        part.condition,
    ))
}
