//! The lease by which one process at a time polls for a slot's name. Unlike a lock it needs no session.

use super::{lock, name::SlotName, sql::Sql};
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
        Ok(sql.execute(&statement, &[&&*self.slot, &self.holder]).await? == 1)
    }

    /// Returns false if another process has taken it.
    pub async fn renew(&self, sql: &Sql) -> Result<bool> {
        let statement = format!(
            "UPDATE outbox_cdc.leases SET expires_at = clock_timestamp() + interval '{DURATION}'
             WHERE slot = $1 AND holder = $2"
        );
        Ok(sql.execute(&statement, &[&&*self.slot, &self.holder]).await? == 1)
    }

    pub async fn release(&self, sql: &Sql) -> Result<()> {
        let statement = "DELETE FROM outbox_cdc.leases WHERE slot = $1 AND holder = $2";
        sql.execute(statement, &[&&*self.slot, &self.holder]).await.map(drop)
    }
}
