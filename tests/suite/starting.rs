//! First start, `init`, and what is refused before anything is made.

use crate::support::{proxy::Mode, *};

const NOTHING_MADE: &str = "NOT EXISTS (SELECT FROM pg_replication_slots)";

#[test]
fn first_start_sends_the_waiting_rows_by_version_and_creation() {
    let scene = Scene::new();
    scene.pg.run(
        "ALTER TABLE outbox_messages ADD aggregate_version bigint; ALTER DATABASE postgres SET timezone = 'Asia/Tokyo'",
    );
    let rows = [
        (3, "a", 2, 1, "pending"),
        (1, "b", 1, 2, "pending"),
        (2, "a", 1, 3, "retrying"),
        (8, "c", 1, 4, " Published "),
        (9, "c", 2, 5, "FAILED"),
        (4, "b", 2, 6, "pending"),
    ];
    for (number, aggregate, version, day, status) in rows {
        let [aggregate, version, created, status] =
            [aggregate, &version.to_string(), &format!("2020-01-0{day} 09:00"), status].map(|text| format!("'{text}'"));
        scene.insert_with(
            number..=number,
            &[
                ("aggregate_id", &aggregate),
                ("aggregate_version", &version),
                ("created_at", &created),
                ("status", &status),
            ],
        );
    }
    scene.spawn(&[]).fails(&["status=retrying: 1", "--sent-when"]);
    let _relay = scene.relay(&["--sent-when", "status=published", "--failed-when", "status=failed"]);
    scene.insert(5..=5);

    let messages = scene.take(5);
    assert_eq!(messages.iter().map(|message| message.number()).collect::<Vec<_>>(), [1, 2, 3, 4, 5]);
    assert_eq!(*messages[0].properties.timestamp(), Some(1_577_923_200), "2020-01-02 09:00 in Tokyo");
    assert!(messages[0].headers().get("outbox_position").is_none());
}

#[test]
fn after_init_each_row_comes_once_even_if_it_is_updated_before_the_relay_starts() {
    let scene = Scene::new();
    scene.insert(1..=300);
    assert_eq!(scene.json(&["init"])["backfill_rows"], 300);
    scene.pg.run("UPDATE outbox_messages SET attempt_count = 1 WHERE aggregate_id = 'o-3'");
    scene.insert(301..=310);
    scene.drain(&[]);
    scene.expect_once(1..=310);
}

#[test]
fn start_from_now_skips_the_rows_in_the_table() {
    let scene = Scene::new();
    scene.insert(1..=3);
    let _relay = scene.relay(&["--start-from", "now"]);
    scene.insert(4..=4);
    scene.expect_once([4]);
}

