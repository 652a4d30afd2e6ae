//! What one schedule is given: its rules, its rows and its faults.

use std::{
    fmt,
    ops::Range,
    time::{Duration, Instant},
};

use bytes::Bytes;
use fastrand::Rng;

use crate::outbox::{
    delivery::{Policy, Rules},
    lsn::Lsn,
    message::Message,
    receipt::{IdKind, RowKey},
};

/// The last may go without a queue.
pub const EVENT_TYPES: [&str; 3] = ["created", "paid", "audited"];

/// How a message is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    Unsendable,
    NoExchange,
    Returned,
    Nacked,
    ClosesChannel,
}

pub struct Row {
    /// Its `sequence` is the row's index plus one.
    pub message: Message,
    pub commit: Lsn,
    pub committed_at: Instant,
    /// It is refused until that time.
    pub flaw: Option<(Flaw, Instant)>,
}

/// A trouble that lasts for a while.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    BrokerDown,
    Alarm,
    /// Any message may be nacked, and the next one taken.
    FullQueue,
    FrozenStore,
    CountsAsStandby,
    Paused(&'static str),
    OperatorHolds,
}

/// In a thousand, at each step or request.
#[derive(Clone, Copy, Debug, Default)]
pub struct Chances {
    pub stop: u32,
    pub kill: u32,
    pub cut_link: u32,
    pub mute_link: u32,
    pub end_source: u32,
    pub failed_request: u32,
    pub slow_request: u32,
}

pub struct Plan {
    pub start: Instant,
    pub rules: Rules,
    pub rows: Vec<Row>,
    pub latency: Duration,
    pub chances: Chances,
    troubles: Vec<(Trouble, Range<Instant>)>,
    /// Nothing goes wrong from here on.
    pub calm_at: Instant,
    /// Nothing goes wrong at all, apart from stops.
    pub is_quiet: bool,
    /// The WAL ends only once all its rows are confirmed, so a relay cannot leave that to its exit.
    pub ends_when_confirmed: bool,
}

fn pick<T: Copy, const N: usize>(random: &mut Rng, choices: [T; N]) -> T {
    choices[random.usize(..N)]
}

/// Now and then longer than every deadline.
fn some_time(random: &mut Rng) -> Duration {
    let longest = pick(random, [100, 500, 1500, 1500, 3000, 3000, 3000, 25_000]);
    Duration::from_millis(random.u64(..longest))
}

impl Plan {
    pub fn new(random: &mut Rng, policy: Policy, to_stream: bool) -> Self {
        let start = Instant::now();
        let rules = Rules {
            policy,
            max_messages: pick(random, [1, 3, 8, 64, 64]),
            max_bytes: pick(random, [20, Rules::MAX_BYTES, Rules::MAX_BYTES]),
            max_in_flight_per_aggregate: pick(random, [1, 1, 1, 2, 5]),
            allow_unroutable: vec![EVENT_TYPES[2].into()],
            ..Rules::standard(to_stream)
        };
        let rows = rows(random, start);
        let mut plan = Self {
            start,
            rules,
            calm_at: rows[rows.len() - 1].committed_at + Duration::from_secs(3),
            rows,
            latency: Duration::from_millis(pick(random, [1, 10])),
            chances: Chances { stop: 30, ..Chances::default() },
            troubles: Vec::new(),
            is_quiet: random.u8(..8) == 0,
            ends_when_confirmed: random.bool(),
        };
        if !plan.is_quiet {
            plan.add_faults(random);
        }
        plan
    }

