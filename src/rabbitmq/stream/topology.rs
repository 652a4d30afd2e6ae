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
        superstream_route::{SuperStreamRouteRequest, SuperStreamRouteResponse},
    },
};

use super::{
    connection::{CORRELATION, Connection},
    replies::{Asked, check},
};
use crate::{
    outbox::{
        definition::StreamTarget,
        failure::{Failure, Result},
    },
    rabbitmq::endpoint::is_older,
};

/// The seed with which RabbitMQ's Java, Rust and JavaScript clients hash a routing key.
const ROUTING_SEED: u32 = 104_729;
/// The first release in which a client can create a super stream.
const CREATES_SUPER_STREAMS: [u32; 2] = [3, 13];
/// No super stream has a partition for this key.
const STRAY_KEY: &str = "outbox-cdc.no-such-partition";

/// What goes by a name.
pub enum Found {
    /// The stream itself, or a super stream's partitions in their order. Never empty.
    Streams(Vec<String>),
    /// An exchange with no stream bound to it.
    Exchange,
    Nothing,
}

/// The partition that those clients choose for a key.
pub fn partition_of(key: &str, partitions: usize) -> usize {
    if partitions == 1 {
        return 0;
    }
    murmur3::murmur3_32(&mut key.as_bytes(), ROUTING_SEED).unwrap_or_default() as usize % partitions
}

/// The names that RabbitMQ's own tools give to so many partitions.
pub fn numbered_partitions(name: &str, count: usize) -> Vec<String> {
    (0..count).map(|index| format!("{name}-{index}")).collect()
}

/// Fails if what it finds is not what the target describes.
pub async fn find(connection: &mut Connection, target: &StreamTarget) -> Result<Found> {
    let name = &target.name;
    if is_stream(connection, name).await? {
        let streams = vec![name.clone()];
        check_count(target, &streams)?;
        return Ok(Found::Streams(streams));
    }
    let answer: SuperStreamPartitionsResponse =
        connection.call(SuperStreamPartitionsRequest::new(CORRELATION, name.clone())).await?;
    // The crate keeps the code private.
    if answer == SuperStreamPartitionsResponse::new(CORRELATION, Vec::new(), ResponseCode::AccessRefused) {
        check(Asked::Describe(&format!("{name} or one of its partitions")), &ResponseCode::AccessRefused)?;
    }
    if answer.streams.is_empty() {
        return Ok(if answer.is_ok() { Found::Exchange } else { Found::Nothing });
    }
    let streams = answer.streams;
    let is_count_given = target.partitions.is_some_and(|count| usize::from(count) == streams.len());
    if !is_count_given && !is_super_stream(connection, name, &streams).await? {
        return Err(Failure::operator(
            format!(
                "{name} is an exchange that is bound to {}, and does not look like a super stream",
                streams.join(", ")
            ),
            format!(
                "give --stream the name of a stream, or publish to the exchange with --exchange. \
                 If it is a super stream after all, pass --partitions {}",
                streams.len()
            ),
        ));
    }
    check_count(target, &streams)?;
    Ok(Found::Streams(streams))
}

pub async fn find_or_create(connection: &mut Connection, target: &StreamTarget) -> Result<Vec<String>> {
    if let Found::Streams(streams) = find(connection, target).await? {
        return Ok(streams);
    }
    create(connection, target).await?;
    match find(connection, target).await? {
        Found::Streams(streams) => Ok(streams),
        // Another client may be halfway through creating it.
        Found::Exchange | Found::Nothing => Err(Failure::outage(format!(
            "the stream {} is not there yet, or an exchange or another kind of queue has a name that it needs",
            target.name
        ))
        .with_remedy("if this lasts, choose another --stream")),
    }
}

