//! Held messages, as the relay stores them.
//!
//! ```text
//!   queued ──▶ waiting ──▶ released        Only the first open message of a lane is waiting.
//!                 │  ▲                     Any open message can be discarded.
//!                 ▼  │ held retry
//!                failed
//! ```

use std::collections::HashSet;

use bytes::Bytes;
use sha2::{Digest, Sha256};
use tokio_postgres::{Row, types::Type};

use crate::{
    outbox::{
        backoff,
        failure::{Failure, Result},
        message::{Lane, Message},
        window::Entry,
    },
    postgres::{
        literal,
        lock::{self, HELD},
        name::SlotName,
        outbox_table::OutboxTable,
        sql::Sql,
    },
};

#[derive(Clone, Copy)]
pub struct Held<'a> {
    pub sql: &'a Sql,
    pub slot: &'a SlotName,
}

/// A message on its way into the store.
pub struct Copy {
    message: Message,
    blocking: bool,
    error: Option<String>,
}

impl From<&Entry> for Copy {
    fn from(entry: &Entry) -> Self {
        Self {
            message: entry.message.clone(),
            blocking: entry.lane.is_some(),
            error: entry.refusal.as_ref().map(ToString::to_string),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// Waiting for a retry, or queued behind another.
    pub held: i64,
    pub failed: i64,
}

/// The condition that the row `t` has a held copy in the given state.
pub fn holds_row(slot: &SlotName, outbox: &OutboxTable, state: &str) -> String {
    format!(
        "EXISTS (SELECT FROM outbox_cdc.held h WHERE h.slot = {} AND h.id = {} AND h.{state})",
        literal(slot),
        outbox.id_text()
    )
}

fn fingerprint(message: &Message) -> Vec<u8> {
    let position = message.position.map(|position| position.to_string()).unwrap_or_default();
    Sha256::new().chain_update(format!("{}\0{position}\0", message.id)).chain_update(&message.body).finalize().to_vec()
}

pub(super) fn envelope(message: &Message) -> Result<Vec<u8>> {
    serde_json::to_vec(message)
        .map_err(|error| Failure::operator(format!("cannot store {message}: {error}"), "report this as a bug"))
}

pub(super) fn message(row: &Row) -> Result<Message> {
    let unreadable =
        |_| Failure::operator("a held message's envelope is unreadable", "discard it with `outbox-cdc held discard`");
    let stored: Message = serde_json::from_slice(row.try_get("envelope")?).map_err(unreadable)?;
    Ok(Message { body: Bytes::copy_from_slice(row.try_get("body")?), ..stored })
}

impl Held<'_> {
    /// One change at a time for each slot, so that the relay and the commands agree on each lane's head.
    /// The commit waits for synchronous standbys: after it the cursor moves on, and this is the only copy.
    pub async fn change<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let begin = format!(
            "BEGIN; SET LOCAL synchronous_commit = on; SELECT pg_advisory_xact_lock({HELD}, {})",
            lock::key(self.slot)
        );
        self.sql.atomically(&begin, work).await
    }

    /// Lets the first open message of each lane take its turn. Under `hold-message` a failed one steps aside.
    pub(super) async fn promote(&self, lanes: &[Option<Lane>]) -> Result<()> {
        let statement = "
            UPDATE outbox_cdc.held SET state = 'waiting', next_attempt_at = coalesce(next_attempt_at, now())
            WHERE state = 'queued' AND seq = ANY(ARRAY(
                SELECT (SELECT seq FROM outbox_cdc.held h
                        WHERE slot = $1 AND h.lane = touched.lane AND closed_at IS NULL
                          AND (blocking OR state <> 'failed')
                        ORDER BY seq LIMIT 1)
                FROM (SELECT DISTINCT unnest($2) lane) touched))";
        self.sql.execute_typed(statement, &[(&&**self.slot, Type::TEXT), (&lanes, Type::INT8_ARRAY)]).await?;
        Ok(())
    }

