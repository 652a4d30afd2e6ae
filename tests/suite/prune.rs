//! `prune` and `--retention`.

use crate::support::*;

const YEARS: &str = "
    CREATE TABLE y2018 PARTITION OF outbox_messages FOR VALUES FROM ('2018-01-01') TO ('2019-01-01');
    CREATE TABLE y2020 PARTITION OF outbox_messages FOR VALUES FROM ('2020-01-01') TO ('2021-01-01')";

fn partitioned() -> Scene {
    let scene = Scene::new();
    scene.pg.run(&format!("{PARTITIONED}; {YEARS}"));
    scene.insert_with(1..=2, &[("created_at", "'2018-06-01'")]);
    scene.insert_old(3..=3);
    scene.insert(4..=4);
    scene.drain(&[]);
    scene.insert_old(5..=5);
    scene
}

#[test]
fn an_undelivered_row_is_spared_however_old_with_the_relay_stopped_or_stalled() {
    let scene = Scene::new();
    scene.insert_old(1..=12_000);
    scene.insert(12_001..=12_001);
    scene.run(&["init"]);
    assert_eq!(scene.prune(&["--include-unproven"]).len(), 12_001, "a backfill is owed");
    scene.drain(&[]);
    scene.insert_with(12_002..=12_002, &[("created_at", "'1999-01-01'"), ("event_type", "'other.thing'")]);
    scene.insert_old(12_003..=12_003);
    scene.spawn(&["prune", "--older-than", "7d"]).fails(&["12,000 rows", "2 older rows", "--yes"]);
    assert_eq!(scene.json(&["prune", "--older-than", "7 days", "--yes"])["rows"], 12_000);
    assert_eq!(scene.rows(), [12_001, 12_002, 12_003]);

    let relay = scene.relay(&["--retention", "7d"]);
    relay.wait_for_metric("oldest_pending_age_seconds", |age| age > 8.0);
    assert_eq!(scene.prune(&["--include-unproven"]), [12_002, 12_003]);
    scene.bind_the_rest();
    wait_for("the retention", || scene.rows().is_empty());
}

#[test]
fn a_row_stays_until_every_slot_on_the_table_has_delivered_it() {
    let scene = Scene::new();
    scene.run(&["init"]);
    scene.run(&["init", "--slot", "second"]);
    scene.insert(1..=2);
    scene.drain(&["--slot", "second"]);
    scene.insert(3..=4);
    scene.drain(&[]);
    scene.pg.run("CREATE PUBLICATION third FOR TABLE outbox_messages");
    scene.pg.run("SELECT pg_create_logical_replication_slot('third', 'pgoutput')");
    assert_eq!(scene.prune(&[]), [1, 2, 3, 4], "nothing is known of the third slot");
    scene.run(&["slot", "drop", "--slot", "third", "--yes"]);
    assert_eq!(scene.prune(&[]), [3, 4]);
    scene.run(&["slot", "drop", "--slot", "second", "--yes"]);
    assert_eq!(scene.prune(&[]), [0; 0]);
}

#[test]
fn held_and_failed_rows_are_never_pruned() {
    let scene = Scene::new();
    scene.insert_with(1..=1, &[("status", "'failed'")]);
    scene.run(&["init"]);
    scene.insert_unroutable(2..=2);
    scene.insert(3..=3);
    scene.drain(&["--on-failure", "hold-message", "--max-attempts", "1"]);
    assert_eq!(scene.prune(&["--include-unproven"]), [1, 2]);
}

#[test]
fn whole_partitions_are_dropped_and_one_with_an_undelivered_row_stays() {
    let scene = partitioned();
    let pruned = scene.json(&["prune", "--older-than", "7d", "--yes"]);
    assert!(
        pruned["partitions"] == serde_json::json!(["public.y2018"]) && scene.pg.holds("to_regclass('y2018') IS NULL")
    );
    assert_eq!(scene.rows(), [4, 5]);
    scene.drain(&["--retention", "7d"]);
    assert!(scene.rows() == [4] && scene.pg.holds("to_regclass('y2020') IS NULL"));
    scene.expect_once(1..=5);
}

#[test]
fn detaching_deletes_nothing() {
    let scene = partitioned();
    scene.run(&["prune", "--older-than", "7d", "--detach", "--yes"]);
    assert_eq!((scene.rows(), scene.pg.value("SELECT count(*) FROM y2018")), (vec![3, 4, 5], "2".into()));
}

#[test]
fn a_partition_that_cannot_be_locked_does_not_block_writers() {
    let scene = partitioned();
    let mut reader = scene.pg.connect();
    reader.batch_execute("BEGIN; SELECT count(*) FROM outbox_messages").unwrap();
    let prune = scene.spawn(&["prune", "--older-than", "7d", "--yes"]);
    scene.pg.wait_until("EXISTS (SELECT FROM pg_locks WHERE NOT granted)");
    // This would wait for as long as the reader does, if the request for the lock did.
    scene.insert(6..=6);
    prune.fails(&["y2018", "run this again"]);
}

#[test]
fn a_row_that_another_slot_skipped_is_not_pruned() {
    let scene = Scene::new();
    scene.insert(1..=2);
    scene.drain(&[]);
    scene.run(&["init", "--slot", "second", "--start-from", "now"]);
    assert_eq!(scene.prune(&[]), [1, 2], "one slot has delivered them, and the other has not");
    scene.run(&["slot", "drop", "--slot", "second", "--yes"]);

    scene.insert(3..=4);
    scene.run(&["init", "--slot", "poller", "--source", "poll", "--start-from", "now"]);
    scene.run(&["slot", "drop", "--slot", "poller", "--yes"]);
    assert!(scene.pg.holds("(SELECT bool_and(status = 'published') FROM outbox_messages)"));
    assert_eq!(scene.prune(&[]), [3, 4], "their marks stand only for the poller's skip");
}
