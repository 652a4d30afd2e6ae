//! The list of a first start on tables that have no receipts. The marks alone say which rows are to be sent, so nothing
//! needs judging. Where an index gives the order, the list grows a slice at a time and can be sent meanwhile.
//!
//! The record stays in the phase `Creating` until the list is whole. If the process ends before that, the snapshot is
//! gone, and the next owner lists the rows that have no receipt and are not in the slot.

use std::time::{Duration, Instant};

use super::Setup;
use crate::{
    outbox::failure::Result,
    postgres::{
        audit::{Audit, Part, Scope, Slices},
        literal,
        outbox::Outbox,
        server::Server,
        sql::Sql,
        state::{record::Record, row_lists},
    },
};

pub struct FirstList {
    /// Keeps the slot's snapshot, which the replication connection gives up at its next command.
    _holder: Sql,
    snapshot: String,
    slices: Option<Slices>,
}

impl FirstList {
    /// `None` if the rows have to be judged. `snapshot` is that of the new slot.
    pub(super) async fn begin(setup: &Setup<'_>, outbox: &Outbox, snapshot: &str) -> Result<Option<Self>> {
        let query = "SELECT EXISTS (SELECT FROM outbox_cdc.receipts WHERE table_name = ANY($1))
                         OR EXISTS (SELECT FROM outbox_cdc.held_messages WHERE slot = $2)";
        let names: Vec<&str> = outbox.tables.iter().map(|table| &**table.name()).collect();
        if setup.sql.value(query, &[&names, &&**setup.slot]).await? {
            return Ok(None);
        }
        let slices = match &outbox.tables[..] {
            [table] if !table.is_matched => Slices::of(setup.sql, table).await?,
            _ => None,
        };
        let holder = setup.server.sql().await?;
        let begin = format!("BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT {}", literal(snapshot));
        holder.hold_open(&begin).await?;
        let snapshot = holder.value("SELECT pg_export_snapshot()", &[]).await?;
        Ok(Some(Self { _holder: holder, snapshot, slices }))
    }

    pub(super) fn is_sliced(&self) -> bool {
        self.slices.is_some()
    }

    /// Returns the number of rows. `grown` hears how many more can be read. It waits for nobody to read them, so the
    /// snapshot is held only for as long as the listing takes.
    pub async fn make(mut self, server: &Server, outbox: &Outbox, record: &Record, grown: impl Fn(u64)) -> Result<u64> {
        let sql = server.sql().await?;
        let slices = self.slices.take();
        let mut lister = Lister {
            server,
            sql: &sql,
            outbox,
            record,
            snapshot: &self.snapshot,
            prefers_index: slices.is_some(),
            length: 0,
        };
        let Some(mut slices) = slices else {
            grown(lister.append("true").await?.rows);
            return Ok(lister.length);
        };
        while let Some(condition) = slices.next(&sql).await? {
            let appended = lister.append(&condition).await?;
            slices.took(appended.reading_time);
            grown(appended.rows);
        }
        Ok(lister.length)
    }
}

struct Lister<'a> {
    server: &'a Server,
    sql: &'a Sql,
    outbox: &'a Outbox,
    record: &'a Record,
    snapshot: &'a str,
    prefers_index: bool,
    length: u64,
}

struct Appended {
    rows: u64,
    reading_time: Duration,
}

impl Lister<'_> {
    /// Lists the unsent rows that meet the condition.
    async fn append(&mut self, condition: &str) -> Result<Appended> {
        let Self { server, sql, outbox, record, prefers_index, length, .. } = *self;
        let parts = outbox.tables.iter().map(|table| {
            let (is_sent, is_failed) = (table.marks.is_sent(), table.marks.is_failed());
            let condition = format!("{condition} AND NOT {is_sent} AND NOT {is_failed} AND {}", table.in_shard());
            Part { table, condition, is_sent: "false".into() }
        });
        let snapshot = Some(self.snapshot.into());
        let scope = Scope { parts: parts.collect(), snapshot, with_order: true, prefers_index, ..Scope::default() };
        let started = Instant::now();
        let list = async |audit: &mut Audit<'_>| {
            let reading_time = started.elapsed();
            let listed = async {
                if length == 0 {
                    row_lists::clear(sql, &record.slot).await?;
                }
                let rows = audit.list(&audit.rows, &record.slot, length).await?;
                record.keep_owned(sql).await?;
                Ok(Appended { rows, reading_time })
            };
            sql.patiently("BEGIN", listed).await
        };
        let appended = Audit::run(server, sql, scope, list).await?;
        self.length += appended.rows;
        Ok(appended)
    }
}
