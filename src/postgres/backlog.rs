//! Looks at what a slot has yet to deliver, through a temporary copy, so that the slot is not disturbed.

use super::{literal, name::SlotName, outbox_table::OutboxTable, reader::Reader, replication::Replication};
use crate::{
    net::{RESPONSE_TIMEOUT, within},
    outbox::{
        cursor::Checkpoint,
        failure::{Failure, Result},
        lsn::Lsn,
    },
};

/// The copy goes away with the reader's connection.
pub async fn peek<'a>(
    mut replication: Replication,
    slot: &SlotName,
    outbox: &'a OutboxTable,
    from: Lsn,
) -> Result<Reader<'a>> {
    let copy = format!("outbox_cdc_peek_{}", replication.pid.unsigned_abs());
    let command = format!("SELECT pg_copy_logical_replication_slot({}, '{copy}', true)", literal(slot));
    within(RESPONSE_TIMEOUT, replication.query(&command))
        .await
        .map_err(|failure: Failure| failure.during("cannot copy the slot"))?;
    Reader::start(replication, &copy, outbox, Checkpoint { lsn: from, count: 0 }).await
}
