//! One slot's row in `outbox_cdc.slots`.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio_postgres::{
    Row,
    types::{Json, PgLsn},
};

use super::Access;
use crate::{
    outbox::{
        cursor::Checkpoint,
        definition::Definition,
        failure::{Failure, Report, Result},
        lsn::Lsn,
        publishing_id::Hole,
        refusal::Reason,
    },
    postgres::{
        name::SlotName,
        sql::{Parameters, Sql},
    },
};

const COLUMNS: &str = "slot, generation, definition, identity, phase, horizon, resume_lsn, resume_count, producer, \
                       ceiling_lsn, blocker, delivered, holes";
const VALUES: &str = "$1, $2, $3, $4, $5, $6, $7, $8, $9, $7, $10, $11, $12";
/// Stands where release 0.1.0 expects its horizon. That release quotes it and exits, rather than run without receipts.
const UPGRADED: &str = "this slot has been upgraded, and needs outbox-cdc 0.2.0 or later";

/// Which rows of the table a new slot is to send before it streams.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Start {
    /// Whatever is not settled.
    Table,
    /// The same, for a slot's first start. A row that another slot's relay has marked counts as sent.
    First,
    /// As `Table`, but for what was skipped on purpose.
    Missed,
    Now,
    Since(Timestamp),
}

/// Each phase is recorded before its work begins, so that any process can finish what another began.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// A slot of this name is the old one, and has to go.
    Dropping(Start),
    /// The slot's rows are not all listed yet. One of this name is the right one.
    Creating(Start),
    Backfill {
        total: u64,
        done: u64,
    },
    Streaming,
    /// Decommissioned. The record stays, so that a relay that is still deployed does not start afresh.
    Dropped,
}

impl Phase {
    /// For a slot whose list is whole.
    pub fn listed(total: u64, done: u64) -> Self {
        if total > done { Self::Backfill { total, done } } else { Self::Streaming }
    }
}

/// What the slot's position is relative to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub system_id: String,
    pub timeline: u32,
    /// The first table. By it, pruning in release 0.1.0 sees that it must wait for this slot.
    pub table_oid: u32,
    /// `Publication::version` and `Publication::settings`.
    pub publication: String,
    #[serde(default)]
    pub publication_settings: String,
}

/// What keeps the relay from delivering, or from doing all of its job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blocker {
    pub cause: String,
    pub remedy: String,
    pub message_id: Option<String>,
    pub reason: Option<Reason>,
    pub since: Timestamp,
    /// Delivery goes on, only more slowly than it could.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_slowdown: bool,
}

impl Blocker {
    pub fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        let (cause, remedy) = (cause.into(), remedy.into());
        Self { cause, remedy, message_id: None, reason: None, since: Timestamp::now(), is_slowdown: false }
    }
}

impl From<&Failure> for Blocker {
    fn from(failure: &Failure) -> Self {
        Self::new(failure.cause(), failure.remedy().unwrap_or_default())
    }
}

impl std::fmt::Display for Blocker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        Failure::operator(&self.cause, &self.remedy).fmt(f)
    }
}

/// What release 0.1.0 kept in place of receipts.
#[derive(Clone, Debug)]
pub struct Legacy {
    pub horizon: serde_json::Value,
    /// No relay had confirmed more than this.
    pub ceiling: Lsn,
}

#[derive(Clone, Debug)]
pub struct Record {
    pub slot: SlotName,
    /// Counts owners. A relay that lost its lock while frozen cannot write over its successor.
    generation: i64,
    pub definition: Definition,
    pub identity: Identity,
    pub phase: Phase,
    /// Everything before this is settled and has its receipts. No relay confirms anything else, so a slot beyond it
    /// was moved by something else. A crash can leave the slot behind it.
    pub resume: Checkpoint,
    /// The stream producer whose publishing ids `resume.count` numbers.
    pub producer: String,
    /// Publishing ids that the stream may have passed without storing them.
    pub holes: Vec<Hole>,
    pub blocker: Option<Blocker>,
    /// Messages that the cursor has passed, for the rate in `status --watch`.
    pub delivered: u64,
    /// Set until the slot is upgraded. Such a record is never saved.
    pub legacy: Option<Legacy>,
}

