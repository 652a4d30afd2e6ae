//! `outbox-cdc replay`

use std::{num::NonZeroU32, time::Duration};

use serde_json::json;

use super::{
    flags::{self, Global},
    output::{self, Consent},
    target::Target,
    time::TypedTime,
};
use crate::{
    outbox::{
        cursor::Checkpoint,
        failure::{Failure, Result},
        printable,
        refusal::Reason,
        role::Role,
    },
    postgres::{
        literal,
        outbox_table::OutboxTable,
        scan::{Scan, Selection},
        state::{self, held},
    },
    relay::{delivery::Delivery, link::Link, progress::Progress},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    filter: Filter,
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

#[derive(clap::Args)]
#[group(required = true, multiple = true)]
struct Filter {
    /// Rows with this id; may be repeated
    #[arg(long, value_name = "ID", allow_negative_numbers = true)]
    id: Vec<String>,
    /// Rows of this aggregate; may be repeated
    #[arg(long, value_name = "ID", allow_negative_numbers = true)]
    aggregate_id: Vec<String>,
    /// Rows of this type; may be repeated
    #[arg(long, value_name = "TYPE")]
    event_type: Vec<String>,
    /// Rows created at or after this time
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    since: Option<TypedTime>,
    /// Rows created before this time
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    until: Option<TypedTime>,
}

impl Filter {
    /// The SQL condition, and the same in words.
    async fn resolve(&self, target: &Target<'_>, outbox: &OutboxTable) -> Result<(String, String)> {
        let (mut conditions, mut words) = (vec![outbox.in_shard().to_owned()], Vec::new());
        for (role, values) in
            [(Role::Id, &self.id), (Role::AggregateId, &self.aggregate_id), (Role::EventType, &self.event_type)]
        {
            if !values.is_empty() {
                let literals: Vec<String> =
                    values.iter().flat_map(|value| [literal(value), literal(value.trim())]).collect();
                conditions.push(outbox.is_among(role, &format!("ARRAY[{}]::text[]", literals.join(", ")))?);
                words.push(format!("{role} {}", values.join(" or ")));
            }
        }
        for (time, operator, word) in [(&self.since, ">=", "since"), (&self.until, "<", "before")] {
            if let Some(time) = time {
                let time = time.resolve(&target.sql).await?;
                conditions.push(format!(
                    "{} {operator} {}::timestamptz",
                    outbox.required(Role::CreatedAt)?,
                    literal(&time.instant.to_string())
                ));
                words.push(format!("a creation time {word} {time}"));
            }
        }
        Ok((conditions.join(" AND "), words.join(" and ")))
    }
}

pub async fn run(global: &Global, args: Args) -> Result<()> {
    let target = Target::known(global).await?;
    let (sql, outbox) = (&target.sql, target.outbox(&args.outbox).await?);
    outbox.check_readable(sql, &target.server.settings.user).await?;
    let (condition, words) = args.filter.resolve(&target, &outbox).await?;
    // A held row would be refused again, or would pass the one that it is queued behind.
    let is_held = if target.record.is_some() {
        held::holds_row(target.name, &outbox, "closed_at IS NULL")
    } else {
        "false".into()
    };
    let query = format!(
        "SELECT count(*), count(*) FILTER (WHERE {is_held}) FROM {} t WHERE {condition}",
        outbox.table.qualified
    );
    let counts = output::busy("counting rows", sql.query_one(&query, &[])).await?;
    let held = counts.try_get::<_, i64>(1)? as u64;
    let total = counts.try_get::<_, i64>(0)? as u64 - held;

    let stream = outbox.definition.stream.as_ref().filter(|_| args.queue.is_none());
    let destination = match (&args.queue, stream) {
        (Some(queue), _) => format!("the queue {queue} only"),
        (None, Some(stream)) => format!("the stream {}", stream.name),
        (None, None) => {
            format!("every queue bound to {} for {}", outbox.definition.exchange, outbox.definition.routing_key)
        }
    };
    let order = if outbox.column(Role::AggregateVersion).is_some() {
        "by version within an aggregate, otherwise by creation"
    } else {
        "by creation"
    };
    let mut plan =
        printable(&format!("Replaying {} ({words}) to {destination}, {order}.", output::count(total, "row")));
    plan.extend(
        (held > 0)
            .then(|| format!("\nLeft out: {}, for `outbox-cdc held retry` to send.", output::count(held, "held row"))),
    );
    let mut json = json!({
        "slot": &**target.name, "filter": words, "destination": destination,
        "rows": total, "held_rows": held, "sent": 0,
    });
    if total + held == 0 {
        return Err(Failure::operator(
            format!("no row of {} has {words}", outbox.table.qualified),
            "check the filter; pruned rows cannot be replayed",
        ));
    }
    if !args.consent.ask(&json, &plan, "Send them?")? {
        return Ok(());
    }

    let broker = global.broker(stream)?;
    let mut link = Link::new(&broker);
    link.try_connect(None).await.map_err(Failure::or_check_server)?;
    state::prepare(sql).await?;
    let mark = target.record_action("replay", &json).await?.to_string();
    let rest = format!("WHERE {condition} AND NOT {is_held} ORDER BY {}", outbox.order());
    let scan = Scan::open(&target.server, &outbox, Selection { number: "0", rest: &rest, replay: Some(mark.clone()) });
    let allow_unroutable = if args.queue.is_some() { &[][..] } else { &outbox.definition.allow_unroutable };
    let sent = send(&args, scan, &mut link, allow_unroutable, stream.is_some(), total).await?;
    link.close().await;
    (json["sent"], json["outbox_replay"]) = (json!(sent), json!(mark));
    args.consent
        .format
        .report(&json, format!("Sent {}, with the header outbox_replay={mark}.", output::count(sent, "message")));
    Ok(())
}

async fn send(
    args: &Args,
    scan: impl Future<Output = Result<Scan>>,
    link: &mut Link<'_>,
    allow_unroutable: &[String],
    to_stream: bool,
    total: u64,
) -> Result<u64> {
    let (progress, bar) = (Progress::default(), output::progress(Some(total), "replaying"));
    let count = |_, _| bar.inc(1);
    let mut delivery =
        Delivery::new(&progress, flags::default_rules(to_stream), allow_unroutable, Checkpoint::default(), &count);
    delivery.is_main = false;
    let source = async {
        let (mut scan, mut due) = (scan.await?, tokio::time::Instant::now());
        while let Some(mut message) = scan.next().await? {
            delivery.until(|window| window.has_room()).await;
            if let Some(rate) = args.rate {
                // A stall earns no burst afterwards, beyond what the timer's coarseness needs.
                due = due.max(tokio::time::Instant::now() - Duration::from_millis(10))
                    + Duration::from_secs(1) / rate.get();
                tokio::time::sleep_until(due).await;
            }
            args.queue.iter().for_each(|queue| message.redirect("", queue));
            delivery.push_row(message);
        }
        delivery.until(|window| window.is_empty()).await;
        Ok(bar.position())
    };
    // A full queue empties by itself. Any other refusal needs the person at this terminal.
    let refusal = || {
        let window = delivery.window();
        let entry = window.stuck()?;
        let refusal = entry.refusal.as_ref().filter(|refusal| refusal.reason != Reason::Rejected)?;
        let remedy = match refusal.reason {
            Reason::Unroutable if args.queue.is_some() => "correct --queue, or declare that queue",
            Reason::TooLarge | Reason::Invalid => "correct that row, or leave it out with the filters",
            reason => reason.remedy(),
        };
        Some(Failure::operator(
            format!("stopped after {} sent: {} is refused, {refusal}", bar.position(), entry.message),
            remedy,
        ))
    };
    tokio::select! {
        biased;
        sent = source => sent,
        failure = link.publish(&delivery) => Err(failure),
        () = delivery.until(|_| refusal().is_some()) => refusal().map_or(Ok(0), Err),
    }
}
