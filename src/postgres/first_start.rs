//! Decides whether a first start can tell which of a table's rows were already sent.
//!
//! It can if there is nothing to misread: no column that the relay does not know, no status but the standard ones,
//! and no `published_at` without a status that agrees with it.

use std::collections::BTreeMap;

use super::{batches, identifier, outbox_table::OutboxTable, sql::Sql};
use crate::outbox::{
    definition::spell_flag,
    failure::{Failure, Result},
    role::{Column, Kind, Role},
};

const STANDARD_STATUSES: [&str; 4] = ["pending", "processing", "published", "failed"];
/// These are not offered as the mark of a sent row, since pasting one would give up the rows that wait.
const UNSENT_WORDS: [&str; 7] = ["pending", "processing", "failed", "new", "waiting", "queued", "scheduled"];
/// A column with more values than this is no status.
const MAX_VALUES: usize = 12;
const MAX_CANDIDATES: usize = 8;
/// Words in the name of a column that may well be a mark. They only decide what is shown to the operator.
const MARK_WORDS: [&str; 11] =
    ["status", "state", "sent", "publish", "process", "deliver", "dispatch", "complet", "done", "handled", "relayed"];

/// How many rows have each value of a column. For a time, the value says only whether it is set.
type Tally = BTreeMap<Option<String>, u64>;

#[derive(Default)]
struct Census {
    rows: u64,
    strange_statuses: Vec<String>,
    disagreements: u64,
    tallies: Vec<(Column, Tally)>,
}

impl Census {
    fn has_values_in(&self, name: &str) -> bool {
        self.tallies.iter().any(|(column, tally)| column.name == name && tally.keys().any(Option::is_some))
    }
}

/// Why the table's marks are unclear, with the flags for each choice. `None` if they are clear, or it has no rows.
pub async fn doubt(sql: &Sql, outbox: &OutboxTable) -> Result<Option<Failure>> {
    let census = count(sql, outbox).await?;
    let unknown: Vec<&str> = outbox.marks.unknown_columns.iter().map(|column| column.name.as_str()).collect();
    let mut reasons = Vec::new();
    if !census.strange_statuses.is_empty() {
        reasons.push(format!("it does not know the status {}", census.strange_statuses.join(", ")));
    }
    if census.disagreements > 0 {
        reasons.push(format!("status and published_at disagree in {} of them", census.disagreements));
    }
    if !unknown.is_empty() {
        reasons.push(format!("it does not know the column {}", unknown.join(", ")));
    }
    if let Some(time) =
        outbox.mapping.roles.get(&Role::PublishedAt).filter(|time| outbox.table.details(&time.name).is_set_at_insert)
    {
        reasons.push(format!("{} has a default or is NOT NULL, so it may not be a mark", time.name));
    }
    if let Some(time) = outbox.marks.lone_time.as_ref().filter(|time| census.has_values_in(time)) {
        reasons.push(format!("{time} has no status beside it, and the application may fill it itself"));
    }
    if census.rows == 0 || reasons.is_empty() {
        return Ok(None);
    }
    let counts = census.tallies.iter().flat_map(|(column, tally)| {
        tally.iter().map(move |(value, count)| match (value, column.kind) {
            (None, _) => format!("{} is NULL: {count}", column.name),
            (Some(_), Kind::Time) => format!("{} is set: {count}", column.name),
            (Some(value), _) => format!("{}={value}: {count}", column.name),
        })
    });
    let counts = counts.collect::<Vec<_>>().join("; ");
    let cause = format!(
        "{} has {} rows, and the relay cannot tell which were already sent, because {}. Nothing was changed{}",
        outbox.table.qualified,
        census.rows,
        reasons.join(", and "),
        if counts.is_empty() {
            String::new()
        } else {
            format!(". These columns may say which rows were sent: {counts}")
        }
    );
    Ok(Some(Failure::operator(cause, choices(&census))))
}

/// How many rows the marks leave to be sent.
pub async fn count_unsent(sql: &Sql, tables: &[&OutboxTable]) -> Result<u64> {
    let is_unsent = |it: &OutboxTable| {
        Ok(format!("NOT {} AND NOT {} AND {}", it.marks.is_sent(), it.marks.is_failed(), it.in_shard()))
    };
    super::outbox_table::count(sql, tables, is_unsent).await
}

