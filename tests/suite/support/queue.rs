//! The consumer's view of the broker, through lapin, which shares no client code with the relay.

use std::sync::LazyLock;

use futures_util::StreamExt;
use lapin::{
    BasicProperties, Channel, Connection, ExchangeKind,
    message::Delivery,
    options::{BasicConsumeOptions, BasicGetOptions, ExchangeDeclareOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};
use serde_json::Value;

use super::{PATIENCE, process::unique, wait_for};

static RUNTIME: LazyLock<tokio::runtime::Runtime> =
    LazyLock::new(|| tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap());

#[derive(Clone, Debug)]
pub struct Received {
    pub routing_key: String,
    pub properties: BasicProperties,
    pub body: Vec<u8>,
}

impl Received {
    pub fn id(&self) -> &str {
        self.properties.message_id().as_ref().unwrap().as_str()
    }

    /// The number that the test gave the row.
    pub fn number(&self) -> u64 {
        self.id().rsplit('-').next().unwrap().parse().unwrap()
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    pub fn headers(&self) -> Value {
        json(&AMQPValue::FieldTable(self.properties.headers().clone().unwrap()))
    }
}

impl From<Delivery> for Received {
    fn from(delivery: Delivery) -> Self {
        Self { routing_key: delivery.routing_key.to_string(), properties: delivery.properties, body: delivery.data }
    }
}

fn json(value: &AMQPValue) -> Value {
    match value {
        AMQPValue::Void => Value::Null,
        AMQPValue::Boolean(flag) => (*flag).into(),
        AMQPValue::LongLongInt(integer) => (*integer).into(),
        AMQPValue::Double(float) => (*float).into(),
        AMQPValue::LongString(text) => text.to_string().into(),
        AMQPValue::FieldArray(items) => items.as_slice().iter().map(json).collect(),
        AMQPValue::FieldTable(fields) => {
            fields.inner().iter().map(|(name, value)| (name.as_str(), json(value))).collect()
        }
        other => format!("{other:?}").into(),
    }
}

/// A queue or a stream. Each call makes its own connection, so that it survives the broker's restarts.
#[derive(Clone)]
pub struct Queue {
    pub url: String,
    pub name: String,
}

impl Queue {
    /// Tries again while the broker or the queue is recovering.
    #[track_caller]
    fn on_channel<T>(&self, mut work: impl AsyncFnMut(&Channel) -> lapin::Result<T>) -> T {
        let mut result = None;
        wait_for("the broker to serve the test", || {
            let attempt = async {
                let connection = Connection::connect(&self.url, Default::default()).await?;
                let value = work(&connection.create_channel().await?).await?;
                connection.close(200, "".into()).await.ok();
                lapin::Result::Ok(value)
            };
            result = RUNTIME
                .block_on(async { tokio::time::timeout(PATIENCE * 4, attempt).await })
                .expect("the broker hangs")
                .ok();
            result.is_some()
        });
        result.unwrap()
    }

    pub fn declare(&self, kind: &str, max_length: Option<i64>) {
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString(kind.into()));
        if let Some(length) = max_length {
            arguments.insert("x-max-length".into(), AMQPValue::LongLongInt(length));
            arguments.insert("x-overflow".into(), AMQPValue::LongString("reject-publish".into()));
        }
        self.on_channel(async |channel| {
            channel.queue_declare(self.name.as_str().into(), QueueDeclareOptions::durable(), arguments.clone()).await
        });
    }

    pub fn delete(&self) {
        self.on_channel(async |channel| channel.queue_delete(self.name.as_str().into(), Default::default()).await);
    }

    pub fn bind(&self, exchange: &str, key: &str) {
        self.bind_to(exchange, ExchangeKind::Topic, key);
    }

    pub fn bind_to(&self, exchange: &str, kind: ExchangeKind, key: &str) {
        self.on_channel(async |channel| {
            let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
            channel.exchange_declare(exchange.into(), kind.clone(), durable, Default::default()).await?;
            channel
                .queue_bind(
                    self.name.as_str().into(),
                    exchange.into(),
                    key.into(),
                    Default::default(),
                    Default::default(),
                )
                .await
        });
    }

    pub fn unbind(&self, exchange: &str, key: &str) {
        self.on_channel(async |channel| {
            channel.queue_unbind(self.name.as_str().into(), exchange.into(), key.into(), Default::default()).await
        });
    }

    pub fn delete_exchange(&self, exchange: &str) {
        self.on_channel(async |channel| channel.exchange_delete(exchange.into(), Default::default()).await);
    }

    pub fn depth(&self) -> u32 {
        self.on_channel(async |channel| self.count(channel).await)
    }

    async fn count(&self, channel: &Channel) -> lapin::Result<u32> {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        Ok(channel.queue_declare(self.name.as_str().into(), passive, Default::default()).await?.message_count())
    }

    /// Appends a message with that id, which marks how far the queue had got.
    pub fn mark(&self, id: &str) {
        self.on_channel(async |channel| {
            let properties = BasicProperties::default().with_message_id(id.into()).with_delivery_mode(2);
            channel.confirm_select(Default::default()).await?;
            let confirm = channel
                .basic_publish("".into(), self.name.as_str().into(), Default::default(), b"", properties)
                .await?;
            if confirm.await?.is_ack() { Ok(()) } else { Err(std::io::Error::other("rejected").into()) }
        });
    }

    pub fn take_one(&self) -> Option<Received> {
        let taken = self.on_channel(async |channel| {
            channel.basic_get(self.name.as_str().into(), BasicGetOptions { no_ack: true }).await
        });
        taken.map(|message| message.delivery.into())
    }

    /// Takes at least what the queue holds now, or nothing: a busy quorum queue says that it is empty.
    pub fn take_all(&self, mut each: impl FnMut(Received)) {
        self.on_channel(async |channel| {
            let mut left = self.count(channel).await?;
            if left == 0 {
                return Ok(());
            }
            let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
            let mut consumer =
                channel.basic_consume(self.name.as_str().into(), "test".into(), options, Default::default()).await?;
            while let Some(delivery) = consumer.next().await {
                each(delivery?.into());
                if left == 1 {
                    channel.basic_cancel("test".into(), Default::default()).await?;
                }
                left = left.saturating_sub(1);
            }
            Ok(())
        });
    }

    /// Reads a stream from its start, up to a marker that is appended for the purpose.
    pub fn read_stream<T>(&self, keep: impl Fn(Received) -> T) -> Vec<T> {
        self.on_channel(async |channel| {
            let (marker, mut read, mut from_start) = (unique("marker"), Vec::new(), FieldTable::default());
            from_start.insert("x-stream-offset".into(), AMQPValue::LongString("first".into()));
            channel.basic_qos(10_000, Default::default()).await?;
            let mut consumer =
                channel.basic_consume(self.name.as_str().into(), "test".into(), Default::default(), from_start).await?;
            channel
                .basic_publish(
                    "".into(),
                    self.name.as_str().into(),
                    Default::default(),
                    marker.as_bytes(),
                    Default::default(),
                )
                .await?;
            for count in 1u64.. {
                let delivery = consumer.next().await.ok_or(std::io::Error::other("the consumer was cancelled"))??;
                if count % 2_000 == 0 {
                    delivery.ack(lapin::options::BasicAckOptions { multiple: true }).await?;
                }
                if delivery.data == marker.as_bytes() {
                    break;
                } else if !delivery.data.starts_with(b"marker") {
                    read.push(keep(delivery.into()));
                }
            }
            Ok(read)
        })
    }
}
