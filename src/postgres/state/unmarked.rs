//! Marks delivered rows as sent. A row that another session has locked is noted and marked later, so that it holds
//! up neither the slot nor a server process.
//!
//! An id can be used again while its message is under way, so a row is known by what a receipt knows it by.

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
        sql::{Parameters, Sql},
    },
};

const BATCH_ROWS: usize = 4_000;
/// While this waits for one row, the application may be waiting for another that it has locked already. Rows that
/// were just sent are in memory, so the index beats reading the table.
const BEGIN: &str = "BEGIN; SET LOCAL lock_timeout = '100ms'; SET LOCAL random_page_cost = 1";
/// By then the whole table is probably locked, and each further try would wait as long.
const MAX_FRUITLESS_TRIES: u32 = 10;
/// A row that an update moves behind one pass over the table is found by the next.
const PASSES: u32 = 2;

/// The [`Keys`] as a relation, to follow FROM.
const KEYS: &str = "unnest($1, $2, $3) WITH ORDINALITY k(id, created, checksum, n)";

/// Delivered rows of one table, as an array for each part of their keys.
#[derive(Default)]
struct Keys {
    ids: Vec<String>,
    created: Vec<Option<String>>,
    checksums: Vec<Option<i32>>,
}

impl Keys {
    /// In batches, each with its table's name.
    fn of<'a>(rows: impl Iterator<Item = &'a RowKey>) -> Vec<(&'a str, Self)> {
        let mut by_table: BTreeMap<&str, Vec<&RowKey>> = BTreeMap::new();
        for row in rows {
            by_table.entry(&row.table).or_default().push(row);
        }
        let keys = |rows: &[&RowKey]| Self {
            ids: rows.iter().map(|row| row.id.to_string()).collect(),
            created: rows.iter().map(|row| row.created.as_deref().map(String::from)).collect(),
            checksums: rows.iter().map(|row| row.checksum).collect(),
        };
        by_table.iter().flat_map(|(name, rows)| rows.chunks(BATCH_ROWS).map(|batch| (*name, keys(batch)))).collect()
    }

    fn select(&self, places: &[usize]) -> Self {
        Self {
            ids: places.iter().filter_map(|place| self.ids.get(*place).cloned()).collect(),
            created: places.iter().map(|place| self.created.get(*place).cloned().flatten()).collect(),
            checksums: places.iter().map(|place| self.checksums.get(*place).copied().flatten()).collect(),
        }
    }

    async fn note(&self, sql: &Sql, slot: &SlotName, table: &str) -> Result<()> {
        if !self.ids.is_empty() {
            let statement = "INSERT INTO outbox_cdc.unmarked (ids, created, checksums, slot, table_name)
                             VALUES ($1, $2, $3, $4, $5)";
            sql.execute(statement, &[&self.ids, &self.created, &self.checksums, &&**slot, &table]).await?;
        }
        Ok(())
    }
}

/// The condition that the row `t` is the one that the key `k` was made from, and not a later one with its id.
fn has_key(outbox: &OutboxTable) -> Result<String> {
    let mut conditions = vec![outbox.equals(Role::Id, "k.id")?];
    if let Some(created) = outbox.column(Role::CreatedAt) {
        let kind = if outbox.creation_time_has_zone() { "timestamptz" } else { "timestamp" };
        conditions.push(format!("({created} > k.created::{kind}) IS NOT TRUE"));
    }
    if let Some(checksum) = outbox.checksum() {
        conditions.push(format!("({checksum} <> k.checksum) IS NOT TRUE"));
    }
    Ok(conditions.join(" AND "))
}

/// Leaves the rows for the slot's relay to mark, if it polls. It would otherwise find them again.
pub async fn note_for_poller(sql: &Sql, slot: &SlotName, rows: &[RowKey]) -> Result<()> {
    let query = "SELECT FROM outbox_cdc.slots WHERE slot = $1 AND definition->>'source' = 'poll'";
    if sql.optional_row(query, &[&&**slot]).await?.is_some() {
        for (table, keys) in Keys::of(rows.iter()) {
            keys.note(sql, slot, table).await?;
        }
    }
    Ok(())
}

