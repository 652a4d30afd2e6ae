//! The streaming loop: WAL into the window, and the cursor back to the slot.

use std::time::{Duration, Instant};

use super::{
    delivery::Delivery,
    shared::{Ending, Session},
};
use crate::{
    net,
    outbox::{
        cursor::{Checkpoint, Confirmable},
        failure::{Failure, Result},
        lsn::Lsn,
        publishing_id::MAX_SEQUENCE,
        window::Window,
    },
    postgres::{
        continuity,
        reader::{Event, Reader},
        replication::Replication,
        slot,
    },
};

const TICK: Duration = Duration::from_secs(1);
const STATUS_INTERVAL: Duration = Duration::from_secs(4);
/// A walsender that is asked every few seconds and says nothing for this long is cut off.
const SILENCE: Duration = Duration::from_secs(20);
/// A walsender holds up a shutdown of Postgres until its client has confirmed everything.
const LONG_STALL: Duration = Duration::from_secs(20);

pub struct Streaming<'a> {
    session: &'a Session<'a>,
    delivery: &'a Delivery<'a>,
    /// `None` during a long stall. The lock keeps the slot ours meanwhile.
    reader: Option<Reader<'a>>,
    /// The end of the last whole transaction read.
    read_to: Checkpoint,
    /// The number of the last message put into the window.
    pushed: u64,
    end: Option<Lsn>,
    confirmed: Confirmable,
    status_at: Instant,
    /// A row that needs an operator. What came before it is delivered and confirmed first.
    fatal: Option<Failure>,
}

impl<'a> Streaming<'a> {
    pub async fn start(
        session: &'a Session<'a>,
        delivery: &'a Delivery<'a>,
        replication: Option<Replication>,
        from: Checkpoint,
        end: Option<Lsn>,
    ) -> Result<Self> {
        let confirmed = delivery.window().cursor.confirmable();
        session.ledger.recorded.set(Some(confirmed));
        let mut this = Self {
            session,
            delivery,
            reader: None,
            read_to: from,
            pushed: from.count,
            end,
            confirmed,
            status_at: Instant::now(),
            fatal: None,
        };
        this.attach(replication).await?;
        Ok(this)
    }

    /// Ends when there is nothing more to read and the window is empty. Cancel-safe.
    pub async fn run(&mut self) -> Result<()> {
        let (session, delivery) = (self.session, self.delivery);
        let mut tick = tokio::time::interval(TICK);
        tick.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut stopped = std::pin::pin!(session.stop.cancelled());
        loop {
            let wants_reply = delivery.update(|window, now| self.ingest(window, now))?;
            let (is_done, is_empty) = (self.is_done_reading(&delivery.window()), delivery.window().is_empty());
            if is_done && is_empty && (session.stop.is_cancelled() || session.held.is_idle()) {
                return Ok(());
            }
            self.report(wants_reply);
            let is_stalled = delivery.stalled_for() > LONG_STALL;
            match &self.reader {
                Some(_) if is_stalled => self.let_go().await,
                None if !is_stalled => self.attach(None).await?,
                _ => {}
            }

            let has_room = |window: &Window| window.has_room() && session.ledger.has_room();
            let is_reading = self.reader.is_some() && !is_done && has_room(&delivery.window());
            if !is_reading {
                session.ledger.heard_at.set(Some(Instant::now()));
            } else if session.ledger.heard_at.get().is_some_and(|at| at.elapsed() > SILENCE) {
                return Err(Failure::outage(format!(
                    "the replication connection has been silent for {} s",
                    SILENCE.as_secs()
                )));
            }
            let (confirmed, is_paused) = (self.confirmed, !is_reading && !is_done && !is_stalled);
            let has_news = |window: &Window| {
                (!is_stalled && session.ledger.recorded.get() != Some(confirmed))
                    || (is_paused && has_room(window))
                    || (is_done && !is_empty && window.is_empty())
            };
            tokio::select! {
                biased;
                result = exchange(self.reader.as_mut(), is_reading) => {
                    result?;
                    session.ledger.heard_at.set(Some(Instant::now()));
                }
                () = delivery.until(has_news) => {}
                () = &mut stopped, if !session.stop.is_cancelled() => {}
                _ = tick.tick() => {}
            }
        }
    }

