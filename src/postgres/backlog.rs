//! Looks at what a slot has yet to deliver, without moving it.

use std::collections::{BTreeMap, HashSet};

use super::{
    batches::Batches,
    literal,
    name::SlotName,
    outbox::Outbox,
    reader::{Event, Reader},
    replication::Replication,
    server::Server,
    slot::COMMITTED_SO_FAR,
    sql::Sql,
};
use crate::{
    net::{RESPONSE_TIMEOUT, within},
    outbox::{
        cursor::Checkpoint,
        failure::{Failure, Result},
        lsn::Lsn,
        message::Message,
    },
};

const ROWLESS_BATCH: usize = 4_000;

pub struct Backlog<'a> {
    server: &'a Server,
    outbox: &'a Outbox,
    replication: Replication,
    slot: String,
    from: Checkpoint,
}

/// The messages of a backlog, up to a position.
pub struct Messages<'a> {
    reader: Reader<'a>,
    end: Lsn,
}

impl<'a> Backlog<'a> {
    /// Through a temporary copy, which goes away with its connection. A relay can go on beside it.
    pub async fn of_copy(server: &'a Server, slot: &SlotName, outbox: &'a Outbox, from: Lsn) -> Result<Self> {
        let mut backlog = Self::of_idle_slot(server, slot, outbox, Checkpoint { lsn: from, count: 0 }).await?;
        backlog.slot = format!("outbox_cdc_peek_{}", backlog.replication.pid.unsigned_abs());
        let command = format!("SELECT pg_copy_logical_replication_slot({}, '{}', true)", literal(slot), backlog.slot);
        let copied = within(RESPONSE_TIMEOUT, backlog.replication.query(&command)).await;
        copied.map_err(|failure: Failure| failure.during("cannot copy the slot"))?;
        Ok(backlog)
    }

    /// For the holder of the slot's lock, which needs no spare slot.
    pub async fn of_idle_slot(
        server: &'a Server,
        slot: &SlotName,
        outbox: &'a Outbox,
        from: Checkpoint,
    ) -> Result<Self> {
        Ok(Self { server, outbox, replication: Replication::connect(server).await?, slot: slot.to_string(), from })
    }

    /// Up to what is committed now.
    pub async fn read(mut self) -> Result<Messages<'a>> {
        let end = within(RESPONSE_TIMEOUT, self.replication.value(COMMITTED_SO_FAR, 0)).await?;
        self.read_to(end).await
    }

    pub async fn read_to(self, end: Lsn) -> Result<Messages<'a>> {
        Ok(Messages {
            reader: Reader::start(self.server, self.replication, &self.slot, self.outbox, self.from, false).await?,
            end,
        })
    }
}

impl Messages<'_> {
    /// Hands over each message that has no row in the table, and so cannot be sent from there. If the slot cannot be
    /// read to its end, those before the fault are still handed over.
    pub async fn find_rowless(&mut self, sql: &Sql, outbox: &Outbox, mut found: impl FnMut(Message)) -> Result<()> {
        let mut batches = Batches::new(1, 1_000, ROWLESS_BATCH);
        loop {
            let mut ending = None;
            let (mut by_table, mut count, mut weight) = (BTreeMap::<_, Vec<Message>>::new(), 0, 0);
            while count < ROWLESS_BATCH && weight < 4 << 20 {
                let message = match self.next().await {
                    Ok(Some(message)) => message,
                    last => {
                        ending = Some(last.map(drop));
                        break;
                    }
                };
                count += 1;
                weight += message.weight();
                by_table.entry(message.row.as_ref().map(|row| row.table.clone())).or_default().push(message);
            }
            for (name, messages) in by_table {
                let ids: Vec<&str> = messages.iter().filter_map(|it| Some(it.row.as_ref()?.id.as_str())).collect();
                let present = match name.and_then(|name| outbox.table(&name)) {
                    Some(table) => table.present(sql, &mut batches, &ids).await?,
                    None => HashSet::new(),
                };
                for message in messages {
                    if message.row.as_ref().is_none_or(|row| !present.contains(row.id.as_str())) {
                        found(message);
                    }
                }
            }
            if let Some(ending) = ending {
                return ending;
            }
        }
    }

    /// A column that messages are made from, and that some of the rows read so far came without.
    pub fn absent_column(&self) -> Option<&str> {
        self.reader.relations().absent_column.as_deref()
    }

    /// Whether a row may have been passed over, or have ended the reading, because of its columns.
    pub fn has_unreadable_shape(&self) -> bool {
        self.reader.relations().has_unreadable_shape
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Result<Option<Message>> {
        loop {
            match self.reader.buffered()? {
                Some(Event::Message(message)) => {
                    let is_in_time = message.position.is_some_and(|position| position.passed_at() <= self.end);
                    return Ok(is_in_time.then_some(*message));
                }
                Some(Event::Commit(checkpoint) | Event::Reached { checkpoint, .. })
                    if checkpoint.lsn >= self.end && !self.reader.in_transaction() =>
                {
                    return Ok(None);
                }
                Some(Event::Reached { wants_reply: true, .. }) => self.reader.ping(false),
                Some(_) => {}
                None => self.reader.receive().await?,
            }
        }
    }
}
