//! Waits out commits that are in the WAL and that no query can see yet.
//!
//! A commit is in that state for as long as it waits for a synchronous standby. If the slot jumped over it
//! meanwhile, its rows would be neither carried nor found when the skipped rows are listed.

use std::time::{Duration, Instant};

use super::{
    outbox_table::OutboxTable,
    sql::Sql,
    state::record::{Blocker, Record},
};
use crate::outbox::failure::Result;

const POLL: Duration = Duration::from_millis(50);
const QUIET_WAIT: Duration = Duration::from_secs(1);

/// Returns once the transactions that are writing to the table now have ended, if there is a standby to
/// wait for. An ordinary role cannot see what another's session waits on, so an open one is awaited too.
/// A long wait is logged, and saved for `status` to show if the slot has a record yet.
pub async fn await_current(sql: &Sql, outbox: &OutboxTable, mut record: Option<&mut Record>) -> Result<()> {
    let query = "
        SELECT array_agg(DISTINCT virtualtransaction),
               string_agg(DISTINCT coalesce('process ' || pid, 'a prepared transaction'), ', ')
        FROM pg_locks
        WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
          AND relation = ANY($1) AND mode = 'RowExclusiveLock' AND granted
          AND coalesce(virtualtransaction = ANY($2), current_setting('synchronous_standby_names') <> '')";
    let leaves: Vec<u32> = outbox.leaves.iter().map(|leaf| leaf.oid).collect();
    let (mut awaited, mut warn_at) = (None::<Vec<String>>, Some(Instant::now() + QUIET_WAIT));
    loop {
        let row = sql.query_one(query, &[&leaves, &awaited]).await?;
        let Some(who) = row.try_get::<_, Option<&str>>(1)? else { return Ok(()) };
        if warn_at.take_if(|at| *at < Instant::now()).is_some() {
            let table = &outbox.table.qualified;
            let blocker = Blocker::new(
                format!("waiting for {who}, whose write to {table} is open or waits for a synchronous standby"),
                "let it finish, or end it with pg_terminate_backend",
            );
            tracing::warn!("{blocker}");
            if let Some(record) = record.take() {
                record.blocker = Some(blocker);
                record.save(sql).await?;
            }
        }
        awaited = row.try_get(0)?;
        tokio::time::sleep(POLL).await;
    }
}