pub struct Marker<'a> {
    pub sql: &'a Sql,
    pub slot: &'a SlotName,
    pub outbox: &'a Outbox,
    /// `Record::is_owned`, so that a relay that was frozen marks nothing over its successor.
    pub is_owned: String,
}

impl Marker<'_> {
    pub async fn mark<'a>(&self, rows: impl Iterator<Item = &'a RowKey>) -> Result<()> {
        for (name, keys) in Keys::of(rows) {
            let Some(table) = self.outbox.table(name) else { continue };
            let marked = match self.mark_all(table, &keys).await {
                Ok(()) => continue,
                Err(Failure::Contention(_)) => self.mark_unlocked(table, &keys).await,
                Err(failure) => Err(failure),
            };
            let left = match marked {
                // The table may have just been renamed or dropped. The next try will tell.
                Err(failure) if !failure.is_transient() => keys,
                left => left?,
            };
            left.note(self.sql, self.slot, name).await?;
        }
        Ok(())
    }

    /// Tries the noted rows again. Returns what keeps some from being marked, if any are left.
    pub async fn retry_all(&self) -> Result<Option<Blocker>> {
        let query = "SELECT seq, table_name, ids, created, checksums FROM outbox_cdc.unmarked
                     WHERE slot = $1 AND seq > $2 ORDER BY seq LIMIT 1";
        let (mut after, mut blocker, mut fruitless) = (0i64, None, 0);
        while fruitless < MAX_FRUITLESS_TRIES
            && let Some(row) = self.sql.optional_row(query, &[&&**self.slot, &after]).await?
        {
            after = row.try_get(0)?;
            let keys = Keys { ids: row.try_get(2)?, created: row.try_get(3)?, checksums: row.try_get(4)? };
            let table = self.outbox.table(row.try_get(1)?);
            let left = match table {
                Some(table) => self.mark_unlocked(table, &keys).await?,
                None => Keys::default(),
            };
            if left.ids.is_empty() {
                self.sql.execute("DELETE FROM outbox_cdc.unmarked WHERE seq = $1", &[&after]).await?;
            } else if left.ids.len() < keys.ids.len() {
                let statement = "UPDATE outbox_cdc.unmarked SET ids = $1, created = $2, checksums = $3 WHERE seq = $4";
                self.sql.execute(statement, &[&left.ids, &left.created, &left.checksums, &after]).await?;
            } else {
                fruitless += 1;
            }
            if let Some(table) = table.filter(|_| !left.ids.is_empty() && blocker.is_none()) {
                blocker = Some(self.blocker(table, &left.ids).await?);
            }
        }
        Ok(blocker)
    }

    async fn mark_all(&self, outbox: &OutboxTable, keys: &Keys) -> Result<()> {
        let Keys { ids, created, checksums } = keys;
        let update = format!("{} FROM {KEYS} WHERE {} AND {}", update(outbox)?, self.is_owned, has_key(outbox)?);
        if let Some(nearby) = outbox.created_between("$4::timestamptz", "$5::timestamptz") {
            let bounds = "SELECT min(time)::text, max(time)::text FROM unnest($1::timestamptz[]) time";
            let bounds = self.sql.row(bounds, &[created]).await?;
            let (oldest, newest): (Option<&str>, Option<&str>) = (bounds.try_get(0)?, bounds.try_get(1)?);
            let update = format!("{update} AND {nearby}");
            let parameters: Parameters = &[ids, created, checksums, &oldest, &newest];
            let count = self.sql.within(TIME_LIMIT, BEGIN, self.sql.execute(&update, parameters)).await?;
            if count >= ids.len() as u64 {
                return Ok(());
            }
        }
        self.sql.within(TIME_LIMIT, BEGIN, self.sql.execute(&update, &[ids, created, checksums])).await.map(drop)
    }

    /// Returns the rows that are still unmarked.
    async fn mark_unlocked(&self, outbox: &OutboxTable, keys: &Keys) -> Result<Keys> {
        let started = Instant::now();
        let all: Vec<usize> = (0..keys.ids.len()).collect();
        let found = match self.sql.within(TIME_LIMIT, BEGIN, self.mark_within(outbox, keys, "true")).await {
            // Only a lock ends the statement before its time is up.
            Err(Failure::Contention(_)) if started.elapsed() < TIME_LIMIT => return Ok(keys.select(&all)),
            Err(Failure::Contention(_)) => self.mark_piecemeal(outbox, keys, all).await?,
            found => found?,
        };
        let left: Vec<usize> = found.into_iter().filter(|(_, is_marked)| !is_marked).map(|(place, _)| place).collect();
        Ok(keys.select(&left))
    }

    /// Goes through the table a few blocks at a time, where one statement would hold its lock for too long.
    async fn mark_piecemeal(
        &self,
        outbox: &OutboxTable,
        keys: &Keys,
        mut unseen: Vec<usize>,
    ) -> Result<Vec<(usize, bool)>> {
        let mut found = Vec::new();
        for _ in 0..PASSES {
            let blocks = batches::blocks(self.sql, vec![outbox.table.oid]).await?.pop().unwrap_or_default();
            let wanted = keys.select(&unseen);
            let mark = async |range: &str| self.mark_within(outbox, &wanted, range).await;
            let ranges = batches::over_blocks(self.sql, BEGIN, blocks, mark).await?;
            found.extend(ranges.into_iter().flatten().map(|(place, is_marked)| (unseen[place], is_marked)));
            let seen: HashSet<&usize> = found.iter().map(|(place, _)| place).collect();
            unseen.retain(|place| !seen.contains(place));
            if unseen.is_empty() {
                break;
            }
        }
        Ok(found)
    }

    /// Marks the rows in the range that nobody has locked. Returns the place of each key whose row is there, and whether
    /// that is marked now.
    async fn mark_within(&self, outbox: &OutboxTable, keys: &Keys, range: &str) -> Result<Vec<(usize, bool)>> {
        let is_marked = outbox.marks.is_marked();
        let wanted = format!("{} t, {KEYS} WHERE {} AND {range}", outbox.table.qualified, has_key(outbox)?);
        let is_ours = "(t.tableoid, t.ctid) IN (SELECT leaf, place FROM unlocked)";
        let statement = format!(
            "WITH unlocked AS (SELECT t.tableoid leaf, t.ctid place FROM {wanted} AND NOT {is_marked} AND {}
                               FOR NO KEY UPDATE OF t SKIP LOCKED),
                  marked AS ({} WHERE t.ctid = ANY(ARRAY(SELECT place FROM unlocked)) AND {is_ours})
             SELECT k.n - 1, bool_and({is_marked} OR {is_ours}) FROM {wanted} GROUP BY k.n",
            self.is_owned,
            update(outbox)?,
        );
        let rows = self.sql.rows(&statement, &[&keys.ids, &keys.created, &keys.checksums]).await?;
        rows.iter().map(|row| Ok((row.try_get::<_, i64>(0)? as usize, row.try_get(1)?))).collect()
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

/// The statement that marks rows, up to its condition.
fn update(outbox: &OutboxTable) -> Result<String> {
    let assignments = outbox.marks.assignments(&outbox.table)?;
    Ok(format!("UPDATE {} t SET {assignments}", outbox.table.qualified))
}

/// Fails at start if marking could never work.
pub async fn check(sql: &Sql, outbox: &OutboxTable) -> Result<()> {
    let columns: Vec<String> = outbox.marks.columns.iter().map(|name| crate::postgres::identifier(name)).collect();
    let grant = format!("GRANT UPDATE ({}) ON {} to the role", columns.join(", "), outbox.table.qualified);
    sql.script(&format!("{} WHERE false", update(outbox)?)).await.map_err(|failure| failure.if_denied(grant))
}
