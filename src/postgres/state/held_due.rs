//! Held messages, as the relay takes them out for another attempt.

use std::time::Duration;

use tokio_postgres::types::Type;

use super::held::{Held, message};
use crate::outbox::{
    failure::Result,
    message::{Lane, Message},
};

const BATCH_HEADS: u32 = 1_000;
const BATCH_FOLLOWERS: u32 = 50;
const BATCH_MESSAGES: u32 = 2_000;
const BATCH_BYTES: u32 = 4 << 20;

pub struct Due {
    pub seq: i64,
    pub revision: i32,
    pub attempts: i32,
    pub lane: Option<Lane>,
    pub message: Message,
}

impl Held<'_> {
    /// A bounded batch to try now, in order. A head that has not failed yet brings some of its lane along.
    pub async fn due(&self) -> Result<Vec<Due>> {
        let query = format!(
            "WITH heads AS (
                 SELECT seq, lane, attempts FROM outbox_cdc.held
                 WHERE slot = $1 AND state = 'waiting' AND next_attempt_at <= now()
                 ORDER BY next_attempt_at, seq LIMIT {BATCH_HEADS}),
             picked AS (
                 SELECT seq FROM heads
                 UNION
                 SELECT behind.seq FROM heads, LATERAL (
                     SELECT seq, bool_and(state = 'queued') OVER (ORDER BY seq) in_line FROM outbox_cdc.held h
                     WHERE slot = $1 AND h.lane = heads.lane AND closed_at IS NULL AND h.seq > heads.seq
                       AND heads.attempts = 0
                     ORDER BY seq
                     LIMIT least({BATCH_FOLLOWERS}, {BATCH_MESSAGES} / (SELECT count(*) FROM heads))) behind
                 WHERE in_line),
             sized AS (
                 SELECT seq, revision, attempts, lane, envelope, body,
                        sum(length(body) + length(envelope)) OVER (ORDER BY seq)
                        - length(body) - length(envelope) before
                 FROM outbox_cdc.held WHERE seq = ANY(ARRAY(SELECT seq FROM picked)))
             SELECT * FROM sized WHERE before < {BATCH_BYTES} ORDER BY seq"
        );
        let rows = self.sql.query_typed(&query, &[(&&**self.slot, Type::TEXT)]).await?;
        let due = rows.iter().map(|row| {
            Ok(Due {
                seq: row.try_get(0)?,
                revision: row.try_get(1)?,
                attempts: row.try_get(2)?,
                lane: row.try_get(3)?,
                message: message(row)?,
            })
        });
        due.collect()
    }

    /// Records the broker's verdicts on a batch. Each refusal comes with its reason and the pause before
    /// the next attempt, or `None` for the pause if that was the last.
    pub async fn record(&self, released: &[&Due], refused: &[(&Due, String, Option<Duration>)]) -> Result<()> {
        let release = "UPDATE outbox_cdc.held SET state = 'released', closed_at = now(), attempts = attempts + 1
                       WHERE seq = ANY($1) AND closed_at IS NULL";
        let refuse = "
            UPDATE outbox_cdc.held h
            SET attempts = attempts + 1, last_error = error, next_attempt_at = now() + make_interval(secs => pause),
                state = CASE WHEN pause IS NULL THEN 'failed' ELSE 'waiting' END
            FROM unnest($1::bigint[], $2::int[], $3::text[], $4::float8[]) r(seq, revision, error, pause)
            WHERE h.seq = ANY($1) AND h.seq = r.seq AND h.revision = r.revision AND closed_at IS NULL";
        let failed = refused.iter().filter(|(_, _, pause)| pause.is_none()).map(|(due, ..)| due);
        let lanes: Vec<_> = released.iter().chain(failed).map(|due| due.lane).collect();
        self.change(async {
            self.sql.execute(release, &[&released.iter().map(|due| due.seq).collect::<Vec<_>>()]).await?;
            let seqs: Vec<_> = refused.iter().map(|(due, ..)| due.seq).collect();
            let revisions: Vec<_> = refused.iter().map(|(due, ..)| due.revision).collect();
            let errors: Vec<_> = refused.iter().map(|(_, error, _)| error).collect();
            let pauses: Vec<_> = refused.iter().map(|(.., pause)| pause.map(|pause| pause.as_secs_f64())).collect();
            self.sql.execute(refuse, &[&seqs, &revisions, &errors, &pauses]).await?;
            self.promote(&lanes).await
        })
        .await
    }
}
