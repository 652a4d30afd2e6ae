//! Delivery as one state machine, without I/O. Events and the time go in. Actions and the next deadline come out.
//!
//! # Nothing is confirmed before its ack
//!
//! ```text
//!   tickets       1   2        3            4   5
//!   checkpoints           C1       C2  K            C3       C a commit, K a keepalive
//!   outcomes      x   x        .            x   x
//!                         ^ settled: C3 waits for ticket 3, though its own messages have their outcomes
//!
//!   confirmed  <=  recorded  <=  settled  <=  read
//! ```
//!
//! A source never resends what was confirmed to it. The argument has five steps, and all are in this file:
//!
//! 1. `admit` gives each message read a ticket, and an empty place in `outcomes`. No ticket is given twice.
//! 2. Only `settle` fills a place, and it has three callers. `accept` has the broker's acknowledgement of that ticket,
//!    or a return that the operator allowed. `on_store` has a committed held copy. `admit` has a row that the operator
//!    left out. A refusal, a lost link, a failed write and a deadline fill nothing.
//! 3. `settled` moves to a checkpoint only when every ticket issued before it has its outcome. A checkpoint that is
//!    announced inside a transaction is ignored, because the rest of that transaction has no tickets yet.
//! 4. `recorded` takes only a value that `settled` had when a save began, once the save has committed. That save, or an
//!    earlier one, has the receipts of all that came before it, because one request is outstanding at a time and one
//!    that fails is made again before any other. A receipt is made only from a filled place.
//! 5. A [`Confirmable`] is made only from `recorded`, and a source accepts nothing else.
//!
//! The window only chooses what to send, so no fault in it can move a position. The argument takes three things on
//! trust: a source announces a checkpoint only after every message before it, a link reports an acknowledgement under
//! the ticket that was published, and the store answers `Saved` only after the commit.
//!
//! # How it ends
//!
//! ```text
//!   Running ──▶ Draining ──▶ Saving ──▶ Closing ──▶ Finished
//!      │           ▼           ▲
//!      └──────▶ Stopping ──────┘
//! ```
//!
//! `Saving` begins when every message read is settled, or when a stop has run out of patience and says so. `Closing`
//! begins when `recorded` equals `settled` and no request is outstanding. `Finished` begins when the source has reported
//! that it took `recorded`. So a drain ends with everything confirmed, and a stop that does not give up repeats nothing.

mod aggregates;
mod entry;
mod events;
mod holding;
mod link;
mod pipelining;
mod rules;
mod schedule;
#[cfg(test)]
mod simulation;
mod slowdown;
#[cfg(test)]
mod tests;
mod window;

use std::{collections::VecDeque, mem, sync::Arc, time::Instant};

use foldhash::HashSet;

pub use self::{
    entry::Entry,
    events::*,
    rules::{Policy, Rules},
    window::Window,
};
use self::{link::Link, schedule::Schedule, slowdown::Slowdown};
use super::{
    backoff,
    cursor::{Checkpoint, Ticket},
    message::Message,
    pattern,
    refusal::{Reason, Refusal},
};

/// Reading pauses while this many receipts wait to be saved.
const MAX_UNSAVED_RECEIPTS: usize = 16_384;
/// A position with no message behind it is saved only after this much WAL. A save writes WAL itself, so with no
/// threshold an idle database would never come to rest.
const IDLE_WAL_BYTES: u64 = 16 * 1024;

/// A checkpoint that is recorded, with nothing unsettled before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Confirmable(Checkpoint);

impl Confirmable {
    pub fn checkpoint(self) -> Checkpoint {
        self.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Running,
    /// The source has ended. What was read is being delivered.
    Draining,
    /// A stop has come. Only the rest of an open transaction is read, since half of one cannot be confirmed.
    Stopping {
        deadline: Instant,
    },
    /// Nothing more is sent. What is settled is being saved.
    Saving(Ending),
    /// The source is taking the last position.
    Closing(Ending),
    Finished,
}

/// The one request to the database that may be outstanding.
#[derive(Debug)]
enum Store {
    Idle,
    Busy(Request),
    /// It is made again, unchanged, at that time.
    Failed(Request, Instant),
}

#[derive(Debug)]
pub struct Delivery {
    state: State,
    window: Window,
    /// One place for each message in the window. The first is empty between calls.
    outcomes: VecDeque<Option<Outcome>>,
    /// Rising checkpoints beyond `settled`, each with the first ticket that comes after it.
    checkpoints: VecDeque<(Ticket, Checkpoint)>,
    in_transaction: bool,
    source_has_ended: bool,
    settled: Checkpoint,
    recorded: Checkpoint,
    confirmed: Option<Checkpoint>,
    /// Those of settled messages that no save has taken yet, and the tables that they are about.
    receipts: Vec<Receipt>,
    receipt_tables: HashSet<Arc<str>>,
    store: Store,
    /// Requests that have failed in a row.
    store_failures: u32,
    link: Link,
    schedule: Schedule,
    slowdown: Slowdown,
    actions: VecDeque<Action>,
}

impl Delivery {
    /// `start` must be recorded already. `has_held` says whether the store has messages that block an aggregate.
    pub fn new(rules: Rules, start: Checkpoint, has_held: bool, orders: Orders, now: Instant) -> Self {
        let mut delivery = Self {
            state: State::Running,
            window: Window::new(rules, has_held),
            outcomes: VecDeque::new(),
            checkpoints: VecDeque::new(),
            in_transaction: false,
            source_has_ended: false,
            settled: start,
            recorded: start,
            confirmed: None,
            receipts: Vec::new(),
            receipt_tables: HashSet::default(),
            store: Store::Idle,
            store_failures: 0,
            link: Link::new(now),
            schedule: Schedule::new(now),
            slowdown: Slowdown::new(now),
            actions: VecDeque::new(),
        };
        delivery.follow(orders);
        delivery
    }

