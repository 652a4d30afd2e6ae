//! `outbox-cdc held`

mod add;
mod change;
mod discard;
mod list;
mod retry;
mod selection;

use self::{list::Listing, retry::Correction, selection::Selection};
use super::{
    flags::{self, Global},
    output::{Consent, Format},
    target::Target,
};
use crate::outbox::failure::{Failure, Result};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List held, failed and scheduled messages, oldest first
    List(Listing),
    /// Show held messages in full
    Show {
        #[command(flatten)]
        listing: Listing,
        /// Show the payloads too
        #[arg(long)]
        payload: bool,
    },
    /// Set aside the message that the relay is waiting on, or every message of a type, so that the rest can flow
    Add {
        /// The message's id, as `status` shows it
        #[arg(required_unless_present = "event_type")]
        id: Option<String>,
        /// Set aside every message of this type, now and later, until `held retry --event-type` ends that
        #[arg(long, value_name = "TYPE", conflicts_with = "id")]
        event_type: Option<String>,
        /// Has no effect, because this command does not ask
        #[arg(long, short)]
        yes: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Have the relay try held messages again now, or send scheduled ones early, with corrections if given
    Retry {
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        correction: Correction,
        #[command(flatten)]
        consent: Consent,
    },
    /// Give up on held messages, or cancel scheduled ones; those queued behind them go on
    Discard {
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        consent: Consent,
    },
}

pub async fn run(global: &Global, command: Command) -> Result<()> {
    let target = Target::with_receipts(global, &flags::Outbox::default()).await?;
    if target.record.is_none() {
        let cause = format!("no relay has read the slot {} yet, so nothing is held", target.name);
        return Err(Failure::operator(cause, "start the relay"));
    }
    match command {
        Command::List(listing) => list::run(&target, &listing, None).await,
        Command::Show { listing, payload } => list::run(&target, &listing, Some(payload)).await,
        Command::Add { event_type: Some(kind), format, .. } => add::pause(&target, kind.trim(), &format).await,
        Command::Add { id, format, .. } => add::run(&target, id.unwrap_or_default().trim(), &format).await,
        Command::Retry { selection, correction, consent } => {
            retry::run(&target, &selection, correction, &consent).await
        }
        Command::Discard { selection, consent } => discard::run(&target, &selection, &consent).await,
    }
}
