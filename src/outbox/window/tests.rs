use std::time::Duration;

use proptest::prelude::*;

use super::{caution::CALM, *};
use crate::outbox::refusal::Reason;

fn window(policy: Policy) -> Window {
    Window::new(Rules { policy, max_messages: 16, max_bytes: 1000, to_stream: false }, Checkpoint::default())
}

fn message(aggregate: u8, route: u64) -> Message {
    Message { aggregate_id: Some(aggregate.to_string().into()), route, ..Message::default() }
}

fn sendable(window: &mut Window, now: Instant) -> Vec<Ticket> {
    std::iter::from_fn(|| window.next(now)).collect()
}

fn refusal() -> Refusal {
    Refusal::new(Reason::Rejected, "full")
}

/// Messages 1 to 3 in flight on a route that message 0 has proved.
fn pipelined(policy: Policy, now: Instant) -> Window {
    let mut window = window(policy);
    for aggregate in 0..4 {
        window.push(message(aggregate, 1), now);
    }
    assert_eq!(sendable(&mut window, now), [0]);
    window.acked(0, Outcome::Published, now);
    assert!(window.pop_settled().is_some());
    assert_eq!(sendable(&mut window, now), [1, 2, 3]);
    window
}

#[test]
fn the_first_message_on_a_route_waits_for_an_empty_wire_and_goes_alone() {
    let now = Instant::now();
    let mut window = pipelined(Policy::Wait, now);
    window.push(message(0, 2), now);
    window.push(message(0, 1), now);
    assert_eq!(sendable(&mut window, now), [0; 0]);
    (1..4).for_each(|ticket| window.acked(ticket, Outcome::Published, now));
    assert_eq!(sendable(&mut window, now), [4]);
}

#[test]
fn what_overtook_a_refused_message_follows_it_once_more_one_at_a_time() {
    let now = Instant::now();
    let mut window = pipelined(Policy::Wait, now);
    window.refused(1, refusal(), now);
    (2..4).for_each(|ticket| window.acked(ticket, Outcome::Published, now));
    assert!(window.pop_settled().is_none() && window.next(now).is_none());

    let later = now + Duration::from_secs(5);
    for ticket in 1..4 {
        assert_eq!(sendable(&mut window, later), [ticket]);
        window.acked(ticket, Outcome::Published, later);
    }
    for _ in 0..2 {
        window.push(message(0, 1), now);
    }
    assert_eq!(sendable(&mut window, now + CALM), [4, 5]);
}

#[test]
fn a_closed_channel_blames_only_a_message_that_was_alone() {
    let now = Instant::now();
    let mut window = pipelined(Policy::HoldMessage, now);
    assert_eq!(window.interrupted(refusal(), now), None);
    assert_eq!(sendable(&mut window, now), [1]);
    window.acked(1, Outcome::Published, now);
    assert_eq!(sendable(&mut window, now), [2]);
    assert_eq!(window.interrupted(refusal(), now), Some(2));
    assert_eq!(window.to_hold().count(), 1);
}

#[test]
fn on_a_stream_nothing_passes_a_message_until_its_held_copy_is_stored() {
    let now = Instant::now();
    let mut window = window(Policy::HoldMessage);
    window.rules.to_stream = true;
    for aggregate in 0..2 {
        window.push(message(aggregate, 1), now);
    }
    assert_eq!(window.next(now), Some(0));
    window.unsendable(0, refusal(), now);
    assert_eq!(window.next(now), None);
    window.stored(1);
    assert_eq!(window.next(now), Some(1));
}

#[test]
fn the_window_is_bounded_by_bytes_as_well_as_count() {
    let mut window = window(Policy::Wait);
    window.push(Message { body: vec![0; 1000].into(), ..Message::default() }, Instant::now());
    assert!(!window.has_room());
}

proptest! {
    #![proptest_config(crate::seeded())]

    /// A broker that answers in any order, refuses at will and drops the connection.
    #[test]
    fn every_message_settles_once_and_in_the_order_that_its_policy_promises(
        policy in prop::sample::select(vec![Policy::Wait, Policy::HoldAggregate, Policy::HoldMessage]),
        aggregates in prop::collection::vec(0..4u8, 1..40),
        seed in any::<u64>(),
    ) {
        let (mut random, mut window, mut now) = (fastrand::Rng::with_seed(seed), window(policy), Instant::now());
        let (mut unread, mut flying, mut settled) = (aggregates.iter(), Vec::new(), 0);
        // Tickets in the order that the broker, or the store of held messages, took them.
        let (mut taken, mut held_aggregates) = (Vec::<Ticket>::new(), HashSet::new());
        for step in 0.. {
            prop_assert!(step < 100_000, "the window is stuck");
            now += Duration::from_secs(random.u64(0..20));
            if window.has_room() && let Some(aggregate) = unread.next() {
                window.push(message(*aggregate, u64::from(aggregate % 2)), now);
            }
            flying.extend(sendable(&mut window, now));
            match random.u8(0..20) {
                0 => {
                    flying.clear();
                    window.disconnected();
                }
                1 if !flying.is_empty() => {
                    flying.clear();
                    window.interrupted(refusal(), now);
                }
                2..6 => {
                    taken.extend(&window.holding);
                    held_aggregates.extend(window.holding.iter().map(|ticket| aggregates[*ticket as usize]));
                    window.stored(window.holding.len());
                }
                6..8 if !flying.is_empty() => {
                    window.refused(flying.swap_remove(random.usize(..flying.len())), refusal(), now);
                }
                8..14 if !flying.is_empty() => {
                    let ticket = flying.swap_remove(random.usize(..flying.len()));
                    let is_held = held_aggregates.contains(&aggregates[ticket as usize]);
                    prop_assert!(policy != Policy::HoldAggregate || !is_held);
                    taken.push(ticket);
                    window.acked(ticket, Outcome::Published, now);
                }
                _ => {}
            }
            while let Some((_, outcome)) = window.pop_settled() {
                prop_assert!(taken.contains(&settled) && (policy != Policy::Wait || outcome == Outcome::Published));
                settled += 1;
            }
            prop_assert_eq!(window.in_flight(), flying.len());
            if settled == aggregates.len() as u64 {
                break;
            }
        }
        for aggregate in (0..4).filter(|_| policy == Policy::HoldAggregate) {
            prop_assert!(taken.iter().filter(|ticket| aggregates[**ticket as usize] == aggregate).is_sorted());
        }
    }
}
