//! The messages that have been read and not yet settled, and which of them may be sent next.
//!
//! This file decides order only. Whether a message is settled is decided in the parent module.
//!
//! A broker's refusal does not stop the messages behind it. Hence:
//!
//! - One message of an aggregate is in flight. Under `wait` the messages behind the next one wait too, so that
//!   publishing stays in commit order. Under `hold-aggregate` they pass.
//! - The first message on each route goes alone.
//! - Under `wait`, a refusal stops all sending until every verdict is in. The refused messages then start over.
//! - A message whose aggregate has a held message is held behind it. No message is held ahead of an earlier one of
//!   its aggregate that the broker has yet to take.
//!
//! A stream needs only the last. It needs rising ids too, so there nothing passes a message that is on its way to
//! being held.

use std::{
    collections::{BTreeSet, HashSet, VecDeque},
    time::Instant,
};

use super::{
    aggregates::{Aggregate, Aggregates},
    entry::{Entry, State},
    events::{Hold, HoldReason, Retry},
    holding::Holding,
    pipelining::Pipelining,
    rules::{Policy, Rules},
};
use crate::outbox::{
    Text, backoff,
    cursor::Ticket,
    message::{Message, OrderingKey},
    refusal::{Reason, Refusal},
    stable_hash,
};

const PLENTY_IN_FLIGHT: usize = 128;

#[derive(Debug)]
pub struct Window {
    rules: Rules,
    /// `entries[0]` has the ticket `first`.
    entries: VecDeque<Entry>,
    first: Ticket,
    /// The oldest open entry's ticket, or the next ticket if there is none. At least `first`.
    first_open: Ticket,
    /// The sum of the entries' weights.
    bytes: usize,
    /// The number of entries that are `InFlight`.
    in_flight: usize,
    /// The entries that are `Queued` and not parked.
    ready: BTreeSet<Ticket>,
    holding: Holding,
    aggregates: Aggregates,
    pipelining: Pipelining,
    /// Whether the store may have blocking messages. Only then are new messages looked up in it.
    has_held: bool,
    /// Tickets from this one on have yet to be looked up.
    looked_up: Ticket,
    pub paused_types: HashSet<Text>,
    pub waiting_tables: HashSet<String>,
    /// Nothing else may be sent while the message in flight is.
    is_alone: bool,
    /// Some entry is `Refused`.
    is_halted: bool,
    retry_at: Option<Instant>,
    /// The last call of [`Self::next`] stopped at the limit for one aggregate.
    waits_for_aggregate: bool,
}

impl Window {
    pub fn new(rules: Rules, has_held: bool) -> Self {
        Self {
            rules,
            entries: VecDeque::new(),
            first: 0,
            first_open: 0,
            bytes: 0,
            in_flight: 0,
            ready: BTreeSet::new(),
            holding: Holding::default(),
            aggregates: Aggregates::default(),
            pipelining: Pipelining::default(),
            has_held,
            looked_up: 0,
            paused_types: HashSet::new(),
            waiting_tables: HashSet::new(),
            is_alone: false,
            is_halted: false,
            retry_at: None,
            waits_for_aggregate: false,
        }
    }

    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// The last message to come in may overshoot the byte limit, so that no size is too large.
    pub fn has_room(&self) -> bool {
        self.entries.len() < self.rules.max_messages && self.bytes < self.rules.max_bytes
    }

    /// While the broker has plenty to do, a message that is read early only waits, and drops out of the CPU's caches.
    pub fn wants_more(&self) -> bool {
        self.has_room() && !(self.waits_for_aggregate && self.keeps_broker_busy())
    }

    pub fn keeps_broker_busy(&self) -> bool {
        self.in_flight >= PLENTY_IN_FLIGHT
    }

    pub fn oldest(&self) -> Option<&Entry> {
        self.entries.front()
    }

    pub fn entry(&self, ticket: Ticket) -> Option<&Entry> {
        self.entries.get(ticket.checked_sub(self.first)? as usize)
    }

