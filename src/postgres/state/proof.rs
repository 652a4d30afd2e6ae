//! The horizon as SQL: which rows are surely delivered, and the recording of those that are in doubt.

use std::collections::HashSet;

use tokio_postgres::types::Type;

use super::record::{Phase, Record};
use crate::{
    outbox::{
        Text,
        failure::{Failure, Result},
        horizon::{Gap, Partitions, Sample},
        role::Role,
    },
    postgres::{
        literal,
        outbox_table::{NEXT_TRANSACTION, OutboxTable, row_transaction},
        sql::Sql,
        table::Leaf,
    },
};

/// Up to this many doubted rows are listed by id, which is exact. More become a [`Gap`].
const MAX_LISTED: i64 = 10_000;

/// Also returns a count that moves when rows are updated, since that gives them new transaction ids.
pub async fn sample(sql: &Sql, leaves: &[Leaf]) -> Result<(Sample, i64)> {
    // The statement's snapshot is taken before anything in it runs, so before the position is read.
    let query = "
        SELECT pg_snapshot_xmin(s)::text::bigint, pg_snapshot_xmax(s)::text::bigint, pg_current_wal_insert_lsn(),
               (SELECT coalesce(sum(pg_stat_get_tuples_inserted(leaf) + pg_stat_get_tuples_updated(leaf)), 0)::bigint
                FROM unnest($1) leaf)
        FROM pg_current_snapshot() s";
    let oids: Vec<u32> = leaves.iter().map(|leaf| leaf.oid).collect();
    let row = sql.query_typed_one(query, &[(&oids, Type::OID_ARRAY)]).await?;
    let (oldest, next): (i64, i64) = (row.try_get(0)?, row.try_get(1)?);
    Ok((Sample { oldest_running: oldest as u64, next_transaction: next as u64, wal: row.try_get(2)? }, row.try_get(3)?))
}

/// The cursor has passed the row's transaction, whether or not the slot carried the row.
pub fn is_behind(record: &Record) -> String {
    format!("{} < {}", row_transaction(), record.horizon.below)
}

/// The row is surely delivered, or held. Never NULL.
pub fn is_proven(record: &Record, outbox: &OutboxTable) -> String {
    let horizon = &record.horizon;
    let mut conditions = vec![is_behind(record)];
    for gap in &horizon.gaps {
        let created = gap.created.as_ref().zip(outbox.column(Role::CreatedAt)).map_or_else(
            || "false".into(),
            |((first, last), time)| {
                format!("{time} BETWEEN {}::timestamptz AND {}::timestamptz", literal(first), literal(last))
            },
        );
        let partition = gap.partition.map_or_else(|| "true".into(), |oid| format!("t.tableoid = {oid}"));
        let (from, to) = gap.transactions;
        conditions.push(format!(
            "({partition} AND ({} <@ int8range({from}, {to}) OR {created})) IS NOT TRUE",
            row_transaction()
        ));
    }
    let examined = outbox.leaves.iter().filter(|leaf| is_examined(record, leaf)).map(|leaf| leaf.oid.to_string());
    conditions.push(format!("t.tableoid = ANY('{{{}}}'::oid[])", examined.collect::<Vec<_>>().join(",")));
    let (slot, id) = (literal(&record.slot), outbox.id_text());
    conditions.push(format!("NOT EXISTS (SELECT FROM outbox_cdc.doubted d WHERE d.slot = {slot} AND d.id = {id})"));
    format!("({})", conditions.join(" AND "))
}

fn is_examined(record: &Record, leaf: &Leaf) -> bool {
    (leaf.attached_by == 0 && leaf.is_pristine)
        || record.horizon.partitions.get(&leaf.oid) == Some(&(leaf.attached_by, leaf.file))
}

pub fn partitions(leaves: &[Leaf]) -> Partitions {
    leaves.iter().map(|leaf| (leaf.oid, (leaf.attached_by, leaf.file))).collect()
}

/// Records that the slot has jumped: any row that is not behind the horizon may never have been carried.
/// Those that it does carry are cleared as they are delivered. The caller saves the record.
pub async fn doubt_unproven(sql: &Sql, record: &mut Record, outbox: &OutboxTable) -> Result<()> {
    doubt(sql, record, outbox, None, record.horizon.below).await?;
    // A backfill that is under way no longer answers for every row.
    if let Phase::Backfill { covers, .. } = &mut record.phase {
        *covers = None;
    }
    if record.horizon.below == 0 {
        record.horizon.partitions = partitions(&outbox.leaves);
    }
    Ok(())
}

