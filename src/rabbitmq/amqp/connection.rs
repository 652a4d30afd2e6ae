//! One AMQP 0-9-1 connection, on the codec that lapin uses.

use std::{
    future::poll_fn,
    task::{Context, Poll, ready},
};

use amq_protocol::{
    frame::{self, AMQPFrame, ProtocolVersion},
    protocol::{
        AMQPClass,
        connection::{self, AMQPMethod as Method},
    },
    types::{AMQPValue, FieldTable, ShortString},
};

use super::replies;
use crate::{
    outbox::failure::{Failure, Result},
    rabbitmq::{endpoint::Endpoint, transport::Transport},
};

const HEARTBEAT: &[u8] = &[8, 0, 0, 0, 0, 0, 0, 0xCE];
/// RabbitMQ's default, for a broker that sets no limit.
const USUAL_FRAME_MAX: u32 = 128 * 1024;
/// The least that RabbitMQ 4 accepts.
const LEAST_FRAME_MAX: u32 = 8 * 1024;
/// No frame that a publisher gets is anywhere near this.
const MAX_INCOMING_FRAME: u64 = 64 << 20;

pub struct Connection {
    pub transport: Transport,
    /// The agreed size of the largest frame, which is at least 512.
    pub frame_max: usize,
    pub server_product: String,
    pub server_version: String,
}

fn out_of_turn() -> Failure {
    Failure::outage("the broker answered out of turn")
}

impl Connection {
    pub async fn open(node: &Endpoint, client_name: &str) -> Result<Self> {
        let mut this = Self {
            transport: Transport::open(node).await?,
            frame_max: 0,
            server_product: String::new(),
            server_version: String::new(),
        };
        this.queue(&AMQPFrame::ProtocolHeader(ProtocolVersion::amqp_0_9_1()))?;
        let Method::Start(start) = this.next_connection_method().await? else { return Err(out_of_turn()) };
        this.server_product = text_property(&start.server_properties, "product");
        this.server_version = text_property(&start.server_properties, "version");
        let (mechanism, response) = node.credentials();
        if !start.mechanisms.to_string().split(' ').any(|offered| offered == mechanism) {
            let remedy = "add it to the broker's auth_mechanisms, or change auth_mechanism in --amqp-url";
            return Err(Failure::operator(
                format!("the broker does not offer the login mechanism {mechanism}"),
                remedy,
            ));
        }
        this.send_connection_method(Method::StartOk(connection::StartOk {
            client_properties: client_properties(client_name),
            mechanism: mechanism.into(),
            response: response.into(),
            locale: "en_US".into(),
        }))?;

        let Method::Tune(offer) = this.next_connection_method().await? else { return Err(out_of_turn()) };
        let frame_max = [Some(offer.frame_max), node.frame_max].into_iter().flatten().filter(|max| *max > 0).min();
        let frame_max = frame_max.unwrap_or(USUAL_FRAME_MAX).max(LEAST_FRAME_MAX.min(offer.frame_max)).max(512);
        this.frame_max = frame_max as usize;
        this.send_connection_method(Method::TuneOk(connection::TuneOk {
            channel_max: offer.channel_max,
            frame_max,
            heartbeat: node.heartbeat_seconds,
        }))?;
        this.transport.start_heartbeats(node.heartbeat_seconds, HEARTBEAT);
        this.send_connection_method(Method::Open(connection::Open {
            virtual_host: ShortString::truncated(&node.vhost),
        }))?;
        let Method::OpenOk(_) = this.next_connection_method().await? else { return Err(out_of_turn()) };
        Ok(this)
    }

    pub fn send(&mut self, channel: u16, method: AMQPClass) -> Result<()> {
        self.queue(&AMQPFrame::Method(channel, method))
    }

    /// The next method or content header. Also writes what is queued.
    pub fn poll_frame(&mut self, context: &mut Context<'_>) -> Poll<Result<AMQPFrame>> {
        loop {
            match self.buffered()? {
                None => ready!(self.transport.poll_input(context))?,
                Some(AMQPFrame::Method(_, AMQPClass::Connection(Method::Close(close)))) => {
                    return Poll::Ready(Err(replies::connection_closed(close.reply_code, close.reply_text.as_str())));
                }
                Some(AMQPFrame::Heartbeat | AMQPFrame::Body(..)) => {}
                Some(frame) => return Poll::Ready(Ok(frame)),
            }
        }
    }

    pub async fn close(mut self) {
        let close = Method::Close(connection::Close { reply_code: 200, ..Default::default() });
        if self.send_connection_method(close).is_err() {
            return;
        }
        while let Ok(method) = self.next_connection_method().await {
            if matches!(method, Method::CloseOk(_)) {
                return;
            }
        }
    }

    fn send_connection_method(&mut self, method: Method) -> Result<()> {
        self.send(0, AMQPClass::Connection(method))
    }

    async fn next_connection_method(&mut self) -> Result<Method> {
        loop {
            if let AMQPFrame::Method(_, AMQPClass::Connection(method)) =
                poll_fn(|context| self.poll_frame(context)).await?
            {
                return Ok(method);
            }
        }
    }

    fn queue(&mut self, frame: &AMQPFrame) -> Result<()> {
        let unwritable = |_| {
            Failure::operator("a name cannot be written in AMQP", "take the NUL out of the user, vhost or exchange")
        };
        let encoded = frame::gen_frame(frame)(Vec::new().into()).map_err(unwritable)?;
        self.transport.wire.output.extend_from_slice(&encoded.write);
        Ok(())
    }

    fn buffered(&mut self) -> Result<Option<AMQPFrame>> {
        let input = &mut self.transport.wire.input;
        let foreign = || {
            Failure::operator(
                "the port does not speak AMQP 0-9-1",
                "point --amqp-url at the broker's port 5672, or amqps:// at 5671",
            )
        };
        if input.first().is_some_and(|kind| ![1, 2, 3, 8].contains(kind)) {
            return Err(foreign());
        }
        match frame::frame_len(&input[..]) {
            Ok(length) if length > MAX_INCOMING_FRAME => Err(foreign()),
            Ok(length) if length <= input.len() as u64 => {
                let bytes = input.split_to(length as usize);
                frame::parse_frame(&bytes[..])
                    .map(|(_, frame)| Some(frame))
                    .map_err(|_| Failure::outage("the broker sent a frame that is not understood"))
            }
            _ => Ok(None),
        }
    }
}

fn text_property(properties: &FieldTable, name: &str) -> String {
    match properties.inner().get(name) {
        Some(AMQPValue::LongString(text)) => text.to_string(),
        _ => String::new(),
    }
}

fn client_properties(client_name: &str) -> FieldTable {
    let mut capabilities = FieldTable::default();
    // Without the last two, a wrong password is a bare disconnect and an alarm is mere silence.
    for capability in ["publisher_confirms", "basic.nack", "authentication_failure_close", "connection.blocked"] {
        capabilities.insert(capability.into(), AMQPValue::Boolean(true));
    }
    let mut properties = FieldTable::default();
    for (name, value) in
        [("product", "outbox-cdc"), ("version", env!("CARGO_PKG_VERSION")), ("connection_name", client_name)]
    {
        properties.insert(name.into(), AMQPValue::LongString(value.into()));
    }
    properties.insert("capabilities".into(), AMQPValue::FieldTable(capabilities));
    properties
}
