//! What a poller sends, in which order, and what it costs the database.

use std::fs;

use super::*;
use crate::{streams::Streamed, support::proxy::Mode};

#[test]
fn polling_needs_no_logical_decoding_and_makes_no_slot_or_publication() {
    let scene = modest_scene();
    scene.insert(1..=3);
    scene.insert_with(4..=4, &[("status", "'published'"), ("published_at", "now()")]);
    let relay = scene.relay(&POLL);
    scene.insert_singly(5..=40);
    wait_until_marked(&scene);
    relay.stop();
    scene.insert(41..=42);
    scene.drain(&POLL);
    scene.expect_once((1..=42).filter(|number| *number != 4));
    assert!(
        scene.pg.holds("NOT EXISTS (SELECT FROM pg_replication_slots) AND NOT EXISTS (SELECT FROM pg_publication)")
    );
}

#[test]
fn the_relay_and_its_commands_work_through_a_transaction_pooler() {
    let (scene, _pooler) = pooled_scene();
    scene.run(&[&["doctor"], &POLL[..]].concat());
    let relay = scene.relay(&POLL);
    scene.insert(1..=50);
    scene.expect_once(1..=50);
    relay.wait_for_metric("messages_published_total", |count| count == 50.0);
    let status = scene.json(&["status"]);
    assert!(status["source"] == "poll" && status["active"] == true, "{status}");
    relay.stop();

    scene.insert(51..=53);
    let (status, counts) = (scene.status(), scene.json(&["verify"])["counts"].clone());
    assert!(status["active"] == false && status["pending_messages"] == 3, "{status}");
    assert!(counts["delivered"] == 50 && counts["pending"] == 3 && counts["missed"] == 0, "{counts}");
    scene.run(&["replay", "--id", &id(7), "--yes"]);
    scene.expect_once([7]);
    scene.pg.run("GRANT DELETE ON outbox_messages TO poller");
    assert_eq!(scene.prune(&[]), [51, 52, 53]);
    scene.drain(&POLL);
    scene.expect_once(51..=53);
}

#[test]
fn a_poller_does_not_skip_a_transaction_that_commits_late() {
    let scene = modest_scene();
    let _relay = scene.relay(&POLL);
    let mut late = scene.pg.connect();
    late.batch_execute(&format!("BEGIN; {}", insert(1..=2))).unwrap();
    scene.insert(3..=4);
    wait_until_marked(&scene);
    late.batch_execute("COMMIT").unwrap();
    scene.expect_once([3, 4, 1, 2]);
}

#[test]
fn polled_rows_go_by_creation_in_a_small_backlog_and_in_a_large_one() {
    let scene = modest_scene();
    let _relay = scene.relay(&polling(&["--max-in-flight-per-aggregate", "1000"]));
    scene.insert_with(1..=6_000, &[("created_at", "now() - n * interval '1 second'")]);
    scene.expect_once((1..=6_000).rev());
    // With one creation time, these are too many for a poll to keep in memory.
    scene.insert(10_001..=21_000);
    scene.insert(21_001..=21_001);
    wait_until_marked(&scene);
    scene.expect_once(10_001..=21_001);
}

#[test]
fn polled_rows_go_by_aggregate_version_where_the_table_has_one() {
    let scene = modest_scene();
    scene.pg.run("ALTER TABLE outbox_messages ADD aggregate_version bigint");
    let _relay = scene.relay(&POLL);
    let created = ("created_at", "now() - (20 - n) * interval '1 second'");
    scene.insert_with(1..=12, &[("aggregate_id", "'one'"), ("aggregate_version", "13 - n"), created]);
    scene.expect_once((1..=12).rev());
}

#[test]
fn a_poller_marks_nothing_and_keeps_no_transaction_open_while_it_awaits_the_broker() {
    let mut scene = modest_scene();
    let broker = scene.proxy_broker();
    let relay = scene.relay(&polling(&["--max-in-flight", "10"]));
    broker.set(Mode::Frozen);
    scene.insert(1..=500);
    relay.wait_for_metric("in_flight_messages", |count| count > 0.0);
    let since = scene.pg.value("SELECT clock_timestamp()");
    // Two renewals of the lease later, whatever was open then must have ended.
    scene.pg.wait_until(&format!("(SELECT expires_at > '{since}'::timestamptz + '7 s' FROM outbox_cdc.leases)"));
    assert!(scene.pg.holds(&format!(
        "NOT EXISTS (SELECT FROM pg_stat_activity WHERE usename = 'poller' AND xact_start < '{since}')"
    )));
    assert_eq!(unmarked(&scene).len(), 500);
    broker.set(Mode::Open);
    scene.expect(1..=500);
}

