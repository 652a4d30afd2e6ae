//! `outbox-cdc slot reset`

use serde_json::json;

use super::Affected;
use crate::{
    cli::{
        flags::{self, Global},
        output::{self, Consent},
        target::Target,
        time::TypedTime,
    },
    outbox::{failure::Result, printable},
    postgres::{
        audit::Pending,
        outbox::Outbox,
        publication::{Publication, Published},
        slot,
        state::record::Start,
    },
    relay::setup::Selection,
};

#[derive(clap::Args)]
pub struct Args {
    /// Send the rows created since this time instead, delivered or not; `now` sends none
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    from: Option<TypedTime>,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    failover: flags::Failover,
    #[command(flatten)]
    outbox: flags::Outbox,
}

pub async fn run(global: &Global, args: Args) -> Result<()> {
    let mut target = Target::connect(global).await?;
    target.check_is_not_polled()?;
    // Where no relay has kept a record, the publication is all there is to show that the name is no typo.
    let publication = target.definition(&args.outbox).publication;
    if target.slot.is_some() || Publication::find(&target.sql, &publication).await?.is_none() {
        target.check_is_known().await?;
    }
    target.upgrade(&args.outbox).await?;
    let (name, server, sql) = (target.name, &target.server, &target.sql);
    let mut outbox = target.outbox(&args.outbox).await?;
    let (start, rows) = match &args.from {
        None => (Start::Table, " that are not confirmed as delivered".into()),
        Some(TypedTime::Ago(age)) if age.is_zero() => (Start::Now, ", since it starts from now".into()),
        Some(time) => time
            .resolve(sql)
            .await
            .map(|time| (Start::Since(time.instant), format!(" that were created since {time}")))?,
    };
    let setup = target.setup(!args.failover.no_failover);
    slot::check_wal_level(sql).await?;
    setup.check_can_list(&outbox, start).await?;
    if target.record.is_none() {
        setup.check_marks(&mut outbox, Some(start)).await?;
    }

    let (keeps_slot, rowless) = match start {
        Start::Table => examine(&target, &outbox).await?,
        _ => (false, count_rowless(&target, &outbox).await),
    };
    // The rows that wait in a slot that is kept are counted too.
    let selection = Selection { tables: outbox.all(), start, snapshot: None, pending: Pending::Nothing };
    let (to_send, given_up) = output::busy("counting rows", setup.count(selection)).await?;

    let mut plan = format!("Resetting {name}:\n");
    if let Err(fault) = Published::read(server, sql, &outbox).await?.check(server, sql, &outbox, &outbox.all()).await {
        plan += &format!("- repairs the publication ({})\n", printable(fault.cause()));
    }
    plan += match (&target.slot, keeps_slot) {
        (Some(_), true) => "- keeps the slot\n",
        (Some(_), false) => "- drops the slot and creates it anew\n",
        (None, _) => "- creates the slot anew\n",
    };
    let (count, tables) = (output::count(to_send, "row"), printable(&outbox.label()));
    plan += &format!("- has the relay send {count} of {tables}{rows}, before any new message\n");
    if given_up > 0 {
        plan += &format!("- skips {} that may never have been delivered\n", output::count(given_up, "row"));
    }
    if keeps_slot && rowless.count > 0 && to_send > 0 {
        plan += &format!(
            "- leaves {} without a row in the slot, which those rows may overtake, also within an aggregate\n",
            output::count(rowless.count, "message")
        );
    }
    let unrecoverable = if keeps_slot { Affected::default() } else { rowless };
    plan += &match (unrecoverable.count, &unrecoverable.cut_short) {
        (0, None) => "No message that waits in the slot will be lost.".into(),
        (0, Some(why)) => format!(
            "The old slot cannot be read ({why}). If it held tableless messages, or rows that were deleted before \
             delivery, those cannot be recovered."
        ),
        _ => format!(
            "Tableless messages, and undelivered rows that were already deleted, cannot be recovered: {}\n{}",
            unrecoverable.summary(),
            unrecoverable.listing()
        ),
    };
    let mut json = json!({
        "slot": &**name, "from": start, "backfill_rows": to_send, "skipped_rows": given_up,
        "unrecoverable": unrecoverable.json(), "kept_slot": keeps_slot,
    });
    if !args.consent.ask(&json, &plan, "Reset the slot?")? {
        return Ok(());
    }

    let record = output::busy("resetting the slot", setup.reset(&outbox, start, keeps_slot, &json)).await?;
    let (total, position) = (record.backfill_left(), record.resume.lsn);
    json["backfill_rows"] = total.into();
    json["confirmed_lsn"] = json!(position);
    let count = output::count(total, "row");
    let done = format!("The slot {name} is at {position}. The relay sends {count} first; start it if it has exited.");
    args.consent.format.report(&json, done);
    Ok(())
}

/// Whether the slot can be kept, and its messages that have no row.
async fn examine(target: &Target<'_>, outbox: &Outbox) -> Result<(bool, Affected)> {
    let (setup, mut rowless) = (target.setup(false), Affected::default());
    let examined = setup.reason_to_replace(outbox, target.record.as_ref(), |message| rowless.add(message));
    Ok(match output::busy("reading the slot", examined).await? {
        None => (true, rowless),
        Some(fault) => (false, Affected { cut_short: Some(printable(fault.cause())), ..rowless }),
    })
}

async fn count_rowless(target: &Target<'_>, outbox: &Outbox) -> Affected {
    let find = async |rowless: &mut Affected| {
        let mut messages = target.backlog(outbox).await?.read().await?;
        messages.find_rowless(&target.sql, outbox, |message| rowless.add(message)).await
    };
    Affected::default().count(find).await
}
