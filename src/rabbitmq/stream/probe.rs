//! Questions that `doctor` puts to the stream port. None of them changes anything.
//!
//! The broker checks a permission before it looks for the stream or at the arguments. So a request that is bound
//! to fail still shows, by its code, whether the real one would be allowed.

use std::collections::HashMap;

use rabbitmq_stream_protocol::{
    ResponseCode,
    commands::{create_stream::CreateStreamCommand, generic::GenericResponse},
};

use super::{
    connection::{CORRELATION, Connection},
    leader::Leader,
    producer,
    replies::{Asked, check},
    topology::{self, Found},
};
use crate::{
    outbox::{
        definition::StreamTarget,
        failure::{Failure, Result},
    },
    rabbitmq::endpoint::Endpoint,
};

/// The broker creates nothing under a name with this prefix.
const RESERVED_PREFIX: &str = "amq.";

pub struct StreamProbe {
    connection: Connection,
}

/// What the relay would publish to.
pub enum Destination {
    /// The stream itself, or a super stream's partitions.
    Existing(Vec<String>),
    /// The streams that the relay would create. The stream port does not show whether a queue has such a name.
    Missing(Vec<String>),
}

/// How the broker would take a publisher.
pub enum PublisherProbe {
    Accepted,
    /// The broker looks no further, so nothing is known of the permission.
    Blocked(Failure),
}

impl StreamProbe {
    pub async fn connect(node: &Endpoint, client_name: &str) -> Result<Self> {
        Ok(Self { connection: Connection::open(node, client_name).await? })
    }

    pub fn server_version(&self) -> &str {
        &self.connection.server_version
    }

    /// Fails if the relay could neither use nor create what the target names.
    pub async fn destination(&mut self, target: &StreamTarget) -> Result<Destination> {
        let name = &target.name;
        let has_exchange = match topology::find(&mut self.connection, target).await? {
            Found::Streams(streams) => {
                for stream in &streams {
                    Leader::find(&mut self.connection, stream).await.map_err(|failure| failure.during(stream))?;
                }
                return Ok(Destination::Existing(streams));
            }
            Found::Exchange => true,
            Found::Nothing => false,
        };
        let unusable = |why: &str| Err(Failure::operator(format!("{name} {why}"), "choose another --stream"));
        if name.starts_with(RESERVED_PREFIX) {
            return unusable("starts with amq., which the broker reserves");
        }
        let streams = match target.partitions {
            None => vec![name.clone()],
            Some(_) if has_exchange => return unusable("is the name of an exchange that is no super stream"),
            Some(count) => {
                topology::check_super_stream_support(&self.connection, name, count)?;
                self.check_configure(name).await?;
                topology::numbered_partitions(name, count.into())
            }
        };
        for stream in &streams {
            self.check_configure(stream).await?;
        }
        Ok(Destination::Missing(streams))
    }

    /// Fails if the user may not write to the stream, which need not exist.
    pub async fn probe_publisher(&mut self, stream: &str) -> Result<PublisherProbe> {
        let code = producer::declare(&mut self.connection, None, stream).await?;
        match check(Asked::DeclarePublisher(stream), &code) {
            Ok(()) => producer::delete(&mut self.connection).await?,
            Err(_) if code == ResponseCode::StreamDoesNotExist => {}
            Err(alarm) if code == ResponseCode::PreconditionFailed => return Ok(PublisherProbe::Blocked(alarm)),
            Err(failure) => return Err(failure),
        }
        Ok(PublisherProbe::Accepted)
    }

    /// Fails if the user may not read the stream, which need not exist.
    pub async fn check_read(&mut self, stream: &str) -> Result<()> {
        match producer::query_last_id(&mut self.connection, "outbox-cdc.doctor", stream).await? {
            Ok(_) | Err(ResponseCode::StreamDoesNotExist) => Ok(()),
            Err(code) => check(Asked::LastPublishingId(stream), &code),
        }
    }

    pub async fn close(self) {
        self.connection.close().await;
    }

    /// Asks for a stream on no nodes at all, which the broker rejects if it does not refuse access first.
    async fn check_configure(&mut self, stream: &str) -> Result<()> {
        let invalid = HashMap::from([("initial-cluster-size".into(), "0".into())]);
        let answer: GenericResponse =
            self.connection.call(CreateStreamCommand::new(CORRELATION, stream.into(), invalid)).await?;
        match answer.code() {
            ResponseCode::PreconditionFailed => Ok(()),
            code => check(Asked::Create(stream), code),
        }
    }
}
