//! How fast the machine goes, counted in round trips. The simulation checks what it may and may not do.

use std::{
    iter,
    time::{Duration, Instant},
};

use super::{BrokerEvent, Delivery, Orders, Rules, SourceEvent};
use crate::outbox::{
    cursor::{Checkpoint, Ticket},
    message::Message,
    refusal::{Reason, Refusal},
};

const ROUND_TRIP: Duration = Duration::from_millis(10);

struct Bench {
    delivery: Delivery,
    now: Instant,
}

impl Bench {
    fn new() -> Self {
        let now = Instant::now();
        let mut delivery = Delivery::new(Rules::standard(false), Checkpoint::default(), false, Orders::default(), now);
        delivery.on_broker(BrokerEvent::Connected, now);
        Self { delivery, now }
    }

    fn read(&mut self, aggregate: u64, route: u64) {
        let message = Message { aggregate_id: Some(aggregate.to_string().into()), route, ..Message::default() };
        self.delivery.on_source(SourceEvent::Message(message.into()), self.now);
    }

    /// Returns how many messages were in flight.
    fn round_trip(&mut self, verdict: impl Fn(Ticket) -> BrokerEvent) -> usize {
        let sent: Vec<Ticket> = iter::from_fn(|| self.delivery.poll_publish(self.now)).collect();
        self.now += ROUND_TRIP;
        for ticket in &sent {
            self.delivery.on_broker(verdict(*ticket), self.now);
        }
        sent.len()
    }

    /// Returns how many messages were in flight in each round trip.
    fn deliver_all(&mut self) -> Vec<usize> {
        iter::repeat_with(|| self.round_trip(BrokerEvent::Acked)).take_while(|sent| *sent > 0).collect()
    }
}

#[test]
fn the_window_doubles_with_each_round_trip_within_a_second_of_the_last_nack() {
    let mut bench = Bench::new();
    for aggregate in 0..1024 {
        bench.read(aggregate, 0);
    }
    assert_eq!(bench.round_trip(BrokerEvent::Acked), 1);
    for attempt in 0..30 {
        let sent = bench.round_trip(|ticket| BrokerEvent::Refused(ticket, Refusal::new(Reason::Rejected, "full")));
        assert_eq!(sent, if attempt == 0 { 1023 } else { 1 });
        bench.now += Duration::from_millis(900);
    }
    assert_eq!(bench.deliver_all(), [1, 2, 4, 8, 16, 32, 64, 128, 256, 512]);
}

#[test]
fn a_run_of_new_routes_does_not_go_one_at_a_time() {
    let mut bench = Bench::new();
    for number in 0..1000 {
        bench.read(number, number);
    }
    assert_eq!(bench.deliver_all(), [vec![1; 32], vec![968]].concat());
}

#[test]
fn a_slowdown_is_reported_while_it_lasts_and_not_at_the_next_message() {
    let mut bench = Bench::new();
    for _ in 0..290 {
        bench.read(7, 0);
    }
    assert_eq!(bench.deliver_all(), [1; 290]);
    assert!(bench.delivery.is_slowed_by_order(bench.now));

    bench.now += Duration::from_secs(3600);
    bench.read(7, 0);
    bench.deliver_all();
    assert!(!bench.delivery.is_slowed_by_order(bench.now));
}

#[test]
fn reading_pauses_behind_a_waiting_aggregate_only_while_the_broker_has_plenty_to_do() {
    for (aggregates, wants_input) in [(10, true), (1000, false)] {
        let mut bench = Bench::new();
        bench.read(0, 0);
        bench.deliver_all();
        for number in 0..=aggregates {
            bench.read(number % aggregates, 0);
        }
        let sent: Vec<Ticket> = iter::from_fn(|| bench.delivery.poll_publish(bench.now)).collect();
        assert_eq!(sent.len() as u64, aggregates);
        assert_eq!(bench.delivery.wants_input(), wants_input);

        bench.delivery.on_broker(BrokerEvent::Lost, bench.now);
        assert!(bench.delivery.wants_input());
    }
}
