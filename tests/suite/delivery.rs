//! The main job.

use std::io::Write;

use serde_json::{Value, json};

use crate::support::{process::Signal, proxy::Mode, *};

#[test]
fn a_row_becomes_the_documented_message() {
    let scene = Scene::new();
    scene.pg.run("ALTER TABLE outbox_messages ADD aggregate_version bigint");
    let _relay = scene.relay(&[]);
    let headers = r#"'{"correlation_id": "c-1", "traceparent": "00-ab", "tries": 2, "ratio": 0.5,
                       "tags": ["a", null], "CC": ["x"]}'"#;
    scene.insert_with(
        1..=1,
        &[
            ("headers_json", headers),
            ("aggregate_version", "7"),
            ("event_version", "3"),
            ("created_at", "'2001-01-01'"),
        ],
    );

    let message = scene.take(1).remove(0);
    assert_eq!(
        (message.id(), message.text(), message.routing_key.as_str()),
        (id(1).as_str(), r#"{"n": 1}"#, "order.confirmed")
    );
    let properties = &message.properties;
    let texts = [properties.kind(), properties.content_type(), properties.correlation_id()]
        .map(|text| text.as_ref().unwrap().as_str());
    assert_eq!((texts, *properties.delivery_mode()), (["order.confirmed", "application/json", "c-1"], Some(2)));
    assert!(scene.pg.holds(&format!(
        "to_timestamp({}) BETWEEN now() - interval '5 min' AND now()",
        properties.timestamp().unwrap()
    )));
    let mut headers = message.headers();
    assert!(headers.as_object_mut().unwrap().remove("outbox_position").unwrap().is_string());
    let expected = json!({
        "correlation_id": "c-1", "traceparent": "00-ab", "tries": 2, "ratio": 0.5, "tags": ["a", null],
        "outbox_header_CC": ["x"], "event_type": "order.confirmed", "event_version": 3,
        "aggregate_type": "order", "aggregate_id": "o-1", "aggregate_version": 7,
    });
    assert_eq!(headers, expected);
}

