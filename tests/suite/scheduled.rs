//! Rows whose `available_at` is in the future.

use std::{collections::BTreeSet, ops::RangeInclusive};

use crate::{streams::Streamed, support::*};

/// Longer than the relay takes to store a message, even on a busy machine.
const SOON: &str = "4 seconds";

fn schedule(scene: &Scene, numbers: RangeInclusive<u64>, delay: &str) {
    scene.insert_with(numbers, &[("available_at", &format!("now() + interval '{delay}'"))]);
}

/// Waits for the messages. Each time that it finds one in the queue, it asks Postgres whether its time has come.
#[track_caller]
fn expect_none_early(scene: &Scene, numbers: RangeInclusive<u64>) {
    wait_for("the scheduled messages", || {
        let arrived: BTreeSet<u64> = scene.arrived().into_iter().collect();
        let early = scene.pg.column(&format!(
            "SELECT outbox_id FROM outbox_messages
             WHERE available_at > clock_timestamp() AND right(outbox_id::text, 12)::int = ANY('{arrived:?}')"
        ));
        assert!(early.is_empty(), "sent early: {early:?}");
        numbers.clone().all(|number| arrived.contains(&number))
    });
}

#[test]
fn a_scheduled_message_is_sent_at_its_time_and_once() {
    let scene = Scene::new();
    let _relay = scene.relay(&[]);
    scene.insert_with(1..=3, &[("available_at", &format!("now() + interval '{SOON}' + (3 - n) * interval '0.4 s'"))]);
    expect_none_early(&scene, 1..=3);
    assert_eq!(scene.take(3).iter().map(|message| message.number()).collect::<Vec<_>>(), [3, 2, 1]);
    scene.pg.wait_until("(SELECT count(closed_at) = 3 FROM outbox_cdc.held_messages)");
    assert_eq!(scene.json(&["verify"])["counts"]["delivered"], 3);
}

#[test]
fn a_scheduled_message_holds_up_nothing_is_no_lag_and_shows_everywhere() {
    let scene = Scene::new();
    let relay = scene.relay(&[]);
    schedule(&scene, 1..=1, "1 day");
    scene.insert_with(2..=2, &[("available_at", "'infinity'")]);
    scene.insert(1 + AGGREGATES..=2 + AGGREGATES);
    scene.wait_until_confirmed();
    scene.expect_once(1 + AGGREGATES..=2 + AGGREGATES);

    relay.wait_for_metric("scheduled_messages", |count| count == 2.0);
    assert_eq!([relay.metric("held_messages"), relay.metric("oldest_pending_age_seconds")], [0.0, 0.0]);
    let status = scene.status();
    assert!(status["scheduled_messages"] == 2 && status["held_messages"] == 0 && status["pending_messages"] == 0);
    assert!(status["oldest_pending_seconds"].is_null() && status["blocker"].is_null());
    assert_mentions(&scene.run(&["status"]), &["2 messages for later"]);
    let due = scene.pg.value("SELECT to_char(min(available_at)::timestamptz AT TIME ZONE 'UTC', 'YYYY-MM-DD\"T\"HH24:MI') FROM outbox_messages WHERE available_at > now()");
    assert_mentions(&scene.run(&["held", "list"]), &[&format!("scheduled for {due}"), "scheduled for 9999"]);
    let counts = &scene.json(&["verify"])["counts"];
    assert!(counts["scheduled"] == 2 && counts["delivered"] == 2 && counts["missed"] == 0);
    assert_eq!(scene.prune(&[]), [1, 2]);
}

#[test]
fn scheduled_messages_outlast_kills_and_their_rows() {
    let scene = Scene::new();
    for first in [1, 101, 201] {
        let relay = scene.relay(&[]);
        let spread = format!("now() + interval '{SOON}' + n % 100 * interval '20 ms'");
        scene.insert_with(first..=first + 99, &[("available_at", &spread)]);
        if first == 101 {
            scene.pg.wait_until("(SELECT count(*) = 200 FROM outbox_cdc.held_messages)");
        }
        relay.kill();
    }
    let relay = scene.relay(&[]);
    expect_none_early(&scene, 1..=1);
    relay.kill();
    let relay = scene.relay(&[]);
    expect_none_early(&scene, 1..=300);
    assert_eq!(scene.pg.value("SELECT count(*) FROM outbox_cdc.held_messages"), "300");

    schedule(&scene, 301..=301, SOON);
    scene.wait_until_confirmed();
    relay.kill();
    scene.pg.run("TRUNCATE outbox_messages");
    let _relay = scene.relay(&[]);
    expect_none_early(&scene, 301..=301);
}

