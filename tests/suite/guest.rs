//! Living in someone else's database: its standbys, roles, passwords, encodings and migrations.

mod locks;

use std::{fs, thread};

use ::postgres::{Client, NoTls};

use crate::{
    doctor::finds,
    support::{process::scratch, *},
    tables::emit,
};

const WAITS_FOR_STANDBY: &str = "EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep')";

#[test]
fn the_relay_never_stands_in_for_a_synchronous_standby_and_resumes_by_itself() {
    let scene = Scene::new();
    let mut relay = scene.relay(&[]);
    for (number, names) in [(1, "*"), (2, r#"ANY 1 (absent, "Outbox-CDC")"#)] {
        scene.pg.set("synchronous_standby_names", names);
        // The checkpointer is the one that tells other sessions to wait.
        scene.pg.run("CHECKPOINT");
        let mut writer = scene.pg.connect();
        let commit = thread::spawn(move || writer.batch_execute(&insert(number..=number)).unwrap());
        scene.pg.wait_until(WAITS_FOR_STANDBY);
        scene.expect_once([number]);
        scene.pg.wait_until(&format!("(SELECT delivered = {number} FROM outbox_cdc.slots)"));
        relay.wait_for_log("synchronous_standby_names matches the relay");
        scene.wait_for_feedback();
        assert!(scene.pg.holds(&format!("{CONFIRMED} < (SELECT resume_lsn FROM outbox_cdc.slots)")));
        assert_mentions(&scene.run(&["status"]), &["synchronous_standby_names"]);
        finds(&scene, &[], "fault", "synchronous standbys", "by name");

        relay.stop();
        relay = scene.relay(&[]);
        scene.wait_for_feedback();
        assert!(scene.pg.holds(WAITS_FOR_STANDBY) && !commit.is_finished(), "the commit was released");
        scene.pg.set("synchronous_standby_names", "");
        commit.join().unwrap();
        scene.wait_until_confirmed();
    }
    assert!(scene.arrived().is_empty());
}

#[test]
fn a_running_relay_outlasts_a_change_of_password_and_a_starting_one_does_not() {
    let mut scene = Scene::new();
    scene.pg.run("CREATE ROLE relay LOGIN SUPERUSER PASSWORD 'first-secret'");
    scene.pg.set_host_rules("host all all 127.0.0.1/32 scram-sha-256");
    scene.pg.restart("fast");
    let file = scratch().join("url").display().to_string();
    let write =
        |password| fs::write(&file, scene.pg.url().replace("postgres@", &format!("relay:{password}@"))).unwrap();
    let change = |password| scene.pg.run(&format!("ALTER ROLE relay PASSWORD '{password}'"));
    let disconnect = || scene.pg.run("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'relay'");
    write("wrong-secret");
    scene.spawn(&["--database-url-file", &file]).fails(&["password"]);
    write("first-secret");
    let relay = scene.relay(&["--database-url-file", &file]);

    change("second-secret");
    write("second-secret");
    disconnect();
    scene.insert(1..=1);
    scene.expect([1]);
    scene.wait_until_confirmed();

    change("third-secret");
    disconnect();
    relay.wait_for_logs("in case the password is being changed", 2);
    assert_eq!(relay.get("/readyz").0, 503);
    scene.insert(2..=2);
    write("third-secret");
    scene.expect([2]);
    let log = relay.stop();
    assert!(log.lines().any(|line| line.contains("ERROR") && line.contains("password authentication failed")), "{log}");
    assert!(!log.contains("-secret"));
}

#[test]
fn a_restart_that_forgets_a_flag_which_shapes_messages_is_refused() {
    let scene = Scene::new();
    scene.pg.run(&sql_file("emit.sql"));
    let start = |flags: &[&str]| {
        let mut command = scene.command(&[flags, &["--exit-when-drained"]].concat());
        Relay::spawn(command.env_remove("OUTBOX_CDC_EXCHANGE"), 0)
    };
    let exchange = format!("--exchange={}", scene.exchange);
    start(&[&exchange]).succeeds();
    scene.insert(1..=1);
    start(&[]).fails(&[&format!("pass --exchange {} again", scene.exchange), "--exchange outbox"]);
    start(&[&exchange]).succeeds();
    scene.expect_once([1]);
    start(&["--exchange=outbox"]).succeeds();

    let stream_url = format!("--stream-url={}", scene.rabbit.stream_url());
    let stream = format!("--stream={}", process::unique("stream"));
    let cases: [(&[&str], &str); 9] = [
        (&["--routing-key=order.any"], "--routing-key={event_type}"),
        (&["--column=correlation_id=last_error"], "--column="),
        (&["--header-column=status"], "--header-column="),
        (&["--set=content_type=text/plain"], "--set="),
        (&["--header=origin=billing"], "--header="),
        (&["--skip-when=status=draft"], "--skip-when="),
        (&["--cloudevents"], "--cloudevents=false"),
        (&["--message-prefix=outbox"], "--message-prefix="),
        (&[&stream, &stream_url], "--stream="),
    ];
    for (flags, default) in cases {
        start(flags).succeeds();
        start(&[])
            .fails(&[&format!("last started with {}", flags[0].replacen('=', " ", 1).split(' ').next().unwrap())]);
        start(&[default]).succeeds();
    }
    start(&[]).succeeds();
}

fn sql_ascii() -> Scene {
    let mut pg = Postgres::start(&[]);
    pg.run("CREATE DATABASE legacy ENCODING 'SQL_ASCII' TEMPLATE template0");
    pg.switch_to("legacy");
    Scene::on(pg, Rabbit::shared(), "classic")
}

#[test]
fn invalid_bytes_in_a_backfill_stop_only_their_own_message_and_those_of_another_table_none() {
    let scene = sql_ascii();
    scene.pg.run(
        "ALTER TABLE outbox_messages ALTER outbox_id TYPE text; CREATE TABLE notes (note text);
         CREATE PUBLICATION orders_outbox FOR ALL TABLES",
    );
    scene.insert(1..=1);
    scene.insert_with(2..=2, &[("aggregate_id", r"E'caf\351'")]);
    scene.insert_with(3..=3, &[("payload_json", r"to_jsonb(E'caf\351'::text)")]);
    scene.insert_with(4..=4, &[("outbox_id", r"E'caf\351'")]);
    scene.insert_with(5..=5, &[("payload_json", "to_jsonb('café'::text)")]);
    let relay = scene.relay(&["--on-failure", "hold-message"]);
    scene.pg.run(r"INSERT INTO notes VALUES (E'caf\351')");
    scene.insert(6..=6);
    let arrived = scene.take(3);
    assert_eq!(arrived.iter().map(|message| message.number()).collect::<Vec<_>>(), [1, 5, 6]);
    assert_eq!(arrived[1].text(), r#""café""#);
    for column in ["aggregate_id", "payload_json", "outbox_id"] {
        relay.wait_for_log(&format!("{column}, which is not valid UTF-8"));
    }
    assert_mentions(&scene.run(&["held", "list"]), &[&id(2), &id(3), "order/o-4"]);
    scene.spawn(&["replay", "--yes", "--id", &id(5)]).succeeds();
    scene.expect_once([5]);
}

fn connect_as(scene: &Scene, role: &str) -> Client {
    Client::connect(&url_of(scene, role), NoTls).unwrap()
}

fn url_of(scene: &Scene, role: &str) -> String {
    scene.pg.url().replace("postgres@", &format!("{role}@"))
}

/// No table yet, and a role `shop` that may make one.
fn before_migrations() -> Scene {
    let scene = Scene::new();
    scene.pg.run(
        "DROP TABLE outbox_messages; CREATE ROLE shop LOGIN;
         GRANT CREATE ON DATABASE postgres TO shop; GRANT CREATE ON SCHEMA public TO shop",
    );
    scene
}

#[test]
fn the_administrator_and_the_tables_owner_each_run_their_own_part_of_the_setup() {
    for owners_part in [&["--part", "owner"][..], &[]] {
        let mut scene = before_migrations();
        let printed = |part: &[&str]| scene.run(&[&["init", "--sql"], part].concat());
        scene.pg.run(&printed(&["--part", "admin"]));
        assert!(scene.pg.holds("to_regclass('outbox_messages') IS NULL"));
        connect_as(&scene, "shop").batch_execute(&printed(owners_part)).unwrap();
        scene.database_url = url_of(&scene, "outbox_relay");
        scene.insert(1..=1);
        scene.run(&["doctor"]);
        scene.drain(&[]);
        scene.expect_once([1]);
    }
}

#[test]
fn the_administrators_part_grants_the_role_that_stands_in_for_replication() {
    let scene = before_migrations();
    scene.pg.run(
        "ALTER ROLE shop CREATEROLE; CREATE ROLE rds_replication; GRANT rds_replication TO shop WITH ADMIN OPTION",
    );
    connect_as(&scene, "shop").batch_execute(&scene.run(&["init", "--sql"])).unwrap();
    assert!(scene.pg.holds("pg_has_role('outbox_relay', 'rds_replication', 'MEMBER')"));
}

#[test]
fn a_relay_can_wait_for_the_applications_migrations() {
    let scene = before_migrations();
    scene.spawn(&[]).fails(&["does not exist", "--wait-for-table"]);
    finds(&scene, &["--wait-for-table"], "warning", "table", "waits");
    let (relay, stopped) = (scene.spawn(&["--wait-for-table"]), scene.spawn(&["--wait-for-table"]));
    stopped.wait_for_log("waiting for it");
    stopped.stop();
    relay.wait_for_log("waiting for it");
    assert_eq!(relay.get("/readyz").0, 200, "the migrations may be waiting for the sidecar to be ready");
    assert!(scene.pg.holds("NOT EXISTS (SELECT FROM pg_replication_slots)"));
    scene.pg.run(&format!("{}; {}", sql_file("outbox.sql"), insert(1..=1)));
    relay.wait_for_log("relaying");
    scene.insert(2..=2);
    scene.expect_once(1..=2);
}

#[test]
fn where_emitting_cannot_be_revoked_the_operator_may_accept_the_risk() {
    let scene = Scene::new();
    scene.pg.run("CREATE ROLE shop LOGIN; GRANT CREATE ON SCHEMA public TO shop");
    let mut shop = connect_as(&scene, "shop");
    shop.batch_execute(&sql_file("emit.sql")).unwrap();
    scene.spawn(&["--message-prefix", "outbox"]).fails(&["--allow-public-emit"]);
    let flags = ["--message-prefix", "outbox", "--allow-public-emit"];
    finds(&scene, &flags, "ok", "tableless", "any role");
    let _relay = scene.relay(&flags);
    shop.batch_execute(&emit(1, "'o-1'")).unwrap();
    scene.expect_once([1]);
}

const BY_GENERATED: [&str; 2] = ["--routing-key", "{topic}"];

fn add_generated_column(scene: &Scene, kind: &str) {
    let column = format!("topic text GENERATED ALWAYS AS ('order.' || aggregate_id) {kind}");
    scene.pg.run(&format!("ALTER TABLE outbox_messages ADD {column}"));
}

#[test]
fn a_generated_column_that_the_server_cannot_publish_is_refused_at_start() {
    let scene = Scene::new();
    add_generated_column(&scene, if scene.pg.version() < 18 { "STORED" } else { "VIRTUAL" });
    scene.spawn(&BY_GENERATED).fails(&["topic is generated", "Postgres 18"]);
    assert!(scene.pg.holds("NOT EXISTS (SELECT FROM pg_replication_slots UNION SELECT FROM pg_publication)"));
    finds(&scene, &BY_GENERATED, "fault", "publication", "topic is generated");
    scene.drain(&[]);
    scene.insert(1..=1);
    scene.drain(&[]);
    scene.expect_once([1]);
}

#[test]
#[cfg_attr(feature = "before-postgres-18", ignore = "needs Postgres 18")]
fn a_stored_generated_column_reads_the_same_from_the_table_and_from_the_wal() {
    let scene = Scene::new();
    add_generated_column(&scene, "STORED");
    scene.pg.run(&sql_file("publication.sql"));
    scene.spawn(&BY_GENERATED).fails(&["publish_generated_columns = stored"]);
    scene.pg.run("DROP PUBLICATION orders_outbox");
    scene.insert(1..=1);
    let _relay = scene.relay(&BY_GENERATED);
    scene.insert(2..=2);
    let keys: Vec<String> = scene.take(2).into_iter().map(|message| message.routing_key).collect();
    assert_eq!(keys, ["order.o-1", "order.o-2"]);
}

#[test]
#[cfg_attr(feature = "before-postgres-18", ignore = "needs Postgres 18")]
fn a_stall_in_the_wal_or_in_a_backfill_outlasts_the_timeout_for_idle_slots() {
    let scene = Scene::new();
    let streaming = scene.relay(&[]);
    scene.insert_unroutable(1..=1);
    scene.wait_until_stuck_on(&id(1));
    scene.run(&["init", "--slot", "second"]);
    let backfilling = scene.spawn(&["--slot", "second"]);
    backfilling.wait_for_log("refused");
    scene.pg.set("idle_replication_slot_timeout", "10s");
    // Each of these lasts for one timeout, so the stall is longer than any patience of the relay's own.
    for _ in 0..3 {
        scene.pg.run("SELECT pg_create_logical_replication_slot('unused', 'pgoutput')");
        wait_for("a slot that nobody uses to be invalidated", || {
            scene.pg.run("CHECKPOINT");
            scene.pg.holds("EXISTS (SELECT FROM pg_replication_slots WHERE invalidation_reason IS NOT NULL)")
        });
        let invalidated = "SELECT slot_name FROM pg_replication_slots WHERE invalidation_reason IS NOT NULL";
        assert_eq!(scene.pg.column(invalidated), ["unused"]);
        scene.pg.run("SELECT pg_drop_replication_slot('unused')");
    }
    finds(&scene, &[], "warning", "idle slots", "10s");
    scene.bind_the_rest();
    scene.insert(2..=2);
    assert_eq!(scene.take(4).iter().filter(|message| message.number() == 2).count(), 2);
    streaming.stop();
    backfilling.stop();
}
