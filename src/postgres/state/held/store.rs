//! Puts messages into the store.

use std::collections::HashSet;

use sha2::{Digest, Sha256};

use super::{
    Held,
    envelope::{Names, searchable},
    first_in_aggregate, pack, parts,
};
use crate::outbox::{
    backoff,
    delivery::{Hold, HoldReason},
    failure::Result,
    message::{Message, OrderingKey},
};

/// The messages of one statement, as an array for each column.
#[derive(Default)]
struct Columns<'a> {
    fingerprints: Vec<Vec<u8>>,
    ids: Vec<String>,
    event_types: Vec<Option<String>>,
    aggregate_types: Vec<Option<String>>,
    aggregate_ids: Vec<Option<String>>,
    keys: Vec<Option<OrderingKey>>,
    /// Whether no earlier message of the statement has the same key.
    are_first: Vec<bool>,
    are_blocking: Vec<bool>,
    tables: Vec<Option<&'a str>>,
    row_ids: Vec<Option<String>>,
    row_times: Vec<Option<String>>,
    row_checksums: Vec<Option<i32>>,
    envelopes: Vec<Vec<u8>>,
    bodies: Vec<&'a [u8]>,
    parted_sizes: Vec<Option<i64>>,
    errors: Vec<Option<String>>,
    due_times: Vec<Option<i64>>,
    distinct_keys: HashSet<OrderingKey>,
}

impl<'a> Columns<'a> {
    fn push(&mut self, hold: &'a Hold, fingerprint: Vec<u8>) -> Result<()> {
        let message = &hold.message;
        let (names, row) = (Names::of(message), message.row.as_ref());
        let (body, parted_size) = parts::columns(&message.body);
        // A scheduled message holds up nothing, and waits for nothing but its time.
        let key = message.ordering_key().filter(|_| message.scheduled_for.is_none());
        self.fingerprints.push(fingerprint);
        self.envelopes.push(pack(message, &names)?);
        self.ids.push(names.id.into());
        self.event_types.push(names.event_type.map(String::from));
        self.aggregate_types.push(names.aggregate_type.map(String::from));
        self.aggregate_ids.push(names.aggregate_id.map(String::from));
        self.keys.push(key);
        self.are_first.push(key.is_some_and(|key| !self.distinct_keys.contains(&key)));
        self.distinct_keys.extend(key);
        self.are_blocking.push(hold.is_blocking);
        self.tables.push(row.map(|row| &*row.table));
        self.row_ids.push(row.map(|row| searchable(&row.id).into()));
        self.row_times.push(row.and_then(|row| row.created.as_ref()).map(|time| searchable(time).into()));
        self.row_checksums.push(row.and_then(|row| row.checksum));
        self.bodies.push(body);
        self.parted_sizes.push(parted_size);
        self.errors.push(match &hold.reason {
            HoldReason::Refused(refusal) => Some(refusal.to_string()),
            _ => None,
        });
        self.due_times.push(message.scheduled_for);
        Ok(())
    }
}

