//! Many tables on one slot.

use std::ops::RangeInclusive;

use serde_json::json;

use crate::{streams::Streamed, support::*};

const TENANTS: [&str; 2] = ["--table", "tenant_*.outbox_messages"];

fn table(tenant: &str) -> String {
    format!("tenant_{tenant}.outbox_messages")
}

fn create(tenant: &str) -> String {
    format!("CREATE SCHEMA tenant_{tenant}; CREATE TABLE {} (LIKE public.outbox_messages INCLUDING ALL)", table(tenant))
}

fn rows_with(tenant: &str, numbers: RangeInclusive<u64>, values: &[(&str, &str)]) -> String {
    insert_with(numbers, values).replace("outbox_messages", &table(tenant))
}

fn rows(tenant: &str, numbers: RangeInclusive<u64>) -> String {
    rows_with(tenant, numbers, &[])
}

fn unroutable(tenant: &str, number: u64) -> String {
    rows_with(tenant, number..=number, &[("event_type", "'other.thing'")])
}

/// Runs the statements as one transaction.
fn commit(scene: &Scene, statements: &[String]) {
    scene.pg.run(&statements.join("; "));
}

fn two_tenants() -> Scene {
    let scene = Scene::new();
    commit(&scene, &[create("a"), create("b")]);
    scene
}

#[test]
fn messages_keep_commit_order_across_patterns_and_named_tables() {
    let scene = two_tenants();
    scene.pg.run("CREATE SCHEMA tenants; CREATE TABLE tenants.outbox_messages (LIKE outbox_messages INCLUDING ALL)");
    let _relay = scene.relay(&[&TENANTS[..], &["--table", "outbox_messages"]].concat());
    commit(&scene, &[rows("b", 1..=1)]);
    commit(&scene, &[rows("a", 2..=2)]);
    let mut slow = scene.pg.connect();
    slow.batch_execute(&format!("BEGIN; {}", rows("a", 7..=7))).unwrap();
    commit(&scene, &[rows("b", 3..=3), insert(4..=4), rows("a", 5..=5), rows("b", 6..=6)]);
    scene.pg.run(&insert(99..=99).replace("outbox_messages", "tenants.outbox_messages"));
    slow.batch_execute("COMMIT").unwrap();
    scene.insert(8..=8);
    scene.expect_once(1..=8);
}

#[test]
fn tables_may_differ_in_their_columns_and_templates_know_the_source() {
    let scene = Scene::new();
    commit(&scene, &[create("a")]);
    scene.pg.run("CREATE SCHEMA tenant_b; CREATE TABLE tenant_b.outbox_old (payload text, type text, id bigint)");
    let write = |number: u64| {
        let old = format!("INSERT INTO tenant_b.outbox_old VALUES ('plain', 'paid', {})", number + 1);
        commit(&scene, &[rows("a", number..=number), old]);
    };
    write(1);
    let key = "order.{source.schema}.{source.table}";
    let _relay = scene.relay(&["--table", "tenant_*.outbox_*", "--routing-key", key]);
    write(3);
    let mut messages = scene.take(4);
    messages.sort_by_key(|message| message.number());
    for pair in messages.chunks(2) {
        assert_eq!(pair[0].routing_key, "order.tenant_a.outbox_messages");
        assert_eq!((pair[1].routing_key.as_str(), pair[1].text()), ("order.tenant_b.outbox_old", "plain"));
        assert!(pair[0].headers()["event_type"] == "order.confirmed" && pair[1].headers()["event_type"] == "paid");
    }
}

#[test]
fn a_pattern_that_matches_nothing_is_an_error_that_leaves_no_slot() {
    let scene = Scene::new();
    scene.spawn(&TENANTS).fails(&["no table matches tenant_*.outbox_messages"]);
    scene.spawn(&[&TENANTS[..], &["--table", "outbox_messages"]].concat()).fails(&["no table matches tenant_*"]);
    assert!(scene.pg.holds("NOT EXISTS (SELECT FROM pg_replication_slots)"));
}

