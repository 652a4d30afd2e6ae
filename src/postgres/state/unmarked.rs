//! Marks delivered rows as sent. A row that another session has locked is noted and marked later, so that it holds
//! up neither the slot nor a server process.

use std::{
    collections::{BTreeMap, HashSet},
    time::Instant,
};

use super::record::Blocker;
use crate::{
    outbox::{
        failure::{Failure, Result},
        receipt::RowKey,
        role::Role,
    },
    postgres::{
        batches::{self, TIME_LIMIT},
        name::SlotName,
        outbox::Outbox,
        outbox_table::OutboxTable,
        sql::Sql,
    },
};

const BATCH_ROWS: usize = 4_000;
/// While this waits for one row, the application may be waiting for another that it has locked already.
const BEGIN: &str = "BEGIN; SET LOCAL lock_timeout = '100ms'";
/// By then the whole table is probably locked, and each further try would wait as long.
const MAX_FRUITLESS_TRIES: u32 = 10;
/// A row that an update moves behind one pass over the table is found by the next.
const PASSES: u32 = 2;

pub struct Marker<'a> {
    pub sql: &'a Sql,
    pub slot: &'a SlotName,
    pub outbox: &'a Outbox,
    /// `Record::is_owned`, so that a relay that was frozen marks nothing over its successor.
    pub is_owned: String,
}

