//! Publishing ids for RabbitMQ streams.
//!
//! The broker acknowledges and discards any id at or below the last one that it stored. That drops a
//! replay, and would as silently drop a new message if the counter ever went back. So an id is the
//! message's number in its high bits and a hash of its commit in the low ones. The broker's last id
//! then says which message it saw last, and the relay can check that its own WAL holds that very
//! message at that number before it relies on deduplication.

use serde::{Deserialize, Serialize};

use super::{message::Message, stable_hash};

const CHECK_BITS: u32 = 24;
/// Ids stay below 2^63, because Java clients read them as signed.
pub const MAX_SEQUENCE: u64 = (1 << (63 - CHECK_BITS)) - 1;

/// A message that may be missing from a partition although a later one is there. If the broker's last id
/// has passed it, sending it again under the same producer would have it discarded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hole {
    pub producer: String,
    pub stream: String,
    pub id: u64,
}

pub fn of(message: &Message) -> u64 {
    let (commit, index) = message.position.map_or((0, 0), |position| (position.commit.0, position.index));
    let identity = [commit, index, message.timestamp as u64].map(u64::to_be_bytes);
    let check = stable_hash(&[identity.as_flattened(), message.id.as_bytes()].concat());
    message.sequence << CHECK_BITS | check & ((1 << CHECK_BITS) - 1)
}

pub fn sequence(publishing_id: u64) -> u64 {
    publishing_id >> CHECK_BITS
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::outbox::lsn::{Lsn, Position};

    fn message(sequence: u64, timestamp: i64) -> Message {
        let position = Some(Position { commit: Lsn(0x100), index: 1 });
        Message { id: "a".into(), position, sequence, timestamp, ..Message::default() }
    }

    #[test]
    fn ids_rise_with_the_sequence_and_tell_histories_apart() {
        assert!((1..1000).all(|n| of(&message(n, -(n as i64))) < of(&message(n + 1, 5))));
        assert_ne!(of(&message(7, 1)), of(&message(7, 2)));
        assert_eq!(sequence(of(&message(MAX_SEQUENCE, 1))), MAX_SEQUENCE);
        assert!(i64::try_from(of(&message(MAX_SEQUENCE, 1))).is_ok());
    }

    #[test]
    fn the_id_of_a_message_never_changes_because_brokers_have_stored_it() {
        assert_eq!(of(&message(7, 1)), 127_906_574);
    }
}
