//! Every role with every type of column, and the flags that shape a message.

use serde_json::{Value, json};

use crate::support::{
    process::unique,
    queue::{Queue, Received},
    *,
};

/// The roles whose value is a name, or is carried as a header.
const NAMES: &str = "aggregate_type aggregate_id event_type event_version aggregate_version correlation_id \
    content_type content_encoding reply_to";
const OTHER_ROLES: &str = "id payload headers priority expiration created_at available_at published_at";
/// What text and numbers can play, besides the names.
const ANY: &str = "id payload headers priority expiration";
const BODY: &str = "payload headers";
const TIMES: &str = "payload headers created_at available_at published_at";

const TYPES: &str = "
    CREATE EXTENSION citext; CREATE EXTENSION hstore; CREATE EXTENSION lo;
    CREATE TYPE mood AS ENUM ('calm'); CREATE TYPE pair AS (a int, b int);
    CREATE DOMAIN blob AS bytea; CREATE DOMAIN attachment AS blob;
    CREATE DOMAIN document AS jsonb; CREATE DOMAIN event AS document; CREATE DOMAIN code AS char(4);
    ALTER DATABASE postgres SET TimeZone = 'Asia/Kolkata'";

struct Case {
    column_type: &'static str,
    literal: &'static str,
    /// The value in a name or a template.
    text: &'static str,
    header: Value,
    /// The roles that it can play. Any other is refused at start.
    roles: Vec<&'static str>,
}

