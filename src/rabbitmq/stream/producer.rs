//! The requests about a connection's one publisher, and about what the broker remembers of a producer.

use rabbitmq_stream_protocol::{
    ResponseCode,
    commands::{
        declare_publisher::DeclarePublisherCommand,
        delete_publisher::DeletePublisherCommand,
        generic::GenericResponse,
        query_publisher_sequence::{QueryPublisherRequest, QueryPublisherResponse},
    },
};

use super::{
    connection::{CORRELATION, Connection},
    replies::{Asked, check},
};
use crate::outbox::failure::Result;

pub const PUBLISHER: u8 = 0;

/// Under a producer's name the broker deduplicates.
pub async fn declare(connection: &mut Connection, producer: Option<&str>, stream: &str) -> Result<ResponseCode> {
    let request = DeclarePublisherCommand::new(CORRELATION, PUBLISHER, producer.map(String::from), stream.into());
    let answer: GenericResponse = connection.call(request).await?;
    Ok(answer.code().clone())
}

pub async fn delete(connection: &mut Connection) -> Result<()> {
    connection.call::<GenericResponse>(DeletePublisherCommand::new(CORRELATION, PUBLISHER)).await?;
    Ok(())
}

/// The highest publishing id that the stream has stored for the producer, or 0 if it has none.
pub async fn last_id(connection: &mut Connection, producer: &str, stream: &str) -> Result<u64> {
    match query_last_id(connection, producer, stream).await? {
        Ok(id) => Ok(id),
        Err(code) => check(Asked::LastPublishingId(stream), &code).map(|()| 0),
    }
}

/// The inner error is never `Ok`. A failed query reads as the id 0, which would skip the check of the last id.
pub async fn query_last_id(
    connection: &mut Connection,
    producer: &str,
    stream: &str,
) -> Result<std::result::Result<u64, ResponseCode>> {
    let answer: QueryPublisherResponse =
        connection.call(QueryPublisherRequest::new(CORRELATION, producer.into(), stream.into())).await?;
    let id = answer.from_response();
    // The crate keeps the code private, so it is found by comparison.
    let has_code = |code: &ResponseCode| answer == QueryPublisherResponse::new(CORRELATION, code.clone(), id);
    if has_code(&ResponseCode::Ok) {
        return Ok(Ok(id));
    }
    let known = [ResponseCode::AccessRefused, ResponseCode::StreamDoesNotExist];
    Ok(Err(known.into_iter().find(has_code).unwrap_or(ResponseCode::StreamNotAvailable)))
}
