//! Keeps the changes of transactions that Postgres streams before they commit.

use std::{collections::HashMap, fmt, vec};

use bytes::Bytes;

use super::{
    framing::Malformed,
    pgoutput::{self, Change, Xid},
};
use crate::outbox::lsn::Lsn;

/// For all open transactions together. Nothing goes to a file, since the file system may be read-only.
const BUDGET_BYTES: usize = 8 << 20;
/// What a kept change takes beyond its own bytes.
const OVERHEAD_BYTES: usize = 96;

/// Why a transaction has to be read with streaming off.
#[derive(Debug, PartialEq, Eq)]
pub enum Unkeepable {
    TooLarge,
    /// Postgres gives a logical message the id of the whole transaction, even if a savepoint later undoes it.
    LogicalMessage,
    UnreportedRollback,
    /// Its description of a table would replace a newer one, which Postgres does not send again.
    Redescribed,
}

impl fmt::Display for Unkeepable {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::TooLarge => write!(formatter, "has more than {} MB of published rows", BUDGET_BYTES >> 20),
            Self::LogicalMessage => formatter.write_str("has emitted a logical message"),
            Self::UnreportedRollback => formatter.write_str("may have rolled back to a savepoint"),
            Self::Redescribed => formatter.write_str("wrote to a table whose definition has changed since"),
        }
    }
}

pub struct Committed {
    pub commit: Lsn,
    pub end: Lsn,
    pub unix_micros: i64,
    /// Rows and descriptions of tables, as they came in their blocks.
    pub changes: vec::IntoIter<Bytes>,
    /// The subtransactions that made some of them.
    pub subxids: Vec<Xid>,
}

