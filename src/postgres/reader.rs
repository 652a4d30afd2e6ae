//! Reads a slot as a sequence of outbox messages and checkpoints.

use std::collections::HashMap;

use bytes::Bytes;

use super::{
    framing::{Frame, Malformed},
    identifier,
    outbox_table::OutboxTable,
    pgoutput::{self, Change},
    replication::Replication,
};
use crate::outbox::{
    cursor::Checkpoint,
    failure::{Failure, Result},
    lsn::{Lsn, Position},
    message::Message,
    role::{Column, Kind, Role},
    row::{Layout, Origin},
    tableless::Tableless,
};

#[expect(clippy::large_enum_variant, reason = "most events are messages, and a box would cost each an allocation")]
pub enum Event {
    Begin,
    Message(Message),
    Commit(Checkpoint),
    /// The server has sent everything up to here, unless a transaction is open.
    Reached {
        checkpoint: Checkpoint,
        wants_reply: bool,
    },
}

pub struct Reader<'a> {
    pub replication: Replication,
    outbox: &'a OutboxTable,
    tableless: Option<Tableless>,
    /// `None` for another table. A shape that cannot be mapped fails only when a row of it comes.
    layouts: HashMap<u32, Option<Result<Layout>>>,
    /// The open transaction's commit position, its latest message and its commit time.
    transaction: Option<(Position, i64)>,
    count: u64,
    /// A message outside any transaction is its own checkpoint.
    pending_checkpoint: Option<Checkpoint>,
}

impl<'a> Reader<'a> {
    /// Starts at `from`, or at the slot's own position if that is later. Reading does not move the slot.
    pub async fn start(
        mut replication: Replication,
        slot: &str,
        outbox: &'a OutboxTable,
        from: Checkpoint,
    ) -> Result<Self> {
        let definition = &outbox.definition;
        // The replication grammar knows no backslash escapes, so a doubled quote is all it takes.
        let publication = identifier(&definition.publication).replace('\'', "''");
        let messages = if definition.message_prefix.is_some() { ", messages 'true'" } else { "" };
        let options = format!("proto_version '1', publication_names '{publication}'{messages}");
        replication
            .start(&format!("START_REPLICATION SLOT {} LOGICAL {} ({options})", identifier(slot), from.lsn))
            .await?;
        let tableless = definition.message_prefix.as_ref().map(|_| Tableless::new(&outbox.mapping)).transpose()?;
        let layouts = HashMap::new();
        Ok(Self {
            replication,
            outbox,
            tableless,
            layouts,
            transaction: None,
            count: from.count,
            pending_checkpoint: None,
        })
    }

    /// The next event among the bytes already received.
    pub fn buffered(&mut self) -> Result<Option<Event>> {
        if let Some(checkpoint) = self.pending_checkpoint.take() {
            return Ok(Some(Event::Reached { checkpoint, wants_reply: false }));
        }
        while let Some(frame) = self.replication.buffered()? {
            let event = match frame {
                Frame::Data(data) => self.interpret(&data)?,
                Frame::Keepalive { sent, wants_reply } => {
                    Some(Event::Reached { checkpoint: self.at(sent), wants_reply })
                }
                Frame::CopyBoth | Frame::Other(postgres_protocol::message::backend::Message::ParameterStatus(_)) => {
                    None
                }
                Frame::Other(_) => return Err(Failure::outage("Postgres ended the replication stream")),
            };
            if event.is_some() {
                return Ok(event);
            }
        }
        Ok(None)
    }

    /// The next message that committed before `end`, for a reader that only looks. Cancel-safe.
    pub async fn next_before(&mut self, end: Lsn) -> Result<Option<Message>> {
        loop {
            match self.buffered()? {
                Some(Event::Message(message)) => {
                    return Ok(message.position.is_some_and(|position| position.passed_at() <= end).then_some(message));
                }
                Some(Event::Commit(checkpoint) | Event::Reached { checkpoint, .. })
                    if checkpoint.lsn >= end && self.transaction.is_none() =>
                {
                    return Ok(None);
                }
                Some(Event::Reached { wants_reply: true, .. }) => self.replication.ping(),
                Some(_) => {}
                None => self.replication.receive().await?,
            }
        }
    }

