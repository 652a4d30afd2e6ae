//! What the window knows about each aggregate that has a message in it. Held aggregates without one are known only
//! to the store, so memory does not grow with their number.

use std::collections::{BTreeSet, HashMap, VecDeque};

use crate::outbox::{cursor::Ticket, message::OrderingKey};

#[derive(Debug, Default)]
pub struct Aggregate {
    /// Its messages in the window. Never 0.
    members: usize,
    pub in_flight: usize,
    /// Under `hold-aggregate`: messages that have stepped aside until one in flight is answered, oldest first.
    pub parked: VecDeque<Ticket>,
    /// Its blocking messages that are on their way into the store.
    pub unstored: BTreeSet<Ticket>,
    /// The store has had a blocking message of it that comes before the tickets below this one.
    pub held_below: Ticket,
}

impl Aggregate {
    /// A message that is sent again after a lost link can be older than a held one, and is not behind it.
    pub fn must_hold(&self, ticket: Ticket) -> bool {
        self.unstored.first().is_some_and(|held| *held < ticket) || ticket < self.held_below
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
