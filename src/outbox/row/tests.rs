use serde_json::json;

use super::*;
use crate::outbox::{
    definition::Definition,
    failure::{Failure, Result},
    mapping::{Mapping, SourceTable},
    message::NEVER,
    role::Column,
};

type Cell<'a> = (&'a str, Kind, Option<&'a [u8]>);

const ID: Cell = ("id", Kind::Integer, Some(b"1"));
const PAYLOAD: Cell = ("payload", Kind::Json, Some(b"{}"));

fn cell<'a>(name: &'a str, kind: Kind, value: &'a str) -> Cell<'a> {
    (name, kind, Some(value.as_bytes()))
}

fn columns(cells: &[Cell]) -> Vec<Column> {
    cells.iter().map(|(name, kind, _)| Column { name: (*name).into(), kind: *kind }).collect()
}

/// Each flag is written as on the command line, without its dashes.
fn mapping(flags: &[&str], cells: &[Cell]) -> Result<Mapping> {
    let mut definition = Definition { routing_key: String::new(), ..Definition::standard("slot") };
    for flag in flags {
        let (flag, argument) = flag.split_once(' ').unwrap();
        let (name, value) = argument.split_once('=').unwrap_or_default();
        match flag {
            "routing-key" => definition.routing_key = argument.into(),
            "shard" => definition.shard = argument.parse().ok(),
            "skip-when" => definition.skip_when.push(argument.parse().unwrap()),
            "header" => definition.headers.push((name.into(), value.into())),
            "header-column" => definition.header_columns.push((name.into(), value.into())),
            "set" => assert!(definition.set.insert(name.parse().unwrap(), value.into()).is_none()),
            "column" => assert!(definition.columns.insert(name.parse().unwrap(), value.into()).is_none()),
            other => panic!("{other}"),
        }
    }
    let table = SourceTable {
        schema: "tenant_7".into(),
        name: "outbox".into(),
        is_tenant: true,
        time_zone: "Europe/Paris".into(),
        ..SourceTable::default()
    };
    Mapping::resolve(&definition, table, &columns(cells))
}

#[track_caller]
fn message(flags: &[&str], cells: &[Cell]) -> Message {
    let layout = Layout::new(&mapping(flags, cells).unwrap(), columns(cells)).unwrap();
    layout.message(&cells.iter().map(|cell| cell.2).collect::<Vec<_>>(), Origin::default())
}

fn headers_of(message: &Message) -> serde_json::Value {
    Header::Table(message.headers().cloned().collect()).to_json()
}

const DOCUMENT: &str = r#"{"order": { "total" : 12.50, "n": 123456789012345678901234567890 }, "tags": ["a", "b"],
    "cap-id": "caf\u00e9", "none": null, "blob": "aGk=", "binary": "_w", "inner": "{\"k\": 1.0}", "count": 2,
    "nul": "a\u0000"}"#;

/// The body that a template gives, or the defect.
#[track_caller]
fn body_from(template: &str) -> std::result::Result<String, String> {
    let cells = [
        ID,
        cell("doc", Kind::Text, DOCUMENT),
        cell("address", Kind::Text, "rabbitmq://mq/Contracts:Paid?bind=true"),
        cell("broken", Kind::Text, "{secret"),
        ("nothing", Kind::Text, None),
    ];
    let message = message(&[&format!("set payload={template}")], &cells);
    message.defect.map_or_else(|| Ok(String::from_utf8(message.body.to_vec()).unwrap()), Err)
}

