//! Each finding of `doctor`, provoked.

use serde_json::Value;

use crate::support::{
    certificates::file,
    process::{free_port, unique},
    *,
};

/// Asserts the finding, that it has a fix, and that the exit code goes with the faults.
#[track_caller]
pub fn finds(scene: &Scene, flags: &[&str], level: &str, check: &str, phrase: &str) {
    let mut doctor = scene.spawn(&[&["doctor", "--json"], flags].concat());
    let code = doctor.exit_code();
    let report: Value = serde_json::from_str(&doctor.output()).unwrap();
    let is_it = |finding: &&Value| {
        finding["level"] == level && finding["check"] == check && finding.to_string().contains(phrase)
    };
    let finding = report["findings"]
        .as_array()
        .unwrap()
        .iter()
        .find(is_it)
        .unwrap_or_else(|| panic!("no {level} {check} {phrase:?} in {report}"));
    assert_eq!((finding["fix"].is_string(), code == Some(0)), (level != "ok", report["faults"] == 0));
}

#[test]
fn a_sound_system_passes_and_is_not_changed() {
    let scene = Scene::new();
    let everything = scene.another_queue("#", None);
    assert_mentions(&scene.run(&["doctor"]), &["id=outbox_id", "payload=payload_json", "will be created", "version 1"]);
    assert!(scene.pg.holds(
        "NOT EXISTS (SELECT FROM pg_replication_slots UNION SELECT FROM pg_publication)
                            AND to_regnamespace('outbox_cdc') IS NULL"
    ));
    finds(&scene, &["--exchange", "absent"], "warning", "exchange", "does not exist");
    finds(&scene, &["--exchange", "absent"], "warning", "exchange", "does not exist");
    let _relay = scene.relay(&[]);
    assert!(!scene.run(&["doctor"]).contains("FAULT"));
    assert_eq!(everything.depth(), 0);
}

#[test]
fn server_settings_are_checked() {
    let scene = Scene::on(
        Postgres::start(&["wal_level=replica", "max_replication_slots=1", "max_wal_senders=0"]),
        Rabbit::shared(),
        "classic",
    );
    finds(&scene, &[], "fault", "wal_level", "ALTER SYSTEM");
    finds(&scene, &[], "fault", "free senders", "max_wal_senders");
    finds(&scene, &[], "warning", "free slots", "slot peek");
    finds(&scene, &[], "warning", "WAL limit", "unbounded");
    scene.pg.run("SELECT pg_create_physical_replication_slot('standby')");
    scene.pg.set("max_slot_wal_keep_size", "1GB");
    finds(&scene, &[], "fault", "free slots", "max_replication_slots");
    finds(&scene, &[], "ok", "WAL limit", "1GB");
    finds(
        &scene,
        &["--database-url", &format!("postgres://127.0.0.1:{}", free_port())],
        "fault",
        "postgres",
        "refused",
    );
}

#[test]
fn privileges_the_table_and_the_publication_are_checked() {
    let scene = Scene::new();
    scene.pg.run("CREATE ROLE weak LOGIN");
    let weak = ["--database-url", &scene.pg.url().replace("postgres@", "weak@")];
    for (check, phrase) in [
        ("replication", "REPLICATION"),
        ("privileges", "GRANT SELECT"),
        ("state", "CREATE SCHEMA outbox_cdc AUTHORIZATION"),
        ("publication", "may not create"),
    ] {
        finds(&scene, &weak, "fault", check, phrase);
    }
    finds(&scene, &["--table", "missing"], "fault", "table", "does not exist");
    finds(&scene, &["--message-prefix", "outbox"], "fault", "tableless", "REVOKE");
    scene.create_slot_by_hand();
    finds(&scene, &weak, "fault", "state", "CREATE SCHEMA");
    finds(&scene, &["--slot", "typo"], "fault", "slot", "already reads");
    scene.pg.run(
        "ALTER PUBLICATION orders_outbox SET (publish = 'update');
                  ALTER TABLE outbox_messages DROP CONSTRAINT outbox_messages_pkey",
    );
    finds(&scene, &[], "fault", "publication", "does not publish inserts");
    finds(&scene, &[], "warning", "publication", "no key");
}

#[test]
fn the_relays_own_flags_are_taken_and_checked_as_a_start_would() {
    let scene = Scene::new();
    scene.insert(1..=3);
    let flags = "--on-failure hold-aggregate --max-attempts 3 --max-in-flight 9 --max-in-flight-bytes 1MB --retention 7d \
                 --max-in-flight-per-aggregate 2 --mark-published --exit-when-drained --shutdown-timeout 1s \
                 --listen 127.0.0.1:1 --no-failover --start-from table";
    finds(&scene, &flags.split_whitespace().collect::<Vec<_>>(), "ok", "first start", "3 rows");
    finds(&scene, &["--start-from", "now"], "ok", "first start", "0 rows");
    finds(&scene, &["--retention", "7d", "--retention-detach"], "fault", "privileges", "not partitioned");
    let (level, phrase) = if scene.pg.version() < 15 { ("fault", "Postgres 15") } else { ("ok", "will be created") };
    finds(&scene, &["--shard", "0/1"], level, "publication", phrase);
    finds(&scene, &["--source", "poll"], "warning", "poll index", "CREATE INDEX");

    scene.pg.run(&sql_file("grants.sql"));
    let url = scene.pg.url().replace("postgres@", "outbox_relay@");
    finds(&scene, &["--database-url", &url, "--mark-published"], "fault", "privileges", "GRANT UPDATE");
    finds(&scene, &["--database-url", &url, "--retention", "7d"], "fault", "privileges", "GRANT DELETE");
    scene.pg.run("ALTER TABLE outbox_messages ADD sent_at timestamptz");
    finds(&scene, &[], "fault", "first start", "sent_at");
    finds(&scene, &["--sent-when", "sent_at"], "ok", "first start", "3 rows");
}

