//! Drives the state machine as the relay's driver does: one event, and then read, publish and act.

use std::{collections::HashSet, mem, time::Instant};

use super::{
    World,
    broker::{Connection, Sent},
    database::{self, Work},
    plan::{Trouble, row_of},
    source::Source,
};
use crate::outbox::{
    Text,
    cursor::{Checkpoint, Ticket},
    delivery::{Action, Answer, BrokerEvent, Delivery, Ending, Policy, Rules, SourceEvent},
};

enum Link {
    Down,
    Connecting(Instant),
    Up(Connection),
}

pub struct Driver {
    delivery: Delivery,
    is_retrier: bool,
    source: Source,
    link: Link,
    work: Option<Work>,
    /// What the machine was last told.
    may_confirm: bool,
    paused_types: HashSet<Text>,
    rows_read: Vec<usize>,
    rows_sent: Vec<usize>,
    /// The newest message that has been sent.
    newest_sent: Option<Ticket>,
    is_cut_short: bool,
    has_given_up: bool,
    ending: Option<Ending>,
}

impl Driver {
    pub fn of_wal(world: &mut World) -> Self {
        let source = Source::wal(world);
        Self::start(world, source, false)
    }

    pub fn of_held(world: &mut World) -> Self {
        Self::start(world, Source::held(world.now), true)
    }

    fn start(world: &mut World, source: Source, is_retrier: bool) -> Self {
        let orders = database::orders(world, !is_retrier, None);
        let rules = world.plan.rules.clone();
        let delivery = if is_retrier {
            let rules =
                Rules { policy: Policy::HoldAggregate, max_messages: usize::MAX, max_bytes: usize::MAX, ..rules };
            Delivery::new(rules, Checkpoint::default(), false, orders.clone(), world.now)
        } else {
            Delivery::new(rules, world.database.recorded, world.database.blocks_any(), orders.clone(), world.now)
        };
        let mut driver = Self {
            delivery,
            is_retrier,
            source,
            link: Link::Down,
            work: None,
            may_confirm: orders.may_confirm,
            paused_types: orders.paused_types,
            rows_read: Vec::new(),
            rows_sent: Vec::new(),
            newest_sent: None,
            is_cut_short: false,
            has_given_up: false,
            ending: None,
        };
        driver.turn(world);
        driver
    }

    pub fn is_retrier(&self) -> bool {
        self.is_retrier
    }

    pub fn has_finished(&self) -> bool {
        self.ending.is_some()
    }

    pub fn has_drained_wal(&self) -> bool {
        self.ending == Some(Ending::Drained) && !self.is_retrier && !self.is_cut_short
    }

    pub fn wake_at(&self) -> Option<Instant> {
        let link = match &self.link {
            Link::Down => None,
            Link::Connecting(time) => Some(*time),
            Link::Up(connection) => connection.wake_at(),
        };
        let work = self.work.as_ref().map(|work| work.wake_at);
        let source = self.source.wake_at(self.delivery.wants_input());
        [self.delivery.deadline(), link, work, source].into_iter().flatten().min()
    }

    pub fn step(&mut self, world: &mut World) {
        if let Some(work) = self.work.as_mut().filter(|work| work.wake_at <= world.now) {
            if let Some(answer) = work.advance(world) {
                self.take_answer(world, answer);
            }
        } else {
            self.listen(world);
            self.source.fetch(world);
        }
        self.turn(world);
    }

    pub fn stop(&mut self, world: &mut World) {
        self.delivery.on_stop(world.now);
        self.turn(world);
    }

    pub fn kill(mut self, world: &mut World) {
        self.excuse_repeats(world);
        self.disconnect(world);
    }

    pub fn suffer(&mut self, world: &mut World) {
        if self.has_finished() {
            return;
        }
        if !self.is_retrier && world.strikes(world.plan.chances.end_source) {
            self.is_cut_short = true;
            self.source.end_now(world.now);
        }
        let Link::Up(connection) = &mut self.link else { return };
        connection.is_mute |= world.strikes(world.plan.chances.mute_link);
        let is_cut = world.strikes(world.plan.chances.cut_link) || connection.has_missed_heartbeats();
        if is_cut || world.plan.has(Trouble::BrokerDown, world.now) {
            world.note("a lost link");
            self.lose_link(world);
            self.turn(world);
        }
    }

