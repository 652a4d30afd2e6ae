//! Publishes to a stream or a super stream, with one connection for each partition.

mod connection;
mod envelope;
mod leader;
mod probe;
mod producer;
mod replies;
mod topology;

use std::{
    collections::VecDeque,
    task::{Context, Poll},
};

use bytes::BufMut;
use rabbitmq_stream_protocol::ResponseKind;

pub use self::probe::{Destination, PublisherProbe, StreamProbe};
use self::{
    connection::Connection,
    leader::Leader,
    producer::PUBLISHER,
    replies::{Asked, check},
};
use super::{Event, endpoint::Endpoint};
use crate::{
    net::wire::sized,
    outbox::{
        cursor::Ticket,
        definition::StreamTarget,
        failure::{Failure, Result},
        message::Message,
        publishing_id::{self, Hole},
        refusal::{Reason, Refusal},
        stable_hash,
    },
};

/// A Publish frame up to its first message: length, key, version, publisher and count.
const FRAME_HEAD: [u8; 13] = [0, 0, 0, 0, 0, 2, 0, 1, PUBLISHER, 0, 0, 0, 0];

pub struct StreamPublisher {
    /// In the super stream's order, which decides where a key goes. Never empty.
    partitions: Vec<Partition>,
    /// The name under which the broker deduplicates, if it is to.
    producer: Option<String>,
    /// The highest id that any partition has stored for the producer.
    pub last_id: u64,
    /// An earlier connection lost a message whose id is at or below a stored one, so a retry would be discarded.
    pub has_hole: bool,
}

struct Partition {
    stream: String,
    connection: Connection,
    /// The unconfirmed messages, by rising id.
    pending: VecDeque<(u64, Ticket)>,
    /// Where in the output the frame that can still grow starts, and how many messages it has.
    open_frame: Option<(usize, u32)>,
    /// What the broker had for the producer when this connection was made.
    last_stored: u64,
    last_sent: u64,
    /// The highest confirmed id. A pending one below it was passed over.
    last_confirmed: u64,
    /// The lowest id of the batch that failed, after which the connection is not used again.
    first_failed: Option<u64>,
}

impl StreamPublisher {
    /// Connects to the first of `nodes`. The others are further ways to the leaders.
    pub async fn connect(
        nodes: &[Endpoint],
        client_name: &str,
        target: &StreamTarget,
        producer: Option<&str>,
        holes: &[Hole],
    ) -> Result<Self> {
        let mut control = Connection::open(&nodes[0], client_name).await?;
        let streams = topology::find_or_create(&mut control, target).await?;
        tokio::time::timeout(nodes[0].connect_timeout / 4, control.close()).await.ok();
        // With other partitions a message belongs elsewhere, where the last id says nothing about it.
        let producer = producer.map(|name| format!("{name}.{:08x}", stable_hash(streams.join("\0").as_bytes()) as u32));
        // Together, or the first would miss its heartbeats while the last of many is still connecting.
        let opening =
            streams.into_iter().map(|stream| Partition::open(nodes, client_name, stream, producer.as_deref()));
        let partitions = futures_util::future::try_join_all(opening).await?;
        let last_id = partitions.iter().map(|partition| partition.last_stored).max().unwrap_or_default();
        let is_passed = |hole: &Hole| {
            partitions.iter().any(|partition| partition.stream == hole.stream && hole.id <= partition.last_stored)
        };
        let has_hole = holes.iter().any(|hole| Some(&hole.producer) == producer.as_ref() && is_passed(hole));
        Ok(Self { partitions, producer, last_id, has_hole })
    }

    pub fn send(&mut self, ticket: Ticket, message: &Message) -> std::result::Result<(), Refusal> {
        let index = topology::partition_of(message.aggregate_id.as_ref().unwrap_or(&message.id), self.partitions.len());
        let partition = &mut self.partitions[index];
        let id = if self.producer.is_some() { publishing_id::of(message) } else { partition.last_sent + 1 };
        partition.append(id, message)?;
        partition.last_sent = id;
        partition.pending.push_back((id, ticket));
        Ok(())
    }

    /// Whatever was queued since the last call leaves as one batch, so no timer is involved.
    pub fn poll_events(&mut self, context: &mut Context<'_>, events: &mut Vec<Event>) -> Poll<Result<()>> {
        for partition in &mut self.partitions {
            partition.open_frame = None;
            while let Poll::Ready(response) = partition.connection.poll_response(context)? {
                partition.handle(response.kind(), events)?;
            }
        }
        if events.is_empty() { Poll::Pending } else { Poll::Ready(Ok(())) }
    }

