//! Publishes over AMQP 0-9-1 with lapin: one channel, confirms, persistence and `mandatory`.

use std::{
    collections::{HashSet, VecDeque},
    hash::{BuildHasher, RandomState},
    net::{Shutdown, TcpStream},
    rc::Rc,
    sync::Mutex,
    task::{Context, Poll, Waker},
};

use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture, stream::LocalBoxStream};
use lapin::{
    Channel, Confirmation, Connection, ConnectionProperties, ErrorKind, ExchangeKind,
    options::{BasicPublishOptions, ExchangeDeclareOptions},
    protocol::AMQPErrorKind,
    tcp::{AsyncTcpStream, RustlsConnector},
    types::ShortString,
    uri::{AMQPAuthority, AMQPQueryString, AMQPUri, AMQPUserInfo, SASLMechanism},
};

use super::{Event, endpoint::Endpoint, envelope};
use crate::{
    net::{self, Keepalive},
    outbox::{
        Text,
        cursor::Ticket,
        failure::{Failure, Reason, Refusal, Result},
        message::Message,
    },
};

const MAX_KNOWN_EXCHANGES: usize = 10_000;

/// Closes the socket when dropped. lapin's own thread would otherwise wait for ever on a frozen broker.
struct Hangup(TcpStream);

impl Drop for Hangup {
    fn drop(&mut self) {
        self.0.shutdown(Shutdown::Both).ok();
    }
}

pub struct AmqpPublisher {
    connection: Connection,
    /// `None` once the broker has closed it.
    channel: Option<Rc<Channel>>,
    notices: LocalBoxStream<'static, lapin::Event>,
    known_exchanges: HashSet<Text>,
    pending: VecDeque<Pending>,
    hasher: RandomState,
    _hangup: Hangup,
}

#[derive(PartialEq, Eq)]
pub enum Rehearsal {
    Accepted,
    Refused(Refusal),
    Blocked,
}

struct Pending {
    ticket: Ticket,
    /// Of the id and destination, by which a returned message is recognised.
    hash: u64,
    returned: Option<Refusal>,
    confirm: Confirm,
}

enum Confirm {
    Awaited(LocalBoxFuture<'static, lapin::Result<Confirmation>>),
    Ack,
    Nack,
    Lost(lapin::Error),
}

impl From<lapin::Error> for Failure {
    fn from(error: lapin::Error) -> Self {
        match error.kind() {
            ErrorKind::ProtocolError(reply) => Failure::amqp_connection(reply.get_id(), reply.get_message().as_str()),
            ErrorKind::IOError(io) => Failure::io(io),
            _ => Failure::retry(error),
        }
    }
}

/// The refusal behind a closed channel, if that is what the error is.
fn channel_refusal(error: &lapin::Error) -> Option<Refusal> {
    match error.kind() {
        ErrorKind::ProtocolError(reply) if matches!(reply.kind(), AMQPErrorKind::Soft(_)) => {
            Refusal::amqp_channel(reply.get_id(), reply.get_message().as_str())
        }
        _ => None,
    }
}

impl AmqpPublisher {
    pub async fn connect(node: &Endpoint, client_name: &str) -> Result<Self> {
        net::within(node.connect_timeout, async {
            let tls = node.tls.as_ref().map(|tls| tls.load()).transpose()?;
            let socket = net::connect_tcp(&node.host, node.port, Keepalive::default()).await?;
            let hangup = Hangup(socket2::SockRef::from(&socket).try_clone()?.into());
            let mut stream = AsyncTcpStream::Plain(async_compat::Compat::new(socket));
            if let Some(tls) = tls {
                stream = stream.into_rustls(&RustlsConnector::from(tls), &node.host).await?;
            }
            // lapin gets this one socket and no way to make another: its recovery would reorder messages.
            let stream = Mutex::new(Some(stream));
            let hand_over = async move |_, _| {
                let stream = stream.lock().ok().and_then(|mut stream| stream.take());
                stream.ok_or_else(|| std::io::Error::from(std::io::ErrorKind::ConnectionAborted).into())
            };
            let properties = ConnectionProperties::default().with_connection_name(client_name.into());
            let connection =
                Connection::connector(uri(node), async_rs::Runtime::tokio_current(), hand_over, properties).await?;
            let notices = connection.events_listener().boxed_local();
            let (known_exchanges, pending, hasher) = Default::default();
            Ok::<_, Failure>(Self {
                connection,
                channel: None,
                notices,
                known_exchanges,
                pending,
                hasher,
                _hangup: hangup,
            })
        })
        .await
    }

