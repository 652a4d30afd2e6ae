//! The messages that have been read and not yet settled, and the rules for which may be sent next.
//!
//! A broker's refusal does not stop the messages behind it, so pipelining lets them overtake. Hence:
//!
//! - The first message on each route of a connection goes alone.
//! - Under `wait`, a refused message is retried alone, whatever overtook it is sent again after it,
//!   and one message at a time is in flight until the broker has been calm for a minute.
//! - Under `hold-aggregate`, one message of each aggregate is in flight.
//!
//! A stream never refuses a message that it was sent, so it needs none of these. It needs rising ids
//! instead, so there nothing may pass a message that is on its way to being held.

mod caution;
mod rules;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, HashMap, HashSet, VecDeque, hash_map},
    time::Instant,
};

use self::caution::Caution;
pub use self::rules::{Policy, Rules};
use super::{
    backoff,
    cursor::{Checkpoint, Cursor, Ticket},
    message::{Lane, Message},
    refusal::Refusal,
    stable_hash,
};

/// How a message left the window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Published,
    /// No queue was bound, and the operator allowed that.
    Unrouted,
    Held,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Queued,
    InFlight,
    /// Under `wait`: refused, while earlier or later messages may still be in flight.
    Refused,
    /// Waiting for its copy to be stored.
    Holding,
    Settled(Outcome),
}

#[derive(Debug)]
pub struct Entry {
    pub message: Message,
    pub attempts: u32,
    /// The latest refusal. A message held without one is queued behind another of its aggregate.
    pub refusal: Option<Refusal>,
    /// Set if the message takes its turn within its aggregate.
    pub lane: Option<Lane>,
    pub read_at: Instant,
    state: State,
    weight: usize,
}

#[derive(Debug)]
pub struct Window {
    pub cursor: Cursor,
    rules: Rules,
    /// `entries[0]` has ticket `first`.
    entries: VecDeque<Entry>,
    first: Ticket,
    bytes: usize,
    in_flight: usize,
    /// Queued messages whose turn it is, or will be when those before them are sent.
    ready: BTreeSet<Ticket>,
    /// For each aggregate with a message ready or in flight, the messages behind that one.
    lanes: HashMap<Lane, VecDeque<Ticket>>,
    held_lanes: HashSet<Lane>,
    /// In ticket order within each lane.
    holding: VecDeque<Ticket>,
    caution: Caution,
    /// Nothing else may be sent while the message in flight is.
    alone: bool,
    /// Some entry is `Refused`.
    halted: bool,
    retry_at: Option<Instant>,
}

