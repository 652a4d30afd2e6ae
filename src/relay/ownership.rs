//! Waits as a standby until this process may be the active one, and then watches over that right.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::{Options, preflight, progress::Progress, setup::Setup};
use crate::{
    net::Input,
    outbox::{
        definition::Source,
        failure::{Failure, Report, Result},
    },
    postgres::{
        lease::{self, Lease},
        lock::Lock,
        server::Server,
        slot::Slot,
        sql::Sql,
        state::{self, record::Record},
    },
};

const STANDBY_POLL: Duration = Duration::from_millis(400);
const GUARD_POLL: Duration = Duration::from_secs(1);
const TABLE_POLL: Duration = Duration::from_secs(1);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(1);

pub enum Ownership {
    Lock(Lock),
    /// With a connection that does nothing else.
    Lease(Lease, Sql),
}

impl Ownership {
    pub async fn acquire(options: &Options, progress: &Progress) -> Result<(Server, Self)> {
        let (mut server, sql) = Server::connect(&options.database).await?;
        // A stream outruns the walsender, which writes a row at a time. A queue does not, and would gain nothing.
        if options.rules.to_stream {
            server.wal_input = Input::SmallWrites;
        }
        progress.update(|now| now.postgres_up = true);
        if options.wait_for_table {
            wait_for_table(options, &sql).await?;
        }
        let ownership = match options.source {
            Source::Wal => Self::Lock(Lock::for_relay(&server, sql, &options.slot).await?),
            Source::Poll => {
                prepare_for_lease(options, &server, &sql).await?;
                Self::Lease(Lease::new(&options.slot), sql)
            }
        };
        if !ownership.try_own().await? {
            tracing::info!("standing by: another process owns the slot {}", options.slot);
            progress.update(|now| now.oldest_pending = None);
            tokio::select! {
                result = ownership.wait() => result?,
                Err(failure) = check_as_standby(options, &server, progress) => return Err(failure),
            }
        }
        // A poller may have taken its lease at the same moment. Each looks for the other afterwards.
        if let Self::Lock(lock) = &ownership
            && lease::is_taken(&lock.sql, &options.slot).await?
        {
            return Err(Failure::Superseded(Report::without_remedy("another relay has begun to poll")));
        }
        Ok((server, ownership))
    }

    async fn try_own(&self) -> Result<bool> {
        match self {
            Self::Lock(lock) => lock.try_own().await,
            Self::Lease(lease, sql) => lease.take(sql).await,
        }
    }

    async fn wait(&self) -> Result<()> {
        while !self.try_own().await? {
            tokio::time::sleep(STANDBY_POLL).await;
        }
        Ok(())
    }

    /// A connection on which short questions about the catalogs may be asked.
    pub fn shared_connection(&self) -> Option<&Sql> {
        if let Self::Lock(lock) = self { Some(&lock.sql) } else { None }
    }

    /// Ends if the right is lost, or its connection is. That also frees a Postgres that is shutting down, which closes
    /// ordinary sessions first and then waits for the walsender.
    pub async fn guard(&self, stop: &CancellationToken) -> Failure {
        let sql = match self {
            Self::Lock(lock) => &lock.sql,
            Self::Lease(_, sql) => sql,
        };
        loop {
            // What is sent from then on cannot be recorded, and would be sent again.
            tokio::time::timeout(GUARD_POLL, sql.closed()).await.ok();
            if let Err(failure) = self.check(stop).await {
                return failure;
            }
        }
    }

    async fn check(&self, stop: &CancellationToken) -> Result<()> {
        match self {
            Self::Lock(lock) if lock.is_wanted().await? && !stop.is_cancelled() => {
                tracing::info!("yielding the slot to a command");
                stop.cancel();
            }
            Self::Lease(lease, sql) if !lease.renew(sql).await? => {
                return Err(Failure::Superseded(Report::without_remedy("another relay has taken over the lease")));
            }
            _ => {}
        }
        Ok(())
    }

    /// Spares a standby the wait for the lease to run out. Its own connection may be in the middle of a renewal.
    pub async fn release(self, server: &Server) {
        if let Self::Lease(lease, sql) = self {
            drop(sql);
            let released = async { lease.release(&server.sql().await?).await };
            tokio::time::timeout(RELEASE_TIMEOUT, released).await.ok();
        }
    }
}

/// The lease is kept in the schema, and a first start that is refused must leave none behind.
async fn prepare_for_lease(options: &Options, server: &Server, sql: &Sql) -> Result<()> {
    let setup = Setup { server, sql, slot: &options.slot, failover: false };
    let is_first_start = Record::load(sql, &options.slot).await?.is_none();
    if !is_first_start && state::access(sql).await? == state::CURRENT {
        return state::check_privileges(sql).await;
    }
    let mut outbox = preflight::open(options, sql).await?;
    if is_first_start && Slot::find(sql, &options.slot).await?.is_none() {
        let checked = setup.check_is_only_slot(&outbox).await;
        // The record that it found may be that of a twin which is starting too.
        if Record::load(sql, &options.slot).await?.is_none() {
            checked?;
        }
    }
    setup.prepare(&mut outbox, options.start).await
}

async fn wait_for_table(options: &Options, sql: &Sql) -> Result<()> {
    let mut is_logged = false;
    while let Err(failure @ Failure::NoTable(_)) = preflight::open(options, sql).await {
        if !is_logged {
            tracing::info!("{}; waiting for it, as --wait-for-table says", failure.cause());
            is_logged = true;
        }
        tokio::time::sleep(TABLE_POLL).await;
    }
    Ok(())
}

/// A standby with a wrong flag or password must fail now, and not on the night that it is needed.
async fn check_as_standby(options: &Options, server: &Server, progress: &Progress) -> Result<()> {
    preflight::open(options, &server.sql().await?).await?;
    match options.broker.connect(None).await {
        Ok(publisher) => publisher.close().await,
        Err(failure) if failure.is_transient() => tracing::warn!("{failure}"),
        Err(failure) => return Err(failure),
    }
    progress.update(|now| now.has_run = true);
    Ok(())
}
