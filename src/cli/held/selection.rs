//! Which held messages a command is about, and how they are shown.

use serde_json::{Value, json};

use crate::{
    cli::{output, target::Target},
    outbox::failure::{Failure, Result},
    postgres::{
        name::TableName,
        state::held::{Filter, Listed},
        table::Table,
    },
};

#[derive(clap::Args)]
pub struct Selection {
    /// Message ids
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// The messages of this aggregate
    #[arg(long, value_name = "ID", alias = "aggregate")]
    aggregate_id: Option<String>,
    /// The messages of aggregates of this type
    #[arg(long, value_name = "TYPE")]
    aggregate_type: Option<String>,
    /// The messages of this type
    #[arg(long, value_name = "TYPE")]
    event_type: Option<String>,
    /// The messages from this table
    #[arg(long, value_name = "NAME")]
    table: Option<String>,
    /// Only messages that are scheduled for later. Without this, a change touches one only if its id is given
    #[arg(long)]
    scheduled: bool,
    /// Every held message
    #[arg(long, conflicts_with_all = ["ids", "aggregate_id", "aggregate_type", "event_type"])]
    pub all: bool,
}

impl Selection {
    pub async fn filter(&self, target: &Target<'_>) -> Result<Filter> {
        let tables = match &self.table {
            Some(typed) => Some(table_names(target, typed).await?),
            None => None,
        };
        Ok(Filter {
            ids: self.ids.iter().map(|id| id.trim().into()).collect(),
            aggregate_id: self.aggregate_id.clone(),
            aggregate_type: self.aggregate_type.clone(),
            event_type: self.event_type.as_ref().map(|kind| kind.trim().into()),
            tables,
            scheduled: self.scheduled.then_some(true),
            ..Filter::default()
        })
    }

    pub fn is_narrowed(&self) -> bool {
        self.is_narrowed_beyond_type() || self.event_type.is_some()
    }

    /// The event type, if all of its messages are selected.
    pub fn whole_type(&self) -> Option<&str> {
        self.event_type.as_deref().map(str::trim).filter(|_| !self.is_narrowed_beyond_type())
    }

    fn is_narrowed_beyond_type(&self) -> bool {
        let has_aggregate = self.aggregate_id.is_some() || self.aggregate_type.is_some();
        !self.ids.is_empty() || has_aggregate || self.table.is_some() || self.scheduled
    }
}

/// The table may be gone, and its messages still held.
async fn table_names(target: &Target<'_>, typed: &str) -> Result<Vec<String>> {
    let oids = Table::find(&target.sql, &TableName::read(typed)?).await?;
    let known = target.known_tables().await?.into_iter();
    let known = known.filter(|table| oids.contains(&table.relation) || table.name == typed.trim());
    let names: Vec<String> = known.map(|table| table.name).collect();
    if !names.is_empty() {
        return Ok(names);
    }
    let former = vec![typed.trim().to_owned()];
    if target.held().count(&Filter { tables: Some(former.clone()), closed: true, ..Filter::default() }).await?.0 > 0 {
        return Ok(former);
    }
    let cause = format!("{typed} is none of the tables of the slot {}", target.name);
    Err(Failure::operator(cause, "name the table as `outbox-cdc held list --json` does"))
}

pub fn no_match() -> Failure {
    Failure::operator("no held message matches", "see `outbox-cdc held list`")
}

fn time(time: std::time::SystemTime) -> String {
    format!("{:.0}", jiff::Timestamp::try_from(time).unwrap_or_default())
}

pub fn describe(held: &Listed) -> Value {
    let mut described = output::describe(&held.message, held.size as usize);
    described["state"] = json!(held.state);
    described["attempts"] = json!(held.attempts);
    described["last_error"] = json!(held.last_error);
    described["held_at"] = json!(time(held.held_at));
    described["next_attempt_at"] = json!(held.next_attempt_at.map(time));
    described
}

/// Ids may repeat between tables, so on a slot with several each id is shown with its table.
pub fn table(target: &Target<'_>, listed: &[Listed], total: i64) -> String {
    let definition = target.stored_definition();
    let is_pattern = TableName::read(&definition.table).is_ok_and(|name| name.is_pattern());
    let has_several_tables = is_pattern || !definition.other_tables.is_empty();
    let rows = listed.iter().map(|Listed { message, state, attempts, last_error, next_attempt_at, .. }| {
        [
            match message.row.as_ref().filter(|_| has_several_tables) {
                Some(row) => format!("{} in {}", message.id, row.table),
                None => message.id.to_string(),
            },
            match next_attempt_at.filter(|_| state == "scheduled") {
                Some(due) => format!("scheduled for {}", time(due)),
                None => state.clone(),
            },
            attempts.to_string(),
            message.event_type.as_deref().unwrap_or_default().into(),
            message.aggregate(),
            message.destination(),
            last_error.clone().unwrap_or_default(),
        ]
    });
    let table = output::table(["ID", "STATE", "ATTEMPTS", "TYPE", "AGGREGATE", "DESTINATION", "LAST ERROR"], rows);
    match total - listed.len() as i64 {
        more @ 1.. => format!("{table}\nand {more} more"),
        _ => table,
    }
}
