//! Finds a stream's partitions, creating the stream if it is missing.

use std::collections::HashMap;

use rabbitmq_stream_protocol::{
    ResponseCode,
    commands::{
        create_stream::CreateStreamCommand,
        create_super_stream::CreateSuperStreamCommand,
        generic::GenericResponse,
        metadata::{MetadataCommand, MetadataResponse},
        superstream_partitions::{SuperStreamPartitionsRequest, SuperStreamPartitionsResponse},
    },
};

use super::connection::{CORRELATION, Connection, check};
use crate::{
    outbox::{
        definition::StreamTarget,
        failure::{Failure, Result},
    },
    rabbitmq::endpoint::is_older,
};

/// The seed with which RabbitMQ's Java, Rust and JavaScript clients hash a routing key.
const ROUTING_SEED: u32 = 104_729;

/// The partition that those clients choose for a key.
pub fn partition_of(key: &str, partitions: usize) -> usize {
    if partitions == 1 {
        return 0;
    }
    murmur3::murmur3_32(&mut key.as_bytes(), ROUTING_SEED).unwrap_or_default() as usize % partitions
}

/// The streams behind the name: itself, a super stream's partitions, or none.
pub async fn find(connection: &mut Connection, name: &str) -> Result<Vec<String>> {
    let metadata: MetadataResponse = connection.call(MetadataCommand::new(CORRELATION, vec![name.into()])).await?;
    if metadata.stream_metadata.iter().any(|stream| stream.code != ResponseCode::StreamDoesNotExist) {
        return Ok(vec![name.into()]);
    }
    let request = SuperStreamPartitionsRequest::new(CORRELATION, name.into());
    Ok(connection.call::<SuperStreamPartitionsResponse>(request).await?.streams)
}

pub async fn find_or_create(connection: &mut Connection, target: &StreamTarget) -> Result<Vec<String>> {
    let name = &target.name;
    let mut streams = find(connection, name).await?;
    if streams.is_empty() {
        create(connection, target)
            .await
            .map_err(|failure| failure.during(format!("cannot create the stream {name}")))?;
        streams = find(connection, name).await?;
    }
    check_partitions(target, &streams).map(|()| streams)
}

pub fn check_partitions(target: &StreamTarget, streams: &[String]) -> Result<()> {
    let name = &target.name;
    match target.partitions {
        _ if streams.is_empty() => {
            Err(Failure::outage(format!("the stream {name} is not there yet, or another kind of queue has its name")))
        }
        // Another client may be halfway through creating it.
        Some(wanted) if streams != [name.clone()] && streams.len() < wanted.into() => Err(Failure::outage(format!(
            "the super stream {name} has {} partitions, and --partitions is {wanted}",
            streams.len()
        ))),
        Some(wanted) if streams.len() != usize::from(wanted) => Err(Failure::operator(
            format!("{name} exists, and not with {wanted} partitions"),
            "leave out --partitions, or correct it",
        )),
        _ => Ok(()),
    }
}

async fn create(connection: &mut Connection, target: &StreamTarget) -> Result<()> {
    let name = target.name.clone();
    let answer: GenericResponse = match target.partitions {
        None => connection.call(CreateStreamCommand::new(CORRELATION, name, HashMap::new())).await?,
        Some(count) => {
            if is_older(&connection.server_version, [3, 13]) {
                let remedy = format!("create it with `rabbitmq-streams add_super_stream {name} --partitions {count}`");
                return Err(Failure::operator("a client can create a super stream only from RabbitMQ 3.13", remedy));
            }
            let (partitions, keys) = (0..count).map(|index| (format!("{name}-{index}"), index.to_string())).unzip();
            connection.call(CreateSuperStreamCommand::new(CORRELATION, name, partitions, keys, HashMap::new())).await?
        }
    };
    if *answer.code() == ResponseCode::StreamAlreadyExists { Ok(()) } else { check(answer.code()) }
}
