//! Says for each surveyed row what one slot has done with it.

use std::{collections::BTreeMap, time::SystemTime};

use super::Audit;
use crate::{
    outbox::failure::{Failure, Result},
    postgres::{backlog::Backlog, literal, name::SlotName, parameter::array_literal, state::receipts::IDS},
};

/// Up to this many rows, a receipt that has none of their ids is not even unpacked.
const FEW_ROWS: u64 = 4;
/// Up to this many, the ids of other rows are dropped as they are unpacked.
const MANY_ROWS: u64 = 100_000;
const PENDING_BATCH: usize = 10_000;

/// Whether the evidence `e` is about the row `w`, and not about an earlier row with its id.
const COVERS: &str = "e.tbl = w.tbl AND e.id = w.id
    AND (w.created > e.newest OR w.created_local > e.newest_local OR w.checksum <> e.checksum) IS NOT TRUE";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Delivered,
    MarkedSent,
    Unrouted,
    LeftOut,
    Discarded,
    Held,
    Scheduled,
    /// In a backfill's list.
    Listed,
    /// In the slot.
    Pending,
    /// The table's marks say that another relay gave it up.
    Failed,
    Skipped,
    /// It is marked as sent, and another slot's receipt explains the mark.
    MarkedByOther,
    Missed,
    /// In a table that a pattern matches, and that the slot has yet to take up.
    InNewTable,
}

impl State {
    const ALL: [Self; 14] = [
        Self::Delivered,
        Self::MarkedSent,
        Self::Unrouted,
        Self::LeftOut,
        Self::Discarded,
        Self::Held,
        Self::Scheduled,
        Self::Listed,
        Self::Pending,
        Self::Failed,
        Self::Skipped,
        Self::MarkedByOther,
        Self::Missed,
        Self::InNewTable,
    ];
    /// Nothing is known to have become of these, and nothing is going to.
    pub const MISSED: [Self; 2] = [Self::MarkedByOther, Self::Missed];
    /// What a reset sends.
    pub const UNSENT: [Self; 5] = [Self::Listed, Self::Skipped, Self::MarkedByOther, Self::Missed, Self::InNewTable];
    pub const SETTLED: [Self; 5] = [Self::Delivered, Self::MarkedSent, Self::Unrouted, Self::LeftOut, Self::Discarded];
    /// A row in one of these may yet turn out to be in the slot.
    const OPEN: [Self; 5] = [Self::Failed, Self::Skipped, Self::MarkedByOther, Self::Missed, Self::InNewTable];

    /// The SQL condition that `state` is one of these.
    pub fn among(states: &[Self]) -> String {
        let numbers: Vec<String> = states.iter().map(|state| (*state as i32).to_string()).collect();
        format!("state IN ({})", numbers.join(", "))
    }

    fn from_number(number: i32) -> Self {
        Self::ALL.get(number as usize).copied().unwrap_or(Self::Missed)
    }
}

/// What is known to be on its way through the slot.
pub enum Pending<'a> {
    Nothing,
    /// As while the slot is being created, or the table is polled.
    Everything,
    /// It must have been opened before the rows are judged. A failure to open it counts only if it is needed.
    In(Result<Backlog<'a>>),
}

/// The rows that the slot has not delivered, each with its `state`.
pub struct Verdicts {
    pub table: String,
    /// Delivered rows are counted too.
    pub counts: BTreeMap<State, u64>,
    /// Whether the slot has rows that cannot be read, which may be later than pending ones.
    pub has_gaps: bool,
}

impl Verdicts {
    /// What follows FROM for the rows in these states.
    pub fn rows(&self, states: &[State]) -> String {
        format!("{} WHERE {}", self.table, State::among(states))
    }

    pub fn count(&self, states: &[State]) -> u64 {
        states.iter().filter_map(|state| self.counts.get(state)).sum()
    }
}

pub struct Judged {
    pub table: usize,
    pub id: String,
    pub state: State,
    pub delivered_at: Option<SystemTime>,
}