#[test]
fn a_new_table_is_taken_up_with_its_rows_while_the_relay_runs_or_is_stopped() {
    for is_for_all_tables in [false, true] {
        let scene = two_tenants();
        if is_for_all_tables {
            scene.pg.run("CREATE PUBLICATION everything FOR ALL TABLES");
        }
        let flags = [&TENANTS[..], &["--publication", "everything"]].concat();
        let relay = scene.relay(&flags);
        commit(&scene, &[rows("a", 1..=1), create("c"), rows("c", 2..=2)]);
        commit(&scene, &[rows("c", 3..=3)]);
        scene.expect_once(1..=3);
        relay.wait_for_metric("tables", |count| count == 3.0);
        commit(&scene, &[rows("c", 4..=4), rows("b", 5..=5)]);
        scene.expect_once(4..=5);

        relay.stop();
        commit(&scene, &[create("d"), create("e"), rows("d", 6..=6)]);
        commit(&scene, &[rows("e", 7..=7)]);
        commit(&scene, &[rows("a", 8..=8)]);
        let status = scene.status();
        assert_eq!(status["new_tables"], json!([table("d"), table("e")]));
        assert_eq!(status["blocker"]["cause"], "no relay is running");
        scene.drain(&flags);
        scene.expect_once(6..=8);
        assert_eq!(scene.json(&["verify"])["counts"]["delivered"], 8);
    }
}

#[test]
fn a_stream_gets_each_row_once_while_tables_are_added_under_load() {
    for is_for_all_tables in [false, true] {
        let streamed = Streamed::on(Rabbit::shared());
        let scene = &streamed.scene;
        commit(scene, &[create("a"), rows("a", 1..=1)]);
        if is_for_all_tables {
            scene.pg.run("CREATE PUBLICATION everything FOR ALL TABLES");
        }
        let flags = streamed.flags(&[TENANTS[0], TENANTS[1], "--publication", "everything"]);
        let relay = scene.relay(&flags);
        commit(scene, &[rows("a", 2..=2), create("b"), rows("b", 3..=3), rows("a", 4..=4)]);
        let (mut last, mut rounds_since) = (4, 0);
        wait_for("the table to be taken up", || {
            commit(scene, &[rows("a", last + 1..=last + 1), rows("b", last + 2..=last + 2)]);
            last += 2;
            rounds_since += u32::from(relay.metric("tables") == 2.0);
            rounds_since > 3
        });
        scene.wait_until_confirmed();
        relay.stop();
        commit(scene, &[rows("b", last + 1..=last + 1), create("c"), rows("c", last + 2..=last + 2)]);
        scene.drain(&flags);
        let mut stored = streamed.stored();
        stored.sort_unstable();
        assert_eq!(stored, (1..=last + 2).collect::<Vec<_>>());
    }
}

#[test]
fn a_table_that_the_role_may_not_add_waits_with_its_rows_and_the_relay_gives_the_statements() {
    let mut scene = two_tenants();
    scene.pg.run(&sql_file("grants.sql"));
    scene.pg.run(
        "GRANT USAGE ON SCHEMA tenant_a, tenant_b TO outbox_relay;
         GRANT SELECT ON ALL TABLES IN SCHEMA tenant_a, tenant_b TO outbox_relay;
         CREATE PUBLICATION tenants FOR TABLE tenant_a.outbox_messages, tenant_b.outbox_messages",
    );
    scene.database_url = scene.database_url.replace("//postgres@", "//outbox_relay@");
    let relay = scene.relay(&[&TENANTS[..], &["--publication", "tenants"]].concat());
    let grants =
        "GRANT USAGE ON SCHEMA tenant_d TO outbox_relay; GRANT SELECT ON tenant_d.outbox_messages TO outbox_relay";
    for (tenant, grants) in [("c", ""), ("d", grants)] {
        commit(&scene, &[create(tenant), rows(tenant, 2..=2), grants.into()]);
        let mut remedy = String::new();
        wait_for("the statements", || {
            remedy = scene.json(&["status"])["blocker"]["remedy"].as_str().unwrap_or_default().to_owned();
            remedy.contains(&table(tenant))
        });
        relay.wait_for_log(&remedy);
        relay.wait_for_metric("waiting_tables", |count| count == 1.0);
        commit(&scene, &[rows("a", 1..=1), rows(tenant, 3..=3)]);
        scene.expect_once([1]);
        scene.pg.run(remedy[remedy.find("ALTER PUBLICATION").unwrap()..].split("; under").next().unwrap());
        commit(&scene, &[rows(tenant, 4..=4), "DELETE FROM tenant_a.outbox_messages".into()]);
        scene.expect_once(2..=4);
    }
    relay.wait_for_metric("waiting_tables", |count| count == 0.0);
}