    /// The refused message that everything else is waiting for.
    pub fn stuck(&self) -> Option<&Entry> {
        self.oldest().filter(|entry| entry.refusal.is_some() && entry.is_open())
    }

    /// The oldest message that has been refused and is to be sent again.
    pub fn first_refused(&self) -> Option<(&Entry, &Refusal)> {
        self.entries.iter().filter(|entry| entry.is_open()).find_map(|entry| Some((entry, entry.refusal.as_deref()?)))
    }

    pub fn waits_for_aggregate(&self) -> bool {
        self.waits_for_aggregate
    }

    /// When [`Self::next`] may have something to send although nothing else has happened.
    pub fn retry_at(&self) -> Option<Instant> {
        self.retry_at
    }

    pub fn next_ticket(&self) -> Ticket {
        self.first + self.entries.len() as u64
    }

    pub fn push(&mut self, message: Box<Message>, retry: Option<Retry>, now: Instant) {
        let ticket = self.next_ticket();
        let entry = Entry::new(message, retry, now);
        if entry.is_open() {
            self.ready.insert(ticket);
        } else if entry.state != State::Done {
            self.holding.insert_scheduled(ticket);
        }
        if let Some(key) = entry.key {
            self.aggregates.join(key);
        }
        if self.looked_up == ticket && (entry.key.is_none() || !self.has_held) {
            self.looked_up += 1;
        }
        self.bytes += entry.weight;
        self.entries.push_back(entry);
        self.advance_first_open();
    }

    /// Takes out the oldest message, which must be settled.
    pub fn pop(&mut self) -> Option<Entry> {
        let entry = self.entries.pop_front()?;
        debug_assert_eq!(entry.state, State::Done);
        self.first += 1;
        self.bytes -= entry.weight;
        if let Some(key) = entry.key {
            self.aggregates.leave(key);
        }
        Some(entry)
    }

    /// The next message to publish, which counts as in flight from here on.
    pub fn next(&mut self, now: Instant) -> Option<Ticket> {
        self.retry_at = self.retry_at.filter(|at| now < *at);
        self.waits_for_aggregate = false;
        if self.is_halted || self.retry_at.is_some() || (self.is_alone && self.in_flight > 0) {
            return None;
        }
        let ticket = self.first_sendable()?;
        let is_alone = !self.rules.to_stream && self.pipelining.must_go_alone(ticket, self.route(ticket));
        let passes_a_hold = self.rules.to_stream && self.holding.has_any_below(ticket);
        if passes_a_hold || self.in_flight >= self.pipelining.limit() || (is_alone && self.in_flight > 0) {
            return None;
        }
        self.ready.remove(&ticket);
        self.is_alone = is_alone;
        self.in_flight += 1;
        if let Some(aggregate) = self.aggregates.get(self.at(ticket).key) {
            aggregate.in_flight += 1;
        }
        let entry = self.at_mut(ticket);
        entry.state = State::InFlight;
        entry.attempts += 1;
        Some(ticket)
    }

    /// Parks or holds the messages at the head of `ready` until one comes whose aggregate lets it go.
    fn first_sendable(&mut self) -> Option<Ticket> {
        loop {
            let ticket = self.ready.first().copied().filter(|ticket| *ticket < self.looked_up)?;
            let entry = &self.entries[(ticket - self.first) as usize];
            // An operator's retry of this very message outranks the pause of its type.
            let is_paused = entry.message.event_type.as_ref().is_some_and(|kind| self.paused_types.contains(kind))
                && entry.retry.is_none_or(|retry| retry.revision == 0)
                || entry.message.row.as_ref().is_some_and(|row| self.waiting_tables.contains(&*row.table));
            let mut is_behind = false;
            if let Some(aggregate) = self.aggregates.get(entry.key) {
                if aggregate.in_flight >= self.rules.aggregate_limit() {
                    if self.rules.policy == Policy::Wait {
                        self.waits_for_aggregate = true;
                        return None;
                    }
                    aggregate.park(ticket);
                    self.ready.remove(&ticket);
                    continue;
                }
                is_behind = aggregate.must_hold(ticket);
            }
            if !is_paused && !is_behind {
                return Some(ticket);
            }
            self.ready.remove(&ticket);
            self.start_holding(ticket, if is_paused { HoldReason::Paused } else { HoldReason::Behind }, true);
        }
    }

