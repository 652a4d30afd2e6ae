//! Takes held messages out for another attempt, and records how that went.

use super::{BODY_SIZE, CONTENTS, Held, IS_ANY_QUEUED, IS_OPEN, MESSAGE_COLUMNS, ROW_COLUMNS, in_aggregate};
use crate::outbox::{
    backoff,
    delivery::{Hold, HoldReason, Retry},
    failure::Result,
    message::Message,
};

const BATCH_HEADS: u32 = 1_000;
const BATCH_MESSAGES: u32 = 2_000;
const BATCH_BYTES: u32 = 1 << 20;

/// One snapshot, for a body in parts. Statistics that say few messages are due would have Postgres read and sort them
/// all for each batch.
const BEGIN_READING: &str =
    "BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off";

/// What a batch needs of a message's state.
const STATE_COLUMNS: &str = "seq, ordering_key, attempts, revision, id, table_name, row_id";

/// The last waiting message of a full batch. The index keeps an entry for each message that was ever due until it is
/// vacuumed, and a search from its start has to pass them all.
pub struct Bookmark {
    next_attempt_at: String,
    seq: i64,
}

/// The first messages in that state whose time has come.
fn first_due(state: &str, condition: &str, limit: u32) -> String {
    format!(
        "(SELECT {STATE_COLUMNS}, state, next_attempt_at FROM outbox_cdc.held_messages
          WHERE slot = $1 AND state = '{state}' AND next_attempt_at <= now() AND {condition}
          ORDER BY next_attempt_at, seq LIMIT {limit})"
    )
}

/// Scheduled messages come first, so that they are on time however many refused ones are being retried. The
/// aggregates take turns, since each has only one message in flight.
fn batch_query() -> String {
    let is_free = "seq NOT IN (SELECT unnest($2))";
    let is_before_cutoff = "(attempts = 0 OR next_attempt_at <= $3::timestamptz) IS NOT FALSE";
    let is_past_bookmark = "(next_attempt_at, seq) > (coalesce($4::timestamptz, '-infinity'), coalesce($5, 0))";
    let size = format!("{BODY_SIZE} + length(envelope)");
    format!(
        "WITH heads AS (
             SELECT {STATE_COLUMNS}, state, next_attempt_at,
                    row_number() OVER (ORDER BY state = 'waiting', next_attempt_at, seq) turn
             FROM ({} UNION ALL {}) due ORDER BY turn LIMIT {BATCH_HEADS}),
         picked AS (
             SELECT turn, CASE WHEN state = 'waiting' THEN next_attempt_at END waiting_since,
                    0 depth, true in_line, {STATE_COLUMNS} FROM heads
             UNION ALL
             SELECT turn, NULL, behind.* FROM heads, LATERAL (
                 SELECT row_number() OVER line depth, bool_and(state = 'queued' AND {is_free}) OVER line in_line,
                        {STATE_COLUMNS}
                 FROM outbox_cdc.held_messages WHERE {} AND seq > heads.seq WINDOW line AS (ORDER BY ordering_key, seq)
                 ORDER BY ordering_key, seq LIMIT {BATCH_MESSAGES} / (SELECT count(*) FROM heads) - 1) behind
             WHERE heads.attempts = 0 AND heads.ordering_key IS NOT NULL AND {IS_ANY_QUEUED} AND in_line),
         sized AS (
             SELECT revision, attempts, ordering_key, body, {MESSAGE_COLUMNS}, {ROW_COLUMNS}, depth, turn,
                    CASE WHEN (SELECT count(*) FROM heads) = {BATCH_HEADS} THEN waiting_since::text END bookmark,
                    sum({size}) OVER (ORDER BY depth, turn ROWS UNBOUNDED PRECEDING) - ({size}) before
             FROM (SELECT * FROM picked ORDER BY depth, turn) h, {CONTENTS})
         SELECT * FROM sized WHERE before < {BATCH_BYTES} ORDER BY depth, turn",
        first_due("scheduled", is_free, BATCH_HEADS),
        first_due("waiting", &format!("{is_free} AND {is_before_cutoff} AND {is_past_bookmark}"), BATCH_HEADS),
        in_aggregate("heads.ordering_key"),
    )
}