    pub fn needs_preparation(&self, exchange: &str) -> bool {
        self.channel.is_none() || !self.known_exchanges.contains(exchange)
    }

    /// Opens the channel, and declares the exchange if there is none of that name.
    pub async fn prepare(&mut self, exchange: &str) -> Result<Option<Refusal>> {
        if self.channel.is_none() {
            let channel = self.connection.create_channel().await?;
            channel.confirm_select(Default::default()).await?;
            self.channel = Some(Rc::new(channel));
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
        self.known_exchanges.insert(exchange.into());
        Ok(None)
    }

    /// A user who may write but not look gets the benefit of the doubt.
    pub async fn has_exchange(&self, exchange: &str) -> Result<bool> {
        Ok(exchange.is_empty()
            || self.declare(exchange, true).await?.is_none_or(|refusal| refusal.reason == Reason::Forbidden))
    }

    /// Publishes within a transaction that is rolled back. That shows an alarm or a missing permission,
    /// which the broker tells only to a publisher, and delivers nothing.
    pub async fn rehearse(&self, exchange: &str) -> Result<Rehearsal> {
        let channel = self.connection.create_channel().await?;
        channel.tx_select().await?;
        let rolled_back = async {
            let (exchange, key) = (ShortString::truncated(exchange), "outbox-cdc.doctor".into());
            channel.basic_publish(exchange, key, Default::default(), b"", Default::default()).await?;
            channel.tx_rollback().await
        };
        let blocked = async {
            while !self.connection.status().blocked() {
                tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            }
        };
        let mut notices = self.connection.events_listener().boxed_local();
        let refused = async {
            while let Some(notice) = notices.next().await {
                if let lapin::Event::Error(error) = notice {
                    return error;
                }
            }
            std::future::pending().await
        };
        let error = tokio::select! {
            () = blocked => return Ok(Rehearsal::Blocked),
            Ok(()) = rolled_back => return Ok(Rehearsal::Accepted),
            error = refused => error,
        };
        channel_refusal(&error).map(Rehearsal::Refused).ok_or_else(|| error.into())
    }

    pub fn server_version(&self) -> String {
        "unknown".into()
    }

    /// On a channel of its own, because a failure closes the channel.
    async fn declare(&self, exchange: &str, passive: bool) -> Result<Option<Refusal>> {
        let name = match envelope::short("exchange", exchange) {
            Ok(name) => name,
            Err(refusal) => return Ok(Some(refusal)),
        };
        let channel = self.connection.create_channel().await?;
        let options = ExchangeDeclareOptions { passive, durable: true, ..Default::default() };
        match channel.exchange_declare(name, ExchangeKind::Topic, options, Default::default()).await {
            Ok(()) => Ok(None),
            Err(error) => channel_refusal(&error).map(Some).ok_or_else(|| error.into()),
        }
    }

    pub fn send(&mut self, ticket: Ticket, message: &Message) -> std::result::Result<(), Refusal> {
        let frame_max = Some(self.connection.configuration().frame_max() as usize).filter(|max| *max > 0);
        let sealed = envelope::seal(message, frame_max.unwrap_or(usize::MAX))?;
        let (channel, body) = (self.channel.clone(), message.body.clone());
        let publish = async move {
            let channel = channel.ok_or(std::io::Error::from(std::io::ErrorKind::NotConnected))?;
            let options = BasicPublishOptions { mandatory: true, immediate: false };
            channel.basic_publish(sealed.exchange, sealed.routing_key, options, &body, sealed.properties).await?.await
        };
        let hash = self.hash(&message.id, &message.exchange, &message.routing_key);
        self.pending.push_back(Pending {
            ticket,
            hash,
            returned: None,
            confirm: Confirm::Awaited(publish.boxed_local()),
        });
        // The first poll queues the frames, so polling here keeps order without waiting for each write.
        self.poll_confirm(self.pending.len() - 1, &mut Context::from_waker(Waker::noop()));
        Ok(())
    }

    pub fn poll_events(&mut self, context: &mut Context<'_>, events: &mut Vec<Event>) -> Poll<Result<()>> {
        let answered = (0..self.pending.len()).take_while(|index| self.poll_confirm(*index, context)).count();
        if answered > 0 {
            // A return can ride on the confirm of any message that was answered no later than its own,
            // so no ack is believed until every confirm so far has been searched.
            for index in answered + 1..self.pending.len() {
                self.poll_confirm(index, &mut Context::from_waker(Waker::noop()));
            }
            self.report(answered, events)?;
        }
        while events.is_empty()
            && let Poll::Ready(notice) = self.notices.poll_next_unpin(context)
        {
            match notice {
                Some(lapin::Event::ConnectionBlocked(reason)) => events.push(Event::Blocked(reason)),
                Some(lapin::Event::ConnectionUnblocked) => events.push(Event::Unblocked),
                Some(lapin::Event::Error(error)) if !self.connection.status().connected() => {
                    return Poll::Ready(Err(Failure::retry(error)));
                }
                None => return Poll::Ready(Err(Failure::retry("the connection was closed"))),
                Some(_) => {}
            }
        }
        if events.is_empty() { Poll::Pending } else { Poll::Ready(Ok(())) }
    }

    pub async fn close(self) {
        self.connection.close(200, Default::default()).await.ok();
    }

    fn hash(&self, id: &str, exchange: &str, routing_key: &str) -> u64 {
        self.hasher.hash_one((id, exchange, routing_key))
    }

    /// Whether the message at `index` has its answer.
    fn poll_confirm(&mut self, index: usize, context: &mut Context<'_>) -> bool {
        let Confirm::Awaited(future) = &mut self.pending[index].confirm else { return true };
        let Poll::Ready(answer) = future.poll_unpin(context) else { return false };
        let (confirm, returned) = match answer {
            Ok(Confirmation::Ack(returned)) => (Confirm::Ack, returned),
            Ok(other) => (Confirm::Nack, other.take_message()),
            Err(error) => (Confirm::Lost(error), None),
        };
        self.pending[index].confirm = confirm;
        // lapin hands a return to whichever confirm resolves next, so only its content says whose it is.
        if let Some(returned) = returned {
            let id = returned.properties.message_id().as_ref().map_or("", |id| id.as_str());
            let hash = self.hash(id, returned.exchange.as_str(), returned.routing_key.as_str());
            let detail = format!("no queue is bound for it ({})", returned.reply_text);
            for pending in self.pending.iter_mut().filter(|pending| pending.hash == hash) {
                pending.returned = Some(Refusal::new(Reason::Unroutable, &detail));
            }
        }
        true
    }

    fn report(&mut self, answered: usize, events: &mut Vec<Event>) -> Result<()> {
        let is_lost = |pending: &Pending| matches!(pending.confirm, Confirm::Lost(_));
        let sound = self.pending.iter().take(answered).take_while(|pending| !is_lost(pending)).count();
        events.extend(self.pending.drain(..sound).map(|pending| match (pending.returned, pending.confirm) {
            (Some(refusal), _) => Event::Refused(pending.ticket, refusal),
            (None, Confirm::Ack) => Event::Acked(pending.ticket),
            _ => Event::Refused(pending.ticket, Refusal::new(Reason::Rejected, "the broker answered with a nack")),
        }));
        if sound > 0 {
            return Ok(());
        }
        let errors: Vec<lapin::Error> = self
            .pending
            .drain(..)
            .filter_map(|pending| match pending.confirm {
                Confirm::Lost(error) => Some(error),
                _ => None,
            })
            .collect();
        let refusal = errors.iter().find_map(channel_refusal);
        events.push(Event::Interrupted(refusal.ok_or_else(|| Failure::retry(&errors[0]))?));
        self.channel = None;
        self.known_exchanges.clear();
        Ok(())
    }
}

fn uri(node: &Endpoint) -> AMQPUri {
    AMQPUri {
        authority: AMQPAuthority {
            userinfo: AMQPUserInfo { username: node.user.clone(), password: node.password.clone() },
            host: node.host.clone(),
            port: node.port,
        },
        vhost: node.vhost.clone(),
        query: AMQPQueryString {
            heartbeat: Some(node.heartbeat_seconds),
            frame_max: node.frame_max,
            auth_mechanism: node.external_auth.then_some(SASLMechanism::External),
            ..Default::default()
        },
        ..Default::default()
    }
}
