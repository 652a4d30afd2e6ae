//! Where messages come from: the WAL, a list of rows, the held messages, or polling.

pub mod held;
pub mod listed;
pub mod polling;
pub mod wal;

use std::collections::VecDeque;

use futures_util::{StreamExt, stream::LocalBoxStream};
use tokio::sync::watch;

use crate::outbox::{
    delivery::{Confirmable, SourceEvent},
    failure::Result,
};

pub trait Source {
    /// The next event that is at hand.
    fn next(&mut self) -> Result<Option<SourceEvent>>;

    /// Keeps the source's connection going, and ends when there may be more events. Cancel-safe.
    async fn wait(&mut self, is_reading: bool) -> Result<()>;

    fn confirm(&mut self, position: Confirmable);

    /// Returns once the source has surely taken the position.
    async fn close(&mut self, position: Confirmable) -> Result<()>;
}

/// A source that makes its events in batches, by SQL.
pub trait Fetch {
    /// `None` at the end. `confirmed` counts the messages that are settled and recorded.
    async fn fetch(&mut self, confirmed: &mut watch::Receiver<u64>) -> Result<Option<Vec<SourceEvent>>>;
}

/// Fetches the next batch as soon as the last is handed over. A fetch that has begun is always waited on, so a
/// statement never holds its lock because the broker is slow.
pub struct Batched<'a> {
    batches: LocalBoxStream<'a, Result<Vec<SourceEvent>>>,
    at_hand: VecDeque<SourceEvent>,
    has_ended: bool,
    confirmed: watch::Sender<u64>,
}

impl<'a> Batched<'a> {
    pub fn new(fetcher: impl Fetch + 'a) -> Self {
        let (confirmed, receiver) = watch::channel(0);
        let batches = futures_util::stream::try_unfold((fetcher, receiver), |(mut fetcher, mut receiver)| async move {
            Ok(fetcher.fetch(&mut receiver).await?.map(|batch| (batch, (fetcher, receiver))))
        });
        Self { batches: batches.boxed_local(), at_hand: VecDeque::new(), has_ended: false, confirmed }
    }
}

impl Source for Batched<'_> {
    fn next(&mut self) -> Result<Option<SourceEvent>> {
        Ok(self.at_hand.pop_front())
    }

    async fn wait(&mut self, is_reading: bool) -> Result<()> {
        if is_reading && !self.at_hand.is_empty() {
            return Ok(());
        }
        if self.has_ended || !self.at_hand.is_empty() {
            return std::future::pending().await;
        }
        match self.batches.next().await.transpose()? {
            Some(batch) => self.at_hand = batch.into(),
            None => {
                self.has_ended = true;
                self.at_hand.push_back(SourceEvent::End);
            }
        }
        Ok(())
    }

    fn confirm(&mut self, position: Confirmable) {
        self.confirmed.send_replace(position.checkpoint().count);
    }

    /// What it has recorded is all the position that such a source has.
    async fn close(&mut self, _: Confirmable) -> Result<()> {
        Ok(())
    }
}
