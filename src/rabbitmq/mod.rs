//! Everything that talks to RabbitMQ, over AMQP 0-9-1 or the stream protocol.

pub mod amqp;
pub mod endpoint;
mod replies;
pub mod stream;
mod transport;

use std::cell::{Cell, RefCell};

use self::{
    amqp::AmqpPublisher,
    endpoint::{Endpoint, Protocol},
    stream::StreamPublisher,
};
use crate::{
    net::{self, secret::Secret},
    outbox::{
        cursor::Ticket, definition::StreamTarget, failure::Result, message::Message, publishing_id::Hole,
        refusal::Refusal,
    },
};

/// What the broker has to say.
#[derive(Debug)]
pub enum Event {
    Acked(Ticket),
    Refused(Ticket, Refusal),
    /// The channel was closed over one of the messages in flight. None of them will get a verdict.
    Interrupted(Refusal),
    /// A memory or disk alarm, with the broker's reason.
    Blocked(String),
    Unblocked,
}

/// Where to publish. It outlives connections.
pub struct Broker {
    url: Secret,
    stream: Option<StreamTarget>,
    /// Shown in the broker's list of connections.
    client_name: String,
    /// Each connection starts at the next node, so that one that accepts and then hangs is left behind.
    next_node: Cell<usize>,
    pub holes: RefCell<Vec<Hole>>,
}

pub enum Publisher {
    Amqp(Box<AmqpPublisher>),
    Stream(StreamPublisher),
}

impl Broker {
    pub fn new(url: Secret, stream: Option<StreamTarget>, client_name: String) -> Self {
        Self { url, stream, client_name, next_node: Cell::new(0), holes: RefCell::default() }
    }

    pub fn is_stream(&self) -> bool {
        self.stream.is_some()
    }

    pub fn endpoints(&self) -> Result<Vec<Endpoint>> {
        endpoint::parse(&self.url.read()?, if self.is_stream() { Protocol::Stream } else { Protocol::Amqp })
    }

    /// With a `producer`, a stream deduplicates what is published.
    pub async fn connect(&self, producer: Option<&str>) -> Result<Publisher> {
        let (listed, mut failures) = (self.endpoints()?, Vec::new());
        for _ in &listed {
            let (mut nodes, holes) = (listed.clone(), self.holes.borrow().clone());
            nodes.rotate_left(self.next_node.replace(self.next_node.get() + 1) % listed.len());
            let node = &nodes[0];
            let connected = match &self.stream {
                None => AmqpPublisher::connect(node, &self.client_name).await.map(Box::new).map(Publisher::Amqp),
                Some(target) => StreamPublisher::connect(&nodes, &self.client_name, target, producer, &holes)
                    .await
                    .map(Publisher::Stream),
            };
            match connected {
                Ok(publisher) => return Ok(publisher),
                Err(failure) => failures.push(failure.during(node)),
            }
        }
        Err(net::all_failed(failures))
    }

    /// Keeps what the next connection must know about how this one ended.
    pub fn remember(&self, publisher: &Publisher) {
        if let Publisher::Stream(stream) = publisher
            && let Some(holes) = stream.holes()
        {
            self.holes.replace(holes);
        }
    }
}

impl Publisher {
    /// Whether [`Self::prepare`] has to come before a message to this exchange.
    pub fn needs_preparation(&self, exchange: &str) -> bool {
        matches!(self, Self::Amqp(amqp) if amqp.needs_preparation(exchange))
    }

    pub async fn prepare(&mut self, exchange: &str) -> Result<Option<Refusal>> {
        match self {
            Self::Amqp(amqp) => net::within(net::RESPONSE_TIMEOUT, amqp.prepare(exchange)).await,
            Self::Stream(_) => Ok(None),
        }
    }

    /// Queues a message behind those sent before it, or refuses one that the protocol cannot carry.
    pub fn send(&mut self, ticket: Ticket, message: &Message) -> std::result::Result<(), Refusal> {
        match self {
            Self::Amqp(amqp) => amqp.send(ticket, message),
            Self::Stream(stream) => stream.send(ticket, message),
        }
    }

    /// Waits until there is at least one event. Cancel-safe.
    pub async fn events(&mut self, events: &mut Vec<Event>) -> Result<()> {
        std::future::poll_fn(|context| match self {
            Self::Amqp(amqp) => amqp.poll_events(context, events),
            Self::Stream(stream) => stream.poll_events(context, events),
        })
        .await
    }

    /// Says goodbye, so that the broker does not log a lost connection. A blocked broker gets no long wait.
    pub async fn close(self) {
        let goodbye = async {
            match self {
                Self::Amqp(amqp) => amqp.close().await,
                Self::Stream(stream) => stream.close().await,
            }
        };
        tokio::time::timeout(std::time::Duration::from_millis(500), goodbye).await.ok();
    }
}