    pub fn window(&self) -> &Window {
        &self.window
    }

    pub fn broker_is_in_trouble(&self) -> bool {
        self.link.is_in_trouble()
    }

    pub fn broker_failures(&self) -> u32 {
        self.link.failures()
    }

    pub fn is_slowed_by_order(&self, now: Instant) -> bool {
        self.slowdown.is_slowed(now)
    }

    /// Whether the source should be read.
    pub fn wants_input(&self) -> bool {
        let is_reading = match self.state {
            State::Running => true,
            State::Stopping { .. } => self.in_transaction && !self.source_has_ended,
            _ => false,
        };
        is_reading && self.window.wants_more() && self.receipts.len() < MAX_UNSAVED_RECEIPTS
    }

    pub fn on_source(&mut self, event: SourceEvent, now: Instant) {
        match event {
            SourceEvent::Begin => self.in_transaction = true,
            SourceEvent::Message(message) => self.admit(message, None, now),
            SourceEvent::Retry(message, retry) => self.admit(message, Some(retry), now),
            SourceEvent::Commit(checkpoint) => {
                self.in_transaction = false;
                self.reach(checkpoint);
            }
            SourceEvent::Reached(_) if self.in_transaction => {}
            SourceEvent::Reached(checkpoint) => self.reach(checkpoint),
            SourceEvent::End => {
                self.source_has_ended = true;
                if self.state == State::Running {
                    self.state = State::Draining;
                }
            }
        }
    }

    pub fn on_broker(&mut self, event: BrokerEvent, now: Instant) {
        match event {
            BrokerEvent::Connected => self.link.connected(now),
            BrokerEvent::Lost => {
                self.link.lost(now);
                self.window.disconnected();
            }
            BrokerEvent::Blocked(is_blocked) => self.link.set_blocked(is_blocked, now),
            BrokerEvent::Acked(ticket) => self.accept(ticket, Outcome::Published, now),
            BrokerEvent::Refused(ticket, refusal) if self.needs_no_queue(ticket, &refusal) => {
                self.accept(ticket, Outcome::Unrouted, now);
            }
            BrokerEvent::Refused(ticket, refusal) => {
                self.link.heard_verdict(now);
                self.window.channel_survived(ticket);
                self.refuse(ticket, refusal, now);
            }
            BrokerEvent::Unsendable(ticket, refusal) => self.refuse(ticket, refusal, now),
            BrokerEvent::Interrupted(refusal) => {
                self.link.heard_verdict(now);
                if let Some(culprit) = self.window.interrupted() {
                    self.refuse(culprit, refusal, now);
                }
            }
        }
    }

    pub fn on_store(&mut self, answer: Answer, now: Instant) {
        let Store::Busy(request) = mem::replace(&mut self.store, Store::Idle) else { return };
        self.store_failures = if matches!(answer, Answer::Failed) { self.store_failures + 1 } else { 0 };
        match (request, answer) {
            (Request::Save(save), Answer::Saved { may_confirm }) => {
                self.recorded = save.checkpoint;
                self.confirm(may_confirm);
                for hold in &save.holds {
                    self.window.stored(hold);
                    self.settle(hold.ticket, Outcome::Held, now);
                }
            }
            (Request::Lookup(_, below), Answer::Found { held, has_held }) => self.window.found(&held, below, has_held),
            (Request::Check(named), Answer::Checked(orders)) => {
                let stuck = self.window.stuck().map(|entry| &entry.message.id);
                if orders.hold_stuck && stuck == named.as_ref().map(|message| &message.id) {
                    self.window.hold_stuck();
                }
                self.schedule.checked_at = now;
                self.follow(orders);
            }
            (request, _) => self.store = Store::Failed(request, now + backoff::brief(self.store_failures)),
        }
    }