#[test]
fn templates_follow_paths_cut_strings_and_decode_base64() {
    let order = r#"{ "total" : 12.50, "n": 123456789012345678901234567890 }"#;
    let cases = [
        ("{doc.order}", order),
        ("{doc['order']}", order),
        ("{doc.order | tojson}", order),
        ("{doc.order.total}", "12.50"),
        ("{doc.order.total | default(0)}", "12.50"),
        ("{doc.order.n ~ ''}", "123456789012345678901234567890"),
        ("{doc.tags.1}/{doc.tags[0]}/{doc.tags[-1]}", "b/a/b"),
        ("{doc.tags | join('+')}", "a+b"),
        ("{doc.cap-id}", "café"),
        (r#"{doc["cap-id"] | upper}"#, "CAFÉ"),
        ("{doc.blob | b64decode}", "hi"),
        ("{doc.binary | b64decode | hex}", "ff"),
        ("{(doc.inner | fromjson).k}", "1.0"),
        ("{doc.count * 1000}", "2000"),
        ("{doc.order.total | string | float * 2}", "25.0"),
        ("{'high' if doc.count > 1 else 'low'}", "high"),
        ("{(address | split('/'))[2]}", "mq"),
        ("{address | split('?') | first | split('/') | last}", "Contracts:Paid"),
        ("{address | substring(0, 8)}/{address | substring(-4)}/{address | substring(99)}", "rabbitmq/true/"),
        ("{nothing | default('x')}{doc.absent or 'y'}{nothing.key | default('z')}", "xyz"),
        ("{source.schema}.{source.table}", "tenant_7.outbox"),
        ("{source.schema | replace('tenant_', '')}", "7"),
        (r#"{{"id": {id}, "name": {doc['cap-id'] | tojson}}}"#, r#"{"id": 1, "name": "café"}"#),
        ("{dict(total=doc.order.total)}", r#"{"total":12.50}"#),
    ];
    for (template, body) in cases {
        assert_eq!(body_from(template).as_deref(), Ok(body), "{template}");
    }
}

#[test]
fn a_missing_or_malformed_value_is_a_defect_that_names_the_field_and_not_the_value() {
    let cases = [
        ("doc.absent", "missing"),
        ("doc.none", "NULL"),
        ("nothing", "NULL"),
        ("nothing.key", "missing"),
        ("nothing | upper", "missing"),
        ("nothing ~ 'x'", "missing"),
        ("nothing | substring(1)", "missing"),
        ("nothing | join", "missing"),
        ("nothing | int", "missing"),
        ("nothing | b64decode", "missing"),
        ("nothing | split('/') | last", "cannot be computed"),
        ("doc.absent | replace('a', 'b')", "missing"),
        ("(address | split('/'))[9]", "missing"),
        ("broken.key", "valid JSON"),
        ("broken['key']", "valid JSON"),
        ("broken | b64decode", "base64"),
        ("broken | int", "cannot be computed"),
        ("doc.binary | b64decode | string", "UTF-8"),
        ("doc.binary | b64decode | upper", "UTF-8"),
        ("(doc.binary | b64decode) ~ 'x'", "UTF-8"),
    ];
    for (field, problem) in cases {
        let defect = body_from(&format!("{{{field}}}")).expect_err(field);
        assert!(defect.contains(field) && defect.contains(problem) && !defect.contains("secret"), "{defect}");
    }
    let with_nul = message(&["set aggregate_id={doc.nul}"], &[ID, PAYLOAD, cell("doc", Kind::Json, DOCUMENT)]);
    assert!(with_nul.defect.unwrap().contains("NUL character"));
}

#[test]
fn flags_that_no_row_could_satisfy_are_refused_at_start() {
    let cells =
        [ID, PAYLOAD, ("n", Kind::Integer, None), ("flag", Kind::Bool, None), ("blob", Kind::LargeObject, None)];
    let cases = [
        ("set payload={n.key}", "cannot hold JSON"),
        ("set payload={n['key'] | upper}", "cannot hold JSON"),
        ("set payload={absent.key}", "no column absent"),
        ("set payload={absent | upper}", "no column absent"),
        ("set payload={payload.a | shout}", "no filter shout"),
        ("set payload={payload.a is loud}", "no test loud"),
        ("set payload={payload.a.split('/')}", "no methods"),
        ("set payload={n | replace}", "not a valid expression"),
        ("set payload={n[:2]}", "substring"),
        ("set payload={n |}", "not a valid expression"),
        ("set payload={payload", "braces"),
        ("set payload={blob}", "large object"),
        ("set id=same", "an id of its own"),
        ("set priority=high", "0 to 255"),
        ("set expiration=soon", "milliseconds"),
        ("set available_at=soon", "a time such as"),
        ("set status=x", "has to be a column"),
        ("header event_type=x", "already"),
        ("header CC=x", "the broker"),
        ("header x-delay=soon", "milliseconds"),
        ("skip-when absent=1", "no column absent"),
        ("skip-when flag=maybe", "booleans"),
        ("skip-when n=one", "numbers"),
        ("column id=", "no outbox_id column"),
        ("column available_at=n", "no time"),
    ];
    for (flag, cause) in cases {
        let failure = mapping(&[flag], &cells).expect_err(flag).to_string();
        assert!(failure.contains(cause), "{flag}: {failure}");
    }
    let failure = mapping(&["shard 0/2", "column aggregate_id=n", "set aggregate_id={payload.k}"], &cells).unwrap_err();
    assert!(failure.to_string().contains("--shard"), "{failure}");
}

#[test]
fn computed_roles_reach_the_route_and_the_headers_while_the_key_stays_the_rows() {
    let envelope = r#"{"h": {"Kind": "paid", "x-delay": "5"}, "id": "m-1", "body": [1.0]}"#;
    let cells = [ID, cell("event_type", Kind::Text, "old"), cell("content", Kind::Text, envelope)];
    let flags = [
        "set id={content.id}",
        "set payload={content.body}",
        "set headers={content.h}",
        "set event_type={event_type}.{headers.kind}",
        "set event_version=2",
        "routing-key {event_type}",
        "header x-delay={headers.x-delay}",
        "header absent={content.absent | default(none)}",
        "header count={7}",
    ];
    let message = message(&flags, &cells);
    assert_eq!((message.id.as_str(), message.routing_key.as_str(), &message.defect), ("m-1", "old.paid", &None));
    assert_eq!(message.content_type.as_deref(), Some("application/json"));
    assert_eq!(message.tenant.as_deref(), Some("tenant_7"));
    assert_eq!(
        headers_of(&message),
        json!({"Kind": "paid", "outbox_header_x-delay": "5", "x-delay": 5, "count": 7,
               "event_type": "old.paid", "event_version": 2})
    );
    let key = message.row.unwrap();
    assert_eq!((key.id.as_str(), key.checksum), ("1", Some(receipt::checksum(envelope.as_bytes()))));
    assert_eq!(mapping(&flags, &cells).unwrap().payload_column().unwrap().name, "content");
}

#[test]
fn a_mapping_reads_every_column_that_a_flag_names_and_no_other() {
    let mut cells = vec![ID, PAYLOAD, ("available_at", Kind::Time, None)];
    cells.extend(["a", "b", "c", "d", "e", "headers", "status"].map(|name| (name, Kind::Text, None)));
    let read = |flags: &[&str]| {
        let mapping = mapping(flags, &cells).unwrap();
        cells.iter().map(|cell| cell.0).filter(|name| mapping.reads(name)).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(read(&[]), "id payload headers");
    assert_eq!(read(&["column headers=", "column available_at=available_at"]), "id payload available_at");
    assert_eq!(read(&["set payload={a.x ~ b}", "header h={c}", "skip-when d"]), "id a b c d headers");
}

#[test]
fn text_that_is_not_utf8_is_a_defect_wherever_it_is_used() {
    let bad: Cell = ("bad", Kind::Text, Some(b"caf\xe9"));
    let roles = Role::ALL.into_iter().filter(|role| role.is_published()).map(|role| format!("column {role}=bad"));
    let others = ["routing-key {bad}", "header-column bad=h", "header h=x{bad}", "header h={bad | upper}"];
    for flag in roles.chain(others.map(String::from)) {
        let message = message(&[&flag], &[ID, PAYLOAD, bad]);
        assert!(!serde_json::to_string(&message).unwrap().contains("caf"), "{flag}");
        assert!(message.defect.unwrap().contains("bad, which is not valid UTF-8"), "{flag}");
    }
    assert_eq!(message(&["column payload=bad"], &[ID, bad]).body, b"caf\xe9"[..]);
    assert_eq!(message(&[], &[ID, PAYLOAD, bad]).defect, None);
}

#[test]
fn a_row_that_matches_any_skip_when_is_left_out_even_if_it_is_malformed() {
    let cells = [
        ID,
        cell("payload", Kind::Json, r#"{"kind": "test"}"#),
        cell("internal", Kind::Bool, "t"),
        cell("amount", Kind::Decimal, "10.50"),
        cell("queue", Kind::Padded, "failed  "),
        ("region", Kind::Text, None),
    ];
    let left_out = |mark: &str| {
        let message = message(&["skip-when id=0", &format!("skip-when {mark}"), "routing-key {region}"], &cells);
        assert_eq!(message.defect.is_none(), message.is_left_out);
        assert!(message.row.is_some());
        message.is_left_out
    };
    for mark in [
        "internal=TRUE",
        "Internal=t",
        "amount=10.5",
        "queue=failed",
        "queue",
        "payload.kind=test",
        "source.schema=tenant_7",
    ] {
        assert!(left_out(mark), "{mark}");
    }
    for mark in ["internal=false", "amount=105", "queue=Failed", "region", "region=", "payload.other"] {
        assert!(!left_out(mark), "{mark}");
    }
}

#[test]
fn available_at_schedules_a_row_unless_it_is_unmapped_or_holds_no_time() {
    let scheduled = |flags: &[&str], kind, available: Option<&str>| {
        let created = cell("created_at", Kind::Time, "2030-01-01 13:00:00");
        message(flags, &[ID, PAYLOAD, created, ("available_at", kind, available.map(str::as_bytes))]).scheduled_for
    };
    let tomorrow = Some("2030-01-02 13:00:00");
    let expected = "2030-01-02T12:00:00Z".parse::<jiff::Timestamp>().unwrap().as_microsecond();
    assert_eq!(scheduled(&[], Kind::Time, tomorrow), Some(expected));
    assert_eq!(scheduled(&["set available_at={available_at}"], Kind::Text, tomorrow), Some(expected));
    assert_eq!(scheduled(&[], Kind::Time, Some("infinity")), Some(NEVER));
    assert_eq!(scheduled(&[], Kind::Time, Some("2030-01-01 13:00:00")), None);
    assert_eq!(scheduled(&[], Kind::Time, None), None);
    assert_eq!(scheduled(&[], Kind::Text, tomorrow), None);
    assert_eq!(scheduled(&["column available_at="], Kind::Time, tomorrow), None);
    assert_eq!(scheduled(&["skip-when id=1"], Kind::Time, tomorrow), None);
}

/// The argument of a flag in docs/recipes.md.
fn documented(start: &str) -> String {
    let page = include_str!("../../../docs/recipes.md");
    let mut words = page.split("```").skip(1).step_by(2).flat_map(|command| shell_words::split(command).unwrap());
    words.find(|word| word.starts_with(start)).unwrap()
}

#[test]
fn the_recipes_schedule_caps_delayed_rows_and_skip_moduliths_other_listeners() {
    let scheduled = |delay: &str| {
        let headers = format!(r#"{{"cap-senttime": "01/31/2030 13:00:00"{delay}}}"#);
        let flag = format!("set {}", documented("available_at="));
        let message = message(&[&flag], &[ID, PAYLOAD, cell("headers", Kind::Text, &headers)]);
        assert_eq!(message.defect, None);
        message.scheduled_for.map(|time| jiff::Timestamp::from_microsecond(time).unwrap().to_string())
    };
    assert_eq!(scheduled(r#", "cap-delaytime": "01:00:00""#).unwrap(), "2030-01-31T12:00:00Z");
    assert_eq!(scheduled(""), None);

    let flag = format!("skip-when {}", documented("(listener_id"));
    let left_out = |listener| message(&[&flag], &[ID, PAYLOAD, cell("listener_id", Kind::Text, listener)]).is_left_out;
    assert_eq!(["rabbitmq", "com.example.Inventory.on()"].map(left_out), [false, true]);
}

#[test]
fn an_earlier_shape_of_the_table_is_unmappable_if_it_lacks_a_column_or_has_an_unusable_type() {
    let cells = [ID, PAYLOAD, ("region", Kind::Text, None), ("available_at", Kind::Time, None)];
    let mapping = mapping(&["skip-when region=eu"], &cells).unwrap();
    let bind = |cells: &[Cell]| Layout::new(&mapping, columns(cells));
    assert!(bind(&cells[..3]).is_ok());
    assert!(matches!(bind(&cells[..2]), Err(Failure::Unmappable(_))));
    assert!(matches!(bind(&[ID, ("payload", Kind::LargeObject, None), cells[2]]), Err(Failure::Unmappable(_))));
    assert_eq!(bind(&[ID, ("payload", Kind::Unknown, None), cells[2]]).unwrap().columns()[1].kind, Kind::Json);
}

#[test]
fn a_route_leaves_out_ids_and_nothing_else() {
    let route = |aggregate, kind| {
        let cells = [ID, PAYLOAD, cell("aggregate_id", Kind::Text, aggregate), cell("type", Kind::Text, kind)];
        message(&["routing-key {type}.{aggregate_id}.{aggregate_id | upper}"], &cells).route
    };
    assert_eq!(route("a", "paid"), route("b", "paid"));
    assert_ne!(route("a", "paid"), route("a", "sent"));
}

#[test]
fn a_destination_reads_headers_in_any_spelling_and_names_a_null() {
    let routed = |key: &str, headers| {
        let cells = [ID, PAYLOAD, cell("headers", Kind::Json, headers), cell("vip", Kind::Bool, "t")];
        message(&[&format!("routing-key {key}")], &cells)
    };
    let headers = r#"{"Region": 7.50, "a.b": "c", "x": {"y": "z"}}"#;
    assert_eq!(routed("{headers.region}/{headers.a.b}/{headers.x.y}/{vip}", headers).routing_key, "7.5/c/z/t");
    assert!(routed("{headers.region}", r#"{"region": null}"#).defect.unwrap().contains("region"));
    let defect = message(&["routing-key {type}"], &[ID, PAYLOAD, ("type", Kind::Text, None)]).defect;
    assert_eq!(defect.unwrap(), "its destination needs type, which is NULL");
}
