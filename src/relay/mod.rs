//! The relay: owns a slot, and moves its messages to the broker for as long as it runs.
//!
//! Everything here runs as futures of one task on one thread, so state is shared through cells, and
//! nothing can change between two awaits.

mod deduplication;
pub mod delivery;
mod holder;
mod keeper;
pub mod link;
mod log;
mod ownership;
mod phases;
mod preflight;
pub mod progress;
mod retention;
mod retrier;
mod session;
pub mod setup;
mod shared;
mod streaming;
mod verdicts;

use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

pub use self::log::instance;
use self::{
    progress::{Progress, Snapshot},
    shared::Ending,
};
use crate::{
    net::secret::Secret,
    outbox::{
        backoff,
        definition::Definition,
        failure::{Failure, Result},
        window::Rules,
    },
    postgres::{name::SlotName, state::record::Start},
    rabbitmq::Broker,
};

/// Time for the last status update and the goodbyes, after the drain has had its share.
const LAST_WORDS: Duration = Duration::from_secs(3);

/// Makes the relay's definition from its flags and the one stored, if any.
pub type Define = Box<dyn Fn(Option<&Definition>) -> Result<Definition>>;

pub struct Options {
    pub slot: SlotName,
    pub database: Secret,
    pub broker: Broker,
    pub define: Define,
    pub rules: Rules,
    pub start: Start,
    pub failover: bool,
    pub max_attempts: u32,
    pub mark_published: bool,
    pub retention: Option<Retention>,
    pub exit_when_drained: bool,
    pub shutdown_timeout: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub age: Duration,
    pub detach: bool,
}

/// Returns when `shutdown` is cancelled, the outbox is drained if that was asked for, or an operator is needed.
pub async fn run(options: &Options, progress: &Progress, shutdown: &CancellationToken) -> Result<()> {
    options.broker.endpoints()?;
    let deadline = async {
        shutdown.cancelled().await;
        tokio::time::sleep(options.shutdown_timeout + LAST_WORDS).await;
        tracing::warn!("stopping without an answer from Postgres; what was not confirmed will be sent again");
        stopped(options)
    };
    tokio::select! {
        biased;
        result = reconnect(options, progress, shutdown) => result,
        result = deadline => result,
    }
}

/// No position is carried from one session to the next. Each starts from the slot, so a position from a
/// history that a restore or a failover has erased is never confirmed.
async fn reconnect(options: &Options, progress: &Progress, shutdown: &CancellationToken) -> Result<()> {
    let (mut remembered, mut failures) = (None, 0);
    while !shutdown.is_cancelled() {
        let started = Instant::now();
        let ending = session::run(options, progress, shutdown, &mut remembered).await;
        // What was undelivered still is, and goes on ageing while Postgres is away.
        progress.update(|now| *now = Snapshot { oldest_pending: now.oldest_pending, ..Snapshot::default() });
        match ending {
            Ok(Ending::Drained) => return Ok(()),
            Ok(Ending::Stopped) => failures = 0,
            Err(failure) if failure.is_transient() => {
                failures = if started.elapsed() > Duration::from_secs(10) { 1 } else { failures + 1 };
                tracing::warn!(attempt = failures, error_class = "retry", "{failure}; connecting to Postgres again");
                progress.postgres_reconnects.inc();
                shutdown.run_until_cancelled(tokio::time::sleep(backoff::waiting(failures))).await;
            }
            Err(failure) => return Err(failure),
        }
    }
    stopped(options)
}

/// A script that waits for a drain must not take a signal for one.
fn stopped(options: &Options) -> Result<()> {
    match options.exit_when_drained {
        true => Err(Failure::operator("stopped by a signal before the outbox was drained", "run it again")),
        false => Ok(()),
    }
}
