//! Publishes over AMQP 0-9-1: one channel, confirms, persistence and `mandatory`.

mod confirms;
mod connection;
mod envelope;
mod probe;
mod replies;

use std::{
    future::poll_fn,
    task::{Context, Poll},
};

use amq_protocol::{
    frame::AMQPFrame,
    protocol::{AMQPClass, basic, channel, confirm, connection::AMQPMethod as Notice, exchange},
    types::{FieldTable, ShortString},
};
use foldhash::HashSet;

pub use self::probe::PublishProbe;
use self::{
    confirms::{Answer, Confirms, Identity, Tags},
    connection::Connection,
};
use super::{Event, Login, endpoint::Endpoint};
use crate::{
    net,
    outbox::{
        Text,
        cursor::Ticket,
        failure::{Failure, Result},
        message::Message,
        refusal::{Reason, Refusal},
    },
};

const PUBLISHING: u16 = 1;
/// For requests that may fail, because a failure closes the channel.
const SCRATCH: u16 = 2;
const MAX_KNOWN_EXCHANGES: usize = 10_000;

pub struct AmqpPublisher {
    connection: Connection,
    /// Where the connection's URL came from, if a newer one should end the connection when access is refused.
    login: Option<Login>,
    /// By channel number.
    is_open: [bool; 3],
    is_blocked: bool,
    /// The channel has seen a nack. In RabbitMQ 3.10 it may go on asking a quorum queue's dead leader for ever.
    is_suspect: bool,
    /// Emptied when the broker closes the publishing channel, so that the next message prepares it again.
    known_exchanges: HashSet<Text>,
    /// Starts afresh with each publishing channel, as the broker's delivery tags do.
    confirms: Confirms,
    /// A return whose content header, with the message's id, has yet to come.
    returning: Option<basic::Return>,
    /// What the broker has said since the caller last asked.
    events: Vec<Event>,
}

enum Declare {
    /// Only asks whether the exchange exists.
    Passively,
    WithArguments(FieldTable),
}

impl AmqpPublisher {
    pub async fn connect(node: &Endpoint, client_name: &str) -> Result<Self> {
        Ok(Self {
            connection: net::within(node.connect_timeout, Connection::open(node, client_name)).await?,
            login: None,
            is_open: [false; 3],
            is_blocked: false,
            is_suspect: false,
            known_exchanges: HashSet::default(),
            confirms: Confirms::default(),
            returning: None,
            events: Vec::new(),
        })
    }

    pub(super) fn with_login(self, login: Login) -> Self {
        Self { login: Some(login), ..self }
    }

    pub fn needs_preparation(&self, exchange: &str) -> bool {
        !self.is_interrupted() && (self.should_reopen() || !self.known_exchanges.contains(exchange))
    }

    /// Opens the channel, and declares the exchange if there is none of that name.
    pub async fn prepare(&mut self, exchange: &str) -> Result<Option<Refusal>> {
        if self.should_reopen() {
            self.close_channel(PUBLISHING).await?;
        }
        if !self.is_open[PUBLISHING as usize] {
            self.request(PUBLISHING, AMQPClass::Confirm(confirm::AMQPMethod::Select(Default::default()))).await?;
        }
        if !self.has_exchange(exchange).await?
            && let Some(refusal) = self.declare(exchange, Declare::WithArguments(FieldTable::default())).await?
        {
            if refusal.reason == Reason::Invalid {
                return Ok(Some(refusal));
            }
            let detail = format!("the exchange does not exist and cannot be declared: {}", refusal.detail);
            return Ok(Some(Refusal::new(Reason::NoDestination, detail)));
        }
        if self.known_exchanges.len() == MAX_KNOWN_EXCHANGES {
            self.known_exchanges.clear();
        }
        // An earlier message may have closed the channel meanwhile.
        if self.is_open[PUBLISHING as usize] {
            self.known_exchanges.insert(exchange.into());
        }
        Ok(None)
    }

    /// A user who may write but not look gets the benefit of the doubt.
    pub async fn has_exchange(&mut self, exchange: &str) -> Result<bool> {
        if exchange.is_empty() {
            return Ok(true);
        }
        let refusal = self.declare(exchange, Declare::Passively).await?;
        Ok(refusal.is_none_or(|refusal| refusal.reason == Reason::Forbidden))
    }

    pub fn send(&mut self, ticket: Ticket, message: &Message) -> std::result::Result<(), Refusal> {
        // The caller will hear of the interruption next, and take this message back with the others.
        if self.is_interrupted() {
            return Ok(());
        }
        self.write(PUBLISHING, message)?;
        let identity = Identity { id: &message.id, exchange: &message.exchange, routing_key: &message.routing_key };
        self.confirms.published(ticket, identity);
        Ok(())
    }

    /// Whatever was queued since the last call leaves in one write. Events that precede a failure come with it.
    pub fn poll_events(&mut self, context: &mut Context<'_>, events: &mut Vec<Event>) -> Poll<Result<()>> {
        let result = self.handle_ready_frames(context);
        events.append(&mut self.events);
        if events.is_empty() && result.is_ok() { Poll::Pending } else { Poll::Ready(result) }
    }

    pub async fn close(self) {
        self.connection.close().await;
    }

    fn should_reopen(&self) -> bool {
        self.is_suspect && self.is_open[PUBLISHING as usize] && self.confirms.is_empty()
    }

    fn is_interrupted(&self) -> bool {
        self.events.iter().any(|event| matches!(event, Event::Interrupted(_)))
    }

