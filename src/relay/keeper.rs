//! Writes the session's progress to the database before the slot may hear of it, and keeps checking that
//! the slot still carries the table.

use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use super::{delivery::Delivery, shared::Session};
use crate::{
    net::{WRITE_TIMEOUT, within},
    outbox::{Text, failure::Result, horizon::Samples, lsn::Lsn},
    postgres::{
        RESET, continuity, publication,
        slot::{self, SenderState, Slot},
        state::{
            self, proof,
            record::{Blocker, Phase, Record},
        },
        table::Leaf,
    },
};

const RECORD_INTERVAL: Duration = Duration::from_millis(400);
const INSPECT_INTERVAL: Duration = Duration::from_secs(5);
const TIDY_INTERVAL: Duration = Duration::from_secs(3600);
/// How far the ceiling is set above the cursor. Storing it writes WAL, which moves the cursor; with no
/// slack an idle database would never come to rest.
const CEILING_SLACK: u64 = 32 * 1024;

pub struct Keeper<'a> {
    session: &'a Session<'a>,
    pub record: Record,
    samples: Samples,
    leaves: Vec<Leaf>,
    /// The table's count of written rows at the last sample.
    writes: Option<i64>,
    /// Where reading stood when the walsender was last seen waiting for a standby.
    awaiting_standby_at: Option<Lsn>,
    /// The cursor's count of messages when it was last recorded.
    counted: Option<u64>,
    inspected_at: Instant,
    tidy_at: Instant,
}

impl<'a> Keeper<'a> {
    pub async fn new(session: &'a Session<'a>, record: Record) -> Result<Self> {
        session.ledger.marks_rows.set(session.options.mark_published);
        if session.has_state {
            session.ledger.doubted.replace(proof::doubted_ids(session.sql, &record).await?);
        }
        // Those in memory stay too, in case the last session ended before it could store them.
        session.options.broker.holes.borrow_mut().extend(record.holes.iter().cloned());
        let (leaves, now) = (session.outbox.leaves.clone(), Instant::now());
        Ok(Self {
            session,
            record,
            samples: Samples::default(),
            leaves,
            writes: None,
            awaiting_standby_at: None,
            counted: None,
            inspected_at: now,
            tidy_at: now,
        })
    }

    /// Is never cancelled but with the session, so its transactions are not left open.
    pub async fn run(&mut self, delivery: &Delivery<'_>, ended: &CancellationToken) -> Result<()> {
        self.counted = None;
        self.record_progress(delivery, false).await?;
        while ended.run_until_cancelled(tokio::time::sleep(RECORD_INTERVAL)).await.is_some() {
            self.record_progress(delivery, false).await?;
            if self.inspected_at.elapsed() > INSPECT_INTERVAL {
                self.inspect().await?;
            }
        }
        // One more sample, before any write of ours moves the WAL past the cursor.
        self.sample().await?;
        self.record_progress(delivery, true).await?;
        self.check_coverage().await
    }

    async fn record_progress(&mut self, delivery: &Delivery<'_>, is_last: bool) -> Result<()> {
        let Session { sql, ledger, progress, options, has_state, .. } = self.session;
        // The cursor is read first, so that every row behind it is among those marked below.
        let confirmable = delivery.window().cursor.confirmable();
        let cursor = confirmable.checkpoint();
        self.mark_rows().await?;
        if *has_state {
            let blocker = progress.snapshot().blocker().filter(|_| !is_last).cloned();
            let mut is_changed = std::mem::replace(&mut self.record.blocker, blocker) != self.record.blocker;
            if self.record.holes != *options.broker.holes.borrow() {
                (self.record.holes, is_changed) = (options.broker.holes.borrow().clone(), true);
            }
            let passed = cursor.count - self.counted.replace(cursor.count).unwrap_or(cursor.count);
            self.record.delivered += passed;
            if let Phase::Backfill { done, .. } = &mut self.record.phase {
                (*done, is_changed) = (cursor.count, is_changed || passed > 0);
                progress.update(|now| now.backfill_left = self.record.backfill_left());
            } else {
                if passed > 0 || cursor.lsn > self.record.ceiling || is_last {
                    self.record.resume = if options.rules.to_stream { cursor } else { self.record.resume };
                    self.record.ceiling = Lsn(cursor.lsn.0 + if is_last { 0 } else { CEILING_SLACK });
                    self.record.save_positions(sql).await?;
                }
                if let Some(horizon) = self.samples.reached(cursor.lsn, self.record.horizon.below) {
                    // A publication that is unchanged now was unchanged all the way to the sample.
                    self.check_coverage().await?;
                    (self.record.horizon.below, is_changed) = (horizon, true);
                }
            }
            if is_changed {
                self.record.save(sql).await?;
            }
        }
        ledger.recorded.set(Some(confirmable));
        delivery.wake();
        Ok(())
    }

