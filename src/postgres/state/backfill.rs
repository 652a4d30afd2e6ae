//! The rows that a new slot owes from the table.
//!
//! They are listed by id when the slot is made, in its snapshot. Any later test by time or transaction
//! id would miss a row that has been updated since.

use tokio_postgres::types::Type;

use super::{
    held::{self, Held},
    proof,
    record::{Record, Start},
};
use crate::{
    outbox::{failure::Result, role::Role},
    postgres::{
        literal,
        name::SlotName,
        outbox_table::OutboxTable,
        scan::{SORT_MEMORY, Scan, Selection},
        server::Server,
        sql::Sql,
    },
};

const IDS_PER_ROW: u32 = 10_000;

/// The condition on `t` for the rows that a slot made now would owe.
pub fn owed_rows(record: Option<&Record>, outbox: &OutboxTable, start: Start) -> Result<String> {
    let wanted = match start {
        Start::Now => return Ok("false".into()),
        Start::Since(time) => {
            format!("{} >= {}::timestamptz", outbox.required(Role::CreatedAt)?, literal(&time.to_string()))
        }
        Start::Table => {
            let is_marked = format!("({} OR {})", outbox.has_status("published"), outbox.has_status("failed"));
            match record.filter(|record| record.horizon.below > 0) {
                None => format!("NOT {is_marked}"),
                // Beyond the horizon a mark proves nothing: the relay of another slot may have set it.
                Some(record) => format!(
                    "NOT ({} OR ({} AND {is_marked}))",
                    proof::is_proven(record, outbox),
                    proof::is_behind(record)
                ),
            }
        }
    };
    let is_held =
        record.map_or_else(|| "false".into(), |record| held::holds_row(&record.slot, outbox, "state <> 'released'"));
    Ok(format!("{wanted} AND {} AND NOT {is_held}", outbox.in_shard()))
}

/// Replaces the list, and returns its length.
pub async fn list(sql: &Sql, record: &Record, outbox: &OutboxTable, start: Start) -> Result<u64> {
    clear(sql, &record.slot).await?;
    Held { sql, slot: &record.slot }.forget_closed().await?;
    let (id, table, owed, order) =
        (outbox.id_text(), &outbox.table.qualified, owed_rows(Some(record), outbox, start)?, outbox.order());
    let statement = format!(
        "WITH sorted AS (SELECT {id} id FROM {table} t WHERE {owed} ORDER BY {order}),
              listed AS (INSERT INTO outbox_cdc.backfill SELECT $1, min(n), array_agg(id ORDER BY n)
                         FROM (SELECT id, row_number() OVER () n FROM sorted) numbered
                         GROUP BY n / {IDS_PER_ROW} RETURNING cardinality(ids) size)
         SELECT coalesce(sum(size), 0) FROM listed"
    );
    sql.batch_execute(SORT_MEMORY).await?;
    Ok(sql.query_one_scalar::<i64, _>(&statement, &[&&*record.slot]).await? as u64)
}

/// The listed rows after the first `done`, each numbered by its place in the list.
pub async fn scan(server: &Server, slot: &SlotName, outbox: &OutboxTable, done: u64) -> Result<Scan> {
    let rest = format!(
        "JOIN (SELECT id, min(first + place - 1) n
               FROM outbox_cdc.backfill, unnest(ids) WITH ORDINALITY listed(id, place)
               WHERE slot = {} AND first + place - 1 > {done} GROUP BY id) owed ON owed.id = {}
         ORDER BY owed.n",
        literal(slot),
        outbox.id_text()
    );
    Scan::open(server, outbox, Selection { number: "owed.n", rest: &rest, replay: None }).await
}

/// When the next row to be sent was created.
pub async fn next_created(
    sql: &Sql,
    slot: &SlotName,
    outbox: &OutboxTable,
    done: u64,
) -> Result<Option<jiff::Timestamp>> {
    let Some(created) = outbox.column(Role::CreatedAt) else { return Ok(None) };
    let next = "
        (SELECT ids[$2 - first + 2:$2 - first + 2] FROM outbox_cdc.backfill
         WHERE slot = $1 AND first <= $2::bigint + 1 ORDER BY first DESC LIMIT 1)::text[]";
    let query = format!(
        "SELECT min({created})::timestamptz FROM {} t WHERE isfinite({created}) AND {}",
        outbox.table.qualified,
        outbox.is_among(Role::Id, next)?
    );
    let row = sql.query_typed_one(&query, &[(&&**slot, Type::TEXT), (&(done as i64), Type::INT8)]).await?;
    Ok(row.try_get::<_, Option<std::time::SystemTime>>(0)?.and_then(|time| time.try_into().ok()))
}

pub async fn clear(sql: &Sql, slot: &SlotName) -> Result<()> {
    sql.execute("DELETE FROM outbox_cdc.backfill WHERE slot = $1", &[&&**slot]).await?;
    Ok(())
}
