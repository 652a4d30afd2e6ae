//! Reads a slot as a sequence of outbox messages and checkpoints.

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;

use super::{
    framing::{Frame, Malformed},
    identifier,
    outbox::Outbox,
    pgoutput::{self, Change},
    relations::{self, Kinship, Relation, Relations},
    replication::Replication,
    server::Server,
    sql::Sql,
};
use crate::outbox::{
    cursor::Checkpoint,
    failure::{Failure, Result},
    lsn::{Lsn, Position},
    message::Message,
    role::{Column, Kind, Role},
    row::Origin,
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
    /// Rows of a table that a pattern matches, and that the slot does not know yet, come next.
    NewTable,
}

pub struct Reader<'a> {
    pub replication: Replication,
    server: &'a Server,
    outbox: &'a Outbox,
    tableless: Option<Tableless>,
    relations: Relations<'a>,
    /// Nothing is read while the catalogs are being asked about a relation.
    lookup: Option<LocalBoxFuture<'a, Result<(Sql, Relation, Kinship)>>>,
    /// For those questions. Most slots never have one.
    sql: Option<Sql>,
    /// The open transaction's commit position, its latest message and its commit time.
    transaction: Option<(Position, i64)>,
    count: u64,
    /// Comes before whatever is read next.
    pending: Option<Event>,
}

impl<'a> Reader<'a> {
    /// Starts at `from`, or at the slot's own position if that is later. Reading does not move the slot.
    pub async fn start(
        server: &'a Server,
        mut replication: Replication,
        slot: &str,
        outbox: &'a Outbox,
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
        let first_table = outbox.tables.first().filter(|_| definition.message_prefix.is_some());
        Ok(Self {
            replication,
            server,
            outbox,
            tableless: first_table.map(|table| Tableless::new(&table.mapping)).transpose()?,
            relations: Relations::new(outbox),
            lookup: None,
            sql: None,
            transaction: None,
            count: from.count,
            pending: None,
        })
    }

    pub fn in_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    /// Sends what is queued, and waits until [`Self::buffered`] may have more. Cancel-safe.
    pub async fn receive(&mut self) -> Result<()> {
        let Some(lookup) = &mut self.lookup else { return self.replication.receive().await };
        let found = lookup.await;
        self.lookup = None;
        let (sql, relation, kinship) = found?;
        self.sql = Some(sql);
        if matches!(kinship, Kinship::Matched { is_ready_to_join: true, .. }) {
            self.pending = Some(Event::NewTable);
        }
        self.relations.resolve(relation, kinship);
        Ok(())
    }

    /// The next event among the bytes already received.
    pub fn buffered(&mut self) -> Result<Option<Event>> {
        if self.pending.is_some() {
            return Ok(self.pending.take());
        }
        while self.lookup.is_none()
            && let Some(frame) = self.replication.buffered()?
        {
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
                let kind = |oid: u32| self.outbox.types.kind_of(oid);
                let columns = columns.iter().map(|(name, oid)| Column { name: (*name).into(), kind: kind(*oid) });
                self.describe(Relation { oid, schema: schema.into(), name: name.into(), columns: columns.collect() });
                None
            }
            Change::Insert { oid, values } => match self.relations.layout(oid) {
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
                // A message outside any transaction is its own checkpoint.
                self.pending = Some(Event::Reached { checkpoint: self.at(commit), wants_reply: false });
            }
            Event::Message(Message { sequence: self.count, ..message })
        }))
    }

    fn describe(&mut self, relation: Relation) {
        let Some(relation) = self.relations.describe(relation) else { return };
        let (server, outbox, sql) = (self.server, self.outbox, self.sql.take());
        self.lookup = Some(Box::pin(async move {
            let sql = match sql {
                Some(sql) => sql,
                None => server.sql().await?,
            };
            let kinship = relations::look_up(server, &sql, outbox, &relation).await?;
            Ok((sql, relation, kinship))
        }));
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
