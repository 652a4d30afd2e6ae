//! Publishes over AMQP 0-9-1: one channel, confirms, persistence and `mandatory`.

mod connection;
mod envelope;

use std::{
    collections::{HashSet, VecDeque},
    future::poll_fn,
    hash::{BuildHasher, RandomState},
    task::{Context, Poll},
};

use amq_protocol::{
    frame::AMQPFrame,
    protocol::{AMQPClass, basic, channel, confirm, connection::AMQPMethod as Notice, exchange, tx},
    types::ShortString,
};

use self::connection::Connection;
use super::{Event, endpoint::Endpoint};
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
    /// By channel number.
    is_open: [bool; 3],
    is_blocked: bool,
    /// The channel has seen a nack. In RabbitMQ 3.10 it may go on asking a quorum queue's dead leader for ever.
    is_suspect: bool,
    known_exchanges: HashSet<Text>,
    /// `pending[0]` has the delivery tag `first_tag`. An answered one stays, as `None`, until it is first.
    pending: VecDeque<Option<Pending>>,
    first_tag: u64,
    /// A return whose content header, with the message's id, has yet to come.
    returning: Option<basic::Return>,
    events: Vec<Event>,
    hasher: RandomState,
}

struct Pending {
    ticket: Ticket,
    /// Of the id and destination. A return carries no delivery tag, so it is recognised by these.
    hash: u64,
    is_returned: bool,
}

#[derive(PartialEq, Eq)]
pub enum Rehearsal {
    Accepted,
    Refused(Refusal),
    Blocked,
}

impl AmqpPublisher {
    pub async fn connect(node: &Endpoint, client_name: &str) -> Result<Self> {
        let connection = net::within(node.connect_timeout, Connection::open(node, client_name)).await?;
        let (is_open, known_exchanges, pending, events, hasher) = Default::default();
        Ok(Self {
            connection,
            is_open,
            is_blocked: false,
            is_suspect: false,
            known_exchanges,
            pending,
            first_tag: 1,
            returning: None,
            events,
            hasher,
        })
    }

    pub fn server_version(&self) -> &str {
        &self.connection.server_version
    }

    pub fn needs_preparation(&self, exchange: &str) -> bool {
        !self.is_interrupted() && (self.should_reopen() || !self.known_exchanges.contains(exchange))
    }

    /// Opens the channel, and declares the exchange if there is none of that name.
    pub async fn prepare(&mut self, exchange: &str) -> Result<Option<Refusal>> {
        if self.should_reopen() {
            self.request(
                PUBLISHING,
                AMQPClass::Channel(channel::AMQPMethod::Close(channel::Close {
                    reply_code: 200,
                    ..Default::default()
                })),
            )
            .await?;
            self.is_open[PUBLISHING as usize] = false;
        }
        if !self.is_open[PUBLISHING as usize] {
            (self.first_tag, self.is_suspect) = (1, false);
            self.request(PUBLISHING, AMQPClass::Confirm(confirm::AMQPMethod::Select(Default::default()))).await?;
        }
        if !self.has_exchange(exchange).await?
            && let Some(refusal) = self.declare(exchange, false).await?
        {
            let detail = format!("the exchange does not exist and cannot be declared: {}", refusal.detail);
            return Ok(Some(if refusal.reason == Reason::Invalid {
                refusal
            } else {
                Refusal::new(Reason::NoDestination, detail)
            }));
        }
        if self.known_exchanges.len() == MAX_KNOWN_EXCHANGES {
            self.known_exchanges.clear();
        }
        self.known_exchanges.extend(self.is_open[PUBLISHING as usize].then(|| exchange.into()));
        Ok(None)
    }

    /// A user who may write but not look gets the benefit of the doubt.
    pub async fn has_exchange(&mut self, exchange: &str) -> Result<bool> {
        Ok(exchange.is_empty()
            || self.declare(exchange, true).await?.is_none_or(|refusal| refusal.reason == Reason::Forbidden))
    }

    /// Publishes within a transaction that is rolled back. That shows an alarm or a missing permission,
    /// which the broker tells only to a publisher, and delivers nothing.
    pub async fn rehearse(&mut self, exchange: &str) -> Result<Rehearsal> {
        self.request(SCRATCH, AMQPClass::Tx(tx::AMQPMethod::Select(Default::default()))).await?;
        let probe =
            Message { exchange: exchange.into(), routing_key: "outbox-cdc.doctor".into(), ..Message::default() };
        if let Err(refusal) =
            envelope::write(&mut self.connection.transport.wire.output, SCRATCH, self.connection.frame_max, &probe)
        {
            return Ok(Rehearsal::Refused(refusal));
        }
        match self.request(SCRATCH, AMQPClass::Tx(tx::AMQPMethod::Rollback(Default::default()))).await {
            _ if self.is_blocked => Ok(Rehearsal::Blocked),
            answer => Ok(answer?.map_or(Rehearsal::Accepted, Rehearsal::Refused)),
        }
    }

    pub fn send(&mut self, ticket: Ticket, message: &Message) -> std::result::Result<(), Refusal> {
        // The window will hear of the interruption next, and take this message back with the others.
        if !self.is_interrupted() {
            envelope::write(
                &mut self.connection.transport.wire.output,
                PUBLISHING,
                self.connection.frame_max,
                message,
            )?;
            let hash = self.hash(&message.id, &message.exchange, &message.routing_key);
            self.pending.push_back(Some(Pending { ticket, hash, is_returned: false }));
        }
        Ok(())
    }

