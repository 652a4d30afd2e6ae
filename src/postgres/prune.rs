//! Deletes old rows that every slot on the table has delivered.

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use tokio_postgres::types::Type;

use super::{
    continuity, literal,
    outbox_table::OutboxTable,
    slot,
    sql::Sql,
    state::{
        held, proof,
        record::{Phase, Record},
    },
};
use crate::outbox::{
    definition::Definition,
    failure::{Failure, Result},
    role::Role,
};

const BATCH_ROWS: usize = 5_000;
/// While a request for the table's lock waits, the application's inserts queue behind it.
const LOCK_WAIT: &str = "200ms";
const LOCK_ATTEMPTS: u32 = 10;

#[derive(Clone, Copy, Debug)]
pub struct Scope {
    pub before: Timestamp,
    /// Also rows that the cursor has passed but the slot may not have carried.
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
    outbox: &'a OutboxTable,
    scope: Scope,
    is_old: String,
    may_go: String,
    /// Partitions whose whole range is old, with their oids. `None` unless the table is partitioned by time.
    expired: Option<Vec<(u32, String)>>,
    /// Why nothing may go for now.
    pub obstacles: Vec<String>,
}

impl<'a> Plan<'a> {
    pub async fn make(sql: &Sql, outbox: &'a OutboxTable, scope: Scope) -> Result<Self> {
        let before = format!("{}::timestamptz", literal(&scope.before.to_string()));
        let is_old = format!("{} < {before}", outbox.required(Role::CreatedAt)?);
        let (may_go, obstacles) = may_go(sql, outbox, scope).await?;
        let expired = expired_partitions(sql, outbox, &before).await?;
        if scope.detach && expired.is_none() {
            let cause = format!(
                "{} is not partitioned by creation time, so there is nothing to detach",
                outbox.table.qualified
            );
            return Err(Failure::operator(cause, "leave out the option to detach"));
        }
        Ok(Self { outbox, scope, is_old, may_go, expired, obstacles })
    }

    /// What [`Self::run`] would do, and how many old rows it would spare as not surely delivered.
    pub async fn preview(&self, sql: &Sql) -> Result<(Pruned, u64)> {
        let (mut would, mut whole) = (Pruned::default(), Vec::new());
        for (oid, name) in self.expired.iter().flatten() {
            if self.qualifies(sql, name).await? {
                would.partitions.push(name.clone());
                whole.push(*oid);
            }
        }
        let query = format!(
            "SELECT count(*) FILTER (WHERE may_go AND by_row), count(*) FILTER (WHERE NOT may_go)
             FROM (SELECT {} may_go, {} by_row FROM {} t WHERE {} AND t.tableoid <> ALL($1) OFFSET 0) old",
            self.may_go,
            self.goes_by_row(),
            self.outbox.table.qualified,
            self.is_old
        );
        let row = sql.query_one(&query, &[&whole]).await?;
        would.rows = row.try_get::<_, i64>(0)? as u64;
        Ok((would, row.try_get::<_, i64>(1)? as u64))
    }

    /// `deleted` hears the size of each batch.
    pub async fn run(&self, sql: &Sql, deleted: impl Fn(u64)) -> Result<Pruned> {
        let mut pruned = Pruned::default();
        let work = async {
            for (_, name) in self.expired.iter().flatten() {
                match self.remove_partition(sql, name).await? {
                    Some(true) => pruned.partitions.push(name.clone()),
                    Some(false) => {}
                    None => pruned.busy_partitions.push(name.clone()),
                }
            }
            pruned.rows = self.delete_rows(sql, deleted).await?;
            Ok::<_, Failure>(())
        };
        let remedy = format!(
            "grant SELECT and DELETE on {}; partitions can be removed only by its owner",
            self.outbox.table.qualified
        );
        work.await.map_err(|failure| failure.if_denied(remedy))?;
        Ok(pruned)
    }