/// A table's schema, name and columns.
type Description<'a> = (&'a str, &'a str, &'a [(&'a str, u32)]);

#[derive(Default)]
struct Transaction {
    changes: Vec<Bytes>,
    /// Where in `changes` each subtransaction begins. Until it is rolled back, all that follows is its own work or
    /// that of subtransactions which are rolled back with it.
    savepoints: HashMap<Xid, usize>,
    /// The latest description of each table.
    descriptions: HashMap<u32, Bytes>,
    is_redescribed: bool,
}

impl Transaction {
    fn ends_with_description(&self) -> bool {
        self.changes.last().is_some_and(|last| last.starts_with(b"R"))
    }
}

#[derive(Default)]
pub struct Streamed {
    /// Only those with something to keep, which a bulk write to another table is not.
    open: HashMap<Xid, Transaction>,
    /// The transaction whose block is arriving.
    block: Option<Xid>,
    /// The weight of all changes in `open`.
    bytes: usize,
}

impl Streamed {
    pub fn is_in_block(&self) -> bool {
        self.block.is_some()
    }

    pub fn start_block(&mut self, xid: Xid) {
        self.block = Some(xid);
    }

    /// Takes a message of the current block. `prefix` is that of the outbox's logical messages.
    pub fn keep(&mut self, data: &[u8], prefix: Option<&str>) -> Result<Option<Unkeepable>, Malformed> {
        let xid = self.block.ok_or(Malformed("a streamed change comes outside a block"))?;
        let (author, change) = pgoutput::decode_in_block(data)?;
        match change {
            Change::Relation { .. } | Change::Insert { .. } => {}
            // It shows under which name the table that was just described is published.
            Change::Other { .. } if self.open.get(&xid).is_some_and(Transaction::ends_with_description) => {}
            Change::Message { prefix: found, .. } if prefix.map(str::as_bytes) == Some(found) => {
                return Ok(Some(Unkeepable::LogicalMessage));
            }
            Change::StreamStop => {
                self.block = None;
                return Ok(None);
            }
            _ => return Ok(None),
        }
        if self.bytes + weight(data) > BUDGET_BYTES {
            return Ok(Some(Unkeepable::TooLarge));
        }
        self.bytes += weight(data);
        let transaction = self.open.entry(xid).or_default();
        if let Some(subxid) = author.filter(|author| *author != xid) {
            transaction.savepoints.entry(subxid).or_insert(transaction.changes.len());
        }
        // A copy, because a slice would keep the connection's whole buffer alive.
        let copy = Bytes::copy_from_slice(data);
        if let Change::Relation { oid, .. } = change {
            transaction.descriptions.insert(oid, copy.clone());
        }
        transaction.changes.push(copy);
        Ok(None)
    }

    /// Takes note of how a committed transaction describes a table.
    pub fn note_description(&mut self, oid: u32, description: Description) {
        for transaction in self.open.values_mut() {
            if let Some(own) = transaction.descriptions.get(&oid)
                && let Ok((_, Change::Relation { schema, name, columns, .. })) = pgoutput::decode_in_block(own)
                && (schema, name, columns.as_slice()) != description
            {
                transaction.is_redescribed = true;
            }
        }
    }

    pub fn abort(&mut self, xid: Xid, subxid: Xid) {
        if subxid == xid {
            self.remove(xid);
        } else if let Some(transaction) = self.open.get_mut(&xid)
            && let Some(start) = transaction.savepoints.remove(&subxid)
        {
            // The rollback of an inner savepoint may already have cut further back.
            let undone = transaction.changes.split_off(start.min(transaction.changes.len()));
            self.bytes -= total_weight(&undone);
        }
    }

    pub fn commit(&mut self, xid: Xid, commit: Lsn, end: Lsn, unix_micros: i64) -> Result<Committed, Unkeepable> {
        let transaction = self.remove(xid);
        if transaction.is_redescribed {
            return Err(Unkeepable::Redescribed);
        }
        let subxids = transaction.savepoints.into_keys().collect();
        Ok(Committed { commit, end, unix_micros, changes: transaction.changes.into_iter(), subxids })
    }

    fn remove(&mut self, xid: Xid) -> Transaction {
        let transaction = self.open.remove(&xid).unwrap_or_default();
        self.bytes -= total_weight(&transaction.changes);
        transaction
    }
}

fn weight(change: &[u8]) -> usize {
    change.len() + OVERHEAD_BYTES
}

fn total_weight(changes: &[Bytes]) -> usize {
    changes.iter().map(|change| weight(change)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(author: Xid, value: &[u8]) -> Vec<u8> {
        [&b"I"[..], &author.to_be_bytes(), b"\0\0\0\x07N\0\x01t", &(value.len() as u32).to_be_bytes(), value].concat()
    }

    fn block(streamed: &mut Streamed, xid: Xid, changes: &[Vec<u8>]) -> Option<Unkeepable> {
        streamed.start_block(xid);
        let refusal = changes.iter().find_map(|change| streamed.keep(change, Some("ours")).unwrap());
        streamed.keep(b"E", None).unwrap();
        refusal
    }

    fn commit(streamed: &mut Streamed, xid: Xid) -> Result<(Vec<Vec<u8>>, Vec<Xid>), Unkeepable> {
        let committed = streamed.commit(xid, Lsn(1), Lsn(2), 3)?;
        Ok((committed.changes.map(Vec::from).collect(), committed.subxids))
    }

    #[test]
    fn a_rollback_takes_its_savepoint_and_those_within_it_and_nothing_else() {
        let mut streamed = Streamed::default();
        block(&mut streamed, 1, &[row(1, b"a"), row(2, b"b"), row(4, b"inner"), row(3, b"outer")]);
        block(&mut streamed, 9, &[row(9, b"other")]);
        for subxid in [4, 3, 5] {
            streamed.abort(1, subxid);
        }
        block(&mut streamed, 1, &[row(1, b"c")]);
        assert_eq!(commit(&mut streamed, 1), Ok((vec![row(1, b"a"), row(2, b"b"), row(1, b"c")], vec![2])));
        assert_eq!(commit(&mut streamed, 9), Ok((vec![row(9, b"other")], vec![])));
        assert_eq!(streamed.bytes, 0);
    }

    #[test]
    fn open_transactions_share_the_budget_and_give_it_back() {
        let (mut streamed, half) = (Streamed::default(), vec![0; BUDGET_BYTES / 2]);
        assert_eq!(block(&mut streamed, 1, &[row(1, &half)]), None);
        assert_eq!(block(&mut streamed, 2, &[row(2, &half)]), Some(Unkeepable::TooLarge));
        streamed.abort(1, 1);
        assert_eq!(block(&mut streamed, 3, &[row(3, &half)]), None);
    }

    #[test]
    fn only_a_logical_message_of_the_outbox_is_refused() {
        let message = |prefix: &[u8]| [&b"M\0\0\0\x01\x01"[..], &[0; 8], prefix, &[0; 5]].concat();
        assert_eq!(block(&mut Streamed::default(), 1, &[message(b"theirs")]), None);
        assert_eq!(block(&mut Streamed::default(), 1, &[message(b"ours")]), Some(Unkeepable::LogicalMessage));
    }

    #[test]
    fn a_description_that_another_transaction_contradicts_is_not_released() {
        for (schema, refusal) in [("s", None), ("renamed", Some(Unkeepable::Redescribed))] {
            let mut streamed = Streamed::default();
            block(&mut streamed, 1, &[b"R\0\0\0\x01\0\0\0\x07s\0t\0d\0\0".to_vec()]);
            streamed.note_description(7, (schema, "t", &[]));
            assert_eq!(commit(&mut streamed, 1).err(), refusal);
        }
    }
}