    /// Whatever was queued since the last call leaves in one write.
    pub fn poll_events(&mut self, context: &mut Context<'_>, events: &mut Vec<Event>) -> Poll<Result<()>> {
        let mut result = Ok(());
        while result.is_ok()
            && let Poll::Ready(frame) = self.connection.poll_frame(context)
        {
            result = frame.and_then(|frame| self.take(frame));
        }
        events.append(&mut self.events);
        if events.is_empty() && result.is_ok() { Poll::Pending } else { Poll::Ready(result) }
    }

    pub async fn close(self) {
        self.connection.close().await;
    }

    fn should_reopen(&self) -> bool {
        self.is_suspect && self.is_open[PUBLISHING as usize] && self.pending.is_empty()
    }

    fn is_interrupted(&self) -> bool {
        self.events.iter().any(|event| matches!(event, Event::Interrupted(_)))
    }

    fn hash(&self, id: &str, exchange: &str, routing_key: &str) -> u64 {
        self.hasher.hash_one((id, exchange, routing_key))
    }

    async fn declare(&mut self, name: &str, passive: bool) -> Result<Option<Refusal>> {
        if let Err(refusal) = envelope::check_short("exchange", name) {
            return Ok(Some(refusal));
        }
        let declare = exchange::Declare {
            exchange: ShortString::truncated(name),
            kind: "topic".into(),
            passive,
            durable: true,
            ..Default::default()
        };
        self.request(SCRATCH, AMQPClass::Exchange(exchange::AMQPMethod::Declare(declare))).await
    }

    /// Sends a method, on a channel that is opened if need be, and waits until it is granted or refused.
    async fn request(&mut self, number: u16, method: AMQPClass) -> Result<Option<Refusal>> {
        if !std::mem::replace(&mut self.is_open[number as usize], true) {
            self.connection.send(number, AMQPClass::Channel(channel::AMQPMethod::Open(Default::default())))?;
        }
        self.connection.send(number, method)?;
        while !self.is_blocked {
            match poll_fn(|context| self.connection.poll_frame(context)).await? {
                AMQPFrame::Method(
                    _,
                    AMQPClass::Confirm(_)
                    | AMQPClass::Exchange(_)
                    | AMQPClass::Tx(_)
                    | AMQPClass::Channel(channel::AMQPMethod::CloseOk(_)),
                ) => {
                    return Ok(None);
                }
                AMQPFrame::Method(SCRATCH, AMQPClass::Channel(channel::AMQPMethod::Close(close))) => {
                    return self.closed(SCRATCH, &close).map(Some);
                }
                other => self.take(other)?,
            }
        }
        Err(Failure::outage("the broker has blocked publishing, because of a memory or disk alarm"))
    }

    fn closed(&mut self, number: u16, close: &channel::Close) -> Result<Refusal> {
        self.is_open[number as usize] = false;
        self.connection.send(number, AMQPClass::Channel(channel::AMQPMethod::CloseOk(Default::default())))?;
        crate::rabbitmq::replies::amqp_channel(close.reply_code, close.reply_text.as_str())
            .ok_or_else(|| Failure::outage(&close.reply_text))
    }

    fn take(&mut self, frame: AMQPFrame) -> Result<()> {
        match frame {
            AMQPFrame::Method(PUBLISHING, AMQPClass::Basic(method)) => match method {
                basic::AMQPMethod::Ack(ack) => self.answer(ack.delivery_tag, ack.multiple, true),
                basic::AMQPMethod::Nack(nack) => self.answer(nack.delivery_tag, nack.multiple, false),
                basic::AMQPMethod::Return(returned) => self.returning = Some(returned),
                _ => {}
            },
            // The broker returns a message and then acknowledges it, so the ack alone proves nothing.
            AMQPFrame::Header(PUBLISHING, header) => {
                let returned =
                    self.returning.take().ok_or_else(|| Failure::outage("the broker sent content out of turn"))?;
                let id = header.properties.message_id().as_ref().map_or("", |id| id.as_str());
                let hash = self.hash(id, returned.exchange.as_str(), returned.routing_key.as_str());
                let marked = self
                    .pending
                    .iter_mut()
                    .flatten()
                    .filter(|pending| pending.hash == hash)
                    .map(|pending| pending.is_returned = true);
                if marked.count() == 0 {
                    return Err(Failure::outage("the broker returned a message that is not in flight"));
                }
            }
            AMQPFrame::Method(PUBLISHING, AMQPClass::Channel(channel::AMQPMethod::Close(close))) => {
                let refusal = self.closed(PUBLISHING, &close)?;
                self.events.push(Event::Interrupted(refusal));
                (self.pending, self.known_exchanges) = Default::default();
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

    fn answer(&mut self, tag: u64, is_multiple: bool, is_ack: bool) {
        let Some(last) =
            tag.checked_sub(self.first_tag).map(|index| index as usize).filter(|index| *index < self.pending.len())
        else {
            return;
        };
        self.is_suspect |= !is_ack;
        let answered = self.pending.range_mut(if is_multiple { 0 } else { last }..=last).filter_map(Option::take);
        self.events.extend(answered.map(|pending| match (pending.is_returned, is_ack) {
            (true, _) => {
                Event::Refused(pending.ticket, Refusal::new(Reason::Unroutable, "no queue is bound for it (NO_ROUTE)"))
            }
            (false, true) => Event::Acked(pending.ticket),
            (false, false) => {
                Event::Refused(pending.ticket, Refusal::new(Reason::Rejected, "the broker answered with a nack"))
            }
        }));
        while self.pending.pop_front_if(|pending| pending.is_none()).is_some() {
            self.first_tag += 1;
        }
    }
}
