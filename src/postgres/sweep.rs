//! Removes the receipts of rows that are gone.
//!
//! Each new receipt is compared with the table once. Old ones are compared again only after the table's count of
//! deletions has moved, so a table that is never pruned costs nothing more as it grows. A comparison takes a sample of
//! a receipt's ids, and all of them only if the sample has lost a row. Until its first deletion a table is not compared
//! at all, because reading a fresh page can make Postgres write all of it to the WAL.

use std::collections::HashSet;

use super::{
    batches::{Batches, LEAVES},
    lock::SWEEP,
    name::SlotName,
    outbox_table::OutboxTable,
    sql::Sql,
    state::receipts::IDS,
};
use crate::outbox::failure::Result;

const SAMPLE_IDS: usize = 8;
const PAGE_RECEIPTS: usize = 200;
/// Receipts are compared in full until they have this many ids together.
const FULL_IDS: usize = 20_000;

/// A `seq` that no receipt comes after.
const NO_RECEIPT: i64 = i64::MAX;

/// A receipt's `seq`, with some or all of its ids.
type Listed = (i64, Vec<String>);

/// `has_pruned` says that rows have just been deleted, which the statistics may not show yet.
pub async fn run(sql: &Sql, slot: &SlotName, tables: &[&OutboxTable], has_pruned: bool) -> Result<()> {
    // A truncated or dropped partition deletes rows without counting them.
    let query = format!(
        "{LEAVES},
         now AS (SELECT place, concat(sum(pg_stat_get_tuples_deleted(oid)), ' ', sum(relfilenode::bigint)) deletions,
                        sum(pg_stat_get_tuples_deleted(oid)) = 0 AND current_setting('track_counts')::bool is_intact
                 FROM leaves JOIN pg_class USING (oid) GROUP BY place)
         SELECT place, now.deletions,
                CASE WHEN $4 THEN 0 WHEN is_intact AND t.deletions = '' THEN {NO_RECEIPT}
                     WHEN now.deletions <> t.deletions THEN 0 ELSE swept_seq END after
         FROM now JOIN outbox_cdc.tables t ON slot = $2 AND name = ($3)[place] AND relation = ($1)[place]
         WHERE $4 OR now.deletions <> t.deletions
            OR EXISTS (SELECT FROM outbox_cdc.receipts WHERE table_name = name AND seq > swept_seq)"
    );
    let oids: Vec<u32> = tables.iter().map(|table| table.table.oid).collect();
    let names: Vec<&str> = tables.iter().map(|table| &**table.name()).collect();
    let mut batches = Batches::new(1, 1_000, FULL_IDS);
    for row in sql.rows(&query, &[&oids, &&**slot, &names, &has_pruned]).await? {
        let table = tables[row.try_get::<_, i64>(0)? as usize - 1];
        let mut sweep = Sweep { sql, table, batches: &mut batches };
        let Some(swept) = sweep.compare_after(row.try_get(2)?).await? else { return Ok(()) };
        let statement = "UPDATE outbox_cdc.tables SET swept_seq = $3, deletions = $4
                         WHERE slot = $1 AND name = $2 AND (swept_seq, deletions) <> ($3, $4)";
        sql.execute(statement, &[&&**slot, &&**table.name(), &swept, &row.try_get::<_, &str>(1)?]).await?;
    }
    Ok(())
}

struct Sweep<'a> {
    sql: &'a Sql,
    table: &'a OutboxTable,
    batches: &'a mut Batches,
}