impl Audit<'_> {
    /// What follows FROM for the rows that meet the condition and are in none of these states.
    pub fn rows_but(&self, condition: &str, verdicts: &Verdicts, states: &[State]) -> String {
        format!(
            "{} w WHERE {condition} AND NOT EXISTS (SELECT FROM {} v WHERE v.leaf = w.leaf AND v.place = w.place AND {})",
            self.rows,
            verdicts.table,
            State::among(states)
        )
    }

    /// The receipts and the held messages are read as of one moment, so a message that passes from one to the other
    /// is seen in either.
    pub async fn judge(&mut self, slot: &SlotName, pending: Pending<'_>) -> Result<Verdicts> {
        let (table, backlog_table) = (self.next_table_name(), self.next_table_name());
        let mut has_gaps = false;
        let judged = async {
            let statement = self.verdict_query(slot).await?;
            let undelivered = self.sql.execute(&format!("CREATE UNLOGGED TABLE {table} AS {statement}"), &[]).await?;
            let open = State::among(&State::OPEN);
            let set_pending = format!("UPDATE {table} w SET state = {} WHERE {open}", State::Pending as i32);
            match pending {
                Pending::Everything => {
                    let unsent = State::among(&State::MISSED);
                    self.sql.script(&format!("{set_pending} AND {unsent}")).await?;
                }
                Pending::In(backlog)
                    if self.sql.value(&format!("SELECT EXISTS (SELECT FROM {table} WHERE {open})"), &[]).await? =>
                {
                    has_gaps = self.copy_backlog(backlog?, &backlog_table).await?;
                    self.sql
                        .script(&format!("{set_pending} AND (tbl, id) IN (SELECT tbl, id FROM {backlog_table})"))
                        .await?;
                }
                _ => {}
            }
            let mut counts = BTreeMap::from([(State::Delivered, self.total - undelivered)]);
            for row in self.sql.rows(&format!("SELECT state, count(*) FROM {table} GROUP BY 1"), &[]).await? {
                counts.insert(State::from_number(row.try_get(0)?), row.try_get::<_, i64>(1)? as u64);
            }
            Ok(counts)
        };
        let counts = self.sql.patiently("BEGIN ISOLATION LEVEL REPEATABLE READ", judged).await?;
        Ok(Verdicts { table, counts, has_gaps })
    }

    async fn verdict_query(&self, slot: &SlotName) -> Result<String> {
        let (rows, slot, names) = (&self.rows, literal(slot), self.names());
        let delivered = self.evidence(&format!("slot = {slot} AND outcome = 'delivered'")).await?;
        let other = self.evidence(&format!("slot = {slot} AND outcome <> 'delivered'")).await?;
        let has_marks = format!("EXISTS (SELECT FROM {rows} WHERE is_sent)");
        let of_other_slots =
            self.evidence(&format!("slot <> {slot} AND outcome <> 'marked_sent' AND {has_marks}")).await?;
        let matched = (1..).zip(&self.tables).filter(|(_, table)| table.is_matched);
        let (numbers, oids): (Vec<u32>, Vec<u32>) = matched.map(|(number, outbox)| (number, outbox.table.oid)).unzip();
        let new_tables = format!(
            "SELECT tbl FROM unnest(ARRAY{numbers:?}::int[], ARRAY{oids:?}::oid[]) t(tbl, relation)
             WHERE relation NOT IN (SELECT relation FROM outbox_cdc.tables WHERE slot = {slot})"
        );
        let [
            marked_sent,
            unrouted,
            left_out,
            discarded,
            held,
            scheduled,
            listed,
            _,
            failed,
            skipped,
            by_other,
            missed,
            new,
        ] = std::array::from_fn(|index| State::ALL[index + 1] as i32);
        Ok(format!(
            "SELECT w.*, CASE WHEN h.is_scheduled THEN {scheduled} WHEN h.id IS NOT NULL THEN {held}
                              WHEN e.outcome = 'unrouted' THEN {unrouted} WHEN e.outcome = 'left_out' THEN {left_out}
                              WHEN e.outcome = 'discarded' THEN {discarded} WHEN l.id IS NOT NULL THEN {listed}
                              WHEN e.outcome = 'marked_sent' THEN {marked_sent} WHEN w.is_failed THEN {failed}
                              -- This comes before the mark, because a poller marks the rows that it skips.
                              WHEN e.outcome = 'skipped' THEN {skipped}
                              WHEN w.is_sent AND o.id IS NULL THEN {marked_sent}
                              WHEN w.tbl IN ({new_tables}) THEN {new} WHEN w.is_sent THEN {by_other} ELSE {missed} END state
             FROM (SELECT * FROM {rows} w WHERE NOT EXISTS (SELECT FROM {delivered} e WHERE {COVERS}) OFFSET 0) w
             LEFT JOIN (SELECT DISTINCT ON (tbl, id) * FROM {other} e ORDER BY tbl, id, seq DESC) e ON {COVERS}
             LEFT JOIN (SELECT DISTINCT tbl, id FROM {of_other_slots} e) o ON o.tbl = w.tbl AND o.id = w.id
             LEFT JOIN (SELECT array_position({names}, table_name) tbl, coalesce(row_id, id) id,
                               bool_and(state = 'scheduled') is_scheduled
                        FROM outbox_cdc.held_messages WHERE slot = {slot} AND closed_at IS NULL GROUP BY 1, 2) h
                  ON h.tbl = w.tbl AND h.id = w.id
             LEFT JOIN (SELECT DISTINCT array_position({names}, table_name) tbl, unnest(ids) id
                        FROM outbox_cdc.row_lists WHERE list = {slot}) l ON l.tbl = w.tbl AND l.id = w.id"
        ))
    }

    /// A subquery with one row for each id of the receipts that meet the condition.
    async fn evidence(&self, condition: &str) -> Result<String> {
        let rows = &self.rows;
        let mut condition = condition.to_owned();
        if self.total <= FEW_ROWS {
            let ids = self.sql.values::<String>(&format!("SELECT id FROM {rows}"), &[]).await?;
            let those = |fits: fn(&&str) -> bool| literal(&array_literal(ids.iter().map(String::as_str).filter(fits)));
            let (uuids, numbers) =
                (those(|id| id.parse::<uuid::Uuid>().is_ok() && id.len() == 36), those(|id| id.parse::<i64>().is_ok()));
            condition += &format!(" AND (uuids && {uuids} OR numbers && {numbers} OR texts && {})", those(|_| true));
        }
        let unpacked = format!(
            "(SELECT tbl::int, seq, at, outcome, newest, newest_local, unnest({IDS}) id, unnest(checksums) checksum
              FROM outbox_cdc.receipts r JOIN unnest({}) WITH ORDINALITY t(table_name, tbl) USING (table_name)
              WHERE {condition})",
            self.names()
        );
        if self.total > MANY_ROWS {
            return Ok(unpacked);
        }
        Ok(format!("(SELECT * FROM {unpacked} e WHERE (id IN (SELECT id FROM {rows})) IS TRUE OFFSET 0)"))
    }

    /// A slot that cannot be read to its end delivers nothing beyond that point, so the rest is not pending.
    /// Returns [`Verdicts::has_gaps`].
    async fn copy_backlog(&self, backlog: Backlog<'_>, target: &str) -> Result<bool> {
        self.sql.script(&format!("CREATE UNLOGGED TABLE {target} (tbl integer, id text)")).await?;
        let insert = format!("INSERT INTO {target} SELECT * FROM unnest($1, $2)");
        let mut reader = backlog.read().await?;
        let mut is_read = false;
        while !is_read {
            let (mut tables, mut ids) = (Vec::new(), Vec::new());
            while !is_read && ids.len() < PENDING_BATCH {
                let row = match reader.next().await {
                    Ok(Some(message)) => message.row,
                    Ok(None) | Err(Failure::Operator(_) | Failure::Unmappable(_)) => {
                        is_read = true;
                        None
                    }
                    Err(failure) => return Err(failure),
                };
                let Some(row) = row else { continue };
                if let Ok(index) = self.tables.binary_search_by(|table| table.name().cmp(&row.table)) {
                    tables.push(index as i32 + 1);
                    ids.push(row.id.to_string());
                }
            }
            self.sql.execute(&insert, &[&tables, &ids]).await?;
        }
        Ok(reader.has_unreadable_shape())
    }

    /// The first rows in these states, oldest first.
    pub async fn sample(&self, verdicts: &Verdicts, states: &[State], limit: usize) -> Result<Vec<Judged>> {
        let query = format!(
            "SELECT tbl, id, state, NULL::timestamptz FROM {} WHERE {} ORDER BY created, tbl, leaf, place LIMIT {limit}",
            verdicts.table,
            State::among(states)
        );
        self.judged(&query).await
    }

    /// Every row, with the time of its first delivery.
    pub async fn each_row(&self, slot: &SlotName, verdicts: &Verdicts) -> Result<Vec<Judged>> {
        let delivered = self.evidence(&format!("slot = {} AND outcome = 'delivered'", literal(slot))).await?;
        let query = format!(
            "SELECT w.tbl, w.id, coalesce(v.state, {}), min(e.at) FILTER (WHERE v.state IS NULL)
             FROM {} w LEFT JOIN {} v USING (leaf, place) LEFT JOIN {delivered} e ON {COVERS}
             GROUP BY w.tbl, w.id, w.leaf, w.place, w.created, v.state ORDER BY w.created, w.tbl, w.leaf, w.place",
            State::Delivered as i32,
            self.rows,
            verdicts.table,
        );
        self.judged(&query).await
    }

    async fn judged(&self, query: &str) -> Result<Vec<Judged>> {
        let rows = self.sql.patiently("BEGIN", self.sql.rows(query, &[])).await?;
        let judged = rows.iter().map(|row| {
            Ok(Judged {
                table: row.try_get::<_, i32>(0)? as usize - 1,
                id: row.try_get(1)?,
                state: State::from_number(row.try_get(2)?),
                delivered_at: row.try_get(3)?,
            })
        });
        judged.collect()
    }
}
