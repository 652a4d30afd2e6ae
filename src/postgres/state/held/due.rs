//! Takes held messages out for another attempt, and records how that went.

use super::{Held, ROW_COLUMNS, message};
use crate::outbox::{
    backoff,
    delivery::{Hold, HoldReason, Retry},
    failure::Result,
    message::Message,
};

const BATCH_HEADS: u32 = 1_000;
const BATCH_MESSAGES: u32 = 2_000;
const BATCH_BYTES: u32 = 2 << 20;

impl Held<'_> {
    pub async fn is_any_due(&self) -> Result<bool> {
        let query = "SELECT FROM outbox_cdc.held_messages
                     WHERE slot = $1 AND state IN ('waiting', 'scheduled') AND next_attempt_at <= now()
                     ORDER BY next_attempt_at LIMIT 1";
        Ok(self.sql.optional_row(query, &[&&**self.slot]).await?.is_some())
    }

    /// A bounded batch to try now, in order, without the messages that are `taken` already. The first message of an
    /// aggregate brings some of those behind it along, unless it has failed before. One that has failed counts only if it
    /// was due by `cutoff`, where that is given.
    pub async fn due(&self, taken: &Vec<i64>, cutoff: Option<&str>) -> Result<Vec<(Message, Retry)>> {
        let query = format!(
            "WITH heads AS (
                 SELECT seq, ordering_key, attempts, next_attempt_at FROM outbox_cdc.held_messages
                 WHERE slot = $1 AND state IN ('waiting', 'scheduled') AND next_attempt_at <= now()
                   AND seq NOT IN (SELECT unnest($2)) AND (attempts = 0 OR next_attempt_at <= $3::timestamptz) IS NOT FALSE
                 ORDER BY next_attempt_at, seq LIMIT {BATCH_HEADS}),
             picked AS (
                 SELECT seq, next_attempt_at turn FROM heads
                 UNION
                 SELECT behind.seq, heads.next_attempt_at FROM heads, LATERAL (
                     SELECT seq, bool_and(state = 'queued' AND seq NOT IN (SELECT unnest($2))) OVER (ORDER BY seq) in_line
                     FROM outbox_cdc.held_messages h
                     WHERE h.ordering_key = heads.ordering_key AND closed_at IS NULL AND slot || '' = $1
                       AND h.seq > heads.seq AND heads.attempts = 0
                     ORDER BY seq LIMIT {BATCH_MESSAGES} / (SELECT count(*) FROM heads) - 1) behind
                 WHERE in_line),
             sized AS (
                 SELECT h.*, turn, sum(size) OVER (ORDER BY turn, picked.seq) - size before
                 FROM picked, LATERAL (
                     SELECT seq, revision, attempts, ordering_key, envelope, body, {ROW_COLUMNS},
                            length(body) + length(envelope) size
                     FROM outbox_cdc.held_messages WHERE seq = picked.seq OFFSET 0) h)
             SELECT * FROM sized WHERE before < {BATCH_BYTES} ORDER BY turn, seq"
        );
        let mut due = Vec::new();
        for row in self.sql.rows(&query, &[&&**self.slot, taken, &cutoff]).await? {
            let attempts = row.try_get::<_, i32>(2)?.unsigned_abs();
            let retry = Retry { seq: row.try_get(0)?, revision: row.try_get(1)?, attempts, key: row.try_get(3)? };
            due.push((message(&row)?, retry));
        }
        Ok(due)
    }

    /// Closes the copies that were delivered, and counts an attempt for those that were refused again. Call it within
    /// [`Self::begin`].
    pub async fn record(&self, released: &[Retry], held_again: &[&Hold], max_attempts: u32) -> Result<()> {
        let release =
            "UPDATE outbox_cdc.held_messages SET state = 'released', closed_at = now(), attempts = attempts + 1
                       WHERE seq = ANY($1) AND closed_at IS NULL";
        self.sql.execute(release, &[&released.iter().map(|retry| retry.seq).collect::<Vec<_>>()]).await?;
        let mut freed_keys: Vec<_> = released.iter().filter_map(|retry| retry.key).collect();

        let (mut refused, mut errors, mut pauses, mut paused) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for hold in held_again {
            match (&hold.reason, hold.retry) {
                (HoldReason::Refused(refusal), Some(retry)) => {
                    let has_attempts_left = retry.attempts + 1 < max_attempts;
                    refused.push(retry);
                    errors.push(refusal.to_string());
                    pauses.push(has_attempts_left.then(|| backoff::held(retry.attempts + 1).as_secs_f64()));
                    freed_keys.extend(retry.key.filter(|_| !has_attempts_left));
                }
                (HoldReason::Paused, Some(retry)) => paused.push(retry.seq),
                _ => {}
            }
        }
        if !refused.is_empty() {
            let refuse = "
                UPDATE outbox_cdc.held_messages h
                SET attempts = r.attempts, last_error = error, next_attempt_at = now() + make_interval(secs => pause),
                    state = CASE WHEN pause IS NULL THEN 'failed' ELSE 'waiting' END
                FROM unnest($1, $2, $3, $4, $5) r(seq, revision, attempts, error, pause)
                WHERE h.seq = ANY($1) AND h.seq = r.seq AND h.revision = r.revision AND closed_at IS NULL";
            let seqs: Vec<i64> = refused.iter().map(|retry| retry.seq).collect();
            let revisions: Vec<i32> = refused.iter().map(|retry| retry.revision).collect();
            let attempts: Vec<i32> = refused.iter().map(|retry| retry.attempts as i32 + 1).collect();
            self.sql.execute(refuse, &[&seqs, &revisions, &attempts, &errors, &pauses]).await?;
        }
        if !paused.is_empty() {
            let pause = "UPDATE outbox_cdc.held_messages h SET state = 'paused'
                         WHERE seq = ANY($1) AND closed_at IS NULL AND revision = 0
                           AND (slot, event_type) IN (SELECT slot, event_type FROM outbox_cdc.paused_types)";
            self.sql.execute(pause, &[&paused]).await?;
        }
        self.promote(freed_keys).await
    }
}
