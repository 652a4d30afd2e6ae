//! Each aggregate's order when the broker refuses, and what an exit, a stop or a crash leaves to be sent again.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use futures_util::StreamExt;
use lapin::{
    Connection, ExchangeKind,
    types::{AMQPValue, FieldTable},
};

use crate::support::{
    process::Signal,
    proxy::Mode,
    queue::{Queue, Received},
    *,
};

const HOLD_AGGREGATE: [&str; 2] = ["--on-failure", "hold-aggregate"];
const ONE_AGGREGATE: [(&str, &str); 1] = [("aggregate_id", "'hot'")];
const EACH_ITS_OWN_AGGREGATE: [(&str, &str); 1] = [("aggregate_id", "'own-' || n")];

/// Waits until the relay has tried a refused message a few times, by when all that could pass it has.
fn wait_for_retries(relay: &Relay) {
    relay.wait_for_metric("messages_retried_total", |count| count >= 2.0);
}

fn bind_region(scene: &Scene, region: &str) {
    let mut wanted = FieldTable::default();
    wanted.insert("region".into(), AMQPValue::LongString(region.into()));
    let bind = async {
        let connection = Connection::connect(&scene.queue.url, Default::default()).await?;
        let (queue, exchange) = (scene.queue.name.as_str().into(), scene.exchange.as_str().into());
        connection.create_channel().await?.queue_bind(queue, exchange, "".into(), Default::default(), wanted).await?;
        connection.close(200, "".into()).await
    };
    tokio::runtime::Runtime::new().unwrap().block_on(bind).unwrap();
}

/// Takes one message at a time, from before `begin` until it has that many different ones. So the queue gets room in the
/// middle of a burst, which is when a message can pass one that was rejected.
fn consume_slowly(queue: &Queue, count: usize, begin: impl FnOnce()) -> Vec<u64> {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let subscribe = async {
        let connection = Connection::connect(&queue.url, Default::default()).await?;
        let channel = connection.create_channel().await?;
        channel.basic_qos(1, Default::default()).await?;
        let name = queue.name.as_str().into();
        let consumer = channel.basic_consume(name, "slow".into(), Default::default(), Default::default()).await?;
        lapin::Result::Ok((connection, channel, consumer))
    };
    let (connection, _channel, mut consumer) = runtime.block_on(subscribe).unwrap();
    begin();
    runtime.block_on(async {
        let mut taken = Vec::new();
        let mut different = HashSet::new();
        while different.len() < count {
            let delivery = tokio::time::timeout(PATIENCE, consumer.next()).await.unwrap().unwrap().unwrap();
            delivery.ack(Default::default()).await.unwrap();
            let number = Received::from(delivery).number();
            taken.push(number);
            different.insert(number);
        }
        connection.close(200, "".into()).await.unwrap();
        taken
    })
}

#[test]
fn a_drain_that_outlasts_a_broker_outage_exits_with_the_slot_confirmed() {
    let mut scene = Scene::new();
    scene.drain(&[]);
    let broker = scene.proxy_broker();
    broker.set(Mode::Down);
    scene.insert(1..=100);
    let commit = scene.wal_end();
    let mut relay = scene.spawn(&["--exit-when-drained"]);
    relay.wait_for_log("connecting to the broker again");
    let began = Instant::now();
    wait_for("the outage to outlast the relay's deadlines", || began.elapsed() > Duration::from_secs(25));
    assert!(relay.is_running());

    broker.set(Mode::Open);
    relay.succeeds();
    assert!(scene.pg.holds(&format!("{CONFIRMED} >= '{commit}'")));
    scene.drain(&[]);
    scene.expect_once(1..=100);
}

#[test]
fn a_stop_during_held_retries_repeats_nothing() {
    const HELD: u64 = 20_000;
    let scene = Scene::new();
    scene.drain(&HOLD_AGGREGATE);
    scene.insert_unroutable(1..=HELD);
    scene.drain(&HOLD_AGGREGATE);
    scene.bind_the_rest();
    for _ in 0..2 {
        let relay = scene.relay(&HOLD_AGGREGATE);
        relay.wait_for_metric("messages_published_total", |count| count > 100.0);
        relay.stop();
        assert!(u64::from(scene.queue.depth()) < HELD, "the stop came after the last retry");
    }
    let relay = scene.relay(&HOLD_AGGREGATE);
    wait_for("the last retry", || scene.json(&["held", "list"])["total"] == 0);
    relay.stop();
    assert_eq!(scene.expect_in(Order::Aggregate, 1..=HELD), 0, "duplicates");
}

