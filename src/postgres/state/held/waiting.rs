//! Keeps the messages that the slot carries for a table that waits.
//!
//! Sent at once, they would overtake the table's older rows. Left to the table, they would be lost with a row that is
//! deleted. So they are parked, and block nothing, which lets the table's backfill pass them.

use super::{Held, in_aggregate};
use crate::{
    outbox::{failure::Result, message::OrderingKey},
    postgres::outbox::Outbox,
};

const IS_PARKED: &str = "slot = $1 AND closed_at IS NULL AND NOT blocking AND state = 'parked'";

impl Held<'_> {
    /// Call it in the transaction that stores the messages.
    pub async fn park(&self, outbox: &Outbox) -> Result<()> {
        let statement = "
            UPDATE outbox_cdc.held_messages SET state = 'parked', blocking = false, parked_for = t.relation
            FROM unnest($2, $3) t(relation, name)
            WHERE slot = $1 AND closed_at IS NULL AND blocking AND state <> 'scheduled' AND attempts = 0 AND revision = 0
              AND table_name = t.name";
        let relations: Vec<u32> = outbox.waiting.iter().map(|waiting| waiting.table.oid).collect();
        self.sql.execute(statement, &[&&**self.slot, &relations, &outbox.waiting_names()]).await.map(drop)
    }

    /// Gives parked messages the names that their tables have now.
    pub async fn follow_renames(&self, outbox: &Outbox) -> Result<()> {
        let statement = format!(
            "UPDATE outbox_cdc.held_messages SET table_name = t.name FROM unnest($2, $3) t(relation, name)
             WHERE {IS_PARKED} AND parked_for::oid = t.relation AND table_name <> t.name"
        );
        let relayed = outbox.tables.iter().map(|it| (it.table.oid, &**it.name()));
        let waiting = outbox.waiting.iter().map(|it| (it.table.oid, it.table.qualified.as_str()));
        let (relations, names): (Vec<u32>, Vec<&str>) = relayed.chain(waiting).unzip();
        let renamed = async { self.sql.execute(&statement, &[&&**self.slot, &relations, &names]).await.map(drop) };
        self.sql.patiently("BEGIN", renamed).await
    }

    /// Lets the messages of all other tables go, ahead of new ones. Those of a paused event type are then paused.
    pub async fn resume_tables(&self, waiting: Vec<&str>) -> Result<()> {
        let statement = format!(
            "UPDATE outbox_cdc.held_messages
             SET blocking = ordering_key IS NOT NULL, parked_for = NULL,
                 state = CASE WHEN ordering_key IS NULL THEN 'waiting' ELSE 'queued' END
             WHERE {IS_PARKED} AND table_name <> ALL($2) RETURNING ordering_key"
        );
        let resumed = async {
            self.move_behind_backfill(waiting.clone()).await?;
            let keys: Vec<Option<OrderingKey>> = self.sql.values(&statement, &[&&**self.slot, &waiting]).await?;
            self.promote(keys.into_iter().flatten().collect()).await
        };
        self.sql.patiently(&self.begin(), resumed).await
    }

    /// A row that was held during the backfill is older than the parked messages of its aggregate, but has a higher
    /// number. They get new ones, one at a time, since a single statement would hand them out in no certain order.
    async fn move_behind_backfill(&self, waiting: Vec<&str>) -> Result<()> {
        let query = format!(
            "WITH parked AS (SELECT seq, ordering_key AS key FROM outbox_cdc.held_messages
                             WHERE {IS_PARKED} AND table_name <> ALL($2)),
                  shared AS MATERIALIZED (
                      SELECT key FROM (SELECT DISTINCT key FROM parked) keys
                      WHERE (SELECT true FROM outbox_cdc.held_messages WHERE {} AND state <> 'parked'
                             ORDER BY ordering_key, seq LIMIT 1))
             SELECT seq FROM parked JOIN shared USING (key) ORDER BY seq",
            in_aggregate("key")
        );
        let renumber = "WITH moved AS (UPDATE outbox_cdc.held_contents SET seq = DEFAULT WHERE seq = $1 RETURNING seq)
                        UPDATE outbox_cdc.held_messages SET seq = (SELECT seq FROM moved) WHERE seq = $1";
        for seq in self.sql.values::<i64>(&query, &[&&**self.slot, &waiting]).await? {
            self.sql.execute(renumber, &[&seq]).await?;
        }
        Ok(())
    }
}
