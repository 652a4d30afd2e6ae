//! `status` and the `slot` commands.

use serde_json::{Value, json};

use crate::support::{process::Signal, *};

fn ids(messages: &Value) -> Vec<String> {
    messages.as_array().unwrap().iter().map(|message| message["id"].as_str().unwrap().into()).collect()
}

fn actions(scene: &Scene) -> Vec<String> {
    scene.pg.column(
        "SELECT action FROM outbox_cdc.actions WHERE database_user = 'postgres'
                     AND os_user LIKE '%@%' AND at <= now() ORDER BY seq",
    )
}

#[test]
fn status_and_peek_agree_with_a_known_backlog_whether_the_relay_is_stopped_stalled_or_running() {
    let mut scene = Scene::new();
    scene.run(&["init"]);
    scene.insert_unroutable(1..=1);
    let commit = scene.wal_end();
    scene.insert(2..=50);
    scene.pg.run(&format!("BEGIN; {}; ROLLBACK", insert(51..=60)));
    let broker = std::mem::replace(&mut scene.amqp_url, format!("amqp://127.0.0.1:{}", process::free_port()));
    let check = |is_active: bool, blocker: &str| {
        let status = scene.status();
        assert_eq!(
            (&status["slot"], &status["active"], &status["pending_messages"]),
            (&json!("orders_outbox"), &json!(is_active), &json!(50))
        );
        assert!(status["oldest_pending_seconds"].as_f64() > Some(0.0) && status["lag_bytes"].as_u64() > Some(0));
        assert!(status["retained_wal_bytes"].as_u64() >= status["lag_bytes"].as_u64());
        assert!(scene.pg.holds(&format!(
            "{CONFIRMED} >= '{}' AND {CONFIRMED} < '{commit}'",
            status["confirmed_lsn"].as_str().unwrap()
        )));
        assert_mentions(&status["blocker"].to_string(), &[blocker]);
        let peeked = &scene.json(&["slot", "peek", "--limit", "3"])["messages"];
        assert_eq!(ids(peeked), [1, 2, 3].map(id));
        assert!(
            peeked[0]["routing_key"] == "other.thing"
                && peeked[0]["exchange"] == scene.exchange
                && peeked[0]["size_bytes"] == 8
        );
    };
    check(false, "no relay is running");
    assert!(
        !scene.run(&["slot", "peek"]).contains(r#"{"n""#)
            && scene.run(&["slot", "peek", "--payload"]).contains(r#"{"n": 2}"#)
    );

    let _relay = scene.relay(&["--amqp-url", &broker]);
    wait_for("the blocker", || scene.json(&["status"])["blocker"]["message_id"] == id(1));
    check(true, "unroutable");

    scene.bind_the_rest();
    scene.wait_until_confirmed();
    scene.expect_once(1..=50);
    let status = scene.status();
    assert!(
        status["pending_messages"] == 0 && status["oldest_pending_seconds"].is_null() && status["blocker"].is_null()
    );
    assert_eq!(scene.json(&["slot", "peek"])["messages"], json!([]));
    scene.pg.wait_until("(SELECT count(*) = 1 FROM pg_replication_slots)");
}

#[test]
fn status_gives_a_lower_bound_on_a_huge_backlog_and_works_with_no_spare_slot() {
    let scene = Scene::on(Postgres::start(&["max_replication_slots=2"]), Rabbit::shared(), "classic");
    scene.run(&["init"]);
    scene.insert(1..=1);
    scene.pg.run("ALTER TABLE outbox_messages DROP CONSTRAINT outbox_messages_pkey");
    let mut total = 1;
    wait_for("a backlog too large to count", || {
        scene.insert(total + 1..=total + 200_000);
        total += 200_000;
        scene.pg.wait_until("(SELECT count(*) = 1 FROM pg_replication_slots)");
        let status = scene.json(&["status"]);
        let counted = status["pending_messages"].as_u64().unwrap();
        assert!(counted <= total && status["blocker"]["cause"] == "no relay is running");
        counted > 0 && status["pending_is_lower_bound"] == true
    });
    scene.pg.wait_until("(SELECT count(*) = 1 FROM pg_replication_slots)");
    scene.pg.run("SELECT pg_create_physical_replication_slot('last')");
    assert_mentions(&scene.run(&["status"]), &["unknown", "max_replication_slots", "behind"]);
}

#[test]
fn watch_shows_the_rate_and_the_time_to_drain() {
    let scene = Scene::new();
    scene.run(&["init"]);
    (0..30).for_each(|batch| scene.insert(batch * 100 + 1..=batch * 100 + 100));
    let (lines, view) = (scene.spawn(&["status", "--watch", "--json"]), scene.spawn(&["status", "--watch"]));
    let saw = |holds: &dyn Fn(Value) -> bool| {
        lines.output().lines().filter_map(|line| serde_json::from_str(line).ok()).any(holds)
    };
    wait_for("the backlog", || {
        saw(&|line| line["pending_messages"].as_u64() > Some(0) && line["seconds_to_drain"].is_null())
    });
    scene.drain(&[]);
    wait_for("the drain", || {
        saw(&|line| line["messages_per_second"].as_f64() > Some(0.0)) && saw(&|line| line["seconds_to_drain"] == 0.0)
    });
    wait_for("the view", || view.output().contains("drained in"));
    assert_mentions(&view.output(), &["msg/s", "lag"]);
}

#[test]
fn advance_lists_what_it_skips_and_the_relays_yield_and_resume() {
    let scene = Scene::new();
    let relays = [scene.relay(&[]), scene.spawn(&[])];
    scene.insert_unroutable(1..=2);
    scene.insert(3..=3);
    let to = scene.json(&["slot", "peek"])["messages"][1]["lsn"].as_str().unwrap().to_owned();
    let plan = scene.spawn(&["slot", "advance", "--to", &to]).fails(&[&id(1), &id(2), "skips 2 messages", "--yes"]);
    assert!(!plan.contains(&id(3)) && actions(&scene).is_empty());

    assert_eq!(
        ids(&scene.json(&["slot", "advance", "--to", &to.to_lowercase(), "--yes"])["skipped"]["first"]),
        [1, 2].map(id)
    );
    scene.expect_once([3]);
    assert_eq!(actions(&scene), ["slot advance"]);
    relays.into_iter().for_each(|relay| drop(relay.stop()));
}

#[test]
fn bad_input_to_a_command_changes_nothing() {
    let scene = Scene::new();
    scene.run(&["init"]);
    scene.insert(1..=1);
    let before = scene.pg.value(&format!("SELECT {CONFIRMED}"));
    let cases: [(&[&str], &[&str]); 9] = [
        (&["slot", "advance", "--yes", "--to", "12345"], &["16/B374D848"]),
        (&["slot", "advance", "--yes", "--to", "0/1"], &["cannot move a slot back", "outbox-cdc replay", "slot reset"]),
        (&["slot", "advance", "--yes", "--to", "FF/0"], &["beyond the end"]),
        (&["slot", "reset", "--yes", "--from", "01/02/2027"], &["2027-01-31"]),
        (&["slot", "reset", "--yes", "--from", "2027-01-02 25:61"], &["2027-01-31"]),
        (&["slot", "reset", "--yes", "--slot", "order_outbox"], &["no slot order_outbox", "orders_outbox"]),
        (&["slot", "drop", "--yes", "--slot", "order_outbox"], &["no slot order_outbox"]),
        (&["status", "--slot", "order_outbox"], &["no slot order_outbox"]),
        (&["prune", "--yes", "--older-than", "1M"], &["minutes or months"]),
    ];
    cases.into_iter().for_each(|(arguments, phrases)| drop(scene.spawn(arguments).fails(phrases)));
    assert_eq!(
        (scene.pg.column("SELECT confirmed_flush_lsn FROM pg_replication_slots"), actions(&scene)),
        (vec![before], vec!["init".to_owned()])
    );
}

#[test]
fn times_are_read_as_people_type_them_and_echoed_with_their_zone() {
    let scene = Scene::new();
    scene.pg.run("ALTER DATABASE postgres SET timezone = 'Asia/Tokyo'");
    scene.run(&["init"]);
    for typed in [
        "2020-03-01T15:00:00Z",
        "2020-03-02 00:00:00.000+09",
        " 2020-03-02 ",
        "2020-03-01 10:00 -05:00",
        "2020-03-01 15:00:00 UTC",
    ] {
        assert_mentions(
            &scene.run(&["slot", "reset", "--dry-run", "--from", typed]),
            &["2020-03-02 00:00:00+09 (Asia/Tokyo)"],
        );
    }
    assert_mentions(&scene.run(&["slot", "reset", "--dry-run", "--from", "2h"]), &["+09 (Asia/Tokyo)"]);
}

#[test]
fn reset_after_a_lost_slot_sends_every_missed_row_and_not_the_history() {
    for lose in [Scene::drop_slot_by_hand, Scene::invalidate_slot] {
        let scene = Scene::new();
        let relay = scene.relay(&[]);
        scene.insert(1..=100);
        scene.expect_once(1..=100);
        // Begun, and dated, long before the rows that are delivered around it.
        let mut late = scene.pg.connect();
        late.batch_execute(&format!("BEGIN; {}", insert_with(101..=101, &[("created_at", "'2001-01-01'")]))).unwrap();
        scene.wait_until_confirmed();
        scene.write_elsewhere();
        scene.wait_until_confirmed();
        relay.stop();
        late.batch_execute("COMMIT").unwrap();
        scene.insert(102..=105);
        lose(&scene);
        scene.insert(106..=110);

        assert_mentions(&scene.json(&["status"])["blocker"].to_string(), &LOST);
        assert_mentions(&scene.run(&["slot", "reset", "--yes"]), &["10 rows", "deleted before delivery"]);
        scene.insert(111..=115);
        scene.drain(&[]);
        scene.expect_once(101..=115);
    }
}

#[test]
fn reset_names_what_it_cannot_recover_and_can_start_from_now_or_a_time() {
    let scene = Scene::new();
    scene.insert_old(1..=2);
    let _relay = scene.relay(&[]);
    scene.insert(3..=4);
    scene.expect_once(1..=4);
    scene.wait_until_confirmed();
    scene.insert_unroutable(5..=6);
    scene.pg.run(&format!("DELETE FROM outbox_messages WHERE outbox_id = '{}'", id(5)));
    assert_eq!(ids(&scene.json(&["slot", "reset", "--from", "NOW", "--yes"])["unrecoverable"]["first"]), [id(5)]);
    scene.insert(7..=7);
    scene.expect_once([7]);

    scene.bind_the_rest();
    scene.run(&["slot", "reset", "--from", "2021-01-01", "--yes"]);
    scene.expect_once([3, 4, 6, 7]);
    assert_eq!(actions(&scene), ["slot reset", "slot reset"]);
}

#[test]
fn reset_can_be_killed_at_any_point_and_run_again() {
    let scene = Scene::new();
    scene.insert(1..=50);
    scene.drain(&[]);
    scene.expect_once(1..=50);
    // Each lock stops the command at a later step: before the repair, before the new slot, and before the list.
    let obstacles = [
        "LOCK pg_publication_rel IN SHARE MODE",
        "SELECT pg_current_xact_id()",
        "LOCK outbox_cdc.row_lists IN SHARE MODE",
    ];
    for (round, obstacle) in (1..).zip(obstacles) {
        scene.pg.run("ALTER PUBLICATION orders_outbox DROP TABLE outbox_messages");
        let missed = round * 100..=round * 100 + 9;
        scene.insert(missed.clone());
        if round == 2 {
            // A slot that can be read is kept.
            scene.drop_slot_by_hand();
        }
        let mut blocker = scene.pg.connect();
        blocker.batch_execute(&format!("BEGIN; {obstacle}")).unwrap();
        let reset = scene.spawn(&["slot", "reset", "--yes"]);
        scene.pg.wait_until("EXISTS (SELECT FROM pg_locks WHERE NOT granted)");
        reset.kill();
        drop(blocker);
        scene.run(&["slot", "reset", "--yes"]);
        scene.drain(&[]);
        scene.expect_once(missed);
    }
}

#[test]
fn a_command_takes_the_slot_from_a_frozen_relay() {
    let scene = Scene::new();
    let relay = scene.relay(&[]);
    relay.signal(Signal::STOP);
    scene.insert(1..=1);
    scene.run(&["slot", "reset", "--yes"]);
    relay.signal(Signal::CONT);
    scene.insert(2..=2);
    scene.expect(1..=2);
}

#[test]
fn drop_says_what_is_undelivered_and_the_deployed_relays_do_not_bring_the_slot_back() {
    let scene = Scene::new();
    let relays = [scene.relay(&[]), scene.spawn(&[])];
    scene.insert_unroutable(1..=3);
    scene.spawn(&["slot", "drop"]).fails(&["3 messages", &id(1), "--yes"]);
    scene.run(&["slot", "drop", "--yes"]);
    relays.into_iter().for_each(|relay| drop(relay.fails(&["decommissioned", "outbox-cdc init"])));
    assert!(scene.pg.holds("NOT EXISTS (SELECT FROM pg_replication_slots)"));

    scene.bind_the_rest();
    scene.run(&["init"]);
    scene.drain(&[]);
    scene.expect_once(1..=3);
    assert_eq!(actions(&scene), ["slot drop", "init"]);
}
