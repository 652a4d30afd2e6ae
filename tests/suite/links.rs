//! Bad networks, large inputs and unusual server settings.

use std::time::Duration;

use crate::support::{proxy::Mode, *};

#[test]
fn a_frozen_broker_link_is_noticed_by_a_deadline() {
    // Idle, by its heartbeats; and with a message in flight and no heartbeats, by the missing confirm.
    for (options, cause) in [("?heartbeat=2", "heartbeats have stopped"), ("?heartbeat=0", "no confirm within")] {
        let mut scene = Scene::new();
        let broker = scene.proxy_broker();
        let relay = scene.relay(&["--amqp-url", &format!("{}{options}", scene.amqp_url)]);
        relay.wait_for_metric("link_up broker", |up| up == 1.0);
        broker.set(Mode::Frozen);
        scene.insert(1..=1);
        relay.wait_for_log(cause);
        assert_eq!((relay.get("/readyz").0, relay.get("/healthz").0), (503, 200));
        broker.set(Mode::Open);
        scene.expect([1]);
        wait_for("readiness", || relay.get("/readyz").0 == 200 && scene.json(&["status"])["blocker"].is_null());
    }
}

#[test]
fn a_frozen_postgres_link_is_noticed_by_a_deadline() {
    let mut scene = Scene::new();
    let network = scene.proxy_postgres();
    let relay = scene.relay(&[]);
    network.set(Mode::Frozen);
    scene.insert(1..=1);
    wait_for("readiness to fail", || relay.get("/readyz") == (503, "not connected to Postgres\n".into()));
    network.set(Mode::Open);
    scene.expect([1]);
}

#[test]
fn a_frozen_replication_connection_alone_is_noticed_by_a_deadline() {
    let mut scene = Scene::new();
    let network = scene.proxy_postgres();
    let relay = scene.relay(&[]);
    network.set(Mode::ReplicationFrozen);
    scene.insert(1..=1);
    relay.wait_for_log("has been silent");
    scene.expect_once([1]);
}

#[test]
fn a_large_row_that_trickles_in_and_out_is_intact() {
    let mut scene = Scene::new();
    let proxies = [scene.proxy_postgres(), scene.proxy_broker()];
    let _relay = scene.relay(&[]);
    proxies.iter().for_each(|proxy| proxy.set(Mode::Trickle));
    scene.insert_with(
        1..=3,
        &[("payload_json", "to_jsonb((SELECT string_agg(md5((n * i)::text), '') FROM generate_series(1, 20000) i))")],
    );
    wait_for("the last row", || scene.arrived().contains(&3));
    let payloads = scene.pg.column("SELECT payload_json FROM outbox_messages ORDER BY outbox_id");
    assert!(scene.received().iter().all(|message| message.text() == payloads[message.number() as usize - 1]));
    scene.expect_once(1..=3);
}

#[test]
fn two_million_rows_in_one_transaction_fit_in_48_megabytes() {
    let scene = Scene::on(Postgres::start(&["max_wal_size=4GB"]), Rabbit::private(), "classic");
    scene.pg.run("ALTER TABLE outbox_messages DROP CONSTRAINT outbox_messages_pkey");
    let relay = scene.relay(&[]);
    // Enough aggregates to keep the window full of messages in flight.
    scene.insert_with(1..=2_000_000, &[("aggregate_id", "'o-' || n % 5000")]);
    let passed = format!("{CONFIRMED} >= '{}'", scene.wal_end());
    wait_up_to(Duration::from_secs(900), "every row", || scene.pg.holds(&passed));
    println!("peak memory: {} MB", relay.peak_megabytes());
    assert!(relay.peak_megabytes() <= 48);
    assert_eq!(scene.queue.depth(), 2_000_000);
}

#[test]
fn a_waiting_message_keeps_none_of_the_bulk_that_came_with_it() {
    let scene = Scene::new();
    scene.pg.run("ALTER TABLE outbox_messages ADD unused text; CREATE TABLE bulk (unused text)");
    scene.pg.run("CREATE PUBLICATION orders_outbox FOR ALL TABLES");
    let relay = scene.relay(&[]);
    let (bulk, payload) = ("repeat('x', 10000000)", ("payload_json", "to_jsonb(repeat('x', 300000))"));
    scene.insert_unroutable(1..=1);
    scene.insert_with(2..=11, &[payload, ("unused", bulk)]);
    for number in 12..=21 {
        scene.pg.run(&format!("INSERT INTO bulk VALUES ({bulk}); {}", insert_with(number..=number, &[payload])));
    }
    relay.wait_for_metric("pending_messages", |count| count == 21.0);
    assert!(relay.peak_megabytes() < 80, "{} MB", relay.peak_megabytes());
}

#[test]
fn a_run_of_ten_megabyte_rows_takes_no_more_memory_than_a_few() {
    let scene = Scene::new();
    let relay = scene.relay(&[]);
    let peak_after = |numbers: std::ops::RangeInclusive<u64>| {
        scene.insert_with(numbers.clone(), &[("payload_json", "to_jsonb(repeat('x', 10000000))")]);
        relay.wait_for_metric("messages_published_total", |count| count == *numbers.end() as f64);
        relay.peak_megabytes()
    };
    let (few, many) = (peak_after(1..=4), peak_after(5..=30));
    println!("peak memory: {few} MB after 4 rows, {many} MB after 30");
    assert!(many < few + 30);
    assert_eq!(scene.queue.take_one().unwrap().body.len(), 10_000_002);
    scene.queue.delete();
}

#[test]
fn the_servers_habits_do_not_change_a_message() {
    let mut scene = Scene::new();
    scene.pg.run("CREATE DATABASE latin ENCODING LATIN1 TEMPLATE template0");
    scene.pg.switch_to("latin");
    scene.pg.run(
        "CREATE TABLE outbox_messages (id int, type text, payload bytea, due date, ratio float8,
         created_at timestamp DEFAULT '2020-02-01');
         CREATE ROLE odd LOGIN SUPERUSER; ALTER DATABASE latin SET DateStyle = German;
         ALTER DATABASE latin SET bytea_output = escape;
         ALTER ROLE odd SET statement_timeout = 1; ALTER ROLE odd SET idle_session_timeout = 50;
         ALTER ROLE odd SET extra_float_digits = -10;
         ALTER ROLE odd SET idle_in_transaction_session_timeout = 1; ALTER ROLE odd SET client_encoding = LATIN1",
    );
    if scene.pg.version() >= 17 {
        scene.pg.run("ALTER ROLE odd SET transaction_timeout = '1s'");
    }
    scene.database_url = scene.pg.url().replace("postgres@", "odd@");
    let insert = |id: u32| {
        scene.pg.run(&format!(
            r"INSERT INTO outbox_messages VALUES ({id}, 'order.bestätigt', '\x00ff5c', '2020-03-04', 0.123456789)"
        ))
    };
    insert(1);
    let relay = scene.relay(&["--header-column", "due,ratio"]);
    scene.wait_for_feedback();
    insert(2);
    for message in scene.take(2) {
        assert_eq!((message.routing_key.as_str(), &message.body[..]), ("order.bestätigt", &[0, 0xff, 0x5c][..]));
        assert!(message.headers()["due"] == "2020-03-04" && message.headers()["ratio"] == 0.123456789);
    }
    assert_eq!(relay.metric("reconnects_total postgres"), 0.0);
}