/// These are the errors whose fix is to run `doctor`.
#[test]
fn a_column_a_table_and_a_schema_that_have_gone_since_the_last_start_are_found() {
    let scene = Scene::new();
    scene.pg.run("CREATE SCHEMA shop; ALTER TABLE outbox_messages SET SCHEMA shop");
    scene.drain(&["--table", "shop.outbox_messages", "--header-column", "last_error"]);
    for (migration, phrase) in [
        ("ALTER TABLE shop.outbox_messages DROP last_error", "last_error"),
        ("DROP TABLE shop.outbox_messages", "does not exist"),
        ("DROP SCHEMA shop", "does not exist"),
    ] {
        scene.pg.run(migration);
        finds(&scene, &[], "fault", "table", phrase);
    }
}

#[test]
fn doctor_and_status_answer_while_the_table_is_locked() {
    let scene = Scene::new();
    scene.run(&["init"]);
    let mut migration = scene.pg.connect();
    migration.batch_execute("BEGIN; LOCK outbox_messages").unwrap();
    finds(&scene, &[], "fault", "privileges", "has the table locked");
    assert_mentions(&scene.run(&["status"]), &["none attached", "behind"]);
}

#[test]
fn the_slot_delivery_and_failover_readiness_are_checked() {
    let scene = Scene::new();
    let relay = scene.relay(&["--no-failover", "--max-attempts", "1"]);
    scene.insert_unroutable(1..=2);
    scene.wait_until_stuck_on(&id(1));
    finds(&scene, &[], "fault", "delivery", &id(1));
    scene.run(&["held", "add", &id(1)]);
    finds(&scene, &[], "warning", "held", "out of attempts");
    relay.stop();

    scene.pg.run("SELECT pg_create_physical_replication_slot('standby')");
    if scene.pg.version() >= 17 {
        finds(&scene, &[], "warning", "failover", "no failover slot");
        let replication = format!("{}?replication=database", scene.pg.url());
        process::run(std::process::Command::new("psql").args([
            &replication,
            "-c",
            r#"ALTER_REPLICATION_SLOT "orders_outbox" (FAILOVER true)"#,
        ]));
        finds(&scene, &[], "warning", "failover", "synchronized_standby_slots");
    } else {
        finds(&scene, &[], "warning", "failover", "Postgres 17");
    }
    scene.pg.set("max_slot_wal_keep_size", "32MB");
    (0..2).for_each(|_| {
        scene.pg.run("CREATE TABLE IF NOT EXISTS t (n int); INSERT INTO t VALUES (1); SELECT pg_switch_wal()")
    });
    scene.write_elsewhere();
    finds(&scene, &[], "warning", "slot", "invalidated after");
    scene.invalidate_slot();
    finds(&scene, &[], "fault", "slot", "was invalidated");
    scene.drop_slot_by_hand();
    finds(&scene, &[], "fault", "slot", "is gone");
}

#[test]
fn encryption_is_checked_on_both_links() {
    let files = [format!("ssl_cert_file={}", file("server.crt")), format!("ssl_key_file={}", file("server.key"))];
    let scene = Scene::on(Postgres::start(&["ssl=on", &files[0], &files[1]]), Rabbit::shared(), "classic");
    finds(&scene, &[], "warning", "postgres TLS", "not verified");
    let verified =
        format!("postgres://postgres@localhost:{}?sslmode=verify-full&sslrootcert={}", scene.pg.port, file("ca.crt"));
    finds(&scene, &["--database-url", &verified], "ok", "postgres TLS", "is verified");
    // 127.1 is loopback to the resolver, and reads as any other host's name.
    finds(
        &scene,
        &["--database-url", &format!("postgres://postgres@127.1:{}?sslmode=disable", scene.pg.port)],
        "warning",
        "postgres TLS",
        "not encrypted",
    );
    finds(
        &scene,
        &["--amqp-url", &format!("amqp://127.1:{}", scene.rabbit.port)],
        "warning",
        "broker TLS",
        "not encrypted",
    );
    finds(
        &scene,
        &["--amqp-url", &format!("amqps://localhost:{}", scene.rabbit.tls_port)],
        "fault",
        "broker",
        "is not trusted",
    );
}

#[test]
fn the_broker_is_checked() {
    let (scene, user, nowhere) = (Scene::new(), unique("user"), free_port());
    scene.rabbit.add_user(&user, "/", "^$", "^$");
    finds(&scene, &["--amqp-url", &scene.amqp_url.replace(":guest", ":wrong")], "fault", "broker", "password");
    finds(
        &scene,
        &["--amqp-url", &scene.amqp_url.replace("guest:guest", &format!("{user}:secret"))],
        "fault",
        "exchange",
        "set_permissions",
    );
    finds(&scene, &["--amqp-url", &format!("amqp://127.0.0.1:{nowhere}")], "fault", "broker", "refused");
    finds(
        &scene,
        &["--amqp-url", &format!("amqp://127.0.0.1:{nowhere},{}", scene.amqp_url)],
        "warning",
        "broker",
        "refused",
    );
    let stream = |url: &str, level, check, phrase| {
        finds(&scene, &["--stream", "none", "--stream-url", url], level, check, phrase)
    };
    stream(&format!("rabbitmq-stream://127.0.0.1:{nowhere}"), "fault", "broker", "enable rabbitmq_stream");
    stream(&format!("rabbitmq-stream://127.0.0.1:{}", scene.rabbit.port), "fault", "broker", "rabbitmq_stream");
    stream(&scene.rabbit.stream_url(), "ok", "stream", "will be created");
}
