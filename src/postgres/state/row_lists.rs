//! The rows that a backfill or a replay is to send.
//!
//! They are listed by id once. Any later test by time or transaction id would miss a row that has been updated since.

use std::time::SystemTime;

use crate::{
    outbox::failure::Result,
    postgres::{
        batches::Batches,
        outbox_table::{OutboxTable, rendered_bytes},
        sql::Sql,
    },
};

/// How far a list has got that is read while it is made.
#[derive(Clone, Copy, Debug, Default)]
pub struct Length {
    pub rows: u64,
    pub is_final: bool,
}

/// Consecutive rows of one table.
pub struct Page {
    pub table: String,
    /// The number of the first row. A list counts from 1.
    pub first: u64,
    /// Bytes that are not UTF-8, which a SQL_ASCII database may hold, have become U+FFFD.
    pub ids: Vec<String>,
    /// Each row's `ctid` when it was listed. Empty if that is not known.
    pub places: Vec<String>,
    /// The earliest and the latest creation time.
    pub created: Option<(String, String)>,
}

/// The listed rows after the first `done`, as far as they are stored together.
pub async fn page(sql: &Sql, list: &str, done: u64) -> Result<Option<Page>> {
    let query = format!(
        "SELECT table_name, ARRAY(SELECT {} FROM unnest(ids[$2 - first + 2:]) id),
                coalesce(places[$2 - first + 2:]::text[], '{{}}'), oldest::text, newest::text
         FROM (SELECT * FROM outbox_cdc.row_lists WHERE list = $1 AND first <= $2 + 1 ORDER BY first DESC LIMIT 1) page",
        rendered_bytes("id")
    );
    let Some(row) = sql.optional_row(&query, &[&list, &(done as i64)]).await? else { return Ok(None) };
    let ids: Vec<&[u8]> = row.try_get(1)?;
    let page = Page {
        table: row.try_get(0)?,
        first: done + 1,
        ids: ids.into_iter().map(|id| String::from_utf8_lossy(id).into_owned()).collect(),
        places: row.try_get(2)?,
        created: row.try_get::<_, Option<String>>(3)?.zip(row.try_get(4)?),
    };
    Ok(Some(page).filter(|page| !page.ids.is_empty()))
}

/// Whether the table has each of its listed rows after the first `done`.
pub async fn are_present(sql: &Sql, list: &str, mut done: u64, table: &OutboxTable) -> Result<bool> {
    let mut batches = Batches::new(1, 1_000, 2_000);
    while let Some(page) = page(sql, list, done).await? {
        done += page.ids.len() as u64;
        if page.table != **table.name() {
            continue;
        }
        let ids: Vec<&str> = page.ids.iter().map(String::as_str).collect();
        let present = table.present(sql, &mut batches, &ids).await?;
        if !ids.iter().all(|id| present.contains(*id)) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// How many rows come after the first `done`, in the given tables or in all, and about when the oldest was created.
pub async fn remaining(
    sql: &Sql,
    list: &str,
    done: u64,
    tables: &Option<Vec<&str>>,
) -> Result<(u64, Option<jiff::Timestamp>)> {
    let query = "
        SELECT coalesce(sum(next - greatest(first, $2 + 1)), 0)::bigint, min(oldest) FILTER (WHERE isfinite(oldest))
        FROM (SELECT *, coalesce(lead(first) OVER (ORDER BY first), first + cardinality(ids)) AS next
              FROM outbox_cdc.row_lists WHERE list = $1) pages
        WHERE next > $2 + 1 AND ($3 IS NULL OR table_name = ANY($3))";
    let row = sql.row(query, &[&list, &(done as i64), tables]).await?;
    let oldest = row.try_get::<_, Option<SystemTime>>(1)?.and_then(|time| time.try_into().ok());
    Ok((row.try_get::<_, i64>(0)? as u64, oldest))
}

pub async fn clear(sql: &Sql, list: &str) -> Result<()> {
    sql.execute("DELETE FROM outbox_cdc.row_lists WHERE list = $1", &[&list]).await?;
    Ok(())
}