    async fn mark_rows(&self) -> Result<()> {
        let Session { sql, ledger, outbox, .. } = self.session;
        let (unmarked, undoubted) = (ledger.unmarked.take(), ledger.undoubted.take());
        for ids in unmarked.chunks(5_000) {
            let (statement, ids) = (outbox.mark_published()?, ids.iter().map(Text::as_str).collect::<Vec<_>>());
            let marked = within(WRITE_TIMEOUT, sql.execute(&statement, &[&ids])).await;
            marked.map_err(|failure| failure.during("marking rows as published"))?;
            ledger.has_settled.set(true);
        }
        if !undoubted.is_empty() {
            let ids: Vec<&str> = undoubted.iter().map(Text::as_str).collect();
            within(WRITE_TIMEOUT, proof::clear_doubts(sql, &self.record, Some(&ids))).await?;
        }
        Ok(())
    }

    /// Fails if the slot may have stopped carrying some of the table's rows.
    async fn check_coverage(&mut self) -> Result<()> {
        let Session { server, sql, outbox, ledger, has_state, .. } = self.session;
        let fingerprint = within(WRITE_TIMEOUT, publication::fingerprint(server, sql, outbox)).await?;
        self.record.identity.check_publication(fingerprint.as_deref(), outbox)?;
        self.leaves = outbox.table.leaves(sql, &outbox.definition.publication).await?;
        self.leaves.iter().try_for_each(Leaf::check)?;
        if *has_state
            && self.record.phase == Phase::Streaming
            && proof::partitions(&self.leaves) != self.record.horizon.partitions
        {
            for partition in proof::examine_partitions(sql, &mut self.record, outbox, &self.leaves).await? {
                tracing::warn!(
                    "{partition} was attached or rewritten with rows that the slot may not have carried. Fix: {RESET}"
                );
            }
            self.record.save(sql).await?;
            // Those that the slot does carry are cleared as they are delivered.
            ledger.doubted.replace(proof::doubted_ids(sql, &self.record).await?);
        }
        Ok(())
    }

    pub async fn inspect(&mut self) -> Result<()> {
        let Session { sql, options, progress, ledger, has_state, .. } = self.session;
        self.inspected_at = Instant::now();
        let slot = Slot::find(sql, &options.slot).await?.ok_or_else(|| continuity::lost(&options.slot))?;
        slot.usable()?;
        self.check_coverage().await?;
        let sender = slot::sender_state(sql, &slot).await?;
        if sender == SenderState::Decoding {
            ledger.heard_at.set(Some(Instant::now()));
        }
        let awaiting = (sender == SenderState::AwaitingStandby).then(|| ledger.read_to.get());
        let is_held_back = awaiting.is_some() && std::mem::replace(&mut self.awaiting_standby_at, awaiting) == awaiting;
        progress.update(|now| {
            (now.lag_bytes, now.retained_bytes, now.safe_bytes) =
                (slot.lag_bytes(), slot.retained_bytes, slot.safe_bytes);
            now.postgres_blocker = is_held_back.then(|| now.postgres_blocker.take().unwrap_or_else(absent_standby));
        });
        if *has_state && self.inspected_at >= self.tidy_at {
            self.tidy_at = self.inspected_at + TIDY_INTERVAL;
            state::tidy(sql).await?;
        }
        self.sample().await
    }

    async fn sample(&mut self) -> Result<()> {
        if self.session.has_state && self.record.phase == Phase::Streaming {
            let has_settled = self.session.ledger.has_settled.take();
            let (sample, writes) = proof::sample(self.session.sql, &self.leaves).await?;
            self.samples.push(sample, self.writes.replace(writes) != Some(writes) || has_settled);
        }
        Ok(())
    }
}

fn absent_standby() -> Blocker {
    let cause = "Postgres holds back the slot until a standby in synchronized_standby_slots has the WAL";
    let blocker = Blocker::new(cause, "bring the standby back, or take its slot out of synchronized_standby_slots");
    tracing::warn!("{blocker}");
    blocker
}
