//! One slot's row in `outbox_cdc.slots`.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio_postgres::{
    Row,
    types::{Json, PgLsn, ToSql, Type},
};

use super::Access;
use crate::{
    net::{WRITE_TIMEOUT, within},
    outbox::{
        cursor::Checkpoint,
        definition::Definition,
        failure::{Failure, Result},
        horizon::{Horizon, Partitions},
        lsn::Lsn,
        publishing_id::Hole,
        refusal::Reason,
    },
    postgres::{RESET, continuity::Identity, name::SlotName, outbox_table::OutboxTable, sql::Sql, table::Table},
};

const COLUMNS: &str = "slot, generation, definition, identity, phase, horizon, resume_lsn, resume_count, producer, \
                       ceiling_lsn, blocker, delivered, holes";
const VALUES: &str = "$1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13";

/// Which rows of the table a new slot is to send before it streams.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Start {
    /// Whatever is not surely delivered.
    Table,
    Now,
    Since(Timestamp),
}

/// Each phase is recorded before its work begins, so that any process can finish what another began.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// A slot of this name is the old one, and has to go.
    Dropping(Start),
    /// A slot of this name is the new one, made just before a crash.
    Creating(Start),
    Backfill {
        total: u64,
        done: u64,
        /// Set if the backfill leaves no row in doubt in these partitions.
        covers: Option<Partitions>,
    },
    Streaming,
    /// Decommissioned. The record stays, so that a relay that is still deployed does not start afresh.
    Dropped,
}

/// What keeps the relay from delivering.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blocker {
    pub cause: String,
    pub remedy: String,
    pub message_id: Option<String>,
    pub reason: Option<Reason>,
    pub since: Timestamp,
}

impl Blocker {
    pub fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { cause: cause.into(), remedy: remedy.into(), message_id: None, reason: None, since: Timestamp::now() }
    }
}

impl std::fmt::Display for Blocker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        Failure::operator(&self.cause, &self.remedy).fmt(f)
    }
}

#[derive(Clone, Debug)]
pub struct Record {
    pub slot: SlotName,
    generation: i64,
    pub definition: Definition,
    pub identity: Identity,
    pub phase: Phase,
    pub horizon: Horizon,
    pub resume: Checkpoint,
    pub producer: String,
    pub holes: Vec<Hole>,
    pub ceiling: Lsn,
    pub blocker: Option<Blocker>,
    pub delivered: u64,
}

impl Record {
    /// Not yet saved.
    pub fn new(slot: &SlotName, definition: Definition, identity: Identity, phase: Phase) -> Self {
        let (horizon, resume, ceiling) = Default::default();
        let mut record = Self {
            slot: slot.clone(),
            generation: 0,
            definition,
            identity,
            phase,
            horizon,
            resume,
            producer: String::new(),
            holes: Vec::new(),
            ceiling,
            blocker: None,
            delivered: 0,
        };
        record.change_producer();
        record
    }

    /// Starts a stream producer that no broker has heard of, so that nothing it sends is taken for a duplicate.
    pub fn change_producer(&mut self) {
        self.producer = format!("outbox-cdc.{}.{}", self.slot, uuid::Uuid::new_v4().simple());
    }

    /// Fails if something else has advanced or recreated the slot. After a promotion the slot's copy can be
    /// newer than this record's, and the timeline's own check stands in for this one.
    pub fn check_unmoved(&self, now: &Identity, confirmed: Lsn) -> Result<()> {
        if confirmed <= self.ceiling || now.timeline != self.identity.timeline {
            return Ok(());
        }
        let cause = format!(
            "the slot {} is at {confirmed}, and no relay took it past {}, so it has skipped WAL",
            self.slot, self.ceiling
        );
        Err(Failure::operator(
            cause,
            format!("{RESET}; if the skip was meant, accept it with `outbox-cdc slot advance --to {confirmed}`"),
        ))
    }

    pub fn backfill_left(&self) -> u64 {
        if let Phase::Backfill { total, done, .. } = self.phase { total.saturating_sub(done) } else { 0 }
    }

    /// Whether the horizon is about this cluster, table and shard.
    pub fn proves_for(&self, system_id: &str, outbox: &OutboxTable) -> bool {
        self.identity.system_id == system_id
            && self.identity.table_oid == outbox.table.oid
            && self.definition.shard == outbox.definition.shard
    }

    pub async fn load(sql: &Sql, slot: &SlotName) -> Result<Option<Self>> {
        Ok(Self::select(sql, "slot = $1", &[(&&**slot, Type::TEXT)]).await?.pop())
    }

    /// Loads the record for the holder of the slot's lock. Earlier holders can no longer save theirs.
    pub async fn claim(sql: &Sql, slot: &SlotName) -> Result<Option<Self>> {
        let statement = format!(
            "UPDATE outbox_cdc.slots SET generation = generation + 1, blocker = NULL, hold_request = NULL
             WHERE slot = $1 RETURNING {COLUMNS}"
        );
        sql.query_typed_opt(&statement, &[(&&**slot, Type::TEXT)]).await?.as_ref().map(Self::from_row).transpose()
    }