    pub async fn store(&self, copies: &[Copy], max_attempts: u32) -> Result<()> {
        let statement = "
            INSERT INTO outbox_cdc.held (slot, fingerprint, id, aggregate_type, aggregate_id, lane, blocking,
                                         envelope, body, last_error, attempts, state, next_attempt_at)
            SELECT $1, c.*, (error IS NOT NULL)::int,
                   CASE WHEN error IS NOT NULL AND $11 THEN 'failed' WHEN lane IS NULL THEN 'waiting' ELSE 'queued' END,
                   CASE WHEN error IS NOT NULL THEN now() + make_interval(secs => $12) ELSE now() END
            FROM unnest($2::bytea[], $3::text[], $4::text[], $5::text[], $6::bigint[], $7::bool[],
                        $8::bytea[], $9::bytea[], $10::text[])
                 c(fingerprint, id, aggregate_type, aggregate_id, lane, blocking, envelope, body, error)
            ON CONFLICT (slot, fingerprint) DO NOTHING";
        let messages = || copies.iter().map(|copy| &copy.message);
        let lanes: Vec<_> = messages().map(Message::lane).collect();
        let envelopes = messages().map(envelope).collect::<Result<Vec<_>>>()?;
        self.change(async {
            self.sql
                .execute(
                    statement,
                    &[
                        &&**self.slot,
                        &messages().map(fingerprint).collect::<Vec<_>>(),
                        &messages().map(|message| message.id.as_str()).collect::<Vec<_>>(),
                        &messages().map(|message| message.aggregate_type.as_deref()).collect::<Vec<_>>(),
                        &messages().map(|message| message.aggregate_id.as_deref()).collect::<Vec<_>>(),
                        &lanes,
                        &copies.iter().map(|copy| copy.blocking).collect::<Vec<_>>(),
                        &envelopes,
                        &messages().map(|message| &message.body[..]).collect::<Vec<_>>(),
                        &copies.iter().map(|copy| copy.error.as_deref()).collect::<Vec<_>>(),
                        &(max_attempts <= 1),
                        &backoff::held(1).as_secs_f64(),
                    ],
                )
                .await?;
            self.promote(&lanes).await
        })
        .await
    }

    /// Whether an operator asked for the message to be held, now or before a crash.
    pub async fn is_requested(&self, message: &Message) -> Result<bool> {
        let query = "SELECT EXISTS (SELECT FROM outbox_cdc.slots WHERE slot = $1 AND hold_request = $2)
                         OR EXISTS (SELECT FROM outbox_cdc.held WHERE slot = $1 AND fingerprint = $3)";
        Ok(self.sql.query_one_scalar(query, &[&&**self.slot, &message.id.as_str(), &fingerprint(message)]).await?)
    }

    /// The aggregates whose new messages must queue behind held ones.
    pub async fn blocked_lanes(&self) -> Result<HashSet<Lane>> {
        let query = "SELECT DISTINCT lane FROM outbox_cdc.held WHERE slot = $1 AND closed_at IS NULL
                     AND blocking AND lane IS NOT NULL";
        let rows = self.sql.query_typed(query, &[(&&**self.slot, Type::TEXT)]).await?;
        rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    /// Lets rows that were held before be held anew. Otherwise a second backfill would find their closed
    /// copies, and take the rows for settled.
    pub async fn forget_closed(&self) -> Result<()> {
        let statement =
            "UPDATE outbox_cdc.held SET fingerprint = int8send(seq) WHERE slot = $1 AND closed_at IS NOT NULL";
        self.sql.execute(statement, &[&&**self.slot]).await?;
        Ok(())
    }

    pub async fn any(&self) -> Result<bool> {
        let query = "SELECT FROM outbox_cdc.held WHERE slot = $1 AND closed_at IS NULL LIMIT 1";
        Ok(self.sql.query_typed_opt(query, &[(&&**self.slot, Type::TEXT)]).await?.is_some())
    }

    pub async fn counts(&self) -> Result<Counts> {
        let query = "SELECT count(*) FILTER (WHERE state <> 'failed'), count(*) FILTER (WHERE state = 'failed')
                     FROM outbox_cdc.held WHERE slot = $1 AND closed_at IS NULL";
        let row = self.sql.query_typed_one(query, &[(&&**self.slot, Type::TEXT)]).await?;
        Ok(Counts { held: row.try_get(0)?, failed: row.try_get(1)? })
    }
}