#[test]
fn init_creates_the_table_and_can_be_run_again_beside_a_relay() {
    let scene = Scene::new();
    scene.pg.run(r#"CREATE SCHEMA "My App""#);
    let made = scene.json(&["init", "--table", r#""My App"."Out""box""#]);
    assert!(made["created_table"] == true && made["created_slot"] == true);
    let relay = scene.relay(&[]);
    assert_eq!(scene.json(&["init"])["created_slot"], false);
    scene.pg.run(&insert(1..=1).replace("outbox_messages", r#""My App"."Out""box""#));
    scene.expect_once([1]);
    assert!(!relay.log().contains("yielding"));
}

#[test]
fn the_printed_statements_are_all_that_an_unprivileged_relay_needs() {
    let mut scene = Scene::new();
    scene.pg.run("DROP TABLE outbox_messages");
    let statements = scene.run(&["init", "--sql", "--role", "least", "--database-url", "postgres://127.0.0.1:1/none"]);
    scene.pg.run(&statements);
    assert!(scene.pg.holds(NOTHING_MADE));
    scene.insert(1..=2);
    scene.database_url = scene.pg.url().replace("postgres@", "least@");
    let _relay = scene.relay(&["--on-failure", "hold-aggregate"]);
    scene.insert_unroutable(3..=3);
    scene.insert(4..=4);
    scene.expect_once([1, 2, 4]);
    scene.wait_until_confirmed();
    assert_eq!(scene.json(&["status"])["held_messages"], 1);
}

#[test]
fn someone_elses_slot_needs_only_replication_select_and_the_schema() {
    let mut scene = Scene::new();
    scene.insert(1..=1);
    scene.create_slot_by_hand();
    scene.pg.run("CREATE ROLE reader LOGIN REPLICATION; GRANT SELECT ON outbox_messages TO reader");
    scene.database_url = scene.pg.url().replace("postgres@", "reader@");
    scene.insert(2..=2);
    let statement = r#"CREATE SCHEMA outbox_cdc AUTHORIZATION "reader";"#;
    scene.spawn(&[]).fails(&[statement]);
    scene.pg.run(statement);
    let relay = scene.relay(&[]);
    scene.expect_once([2]);
    scene.wait_until_confirmed();
    assert_eq!(scene.json(&["status"])["pending_messages"], 0);
    assert_mentions(&relay.stop(), &["not sent", "outbox-cdc replay"]);

    scene.drop_slot_by_hand();
    scene.spawn(&[]).fails(&LOST);
    assert!(scene.pg.holds("NOT EXISTS (SELECT FROM pg_replication_slots)"));
}

#[test]
fn a_mistyped_slot_name_makes_no_second_slot_but_init_does() {
    let scene = Scene::new();
    scene.run(&["init"]);
    scene.spawn(&["--slot", "order_outbox"]).fails(&["--slot orders_outbox", "outbox-cdc init"]);
    assert_eq!(scene.pg.column("SELECT slot_name FROM pg_replication_slots"), ["orders_outbox"]);
    scene.run(&["init", "--slot", "second"]);
    scene.insert(1..=1);
    scene.drain(&["--slot", "second"]);
    scene.expect_once([1]);
}

#[test]
fn bad_input_gets_one_error_with_the_fix_and_leaves_no_slot() {
    let scene = Scene::new();
    scene.pg.run(
        "CREATE TABLE bare (id int); CREATE VIEW a_view AS SELECT 1;
                  CREATE UNLOGGED TABLE volatile (LIKE outbox_messages); CREATE ROLE plain LOGIN",
    );
    let (wrong_password, wrong_vhost) =
        (scene.amqp_url.replace(":guest", ":hunter2"), scene.amqp_url.replace("%2f", "nowhere"));
    let (wrong_database, plain_role) =
        (format!("{}x", scene.database_url), scene.database_url.replace("postgres@", "plain@"));
    let not_amqp = format!("amqp://127.0.0.1:{}", scene.rabbit.tls_port);
    let cases: [(&[&str], &[&str]); 18] = [
        (&["--slot", "Orders-Outbox"], &["orders_outbox"]),
        (&["--database-url", "mysql://u:hunter2@h/db"], &["postgres://"]),
        (&["--database-url", "postgres://u:hunter2@h:port/db"], &["port"]),
        (&["--database-url", &wrong_database], &["does not exist", "--database-url"]),
        (&["--database-url", &plain_role], &["REPLICATION"]),
        (&["--database-url-file", "/nonexistent"], &["/nonexistent"]),
        (&["--amqp-url", "http://u:hunter2@h"], &["amqp://"]),
        (&["--amqp-url", &wrong_password], &["password", "--amqp-url"]),
        (&["--amqp-url", &wrong_vhost], &["vhost"]),
        (&["--amqp-url", &not_amqp], &["amqps://"]),
        (&["amqp://u:hunter2@h"], &["amqp://"]),
        (&["--table", "nope; DROP TABLE outbox_messages"], &["does not exist", "--table"]),
        (&["--table", "bare"], &["payload", "--column"]),
        (&["--table", "a_view"], &["not a table"]),
        (&["--table", "volatile"], &["SET LOGGED"]),
        (&["--routing-key", "{evnt_type}"], &["evnt_type", "event_type"]),
        (&["--routing-key", "{event_type"], &["braces"]),
        (&["--table", "bare", "status"], &["after the command"]),
    ];
    for (flags, phrases) in cases {
        let said = scene.spawn(flags).fails(phrases);
        assert!(said.matches("error:").count() == 1 && !said.contains("hunter2"), "{said}");
        assert!(scene.pg.holds(NOTHING_MADE), "{flags:?}");
    }
}

#[test]
fn the_wrong_wal_level_or_no_free_slot_is_named() {
    for (setting, fix) in
        [("wal_level=replica", "wal_level = logical"), ("max_replication_slots=1", "max_replication_slots")]
    {
        let scene = Scene::on(Postgres::start(&[setting]), Rabbit::shared(), "classic");
        scene.pg.run("SELECT pg_create_physical_replication_slot('taken')");
        scene.spawn(&[]).fails(&[fix]);
        assert_eq!(scene.pg.column("SELECT slot_name FROM pg_replication_slots"), ["taken"]);
    }
}

#[test]
fn first_start_says_which_open_transaction_it_waits_for() {
    let scene = Scene::new();
    let mut writer = scene.pg.connect();
    writer.batch_execute(&format!("BEGIN; {}", insert(1..=1))).unwrap();
    let pid: i32 = writer.query_one("SELECT pg_backend_pid()", &[]).unwrap().get(0);
    let relay = scene.spawn(&[]);
    relay.wait_for_log(&format!("process {pid}"));
    wait_for("status to say so too", || scene.run(&["status"]).contains(&format!("process {pid}")));
    writer.batch_execute("COMMIT").unwrap();
    relay.wait_for_log("relaying");
    scene.expect_once([1]);
}

#[test]
fn a_kill_during_set_up_or_backfill_loses_nothing_and_the_standby_does_not_overtake() {
    let mut scene = Scene::new();
    let broker = scene.proxy_broker();
    scene.insert(1..=5_000);
    let mut writer = scene.pg.connect();
    writer.batch_execute(&format!("BEGIN; {}", insert(5_001..=5_001))).unwrap();
    let creating = scene.spawn(&[]);
    creating.wait_for_log("creating the slot waits");
    creating.kill();
    // The orphaned walsender now finishes the slot, and nobody is there to take its snapshot.
    writer.batch_execute("COMMIT").unwrap();

    let backfilling = scene.spawn(&["--max-in-flight", "1"]);
    backfilling.wait_for_metric("messages_published_total", |count| count > 10.0);
    broker.set(Mode::Frozen);
    scene.insert(5_002..=5_010);
    let standby = scene.spawn(&["--amqp-url", &scene.rabbit.url()]);
    standby.wait_for_log("standing by");
    assert!(scene.arrived().len() < 5_000);
    backfilling.kill();
    scene.expect(1..=5_010);
}

#[test]
fn a_backfill_that_is_stopped_goes_on_where_it_was() {
    let scene = Scene::new();
    scene.insert(1..=12_000);
    let relay = scene.spawn(&["--max-in-flight", "1"]);
    relay.wait_for_metric("messages_published_total", |count| count > 10.0);
    assert!(!relay.stop().contains("relaying"));
    scene.drain(&[]);
    scene.expect_once(1..=12_000);
}

#[test]
fn rows_hidden_by_row_level_security_are_an_error() {
    let mut scene = Scene::new();
    scene.pg.run(&scene.run(&["init", "--sql"]));
    scene.insert(1..=2);
    scene.pg.run(
        "ALTER TABLE outbox_messages ENABLE ROW LEVEL SECURITY; CREATE POLICY one
                  ON outbox_messages USING (aggregate_id = 'o-1')",
    );
    scene.database_url = scene.pg.url().replace("postgres@", "outbox_relay@");
    scene.spawn(&[]).fails(&["row-level security", "BYPASSRLS"]);
    assert!(scene.pg.holds(NOTHING_MADE));
    scene.pg.run("ALTER ROLE outbox_relay BYPASSRLS");
    scene.drain(&[]);
    scene.expect_once(1..=2);
}

#[test]
fn a_schema_from_a_later_release_is_refused() {
    let scene = Scene::new();
    scene.run(&["init"]);
    scene.pg.run("UPDATE outbox_cdc.version SET version = 99");
    scene.spawn(&[]).fails(&["version 99", "upgrade"]);
}

#[test]
fn completions_need_no_slot_and_help_shows_no_password() {
    let scene = Scene::new();
    let script = Relay::spawn(scene.command(&["completions", "bash"]).env_remove("OUTBOX_CDC_SLOT"), 0).succeeds();
    assert_mentions(&script, &["--exit-when-drained", "advance"]);
    let help = Relay::spawn(scene.command(&["--help"]).env("OUTBOX_CDC_AMQP_URL", "amqp://u:hunter2@h"), 0).succeeds();
    assert!(help.contains("OUTBOX_CDC_AMQP_URL") && !help.contains("hunter2"));
}

#[test]
fn an_empty_variable_drops_a_setting_of_the_relay_and_leaves_a_command_the_stored_one() {
    let scene = Scene::new();
    let settings = [
        ("OUTBOX_CDC_COLUMN", "aggregate_type="),
        ("OUTBOX_CDC_HEADER_COLUMN", "attempt_count"),
        ("OUTBOX_CDC_SET", "content_type=text/plain"),
        ("OUTBOX_CDC_HEADER", "origin=billing"),
        ("OUTBOX_CDC_SKIP_WHEN", "event_version=9"),
        ("OUTBOX_CDC_MESSAGE_PREFIX", "outbox"),
        ("OUTBOX_CDC_FAILED_WHEN", "last_error"),
    ];
    let empty = settings.map(|(name, _)| (name, ""));
    let run = |arguments: &[&str], variables: &[(&str, &str)]| {
        Relay::spawn(scene.command(arguments).envs(variables.iter().copied()), 0).succeeds()
    };
    run(&["--exit-when-drained", "--allow-public-emit"], &settings);
    scene.insert(1..=1);
    assert_mentions(&run(&["slot", "peek", "--payload"], &empty), &["billing"]);

    run(&["--exit-when-drained"], &empty);
    let headers = scene.take(1)[0].headers();
    assert!(headers["aggregate_type"] == "order" && headers["origin"].is_null() && headers["attempt_count"].is_null());
    assert_mentions(&scene.run(&["doctor"]), &["failed when last_error"]);
    run(&["--exit-when-drained"], &[("OUTBOX_CDC_FAILED_WHEN", " ")]);
    assert!(!scene.run(&["doctor"]).contains("failed when"));
}