#[test]
fn a_half_made_table_waits_until_its_migration_is_done() {
    let scene = two_tenants();
    let relay = scene.relay(&TENANTS);
    scene.pg.run("DROP SCHEMA tenant_a, tenant_b CASCADE");
    relay.wait_for_metric("tables", |count| count == 0.0);
    scene.pg.run("CREATE SCHEMA tenant_c; CREATE TABLE tenant_c.outbox_messages (id bigint, type text)");
    relay.wait_for_log("the rows of tenant_c.outbox_messages wait");
    commit(&scene, &[create("d"), rows("d", 1..=1)]);
    scene.expect_once([1]);
    scene.pg.run(
        "ALTER TABLE tenant_c.outbox_messages ADD payload text;
         INSERT INTO tenant_c.outbox_messages VALUES (2, 'order.paid', 'x')",
    );
    scene.expect_once([2]);
}

#[test]
fn rows_from_before_a_new_table_had_its_payload_column_stop_no_tenant() {
    let scene = two_tenants();
    scene.pg.run("CREATE PUBLICATION everything FOR ALL TABLES WITH (publish = 'insert')");
    let flags = [&TENANTS[..], &["--publication", "everything"]].concat();
    let with_payload_called = |column: &str, tenant: &str, number: u64| {
        let (alter, row) = (format!("ALTER TABLE {}", table(tenant)), rows(tenant, number..=number));
        let row = row.replace("payload_json", column);
        format!("{alter} RENAME payload_json TO {column}; {row}; {alter} RENAME {column} TO payload_json")
    };
    let relay = scene.relay(&flags);
    commit(&scene, &[create("c"), with_payload_called("draft", "c", 1), rows("c", 2..=2), rows("a", 3..=3)]);
    scene.expect_once(1..=3);
    scene.wait_until_confirmed();
    relay.stop();

    commit(&scene, &[create("d"), with_payload_called("draft", "d", 4)]);
    // A name that the relay knows is enough to send a row that is gone.
    commit(&scene, &[create("e"), with_payload_called("payloadjson", "e", 5), format!("DELETE FROM {}", table("e"))]);
    commit(&scene, &[rows("d", 6..=6)]);
    assert_eq!(scene.status()["pending_messages"], 2);
    scene.run(&[&["init"], &flags[..]].concat());
    scene.drain(&flags);
    scene.expect_once(4..=6);

    // Nothing would send a row that is passed over once the table has been taken up.
    commit(&scene, &[with_payload_called("draft", "d", 7)]);
    scene.spawn(&flags).fails(&["has no column payload_json"]);
}

