//! Which held messages a command is about, and how they are shown.

use serde_json::{Value, json};

use crate::{
    cli::output,
    outbox::failure::Failure,
    postgres::state::held_admin::{Filter, Listed},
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
    /// Every held message
    #[arg(long, conflicts_with_all = ["ids", "aggregate_id", "aggregate_type"])]
    pub all: bool,
}

impl Selection {
    pub fn filter(&self) -> Filter {
        let ids = self.ids.iter().map(|id| id.trim().into()).collect();
        Filter {
            ids,
            aggregate_id: self.aggregate_id.clone(),
            aggregate_type: self.aggregate_type.clone(),
            ..Filter::default()
        }
    }

    pub fn is_narrowed(&self) -> bool {
        !self.ids.is_empty() || self.aggregate_id.is_some() || self.aggregate_type.is_some()
    }
}

pub fn no_match() -> Failure {
    Failure::operator("no held message matches", "see `outbox-cdc held list`")
}

fn time(time: std::time::SystemTime) -> String {
    format!("{:.0}", jiff::Timestamp::try_from(time).unwrap_or_default())
}

pub fn describe(held: &Listed) -> Value {
    let mut described = output::describe(&held.message, held.size as usize);
    (described["state"], described["attempts"]) = (json!(held.state), json!(held.attempts));
    (described["last_error"], described["held_at"]) = (json!(held.last_error), json!(time(held.held_at)));
    described["next_attempt_at"] = json!(held.next_attempt_at.map(time));
    described
}

pub fn table(listed: &[Listed], total: i64) -> String {
    let rows = listed.iter().map(|Listed { message, state, attempts, last_error, .. }| {
        let kind = message.event_type.as_deref().unwrap_or_default().into();
        [
            message.id.to_string(),
            state.clone(),
            attempts.to_string(),
            kind,
            message.aggregate(),
            message.destination(),
            last_error.clone().unwrap_or_default(),
        ]
    });
    let more = Some(total - listed.len() as i64).filter(|more| *more > 0).map(|more| format!("\nand {more} more"));
    output::table(["ID", "STATE", "ATTEMPTS", "TYPE", "AGGREGATE", "DESTINATION", "LAST ERROR"], rows)
        + &more.unwrap_or_default()
}
