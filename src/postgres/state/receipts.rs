//! Writes receipts for the rows that messages were made from.

use std::collections::BTreeMap;

use uuid::Uuid;

use crate::{
    outbox::{
        failure::{Failure, Result},
        receipt::{IdKind, RowKey},
    },
    postgres::{name::SlotName, parameter::array_literal, sql::Sql},
};

/// What became of the rows of a receipt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fate {
    Delivered,
    Unrouted,
    LeftOut,
    Discarded,
    MarkedSent,
    /// The only one that settles nothing: `slot reset` still sends such rows, and `prune` spares them.
    Skipped,
}

impl Fate {
    pub fn name(self) -> &'static str {
        match self {
            Self::Delivered => "delivered",
            Self::Unrouted => "unrouted",
            Self::LeftOut => "left_out",
            Self::Discarded => "discarded",
            Self::MarkedSent => "marked_sent",
            Self::Skipped => "skipped",
        }
    }
}

/// A receipt's ids, whichever way they are packed.
pub const IDS: &str = "coalesce(r.texts, r.uuids::text[], r.numbers::text[])";

/// Postgres ends a time that has a zone with its offset, as in `12:00:00+02`.
fn has_zone(time: &str) -> bool {
    time.get("2000-01-01 ".len()..).is_some_and(|clock| clock.contains(['+', '-']))
}

fn uuid(row: &RowKey) -> Result<Uuid> {
    Uuid::try_parse(&row.id).map_err(|_| Failure::outage(format!("the id of a row of {} is no uuid", row.table)))
}

/// One row is written for each table and fate.
pub async fn write<'a>(sql: &Sql, slot: &SlotName, rows: impl IntoIterator<Item = (&'a RowKey, Fate)>) -> Result<()> {
    let mut groups: BTreeMap<(&str, Fate, IdKind, bool), Vec<&RowKey>> = BTreeMap::new();
    for (row, fate) in rows {
        groups.entry((&row.table, fate, row.id_kind, row.checksum.is_some())).or_default().push(row);
    }
    if groups.is_empty() {
        return Ok(());
    }
    let (mut tables, mut fates, mut kinds) = (Vec::new(), Vec::new(), Vec::new());
    let (mut ids, mut checksums, mut times, mut local_times) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    // Postgres is slow at reading uuids from text. They go in one array, of which each row takes a stretch.
    let (mut uuids, mut firsts, mut lasts) = (Vec::new(), Vec::new(), Vec::new());
    for ((table, fate, kind, has_checksums), rows) in &groups {
        tables.push(*table);
        fates.push(fate.name());
        kinds.push(*kind as i32);
        firsts.push(uuids.len() as i32 + 1);
        if *kind == IdKind::Uuid {
            for row in rows {
                uuids.push(uuid(row)?);
            }
        }
        lasts.push(uuids.len() as i32);
        ids.push((*kind != IdKind::Uuid).then(|| array_literal(rows.iter().map(|row| row.id.as_str()))));
        let sums: Vec<String> = rows.iter().filter_map(|row| Some(row.checksum?.to_string())).collect();
        checksums.push(has_checksums.then(|| format!("{{{}}}", sums.join(","))));
        let mut created: Vec<&str> = rows.iter().filter_map(|row| row.created.as_deref()).collect();
        created.dedup();
        times.push(array_literal(created.iter().copied().filter(|time| has_zone(time))));
        local_times.push(array_literal(created.iter().copied().filter(|time| !has_zone(time))));
    }
    let statement = format!(
        "INSERT INTO outbox_cdc.receipts (slot, table_name, outcome, uuids, numbers, texts, checksums, newest, newest_local)
         SELECT $1, name, fate, CASE kind WHEN {} THEN ($11)[first:last] END, CASE kind WHEN {} THEN ids END::bigint[],
                CASE kind WHEN {} THEN ids END::text[], checksums::integer[],
                (SELECT max(time) FROM unnest(times::timestamptz[]) time),
                (SELECT max(time) FROM unnest(local_times::timestamp[]) time)
         FROM unnest($2, $3, $4, $5, $6, $7, $8, $9, $10)
              r(name, fate, kind, ids, checksums, times, local_times, first, last)",
        IdKind::Uuid as i32,
        IdKind::Integer as i32,
        IdKind::Text as i32,
    );
    sql.execute(
        &statement,
        &[&&**slot, &tables, &fates, &kinds, &ids, &checksums, &times, &local_times, &firsts, &lasts, &uuids],
    )
    .await?;
    Ok(())
}

/// Deletes the receipts of tables that are gone and that no slot reads any more.
pub async fn forget_dropped_tables(sql: &Sql) -> Result<()> {
    let statement = "
        DELETE FROM outbox_cdc.receipts WHERE table_name = ANY(ARRAY(
            SELECT DISTINCT table_name FROM outbox_cdc.receipts
            EXCEPT SELECT name FROM outbox_cdc.tables
            EXCEPT SELECT format('%s.%I', relnamespace::regnamespace, relname) FROM pg_class))";
    sql.patiently("BEGIN", sql.script(statement)).await
}
