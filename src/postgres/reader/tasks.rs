//! The work that reading waits for: questions to the catalogs, and turning streaming off and on.

use std::time::{Duration, Instant};

use super::{Event, Reader};
use crate::{
    outbox::{failure::Result, lsn::Lsn},
    postgres::{
        decoding,
        relations::{self, Kinship, Relation},
        replication::Replication,
        sql::Sql,
        streamed::{Committed, Streamed, Unkeepable},
    },
};

/// How often a reader that has turned streaming off asks whether to turn it on again.
const STREAMING_CHECK_INTERVAL: Duration = Duration::from_secs(3);

/// What a task found or made.
pub enum Outcome {
    Relation(Relation, Kinship),
    /// The transaction, unless some of its changes may have been rolled back.
    Checked(Option<Committed>),
    MayStream(bool),
    Restarted(Replication),
}

/// Streaming is off until the slot no longer needs the WAL at `until`. Postgres decodes all that it needs at every
/// start, so an earlier switch would spill the same large transaction once more.
pub struct Fallback {
    until: Lsn,
    checked_at: Instant,
}

impl<'a> Reader<'a> {
    pub(super) fn describe(&mut self, relation: Relation) {
        let Some(relation) = self.relations.describe(relation) else { return };
        let (server, outbox) = (self.server, self.outbox);
        self.start_task(async move |sql| {
            let kinship = relations::look_up(server, sql, outbox, &relation).await?;
            Ok(Outcome::Relation(relation, kinship))
        });
    }

    /// Postgres does not report the rollback of a savepoint whose changes it had spilled before it streamed them.
    pub(super) fn check_savepoints(&mut self, committed: Committed) -> Option<Event> {
        if committed.changes.as_slice().is_empty() {
            return Some(Event::Reached { checkpoint: self.reach(committed.end), wants_reply: false });
        }
        if committed.subxids.is_empty() {
            return Some(self.release(committed));
        }
        self.start_task(async move |sql| {
            let is_intact = decoding::none_rolled_back(sql, &committed.subxids).await?;
            Ok(Outcome::Checked(is_intact.then_some(committed)))
        });
        None
    }

    fn release(&mut self, committed: Committed) -> Event {
        let event = self.begin(committed.commit, committed.unix_micros);
        self.committed = Some(committed);
        event
    }

    pub(super) fn fall_back(&mut self, reason: Unkeepable) {
        tracing::info!("reading the slot with streaming off for a while, because a large transaction {reason}");
        self.fallback = Some(Fallback { until: self.latest_record, checked_at: Instant::now() });
        self.restart(false);
    }

    pub(super) fn check_fallback(&mut self) {
        let Some(fallback) = &mut self.fallback else { return };
        if self.task.is_some() || self.transaction.is_some() || fallback.checked_at.elapsed() < STREAMING_CHECK_INTERVAL
        {
            return;
        }
        fallback.checked_at = Instant::now();
        let (decoding, until) = (self.decoding.clone(), fallback.until);
        self.start_task(async move |sql| Ok(Outcome::MayStream(decoding.restarts_after(sql, until).await?)));
    }

    fn restart(&mut self, is_streaming: bool) {
        debug_assert!(self.transaction.is_none(), "its messages would be numbered twice");
        self.streamed = Streamed::default();
        self.decoding.is_streaming = is_streaming;
        let (server, decoding, from) = (self.server, self.decoding.clone(), self.passed);
        let old = self.replication.take();
        self.start_task(async move |sql| Ok(Outcome::Restarted(decoding.restart(server, sql, old, from).await?)));
    }

    fn start_task(&mut self, work: impl AsyncFnOnce(&Sql) -> Result<Outcome> + 'a) {
        let (server, sql) = (self.server, self.sql.take());
        self.task = Some(Box::pin(async move {
            let sql = match sql {
                Some(sql) => sql,
                None => server.sql().await?,
            };
            let outcome = work(&sql).await?;
            Ok((sql, outcome))
        }));
    }

    pub(super) async fn finish_task(&mut self) -> Result<()> {
        let Some(task) = &mut self.task else { return std::future::pending().await };
        let result = task.await;
        self.task = None;
        let (sql, outcome) = result?;
        self.sql = Some(sql);
        match outcome {
            Outcome::Relation(relation, kinship) => {
                if matches!(kinship, Kinship::Matched { is_ready_to_join: true, .. }) {
                    self.pending = Some(Event::NewTable);
                }
                self.relations.resolve(relation, kinship);
            }
            Outcome::Checked(Some(committed)) => self.pending = Some(self.release(committed)),
            Outcome::Checked(None) => self.fall_back(Unkeepable::UnreportedRollback),
            Outcome::MayStream(false) => {}
            Outcome::MayStream(true) => {
                tracing::info!("reading the slot with streaming on again");
                self.fallback = None;
                self.restart(true);
            }
            Outcome::Restarted(replication) => {
                self.replication = Some(replication);
                if let Some(position) = self.confirmed {
                    self.confirm(position);
                }
            }
        }
        Ok(())
    }
}