fn cases() -> Vec<Case> {
    let case = |column_type, literal, text, header, roles: &[&'static str]| Case {
        column_type,
        literal,
        text,
        header,
        roles: roles.iter().flat_map(|roles| roles.split(' ')).collect(),
    };
    let text = |column_type, literal, text, roles| case(column_type, literal, text, json!(text), &[NAMES, roles]);
    let uuid = "0e3f8c1a-0000-4000-8000-00000000000a";
    let object = json!({"a": "b c"});
    vec![
        text("text", "é ''x", "é 'x", ANY),
        text("varchar(9)", " a ", " a ", ANY),
        text("char(9)", "ab", "ab", ANY),
        text("code", "ab", "ab", ANY),
        text("citext", "MiXed", "MiXed", ANY),
        text("mood", "calm", "calm", ANY),
        text("xml", "<a b=\"c\"/>", "<a b=\"c\"/>", ANY),
        text("inet", "10.0.0.1", "10.0.0.1", ANY),
        text("uuid", uuid, uuid, "id payload headers"),
        text("timestamptz", "2020-01-31 13:00:00.5+01", "2020-01-31T12:00:00.5Z", TIMES),
        text("timestamp", "2020-01-31 13:00:00", "2020-01-31T13:00:00", TIMES),
        text("date", "2020-01-31", "2020-01-31", TIMES),
        text("interval", "2 months", "P2M", "payload headers expiration"),
        text("numeric", "123456789012345678901234567890.10", "123456789012345678901234567890.10", ANY),
        case("smallint", "7", "7", json!(7), &[NAMES, ANY]),
        case("bigint", "-9007199254740993", "-9007199254740993", json!(-9007199254740993i64), &[NAMES, ANY]),
        case("float8", "0.1", "0.1", json!(0.1), &[NAMES, ANY]),
        case("boolean", "yes", "true", json!(true), &[NAMES, BODY]),
        case("json", r#"{"a" :"b c"}"#, r#"{"a" :"b c"}"#, object.clone(), &[NAMES, BODY, "priority expiration"]),
        case("event", r#""paid""#, "paid", json!("paid"), &[NAMES, BODY, "priority expiration"]),
        case("bytea", r#"{"a":"b c"}"#, r#"{"a":"b c"}"#, bytes(br#"{"a":"b c"}"#), &[BODY]),
        case("attachment", r"\xc3a9", "é", bytes("é".as_bytes()), &[BODY]),
        case("hstore", r#"a=>"b c""#, r#"{"a":"b c"}"#, object, &["headers"]),
        case("text[]", r#"{a,"b,c",NULL}"#, r#"["a","b,c",null]"#, json!(["a", "b,c", null]), &["headers"]),
        case("mood[]", "{calm}", r#"["calm"]"#, json!(["calm"]), &["headers"]),
        case("int[]", "{{1},{2}}", "[[1],[2]]", json!([[1], [2]]), &["headers"]),
    ]
}

/// A byte array, as `Received::headers` shows it.
fn bytes(value: &[u8]) -> Value {
    format!("{:?}", lapin::types::AMQPValue::ByteArray(value.into())).into()
}

fn property(value: &Option<lapin::types::ShortString>) -> Option<&str> {
    value.as_ref().map(|text| text.as_str())
}

/// A table whose column `v` has the type.
fn table_with(scene: &Scene, column_type: &str) -> String {
    let table = unique("typed");
    scene.pg.run(&format!("CREATE TABLE {table} (v {column_type}, id serial, payload text)"));
    table
}

impl Case {
    fn plays(&self, role: &str) -> bool {
        self.roles.contains(&role)
    }

    fn check(&self, message: &Received) {
        let Self { column_type: kind, text, .. } = *self;
        let headers = message.headers();
        assert_eq!(headers["whole"], self.header, "{kind}");
        assert_eq!(headers["within"], format!("<{text}>"), "{kind}");
        if self.plays("id") {
            assert_eq!(message.id(), text, "{kind}");
        }
        if self.plays("payload") {
            // A JSON payload is a document, even if that is one string.
            assert_eq!(message.text(), if kind == "event" { self.literal } else { text }, "{kind}");
        }
        if text.starts_with('{') {
            assert_eq!(headers["a"], "b c", "{kind}");
        } else {
            let whole = &headers["headers_json"];
            assert!(*whole == self.header || whole == text.trim(), "{kind}: {whole}");
        }
        if self.plays("event_type") {
            let all = &message.properties;
            let names = [all.kind(), all.correlation_id(), all.content_type(), all.content_encoding(), all.reply_to()];
            assert_eq!(names.map(property), [Some(text); 5], "{kind}");
            assert_eq!([&headers["aggregate_type"], &headers["aggregate_id"]], [text; 2], "{kind}");
            assert_eq!(headers["event_version"], self.header, "{kind}");
        }
        match kind {
            "smallint" => assert_eq!(*message.properties.priority(), Some(7)),
            _ if self.plays("priority") => assert_eq!(headers["outbox_priority"], text, "{kind}"),
            _ => {}
        }
        match kind {
            "smallint" => assert_eq!(property(message.properties.expiration()), Some("700000")),
            "interval" => assert_eq!(property(message.properties.expiration()), Some("5184000000")),
            _ if self.plays("expiration") => assert_eq!(headers["outbox_expiration"], text, "{kind}"),
            _ => {}
        }
    }
}

#[test]
fn each_type_arrives_as_its_value_in_every_role_that_takes_it_from_the_table_and_from_the_wal() {
    let scene = Scene::on(Postgres::start(&["max_replication_slots=64"]), Rabbit::shared(), "classic");
    scene.pg.run(TYPES);
    for case in cases() {
        let table = table_with(&scene, case.column_type);
        // A row would expire before it is taken, count as sent, or be sorted by a type that has no order.
        let is_usable = |role: &&&str| match **role {
            "expiration" => case.column_type != "smallint",
            other => !["published_at", "aggregate_version"].contains(&other),
        };
        let roles: Vec<String> = case.roles.iter().filter(is_usable).map(|role| format!("{role}=v")).collect();
        let roles = roles.join(",");
        let mut flags = vec!["--slot", &table, "--table", &table, "--column", &roles, "--start-from", "table"];
        flags.extend(["--routing-key", "order.typed", "--header-column", "v=whole", "--header", "within=<{v}>"]);
        if case.column_type == "smallint" {
            flags.extend(["--set", "expiration={v}00000"]);
        }
        let insert = format!("INSERT INTO {table} VALUES ('{}')", case.literal);
        scene.pg.run(&insert);
        let _relay = scene.relay(&flags);
        let from_table = scene.take(1).remove(0);
        scene.pg.run(&insert);
        let from_wal = scene.take(1).remove(0);
        assert!(from_table.headers()["outbox_position"].is_null() && from_wal.headers()["outbox_position"].is_string());
        case.check(&from_table);
        case.check(&from_wal);
    }
}

#[test]
fn each_type_is_refused_at_start_in_every_role_that_cannot_take_it() {
    let scene = Scene::new();
    scene.pg.run(TYPES);
    let opaque = ["oid", "lo", "money", "int4range", "point", "pair", "pair[]", "bytea[]"];
    let readable = cases().into_iter().map(|case| (case.column_type, case.roles));
    for (column_type, roles) in readable.chain(opaque.map(|column_type| (column_type, Vec::new()))) {
        let table = table_with(&scene, column_type);
        let refuses = |flags: &[&str], cause: &str| {
            scene.spawn(&[&["--table", &table, "--routing-key", "fixed"], flags].concat()).fails(&[cause, "holds"]);
        };
        for role in NAMES.split(' ').chain(OTHER_ROLES.split(' ')).filter(|role| !roles.contains(role)) {
            refuses(&["--column", &format!("{role}=v")], role);
        }
        if roles.is_empty() {
            refuses(&["--header-column", "v"], "the column v");
            refuses(&["--set", "payload={v}"], "the column v");
        }
    }
}

#[test]
fn a_large_object_or_a_binary_key_that_is_found_by_name_stops_the_start_with_a_way_out() {
    let scene = Scene::new();
    scene.pg.run(
        "CREATE TABLE hibernate (id int, type text, payload oid);
         CREATE TABLE binary_keys (id bytea, aggregate_id bytea, type text, payload text)",
    );
    scene.spawn(&["--table", "hibernate"]).fails(&["the column payload", "large object", "bytea"]);
    scene.spawn(&["--table", "binary_keys"]).fails(&["--set 'id={id | hex}'"]);
    let _relay =
        scene.relay(&["--table", "binary_keys", "--set", "id={id | hex}", "--set", "aggregate_id={aggregate_id}"]);
    scene.pg.run(r"INSERT INTO binary_keys VALUES ('\x00ff', 'o-1', 'order.paid', 'x')");
    let message = scene.take(1).remove(0);
    assert_eq!((message.id(), &message.headers()["aggregate_id"]), ("00ff", &json!("o-1")));
}

#[test]
fn an_expiration_of_sixty_days_and_a_delay_that_a_flag_asks_for_are_honoured() {
    let scene = Scene::new();
    scene.pg.run("ALTER TABLE outbox_messages ADD ttl interval, ADD delay interval");
    let relay = scene.relay(&["--column", "expiration=ttl", "--header-column", "delay=x-delay"]);
    scene.insert_with(1..=1, &[("ttl", "'60 days'"), ("delay", "'1.5 seconds'")]);
    scene.insert_with(2..=2, &[("ttl", "'10 years' ::interval - '3 days'")]);
    scene.insert_with(3..=3, &[("ttl", "'11 years'"), ("headers_json", r#"'{"x-delay": 9}'"#)]);
    let messages = scene.take(3);
    let expirations: Vec<_> = messages.iter().map(|message| property(message.properties.expiration())).collect();
    assert_eq!(expirations, [Some("5184000000"), Some("315316800000"), None]);
    let delays: Vec<_> = messages.iter().map(|message| message.headers()["x-delay"].as_i64()).collect();
    assert_eq!(delays, [Some(1500), None, None]);
    scene.wait_until_confirmed();
    relay.stop();

    let _relay =
        scene.relay(&["--set", "expiration=60d", "--header", "x-delay=5000", "--column", "", "--header-column", ""]);
    scene.insert(4..=4);
    let message = scene.take(1).remove(0);
    assert_eq!(property(message.properties.expiration()), Some("5184000000"));
    assert_eq!(message.headers()["x-delay"], 5000);
}

#[test]
fn a_compressed_payload_keeps_its_bytes_and_its_encoding_in_a_queue_and_in_a_stream() {
    let scene = Scene::new();
    scene.pg.run(
        r"CREATE TABLE packed (id int, payload bytea, encoding text, trace bytea);
          INSERT INTO packed VALUES (1, '\x1f8b0800ff', 'gzip', '\x0001'); CREATE TABLE copied AS TABLE packed",
    );
    let mut flags = vec!["--column", "content_encoding=encoding", "--start-from", "table"];
    flags.extend(["--header-column", "trace", "--routing-key", "order.packed"]);
    scene.drain(&[&["--table", "packed"], &flags[..]].concat());
    let stream = Queue { name: unique("stream"), ..scene.queue.clone() };
    let url = scene.rabbit.stream_url();
    flags.extend(["--slot", "streamed", "--table", "copied", "--stream", &stream.name, "--stream-url", &url]);
    scene.drain(&flags);
    let queued = scene.take(1).remove(0);
    let streamed = stream.read_stream(|message| message).remove(0);
    assert_eq!(queued.headers()["trace"], bytes(&[0, 1]));
    // When it serves a stream over AMQP 0-9-1, a newer broker gives the same bytes as a long string.
    assert!([bytes(&[0, 1]), json!("\0\u{1}")].contains(&streamed.headers()["trace"]));
    for message in [queued, streamed] {
        assert_eq!(message.body, [0x1f, 0x8b, 0x08, 0x00, 0xff]);
        assert_eq!(property(message.properties.content_encoding()), Some("gzip"));
    }
}

#[test]
fn a_row_without_the_field_is_refused_by_name_and_no_redirect_sends_it_without_a_body() {
    let scene = Scene::new();
    scene.pg.run("CREATE SCHEMA billing; CREATE TABLE billing.outbox (id int, content text)");
    let mut flags = vec!["--table", "billing.outbox", "--set", "payload={content.body}"];
    flags.extend(["--set", "headers={content.headers}", "--set", "event_type={headers.type | lower}"]);
    flags.extend(["--header", "origin={source.schema}", "--skip-when", "content.is_test=true"]);
    let relay = scene.relay(&flags);
    scene.pg.run(
        r#"INSERT INTO billing.outbox VALUES (41, '{"headers": {"Type": "ORDER.PAID"}, "card": "secret"}'),
                                            (42, '{"headers": {"Type": "ORDER.PAID"}, "body": {"n": 12.50}}')"#,
    );
    relay.wait_for_log("its payload needs content.body, which is missing");
    scene.hold("41");
    let message = scene.take(1).remove(0);
    assert_eq!((message.id(), message.routing_key.as_str(), message.text()), ("42", "order.paid", r#"{"n": 12.50}"#));
    assert_eq!(message.headers()["origin"], "billing");

    scene.run(&["held", "retry", "41", "--routing-key", "order.other", "--yes"]);
    assert_mentions(&scene.json(&["held", "list"]).to_string(), &["order.other", "content.body"]);
    assert!(scene.received().is_empty() && !relay.log().contains("secret"));
}

#[test]
fn slot_peek_shows_what_other_flags_would_make_of_a_row() {
    let scene = Scene::new();
    scene.drain(&[]);
    scene.insert(7..=7);
    let flags = ["--set", "payload={payload_json.n}", "--set", "event_type={aggregate_type | upper}.{source.table}"];
    let peeked = scene.json(&[&["slot", "peek", "--payload"], &flags[..]].concat());
    let message = &peeked["messages"][0];
    assert_eq!((&message["payload"], &message["routing_key"]), (&json!("7"), &json!("ORDER.outbox_messages")));
}

#[test]
fn an_unmapped_role_is_not_found_again_by_its_name() {
    let scene = Scene::new();
    let _relay = scene.relay(&["--column", "headers=,aggregate_id=,available_at="]);
    scene.insert_with(1..=1, &[("headers_json", r#"'{"k": 1}'"#), ("available_at", "now() + '1 day'")]);
    let headers = scene.take(1)[0].headers();
    assert!(headers["k"].is_null() && headers["aggregate_id"].is_null() && headers["aggregate_type"] == "order");
}

#[test]
fn a_huge_array_of_headers_is_refused_without_being_built() {
    let scene = Scene::new();
    let relay = scene.relay(&[]);
    scene.insert_with(1..=1, &[("headers_json", "('[' || repeat('1,', 2500000) || '1]')::jsonb")]);
    relay.wait_for_log("headers_json, which is over the limit");
    assert!(relay.peak_megabytes() < 100, "{} MB", relay.peak_megabytes());
    scene.hold(&id(1));
    scene.run(&["held", "retry", &id(1), "--headers", r#"{"k": 1}"#, "--yes"]);
    assert_eq!(scene.take(1)[0].headers()["k"], 1);
}

#[test]
fn a_row_whose_text_is_not_utf8_is_refused_by_its_id_and_column_and_the_rest_go_on() {
    let mut pg = Postgres::start(&[]);
    pg.run("CREATE DATABASE legacy ENCODING 'SQL_ASCII' TEMPLATE template0");
    pg.switch_to("legacy");
    let scene = Scene::on(pg, Rabbit::shared(), "classic");
    let relay = scene.relay(&["--on-failure", "hold-aggregate"]);
    scene.insert_with(1..=1, &[("aggregate_id", r"E'caf\351'")]);
    scene.insert_with(2..=2, &[("payload_json", r"to_jsonb(E'caf\351'::text)")]);
    scene.insert(3..=3);
    scene.expect_once([3]);
    for (number, column) in [(1, "aggregate_id"), (2, "payload_json")] {
        let cause = format!("{column}, which is not valid UTF-8");
        relay.wait_for_log(&cause);
        assert!(relay.log().lines().any(|line| line.contains(&cause) && line.contains(&id(number))));
    }
}
