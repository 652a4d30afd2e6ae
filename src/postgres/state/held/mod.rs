//! Messages that are set aside: refused, behind a refused one, of a paused type, or scheduled for later.
//!
//! ```text
//!   paused ──▶ queued ──▶ waiting ──▶ released ◀── scheduled     Only the first open message of an aggregate is
//!                ▲           │  ▲                                waiting. Any open message can be discarded.
//!   parked ──────┘           ▼  │ held retry
//!                           failed
//! ```

mod admin;
mod due;
mod envelope;
mod fingerprint;
mod parts;
mod store;
mod waiting;

use tokio_postgres::Row;

use self::envelope::Names;
pub use self::{
    admin::{Filter, Listed},
    due::Bookmark,
};
use crate::{
    outbox::{
        Text,
        failure::{Failure, Result},
        message::{Message, OrderingKey},
        receipt::{IdKind, RowKey},
    },
    postgres::{
        lock::{self, HELD},
        name::SlotName,
        sql::Sql,
    },
};

/// The columns that [`row_key`] reads.
const ROW_COLUMNS: &str = "table_name, coalesce(row_id, id) row_id, row_created, row_checksum";
/// The other columns that [`message`] reads, and those that find its body.
const MESSAGE_COLUMNS: &str = "h.seq, id, event_type, aggregate_type, aggregate_id, envelope, parted_size";
/// Follows the messages `h` in a FROM, and adds their contents. It goes by the key, whatever the statistics say.
const CONTENTS: &str = "LATERAL (SELECT * FROM outbox_cdc.held_contents WHERE seq = h.seq OFFSET 0) contents";
const BODY_SIZE: &str = "coalesce(parted_size, length(body))";
/// The same as `closed_at IS NULL`, for a statement that must not go by the index of all open messages.
const IS_OPEN: &str = "state NOT IN ('released', 'discarded')";
/// Whether any message of the slot `$1` is behind another. If none is, no aggregate needs looking into.
const IS_ANY_QUEUED: &str = "(SELECT true FROM outbox_cdc.held_messages
                              WHERE slot = $1 AND closed_at IS NULL AND state = 'queued' ORDER BY slot, blocking LIMIT 1)";
/// Statistics that say few messages are held would have Postgres fetch and sort a whole aggregate to find its first.
const IN_INDEX_ORDER: &str = "SET LOCAL enable_bitmapscan = off";

#[derive(Clone, Copy)]
pub struct Held<'a> {
    pub sql: &'a Sql,
    pub slot: &'a SlotName,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// Waiting for a retry, paused, parked, or queued behind another.
    pub held: i64,
    pub failed: i64,
    pub scheduled: i64,
}

impl Counts {
    pub fn total(self) -> i64 {
        self.held + self.failed + self.scheduled
    }
}

/// A condition for the open messages of one aggregate of the slot `$1`, to be read `ORDER BY ordering_key, seq`. With
/// `=`, Postgres would take that for the order of the primary key, and might read the whole table for each aggregate.
fn in_aggregate(key: &str) -> String {
    format!("ordering_key BETWEEN {key} AND {key} AND {IS_OPEN} AND slot = $1")
}

/// The number of the message whose turn it is in an aggregate. Under `hold-message` a failed one steps aside, and
/// a parked one always does.
fn first_in_aggregate(key: &str) -> String {
    format!(
        "(SELECT seq FROM outbox_cdc.held_messages WHERE {} AND (blocking OR state NOT IN ('failed', 'parked'))
          ORDER BY ordering_key, seq LIMIT 1)",
        in_aggregate(key)
    )
}

fn pack(message: &Message, names: &Names) -> Result<Vec<u8>> {
    envelope::pack(message, names)
        .map_err(|error| Failure::operator(format!("cannot store {message}: {error}"), "report this as a bug"))
}

fn names(row: &Row) -> Result<Names> {
    let text = |column: &str| Result::Ok(row.try_get::<_, Option<&str>>(column)?.map(Text::from));
    Ok(Names {
        id: text("id")?.unwrap_or_default(),
        event_type: text("event_type")?,
        aggregate_type: text("aggregate_type")?,
        aggregate_id: text("aggregate_id")?,
    })
}

fn row_key(row: &Row) -> Result<Option<RowKey>> {
    let Some(table) = row.try_get::<_, Option<&str>>("table_name")? else { return Ok(None) };
    let id: &str = row.try_get("row_id")?;
    Ok(Some(RowKey {
        table: table.into(),
        id: id.into(),
        id_kind: IdKind::of_text(id),
        created: row.try_get::<_, Option<&str>>("row_created")?.map(Into::into),
        checksum: row.try_get("row_checksum")?,
    }))
}

