//! The slot passes a message only when the broker has it.

use std::io::Write;

use crate::support::{proxy::Mode, *};

#[test]
fn keepalives_confirm_nothing_past_a_message_that_a_frozen_broker_lacks() {
    let mut scene = Scene::new();
    let broker = scene.proxy_broker();
    let relay = scene.relay(&[]);
    scene.insert(1..=1);
    scene.wait_until_confirmed();
    broker.set(Mode::Frozen);
    scene.insert(2..=2);
    let commit = scene.wal_end();
    scene.write_elsewhere();
    scene.wait_for_feedback();
    assert!(scene.pg.holds(&format!("{CONFIRMED} < '{commit}'")));
    relay.kill();
    broker.cut();
    broker.set(Mode::Open);
    scene.drain(&[]);
    scene.expect_once(1..=2);
}

#[test]
fn rows_written_while_the_relay_is_stopped_are_delivered() {
    let scene = Scene::new();
    scene.relay(&[]).stop();
    scene.insert(1..=3);
    scene.write_elsewhere();
    let _relay = scene.relay(&[]);
    scene.expect_once(1..=3);
}

#[test]
fn of_two_commits_back_to_back_only_the_unconfirmed_one_comes_after_a_kill() {
    let scene = Scene::new();
    let relay = scene.relay(&[]);
    let (mut first, mut second) = (scene.pg.connect(), scene.pg.connect());
    first.batch_execute(&format!("BEGIN; {}", insert(1..=1))).unwrap();
    second.batch_execute(&format!("BEGIN; {}", insert_with(2..=2, &[("event_type", "'other.thing'")]))).unwrap();
    // With nothing between the two commit records, the first one's end is the second one's start.
    first.batch_execute("COMMIT").unwrap();
    second.batch_execute("COMMIT").unwrap();
    scene.pg.wait_until("(SELECT delivered = 1 FROM outbox_cdc.slots)");
    scene.wait_for_feedback();
    relay.kill();
    scene.bind_the_rest();
    scene.drain(&[]);
    scene.expect_once(1..=2);
}

#[test]
fn a_transaction_that_stays_open_across_a_restart_comes_when_it_commits() {
    let scene = Scene::new();
    let relay = scene.relay(&[]);
    let mut slow = scene.pg.connect();
    slow.batch_execute(&format!("BEGIN; {}", insert(1..=1))).unwrap();
    scene.insert(2..=2);
    scene.wait_until_confirmed();
    relay.stop();
    let _relay = scene.relay(&[]);
    slow.batch_execute("COMMIT").unwrap();
    scene.expect_once([2, 1]);
}

#[test]
fn a_kill_halfway_through_a_copy_loses_none_of_its_rows() {
    let scene = Scene::new();
    let relay = scene.relay(&["--max-in-flight", "1"]);
    let mut client = scene.pg.connect();
    let mut copy = client
        .copy_in("COPY outbox_messages (outbox_id, aggregate_type, aggregate_id, event_type, payload_json) FROM STDIN")
        .unwrap();
    (1..=10_000).for_each(|number| writeln!(copy, "{}\torder\t{number}\torder.copied\t{{}}", id(number)).unwrap());
    copy.finish().unwrap();
    relay.wait_for_metric("messages_published_total", |count| count > 200.0);
    relay.kill();
    assert!(scene.arrived().len() < 10_000);
    scene.drain(&[]);
    scene.expect(1..=10_000);
}

#[test]
fn a_large_transaction_delivers_exactly_what_survived_its_savepoints() {
    let scene = Scene::on(Postgres::start(&["logical_decoding_work_mem=64kB"]), Rabbit::shared(), "classic");
    let _relay = scene.relay(&[]);
    let [kept, undone, after] = [1..=2_000, 2_001..=6_000, 6_001..=7_000].map(insert);
    scene
        .pg
        .run(&format!("BEGIN; {kept}; SAVEPOINT s; {undone}; ROLLBACK TO s; SAVEPOINT t; {after}; RELEASE t; COMMIT"));
    scene.expect_once((1..=2_000).chain(6_001..=7_000));
    scene.pg.wait_until("(SELECT stream_count > 0 FROM pg_stat_replication_slots)");
}

#[test]
fn sigterm_under_load_drains_and_the_next_start_repeats_nothing() {
    let scene = Scene::new();
    scene.run(&["init"]);
    (0..100).for_each(|batch| scene.insert(batch * 100 + 1..=batch * 100 + 100));
    for _ in 0..3 {
        let relay = scene.relay(&["--max-in-flight", "2"]);
        relay.wait_for_metric("messages_published_total", |count| count > 50.0);
        relay.stop();
    }
    assert!(scene.arrived().len() < 10_000);
    scene.drain(&[]);
    scene.expect_once(1..=10_000);
}

#[test]
fn the_slot_follows_when_only_another_database_is_written() {
    for timeout in ["wal_sender_timeout=60s", "wal_sender_timeout=0"] {
        let mut scene = Scene::on(Postgres::start(&[timeout]), Rabbit::shared(), "classic");
        scene.pg.run("CREATE DATABASE other");
        let _relay = scene.relay(&[]);
        scene.pg.switch_to("other");
        for _ in 0..3 {
            scene.write_elsewhere();
            scene.wait_until_confirmed();
        }
    }
}
