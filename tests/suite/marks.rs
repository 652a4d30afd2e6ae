//! A `published_at` with no `status` beside it, which the application may fill itself, and marks that are slow to write.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use crate::{polling::POLL, support::*};

const IS_A_MARK: [&str; 2] = ["--sent-when", "published_at"];

fn without_status() -> Scene {
    let scene = Scene::new();
    scene.pg.run("ALTER TABLE outbox_messages DROP status");
    scene
}

#[test]
fn a_first_start_asks_what_a_lone_published_at_means() {
    for (choice, sent) in [(["--start-from", "table"], 1..=3), (IS_A_MARK, 3..=3)] {
        let scene = without_status();
        scene.insert_with(1..=2, &[("published_at", "now()")]);
        scene.insert(3..=3);
        for command in [&["--exit-when-drained"][..], &["--exit-when-drained", "--mark-published"], &["init"]] {
            scene.spawn(command).fails(&["published_at is set: 2", "--sent-when published_at", "--start-from table"]);
        }
        scene.drain(&choice);
        scene.expect_once(sent);
    }
}

#[test]
fn a_row_that_is_inserted_with_a_lone_published_at_is_neither_pruned_nor_left_out_of_a_reset() {
    for flags in [&[][..], &["--mark-published"]] {
        let scene = without_status();
        scene.insert(1..=1);
        scene.drain(flags);
        scene.insert_with(2..=3, &[("published_at", "now()")]);
        assert_eq!(scene.prune(&[]), [2, 3]);
        scene.drop_slot_by_hand();
        scene.run(&["slot", "reset", "--yes"]);
        scene.drain(flags);
        scene.expect_once(1..=3);
    }
}

#[test]
fn a_published_at_is_no_longer_trusted_once_the_status_is_dropped() {
    let scene = Scene::new();
    scene.drain(&[]);
    scene.pg.run("ALTER TABLE outbox_messages DROP status");
    scene.insert_with(1..=1, &[("published_at", "now()")]);
    assert_eq!(scene.prune(&[]), [1]);
}

#[test]
fn polling_goes_by_a_lone_published_at_only_when_it_is_named() {
    let scene = without_status();
    for command in ["--exit-when-drained", "init", "doctor"] {
        scene.spawn(&[&[command], &POLL[..]].concat()).fails(&["--sent-when published_at"]);
    }
    assert!(scene.pg.holds("to_regnamespace('outbox_cdc') IS NULL"));
    scene.insert(1..=2);
    scene.drain(&[POLL, IS_A_MARK].concat());
    scene.drain(&POLL);
    scene.expect_once(1..=2);
}

#[test]
fn marking_that_is_slow_keeps_no_migration_waiting_for_a_second() {
    let scene = Scene::new();
    // The trigger stands in for the time that it takes to read a large table without an index.
    scene.pg.run(
        "ALTER TABLE outbox_messages DROP CONSTRAINT outbox_messages_pkey, SET (fillfactor = 10);
         CREATE FUNCTION slowly() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.01); RETURN new; END';
         CREATE TRIGGER slowly BEFORE UPDATE ON outbox_messages FOR EACH ROW EXECUTE FUNCTION slowly()",
    );
    scene.run(&["init"]);
    scene.insert_with(1..=300, &[("aggregate_id", "n")]);
    let (mut client, (migrating, stop)) = (scene.pg.connect(), mpsc::channel::<()>());
    let migrations = thread::spawn(move || {
        let migration = "SET lock_timeout = '1s'; ALTER TABLE outbox_messages ALTER event_version SET DEFAULT 1";
        while stop.recv_timeout(Duration::from_millis(200)) == Err(RecvTimeoutError::Timeout) {
            client.batch_execute(migration).unwrap();
        }
    });
    let _relay = scene.relay(&["--mark-published"]);
    scene.pg.wait_until("(SELECT bool_and(status = 'published') FROM outbox_messages)");
    drop(migrating);
    migrations.join().unwrap();
    scene.expect_once(1..=300);
}