impl Record {
    /// Not yet saved.
    pub fn new(slot: &SlotName, definition: Definition, identity: Identity, phase: Phase) -> Self {
        let mut record = Self {
            slot: slot.clone(),
            generation: 0,
            definition,
            identity,
            phase,
            resume: Checkpoint::default(),
            producer: String::new(),
            holes: Vec::new(),
            blocker: None,
            delivered: 0,
            legacy: None,
        };
        record.change_producer();
        record
    }

    /// Starts a stream producer that no broker has heard of, so that nothing it sends is taken for a duplicate.
    pub fn change_producer(&mut self) {
        self.producer = format!("outbox-cdc.{}.{}", self.slot, uuid::Uuid::new_v4().simple());
    }

    pub fn backfill_left(&self) -> u64 {
        if let Phase::Backfill { total, done } = self.phase { total.saturating_sub(done) } else { 0 }
    }

    pub fn set_backfill_done(&mut self, rows: u64) {
        if let Phase::Backfill { done, .. } = &mut self.phase {
            *done = rows;
        }
    }

    pub fn is_being_created(&self) -> bool {
        matches!(self.phase, Phase::Dropping(_) | Phase::Creating(_))
    }

    /// The furthest that a relay may have taken the slot.
    pub fn ceiling(&self) -> Lsn {
        self.legacy.as_ref().map_or(self.resume.lsn, |legacy| legacy.ceiling)
    }

    pub async fn load(sql: &Sql, slot: &SlotName) -> Result<Option<Self>> {
        Ok(Self::select(sql, "slot = $1", &[&&**slot]).await?.pop())
    }

