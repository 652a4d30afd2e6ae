//! `verify`

use std::{
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use serde_json::{Value, json};

use crate::support::*;

/// The exit code and the JSON.
pub fn verify(scene: &Scene, filter: &[&str]) -> (i32, Value) {
    let mut command = scene.spawn(&[&["verify", "--json"], filter].concat());
    let code = command.exit_code().unwrap();
    let report = serde_json::Deserializer::from_str(&command.output()).into_iter().next();
    (code, report.unwrap().unwrap())
}

/// Commits rows that never reach the slot, and that stop no relay.
fn insert_past_the_slot(scene: &Scene, name: &str, year: u32, numbers: std::ops::RangeInclusive<u64>) {
    let rows = insert_with(numbers, &[("created_at", &format!("'{year}-06-01'"))]).replace("outbox_messages", name);
    scene.pg.run(&format!(
        "CREATE TABLE {name} (LIKE plain INCLUDING DEFAULTS); {rows};
         ALTER TABLE outbox_messages ATTACH PARTITION {name} FOR VALUES FROM ('{year}-01-01') TO ('{year}-12-31')"
    ));
}

/// Runs in a shell the command that a failed `verify` quotes.
fn run_printed(scene: &Scene, beginning: &str) {
    let said = scene.spawn(&["verify"]).fails(&["missed", beginning]);
    let printed = said.split('`').find(|part| part.starts_with(beginning)).unwrap();
    let line = printed.replacen("outbox-cdc", env!("CARGO_BIN_EXE_outbox-cdc"), 1) + " --yes";
    let mut shell = Command::new("/bin/sh");
    shell.env_clear().env("DATABASE_URL", &scene.database_url).env("AMQP_URL", &scene.amqp_url);
    process::run(shell.args(["-c", &line]));
}

#[test]
fn verify_tells_every_state_apart_without_a_broker() {
    let mut scene = Scene::new();
    scene.pg.run(PARTITIONED);
    scene.insert_with(1..=1, &[("status", "'published'"), ("published_at", "now()")]);
    scene.insert(2..=2);
    let flags = [
        ["--start-from", "now"],
        ["--on-failure", "hold-message"],
        ["--max-attempts", "1"],
        ["--allow-unroutable", "nobody.#"],
        ["--skip-when", "event_version=9"],
        ["--column", "available_at=available_at"],
    ];
    scene.drain(flags.as_flattened());
    let before = jiff::Timestamp::now();
    scene.insert(3..=3);
    scene.insert_unroutable(4..=5);
    scene.insert_with(6..=6, &[("event_type", "'nobody.listens'")]);
    scene.insert_with(7..=7, &[("available_at", "now() + interval '1 day'")]);
    scene.insert_with(8..=8, &[("event_version", "9")]);
    scene.drain(flags.as_flattened());
    scene.run(&["held", "discard", &id(5), "--yes"]);
    scene.insert(9..=9);
    scene.amqp_url = String::new();
    assert_eq!(verify(&scene, &[]).0, 0);
    insert_past_the_slot(&scene, "loaded", 2019, 10..=10);

    let (code, report) = verify(&scene, &[]);
    let counts = json!({
        "marked_sent": 1, "skipped": 2, "delivered": 1, "held": 1, "discarded": 1, "unrouted": 1, "scheduled": 1,
        "pending": 1, "missed": 1,
    });
    assert_eq!((code, &report["counts"], &report["rows"]), (1, &counts, &json!(10)));
    assert_eq!(report["first_missed"][0]["id"], id(10));
    let states = [
        "marked_sent",
        "skipped",
        "delivered",
        "held",
        "discarded",
        "unrouted",
        "scheduled",
        "skipped",
        "pending",
        "missed",
    ];
    for (number, state) in (1..).zip(states) {
        let (code, report) = verify(&scene, &["--id", &id(number)]);
        let [message] = &report["messages"].as_array().unwrap()[..] else { panic!("{report}") };
        assert_eq!((&message["id"], &message["state"]), (&json!(id(number)), &json!(state)));
        assert_eq!(code, i32::from(state == "missed"));
        let delivered_at = message["delivered_at"].as_str().map(|time| time.parse::<jiff::Timestamp>().unwrap());
        assert_eq!(delivered_at.is_some(), state == "delivered");
        assert!(delivered_at.is_none_or(|time| before < time && time < jiff::Timestamp::now()));
    }
}

#[test]
fn each_filter_of_verify_selects_its_rows_and_they_combine() {
    let scene = Scene::new();
    scene.insert_with(1..=20, &[("created_at", "'2020-06-01'::timestamp + (n - 1) * interval '1 day'")]);
    scene.insert_with(21..=23, &[("event_type", "'order.paid'")]);
    scene.drain(&[]);
    let cases: [(&[&str], u64); 8] = [
        (&[], 23),
        (&["--id", &id(1), "--id", &id(2), "--id", "no such id"], 2),
        (&["--aggregate-id", "o-5"], 2),
        (&["--event-type", "order.paid"], 3),
        (&["--aggregate-id", "o-5", "--event-type", "order.paid"], 1),
        (&["--since", "1h"], 3),
        (&["--until", "2020-06-06"], 5),
        (&["--since", "2020-06-03", "--until", "2020-06-06"], 3),
    ];
    for (filter, rows) in cases {
        let (code, report) = verify(&scene, filter);
        assert_eq!(
            (code, &report["rows"], &report["counts"]["delivered"]),
            (0, &json!(rows), &json!(rows)),
            "{filter:?}"
        );
    }
    assert_mentions(&scene.run(&["verify", "--id", &id(1)]), &[&id(1), "delivered"]);
    scene.spawn(&["verify", "--id", &id(99)]).fails(&["no row", &id(99)]);
    scene.pg.run("CREATE TABLE archive AS TABLE outbox_messages");
    scene.spawn(&["verify", "--table", "archive"]).fails(&["does not read public.archive", "public.outbox_messages"]);
}

#[test]
fn the_commands_that_verify_prints_send_the_missed_rows_and_no_others() {
    let scene = Scene::new();
    scene.pg.run(PARTITIONED);
    scene.insert(1..=2);
    scene.drain(&[]);
    scene.expect_once(1..=2);

    insert_past_the_slot(&scene, "few", 2019, 3..=5);
    scene.spawn(&["verify"]).fails(&["3 rows missed", &id(3), &id(5)]);
    run_printed(&scene, "outbox-cdc replay");
    scene.expect_once(3..=5);
    scene.run(&["verify"]);

    insert_past_the_slot(&scene, "many", 2018, 6..=55);
    run_printed(&scene, "outbox-cdc slot reset");
    assert_eq!(verify(&scene, &[]).1["counts"]["pending"], 50);
    scene.drain(&[]);
    scene.expect_once(6..=55);
    assert_eq!(scene.json(&["verify"])["counts"]["delivered"], 55);
}

#[test]
fn the_printed_command_survives_ids_that_a_shell_or_a_flag_would_misread() {
    let scene = Scene::new();
    scene.pg.run("ALTER TABLE outbox_messages ALTER outbox_id DROP DEFAULT, ALTER outbox_id TYPE text");
    scene.drain(&[]);
    scene.drop_slot_by_hand();
    let ids = ["-dash", "it's $HOME", "two words"];
    scene.insert_with(1..=3, &[("outbox_id", "(ARRAY['-dash', 'it''s $HOME', 'two words'])[n]")]);
    run_printed(&scene, "outbox-cdc replay");
    assert_eq!(scene.take(3).iter().map(|message| message.id()).collect::<Vec<_>>(), ids);
}

#[test]
fn verify_never_calls_a_row_missed_that_is_on_its_way() {
    let scene = Scene::new();
    scene.insert(1..=2_000);
    scene.run(&["init"]);
    let is_done = AtomicBool::new(false);
    let reports = thread::scope(|threads| {
        // Without a synchronous commit a row is visible before the slot can read it.
        for (first, synchronous_commit) in [(1_000_000, "on"), (2_000_000, "off")] {
            let (mut client, is_done) = (scene.pg.connect(), &is_done);
            threads.spawn(move || {
                client.batch_execute(&format!("SET synchronous_commit = {synchronous_commit}")).unwrap();
                for number in (first..first + 15_000).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                    client.batch_execute(&format!("{}; SELECT pg_sleep(0.005)", insert(number..=number))).unwrap();
                }
            });
        }
        let mut reports = Vec::new();
        for _ in 0..3 {
            let relay = scene.spawn(&[]);
            reports.extend((0..5).map(|_| verify(&scene, &[])));
            relay.kill();
            reports.push(verify(&scene, &[]));
        }
        is_done.store(true, Ordering::Relaxed);
        reports
    });
    for (code, report) in &reports {
        assert_eq!((*code, &report["counts"]["missed"]), (0, &json!(0)), "{report}");
    }
    let saw = |state: &str| reports.iter().any(|(_, report)| report["counts"][state].as_u64() > Some(0));
    assert!(saw("pending") && saw("delivered"));
}