    /// `None` if this connection has nothing to add to what was known before it.
    pub fn holes(&self) -> Option<Vec<Hole>> {
        let producer = self.producer.as_ref().filter(|_| !self.has_hole)?;
        let holes = self.partitions.iter().filter_map(|partition| {
            let passed_over = partition.pending.front().map(|(id, _)| *id).filter(|id| *id < partition.last_confirmed);
            Some(Hole {
                producer: producer.clone(),
                stream: partition.stream.clone(),
                id: passed_over.or(partition.first_failed)?,
            })
        });
        Some(holes.collect())
    }

    pub async fn close(self) {
        futures_util::future::join_all(self.partitions.into_iter().map(|partition| partition.connection.close())).await;
    }
}

impl Partition {
    async fn open(nodes: &[Endpoint], client_name: &str, stream: String, producer: Option<&str>) -> Result<Self> {
        let mut connection = Connection::open(&nodes[0], client_name).await?;
        let leader = Leader::find(&mut connection, &stream).await?;
        leader.reach(&mut connection, nodes, client_name).await;
        // A node that forwards can drop messages and pass on later ones, when its link to the leader breaks
        // for a moment. Under a producer's name the dropped ones would then be discarded as duplicates.
        let name = producer.filter(|_| leader.is_on(&connection));
        let code = producer::declare(&mut connection, name, &stream).await?;
        check(Asked::DeclarePublisher(&stream), &code)?;
        // From here on the broker reports a move itself.
        if Leader::find(&mut connection, &stream).await? != leader {
            return Err(Failure::outage(format!("the leader of {stream} has just moved")));
        }
        if name != producer {
            tracing::warn!(
                "the leader of {stream} is out of reach, so a crash or a lost connection can repeat messages. \
                 Fix: list every node in --stream-url, or give each its own stream.advertised_host"
            );
        }
        let last_stored = match producer {
            Some(name) => producer::last_id(&mut connection, name, &stream).await?,
            None => 0,
        };
        Ok(Self {
            stream,
            connection,
            pending: VecDeque::new(),
            open_frame: None,
            last_stored,
            last_sent: 0,
            last_confirmed: 0,
            first_failed: None,
        })
    }

    fn append(&mut self, id: u64, message: &Message) -> std::result::Result<(), Refusal> {
        let frame_max = self.connection.frame_max;
        let output = &mut self.connection.transport.wire.output;
        let before = output.len();
        if self.open_frame.is_none() {
            output.put_slice(&FRAME_HEAD);
        }
        let (mut start, mut count) = self.open_frame.unwrap_or((before, 0));
        let entry = output.len();
        output.put_u64(id);
        sized(output, |output| envelope::write(output, message));
        let size = FRAME_HEAD.len() + output.len() - entry;
        if size > frame_max {
            output.truncate(before);
            return Err(Refusal::new(
                Reason::TooLarge,
                format!("it takes {size} bytes, and the broker's stream.frame_max is {frame_max}"),
            ));
        }
        // It does not fit into the open frame, so it moves up to make room for the head of a new one.
        if output.len() - start > frame_max {
            output.put_slice(&FRAME_HEAD);
            output[entry..].rotate_right(FRAME_HEAD.len());
            start = entry;
            count = 0;
        }
        let length = (output.len() - start - 4) as u32;
        output[start..start + 4].copy_from_slice(&length.to_be_bytes());
        output[start + 9..start + 13].copy_from_slice(&(count + 1).to_be_bytes());
        self.open_frame = Some((start, count + 1));
        Ok(())
    }

    fn handle(&mut self, response: ResponseKind, events: &mut Vec<Event>) -> Result<()> {
        match response {
            ResponseKind::PublishConfirm(confirm) => {
                for id in confirm.publishing_ids {
                    let index = self.pending.partition_point(|(pending, _)| *pending < id);
                    if self.pending.get(index).is_some_and(|(pending, _)| *pending == id)
                        && let Some((_, ticket)) = self.pending.remove(index)
                    {
                        events.push(Event::Acked(ticket));
                        self.last_confirmed = self.last_confirmed.max(id);
                    }
                }
                Ok(())
            }
            // No code here is about the message itself, and nothing may be sent behind a failed one.
            ResponseKind::PublishError(failed) => {
                self.first_failed = failed.publishing_errors.iter().map(|error| error.publishing_id).min();
                let code = failed.publishing_errors.first().map(|error| &error.error_code);
                Err(Failure::outage(format!("a batch for {} failed: {code:?}", self.stream)))
            }
            _ => Ok(()),
        }
    }
}