/// Without its body.
fn message(row: &Row) -> Result<Message> {
    let names = names(row)?;
    let Some(stored) = envelope::unpack(row.try_get("envelope")?, &names) else {
        let cause = format!("the envelope of the held message {} is unreadable", names.id);
        let seq: i64 = row.try_get("seq")?;
        let remedy = format!(
            "restore the row with seq = {seq} of outbox_cdc.held_contents from a backup, or delete it from that table \
             and from outbox_cdc.held_messages"
        );
        return Err(Failure::operator(cause, remedy));
    };
    Ok(Message { row: row_key(row)?, ..stored })
}

impl Held<'_> {
    /// Begins a transaction that changes held messages. There is one at a time for each slot, so that the relay and
    /// the commands agree on the first message of each aggregate.
    pub fn begin(&self) -> String {
        format!("BEGIN; {IN_INDEX_ORDER}; SELECT pg_advisory_xact_lock({HELD}, {})", lock::key(self.slot))
    }

    /// The same, with a commit that waits for synchronous standbys, because a held copy may be the only one.
    pub fn begin_durably(&self) -> String {
        format!("{}; SET LOCAL synchronous_commit = on", self.begin())
    }

    /// Lets the first open message of each aggregate take its turn.
    async fn promote(&self, mut keys: Vec<OrderingKey>) -> Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        keys.sort_unstable();
        keys.dedup();
        let statement = format!(
            "UPDATE outbox_cdc.held_messages SET state = 'waiting', next_attempt_at = coalesce(next_attempt_at, now())
             WHERE state = 'queued' AND seq = ANY(ARRAY(SELECT {} FROM unnest($2) key WHERE {IS_ANY_QUEUED}))",
            first_in_aggregate("key")
        );
        self.sql.execute(&statement, &[&&**self.slot, &keys]).await?;
        Ok(())
    }

    /// Those of the aggregates whose new messages must queue behind held ones.
    pub async fn blocked_among(&self, keys: &Vec<OrderingKey>) -> Result<Vec<OrderingKey>> {
        let query = format!(
            "SELECT key FROM (SELECT DISTINCT unnest($2) key) keys, LATERAL (
                 SELECT FROM outbox_cdc.held_messages WHERE {} AND blocking ORDER BY ordering_key, seq LIMIT 1) held",
            in_aggregate("key")
        );
        self.sql.atomically(&format!("BEGIN; {IN_INDEX_ORDER}"), self.sql.values(&query, &[&&**self.slot, keys])).await
    }

    pub async fn blocks_any(&self) -> Result<bool> {
        let query = "SELECT FROM outbox_cdc.held_messages WHERE slot = $1 AND closed_at IS NULL AND blocking
                     ORDER BY slot, blocking LIMIT 1";
        Ok(self.sql.optional_row(query, &[&&**self.slot]).await?.is_some())
    }

    pub async fn any(&self) -> Result<bool> {
        let query = "SELECT EXISTS (SELECT FROM outbox_cdc.held_messages WHERE slot = $1 AND closed_at IS NULL)";
        self.sql.value(query, &[&&**self.slot]).await
    }

    /// Of one table, or of all. `is_legacy` counts those of a slot that release 0.1.0 still runs.
    pub async fn counts(&self, tables: Option<Vec<&str>>, is_legacy: bool) -> Result<Counts> {
        let store = if is_legacy {
            "(SELECT *, NULL::text table_name FROM outbox_cdc.held)"
        } else {
            "outbox_cdc.held_messages"
        };
        let query = format!(
            "SELECT count(*) FILTER (WHERE state NOT IN ('failed', 'scheduled')), count(*) FILTER (WHERE state = 'failed'),
                    count(*) FILTER (WHERE state = 'scheduled')
             FROM {store} h WHERE slot = $1 AND closed_at IS NULL AND ($2 IS NULL OR table_name = ANY($2))"
        );
        let row = self.sql.patiently("BEGIN", self.sql.row(&query, &[&&**self.slot, &tables])).await?;
        Ok(Counts { held: row.try_get(0)?, failed: row.try_get(1)?, scheduled: row.try_get(2)? })
    }

    pub async fn paused_types(&self) -> Result<Vec<String>> {
        self.sql
            .values("SELECT event_type FROM outbox_cdc.paused_types WHERE slot = $1 ORDER BY 1", &[&&**self.slot])
            .await
    }

    /// Lets rows that were held before be held anew. Otherwise a second backfill would find their closed
    /// copies, and take the rows for settled.
    pub async fn forget_closed(&self) -> Result<()> {
        let statement = format!(
            "UPDATE outbox_cdc.held_contents SET fingerprint = substring(fingerprint FOR {}) || int8send(seq)
             WHERE length(fingerprint) = {}
               AND seq IN (SELECT seq FROM outbox_cdc.held_messages WHERE slot = $1 AND closed_at IS NOT NULL)",
            fingerprint::ID_BYTES,
            fingerprint::BYTES
        );
        self.sql.execute(&statement, &[&&**self.slot]).await?;
        Ok(())
    }
}
