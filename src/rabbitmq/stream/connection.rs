//! One connection of the stream protocol, on `rabbitmq-stream-protocol`'s codec.

use std::{
    collections::HashMap,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use bytes::{Buf, BufMut};
use rabbitmq_stream_protocol::{
    FromResponse, Request, Response, ResponseCode, ResponseKind,
    codec::{Decoder, Encoder},
    commands::{
        close::CloseRequest,
        generic::GenericResponse,
        heart_beat::HeartBeatCommand,
        open::{OpenCommand, OpenResponse},
        peer_properties::{PeerPropertiesCommand, PeerPropertiesResponse},
        sasl_authenticate::SaslAuthenticateCommand,
        sasl_handshake::{SaslHandshakeCommand, SaslHandshakeResponse},
        tune::TunesCommand,
    },
};
use tokio::time::{Interval, MissedTickBehavior};

use crate::{
    net::{
        self, Keepalive, tls,
        wire::{Socket, Wire},
    },
    outbox::failure::{Failure, Result},
    rabbitmq::endpoint::Endpoint,
};

/// Requests are made one at a time, so they need no ids of their own.
pub const CORRELATION: u32 = 1;
/// Far above any answer to a publisher. The greeting of an AMQP port reads as a length beyond it.
const MAX_ANSWER_BYTES: usize = 16 << 20;

pub struct Connection {
    pub wire: Wire,
    pub frame_max: usize,
    pub server_version: String,
    /// The host and port by which the cluster knows this node.
    pub advertised: (String, String),
    heartbeat: Option<Interval>,
    last_heard: Instant,
}

pub fn check(code: &ResponseCode) -> Result<()> {
    if *code == ResponseCode::Ok { Ok(()) } else { Err(Failure::stream(code)) }
}

impl Connection {
    pub async fn open(node: &Endpoint, client_name: &str) -> Result<Self> {
        net::within(node.connect_timeout, async {
            let socket = net::connect_tcp(&node.host, node.port, Keepalive::default()).await;
            let mut socket: Box<dyn Socket> = Box::new(socket.map_err(|error| {
                Failure::retry(format!("{error} (streams need `rabbitmq-plugins enable rabbitmq_stream`)"))
            })?);
            if let Some(settings) = &node.tls {
                socket = Box::new(tls::handshake(settings.load()?.into(), &node.host, socket).await?);
            }
            let (server_version, advertised, last_heard) = (String::new(), Default::default(), Instant::now());
            let mut this =
                Self { wire: Wire::new(socket), frame_max: 0, server_version, advertised, heartbeat: None, last_heard };
            this.log_in(node, client_name).await?;
            Ok::<_, Failure>(this)
        })
        .await
    }

    async fn log_in(&mut self, node: &Endpoint, client_name: &str) -> Result<()> {
        let client =
            HashMap::from([("product".into(), "outbox-cdc".into()), ("connection_name".into(), client_name.into())]);
        let mut server: PeerPropertiesResponse = self.call(PeerPropertiesCommand::new(CORRELATION, client)).await?;
        self.server_version = server.server_properties.remove("version").unwrap_or_default();
        self.call::<SaslHandshakeResponse>(SaslHandshakeCommand::new(CORRELATION)).await?;
        let (mechanism, proof) = match node.external_auth {
            true => ("EXTERNAL", "\0".into()),
            false => ("PLAIN", format!("\0{}\0{}", node.user, node.password)),
        };
        check(
            self.call::<GenericResponse>(SaslAuthenticateCommand::new(CORRELATION, mechanism.into(), proof.into()))
                .await?
                .code(),
        )?;

        let offer: TunesCommand = self.answer().await?;
        self.frame_max = Some(offer.max_frame_size).filter(|max| *max > 0).unwrap_or(i32::MAX as u32) as usize;
        self.queue(TunesCommand::new(offer.max_frame_size, node.heartbeat_seconds.into()))?;
        self.heartbeat = (node.heartbeat_seconds > 0).then(|| {
            let period = Duration::from_secs(node.heartbeat_seconds.into()) / 2;
            let mut interval = tokio::time::interval_at(tokio::time::Instant::now() + period, period);
            interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
            interval
        });
        let mut opened: OpenResponse = self.call(OpenCommand::new(CORRELATION, node.vhost.clone())).await?;
        check(opened.code())?;
        let mut property = |name: &str| opened.connection_properties.remove(name).unwrap_or_default();
        self.advertised = (property("advertised_host"), property("advertised_port"));
        Ok(())
    }

    pub async fn call<T: FromResponse>(&mut self, request: impl Into<Request>) -> Result<T> {
        self.queue(request)?;
        net::within(net::PROMPTLY, self.answer()).await
    }

    pub async fn close(mut self) {
        if self.queue(CloseRequest::new(CORRELATION, ResponseCode::Ok, "done".into())).is_ok() {
            while std::future::poll_fn(|context| self.poll_response(context)).await.is_ok() {}
        }
    }

    /// The next frame other than a heartbeat. Also writes what is queued.
    pub fn poll_response(&mut self, context: &mut Context<'_>) -> Poll<Result<Response>> {
        loop {
            match self.buffered()? {
                Some(response) => match response.kind_ref() {
                    ResponseKind::Heartbeat(_) => {}
                    ResponseKind::Close(_) => {
                        return Poll::Ready(Err(Failure::retry("the broker closed the connection")));
                    }
                    ResponseKind::MetadataUpdate(_) => {
                        return Poll::Ready(Err(Failure::retry("the stream was deleted, or its leader has moved")));
                    }
                    _ => return Poll::Ready(Ok(response)),
                },
                None => {
                    let patience = self.poll_heartbeat(context)?;
                    let received = self.wire.poll_exchange(context)?;
                    if received.is_pending() && patience.is_some_and(|patience| self.last_heard.elapsed() > patience) {
                        return Poll::Ready(Err(Failure::retry("the broker's heartbeats have stopped")));
                    }
                    ready!(received);
                    self.last_heard = Instant::now();
                }
            }
        }
    }

    /// Queues a heartbeat if one is due, and returns how long the broker may be silent.
    fn poll_heartbeat(&mut self, context: &mut Context<'_>) -> Result<Option<Duration>> {
        while self.heartbeat.as_mut().is_some_and(|interval| interval.poll_tick(context).is_ready()) {
            self.queue(HeartBeatCommand::default())?;
        }
        Ok(self.heartbeat.as_ref().map(|interval| interval.period() * 5))
    }

    fn queue(&mut self, request: impl Into<Request>) -> Result<()> {
        let encoded = request.into().encode(&mut (&mut self.wire.output).writer());
        encoded.map_err(|error| Failure::operator(format!("cannot encode a request: {error:?}"), "use a shorter name"))
    }

    async fn answer<T: FromResponse>(&mut self) -> Result<T> {
        let response = std::future::poll_fn(|context| self.poll_response(context)).await?;
        response.get().ok_or_else(|| Failure::retry("the broker answered out of turn"))
    }

    fn buffered(&mut self) -> Result<Option<Response>> {
        let Ok(length) = (&self.wire.input[..]).try_get_u32().map(|length| length as usize + 4) else {
            return Ok(None);
        };
        if length > MAX_ANSWER_BYTES {
            let remedy = "point --stream-url at the rabbitmq_stream plugin's port, 5552 or with TLS 5551";
            return Err(Failure::operator("the port does not speak the stream protocol", remedy));
        }
        if self.wire.input.len() < length {
            return Ok(None);
        }
        let frame = self.wire.input.split_to(length);
        Response::decode(&frame)
            .map(|(_, response)| Some(response))
            .map_err(|_| Failure::retry("the broker sent a frame that is not understood"))
    }
}
