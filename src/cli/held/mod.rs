//! `outbox-cdc held`

mod add;
mod change;
mod discard;
mod list;
mod retry;
mod selection;

use self::{list::Listing, retry::Correction, selection::Selection};
use super::{
    flags::Global,
    output::{Consent, Format},
    target::Target,
};
use crate::{
    outbox::failure::{Failure, Result},
    postgres::state,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List held and failed messages, oldest first
    List(Listing),
    /// Show held messages in full
    Show {
        #[command(flatten)]
        listing: Listing,
        /// Show the payloads too
        #[arg(long)]
        payload: bool,
    },
    /// Set aside the message that the relay is waiting on, so that the rest can flow
    Add {
        /// The message's id, as `status` shows it
        id: String,
        /// Accepted for symmetry; this command destroys nothing and does not ask
        #[arg(long, short)]
        yes: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Have the relay try held messages again now, with corrections if given
    Retry {
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        correction: Correction,
        #[command(flatten)]
        consent: Consent,
    },
    /// Give up on held messages; those queued behind them go on
    Discard {
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        consent: Consent,
    },
}

pub async fn run(global: &Global, command: Command) -> Result<()> {
    let target = Target::known(global).await?;
    if target.record.is_none() {
        let cause = format!(
            "no relay has kept a record of the slot {} that this role can read, so nothing is held",
            target.name
        );
        return Err(Failure::operator(cause, state::GRANT));
    }
    match command {
        Command::List(listing) => list::run(&target, &listing, None).await,
        Command::Show { listing, payload } => list::run(&target, &listing, Some(payload)).await,
        Command::Add { id, format, .. } => add::run(&target, id.trim(), &format).await,
        Command::Retry { selection, correction, consent } => {
            retry::run(&target, &selection, correction, &consent).await
        }
        Command::Discard { selection, consent } => discard::run(&target, &selection, &consent).await,
    }
}
