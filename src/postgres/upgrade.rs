//! Moves one slot from schema version 1 to version 2. The caller holds the slot's lock.
//!
//! Release 0.1.0 inferred from transaction ids which rows were delivered. This applies that inference one last time,
//! and writes its result as receipts. What it did not prove becomes `skipped`: spared by `prune`, and sent by a reset.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{
    audit::{Audit, Part, Scope},
    continuity, literal,
    outbox::Outbox,
    outbox_table::OutboxTable,
    server::Server,
    slot::Slot,
    sql::Sql,
    state::{
        self,
        receipts::Fate,
        record::{Legacy, Phase, Record},
        tables::{self, KnownTable},
    },
};
use crate::outbox::{
    definition::Definition,
    failure::{Failure, Result},
    role::Role,
};

#[derive(Default, Deserialize)]
struct Horizon {
    /// Rows of older transactions were delivered, but for the exceptions.
    below: u64,
    gaps: Vec<Gap>,
    /// The partitions that had been examined, each with the transaction that attached it and its file.
    partitions: BTreeMap<u32, (u32, u32)>,
}

#[derive(Deserialize)]
struct Gap {
    partition: Option<u32>,
    transactions: (u64, u64),
    created: Option<(String, String)>,
}

/// Does nothing to a record that is upgraded already. `definition` says how to read the table now.
pub async fn run(server: &Server, sql: &Sql, record: &mut Record, definition: &Definition) -> Result<()> {
    let Some(Legacy { horizon, ceiling }) = record.legacy.clone() else { return Ok(()) };
    tracing::info!("upgrading the slot {} from release 0.1.0, which reads the table once", record.slot);
    let horizon: Horizon = serde_json::from_value(horizon).unwrap_or_default();
    let known = tables::of_legacy(record);
    let definition =
        Definition { table: record.definition.table.clone(), other_tables: Vec::new(), ..definition.clone() };
    let outbox = match Outbox::open(sql, definition, std::slice::from_ref(&known)).await {
        Err(Failure::NoTable(_)) => None,
        opened => Some(opened?),
    };
    let is_same_cluster = record.identity.system_id == continuity::system_id(sql).await?;
    let table = outbox.as_ref().and_then(|outbox| outbox.tables.first());
    let table = table.filter(|table| is_same_cluster && table.table.oid == record.identity.table_oid);

    // Release 0.1.0 confirmed a little beyond what it had recorded, and recorded a position only for a stream.
    let confirmed = Slot::find(sql, &record.slot).await?.and_then(|slot| slot.confirmed).unwrap_or_default();
    record.resume.lsn = record.resume.lsn.max(confirmed.min(ceiling));
    record.legacy = None;
    let known = KnownTable { trusts_marks: table.is_some_and(|table| table.marks.unknown_columns.is_empty()), ..known };
    let record = &*record;
    let Some(table) = table else { return sql.patiently("BEGIN", move_state(sql, record, &known)).await };

    let is_sent = is_proven(sql, record, &horizon, table).await?;
    let scope = Scope { parts: vec![Part { is_sent, ..Part::new(table, table.in_shard()) }], ..Scope::default() };
    Audit::run(server, sql, scope, async |audit| {
        let upgraded = async {
            write_receipts(audit, record).await?;
            move_state(sql, record, &known).await
        };
        sql.patiently("BEGIN", upgraded).await
    })
    .await
}

async fn write_receipts(audit: &Audit<'_>, record: &Record) -> Result<()> {
    let slot = literal(&record.slot);
    let done = if let Phase::Backfill { done, .. } = record.phase { done } else { 0 };
    let rows = format!(
        "(SELECT w.*, CASE WHEN h.is_open THEN 'held' WHEN h.is_discarded THEN 'discarded'
                           WHEN is_sent OR h.id IS NOT NULL OR b.id IS NOT NULL THEN 'delivered' ELSE 'skipped' END fate
          FROM {} w
          LEFT JOIN (SELECT id, bool_or(closed_at IS NULL) is_open, bool_and(state = 'discarded') is_discarded
                     FROM outbox_cdc.held WHERE slot = {slot} GROUP BY id) h USING (id)
          LEFT JOIN (SELECT DISTINCT id FROM outbox_cdc.backfill, unnest(ids) WITH ORDINALITY listed(id, place)
                     WHERE slot = {slot} AND first + place - 1 <= {done}) b USING (id)) w",
        audit.rows
    );
    for fate in [Fate::Delivered, Fate::Discarded, Fate::Skipped] {
        audit.write_receipts(&format!("{rows} WHERE fate = '{}'", fate.name()), &record.slot, fate).await?;
    }
    Ok(())
}