    /// Each schedule leaves many kinds of fault out, since one that is always there would hide the others.
    fn add_faults(&mut self, random: &mut Rng) {
        self.latency = Duration::from_millis(pick(random, [1, 10, 80]));
        self.chances = Chances {
            stop: pick(random, [0, 0, 5, 30]),
            kill: pick(random, [0, 0, 5, 30]),
            cut_link: pick(random, [0, 10, 60]),
            mute_link: pick(random, [0, 0, 0, 0, 5]),
            end_source: pick(random, [0, 0, 0, 10]),
            failed_request: pick(random, [0, 0, 300]),
            slow_request: pick(random, [0, 0, 200]),
        };
        let flaws = [Flaw::Unsendable, Flaw::NoExchange, Flaw::Returned, Flaw::Nacked, Flaw::ClosesChannel];
        let flaws = if self.rules.to_stream { &flaws[..2] } else { &flaws[..] };
        let flawed_in_ten = pick(random, [0, 1, 3]);
        for row in &mut self.rows {
            if random.u8(..10) < flawed_in_ten {
                let until = row.committed_at + some_time(random).min(Duration::from_secs(5));
                row.flaw = Some((flaws[random.usize(..flaws.len())], until));
                self.calm_at = self.calm_at.max(until);
            }
        }
        let troubles = [
            Trouble::BrokerDown,
            Trouble::Alarm,
            Trouble::FullQueue,
            Trouble::FrozenStore,
            Trouble::CountsAsStandby,
            Trouble::Paused(EVENT_TYPES[0]),
            Trouble::Paused(EVENT_TYPES[1]),
            Trouble::OperatorHolds,
        ];
        for trouble in troubles {
            if random.u8(..4) == 0 {
                let from = if random.bool() { self.start } else { self.start + some_time(random) / 2 };
                let until = from + some_time(random);
                self.troubles.push((trouble, from..until));
                self.calm_at = self.calm_at.max(until);
            }
        }
    }

    /// When the trouble ends, if it is there now.
    pub fn end_of(&self, trouble: Trouble, now: Instant) -> Option<Instant> {
        self.troubles.iter().find(|(kind, time)| *kind == trouble && time.contains(&now)).map(|(_, time)| time.end)
    }

    pub fn has(&self, trouble: Trouble, now: Instant) -> bool {
        self.end_of(trouble, now).is_some()
    }

    pub fn paused_types(&self, now: Instant) -> impl Iterator<Item = &'static str> {
        EVENT_TYPES.into_iter().filter(move |kind| self.has(Trouble::Paused(kind), now))
    }

    pub fn flaw(&self, row: usize, now: Instant) -> Option<Flaw> {
        self.rows[row].flaw.filter(|(_, until)| now < *until).map(|(flaw, _)| flaw)
    }

    pub fn last_commit(&self) -> Lsn {
        self.rows[self.rows.len() - 1].commit
    }
}

pub fn row_of(message: &Message) -> usize {
    message.sequence as usize - 1
}

fn rows(random: &mut Rng, start: Instant) -> Vec<Row> {
    let aggregates = pick(random, [1, 2, 3, 8]);
    let longest_gap = pick(random, [0, 20, 400]);
    let special_in_twenty = pick(random, [0, 2]);
    let mut commit = Lsn(0);
    let mut committed_at = start;
    let mut rows = Vec::new();
    for index in 0..random.u64(1..=24) {
        if index == 0 || random.bool() {
            commit.0 += pick(random, [100, 40_000]);
            committed_at += Duration::from_millis(random.u64(..=longest_gap));
        }
        let kind = random.usize(..EVENT_TYPES.len());
        let id = index.to_string();
        let message = Message {
            id: id.as_str().into(),
            sequence: index + 1,
            event_type: Some(EVENT_TYPES[kind].into()),
            aggregate_id: (random.u8(..10) > 0).then(|| random.u8(..aggregates).to_string().into()),
            exchange: pick(random, ["orders", "orders", "orders", "billing"]).into(),
            routing_key: EVENT_TYPES[kind].into(),
            route: kind as u64,
            body: Bytes::from_static(pick(random, [b"{}", b"a payload of over twenty bytes"])),
            is_left_out: random.u8(..20) < special_in_twenty,
            scheduled_for: (random.u8(..20) < special_in_twenty).then_some(0),
            row: Some(RowKey {
                table: "outbox".into(),
                id: id.into(),
                id_kind: IdKind::Integer,
                created: None,
                checksum: None,
            }),
            ..Message::default()
        };
        rows.push(Row { message, commit, committed_at, flaw: None });
    }
    rows
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:?}\n{:?}", self.rules, self.chances)?;
        for (trouble, time) in &self.troubles {
            writeln!(f, "{trouble:?} from {:?} to {:?}", time.start - self.start, time.end - self.start)?;
        }
        for Row { message, commit, flaw, .. } in &self.rows {
            let flaw = flaw.map(|(flaw, until)| (flaw, until - self.start));
            let Message { id, routing_key, aggregate_id, .. } = message;
            writeln!(f, "row {id}: {routing_key} of {aggregate_id:?}, committed at {commit}, flaw {flaw:?}")?;
        }
        Ok(())
    }
}