impl Window {
    pub fn new(rules: Rules, start: Checkpoint) -> Self {
        Self {
            cursor: Cursor::starting_at(start),
            rules,
            entries: VecDeque::new(),
            first: 0,
            bytes: 0,
            in_flight: 0,
            ready: BTreeSet::new(),
            lanes: HashMap::new(),
            held_lanes: HashSet::new(),
            holding: VecDeque::new(),
            caution: Caution::default(),
            alone: false,
            halted: false,
            retry_at: None,
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// The last message to come in may overshoot the byte limit, so that no size is too large.
    pub fn has_room(&self) -> bool {
        self.entries.len() < self.rules.max_messages && self.bytes < self.rules.max_bytes
    }

    pub fn oldest(&self) -> Option<&Entry> {
        self.entries.front()
    }

    pub fn entry(&self, ticket: Ticket) -> Option<&Entry> {
        self.entries.get(ticket.checked_sub(self.first)? as usize)
    }

    /// The refused message that everything else is waiting for.
    pub fn stuck(&self) -> Option<&Entry> {
        self.oldest().filter(|entry| self.rules.policy == Policy::Wait && entry.refusal.is_some())
    }

    pub fn has_refusals(&self) -> bool {
        self.stuck().is_some() || !self.holding.is_empty()
    }

    /// Whether an earlier message has been refused since sending last stopped.
    pub fn is_halted_before(&self, ticket: Ticket) -> bool {
        self.halted && self.tickets_where(|state| state == State::Refused).next().is_some_and(|first| first < ticket)
    }

    /// When [`Self::next`] may have something to send although nothing else has happened.
    pub fn retry_at(&self) -> Option<Instant> {
        self.retry_at
    }

    pub fn push(&mut self, message: Message, now: Instant) -> Ticket {
        // Aggregates held under an earlier policy keep their order under this one.
        let lane = match self.rules.policy {
            Policy::HoldAggregate => message.lane(),
            _ if self.held_lanes.is_empty() => None,
            _ => message.lane().filter(|lane| self.held_lanes.contains(lane)),
        };
        self.push_again(message, lane, 0, now)
    }

    /// Adds a message with a past: the lane that it was held in, and its attempts so far.
    pub fn push_again(&mut self, message: Message, lane: Option<Lane>, attempts: u32, now: Instant) -> Ticket {
        let (ticket, weight) = (self.cursor.issue(), message.weight());
        self.bytes += weight;
        self.entries.push_back(Entry {
            message,
            attempts,
            refusal: None,
            lane,
            read_at: now,
            state: State::Queued,
            weight,
        });
        match lane.filter(|_| self.takes_turns()).map(|lane| self.lanes.entry(lane)) {
            Some(hash_map::Entry::Occupied(mut behind)) => behind.get_mut().push_back(ticket),
            turn => {
                turn.map(hash_map::Entry::or_default);
                self.ready.insert(ticket);
            }
        }
        ticket
    }

    /// The next message to publish, which counts as in flight from here on.
    pub fn next(&mut self, now: Instant) -> Option<Ticket> {
        self.retry_at = self.retry_at.filter(|at| now < *at);
        if self.halted || self.retry_at.is_some() || (self.alone && self.in_flight > 0) {
            return None;
        }
        let mut ticket = *self.ready.first()?;
        while self.at(ticket).lane.is_some_and(|lane| self.held_lanes.contains(&lane)) {
            self.ready.pop_first();
            self.start_holding(ticket);
            ticket = *self.ready.first()?;
        }
        let alone = !self.rules.to_stream && self.caution.must_go_alone(ticket, self.route(ticket), now);
        if (alone && self.in_flight > 0) || (self.rules.to_stream && !self.holding.is_empty()) {
            return None;
        }
        self.ready.pop_first();
        (self.alone, self.in_flight) = (alone, self.in_flight + 1);
        let entry = self.at_mut(ticket);
        (entry.state, entry.attempts) = (State::InFlight, entry.attempts + 1);
        Some(ticket)
    }

    pub fn acked(&mut self, ticket: Ticket, outcome: Outcome, now: Instant) {
        if self.land(ticket) {
            self.learn_route(ticket);
            self.at_mut(ticket).state = State::Settled(outcome);
            self.pass_turn(ticket);
            self.resume_after_refusal(now);
        }
    }

    /// The broker returned or rejected the message.
    pub fn refused(&mut self, ticket: Ticket, refusal: Refusal, now: Instant) {
        if self.entry(ticket).is_some() && self.rules.policy != Policy::Wait {
            self.learn_route(ticket);
        }
        self.be_careful(now);
        self.unsendable(ticket, refusal, now);
    }

    /// The message is refused, and nothing can have overtaken it.
    pub fn unsendable(&mut self, ticket: Ticket, refusal: Refusal, now: Instant) {
        if !self.land(ticket) {
            return;
        }
        self.at_mut(ticket).refusal = Some(refusal);
        if self.rules.policy == Policy::Wait {
            (self.at_mut(ticket).state, self.halted) = (State::Refused, true);
            self.resume_after_refusal(now);
        } else {
            self.start_holding(ticket);
        }
    }

    /// The broker closed the channel over one of the messages in flight. Returns that one, if it was alone.
    pub fn interrupted(&mut self, refusal: Refusal, now: Instant) -> Option<Ticket> {
        let flying: Vec<Ticket> = self.tickets_where(|state| state == State::InFlight).collect();
        self.be_careful(now);
        match flying[..] {
            // A message that was pipelined may be a bystander that happens to be the last one unanswered.
            [culprit] if self.alone => {
                self.caution.suspects_below = 0;
                self.caution.distrust(self.route(culprit));
                self.unsendable(culprit, refusal, now);
                Some(culprit)
            }
            _ => {
                self.caution.suspects_below = flying.last().map_or(0, |last| last + 1);
                self.disconnected();
                None
            }
        }
    }

    /// No more verdicts will come: everything unanswered is to be sent again.
    pub fn disconnected(&mut self) {
        self.caution.distrust_all();
        self.requeue();
    }

    /// The messages to copy into the store, oldest first.
    pub fn to_hold(&self) -> impl Iterator<Item = &Entry> {
        self.holding.iter().map(|ticket| self.at(*ticket))
    }

    /// The first `count` messages of [`Self::to_hold`] are durably stored.
    pub fn stored(&mut self, count: usize) {
        for ticket in self.holding.drain(..count) {
            self.entries[(ticket - self.first) as usize].state = State::Settled(Outcome::Held);
        }
    }

    /// An operator asked for the stuck message to be held. Declined while a retry of it is in flight.
    pub fn hold_stuck(&mut self, id: &str) -> bool {
        let is_idle = self.stuck().is_some_and(|entry| entry.state == State::Queued && entry.message.id == id);
        if is_idle {
            self.retry_at = None;
            self.caution.calm_down();
            self.ready.remove(&self.first);
            self.start_holding(self.first);
        }
        is_idle
    }

    /// Sets which aggregates have held messages in the store.
    pub fn set_held_lanes(&mut self, stored: HashSet<Lane>) {
        let unstored: Vec<Lane> = self.to_hold().filter_map(|entry| entry.lane).collect();
        self.held_lanes = stored;
        self.held_lanes.extend(unstored);
    }

    /// Takes out the oldest message if it is settled. Only this moves the cursor.
    pub fn pop_settled(&mut self) -> Option<(Entry, Outcome)> {
        let State::Settled(outcome) = self.entries.front()?.state else { return None };
        let entry = self.entries.pop_front()?;
        self.cursor.settle(self.first);
        (self.first, self.bytes) = (self.first + 1, self.bytes - entry.weight);
        Some((entry, outcome))
    }

    fn at(&self, ticket: Ticket) -> &Entry {
        &self.entries[(ticket - self.first) as usize]
    }

    fn at_mut(&mut self, ticket: Ticket) -> &mut Entry {
        &mut self.entries[(ticket - self.first) as usize]
    }

    fn tickets_where(&self, wanted: impl Fn(State) -> bool) -> impl Iterator<Item = Ticket> {
        (self.first..).zip(&self.entries).filter(move |(_, entry)| wanted(entry.state)).map(|(ticket, _)| ticket)
    }

    fn takes_turns(&self) -> bool {
        self.rules.policy == Policy::HoldAggregate && !self.rules.to_stream
    }

    /// The hold policies do not mind being overtaken, only a closed channel, which depends on the exchange.
    fn route(&self, ticket: Ticket) -> u64 {
        let message = &self.at(ticket).message;
        if self.rules.policy == Policy::Wait { message.route } else { stable_hash(message.exchange.as_bytes()) }
    }

    fn learn_route(&mut self, ticket: Ticket) {
        if self.alone {
            self.caution.trust(self.route(ticket));
        }
    }

    fn be_careful(&mut self, now: Instant) {
        if self.rules.policy == Policy::Wait {
            self.caution.be_careful(now);
        }
    }

    /// Whether the ticket was in flight. A verdict on any other is stale.
    fn land(&mut self, ticket: Ticket) -> bool {
        let was_in_flight = self.entry(ticket).is_some_and(|entry| entry.state == State::InFlight);
        self.in_flight -= usize::from(was_in_flight);
        was_in_flight
    }

    fn start_holding(&mut self, ticket: Ticket) {
        self.at_mut(ticket).state = State::Holding;
        self.holding.push_back(ticket);
        self.held_lanes.extend(self.at(ticket).lane);
        self.pass_turn(ticket);
    }

    fn pass_turn(&mut self, ticket: Ticket) {
        let Some(lane) = self.at(ticket).lane.filter(|_| self.takes_turns()) else { return };
        match self.lanes.get_mut(&lane).and_then(VecDeque::pop_front) {
            Some(next) => drop(self.ready.insert(next)),
            None => drop(self.lanes.remove(&lane)),
        }
    }

    /// Once every verdict is in, the oldest refused message starts over, and all that followed it.
    fn resume_after_refusal(&mut self, now: Instant) {
        if self.halted && self.in_flight == 0 {
            let attempts = self.tickets_where(|state| state == State::Refused).next().map(|t| self.at(t).attempts);
            self.retry_at = attempts.map(|attempts| now + backoff::waiting(attempts));
            self.requeue();
        }
    }

    fn requeue(&mut self) {
        let mut overtook = false;
        for (ticket, entry) in (self.first..).zip(&mut self.entries) {
            let again = match entry.state {
                State::InFlight | State::Refused => true,
                State::Settled(Outcome::Published) => overtook,
                _ => false,
            };
            if again {
                entry.state = State::Queued;
                self.ready.insert(ticket);
                overtook = self.rules.policy == Policy::Wait;
            }
        }
        (self.in_flight, self.halted) = (0, false);
    }
}
