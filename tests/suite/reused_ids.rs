//! A new row that gets the id of one whose message is still under way.

use crate::{
    polling::POLL,
    support::{proxy::Mode, *},
};

const ALL_MARKED: &str = "(SELECT bool_and(status = 'published') FROM outbox_messages)";

/// Only the creation time tells the rows of the standard table apart, and only the payload those of the other.
fn scenes() -> [Scene; 2] {
    let without_time = Scene::new();
    without_time.pg.run("ALTER TABLE outbox_messages DROP created_at");
    [Scene::new(), without_time]
}

fn reuse_id(scene: &Scene) {
    scene.pg.run(&format!("TRUNCATE outbox_messages; {}", insert_with(7..=7, &[("payload_json", "'\"new\"'")])));
}

fn bodies(scene: &Scene, count: usize) -> Vec<String> {
    scene.take(count).iter().map(|message| message.text().to_owned()).collect()
}

#[test]
fn a_poller_does_not_mark_the_row_that_took_the_id_of_one_in_flight() {
    for mut scene in scenes() {
        let broker = scene.proxy_broker();
        let relay = scene.relay(&POLL);
        scene.insert(1..=1);
        scene.take(1);
        scene.pg.wait_until(ALL_MARKED);
        broker.set(Mode::Frozen);
        scene.insert(7..=7);
        relay.wait_for_metric("in_flight_messages", |count| count > 0.0);
        reuse_id(&scene);
        broker.set(Mode::Open);
        scene.pg.wait_until(ALL_MARKED);
        assert_eq!(scene.received().last().unwrap().text(), "\"new\"");
    }
}

#[test]
fn a_poller_sends_the_row_that_took_the_id_of_a_scheduled_one_after_it() {
    for scene in scenes() {
        let _relay = scene.relay(&POLL);
        scene.insert_with(7..=7, &[("available_at", "now() + interval '1 day'")]);
        scene.pg.wait_until("EXISTS (SELECT FROM outbox_cdc.held_messages)");
        reuse_id(&scene);
        scene.run(&["held", "retry", &id(7), "--yes"]);
        scene.pg.wait_until(ALL_MARKED);
        assert_eq!(bodies(&scene, 2), ["{\"n\": 7}", "\"new\""]);
    }
}

#[test]
fn a_mark_that_was_put_off_is_not_written_to_the_row_that_took_the_id() {
    for scene in scenes() {
        scene.insert(7..=7);
        let mut application = scene.pg.connect();
        application.batch_execute("BEGIN; SELECT FROM outbox_messages FOR UPDATE").unwrap();
        let relay = scene.relay(&POLL);
        scene.pg.wait_until("EXISTS (SELECT FROM outbox_cdc.unmarked)");
        relay.stop();
        application.batch_execute("COMMIT").unwrap();
        reuse_id(&scene);
        scene.drain(&POLL);
        assert_eq!(scene.received().last().unwrap().text(), "\"new\"");
    }
}

#[test]
fn discarding_a_message_does_not_mark_the_row_that_took_its_id() {
    for scene in scenes() {
        scene.insert_with(7..=7, &[("available_at", "now() + interval '1 day'")]);
        scene.drain(&POLL);
        scene.run(&["held", "discard", &id(7), "--yes"]);
        reuse_id(&scene);
        scene.drain(&POLL);
        assert_eq!(scene.arrived(), [7]);
    }
}

#[test]
fn mark_published_leaves_a_row_that_took_the_id_and_missed_the_slot_to_a_reset() {
    for scene in scenes() {
        scene.drain(&["--mark-published"]);
        scene.insert_with(7..=7, &[("available_at", "now() + interval '1 day'")]);
        scene.drain(&["--mark-published"]);
        reuse_id(&scene);
        scene.run(&["slot", "reset", "--from", "now", "--yes"]);
        scene.run(&["held", "retry", &id(7), "--yes"]);
        scene.drain(&["--mark-published"]);
        assert_eq!(bodies(&scene, 1), ["{\"n\": 7}"]);
        assert!(!scene.pg.holds(ALL_MARKED));
        scene.run(&["slot", "reset", "--yes"]);
        scene.drain(&["--mark-published"]);
        assert_eq!(bodies(&scene, 1), ["\"new\""]);
    }
}

#[test]
fn a_serial_id_that_starts_again_on_the_same_day_is_told_apart_by_its_payload() {
    let scene = Scene::new();
    scene.pg.run(
        "DROP TABLE outbox_messages;
         CREATE TABLE outbox_messages (id serial PRIMARY KEY, type text DEFAULT 'order.paid', payload text,
                                       created_at date DEFAULT '2020-01-01', available_at timestamptz, sent_at timestamp);
         INSERT INTO outbox_messages (payload, available_at) VALUES ('old', now() + interval '1 day')",
    );
    let flags = [&POLL[..], &["--sent-when", "sent_at"]].concat();
    scene.drain(&flags);
    scene.pg.run("TRUNCATE outbox_messages RESTART IDENTITY; INSERT INTO outbox_messages (payload) VALUES ('new')");
    scene.run(&["held", "retry", "1", "--yes"]);
    let _relay = scene.relay(&flags);
    scene.pg.wait_until("(SELECT sent_at IS NOT NULL FROM outbox_messages)");
    assert_eq!(bodies(&scene, 2), ["old", "new"]);
}
