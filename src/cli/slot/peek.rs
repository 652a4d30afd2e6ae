//! `outbox-cdc slot peek`

use serde_json::{Value, json};

use crate::{
    cli::{
        flags::{self, Global},
        output::{self, Format},
    },
    outbox::{failure::Result, headers::Header, message::Message, printable},
    postgres::state::record::Record,
};

#[derive(clap::Args)]
pub struct Args {
    /// How many messages to list
    #[arg(long, short = 'n', value_name = "COUNT", default_value_t = 20, value_parser = flags::up_to(100_000))]
    limit: u32,
    /// Show each message in full, with its properties, headers and payload
    #[arg(long, alias = "payloads")]
    payload: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    outbox: flags::Outbox,
}

pub async fn run(global: &Global, args: Args) -> Result<()> {
    let target = super::known(global).await?;
    let narrowed = target.narrowed(&args.outbox).await?;
    let selected = narrowed.names();
    let (mut backlog, mut messages) = (target.backlog(&narrowed.outbox).await?.read().await?, Vec::new());
    let spinner = output::progress(None, "reading the slot");
    while messages.len() < args.limit as usize
        && let Some(mut message) = backlog.next().await?
    {
        if !message.is_from(selected.as_deref()) {
            continue;
        }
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
    let mut listed: Vec<Value> = messages.iter().map(|(message, size)| describe(message, *size)).collect();
    for (described, (message, _)) in listed.iter_mut().zip(&messages).filter(|_| args.payload) {
        let payload = output::payload(message);
        let shape = json!({"properties": described["properties"], "headers": described["headers"]}).to_string();
        text += &format!("\n\n{}\n{}\n{}", printable(&message.id), printable(&shape), printable(&payload));
        described["payload"] = payload.into();
    }
    args.format.report(&json!({"slot": &**target.name, "backfill_rows": owed, "messages": listed}), text);
    Ok(())
}

/// The message as the flags shape it, so that they can be tried before anything is sent.
fn describe(message: &Message, size: usize) -> Value {
    let mut described = output::describe(message, size);
    described["headers"] = Header::Table(message.headers().cloned().collect()).to_json();
    described["properties"] = json!({
        "content_type": message.content_type,
        "content_encoding": message.content_encoding,
        "correlation_id": message.correlation_id,
        "reply_to": message.reply_to,
        "priority": message.priority,
        "expiration_ms": message.expiration_ms,
    });
    described["scheduled_for"] = json!(message.scheduled_for.map(output::instant));
    described["skipped"] = message.is_left_out.into();
    described
}
