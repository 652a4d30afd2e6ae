//! Everything that talks to RabbitMQ, over AMQP 0-9-1 or the stream protocol.

mod amqp;
pub mod endpoint;
mod stream;
mod transport;

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use self::endpoint::{Endpoint, Protocol};
pub use self::{
    amqp::{AmqpPublisher, PublishProbe},
    stream::{Destination, PublisherProbe, StreamProbe, StreamPublisher},
};
use crate::{
    net::{self, secret::Secret},
    outbox::{
        cursor::Ticket,
        definition::StreamTarget,
        failure::{Failure, Result},
        message::Message,
        publishing_id::Hole,
        refusal::Refusal,
    },
};

/// A blocked broker never answers a request to close.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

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
    /// The messages that a stream's last connection lost while later ones may have been stored.
    pub holes: RefCell<Vec<Hole>>,
}

/// The URL that a connection was made with, and where a newer one would be. Has no `Debug`: it holds a password.
struct Login {
    source: Secret,
    url: String,
}

impl Login {
    fn has_changed(&self) -> bool {
        self.source.read().is_ok_and(|url| url != self.url)
    }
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
        self.parse(&self.url.read()?)
    }

    /// Tries each node once. With a `producer`, a stream deduplicates what is published.
    pub async fn connect(&self, producer: Option<&str>) -> Result<Publisher> {
        let url = self.url.read()?;
        let listed = self.parse(&url)?;
        let mut failures = Vec::new();
        for _ in &listed {
            let first = self.next_node.get() % listed.len();
            self.next_node.set(first + 1);
            let mut nodes = listed.clone();
            nodes.rotate_left(first);
            match self.connect_to_first(&nodes, &url, producer).await {
                Ok(publisher) => return Ok(publisher),
                Err(failure) => failures.push(failure.during(&nodes[0])),
            }
        }
        Err(all_failed(failures))
    }

    /// Keeps what the next connection must know about how this one ended.
    pub fn remember(&self, publisher: &Publisher) {
        if let Publisher::Stream(stream) = publisher
            && let Some(holes) = stream.holes()
        {
            self.holes.replace(holes);
        }
    }

    fn parse(&self, url: &str) -> Result<Vec<Endpoint>> {
        endpoint::parse(url, if self.is_stream() { Protocol::Stream } else { Protocol::Amqp })
    }

    async fn connect_to_first(&self, nodes: &[Endpoint], url: &str, producer: Option<&str>) -> Result<Publisher> {
        match &self.stream {
            None => {
                let login = Login { source: self.url.clone(), url: url.into() };
                let amqp = AmqpPublisher::connect(&nodes[0], &self.client_name).await?;
                Ok(Publisher::Amqp(Box::new(amqp.with_login(login))))
            }
            Some(target) => {
                let holes = self.holes.borrow().clone();
                let stream = StreamPublisher::connect(nodes, &self.client_name, target, producer, &holes).await?;
                Ok(Publisher::Stream(stream))
            }
        }
    }
}

/// A node that said what is wrong, such as an alarm, knows more than those that were silent, so its remedy is kept.
fn all_failed(failures: Vec<Failure>) -> Failure {
    let remedy = failures.iter().find_map(Failure::remedy).map(String::from);
    let failure = net::all_failed(failures);
    match remedy {
        Some(remedy) if failure.remedy().is_none() => failure.with_remedy(remedy),
        _ => failure,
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

    /// Closes by the protocol, so that the broker does not log a lost connection.
    pub async fn close(self) {
        let closing = async {
            match self {
                Self::Amqp(amqp) => amqp.close().await,
                Self::Stream(stream) => stream.close().await,
            }
        };
        tokio::time::timeout(CLOSE_TIMEOUT, closing).await.ok();
    }
}
