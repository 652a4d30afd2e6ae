//! Puts messages into the store.

use std::collections::{HashMap, HashSet};

use super::{
    Held,
    envelope::{Names, searchable},
    fingerprint, first_in_aggregate, pack, parts,
};
use crate::{
    outbox::{
        backoff,
        delivery::{Hold, HoldReason},
        failure::Result,
        message::{Message, OrderingKey},
    },
    postgres::sql::Parameters,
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
    /// Call it within [`Self::begin_durably`]. A poller never reads a row that is held, so one that it reads again is
    /// meant to be held again. It says so with a `salt` that is its own.
    pub async fn store(&self, holds: &[&Hold], max_attempts: u32, salt: Option<&str>) -> Result<()> {
        let mut columns = Columns::default();
        for hold in holds {
            columns.push(hold, fingerprint::of(self.slot, &hold.message, salt))?;
        }
        let seqs = self.insert_contents(&columns).await?;
        self.insert_states(&seqs, &columns, max_attempts).await?;
        for (place, hold) in holds.iter().enumerate().filter(|(place, _)| columns.parted_sizes[*place].is_some()) {
            self.store_parts(&columns.fingerprints[place], &hold.message.body).await?;
        }
        // An aggregate's turn may have been offered to a message that was stored before, or that has failed at once.
        if seqs.contains(&None) || max_attempts <= 1 {
            self.promote(columns.distinct_keys.into_iter().collect()).await?;
        }
        Ok(())
    }

    /// Returns each message's number, or `None` for one that is there already.
    async fn insert_contents(&self, columns: &Columns<'_>) -> Result<Vec<Option<i64>>> {
        let statement = "
            INSERT INTO outbox_cdc.held_contents (fingerprint, event_type, aggregate_type, aggregate_id, row_created,
                                                  row_checksum, envelope, body, parted_size, first_error)
            SELECT * FROM unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)
            ON CONFLICT (fingerprint) DO NOTHING RETURNING fingerprint, seq";
        let parameters: Parameters = &[
            &columns.fingerprints,
            &columns.event_types,
            &columns.aggregate_types,
            &columns.aggregate_ids,
            &columns.row_times,
            &columns.row_checksums,
            &columns.envelopes,
            &columns.bodies,
            &columns.parted_sizes,
            &columns.errors,
        ];
        let rows = self.sql.rows(statement, parameters).await?;
        let mut inserted = HashMap::<&[u8], i64>::new();
        for row in &rows {
            inserted.insert(row.try_get(0)?, row.try_get(1)?);
        }
        let mut seqs = Vec::new();
        for fingerprint in &columns.fingerprints {
            seqs.push(inserted.remove(&fingerprint[..]));
        }
        Ok(seqs)
    }

    /// A message whose turn it is starts as `waiting`, since an update would double the room that it takes. The pauses
    /// are looked up here, because the relay may not have heard yet that one has ended.
    async fn insert_states(&self, seqs: &Vec<Option<i64>>, columns: &Columns<'_>, max_attempts: u32) -> Result<()> {
        let statement = format!(
            "INSERT INTO outbox_cdc.held_messages (slot, seq, ordering_key, blocking, id, table_name, row_id, attempts,
                                                   state, next_attempt_at)
             SELECT $1, number, key, blocking, id, table_name, nullif(row_id, id), is_refused::int,
                    CASE WHEN due IS NOT NULL THEN 'scheduled'
                         WHEN kind IN (SELECT event_type FROM outbox_cdc.paused_types WHERE slot = $1) THEN 'paused'
                         WHEN is_refused AND $12 THEN 'failed'
                         WHEN key IS NULL OR is_first AND {} IS NULL THEN 'waiting' ELSE 'queued' END,
                    coalesce(to_timestamp(due / 1000000) + due % 1000000 * interval '1 microsecond',
                             now() + make_interval(secs => CASE WHEN is_refused THEN $13 ELSE 0 END))
             FROM unnest($2, $3, $4, $5, $6, $7, $8, $9, $10, $11)
                  c(number, kind, key, is_first, blocking, id, table_name, row_id, is_refused, due)
             WHERE number IS NOT NULL",
            first_in_aggregate("key")
        );
        let parameters: Parameters = &[
            &&**self.slot,
            seqs,
            &columns.event_types,
            &columns.keys,
            &columns.are_first,
            &columns.are_blocking,
            &columns.ids,
            &columns.tables,
            &columns.row_ids,
            &columns.errors.iter().map(Option::is_some).collect::<Vec<_>>(),
            &columns.due_times,
            &(max_attempts <= 1),
            &backoff::held(1).as_secs_f64(),
        ];
        self.sql.execute(&statement, parameters).await?;
        Ok(())
    }

    /// Whether an operator asked for the message to be held, now or before a crash.
    pub async fn is_requested(&self, message: &Message) -> Result<bool> {
        let query = "SELECT EXISTS (SELECT FROM outbox_cdc.slots WHERE slot = $1 AND hold_request = $2)
                         OR EXISTS (SELECT FROM outbox_cdc.held_contents WHERE fingerprint = $3)";
        self.sql
            .value(
                query,
                &[&&**self.slot, &searchable(&message.id).as_str(), &fingerprint::of(self.slot, message, None)],
            )
            .await
    }
}