    pub async fn on_table(sql: &Sql, table: &Table) -> Result<Vec<Self>> {
        let condition = r#"((identity->>'table_oid')::oid = $1 OR definition->>'table' = $2) AND phase <> '"dropped"'"#;
        Self::select(sql, condition, &[(&table.oid, Type::OID), (&table.qualified, Type::TEXT)]).await
    }

    /// The SQL condition that no slot on the table is being created or owes a backfill.
    pub fn none_is_starting(table_oid: u32) -> String {
        format!(
            r#"NOT EXISTS (SELECT FROM outbox_cdc.slots s WHERE (s.identity->>'table_oid')::oid = {table_oid}
                           AND s.phase NOT IN ('"streaming"', '"dropped"'))"#
        )
    }

    async fn select(sql: &Sql, condition: &str, parameters: &[(&(dyn ToSql + Sync), Type)]) -> Result<Vec<Self>> {
        if !matches!(super::access(sql).await?, Access::Version(_)) {
            return Ok(Vec::new());
        }
        let query = format!("SELECT {COLUMNS} FROM outbox_cdc.slots WHERE {condition} ORDER BY slot");
        sql.query_typed(&query, parameters).await?.iter().map(Self::from_row).collect()
    }

    fn from_row(row: &Row) -> Result<Self> {
        Ok(Self {
            slot: row
                .try_get::<_, &str>(0)?
                .parse()
                .map_err(|rule| Failure::operator(rule, "correct outbox_cdc.slots"))?,
            generation: row.try_get(1)?,
            definition: row.try_get::<_, Json<_>>(2)?.0,
            identity: row.try_get::<_, Json<_>>(3)?.0,
            phase: row.try_get::<_, Json<_>>(4)?.0,
            horizon: row.try_get::<_, Json<_>>(5)?.0,
            resume: Checkpoint { lsn: row.try_get(6)?, count: row.try_get::<_, i64>(7)? as u64 },
            producer: row.try_get(8)?,
            ceiling: row.try_get(9)?,
            blocker: row.try_get::<_, Option<Json<_>>>(10)?.map(|json| json.0),
            delivered: row.try_get::<_, i64>(11)? as u64,
            holes: row.try_get::<_, Json<_>>(12)?.0,
        })
    }

    pub async fn save(&self, sql: &Sql) -> Result<()> {
        let statement = format!(
            "INSERT INTO outbox_cdc.slots AS s ({COLUMNS}) VALUES ({VALUES})
             ON CONFLICT (slot) DO UPDATE SET ({COLUMNS}) = ({VALUES}) WHERE s.generation = $2"
        );
        let parameters: [(&(dyn ToSql + Sync), Type); 13] = [
            (&&*self.slot, Type::TEXT),
            (&self.generation, Type::INT8),
            (&Json(&self.definition), Type::JSONB),
            (&Json(&self.identity), Type::JSONB),
            (&Json(&self.phase), Type::JSONB),
            (&Json(&self.horizon), Type::JSONB),
            (&PgLsn::from(self.resume.lsn.0), Type::PG_LSN),
            (&(self.resume.count as i64), Type::INT8),
            (&self.producer, Type::TEXT),
            (&PgLsn::from(self.ceiling.0), Type::PG_LSN),
            (&self.blocker.as_ref().map(Json), Type::JSONB),
            (&(self.delivered as i64), Type::INT8),
            (&Json(&self.holes), Type::JSONB),
        ];
        still_owned(within(WRITE_TIMEOUT, sql.execute_typed(&statement, &parameters)).await?)
    }

    /// Saves only the positions, which change far more often than the rest.
    pub async fn save_positions(&self, sql: &Sql) -> Result<()> {
        let statement = "
            UPDATE outbox_cdc.slots SET resume_lsn = $3, resume_count = $4, ceiling_lsn = $5, delivered = $6
            WHERE slot = $1 AND generation = $2";
        let parameters: [(&(dyn ToSql + Sync), Type); 6] = [
            (&&*self.slot, Type::TEXT),
            (&self.generation, Type::INT8),
            (&PgLsn::from(self.resume.lsn.0), Type::PG_LSN),
            (&(self.resume.count as i64), Type::INT8),
            (&PgLsn::from(self.ceiling.0), Type::PG_LSN),
            (&(self.delivered as i64), Type::INT8),
        ];
        still_owned(within(WRITE_TIMEOUT, sql.execute_typed(statement, &parameters)).await?)
    }

    pub async fn forget(sql: &Sql, slot: &SlotName) -> Result<()> {
        sql.execute("DELETE FROM outbox_cdc.slots WHERE slot = $1", &[&&**slot]).await?;
        Ok(())
    }
}

fn still_owned(rows_saved: u64) -> Result<()> {
    if rows_saved == 1 { Ok(()) } else { Err(Failure::outage("another process has taken over the slot")) }
}
