//! `outbox-cdc status`

mod overview;
mod reading;
mod watch;

use std::time::Duration;

use self::reading::Status;
use super::{
    flags::{self, Global},
    output::{self, Format},
};
use crate::outbox::failure::Result;

/// How long to count a backlog before settling for a lower bound.
const COUNTING_TIME: Duration = Duration::from_millis(1500);

#[derive(clap::Args)]
pub struct Args {
    /// Keep the view up to date, with the rate, the lag over time and the time to drain
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    outbox: flags::Outbox,
}

pub async fn run(global: &Global, args: Args) -> Result<()> {
    if global.slot.is_none() && !args.watch {
        return overview::run(global, &args.format).await;
    }
    if args.watch {
        return watch::run(global, &args.outbox, &args.format).await;
    }
    let status = Status::read(global, &args.outbox, COUNTING_TIME).await?;
    args.format.report(&serde_json::json!(status), output::table(["", ""], status.rows()));
    Ok(())
}
