//! `outbox-cdc slot drop`

use serde_json::json;

use super::Affected;
use crate::{
    cli::{
        flags::{self, Global},
        output::{self, Consent},
    },
    outbox::failure::{Failure, Result},
    postgres::{
        slot,
        state::{
            held::Counts,
            record::{Phase, Record},
        },
    },
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    outbox: flags::Outbox,
}

pub async fn run(global: &Global, args: Args) -> Result<()> {
    let target = super::known(global).await?;
    let (name, sql) = (target.name, &target.sql);
    if target.slot.is_none() && target.record.as_ref().is_some_and(|record| record.phase == Phase::Dropped) {
        args.consent.format.report(&json!({"slot": &**name}), format!("The slot {name} is dropped already."));
        return Ok(());
    }
    // The table may be gone already.
    let outbox = target.outbox(&args.outbox).await;
    let undelivered =
        Affected::before(&target, outbox.as_ref().map_err(Failure::clone), slot::committed_so_far(sql).await?).await;
    let held = match &target.record {
        Some(record) => target.held().counts(None, record.legacy.is_some()).await?,
        None => Counts::default(),
    };
    let (held, unsent) = (held.total() as u64, target.record.as_ref().map_or(0, Record::backfill_left));

    let mut plan = format!("{}Dropping {name} leaves undelivered: {}", undelivered.listing(), undelivered.summary());
    if unsent > 0 {
        plan += &format!(", {} still to send from the table", output::count(unsent, "row"));
    }
    if held > 0 {
        plan += &format!(", {}", output::count(held, "held or scheduled message"));
    }
    plan += ".\nIts relays exit, and pruning no longer waits for it. The table and the publication stay.";
    let json =
        json!({"slot": &**name, "undelivered": undelivered.json(), "backfill_rows": unsent, "held_messages": held});
    if !args.consent.ask(&json, &plan, "Drop the slot?")? {
        return Ok(());
    }

    output::busy("dropping the slot", target.setup(false).decommission(target.definition(&args.outbox), &json)).await?;
    args.consent.format.report(&json, format!("The slot {name} is dropped."));
    Ok(())
}
