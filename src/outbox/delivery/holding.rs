//! The messages that are on their way into the store, and which of them may go in now.
//!
//! A held copy can be retried at any moment. So a message goes in only once no earlier one is open. Otherwise an
//! earlier one that a lost link sends round again would arrive after it.

use std::collections::BTreeSet;

use crate::outbox::cursor::Ticket;

#[derive(Debug, Default)]
pub struct Holding {
    storable: BTreeSet<Ticket>,
    /// Those that come after an open one.
    deferred: BTreeSet<Ticket>,
}

impl Holding {
    pub fn insert(&mut self, ticket: Ticket) {
        self.deferred.insert(ticket);
    }

    /// A scheduled message owes no order to any other, so all those in the window can go in with one save.
    pub fn insert_scheduled(&mut self, ticket: Ticket) {
        self.storable.insert(ticket);
    }

    /// No ticket below this one is open.
    pub fn allow_below(&mut self, first_open: Ticket) {
        while let Some(ticket) = self.deferred.first().copied().filter(|ticket| *ticket < first_open) {
            self.deferred.remove(&ticket);
            self.storable.insert(ticket);
        }
    }

    pub fn stored(&mut self, ticket: Ticket) {
        self.storable.remove(&ticket);
    }

    pub fn storable(&self) -> &BTreeSet<Ticket> {
        &self.storable
    }

    pub fn has_any_below(&self, ticket: Ticket) -> bool {
        self.storable.first().into_iter().chain(self.deferred.first()).any(|held| *held < ticket)
    }
}