    pub fn on_stop(&mut self, now: Instant) {
        if matches!(self.state, State::Running | State::Draining) {
            self.state = State::Stopping { deadline: now + self.window.rules().shutdown_timeout };
            self.schedule.moved_at = now;
        }
    }

    /// The source has taken the position of [`Action::Close`].
    pub fn on_closed(&mut self) {
        if let State::Closing(ending) = self.state {
            self.state = State::Finished;
            self.actions.push_back(Action::Finish(ending));
        }
    }

    /// The next message to publish. Its verdict, or the loss of the link, must follow.
    pub fn poll_publish(&mut self, now: Instant) -> Option<Ticket> {
        if !self.is_sending() || !self.link.is_up() {
            return None;
        }
        if self.window.in_flight() == 0 {
            self.link.start_waiting(now);
        }
        self.window.next(now)
    }

    pub fn poll_action(&mut self, now: Instant) -> Option<Action> {
        if self.actions.is_empty() {
            // The ring starts over at its beginning, which is still in the CPU's caches.
            self.actions.clear();
            self.advance_state(now);
            self.make_request(now);
        }
        if self.actions.is_empty() && self.is_sending() {
            return self.link.poll(self.window.in_flight(), now);
        }
        self.actions.pop_front()
    }

    /// When to poll again if nothing happens before.
    pub fn deadline(&self) -> Option<Instant> {
        let request = match self.store {
            Store::Idle => [self.save_at(), self.check_at()],
            Store::Busy(_) => [None, None],
            Store::Failed(_, retry_at) => [Some(retry_at), None],
        };
        let retry = self.window.retry_at().filter(|_| self.link.is_up());
        let sending = [retry, self.link.deadline(self.window.in_flight()), self.give_up_at()];
        request.into_iter().chain(sending.into_iter().filter(|_| self.is_sending())).flatten().min()
    }

    fn admit(&mut self, message: Box<Message>, retry: Option<Retry>, now: Instant) {
        let ticket = self.window.next_ticket();
        let is_left_out = message.is_left_out;
        self.outcomes.push_back(None);
        self.window.push(message, retry, now);
        if is_left_out {
            self.settle(ticket, Outcome::LeftOut, now);
        }
    }

    fn accept(&mut self, ticket: Ticket, outcome: Outcome, now: Instant) {
        self.link.heard_verdict(now);
        self.slowdown.observe(&self.window, now);
        if self.window.acked(ticket, now) {
            self.settle(ticket, outcome, now);
        }
    }

    fn refuse(&mut self, ticket: Ticket, refusal: Refusal, now: Instant) {
        if self.window.refused(ticket, refusal.clone(), now) {
            self.actions.push_back(Action::Refused(ticket, refusal));
        }
    }

    fn needs_no_queue(&self, ticket: Ticket, refusal: &Refusal) -> bool {
        let Some(entry) = self.window.entry(ticket).filter(|_| refusal.reason == Reason::Unroutable) else {
            return false;
        };
        self.window.rules().allow_unroutable.iter().any(|allowed| pattern::matches(allowed, &entry.message.routing_key))
    }

    fn oldest_ticket(&self) -> Ticket {
        self.window.next_ticket() - self.outcomes.len() as u64
    }

    fn settle(&mut self, ticket: Ticket, outcome: Outcome, now: Instant) {
        let place = (ticket - self.oldest_ticket()) as usize;
        self.outcomes[place] = Some(outcome);
        self.schedule.moved_at = now;
        while let Some(Some(outcome)) = self.outcomes.pop_front_if(|outcome| outcome.is_some()) {
            let Some(mut entry) = self.window.pop() else { break };
            if outcome != Outcome::Held {
                self.keep_receipt(Receipt { row: entry.message.row.take(), outcome, released: entry.retry });
            }
            self.actions.push_back(Action::Settled(entry, outcome));
        }
        self.pass_checkpoints();
    }

    fn keep_receipt(&mut self, receipt: Receipt) {
        if let Some(row) = receipt.row.as_ref().filter(|row| !self.receipt_tables.contains(&row.table)) {
            self.receipt_tables.insert(row.table.clone());
        }
        self.receipts.push(receipt);
    }

    fn reach(&mut self, checkpoint: Checkpoint) {
        // A walsender's first keepalives can point backwards.
        if checkpoint <= self.checkpoints.back().map_or(self.settled, |(_, newest)| *newest) {
            return;
        }
        // Checkpoints with no ticket between them are passed together, so the queue is bounded by the window.
        let next_ticket = self.window.next_ticket();
        self.checkpoints.pop_back_if(|(after, _)| *after == next_ticket);
        self.checkpoints.push_back((next_ticket, checkpoint));
        self.pass_checkpoints();
    }

