//! `outbox-cdc slot reset`

use std::collections::HashSet;

use serde_json::json;

use super::Affected;
use crate::{
    cli::{
        flags::{self, Global},
        output::{self, Consent},
        target::Target,
        time::TypedTime,
    },
    outbox::{failure::Result, message::Message, printable, role::Role},
    postgres::{
        continuity,
        outbox_table::OutboxTable,
        publication,
        replication::Replication,
        slot,
        state::{
            backfill,
            record::{Record, Start},
        },
    },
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
    let target = Target::connect(global).await?;
    let (name, server, sql) = (target.name, &target.server, &target.sql);
    let outbox = target.outbox(&args.outbox).await?;
    // A relay that could keep no record leaves only its publication to show that the name is no typo.
    if target.slot.is_some() || publication::fingerprint(server, sql, &outbox).await?.is_none() {
        target.check_is_known().await?;
    }
    let (start, rows) = match &args.from {
        None => (Start::Table, "that are not surely delivered".into()),
        Some(TypedTime::Ago(age)) if age.is_zero() => (Start::Now, "since it starts from now".into()),
        Some(time) => {
            time.resolve(sql).await.map(|time| (Start::Since(time.instant), format!("created since {time}")))?
        }
    };
    let setup = target.setup(&outbox, !args.failover.no_failover);
    slot::check_wal_level(sql).await?;
    setup.check_can_backfill(start).await?;
    let mut replication = Replication::connect(server).await?;

    let system_id = continuity::system_id(sql).await?;
    let proof = target.record.as_ref().filter(|record| record.proves_for(&system_id, &outbox));
    let count = async |condition: String| {
        let query = format!("SELECT count(*) FROM {} t WHERE {condition}", outbox.table.qualified);
        Result::Ok(output::busy("counting rows", sql.query_one_scalar::<i64, _>(&query, &[])).await? as u64)
    };
    let owed = backfill::owed_rows(proof, &outbox, start)?;
    let to_send = count(owed.clone()).await?;
    let unproven = backfill::owed_rows(proof, &outbox, Start::Table)?;
    let given_up =
        if start == Start::Table { 0 } else { count(format!("({unproven}) AND ({owed}) IS NOT TRUE")).await? };
    let unrecoverable =
        Affected::default().count(async |affected| find_rowless(&target, &outbox, affected).await).await;

    let mut plan = format!("Resetting {name}:\n");
    if let Err(fault) = publication::check(server, sql, &outbox).await {
        plan += &format!("- repairs the publication ({})\n", printable(fault.cause()));
    }
    plan += if target.slot.is_some() { "- drops the slot and creates it anew\n" } else { "- creates the slot anew\n" };
    plan += &format!(
        "- has the relay send {} from {}, {rows}, ahead of new messages\n",
        output::count(to_send, "row"),
        printable(&outbox.table.qualified)
    );
    if given_up > 0 {
        plan += &format!("- skips {} that may never have been delivered\n", output::count(given_up, "row"));
    }
    plan += "- cannot recover undelivered rows that were already deleted, or tableless messages";
    plan += &match (unrecoverable.count, &unrecoverable.cut_short) {
        (0, None) => "; none of those waits in the slot".into(),
        _ => format!(": {}\n{}", unrecoverable.summary(), unrecoverable.listing()),
    };
    let mut json = json!({
        "slot": &**name, "from": start, "backfill_rows": to_send, "skipped_rows": given_up,
        "unrecoverable": unrecoverable.json(),
    });
    if !args.consent.ask(&json, &plan, "Reset the slot?")? {
        return Ok(());
    }

    let _lock = target.seize().await?;
    target.record_action("slot reset", &json).await?;
    let record = Record::claim(sql, name).await?;
    let record = output::busy("recreating the slot", setup.reset(&mut replication, record, start)).await?;
    let total = record.backfill_left();
    (json["backfill_rows"], json["confirmed_lsn"]) = (json!(total), json!(record.ceiling));
    let done = format!(
        "The slot {name} is at {}. The relay sends {} first; start it if it has exited.",
        record.ceiling,
        output::count(total, "row")
    );
    args.consent.format.report(&json, done);
    Ok(())
}

/// Finds the messages that wait in the slot and have no row to be sent from.
async fn find_rowless(target: &Target<'_>, outbox: &OutboxTable, rowless: &mut Affected) -> Result<()> {
    let (end, mut reader) = (slot::committed_so_far(&target.sql).await?, super::open_backlog(target, outbox).await?);
    let query = format!(
        "SELECT {} FROM {} t WHERE {}",
        outbox.id_text(),
        outbox.table.qualified,
        outbox.is_among(Role::Id, "$1::text[]")?
    );
    let mut is_read = false;
    while !is_read {
        let (mut batch, mut weight) = (Vec::<Message>::new(), 0);
        while weight < 4 << 20 && !is_read {
            let message = reader.next_before(end).await?;
            (is_read, weight) =
                (message.is_none(), weight + message.as_ref().map_or(0, Message::weight) + size_of::<Message>());
            batch.extend(message);
        }
        let ids: Vec<&str> = batch.iter().map(|message| message.id.as_str()).collect();
        let found: HashSet<String> = target.sql.query_scalar(&query, &[&ids]).await?.into_iter().collect();
        batch
            .into_iter()
            .filter(|message| !found.contains(message.id.as_str()))
            .for_each(|message| rowless.add(message));
    }
    Ok(())
}
