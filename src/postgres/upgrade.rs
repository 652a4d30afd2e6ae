//! Moves one slot from schema version 1 to version 2. The caller holds the slot's lock.
//!
//! Release 0.1.0 inferred from transaction ids which rows were delivered. This applies that inference one last time,
//! and writes its result as receipts. What it did not prove becomes `skipped`: spared by `prune`, and sent by a reset.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{
    audit::{Audit, Scope},
    continuity, first_start, literal,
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
    let Some(Legacy { horizon, ceiling }) = record.legacy.take() else { return Ok(()) };
    tracing::info!("upgrading the slot {} from release 0.1.0, which reads the table once", record.slot);
    let horizon: Horizon = serde_json::from_value(horizon).unwrap_or_default();
    let known = tables::of_legacy(record);

    // Release 0.1.0 confirmed a little beyond what it had recorded, and recorded a position only for a stream.
    let confirmed = Slot::find(sql, &record.slot).await?.and_then(|slot| slot.confirmed).unwrap_or_default();
    record.resume.lsn = record.resume.lsn.max(confirmed.min(ceiling));
    let record = &*record;
    let Some(mut table) = table_of_horizon(sql, record, definition, &known).await? else {
        return sql.patiently("BEGIN", move_state(sql, record, &known)).await;
    };

    table.marks.is_trusted = !table.marks.is_lone || first_start::doubt(sql, &table).await?.is_none();
    Audit::run(server, sql, Scope::of(&[&table]), async |audit| {
        audit.release_snapshot();
        let upgraded = async {
            write_receipts(audit, record, &horizon).await?;
            move_state(sql, record, &known).await
        };
        sql.patiently("BEGIN", upgraded).await
    })
    .await
}

/// `None` if the horizon says nothing about the rows that are there now, as on another cluster.
async fn table_of_horizon(
    sql: &Sql,
    record: &Record,
    given: &Definition,
    known: &KnownTable,
) -> Result<Option<OutboxTable>> {
    let stored = &record.definition;
    let has_changed = |role: Role| stored.columns.get(&role) != given.columns.get(&role);
    let means_other_rows = has_changed(Role::Id) || (stored.shard.is_some() && has_changed(Role::AggregateId));
    if means_other_rows || record.identity.system_id != continuity::system_id(sql).await? {
        return Ok(None);
    }
    let definition =
        Definition { table: stored.table.clone(), other_tables: Vec::new(), shard: stored.shard, ..given.clone() };
    let outbox = match Outbox::open(sql, definition, std::slice::from_ref(known)).await {
        Err(Failure::NoTable(_)) => return Ok(None),
        opened => opened?,
    };
    Ok(outbox.tables.into_iter().find(|table| table.table.oid == record.identity.table_oid))
}

async fn write_receipts(audit: &Audit<'_>, record: &Record, horizon: &Horizon) -> Result<()> {
    let (sql, slot) = (audit.sql, literal(&record.slot));
    let done = if let Phase::Backfill { done, .. } = record.phase { done } else { 0 };
    let next: i64 = sql.value("SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint", &[]).await?;
    // The row's `xmin`, widened to 64 bits.
    let transaction = format!("({next} - (({next} - writer::text::bigint) & 4294967295))");
    let is_proven = is_proven(horizon, &transaction, &examined_leaves(sql, record, horizon).await?);
    // Beyond the horizon a mark proves nothing, because the relay of another slot may have set it.
    let is_mark_old = if horizon.below == 0 { "true".into() } else { format!("{transaction} < {}", horizon.below) };
    // A row that is held, or still to be sent from the list, gets its receipt when that is over.
    let rows = format!(
        "(SELECT w.*, CASE WHEN h.is_open THEN NULL
                           WHEN h.is_discarded THEN 'discarded'
                           WHEN h.id IS NOT NULL OR b.is_done OR ({is_proven} AND d.id IS NULL) THEN 'delivered'
                           WHEN b.id IS NOT NULL THEN NULL
                           WHEN is_sent AND {is_mark_old} THEN 'marked_sent'
                           ELSE 'skipped' END fate
          FROM {} w
          LEFT JOIN (SELECT id FROM outbox_cdc.doubted WHERE slot = {slot}) d USING (id)
          LEFT JOIN (SELECT id, bool_or(closed_at IS NULL) is_open, bool_and(state = 'discarded') is_discarded
                     FROM outbox_cdc.held WHERE slot = {slot} GROUP BY id) h USING (id)
          LEFT JOIN (SELECT id, bool_and(first + place - 1 <= {done}) is_done
                     FROM outbox_cdc.backfill, unnest(ids) WITH ORDINALITY listed(id, place)
                     WHERE slot = {slot} GROUP BY id) b USING (id)) w",
        audit.rows
    );
    for fate in [Fate::Delivered, Fate::Discarded, Fate::MarkedSent, Fate::Skipped] {
        audit.write_receipts(&format!("{rows} WHERE fate = '{}'", fate.name()), &record.slot, fate).await?;
    }
    Ok(())
}

