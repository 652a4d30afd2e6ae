//! Keeps the messages that the slot carries for a table that waits.
//!
//! Sent at once, they would overtake the table's older rows. Left to the table, they would be lost with a row that is
//! deleted. So they are paused, and block nothing, which lets the table's backfill pass them.

use super::Held;
use crate::outbox::{failure::Result, message::OrderingKey};

/// Neither the broker nor an operator has had a say about such a message.
const IS_UNTOUCHED: &str = "slot = $1 AND closed_at IS NULL AND attempts = 0 AND revision = 0";

impl Held<'_> {
    /// Call it in the transaction that stores the messages.
    pub async fn pause_tables(&self, waiting: &Vec<&str>) -> Result<()> {
        let statement = format!(
            "UPDATE outbox_cdc.held_messages SET state = 'paused', blocking = false
             WHERE {IS_UNTOUCHED} AND blocking AND state <> 'scheduled' AND table_name = ANY($2)"
        );
        self.sql.execute(&statement, &[&&**self.slot, waiting]).await.map(drop)
    }

    /// Lets the messages of all other tables go, ahead of new ones. Those of a paused event type are paused again.
    pub async fn resume_tables(&self, waiting: &Vec<&str>) -> Result<()> {
        let statement = format!(
            "UPDATE outbox_cdc.held_messages
             SET blocking = ordering_key IS NOT NULL, state = CASE WHEN ordering_key IS NULL THEN 'waiting' ELSE 'queued' END
             WHERE {IS_UNTOUCHED} AND NOT blocking AND state = 'paused' AND table_name <> ALL($2) RETURNING ordering_key"
        );
        let resumed = async {
            let keys: Vec<Option<OrderingKey>> = self.sql.values(&statement, &[&&**self.slot, waiting]).await?;
            self.promote(keys.into_iter().flatten().collect()).await
        };
        self.sql.patiently(&self.begin(), resumed).await
    }
}
