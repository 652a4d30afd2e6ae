//! The consumer. A message may arrive many times, and has its effect once.

use futures_util::StreamExt;
use lapin::{
    Connection, ConnectionProperties, ExchangeKind,
    message::Delivery,
    options::{BasicRejectOptions, ExchangeDeclareOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};
use postgres::Client;
use serde::Deserialize;
use tokio::runtime::Runtime;

use crate::Result;

const EXCHANGE: &str = "outbox";
const EVENT_TYPE: &str = "order.confirmed";
/// The queue, and this consumer's name in the inbox.
const NAME: &str = "fulfilment";
const DEAD_LETTERS: &str = "fulfilment.unreadable";
const PREFETCH: u16 = 32;

#[derive(Deserialize)]
struct OrderConfirmed {
    order_id: i64,
}

pub fn consume(database: &mut Client, amqp_url: &str) -> Result<()> {
    // The Postgres client blocks, so only the broker's calls run inside the runtime.
    let runtime = Runtime::new()?;
    let connection = runtime.block_on(Connection::connect(amqp_url, ConnectionProperties::default()))?;
    let channel = runtime.block_on(connection.create_channel())?;
    runtime.block_on(channel.basic_qos(PREFETCH, Default::default()))?;
    let subscribe = channel.basic_consume(NAME.into(), "".into(), Default::default(), FieldTable::default());
    let mut deliveries = runtime.block_on(subscribe)?;

    while let Some(delivery) = runtime.block_on(deliveries.next()).transpose()? {
        match read(&delivery) {
            Ok((message_id, event)) => {
                ship_once(database, message_id, &event)?;
                // Only after the commit. A crash between the two brings a copy, which the inbox knows.
                runtime.block_on(delivery.ack(Default::default()))?;
            }
            Err(error) => {
                eprintln!("moving a message to {DEAD_LETTERS}: {error}");
                runtime.block_on(delivery.reject(BasicRejectOptions { requeue: false }))?;
            }
        }
    }
    Err("the broker cancelled the subscription".into())
}

fn read(delivery: &Delivery) -> Result<(&str, OrderConfirmed)> {
    let message_id = delivery.properties.message_id().as_ref().ok_or("it has no message id")?;
    Ok((message_id.as_str(), serde_json::from_slice(&delivery.data)?))
}

/// The id and the effect are committed together, or neither is. If another worker has the same id in
/// an open transaction, the insert waits to see whether that one commits.
fn ship_once(database: &mut Client, message_id: &str, event: &OrderConfirmed) -> Result<()> {
    let order = event.order_id;
    let mut transaction = database.transaction()?;
    let record = "INSERT INTO processed_messages (consumer, message_id) VALUES ($1, $2) ON CONFLICT DO NOTHING";
    if transaction.execute(record, &[&NAME, &message_id])? == 0 {
        println!("ignored a copy for order {order}, message {message_id}");
        return Ok(());
    }
    transaction.execute("INSERT INTO shipments (order_id) VALUES ($1)", &[&order])?;
    transaction.commit()?;
    println!("shipped order {order}, message {message_id}");
    Ok(())
}

pub fn declare_queues(amqp_url: &str) -> Result<()> {
    Runtime::new()?.block_on(async {
        let connection = Connection::connect(amqp_url, ConnectionProperties::default()).await?;
        let channel = connection.create_channel().await?;
        let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
        channel.exchange_declare(EXCHANGE.into(), ExchangeKind::Topic, durable, FieldTable::default()).await?;

        let mut arguments = FieldTable::default();
        arguments.insert("x-dead-letter-exchange".into(), AMQPValue::LongString("".into()));
        arguments.insert("x-dead-letter-routing-key".into(), AMQPValue::LongString(DEAD_LETTERS.into()));
        channel.queue_declare(DEAD_LETTERS.into(), QueueDeclareOptions::durable(), FieldTable::default()).await?;
        channel.queue_declare(NAME.into(), QueueDeclareOptions::durable(), arguments).await?;
        channel
            .queue_bind(NAME.into(), EXCHANGE.into(), EVENT_TYPE.into(), Default::default(), FieldTable::default())
            .await?;
        Ok(connection.close(200, "done".into()).await?)
    })
}