#[test]
fn frozen_sql_sessions_are_replaced_and_the_slot_and_its_lag_metric_go_on() {
    const SESSIONS: &str = "FROM pg_stat_activity WHERE backend_type = 'client backend'
        AND application_name LIKE 'outbox-cdc%' AND pid NOT IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory')";
    let scene = Scene::new();
    let relay = scene.relay(&[]);
    scene.insert(1..=1);
    scene.wait_until_confirmed();
    // A session that froze in the middle of a statement could hold a lock that all the others need.
    wait_for("a moment between statements", || {
        relay.signal(Signal::CONT);
        scene.pg.wait_until(&format!("(SELECT bool_and(state = 'idle') {SESSIONS})"));
        relay.signal(Signal::STOP);
        scene.pg.holds(&format!("(SELECT bool_and(state = 'idle') {SESSIONS})"))
    });
    let frozen: Vec<u32> =
        scene.pg.column(&format!("SELECT pid {SESSIONS}")).iter().map(|pid| pid.parse().unwrap()).collect();
    for pid in &frozen {
        process::signal(*pid, Signal::STOP);
    }
    relay.signal(Signal::CONT);

    // The relay comes to a statement of its own accord before it has any progress to save.
    scene.wait_for_feedback();
    scene.insert(2..=100);
    scene.wait_until_confirmed();
    scene.expect_once(1..=100);
    scene.insert_unroutable(101..=101);
    scene.pg.run("SELECT pg_logical_emit_message(false, 'padding', repeat('x', 2000000))");
    relay.wait_for_metric("slot_lag_bytes", |bytes| bytes > 1e6);
    for pid in &frozen {
        process::signal(*pid, Signal::CONT);
    }
}

#[test]
fn readiness_and_metrics_say_so_while_a_save_goes_unanswered() {
    const SAVE: &str = "SET resume_lsn";
    let mut scene = Scene::new();
    let postgres = scene.proxy_postgres();
    let relay = scene.relay(&[]);
    scene.insert(1..=1);
    scene.wait_until_confirmed();

    // The session that replaces the first freezes too, so that the trouble lasts long enough to be seen.
    postgres.swallow(SAVE);
    scene.insert(2..=100);
    let commit = scene.wal_end();
    wait_for("a save to go unanswered", || postgres.has_swallowed());
    postgres.swallow(SAVE);
    wait_for("readiness to fail", || relay.get("/readyz").0 == 503);
    assert_eq!(relay.metric("link_up postgres"), 0.0);
    relay.wait_for_metric("slot_lag_bytes", |bytes| bytes > 10_000.0);
    relay.wait_for_log("cannot record its progress");
    assert!(scene.pg.holds(&format!("{CONFIRMED} < '{commit}'")));

    scene.wait_until_confirmed();
    wait_for("readiness to return", || relay.get("/readyz").0 == 200);
    relay.stop();
    scene.expect_once(1..=100);
}

#[test]
fn a_full_queue_under_a_slow_consumer_gets_each_aggregate_in_order() {
    for (flags, messages) in [(&[][..], 1_000), (&HOLD_AGGREGATE[..], 48)] {
        let scene = Scene::new();
        // It has less room than there are aggregates, so it is full even with one message of each in flight.
        let small = scene.another_queue("#", Some(8));
        let relay = scene.relay(flags);
        let taken = consume_slowly(&small, messages as usize, || scene.insert(1..=messages));
        assert_eq!(checker::check(&Vec::from_iter(1..=messages), &taken, Order::Aggregate), 0, "duplicates");
        assert!(relay.metric("messages_refused_total rejected") > 0.0);
    }
}

#[test]
fn a_value_that_a_headers_exchange_has_no_queue_for_is_not_passed_by_its_aggregate() {
    let scene = Scene::new();
    scene.queue.delete_exchange(&scene.exchange);
    // A binding without arguments matches every message, and is made only to declare the exchange.
    scene.queue.bind_to(&scene.exchange, ExchangeKind::Headers, "");
    scene.queue.unbind(&scene.exchange, "");
    bind_region(&scene, "eu");
    let relay = scene.relay(&[]);
    let headers = "jsonb_build_object('region', CASE n WHEN 50 THEN 'us' ELSE 'eu' END)";
    scene.insert_with(1..=200, &[("headers_json", headers)]);
    wait_for_retries(&relay);
    bind_region(&scene, "us");
    assert_eq!(scene.expect_in(Order::Aggregate, 1..=200), 0, "duplicates");
}

#[test]
fn an_unbound_key_that_has_the_aggregate_id_in_it_is_not_passed_by_its_aggregate() {
    for policy in ["wait", "hold-aggregate"] {
        let scene = Scene::new();
        scene.queue.bind(&scene.exchange, "*.order.confirmed");
        scene.queue.bind(&scene.exchange, "o-1.order.paid");
        let relay = scene.relay(&["--routing-key", "{aggregate_id}.{event_type}", "--on-failure", policy]);
        // Message 1 proves the route that then fails for message 50, which is of another aggregate.
        let event_type = "CASE WHEN n IN (1, 50) THEN 'order.paid' ELSE 'order.confirmed' END";
        scene.insert_with(1..=200, &[("event_type", event_type)]);
        wait_for_retries(&relay);
        scene.queue.bind(&scene.exchange, "*.order.paid");
        assert_eq!(scene.expect_in(Order::Aggregate, 1..=200), 0, "duplicates under {policy}");
    }
}