#[test]
fn the_new_rows_of_a_waiting_table_neither_overtake_its_older_ones_nor_get_lost() {
    let mut scene = two_tenants();
    scene.pg.run(&sql_file("grants.sql"));
    let grant = |tenant: &str| {
        format!(
            "GRANT USAGE ON SCHEMA tenant_{tenant} TO outbox_relay; GRANT SELECT ON {} TO outbox_relay",
            table(tenant)
        )
    };
    let publication = format!("CREATE PUBLICATION tenants FOR TABLE {}, {}", table("a"), table("b"));
    commit(&scene, &[grant("a"), grant("b"), publication]);
    scene.database_url = scene.database_url.replace("//postgres@", "//outbox_relay@");
    let flags = [&TENANTS[..], &["--publication", "tenants"]].concat();
    let relay = scene.relay(&flags);
    let version = |tenant: &str, number: u64| rows_with(tenant, number..=number, &[("aggregate_id", "'one'")]);
    commit(&scene, &[create("c"), version("c", 1), create("d")]);
    relay.wait_for_metric("waiting_tables", |count| count == 2.0);
    scene.pg.run(&format!("ALTER PUBLICATION tenants ADD TABLE {}, {}", table("c"), table("d")));
    let delete = format!("DELETE FROM {} WHERE outbox_id = '{}'", table("c"), id(3));
    commit(&scene, &[version("c", 2), version("c", 3), delete, version("d", 20), rows("a", 10..=10)]);
    scene.wait_until_confirmed();
    assert_eq!(scene.arrived(), [10]);
    scene.take(1);

    scene.pg.run("DROP SCHEMA tenant_d CASCADE");
    scene.expect_once([20]);
    relay.stop();
    commit(&scene, &[grant("c"), version("c", 4)]);
    let _relay = scene.relay(&flags);
    scene.expect_once(1..=4);
}

#[test]
fn a_dropped_tenant_stops_no_other_and_its_last_rows_are_delivered() {
    let scene = two_tenants();
    commit(&scene, &[create("c")]);
    let relay = scene.relay(&TENANTS);
    commit(&scene, &[rows("b", 1..=1), "DROP SCHEMA tenant_b CASCADE".into(), rows("a", 2..=2)]);
    relay.wait_for_metric("tables", |count| count == 2.0);
    commit(&scene, &[rows("a", 3..=3)]);
    scene.expect_once(1..=3);

    relay.stop();
    commit(&scene, &[rows("c", 4..=4)]);
    commit(&scene, &["DROP SCHEMA tenant_c CASCADE".into(), rows("a", 5..=5)]);
    assert_eq!(scene.status()["pending_messages"], 2);
    let _relay = scene.relay(&TENANTS);
    scene.expect_once(4..=5);

    // A tenant that is made again under its name is a new one, even if its ids are the old ones.
    commit(&scene, &["DROP SCHEMA tenant_a CASCADE".into(), create("a"), rows("a", 5..=5)]);
    scene.expect_once([5]);
    scene.wait_until_confirmed();
    assert_eq!(scene.json(&["verify"])["counts"]["missed"], 0);
}

#[test]
fn commands_cover_all_tables_and_can_be_narrowed_to_one() {
    let scene = two_tenants();
    let (a, b) = (table("a"), table("b"));
    scene.drain(&TENANTS);
    commit(&scene, &[rows("a", 1..=2), rows("b", 1..=3)]);
    assert_eq!(scene.status()["pending_messages"], 5);
    wait_for("the count of one table", || scene.json(&["status", "--table", &a])["pending_messages"] == 2);
    scene.drain(&TENANTS);
    scene.take(5);

    assert_eq!(scene.json(&["verify"])["counts"]["delivered"], 5);
    assert_eq!(scene.json(&["verify", "--table", &b])["counts"]["delivered"], 3);
    assert_eq!(scene.json(&["replay", "--id", &id(1), "--yes"])["sent"], 2);
    assert_eq!(scene.json(&["replay", "--id", &id(1), "--table", &b, "--yes"])["sent"], 1);
    assert!(scene.take(3).iter().all(|message| message.number() == 1));

    scene.pg.run("ALTER TABLE tenant_b.outbox_messages ADD aggregate_version int");
    assert_mentions(&scene.run(&["doctor"]), &["tenant_*.outbox_messages", "aggregate_version="]);
    let narrowed = scene.run(&["doctor", "--table", &a]);
    assert!(narrowed.contains(&a) && !narrowed.contains("aggregate_version="), "{narrowed}");

    let left = || scene.pg.column(&format!("SELECT count(*) FROM {a} UNION ALL SELECT count(*) FROM {b}"));
    scene.run(&["prune", "--older-than", "0s", "--table", &a, "--yes"]);
    assert_eq!(left(), ["0", "3"]);
    commit(&scene, &[rows("a", 4..=4)]);
    scene.drain(&TENANTS);
    scene.run(&["prune", "--older-than", "0s", "--yes"]);
    assert_eq!(left(), ["0", "0"]);
}