    fn at(&self, lsn: Lsn) -> Checkpoint {
        Checkpoint { lsn, count: self.count }
    }

    fn interpret(&mut self, data: &Bytes) -> Result<Option<Event>> {
        let message = match pgoutput::decode(data)? {
            Change::Begin { commit, unix_micros } => {
                self.transaction = Some((Position { commit, index: 0 }, unix_micros));
                return Ok(Some(Event::Begin));
            }
            Change::Commit { end } => {
                self.transaction = None;
                return Ok(Some(Event::Commit(self.at(end))));
            }
            Change::Relation { oid, schema, name, columns } => {
                self.layouts.insert(oid, self.is_outbox(oid, schema, name).then(|| self.layout(&columns)));
                None
            }
            Change::Insert { oid, values } => match self.layouts.get(&oid) {
                None => return Err(Malformed("a row comes before its table's description").into()),
                Some(None) => None,
                Some(Some(Err(failure))) => return Err(failure.clone()),
                Some(Some(Ok(layout))) if layout.columns().len() != values.len() => {
                    return Err(Malformed("a row does not match its table's description").into());
                }
                Some(Some(Ok(layout))) => {
                    Some(layout.message(&values, Origin { buffer: Some(data), ..next_origin(&mut self.transaction)? }))
                }
            },
            Change::Message { transactional, lsn, prefix, content } => {
                self.emitted(transactional, lsn, prefix, content)?
            }
            Change::Ignored => None,
        };
        Ok(message.map(|message| {
            self.count += 1;
            if let Some(Position { commit, index: 0 }) = message.position {
                self.pending_checkpoint = Some(self.at(commit));
            }
            Event::Message(Message { sequence: self.count, ..message })
        }))
    }

    /// Older WAL can know the table by an earlier name, an earlier oid, or its partitions.
    fn is_outbox(&self, oid: u32, schema: &str, name: &str) -> bool {
        let table = &self.outbox.table;
        oid == table.oid
            || (schema == table.schema && name == table.name)
            || self.outbox.leaves.iter().any(|leaf| leaf.oid == oid)
    }

    fn layout(&self, columns: &[(&str, u32)]) -> Result<Layout> {
        let columns =
            columns.iter().map(|(name, oid)| Column { name: (*name).into(), kind: self.outbox.table.kind_of(*oid) });
        Layout::new(&self.outbox.mapping, columns.collect())
    }

    fn emitted(&mut self, transactional: bool, lsn: Lsn, prefix: &[u8], content: &[u8]) -> Result<Option<Message>> {
        let definition = &self.outbox.definition;
        let is_ours = definition.message_prefix.as_ref().is_some_and(|ours| ours.as_bytes() == prefix);
        let Some(tableless) = self.tableless.as_ref().filter(|_| is_ours) else { return Ok(None) };
        let origin = if transactional {
            next_origin(&mut self.transaction)?
        } else {
            let position = Some(Position { commit: lsn, index: 0 });
            Origin { position, timestamp: jiff::Timestamp::now().as_microsecond(), ..Origin::default() }
        };
        let message = tableless.message(content, lsn, transactional, origin);
        // Row filters do not apply here, so every shard sees every message.
        let kind = self.outbox.mapping.roles.get(&Role::AggregateId).map_or(Kind::Text, |column| column.kind);
        Ok(definition.shard.is_none_or(|shard| shard.owns(message.aggregate_id.as_deref(), kind)).then_some(message))
    }
}

fn next_origin(transaction: &mut Option<(Position, i64)>) -> Result<Origin<'static>> {
    let (position, timestamp) = transaction.as_mut().ok_or(Malformed("a change comes outside a transaction"))?;
    position.index += 1;
    Ok(Origin { position: Some(*position), timestamp: *timestamp, ..Origin::default() })
}
