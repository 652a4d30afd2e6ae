//! `replay`

use std::time::{Duration, Instant};

use crate::support::*;

#[test]
fn each_filter_selects_its_rows_and_the_slot_is_left_alone() {
    let scene = Scene::new();
    scene.insert_with(1..=20, &[("created_at", "'2020-01-01'::date + n::int"), ("event_type", "'order.' || n % 10")]);
    scene.run(&["init", "--start-from", "now"]);
    let position = scene.pg.value(&format!("SELECT {CONFIRMED}"));
    let cases: [(&[&str], &[u64]); 5] = [
        (&["--id", &id(7), "--id", &id(2)], &[2, 7]),
        (&["--aggregate-id", "o-1"], &[1, 17]),
        (&["--event-type", "order.3"], &[3, 13]),
        (&["--since", "2020-01-05", "--until", "2020-01-08"], &[4, 5, 6]),
        (&["--event-type", "order.3", "--since", "2020-01-10"], &[13]),
    ];
    for (filter, expected) in cases {
        scene.run(&[&["replay", "--yes"], filter].concat());
        scene.expect_once(expected.iter().copied());
    }
    scene.spawn(&["replay", "--yes", "--id", "'; DROP TABLE outbox_messages; --"]).fails(&["no row"]);
    scene.spawn(&["replay", "--yes"]).fails(&["--id"]);
    scene.spawn(&["replay", "--since", "2020-01-01"]).fails(&["20 rows", "--yes"]);
    assert!(scene.arrived().is_empty() && scene.pg.holds(&format!("{CONFIRMED} = '{position}'")));
    assert_eq!(scene.pg.value("SELECT count(*) FROM outbox_cdc.actions WHERE action = 'replay'"), "5");
}

#[test]
fn an_old_event_version_replays_byte_for_byte_to_the_relays_destination() {
    let scene = Scene::new();
    scene.pg.run("ALTER TABLE outbox_messages ALTER payload_json TYPE json");
    let _relay = scene.relay(&["--routing-key", "{event_type}.v{event_version}"]);
    scene
        .insert_with(1..=1, &[("payload_json", r#"'{"b":1.10,  "a":"\u00e9"}'"#), ("headers_json", r#"'{"k": [1]}'"#)]);
    scene.insert_with(2..=2, &[("event_version", "2")]);
    let first = scene.take(2).remove(0);
    let mark = scene.json(&["replay", "--id", &id(1), "--yes"])["outbox_replay"].clone();
    let again = scene.take(1).remove(0);
    assert_eq!(
        (again.id(), again.text(), again.routing_key.as_str()),
        (first.id(), r#"{"b":1.10,  "a":"\u00e9"}"#, "order.confirmed.v1")
    );
    let (mut expected, headers) = (first.headers(), again.headers());
    expected.as_object_mut().unwrap().remove("outbox_position");
    expected["outbox_replay"] = mark;
    assert_eq!((first.body, headers), (again.body, expected));
}

#[test]
fn a_replay_can_go_to_one_queue_at_a_limited_rate() {
    let scene = Scene::new();
    scene.insert(1..=30);
    scene.run(&["init", "--start-from", "now"]);
    let (only, started) = (scene.another_queue("nothing", None), Instant::now());
    scene.run(&["replay", "--since", "1h", "--queue", &only.name, "--rate", "20", "--yes"]);
    assert!(started.elapsed() >= Duration::from_millis(1400));
    assert_eq!((only.depth(), scene.queue.depth()), (30, 0));
    let said = scene.spawn(&["replay", "--since", "1h", "--queue", "absent", "--yes"]).fails(&[&id(1), "--queue"]);
    assert!(!said.contains("held add"));
}
