//! The replication slot as a source.

use std::time::{Duration, Instant};

use tokio::time::{Interval, MissedTickBehavior};

use super::Source;
use crate::{
    net,
    outbox::{
        cursor::Checkpoint,
        delivery::{Confirmable, SourceEvent},
        failure::{Failure, Result},
        lsn::Lsn,
        publishing_id::MAX_SEQUENCE,
    },
    postgres::{
        continuity,
        name::SlotName,
        outbox::Outbox,
        reader::{Event, Reader},
        replication::Replication,
        server::Server,
        slot::{self, Slot},
        sql::Sql,
    },
    relay::progress::Progress,
};

const STATUS_INTERVAL: Duration = Duration::from_secs(4);
/// A walsender that is asked every few seconds and says nothing for this long is cut off.
const SILENCE: Duration = Duration::from_secs(20);

pub struct Settings<'a> {
    pub server: &'a Server,
    pub slot: &'a SlotName,
    pub outbox: &'a Outbox,
    pub progress: &'a Progress,
    pub from: Checkpoint,
    /// The source ends with the first checkpoint at or beyond this.
    pub end: Option<Lsn>,
    /// Messages up to this number are settled already, though their transaction is read again.
    pub settled: u64,
}

pub struct Wal<'a> {
    settings: Settings<'a>,
    /// `None` once it is closed.
    reader: Option<Reader<'a>>,
    status: Interval,
    /// When the walsender last gave a sign of life, or was not being listened to.
    heard_at: Instant,
    has_reached_end: bool,
    /// The number of the last message that was handed over.
    last_number: u64,
    /// Set if the source ended before the rows of a new table, which must first be taken up.
    pub ended_at_new_table: Option<u64>,
}

impl<'a> Wal<'a> {
    pub async fn open(settings: Settings<'a>, sql: &Sql, replication: Option<Replication>) -> Result<Self> {
        let Settings { server, slot, outbox, from, .. } = settings;
        let found = slot::terminate_stale_walsender(server, sql, slot).await?.ok_or_else(|| continuity::lost(slot))?;
        if found.usable()? > from.lsn {
            return Err(Failure::outage("something else has moved the slot"));
        }
        let replication = match replication {
            Some(replication) => replication,
            None => Replication::connect(server).await?,
        };
        let mut status = tokio::time::interval(STATUS_INTERVAL);
        status.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self {
            reader: Some(Reader::start(server, replication, slot, outbox, from, true).await?),
            status,
            heard_at: Instant::now(),
            has_reached_end: settings.end.is_some_and(|end| from.lsn >= end),
            last_number: settings.settled.max(from.count),
            ended_at_new_table: None,
            settings,
        })
    }

    fn check_silence(&self) -> Result<()> {
        let heard_at =
            self.settings.progress.snapshot().sender_busy_at.map_or(self.heard_at, |at| at.max(self.heard_at));
        if heard_at.elapsed() > SILENCE {
            return Err(Failure::outage(format!(
                "the replication connection has been silent for {} s",
                SILENCE.as_secs()
            )));
        }
        Ok(())
    }
}

impl Source for Wal<'_> {
    fn next(&mut self) -> Result<Option<SourceEvent>> {
        let Some(reader) = self.reader.as_mut().filter(|_| !self.has_reached_end) else {
            return Ok(Some(SourceEvent::End));
        };
        let is_end = |checkpoint: Checkpoint| self.settings.end.is_some_and(|end| checkpoint.lsn >= end);
        loop {
            return Ok(Some(match reader.buffered()? {
                None => return Ok(None),
                Some(Event::Begin) => SourceEvent::Begin,
                Some(Event::Message(message)) if message.sequence <= self.last_number => continue,
                Some(Event::Message(message)) if message.sequence > MAX_SEQUENCE => {
                    return Err(Failure::outage("the stream producer has used up its publishing ids"));
                }
                Some(Event::Message(message)) => {
                    self.last_number = message.sequence;
                    SourceEvent::Message(message)
                }
                Some(Event::Commit(checkpoint)) => {
                    self.has_reached_end = is_end(checkpoint);
                    SourceEvent::Commit(checkpoint)
                }
                Some(Event::Reached { checkpoint, wants_reply }) => {
                    if wants_reply {
                        reader.ping(false);
                    }
                    self.has_reached_end = is_end(checkpoint) && !reader.in_transaction();
                    SourceEvent::Reached(checkpoint)
                }
                Some(Event::NewTable) => {
                    self.ended_at_new_table = Some(self.last_number);
                    SourceEvent::End
                }
            }));
        }
    }

    /// A full window pauses reading, never the status updates. So the slot stays in use however long a stall lasts.
    async fn wait(&mut self, is_reading: bool) -> Result<()> {
        let Some(reader) = &mut self.reader else { return std::future::pending().await };
        if !is_reading {
            self.heard_at = Instant::now();
        }
        let exchange = async {
            match is_reading {
                true => reader.receive().await,
                false => reader.attend().await,
            }
        };
        tokio::select! {
            biased;
            _ = self.status.tick() => {}
            result = exchange => {
                self.heard_at = Instant::now();
                return result;
            }
        }
        reader.ping(self.heard_at.elapsed() > STATUS_INTERVAL / 2 && is_reading);
        self.check_silence()
    }

    fn confirm(&mut self, position: Confirmable) {
        if let Some(reader) = &mut self.reader {
            reader.confirm(position);
        }
    }

    /// The slot itself is asked. It lags if no status update could be sent, as while Postgres could take the relay for
    /// a synchronous standby. With the stream closed, SQL can move it and no commit is released.
    async fn close(&mut self, position: Confirmable) -> Result<()> {
        let Settings { server, slot, .. } = self.settings;
        if let Some(reader) = self.reader.take() {
            net::within(net::RESPONSE_TIMEOUT, reader.finish()).await?;
        }
        let (sql, lsn) = (server.sql().await?, position.checkpoint().lsn);
        if Slot::find(&sql, slot).await?.ok_or_else(|| continuity::lost(slot))?.usable()? < lsn {
            slot::terminate_stale_walsender(server, &sql, slot).await?;
            slot::advance(&sql, slot, lsn).await?;
        }
        Ok(())
    }
}