#[test]
fn tenants_share_neither_an_aggregate_nor_an_id_among_held_messages() {
    let scene = two_tenants();
    let (a, b, flags) = (table("a"), table("b"), [&TENANTS[..], &["--on-failure", "hold-aggregate"]].concat());
    scene.drain(&flags);
    commit(&scene, &[unroutable("a", 1), rows("b", 1 + AGGREGATES..=1 + AGGREGATES)]);
    scene.drain(&flags);
    scene.expect_once([1 + AGGREGATES]);

    let relay = scene.relay(&TENANTS);
    commit(&scene, &[unroutable("b", 1)]);
    scene.hold(&id(1));
    relay.stop();
    assert_mentions(&scene.run(&["held", "list"]), &[&format!("{} in {a}", id(1)), &format!("{} in {b}", id(1))]);
    assert_eq!(scene.json(&["held", "list", "--table", &b])["total"], 1);
    assert_eq!(scene.json(&["status", "--table", &b])["held_messages"], 1);
    scene.spawn(&["held", "list", "--table", "tenant_x.outbox_messages"]).fails(&["none of the tables"]);
    scene.spawn(&["held", "discard", &id(1), "--yes"]).fails(&[&a, &b, "--table"]);
    scene.run(&["held", "discard", &id(1), "--table", &a, "--yes"]);
    assert_eq!(scene.json(&["verify", "--table", &b])["counts"]["held"], 1);

    // What is held outlasts its tenant.
    scene.pg.run("DROP SCHEMA tenant_b CASCADE");
    scene.drain(&flags);
    scene.bind_the_rest();
    scene.run(&["held", "retry", "--all", "--table", &b, "--yes"]);
    scene.drain(&flags);
    scene.expect_once([1]);
}

#[test]
fn status_without_a_slot_lists_the_slots_of_the_database() {
    let scene = two_tenants();
    let status = |flags: &[&str]| {
        Relay::spawn(scene.command(&[&["status"], flags].concat()).env_remove("OUTBOX_CDC_SLOT"), 0).succeeds()
    };
    assert_mentions(&status(&[]), &["has no logical slots"]);
    scene.start_witness();
    scene.run(&["init", "--slot", "plain"]);
    let _relay = scene.relay(&TENANTS);
    let listed: serde_json::Value = serde_json::from_str(&status(&["--json"])).unwrap();
    let slots = listed["slots"].as_array().unwrap().iter();
    assert_eq!(
        slots.map(|slot| json!([slot["slot"], slot["table"], slot["active"]])).collect::<Vec<_>>(),
        [
            json!(["orders_outbox", TENANTS[1], true]),
            json!(["plain", "public.outbox_messages", false]),
            json!(["witness", null, false])
        ]
    );
    assert_mentions(&status(&[]), &["attached", "not read by outbox-cdc"]);
}

#[test]
fn a_tenant_that_is_renamed_during_its_backfill_loses_no_row() {
    let scene = two_tenants();
    commit(&scene, &[unroutable("a", 1), rows("a", 2..=8_000)]);
    let relay = scene.spawn(&[&TENANTS[..], &["--max-in-flight", "50"]].concat());
    relay.wait_for_log("first sending");
    scene.wait_until_stuck_on(&id(1));
    scene.pg.run("ALTER SCHEMA tenant_a RENAME TO tenant_c");
    scene.bind_the_rest();
    scene.expect_in(Order::Aggregate, 1..=8_000);
}
