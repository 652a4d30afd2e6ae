//! The advisory locks by which one process at a time owns a slot.
//!
//! A relay holds OWNER for as long as it is active. A command that changes the slot first takes
//! COMMAND, which tells the owner to yield and keeps standbys out, and then OWNER. Everyone polls: a
//! session that waits for a lock holds a snapshot, which would stop vacuum for as long as it stood by.

use std::time::{Duration, Instant};

use super::{
    name::SlotName,
    server::Server,
    sql::Sql,
    state::{self, Access},
};
use crate::outbox::{
    failure::{Failure, Result},
    stable_hash,
};

/// The first halves of the lock keys. They spell "obx" and a digit.
const OWNER: i32 = 0x6f62_7830;
const COMMAND: i32 = 0x6f62_7831;
pub(super) const HELD: i32 = 0x6f62_7832;
pub(super) const MIGRATION: i32 = 0x6f62_7833;
pub(super) const SWEEP: i32 = 0x6f62_7834;

/// A relay that is silent for this long is frozen or cut off, and Postgres ends its session.
const RELAY_SILENCE: &str = "15s";
/// How long a command waits for the owner to yield before it ends the owner's session.
const PATIENCE: Duration = Duration::from_secs(20);

pub(super) fn key(slot: &SlotName) -> i32 {
    (stable_hash(slot.as_bytes()) >> 33) as i32
}

/// A connection that does nothing but hold the locks. Dropping it releases them.
pub struct Lock {
    pub sql: Sql,
    slot: SlotName,
    pid: i32,
}

impl Lock {
    pub async fn for_relay(server: &Server, sql: Sql, slot: &SlotName) -> Result<Self> {
        server.check_is_direct()?;
        let query = format!("SELECT pg_backend_pid(), set_config('idle_session_timeout', '{RELAY_SILENCE}', false)");
        Ok(Self { pid: sql.value(&query, &[]).await?, sql, slot: slot.clone() })
    }

    /// Fails to while a relay polls under this name.
    pub async fn try_own(&self) -> Result<bool> {
        if lease_holder(&self.sql, &self.slot).await?.is_some() {
            return Ok(false);
        }
        self.ask(&format!(
            "CASE WHEN pg_try_advisory_xact_lock_shared({COMMAND}, $1)
             THEN pg_try_advisory_lock({OWNER}, $1) ELSE false END"
        ))
        .await
    }

    /// Whether a command is waiting for the slot.
    pub async fn is_wanted(&self) -> Result<bool> {
        self.ask(&format!("NOT pg_try_advisory_xact_lock_shared({COMMAND}, $1)")).await
    }

    async fn ask(&self, condition: &str) -> Result<bool> {
        let row = self.sql.row(&format!("SELECT {condition}, pg_backend_pid()"), &[&key(&self.slot)]).await?;
        if row.try_get::<_, i32>(1)? != self.pid {
            return Err(super::errors::pooler());
        }
        Ok(row.try_get(0)?)
    }

    /// Takes the slot from whichever relay has it, and keeps all relays out until the lock is dropped.
    pub async fn seize(server: &Server, slot: &SlotName) -> Result<Self> {
        server.check_is_direct()?;
        let sql = server.sql().await?;
        let lock = Self { pid: sql.value("SELECT pg_backend_pid()", &[]).await?, sql, slot: slot.clone() };
        if !lock.take(COMMAND).await? {
            let cause = format!("another command is changing the slot {slot}");
            return Err(Failure::operator(cause, "run this one when it has finished"));
        }
        if !lock.take(OWNER).await? {
            lock.sql.script(&format!("SELECT pg_terminate_backend(pid) FROM ({}) owner", owner_query(slot))).await?;
            if !lock.take(OWNER).await? {
                return Err(Failure::operator(
                    format!("the relay does not let go of the slot {slot}"),
                    "stop the relay",
                ));
            }
        }
        Ok(lock)
    }

    async fn take(&self, class: i32) -> Result<bool> {
        let started = Instant::now();
        while !self.ask(&format!("pg_try_advisory_lock({class}, $1)")).await? {
            if started.elapsed() > PATIENCE {
                return Ok(false);
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(true)
    }
}

/// The process that is active on a slot.
#[derive(Clone, Debug)]
pub struct Owner {
    /// Where it connects from.
    pub address: Option<String>,
}

/// Gives the `pid` of the session that holds OWNER.
pub(super) fn owner_query(slot: &SlotName) -> String {
    format!(
        "SELECT pid FROM pg_locks
         WHERE locktype = 'advisory' AND granted AND classid = {OWNER} AND objid = {} AND objsubid = 2
           AND database = (SELECT oid FROM pg_database WHERE datname = current_database())",
        key(slot)
    )
}

pub async fn owner(sql: &Sql, slot: &SlotName) -> Result<Option<Owner>> {
    let query =
        format!("SELECT host(client_addr) FROM ({}) owner LEFT JOIN pg_stat_activity USING (pid)", owner_query(slot));
    match sql.values(&query, &[]).await?.pop() {
        Some(address) => Ok(Some(Owner { address })),
        None => lease_holder(sql, slot).await,
    }
}

async fn lease_holder(sql: &Sql, slot: &SlotName) -> Result<Option<Owner>> {
    if !matches!(state::access(sql).await?, Access::Version(2..)) {
        return Ok(None);
    }
    let query = "SELECT address FROM outbox_cdc.leases WHERE slot = $1 AND expires_at > clock_timestamp()";
    Ok(sql.values(query, &[&&**slot]).await?.pop().map(|address| Owner { address }))
}
