//! Reads rows of the table as messages, for a backfill or a replay.

use std::pin::Pin;

use futures_util::TryStreamExt;
use tokio_postgres::{SimpleQueryMessage, SimpleQueryStream};

use super::{identifier, outbox_table::OutboxTable, server::Server, sql::Sql};
use crate::outbox::{
    failure::Result,
    message::Message,
    role::Role,
    row::{Layout, Origin},
};

/// Sorting the rows is most of a scan's cost.
pub const SORT_MEMORY: &str = "SET work_mem = '64MB'";

/// One query on a connection of its own, read only as fast as its rows are taken.
pub struct Scan {
    rows: Pin<Box<SimpleQueryStream>>,
    layout: Layout,
    replay: Option<String>,
    _sql: Sql,
}

pub struct Selection<'a> {
    /// Gives each message its `sequence`.
    pub number: &'a str,
    /// What follows `FROM table t`.
    pub rest: &'a str,
    pub replay: Option<String>,
}

impl Scan {
    pub async fn open(server: &Server, outbox: &OutboxTable, selection: Selection<'_>) -> Result<Self> {
        let columns = outbox.table.columns.iter().filter(|column| outbox.mapping.reads(&column.name));
        let layout = Layout::new(&outbox.mapping, columns.cloned().collect())?;
        let names: Vec<String> =
            layout.columns().iter().map(|column| format!("t.{}", identifier(&column.name))).collect();
        let created = outbox.column(Role::CreatedAt).map_or_else(
            || "now()".into(),
            |time| format!("CASE WHEN isfinite({time}) THEN {time}::timestamptz ELSE now() END"),
        );
        let sql = server.sql().await?;
        // The planner has no statistics for a backfill's list of ids, and a nested loop would be quadratic.
        sql.batch_execute(&format!("{SORT_MEMORY}; SET enable_nestloop = off")).await?;
        // The simple protocol renders each value with its type's output function, as pgoutput does.
        let query = format!(
            "SELECT {}, (date_part('epoch', {created}) * 1e6)::bigint, {} FROM {} t {}",
            names.join(", "),
            selection.number,
            outbox.table.qualified,
            selection.rest
        );
        let rows = Box::pin(sql.simple_query_raw(&query).await?);
        Ok(Self { rows, layout, replay: selection.replay, _sql: sql })
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Result<Option<Message>> {
        while let Some(reply) = self.rows.try_next().await? {
            let SimpleQueryMessage::Row(row) = reply else { continue };
            let width = self.layout.columns().len();
            let values =
                (0..width).map(|index| Ok(row.try_get(index)?.map(str::as_bytes))).collect::<Result<Vec<_>>>()?;
            let timestamp = row.try_get(width)?.and_then(|micros| micros.parse().ok()).unwrap_or_default();
            let sequence = row.try_get(width + 1)?.and_then(|number| number.parse().ok()).unwrap_or_default();
            let origin = Origin { timestamp, replay: self.replay.as_deref(), ..Origin::default() };
            return Ok(Some(Message { sequence, ..self.layout.message(&values, origin) }));
        }
        Ok(None)
    }
}
