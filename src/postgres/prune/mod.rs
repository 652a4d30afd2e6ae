//! Deletes old rows that are settled: every slot that reads them has a receipt, or the table's marks call them sent.

mod partitions;
mod readers;

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

pub use self::readers::read_by;
use self::{partitions::Partition, readers::Readers};
use super::{
    audit::{Audit, Part, Scope},
    batches::{BY_PLACE, Batches, TIME_LIMIT},
    literal,
    outbox::Outbox,
    outbox_table::{self, OutboxTable},
    server::Server,
    sql::Sql,
};
use crate::outbox::{
    failure::{Failure, Result},
    role::Role,
};

/// Rows are deleted in groups of this many blocks, which hold about 5,000 rows of the usual size.
const BLOCKS_PER_GROUP: u32 = 400;
/// The application may be waiting for another row of the batch meanwhile.
const ROW_LOCK_WAIT: &str = "100ms";

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub before: Timestamp,
    /// Also rows that did not pass through the slot, and never will.
    pub include_unproven: bool,
    /// Detach expired partitions, and delete nothing.
    pub detach: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct Pruned {
    pub rows: u64,
    pub partitions: Vec<String>,
    /// Partitions that qualified, but whose lock could not be had quickly.
    pub busy_partitions: Vec<String>,
}

pub struct Plan<'a> {
    sql: &'a Sql,
    tables: Vec<&'a OutboxTable>,
    request: Request,
    /// The name of a table with the rows to delete, in numbered groups.
    groups: String,
    partitions: Vec<Partition>,
    /// A condition that fails once a slot has begun to list the rows that it is to send.
    none_is_starting: String,
    /// What [`Self::run`] would do.
    pub would: Pruned,
    /// Old rows that stay, because they are not settled.
    pub spared: u64,
    /// Why nothing may go for now.
    pub obstacles: Vec<String>,
}

/// That long ago by the database's clock, which is the one that dated the rows.
pub async fn ago(sql: &Sql, age: Duration) -> Result<Timestamp> {
    let now: std::time::SystemTime = sql.value("SELECT now()", &[]).await?;
    let then = now.checked_sub(age).and_then(|then| Timestamp::try_from(then).ok());
    Ok(then.map_or(Timestamp::UNIX_EPOCH, |then| then.max(Timestamp::UNIX_EPOCH)))
}

fn is_old(table: &OutboxTable, request: Request) -> Result<String> {
    Ok(format!("{} < {}::timestamptz", table.required(Role::CreatedAt)?, literal(&request.before.to_string())))
}

/// Fails if the request could never work.
pub async fn check(sql: &Sql, table: &OutboxTable, request: Request) -> Result<()> {
    is_old(table, request)?;
    if request.detach && partitions::expired(sql, table, request.before).await?.is_none() {
        let cause =
            format!("{} is not partitioned by creation time, so there is nothing to detach", table.table.qualified);
        return Err(Failure::operator(cause, "leave out the option to detach"));
    }
    Ok(())
}

/// Counts the old rows and the expired partitions, which takes no write.
pub async fn count_old(sql: &Sql, tables: &[&OutboxTable], request: Request) -> Result<u64> {
    let mut total = outbox_table::count(sql, tables, |table| is_old(table, request)).await?;
    for table in tables {
        total += partitions::expired(sql, table, request.before).await?.map_or(0, |expired| expired.whole.len() as u64);
    }
    Ok(total)
}

