//! Other people's tables, and an outbox with no table.

use serde_json::json;

use crate::support::{queue::Received, *};

/// Delivers one row by the stream and by a replay, checks that the two agree, and returns the first.
#[track_caller]
fn by_both_paths(table: &str, row: &str, flags: &[&str]) -> Received {
    let scene = Scene::new();
    scene.queue.bind(&scene.exchange, "#");
    scene.pg.run(&format!(r#"CREATE DOMAIN document AS jsonb; CREATE TABLE "Outbox" ({table})"#));
    let _relay = scene.relay(&[&["--table", "Outbox"], flags].concat());
    scene.pg.run(&format!(r#"INSERT INTO "Outbox" VALUES ({row})"#));
    let streamed = scene.take(1).remove(0);
    scene.run(&["replay", "--id", streamed.id(), "--yes"]);
    let replayed = scene.take(1).remove(0);
    let comparable = |message: &Received| {
        let mut headers = message.headers();
        headers
            .as_object_mut()
            .unwrap()
            .retain(|name, _| !["outbox_position", "outbox_replay", "ce-time"].contains(&name.as_str()));
        (
            message.properties.clone().with_timestamp(0).with_headers(Default::default()),
            headers,
            message.routing_key.clone(),
            message.body.clone(),
        )
    };
    assert_eq!(comparable(&streamed), comparable(&replayed));
    streamed
}

fn content_type(message: &Received) -> &str {
    message.properties.content_type().as_ref().unwrap().as_str()
}

#[test]
fn debeziums_table_needs_no_flags_in_either_casing() {
    for table in [
        "id uuid, aggregatetype text, aggregateid text, type text, payload jsonb",
        r#""Id" uuid, "AggregateType" text, "AggregateId" text, "Type" text, "Payload" document"#,
    ] {
        let message = by_both_paths(table, &format!(r#"'{}', 'order', '7', 'paid', '{{"a":1}}'"#, id(1)), &[]);
        assert_eq!(
            (message.number(), message.routing_key.as_str(), message.text(), content_type(&message)),
            (1, "paid", r#"{"a": 1}"#, "application/json")
        );
        assert!(message.headers()["aggregate_type"] == "order" && message.headers()["aggregate_id"] == "7");
    }
}

#[test]
fn an_id_and_a_payload_of_any_supported_type_are_enough() {
    let flags = ["--column", "id=k", "--column", "Payload = v", "--routing-key", "fixed"];
    let cases: [(&str, &str, &str, &[u8], &str); 4] = [
        ("k bigint, v json", r#"-9, '{"a" :1}'"#, "-9", br#"{"a" :1}"#, "application/json"),
        ("k text, v text", "'a ''b', 'é'", "a 'b", "é".as_bytes(), "text/plain"),
        ("k int, v bytea", r"1, '\x00ff'", "1", &[0, 255], "application/octet-stream"),
        ("k varchar(9), v jsonb", "'k', NULL", "k", b"", "application/json"),
    ];
    for (table, row, id, body, kind) in cases {
        let message = by_both_paths(table, row, &flags);
        assert_eq!((message.id(), &message.body[..], content_type(&message)), (id, body, kind));
    }
}

#[test]
fn columns_supply_headers_properties_and_the_route() {
    let message = by_both_paths(
        "id int, payload text, headers jsonb, tenant text, is_vip bool, mime text, rank int, ttl interval, answer text",
        r#"1, 'x', '{"region": "eu"}', 'acme', true, 'text/csv', 4, '1 hour', 'replies'"#,
        &[
            "--column",
            "content_type=mime,priority=rank,expiration=ttl,reply_to=answer",
            "--header-column",
            "is_vip,tenant=x-tenant",
            "--routing-key",
            "{Tenant}.{headers.region}",
        ],
    );
    assert!(
        message.routing_key == "acme.eu"
            && message.headers()["is_vip"] == true
            && message.headers()["x-tenant"] == "acme"
    );
    let texts = [message.properties.content_type(), message.properties.expiration(), message.properties.reply_to()]
        .map(|text| text.as_ref().unwrap().as_str());
    assert_eq!((texts, *message.properties.priority()), (["text/csv", "3600000", "replies"], Some(4)));

    let message = by_both_paths(
        "id int, type text, payload text, rank int",
        "1, 't', 'x', 999",
        &["--column", "priority=rank", "--cloudevents"],
    );
    assert!(message.headers()["outbox_priority"] == "999" && message.properties.priority().is_none());
}

#[test]
fn an_ambiguous_table_names_the_candidates() {
    let scene = Scene::new();
    scene.pg.run("CREATE TABLE unclear (id uuid, event_id uuid, type text, payload jsonb)");
    scene.spawn(&["--table", "unclear"]).fails(&["id, event_id", "--column id="]);
    assert_mentions(
        &scene.run(&["doctor", "--table", "unclear", "--column", "id=event_id"]),
        &["id=event_id", "event_type=type"],
    );
}

#[test]
fn a_null_in_the_route_is_a_refusal_that_names_the_column() {
    let scene = Scene::new();
    scene.pg.run("ALTER TABLE outbox_messages ADD region text");
    let relay = scene.relay(&["--routing-key", "order.{region}"]);
    scene.insert(1..=1);
    scene.insert_with(2..=2, &[("region", "'eu'")]);
    relay.wait_for_log("region, which is NULL");
    assert!(scene.arrived().is_empty());
    scene.hold(&id(1));
    scene.expect_once([2]);
    scene.run(&["held", "retry", &id(1), "--routing-key", "order.none", "--yes"]);
    scene.expect_once([1]);
}

#[test]
fn a_slot_with_debeziums_kind_of_publication_is_taken_over_with_no_gap() {
    let scene = Scene::new();
    scene.pg.run(
        "CREATE TABLE outboxevent (id uuid PRIMARY KEY, aggregatetype text, aggregateid text, type text,
                  payload jsonb); CREATE PUBLICATION dbz_publication FOR ALL TABLES",
    );
    scene.pg.run("SELECT pg_create_logical_replication_slot('debezium', 'pgoutput')");
    scene.pg.run(&format!(
        "INSERT INTO outboxevent VALUES ('{}', 'order', '7', 'paid', '{{}}'); DELETE FROM outboxevent",
        id(1)
    ));
    scene.insert(2..=2);
    scene.queue.bind(&format!("{}.order", scene.exchange), "");
    let exchange = format!("{}.{{aggregatetype}}", scene.exchange);
    scene.drain(&[
        "--slot",
        "debezium",
        "--publication",
        "dbz_publication",
        "--table",
        "outboxevent",
        "--exchange",
        &exchange,
        "--routing-key",
        "",
        "--header-column",
        "id",
    ]);
    assert_eq!(scene.take(1)[0].headers()["id"], id(1));
}

pub fn emit(number: u64, aggregate: &str) -> String {
    format!(
        r#"SELECT outbox_emit('order', {aggregate}, 'order.emitted', '{{"n" :{number}.0}}', '{{"k": 1}}',
                              outbox_id => '{}')"#,
        id(number)
    )
}

#[test]
fn tableless_messages_are_refused_until_public_may_not_emit_them() {
    let scene = Scene::new();
    let said = scene.spawn(&["--message-prefix", "outbox"]).fails(&["REVOKE EXECUTE"]);
    scene.pg.run(&said[said.find("REVOKE").unwrap()..]);
    scene.drain(&["--message-prefix", "outbox"]);
    // A forgotten flag would skip messages that no table could give back.
    scene.spawn(&[]).fails(&["--message-prefix outbox"]);
    scene.drain(&["--message-prefix", ""]);
    scene.drain(&[]);
}

#[test]
fn tableless_messages_come_in_commit_order_with_the_rows_and_only_when_asked_for() {
    let scene = Scene::new();
    scene.pg.run(&sql_file("emit.sql"));
    scene.run(&["init"]);
    scene.pg.run(&emit(9, "'a'"));
    scene.drain(&[]);
    let _relay = scene.relay(&["--message-prefix", "outbox"]);
    scene.pg.run(
        &[insert(1..=1), emit(2, "'a'"), insert(3..=3), "SELECT pg_logical_emit_message(true, 'other', 'x')".into()]
            .join(";"),
    );
    scene.pg.run(&format!("BEGIN; {}; ROLLBACK", emit(8, "'a'")));
    scene.pg.run(&emit(4, "NULL"));
    let messages = scene.take(4);
    assert_eq!(messages.iter().map(Received::number).collect::<Vec<_>>(), [1, 2, 3, 4]);
    assert_eq!((messages[1].text(), content_type(&messages[1])), (r#"{"n" :2.0}"#, "application/json"));
    assert_eq!([&messages[1].headers()["k"], &messages[1].headers()["event_version"]], [&json!(1); 2]);
}

#[test]
fn a_malformed_or_non_transactional_message_is_a_refusal_addressed_by_its_lsn() {
    let scene = Scene::new();
    scene.pg.run(&sql_file("emit.sql"));
    let relay = scene.relay(&["--message-prefix", "outbox"]);
    for (number, transactional, cause) in [(1, true, "not a JSON object"), (2, false, "outside its transaction")] {
        let lsn = scene.pg.value(&format!("SELECT pg_logical_emit_message({transactional}, 'outbox', 'secret')"));
        scene.insert(number..=number);
        relay.wait_for_log(cause);
        scene.hold(&lsn);
        scene.expect_once([number]);
        scene.wait_until_confirmed();
    }
    assert!(!relay.log().contains("secret"));
}
