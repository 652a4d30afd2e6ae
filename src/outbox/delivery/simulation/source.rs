//! Models of two sources: the WAL, and the held messages that are due.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::World;
use crate::outbox::{cursor::Checkpoint, delivery::SourceEvent, lsn::Lsn, message::Message};

const POLL: Duration = Duration::from_millis(250);
const BATCHES_AHEAD: usize = 2;

#[derive(Default)]
pub struct Source {
    /// Each can be read from its time on, once those before it have been.
    events: VecDeque<(Instant, SourceEvent)>,
    /// When the held messages are next asked for. The WAL has none.
    fetch_at: Option<Instant>,
    /// The batches that are not confirmed yet, each with the count of messages at its end.
    taken: Vec<(u64, Vec<i64>)>,
    count: u64,
    /// The WAL ends once this is confirmed.
    ends_after: Option<Lsn>,
}

impl Source {
    pub fn wal(world: &mut World) -> Self {
        let World { plan, random, database, now, .. } = world;
        let from = database.recorded;
        let mut events = VecDeque::new();
        // A walsender's first keepalive can point backwards.
        events.push_back((*now, SourceEvent::Reached(Checkpoint { lsn: Lsn(from.lsn.0 / 2), ..from })));
        let unread = &plan.rows[plan.rows.partition_point(|row| row.commit <= from.lsn)..];
        let mut time = *now;
        for transaction in unread.chunk_by(|first, second| first.commit == second.commit) {
            let lsn = transaction[0].commit;
            let mut count = transaction[0].message.sequence - 1;
            time = time.max(transaction[0].committed_at);
            if random.bool() {
                events.push_back((time, SourceEvent::Reached(Checkpoint { lsn: Lsn(lsn.0 - 1), count })));
            }
            events.push_back((time, SourceEvent::Begin));
            for row in transaction {
                count += 1;
                events.push_back((time, SourceEvent::Message(row.message.clone().into())));
                if random.u8(..4) == 0 {
                    // A keepalive does not wait for the rest of the transaction.
                    events.push_back((time, SourceEvent::Reached(Checkpoint { lsn, count })));
                    time += plan.latency * random.u32(..10);
                }
            }
            events.push_back((time, SourceEvent::Commit(Checkpoint { lsn, count })));
        }
        let mut source = Self { events, ..Self::default() };
        if plan.ends_when_confirmed && database.confirmed.lsn < plan.last_commit() {
            source.ends_after = Some(plan.last_commit());
        } else {
            source.events.push_back((time, SourceEvent::End));
        }
        source
    }

    pub fn held(now: Instant) -> Self {
        Self { fetch_at: Some(now), ..Self::default() }
    }

    pub fn wake_at(&self, is_reading: bool) -> Option<Instant> {
        match self.events.front() {
            Some((time, _)) => is_reading.then_some(*time),
            None => self.fetch_at,
        }
    }

    pub fn next(&mut self, now: Instant) -> Option<SourceEvent> {
        self.events.pop_front_if(|(time, _)| *time <= now).map(|(_, event)| event)
    }

    /// As at a row that cannot be mapped, or at the first row of a new table.
    pub fn end_now(&mut self, now: Instant) {
        self.ends_after = None;
        self.events = [(now, SourceEvent::End)].into();
    }

    pub fn confirm(&mut self, position: Checkpoint, now: Instant) {
        self.taken.retain(|(count, _)| *count > position.count);
        if self.ends_after.take_if(|end| *end <= position.lsn).is_some() {
            self.events.push_back((now, SourceEvent::End));
        }
    }

    pub fn fetch(&mut self, world: &mut World) {
        if !self.events.is_empty() || self.fetch_at.is_none_or(|time| world.now < time) {
            return;
        }
        self.fetch_at = Some(world.now + POLL);
        if self.taken.is_empty() && !world.database.has_open_copies() {
            self.fetch_at = None;
            return self.end_now(world.now);
        }
        let taken: Vec<i64> = self.taken.iter().flat_map(|(_, seqs)| seqs).copied().collect();
        let mut due = world.database.due(&taken, world.now);
        due.truncate(world.random.usize(1..12));
        if due.is_empty() || self.taken.len() == BATCHES_AHEAD {
            return;
        }
        let time = world.soon();
        self.fetch_at = Some(time);
        self.count += due.len() as u64;
        self.taken.push((self.count, due.iter().map(|(_, retry)| retry.seq).collect()));
        self.events.push_back((time, SourceEvent::Begin));
        for (row, retry) in due {
            let message = Message { scheduled_for: None, route: 0, ..world.plan.rows[row].message.clone() };
            self.events.push_back((time, SourceEvent::Retry(message.into(), retry)));
        }
        self.events.push_back((time, SourceEvent::Commit(Checkpoint::after(self.count))));
    }
}
