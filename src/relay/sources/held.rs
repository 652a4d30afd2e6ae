//! The held and scheduled messages that are due, as a source.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::Fetch;
use crate::{
    outbox::{cursor::Checkpoint, delivery::SourceEvent, failure::Result},
    postgres::state::held::Held,
};

pub const POLL: Duration = Duration::from_millis(250);
/// The source ends when nothing has been due for this long, and its connection to the broker is closed.
const IDLE: Duration = Duration::from_secs(10);
/// The rest after a batch of nothing but repeated attempts, which then take little from the traffic that flows.
const REST: Duration = Duration::from_millis(500);
/// The next batch is fetched while the last is under way, and no further ahead.
const BATCHES_AHEAD: usize = 2;

pub struct Due<'a> {
    held: Held<'a>,
    /// Once it is cancelled, each message gets at most one more attempt, and then the source ends.
    finish: &'a CancellationToken,
    cutoff: Option<String>,
    /// The batches that are not recorded yet, each with the count of messages at its end.
    taken: VecDeque<(u64, Vec<i64>)>,
    count: u64,
    rest_until: Instant,
}

impl<'a> Due<'a> {
    pub fn new(held: Held<'a>, finish: &'a CancellationToken) -> Self {
        Self { held, finish, cutoff: None, taken: VecDeque::new(), count: 0, rest_until: Instant::now() }
    }
}

impl Fetch for Due<'_> {
    async fn fetch(&mut self, confirmed: &mut watch::Receiver<u64>) -> Result<Option<Vec<SourceEvent>>> {
        let idle_since = Instant::now();
        tokio::time::sleep_until(self.rest_until.into()).await;
        let due = loop {
            let recorded = *confirmed.borrow_and_update();
            self.taken.retain(|(count, _)| *count > recorded);
            if self.finish.is_cancelled() && self.cutoff.is_none() {
                self.cutoff = Some(self.held.sql.value("SELECT now()::text", &[]).await?);
            }
            if self.taken.len() < BATCHES_AHEAD {
                let taken = self.taken.iter().flat_map(|(_, seqs)| seqs).copied().collect();
                let due = self.held.due(&taken, self.cutoff.as_deref()).await?;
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
        self.taken.push_back((self.count, due.iter().map(|(_, retry)| retry.seq).collect()));
        // As one transaction, so that a stop does not come between a message and those that it is held with.
        let mut events = vec![SourceEvent::Begin];
        events.extend(due.into_iter().map(|(message, retry)| SourceEvent::Retry(message, retry)));
        events.push(SourceEvent::Commit(Checkpoint::after(self.count)));
        Ok(Some(events))
    }
}
