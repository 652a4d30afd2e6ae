//! A slot or a publication that can no longer be trusted, and tables that change shape.

use std::time::{Duration, Instant};

use crate::support::{process::Signal, *};

#[test]
fn a_dropped_slot_stops_the_relay_and_is_not_recreated() {
    let scene = Scene::new();
    let relay = scene.relay(&[]);
    relay.signal(Signal::STOP);
    scene.pg.run("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots");
    scene.drop_slot_by_hand();
    relay.signal(Signal::CONT);
    relay.fails(&LOST);
    scene.spawn(&[]).fails(&LOST);
    scene.spawn(&["init"]).fails(&LOST);
    assert!(scene.pg.holds("NOT EXISTS (SELECT FROM pg_replication_slots)"));
}

#[test]
fn an_invalidated_slot_stops_the_relay() {
    let scene = Scene::new();
    let relay = scene.relay(&[]);
    scene.insert_unroutable(1..=1);
    scene.invalidate_slot();
    relay.fails(&["invalidated", LOST[0]]);
}

#[test]
fn a_slot_that_something_else_recreated_or_advanced_stops_the_relay() {
    let scene = Scene::new();
    scene.drain(&[]);
    scene.insert(1..=1);
    scene.drop_slot_by_hand();
    scene.pg.run("SELECT pg_create_logical_replication_slot('orders_outbox', 'pgoutput')");
    scene.insert(2..=2);
    scene.spawn(&[]).fails(&["skipped", LOST[0], "slot advance"]);

    let plan = scene.run(&["slot", "advance", "--yes", "--to", &scene.pg.value(&format!("SELECT {CONFIRMED}"))]);
    assert_mentions(&plan, &["Something else moved the slot"]);
    scene.drain(&[]);
    scene.expect_once([2]);
}

#[test]
fn a_publication_made_after_the_slot_stops_the_relay_before_it_skips() {
    let scene = Scene::new();
    scene.pg.run("SELECT pg_create_logical_replication_slot('orders_outbox', 'pgoutput')");
    scene.insert(1..=1);
    let commit = scene.wal_end();
    scene.pg.run(&sql_file("publication.sql"));
    scene.insert(2..=2);
    scene.spawn(&[]).fails(&["publication", LOST[0]]);
    assert!(scene.pg.holds(&format!("{CONFIRMED} < '{commit}'")));
    scene.run(&["slot", "reset", "--yes"]);
    scene.drain(&[]);
    scene.expect_once(1..=2);
}

#[test]
fn a_table_that_is_recreated_or_leaves_the_publication_stops_the_relay() {
    let recreate = format!("DROP TABLE outbox_messages; {}; {}", sql_file("outbox.sql"), insert(2..=2));
    let leave = format!("ALTER PUBLICATION orders_outbox DROP TABLE outbox_messages; {}", insert(2..=2));
    let leave_briefly = format!("{leave}; ALTER PUBLICATION orders_outbox ADD TABLE outbox_messages");
    let stop_inserts = format!(
        "ALTER PUBLICATION orders_outbox SET (publish = 'delete'); {};
         ALTER PUBLICATION orders_outbox SET (publish = 'insert')",
        insert(2..=2)
    );
    for change in [recreate, leave, leave_briefly, stop_inserts] {
        let scene = Scene::new();
        scene.insert(1..=1);
        scene.drain(&[]);
        scene.expect_once([1]);
        let relay = scene.relay(&[]);
        let changed = Instant::now();
        scene.pg.run(&change);
        relay.fails(&LOST);
        assert!(changed.elapsed() < Duration::from_secs(30));
        scene.spawn(&[]).fails(&LOST);
        scene.run(&["slot", "reset", "--yes"]);
        scene.drain(&[]);
        scene.expect_once([2]);
    }
}

#[test]
fn a_publication_that_omits_inserts_columns_or_rows_is_refused_at_start() {
    let scene = Scene::new();
    let mut cases = vec![("FOR TABLE outbox_messages WITH (publish = 'update')", "inserts"), ("", "does not include")];
    if scene.pg.version() >= 15 {
        cases.push((
            "FOR TABLE outbox_messages (outbox_id, aggregate_type, aggregate_id, event_type, event_version, \
                     payload_json)",
            "headers_json",
        ));
        cases.push(("FOR TABLE outbox_messages WHERE (event_version = 1)", "filters rows"));
    }
    for (definition, cause) in cases {
        scene
            .pg
            .run(&format!("DROP PUBLICATION IF EXISTS orders_outbox; CREATE PUBLICATION orders_outbox {definition}"));
        scene.spawn(&[]).fails(&[cause]);
        assert!(scene.pg.holds("NOT EXISTS (SELECT FROM pg_replication_slots)"));
    }
}