/// Fails on a broker that leaves the creation of super streams to an operator.
pub fn check_super_stream_support(connection: &Connection, name: &str, count: u16) -> Result<()> {
    if is_older(&connection.server_version, CREATES_SUPER_STREAMS) {
        let remedy = format!("create it with `rabbitmq-streams add_super_stream {name} --partitions {count}`");
        return Err(Failure::operator("a client can create a super stream only from RabbitMQ 3.13", remedy));
    }
    Ok(())
}

/// A stream that is unavailable for now counts too.
async fn is_stream(connection: &mut Connection, name: &str) -> Result<bool> {
    let metadata: MetadataResponse = connection.call(MetadataCommand::new(CORRELATION, vec![name.into()])).await?;
    match metadata.stream_metadata.first().map(|stream| &stream.code) {
        None | Some(ResponseCode::StreamDoesNotExist) => Ok(false),
        Some(ResponseCode::StreamNotAvailable) => Ok(true),
        Some(code) => check(Asked::Describe(name), code).map(|()| true),
    }
}

/// The broker lists the streams that are bound to any exchange as its partitions, and the protocol does not show
/// an exchange's type. A super stream is known by its shape: each key leads to the one stream `NAME-KEY`.
async fn is_super_stream(connection: &mut Connection, name: &str, streams: &[String]) -> Result<bool> {
    if streams == numbered_partitions(name, streams.len()) {
        return Ok(true);
    }
    let prefix = format!("{name}-");
    let Some(keys) = streams.iter().map(|stream| stream.strip_prefix(&prefix)).collect::<Option<Vec<_>>>() else {
        return Ok(false);
    };
    // Older brokers route a message that has no content, which a headers exchange cannot take. The names must do.
    if is_older(&connection.server_version, [3, 13]) {
        return Ok(streams.len() > 1);
    }
    for (key, stream) in keys.into_iter().zip(streams) {
        if route(connection, name, key).await? != [stream.as_str()] {
            return Ok(false);
        }
    }
    Ok(route(connection, name, STRAY_KEY).await?.is_empty())
}

async fn route(connection: &mut Connection, name: &str, key: &str) -> Result<Vec<String>> {
    let answer: SuperStreamRouteResponse =
        connection.call(SuperStreamRouteRequest::new(CORRELATION, key.into(), name.into())).await?;
    if answer == SuperStreamRouteResponse::new(CORRELATION, Vec::new(), ResponseCode::AccessRefused) {
        check(Asked::Route(name), &ResponseCode::AccessRefused)?;
    }
    Ok(answer.streams)
}

fn check_count(target: &StreamTarget, streams: &[String]) -> Result<()> {
    let name = &target.name;
    let remedy = "leave out --partitions, or correct it";
    match target.partitions.map(usize::from) {
        // Another client may be halfway through creating it.
        Some(wanted) if streams != [name.as_str()] && streams.len() < wanted => {
            let cause =
                format!("the super stream {name} has {} partitions, and --partitions is {wanted}", streams.len());
            Err(Failure::outage(cause).with_remedy(remedy))
        }
        Some(wanted) if streams.len() != wanted => {
            Err(Failure::operator(format!("{name} exists, and not with {wanted} partitions"), remedy))
        }
        _ => Ok(()),
    }
}

async fn create(connection: &mut Connection, target: &StreamTarget) -> Result<()> {
    let name = &target.name;
    let answer: GenericResponse = match target.partitions {
        None => connection.call(CreateStreamCommand::new(CORRELATION, name.clone(), HashMap::new())).await?,
        Some(count) => {
            check_super_stream_support(connection, name, count)?;
            let partitions = numbered_partitions(name, count.into());
            let keys = (0..count).map(|index| index.to_string()).collect();
            connection
                .call(CreateSuperStreamCommand::new(CORRELATION, name.clone(), partitions, keys, HashMap::new()))
                .await?
        }
    };
    match answer.code() {
        ResponseCode::StreamAlreadyExists => Ok(()),
        code if target.partitions.is_some() => check(Asked::CreateSuperStream(name), code),
        code => check(Asked::Create(name), code),
    }
}
