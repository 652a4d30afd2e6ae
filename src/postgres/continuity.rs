//! Checks that a slot has carried every insert since it was last seen.

use serde::{Deserialize, Serialize};

use super::{
    RESET,
    name::SlotName,
    outbox_table::OutboxTable,
    publication,
    replication::{Replication, System},
    server::Server,
    slot::Slot,
    sql::Sql,
};
use crate::outbox::{
    failure::{Failure, Result},
    lsn::Lsn,
};

/// What a slot's position and its horizon are relative to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub system_id: String,
    pub timeline: u32,
    pub table_oid: u32,
    pub publication: String,
}

impl Identity {
    pub async fn read(server: &Server, sql: &Sql, system: System, outbox: &OutboxTable) -> Result<Self> {
        let publication = publication::fingerprint(server, sql, outbox).await?.unwrap_or_default();
        Ok(Self { system_id: system.id, timeline: system.timeline, table_oid: outbox.table.oid, publication })
    }

    /// Fails if rows may have gone past the slot since `self` was read.
    pub async fn check(
        &self,
        now: &Self,
        replication: &mut Replication,
        outbox: &OutboxTable,
        confirmed: Lsn,
    ) -> Result<()> {
        if now.system_id != self.system_id {
            let cause =
                format!("this is cluster {}, and the slot was read on cluster {}", now.system_id, self.system_id);
            return Err(Failure::operator(
                cause,
                format!("correct --database-url; if the database has moved, {RESET}"),
            ));
        }
        if now.table_oid != self.table_oid {
            let cause = format!("{} is not the table that the slot has been reading", outbox.table.qualified);
            return Err(Failure::operator(cause, format!("correct --table; if the table was recreated, {RESET}")));
        }
        self.check_publication(Some(&now.publication), outbox)?;
        if now.timeline != self.timeline {
            // The timeline is recorded before anything on it is confirmed, so no relay put the slot past the fork.
            let fork = replication.end_of_timeline(self.timeline, now.timeline).await?;
            if fork.is_none_or(|fork| confirmed > fork) {
                let cause = format!("the slot does not date from before the switch to timeline {}", now.timeline);
                return Err(Failure::operator(cause, RESET));
            }
        }
        Ok(())
    }

    pub fn check_publication(&self, now: Option<&str>, outbox: &OutboxTable) -> Result<()> {
        if now == Some(&self.publication) {
            return Ok(());
        }
        let (name, table) = (&outbox.definition.publication, &outbox.table.qualified);
        let cause = format!(
            "the publication {name} or the table {table} was dropped or changed, so rows may have been left out"
        );
        Err(Failure::operator(cause, RESET))
    }
}

pub fn lost(slot: &SlotName) -> Failure {
    Failure::operator(format!("the slot {slot} is gone, and rows written since are not in any slot"), RESET)
}

pub fn decommissioned(slot: &SlotName) -> Failure {
    let cause = format!("the slot {slot} was decommissioned with `outbox-cdc slot drop`");
    Failure::operator(cause, "remove its relays, or bring it back with `outbox-cdc init`")
}

/// Everything that must hold for an existing slot to be read on. Returns its position and identity.
pub async fn verify(
    server: &Server,
    sql: &Sql,
    replication: &mut Replication,
    slot: &Slot,
    outbox: &OutboxTable,
    known: Option<&Identity>,
) -> Result<(Lsn, Identity)> {
    let confirmed = slot.usable()?;
    outbox.leaves.iter().try_for_each(super::table::Leaf::check)?;
    // The fingerprint comes first, so that a change made during the check shows up in the next one.
    let now = Identity::read(server, sql, replication.identify().await?, outbox).await?;
    if let Some(known) = known {
        known.check(&now, replication, outbox, confirmed).await?;
    }
    publication::check(server, sql, outbox).await?;
    Ok((confirmed, now))
}

pub async fn system_id(sql: &Sql) -> Result<String> {
    Ok(sql.query_one_scalar("SELECT system_identifier::text FROM pg_control_system()", &[]).await?)
}