impl Held<'_> {
    /// The upgrade from release 0.1.0 computes the outer hash in SQL.
    fn fingerprint(&self, message: &Message, salt: Option<&str>) -> Vec<u8> {
        let origin = match (message.position, &message.row) {
            (Some(position), _) => position.to_string(),
            // Ids repeat between tables, and a replay may schedule again what was scheduled before.
            (None, row) => {
                let replay = message.own_headers.iter().find(|(name, _)| name == "outbox_replay");
                let salt = salt.map(|salt| (salt, message.sequence));
                format!("{:?} {replay:?} {salt:?}", row.as_ref().map(|row| (&row.table, &row.created)))
            }
        };
        let inner = Sha256::new().chain_update(format!("{}\0{origin}\0", message.id)).chain_update(&message.body);
        Sha256::new().chain_update(self.slot.as_bytes()).chain_update(inner.finalize()).finalize()[..16].to_vec()
    }

    /// Call it within [`Self::begin_durably`]. A poller never reads a row that is held, so one that it reads again is
    /// meant to be held again. It says so with a `salt` that is its own.
    pub async fn store(&self, holds: &[&Hold], max_attempts: u32, salt: Option<&str>) -> Result<()> {
        let mut columns = Columns::default();
        for hold in holds {
            columns.push(hold, self.fingerprint(&hold.message, salt))?;
        }
        let inserted = self.insert(&columns, max_attempts).await?;
        for (place, hold) in holds.iter().enumerate().filter(|(place, _)| columns.parted_sizes[*place].is_some()) {
            self.store_parts(&columns.fingerprints[place], &hold.message.body).await?;
        }
        // An aggregate's turn may have been offered to a message that was stored before, or that has failed at once.
        if inserted < holds.len() as u64 || max_attempts <= 1 {
            self.promote(columns.distinct_keys.into_iter().collect()).await?;
        }
        Ok(())
    }

    /// A message whose turn it is starts as `waiting`, since an update would double the room that it takes. The pauses
    /// are looked up here, because the relay may not have heard yet that one has ended.
    async fn insert(&self, columns: &Columns<'_>, max_attempts: u32) -> Result<u64> {
        let statement = format!(
            "INSERT INTO outbox_cdc.held_messages (
                 slot, fingerprint, id, event_type, aggregate_type, aggregate_id, ordering_key, blocking, table_name, row_id,
                 row_created, row_checksum, envelope, body, parted_size, last_error, attempts, state, next_attempt_at)
             SELECT $1, fingerprint, id, kind, aggregate_type, aggregate_id, key, blocking, table_name, nullif(row_id, id),
                    row_created, row_checksum, envelope, body, parted_size, error, (error IS NOT NULL)::int,
                    CASE WHEN due IS NOT NULL THEN 'scheduled'
                         WHEN kind IN (SELECT event_type FROM outbox_cdc.paused_types WHERE slot = $1) THEN 'paused'
                         WHEN error IS NOT NULL AND $19 THEN 'failed'
                         WHEN key IS NULL OR is_first AND {} IS NULL THEN 'waiting' ELSE 'queued' END,
                    coalesce(to_timestamp(due / 1000000) + due % 1000000 * interval '1 microsecond',
                             now() + make_interval(secs => CASE WHEN error IS NULL THEN 0 ELSE $20 END))
             FROM unnest($2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18)
                  c(fingerprint, id, kind, aggregate_type, aggregate_id, key, is_first, blocking, table_name, row_id,
                    row_created, row_checksum, envelope, body, parted_size, error, due)
             ON CONFLICT (fingerprint) DO NOTHING",
            first_in_aggregate("key")
        );
        self.sql
            .execute(
                &statement,
                &[
                    &&**self.slot,
                    &columns.fingerprints,
                    &columns.ids,
                    &columns.event_types,
                    &columns.aggregate_types,
                    &columns.aggregate_ids,
                    &columns.keys,
                    &columns.are_first,
                    &columns.are_blocking,
                    &columns.tables,
                    &columns.row_ids,
                    &columns.row_times,
                    &columns.row_checksums,
                    &columns.envelopes,
                    &columns.bodies,
                    &columns.parted_sizes,
                    &columns.errors,
                    &columns.due_times,
                    &(max_attempts <= 1),
                    &backoff::held(1).as_secs_f64(),
                ],
            )
            .await
    }

    /// Whether an operator asked for the message to be held, now or before a crash.
    pub async fn is_requested(&self, message: &Message) -> Result<bool> {
        let query = "SELECT EXISTS (SELECT FROM outbox_cdc.slots WHERE slot = $1 AND hold_request = $2)
                         OR EXISTS (SELECT FROM outbox_cdc.held_messages WHERE fingerprint = $3)";
        self.sql
            .value(query, &[&&**self.slot, &searchable(&message.id).as_str(), &self.fingerprint(message, None)])
            .await
    }
}
