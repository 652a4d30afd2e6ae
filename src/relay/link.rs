//! The connection to the broker. It does what the driver asks and reports what happens. It decides nothing.

use std::mem;

use futures_util::future::LocalBoxFuture;

use crate::{
    outbox::{
        cursor::Ticket,
        failure::{Failure, Result},
        message::Message,
        publishing_id::Hole,
        refusal::{Reason, Refusal},
    },
    rabbitmq::{Broker, Event, Publisher},
};

pub struct Link<'a> {
    broker: &'a Broker,
    producer: Option<String>,
    state: State<'a>,
}

/// Work in progress is kept here, so that waiting for it can be cancelled.
enum State<'a> {
    Down,
    Connecting(LocalBoxFuture<'a, Result<Publisher>>),
    Ready(Publisher),
    /// The exchange of this message is being declared.
    Preparing(Ticket, LocalBoxFuture<'a, Result<(Publisher, Option<Refusal>)>>),
}

pub enum News {
    Connected,
    /// The message is to be sent now, unless its exchange was refused.
    Prepared(Ticket, Option<Refusal>),
    /// The broker has said something.
    Events,
    /// There may be events too, which came first.
    Lost(Failure),
}

impl<'a> Link<'a> {
    pub fn new(broker: &'a Broker) -> Self {
        Self { broker, producer: None, state: State::Down }
    }

    pub fn publisher(&self) -> Option<&Publisher> {
        if let State::Ready(publisher) = &self.state { Some(publisher) } else { None }
    }

    /// One attempt to connect, and to declare the exchange so that queues can be bound to it.
    pub async fn try_connect(&mut self, exchange: Option<&str>) -> Result<()> {
        self.close().await;
        let mut publisher = self.broker.connect(self.producer.as_deref()).await?;
        if let Some(exchange) = exchange {
            // A refusal is left for the first message, which it can name.
            publisher.prepare(exchange).await?;
        }
        self.state = State::Ready(publisher);
        Ok(())
    }

    /// From the next connection on, a stream deduplicates under this name.
    pub fn set_producer(&mut self, producer: Option<&str>) {
        self.producer = producer.map(Into::into);
    }

    /// [`News::Connected`] or [`News::Lost`] follows. A connection that is there already is kept.
    pub fn start_connecting(&mut self) {
        let (broker, producer) = (self.broker, self.producer.clone());
        let existing = self.take();
        self.state = State::Connecting(Box::pin(async move {
            match existing {
                Some(publisher) => Ok(publisher),
                None => broker.connect(producer.as_deref()).await,
            }
        }));
    }

    pub fn disconnect(&mut self) {
        self.take();
    }

    pub async fn close(&mut self) {
        if let Some(publisher) = self.take() {
            publisher.close().await;
        }
    }

    /// The messages that a stream may lack although it has later ones.
    pub fn holes(&self) -> Vec<Hole> {
        if let Some(publisher) = self.publisher() {
            self.broker.remember(publisher);
        }
        self.broker.holes.borrow().clone()
    }

    /// Queues the message, or begins to declare its exchange. The link must have its publisher.
    pub fn send(&mut self, ticket: Ticket, message: &Message) -> std::result::Result<(), Refusal> {
        if let Some(defect) = &message.defect {
            return Err(Refusal::new(Reason::Invalid, defect));
        }
        if !self.publisher().is_some_and(|publisher| publisher.needs_preparation(&message.exchange)) {
            return self.send_prepared(ticket, message);
        }
        if let Some(mut publisher) = self.take() {
            let exchange = message.exchange.clone();
            let prepared = async move { publisher.prepare(&exchange).await.map(|refusal| (publisher, refusal)) };
            self.state = State::Preparing(ticket, Box::pin(prepared));
        }
        Ok(())
    }

    pub fn send_prepared(&mut self, ticket: Ticket, message: &Message) -> std::result::Result<(), Refusal> {
        if let State::Ready(publisher) = &mut self.state { publisher.send(ticket, message) } else { Ok(()) }
    }

    /// Writes what is queued, and waits for something to happen. Cancel-safe.
    pub async fn next(&mut self, events: &mut Vec<Event>) -> News {
        let progress = match &mut self.state {
            State::Down => return std::future::pending().await,
            State::Connecting(connecting) => connecting.await.map(|publisher| (publisher, News::Connected)),
            State::Preparing(ticket, preparing) => {
                preparing.await.map(|(publisher, refusal)| (publisher, News::Prepared(*ticket, refusal)))
            }
            State::Ready(publisher) => match publisher.events(events).await {
                Ok(()) => return News::Events,
                Err(failure) => Err(failure),
            },
        };
        match progress {
            Ok((publisher, news)) => {
                self.state = State::Ready(publisher);
                news
            }
            Err(failure) => {
                self.disconnect();
                News::Lost(failure)
            }
        }
    }

    fn take(&mut self) -> Option<Publisher> {
        let State::Ready(publisher) = mem::replace(&mut self.state, State::Down) else { return None };
        self.broker.remember(&publisher);
        Some(publisher)
    }
}

impl Drop for Link<'_> {
    fn drop(&mut self) {
        self.disconnect();
    }
}
