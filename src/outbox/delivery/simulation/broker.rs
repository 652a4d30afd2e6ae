//! A model of one connection to the broker. Messages are taken in order, and verdicts come back in any.

use std::{collections::VecDeque, time::Instant};

use super::{
    World,
    plan::{EVENT_TYPES, Flaw, Trouble},
};
use crate::outbox::{
    cursor::Ticket,
    delivery::BrokerEvent,
    refusal::{Reason, Refusal},
};

#[derive(Clone, Copy)]
pub struct Sent {
    pub ticket: Ticket,
    pub row: usize,
    /// Held messages go to a stream without one.
    pub publishing_id: Option<u64>,
}

#[derive(Default)]
pub struct Connection {
    /// The message whose exchange is being declared. Meanwhile nothing is sent, and nothing is heard.
    preparing: Option<(Instant, Sent)>,
    outbound: VecDeque<(Instant, Sent)>,
    /// In order of time.
    inbound: VecDeque<(Instant, BrokerEvent)>,
    unanswered: Vec<Sent>,
    /// The broker has closed the channel, and the relay has yet to hear of it.
    is_closed: bool,
    is_blocked: bool,
    has_heard_of_alarm: bool,
    /// Nothing comes back any more.
    pub is_mute: bool,
}

fn refusal(reason: Reason) -> Refusal {
    Refusal::new(reason, "")
}

impl Connection {
    pub fn is_ready(&self) -> bool {
        self.preparing.is_none()
    }

    /// Under an alarm the machine sets no deadline, and only the link's heartbeats show that the broker has gone.
    pub fn has_missed_heartbeats(&self) -> bool {
        self.is_mute && self.has_heard_of_alarm
    }

    pub fn wake_at(&self) -> Option<Instant> {
        let heard_at = match self.preparing {
            _ if self.is_mute => None,
            Some((time, _)) => Some(time),
            None => self.inbound.front().map(|(time, _)| *time),
        };
        heard_at.into_iter().chain(self.outbound.front().map(|(time, _)| *time)).min()
    }

    pub fn send(&mut self, world: &mut World, sent: Sent) -> Result<(), Refusal> {
        match world.plan.flaw(sent.row, world.now) {
            Some(Flaw::Unsendable) => {
                world.note("an unsendable message");
                world.checker.refused(&world.plan, sent.row);
                return Err(refusal(Reason::Invalid));
            }
            Some(Flaw::NoExchange) => self.preparing = Some((world.soon(), sent)),
            _ => self.write(world, sent),
        }
        Ok(())
    }

    /// What the relay hears now.
    pub fn events(&mut self, world: &mut World) -> Vec<BrokerEvent> {
        while let Some((_, sent)) = self.outbound.pop_front_if(|(time, _)| *time <= world.now) {
            self.receive(world, sent);
        }
        let mut events = Vec::new();
        if self.is_mute {
            return events;
        }
        if let Some((_, sent)) = self.preparing.take_if(|(time, _)| *time <= world.now) {
            if world.plan.flaw(sent.row, world.now).is_some() {
                world.checker.refused(&world.plan, sent.row);
                events.push(BrokerEvent::Unsendable(sent.ticket, refusal(Reason::NoDestination)));
            } else {
                self.write(world, sent);
            }
            return events;
        }
        while self.is_ready()
            && let Some((_, event)) = self.inbound.pop_front_if(|(time, _)| *time <= world.now)
        {
            self.hear(world, &event);
            events.push(event);
        }
        events
    }

    /// Some of what was on its way still arrives.
    pub fn close(mut self, world: &mut World) {
        self.give_up_on_verdicts(world);
        while world.random.bool()
            && let Some((_, sent)) = self.outbound.pop_front()
        {
            self.receive(world, sent);
        }
    }

    fn write(&mut self, world: &mut World, sent: Sent) {
        self.unanswered.push(sent);
        self.outbound.push_back((world.soon(), sent));
    }

    fn receive(&mut self, world: &mut World, sent: Sent) {
        if self.is_closed {
            return;
        }
        let alarm_end = world.plan.end_of(Trouble::Alarm, world.now);
        if self.is_blocked != alarm_end.is_some() {
            self.is_blocked = alarm_end.is_some();
            self.say(world.now, BrokerEvent::Blocked(self.is_blocked));
        }
        if let Some(end) = alarm_end {
            world.note("an alarm");
            return self.outbound.push_front((end, sent));
        }
        let is_full = !world.plan.rules.to_stream && world.plan.has(Trouble::FullQueue, world.now);
        let flaw =
            if is_full && world.random.bool() { Some(Flaw::Nacked) } else { world.plan.flaw(sent.row, world.now) };
        let verdict = match flaw {
            Some(Flaw::Returned) => {
                world.note("a return");
                world.checker.rows[sent.row].may_be_passed |= needs_no_queue(world, sent.row);
                BrokerEvent::Refused(sent.ticket, refusal(Reason::Unroutable))
            }
            Some(Flaw::Nacked) => {
                world.note("a nack");
                BrokerEvent::Refused(sent.ticket, refusal(Reason::Rejected))
            }
            Some(Flaw::ClosesChannel) => {
                world.note("a closed channel");
                self.is_closed = true;
                BrokerEvent::Interrupted(refusal(Reason::Forbidden))
            }
            _ => {
                append(world, sent);
                BrokerEvent::Acked(sent.ticket)
            }
        };
        if flaw.is_some() {
            world.checker.refused(&world.plan, sent.row);
        }
        self.say(world.soon(), verdict);
    }

    fn say(&mut self, time: Instant, event: BrokerEvent) {
        let place = self.inbound.partition_point(|(other, _)| *other <= time);
        self.inbound.insert(place, (time, event));
    }

    fn hear(&mut self, world: &mut World, event: &BrokerEvent) {
        match event {
            BrokerEvent::Acked(ticket) => world.checker.rows[self.answered(*ticket)].is_acked = true,
            BrokerEvent::Refused(ticket, refusal) => {
                let row = self.answered(*ticket);
                if refusal.reason == Reason::Unroutable && needs_no_queue(world, row) {
                    world.note("an allowed return");
                    world.checker.rows[row].is_unrouted = true;
                }
            }
            BrokerEvent::Blocked(is_blocked) => self.has_heard_of_alarm = *is_blocked,
            BrokerEvent::Interrupted(_) => {
                self.give_up_on_verdicts(world);
                self.inbound.retain(|(_, event)| matches!(event, BrokerEvent::Blocked(_)));
                self.outbound.clear();
                self.is_closed = false;
            }
            _ => {}
        }
    }

    /// Returns the message's row.
    fn answered(&mut self, ticket: Ticket) -> usize {
        let place = self.unanswered.iter().position(|sent| sent.ticket == ticket).unwrap();
        self.unanswered.swap_remove(place).row
    }

    fn give_up_on_verdicts(&mut self, world: &mut World) {
        for sent in self.unanswered.drain(..) {
            world.checker.rows[sent.row].may_repeat = true;
        }
    }
}

fn needs_no_queue(world: &World, row: usize) -> bool {
    world.plan.rows[row].message.routing_key == EVENT_TYPES[2]
}

fn append(world: &mut World, sent: Sent) {
    if let Some(id) = sent.publishing_id {
        if id <= world.last_publishing_id {
            return world.trace(format_args!("the stream drops row {}", sent.row));
        }
        world.last_publishing_id = id;
    }
    world.trace(format_args!("row {} arrives", sent.row));
    world.checker.arrived(&world.plan, sent.row);
}