    /// Sends the last status update, and waits until Postgres has taken it.
    pub async fn finish(mut self) -> Result<Ending> {
        self.report(true);
        if let Some(reader) = self.reader.take() {
            net::within(net::RESPONSE_TIMEOUT, reader.replication.finish()).await?;
        }
        let ending = if self.session.stop.is_cancelled() { Ending::Stopped } else { Ending::Drained };
        self.fatal.map_or(Ok(ending), Err)
    }

    /// A stop waits for the end of the transaction, since half of one cannot be confirmed.
    fn is_done_reading(&self, window: &Window) -> bool {
        let should_end = self.end.is_some_and(|end| self.read_to.lsn >= end) || self.session.stop.is_cancelled();
        self.fatal.is_some() || (should_end && !window.cursor.in_transaction())
    }

    /// Moves what has been received into the window. Returns whether the server asked for a status update.
    fn ingest(&mut self, window: &mut Window, now: Instant) -> Result<bool> {
        let mut asked = false;
        while window.has_room()
            && (window.cursor.in_transaction() && self.fatal.is_none() || !self.is_done_reading(window))
        {
            match self.reader.as_mut().map_or(Ok(None), Reader::buffered) {
                Ok(None) => break,
                Ok(Some(Event::Begin)) => window.cursor.begin(),
                // After a long stall, the transaction that was open is read again from its start.
                Ok(Some(Event::Message(message))) if message.sequence <= self.pushed => {}
                Ok(Some(Event::Message(message))) if message.sequence > MAX_SEQUENCE => {
                    return Err(Failure::outage("the stream producer has used up its publishing ids"));
                }
                Ok(Some(Event::Message(message))) => {
                    self.pushed = message.sequence;
                    window.push(message, now);
                }
                Ok(Some(Event::Commit(end))) => {
                    self.read_to = end;
                    window.cursor.commit(end);
                }
                Ok(Some(Event::Reached { checkpoint, wants_reply })) => {
                    asked |= wants_reply;
                    window.cursor.reach(checkpoint);
                    if !window.cursor.in_transaction() {
                        self.read_to = self.read_to.max(checkpoint);
                    }
                }
                Err(failure) if !matches!(failure, Failure::Unmappable(_)) => return Err(failure),
                Err(failure) => {
                    tracing::warn!("{failure}; stopping once the messages before it are delivered");
                    self.fatal = Some(failure);
                }
            }
        }
        self.session.ledger.read_to.set(self.read_to.lsn);
        Ok(asked)
    }

    /// Confirms only what the cursor yielded and the keeper has recorded. The position that was *read*
    /// would be the obvious answer to a keepalive, and would lose every message in the window at a crash.
    fn report(&mut self, is_asked: bool) {
        let (Some(reader), Some(recorded)) = (&mut self.reader, self.session.ledger.recorded.get()) else { return };
        if is_asked || recorded != self.confirmed || self.status_at.elapsed() > STATUS_INTERVAL {
            let is_quiet = self.session.ledger.heard_at.get().is_some_and(|at| at.elapsed() > STATUS_INTERVAL / 2);
            reader.replication.confirm(recorded, is_quiet);
            (self.confirmed, self.status_at) = (recorded, Instant::now());
        }
    }

    async fn let_go(&mut self) {
        tracing::info!("closing the replication connection until delivery resumes, so that Postgres can shut down");
        if let Some(reader) = self.reader.take() {
            tokio::time::timeout(TICK, reader.replication.finish()).await.ok();
        }
    }

    /// The lock's connection has lasted, so this is the same server with the same WAL.
    async fn attach(&mut self, replication: Option<Replication>) -> Result<()> {
        let Session { server, options, outbox, sql, .. } = self.session;
        let found = slot::vacate(server, sql, &options.slot).await?.ok_or_else(|| continuity::lost(&options.slot))?;
        if found.usable()? > self.confirmed.lsn() {
            return Err(Failure::outage("something else has moved the slot"));
        }
        let replication = match replication {
            Some(replication) => replication,
            None => Replication::connect(server).await?,
        };
        self.reader = Some(Reader::start(replication, &options.slot, outbox, self.read_to).await?);
        self.session.ledger.heard_at.set(Some(Instant::now()));
        Ok(())
    }
}

/// A full window pauses reading, never the status updates.
async fn exchange(reader: Option<&mut Reader<'_>>, is_reading: bool) -> Result<()> {
    match reader {
        Some(reader) if is_reading => reader.replication.receive().await,
        Some(reader) if reader.replication.has_unsent() => reader.replication.flush().await,
        _ => std::future::pending().await,
    }
}
