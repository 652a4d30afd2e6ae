//! The application never waits long for a lock of the relay's. Its own `lock_timeout` is the judge.

use std::{
    fs,
    process::Command,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use crate::support::{
    process::{Signal, scratch},
    *,
};

/// Each statement takes the table's strongest lock, and none changes what a message says.
const MIGRATION: &str = "SET lock_timeout = '1s';
    ALTER TABLE outbox_messages ADD note text; ALTER TABLE outbox_messages DROP note";

/// Rows that no queue takes. Together they overflow a socket's buffers, so one query for them all could not finish.
fn insert_backlog(scene: &Scene) {
    let payload = "to_jsonb(repeat('x', 3000))";
    let values = [("event_type", "'other.thing'"), ("created_at", "'2020-06-01'"), ("payload_json", payload)];
    scene.insert_with(1..=10_000, &values);
}

fn assert_holds_no_lock_or_snapshot(scene: &Scene) {
    scene.pg.connect().batch_execute(MIGRATION).unwrap();
    scene.write_elsewhere();
    scene.pg.run("DELETE FROM elsewhere");
    wait_for("vacuum to remove a dead row", || {
        scene.pg.run("VACUUM elsewhere");
        scene.pg.holds("pg_relation_size('elsewhere') = 0")
    });
}

#[test]
fn a_stalled_backfill_and_a_slow_replay_hold_no_lock_and_no_snapshot() {
    let scene = Scene::new();
    insert_backlog(&scene);
    let relay = scene.spawn(&["--max-in-flight", "100"]);
    relay.wait_for_log("refused");
    assert_holds_no_lock_or_snapshot(&scene);
    assert_eq!(scene.status()["backfill_rows"], 10_000);

    let queue = scene.another_queue("nothing", None);
    let mut replay = scene.spawn(&["replay", "--until", "2021-01-01", "--queue", &queue.name, "--rate", "10", "--yes"]);
    wait_for("the replay to begin", || queue.depth() > 0);
    assert_holds_no_lock_or_snapshot(&scene);
    assert!(replay.is_running());
}

#[test]
fn a_locked_row_is_marked_later_and_costs_no_duplicate_and_no_server_process() {
    let scene = Scene::new();
    scene.run(&["init"]);
    scene.insert(1..=1_000);
    let mut holder = scene.pg.connect();
    let lock = format!("BEGIN; SELECT FROM outbox_messages WHERE outbox_id = '{}' FOR UPDATE", id(500));
    holder.batch_execute(&lock).unwrap();
    let pid: i32 = holder.query_one("SELECT pg_backend_pid()", &[]).unwrap().get(0);
    let (unmarked, process) =
        ("SELECT outbox_id FROM outbox_messages WHERE status = 'pending'", format!("process {pid}"));

    let relay = scene.relay(&["--mark-published"]);
    wait_for("status to name the holder", || scene.run(&["status"]).contains(&process));
    scene.insert(1_001..=1_010);
    scene.wait_until_confirmed();
    assert_eq!(scene.pg.column(unmarked), [id(500)]);
    assert!(scene.pg.holds("NOT EXISTS (SELECT FROM pg_locks WHERE waitstart < now() - interval '1 second')"));

    relay.kill();
    let _relay = scene.relay(&["--mark-published"]);
    holder.batch_execute("COMMIT").unwrap();
    wait_for("the last mark", || scene.pg.column(unmarked).is_empty());
    wait_for("status to say so", || scene.status()["blocker"].is_null());
    scene.expect_once(1..=1_010);
}

/// Inserts a row and updates an old one, 30 times a second, until it gets the signal that its time is up.
fn pgbench(scene: &Scene) -> Relay {
    scene.pg.run("CREATE SEQUENCE numbers START 100001");
    let insert = insert(1..=1).replace("generate_series(1::bigint, 1)", "nextval('numbers')");
    let update = "UPDATE outbox_messages SET attempt_count = 1 WHERE outbox_id = lpad(:old::text, 32, '0')::uuid";
    let script = scratch().join("script.sql");
    fs::write(&script, format!("\\set old random(1, 10000)\nBEGIN;\n{insert};\n{update};\nCOMMIT;\n")).unwrap();
    let mut command = Command::new("pgbench");
    command.env("PGOPTIONS", "-c lock_timeout=1s").args(["--no-vacuum", "--rate=30", "--time=900", "--file"]);
    Relay::spawn(command.arg(script).arg(scene.pg.url()), 0)
}

#[test]
fn pgbench_and_migrations_never_wait_a_second_whatever_the_relay_and_its_commands_do() {
    let scene = Scene::new();
    insert_backlog(&scene);
    let load = pgbench(&scene);
    // The migrations go on until the sender is dropped, which a failed step does too.
    let (mut client, (migrating, stop)) = (scene.pg.connect(), mpsc::channel::<()>());
    let migrations = thread::spawn(move || {
        let mut count = 0;
        // Dropped columns count towards the limit of 1,600, so this changes a default instead.
        let migration = "SET lock_timeout = '1s'; ALTER TABLE outbox_messages ALTER event_version SET DEFAULT 1";
        while stop.recv_timeout(Duration::from_millis(200)) == Err(RecvTimeoutError::Timeout) {
            client.batch_execute(migration).unwrap();
            count += 1;
        }
        count
    });

    let relay = scene.spawn(&["--mark-published", "--max-in-flight", "500"]);
    relay.wait_for_log("refused");
    scene.pg.connect().batch_execute(MIGRATION).unwrap();
    scene.run(&["verify"]);
    scene.bind_the_rest();
    relay.wait_for_log("relaying");

    let queue = scene.another_queue("nothing", None);
    let mut replay = scene.spawn(&["replay", "--until", "2021-01-01", "--queue", &queue.name, "--rate", "10", "--yes"]);
    wait_for("the replay to begin", || queue.depth() > 0);
    scene.run(&["verify"]);
    scene.run(&["slot", "reset", "--yes"]);
    relay.wait_for_logs("relaying", 2);
    assert!(scene.json(&["prune", "--older-than", "1h", "--yes"])["rows"].as_u64().unwrap() > 9_000);
    scene.run(&["verify"]);
    assert!(replay.is_running());

    drop(migrating);
    assert!(migrations.join().unwrap() > 5);
    load.signal(Signal::ALARM);
    assert_mentions(&load.succeeds(), &["actually processed"]);
    let last: u64 = scene.pg.value("SELECT last_value FROM numbers").parse().unwrap();
    scene.expect_in(Order::Any, (1..=10_000).chain(100_001..=last));
}
