//! Sends listed rows again, beside whatever relay is running.

use std::num::NonZeroU32;

use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{
    driver::Pipeline,
    link::Link,
    progress::Progress,
    reporter::{Reporter, Subject},
    sources::{
        Batched,
        listed::{Listed, Rows},
    },
    store::{self, Position, Store},
};
use crate::{
    outbox::{
        cursor::Checkpoint,
        delivery::Rules,
        failure::{Failure, Result},
    },
    postgres::{name::SlotName, outbox::Outbox, server::Server},
    rabbitmq::Broker,
};

pub struct Replay<'a> {
    link: Link<'a>,
    to_stream: bool,
}

pub struct Request<'a> {
    pub server: &'a Server,
    pub slot: &'a SlotName,
    pub outbox: &'a Outbox,
    /// The name of the stored list of rows.
    pub list: &'a str,
    /// The value of the header `outbox_replay`.
    pub mark: &'a str,
    pub queue: Option<&'a str>,
    pub rate: Option<NonZeroU32>,
    /// Hears of each message that the broker has taken.
    pub sent: &'a dyn Fn(),
}

impl<'a> Replay<'a> {
    /// Fails at once if the broker is away, since a person is waiting.
    pub async fn connect(broker: &'a Broker) -> Result<Self> {
        let mut link = Link::new(broker);
        link.try_connect(None).await.map_err(Failure::or_check_server)?;
        Ok(Self { link, to_stream: broker.is_stream() })
    }

    pub async fn run(mut self, request: Request<'_>) -> Result<()> {
        let Request { server, slot, outbox, list, mark, queue, rate, sent } = request;
        let (progress, holds_stored, reader) = (Progress::default(), Notify::new(), server.sql().await?);
        let mut source = Batched::new(Listed::new(Rows::new(&reader, outbox, list, 0, Some(mark.into())), queue, rate));
        let mut rules = Rules::standard(self.to_stream);
        if queue.is_none() {
            rules.allow_unroutable.clone_from(&outbox.definition.allow_unroutable);
        }
        let settings = store::Settings {
            server,
            slot,
            outbox,
            progress: &progress,
            position: Position::None,
            max_attempts: u32::MAX,
            marks_rows: false,
            writes_receipts: queue.is_none(),
            holds_stored: &holds_stored,
        };
        let reporter = Reporter::new(&progress, Subject::Replay { to_queue: queue.is_some(), sent });
        let pipeline =
            Pipeline { source: &mut source, link: &mut self.link, reporter, rules, start: Checkpoint::default() };
        pipeline.run(Store::new(settings, None, None), &CancellationToken::new()).await?;
        self.link.close().await;
        Ok(())
    }
}
