//! What makes a held message the same one when it is read again.
//!
//! A fingerprint starts with a hash of the message's id, so one index serves both to refuse a second copy and to find a
//! message by its id. The upgrade from release 0.1.0 computes the same from that release's fingerprint, in SQL.

use sha2::{Digest, Sha256};

use super::envelope::searchable;
use crate::{outbox::message::Message, postgres::name::SlotName};

pub const ID_BYTES: usize = 4;
pub const BYTES: usize = 16;

fn of_id(id: &str) -> Vec<u8> {
    Sha256::digest(id)[..ID_BYTES].to_vec()
}

pub fn of(slot: &SlotName, message: &Message, salt: Option<&str>) -> Vec<u8> {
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
    let outer = Sha256::new().chain_update(slot.as_bytes()).chain_update(inner.finalize()).finalize();
    [&of_id(&searchable(&message.id)), &outer[..BYTES - ID_BYTES]].concat()
}

/// An SQL condition on `fingerprint` that every message with this id meets, and hardly any other.
pub fn may_have_id(id: &str) -> String {
    let (start, highest_end) = (hex::encode(of_id(id)), "ff".repeat(BYTES - ID_BYTES));
    format!("fingerprint BETWEEN decode('{start}', 'hex') AND decode('{start}{highest_end}', 'hex')")
}