async fn move_state(sql: &Sql, record: &Record, known: &KnownTable) -> Result<()> {
    // The event type is the envelope's second field. The fields after it may not fit the database's encoding.
    let statements = [
        r#"WITH earlier AS (
             SELECT *, substring(sha256(convert_to(id, 'UTF8')) FOR 4)
                       || substring(sha256(convert_to(slot, 'UTF8') || fingerprint) FOR 12) new_fingerprint
             FROM outbox_cdc.held WHERE slot = $1),
         contents AS (
             INSERT INTO outbox_cdc.held_contents (
                 fingerprint, event_type, aggregate_type, aggregate_id, first_error, envelope, body)
             SELECT new_fingerprint, (replace(head, E'\\u0000', E'\\u003f') || '}')::json->>'event_type',
                    aggregate_type, aggregate_id, last_error, envelope, body
             FROM earlier,
                  convert_from(substring(envelope FOR position(',"aggregate_type":'::bytea IN envelope) - 1), 'UTF8') head
             ORDER BY seq RETURNING seq, fingerprint)
         INSERT INTO outbox_cdc.held_messages (
             seq, ordering_key, held_at, next_attempt_at, closed_at, attempts, revision, blocking, slot, state, table_name, id)
         SELECT contents.seq, lane, held_at, next_attempt_at, closed_at, attempts, revision, blocking, slot, state, $2, id
         FROM earlier JOIN contents ON contents.fingerprint = new_fingerprint"#,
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

/// The condition under which release 0.1.0 took a surveyed row for delivered or held, unless it had listed its id.
fn is_proven(horizon: &Horizon, transaction: &str, examined: &[u32]) -> String {
    let mut conditions = vec![format!("{transaction} < {}", horizon.below)];
    conditions.push(format!("leaf = ANY(ARRAY{examined:?}::oid[])"));
    for gap in &horizon.gaps {
        let created = match &gap.created {
            Some((first, last)) => format!("created BETWEEN {} AND {}", literal(first), literal(last)),
            None => "false".into(),
        };
        let partition = gap.partition.map_or_else(|| "true".into(), |oid| format!("leaf = {oid}"));
        let (from, to) = gap.transactions;
        conditions
            .push(format!("({partition} AND ({transaction} <@ int8range({from}, {to}) OR {created})) IS NOT TRUE"));
    }
    conditions.join(" AND ")
}

/// The relations that are as release 0.1.0 last examined them, and a plain table that cannot have been unlogged.
/// There are none if the table is published under a parent's name, since that release dropped such rows unnoticed.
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
        FROM tree JOIN pg_class c USING (oid)
        WHERE NOT EXISTS (SELECT FROM pg_publication, pg_get_publication_tables(pubname) published
                          WHERE pubname = $2 AND published.relid <> $1
                            AND published.relid IN (SELECT relid FROM pg_partition_ancestors($1)))";
    let mut examined = Vec::new();
    for row in sql.rows(query, &[&record.identity.table_oid, &record.definition.publication]).await? {
        let oid = row.try_get(0)?;
        if row.try_get(3)? || horizon.partitions.get(&oid) == Some(&(row.try_get(1)?, row.try_get(2)?)) {
            examined.push(oid);
        }
    }
    Ok(examined)
}
