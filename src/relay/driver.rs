//! Connects the state machine to a source, the broker and the database. It makes no decisions of its own.

use std::time::Instant;

use futures_util::future::LocalBoxFuture;
use tokio_util::sync::CancellationToken;

use super::{
    link::{Link, News},
    reporter::Reporter,
    sources::Source,
    store::Store,
};
use crate::{
    outbox::{
        cursor::{Checkpoint, Ticket},
        delivery::{Action, Answer, BrokerEvent, Delivery, Ending, Rules, SourceEvent},
        failure::{Failure, Result},
        refusal::Refusal,
    },
    rabbitmq::{Event, Publisher},
};

/// So many are published while they are still in the CPU's caches.
const EVENTS_PER_READ: usize = 64;

pub struct Pipeline<'a, 'link, S> {
    pub source: &'a mut S,
    pub link: &'a mut Link<'link>,
    pub reporter: Reporter<'a>,
    pub rules: Rules,
    /// Where the source starts.
    pub start: Checkpoint,
}

/// The store is lent to the request that it is working on.
type Working<'s> = LocalBoxFuture<'s, (Store<'s>, Result<Answer>)>;

struct Driver<'a, 'link, 's, S> {
    pipeline: Pipeline<'a, 'link, S>,
    delivery: Delivery,
    /// Exactly one of these two is set.
    store: Option<Store<'s>>,
    working: Option<Working<'s>>,
    /// Ends the run, once what came before it is delivered and confirmed.
    last_failure: Option<Failure>,
}

impl<S: Source> Pipeline<'_, '_, S> {
    /// Delivers until the source ends or `stop` is cancelled, and gives the store back.
    pub async fn run<'s>(self, mut store: Store<'s>, stop: &CancellationToken) -> Result<(Ending, Store<'s>)> {
        let (has_held, orders) = store.begin(self.start).await?;
        let delivery = Delivery::new(self.rules.clone(), self.start, has_held, orders, Instant::now());
        let mut driver = Driver { pipeline: self, delivery, store: Some(store), working: None, last_failure: None };
        let ending = driver.run(stop).await?;
        match (driver.last_failure, driver.store) {
            (Some(failure), _) => Err(failure),
            (None, Some(store)) => Ok((ending, store)),
            (None, None) => Err(Failure::outage("delivery ended while a request to the database was under way")),
        }
    }
}

