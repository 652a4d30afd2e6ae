//! Turns surveyed rows into a list to send, or into receipts. Call these within a patient transaction.

use super::Audit;
use crate::{
    outbox::{failure::Result, receipt::IdKind, role::Role},
    postgres::{literal, name::SlotName, outbox_table::OutboxTable, state::receipts::Fate},
};

const IDS_PER_PAGE: u32 = 2_000;
const IDS_PER_RECEIPT: u32 = 10_000;

/// The order of rows whose commit order is unknown: by version within an aggregate, otherwise by creation, then by the
/// order of insertion as far as the table still shows it.
pub fn order_by(tables: &[&OutboxTable]) -> String {
    let has_creation_time = |table: &&OutboxTable| table.column(Role::CreatedAt).is_some();
    let age = if tables.iter().all(has_creation_time) {
        "coalesce(created, '-infinity')"
    } else {
        "coalesce(date_part('epoch', created), inserted)"
    };
    let by_creation = format!("{age}, inserted, command, place");
    if tables.iter().any(|table| table.column(Role::AggregateVersion).is_some()) {
        // A row goes no earlier than any lower version of its aggregate.
        format!(
            "max({age}) OVER (PARTITION BY tbl, aggregate ORDER BY version, version_text, {age}),
                 version, version_text, {by_creation}"
        )
    } else {
        by_creation
    }
}

impl Audit<'_> {
    /// What follows FROM for the rows that have no open held copy.
    pub fn rows_not_held(&self, slot: &SlotName) -> String {
        format!(
            "{} w WHERE NOT EXISTS (SELECT FROM outbox_cdc.held_messages h WHERE slot = {} AND closed_at IS NULL
                                       AND table_name = ({})[w.tbl] AND coalesce(row_id, h.id) = w.id)",
            self.rows,
            literal(slot),
            self.names()
        )
    }

    /// Has a transaction of its own. `rows` is what follows FROM.
    pub async fn count(&self, rows: &str) -> Result<u64> {
        let query = format!("SELECT count(*) FROM {rows}");
        Ok(self.sql.patiently("BEGIN", self.sql.value::<i64>(&query, &[])).await? as u64)
    }

    /// Appends the rows to a list that has `length` rows, and returns how many they are. `rows` is what follows FROM.
    /// They go table by table.
    pub async fn list(&self, rows: &str, list: &str, length: u64) -> Result<u64> {
        let order = order_by(&self.tables);
        let statement = format!(
            "WITH sorted AS (SELECT tbl, id, place, created FROM {rows} ORDER BY tbl, {order}),
                  listed AS (
                      INSERT INTO outbox_cdc.row_lists (list, first, table_name, ids, places, oldest, newest)
                      SELECT $1, $2 + min(n), ({})[tbl], array_agg(id ORDER BY n), array_agg(place ORDER BY n),
                             min(created), max(created)
                      FROM (SELECT *, row_number() OVER () n FROM sorted) numbered
                      GROUP BY n / {IDS_PER_PAGE}, tbl RETURNING cardinality(ids) size)
             SELECT coalesce(sum(size), 0) FROM listed",
            self.names()
        );
        Ok(self.sql.value::<i64>(&statement, &[&list, &(length as i64)]).await? as u64)
    }

    /// Has the relay mark the rows as sent. `rows` is what follows FROM.
    pub async fn note_unmarked(&self, rows: &str, slot: &SlotName) -> Result<()> {
        let statement = format!(
            "INSERT INTO outbox_cdc.unmarked (slot, table_name, ids, created, checksums)
             SELECT $1, ({})[tbl], array_agg(id), array_agg(created::text), array_agg(checksum)
             FROM (SELECT *, row_number() OVER () n FROM {rows}) numbered GROUP BY n / {IDS_PER_PAGE}, tbl",
            self.names()
        );
        self.sql.execute(&statement, &[&&**slot]).await.map(drop)
    }

    /// Writes receipts for rows whose time of delivery is not known. `rows` is what follows FROM.
    pub async fn write_receipts(&self, rows: &str, slot: &SlotName, fate: Fate) -> Result<()> {
        let of_kind = |kind: IdKind| {
            let numbers = (1..).zip(&self.tables).filter(|(_, table)| table.id_kind() == kind);
            let numbers: Vec<String> = numbers.map(|(number, _): (u32, _)| number.to_string()).collect();
            format!("CASE WHEN tbl = ANY('{{{}}}'::int[]) THEN ids END", numbers.join(","))
        };
        let zoned = (1..).zip(&self.tables).filter(|(_, table)| table.creation_time_has_zone());
        let zoned: Vec<String> = zoned.map(|(number, _): (u32, _)| number.to_string()).collect();
        let is_zoned = format!("tbl = ANY('{{{}}}'::int[])", zoned.join(","));
        let statement = format!(
            "INSERT INTO outbox_cdc.receipts (at, slot, table_name, outcome, uuids, numbers, texts, checksums,
                                              newest, newest_local)
             SELECT NULL, {}, ({})[tbl], '{}', {}::uuid[], {}::bigint[], {}, checksums,
                    CASE WHEN {is_zoned} THEN newest END, CASE WHEN NOT {is_zoned} THEN newest_local END
             FROM (SELECT tbl, array_agg(id) ids, CASE WHEN count(checksum) > 0 THEN array_agg(checksum) END checksums,
                          max(created) newest, max(created_local) newest_local
                   FROM (SELECT *, row_number() OVER () n FROM {rows}) numbered WHERE id <> ''
                   GROUP BY n / {IDS_PER_RECEIPT}, tbl) packed",
            literal(slot),
            self.names(),
            fate.name(),
            of_kind(IdKind::Uuid),
            of_kind(IdKind::Integer),
            of_kind(IdKind::Text),
        );
        self.sql.script(&statement).await
    }
}
