//! A connection to a broker node with heartbeats, which both protocols need alike.

use std::{
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use tokio::time::{Interval, MissedTickBehavior};

use super::endpoint::Endpoint;
use crate::{
    net::{
        self, Input, Keepalive,
        wire::{Socket, Wire},
    },
    outbox::failure::{Failure, Result},
};

pub struct Transport {
    pub wire: Wire,
    /// When to send a heartbeat, and its bytes.
    heartbeat: Option<(Interval, &'static [u8])>,
    last_heard: Instant,
}

impl Transport {
    pub async fn open(node: &Endpoint) -> Result<Self> {
        let connector = node.tls.as_ref().map(|tls| tls.connector(&node.host)).transpose()?;
        let mut socket: Box<dyn Socket> =
            Box::new(net::connect_tcp(&node.host, node.port, Keepalive::default(), Input::Ordinary).await?);
        if let Some(connector) = connector {
            socket = Box::new(connector.handshake(socket).await?);
        }
        Ok(Self { wire: Wire::new(socket), heartbeat: None, last_heard: Instant::now() })
    }

    pub fn start_heartbeats(&mut self, seconds: u16, frame: &'static [u8]) {
        self.heartbeat = (seconds > 0).then(|| {
            let period = Duration::from_secs(seconds.into()) / 2;
            let mut interval = tokio::time::interval_at(tokio::time::Instant::now() + period, period);
            interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
            (interval, frame)
        });
    }

    /// Writes what is queued, and is ready when more input has come. Fails if the broker has gone silent.
    pub fn poll_input(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        let mut is_overdue = false;
        if let Some((interval, frame)) = &mut self.heartbeat {
            while interval.poll_tick(context).is_ready() {
                is_overdue = self.last_heard.elapsed() > interval.period() * 5;
                // Any other bytes serve as well, and a broker that is not reading needs no more.
                if !self.wire.has_unsent() {
                    self.wire.output.extend_from_slice(frame);
                }
            }
        }
        let received = self.wire.poll_exchange(context)?;
        if received.is_pending() && is_overdue {
            return Poll::Ready(Err(Failure::outage("the broker's heartbeats have stopped")));
        }
        ready!(received);
        self.last_heard = Instant::now();
        Poll::Ready(Ok(()))
    }
}
