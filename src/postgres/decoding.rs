//! Starts logical decoding with streaming on or off, and switches between the two.

use std::time::Duration;

use tokio_postgres::types::PgLsn;

use super::{identifier, pgoutput::Xid, replication::Replication, server::Server, sql::Sql};
use crate::{
    net,
    outbox::{
        definition::Definition,
        failure::{Failure, Result},
        lsn::Lsn,
    },
};

/// A walsender that does not end its stream within this time has its connection closed instead.
const FINISH_TIMEOUT: Duration = Duration::from_secs(2);
/// A walsender deletes what it has spilled before it lets go of the slot.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct Decoding {
    slot: String,
    options: String,
    pub is_streaming: bool,
}

impl Decoding {
    pub fn new(slot: &str, definition: &Definition, is_streaming: bool) -> Self {
        // The replication grammar knows no backslash escapes, so a doubled quote is all it takes.
        let publication = identifier(&definition.publication).replace('\'', "''");
        let messages = if definition.message_prefix.is_some() { ", messages 'true'" } else { "" };
        let options = format!("proto_version '2', publication_names '{publication}'{messages}");
        Self { slot: slot.into(), options, is_streaming }
    }

    pub fn command(&self, from: Lsn) -> String {
        let Self { slot, options, is_streaming } = self;
        format!("START_REPLICATION SLOT {} LOGICAL {from} ({options}, streaming '{is_streaming}')", identifier(slot))
    }

    /// Postgres ends a second stream on the same connection at once, so this takes a new one.
    pub async fn restart(
        &self,
        server: &Server,
        sql: &Sql,
        old: Option<Replication>,
        from: Lsn,
    ) -> Result<Replication> {
        if let Some(old) = old {
            net::within(FINISH_TIMEOUT, old.finish()).await.ok();
        }
        let released = net::within(RELEASE_TIMEOUT, self.wait_until_released(sql)).await;
        released.map_err(|failure| failure.during("waiting for Postgres to release the slot"))?;
        let mut replication = Replication::connect(server).await?;
        replication.start(&self.command(from)).await?;
        // Postgres would silently start at the slot's position if that were later.
        let query = "SELECT EXISTS (SELECT FROM pg_replication_slots
                                    WHERE slot_name = $1 AND active AND confirmed_flush_lsn <= $2)";
        if !sql.value::<bool>(query, &[&self.slot.as_str(), &PgLsn::from(from.0)]).await? {
            return Err(Failure::outage("something else has moved the slot"));
        }
        Ok(replication)
    }

    async fn wait_until_released(&self, sql: &Sql) -> Result<()> {
        let query = "SELECT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = $1 AND active)";
        while sql.value::<bool>(query, &[&self.slot.as_str()]).await? {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }

    /// Whether a new start would decode nothing up to `lsn`. Every transaction that was open there has then ended.
    pub async fn restarts_after(&self, sql: &Sql, lsn: Lsn) -> Result<bool> {
        let query = "SELECT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = $1 AND restart_lsn > $2)";
        sql.value(query, &[&self.slot.as_str(), &PgLsn::from(lsn.0)]).await
    }
}

/// For subtransactions whose parent's commit is in the WAL. That commit may not be visible yet, but a rollback before
/// it is. False also if Postgres has forgotten one of them.
pub async fn none_rolled_back(sql: &Sql, subxids: &[Xid]) -> Result<bool> {
    // An id's epoch is the one that puts it nearest to the present.
    let query = "
        SELECT bool_and(coalesce(pg_xact_status((present + distance)::text::xid8), 'aborted') <> 'aborted')
        FROM unnest($1) id,
             LATERAL (SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint) a(present),
             LATERAL (SELECT (id::bigint - present)::bit(32)::int) b(distance)";
    sql.value(query, &[&subxids.to_vec()]).await
}