    /// Returns whether the message was in flight. A verdict on any other is stale.
    pub fn acked(&mut self, ticket: Ticket, now: Instant) -> bool {
        if !self.take_from_flight(ticket) {
            return false;
        }
        self.pipelining.worked(self.route(ticket));
        self.at_mut(ticket).state = State::Done;
        self.advance_first_open();
        self.pass_turn(ticket);
        self.resume_after_refusal(now);
        true
    }

    /// Returns whether the message was in flight.
    pub fn refused(&mut self, ticket: Ticket, refusal: Refusal, now: Instant) -> bool {
        if !self.take_from_flight(ticket) {
            return false;
        }
        self.at_mut(ticket).refusal = Some(refusal.clone().into());
        if self.rules.policy == Policy::Wait {
            self.at_mut(ticket).state = State::Refused;
            self.is_halted = true;
            self.pipelining.shrink();
            self.resume_after_refusal(now);
        } else {
            self.start_holding(ticket, HoldReason::Refused(refusal), self.rules.policy == Policy::HoldAggregate);
        }
        true
    }

    /// The hold policies do not mind being overtaken, only a closed channel. A return or a nack leaves it open.
    pub fn channel_survived(&mut self, ticket: Ticket) {
        if self.rules.policy != Policy::Wait && self.entry(ticket).is_some() {
            self.pipelining.worked(self.route(ticket));
        }
    }

    /// The broker closed the channel over one of the messages in flight. Returns that one, if it went alone: one
    /// that was pipelined may be a bystander that happens to be the last unanswered.
    pub fn interrupted(&mut self) -> Option<Ticket> {
        let last = self.tickets_in(&State::InFlight).last();
        if let Some(culprit) = last.filter(|_| self.is_alone) {
            self.pipelining.found_culprit(self.route(culprit));
            return Some(culprit);
        }
        self.pipelining.suspect_all_below(last.map_or(0, |last| last + 1));
        self.disconnected();
        None
    }

    /// No more verdicts will come: everything unanswered is to be sent again.
    pub fn disconnected(&mut self) {
        self.pipelining.forget_routes();
        self.requeue();
    }

    /// An operator asked for the stuck message to be held. Declined while a retry of it is in flight.
    pub fn hold_stuck(&mut self) {
        let Some(Entry { state: State::Queued, refusal: Some(refusal), .. }) = self.stuck() else { return };
        let reason = HoldReason::Refused(Refusal::clone(refusal));
        self.retry_at = None;
        self.ready.remove(&self.first);
        self.start_holding(self.first, reason, false);
    }

    pub fn has_holds(&self) -> bool {
        !self.holding.storable().is_empty()
    }

    /// The messages to copy into the store, oldest first.
    pub fn holds(&self) -> Vec<Hold> {
        let holds = self.holding.storable().iter().filter_map(|ticket| {
            let Entry { message, state: State::Holding { reason, is_blocking }, retry, .. } = self.at(*ticket) else {
                return None;
            };
            let (message, reason) = (Message::clone(message), HoldReason::clone(reason));
            Some(Hold { ticket: *ticket, message, reason, is_blocking: *is_blocking, retry: *retry })
        });
        holds.collect()
    }

    pub fn stored(&mut self, hold: &Hold) {
        self.holding.stored(hold.ticket);
        self.at_mut(hold.ticket).state = State::Done;
        let next_ticket = self.next_ticket();
        let key = self.at(hold.ticket).key.filter(|_| hold.is_blocking);
        if let Some(aggregate) = self.aggregates.get(key) {
            aggregate.stored(hold.ticket);
            aggregate.held_below = next_ticket;
            // Retries come from the store, in its own order, and must not be held behind themselves.
            self.has_held |= hold.retry.is_none();
        }
    }