fn choices(census: &Census) -> String {
    let is_unsent = |value: &str| UNSENT_WORDS.contains(&value.trim().to_lowercase().as_str());
    let mut flags = Vec::new();
    for (column, tally) in &census.tallies {
        for value in tally.keys().flatten().filter(|value| !is_unsent(value)) {
            let mark = if column.kind == Kind::Time { column.name.clone() } else { format!("{}={value}", column.name) };
            flags.push(spell_flag("--sent-when", &mark));
        }
    }
    let examples = if flags.is_empty() { "--sent-when COLUMN[=VALUE]".into() } else { flags.join(" or ") };
    format!(
        "name the mark of a sent row with {examples}, and that of a row to leave alone with --failed-when COLUMN=VALUE. \
         Or pass --start-from table to send every row that is not known to be sent, or --start-from now to send none"
    )
}

fn candidates(outbox: &OutboxTable) -> Vec<Column> {
    let standard = [Role::Status, Role::PublishedAt].into_iter().filter_map(|role| outbox.mapping.roles.get(&role));
    let is_likely = |column: &&Column| {
        let name = column.name.to_lowercase();
        MARK_WORDS.iter().any(|word| name.contains(word))
            || column.kind == Kind::Bool
            || !outbox.table.details(&column.name).labels.is_empty()
    };
    standard.chain(outbox.marks.unknown_columns.iter().filter(is_likely)).take(MAX_CANDIDATES).cloned().collect()
}

async fn count(sql: &Sql, outbox: &OutboxTable) -> Result<Census> {
    let columns = candidates(outbox);
    let shown = columns.iter().map(|column| {
        let name = format!("t.{}", identifier(&column.name));
        match column.kind {
            Kind::Time => format!("CASE WHEN {name} IS NOT NULL THEN '' END"),
            _ => format!("left({name}::text, 40)"),
        }
    });
    let (shown, table, is_failed) =
        (shown.collect::<Vec<_>>().join(", "), &outbox.table.qualified, outbox.marks.is_failed());
    let query = |range: &str| {
        format!(
            "SELECT ARRAY[{shown}]::text[], {is_failed}, count(*) FROM {table} t WHERE {} AND {range} GROUP BY 1, 2
             ORDER BY 3 DESC LIMIT 1000",
            outbox.in_shard()
        )
    };
    let place = |role: Role| columns.iter().position(|column| outbox.mapping.roles.get(&role) == Some(column));
    let (status_at, time_at) = (place(Role::Status), place(Role::PublishedAt));
    let mut census =
        Census { tallies: columns.iter().map(|column| (column.clone(), Tally::new())).collect(), ..Census::default() };
    let blocks = batches::blocks(sql, vec![outbox.table.oid]).await?.pop().unwrap_or_default();
    let read = async |range: &str| sql.rows(&query(range), &[]).await;
    for row in batches::over_blocks(sql, "BEGIN", blocks, read).await?.into_iter().flatten() {
        let values: Vec<Option<String>> = row.try_get(0)?;
        let (is_failed, count) = (row.try_get::<_, bool>(1)?, row.try_get::<_, i64>(2)? as u64);
        census.rows += count;
        if let Some(status) =
            status_at.map(|at| values[at].clone().unwrap_or_else(|| "NULL".into())).filter(|_| !is_failed)
        {
            let plain = status.trim().to_lowercase();
            let strange = &mut census.strange_statuses;
            if !STANDARD_STATUSES.contains(&plain.as_str()) && !strange.contains(&status) && strange.len() < MAX_VALUES
            {
                strange.push(status);
            }
            if time_at.is_some_and(|at| values[at].is_some() != (plain == "published")) {
                census.disagreements += count;
            }
        }
        for ((_, tally), value) in census.tallies.iter_mut().zip(values) {
            if tally.len() <= MAX_VALUES || tally.contains_key(&value) {
                *tally.entry(value).or_default() += count;
            }
        }
    }
    census.tallies.retain(|(_, tally)| tally.len() <= MAX_VALUES);
    Ok(census)
}
