//! The relay: owns a slot, and moves its messages to the broker for as long as it runs.
//!
//! `outbox::delivery` decides what is sent and confirmed. `driver` gives it a source, a link to the broker and a store.
//! `session` runs one driver for the backfill, the WAL or polling, and one beside it for held messages.

mod deduplication;
mod driver;
mod link;
mod log;
mod ownership;
pub mod preflight;
pub mod progress;
pub mod replay;
mod reporter;
mod retrier;
mod session;
pub mod setup;
mod sources;
mod store;
mod upkeep;

use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

pub use self::log::instance;
use self::progress::{Progress, Snapshot};
use crate::{
    net::secret::Secret,
    outbox::{
        backoff,
        definition::{Definition, Source},
        delivery::{Ending, Rules},
        failure::{Failure, Result},
    },
    postgres::{name::SlotName, state::record::Start},
    rabbitmq::Broker,
};

/// Time for the last save, the last status update and the closing of connections, after the drain has had its share.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);
/// A session that lasted this long has worked, so the pauses between attempts start over.
const STABLE_SESSION: Duration = Duration::from_secs(10);

/// Makes the relay's definition from its flags and the one stored, if any.
pub type Define = Box<dyn Fn(Option<&Definition>) -> Result<Definition>>;

pub struct Options {
    pub slot: SlotName,
    pub database: Secret,
    pub broker: Broker,
    pub define: Define,
    pub source: Source,
    pub poll_interval: Duration,
    pub rules: Rules,
    /// `None` unless `--start-from` is given.
    pub start: Option<Start>,
    pub failover: bool,
    pub max_attempts: u32,
    pub mark_published: bool,
    pub retention: Option<Retention>,
    pub wait_for_table: bool,
    pub allow_public_emit: bool,
    pub exit_when_drained: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub age: Duration,
    pub detach: bool,
}

impl Options {
    /// The marks are a poller's cursor.
    pub fn marks_rows(&self) -> bool {
        self.mark_published || self.source == Source::Poll
    }
}

/// Returns when `shutdown` is cancelled, the outbox is drained if that was asked for, or an operator is needed.
pub async fn run(options: &Options, progress: &Progress, shutdown: &CancellationToken) -> Result<()> {
    options.broker.endpoints()?;
    let deadline = async {
        shutdown.cancelled().await;
        tokio::time::sleep(options.rules.shutdown_timeout + SHUTDOWN_GRACE).await;
        tracing::warn!("stopping without an answer from Postgres; what was not confirmed will be sent again");
        stopped(options)
    };
    tokio::select! {
        biased;
        result = reconnect(options, progress, shutdown) => result,
        result = deadline => result,
    }
}

/// No position is carried from one session to the next. Each starts from what the database has, so a position from a
/// history that a restore or a failover has erased is never confirmed.
async fn reconnect(options: &Options, progress: &Progress, shutdown: &CancellationToken) -> Result<()> {
    let mut failures = 0;
    while !shutdown.is_cancelled() {
        let started = Instant::now();
        let ending = session::run(options, progress, shutdown).await;
        progress.update(Snapshot::reset);
        let failure = match ending {
            Ok(Ending::Drained) => return Ok(()),
            Ok(Ending::Stopped) => {
                failures = 0;
                continue;
            }
            Err(failure) => failure,
        };
        failures = if started.elapsed() > STABLE_SESSION { 1 } else { failures + 1 };
        match failure {
            Failure::LoginRefused(_) if progress.snapshot().has_run => log::refused_login(&failure, failures),
            _ if failure.is_transient() => {
                tracing::warn!(attempt = failures, error_class = "retry", "{failure}; connecting to Postgres again");
            }
            _ => return Err(failure),
        }
        progress.postgres_reconnects.inc();
        shutdown.run_until_cancelled(tokio::time::sleep(backoff::waiting(failures))).await;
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
