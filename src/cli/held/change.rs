//! The steps that `held retry` and `held discard` share: select, show, ask, change and record.

use serde_json::{Value, json};

use super::selection::{Selection, describe, no_match, table};
use crate::{
    cli::{
        output::{self, Consent},
        target::Target,
    },
    outbox::failure::{Failure, Result},
    postgres::state::held::{Filter, Listed},
};

const PLAN_ROWS: u32 = 20;

pub struct Change<'a> {
    target: &'a Target<'a>,
    /// Pinned to the messages that were held when the plan was made.
    filter: Filter,
    total: i64,
    /// Those that the plan shows.
    pub listed: Vec<Listed>,
    pub json: Value,
    /// Set if the selection is all of a type that is being set aside.
    pub paused_type: Option<String>,
}

impl<'a> Change<'a> {
    pub async fn select(target: &'a Target<'a>, selection: &Selection) -> Result<Self> {
        if !selection.is_narrowed() && !selection.all {
            return Err(Failure::operator(
                "no messages are selected",
                "give their ids, --aggregate-id, --event-type or --all",
            ));
        }
        let mut filter = selection.filter(target).await?;
        // Nobody who retries everything means to send tomorrow's messages today.
        if filter.ids.is_empty() {
            filter.scheduled.get_or_insert(false);
        } else if let Some((id, tables)) = target.held().shared_id(&filter).await? {
            let cause = format!("messages of several tables have the id {id}: {}", tables.join(", "));
            return Err(Failure::operator(cause, "name one of them with --table"));
        }
        let (total, newest) = target.held().count(&filter).await?;
        let paused = target.held().paused_types().await?;
        let paused_type =
            selection.whole_type().filter(|kind| paused.iter().any(|paused| paused == kind)).map(String::from);
        if total == 0 && !selection.all && paused_type.is_none() {
            return Err(explain_no_match(target, &filter).await?);
        }
        filter.up_to = Some(newest.unwrap_or_default());
        let listed = target.held().list(&filter, PLAN_ROWS, false).await?;
        let first: Vec<Value> = listed.iter().map(describe).collect();
        let json = json!({"slot": &**target.name, "count": total, "first": first});
        Ok(Self { target, filter, total, listed, json, paused_type })
    }

    /// `plan` is given the number of messages in words.
    pub fn is_agreed(&self, consent: &Consent, question: &str, plan: impl Fn(String) -> String) -> Result<bool> {
        if self.total == 0 && self.paused_type.is_none() {
            consent.format.report(&self.json, "No messages are held.");
            return Ok(false);
        }
        let plan = plan(output::count(self.total as u64, "message"));
        consent.ask(&self.json, &format!("{}\n{plan}", table(self.target, &self.listed, self.total)), question)
    }

    /// Records the action in the transaction of `work`, which returns how many it changed. Returns the report.
    pub async fn apply(self, action: &str, work: impl AsyncFnOnce(&Filter) -> Result<u64>) -> Result<Value> {
        let (store, mut json) = (self.target.held(), self.json);
        let begin = store.begin_durably();
        let changed = self.target.sql.patiently(&begin, async {
            // These statements go by indexes.
            self.target.sql.script("SET LOCAL enable_nestloop = on").await?;
            json["count"] = work(&self.filter).await?.into();
            self.target.record_action(action, &json).await
        });
        output::busy("updating", changed).await?;
        Ok(json)
    }
}

async fn explain_no_match(target: &Target<'_>, filter: &Filter) -> Result<Failure> {
    match target.held().count(&Filter { scheduled: None, ..filter.clone() }).await?.0 {
        0 => Ok(no_match()),
        _ if filter.scheduled == Some(true) => Ok(no_match()),
        _ => {
            Ok(Failure::operator("only messages that are scheduled for later match", "add --scheduled to change those"))
        }
    }
}