#[test]
fn a_scheduled_message_is_cancelled_or_sent_early_only_on_purpose() {
    let scene = Scene::new();
    let _relay = scene.relay(&[]);
    schedule(&scene, 1..=4, "1 day");
    scene.wait_until_confirmed();
    for command in ["retry", "discard"] {
        assert_eq!(scene.json(&["held", command, "--all", "--yes"])["count"], 0);
        scene.spawn(&["held", command, "--aggregate-id", "o-1", "--yes"]).fails(&["add --scheduled"]);
    }
    scene.run(&["held", "discard", &id(1), "--yes"]);
    scene.run(&["held", "retry", &id(2), "--yes"]);
    scene.expect_once([2]);
    scene.run(&["held", "discard", "--scheduled", "--aggregate-id", "o-3", "--yes"]);
    scene.run(&["held", "retry", "--scheduled", "--yes"]);
    scene.expect_once([4]);
    wait_for("the receipts", || scene.json(&["verify"])["counts"]["delivered"] == 2);
    assert_eq!(scene.json(&["verify"])["counts"]["discarded"], 2);
}

#[test]
fn a_backfill_schedules_only_what_is_still_in_the_future() {
    let scene = Scene::new();
    schedule(&scene, 1..=1, "1 day");
    scene.insert_with(2..=2, &[("created_at", "'2020-01-01'"), ("available_at", "'2020-02-01'")]);
    scene.insert(3..=3);
    scene.drain(&[]);
    scene.expect_once([2, 3]);
    scene.run(&["slot", "reset", "--yes"]);
    scene.drain(&[]);
    assert!(scene.arrived().is_empty() && scene.status()["scheduled_messages"] == 1);
    scene.run(&["held", "retry", &id(1), "--yes"]);
    scene.drain(&[]);
    scene.expect_once([1]);
}

#[test]
fn a_running_relay_sends_what_a_replay_has_scheduled() {
    let scene = Scene::new();
    scene.insert(1..=1);
    let _relay = scene.relay(&[]);
    scene.expect_once([1]);
    scene.pg.run(&format!("UPDATE outbox_messages SET available_at = now() + interval '{SOON}'"));
    scene.run(&["replay", "--id", &id(1), "--yes"]);
    expect_none_early(&scene, 1..=1);
}

#[test]
fn a_scheduled_message_of_a_paused_type_stays_aside_when_its_time_comes() {
    let scene = Scene::new();
    let _relay = scene.relay(&[]);
    scene.run(&["held", "add", "--event-type", "order.confirmed"]);
    schedule(&scene, 1..=1, SOON);
    schedule(&scene, 2..=2, "1 day");
    scene.pg.wait_until("EXISTS (SELECT FROM outbox_cdc.held_messages WHERE state = 'paused')");
    assert!(scene.arrived().is_empty());
    scene.run(&["held", "retry", "--event-type", "order.confirmed", "--yes"]);
    scene.expect_once([1]);
    assert_eq!(scene.status()["scheduled_messages"], 1);
}

#[test]
fn a_scheduled_message_that_is_refused_is_held_and_stops_nothing() {
    let scene = Scene::new();
    let relay = scene.relay(&[]);
    scene.insert_with(1..=1, &[("event_type", "'other.thing'"), ("available_at", "now() + interval '2 seconds'")]);
    relay.wait_for_log("It is held and retried");
    scene.insert(1 + AGGREGATES..=1 + AGGREGATES);
    scene.expect_once([1 + AGGREGATES]);
    scene.bind_the_rest();
    scene.expect_once([1]);
}

#[test]
fn a_scheduled_message_reaches_a_stream_after_later_ones() {
    let streamed = Streamed::on(Rabbit::shared());
    let _relay = streamed.scene.relay(&streamed.flags(&[]));
    schedule(&streamed.scene, 1..=1, "1 day");
    streamed.scene.insert(2..=2);
    streamed.scene.wait_until_confirmed();
    assert_eq!(streamed.stored(), [2]);
    streamed.scene.run(&["held", "retry", &id(1), "--yes"]);
    wait_for("the scheduled message", || streamed.stored().len() > 1);
    streamed.scene.insert(3..=3);
    streamed.scene.wait_until_confirmed();
    assert_eq!(streamed.stored(), [2, 1, 3]);
}

#[test]
fn a_delay_under_a_second_or_an_unmapped_available_at_schedules_nothing() {
    for (flags, delay) in [(&[][..], "900 ms"), (&["--column", "available_at="], "1 day")] {
        let scene = Scene::new();
        schedule(&scene, 1..=1, delay);
        let _relay = scene.relay(flags);
        schedule(&scene, 2..=2, delay);
        scene.expect_once([1, 2]);
        assert!(scene.pg.holds("NOT EXISTS (SELECT FROM outbox_cdc.held_messages)"));
    }
}
