//! A model of Postgres: the slot, its record, and the held messages.

use std::time::{Duration, Instant};

use super::{
    World,
    plan::{Trouble, row_of},
};
use crate::outbox::{
    cursor::Checkpoint,
    delivery::{Answer, Hold, HoldReason, Orders, Request, Retry, Save},
    message::{Message, OrderingKey},
};

/// A frozen session's request fails after this long.
const REQUEST_DEADLINE: Duration = Duration::from_secs(12);
const RETRY_PAUSE: Duration = Duration::from_millis(700);

struct HeldCopy {
    row: usize,
    key: Option<OrderingKey>,
    is_blocking: bool,
    attempts: u32,
    due_at: Instant,
    is_open: bool,
}

#[derive(Default)]
pub struct Database {
    /// Where the next relay starts.
    pub recorded: Checkpoint,
    pub confirmed: Checkpoint,
    /// A copy's index is its `seq`.
    copies: Vec<HeldCopy>,
}

impl Database {
    pub fn has_open_copies(&self) -> bool {
        self.copies.iter().any(|copy| copy.is_open)
    }

    pub fn has_open_copy(&self, row: usize) -> bool {
        self.copies.iter().any(|copy| copy.is_open && copy.row == row)
    }

    pub fn blocks_any(&self) -> bool {
        self.copies.iter().any(|copy| copy.is_open && copy.is_blocking)
    }

    fn blocks(&self, key: OrderingKey) -> bool {
        self.copies.iter().any(|copy| copy.is_open && copy.is_blocking && copy.key == Some(key))
    }

    /// The rows to try now. The first of an aggregate brings those behind it along, unless it has failed before.
    pub fn due(&self, taken: &[i64], now: Instant) -> Vec<(usize, Retry)> {
        let mut due = Vec::new();
        // For each aggregate met so far, whether its next copy comes along.
        let mut lines: Vec<(OrderingKey, bool)> = Vec::new();
        for (seq, copy) in (0..).zip(&self.copies).filter(|(_, copy)| copy.is_open) {
            let line = lines.iter().rev().find(|(key, _)| Some(*key) == copy.key);
            let is_due = line.is_none_or(|(_, goes_on)| *goes_on) && copy.due_at <= now && !taken.contains(&seq);
            if is_due {
                due.push((copy.row, Retry { seq, revision: 0, attempts: copy.attempts, key: copy.key }));
            }
            if let Some(key) = copy.key {
                lines.push((key, is_due && copy.attempts == 0));
            }
        }
        due
    }
}

/// How far a request gets.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reach {
    Nowhere,
    /// A save commits its new copies first.
    Copies,
    Commit,
    Answer,
}

/// A request that is under way. It takes effect at one time, and is answered at a later one.
pub struct Work {
    request: Request,
    keeps_position: bool,
    reach: Reach,
    answer: Option<Answer>,
    pub wake_at: Instant,
}

impl Work {
    pub fn begin(world: &mut World, request: Request, keeps_position: bool) -> Self {
        let mut work = Self { request, keeps_position, reach: Reach::Answer, answer: None, wake_at: world.soon() };
        if world.plan.has(Trouble::FrozenStore, world.now) {
            world.note("a frozen store");
            work.reach = Reach::Nowhere;
            work.wake_at += REQUEST_DEADLINE;
        } else if world.strikes(world.plan.chances.failed_request) {
            work.reach = [Reach::Nowhere, Reach::Copies, Reach::Commit][world.random.usize(..3)];
        }
        work
    }

    pub fn advance(&mut self, world: &mut World) -> Option<Answer> {
        if let Some(answer) = self.answer.take() {
            return Some(answer);
        }
        let answer = self.carry_out(world);
        self.answer = Some(if self.reach == Reach::Answer { answer } else { Answer::Failed });
        self.wake_at = world.soon();
        if world.strikes(world.plan.chances.slow_request) {
            self.wake_at += Duration::from_millis(world.random.u64(..1500));
        }
        None
    }

