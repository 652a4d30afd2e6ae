//! How many messages may be in flight together, given how likely the broker is to refuse one.

use foldhash::HashSet;

use crate::outbox::cursor::Ticket;

const MAX_KNOWN_ROUTES: usize = 100_000;
/// What a new route that worked adds to the novelty. A message on a known route takes one away.
const NEW_ROUTE: u32 = 64;
/// At this novelty new routes are the rule, as with a key for each message, and are no longer tried alone.
const USUAL: u32 = 32 * NEW_ROUTE;

#[derive(Debug)]
pub struct Pipelining {
    /// Routes that have worked on this connection.
    known_routes: HashSet<u64>,
    /// At most twice `USUAL`.
    novelty: u32,
    /// At least 1. Each acknowledgement adds one, so it doubles with each clean round trip.
    limit: usize,
    /// Tickets below this go one at a time, to find which of them made the broker close the channel.
    suspects_below: Ticket,
}

impl Default for Pipelining {
    fn default() -> Self {
        Self { known_routes: HashSet::default(), novelty: 0, limit: usize::MAX, suspects_below: 0 }
    }
}

impl Pipelining {
    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn must_go_alone(&self, ticket: Ticket, route: u64) -> bool {
        ticket < self.suspects_below || (self.novelty < USUAL && !self.known_routes.contains(&route))
    }

    pub fn worked(&mut self, route: u64) {
        self.limit = self.limit.saturating_add(1);
        if self.known_routes.len() == MAX_KNOWN_ROUTES {
            self.known_routes.clear();
        }
        if self.known_routes.insert(route) {
            self.novelty = (self.novelty + NEW_ROUTE).min(2 * USUAL);
        } else {
            self.novelty = self.novelty.saturating_sub(1);
        }
    }

    pub fn shrink(&mut self) {
        self.limit = 1;
    }

    pub fn suspect_all_below(&mut self, ticket: Ticket) {
        self.suspects_below = ticket;
    }

    pub fn found_culprit(&mut self, route: u64) {
        self.suspects_below = 0;
        self.novelty = 0;
        self.known_routes.remove(&route);
    }

    pub fn forget_routes(&mut self) {
        self.known_routes.clear();
        self.novelty = 0;
    }
}
