//! The hold policies and the `held` commands.

use crate::support::{proxy::Mode, *};

const HOLD_AGGREGATE: [&str; 2] = ["--on-failure", "hold-aggregate"];
/// The next message of the aggregate that message 1 is in, and the one after.
const SECOND: u64 = 1 + AGGREGATES;
const THIRD: u64 = 1 + 2 * AGGREGATES;
const NONE_OPEN: &str = "NOT EXISTS (SELECT FROM outbox_cdc.held_messages WHERE closed_at IS NULL)";

fn states(scene: &Scene) -> Vec<(u64, String)> {
    let listed = scene.json(&["held", "list"]);
    let state = |held: &serde_json::Value| {
        (held["id"].as_str().unwrap()[24..].parse().unwrap(), held["state"].as_str().unwrap().into())
    };
    listed["messages"].as_array().unwrap().iter().map(state).collect()
}

#[test]
fn hold_aggregate_queues_the_aggregate_across_a_restart_and_releases_it_in_order() {
    let scene = Scene::new();
    let relay = scene.relay(&HOLD_AGGREGATE);
    scene.insert_unroutable(1..=1);
    scene.insert(2..=SECOND + 1);
    scene.wait_until_confirmed();
    assert_eq!(scene.expect_in(Order::Aggregate, (2..=SECOND + 1).filter(|n| *n != SECOND)), 0);
    assert_eq!(states(&scene), [(1, "waiting".into()), (SECOND, "queued".into())]);

    // The copies are whole, and the order outlasts even a change of policy.
    relay.kill();
    scene.pg.run("TRUNCATE outbox_messages");
    let _relay = scene.relay(&[]);
    scene.insert(THIRD..=THIRD + 1);
    scene.expect_once([THIRD + 1]);
    scene.bind_the_rest();
    let released = scene.take(3);
    assert_eq!(released.iter().map(|message| message.number()).collect::<Vec<_>>(), [1, SECOND, THIRD]);
    assert!(released[0].text() == r#"{"n": 1}"# && released[0].headers()["outbox_position"].is_string());

    let mut next = THIRD;
    wait_for("the aggregate to flow directly again", || {
        next += AGGREGATES;
        scene.insert(next..=next);
        scene.expect_once([next]);
        !scene.pg.holds(&format!("EXISTS (SELECT FROM outbox_cdc.held_messages WHERE id = '{}')", id(next)))
    });
}

#[test]
fn hold_message_sets_aside_only_that_message() {
    let scene = Scene::new();
    let _relay = scene.relay(&["--on-failure", "hold-message"]);
    scene.insert_unroutable(1..=1);
    scene.insert(SECOND..=SECOND);
    scene.insert_unroutable(THIRD..=THIRD);
    scene.wait_until_confirmed();
    scene.expect_once([SECOND]);
    scene.bind_the_rest();
    scene.expect_once([1, THIRD]);
}

#[test]
fn the_cursor_passes_a_held_message_only_once_its_copy_is_committed() {
    let scene = Scene::new();
    let relay = scene.relay(&HOLD_AGGREGATE);
    let mut blocker = scene.pg.connect();
    blocker.batch_execute("BEGIN; LOCK outbox_cdc.held_messages IN SHARE MODE").unwrap();
    scene.insert_unroutable(1..=1);
    let commit = scene.wal_end();
    scene.insert(2..=2);
    scene.expect_once([2]);
    scene.wait_for_feedback();
    assert!(scene.pg.holds(&format!("{CONFIRMED} < '{commit}'")));
    relay.kill();
    drop(blocker);
    scene.drain(&HOLD_AGGREGATE);
    assert_eq!(states(&scene).len(), 1);
    // The cursor had not passed the message behind it either.
    scene.expect_once([2]);
}

#[test]
fn an_outage_holds_nothing() {
    let mut scene = Scene::new();
    let broker = scene.proxy_broker();
    let relay = scene.relay(&HOLD_AGGREGATE);
    broker.set(Mode::Frozen);
    scene.insert(1..=50);
    relay.wait_for_metric("in_flight_messages", |count| count > 0.0);
    broker.cut();
    broker.set(Mode::Down);
    relay.wait_for_logs("connecting to the broker again", 4);
    broker.set(Mode::Open);
    scene.expect_in(Order::Aggregate, 1..=50);
    assert!(scene.pg.holds("NOT EXISTS (SELECT FROM outbox_cdc.held_messages)"));
}

#[test]
fn a_message_out_of_attempts_stays_failed_until_it_is_corrected() {
    let scene = Scene::new();
    let relay = scene.relay(&[&HOLD_AGGREGATE[..], &["--max-attempts", "2"]].concat());
    scene.insert_with(1..=1, &[("event_type", "'other.thing'"), ("headers_json", r#"'{"old": 1}'"#)]);
    scene.insert(SECOND..=SECOND);
    relay.wait_for_metric("failed_messages", |count| count == 1.0);
    let (status, shown) = (scene.json(&["status"]), scene.json(&["held", "show", &id(1)]));
    assert!(status["failed_messages"] == 1 && status["held_messages"] == 1 && relay.metric("held_messages") == 1.0);
    let shown = &shown["messages"][0];
    assert!(
        shown["attempts"] == 2 && shown["last_error"].to_string().contains("NO_ROUTE") && shown["payload"].is_null()
    );
    assert_mentions(&scene.run(&["held", "show", &id(1), "--payload"]), &[r#"{"n": 1}"#]);

    scene.spawn(&["held", "retry", &id(1), "--payload", "{oops", "--yes"]).fails(&["not", "JSON"]);
    scene.spawn(&["held", "retry", "--all", "--payload", "{}", "--yes"]).fails(&["one message at a time"]);
    scene.spawn(&["held", "retry", "--yes"]).fails(&["--all"]);
    scene.run(&[
        "held",
        "retry",
        &id(1),
        "--yes",
        "--routing-key",
        "order.fixed",
        "--payload",
        r#"{"fixed":true}"#,
        "--headers",
        r#"{"new": 2}"#,
    ]);
    let messages = scene.take(2);
    assert_eq!(
        (messages[0].number(), messages[0].text(), messages[0].routing_key.as_str()),
        (1, r#"{"fixed":true}"#, "order.fixed")
    );
    assert!(
        messages[0].headers()["new"] == 2
            && messages[0].headers().get("old").is_none()
            && messages[1].number() == SECOND
    );
    assert!(scene.pg.holds(
        "(SELECT count(*) = 1 AND bool_and(detail::text NOT LIKE '%true}%')
                            FROM outbox_cdc.actions WHERE action = 'held retry')"
    ));
}

#[test]
fn discarding_a_message_frees_those_behind_it_and_old_copies_are_tidied_away() {
    let scene = Scene::new();
    let relay = scene.relay(&HOLD_AGGREGATE);
    scene.insert_unroutable(1..=2);
    scene.insert(SECOND..=SECOND);
    scene.wait_until_confirmed();
    scene.spawn(&["held", "discard", &id(1)]).fails(&["never deliver", "--yes"]);
    scene.run(&["held", "discard", &id(1), "--yes"]);
    scene.expect_once([SECOND]);
    assert_eq!(scene.json(&["held", "list", "--aggregate-id", "o-2"])["total"], 1);
    scene.pg.wait_until("(SELECT count(closed_at) = 2 FROM outbox_cdc.held_messages)");

    relay.stop();
    scene.pg.run(
        "UPDATE outbox_cdc.held_messages SET closed_at = closed_at - interval '8 days', held_at = '2001-01-01';
                  UPDATE outbox_cdc.actions SET at = '2001-01-01'",
    );
    scene.drain(&[]);
    assert_eq!(
        scene.pg.column("SELECT id FROM outbox_cdc.held_messages UNION ALL SELECT action FROM outbox_cdc.actions"),
        [id(2)]
    );
    assert_eq!(scene.pg.value("SELECT count(*) FROM outbox_cdc.held_contents"), "1");
}

#[test]
fn held_add_frees_a_waiting_relay_and_the_message_is_still_delivered() {
    let scene = Scene::new();
    scene.run(&["init"]);
    scene.insert_unroutable(1..=1);
    scene.insert(2..=20);
    scene.spawn(&["held", "add", &id(1)]).fails(&["no relay is running"]);
    let _relay = scene.relay(&[]);
    scene.wait_until_stuck_on(&id(1));
    scene.spawn(&["held", "add", &id(2)]).fails(&["is waiting on", &id(1)]);
    scene.run(&["held", "add", &id(1)]);
    scene.expect_once(2..=20);
    scene.wait_until_confirmed();
    scene.bind_the_rest();
    scene.run(&["held", "retry", "--all", "--yes"]);
    scene.expect_once([1]);
}

#[test]
fn a_backfill_holds_and_goes_on_too() {
    let scene = Scene::new();
    scene.insert_unroutable(1..=1);
    scene.insert(2..=SECOND);
    scene.drain(&HOLD_AGGREGATE);
    scene.expect_in(Order::Aggregate, 2..SECOND);
    scene.bind_the_rest();
    scene.run(&["held", "retry", "--all", "--yes"]);
    scene.drain(&HOLD_AGGREGATE);
    scene.expect_once([1, SECOND]);
}

#[test]
fn mark_published_marks_rows_only_after_the_ack() {
    let scene = Scene::new();
    scene.insert(1..=2);
    let _relay = scene.relay(&["--mark-published", "--on-failure", "hold-message"]);
    scene.insert_unroutable(3..=3);
    scene.insert(4..=4);
    scene.wait_until_confirmed();
    let unmarked = "SELECT outbox_id FROM outbox_messages WHERE status <> 'published' OR published_at IS NULL";
    assert_eq!(scene.pg.column(unmarked), [id(3)]);
    scene.bind_the_rest();
    scene.pg.wait_until(&format!("NOT EXISTS ({unmarked})"));
    scene.expect_once([1, 2, 4, 3]);
}

#[test]
fn a_paused_event_type_is_set_aside_now_and_later_until_it_is_retried() {
    let scene = Scene::new();
    let relay = scene.relay(&[]);
    scene.insert_unroutable(1..=1);
    scene.insert(2..=SECOND);
    scene.wait_until_stuck_on(&id(1));
    assert_mentions(&scene.run(&["status"]), &["outbox-cdc held add --event-type other.thing"]);
    scene.spawn(&["held", "add", "--event-type", " "]).fails(&["--event-type is empty"]);
    scene.run(&["held", "add", "--event-type", "other.thing"]);
    scene.expect_once(2..SECOND);
    scene.wait_until_confirmed();

    // It outlasts the process, and a queue for the type does not end it.
    relay.kill();
    scene.bind_the_rest();
    let _relay = scene.relay(&[]);
    scene.insert_unroutable(THIRD..=THIRD + 1);
    scene.insert(THIRD + 2..=THIRD + 2);
    scene.wait_until_confirmed();
    scene.expect_once([THIRD + 2]);
    let expected = [(1, "paused"), (SECOND, "queued"), (THIRD, "paused"), (THIRD + 1, "paused")];
    assert_eq!(states(&scene), expected.map(|(number, state)| (number, state.into())));
    assert_eq!(scene.json(&["status"])["paused_event_types"][0], "other.thing");

    // Retrying one of them sends that one, and leaves the pause.
    scene.run(&["held", "retry", &id(THIRD + 1), "--yes"]);
    scene.expect_once([THIRD + 1]);
    assert_mentions(&scene.run(&["held", "list"]), &["set aside: other.thing"]);

    scene.run(&["held", "retry", "--event-type", "other.thing", "--yes"]);
    scene.insert_unroutable(THIRD + AGGREGATES..=THIRD + AGGREGATES);
    scene.expect_once([1, SECOND, THIRD, THIRD + AGGREGATES]);
    scene.pg.wait_until(NONE_OPEN);
    assert_eq!(scene.json(&["status"])["paused_event_types"], serde_json::json!([]));
}

#[test]
fn a_pause_takes_in_what_is_held_already_and_can_be_ended_with_nothing_held() {
    let scene = Scene::new();
    scene.insert_unroutable(1..=1);
    scene.drain(&HOLD_AGGREGATE);
    for kind in ["other.thing", "order.confirmed"] {
        scene.run(&["held", "add", "--event-type", kind]);
    }
    assert_eq!(states(&scene), [(1, "paused".into())]);
    scene.run(&["held", "retry", "--event-type", "order.confirmed", "--yes"]);
    scene.bind_the_rest();
    scene.insert(2..=2);
    scene.drain(&HOLD_AGGREGATE);
    scene.expect_once([2]);
}

#[test]
fn many_held_messages_take_little_room_and_few_lines_and_are_released_in_order() {
    const COUNT: u64 = 10_000;
    let scene = Scene::new();
    scene.run(&["init"]);
    scene.insert_unroutable(1..=COUNT);
    let relay = scene.relay(&HOLD_AGGREGATE);
    scene.wait_until_confirmed();
    assert!(relay.stop().lines().count() < 100);
    let ratio = "SELECT (pg_total_relation_size('outbox_cdc.held_messages') + pg_total_relation_size('outbox_cdc.held_contents'))
                        / pg_total_relation_size('outbox_messages')::float";
    let ratio: f64 = scene.pg.value(ratio).parse().unwrap();
    assert!(ratio < 3.0, "the held messages take {ratio} times the room of their rows");

    scene.bind_the_rest();
    scene.run(&["held", "retry", "--all", "--yes"]);
    scene.drain(&HOLD_AGGREGATE);
    assert_eq!(scene.expect_in(Order::Aggregate, 1..=COUNT), 0);
    let saves: u64 = scene.pg.value("SELECT count(DISTINCT closed_at) FROM outbox_cdc.held_messages").parse().unwrap();
    assert!(saves < COUNT / 20, "they were released in {saves} steps");
}

#[test]
fn more_aggregates_than_a_batch_takes_are_each_released_whole_and_in_order() {
    const COUNT: u64 = 12_500;
    const WIDTH: u64 = 2_500;
    let scene = Scene::new();
    scene.run(&["init"]);
    let aggregate = format!("'o-' || n % {WIDTH}");
    scene.insert_with(1..=COUNT, &[("event_type", "'other.thing'"), ("aggregate_id", &aggregate)]);
    scene.drain(&HOLD_AGGREGATE);

    scene.bind_the_rest();
    scene.run(&["held", "retry", "--all", "--yes"]);
    scene.drain(&HOLD_AGGREGATE);
    assert!(scene.pg.holds(NONE_OPEN));
    let mut arrived: Vec<u64> = scene.take(COUNT as usize).iter().map(|message| message.number()).collect();
    let mut committed: Vec<u64> = (1..=COUNT).collect();
    arrived.sort_by_key(|number| number % WIDTH);
    committed.sort_by_key(|number| number % WIDTH);
    assert!(arrived == committed, "an aggregate arrived out of order");
}

#[test]
fn a_very_large_message_is_held_and_released_whole_in_four_times_its_size() {
    const MEGABYTES: u64 = 60;
    let scene = Scene::new();
    let relay = scene.relay(&["--on-failure", "hold-message", "--max-attempts", "3"]);
    let idle = relay.peak_megabytes();
    let payload = |megabytes: u64| format!("to_jsonb(repeat('0123456789', {megabytes} * 104858) || n)");
    for (number, megabytes) in [(1, MEGABYTES), (2, 5)] {
        scene.insert_with(number..=number, &[("event_type", "'other.thing'"), ("payload_json", &payload(megabytes))]);
    }
    relay.wait_for_metric("failed_messages", |count| count == 2.0);
    assert!(relay.peak_megabytes() - idle < 4 * MEGABYTES, "{} MB", relay.peak_megabytes());
    assert_eq!(scene.json(&["held", "list"])["messages"][1]["size_bytes"], 5 * 1_048_580 + 3);

    scene.bind_the_rest();
    scene.run(&["held", "retry", &id(2), "--yes"]);
    assert!(scene.take(1)[0].text() == format!("\"{}2\"", "0123456789".repeat(5 * 104_858)));
    scene.run(&["held", "retry", &id(1), "--payload", "{}", "--yes"]);
    assert_eq!(scene.take(1)[0].text(), "{}");
    assert_eq!(scene.pg.value("SELECT count(DISTINCT seq) FROM outbox_cdc.held_parts"), "1");
}