impl Plan<'_> {
    /// Makes the plan, and hands it to `then`.
    pub async fn make<T>(
        server: &Server,
        sql: &Sql,
        outbox: &Outbox,
        tables: &[&OutboxTable],
        request: Request,
        then: impl AsyncFnOnce(&Plan<'_>) -> Result<T>,
    ) -> Result<T> {
        let readers = Readers::find(sql, tables).await?;
        let mut scope = Scope { with_bucket: readers.has_shards(), ..Scope::default() };
        for table in tables {
            check(sql, table, request).await?;
            scope.parts.push(Part::new(table, is_old(table, request)?));
        }
        Audit::run(server, sql, scope, async |audit| {
            let spared = readers.spare(server, audit, outbox, request.include_unproven).await?;
            audit.release_snapshot();
            let mut plan = Plan {
                sql,
                tables: tables.to_vec(),
                request,
                groups: audit.next_table_name(),
                partitions: Vec::new(),
                none_is_starting: readers.none_is_starting(),
                would: Pruned::default(),
                spared: 0,
                obstacles: readers.obstacles.clone(),
            };
            plan.select(&audit.rows, &spared).await?;
            then(&plan).await
        })
        .await
    }

    /// `rows` has the old rows, and `spared` the places of those that must stay.
    async fn select(&mut self, rows: &str, spared: &str) -> Result<()> {
        let sql = self.sql;
        let (mut expired, mut by_row) = (Vec::new(), Vec::new());
        let mut plain: Vec<i32> = Vec::new();
        for (number, table) in (1..).zip(&self.tables) {
            match partitions::expired(sql, table, self.request.before).await? {
                None => plain.push(number),
                Some(found) => {
                    expired.extend(found.whole);
                    by_row.extend(found.default_leaves);
                }
            }
        }
        let groups = &self.groups;
        let selected = async {
            let mut whole = Vec::new();
            for mut partition in expired {
                // Even an empty partition stays while a slot's state is unknown.
                if self.obstacles.is_empty() && partition.qualifies(sql, rows, spared).await? {
                    whole.push(partition);
                } else {
                    by_row.extend(partition.leaves);
                }
            }
            // A partition that will expire whole is left to do so. The default partition never will.
            sql.script(&format!(
                "CREATE UNLOGGED TABLE {groups} (n bigint PRIMARY KEY, tbl int, leaf oid, oldest text, newest text,
                                                 places tid[], ids text[], writers xid[]);
                 ALTER TABLE {groups} ALTER places SET STORAGE EXTERNAL, ALTER ids SET STORAGE EXTERNAL"
            ))
            .await?;
            let statement = format!(
                "INSERT INTO {groups}
                 SELECT row_number() OVER (), tbl, leaf, min(created)::text, max(created)::text, array_agg(place),
                        array_agg(id), array_agg(writer)
                 FROM {rows} w WHERE NOT $3 AND (tbl = ANY($1) OR leaf = ANY($2))
                   AND NOT EXISTS (SELECT FROM {spared} s WHERE s.leaf = w.leaf AND s.place = w.place)
                 GROUP BY tbl, leaf, (place::text::point)[0]::bigint / {BLOCKS_PER_GROUP}"
            );
            sql.execute(&statement, &[&plain, &by_row, &self.request.detach]).await?;
            let query = format!(
                "SELECT (SELECT coalesce(sum(cardinality(places)), 0) FROM {groups}),
                        (SELECT count(*) FROM (SELECT DISTINCT leaf, place FROM {spared}) s)"
            );
            Ok((whole, sql.row(&query, &[]).await?))
        };
        let (whole, counts) = sql.patiently("BEGIN", selected).await?;
        self.would.rows = counts.try_get::<_, i64>(0)? as u64;
        self.would.partitions = whole.iter().map(|partition| partition.name.clone()).collect();
        self.spared = counts.try_get::<_, i64>(1)? as u64;
        self.partitions = whole;
        Ok(())
    }

    /// `deleted` hears the size of each batch.
    pub async fn run(&self, deleted: impl Fn(u64)) -> Result<Pruned> {
        let mut pruned = Pruned::default();
        let work = async {
            for partition in &self.partitions {
                match partition.remove(self.sql, self.request.detach, &self.none_is_starting).await {
                    Ok(true) => pruned.partitions.push(partition.name.clone()),
                    Ok(false) => {}
                    Err(Failure::Contention(_)) => pruned.busy_partitions.push(partition.name.clone()),
                    Err(failure) => return Err(failure),
                }
            }
            pruned.rows = self.delete_rows(deleted).await?;
            Ok(())
        };
        let remedy = "grant the role SELECT and DELETE on the table; partitions can be removed only by its owner";
        work.await.map_err(|failure| failure.if_denied(remedy))?;
        Ok(pruned)
    }

    /// Only the very version of a row that was judged is deleted. One that has been updated since, or that another
    /// session has locked, is left for next time.
    async fn delete_rows(&self, deleted: impl Fn(u64)) -> Result<u64> {
        let sql = self.sql;
        let next = format!(
            "SELECT n, tbl, leaf, oldest, newest, places::text[], ids, writers::text[] FROM {} WHERE n > $1 ORDER BY n LIMIT 1",
            self.groups
        );
        let begin = format!("BEGIN; SET LOCAL lock_timeout = '{ROW_LOCK_WAIT}'; {BY_PLACE}");
        let (mut after, mut total) = (0i64, 0);
        while let Some(group) = sql.optional_row(&next, &[&after]).await? {
            after = group.try_get(0)?;
            let table = self.tables[group.try_get::<_, i32>(1)? as usize - 1];
            let nearby = table.created_between("$5::timestamptz", "$6::timestamptz").unwrap_or_else(|| "true".into());
            let statement = format!(
                "DELETE FROM {} t USING unnest($1::tid[], $2, $3::xid[]) d(place, id, writer)
                 WHERE t.ctid = ANY($1::tid[]) AND t.tableoid = $4 AND {nearby} AND {}
                   AND t.ctid = d.place AND {} = d.id AND t.xmin = d.writer",
                table.table.qualified,
                self.none_is_starting,
                table.id_text()
            );
            let (leaf, oldest, newest): (u32, &str, &str) = (group.try_get(2)?, group.try_get(3)?, group.try_get(4)?);
            let columns: [Vec<&str>; 3] = [group.try_get(5)?, group.try_get(6)?, group.try_get(7)?];
            // A part that runs into a lock or out of time is halved, down to the one row that is to blame.
            let whole = 0..columns[0].len();
            let mut parts = vec![whole];
            while let Some(part) = parts.pop() {
                let [places, ids, writers] = columns.each_ref().map(|column| column[part.clone()].to_vec());
                let delete =
                    async { sql.execute(&statement, &[&places, &ids, &writers, &leaf, &oldest, &newest]).await };
                match sql.within(TIME_LIMIT, &begin, delete).await {
                    Ok(count) => {
                        total += count;
                        deleted(count);
                    }
                    Err(Failure::Contention(_)) if part.len() > 1 => {
                        wait_until_unlocked(sql, table).await?;
                        let middle = part.start + part.len() / 2;
                        parts.extend([middle..part.end, part.start..middle]);
                    }
                    Err(Failure::Contention(_)) => {}
                    Err(failure) => return Err(failure),
                }
            }
        }
        Ok(total)
    }
}

async fn wait_until_unlocked(sql: &Sql, table: &OutboxTable) -> Result<()> {
    let probe = format!("DELETE FROM {} WHERE false", table.table.qualified);
    Batches::new(1, 1, 1).run(sql, "BEGIN", async |_| sql.script(&probe).await).await
}
