//! The tables that a slot is known to read.

use super::{Access, record::Record};
use crate::{
    outbox::{failure::Result, lsn::Lsn},
    postgres::{coverage::Coverage, name::SlotName, outbox_table::OutboxTable, parameter::array_literal, sql::Sql},
};

/// sql/state/2.sql says what each field is.
#[derive(Clone, Debug, PartialEq)]
pub struct KnownTable {
    pub name: String,
    pub relation: u32,
    pub carriers: Vec<String>,
    pub files: Vec<u32>,
    pub trusts_marks: bool,
    pub complete_at: Lsn,
}

impl KnownTable {
    pub fn new(outbox: &OutboxTable, coverage: &Coverage) -> Self {
        Self {
            name: outbox.name().to_string(),
            relation: outbox.table.oid,
            carriers: coverage.carriers.clone(),
            files: coverage.files(),
            trusts_marks: outbox.marks.is_trusted,
            complete_at: outbox.complete_at,
        }
    }
}

/// Sorted by name.
pub async fn load(sql: &Sql, slot: &SlotName) -> Result<Vec<KnownTable>> {
    if !matches!(super::access(sql).await?, Access::Version(2..)) {
        return Ok(Vec::new());
    }
    let query =
        "SELECT name, relation, carriers, files, trusts_marks, complete_at FROM outbox_cdc.tables WHERE slot = $1";
    let mut known = Vec::new();
    for row in sql.rows(query, &[&&**slot]).await? {
        known.push(KnownTable {
            name: row.try_get(0)?,
            relation: row.try_get(1)?,
            carriers: row.try_get(2)?,
            files: row.try_get(3)?,
            trusts_marks: row.try_get(4)?,
            complete_at: row.try_get(5)?,
        });
    }
    known.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(known)
}

/// The same, for a record that release 0.1.0 may have written.
pub async fn of(sql: &Sql, record: Option<&Record>) -> Result<Vec<KnownTable>> {
    match record {
        None => Ok(Vec::new()),
        Some(record) if record.legacy.is_some() => Ok(vec![of_legacy(record)]),
        Some(record) => load(sql, &record.slot).await,
    }
}

/// Release 0.1.0 kept the publication's version, the table's oid and the table's carriers in one string.
pub fn of_legacy(record: &Record) -> KnownTable {
    let mut carriers: Vec<String> = record.identity.publication.split(' ').skip(2).map(String::from).collect();
    if carriers.is_empty() {
        carriers.push("all".into());
    }
    let (name, relation) = (record.definition.table.clone(), record.identity.table_oid);
    KnownTable { name, relation, carriers, files: Vec::new(), trusts_marks: false, complete_at: Lsn(0) }
}

pub fn find<'a>(known: &'a [KnownTable], name: &str) -> Option<&'a KnownTable> {
    Some(&known[known.binary_search_by(|table| table.name.as_str().cmp(name)).ok()?])
}

pub async fn save(sql: &Sql, slot: &SlotName, tables: &[KnownTable]) -> Result<()> {
    if tables.is_empty() {
        return Ok(());
    }
    let statement = "
        INSERT INTO outbox_cdc.tables (slot, name, relation, carriers, files, trusts_marks, complete_at)
        SELECT $1, name, relation, carriers::text[], files::oid[], trusts_marks, complete_at::pg_lsn
        FROM unnest($2, $3, $4, $5, $6, $7) t(name, relation, carriers, files, trusts_marks, complete_at)
        ON CONFLICT (slot, name) DO UPDATE SET (relation, carriers, files, trusts_marks, complete_at)
            = (excluded.relation, excluded.carriers, excluded.files, excluded.trusts_marks, excluded.complete_at)";
    let names: Vec<&str> = tables.iter().map(|table| table.name.as_str()).collect();
    let relations: Vec<u32> = tables.iter().map(|table| table.relation).collect();
    let carriers: Vec<String> =
        tables.iter().map(|table| array_literal(table.carriers.iter().map(String::as_str))).collect();
    let files: Vec<String> =
        tables.iter().map(|table| format!("{:?}", table.files).replace('[', "{").replace(']', "}")).collect();
    let trusted: Vec<bool> = tables.iter().map(|table| table.trusts_marks).collect();
    let positions: Vec<String> = tables.iter().map(|table| table.complete_at.to_string()).collect();
    sql.execute(statement, &[&&**slot, &names, &relations, &carriers, &files, &trusted, &positions]).await?;
    Ok(())
}

pub async fn save_carriers(sql: &Sql, slot: &SlotName, table: &KnownTable) -> Result<()> {
    let statement = "UPDATE outbox_cdc.tables SET carriers = $3 WHERE slot = $1 AND name = $2";
    sql.execute(statement, &[&&**slot, &table.name, &table.carriers]).await.map(drop)
}

pub async fn save_files(sql: &Sql, slot: &SlotName, name: &str, files: &Vec<u32>) -> Result<()> {
    let statement = "UPDATE outbox_cdc.tables SET files = $3 WHERE slot = $1 AND name = $2";
    sql.execute(statement, &[&&**slot, &name, files]).await.map(drop)
}

/// Forgets all tables but these. Their receipts stay for as long as a table of that name exists.
pub async fn keep_only(sql: &Sql, slot: &SlotName, names: Vec<&str>) -> Result<()> {
    let statement = "DELETE FROM outbox_cdc.tables WHERE slot = $1 AND name NOT IN (SELECT unnest($2))";
    sql.execute(statement, &[&&**slot, &names]).await?;
    Ok(())
}

/// Takes everything that the slot has under the table's old name to its new one.
pub async fn rename(sql: &Sql, slot: &SlotName, old: &str, new: &str) -> Result<()> {
    sql.execute("DELETE FROM outbox_cdc.tables WHERE slot = $1 AND name = $2", &[&&**slot, &new]).await?;
    for statement in [
        "UPDATE outbox_cdc.tables SET name = $3 WHERE slot = $1 AND name = $2",
        "UPDATE outbox_cdc.receipts SET table_name = $3 WHERE slot = $1 AND table_name = $2",
        "UPDATE outbox_cdc.held_messages SET table_name = $3 WHERE slot = $1 AND table_name = $2",
        "UPDATE outbox_cdc.unmarked SET table_name = $3 WHERE slot = $1 AND table_name = $2",
        "UPDATE outbox_cdc.row_lists SET table_name = $3 WHERE list = $1 AND table_name = $2",
    ] {
        sql.execute(statement, &[&&**slot, &old, &new]).await?;
    }
    Ok(())
}
