//! Work on the application's table, in statements so short that nobody waits long behind them.
//!
//! Even a reader's lock makes a migration wait, and every INSERT then queues behind the migration.

use std::time::{Duration, Instant};

use super::sql::Sql;
use crate::outbox::failure::{Failure, Result};

pub const TIME_LIMIT: Duration = Duration::from_millis(600);
/// The limit grows up to this only for a batch that cannot be made smaller.
const LAST_TIME_LIMIT: Duration = Duration::from_secs(600);
const PAUSE: Duration = Duration::from_millis(100);

/// Fits the size of a batch to the time limit.
pub struct Batches {
    size: usize,
    smallest: usize,
    largest: usize,
}

impl Batches {
    pub fn new(smallest: usize, first: usize, largest: usize) -> Self {
        Self { size: first, smallest, largest }
    }

    /// The next batch is no larger than this.
    pub fn limit_next(&mut self, size: usize) {
        self.size = size.clamp(self.smallest, self.size);
    }

    /// Runs `work` with a size, in a transaction of its own, again and again until it is done in time.
    pub async fn run<T>(&mut self, sql: &Sql, begin: &str, work: impl AsyncFn(usize) -> Result<T>) -> Result<T> {
        let mut limit = TIME_LIMIT;
        loop {
            let started = Instant::now();
            let failure = match sql.within(limit, begin, work(self.size)).await {
                Err(failure @ Failure::Contention(_)) => failure,
                done => {
                    if started.elapsed() < TIME_LIMIT / 5 {
                        self.size = (self.size * 2).min(self.largest);
                    }
                    return done;
                }
            };
            if self.size > self.smallest {
                self.size = (self.size / 4).max(self.smallest);
            } else if limit < LAST_TIME_LIMIT {
                limit = (limit * 2).min(LAST_TIME_LIMIT);
                if limit == TIME_LIMIT * 8 {
                    tracing::warn!("waiting for the outbox table, which may be locked: {failure}");
                }
            }
            tokio::time::sleep(PAUSE).await;
        }
    }
}

/// Each relation that stores rows of the tables `$1`, with its table's place in that array.
pub const LEAVES: &str = "
    WITH RECURSIVE leaves(place, oid) AS (
        SELECT place, oid FROM unnest($1) WITH ORDINALITY root(oid, place)
        UNION ALL
        SELECT place, inhrelid FROM leaves JOIN pg_inherits ON inhparent = leaves.oid)";

/// For each table, the number of blocks in it or in its largest partition.
pub async fn blocks(sql: &Sql, tables: Vec<u32>) -> Result<Vec<usize>> {
    let query = format!(
        "{LEAVES}
         SELECT coalesce(max(pg_relation_size(oid)), 0) / current_setting('block_size')::bigint
         FROM leaves GROUP BY place ORDER BY place"
    );
    let blocks = Batches::new(1, 1, 1).run(sql, "BEGIN", async |_| sql.values::<i64>(&query, &[&tables]).await).await?;
    Ok(blocks.into_iter().map(|blocks| blocks as usize).collect())
}

/// Runs `work` with conditions on the table `t` that together cover its first `blocks` blocks.
pub async fn over_blocks<T>(
    sql: &Sql,
    begin: &str,
    blocks: usize,
    work: impl AsyncFn(&str) -> Result<T>,
) -> Result<Vec<T>> {
    if blocks == 0 {
        return Ok(Vec::new());
    }
    // One statement does it where the table is small, or an index finds the rows.
    match sql.within(TIME_LIMIT, begin, work("true")).await {
        Err(Failure::Contention(_)) => {}
        done => return Ok(vec![done?]),
    }
    let begin = format!("{begin}; {BY_PLACE}");
    let mut batches = Batches::new(1, 1024, 1 << 20);
    let (mut first, mut results) = (0, Vec::new());
    while first < blocks {
        let work_on_range = async |size: usize| {
            let end = (first + size).min(blocks);
            Ok((end, work(&block_range(first, end)).await?))
        };
        let (end, result) = batches.run(sql, &begin, work_on_range).await?;
        first = end;
        results.push(result);
    }
    Ok(results)
}

/// Leaves the planner no way to find rows but by their places.
pub const BY_PLACE: &str =
    "SET LOCAL enable_seqscan = off; SET LOCAL enable_indexscan = off; SET LOCAL enable_bitmapscan = off";

pub fn block_range(first: usize, end: usize) -> String {
    format!("t.ctid >= '({first},0)' AND t.ctid < '({end},0)'")
}
