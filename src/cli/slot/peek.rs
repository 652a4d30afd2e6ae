//! `outbox-cdc slot peek`

use serde_json::{Value, json};

use crate::{
    cli::{
        flags::{self, Global},
        output::{self, Format},
        target::Target,
    },
    outbox::{failure::Result, printable},
    postgres::{slot, state::record::Record},
};

#[derive(clap::Args)]
pub struct Args {
    /// How many messages to list
    #[arg(long, short = 'n', value_name = "COUNT", default_value_t = 20, value_parser = flags::up_to(100_000))]
    limit: u32,
    /// Show the payloads too
    #[arg(long, alias = "payloads")]
    payload: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    outbox: flags::Outbox,
}

pub async fn run(global: &Global, args: Args) -> Result<()> {
    let target = Target::known(global).await?;
    let (outbox, end) = (target.outbox(&args.outbox).await?, slot::committed_so_far(&target.sql).await?);
    let (mut reader, mut messages) = (super::open_backlog(&target, &outbox).await?, Vec::new());
    let spinner = output::progress(None, "reading the slot");
    while messages.len() < args.limit as usize
        && let Some(mut message) = reader.next_before(end).await?
    {
        let size = message.body.len();
        if !args.payload {
            message.body = bytes::Bytes::new();
        }
        messages.push((message, size));
    }
    drop(spinner);

    let owed = target.record.as_ref().map_or(0, Record::backfill_left);
    let mut text = if owed > 0 {
        format!("First comes a backfill of {} from the table.\n", output::count(owed, "row"))
    } else {
        String::new()
    };
    text += &if messages.is_empty() { "No messages wait in the slot.".into() } else { super::list(&messages) };
    let mut listed: Vec<Value> = messages.iter().map(|(message, size)| output::describe(message, *size)).collect();
    for (described, (message, _)) in listed.iter_mut().zip(&messages).filter(|_| args.payload) {
        let payload = output::payload(message);
        text += &format!("\n\n{}\n{}", printable(&message.id), printable(&payload));
        described["payload"] = payload.into();
    }
    args.format.report(&json!({"slot": &**target.name, "backfill_rows": owed, "messages": listed}), text);
    Ok(())
}