    fn write(&mut self, number: u16, message: &Message) -> std::result::Result<(), Refusal> {
        envelope::write(&mut self.connection.transport.wire, number, self.connection.frame_max, message)
    }

    async fn declare(&mut self, name: &str, how: Declare) -> Result<Option<Refusal>> {
        if let Err(refusal) = envelope::check_short("exchange", name) {
            return Ok(Some(refusal));
        }
        let mut declare = exchange::Declare {
            exchange: ShortString::truncated(name),
            kind: "topic".into(),
            durable: true,
            ..Default::default()
        };
        match how {
            Declare::Passively => declare.passive = true,
            Declare::WithArguments(arguments) => declare.arguments = arguments,
        }
        self.request(SCRATCH, AMQPClass::Exchange(exchange::AMQPMethod::Declare(declare))).await
    }

    /// Sends a method, on a channel that is opened if need be, and waits until it is granted or refused.
    async fn request(&mut self, number: u16, method: AMQPClass) -> Result<Option<Refusal>> {
        if !self.is_open[number as usize] {
            self.connection.send(number, AMQPClass::Channel(channel::AMQPMethod::Open(Default::default())))?;
            self.is_open[number as usize] = true;
        }
        self.connection.send(number, method)?;
        while !self.is_blocked {
            match poll_fn(|context| self.connection.poll_frame(context)).await? {
                AMQPFrame::Method(
                    _,
                    AMQPClass::Confirm(_)
                    | AMQPClass::Exchange(_)
                    | AMQPClass::Queue(_)
                    | AMQPClass::Tx(_)
                    | AMQPClass::Channel(channel::AMQPMethod::CloseOk(_)),
                ) => {
                    return Ok(None);
                }
                AMQPFrame::Method(SCRATCH, AMQPClass::Channel(channel::AMQPMethod::Close(close))) => {
                    return self.handle_close(SCRATCH, &close).map(Some);
                }
                other => self.handle(other)?,
            }
        }
        Err(Failure::outage("the broker has blocked publishing, because of a memory or disk alarm")
            .with_remedy("clear the alarm; see `rabbitmq-diagnostics alarms`"))
    }

    async fn close_channel(&mut self, number: u16) -> Result<()> {
        let close = channel::Close { reply_code: 200, ..Default::default() };
        self.request(number, AMQPClass::Channel(channel::AMQPMethod::Close(close))).await?;
        self.forget_channel(number);
        Ok(())
    }

    fn forget_channel(&mut self, number: u16) {
        self.is_open[number as usize] = false;
        if number == PUBLISHING {
            self.is_suspect = false;
            self.confirms = Confirms::default();
        }
    }

    fn handle_ready_frames(&mut self, context: &mut Context<'_>) -> Result<()> {
        while let Poll::Ready(frame) = self.connection.poll_frame(context) {
            self.handle(frame?)?;
        }
        Ok(())
    }

    fn handle(&mut self, frame: AMQPFrame) -> Result<()> {
        match frame {
            AMQPFrame::Method(PUBLISHING, AMQPClass::Basic(basic::AMQPMethod::Ack(ack))) => {
                self.confirms.answered(Tags::new(ack.delivery_tag, ack.multiple), Answer::Ack, &mut self.events);
            }
            AMQPFrame::Method(PUBLISHING, AMQPClass::Basic(basic::AMQPMethod::Nack(nack))) => {
                self.is_suspect = true;
                self.confirms.answered(Tags::new(nack.delivery_tag, nack.multiple), Answer::Nack, &mut self.events);
            }
            AMQPFrame::Method(PUBLISHING, AMQPClass::Basic(basic::AMQPMethod::Return(returned))) => {
                self.returning = Some(returned);
            }
            AMQPFrame::Header(PUBLISHING, header) => {
                let Some(returned) = self.returning.take() else {
                    return Err(Failure::outage("the broker sent content out of turn"));
                };
                self.confirms.returned(Identity {
                    id: header.properties.message_id().as_ref().map_or("", |id| id.as_str()),
                    exchange: returned.exchange.as_str(),
                    routing_key: returned.routing_key.as_str(),
                })?;
            }
            AMQPFrame::Method(PUBLISHING, AMQPClass::Channel(channel::AMQPMethod::Close(close))) => {
                self.known_exchanges.clear();
                let refusal = self.handle_close(PUBLISHING, &close)?;
                self.events.push(Event::Interrupted(refusal));
            }
            AMQPFrame::Method(_, AMQPClass::Connection(Notice::Blocked(blocked))) => {
                self.is_blocked = true;
                self.events.push(Event::Blocked(blocked.reason.to_string()));
            }
            AMQPFrame::Method(_, AMQPClass::Connection(Notice::Unblocked(_))) => {
                self.is_blocked = false;
                self.events.push(Event::Unblocked);
            }
            _ => {}
        }
        Ok(())
    }

    fn handle_close(&mut self, number: u16, close: &channel::Close) -> Result<Refusal> {
        self.forget_channel(number);
        self.connection.send(number, AMQPClass::Channel(channel::AMQPMethod::CloseOk(Default::default())))?;
        let refusal = replies::channel_closed(close.reply_code, close.reply_text.as_str())?;
        // A connection keeps the rights that it logged in with, so only a new one shows what the new URL may do.
        if refusal.reason == Reason::Forbidden && self.login.as_ref().is_some_and(Login::has_changed) {
            return Err(Failure::outage(format!("{}, and the broker's URL has changed since", refusal.detail)));
        }
        Ok(refusal)
    }
}
