//! `--retention`: prunes the table from within the relay.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use super::{Retention, shared::Session};
use crate::{
    outbox::failure::{Failure, Result},
    postgres::{
        outbox_table::OutboxTable,
        prune::{self, Plan, Scope},
        sql::Sql,
    },
};

const INTERVAL: Duration = Duration::from_secs(60);

/// Fails at start if pruning could never work.
pub async fn check(sql: &Sql, outbox: &OutboxTable, retention: Retention) -> Result<()> {
    Plan::make(sql, outbox, scope(sql, retention).await?).await?;
    let table = &outbox.table.qualified;
    let probe = sql.batch_execute(&format!("DELETE FROM {table} WHERE false")).await;
    probe.map_err(|error| Failure::from(error).if_denied(format!("GRANT DELETE ON {table} to the role")))
}

/// A failure here is reported and tried again. It is no reason to stop delivering.
pub async fn run(session: &Session<'_>) -> Infallible {
    if session.options.retention.is_none() {
        return std::future::pending().await;
    }
    let mut pause = Duration::from_secs(1);
    loop {
        tokio::time::sleep(pause).await;
        let started = Instant::now();
        if let Err(failure) = once(session).await {
            tracing::warn!("cannot prune: {failure}");
        }
        // Without the index on the creation time each pass reads the whole table, and then they are rarer.
        pause = (pause * 2).min(INTERVAL).min(session.options.retention.map_or(INTERVAL, |retention| retention.age));
        pause = pause.max(started.elapsed() * 10).max(Duration::from_secs(1));
    }
}

pub async fn once(session: &Session<'_>) -> Result<()> {
    let Some(retention) = session.options.retention else { return Ok(()) };
    let sql = session.server.sql().await?;
    // Read anew, because partitions come and go.
    let outbox = OutboxTable::open(&sql, session.outbox.definition.clone()).await?;
    let plan = Plan::make(&sql, &outbox, scope(&sql, retention).await?).await?;
    if let Some(obstacle) = plan.obstacles.first() {
        tracing::warn!("nothing is pruned, because {obstacle}");
        return Ok(());
    }
    let pruned = plan.run(&sql, |_| {}).await?;
    tracing::debug!(rows = pruned.rows, "pruned");
    for partition in pruned.partitions {
        tracing::info!("{} the expired partition {partition}", if retention.detach { "detached" } else { "dropped" });
    }
    Ok(())
}

async fn scope(sql: &Sql, retention: Retention) -> Result<Scope> {
    Ok(Scope { before: prune::ago(sql, retention.age).await?, include_unproven: false, detach: retention.detach })
}
