//! What the window knows about each aggregate that has a message in it. Held aggregates without one are known only
//! to the store, so memory does not grow with their number.

use std::collections::{BTreeSet, VecDeque};

use foldhash::HashMap;

use crate::outbox::{cursor::Ticket, message::OrderingKey};

#[derive(Debug, Default)]
pub struct Aggregate {
    /// Its messages in the window. Never 0.
    members: usize,
    pub in_flight: usize,
    /// The store has had a blocking message of it that comes before the tickets below this one.
    pub held_below: Ticket,
    /// Few aggregates have any.
    waiting: Option<Box<Waiting>>,
}

#[derive(Debug, Default)]
struct Waiting {
    /// Under `hold-aggregate`: messages that have stepped aside until one in flight is answered, oldest first.
    parked: VecDeque<Ticket>,
    /// Blocking messages that are on their way into the store.
    unstored: BTreeSet<Ticket>,
}

impl Aggregate {
    /// A message that is sent again after a lost link can be older than a held one, and is not behind it.
    pub fn must_hold(&self, ticket: Ticket) -> bool {
        let first_unstored = self.waiting.as_ref().and_then(|waiting| waiting.unstored.first());
        first_unstored.is_some_and(|held| *held < ticket) || ticket < self.held_below
    }

    pub fn park(&mut self, ticket: Ticket) {
        self.waiting.get_or_insert_default().parked.push_back(ticket);
    }

    pub fn unpark(&mut self) -> Option<Ticket> {
        self.waiting.as_mut()?.parked.pop_front()
    }

    pub fn start_holding(&mut self, ticket: Ticket) {
        self.waiting.get_or_insert_default().unstored.insert(ticket);
    }

    pub fn stored(&mut self, ticket: Ticket) {
        self.waiting.get_or_insert_default().unstored.remove(&ticket);
    }
}

#[derive(Debug, Default)]
pub struct Aggregates(HashMap<OrderingKey, Aggregate>);

impl Aggregates {
    pub fn join(&mut self, key: OrderingKey) {
        self.0.entry(key).or_default().members += 1;
    }

    pub fn leave(&mut self, key: OrderingKey) {
        let Some(aggregate) = self.0.get_mut(&key) else { return };
        aggregate.members -= 1;
        if aggregate.members == 0 {
            self.0.remove(&key);
        }
    }

    /// A message without an aggregate has no key, and owes no order to any other.
    pub fn get(&mut self, key: Option<OrderingKey>) -> Option<&mut Aggregate> {
        self.0.get_mut(&key?)
    }
}
