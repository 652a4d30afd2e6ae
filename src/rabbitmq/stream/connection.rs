//! One connection of the stream protocol, on `rabbitmq-stream-protocol`'s codec.

use std::{
    collections::HashMap,
    task::{Context, Poll, ready},
};

use bytes::{Buf, BufMut};
use rabbitmq_stream_protocol::{
    FromResponse, Request, Response, ResponseCode, ResponseKind,
    codec::{Decoder, Encoder},
    commands::{
        close::CloseRequest,
        generic::GenericResponse,
        open::{OpenCommand, OpenResponse},
        peer_properties::{PeerPropertiesCommand, PeerPropertiesResponse},
        sasl_authenticate::SaslAuthenticateCommand,
        sasl_handshake::{SaslHandshakeCommand, SaslHandshakeResponse},
        tune::TunesCommand,
    },
};

use super::replies::{Asked, check};
use crate::{
    net,
    outbox::failure::{Failure, Result},
    rabbitmq::{endpoint::Endpoint, transport::Transport},
};

const HEARTBEAT: &[u8] = &[0, 0, 0, 4, 0, 23, 0, 1];
/// Requests are made one at a time, so they need no ids of their own.
pub const CORRELATION: u32 = 1;
/// Far above any answer to a publisher. The greeting of an AMQP port reads as a length beyond it.
const MAX_ANSWER_BYTES: usize = 16 << 20;

pub struct Connection {
    pub transport: Transport,
    /// The size of the largest frame that the broker takes.
    pub frame_max: usize,
    pub server_version: String,
    /// The host and port by which the cluster knows this node.
    pub advertised: (String, String),
}

impl Connection {
    pub async fn open(node: &Endpoint, client_name: &str) -> Result<Self> {
        net::within(node.connect_timeout, async {
            let transport = Transport::open(node).await.map_err(|failure| match failure.is_transient() {
                true => Failure::outage(format!("{failure} (streams need `rabbitmq-plugins enable rabbitmq_stream`)")),
                false => failure,
            })?;
            let mut this =
                Self { transport, frame_max: 0, server_version: String::new(), advertised: Default::default() };
            this.log_in(node, client_name).await?;
            Ok::<_, Failure>(this)
        })
        .await
    }

    async fn log_in(&mut self, node: &Endpoint, client_name: &str) -> Result<()> {
        let client =
            HashMap::from([("product".into(), "outbox-cdc".into()), ("connection_name".into(), client_name.into())]);
        let server: PeerPropertiesResponse = self.call(PeerPropertiesCommand::new(CORRELATION, client)).await?;
        self.server_version = server.server_properties.get("version").cloned().unwrap_or_default();
        self.call::<SaslHandshakeResponse>(SaslHandshakeCommand::new(CORRELATION)).await?;
        let (mechanism, proof) = node.credentials();
        let login: GenericResponse =
            self.call(SaslAuthenticateCommand::new(CORRELATION, mechanism.into(), proof.into())).await?;
        check(Asked::LogIn, login.code())?;

        let offer: TunesCommand = self.answer().await?;
        self.frame_max = Some(offer.max_frame_size).filter(|max| *max > 0).unwrap_or(i32::MAX as u32) as usize;
        self.queue(TunesCommand::new(offer.max_frame_size, node.heartbeat_seconds.into()))?;
        self.transport.start_heartbeats(node.heartbeat_seconds, HEARTBEAT);
        let opened: OpenResponse = self.call(OpenCommand::new(CORRELATION, node.vhost.clone())).await?;
        check(Asked::OpenVhost { vhost: &node.vhost, server_version: &self.server_version }, opened.code())?;
        let property = |name: &str| opened.connection_properties.get(name).cloned().unwrap_or_default();
        self.advertised = (property("advertised_host"), property("advertised_port"));
        Ok(())
    }

    pub async fn call<T: FromResponse>(&mut self, request: impl Into<Request>) -> Result<T> {
        self.queue(request)?;
        net::within(net::RESPONSE_TIMEOUT, self.answer()).await
    }

    /// Ends when the broker has answered, or hung up.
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
                        return Poll::Ready(Err(Failure::outage("the broker closed the connection")));
                    }
                    ResponseKind::MetadataUpdate(_) => {
                        return Poll::Ready(Err(Failure::outage("the stream was deleted, or its leader has moved")));
                    }
                    _ => return Poll::Ready(Ok(response)),
                },
                None => ready!(self.transport.poll_input(context))?,
            }
        }
    }

    fn queue(&mut self, request: impl Into<Request>) -> Result<()> {
        let encoded = request.into().encode(&mut (&mut self.transport.wire.output).writer());
        encoded.map_err(|error| Failure::operator(format!("cannot encode a request: {error:?}"), "use a shorter name"))
    }

    async fn answer<T: FromResponse>(&mut self) -> Result<T> {
        let response = std::future::poll_fn(|context| self.poll_response(context)).await?;
        response.get().ok_or_else(|| Failure::outage("the broker answered out of turn"))
    }

    fn buffered(&mut self) -> Result<Option<Response>> {
        let Ok(length) = (&self.transport.wire.input[..]).try_get_u32().map(|length| length as usize + 4) else {
            return Ok(None);
        };
        if length > MAX_ANSWER_BYTES {
            let remedy = "point --stream-url at the rabbitmq_stream plugin's port, 5552 or with TLS 5551";
            return Err(Failure::operator("the port does not speak the stream protocol", remedy));
        }
        if self.transport.wire.input.len() < length {
            return Ok(None);
        }
        let frame = self.transport.wire.input.split_to(length);
        Response::decode(&frame)
            .map(|(_, response)| Some(response))
            .map_err(|_| Failure::outage("the broker sent a frame that is not understood"))
    }
}