    fn name(&self) -> &'static str {
        if self.is_retrier { "the retrier" } else { "the reader" }
    }

    fn take_answer(&mut self, world: &mut World, answer: Answer) {
        world.trace(format_args!("{} hears {answer:?}", self.name()));
        match &answer {
            Answer::Saved { may_confirm } => self.may_confirm = *may_confirm,
            Answer::Checked(orders) => {
                self.may_confirm = orders.may_confirm;
                self.paused_types = orders.paused_types.clone();
            }
            Answer::Found { .. } | Answer::Failed => {}
        }
        self.work = None;
        self.delivery.on_store(answer, world.now);
    }

    fn listen(&mut self, world: &mut World) {
        match &mut self.link {
            Link::Down => {}
            Link::Connecting(time) if world.now < *time => {}
            Link::Connecting(_) if world.plan.has(Trouble::BrokerDown, world.now) => self.lose_link(world),
            Link::Connecting(_) => {
                self.link = Link::Up(Connection::default());
                self.delivery.on_broker(BrokerEvent::Connected, world.now);
            }
            Link::Up(connection) => {
                for event in connection.events(world) {
                    world.trace(format_args!("{} hears {event:?}", self.name()));
                    self.delivery.on_broker(event, world.now);
                }
            }
        }
    }

    fn disconnect(&mut self, world: &mut World) {
        if let Link::Up(connection) = mem::replace(&mut self.link, Link::Down) {
            connection.close(world);
        }
    }

    fn lose_link(&mut self, world: &mut World) {
        self.disconnect(world);
        self.delivery.on_broker(BrokerEvent::Lost, world.now);
    }

    fn turn(&mut self, world: &mut World) {
        self.read(world);
        self.publish(world);
        self.act(world);
        assert!(self.delivery.deadline().is_none_or(|time| world.now < time), "a deadline that has passed stays");
    }

    fn read(&mut self, world: &World) {
        while self.delivery.wants_input()
            && let Some(event) = self.source.next(world.now)
        {
            if let SourceEvent::Message(message) | SourceEvent::Retry(message, _) = &event {
                self.rows_read.push(row_of(message));
            }
            self.delivery.on_source(event, world.now);
        }
        let window = self.delivery.window();
        assert!(window.len() <= window.rules().max_messages, "the window outgrows its limit");
    }

    fn publish(&mut self, world: &mut World) {
        let name = self.name();
        while let Link::Up(connection) = &mut self.link
            && connection.is_ready()
            && let Some(ticket) = self.delivery.poll_publish(world.now)
        {
            let window = self.delivery.window();
            let entry = window.entry(ticket).unwrap();
            let message = &entry.message;
            let row = row_of(message);
            world.trace(format_args!("{name} sends row {row} with ticket {ticket}"));
            assert!(!message.is_left_out && message.scheduled_for.is_none(), "row {row} is not to be sent");
            assert!(!self.paused_types.contains(&message.routing_key), "row {row} is of a paused type");
            if window.rules().policy == Policy::Wait && entry.attempts == 1 {
                assert!(self.newest_sent < Some(ticket), "row {row} is first sent out of commit order");
            }
            self.newest_sent = self.newest_sent.max(Some(ticket));
            self.rows_sent.push(row);
            let publishing_id = (window.rules().to_stream && !self.is_retrier).then_some(message.sequence);
            if let Err(refusal) = connection.send(world, Sent { ticket, row, publishing_id }) {
                self.delivery.on_broker(BrokerEvent::Unsendable(ticket, refusal), world.now);
            }
        }
    }

    fn act(&mut self, world: &mut World) {
        while let Some(action) = self.delivery.poll_action(world.now) {
            match action {
                Action::Settled(..) | Action::Refused(..) => {}
                Action::GaveUp(_) => {
                    world.note("a stop that gave up");
                    assert!(!world.plan.is_quiet, "a stop gives up though nothing is wrong");
                    self.has_given_up = true;
                }
                Action::Connect => {
                    assert!(matches!(self.link, Link::Down), "it connects twice");
                    self.link = Link::Connecting(world.soon());
                }
                Action::Disconnect(_) => {
                    world.note("a missed deadline for confirms");
                    self.lose_link(world);
                }
                Action::Store(request) => {
                    assert!(self.work.is_none(), "two requests are outstanding");
                    self.work = Some(Work::begin(world, request, !self.is_retrier));
                }
                Action::Confirm(position) => {
                    assert!(self.may_confirm, "it confirms while it counts as a synchronous standby");
                    self.confirm(world, position.checkpoint());
                }
                Action::Close(position) => {
                    self.confirm(world, position.checkpoint());
                    self.delivery.on_closed();
                }
                Action::Finish(ending) => self.finish(world, ending),
            }
        }
    }

    fn confirm(&mut self, world: &mut World, position: Checkpoint) {
        self.source.confirm(position, world.now);
        if !self.is_retrier {
            assert!(position <= world.database.recorded, "{position:?} is confirmed before it is recorded");
            assert!(position >= world.database.confirmed, "the confirmed position goes back");
            world.database.confirmed = position;
        }
    }

    fn finish(&mut self, world: &mut World, ending: Ending) {
        world.trace(format_args!("{} has finished: {ending:?}", self.name()));
        self.ending = Some(ending);
        assert!(self.work.is_none(), "it finishes with a request outstanding");
        if !self.is_retrier {
            assert_eq!(world.database.confirmed, world.database.recorded, "it finishes with the slot unconfirmed");
        }
        if self.has_drained_wal() {
            assert!(world.database.confirmed.lsn >= world.plan.last_commit(), "it is drained with rows in the slot");
        }
        if self.has_given_up {
            self.excuse_repeats(world);
        } else if self.is_cut_short {
            if self.rows_read.iter().any(|row| self.will_be_read_again(world, *row)) {
                world.note("a source that ends inside a transaction");
            }
            self.excuse_repeats(world);
        } else {
            self.check_clean_ending(world, ending);
        }
        self.disconnect(world);
    }

    fn check_clean_ending(&self, world: &mut World, ending: Ending) {
        if ending == Ending::Stopped {
            world.note("a clean stop");
        }
        assert_eq!(self.delivery.window().in_flight(), 0, "a clean stop would repeat what is in flight");
        for row in &self.rows_sent {
            // A retry that is refused stays in the store, and one that a fault has struck may too.
            let facts = &world.checker.rows[*row];
            let must_be_recorded = !self.is_retrier || (facts.is_acked && !facts.may_repeat);
            assert!(!must_be_recorded || !self.will_be_read_again(world, *row), "a clean stop would repeat row {row}");
        }
    }

    fn will_be_read_again(&self, world: &World, row: usize) -> bool {
        if self.is_retrier {
            world.database.has_open_copy(row)
        } else {
            world.plan.rows[row].commit > world.database.recorded.lsn
        }
    }

    /// What is recorded is never repeated, however the relay ends.
    fn excuse_repeats(&self, world: &mut World) {
        for row in &self.rows_read {
            if self.will_be_read_again(world, *row) {
                world.checker.rows[*row].may_repeat = true;
            }
        }
    }
}
