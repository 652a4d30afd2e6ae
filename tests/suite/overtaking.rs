//! Where rows from the table meet messages from the slot, each aggregate stays in order and each message whole.

use crate::support::*;

const TENANTS: [&str; 4] = ["--table", "tenant_*.outbox_*", "--publication", "tenants"];
const TABLE: &str = "tenant_c.outbox_messages";
const UNPUBLISH: &str = "ALTER PUBLICATION orders_outbox DROP TABLE outbox_messages";
const PUBLISH: &str = "ALTER PUBLICATION orders_outbox ADD TABLE outbox_messages";

/// A row of the one aggregate that these tests are about.
fn row(table: &str, number: u64, values: &[(&str, &str)]) -> String {
    insert_with(number..=number, &[&[("aggregate_id", "'one'")], values].concat()).replace("outbox_messages", table)
}

fn create(schema: &str) -> String {
    format!("CREATE SCHEMA {schema}; CREATE TABLE {schema}.outbox_messages (LIKE outbox_messages INCLUDING ALL)")
}

fn grant(schema: &str) -> String {
    format!(
        "GRANT USAGE ON SCHEMA {schema} TO outbox_relay; GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO outbox_relay"
    )
}

fn states(scene: &Scene) -> Vec<String> {
    let listed = scene.json(&["held", "list"]);
    listed["messages"].as_array().unwrap().iter().map(|held| held["state"].as_str().unwrap().into()).collect()
}

/// The relay may not read [`TABLE`]. Its row 1 has this type and is only in the table; rows 2 and 3 are parked.
fn waiting_table(first_type: &str, flags: &[&str]) -> Scene {
    let mut scene = Scene::new();
    scene.pg.run(&sql_file("grants.sql"));
    let publication = "CREATE PUBLICATION tenants FOR TABLE tenant_a.outbox_messages";
    scene.pg.run(&[&create("tenant_a"), &grant("tenant_a"), publication].join("; "));
    scene.database_url = scene.database_url.replace("//postgres@", "//outbox_relay@");
    scene.drain(flags);
    scene.pg.run(&format!("{}; {}", create("tenant_c"), row(TABLE, 1, &[("event_type", first_type)])));
    scene.pg.run(&format!("ALTER PUBLICATION tenants ADD TABLE {TABLE}"));
    // A body in parts has to follow its message to a new number.
    scene.pg.run(&row(TABLE, 2, &[("payload_json", "jsonb_build_object('n', n, 'pad', repeat('x', 2200000))")]));
    scene.pg.run(&row(TABLE, 3, &[]));
    pass_the_wal(&scene, flags);
    assert_eq!(states(&scene), ["parked", "parked"]);
    scene
}

fn pass_the_wal(scene: &Scene, flags: &[&str]) {
    let relay = scene.relay(flags);
    scene.wait_until_confirmed();
    relay.stop();
}

