//! `outbox-cdc slot advance`

use serde_json::json;

use super::Affected;
use crate::{
    cli::{
        flags::{self, Global},
        output::{self, Consent},
    },
    outbox::{
        failure::{Failure, Result},
        lsn::Lsn,
    },
    postgres::slot,
};

#[derive(clap::Args)]
pub struct Args {
    /// The new position. The LSN that `slot peek` shows for a message skips its whole transaction, and all before it
    #[arg(long, value_name = "LSN")]
    to: Lsn,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    outbox: flags::Outbox,
}

pub async fn run(global: &Global, Args { to, consent, outbox }: Args) -> Result<()> {
    let target = super::known(global).await?;
    let (name, sql, from) = (target.name, &target.sql, target.position().await?);
    if to < from {
        let remedy = format!(
            "to send messages again, run `outbox-cdc replay --slot {name} --since TIME` \
             or `outbox-cdc slot reset --slot {name} --from TIME`"
        );
        return Err(Failure::operator(
            format!("the slot is at {from}, and Postgres cannot move a slot back to {to}"),
            remedy,
        ));
    }
    let end = slot::committed_so_far(sql).await?;
    if to > end {
        return Err(Failure::operator(
            format!("{to} is beyond the end of the WAL, which is at {end}"),
            "take an LSN from `outbox-cdc slot peek`",
        ));
    }
    let mut outbox = target.outbox(&outbox).await?;
    let skipped = Affected::before(&target, Ok(&outbox), to).await;
    let jump = target.record.as_ref().filter(|record| from > record.ceiling()).map(|record| {
        format!("Something else moved the slot on from {}; what that skipped cannot be listed.\n", record.ceiling())
    });
    let plan = format!(
        "{}{}Advancing {name} from {from} to {to} skips {}.\nTheir rows stay in the table: \
         `outbox-cdc replay` can send them, and `outbox-cdc slot reset` will.",
        jump.unwrap_or_default(),
        skipped.listing(),
        skipped.summary()
    );
    let mut json = json!({"slot": &**name, "from": from, "to": to, "skipped": skipped.json()});
    if !consent.ask(&json, &plan, "Skip them?")? {
        return Ok(());
    }

    let position = output::busy("advancing the slot", target.setup(false).advance(&mut outbox, to, &json)).await?;
    json["confirmed_lsn"] = json!(position);
    consent.format.report(&json, format!("The slot {name} is at {position}."));
    Ok(())
}