    /// A partition that will expire whole is left to do so. The default partition never will.
    fn goes_by_row(&self) -> String {
        match &self.expired {
            _ if self.scope.detach => "false".into(),
            None => "true".into(),
            Some(expired) => format!(
                "t.tableoid IN (
                     SELECT relid
                     FROM unnest('{{{}}}'::oid[]
                                 || (SELECT partdefid FROM pg_partitioned_table WHERE partrelid = {})) top,
                          pg_partition_tree(nullif(top, 0)))",
                expired.iter().map(|(oid, _)| oid.to_string()).collect::<Vec<_>>().join(","),
                self.outbox.table.oid
            ),
        }
    }

    /// Even an empty partition stays while a slot's state is unknown.
    async fn qualifies(&self, sql: &Sql, partition: &str) -> Result<bool> {
        let query = format!("SELECT NOT EXISTS (SELECT FROM {partition} t WHERE NOT ({}))", self.may_go);
        Ok(self.obstacles.is_empty() && sql.query_one_scalar(&query, &[]).await?)
    }

    /// Whether it qualified and is gone. `None` if the locks could not be had.
    async fn remove_partition(&self, sql: &Sql, partition: &str) -> Result<Option<bool>> {
        let removal = if self.scope.detach {
            format!("ALTER TABLE {} DETACH PARTITION {partition}", self.outbox.table.qualified)
        } else {
            format!("DROP TABLE {partition}")
        };
        for _ in 0..LOCK_ATTEMPTS {
            // The long check stops writes to this partition only. The table is locked just for the removal.
            let begin = format!("BEGIN; SET LOCAL lock_timeout = '{LOCK_WAIT}'; LOCK {partition} IN SHARE MODE");
            let attempt = sql.atomically(&begin, async {
                let qualifies = self.qualifies(sql, partition).await?;
                if qualifies {
                    sql.batch_execute(&removal).await?;
                }
                Ok(qualifies)
            });
            match attempt.await {
                Err(Failure::Contention(_)) => tokio::time::sleep(Duration::from_millis(500)).await,
                done => return done.map(Some),
            }
        }
        Ok(None)
    }

    /// One pass finds the rows, so the cost is linear with or without an index. Each batch is a
    /// transaction of its own and checks its rows again.
    async fn delete_rows(&self, sql: &Sql, deleted: impl Fn(u64)) -> Result<u64> {
        let (table, condition) = (&self.outbox.table.qualified, format!("{} AND {}", self.is_old, self.may_go));
        let by_row = self.goes_by_row();
        sql.batch_execute(&format!(
            "DECLARE old CURSOR WITH HOLD FOR
             SELECT t.tableoid, t.ctid::text FROM {table} t WHERE {condition} AND {by_row}"
        ))
        .await?;
        let delete = format!("DELETE FROM {table} t WHERE t.tableoid = $1 AND t.ctid = ANY($2::tid[]) AND {condition}");
        // The planner takes a long list of addresses for random reads, and would rather scan for each batch.
        sql.batch_execute("SET enable_seqscan = off; SET random_page_cost = 1").await?;
        let mut total = 0;
        loop {
            let rows = sql.query_typed(&format!("FETCH {BATCH_ROWS} FROM old"), &[]).await?;
            let places =
                rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect::<Result<Vec<(u32, &str)>>>()?;
            for run in places.chunk_by(|one, other| one.0 == other.0) {
                let addresses: Vec<&str> = run.iter().map(|(_, address)| *address).collect();
                let count =
                    sql.execute_typed(&delete, &[(&run[0].0, Type::OID), (&addresses, Type::TEXT_ARRAY)]).await?;
                total += count;
                deleted(count);
            }
            if rows.len() < BATCH_ROWS {
                sql.batch_execute("CLOSE old; RESET enable_seqscan; RESET random_page_cost").await?;
                return Ok(total);
            }
        }
    }
}

