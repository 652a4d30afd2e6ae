//! The lease by which one process at a time polls for a slot's name. Unlike a lock it needs no session.

use super::{
    lock,
    name::SlotName,
    sql::Sql,
    state::{self, Access},
};
use crate::outbox::failure::Result;

/// A relay that has not renewed for this long is frozen or cut off, and a standby takes over.
const DURATION: &str = "5 seconds";

pub struct Lease {
    slot: SlotName,
    holder: String,
}

impl Lease {
    pub fn new(slot: &SlotName) -> Self {
        Self { slot: slot.clone(), holder: uuid::Uuid::new_v4().to_string() }
    }

    /// Returns whether this process has the lease now. It is refused while a relay reads the WAL under this name.
    pub async fn take(&self, sql: &Sql) -> Result<bool> {
        // The first test spares the database a write for each look that a standby takes.
        let statement = format!(
            "INSERT INTO outbox_cdc.leases AS l
             SELECT $1, $2, host(inet_client_addr()), clock_timestamp() + interval '{DURATION}'
             WHERE NOT EXISTS (SELECT FROM outbox_cdc.leases WHERE slot = $1 AND expires_at > clock_timestamp())
               AND NOT EXISTS ({})
             ON CONFLICT (slot) DO UPDATE SET (holder, address, expires_at) = ($2, excluded.address, excluded.expires_at)
             WHERE l.expires_at <= clock_timestamp()",
            lock::owner_query(&self.slot)
        );
        Ok(sql.execute(&statement, &[&&*self.slot, &self.holder]).await? == 1 && self.is_alone(sql).await?)
    }

    /// A relay that reads the WAL may have taken its lock at the same moment. Each looks for the other afterwards.
    async fn is_alone(&self, sql: &Sql) -> Result<bool> {
        let is_alone = sql.rows(&lock::owner_query(&self.slot), &[]).await?.is_empty();
        if !is_alone {
            self.release(sql).await?;
        }
        Ok(is_alone)
    }

    /// Returns false if another process has taken it, or has begun to read the WAL since it ran out.
    pub async fn renew(&self, sql: &Sql) -> Result<bool> {
        let statement = format!(
            "UPDATE outbox_cdc.leases SET expires_at = clock_timestamp() + interval '{DURATION}'
             WHERE slot = $1 AND holder = $2 AND (expires_at > clock_timestamp() OR NOT EXISTS ({}))",
            lock::owner_query(&self.slot)
        );
        Ok(sql.execute(&statement, &[&&*self.slot, &self.holder]).await? == 1)
    }

    pub async fn release(&self, sql: &Sql) -> Result<()> {
        let statement = "DELETE FROM outbox_cdc.leases WHERE slot = $1 AND holder = $2";
        sql.execute(statement, &[&&*self.slot, &self.holder]).await.map(drop)
    }
}

/// Takes the lease from whoever has it.
pub async fn revoke(sql: &Sql, slot: &SlotName) -> Result<()> {
    sql.execute("DELETE FROM outbox_cdc.leases WHERE slot = $1", &[&&**slot]).await.map(drop)
}

/// Whether a relay polls under this name now.
pub async fn is_taken(sql: &Sql, slot: &SlotName) -> Result<bool> {
    if !matches!(state::access(sql).await?, Access::Version(2..)) {
        return Ok(false);
    }
    let query = "SELECT EXISTS (SELECT FROM outbox_cdc.leases WHERE slot = $1 AND expires_at > clock_timestamp())";
    sql.value(query, &[&&**slot]).await
}