#[test]
fn after_a_nack_the_window_grows_again_with_the_next_acknowledgements() {
    let mut scene = Scene::new();
    let broker = scene.proxy_broker();
    let small = scene.another_queue("other.#", Some(1));
    let relay = scene.relay(&[]);
    scene.insert_unroutable(1..=2);
    relay.wait_for_metric("messages_refused_total rejected", |count| count > 0.0);
    assert_eq!(small.take_one().unwrap().number(), 1);
    scene.insert_with(3..=500, &EACH_ITS_OWN_AGGREGATE);
    relay.wait_for_metric("messages_published_total", |count| count == 500.0);

    broker.set(Mode::Deaf);
    scene.insert_with(501..=900, &EACH_ITS_OWN_AGGREGATE);
    relay.wait_for_metric("pending_messages", |count| count == 400.0);
    assert_eq!(relay.metric("in_flight_messages"), 400.0);
    broker.set(Mode::Open);
    scene.expect_once(3..=900);
}

#[test]
fn a_postgres_crash_repeats_nothing_that_the_relay_had_recorded() {
    let mut scene = Scene::new();
    let relay = scene.relay(&[]);
    let saved_slot = scene.saved_slot();
    scene.insert(1..=3_000);
    let commit = scene.wal_end();
    scene.wait_until_confirmed();
    relay.signal(Signal::STOP);
    scene.crash_back_to(&saved_slot);
    assert!(scene.pg.holds(&format!("{CONFIRMED} < '{commit}'")));

    relay.signal(Signal::CONT);
    scene.insert(3_001..=3_001);
    scene.expect_once(1..=3_001);
}

#[test]
fn a_relay_that_has_lost_postgres_does_not_go_on_sending_what_it_cannot_record() {
    let mut scene = Scene::new();
    let broker = scene.proxy_broker();
    let relay = scene.relay(&["--max-in-flight", "100"]);
    scene.insert(1..=1);
    scene.wait_until_confirmed();
    broker.set(Mode::Frozen);
    scene.insert_with(2..=300, &ONE_AGGREGATE);
    relay.wait_for_metric("pending_messages", |count| count == 100.0);
    relay.signal(Signal::STOP);
    scene.pg.stop("immediate");
    broker.set(Mode::Open);
    wait_for("the message in flight", || scene.queue.depth() == 2);

    relay.signal(Signal::CONT);
    relay.wait_for_log("connecting to Postgres again");
    scene.pg.resume();
    // The one in flight, and the next if the relay hears from the broker first.
    let duplicates = scene.expect(1..=300);
    assert!(duplicates <= 2, "{duplicates} duplicates");
}

#[test]
fn one_message_of_an_aggregate_is_in_flight_unless_a_flag_allows_more() {
    let cases: [(&[&str], f64); 4] = [
        (&[], 1.0),
        (&["--max-in-flight-per-aggregate", "5"], 5.0),
        // The ten messages of other aggregates pass.
        (&HOLD_AGGREGATE, 11.0),
        (&["--on-failure", "hold-message"], 30.0),
    ];
    let mut scene = Scene::new();
    let broker = scene.proxy_broker();
    for (first, (flags, in_flight)) in (1..).step_by(100).zip(cases) {
        let relay = scene.relay(flags);
        // The first message on a route goes alone under any flags.
        scene.insert(first..=first);
        relay.wait_for_metric("messages_published_total", |count| count == 1.0);
        broker.set(Mode::Deaf);
        scene.insert_with(first + 1..=first + 20, &ONE_AGGREGATE);
        scene.insert_with(first + 21..=first + 30, &EACH_ITS_OWN_AGGREGATE);
        relay.wait_for_metric("pending_messages", |count| count == 30.0);
        assert_eq!(relay.metric("in_flight_messages"), in_flight, "{flags:?}");
        broker.set(Mode::Open);
        relay.stop();
        assert_eq!(scene.expect_in(Order::Any, first..=first + 30), 0, "duplicates");
    }
}

#[test]
fn a_relay_that_one_aggregate_slows_says_why_and_the_flag_that_it_names_cures_it() {
    const REMEDIES: [&str; 3] = ["--max-in-flight-per-aggregate", "hold-aggregate", "--stream"];
    let scene = Scene::new();
    let relay = scene.relay(&[]);
    scene.insert_with(1..=40_000, &ONE_AGGREGATE);
    relay.wait_for_log("falling behind");
    assert_mentions(&relay.log(), &REMEDIES);
    relay.wait_for_metric("slowed_by_aggregate_order", |is_slowed| is_slowed == 1.0);
    wait_for("status to explain it", || {
        let status = scene.run(&["status"]);
        status.contains("slowed") && REMEDIES.iter().all(|remedy| status.contains(remedy))
    });
    assert_eq!(relay.get("/readyz").0, 200);
    relay.kill();

    let relay = scene.relay(&["--max-in-flight-per-aggregate", "1000"]);
    scene.wait_until_confirmed();
    assert!(scene.json(&["status"])["slowdown"].is_null());
    assert!(!relay.stop().contains("falling behind"));
    scene.expect(1..=40_000);
}