    /// The aggregates that the store has yet to be asked about.
    pub fn to_look_up(&self) -> Option<Vec<OrderingKey>> {
        let fresh = self.entries.range(self.looked_up.saturating_sub(self.first) as usize..);
        (self.looked_up < self.next_ticket()).then(|| fresh.filter_map(|entry| entry.key).collect())
    }

    pub fn found(&mut self, held: &[OrderingKey], below: Ticket, has_held: bool) {
        for key in held {
            if let Some(aggregate) = self.aggregates.get(Some(*key)) {
                aggregate.held_below = aggregate.held_below.max(below);
            }
        }
        self.has_held = has_held;
        self.looked_up = if has_held { below } else { self.next_ticket() };
    }

    fn at(&self, ticket: Ticket) -> &Entry {
        &self.entries[(ticket - self.first) as usize]
    }

    fn at_mut(&mut self, ticket: Ticket) -> &mut Entry {
        &mut self.entries[(ticket - self.first) as usize]
    }

    fn tickets_in(&self, state: &State) -> impl Iterator<Item = Ticket> {
        (self.first..).zip(&self.entries).filter(move |(_, entry)| entry.state == *state).map(|(ticket, _)| ticket)
    }

    /// Under a hold policy only a closed channel matters, and that depends on the exchange.
    fn route(&self, ticket: Ticket) -> u64 {
        let message = &self.at(ticket).message;
        if self.rules.policy == Policy::Wait { message.route } else { stable_hash(message.exchange.as_bytes()) }
    }

    fn take_from_flight(&mut self, ticket: Ticket) -> bool {
        let Some(entry) = self.entry(ticket).filter(|entry| entry.state == State::InFlight) else { return false };
        if let Some(aggregate) = self.aggregates.get(entry.key) {
            aggregate.in_flight -= 1;
        }
        self.in_flight -= 1;
        true
    }

    fn start_holding(&mut self, ticket: Ticket, reason: HoldReason, is_blocking: bool) {
        self.at_mut(ticket).state = State::Holding { reason: reason.into(), is_blocking };
        self.holding.insert(ticket);
        self.advance_first_open();
        if let Some(aggregate) = self.aggregates.get(self.at(ticket).key.filter(|_| is_blocking)) {
            aggregate.start_holding(ticket);
        }
        self.pass_turn(ticket);
    }

    fn advance_first_open(&mut self) {
        while self.entry(self.first_open).is_some_and(|entry| !entry.is_open()) {
            self.first_open += 1;
        }
        self.holding.allow_below(self.first_open);
    }

    fn pass_turn(&mut self, ticket: Ticket) {
        let aggregate = self.aggregates.get(self.at(ticket).key);
        if let Some(next) = aggregate.and_then(Aggregate::unpark) {
            self.ready.insert(next);
        }
    }

    /// Once every verdict is in, the refused messages start over, after a pause that goes by the oldest.
    fn resume_after_refusal(&mut self, now: Instant) {
        if !self.is_halted || self.in_flight > 0 {
            return;
        }
        let oldest = self.entries.iter().find(|entry| entry.state == State::Refused);
        self.retry_at = oldest.map(|entry| match entry.refusal.as_ref().map(|refusal| refusal.reason) {
            Some(Reason::Rejected | Reason::Unroutable) => now + backoff::brief(entry.attempts),
            _ => now + backoff::waiting(entry.attempts),
        });
        self.requeue();
    }

    fn requeue(&mut self) {
        for ticket in self.first..self.next_ticket() {
            if self.take_from_flight(ticket) || self.at(ticket).state == State::Refused {
                self.at_mut(ticket).state = State::Queued;
                self.ready.insert(ticket);
            }
        }
        self.is_halted = false;
    }
}
