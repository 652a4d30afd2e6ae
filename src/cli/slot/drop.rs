//! `outbox-cdc slot drop`

use serde_json::json;

use super::Affected;
use crate::{
    cli::{
        flags::{self, Global},
        output::{self, Consent},
        target::Target,
    },
    outbox::failure::{Failure, Result},
    postgres::{
        continuity::Identity,
        slot,
        state::{
            backfill,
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
    let target = Target::known(global).await?;
    let (name, sql) = (target.name, &target.sql);
    if target.slot.is_none() && target.record.as_ref().is_some_and(|record| record.phase == Phase::Dropped) {
        args.consent.format.report(&json!({"slot": &**name}), format!("The slot {name} is dropped already."));
        return Ok(());
    }
    // The table may be gone already.
    let outbox = target.outbox(&args.outbox).await;
    let undelivered =
        Affected::before(&target, outbox.as_ref().map_err(Failure::clone), slot::committed_so_far(sql).await?).await;
    let held = if target.record.is_some() { target.held().counts().await? } else { Counts::default() };
    let (held, owed) = ((held.held + held.failed) as u64, target.record.as_ref().map_or(0, Record::backfill_left));

    let mut plan = format!("{}Dropping {name} leaves undelivered: {}", undelivered.listing(), undelivered.summary());
    plan.extend((owed > 0).then(|| format!(", {} of a backfill", output::count(owed, "row"))));
    plan.extend((held > 0).then(|| format!(", {}", output::count(held, "held message"))));
    plan += ".\nIts relays exit, and pruning no longer waits for it. The table and the publication stay.";
    let json =
        json!({"slot": &**name, "undelivered": undelivered.json(), "backfill_rows": owed, "held_messages": held});
    if !args.consent.ask(&json, &plan, "Drop the slot?")? {
        return Ok(());
    }

    let _lock = target.seize().await?;
    let definition = target.definition(&args.outbox);
    let mut record = Record::claim(sql, name)
        .await?
        .unwrap_or_else(|| Record::new(name, definition, Identity::default(), Phase::Dropped));
    // In this order, a crash in between leaves a lost slot, which a relay reports, and never a new one.
    record.save(sql).await?;
    slot::drop(&target.server, sql, name).await?;
    record.phase = Phase::Dropped;
    let recorded = async {
        record.save(sql).await?;
        backfill::clear(sql, name).await?;
        target.record_action("slot drop", &json).await
    };
    sql.atomically("BEGIN", recorded).await?;
    args.consent.format.report(&json, format!("The slot {name} is dropped."));
    Ok(())
}