/// Doubts the rows that new partitions brought with them, and returns the partitions that had any.
/// The caller saves the record.
pub async fn examine_partitions(
    sql: &Sql,
    record: &mut Record,
    outbox: &OutboxTable,
    leaves: &[Leaf],
) -> Result<Vec<String>> {
    let mut brought_rows = Vec::new();
    for leaf in leaves {
        if leaf.is_pristine || is_examined(record, leaf) {
            continue;
        }
        let is_known =
            record.horizon.partitions.get(&leaf.oid).is_some_and(|(attached_by, _)| *attached_by == leaf.attached_by);
        // No narrower test is safe: a savepoint or an UPDATE gives a row an id of its own.
        let from = if is_known { record.horizon.below } else { 0 };
        if doubt(sql, record, outbox, Some(leaf.oid), from).await? {
            brought_rows.push(leaf.qualified.clone());
        }
    }
    record.horizon.partitions = partitions(leaves);
    record.horizon.gaps.retain(|gap| gap.partition.is_none_or(|oid| leaves.iter().any(|leaf| leaf.oid == oid)));
    Ok(brought_rows)
}

/// Doubts the rows of the transaction `from` and later ones. Returns whether there are any.
async fn doubt(
    sql: &Sql,
    record: &mut Record,
    outbox: &OutboxTable,
    partition: Option<u32>,
    from: u64,
) -> Result<bool> {
    let mut rows = format!("FROM {} t WHERE {}", outbox.table.qualified, outbox.in_shard());
    if from > 0 {
        rows += &format!(" AND {} >= {from}", row_transaction());
    }
    if let Some(oid) = partition {
        // The bounds let Postgres skip the other partitions, which the oid alone would not.
        let bounds: Option<String> = sql.query_one_scalar("SELECT pg_get_partition_constraintdef($1)", &[&oid]).await?;
        rows += &format!(" AND t.tableoid = {oid} AND {}", bounds.as_deref().unwrap_or("true"));
    }
    let readable = "SELECT has_table_privilege($1::oid, 'SELECT') AND NOT row_security_active($1::oid)";
    let is_readable: bool = sql.query_one_scalar(readable, &[&outbox.table.oid]).await?;
    if is_readable {
        let list = format!(
            "WITH found AS (SELECT {} id {rows} LIMIT {MAX_LISTED} + 1),
                  size AS (SELECT count(*) n FROM found),
                  listed AS (INSERT INTO outbox_cdc.doubted SELECT $1, id FROM found, size WHERE n <= {MAX_LISTED}
                             ON CONFLICT DO NOTHING)
             SELECT n FROM size",
            outbox.id_text()
        );
        let count: i64 = sql.query_one_scalar(&list, &[&&*record.slot]).await?;
        if count <= MAX_LISTED {
            return Ok(count > 0);
        }
    }
    let times = match outbox.column(Role::CreatedAt) {
        None => "NULL::text, NULL::text".into(),
        // Everything so far is in doubt, which takes no scan of what may be a very large table.
        Some(_) if !is_readable || (from == 0 && partition.is_none()) => "'-infinity'::text, now()::text".into(),
        Some(time) => format!("min({time})::timestamptz::text, max({time})::timestamptz::text {rows}"),
    };
    let row = sql.query_one(&format!("SELECT {NEXT_TRANSACTION}, {times}"), &[]).await?;
    let created = row.try_get::<_, Option<String>>(1)?.zip(row.try_get(2)?);
    record.horizon.gaps.push(Gap {
        partition,
        transactions: (from, from.max(row.try_get::<_, i64>(0)? as u64)),
        created,
    });
    Ok(true)
}

/// Rows that a polling relay gave up on are left out of a backfill, and stay undelivered if their status changes.
pub async fn doubt_failed(sql: &Sql, record: &Record, outbox: &OutboxTable) -> Result<()> {
    let (id, table, is_failed) = (outbox.id_text(), &outbox.table.qualified, outbox.has_status("failed"));
    let statement = format!(
        "INSERT INTO outbox_cdc.doubted SELECT $1, {id} FROM {table} t WHERE {is_failed} ON CONFLICT DO NOTHING"
    );
    sql.execute(&statement, &[&&*record.slot]).await?;
    Ok(())
}

/// Any beyond a bound on memory simply stay in doubt.
pub async fn doubted_ids(sql: &Sql, record: &Record) -> Result<HashSet<Text>> {
    let ids: Vec<String> =
        sql.query_scalar("SELECT id FROM outbox_cdc.doubted WHERE slot = $1 LIMIT 100000", &[&&*record.slot]).await?;
    Ok(ids.into_iter().map(Text::from).collect())
}

/// Forgets the doubts about these ids, or about all.
pub async fn clear_doubts(sql: &Sql, record: &Record, ids: Option<&[&str]>) -> Result<()> {
    let statement = "DELETE FROM outbox_cdc.doubted WHERE slot = $1 AND ($2::text[] IS NULL OR id = ANY($2))";
    sql.execute(statement, &[&&*record.slot, &ids]).await.map(drop).map_err(Failure::from)
}
