//! Reads a slot as a sequence of outbox messages and checkpoints.
//!
//! The events are the same whether or not Postgres streams a transaction before its commit: its changes are kept, and
//! interpreted at the commit. Where that cannot be done, the slot is read again from the last checkpoint with streaming
//! off. A checkpoint may lie inside a streamed transaction, since Postgres sends all of every one that commits after it.

mod tasks;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;

use self::tasks::{Fallback, Outcome};
use super::{
    decoding::Decoding,
    framing::{Frame, Malformed},
    outbox::Outbox,
    pgoutput::{self, Change},
    relations::{Relation, Relations},
    replication::Replication,
    server::Server,
    sql::Sql,
    streamed::{Committed, Streamed},
};
use crate::outbox::{
    cursor::Checkpoint,
    delivery::Confirmable,
    failure::{Failure, Result},
    lsn::{Lsn, Position},
    message::Message,
    role::{Column, Kind, Role},
    row::Origin,
    tableless::Tableless,
};

pub enum Event {
    Begin,
    Message(Box<Message>),
    Commit(Checkpoint),
    /// The server has sent everything up to here, unless a transaction is open.
    Reached {
        checkpoint: Checkpoint,
        wants_reply: bool,
    },
    /// Rows of a table that a pattern matches, and that the slot does not know yet, come next.
    NewTable,
}

pub struct Reader<'a> {
    /// `None` while a task replaces it.
    replication: Option<Replication>,
    server: &'a Server,
    outbox: &'a Outbox,
    decoding: Decoding,
    tableless: Option<Tableless>,
    relations: Relations<'a>,
    /// Nothing is read while there is one.
    task: Option<LocalBoxFuture<'a, Result<(Sql, Outcome)>>>,
    /// For tasks. Most slots never have one.
    sql: Option<Sql>,
    /// The open transaction's commit position, its latest message and its commit time.
    transaction: Option<(Position, i64)>,
    count: u64,
    /// Comes before whatever is read next.
    pending: Option<Event>,
    streamed: Streamed,
    /// The rest of the open transaction, if it was streamed. It comes before any further frame.
    committed: Option<Committed>,
    fallback: Option<Fallback>,
    /// Every transaction that committed before this has been handed over, and no other in full.
    passed: Lsn,
    /// The latest WAL record that Postgres has sent something of.
    latest_record: Lsn,
    /// The latest confirmation, which a new connection repeats.
    confirmed: Option<Confirmable>,
}

impl<'a> Reader<'a> {
    /// Starts at `from`, or at the slot's own position if that is later. Reading does not move the slot.
    ///
    /// With `is_streaming`, the slot must not be beyond `from`. Nor may it be temporary, since reading may take a new
    /// connection.
    pub async fn start(
        server: &'a Server,
        mut replication: Replication,
        slot: &str,
        outbox: &'a Outbox,
        from: Checkpoint,
        is_streaming: bool,
    ) -> Result<Self> {
        let decoding = Decoding::new(slot, &outbox.definition, is_streaming);
        replication.start(&decoding.command(from.lsn)).await?;
        let prefix = outbox.definition.message_prefix.as_deref();
        let first_table = outbox.tables.first().filter(|_| prefix.is_some());
        Ok(Self {
            replication: Some(replication),
            server,
            outbox,
            decoding,
            tableless: first_table.map(|table| Tableless::new(&table.mapping)).transpose()?,
            relations: Relations::new(outbox),
            task: None,
            sql: None,
            transaction: None,
            count: from.count,
            pending: None,
            streamed: Streamed::default(),
            committed: None,
            fallback: None,
            passed: from.lsn,
            latest_record: Lsn(0),
            confirmed: None,
        })
    }

