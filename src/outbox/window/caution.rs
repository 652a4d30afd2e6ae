//! Decides which messages are too likely to be refused to be pipelined.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use crate::outbox::cursor::Ticket;

pub const CALM: Duration = Duration::from_secs(60);
const MAX_KNOWN_ROUTES: usize = 100_000;

#[derive(Debug, Default)]
pub struct Caution {
    known_routes: HashSet<u64>,
    careful_until: Option<Instant>,
    /// Tickets below this go one at a time, to find which of them made the broker close the channel.
    pub suspects_below: Ticket,
}

impl Caution {
    pub fn must_go_alone(&self, ticket: Ticket, route: u64, now: Instant) -> bool {
        ticket < self.suspects_below
            || self.careful_until.is_some_and(|until| now < until)
            || !self.known_routes.contains(&route)
    }

    pub fn trust(&mut self, route: u64) {
        if self.known_routes.len() == MAX_KNOWN_ROUTES {
            self.known_routes.clear();
        }
        self.known_routes.insert(route);
    }

    pub fn distrust(&mut self, route: u64) {
        self.known_routes.remove(&route);
    }

    pub fn distrust_all(&mut self) {
        self.known_routes.clear();
    }

    /// Every message goes alone until the broker has been calm for a while.
    pub fn be_careful(&mut self, now: Instant) {
        self.careful_until = Some(now + CALM);
    }

    pub fn calm_down(&mut self) {
        self.careful_until = None;
    }
}
