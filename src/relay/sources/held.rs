//! The held and scheduled messages that are due, as a source.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::Fetch;
use crate::{
    outbox::{
        cursor::Checkpoint,
        delivery::{Retry, SourceEvent},
        failure::Result,
        message::Message,
    },
    postgres::state::held::{Bookmark, Held},
};

pub const POLL: Duration = Duration::from_millis(250);
/// The source ends when nothing has been due for this long, and its connection to the broker is closed.
const IDLE: Duration = Duration::from_secs(10);
/// The rest after a batch of nothing but repeated attempts, which then take little from the traffic that flows.
const REST: Duration = Duration::from_millis(500);
/// One batch is fetched while one is with the broker and one is being recorded.
const BATCHES_AHEAD: usize = 3;
/// One very large message is a batch, and three of those would take too much memory.
const BYTES_AHEAD: usize = 8 << 20;
/// A message that has come to wait before the bookmark is passed over for no longer than this.
const BOOKMARK_LIFE: Duration = Duration::from_secs(1);

/// A batch that is not recorded yet.
struct Taken {
    /// The count of messages at its end.
    count: u64,
    seqs: Vec<i64>,
    bytes: usize,
}

pub struct Due<'a> {
    held: Held<'a>,
    /// Once it is cancelled, each message gets at most one more attempt, and then the source ends.
    finish: &'a CancellationToken,
    cutoff: Option<String>,
    taken: VecDeque<Taken>,
    count: u64,
    rest_until: Instant,
    bookmark: Option<Bookmark>,
    searched_from_start_at: Instant,
}

impl<'a> Due<'a> {
    pub fn new(held: Held<'a>, finish: &'a CancellationToken) -> Self {
        let now = Instant::now();
        Self {
            held,
            finish,
            cutoff: None,
            taken: VecDeque::new(),
            count: 0,
            rest_until: now,
            bookmark: None,
            searched_from_start_at: now,
        }
    }

    /// Empty only if nothing at all is due that is not taken.
    async fn search(&mut self) -> Result<Vec<(Message, Retry)>> {
        let taken = self.taken.iter().flat_map(|batch| &batch.seqs).copied().collect();
        if self.bookmark.is_some() && self.searched_from_start_at.elapsed() < BOOKMARK_LIFE {
            let due = self.held.due(&taken, self.cutoff.as_deref(), &mut self.bookmark).await?;
            if !due.is_empty() {
                return Ok(due);
            }
        }
        self.bookmark = None;
        self.searched_from_start_at = Instant::now();
        self.held.due(&taken, self.cutoff.as_deref(), &mut self.bookmark).await
    }
}

impl Fetch for Due<'_> {
    async fn fetch(&mut self, confirmed: &mut watch::Receiver<u64>) -> Result<Option<Vec<SourceEvent>>> {
        let idle_since = Instant::now();
        tokio::time::sleep_until(self.rest_until.into()).await;
        let due = loop {
            let recorded = *confirmed.borrow_and_update();
            self.taken.retain(|batch| batch.count > recorded);
            if self.finish.is_cancelled() && self.cutoff.is_none() {
                self.cutoff = Some(self.held.sql.value("SELECT now()::text", &[]).await?);
            }
            let bytes: usize = self.taken.iter().map(|batch| batch.bytes).sum();
            if self.taken.len() < BATCHES_AHEAD && bytes < BYTES_AHEAD {
                let due = self.search().await?;
                if !due.is_empty() {
                    break due;
                }
            }
            if self.taken.is_empty() && (self.cutoff.is_some() || idle_since.elapsed() > IDLE) {
                return Ok(None);
            }
            // What is recorded may let the next messages of an aggregate take their turn.
            tokio::time::timeout(POLL, confirmed.changed()).await.ok();
        };
        if due.iter().all(|(_, retry)| retry.attempts > 0) {
            self.rest_until = Instant::now() + REST;
        }
        self.count += due.len() as u64;
        self.taken.push_back(Taken {
            count: self.count,
            seqs: due.iter().map(|(_, retry)| retry.seq).collect(),
            bytes: due.iter().map(|(message, _)| message.body.len()).sum(),
        });
        // As one transaction, so that a stop does not come between a message and those that it is held with.
        let mut events = vec![SourceEvent::Begin];
        events.extend(due.into_iter().map(|(message, retry)| SourceEvent::Retry(message.into(), retry)));
        events.push(SourceEvent::Commit(Checkpoint::after(self.count)));
        Ok(Some(events))
    }
}
