//! Compares the table's rows with the receipts. `verify`, `prune`, a backfill and a replay all start here.
//!
//! ```text
//!   table ──survey──▶ rows ──judge──▶ verdicts ──▶ counts, a list to send, receipts, rows to delete
//!           short statements,   long statements, which lock nothing of the application's
//!           one snapshot
//! ```
//!
//! `rows` and `verdicts` are unlogged tables in the `outbox_cdc` schema, so the client's memory stays flat.

mod listing;
mod slices;
mod survey;
mod verdicts;
mod work;

use self::work::Work;
pub use self::{
    listing::order_by,
    slices::Slices,
    survey::{Part, Scope},
    verdicts::{Judged, Pending, State, Verdicts},
    work::drop_leftovers,
};
use super::{literal, outbox_table::OutboxTable, parameter::array_literal, server::Server, sql::Sql};
use crate::outbox::failure::Result;

/// The rows of one moment, copied without their payloads.
pub struct Audit<'a> {
    pub sql: &'a Sql,
    /// A row's `tbl` is its table's place here, counted from 1.
    pub tables: Vec<&'a OutboxTable>,
    /// The name of the copy. `survey` has its columns.
    pub rows: String,
    pub total: u64,
    work: Work,
    /// Holds the snapshot, and keeps receipts from being removed together with rows that were deleted since.
    holder: Option<Sql>,
}

impl<'a> Audit<'a> {
    /// Surveys the rows, hands them to `then`, and cleans up.
    pub async fn run<T>(
        server: &Server,
        sql: &'a Sql,
        scope: Scope<'a>,
        then: impl AsyncFnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut work = Work::new(sql).await?;
        let tables = scope.parts.iter().map(|part| part.table).collect();
        let mut audit = Self { sql, tables, rows: work.next_name(), total: 0, work, holder: None };
        let audited = async {
            let (total, holder) = survey::run(server, sql, &scope, &audit.rows).await?;
            audit.total = total;
            audit.holder = Some(holder);
            then(&mut audit).await
        };
        let result = audited.await;
        let dropped = audit.work.drop_all(sql).await;
        let value = result?;
        dropped?;
        Ok(value)
    }

    /// Lets go of the snapshot, which holds back vacuum. Call it before anything that may take long.
    pub fn release_snapshot(&mut self) {
        self.holder = None;
    }

    pub fn next_table_name(&mut self) -> String {
        self.work.next_name()
    }

    /// The tables' names, as an SQL array.
    pub fn names(&self) -> String {
        format!("{}::text[]", literal(&array_literal(self.tables.iter().map(|table| &**table.name()))))
    }
}
