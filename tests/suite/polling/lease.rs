//! One poller at a time.

use super::*;
use crate::support::{process::Signal, proxy::Mode};

#[test]
fn a_standby_poller_takes_over_after_a_kill_and_after_a_stop() {
    let (scene, _pooler) = pooled_scene();
    let (first, second) = (scene.relay(&POLL), scene.spawn(&POLL));
    second.wait_for_log("standing by");
    scene.insert(1..=10);
    wait_until_marked(&scene);
    assert!(second.metric("active") == 0.0 && second.metric("messages_published_total") == 0.0);
    first.kill();
    scene.insert(11..=20);
    wait_until_marked(&scene);

    let third = scene.spawn(&POLL);
    third.wait_for_log("standing by");
    let holder = scene.pg.value("SELECT holder FROM outbox_cdc.leases");
    second.stop();
    assert!(scene.pg.holds(&format!("NOT EXISTS (SELECT FROM outbox_cdc.leases WHERE holder = '{holder}')")));
    scene.insert(21..=30);
    wait_until_marked(&scene);
    scene.expect_once(1..=30);
}

#[test]
fn a_poller_that_was_frozen_neither_marks_nor_records_over_its_successor() {
    let mut scene = modest_scene();
    let first_link = scene.proxy_broker();
    let first = scene.relay(&POLL);
    scene.insert(1..=1);
    wait_until_marked(&scene);
    first_link.set(Mode::Deaf);
    scene.insert(2..=2);
    wait_for("the broker to have both", || scene.arrived() == [1, 2]);
    first.signal(Signal::STOP);
    first_link.set(Mode::Open);

    // The successor cannot deliver, so any mark or receipt would be the work of the first, which has an ack to read.
    scene.queue.unbind(&scene.exchange, "order.#");
    let second = scene.relay(&POLL);
    scene.wait_until_stuck_on(&id(2));
    let recorded = "SELECT (generation, delivered, (SELECT count(*) FROM outbox_cdc.receipts)) FROM outbox_cdc.slots";
    let before = scene.pg.value(recorded);
    // With its renewal held up, only the record can tell it that it was replaced.
    let mut blocker = scene.pg.connect();
    blocker.batch_execute("BEGIN; LOCK outbox_cdc.leases IN SHARE MODE").unwrap();
    first.signal(Signal::CONT);
    first.wait_for_metric("active", |active| active == 0.0);
    drop(blocker);
    first.wait_for_log("standing by");
    assert_eq!(scene.pg.value(recorded), before);
    assert_eq!(unmarked(&scene), [2]);

    scene.queue.bind(&scene.exchange, "order.#");
    wait_until_marked(&scene);
    second.wait_for_metric("messages_published_total", |count| count == 1.0);
    assert_eq!(scene.expect(1..=2), 1, "the successor sends the unmarked row again");
}

#[test]
fn a_second_name_cannot_poll_the_same_table() {
    let scene = modest_scene();
    let _relay = scene.relay(&POLL);
    scene.spawn(&polling(&["--slot", "typo"])).fails(&["--slot orders_outbox"]);
    scene.spawn(&["init", "--source", "poll", "--slot", "second"]).fails(&["orders_outbox already polls"]);
    assert_eq!(scene.pg.column("SELECT slot FROM outbox_cdc.slots"), ["orders_outbox"]);
}

#[test]
fn shards_poll_one_table_side_by_side() {
    let scene = modest_scene();
    let _even = scene.relay(&polling(&["--slot", "even", "--shard", "0/2"]));
    let _odd = scene.relay(&polling(&["--slot", "odd", "--shard", "1/2"]));
    scene.insert(1..=100);
    wait_until_marked(&scene);
    assert_eq!(scene.expect_in(Order::Aggregate, 1..=100), 0);
}
