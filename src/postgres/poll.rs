//! Finds the rows that the table's marks do not call sent, for `--source poll`.

use super::{
    audit::{Part, order_by},
    batches::{self, TIME_LIMIT},
    literal,
    name::{SlotName, quote},
    outbox_table::OutboxTable,
    sql::Sql,
    state::row_lists::Page,
};
use crate::outbox::{
    failure::{Failure, Result},
    receipt::IdKind,
    role::Role,
};

/// A backlog of more rows than this is listed in the database, as a backfill is.
pub const MAX_ROWS: usize = 10_000;
/// The planner knows nothing of how few rows are unsent, and would read the table or start workers for each poll.
/// A plain index scan also tidies the index as it goes.
const BEGIN: &str = "BEGIN; SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off;
                     SET LOCAL max_parallel_workers_per_gather = 0";
/// The channel that sql/notify.sql notifies.
pub const CHANNEL: &str = "outbox_cdc";

pub enum Unsent {
    Rows(Page),
    TooMany,
}

/// What a partial index needs for its predicate.
fn is_unmarked(table: &OutboxTable) -> String {
    format!("NOT {}", table.marks.is_marked())
}

fn is_unsent(table: &OutboxTable) -> String {
    format!("{} AND NOT {} AND {}", is_unmarked(table), table.marks.is_failed(), table.in_shard())
}

/// The condition for the rows that are the poller's to send. A row without an id could never be marked.
pub fn condition(slot: &SlotName, table: &OutboxTable) -> String {
    let (slot, name, id) = (literal(slot), literal(table.name()), table.id_text());
    // Through an array, so that the ids are hashed whatever the statistics say. A join could be quadratic.
    format!(
        "{} AND {id} <> '' AND {id} NOT IN (SELECT unnest(ARRAY(
             SELECT coalesce(h.row_id, h.id) FROM outbox_cdc.held_messages h
             WHERE h.slot = {slot} AND h.closed_at IS NULL AND h.table_name = {name}
             UNION ALL
             SELECT unnest(u.ids) FROM outbox_cdc.unmarked u WHERE u.slot = {slot} AND u.table_name = {name})))",
        is_unsent(table),
    )
}

/// Where rows go by creation alone, an index gives the oldest without a look at the others.
fn oldest_first(table: &OutboxTable) -> String {
    let serial = table.column(Role::Id).filter(|_| table.id_kind() == IdKind::Integer);
    match table.column(Role::CreatedAt).or(serial) {
        Some(age) if table.column(Role::AggregateVersion).is_none() => {
            format!("ORDER BY {age} FETCH FIRST {} ROWS WITH TIES", MAX_ROWS / 2)
        }
        _ => String::new(),
    }
}

/// The unsent rows in order, without those that are `taken` already.
pub async fn find(sql: &Sql, slot: &SlotName, table: &OutboxTable, taken: Vec<&str>) -> Result<Unsent> {
    let condition = format!("{} AND {} NOT IN (SELECT unnest($1))", condition(slot, table), table.id_text());
    let oldest = oldest_first(table);
    let query = format!(
        "SELECT array_agg(id), array_agg(place::text), min(created)::text, max(created)::text
         FROM (SELECT * FROM (SELECT * FROM ({} {oldest}) oldest LIMIT {MAX_ROWS} + 1) unsent ORDER BY {}) sorted",
        Part::new(table, condition).select_for_order()?,
        order_by(&[table])
    );
    let row = match sql.within(TIME_LIMIT, BEGIN, sql.row(&query, &[&taken])).await {
        Err(Failure::Contention(_)) => return Ok(Unsent::TooMany),
        row => row?,
    };
    let page = Page {
        table: table.name().to_string(),
        first: 1,
        ids: row.try_get::<_, Option<_>>(0)?.unwrap_or_default(),
        places: row.try_get::<_, Option<_>>(1)?.unwrap_or_default(),
        created: row.try_get::<_, Option<String>>(2)?.zip(row.try_get(3)?),
    };
    Ok(if page.ids.len() > MAX_ROWS { Unsent::TooMany } else { Unsent::Rows(page) })
}

/// How many rows wait, and how many seconds old the oldest is.
pub async fn count(sql: &Sql, slot: &SlotName, table: &OutboxTable, limit: u64) -> Result<(u64, Option<f64>)> {
    let query = format!(
        "SELECT count(*), date_part('epoch', now() - min(created) FILTER (WHERE isfinite(created)))
         FROM (SELECT {}::timestamptz created FROM {} t WHERE {} LIMIT {limit}) unsent",
        table.column(Role::CreatedAt).unwrap_or_else(|| "NULL".into()),
        table.table.qualified,
        condition(slot, table)
    );
    let row = sql.within(TIME_LIMIT, BEGIN, sql.row(&query, &[])).await?;
    Ok((row.try_get::<_, i64>(0)? as u64, row.try_get(1)?))
}

/// Names a row that waits and is never polled, because it has no id.
pub async fn find_row_without_id(sql: &Sql, tables: &[&OutboxTable]) -> Result<Option<Failure>> {
    let blocks = batches::blocks(sql, tables.iter().map(|table| table.table.oid).collect()).await?;
    for (table, blocks) in tables.iter().zip(blocks) {
        let (id, is_empty) = (table.required(Role::Id)?, table.equals(Role::Id, "''::text")?);
        let query = format!(
            "SELECT t.tableoid::regclass::text, t.ctid::text FROM {} t
             WHERE {} AND ({id} IS NULL OR {is_empty}) AND {} = ''",
            table.table.qualified,
            is_unsent(table),
            table.id_text(),
        );
        let find = async |range: &str| sql.optional_row(&format!("{query} AND {range} LIMIT 1"), &[]).await;
        let found = match batches::over_blocks(sql, "BEGIN", blocks, find).await {
            Err(_) if table.is_matched && !table.exists(sql).await? => continue,
            found => found?,
        };
        if let Some(row) = found.into_iter().flatten().next() {
            let (leaf, place): (&str, &str) = (row.try_get(0)?, row.try_get(1)?);
            return Ok(Some(Failure::operator(
                format!("the row of {leaf} with ctid = '{place}' cannot be sent, because its id is NULL or empty"),
                "give it an id, or else delete it or mark it as sent. The other rows do not wait for it",
            )));
        }
    }
    Ok(None)
}

/// The statement that makes an index of the unsent rows, unless the table has one.
pub async fn missing_index(sql: &Sql, table: &OutboxTable) -> Result<Option<String>> {
    let name = &table.table.qualified;
    let plan = format!("EXPLAIN SELECT t.ctid FROM {name} t WHERE {} {}", is_unmarked(table), oldest_first(table));
    let plan = sql.atomically(BEGIN, sql.values::<String>(&plan, &[])).await?;
    // An index of all rows leaves the sent ones to a filter.
    if !plan.iter().any(|line| line.contains("Seq Scan") || line.trim_start().starts_with("Filter:")) {
        return Ok(None);
    }
    let key = table.mapping.roles.get(&Role::CreatedAt).map_or_else(|| table.mapping.require(Role::Id), Ok)?;
    let concurrently = if table.table.is_partitioned { "" } else { " CONCURRENTLY" };
    let predicate = is_unmarked(table).replace("t.\"", "\"");
    Ok(Some(format!("CREATE INDEX{concurrently} ON {name} ({}) WHERE {predicate}", quote(&key.name))))
}
