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
        prune::{Plan, Pruned, Request},
        state, sweep,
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
    /// Also rows that did not pass through the slot: older than it, skipped, or attached with a partition
    #[arg(long)]
    include_unproven: bool,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    outbox: flags::Outbox,
}

pub async fn run(global: &Global, args: Args) -> Result<()> {
    let target = Target::with_receipts(global, &args.outbox).await?;
    let (sql, narrowed) = (&target.sql, target.narrowed(&args.outbox).await?);
    let tables = narrowed.tables();
    target.check_readable(&tables).await?;
    let before = TypedTime::Ago(args.older_than).resolve(sql).await?;
    let request = Request { before: before.instant, include_unproven: args.include_unproven, detach: args.detach };
    let spinner = output::progress(None, "counting rows");
    let carry_out = async |plan: &Plan<'_>| {
        drop(spinner);
        let report = |pruned: &Pruned| {
            json!({
                "slot": &**target.name, "table": narrowed.label(), "before": before.instant, "rows": pruned.rows,
                "partitions": pruned.partitions, "detached": args.detach, "include_unproven": args.include_unproven,
                "spared_rows": plan.spared, "obstacles": plan.obstacles,
            })
        };
        let text = describe(plan, &format!("{} of rows created before {before}", narrowed.label()), &args);
        if plan.would.rows == 0 && plan.would.partitions.is_empty() {
            args.consent.format.report(&report(&plan.would), text);
            return Ok(None);
        }
        if !args.consent.ask(&report(&plan.would), &text, "Prune?")? {
            return Ok(None);
        }
        target.record_action("prune", &report(&plan.would)).await?;
        let bar = output::progress(Some(plan.would.rows), "pruning");
        let pruned = plan.run(|rows| bar.inc(rows)).await?;
        Ok(Some((report(&pruned), pruned)))
    };
    let done = Plan::make(&target.server, sql, &narrowed.outbox, &tables, request, carry_out).await?;
    let Some((json, pruned)) = done else { return Ok(()) };
    output::busy("removing their receipts", sweep::run(sql, target.name, &tables, true)).await?;
    state::tidy(sql).await?;

    let done = format!(
        "Deleted {} and {} {}.",
        output::count(pruned.rows, "row"),
        if args.detach { "detached" } else { "dropped" },
        output::count(pruned.partitions.len() as u64, "partition")
    );
    args.consent.format.report(&json, done);
    if pruned.busy_partitions.is_empty() {
        return Ok(());
    }
    let cause = format!("long transactions kept the table locked, so {} stayed", pruned.busy_partitions.join(", "));
    Err(Failure::operator(cause, "run this again"))
}

fn describe(plan: &Plan<'_>, subject: &str, args: &Args) -> String {
    let Pruned { rows, partitions, .. } = &plan.would;
    let mut steps = Vec::new();
    if !partitions.is_empty() {
        let (verb, count) =
            (if args.detach { "detach" } else { "drop" }, output::count(partitions.len() as u64, "partition"));
        steps.push(format!("{verb} {count} ({})", partitions.join(", ")));
    }
    if *rows > 0 || partitions.is_empty() {
        steps.push(format!("delete {}", output::count(*rows, "row")));
    }
    let mut text = printable(&format!("Pruning {subject} would {}.", steps.join(" and ")));
    if plan.spared > 0 {
        let spared = output::count(plan.spared, "older row");
        text +=
            &format!("\nSpared: {spared} not confirmed as delivered. `outbox-cdc verify` says what became of them.");
        if !args.include_unproven {
            text += "\nAny that did not pass through the slot can be deleted with --include-unproven.";
        }
    }
    for obstacle in &plan.obstacles {
        text += &format!("\nNothing can be deleted while {obstacle}.");
    }
    text
}