#[test]
fn odd_headers_are_delivered_with_nothing_dropped() {
    let scene = Scene::new();
    let _relay = scene.relay(&[]);
    let long = "c".repeat(300);
    let columns = [
        "NULL".into(),
        "'[1]'".into(),
        r#"'{"big": 123456789012345678901234567890}'"#.into(),
        format!(r#"'{{"correlation_id": "{long}"}}'"#),
    ];
    for (number, column) in (1..).zip(&columns) {
        scene.insert_with(number..=number, &[("headers_json", column)]);
    }
    let messages = scene.take(4);
    assert_eq!(messages[1].headers()["headers_json"], json!([1]));
    assert_eq!(messages[2].headers()["big"], "123456789012345678901234567890");
    assert_eq!(
        (&messages[3].headers()["correlation_id"], messages[3].properties.correlation_id()),
        (&json!(long), &None)
    );
}

#[test]
fn interleaved_transactions_arrive_in_commit_order_and_positions_sort_the_same() {
    let scene = Scene::new();
    let _relay = scene.relay(&[]);
    let (mut first, mut second) = (scene.pg.connect(), scene.pg.connect());
    first.batch_execute(&format!("BEGIN; {}", insert(1..=1))).unwrap();
    second.batch_execute(&format!("BEGIN; {}", insert(2..=2))).unwrap();
    first.batch_execute(&insert(3..=3)).unwrap();
    scene.insert(4..=4);
    second.batch_execute(&format!("{}; COMMIT", insert(5..=5))).unwrap();
    first.batch_execute("COMMIT").unwrap();

    let messages = scene.take(5);
    assert_eq!(messages.iter().map(|message| message.number()).collect::<Vec<_>>(), [4, 2, 5, 1, 3]);
    assert!(messages.iter().map(|message| message.headers()["outbox_position"].to_string()).is_sorted_by(|a, b| a < b));
}

#[test]
fn rollbacks_updates_and_deletes_are_never_published() {
    let scene = Scene::new();
    // Someone else's publication, which carries every operation on every table.
    scene.pg.run("CREATE PUBLICATION orders_outbox FOR ALL TABLES");
    let _relay = scene.relay(&[]);
    scene.pg.run(&format!("BEGIN; {}; ROLLBACK", insert(1..=1)));
    scene.pg.run(&format!("BEGIN; {}; DELETE FROM outbox_messages; COMMIT", insert(2..=2)));
    scene.insert(3..=3);
    scene.pg.run("UPDATE outbox_messages SET status = 'x'; TRUNCATE outbox_messages");
    scene.write_elsewhere();
    scene.insert(4..=4);
    scene.expect_once(2..=4);
}

#[test]
fn copied_and_toasted_payloads_arrive_whole() {
    let scene = Scene::new();
    let _relay = scene.relay(&[]);
    let mut random = fastrand::Rng::with_seed(1);
    let payloads = [
        format!("\"{}\"", (0..3_000_000).map(|_| random.alphanumeric()).collect::<String>()),
        format!("\"{}\"", "é".repeat(500_000)),
    ];
    let mut client = scene.pg.connect();
    let mut copy = client
        .copy_in("COPY outbox_messages (aggregate_type, aggregate_id, event_type, payload_json) FROM STDIN")
        .unwrap();
    payloads.iter().for_each(|payload| writeln!(copy, "order\t1\torder.big\t{payload}").unwrap());
    copy.finish().unwrap();
    assert!(scene.take(2).iter().map(|message| message.text()).eq(&payloads));
}

#[test]
fn exit_when_drained_fails_if_a_signal_comes_first_and_changed_flags_are_named() {
    let scene = Scene::new();
    scene.drain(&["--routing-key", "order.all"]);
    scene.insert_unroutable(1..=1);
    let job = scene.relay(&["--exit-when-drained", "--routing-key", "{event_type}"]);
    job.signal(Signal::TERM);
    job.fails(&["before the outbox was drained", "--routing-key changed from order.all"]);
}

#[test]
fn exit_when_drained_waits_for_the_slot_and_includes_asynchronous_commits() {
    let scene = Scene::new();
    let owner = scene.relay(&[]);
    let job = scene.spawn(&["--exit-when-drained"]);
    job.wait_for_log("standing by");
    owner.signal(Signal::STOP);
    scene.pg.run(&format!("SET synchronous_commit = off; {}", insert(1..=500)));
    owner.kill();
    job.succeeds();
    assert_eq!(scene.arrived(), (1..=500).collect::<Vec<_>>());
}

#[test]
fn it_reconnects_to_either_side_by_itself() {
    let mut scene = Scene::new();
    let broker = scene.proxy_broker();
    let relay = scene.relay(&[]);
    broker.set(Mode::Down);
    broker.cut();
    scene.insert(1..=10);
    relay.wait_for_logs("connecting to the broker again", 2);
    broker.set(Mode::Open);
    scene.expect(1..=10);
    scene.wait_until_confirmed();
    scene.pg.restart("immediate");
    relay.wait_for_logs("relaying", 2);
    scene.insert(11..=20);
    // A crash may move the slot back, and then the first ten come again.
    wait_for("the later messages", || scene.arrived().ends_with(&(11..=20).collect::<Vec<_>>()));
}

#[test]
fn a_second_signal_exits_at_once() {
    let mut scene = Scene::new();
    let broker = scene.proxy_broker();
    let mut relay = scene.relay(&[]);
    broker.set(Mode::Frozen);
    scene.insert(1..=1);
    relay.wait_for_metric("in_flight_messages", |count| count == 1.0);
    relay.signal(Signal::TERM);
    relay.wait_for_log("draining");
    relay.signal(Signal::INT);
    assert_eq!(relay.exit_code(), Some(130));
}

#[test]
fn logs_are_quiet_when_healthy_and_trace_each_message_at_debug() {
    let scene = Scene::new();
    let secret = [("payload_json", r#"'{"card": "4111"}'"#), ("headers_json", r#"'{"correlation_id": "c-9"}'"#)];
    let relay = scene.relay(&[]);
    let before = relay.log();
    scene.insert_with(1..=1, &secret);
    scene.wait_until_confirmed();
    assert_eq!(relay.log(), before);
    relay.stop();

    let relay = scene.relay(&["--log-format", "JSON", "--log-level", "debug"]);
    scene.insert_with(2..=2, &secret);
    relay.wait_for_log("published");
    let log = relay.stop();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let line = lines.iter().find(|line| line["message_id"] == id(2)).unwrap();
    let destination = format!("{}/order.confirmed", scene.exchange);
    let expected = [
        ("event_type", "order.confirmed"),
        ("aggregate_id", "o-2"),
        ("destination", &destination),
        ("correlation_id", "c-9"),
        ("error_class", "none"),
    ];
    expected.iter().for_each(|(field, value)| assert_eq!(line[field], *value));
    assert!(line["attempt"] == 1 && line["duration_ms"].is_f64() && line["instance"].is_string());
    assert!(!log.contains("card") && !log.contains("guest"));
}

#[test]
fn an_existing_exchange_is_used_as_it_is_and_a_missing_one_is_declared() {
    let scene = Scene::new();
    let fanout = format!("{}.order", scene.exchange);
    scene.queue.bind_to(&fanout, lapin::ExchangeKind::Fanout, "");
    let relay = scene.relay(&["--exchange", &format!("{}.{{aggregate_type}}", scene.exchange)]);
    scene.insert(1..=1);
    scene.insert_with(2..=2, &[("aggregate_type", "'new'")]);
    relay.wait_for_log("unroutable");
    // Declaring it again as a durable topic exchange would fail if it were anything else.
    scene.queue.bind(&format!("{}.new", scene.exchange), "#");
    scene.expect_once(1..=2);
}