#[test]
fn partitions_added_while_running_are_carried_and_an_unlogged_one_is_refused() {
    let scene = Scene::new();
    scene.pg.run(PARTITIONED);
    scene.insert(1..=1);
    let relay = scene.relay(&[]);
    scene.pg.run("CREATE TABLE old_rows PARTITION OF outbox_messages FOR VALUES FROM ('2020-01-01') TO ('2021-01-01')");
    scene.insert_old(2..=2);
    scene.insert(3..=3);
    scene.expect_once(1..=3);
    scene.pg.run("CREATE UNLOGGED TABLE volatile PARTITION OF outbox_messages DEFAULT");
    relay.fails(&["volatile", "SET LOGGED"]);
    scene.spawn(&[]).fails(&["volatile", "SET LOGGED"]);
}

#[test]
fn an_update_that_moves_a_row_between_partitions_is_published_again() {
    let scene = Scene::new();
    scene.pg.run(&format!("{PARTITIONED}; CREATE TABLE other_rows PARTITION OF outbox_messages DEFAULT"));
    let _relay = scene.relay(&[]);
    scene.insert(1..=1);
    scene.pg.run("UPDATE outbox_messages SET created_at = '2020-01-01'");
    scene.wait_until_confirmed();
    assert_eq!(scene.arrived(), [1, 1]);
}

#[test]
fn columns_may_come_go_and_move_mid_stream_but_not_a_required_one() {
    let scene = Scene::new();
    let relay = scene.relay(&[]);
    scene.insert(1..=1);
    scene.pg.run(
        "ALTER TABLE outbox_messages DROP status, DROP event_version,
                  ADD aggregate_version bigint DEFAULT 5, ADD id int",
    );
    scene.insert(2..=2);
    scene.pg.run("ALTER TABLE outbox_messages DROP payload_json, ADD payload_json jsonb");
    scene.insert(3..=3);
    let messages = scene.take(3);
    assert!(messages.iter().all(|message| message.text() == format!(r#"{{"n": {}}}"#, message.number())));
    assert!(messages[0].headers()["event_version"] == 1 && messages[2].headers()["aggregate_version"] == 5);

    scene.pg.run("ALTER TABLE outbox_messages RENAME payload_json TO body");
    scene.pg.run(&insert(4..=4).replace("payload_json", "body"));
    relay.fails(&["payload_json", "--column"]);
    scene.drain(&["--column", "payload=body"]);
    scene.expect_once([4]);
}

#[test]
fn the_application_can_still_update_and_delete_a_table_with_no_primary_key() {
    let scene = Scene::new();
    scene.pg.run("ALTER TABLE outbox_messages DROP CONSTRAINT outbox_messages_pkey");
    let _relay = scene.relay(&[]);
    scene.insert(1..=2);
    scene.pg.run("UPDATE outbox_messages SET status = 'x'; DELETE FROM outbox_messages");
    scene.expect_once(1..=2);
}

#[test]
fn a_standby_idles_on_one_connection_and_takes_over_from_a_killed_relay() {
    let scene = Scene::new();
    let active = scene.relay(&[]);
    let standby = scene.spawn(&["--database-url", &format!("{}?application_name=standby", scene.database_url)]);
    standby.wait_for_log("standing by");
    scene.insert(1..=100);
    scene.expect_once(1..=100);
    scene.wait_until_confirmed();
    assert_eq!(standby.metric("messages_published_total"), 0.0);
    // One session, and no snapshot that would keep vacuum waiting.
    scene.pg.wait_until(
        "(SELECT count(*) = 1 AND count(backend_xmin) = 0 FROM pg_stat_activity WHERE application_name = 'standby')",
    );

    let killed = Instant::now();
    active.kill();
    standby.wait_for_log("relaying");
    println!("took over in {:?}", killed.elapsed());
    scene.insert(101..=200);
    scene.expect_once(101..=200);
}

#[test]
fn a_standby_takes_over_from_a_frozen_relay_which_then_stands_by() {
    let scene = Scene::new();
    let (active, standby) = (scene.relay(&[]), scene.spawn(&[]));
    active.signal(Signal::STOP);
    scene.insert(1..=10);
    scene.expect_once(1..=10);
    active.signal(Signal::CONT);
    active.wait_for_log("standing by");
    assert_eq!((standby.metric("active"), active.metric("active")), (1.0, 0.0));
}

#[test]
fn a_standby_with_a_wrong_password_fails_before_it_is_needed() {
    let scene = Scene::new();
    let _active = scene.relay(&[]);
    scene.spawn(&["--amqp-url", &scene.amqp_url.replace(":guest", ":wrong")]).fails(&["password"]);
}
