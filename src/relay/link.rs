//! The link to the broker: publishes what the window allows, feeds verdicts back, and reconnects.

use std::time::{Duration, Instant};

use super::{
    delivery::Delivery,
    verdicts::{block, end_outage, report, take},
};
use crate::{
    outbox::{
        Text, backoff,
        cursor::Ticket,
        failure::{Failure, Result},
        refusal::{Reason, Refusal},
        window::Window,
    },
    postgres::state::record::Blocker,
    rabbitmq::{Broker, Publisher},
};

/// How long the broker may leave every message in flight unanswered. It doubles each time that it runs
/// out, so that a message too large for a slow link still gets through.
const CONFIRM_DEADLINE: Duration = Duration::from_secs(20);
const MAX_DOUBLINGS: u32 = 5;

pub struct Link<'a> {
    broker: &'a Broker,
    producer: Option<String>,
    publisher: Option<Publisher>,
    failures: u32,
    deadlines_missed: u32,
}

impl<'a> Link<'a> {
    pub fn new(broker: &'a Broker) -> Self {
        Self { broker, producer: None, publisher: None, failures: 0, deadlines_missed: 0 }
    }

    /// One attempt to connect, and to declare the exchange so that queues can be bound to it.
    pub async fn try_connect(&mut self, exchange: Option<&str>) -> Result<()> {
        let publisher = self.publisher.insert(self.broker.connect(self.producer.as_deref()).await?);
        if let Some(exchange) = exchange {
            // A refusal is left for the first message, which it can name.
            publisher.prepare(exchange).await?;
        }
        Ok(())
    }

    /// From here on a stream deduplicates under this name.
    pub async fn set_producer(&mut self, producer: &str) {
        self.close().await;
        self.producer = Some(producer.into());
    }

    pub async fn close(&mut self) {
        if let Some(publisher) = self.publisher.take() {
            self.broker.remember(&publisher);
            publisher.close().await;
        }
    }

    /// Tries until the broker answers, or an operator is needed.
    pub async fn connected(&mut self, delivery: &Delivery<'_>) -> Result<&mut Publisher> {
        let publisher = loop {
            let connected = match self.publisher.take() {
                Some(publisher) => Ok(publisher),
                None => self.broker.connect(self.producer.as_deref()).await,
            };
            match connected {
                Ok(publisher) => break publisher,
                Err(failure) => self.back_off(delivery, failure).await?,
            }
        };
        if delivery.is_main {
            delivery.progress.update(|now| now.broker_up = true);
        }
        // After a missed deadline a connection proves nothing. The next verdict does.
        if self.deadlines_missed == 0 {
            end_outage(delivery);
        }
        if self.failures > 0 {
            tracing::info!("connected to the broker again");
        }
        Ok(self.publisher.insert(publisher))
    }

    /// Ends only with a failure that a new connection to the broker cannot cure. Cancelling it while
    /// nothing is in flight leaves the link fit for another delivery.
    pub async fn publish(&mut self, delivery: &Delivery<'_>) -> Failure {
        loop {
            match self.connected(delivery).await {
                Ok(Publisher::Stream(stream)) if stream.has_hole => {
                    return Failure::outage("the stream may lack a message that it would now take for a duplicate");
                }
                Ok(_) => {}
                Err(failure) => return failure,
            }
            let connected_at = Instant::now();
            let Err(failure) = self.exchange_with(delivery).await;
            self.publisher.take().inspect(|publisher| self.broker.remember(publisher));
            delivery.update(|window, _| window.disconnected());
            if connected_at.elapsed() > CONFIRM_DEADLINE {
                self.failures = 0;
            }
            if let Err(failure) = self.back_off(delivery, failure).await {
                return failure;
            }
        }
    }

