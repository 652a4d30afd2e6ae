//! Connects to a stream's leader, by whichever address leads there.

use std::collections::VecDeque;

use rabbitmq_stream_protocol::commands::metadata::{MetadataCommand, MetadataResponse};

use super::connection::{CORRELATION, Connection, check};
use crate::{
    outbox::failure::{Failure, Result},
    rabbitmq::endpoint::Endpoint,
};

/// A load balancer that chooses at random among three nodes misses the leader this often once in 3,000 times.
const ATTEMPTS: usize = 20;

pub struct Reached {
    pub connection: Connection,
    /// Otherwise the node forwards to the leader.
    pub is_leader: bool,
}

/// Asks the first of `nodes` who leads. Then it tries the address that the leader advertises, and all of
/// `nodes` in turn, again and again in case one is a load balancer.
pub async fn connect(nodes: &[Endpoint], client_name: &str, stream: &str) -> Result<Reached> {
    let mut connection = Connection::open(&nodes[0], client_name).await?;
    let metadata: MetadataResponse = connection.call(MetadataCommand::new(CORRELATION, vec![stream.into()])).await?;
    let described =
        metadata.stream_metadata.first().ok_or_else(|| Failure::retry("the broker does not describe the stream"))?;
    check(&described.code)?;
    let leader = metadata.brokers.iter().find(|broker| broker.reference == described.leader_reference);
    let leader = leader.ok_or_else(|| Failure::retry(format!("the stream {stream} has no leader")))?;
    // Nodes that all advertise their load balancer cannot be told apart.
    if metadata.brokers.iter().filter(|broker| (&broker.host, broker.port) == (&leader.host, leader.port)).count() > 1 {
        return Ok(Reached { connection, is_leader: false });
    }

    let is_leader = |connection: &Connection| connection.advertised == (leader.host.clone(), leader.port.to_string());
    let advertised = Endpoint { host: leader.host.clone(), port: leader.port as u16, ..nodes[0].clone() };
    let mut addresses: VecDeque<&Endpoint> = std::iter::once(&advertised).chain(nodes).collect();
    for _ in 0..ATTEMPTS {
        let Some(address) = addresses.pop_front().filter(|_| !is_leader(&connection)) else { break };
        let connect_timeout = address.connect_timeout / 4;
        if let Ok(another) = Connection::open(&Endpoint { connect_timeout, ..address.clone() }, client_name).await {
            tokio::time::timeout(connect_timeout, std::mem::replace(&mut connection, another).close()).await.ok();
            addresses.push_back(address);
        }
    }
    Ok(Reached { is_leader: is_leader(&connection), connection })
}
