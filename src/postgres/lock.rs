//! The advisory locks by which one process at a time owns a slot.
//!
//! A relay holds OWNER for as long as it is active. A command that changes the slot first takes
//! COMMAND, which tells the owner to yield and keeps standbys out, and then OWNER. Everyone polls: a
//! session that waits for a lock holds a snapshot, which would stop vacuum for as long as it stood by.

use std::time::{Duration, Instant};

use tokio_postgres::types::Type;

use super::{name::SlotName, sql::Sql};
use crate::{
    net::{RESPONSE_TIMEOUT, within},
    outbox::{
        failure::{Failure, Result},
        stable_hash,
    },
};

/// The first halves of the lock keys. They spell "obx" and a digit.
const OWNER: i32 = 0x6f62_7830;
const COMMAND: i32 = 0x6f62_7831;
pub(super) const HELD: i32 = 0x6f62_7832;
pub(super) const MIGRATION: i32 = 0x6f62_7833;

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
    key: i32,
    pid: i32,
}

impl Lock {
    pub async fn for_relay(sql: Sql, slot: &SlotName) -> Result<Self> {
        let query = format!("SELECT pg_backend_pid(), set_config('idle_session_timeout', '{RELAY_SILENCE}', false)");
        let pid = within(RESPONSE_TIMEOUT, sql.query_typed_one(&query, &[])).await?.try_get(0)?;
        Ok(Self { sql, key: key(slot), pid })
    }

    pub async fn try_own(&self) -> Result<bool> {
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
        let query = format!("SELECT {condition}, pg_backend_pid()");
        let row = within(RESPONSE_TIMEOUT, self.sql.query_typed_one(&query, &[(&self.key, Type::INT4)])).await?;
        if row.try_get::<_, i32>(1)? != self.pid {
            let cause = "a connection pooler moved the session to another server process";
            return Err(Failure::operator(cause, "point --database-url at Postgres itself"));
        }
        Ok(row.try_get(0)?)
    }

    /// Takes the slot from whichever relay has it, and keeps all relays out until the lock is dropped.
    pub async fn seize(sql: Sql, slot: &SlotName) -> Result<Self> {
        let pid = sql.query_one_scalar("SELECT pg_backend_pid()", &[]).await?;
        let lock = Self { sql, key: key(slot), pid };
        if !lock.take(COMMAND).await? {
            return Err(Failure::operator(
                format!("another command is changing the slot {slot}"),
                "run this one when it has finished",
            ));
        }
        if !lock.take(OWNER).await? {
            lock.sql
                .execute("SELECT pg_terminate_backend($1)", &[&owner(&lock.sql, slot).await?.map(|owner| owner.pid)])
                .await?;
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

#[derive(Clone, Debug)]
pub struct Owner {
    pub pid: i32,
    pub address: Option<String>,
}

pub async fn owner(sql: &Sql, slot: &SlotName) -> Result<Option<Owner>> {
    let query = "SELECT l.pid, host(a.client_addr) FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid)
                 WHERE locktype = 'advisory' AND granted AND classid = $1 AND objid = $2 AND objsubid = 2
                   AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    let row = sql.query_opt(query, &[&(OWNER as u32), &(key(slot) as u32)]).await?;
    row.map(|row| Ok(Owner { pid: row.try_get(0)?, address: row.try_get(1)? })).transpose()
}