    /// Those of slots that are not decommissioned.
    pub async fn all(sql: &Sql) -> Result<Vec<Self>> {
        Self::select(sql, r#"phase <> '"dropped"'"#, &[]).await
    }

    /// Loads the record for the holder of the slot's lock. Earlier holders can no longer save theirs.
    pub async fn claim(sql: &Sql, slot: &SlotName) -> Result<Option<Self>> {
        let statement = format!(
            "UPDATE outbox_cdc.slots SET generation = generation + 1, blocker = NULL, hold_request = NULL
             WHERE slot = $1 RETURNING {COLUMNS}"
        );
        sql.optional_row(&statement, &[&&**slot]).await?.as_ref().map(Self::from_row).transpose()
    }

    async fn select(sql: &Sql, condition: &str, parameters: Parameters<'_>) -> Result<Vec<Self>> {
        if !matches!(super::access(sql).await?, Access::Version(_)) {
            return Ok(Vec::new());
        }
        let query = format!("SELECT {COLUMNS} FROM outbox_cdc.slots WHERE {condition} ORDER BY slot");
        sql.rows(&query, parameters).await?.iter().map(Self::from_row).collect()
    }

    fn from_row(row: &Row) -> Result<Self> {
        let slot = row.try_get::<_, &str>(0)?.parse();
        let horizon: serde_json::Value = row.try_get(5)?;
        let ceiling = row.try_get(9)?;
        Ok(Self {
            slot: slot.map_err(|rule| Failure::operator(rule, "correct outbox_cdc.slots"))?,
            generation: row.try_get(1)?,
            definition: row.try_get::<_, Json<_>>(2)?.0,
            identity: row.try_get::<_, Json<_>>(3)?.0,
            phase: row.try_get::<_, Json<_>>(4)?.0,
            resume: Checkpoint { lsn: row.try_get(6)?, count: row.try_get::<_, i64>(7)? as u64 },
            producer: row.try_get(8)?,
            blocker: row.try_get::<_, Option<Json<_>>>(10)?.map(|json| json.0),
            delivered: row.try_get::<_, i64>(11)? as u64,
            holes: row.try_get::<_, Json<_>>(12)?.0,
            legacy: horizon.is_object().then_some(Legacy { horizon, ceiling }),
        })
    }

    pub async fn save(&self, sql: &Sql) -> Result<()> {
        debug_assert!(self.legacy.is_none());
        let statement = format!(
            "INSERT INTO outbox_cdc.slots AS s ({COLUMNS}) VALUES ({VALUES})
             ON CONFLICT (slot) DO UPDATE SET ({COLUMNS}) = ({VALUES}) WHERE s.generation = $2"
        );
        let parameters: Parameters = &[
            &&*self.slot,
            &self.generation,
            &Json(&self.definition),
            &Json(&self.identity),
            &Json(&self.phase),
            &Json(UPGRADED),
            &PgLsn::from(self.resume.lsn.0),
            &(self.resume.count as i64),
            &self.producer,
            &self.blocker.as_ref().map(Json),
            &(self.delivered as i64),
            &Json(&self.holes),
        ];
        still_owned(sql.execute(&statement, parameters).await?)
    }

    /// Saves only what changes while messages flow.
    pub async fn save_progress(&self, sql: &Sql) -> Result<()> {
        let statement = "
            UPDATE outbox_cdc.slots
            SET resume_lsn = $3, ceiling_lsn = $3, resume_count = $4, delivered = $5, phase = $6, blocker = $7, holes = $8
            WHERE slot = $1 AND generation = $2";
        let parameters: Parameters = &[
            &&*self.slot,
            &self.generation,
            &PgLsn::from(self.resume.lsn.0),
            &(self.resume.count as i64),
            &(self.delivered as i64),
            &Json(&self.phase),
            &self.blocker.as_ref().map(Json),
            &Json(&self.holes),
        ];
        still_owned(sql.execute(statement, parameters).await?)
    }

    /// Saves only the identity, beside a relay that is saving its progress.
    pub async fn save_identity(&self, sql: &Sql) -> Result<()> {
        let statement = "UPDATE outbox_cdc.slots SET identity = $3 WHERE slot = $1 AND generation = $2";
        still_owned(sql.execute(statement, &[&&*self.slot, &self.generation, &Json(&self.identity)]).await?)
    }

    /// An SQL condition that holds until another process claims the record.
    pub fn is_owned(&self) -> String {
        let (slot, generation) = (crate::postgres::literal(&self.slot), self.generation);
        format!("EXISTS (SELECT FROM outbox_cdc.slots WHERE slot = {slot} AND generation = {generation})")
    }

    /// Fails if another process has claimed the record since this one did.
    pub async fn check_owned(&self, sql: &Sql) -> Result<()> {
        still_owned(sql.rows(&format!("SELECT WHERE {}", self.is_owned()), &[]).await?.len() as u64)
    }

    /// The same, and no other process can claim it until this transaction has ended.
    pub async fn keep_owned(&self, sql: &Sql) -> Result<()> {
        let query = "SELECT FROM outbox_cdc.slots WHERE slot = $1 AND generation = $2 FOR SHARE";
        still_owned(sql.rows(query, &[&&*self.slot, &self.generation]).await?.len() as u64)
    }

    pub async fn forget(sql: &Sql, slot: &SlotName) -> Result<()> {
        let statement = "WITH forgotten AS (DELETE FROM outbox_cdc.tables WHERE slot = $1)
                         DELETE FROM outbox_cdc.slots WHERE slot = $1";
        sql.execute(statement, &[&&**slot]).await?;
        Ok(())
    }
}

fn still_owned(rows: u64) -> Result<()> {
    let lost = || Failure::Superseded(Report::without_remedy("another process has taken over the slot"));
    if rows == 1 { Ok(()) } else { Err(lost()) }
}