#[test]
fn a_reset_replaces_a_slot_whose_rows_lack_a_column_that_is_published_again() {
    let scene = Scene::new();
    scene.drain(&[]);
    // Postgres 14 has no column lists.
    let (hide, show) = if scene.pg.version() >= 15 {
        (
            "ALTER PUBLICATION orders_outbox SET TABLE outbox_messages
                 (outbox_id, aggregate_type, aggregate_id, event_type, event_version, payload_json)",
            "ALTER PUBLICATION orders_outbox SET TABLE outbox_messages",
        )
    } else {
        ("ALTER TABLE outbox_messages RENAME headers_json TO h", "ALTER TABLE outbox_messages RENAME h TO headers_json")
    };
    scene.pg.run(r#"ALTER TABLE outbox_messages ALTER headers_json SET DEFAULT '{"trace": "t"}'"#);
    scene.pg.run(hide);
    scene.insert(1..=1);
    scene.pg.run(show);
    assert_eq!(scene.json(&["slot", "reset", "--yes"])["kept_slot"], false);
    scene.drain(&[]);
    assert_eq!(scene.take(1)[0].headers()["trace"], "t");
}

#[test]
fn after_a_reset_a_missed_row_follows_a_waiting_one_of_the_same_age() {
    let scene = Scene::new();
    let row = |number| row("outbox_messages", number, &[("created_at", "'2020-06-01'")]);
    scene.drain(&[]);
    for statement in [&row(1), UNPUBLISH, &row(2), PUBLISH] {
        scene.pg.run(statement);
    }
    scene.run(&["slot", "reset", "--yes"]);
    scene.drain(&[]);
    assert_eq!(scene.arrived(), [1, 2, 1]);
}

#[test]
fn after_a_reset_a_missed_row_follows_the_lower_versions_that_wait_whatever_their_age() {
    let scene = Scene::new();
    scene.pg.run("ALTER TABLE outbox_messages ADD aggregate_version int");
    let row = |number, aggregate, created| {
        insert_with(
            number..=number,
            &[("aggregate_id", aggregate), ("aggregate_version", "n"), ("created_at", created)],
        )
    };
    scene.drain(&[]);
    let waiting = [row(1, "'a'", "'2020-06-09'"), row(2, "'b'", "'2020-06-09'"), row(3, "'b'", "'2020-06-01'")];
    let (missed, later) = (row(4, "'a'", "'2020-06-05'"), row(5, "'a'", "'2020-06-02'"));
    for statement in [&waiting.join("; "), UNPUBLISH, &missed, PUBLISH, &later] {
        scene.pg.run(statement);
    }
    scene.run(&["slot", "reset", "--yes"]);
    scene.drain(&[]);
    assert_eq!(scene.arrived(), [1, 4, 1, 2, 3, 5]);
}

#[test]
fn the_plan_of_a_reset_says_that_rows_may_overtake_messages_without_a_row() {
    let scene = Scene::new();
    let plan = || scene.run(&["slot", "reset", "--dry-run"]);
    scene.drain(&[]);
    scene.pg.run(&format!("{}; DELETE FROM outbox_messages", insert(1..=1)));
    assert!(!plan().contains("overtake"));
    for statement in [UNPUBLISH, &insert(2..=2), PUBLISH] {
        scene.pg.run(statement);
    }
    assert_mentions(&plan(), &["keeps the slot", "1 message without a row", "may overtake"]);
}

#[test]
fn a_new_tables_unreadable_row_follows_the_earlier_one_that_waits_in_the_slot() {
    let scene = Scene::new();
    scene.pg.run(&format!("{}; CREATE PUBLICATION tenants FOR ALL TABLES", create("tenant_a")));
    scene.drain(&TENANTS);
    scene.pg.run(&format!("{}; {}", create("tenant_c"), row(TABLE, 1, &[])));
    let unreadable = row(TABLE, 2, &[]).replace("payload_json", "draft");
    scene.pg.run(&format!(
        "ALTER TABLE {TABLE} RENAME payload_json TO draft; {unreadable}; ALTER TABLE {TABLE} RENAME draft TO payload_json"
    ));
    scene.pg.run(&row(TABLE, 3, &[]));
    scene.drain(&TENANTS);
    assert_eq!(scene.arrived(), [1, 2, 1, 3]);
}

#[test]
fn parked_messages_queue_behind_an_older_row_that_is_held_during_the_backfill() {
    let flags = [&TENANTS[..], &["--on-failure", "hold-aggregate"]].concat();
    let scene = waiting_table("'other.thing'", &flags);
    scene.pg.run(&grant("tenant_c"));
    pass_the_wal(&scene, &flags);
    assert_eq!(states(&scene)[1..], ["queued", "queued"]);
    assert_eq!(scene.arrived(), [0; 0]);
    scene.bind_the_rest();
    scene.run(&["held", "retry", "--all", "--yes"]);
    let _relay = scene.relay(&flags);
    scene.expect_once(1..=3);
}

#[test]
fn parked_messages_stay_when_their_table_or_its_schema_is_renamed() {
    let scene = waiting_table("'order.confirmed'", &TENANTS);
    // The WAL has this row under the old name.
    scene.pg.run(&row(TABLE, 4, &[]));
    for rename in
        ["ALTER TABLE tenant_c.outbox_messages RENAME TO outbox_new", "ALTER SCHEMA tenant_c RENAME TO tenant_d"]
    {
        scene.pg.run(rename);
        pass_the_wal(&scene, &TENANTS);
        assert_eq!(states(&scene), ["parked"; 3]);
    }
    scene.pg.run(&grant("tenant_d"));
    let _relay = scene.relay(&TENANTS);
    scene.expect_once(1..=4);
}

#[test]
fn a_retry_leaves_parked_messages_alone() {
    let scene = waiting_table("'order.confirmed'", &TENANTS);
    scene.run(&["held", "retry", "--all", "--yes"]);
    scene.run(&["held", "retry", &id(3), "--routing-key", "order.corrected", "--yes"]);
    assert_eq!(states(&scene), ["parked", "parked"]);
    scene.pg.run(&grant("tenant_c"));
    let _relay = scene.relay(&TENANTS);
    let messages = scene.take(3);
    assert_eq!(messages.iter().map(|message| message.number()).collect::<Vec<_>>(), [1, 2, 3]);
    assert_eq!(messages[2].routing_key, "order.corrected");
}
