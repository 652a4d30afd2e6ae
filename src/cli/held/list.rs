//! `outbox-cdc held list` and `held show`

use serde_json::{Value, json};

use super::selection::{Selection, describe, no_match, table};
use crate::{
    cli::{
        flags,
        output::{self, Format},
        target::Target,
    },
    outbox::{failure::Result, headers::Header, printable},
    postgres::state::held::{Filter, Listed},
};

#[derive(clap::Args)]
pub struct Listing {
    #[command(flatten)]
    selection: Selection,
    /// Include messages released or discarded in the last 7 days
    #[arg(long)]
    closed: bool,
    /// How many messages to list
    #[arg(long, short = 'n', value_name = "COUNT", default_value_t = 100, value_parser = flags::up_to(100_000))]
    limit: u32,
    #[command(flatten)]
    format: Format,
}

/// `in_full` says whether to show the payloads as well.
pub async fn run(target: &Target<'_>, listing: &Listing, in_full: Option<bool>) -> Result<()> {
    let filter = Filter { closed: listing.closed, ..listing.selection.filter(target).await? };
    let (total, _) = target.held().count(&filter).await?;
    let listed = target.held().list(&filter, listing.limit, in_full == Some(true)).await?;
    let mut messages: Vec<Value> = listed.iter().map(describe).collect();
    let mut text = match in_full {
        Some(_) if listed.is_empty() => return Err(no_match()),
        None if listed.is_empty() => "No messages are held.".into(),
        None => table(target, &listed, total),
        Some(with_payload) => {
            for (described, Listed { message, .. }) in messages.iter_mut().zip(&listed) {
                described["headers"] = Header::Table(message.headers().cloned().collect()).to_json();
                if with_payload {
                    described["payload"] = output::payload(message).into();
                }
            }
            let fields = |described: &Value| {
                let present = described.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
                output::table(
                    ["", ""],
                    present.map(|(name, value)| {
                        [name.clone(), value.as_str().map_or_else(|| value.to_string(), String::from)]
                    }),
                )
            };
            messages.iter().map(fields).collect::<Vec<_>>().join("\n\n")
        }
    };
    let paused = target.held().paused_types().await?;
    if !paused.is_empty() {
        text += &format!("\nEvery message of these types is set aside: {}", printable(&paused.join(", ")));
    }
    let json = json!({"slot": &**target.name, "total": total, "messages": messages, "paused_event_types": paused});
    listing.format.report(&json, text);
    Ok(())
}
