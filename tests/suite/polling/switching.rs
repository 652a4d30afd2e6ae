//! From polling to the WAL, and back.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use super::*;

#[test]
fn switching_between_polling_and_the_wal_under_a_live_writer_loses_and_repeats_nothing() {
    let scene = Scene::new();
    scene.pg.run(&sql_file("poll_index.sql"));
    let mut client = scene.pg.connect();
    let (keep_writing, until_dropped) = mpsc::channel::<()>();
    let writer = thread::spawn(move || {
        let mut last = 0;
        while until_dropped.recv_timeout(Duration::from_millis(5)) == Err(RecvTimeoutError::Timeout) {
            last += 1;
            client.batch_execute(&insert(last..=last)).unwrap();
        }
        last
    });
    for flags in [&POLL[..], &[], &POLL, &[], &POLL] {
        let relay = scene.relay(flags);
        let newest = *scene.rows().last().unwrap_or(&0);
        wait_for("new rows to arrive", || scene.arrived().contains(&(newest + 20)));
        assert_eq!(scene.pg.holds("EXISTS (SELECT FROM pg_replication_slots)"), flags.is_empty());
        relay.stop();
    }
    drop(keep_writing);
    let last = writer.join().unwrap();
    scene.drain(&POLL);
    scene.expect_once(1..=last);
    assert_eq!(scene.json(&["verify"])["counts"]["delivered"], last);
}

#[test]
fn a_relay_of_the_other_source_stands_by_and_held_messages_survive_the_switch() {
    let scene = Scene::new();
    let hold = ["--on-failure", "hold-aggregate"];
    let poller = scene.relay(&polling(&hold));
    scene.insert_unroutable(1..=1);
    scene.insert(2..=2);
    scene.expect_once([2]);
    let reader = scene.spawn(&hold);
    reader.wait_for_log("standing by");
    poller.stop();
    reader.wait_for_log("relaying");
    scene.insert(17..=18);
    scene.expect_once([18]);
    let poller = scene.spawn(&polling(&hold));
    poller.wait_for_log("standing by");
    reader.stop();
    poller.wait_for_log("relaying");
    scene.bind_the_rest();
    scene.run(&["held", "retry", "--all", "--yes"]);
    wait_until_marked(&scene);
    scene.expect_once([1, 17]);
}

#[test]
fn a_slot_with_messages_whose_rows_are_gone_is_not_given_up_for_polling() {
    let scene = Scene::new();
    scene.drain(&[]);
    scene.pg.run(&format!("{}; DELETE FROM outbox_messages", insert(1..=1)));
    scene.spawn(&POLL).fails(&["polling would never find them", "--exit-when-drained"]);
    scene.drain(&[]);
    scene.drain(&POLL);
    scene.expect_once([1]);
}

#[test]
fn a_mark_that_the_wal_relay_distrusted_is_not_trusted_by_switching_to_polling() {
    let scene = Scene::new();
    scene.pg.run("ALTER TABLE outbox_messages DROP published_at, ADD processed boolean");
    scene.insert_with(1..=1, &[("status", "'published'")]);
    scene.drain(&["--start-from", "table"]);
    scene.insert_with(2..=2, &[("status", "'published'")]);
    scene.spawn(&POLL).fails(&["--sent-when"]);
    scene.drain(&polling(&["--sent-when", "processed=true"]));
    scene.expect_once(1..=2);
}

#[test]
fn a_switch_to_polling_that_is_interrupted_leaves_the_slot_readable() {
    let scene = Scene::new();
    scene.insert(1..=1);
    scene.drain(&[]);
    scene.insert(2..=2);
    let mut blocker = scene.pg.connect();
    blocker.batch_execute("BEGIN; LOCK outbox_cdc.unmarked IN SHARE MODE").unwrap();
    let poller = scene.spawn(&POLL);
    scene
        .pg
        .wait_until("EXISTS (SELECT FROM pg_locks WHERE relation = 'outbox_cdc.unmarked'::regclass AND NOT granted)");
    poller.kill();
    drop(blocker);
    scene.drain(&[]);
    scene.expect_once(1..=2);
}

#[test]
fn a_switch_to_polling_sends_the_rows_of_a_tenant_that_the_slot_never_had() {
    let scene = Scene::new();
    let tenants = ["--table", "*.outbox_messages"];
    scene.insert(1..=1);
    scene.drain(&tenants);
    scene.pg.run(&format!(
        "CREATE SCHEMA new; SET LOCAL search_path = new; {}; {}",
        sql_file("outbox.sql"),
        insert(2..=2)
    ));
    scene.drain(&polling(&tenants));
    scene.expect_once(1..=2);
}

#[test]
fn a_modest_role_switches_to_polling_through_a_pooler_and_is_told_to_drop_the_slot() {
    let scene = Scene::new();
    scene.insert(1..=2);
    scene.drain(&["--message-prefix", "outbox", "--allow-public-emit"]);
    scene.pg.run(
        "CREATE ROLE poller LOGIN; GRANT SELECT, UPDATE ON outbox_messages TO poller;
         GRANT USAGE, CREATE ON SCHEMA outbox_cdc TO poller; GRANT ALL ON ALL TABLES IN SCHEMA outbox_cdc TO poller",
    );
    let pooler = Pooler::before(&scene.pg, "poller");
    let url = format!("postgres://poller@127.0.0.1:{}/postgres", pooler.port);
    let flags = polling(&["--database-url", &url, "--message-prefix", ""]);
    scene.spawn(&flags).fails(&["tableless messages may wait in the slot"]);

    scene.drain(&["--message-prefix", ""]);
    scene.insert(3..=3);
    let relay = scene.relay(&flags);
    relay.wait_for_log("SELECT pg_drop_replication_slot('orders_outbox')");
    wait_until_marked(&scene);
    scene.expect_once(1..=3);
}

#[test]
fn a_polled_name_that_was_dropped_is_free_for_another_and_no_wal_relay_revives_it() {
    let scene = Scene::new();
    scene.drain(&POLL);
    scene.run(&["slot", "drop", "--yes"]);
    scene.spawn(&["--exit-when-drained"]).fails(&["decommissioned"]);
    scene.insert(1..=1);
    scene.drain(&["--slot", "successor"]);
    scene.expect_once([1]);
    assert_eq!(scene.prune(&["--slot", "successor"]), [0; 0]);
}

#[test]
fn a_slot_that_cannot_be_read_to_its_end_is_not_dropped_while_it_has_messages_without_a_row() {
    let scene = Scene::new();
    scene.drain(&[]);
    scene.pg.run(&format!("{}; DELETE FROM outbox_messages", insert(1..=1)));
    scene.pg.run(&format!(
        "ALTER TABLE outbox_messages RENAME payload_json TO aside; {}; ALTER TABLE outbox_messages RENAME aside TO payload_json",
        insert(2..=2).replace("payload_json", "aside")
    ));
    assert_eq!(scene.json(&["slot", "reset", "--dry-run"])["unrecoverable"]["count"], 1);
    scene.spawn(&polling(&["--exit-when-drained"])).fails(&["whose rows have been deleted"]);
    scene.spawn(&["--exit-when-drained"]).fails(&["has no column payload_json"]);
    scene.drain(&POLL);
    scene.expect_once(1..=2);
}