impl Held<'_> {
    pub async fn is_any_due(&self) -> Result<bool> {
        let query = format!("{} UNION ALL {}", first_due("scheduled", "true", 1), first_due("waiting", "true", 1));
        Ok(self.sql.optional_row(&query, &[&&**self.slot]).await?.is_some())
    }

    /// A bounded batch to try now, in order, without the messages that are `taken` already. The first message of an
    /// aggregate brings some of those behind it along, unless it has failed before. One that has failed counts only if it
    /// was due by `cutoff`, where that is given.
    ///
    /// The search for waiting messages starts after the `bookmark`, and moves it. A message can come to wait before it,
    /// so the caller has to drop it now and then.
    pub async fn due(
        &self,
        taken: &Vec<i64>,
        cutoff: Option<&str>,
        bookmark: &mut Option<Bookmark>,
    ) -> Result<Vec<(Message, Retry)>> {
        let (time, seq) = bookmark.take().map(|it| (it.next_attempt_at, it.seq)).unzip();
        let read = async {
            let mut due = Vec::new();
            for row in self.sql.rows(&batch_query(), &[&&**self.slot, taken, &cutoff, &time, &seq]).await? {
                let retry = Retry {
                    seq: row.try_get("seq")?,
                    revision: row.try_get("revision")?,
                    attempts: row.try_get::<_, i32>("attempts")?.unsigned_abs(),
                    key: row.try_get("ordering_key")?,
                };
                if let Some(next_attempt_at) = row.try_get("bookmark")? {
                    *bookmark = Some(Bookmark { next_attempt_at, seq: retry.seq });
                }
                due.push((self.whole_message(&row).await?, retry));
            }
            Ok(due)
        };
        self.sql.atomically(BEGIN_READING, read).await
    }

    /// Closes the copies that were delivered, and counts an attempt for those that were refused again. Call it within
    /// [`Self::begin`].
    pub async fn record(&self, released: &[Retry], held_again: &[&Hold], max_attempts: u32) -> Result<()> {
        let release = format!(
            "UPDATE outbox_cdc.held_messages SET state = 'released', closed_at = now(), attempts = attempts + 1
             WHERE seq = ANY($1) AND {IS_OPEN}"
        );
        self.sql.execute(&release, &[&released.iter().map(|retry| retry.seq).collect::<Vec<_>>()]).await?;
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
            let refuse = format!(
                "UPDATE outbox_cdc.held_messages h
                SET attempts = r.attempts, later_error = error, next_attempt_at = now() + make_interval(secs => pause),
                    state = CASE WHEN pause IS NULL THEN 'failed' ELSE 'waiting' END
                FROM unnest($1, $2, $3, $4, $5) r(seq, revision, attempts, error, pause)
                WHERE h.seq = ANY($1) AND h.seq = r.seq AND h.revision = r.revision AND {IS_OPEN}"
            );
            let seqs: Vec<i64> = refused.iter().map(|retry| retry.seq).collect();
            let revisions: Vec<i32> = refused.iter().map(|retry| retry.revision).collect();
            let attempts: Vec<i32> = refused.iter().map(|retry| retry.attempts as i32 + 1).collect();
            self.sql.execute(&refuse, &[&seqs, &revisions, &attempts, &errors, &pauses]).await?;
        }
        if !paused.is_empty() {
            let pause = format!(
                "UPDATE outbox_cdc.held_messages h SET state = 'paused'
                 WHERE seq = ANY($1) AND {IS_OPEN} AND revision = 0
                   AND EXISTS (SELECT FROM {CONTENTS} JOIN outbox_cdc.paused_types USING (event_type) WHERE slot = h.slot)"
            );
            self.sql.execute(&pause, &[&paused]).await?;
        }
        self.promote(freed_keys).await
    }
}
