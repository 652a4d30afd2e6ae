//! Drops or detaches partitions whose whole range is old and settled.

use std::time::Duration;

use jiff::Timestamp;

use crate::{
    outbox::{
        failure::{Failure, Report, Result},
        role::Role,
    },
    postgres::{
        batches::{self, BY_PLACE, LEAVES, TIME_LIMIT},
        outbox_table::OutboxTable,
        sql::Sql,
    },
};

/// While a request for the table's lock waits, the application's inserts queue behind it.
const LOCK_WAIT: &str = "200ms";
const LOCK_ATTEMPTS: u32 = 10;
const BLOCKS_PER_COUNT: usize = 2_000;

pub struct Partition {
    oid: u32,
    pub name: String,
    parent: String,
    pub leaves: Vec<u32>,
    /// The number of rows that were judged, and the sum of their `xmin`. Any write since changes one of them.
    judged: (i64, i64),
}

pub struct Expired {
    pub whole: Vec<Partition>,
    pub default_leaves: Vec<u32>,
}

/// `None` unless the table is partitioned by creation time.
pub async fn expired(sql: &Sql, outbox: &OutboxTable, before: Timestamp) -> Result<Option<Expired>> {
    if !outbox.table.is_partitioned {
        return Ok(None);
    }
    let by_time = "SELECT partdefid FROM pg_partitioned_table
                   JOIN pg_attribute ON attrelid = partrelid AND attnum = partattrs[0]
                   WHERE partrelid = $1 AND partstrat = 'r' AND partnatts = 1 AND attname = $2";
    let created = &outbox.mapping.require(Role::CreatedAt)?.name;
    let Some(default) = sql.values::<u32>(by_time, &[&outbox.table.oid, created]).await?.pop() else { return Ok(None) };
    // A bound names no column, so it can be printed without the lock that naming the relation would take.
    let query = "
        SELECT oid, name FROM (
            SELECT c.oid, format('%s.%I', relnamespace::regnamespace, relname) AS name,
                   substring(pg_get_expr(relpartbound, 0) FROM 'TO [(]''(.*)''[)]$')::timestamptz upper
            FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid WHERE inhparent = $1 OFFSET 0) bounds
        WHERE upper <= $2::timestamptz ORDER BY upper";
    let mut whole = Vec::new();
    for row in sql.rows(query, &[&outbox.table.oid, &before.to_string()]).await? {
        let (oid, parent) = (row.try_get(0)?, outbox.table.qualified.clone());
        whole.push(Partition { oid, name: row.try_get(1)?, parent, leaves: leaves(sql, oid).await?, judged: (0, 0) });
    }
    Ok(Some(Expired { whole, default_leaves: leaves(sql, default).await? }))
}

async fn leaves(sql: &Sql, oid: u32) -> Result<Vec<u32>> {
    sql.values(&format!("{LEAVES} SELECT oid FROM leaves"), &[&vec![oid]]).await
}

impl Partition {
    /// Whether none of its rows among `rows` is `spared`.
    pub async fn qualifies(&mut self, sql: &Sql, rows: &str, spared: &str) -> Result<bool> {
        let query = format!(
            "SELECT count(*), coalesce(sum(writer::text::bigint), 0)::bigint,
                    NOT EXISTS (SELECT FROM {spared} WHERE leaf = ANY($1))
             FROM {rows} WHERE leaf = ANY($1)"
        );
        let row = sql.row(&query, &[&self.leaves]).await?;
        self.judged = (row.try_get(0)?, row.try_get(1)?);
        Ok(row.try_get(2)?)
    }

    /// Returns whether it is gone by this call. A contention means that its locks could not be had.
    pub async fn remove(&self, sql: &Sql, detach: bool, condition: &str) -> Result<bool> {
        let mut attempts = 0;
        loop {
            attempts += 1;
            match self.try_to_remove(sql, detach, condition).await {
                Err(Failure::Contention(_)) if attempts < LOCK_ATTEMPTS => {
                    tokio::time::sleep(Duration::from_millis(500)).await
                }
                // Another relay or command may have removed it first.
                Err(failure) if !failure.is_transient() && !self.is_attached(sql).await? => return Ok(false),
                done => return done,
            }
        }
    }

    async fn is_attached(&self, sql: &Sql) -> Result<bool> {
        sql.value("SELECT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = $1)", &[&self.oid]).await
    }

    /// The long count stops writes to this partition only, and gives way as soon as anyone waits for it. The table is
    /// locked just for the removal.
    async fn try_to_remove(&self, sql: &Sql, detach: bool, condition: &str) -> Result<bool> {
        let Self { name, parent, .. } = self;
        let blocks = batches::blocks(sql, vec![self.oid]).await?.pop().unwrap_or_default();
        let begin = format!("BEGIN; SET LOCAL lock_timeout = '{LOCK_WAIT}'; {BY_PLACE}; LOCK {name} IN SHARE MODE");
        let removed = async {
            let mut found = (0, 0);
            for first in (0..=blocks).step_by(BLOCKS_PER_COUNT) {
                // The last range is open, for blocks that were added before the lock was had.
                let end =
                    if first + BLOCKS_PER_COUNT > blocks { u32::MAX as usize - 1 } else { first + BLOCKS_PER_COUNT };
                let query = format!(
                    "SELECT count(*), coalesce(sum(t.xmin::text::bigint), 0)::bigint,
                            EXISTS (SELECT FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid)))
                     FROM {name} t WHERE {}",
                    batches::block_range(first, end)
                );
                let row = sql.row(&query, &[]).await?;
                if row.try_get(2)? {
                    return Err(Failure::Contention(Report::without_remedy(
                        "another session is waiting for the partition",
                    )));
                }
                found.0 += row.try_get::<_, i64>(0)?;
                found.1 += row.try_get::<_, i64>(1)?;
            }
            let is_same = format!("SELECT {condition} AND to_regclass($1) = $2");
            if found != self.judged || !sql.value::<bool>(&is_same, &[name, &self.oid]).await? {
                return Ok(false);
            }
            let removal = if detach {
                format!("ALTER TABLE {parent} DETACH PARTITION {name}")
            } else {
                format!("DROP TABLE {name}")
            };
            sql.script(&removal).await?;
            Ok(true)
        };
        sql.within(TIME_LIMIT, &begin, removed).await
    }
}