impl<S: Source> Driver<'_, '_, '_, S> {
    async fn run(&mut self, stop: &CancellationToken) -> Result<Ending> {
        let mut events = Vec::new();
        let mut stopped = std::pin::pin!(stop.cancelled());
        let mut has_stopped = false;
        let mut timer = std::pin::pin!(tokio::time::sleep_until(Instant::now().into()));
        loop {
            let now = Instant::now();
            // Settled messages go first, so that new ones take over memory that is still in the CPU's caches.
            if let Some(ending) = self.act(now).await? {
                return Ok(ending);
            }
            self.publish(now);
            let mut may_have_more = true;
            while may_have_more {
                may_have_more = self.read_some(now)?;
                self.publish(now);
            }
            if let Some(ending) = self.act(now).await? {
                return Ok(ending);
            }
            self.pipeline.reporter.update(&self.delivery, now);
            let deadline = self.delivery.deadline();
            if let Some(deadline) = deadline.filter(|deadline| timer.deadline() != (*deadline).into()) {
                timer.as_mut().reset(deadline.into());
            }
            tokio::select! {
                biased;
                () = &mut stopped, if !has_stopped => {
                    has_stopped = true;
                    self.delivery.on_stop(Instant::now());
                }
                (store, answer) = finished(&mut self.working) => {
                    self.working = None;
                    self.store = Some(store);
                    self.delivery.on_store(answer?, Instant::now());
                }
                news = self.pipeline.link.next(&mut events) => self.hear(news, &mut events, Instant::now())?,
                result = self.pipeline.source.wait(self.delivery.wants_input()) => result?,
                () = &mut timer, if deadline.is_some() => {}
            }
        }
    }

    /// Returns whether there may be more to read at once.
    fn read_some(&mut self, now: Instant) -> Result<bool> {
        for _ in 0..EVENTS_PER_READ {
            if !self.delivery.wants_input() {
                return Ok(false);
            }
            match self.pipeline.source.next() {
                Ok(Some(event)) => self.delivery.on_source(event, now),
                Ok(None) => return Ok(false),
                Err(failure @ Failure::Unmappable(_)) => {
                    tracing::warn!("{failure}; stopping once the messages before it are delivered");
                    self.last_failure = Some(failure);
                    self.delivery.on_source(SourceEvent::End, now);
                }
                Err(failure) => return Err(failure),
            }
        }
        Ok(true)
    }

    fn publish(&mut self, now: Instant) {
        while self.pipeline.link.publisher().is_some()
            && let Some(ticket) = self.delivery.poll_publish(now)
            && let Some(entry) = self.delivery.window().entry(ticket)
        {
            self.pipeline.reporter.sending(entry);
            if let Err(refusal) = self.pipeline.link.send(ticket, &entry.message) {
                self.delivery.on_broker(BrokerEvent::Unsendable(ticket, refusal), now);
            }
        }
    }

    async fn act(&mut self, now: Instant) -> Result<Option<Ending>> {
        while let Some(action) = self.delivery.poll_action(now) {
            match action {
                Action::Settled(entry, outcome) => self.pipeline.reporter.settled(&entry, outcome),
                Action::Refused(ticket, refusal) => self.refused(ticket, &refusal, now),
                Action::GaveUp(unsettled) => self.pipeline.reporter.gave_up(unsettled),
                Action::Connect => self.pipeline.link.start_connecting(),
                Action::Disconnect(waited) => {
                    self.pipeline.link.disconnect();
                    self.lost(Failure::outage(format!("no confirm within {} s", waited.as_secs())), now)?;
                }
                Action::Store(request) => {
                    let (Some(mut store), holes) = (self.store.take(), self.pipeline.link.holes()) else { continue };
                    self.working = Some(Box::pin(async move {
                        let answer = store.answer(&request, holes).await;
                        (store, answer)
                    }));
                }
                Action::Confirm(position) => self.pipeline.source.confirm(position),
                Action::Close(position) => {
                    self.pipeline.source.close(position).await?;
                    self.delivery.on_closed();
                }
                Action::Finish(ending) => return Ok(Some(ending)),
            }
        }
        Ok(None)
    }

    fn hear(&mut self, news: News, events: &mut Vec<Event>, now: Instant) -> Result<()> {
        for event in events.drain(..) {
            let event = match event {
                Event::Acked(ticket) => BrokerEvent::Acked(ticket),
                Event::Refused(ticket, refusal) => BrokerEvent::Refused(ticket, refusal),
                Event::Interrupted(refusal) => BrokerEvent::Interrupted(refusal),
                Event::Blocked(reason) => {
                    self.pipeline.reporter.alarm(&reason);
                    BrokerEvent::Blocked(true)
                }
                Event::Unblocked => {
                    tracing::info!("the broker's alarm has cleared");
                    BrokerEvent::Blocked(false)
                }
            };
            self.delivery.on_broker(event, now);
        }
        match news {
            News::Events => {}
            News::Lost(failure) => self.lost(failure, now)?,
            News::Connected => {
                if matches!(self.pipeline.link.publisher(), Some(Publisher::Stream(stream)) if stream.has_hole) {
                    return Err(Failure::outage(
                        "the stream may lack a message that it would now take for a duplicate",
                    ));
                }
                self.pipeline.reporter.connected(self.delivery.broker_failures());
                self.delivery.on_broker(BrokerEvent::Connected, now);
            }
            News::Prepared(ticket, refusal) => {
                let entry = self.delivery.window().entry(ticket);
                let refusal = refusal.or_else(|| self.pipeline.link.send_prepared(ticket, &entry?.message).err());
                if let Some(refusal) = refusal {
                    self.delivery.on_broker(BrokerEvent::Unsendable(ticket, refusal), now);
                }
            }
        }
        Ok(())
    }

    fn lost(&mut self, failure: Failure, now: Instant) -> Result<()> {
        self.delivery.on_broker(BrokerEvent::Lost, now);
        self.pipeline.reporter.lost(failure, self.delivery.broker_failures())
    }

    fn refused(&mut self, ticket: Ticket, refusal: &Refusal, now: Instant) {
        if let Err(failure) = self.pipeline.reporter.refused(self.delivery.window(), ticket, refusal, now) {
            self.last_failure.get_or_insert(failure);
            self.delivery.on_stop(now);
        }
    }
}

async fn finished<'s>(working: &mut Option<Working<'s>>) -> (Store<'s>, Result<Answer>) {
    match working {
        Some(working) => working.await,
        None => std::future::pending().await,
    }
}
