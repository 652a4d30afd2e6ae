//! Puts messages into the store.

use sha2::{Digest, Sha256};

use super::{Held, envelope};
use crate::outbox::{
    Text, backoff,
    delivery::{Hold, HoldReason},
    failure::Result,
    message::Message,
};

/// Postgres cannot store a NUL in text. These columns are only for finding a message; its envelope is whole.
fn searchable(text: &Text) -> String {
    text.replace('\0', "?")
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
        // The relay may not have heard yet that a pause has ended.
        let statement = "
            INSERT INTO outbox_cdc.held_messages (
                slot, fingerprint, id, event_type, aggregate_type, aggregate_id, ordering_key, blocking, table_name,
                row_id, row_created, row_checksum, envelope, body, last_error, attempts, state, next_attempt_at)
            SELECT $1, fingerprint, id, kind, aggregate_type, aggregate_id, key, blocking, table_name,
                   nullif(row_id, id), row_created, row_checksum, envelope, body, error, (error IS NOT NULL)::int,
                   CASE WHEN due IS NOT NULL THEN 'scheduled'
                        WHEN kind IN (SELECT event_type FROM outbox_cdc.paused_types WHERE slot = $1) THEN 'paused'
                        WHEN error IS NOT NULL AND $17 THEN 'failed'
                        WHEN key IS NULL THEN 'waiting' ELSE 'queued' END,
                   coalesce('epoch'::timestamptz + due / 1000000 * interval '1 second' + due % 1000000 * interval '1 microsecond',
                            now() + make_interval(secs => CASE WHEN error IS NULL THEN 0 ELSE $18 END))
            FROM unnest($2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16)
                 c(fingerprint, id, kind, aggregate_type, aggregate_id, key, blocking, table_name, row_id, row_created,
                   row_checksum, envelope, body, error, due)
            ON CONFLICT (fingerprint) DO NOTHING";
        let messages = || holds.iter().map(|hold| &hold.message);
        let texts =
            |field: fn(&Message) -> Option<&Text>| messages().map(|it| field(it).map(searchable)).collect::<Vec<_>>();
        // A scheduled message holds up nothing, and waits for nothing but its time.
        let keys: Vec<_> = messages().map(|it| it.ordering_key().filter(|_| it.scheduled_for.is_none())).collect();
        let errors = holds.iter().map(|hold| match &hold.reason {
            HoldReason::Refused(refusal) => Some(refusal.to_string()),
            _ => None,
        });
        self.sql
            .execute(
                statement,
                &[
                    &&**self.slot,
                    &messages().map(|it| self.fingerprint(it, salt)).collect::<Vec<_>>(),
                    &texts(|it| Some(&it.id)),
                    &texts(|it| it.event_type.as_ref()),
                    &texts(|it| it.aggregate_type.as_ref()),
                    &texts(|it| it.aggregate_id.as_ref()),
                    &keys,
                    &holds.iter().map(|hold| hold.is_blocking).collect::<Vec<_>>(),
                    &messages().map(|it| Some(&*it.row.as_ref()?.table)).collect::<Vec<_>>(),
                    &texts(|it| Some(&it.row.as_ref()?.id)),
                    &texts(|it| it.row.as_ref()?.created.as_ref()),
                    &messages().map(|it| it.row.as_ref()?.checksum).collect::<Vec<_>>(),
                    &messages().map(envelope).collect::<Result<Vec<_>>>()?,
                    &messages().map(|it| &it.body[..]).collect::<Vec<_>>(),
                    &errors.collect::<Vec<_>>(),
                    &messages().map(|it| it.scheduled_for).collect::<Vec<_>>(),
                    &(max_attempts <= 1),
                    &backoff::held(1).as_secs_f64(),
                ],
            )
            .await?;
        self.promote(keys.into_iter().flatten().collect()).await
    }

    /// Whether an operator asked for the message to be held, now or before a crash.
    pub async fn is_requested(&self, message: &Message) -> Result<bool> {
        let query = "SELECT EXISTS (SELECT FROM outbox_cdc.slots WHERE slot = $1 AND hold_request = $2)
                         OR EXISTS (SELECT FROM outbox_cdc.held_messages WHERE fingerprint = $3)";
        self.sql.value(query, &[&&**self.slot, &searchable(&message.id), &self.fingerprint(message, None)]).await
    }
}