async fn move_state(sql: &Sql, record: &Record, known: &KnownTable) -> Result<()> {
    let statements = [
        "INSERT INTO outbox_cdc.held_messages (
             ordering_key, held_at, next_attempt_at, closed_at, attempts, revision, blocking, slot, state, fingerprint, id,
             event_type, aggregate_type, aggregate_id, table_name, last_error, envelope, body)
         SELECT lane, held_at, next_attempt_at, closed_at, attempts, revision, blocking, slot, state,
                substring(sha256(convert_to(slot, 'UTF8') || fingerprint) FOR 16), id,
                substring(encode(envelope, 'escape') FROM '\"event_type\":\"([^\"]*)\"'), aggregate_type, aggregate_id,
                $2, last_error, envelope, body
         FROM outbox_cdc.held WHERE slot = $1 ORDER BY seq",
        "INSERT INTO outbox_cdc.row_lists (list, first, table_name, ids)
         SELECT slot, first, $2, ids FROM outbox_cdc.backfill WHERE slot = $1",
        "WITH held AS (DELETE FROM outbox_cdc.held WHERE slot = $1),
              listed AS (DELETE FROM outbox_cdc.backfill WHERE slot = $1)
         DELETE FROM outbox_cdc.doubted WHERE slot = $1",
    ];
    for statement in statements {
        sql.execute(statement, &[&&*record.slot, &known.name]).await?;
    }
    tables::save(sql, &record.slot, std::slice::from_ref(known)).await?;
    record.save(sql).await?;
    state::raise_version(sql).await
}

/// The condition under which release 0.1.0 took a row for delivered or held.
async fn is_proven(sql: &Sql, record: &Record, horizon: &Horizon, table: &OutboxTable) -> Result<String> {
    let transaction = Part::transaction();
    let mut conditions = vec![format!("{transaction} < {}", horizon.below)];
    for gap in &horizon.gaps {
        let created = gap.created.as_ref().zip(table.column(Role::CreatedAt)).map_or_else(
            || "false".into(),
            |((first, last), time)| {
                format!("{time} BETWEEN {}::timestamptz AND {}::timestamptz", literal(first), literal(last))
            },
        );
        let partition = gap.partition.map_or_else(|| "true".into(), |oid| format!("t.tableoid = {oid}"));
        let (from, to) = gap.transactions;
        conditions
            .push(format!("({partition} AND ({transaction} <@ int8range({from}, {to}) OR {created})) IS NOT TRUE"));
    }
    let examined = examined_leaves(sql, record, horizon).await?;
    conditions.push(format!("t.tableoid = ANY(ARRAY{examined:?}::oid[])"));
    let (slot, id) = (literal(&record.slot), table.id_text());
    conditions.push(format!("NOT EXISTS (SELECT FROM outbox_cdc.doubted d WHERE d.slot = {slot} AND d.id = {id})"));
    Ok(format!("({})", conditions.join(" AND ")))
}

/// The relations that are as release 0.1.0 last examined them, and a plain table that cannot have been unlogged.
async fn examined_leaves(sql: &Sql, record: &Record, horizon: &Horizon) -> Result<Vec<u32>> {
    let query = "
        WITH RECURSIVE tree(oid, attached_by) AS (
            SELECT $1, NULL::xid
            UNION ALL
            SELECT i.inhrelid, CASE WHEN age(tree.attached_by) < age(i.xmin) THEN tree.attached_by ELSE i.xmin END
            FROM pg_inherits i JOIN tree ON tree.oid = i.inhparent)
        SELECT c.oid, coalesce(tree.attached_by::text::oid, 0), c.relfilenode,
               c.oid = $1 AND (c.relfilenode = c.oid OR EXISTS (
                   SELECT FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid WHERE prrelid = $1 AND pubname = $2))
        FROM tree JOIN pg_class c USING (oid)";
    let mut examined = Vec::new();
    for row in sql.rows(query, &[&record.identity.table_oid, &record.definition.publication]).await? {
        let oid = row.try_get(0)?;
        if row.try_get(3)? || horizon.partitions.get(&oid) == Some(&(row.try_get(1)?, row.try_get(2)?)) {
            examined.push(oid);
        }
    }
    Ok(examined)
}
