//! Connects to a stream's leader, by whichever address leads there.

use std::collections::VecDeque;

use rabbitmq_stream_protocol::commands::metadata::{MetadataCommand, MetadataResponse};

use super::{
    connection::{CORRELATION, Connection},
    replies::{Asked, check},
};
use crate::{
    outbox::failure::{Failure, Result},
    rabbitmq::endpoint::Endpoint,
};

/// A load balancer that chooses at random among three nodes misses the leader this often once in 3,000 times.
const ATTEMPTS: usize = 20;

#[derive(PartialEq, Eq)]
pub struct Leader {
    host: String,
    port: u32,
    /// Nodes that all advertise their load balancer cannot be told apart.
    has_own_address: bool,
}

impl Leader {
    pub async fn find(connection: &mut Connection, stream: &str) -> Result<Self> {
        let answer: MetadataResponse = connection.call(MetadataCommand::new(CORRELATION, vec![stream.into()])).await?;
        let described =
            answer.stream_metadata.first().ok_or_else(|| Failure::outage("the broker does not describe the stream"))?;
        check(Asked::Describe(stream), &described.code)?;
        let leader = answer.brokers.iter().find(|broker| broker.reference == described.leader_reference);
        let leader = leader.ok_or_else(|| Failure::outage(format!("the stream {stream} has no leader")))?;
        let namesakes = answer.brokers.iter().filter(|other| (&other.host, other.port) == (&leader.host, leader.port));
        Ok(Self { host: leader.host.clone(), port: leader.port, has_own_address: namesakes.count() == 1 })
    }

    /// Otherwise that node may be one that forwards to the leader.
    pub fn is_on(&self, connection: &Connection) -> bool {
        self.has_own_address && connection.advertised == (self.host.clone(), self.port.to_string())
    }

    /// Swaps the connection for one to the leader, if there is a way. It tries the advertised address, and
    /// each of `nodes` again and again, in case one is a load balancer.
    pub async fn reach(&self, connection: &mut Connection, nodes: &[Endpoint], client_name: &str) {
        let advertised = Endpoint { host: self.host.clone(), port: self.port as u16, ..nodes[0].clone() };
        let mut addresses: VecDeque<_> = std::iter::once(&advertised).chain(nodes).map(|node| (node, false)).collect();
        for _ in 0..ATTEMPTS {
            if !self.has_own_address || self.is_on(connection) {
                return;
            }
            let Some((address, has_failed)) = addresses.pop_front() else { return };
            let connect_timeout = address.connect_timeout / 4;
            match Connection::open(&Endpoint { connect_timeout, ..address.clone() }, client_name).await {
                Ok(another) => {
                    let previous = std::mem::replace(connection, another);
                    tokio::time::timeout(connect_timeout, previous.close()).await.ok();
                    addresses.push_back((address, has_failed));
                }
                // One more chance, for a node that was only slow.
                Err(_) if !has_failed => addresses.push_back((address, true)),
                Err(_) => {}
            }
        }
    }
}