    fn pass_checkpoints(&mut self) {
        let oldest_unsettled = self.oldest_ticket();
        while let Some((_, checkpoint)) = self.checkpoints.pop_front_if(|(after, _)| *after <= oldest_unsettled) {
            self.settled = checkpoint;
        }
    }

    fn follow(&mut self, orders: Orders) {
        self.window.paused_types = orders.paused_types;
        self.window.waiting_tables = orders.waiting_tables;
        self.confirm(orders.may_confirm);
    }

    fn confirm(&mut self, may_confirm: bool) {
        if may_confirm && self.confirmed != Some(self.recorded) {
            self.confirmed = Some(self.recorded);
            self.actions.push_back(Action::Confirm(Confirmable(self.recorded)));
        }
    }

    fn advance_state(&mut self, now: Instant) {
        let is_empty = self.outcomes.is_empty();
        match self.state {
            State::Draining if is_empty => self.state = State::Saving(Ending::Drained),
            State::Stopping { .. } if is_empty && (!self.in_transaction || self.source_has_ended) => {
                self.state = State::Saving(Ending::Stopped);
            }
            State::Stopping { .. } if self.give_up_at().is_some_and(|at| at <= now) => {
                self.state = State::Saving(Ending::Stopped);
                self.actions.push_back(Action::GaveUp(self.outcomes.len()));
            }
            _ => {}
        }
        if let (State::Saving(ending), Store::Idle, None) = (self.state, &self.store, self.save_at()) {
            debug_assert!(self.recorded == self.settled && self.receipts.is_empty());
            self.state = State::Closing(ending);
            self.actions.push_back(Action::Close(Confirmable(self.recorded)));
        }
    }

    fn make_request(&mut self, now: Instant) {
        let is_due = |time: Option<Instant>| time.is_some_and(|time| time <= now);
        let request = match &self.store {
            Store::Failed(request, retry_at) if *retry_at <= now => request.clone(),
            Store::Failed(..) | Store::Busy(_) => return,
            Store::Idle if is_due(self.check_at()) => {
                Request::Check(self.window.stuck().map(|entry| entry.message.clone()))
            }
            Store::Idle if is_due(self.save_at()) => {
                self.schedule.saved_at = now;
                self.receipt_tables.clear();
                let next_receipts = Vec::with_capacity(self.receipts.len());
                let receipts = mem::replace(&mut self.receipts, next_receipts);
                Request::Save(Arc::new(Save { checkpoint: self.settled, receipts, holds: self.window.holds() }))
            }
            Store::Idle => match self.window.to_look_up().filter(|_| self.is_sending()) {
                Some(keys) => Request::Lookup(keys, self.window.next_ticket()),
                None => return,
            },
        };
        self.store = Store::Busy(request.clone());
        self.actions.push_back(Action::Store(request));
    }

    fn is_sending(&self) -> bool {
        matches!(self.state, State::Running | State::Draining | State::Stopping { .. })
    }

    fn is_in_trouble(&self) -> bool {
        self.link.is_in_trouble() || self.window.stuck().is_some()
    }

    /// `None` if there is nothing worth saving.
    fn save_at(&self) -> Option<Instant> {
        let has_passed_messages = !self.receipts.is_empty() || self.settled.count != self.recorded.count;
        // The held messages behind released ones get their turn only once those are recorded.
        let ends_a_release = self.outcomes.is_empty() && self.receipts.last().is_some_and(|it| it.released.is_some());
        let at_once = Some(self.schedule.saved_at);
        match self.state {
            State::Closing(_) | State::Finished => None,
            State::Saving(_) if has_passed_messages || self.settled != self.recorded => at_once,
            State::Saving(_) => None,
            _ if self.window.has_holds() || ends_a_release || self.receipts.len() >= MAX_UNSAVED_RECEIPTS => at_once,
            _ if has_passed_messages || self.settled.lsn.bytes_after(self.recorded.lsn) >= IDLE_WAL_BYTES => {
                Some(self.schedule.save_at(self.receipts.len(), self.receipt_tables.len()))
            }
            _ => None,
        }
    }

    fn check_at(&self) -> Option<Instant> {
        self.is_sending().then(|| self.schedule.check_at(self.is_in_trouble()))
    }

    fn give_up_at(&self) -> Option<Instant> {
        let State::Stopping { deadline } = self.state else { return None };
        Some(deadline.min(self.schedule.give_up_at(self.is_in_trouble())))
    }
}
