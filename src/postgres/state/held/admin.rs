//! Held messages, as operators list and change them.

use std::time::SystemTime;

use super::{BODY_SIZE, CONTENTS, Held, MESSAGE_COLUMNS, ROW_COLUMNS, fingerprint, message, names, pack, row_key};
use crate::{
    outbox::{failure::Result, message::Message},
    postgres::{
        literal,
        state::{
            receipts::{self, Fate},
            unmarked,
        },
    },
};

const PAGE_ROWS: usize = 2_000;

/// Which held messages a command is about. An empty filter matches all.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub ids: Vec<String>,
    pub aggregate_id: Option<String>,
    pub aggregate_type: Option<String>,
    pub event_type: Option<String>,
    /// Only the messages of these tables.
    pub tables: Option<Vec<String>>,
    /// Only scheduled messages, or none of them.
    pub scheduled: Option<bool>,
    /// Also released and discarded copies.
    pub closed: bool,
    /// Only messages that were held by then, so that a command acts on what it showed.
    pub up_to: Option<i64>,
}

pub struct Listed {
    pub state: String,
    pub attempts: i32,
    pub last_error: Option<String>,
    pub held_at: SystemTime,
    pub next_attempt_at: Option<SystemTime>,
    pub size: i64,
    /// Has its body only if that was asked for.
    pub message: Message,
}

fn is_among<'a>(column: &str, values: impl Iterator<Item = &'a String>) -> String {
    let values: Vec<String> = values.map(|value| literal(value)).collect();
    format!("{column} = ANY(ARRAY[{}]::text[])", values.join(", "))
}

/// The condition that a column of a message's contents has the value, which is SQL.
fn says(column: &str, value: &str) -> String {
    format!("seq IN (SELECT seq FROM outbox_cdc.held_contents WHERE {column} = {value})")
}