impl Sweep<'_> {
    /// Returns the last receipt that was compared, or `None` if an audit needs the receipts as they are.
    async fn compare_after(&mut self, mut after: i64) -> Result<Option<i64>> {
        // A row can be delivered and still invisible, while its commit waits for a standby. Once every transaction
        // that is older than the receipt has ended, it is visible or gone. A day stands in where ids have wrapped.
        let query = format!(
            "SELECT seq, cardinality(ids),
                    CASE WHEN cardinality(ids) <= {SAMPLE_IDS} THEN ids
                         ELSE ARRAY(SELECT ids[1 + floor(random() * cardinality(ids))::int]
                                    FROM generate_series(1, {SAMPLE_IDS})) END,
                    is_ripe
             FROM (SELECT seq, {IDS} ids,
                          age(r.xmin) > age(pg_snapshot_xmin(pg_current_snapshot())::xid)
                          OR coalesce(at < now() - interval '1 day', true) is_ripe
                   FROM outbox_cdc.receipts r WHERE table_name = $1 AND seq > $2
                   ORDER BY table_name, seq LIMIT {PAGE_RECEIPTS}) page ORDER BY seq"
        );
        loop {
            let (mut samples, mut sizes) = (Vec::<Listed>::new(), Vec::new());
            for row in self.sql.rows(&query, &[&&**self.table.name(), &after]).await? {
                if !row.try_get::<_, bool>(3)? {
                    break;
                }
                samples.push((row.try_get(0)?, row.try_get(2)?));
                sizes.push(row.try_get::<_, i32>(1)? as usize);
            }
            let present = self.present(&samples).await?;
            let (mut suspects, mut suspect_ids) = (Vec::new(), 0);
            for ((seq, ids), size) in samples.iter().zip(sizes) {
                if !ids.iter().all(|id| present.contains(id)) {
                    suspects.push(*seq);
                    suspect_ids += size;
                }
                let is_due = suspect_ids >= FULL_IDS || samples.last().is_some_and(|(last, _)| last == seq);
                if is_due && !suspects.is_empty() {
                    if !self.trim(&suspects).await? {
                        return Ok(None);
                    }
                    suspects.clear();
                    suspect_ids = 0;
                }
                after = *seq;
            }
            if samples.len() < PAGE_RECEIPTS {
                return Ok(Some(after));
            }
        }
    }

    /// Takes the ids of absent rows out of the receipts. Returns false if an audit is under way.
    async fn trim(&mut self, seqs: &Vec<i64>) -> Result<bool> {
        let query = format!("SELECT seq, {IDS} FROM outbox_cdc.receipts r WHERE seq = ANY($1)");
        let mut receipts = Vec::<Listed>::new();
        for row in self.sql.rows(&query, &[seqs]).await? {
            receipts.push((row.try_get(0)?, row.try_get(1)?));
        }
        let present = self.present(&receipts).await?;
        let keep = |column: &str| {
            format!(
                "{column} = (SELECT array_agg(item ORDER BY n) FROM unnest({column}, $2) WITH ORDINALITY i(item, is_kept, n)
                             WHERE is_kept AND {column} IS NOT NULL)"
            )
        };
        let shorten = format!(
            "UPDATE outbox_cdc.receipts r SET {} WHERE seq = $1 AND cardinality({IDS}) = cardinality($2)",
            ["uuids", "numbers", "texts", "checksums"].map(keep).join(", ")
        );
        let trimmed = async {
            if !self.sql.value::<bool>(&format!("SELECT pg_try_advisory_xact_lock({SWEEP}, 0)"), &[]).await? {
                return Ok(false);
            }
            let mut emptied = Vec::new();
            for (seq, ids) in &receipts {
                let is_kept: Vec<bool> = ids.iter().map(|id| present.contains(id)).collect();
                if is_kept.contains(&true) {
                    self.sql.execute(&shorten, &[seq, &is_kept]).await?;
                } else {
                    emptied.push(*seq);
                }
            }
            self.sql.execute("DELETE FROM outbox_cdc.receipts WHERE seq = ANY($1)", &[&emptied]).await?;
            Ok(true)
        };
        // If another table has taken the name meanwhile, its rows say nothing about these.
        Ok(self.table.exists(self.sql).await? && self.sql.atomically("BEGIN", trimmed).await?)
    }

    async fn present(&mut self, receipts: &[Listed]) -> Result<HashSet<String>> {
        let ids: Vec<&str> = receipts.iter().flat_map(|(_, ids)| ids).map(String::as_str).collect();
        self.table.present(self.sql, self.batches, &ids).await
    }
}
