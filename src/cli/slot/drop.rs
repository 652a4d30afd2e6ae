//! `outbox-cdc slot drop`

use serde_json::json;

use super::Affected;
use crate::{
    cli::{
        flags::{self, Global},
        output::{self, Consent},
        target::Target,
    },
    outbox::{
        definition::Source,
        failure::{Failure, Result},
    },
    postgres::{
        outbox::Outbox,
        outbox_table::{self, OutboxTable},
        poll, slot,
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
    let target = Target::known(global).await?;
    let (name, sql) = (target.name, &target.sql);
    if target.slot.is_none() && target.record.as_ref().is_some_and(|record| record.phase == Phase::Dropped) {
        args.consent.format.report(&json!({"slot": &**name}), format!("The slot {name} is dropped already."));
        return Ok(());
    }
    // The table may be gone already.
    let outbox = target.outbox(&args.outbox).await;
    let (outbox, source) = (outbox.as_ref().map_err(Failure::clone), target.stored_definition().source);
    let undelivered = match source {
        Source::Wal => Affected::before(&target, outbox, slot::committed_so_far(sql).await?).await,
        Source::Poll => count_unpolled(&target, outbox).await,
    };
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
    plan += ".\nIts relays exit, and pruning no longer waits for it. ";
    plan += if source == Source::Wal { "The table and the publication stay." } else { "The table stays." };
    let json =
        json!({"slot": &**name, "undelivered": undelivered.json(), "backfill_rows": unsent, "held_messages": held});
    if !args.consent.ask(&json, &plan, "Drop the slot?")? {
        return Ok(());
    }

    let setup = target.setup(false);
    match source {
        Source::Wal => {
            output::busy("dropping the slot", setup.decommission(target.definition(&args.outbox), &json)).await?
        }
        Source::Poll => setup.decommission_poller(&json).await?,
    }
    args.consent.format.report(&json, format!("The slot {name} is dropped."));
    Ok(())
}

async fn count_unpolled(target: &Target<'_>, outbox: Result<&Outbox>) -> Affected {
    let counting = async |unpolled: &mut Affected| {
        let condition = |table: &OutboxTable| Ok(poll::condition(target.name, table));
        unpolled.count = outbox_table::count(&target.sql, &outbox?.all(), condition).await?;
        Ok(())
    };
    Affected::default().count(counting).await
}