    pub fn in_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    /// What has been described so far.
    pub fn relations(&self) -> &Relations<'a> {
        &self.relations
    }

    /// Queues a status update that confirms nothing.
    pub fn ping(&mut self, wants_reply: bool) {
        if let Some(replication) = &mut self.replication {
            replication.ping(wants_reply);
        }
    }

    pub fn confirm(&mut self, position: Confirmable) {
        self.confirmed = Some(position);
        if let Some(replication) = &mut self.replication {
            replication.confirm(position);
        }
    }

    pub async fn finish(self) -> Result<()> {
        match self.replication {
            Some(replication) => replication.finish().await,
            None => Ok(()),
        }
    }

    /// Sends what is queued, and waits until [`Self::buffered`] may have more. Cancel-safe.
    pub async fn receive(&mut self) -> Result<()> {
        match &mut self.replication {
            Some(replication) if self.task.is_none() => replication.receive().await,
            _ => self.finish_task().await,
        }
    }

    /// Does what cannot wait while nothing is read, and never returns if there is no such thing. Cancel-safe.
    pub async fn attend(&mut self) -> Result<()> {
        match &mut self.replication {
            Some(replication) if replication.has_unsent() => replication.flush().await,
            _ => self.finish_task().await,
        }
    }

    /// The next event among the bytes already received.
    pub fn buffered(&mut self) -> Result<Option<Event>> {
        if self.pending.is_some() {
            return Ok(self.pending.take());
        }
        self.check_fallback();
        while self.task.is_none() {
            let event = if let Some(committed) = &mut self.committed {
                let end = committed.end;
                match committed.changes.next() {
                    Some(data) => self.interpret(pgoutput::decode_in_block(&data)?.1, &data)?,
                    None => Some(self.commit(end)),
                }
            } else if let Some(replication) = &mut self.replication
                && let Some(frame) = replication.buffered()?
            {
                self.read(frame)?
            } else {
                break;
            };
            if event.is_some() {
                return Ok(event);
            }
        }
        Ok(None)
    }

    fn read(&mut self, frame: Frame) -> Result<Option<Event>> {
        match frame {
            Frame::Data(data, record) => {
                self.latest_record = self.latest_record.max(record);
                if !self.streamed.is_in_block() {
                    return self.interpret(pgoutput::decode(&data)?, &data);
                }
                let prefix = self.outbox.definition.message_prefix.as_deref();
                if let Some(reason) = self.streamed.keep(&data, prefix)? {
                    self.fall_back(reason);
                }
                Ok(None)
            }
            Frame::Keepalive { sent, wants_reply } => {
                Ok(Some(Event::Reached { checkpoint: self.reach(sent), wants_reply }))
            }
            Frame::CopyBoth | Frame::Other(postgres_protocol::message::backend::Message::ParameterStatus(_)) => {
                Ok(None)
            }
            Frame::Other(_) => Err(Failure::outage("Postgres ended the replication stream")),
        }
    }

    fn reach(&mut self, lsn: Lsn) -> Checkpoint {
        if self.transaction.is_none() {
            // A new connection first reports positions that an earlier one has passed.
            self.passed = self.passed.max(lsn);
        }
        Checkpoint { lsn: self.passed, count: self.count }
    }

    fn begin(&mut self, commit: Lsn, unix_micros: i64) -> Event {
        self.transaction = Some((Position { commit, index: 0 }, unix_micros));
        Event::Begin
    }

    fn commit(&mut self, end: Lsn) -> Event {
        self.transaction = None;
        self.committed = None;
        Event::Commit(self.reach(end))
    }

    fn interpret(&mut self, change: Change, data: &Bytes) -> Result<Option<Event>> {
        let message = match change {
            Change::Begin { commit, unix_micros } => return Ok(Some(self.begin(commit, unix_micros))),
            Change::Commit { end } => return Ok(Some(self.commit(end))),
            Change::StreamStart { .. } | Change::StreamCommit { .. } if self.transaction.is_some() => {
                return Err(Malformed("one transaction comes inside another").into());
            }
            Change::StreamStart { xid } => {
                self.streamed.start_block(xid);
                None
            }
            Change::StreamStop => return Err(Malformed("a block ends that has not begun").into()),
            Change::StreamAbort { xid, subxid } => {
                self.streamed.abort(xid, subxid);
                None
            }
            Change::StreamCommit { xid, commit, end, unix_micros } => {
                return Ok(match self.streamed.commit(xid, commit, end, unix_micros) {
                    Ok(committed) => self.check_savepoints(committed),
                    Err(reason) => {
                        self.fall_back(reason);
                        None
                    }
                });
            }
            Change::Relation { oid, schema, name, columns } => {
                self.streamed.note_description(oid, (schema, name, &columns));
                let kind = |oid: u32| self.outbox.types.kind_of(oid);
                let columns = columns.iter().map(|(name, oid)| Column { name: (*name).into(), kind: kind(*oid) });
                self.describe(Relation { oid, schema: schema.into(), name: name.into(), columns: columns.collect() });
                None
            }
            Change::Other { oid } => {
                self.relations.note_change(oid);
                None
            }
            Change::Insert { oid, values } => {
                match self.relations.layout_for_insert(oid, self.transaction.map(|(at, _)| at.commit)) {
                    None => return Err(Malformed("a row comes before its table's description").into()),
                    Some(None) => None,
                    Some(Some(Err(failure))) => return Err(failure.clone()),
                    Some(Some(Ok(layout))) if layout.columns().len() != values.len() => {
                        return Err(Malformed("a row does not match its table's description").into());
                    }
                    Some(Some(Ok(layout))) => {
                        let origin = Origin { buffer: Some(data), ..next_origin(&mut self.transaction)? };
                        Some(Box::new(layout.message(&values, origin)))
                    }
                }
            }
            Change::Message { transactional, lsn, prefix, content } => {
                self.emitted(transactional, lsn, prefix, content)?.map(Box::new)
            }
            Change::Ignored => None,
        };
        let Some(mut message) = message else { return Ok(None) };
        self.count += 1;
        message.sequence = self.count;
        if let Some(Position { commit, index: 0 }) = message.position {
            // A message outside any transaction is its own checkpoint.
            self.pending = Some(Event::Reached { checkpoint: self.reach(commit), wants_reply: false });
        }
        Ok(Some(Event::Message(message)))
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
        let key = self.outbox.tables.first().and_then(|table| table.mapping.roles.get(&Role::AggregateId));
        let kind = key.map_or(Kind::Text, |column| column.kind);
        Ok(definition.shard.is_none_or(|shard| shard.owns(message.aggregate_id.as_deref(), kind)).then_some(message))
    }
}

fn next_origin(transaction: &mut Option<(Position, i64)>) -> Result<Origin<'static>> {
    let (position, timestamp) = transaction.as_mut().ok_or(Malformed("a change comes outside a transaction"))?;
    position.index += 1;
    Ok(Origin { position: Some(*position), timestamp: *timestamp, ..Origin::default() })
}
