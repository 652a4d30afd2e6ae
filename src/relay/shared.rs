//! What the parts of one session share.

use std::{
    cell::{Cell, RefCell},
    collections::HashSet,
    time::Instant,
};

use tokio_util::sync::CancellationToken;

use super::{Options, delivery::Delivery, progress::Progress};
use crate::{
    outbox::{
        Text,
        cursor::{Checkpoint, Confirmable},
        lsn::Lsn,
        window::{Entry, Outcome},
    },
    postgres::{outbox_table::OutboxTable, server::Server, sql::Sql},
};

/// Reading pauses while this many delivered rows wait to be marked.
const MAX_UNMARKED: usize = 50_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// By a signal, or to yield to a command.
    Stopped,
    Drained,
}

pub struct Session<'a> {
    pub options: &'a Options,
    pub progress: &'a Progress,
    pub server: &'a Server,
    /// For set-up, and then the keeper's alone.
    pub sql: &'a Sql,
    pub outbox: &'a OutboxTable,
    pub stop: &'a CancellationToken,
    /// Whether the role may use the `outbox_cdc` schema.
    pub has_state: bool,
    pub ledger: Ledger,
    pub held: Signals,
}

impl Session<'_> {
    pub fn delivery<'a>(&'a self, from: Checkpoint, settle: &'a dyn Fn(Entry, Outcome)) -> Delivery<'a> {
        Delivery::new(self.progress, self.options.rules, &self.outbox.definition.allow_unroutable, from, settle)
    }
}

/// What the keeper and the rest of the session tell each other.
#[derive(Default)]
pub struct Ledger {
    /// The newest position of the cursor that may be confirmed to the slot.
    pub recorded: Cell<Option<Confirmable>>,
    /// When the walsender last gave a sign of life.
    pub heard_at: Cell<Option<Instant>>,
    pub read_to: Cell<Lsn>,
    pub marks_rows: Cell<bool>,
    pub unmarked: RefCell<Vec<Text>>,
    pub doubted: RefCell<HashSet<Text>>,
    pub undoubted: RefCell<Vec<Text>>,
    pub has_settled: Cell<bool>,
}

impl Ledger {
    pub fn settle(&self, entry: Entry, outcome: Outcome) {
        self.has_settled.set(true);
        let mut doubted = self.doubted.borrow_mut();
        if !doubted.is_empty() {
            self.undoubted.borrow_mut().extend(doubted.take(&entry.message.id));
        }
        if self.marks_rows.get() && outcome != Outcome::Held {
            self.unmarked.borrow_mut().push(entry.message.id);
        }
    }

    pub fn has_room(&self) -> bool {
        self.unmarked.borrow().len() < MAX_UNMARKED
    }
}

/// What the holder and the retrier tell each other.
#[derive(Default)]
pub struct Signals {
    /// Until something is held, the retrier needs no connection.
    pub any_held: Cell<bool>,
    /// The retrier has released messages, so some aggregates may be free again.
    pub released: Cell<bool>,
    /// The retrier's last look found nothing to try.
    pub nothing_due: Cell<bool>,
}

impl Signals {
    pub fn is_idle(&self) -> bool {
        !self.any_held.get() || self.nothing_due.get()
    }
}
