//! Large bodies, which are stored in parts. The client copies a statement twice and keeps its buffers, and a statement
//! has only seconds to run.

use bytes::Bytes;
use tokio_postgres::Row;

use super::Held;
use crate::outbox::{
    failure::{Failure, Result},
    message::Message,
};

const PART_BYTES: usize = 2 << 20;

/// The values of the columns `body` and `parted_size`.
pub fn columns(body: &[u8]) -> (&[u8], Option<i64>) {
    if body.len() > PART_BYTES { (&[], Some(body.len() as i64)) } else { (body, None) }
}

impl Held<'_> {
    /// A copy that was stored before keeps its body, which an operator may have corrected since.
    pub(super) async fn store_parts(&self, fingerprint: &[u8], body: &[u8]) -> Result<()> {
        let statement = "INSERT INTO outbox_cdc.held_parts (seq, part, bytes)
                         SELECT seq, $2, $3 FROM outbox_cdc.held_contents WHERE fingerprint = $1 AND parted_size IS NOT NULL
                         ON CONFLICT DO NOTHING";
        for (part, bytes) in (0i32..).zip(body.chunks(PART_BYTES)) {
            self.sql.execute(statement, &[&fingerprint, &part, &bytes]).await?;
        }
        Ok(())
    }

    /// The row's message with its whole body. Call it in the snapshot in which the row was read.
    pub(super) async fn whole_message(&self, row: &Row) -> Result<Message> {
        let message = super::message(row)?;
        let Some(size) = row.try_get::<_, Option<i64>>("parted_size")? else {
            return Ok(Message { body: Bytes::copy_from_slice(row.try_get("body")?), ..message });
        };
        let (seq, size) = (row.try_get::<_, i64>("seq")?, size as usize);
        let mut body = Vec::with_capacity(size);
        for part in 0..size.div_ceil(PART_BYTES) as i32 {
            let query = "SELECT bytes FROM outbox_cdc.held_parts WHERE seq = $1 AND part = $2";
            let Some(row) = self.sql.optional_row(query, &[&seq, &part]).await? else {
                let cause = format!("a part of the held {message} is missing from outbox_cdc.held_parts");
                return Err(Failure::operator(cause, "discard it with `outbox-cdc held discard`, and replay its row"));
            };
            body.extend_from_slice(row.try_get(0)?);
        }
        Ok(Message { body: body.into(), ..message })
    }
}
