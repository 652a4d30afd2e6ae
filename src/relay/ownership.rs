//! Waits for the slot's lock as a standby, and watches over it as the owner.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::{Options, preflight::open_table, progress::Progress};
use crate::{
    net::Input,
    outbox::failure::{Failure, Result},
    postgres::{continuity::Identity, lock::Lock, server::Server},
};

const STANDBY_POLL: Duration = Duration::from_millis(400);
const GUARD_POLL: Duration = Duration::from_secs(1);

pub async fn acquire(
    options: &Options,
    progress: &Progress,
    remembered: &mut Option<Identity>,
) -> Result<(Server, Lock)> {
    let (mut server, sql) = Server::connect(&options.database).await?;
    // A stream outruns the walsender, which writes a row at a time. A queue does not, and would gain nothing.
    if options.rules.to_stream {
        server.wal_input = Input::SmallWrites;
    }
    let lock = Lock::for_relay(sql, &options.slot).await?;
    progress.update(|now| now.postgres_up = true);
    if lock.try_own().await? {
        return Ok((server, lock));
    }
    tracing::info!("standing by: another process owns the slot {}", options.slot);
    // What this process knew of the slot goes stale while another one works on it.
    *remembered = None;
    progress.update(|now| now.oldest_pending = None);
    let wait = async {
        while !lock.try_own().await? {
            tokio::time::sleep(STANDBY_POLL).await;
        }
        Ok(())
    };
    // A standby with a wrong flag or password must fail now, and not on the night that it is needed.
    let rehearse = async {
        open_table(options, &lock.sql).await?;
        match options.broker.connect(None).await {
            Ok(publisher) => publisher.close().await,
            Err(failure) if failure.is_transient() => tracing::warn!("{failure}"),
            Err(failure) => return Err(failure),
        }
        std::future::pending().await
    };
    tokio::select! {
        result = wait => result,
        result = rehearse => result,
    }?;
    Ok((server, lock))
}

/// Ends if the lock's connection does. That also frees a Postgres that is shutting down, which closes
/// ordinary sessions first and then waits for the walsender.
pub async fn guard(lock: &Lock, stop: &CancellationToken) -> Failure {
    loop {
        tokio::time::sleep(GUARD_POLL).await;
        match lock.is_wanted().await {
            Ok(true) if !stop.is_cancelled() => {
                tracing::info!("yielding the slot to a command");
                stop.cancel();
            }
            Ok(_) => {}
            Err(failure) => return failure,
        }
    }
}