    async fn back_off(&mut self, delivery: &Delivery<'_>, failure: Failure) -> Result<()> {
        if !failure.is_transient() {
            return Err(failure);
        }
        self.failures += 1;
        tracing::warn!(attempt = self.failures, error_class = "retry", "{failure}; connecting to the broker again");
        if delivery.is_main {
            delivery.progress.broker_reconnects.inc();
            delivery.progress.update(|now| now.broker_up = false);
        }
        block(
            delivery,
            Some(Blocker::new(
                format!("the broker is not answering: {}", failure.cause()),
                "bring it back; the relay keeps trying",
            )),
        );
        tokio::time::sleep(backoff::waiting(self.failures)).await;
        Ok(())
    }

    async fn exchange_with(&mut self, delivery: &Delivery<'_>) -> Result<std::convert::Infallible> {
        let publisher = self.publisher.as_mut().ok_or_else(|| Failure::outage("not connected"))?;
        let (mut events, mut is_blocked, mut heard_at) = (Vec::new(), false, Instant::now());
        let mut watchdog = tokio::time::interval(Duration::from_secs(1));
        watchdog.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            if delivery.window().in_flight() == 0 {
                heard_at = Instant::now();
            }
            while let Some((ticket, exchange)) =
                delivery.update(|window, now| send_ready(delivery, window, publisher, now))
            {
                let refusal = publisher.prepare(&exchange).await?;
                delivery.update(|window, now| send(delivery, window, publisher, ticket, refusal, now));
            }
            let retry_at = delivery.window().retry_at();
            tokio::select! {
                biased;
                result = publisher.events(&mut events) => {
                    delivery.update(|window, now| {
                        events.drain(..).for_each(|event| take(delivery, window, event, &mut is_blocked, now));
                    });
                    result?;
                    if self.deadlines_missed > 0 && !is_blocked {
                        end_outage(delivery);
                    }
                    (heard_at, self.failures, self.deadlines_missed) = (Instant::now(), 0, 0);
                }
                _ = watchdog.tick() => {
                    self.broker.remember(publisher);
                    // Under an alarm the broker still sends heartbeats, and a new connection would fare no better.
                    let deadline = CONFIRM_DEADLINE * (1 << self.deadlines_missed.min(MAX_DOUBLINGS));
                    if !is_blocked && heard_at.elapsed() > deadline {
                        self.deadlines_missed += 1;
                        return Err(Failure::outage(format!("no confirm within {} s", deadline.as_secs())));
                    }
                }
                () = delivery.changed() => {}
                () = sleep_until(retry_at) => {}
            }
        }
    }
}

impl Drop for Link<'_> {
    fn drop(&mut self) {
        self.publisher.iter().for_each(|publisher| self.broker.remember(publisher));
    }
}

/// Sends all that may go. Stops at a message whose exchange has to be prepared first, and returns it.
fn send_ready(
    delivery: &Delivery<'_>,
    window: &mut Window,
    publisher: &mut Publisher,
    now: Instant,
) -> Option<(Ticket, Text)> {
    loop {
        let ticket = window.next(now)?;
        let message = &window.entry(ticket)?.message;
        let defect = message.defect.as_ref().map(|defect| Refusal::new(Reason::Invalid, defect));
        if defect.is_none() && publisher.needs_preparation(&message.exchange) {
            return Some((ticket, message.exchange.clone()));
        }
        send(delivery, window, publisher, ticket, defect, now);
    }
}

fn send(
    delivery: &Delivery<'_>,
    window: &mut Window,
    publisher: &mut Publisher,
    ticket: Ticket,
    refusal: Option<Refusal>,
    now: Instant,
) {
    let Some(entry) = window.entry(ticket) else { return };
    if entry.attempts > 1 {
        delivery.progress.retried.inc();
    }
    if let Some(refusal) = refusal.or_else(|| publisher.send(ticket, &entry.message).err()) {
        report(delivery, window, ticket, &refusal);
        window.unsendable(ticket, refusal, now);
    }
}

async fn sleep_until(time: Option<Instant>) {
    match time {
        Some(time) => tokio::time::sleep_until(time.into()).await,
        None => std::future::pending().await,
    }
}
