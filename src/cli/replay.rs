//! `outbox-cdc replay`

use std::num::NonZeroU32;

use serde_json::json;

use super::{
    flags::{self, Global},
    output::{self, Consent},
    target::Target,
};
use crate::{
    outbox::{
        definition::Definition,
        failure::{Failure, Result},
        printable,
        role::Role,
    },
    postgres::{
        audit::{Audit, Scope},
        state::row_lists,
    },
    relay::replay::{Replay, Request},
};

#[derive(clap::Args)]
#[command(mut_group("filter", |filter| filter.required(true)))]
pub struct Args {
    #[command(flatten)]
    filter: flags::Filter,
    /// Send to this queue only, and not to the rows' own destination
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    queue: Option<String>,
    /// Send at most this many messages a second
    #[arg(long, value_name = "COUNT")]
    rate: Option<NonZeroU32>,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    outbox: flags::Outbox,
}

fn destination(queue: Option<&str>, definition: &Definition) -> String {
    match (queue, &definition.stream) {
        (Some(queue), _) => format!("the queue {queue} only"),
        (None, Some(stream)) => format!("the stream {}", stream.name),
        (None, None) => format!("the exchange {}, with each row's own routing key", definition.exchange),
    }
}

pub async fn run(global: &Global, args: Args) -> Result<()> {
    let target = Target::with_receipts(global, &args.outbox).await?;
    let (server, sql, slot, queue) = (&target.server, &target.sql, target.name, args.queue.as_deref());
    let narrowed = target.narrowed(&args.outbox).await?;
    let (outbox, tables) = (&narrowed.outbox, narrowed.tables());
    target.check_readable(&tables).await?;
    let (scope, words) = args.filter.resolve(sql, &tables).await?;
    let destination = destination(queue, &outbox.definition);
    let has_versions = tables.iter().any(|table| table.column(Role::AggregateVersion).is_some());
    let order = if has_versions { "by version within an aggregate, otherwise by creation" } else { "by creation" };
    let broker = global.broker(outbox.definition.stream.as_ref().filter(|_| queue.is_none()))?;

    let spinner = output::progress(None, "counting rows");
    let agree = async |audit: &mut Audit<'_>| {
        audit.release_snapshot();
        // A held row would be refused again, or would pass the one that it is queued behind.
        let rows = audit.rows_not_held(slot);
        let total = audit.count(&rows).await?;
        let held = audit.total - total;
        drop(spinner);
        if audit.total == 0 {
            let cause = format!("no row of {} has {words}", narrowed.label());
            return Err(Failure::operator(cause, "check the filter; pruned rows cannot be replayed"));
        }
        let mut plan =
            printable(&format!("Replaying {} ({words}) to {destination}, {order}.", output::count(total, "row")));
        if held > 0 {
            plan += &format!("\nLeft out: {}, for `outbox-cdc held retry` to send.", output::count(held, "held row"));
        }
        let json = json!({
            "slot": &**slot, "filter": words, "destination": destination, "rows": total, "held_rows": held, "sent": 0,
        });
        if !args.consent.ask(&json, &plan, "Send them?")? {
            return Ok(None);
        }
        let mark = target.record_action("replay", &json).await?.to_string();
        let list = format!("replay {mark}");
        output::busy("listing rows", sql.patiently("BEGIN", audit.list(&rows, &list, 0))).await?;
        Ok(Some((json, total, mark, list)))
    };
    let agreed = Audit::run(server, sql, Scope { with_order: true, ..scope }, agree).await?;
    let Some((mut json, total, mark, list)) = agreed else { return Ok(()) };

    let bar = output::progress(Some(total), "replaying");
    let request =
        Request { server, slot, outbox, list: &list, mark: &mark, queue, rate: args.rate, sent: &|| bar.inc(1) };
    let replayed = async { Replay::connect(&broker).await?.run(request).await }.await;
    let sent = bar.position();
    drop(bar);
    let cleared = row_lists::clear(sql, &list).await;
    replayed.map_err(|failure| failure.during(format!("stopped after {sent} sent")))?;
    cleared?;
    json["sent"] = sent.into();
    json["outbox_replay"] = mark.as_str().into();
    let done = format!("Sent {}, with the header outbox_replay={mark}.", output::count(sent, "message"));
    args.consent.format.report(&json, done);
    Ok(())
}
