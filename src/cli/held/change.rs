//! The steps that `held retry` and `held discard` share: select, show, ask, change and record.

use serde_json::{Value, json};

use super::selection::{Selection, describe, no_match, table};
use crate::{
    cli::{
        output::{self, Consent},
        target::Target,
    },
    outbox::failure::{Failure, Result},
    postgres::state::held_admin::{Filter, Listed},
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
}

impl<'a> Change<'a> {
    pub async fn select(target: &'a Target<'a>, selection: &Selection) -> Result<Self> {
        if !selection.is_narrowed() && !selection.all {
            return Err(Failure::operator("no messages are selected", "give their ids, --aggregate-id or --all"));
        }
        let (total, newest) = target.held().count(&selection.filter()).await?;
        if total == 0 && !selection.all {
            return Err(no_match());
        }
        let filter = Filter { up_to: Some(newest.unwrap_or_default()), ..selection.filter() };
        let listed = target.held().list(&filter, PLAN_ROWS, false).await?;
        let first: Vec<Value> = listed.iter().map(describe).collect();
        let json = json!({"slot": &**target.name, "count": total, "first": first});
        Ok(Self { target, filter, total, listed, json })
    }

    /// `plan` is given the number of messages in words.
    pub fn is_agreed(&self, consent: &Consent, question: &str, plan: impl Fn(String) -> String) -> Result<bool> {
        if self.total == 0 {
            consent.format.report(&self.json, "No messages are held.");
            return Ok(false);
        }
        let plan = plan(output::count(self.total as u64, "message"));
        consent.ask(&self.json, &format!("{}\n{plan}", table(&self.listed, self.total)), question)
    }

    /// Records the action in the transaction of `work`, which returns how many it changed. Returns the report.
    pub async fn apply(self, action: &str, work: impl AsyncFnOnce(&Filter) -> Result<u64>) -> Result<Value> {
        let (store, mut json) = (self.target.held(), self.json);
        let changed = store.change(async {
            json["count"] = work(&self.filter).await?.into();
            self.target.record_action(action, &json).await
        });
        output::busy("updating", changed).await?;
        Ok(json)
    }
}
