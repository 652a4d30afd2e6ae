//! One term as the slot's owner: stand by, set up, backfill, stream.

use tokio_util::sync::CancellationToken;

use super::{
    Options,
    link::Link,
    ownership::{acquire, guard},
    preflight::{has_state, open_table},
    progress::Progress,
    retention, retrier,
    setup::{Intent, Setup},
    shared::{Ending, Session},
};
use crate::{
    outbox::failure::{Failure, Result},
    postgres::{continuity::Identity, replication::Replication, server::Server, slot},
};

/// `remembered` stands in for the record where none can be stored.
pub async fn run(
    options: &Options,
    progress: &Progress,
    shutdown: &CancellationToken,
    remembered: &mut Option<Identity>,
) -> Result<Ending> {
    let Some(acquired) = shutdown.run_until_cancelled(acquire(options, progress, remembered)).await else {
        return Ok(Ending::Stopped);
    };
    let (server, lock) = acquired?;
    progress.update(|now| now.active = true);
    let stop = shutdown.child_token();
    let mut link = Link::new(&options.broker);
    let ending = tokio::select! {
        biased;
        failure = guard(&lock, &stop) => Err(failure.during(&server)),
        ending = own(options, progress, &server, &stop, &mut link, remembered) => ending,
    };
    if ending.is_ok() {
        link.close().await;
    }
    ending
}

async fn own(
    options: &Options,
    progress: &Progress,
    server: &Server,
    stop: &CancellationToken,
    link: &mut Link<'_>,
    remembered: &mut Option<Identity>,
) -> Result<Ending> {
    let prepared = async {
        let describe = async {
            let sql = server.sql().await?;
            slot::check_wal_level(&sql).await?;
            let outbox = open_table(options, &sql).await?;
            Ok::<_, Failure>((sql, outbox))
        };
        let (described, replication) = tokio::join!(describe, Replication::connect(server));
        let ((sql, outbox), mut replication) = (described?, replication?);
        // A wrong password must show before there is a slot to hold WAL. An outage need not delay the slot.
        if let Err(failure) = link.try_connect(outbox.mapping.fixed_exchange().as_deref()).await
            && !failure.is_transient()
        {
            return Err(failure);
        }
        let setup = Setup { server, sql: &sql, slot: &options.slot, outbox: &outbox, failover: options.failover };
        let has_state = has_state(options, &sql).await?;
        let opened = match has_state {
            true => setup.open(&mut replication, options.start, Intent::Relay).await?,
            false => setup.open_unrecorded(&mut replication, remembered.as_ref()).await?,
        };
        Ok((sql, outbox, replication, has_state, opened))
    };
    let Some(prepared) = stop.run_until_cancelled(prepared).await else { return Ok(Ending::Stopped) };
    let (sql, outbox, replication, has_state, (record, confirmed)) = prepared?;
    *remembered = Some(record.identity.clone());

    let (ledger, held) = Default::default();
    let session = Session { options, progress, server, sql: &sql, outbox: &outbox, stop, has_state, ledger, held };
    let ending = tokio::select! {
        ending = session.deliver(record, confirmed, replication, link) => ending,
        Err(failure) = retrier::run(&session) => Err(failure),
        never = retention::run(&session) => match never {},
    }?;
    if ending == Ending::Drained {
        retention::once(&session).await?;
    }
    Ok(ending)
}
