//! Questions that `doctor` puts to an AMQP broker. None of them changes anything.

use amq_protocol::{
    protocol::{AMQPClass, queue, tx},
    types::{AMQPValue, FieldTable, ShortString},
};

use super::{AmqpPublisher, Declare, SCRATCH, replies};
use crate::outbox::{
    failure::Result,
    message::Message,
    refusal::{Reason, Refusal},
};

/// How the broker would take a message.
#[derive(PartialEq, Eq)]
pub enum PublishProbe {
    Accepted,
    /// The user may write to the exchange, and a topic permission refuses this routing key.
    KeyRefused(Refusal),
    Refused(Refusal),
    /// There is a memory or disk alarm, and the connection is of no further use.
    Blocked,
}

impl AmqpPublisher {
    pub fn server_version(&self) -> &str {
        &self.connection.server_version
    }

    /// Other brokers, such as LavinMQ, number their versions differently.
    pub fn is_rabbitmq(&self) -> bool {
        self.connection.server_product.contains("RabbitMQ")
    }

    /// Publishes within a transaction that is rolled back. That shows an alarm or a missing permission,
    /// which the broker tells only to a publisher, and delivers nothing.
    pub async fn probe_publish(&mut self, exchange: &str, routing_key: &str) -> Result<PublishProbe> {
        // Outside a transaction the message would be delivered.
        if let Some(refusal) = self.request(SCRATCH, AMQPClass::Tx(tx::AMQPMethod::Select(Default::default()))).await? {
            return Ok(PublishProbe::Refused(refusal));
        }
        let probe = Message { exchange: exchange.into(), routing_key: routing_key.into(), ..Message::default() };
        if let Err(refusal) = self.write(SCRATCH, &probe) {
            return Ok(PublishProbe::Refused(refusal));
        }
        let answer = self.request(SCRATCH, AMQPClass::Tx(tx::AMQPMethod::Rollback(Default::default()))).await;
        if self.is_blocked {
            return Ok(PublishProbe::Blocked);
        }
        Ok(match answer? {
            None => PublishProbe::Accepted,
            Some(refusal) if replies::is_about_topic(&refusal.detail) => PublishProbe::KeyRefused(refusal),
            Some(refusal) => PublishProbe::Refused(refusal),
        })
    }

    /// Whether a queue of any kind has the name. `None` if the user may not ask.
    pub async fn has_queue(&mut self, name: &str) -> Result<Option<bool>> {
        let declare = queue::Declare { queue: ShortString::truncated(name), passive: true, ..Default::default() };
        let refusal = self.request(SCRATCH, AMQPClass::Queue(queue::AMQPMethod::Declare(declare))).await?;
        Ok(match refusal {
            None => Some(true),
            Some(refusal) if refusal.reason == Reason::NoDestination => Some(false),
            Some(_) => None,
        })
    }

    /// Why the user may not declare a missing exchange, if RabbitMQ would refuse it.
    ///
    /// RabbitMQ checks the permission and the name first, and then rejects an alternate exchange that is no name.
    /// Another broker might declare the exchange, so it is not asked.
    pub async fn probe_declare(&mut self, exchange: &str) -> Result<Option<Refusal>> {
        if !self.is_rabbitmq() {
            return Ok(None);
        }
        let mut invalid = FieldTable::default();
        invalid.insert("alternate-exchange".into(), AMQPValue::Boolean(false));
        let refusal = self.declare(exchange, Declare::WithArguments(invalid)).await?;
        Ok(refusal.filter(|refusal| refusal.reason == Reason::Forbidden))
    }
}