#[test]
fn the_notify_trigger_wakes_a_poller_before_its_interval() {
    let scene = modest_scene();
    scene.pg.run(&sql_file("notify.sql"));
    let _relay = scene.relay(&polling(&["--poll-interval", "1h"]));
    for number in 1..=5 {
        scene.insert(number..=number);
        scene.expect_once([number]);
        wait_until_marked(&scene);
    }
}

#[test]
fn a_poller_waits_on_a_refused_message_until_it_is_held() {
    let (scene, _pooler) = pooled_scene();
    let _relay = scene.relay(&POLL);
    scene.insert_unroutable(1..=1);
    scene.wait_until_stuck_on(&id(1));
    scene.insert(2..=2);
    assert_eq!(unmarked(&scene), [1, 2]);
    scene.hold(&id(1));
    scene.expect_once([2]);
    scene.bind_the_rest();
    scene.run(&["held", "retry", "--all", "--yes"]);
    wait_until_marked(&scene);
    scene.expect_once([1]);
}

#[test]
fn a_poller_holds_an_aggregate_once_across_a_restart_and_releases_it_in_order() {
    let (scene, _pooler) = pooled_scene();
    let flags = polling(&["--on-failure", "hold-aggregate"]);
    let relay = scene.relay(&flags);
    scene.insert_unroutable(1..=1);
    scene.insert(17..=18);
    scene.expect_once([18]);
    wait_for("the other aggregate to be marked", || unmarked(&scene) == [1, 17]);
    relay.stop();
    let _relay = scene.relay(&flags);
    scene.insert(33..=34);
    scene.expect_once([34]);
    wait_for("the other aggregate to be marked", || unmarked(&scene) == [1, 17, 33]);
    assert_eq!(scene.pg.value("SELECT count(*) FROM outbox_cdc.held_messages"), "3");
    assert_eq!(scene.json(&["verify"])["counts"]["held"], 3);
    scene.bind_the_rest();
    scene.run(&["held", "retry", "--all", "--yes"]);
    wait_until_marked(&scene);
    scene.expect_once([1, 17, 33]);
}

#[test]
fn a_discarded_message_is_not_polled_again() {
    let scene = modest_scene();
    let _relay = scene.relay(&polling(&["--on-failure", "hold-message"]));
    scene.insert_unroutable(1..=1);
    scene.insert(17..=17);
    scene.expect_once([17]);
    scene.pg.wait_until("EXISTS (SELECT FROM outbox_cdc.held_messages)");
    scene.run(&["held", "discard", &id(1), "--yes"]);
    scene.bind_the_rest();
    scene.insert(2..=2);
    wait_until_marked(&scene);
    scene.expect_once([2]);
    assert_eq!(scene.json(&["verify"])["counts"]["discarded"], 1);
}

#[test]
fn a_poller_keeps_a_scheduled_message_until_its_time() {
    let scene = modest_scene();
    let _relay = scene.relay(&POLL);
    scene.insert_with(1..=1, &[("available_at", "now() + interval '1 day'")]);
    scene.insert_with(2..=2, &[("available_at", "now() + interval '3 seconds'")]);
    scene.insert(17..=17);
    wait_for("the due rows to be marked", || unmarked(&scene) == [1]);
    assert_eq!(scene.expect_in(Order::Any, [2, 17]), 0);
    assert!(scene.pg.holds("NOT EXISTS (SELECT FROM outbox_messages WHERE published_at < available_at)"));
    let status = scene.status();
    assert!(status["scheduled_messages"] == 1 && status["pending_messages"] == 0, "{status}");
    scene.run(&["held", "retry", &id(1), "--yes"]);
    wait_until_marked(&scene);
    scene.expect_once([1]);
}