impl Marker<'_> {
    pub async fn mark<'a>(&self, rows: impl Iterator<Item = &'a RowKey>) -> Result<()> {
        let mut by_table: BTreeMap<&str, Vec<&RowKey>> = BTreeMap::new();
        for row in rows {
            by_table.entry(&row.table).or_default().push(row);
        }
        for (name, rows) in by_table {
            let Some(table) = self.outbox.table(name) else { continue };
            for batch in rows.chunks(BATCH_ROWS) {
                let ids: Vec<String> = batch.iter().map(|row| row.id.to_string()).collect();
                let mut created: Vec<&str> = batch.iter().filter_map(|row| row.created.as_deref()).collect();
                created.dedup();
                let marked = match self.mark_all(table, &ids, created).await {
                    Ok(()) => continue,
                    Err(Failure::Contention(_)) => self.mark_unlocked(table, &ids).await,
                    Err(failure) => Err(failure),
                };
                let left = match marked {
                    // The table may have just been renamed or dropped. The next try will tell.
                    Err(failure) if !failure.is_transient() => ids,
                    left => left?,
                };
                self.note(name, &left).await?;
            }
        }
        Ok(())
    }

    /// Tries the noted rows again. Returns what keeps some from being marked, if any are left.
    pub async fn retry_all(&self) -> Result<Option<Blocker>> {
        let query =
            "SELECT seq, table_name, ids FROM outbox_cdc.unmarked WHERE slot = $1 AND seq > $2 ORDER BY seq LIMIT 1";
        let (mut after, mut blocker, mut fruitless) = (0i64, None, 0);
        while fruitless < MAX_FRUITLESS_TRIES
            && let Some(row) = self.sql.optional_row(query, &[&&**self.slot, &after]).await?
        {
            after = row.try_get(0)?;
            let ids: Vec<String> = row.try_get(2)?;
            let table = self.outbox.table(row.try_get(1)?);
            let left = match table {
                Some(table) => self.mark_unlocked(table, &ids).await?,
                None => Vec::new(),
            };
            if left.is_empty() {
                self.sql.execute("DELETE FROM outbox_cdc.unmarked WHERE seq = $1", &[&after]).await?;
            } else if left.len() < ids.len() {
                self.sql.execute("UPDATE outbox_cdc.unmarked SET ids = $2 WHERE seq = $1", &[&after, &left]).await?;
            } else {
                fruitless += 1;
            }
            if let Some(table) = table.filter(|_| !left.is_empty() && blocker.is_none()) {
                blocker = Some(self.blocker(table, &left).await?);
            }
        }
        Ok(blocker)
    }

    async fn note(&self, table: &str, ids: &Vec<String>) -> Result<()> {
        if !ids.is_empty() {
            let statement = "INSERT INTO outbox_cdc.unmarked (slot, table_name, ids) VALUES ($1, $2, $3)";
            self.sql.execute(statement, &[&&**self.slot, &table, ids]).await?;
        }
        Ok(())
    }

    async fn mark_all(&self, outbox: &OutboxTable, ids: &Vec<String>, created: Vec<&str>) -> Result<()> {
        let update = update(outbox, &format!("{} AND {}", self.is_owned, outbox.is_among(Role::Id, "$1")?))?;
        if let Some(nearby) = outbox.created_between("$2::timestamptz", "$3::timestamptz") {
            let bounds = "SELECT min(time)::text, max(time)::text FROM unnest($1::timestamptz[]) time";
            let bounds = self.sql.row(bounds, &[&created]).await?;
            let (oldest, newest): (Option<&str>, Option<&str>) = (bounds.try_get(0)?, bounds.try_get(1)?);
            let update = format!("{update} AND {nearby}");
            let count = self.sql.within(TIME_LIMIT, BEGIN, self.sql.execute(&update, &[ids, &oldest, &newest])).await?;
            if count >= ids.len() as u64 {
                return Ok(());
            }
        }
        self.sql.within(TIME_LIMIT, BEGIN, self.sql.execute(&update, &[ids])).await.map(drop)
    }

    /// Returns the ids of the rows that are still unmarked.
    async fn mark_unlocked(&self, outbox: &OutboxTable, ids: &Vec<String>) -> Result<Vec<String>> {
        let started = Instant::now();
        let found = match self.sql.within(TIME_LIMIT, BEGIN, self.mark_within(outbox, ids, "true")).await {
            // Only a lock ends the statement before its time is up.
            Err(Failure::Contention(_)) if started.elapsed() < TIME_LIMIT => return Ok(ids.clone()),
            Err(Failure::Contention(_)) => self.mark_piecemeal(outbox, ids.clone()).await?,
            found => found?,
        };
        Ok(found.into_iter().filter(|(_, is_marked)| !is_marked).map(|(id, _)| id).collect())
    }

    /// Goes through the table a few blocks at a time, where one statement would hold its lock for too long.
    async fn mark_piecemeal(&self, outbox: &OutboxTable, mut ids: Vec<String>) -> Result<Vec<(String, bool)>> {
        let mut found = Vec::new();
        for _ in 0..PASSES {
            let blocks = batches::blocks(self.sql, vec![outbox.table.oid]).await?.pop().unwrap_or_default();
            let mark = async |range: &str| self.mark_within(outbox, &ids, range).await;
            found.extend(batches::over_blocks(self.sql, BEGIN, blocks, mark).await?.into_iter().flatten());
            let seen: HashSet<&String> = found.iter().map(|(id, _)| id).collect();
            ids.retain(|id| !seen.contains(id));
            if ids.is_empty() {
                break;
            }
        }
        Ok(found)
    }

    /// Marks the rows in the range that nobody has locked. Returns each id that is there, and whether it is marked now.
    async fn mark_within(&self, outbox: &OutboxTable, ids: &Vec<String>, range: &str) -> Result<Vec<(String, bool)>> {
        let (table, is_marked) = (&outbox.table.qualified, outbox.marks.is_marked());
        let is_wanted = format!("{} AND {range}", outbox.is_among(Role::Id, "$1")?);
        let is_ours = "(t.tableoid, t.ctid) IN (SELECT leaf, place FROM unlocked)";
        let statement = format!(
            "WITH unlocked AS (SELECT t.tableoid leaf, t.ctid place FROM {table} t
                               WHERE {is_wanted} AND NOT {is_marked} AND {} FOR NO KEY UPDATE OF t SKIP LOCKED),
                  marked AS ({})
             SELECT {}, {is_marked} OR {is_ours} FROM {table} t WHERE {is_wanted}",
            self.is_owned,
            update(outbox, &format!("t.ctid = ANY(ARRAY(SELECT place FROM unlocked)) AND {is_ours}"))?,
            outbox.id_text(),
        );
        self.sql.rows(&statement, &[ids]).await?.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect()
    }

    async fn blocker(&self, outbox: &OutboxTable, ids: &Vec<String>) -> Result<Blocker> {
        let name = &outbox.table.qualified;
        let describe = "SELECT string_agg(DISTINCT concat('process ', pid, ' (user ', usename, ', application ',
                                                          application_name, ')'), ', ')
                        FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE granted AND pid <> pg_backend_pid() AND";
        let of_rows = format!(
            "{describe} transactionid IN (SELECT t.xmax FROM {name} t WHERE {})",
            outbox.is_among(Role::Id, "$1")?
        );
        let of_table = format!("{describe} relation = $1 AND mode NOT IN ('AccessShareLock', 'RowExclusiveLock')");
        let holders = match self.sql.within(TIME_LIMIT, BEGIN, self.sql.value::<Option<String>>(&of_rows, &[ids])).await
        {
            Ok(Some(holders)) => Some(holders),
            Ok(None) | Err(Failure::Contention(_)) => self.sql.value(&of_table, &[&outbox.table.oid]).await?,
            Err(failure) => return Err(failure),
        };
        let cause = format!(
            "the delivered row {} of {name} cannot be marked as sent, because {} has it locked",
            ids[0],
            holders.as_deref().unwrap_or("another session")
        );
        let remedy = "let that transaction finish, or end it with pg_terminate_backend. Delivery goes on meanwhile";
        Ok(Blocker::new(cause, remedy))
    }
}

fn update(outbox: &OutboxTable, condition: &str) -> Result<String> {
    let assignments = outbox.marks.assignments(&outbox.table)?;
    Ok(format!("UPDATE {} t SET {assignments} WHERE {condition}", outbox.table.qualified))
}

/// Fails at start if marking could never work.
pub async fn check(sql: &Sql, outbox: &OutboxTable) -> Result<()> {
    let columns: Vec<String> = outbox.marks.columns.iter().map(|name| crate::postgres::identifier(name)).collect();
    let grant = format!("GRANT UPDATE ({}) ON {} to the role", columns.join(", "), outbox.table.qualified);
    sql.script(&update(outbox, "false")?).await.map_err(|failure| failure.if_denied(grant))
}