impl Held<'_> {
    fn condition(&self, filter: &Filter) -> String {
        let mut conditions = vec![format!("slot = {}", literal(self.slot))];
        if !filter.ids.is_empty() {
            // Postgres renders a uuid in lower case, whatever the application's logs do.
            let uuids = filter.ids.iter().filter_map(|id| Some(id.parse::<uuid::Uuid>().ok()?.to_string()));
            let ids: Vec<String> = filter.ids.iter().cloned().chain(uuids).collect();
            let is_likely = ids.iter().map(|id| fingerprint::may_have_id(id)).collect::<Vec<_>>().join(" OR ");
            conditions.push(format!("seq = ANY(ARRAY(SELECT seq FROM outbox_cdc.held_contents WHERE {is_likely}))"));
            conditions.push(is_among("id", ids.iter()));
        }
        let texts = [
            ("aggregate_id", &filter.aggregate_id),
            ("aggregate_type", &filter.aggregate_type),
            ("event_type", &filter.event_type),
        ];
        for (column, value) in texts {
            conditions.extend(value.as_ref().map(|value| says(column, &literal(value))));
        }
        conditions.extend(filter.tables.as_ref().map(|tables| is_among("table_name", tables.iter())));
        conditions.extend(filter.scheduled.map(|wanted| format!("(state = 'scheduled') = {wanted}")));
        conditions.extend(filter.up_to.map(|seq| format!("seq <= {seq}")));
        if !filter.closed {
            conditions.push("closed_at IS NULL".into());
        }
        conditions.join(" AND ")
    }

    /// How many messages match, and the newest one's number.
    pub async fn count(&self, filter: &Filter) -> Result<(i64, Option<i64>)> {
        let query = format!("SELECT count(*), max(seq) FROM outbox_cdc.held_messages WHERE {}", self.condition(filter));
        let row = self.sql.patiently("BEGIN", self.sql.row(&query, &[])).await?;
        Ok((row.try_get(0)?, row.try_get(1)?))
    }

    /// An id that matching messages of several tables have, and those tables.
    pub async fn shared_id(&self, filter: &Filter) -> Result<Option<(String, Vec<String>)>> {
        let query = format!(
            "SELECT id, array_agg(DISTINCT table_name) FROM outbox_cdc.held_messages
             WHERE {} AND table_name IS NOT NULL GROUP BY id HAVING count(DISTINCT table_name) > 1 LIMIT 1",
            self.condition(filter)
        );
        let Some(row) = self.sql.optional_row(&query, &[]).await? else { return Ok(None) };
        Ok(Some((row.try_get(0)?, row.try_get(1)?)))
    }

    pub async fn list(&self, filter: &Filter, limit: u32, with_bodies: bool) -> Result<Vec<Listed>> {
        let query = format!(
            "SELECT state, attempts, coalesce(later_error, first_error), held_at,
                    CASE WHEN state IN ('waiting', 'scheduled') THEN next_attempt_at END,
                    {BODY_SIZE}, CASE WHEN $1 THEN body END body, {MESSAGE_COLUMNS}, {ROW_COLUMNS}
             FROM (SELECT * FROM outbox_cdc.held_messages WHERE {} ORDER BY seq LIMIT {limit}) h, {CONTENTS}
             ORDER BY h.seq",
            self.condition(filter)
        );
        let read = async {
            let mut listed = Vec::new();
            for row in self.sql.rows(&query, &[&with_bodies]).await? {
                listed.push(Listed {
                    state: row.try_get(0)?,
                    attempts: row.try_get(1)?,
                    last_error: row.try_get(2)?,
                    held_at: row.try_get(3)?,
                    next_attempt_at: row.try_get(4)?,
                    size: row.try_get(5)?,
                    message: if with_bodies { self.whole_message(&row).await? } else { message(&row)? },
                });
            }
            Ok(listed)
        };
        self.sql.patiently("BEGIN ISOLATION LEVEL REPEATABLE READ", read).await
    }

    /// The numbers of the matching messages, so that the table is searched once however many pages they make.
    async fn numbers(&self, filter: &Filter) -> Result<Vec<i64>> {
        let query = format!(
            "SELECT ARRAY(SELECT seq FROM outbox_cdc.held_messages WHERE {} ORDER BY seq)",
            self.condition(filter)
        );
        self.sql.value(&query, &[]).await
    }

    /// Rewrites the matching messages, a page at a time. Call it within [`Self::begin_durably`], as those below.
    pub async fn correct(
        &self,
        filter: &Filter,
        body: Option<&[u8]>,
        edit: impl Fn(&mut Message) -> Result<()>,
    ) -> Result<()> {
        let read = format!(
            "SELECT {MESSAGE_COLUMNS}, {ROW_COLUMNS} FROM outbox_cdc.held_messages h, {CONTENTS} WHERE h.seq = ANY($1)"
        );
        let revise = "UPDATE outbox_cdc.held_messages SET revision = revision + 1 WHERE seq = ANY($1)";
        let update = "UPDATE outbox_cdc.held_contents h
                      SET envelope = c.envelope, body = coalesce($3, body),
                          parted_size = CASE WHEN $3 IS NULL THEN parted_size END
                      FROM unnest($1, $2) c(seq, envelope) WHERE h.seq = ANY($1) AND h.seq = c.seq";
        for page in self.numbers(filter).await?.chunks(PAGE_ROWS) {
            let (mut seqs, mut envelopes) = (Vec::<i64>::new(), Vec::new());
            for row in self.sql.rows(&read, &[&page.to_vec()]).await? {
                let mut message = message(&row)?;
                edit(&mut message)?;
                seqs.push(row.try_get("seq")?);
                envelopes.push(pack(&message, &names(&row)?)?);
            }
            self.sql.execute(update, &[&seqs, &envelopes, &body]).await?;
            self.sql.execute(revise, &[&seqs]).await?;
            if body.is_some() {
                self.sql.execute("DELETE FROM outbox_cdc.held_parts WHERE seq = ANY($1)", &[&seqs]).await?;
            }
        }
        Ok(())
    }

    /// Makes the messages due now, with a fresh count of attempts. Those behind another keep their place, and
    /// parked ones go on waiting for their table.
    pub async fn retry(&self, filter: &Filter) -> Result<u64> {
        // One that is queued and was never tried has nothing to reset, and there may be millions of those.
        let statement = "
            UPDATE outbox_cdc.held_messages SET attempts = 0, revision = revision + 1, next_attempt_at = now(),
                   state = CASE WHEN state = 'queued' OR state = 'paused' AND ordering_key IS NOT NULL
                                THEN 'queued' ELSE 'waiting' END
            WHERE seq = ANY($1) AND (state <> 'queued' OR attempts > 0) AND state <> 'parked'
            RETURNING CASE WHEN state = 'queued' THEN ordering_key END";
        let numbers = self.numbers(filter).await?;
        for page in numbers.chunks(PAGE_ROWS) {
            let keys: Vec<Option<i64>> = self.sql.values(statement, &[&page.to_vec()]).await?;
            self.promote(keys.into_iter().flatten().collect()).await?;
        }
        Ok(numbers.len() as u64)
    }

    pub async fn discard(&self, filter: &Filter) -> Result<u64> {
        let statement = format!(
            "WITH discarded AS (
                 UPDATE outbox_cdc.held_messages SET state = 'discarded', closed_at = now()
                 WHERE seq = ANY($1) RETURNING seq, ordering_key, id, table_name, row_id)
             SELECT ordering_key, {ROW_COLUMNS} FROM discarded h, {CONTENTS}"
        );
        let numbers = self.numbers(filter).await?;
        for page in numbers.chunks(PAGE_ROWS) {
            let (mut keys, mut row_keys) = (Vec::new(), Vec::new());
            for row in self.sql.rows(&statement, &[&page.to_vec()]).await? {
                keys.extend(row.try_get::<_, Option<i64>>("ordering_key")?);
                row_keys.extend(row_key(&row)?);
            }
            receipts::write(self.sql, self.slot, row_keys.iter().map(|row| (row, Fate::Discarded))).await?;
            unmarked::note_for_poller(self.sql, self.slot, &row_keys).await?;
            self.promote(keys).await?;
        }
        Ok(numbers.len() as u64)
    }

    /// Sets aside every message of the type from now on.
    pub async fn pause(&self, event_type: &str) -> Result<()> {
        let statement = "INSERT INTO outbox_cdc.paused_types VALUES ($1, $2) ON CONFLICT DO NOTHING";
        self.sql.execute(statement, &[&&**self.slot, &event_type]).await?;
        let statement = format!(
            "UPDATE outbox_cdc.held_messages SET state = 'paused', revision = revision + 1
             WHERE slot = $1 AND {} AND state IN ('queued', 'waiting', 'failed')",
            says("event_type", "$2")
        );
        self.sql.execute(&statement, &[&&**self.slot, &event_type]).await?;
        Ok(())
    }

    /// Ends the pause. Its messages are still to be retried.
    pub async fn unpause(&self, event_type: &str) -> Result<()> {
        let statement = "DELETE FROM outbox_cdc.paused_types WHERE slot = $1 AND event_type = $2";
        self.sql.execute(statement, &[&&**self.slot, &event_type]).await?;
        Ok(())
    }

    /// Asks the relay to hold the message that it is waiting on, or withdraws the request.
    pub async fn request(&self, id: Option<&str>) -> Result<()> {
        self.sql
            .execute("UPDATE outbox_cdc.slots SET hold_request = $2 WHERE slot = $1", &[&&**self.slot, &id])
            .await?;
        Ok(())
    }
}
