//! What goes into the state machine, and what comes out.

use std::{collections::HashSet, sync::Arc, time::Duration};

use super::{Confirmable, Entry};
use crate::outbox::{
    Text,
    cursor::{Checkpoint, Ticket},
    message::{Message, OrderingKey},
    receipt::RowKey,
    refusal::Refusal,
};

#[derive(Debug)]
pub enum SourceEvent {
    Begin,
    Message(Box<Message>),
    /// A held message that is due for another attempt.
    Retry(Box<Message>, Retry),
    Commit(Checkpoint),
    /// The source has handed over everything up to here, unless a transaction is open.
    Reached(Checkpoint),
    /// Nothing more will come.
    End,
}

/// A held message's place in the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retry {
    pub seq: i64,
    /// Counts an operator's changes, so that the verdict on an older version is not recorded.
    pub revision: i32,
    /// The attempts before this one.
    pub attempts: u32,
    pub key: Option<OrderingKey>,
}

#[derive(Debug)]
pub enum BrokerEvent {
    Connected,
    /// The connection ended, or could not be made. No message in flight will get a verdict.
    Lost,
    Acked(Ticket),
    /// The broker returned or rejected the message.
    Refused(Ticket, Refusal),
    /// The message could not be sent at all.
    Unsendable(Ticket, Refusal),
    /// The channel was closed over one of the messages in flight. None of them will get a verdict.
    Interrupted(Refusal),
    /// A memory or disk alarm began or ended.
    Blocked(bool),
}

/// How a message was settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Published,
    /// No queue was bound, and the operator allowed that.
    Unrouted,
    /// It matches `--skip-when`.
    LeftOut,
    /// Its copy is committed in the store.
    Held,
}

/// Why a message is set aside.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HoldReason {
    Refused(Refusal),
    /// An earlier message of its aggregate is held.
    Behind,
    /// An operator has set its event type aside, or its table waits.
    Paused,
    /// Its row asks for it to be sent later.
    Scheduled,
}

/// A message on its way into the store.
#[derive(Debug)]
pub struct Hold {
    pub ticket: Ticket,
    pub message: Message,
    pub reason: HoldReason,
    /// Whether later messages of its aggregate must queue behind it.
    pub is_blocking: bool,
    /// Set if it came from the store.
    pub retry: Option<Retry>,
}

/// A message that needs no more sending.
#[derive(Debug)]
pub struct Receipt {
    pub row: Option<RowKey>,
    /// Never [`Outcome::Held`].
    pub outcome: Outcome,
    /// The held copy that this closes.
    pub released: Option<Retry>,
}

/// To be written in one transaction. Writing it twice does no harm.
#[derive(Debug)]
pub struct Save {
    pub checkpoint: Checkpoint,
    pub receipts: Vec<Receipt>,
    pub holds: Vec<Hold>,
}

/// Work for the database. One request is outstanding at a time.
#[derive(Clone, Debug)]
pub enum Request {
    Save(Arc<Save>),
    /// Which of these aggregates have held messages? The answer is for the tickets below the one given.
    Lookup(Vec<OrderingKey>, Ticket),
    /// What have operators asked for? Names the message that delivery is waiting on, if any.
    Check(Option<Box<Message>>),
}

#[derive(Debug)]
pub enum Answer {
    Saved {
        /// False while Postgres could take the relay for a synchronous standby.
        may_confirm: bool,
    },
    Found {
        held: Vec<OrderingKey>,
        /// Whether any aggregate at all is held.
        has_held: bool,
    },
    Checked(Orders),
    /// The request may or may not have taken effect.
    Failed,
}

/// What the database says about how to go on.
#[derive(Clone, Debug, Default)]
pub struct Orders {
    pub may_confirm: bool,
    /// The message that the check named is to be held.
    pub hold_stuck: bool,
    pub paused_types: HashSet<Text>,
    /// Their older rows have yet to be sent.
    pub waiting_tables: HashSet<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The source ended, and everything in it is settled, recorded and confirmed.
    Drained,
    /// A stop was asked for. What is settled is recorded and confirmed, and the source keeps the rest.
    Stopped,
}

#[derive(Debug)]
pub enum Action {
    Connect,
    /// The broker has left every message in flight unanswered for this long. Answer with [`BrokerEvent::Lost`].
    Disconnect(Duration),
    /// Answer with an [`Answer`].
    Store(Request),
    Confirm(Confirmable),
    /// End the source, and report once it has surely taken this position.
    Close(Confirmable),
    Finish(Ending),
    /// The rest are only for logs and metrics.
    Settled(Entry, Outcome),
    Refused(Ticket, Refusal),
    /// A stop has run out of patience, with this many messages unsettled.
    GaveUp(usize),
}