/// That long ago by the database's clock, which is the one that dated the rows.
pub async fn ago(sql: &Sql, age: Duration) -> Result<Timestamp> {
    let now: std::time::SystemTime = sql.query_one_scalar("SELECT now()", &[]).await?;
    let then = now.checked_sub(age).and_then(|then| Timestamp::try_from(then).ok());
    Ok(then.map_or(Timestamp::UNIX_EPOCH, |then| then.max(Timestamp::UNIX_EPOCH)))
}

/// The condition under which every slot on the table is done with a row, and what makes it `false`.
async fn may_go(sql: &Sql, outbox: &OutboxTable, scope: Scope) -> Result<(String, Vec<String>)> {
    let records = Record::on_table(sql, &outbox.table).await?;
    let system_id = continuity::system_id(sql).await?;
    let unrecorded = slot::namesakes_reading(sql, outbox.table.oid).await?.into_iter();
    let unrecorded = unrecorded.filter(|name| records.iter().all(|record| *record.slot != **name));
    let mut obstacles: Vec<String> = unrecorded
        .map(|name| format!("the slot {name} reads the table, and no relay has recorded its progress"))
        .collect();
    let (mut conditions, mut shards) = (vec![format!("NOT {}", outbox.has_status("failed"))], vec!["false".to_owned()]);
    for record in &records {
        if record.identity.system_id != system_id || record.identity.table_oid != outbox.table.oid {
            obstacles.push(format!("the horizon of the slot {} is from another cluster or table", record.slot));
        } else if record.phase != Phase::Streaming {
            obstacles.push(format!("the slot {} owes a backfill", record.slot));
        } else {
            let view = OutboxTable::open(
                sql,
                Definition { table: outbox.table.qualified.clone(), ..record.definition.clone() },
            )
            .await?;
            let is_done =
                if scope.include_unproven { proof::is_behind(record) } else { proof::is_proven(record, &view) };
            let is_held = held::holds_row(&record.slot, &view, "closed_at IS NULL");
            conditions.push(
                view.row_filter
                    .as_ref()
                    .map_or_else(|| is_done.clone(), |shard| format!("(NOT ({shard}) OR {is_done})")),
            );
            conditions.push(format!("NOT {is_held}"));
            shards.push(view.in_shard().to_owned());
        }
    }
    // Asked anew in every statement, because a reset or a new slot can come to owe old rows during a long prune.
    conditions.extend((!records.is_empty()).then(|| Record::none_is_starting(outbox.table.oid)));
    conditions.push(if obstacles.is_empty() { format!("({})", shards.join(" OR ")) } else { "false".into() });
    Ok((conditions.join(" AND "), obstacles))
}

async fn expired_partitions(sql: &Sql, outbox: &OutboxTable, before: &str) -> Result<Option<Vec<(u32, String)>>> {
    let by_time = "
        SELECT EXISTS (SELECT FROM pg_partitioned_table
                       JOIN pg_attribute ON attrelid = partrelid AND attnum = partattrs[0]
                       WHERE partrelid = $1 AND partstrat = 'r' AND partnatts = 1 AND attname = $2)";
    let created = &outbox.mapping.require(Role::CreatedAt)?.name;
    if !sql.query_one_scalar::<bool, _>(by_time, &[&outbox.table.oid, created]).await? {
        return Ok(None);
    }
    let query = format!(
        "SELECT oid, name FROM (
             SELECT c.oid, format('%s.%I', relnamespace::regnamespace, relname) name,
                    substring(pg_get_expr(relpartbound, c.oid) FROM 'TO [(]''(.*)''[)]$')::timestamptz upper
             FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid WHERE inhparent = $1 OFFSET 0) bounds
         WHERE upper <= {before} ORDER BY upper"
    );
    let rows = sql.query(&query, &[&outbox.table.oid]).await?;
    rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect::<Result<_>>().map(Some)
}
