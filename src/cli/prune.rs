//! `outbox-cdc prune`

use std::time::Duration;

use serde_json::json;

use super::{
    flags::{self, Global},
    output::{self, Consent},
    target::Target,
    time::{TypedTime, duration},
};
use crate::{
    outbox::{
        failure::{Failure, Result},
        printable,
    },
    postgres::{
        prune::{Plan, Pruned, Scope},
        state,
    },
};

#[derive(clap::Args)]
pub struct Args {
    /// Only rows created longer ago than this, as in 7d
    #[arg(long, value_name = "AGE", value_parser = duration)]
    older_than: Duration,
    /// Detach expired partitions for archiving, and delete nothing
    #[arg(long)]
    detach: bool,
    /// Also rows that the slot never carried: older than it, skipped, or attached with a partition
    #[arg(long)]
    include_unproven: bool,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    outbox: flags::Outbox,
}

pub async fn run(global: &Global, args: Args) -> Result<()> {
    let target = Target::known(global).await?;
    let (sql, outbox) = (&target.sql, target.outbox(&args.outbox).await?);
    outbox.check_readable(sql, &target.server.settings.user).await?;
    let before = TypedTime::Ago(args.older_than).resolve(sql).await?;
    let plan = Plan::make(
        sql,
        &outbox,
        Scope { before: before.instant, include_unproven: args.include_unproven, detach: args.detach },
    )
    .await?;
    let (would, spared) = output::busy("counting rows", plan.preview(sql)).await?;

    let list = |pruned: &Pruned| {
        let partitions = format!(
            "{} ({})",
            output::count(pruned.partitions.len() as u64, "partition"),
            pruned.partitions.join(", ")
        );
        let partitions = format!("{} {partitions}", if args.detach { "detach" } else { "drop" });
        let rows = format!("delete {}", output::count(pruned.rows, "row"));
        printable(&if pruned.partitions.is_empty() {
            rows
        } else if pruned.rows == 0 {
            partitions
        } else {
            format!("{partitions} and {rows}")
        })
    };
    let mut text = format!(
        "Pruning {} of rows created before {before} would {}.",
        printable(&outbox.table.qualified),
        list(&would)
    );
    if spared > 0 {
        text +=
            &format!("\nSpared: {} that may be undelivered, or held or failed.", output::count(spared, "older row"));
        if !args.include_unproven {
            text += "\nAny that the slot never carried go with --include-unproven.";
        }
    }
    text.extend(plan.obstacles.iter().map(|obstacle| format!("\nNothing can go while {obstacle}.")));
    let report = |pruned: &Pruned| {
        json!({
            "slot": &**target.name, "table": outbox.table.qualified, "before": before.instant, "rows": pruned.rows,
            "partitions": pruned.partitions, "detached": args.detach, "include_unproven": args.include_unproven,
            "spared_rows": spared, "obstacles": plan.obstacles,
        })
    };
    if would.rows == 0 && would.partitions.is_empty() {
        args.consent.format.report(&report(&would), text);
        return Ok(());
    }
    if !args.consent.ask(&report(&would), &text, "Prune?")? {
        return Ok(());
    }

    target.record_action("prune", &report(&would)).await?;
    let bar = output::progress(Some(would.rows), "pruning");
    let pruned = plan.run(sql, |rows| bar.inc(rows)).await?;
    drop(bar);
    state::tidy(sql).await?;
    let partitions = output::count(pruned.partitions.len() as u64, "partition");
    let done = format!(
        "Deleted {} and {} {partitions}.",
        output::count(pruned.rows, "row"),
        if args.detach { "detached" } else { "dropped" }
    );
    args.consent.format.report(&report(&pruned), done);
    if pruned.busy_partitions.is_empty() {
        return Ok(());
    }
    let cause = format!("long transactions kept the table locked, so {} stayed", pruned.busy_partitions.join(", "));
    Err(Failure::operator(cause, "run this again"))
}