#[test]
fn a_row_that_is_locked_is_polled_once_and_marked_later() {
    let scene = modest_scene();
    scene.insert(1..=2);
    let mut application = scene.pg.connect();
    let lock = format!("BEGIN; SELECT FROM outbox_messages WHERE outbox_id = '{}' FOR UPDATE", id(1));
    application.batch_execute(&lock).unwrap();
    let _relay = scene.relay(&POLL);
    wait_for("the free row to be marked", || unmarked(&scene) == [1]);
    scene.insert(3..=3);
    wait_for("the next row to be marked", || unmarked(&scene) == [1]);
    application.batch_execute("COMMIT").unwrap();
    wait_until_marked(&scene);
    scene.expect_once(1..=3);
}

#[test]
fn a_poller_takes_up_new_tenants_and_outlives_dropped_ones() {
    let scene = Scene::new();
    let add = |tenant: &str, numbers| {
        scene.pg.run(&format!(
            "BEGIN; CREATE SCHEMA {tenant}; SET LOCAL search_path = {tenant}; {}; {}; COMMIT",
            sql_file("outbox.sql"),
            insert(numbers)
        ));
    };
    add("tenant_a", 1..=2);
    let _relay = scene.relay(&polling(&["--table", "tenant_*.outbox_messages"]));
    scene.expect_once(1..=2);
    add("tenant_b", 3..=4);
    scene.expect_once(3..=4);
    scene.pg.run("DROP SCHEMA tenant_a CASCADE");
    add("tenant_c", 5..=6);
    scene.expect_once(5..=6);
}

#[test]
fn a_poller_can_publish_to_a_stream() {
    let streamed = Streamed::on(Rabbit::shared());
    for numbers in [1..=20, 21..=30] {
        streamed.scene.insert(numbers);
        streamed.scene.drain(&streamed.flags(&POLL));
    }
    assert_eq!(streamed.stored(), (1..=30).collect::<Vec<_>>());
}

#[test]
fn a_poll_reads_none_of_the_sent_rows() {
    let scene = modest_scene();
    scene.pg.run(&sql_file("indexes.sql"));
    scene.insert_with(1..=50_000, &[("status", "'published'"), ("published_at", "now()")]);
    scene.pg.run("ANALYZE outbox_messages; ALTER ROLE poller SET log_min_duration_statement = 0");
    let relay = scene.relay(&POLL);
    scene.insert(50_001..=50_001);
    wait_until_marked(&scene);
    relay.stop();

    // The relay's own statements, as Postgres logged them.
    let log = fs::read_to_string(scene.pg.dir.join("log")).unwrap().replace("\n\t", " ");
    let lines: Vec<&str> = log.lines().collect();
    let statement = |marker: &str, start: &str| {
        let line = lines.iter().rfind(|line| line.contains(marker)).unwrap();
        line[line.find(start).unwrap()..].to_owned()
    };
    let begin = statement("enable_bitmapscan = off", "BEGIN");
    let poll = statement("execute <unnamed>: SELECT array_agg(id)", "SELECT").replace("$1", "'{}'::text[]");
    scene.insert(50_002..=50_004);
    scene.pg.run(&begin);
    let plan = scene.pg.column(&format!("EXPLAIN (ANALYZE, BUFFERS) {poll}")).join("\n");
    assert_mentions(&plan, &["Index Scan using outbox_messages_unsent"]);
    assert!(!plan.contains("Rows Removed") && !plan.contains("Gather"), "{plan}");
    let pages: u32 = plan.split("shared hit=").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
    assert!(pages < 50, "{plan}");
}

#[test]
fn a_listed_row_that_is_marked_before_it_is_read_is_not_sent() {
    let scene = modest_scene();
    scene.insert_unroutable(1..=1);
    scene.insert(2..=12_000);
    let relay = scene.spawn(&polling(&["--max-in-flight", "50", "--exit-when-drained"]));
    relay.wait_for_log("relaying");
    scene.wait_until_stuck_on(&id(1));
    scene.pg.run(&format!(
        "UPDATE outbox_messages SET status = 'published', published_at = now() WHERE outbox_id > '{}'",
        id(5_000)
    ));
    scene.run(&["held", "add", &id(1)]);
    scene.run(&["held", "discard", &id(1), "--yes"]);
    relay.succeeds();
    assert_eq!(scene.arrived().into_iter().max(), Some(5_000));
}