    fn carry_out(&self, world: &mut World) -> Answer {
        match &self.request {
            Request::Save(save) => {
                self.save(world, save);
                Answer::Saved { may_confirm: orders(world, self.keeps_position, None).may_confirm }
            }
            Request::Lookup(keys, _) => Answer::Found {
                held: keys.iter().copied().filter(|key| world.database.blocks(*key)).collect(),
                has_held: world.database.blocks_any(),
            },
            Request::Check(stuck) => Answer::Checked(orders(world, self.keeps_position, stuck.as_deref())),
        }
    }

    fn save(&self, world: &mut World, save: &Save) {
        if self.reach < Reach::Copies {
            return;
        }
        for hold in save.holds.iter().filter(|hold| hold.retry.is_none()) {
            store(world, hold);
        }
        if self.reach < Reach::Commit {
            return;
        }
        for hold in &save.holds {
            if let Some(retry) = hold.retry {
                hold_again(world, hold, retry);
            }
        }
        for receipt in &save.receipts {
            let row = receipt.row.as_ref().unwrap().id.parse().unwrap();
            world.checker.receipt_written(&world.plan, row, receipt.outcome);
            if let Some(retry) = receipt.released {
                world.note("a released copy");
                world.database.copies[retry.seq as usize].is_open = false;
            }
        }
        if self.keeps_position {
            world.trace(format_args!("{} is recorded", save.checkpoint.lsn));
            assert!(save.checkpoint >= world.database.recorded, "the recorded position goes back");
            world.checker.check_position(&world.plan, save.checkpoint);
            world.database.recorded = save.checkpoint;
        }
        if self.reach == Reach::Commit {
            world.note("a write that failed after its commit");
        }
    }
}

pub fn orders(world: &mut World, keeps_position: bool, stuck: Option<&Message>) -> Orders {
    let held = stuck.filter(|_| world.plan.has(Trouble::OperatorHolds, world.now));
    if let Some(message) = held {
        world.note("an operator's hold");
        world.checker.rows[row_of(message)].may_be_passed = true;
    }
    Orders {
        may_confirm: !keeps_position || !world.plan.has(Trouble::CountsAsStandby, world.now),
        hold_stuck: held.is_some(),
        paused_types: world.plan.paused_types(world.now).map(Into::into).collect(),
        ..Orders::default()
    }
}

/// A row has one copy at most, whether open or closed.
fn store(world: &mut World, hold: &Hold) {
    let row = row_of(&hold.message);
    if world.checker.rows[row].has_copy {
        return;
    }
    world.checker.rows[row].has_copy = true;
    world.trace(format_args!("row {row} is held"));
    world.note(match hold.reason {
        HoldReason::Refused(_) => "a refused copy",
        HoldReason::Behind => "a copy behind another",
        HoldReason::Paused => "a copy of a paused type",
        HoldReason::Scheduled => "a scheduled copy",
    });
    let copy = HeldCopy {
        row,
        key: hold.message.ordering_key().filter(|_| hold.reason != HoldReason::Scheduled),
        is_blocking: hold.is_blocking,
        attempts: matches!(hold.reason, HoldReason::Refused(_)).into(),
        due_at: due_at(world, hold),
        is_open: true,
    };
    world.database.copies.push(copy);
}

fn hold_again(world: &mut World, hold: &Hold, retry: Retry) {
    world.note("a retry that is held again");
    let due_at = due_at(world, hold);
    let copy = &mut world.database.copies[retry.seq as usize];
    copy.due_at = due_at;
    if matches!(hold.reason, HoldReason::Refused(_)) {
        copy.attempts = retry.attempts + 1;
    }
}

fn due_at(world: &World, hold: &Hold) -> Instant {
    let kind = world.plan.paused_types(world.now).find(|kind| hold.message.routing_key == *kind);
    let pause_end = kind.and_then(|kind| world.plan.end_of(Trouble::Paused(kind), world.now));
    match hold.reason {
        HoldReason::Refused(_) | HoldReason::Scheduled => world.now + RETRY_PAUSE,
        HoldReason::Behind | HoldReason::Paused => pause_end.unwrap_or(world.now),
    }
}
