//! Held messages, as operators list and change them.

use std::time::SystemTime;

use super::held::{self, Held};
use crate::{
    outbox::{failure::Result, message::Message},
    postgres::literal,
};

/// Which held messages a command is about. An empty filter matches all.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub ids: Vec<String>,
    pub aggregate_id: Option<String>,
    pub aggregate_type: Option<String>,
    /// Also released and discarded copies.
    pub closed: bool,
    /// Only messages that were held by then, so that a command acts on what it showed.
    pub up_to: Option<i64>,
}

pub struct Listed {
    pub seq: i64,
    pub state: String,
    pub attempts: i32,
    pub last_error: Option<String>,
    pub held_at: SystemTime,
    pub next_attempt_at: Option<SystemTime>,
    pub size: i32,
    /// Has its body only if that was asked for.
    pub message: Message,
}

impl Held<'_> {
    fn condition(&self, filter: &Filter) -> String {
        let mut conditions = vec![format!("slot = {}", literal(self.slot))];
        if !filter.ids.is_empty() {
            // Postgres renders a uuid in lower case, whatever the application's logs do.
            let spellings = filter
                .ids
                .iter()
                .flat_map(|id| [Some(id.clone()), id.parse().ok().map(|id: uuid::Uuid| id.to_string())]);
            conditions
                .push(format!("id IN ({})", spellings.flatten().map(|id| literal(&id)).collect::<Vec<_>>().join(", ")));
        }
        conditions.extend(filter.aggregate_id.as_ref().map(|id| format!("aggregate_id = {}", literal(id))));
        conditions.extend(filter.aggregate_type.as_ref().map(|kind| format!("aggregate_type = {}", literal(kind))));
        conditions.extend((!filter.closed).then(|| "closed_at IS NULL".into()));
        conditions.extend(filter.up_to.map(|seq| format!("seq <= {seq}")));
        conditions.join(" AND ")
    }

    /// How many messages match, and the newest one's number.
    pub async fn count(&self, filter: &Filter) -> Result<(i64, Option<i64>)> {
        let row = self
            .sql
            .query_one(&format!("SELECT count(*), max(seq) FROM outbox_cdc.held WHERE {}", self.condition(filter)), &[])
            .await?;
        Ok((row.try_get(0)?, row.try_get(1)?))
    }

    pub async fn list(&self, filter: &Filter, limit: u32, with_bodies: bool) -> Result<Vec<Listed>> {
        let query = format!(
            "SELECT seq, state, attempts, last_error, held_at, CASE WHEN state = 'waiting' THEN next_attempt_at END,
                    length(body), envelope, CASE WHEN $1 THEN body ELSE '' END body
             FROM outbox_cdc.held WHERE {} ORDER BY seq LIMIT {limit}",
            self.condition(filter)
        );
        let rows = self.sql.query(&query, &[&with_bodies]).await?;
        let listed = rows.iter().map(|row| {
            Ok(Listed {
                seq: row.try_get(0)?,
                state: row.try_get(1)?,
                attempts: row.try_get(2)?,
                last_error: row.try_get(3)?,
                held_at: row.try_get(4)?,
                next_attempt_at: row.try_get(5)?,
                size: row.try_get(6)?,
                message: held::message(row)?,
            })
        });
        listed.collect()
    }

    /// Rewrites the matching messages, a page at a time. Call it within [`Held::change`], as those below.
    pub async fn correct(
        &self,
        filter: &Filter,
        body: Option<&[u8]>,
        edit: impl Fn(&mut Message) -> Result<()>,
    ) -> Result<()> {
        let page = format!(
            "SELECT seq, envelope, ''::bytea body FROM outbox_cdc.held WHERE {} AND seq > $1 ORDER BY seq LIMIT 1000",
            self.condition(filter)
        );
        let update = "UPDATE outbox_cdc.held h SET envelope = c.envelope, body = coalesce($3, body)
                      FROM unnest($1::bigint[], $2::bytea[]) c(seq, envelope) WHERE h.seq = ANY($1) AND h.seq = c.seq";
        let mut after = 0i64;
        loop {
            let (mut seqs, mut envelopes) = (Vec::<i64>::new(), Vec::new());
            for row in self.sql.query(&page, &[&after]).await? {
                let mut message = held::message(&row)?;
                edit(&mut message)?;
                seqs.push(row.try_get(0)?);
                envelopes.push(held::envelope(&message)?);
            }
            let Some(last) = seqs.last() else { return Ok(()) };
            after = *last;
            self.sql.execute(update, &[&seqs, &envelopes, &body]).await?;
        }
    }

    /// Makes the messages due now, with a fresh count of attempts. Those behind another keep their place.
    pub async fn retry(&self, filter: &Filter) -> Result<u64> {
        let statement = format!(
            "UPDATE outbox_cdc.held SET attempts = 0, revision = revision + 1, next_attempt_at = now(),
                    state = CASE WHEN state = 'failed' THEN 'waiting' ELSE state END WHERE {}",
            self.condition(filter)
        );
        Ok(self.sql.execute(&statement, &[]).await?)
    }

    pub async fn discard(&self, filter: &Filter) -> Result<u64> {
        let statement = format!(
            "WITH gone AS (UPDATE outbox_cdc.held SET state = 'discarded', closed_at = now() WHERE {} RETURNING lane)
             SELECT count(*), coalesce(array_agg(DISTINCT lane), '{{}}') FROM gone",
            self.condition(filter)
        );
        let row = self.sql.query_one(&statement, &[]).await?;
        self.promote(&row.try_get::<_, Vec<_>>(1)?).await?;
        Ok(row.try_get::<_, i64>(0)? as u64)
    }

    /// Asks the relay to hold the message that it is waiting on, or withdraws the request.
    pub async fn request(&self, id: Option<&str>) -> Result<()> {
        self.sql
            .execute("UPDATE outbox_cdc.slots SET hold_request = $2 WHERE slot = $1", &[&&**self.slot, &id])
            .await?;
        Ok(())
    }
}
