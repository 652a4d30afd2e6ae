//! A broker that refuses, blocks or dies.

use std::time::{Duration, Instant};

use crate::support::{
    process::{Signal, unique},
    proxy::Mode,
    rabbitmq::MAX_MESSAGE_BYTES,
    *,
};

#[test]
fn a_message_with_no_queue_is_kept_named_and_delivered_once_bound() {
    let scene = Scene::new();
    let relay = scene.relay(&[]);
    scene.insert(1..=50);
    scene.insert_unroutable(51..=51);
    let commit = scene.wal_end();
    scene.insert(52..=100);
    relay.wait_for_metric("messages_retried_total", |count| count >= 4.0);
    relay.wait_for_each(&[&id(51), "other.thing", "o-3", &scene.exchange, "NO_ROUTE", "bind a queue", "held add"]);
    assert!(scene.pg.holds(&format!("{CONFIRMED} < '{commit}'")));
    scene.expect_once(1..=50);
    relay.stop();
    scene.bind_the_rest();
    scene.drain(&[]);
    scene.expect_once(51..=100);
}

#[test]
fn a_return_among_many_in_flight_is_pinned_on_the_right_message() {
    let scene = Scene::on(Postgres::start(&[]), Rabbit::shared(), "quorum");
    // The route is proved by the first message, and then fails for one aggregate only.
    scene.queue.bind(&scene.exchange, "good");
    let relay = scene.relay(&["--routing-key", "{aggregate_id}", "--max-in-flight-per-aggregate", "400"]);
    scene.insert_with(1..=400, &[("aggregate_id", "CASE n WHEN 200 THEN 'bad' ELSE 'good' END")]);
    relay.wait_for_metric("messages_retried_total", |count| count >= 4.0);
    assert!(relay.log().lines().filter(|line| line.contains("refused")).all(|line| line.contains(&id(200))));
    wait_for("those before it", || scene.arrived().len() >= 199);
    let before = scene.arrived();
    assert_eq!(
        checker::check(&(1..=400).filter(|n| *n != 200).take(before.len()).collect::<Vec<_>>(), &before, Order::Commit),
        0
    );

    scene.queue.bind(&scene.exchange, "bad");
    scene.wait_until_confirmed();
    // Only the refused message's own aggregate has to wait for it, and nothing that passed it comes again.
    // The last row shows that the queue has been read to its end.
    scene.insert_with(401..=401, &[("aggregate_id", "'good'")]);
    wait_for("it and those behind it", || scene.arrived().contains(&401));
    let (refused, others): (Vec<u64>, Vec<u64>) = scene.arrived().into_iter().partition(|number| *number == 200);
    assert_eq!(refused, [200]);
    assert_eq!(others, (1..=401).filter(|number| *number != 200).collect::<Vec<_>>());
}

#[test]
fn allow_unroutable_lets_matching_keys_go_and_counts_them() {
    let scene = Scene::new();
    let relay = scene.relay(&["--allow-unroutable", "other.*"]);
    scene.insert_unroutable(1..=5);
    scene.insert(6..=6);
    scene.insert_with(7..=7, &[("event_type", "'other.deeper.thing'")]);
    scene.expect_once([6]);
    relay.wait_for_log(&id(7));
    assert_eq!(
        (relay.metric("messages_allowed_unroutable_total"), relay.metric("messages_published_total")),
        (5.0, 1.0)
    );
}

#[test]
fn a_full_queue_under_a_slow_consumer_loses_nothing() {
    let scene = Scene::new();
    let small = scene.another_queue("#", Some(5));
    let mut relay = scene.relay(&[]);
    scene.insert(1..=30);
    relay.wait_for_metric("messages_retried_total", |count| count >= 3.0);
    let mut taken = Vec::new();
    wait_for("the slow consumer to get everything", || {
        taken.extend(small.take_one().map(|message| message.number()));
        (1..=30).all(|number| taken.contains(&number))
    });
    scene.wait_until_confirmed();
    checker::check(&(1..=30).collect::<Vec<_>>(), &taken, Order::Commit);
    // A queue beside the full one takes a copy at every attempt.
    let (copies, retries) = (scene.expect(1..=30), relay.metric("messages_retried_total"));
    println!("the healthy queue got {copies} duplicates from {retries} retries");
    assert!(copies as f64 == retries && relay.is_running() && relay.metric("reconnects_total broker") == 0.0);
}

#[test]
fn a_deleted_or_forbidden_exchange_names_the_row_until_it_is_fixed() {
    let mut scene = Scene::new();
    let user = unique("user");
    scene.rabbit.add_user(&user, "/", "^$", "^$");
    scene.amqp_url = scene.amqp_url.replace("guest:guest", &format!("{user}:secret"));
    let relay = scene.relay(&[]);
    scene.insert(1..=3);
    relay.wait_for_log("forbidden");
    scene.rabbit.add_user(&user, "/", "^$", ".*");
    scene.expect_once(1..=3);

    scene.queue.delete_exchange(&scene.exchange);
    scene.insert(4..=6);
    relay.wait_for_log("no_destination");
    relay.wait_for_each(&[&id(1), &id(4), "set_permissions", "declare the exchange"]);
    scene.queue.bind(&scene.exchange, "#");
    scene.expect_once(4..=6);
    assert_eq!(relay.metric("reconnects_total broker"), 0.0);
}

#[test]
fn a_killed_broker_loses_nothing_from_a_classic_or_a_quorum_queue() {
    let rabbit = Rabbit::private();
    let scenes = ["classic", "quorum"].map(|kind| Scene::on(Postgres::start(&[]), rabbit.clone(), kind));
    rabbit.save_declarations();
    let relays = scenes.each_ref().map(|scene| {
        let relay = scene.relay(&["--max-in-flight", "20"]);
        scene.insert(1..=20_000);
        relay.wait_for_metric("messages_published_total", |count| count > 200.0);
        // Or the first could finish before the second has begun.
        relay.signal(Signal::STOP);
        relay
    });
    relays.iter().for_each(|relay| relay.signal(Signal::CONT));
    rabbit.kill();
    assert!(relays.iter().all(|relay| relay.metric("messages_published_total") < 20_000.0));
    rabbit.resume();
    for scene in &scenes {
        scene.wait_until_confirmed();
        scene.expect(1..=20_000);
    }
}

#[test]
fn a_quorum_queue_that_loses_its_leader_loses_nothing() {
    let nodes = Rabbit::cluster(3);
    let mut scene = Scene::on(Postgres::start(&[]), nodes[0].clone(), "quorum");
    // The queue's leader is where it was declared. The relay starts there, and must find another node.
    scene.amqp_url = nodes.iter().map(|node| node.url()).collect::<Vec<_>>().join(",");
    scene.queue.url = nodes[2].url();
    let relay = scene.relay(&["--max-in-flight", "100"]);
    scene.insert(1..=20_000);
    relay.wait_for_metric("messages_published_total", |count| count > 500.0);
    nodes[0].kill();
    assert!(relay.metric("messages_published_total") < 20_000.0);
    scene.wait_until_confirmed();
    scene.expect(1..=20_000);
}

#[test]
fn a_long_alarm_is_reported_and_holds_up_neither_postgres_nor_a_shutdown() {
    let mut scene = Scene::on(Postgres::start(&["wal_sender_timeout=2s"]), Rabbit::private(), "classic");
    let broker = scene.proxy_broker();
    let relay = scene.relay(&["--max-in-flight", "10"]);
    scene.rabbit.set_memory_alarm(true);
    scene.insert(1..=100);
    relay.wait_for_log("blocked publishing");
    // Together these take longer than wal_sender_timeout.
    scene.wait_for_feedback();
    let status = scene.status();
    assert!(
        status["active"] == true
            && status["pending_messages"] == 100
            && status["blocker"]["cause"].to_string().contains("memory")
    );
    assert_eq!((broker.accepted(), relay.metric("reconnects_total postgres")), (1, 0.0));
    scene.spawn(&["doctor"]).fails(&["blocks publishers"]);

    scene.rabbit.set_memory_alarm(false);
    scene.expect_once(1..=100);
    scene.wait_until_confirmed();

    scene.rabbit.set_memory_alarm(true);
    scene.insert(101..=200);
    relay.wait_for_logs("blocked publishing", 2);
    let asked = Instant::now();
    scene.pg.stop("fast");
    assert!(asked.elapsed() < Duration::from_secs(30));
    scene.pg.resume();
    relay.wait_for_logs("blocked publishing", 3);
    assert_mentions(&relay.stop(), &["the slot keeps the rest"]);
    scene.rabbit.set_memory_alarm(false);
    scene.drain(&[]);
    wait_for("the rest", || scene.arrived().contains(&200));
    checker::check(
        &(101..=200).collect::<Vec<_>>(),
        &scene.arrived().into_iter().filter(|n| *n > 100).collect::<Vec<_>>(),
        Order::Commit,
    );
}

#[test]
fn postgres_stops_beside_an_idle_relay_and_beside_one_whose_broker_is_frozen() {
    let mut scene = Scene::new();
    let broker = scene.proxy_broker();
    let relay = scene.relay(&[]);
    for round in 1..=2 {
        relay.wait_for_logs("relaying", round);
        if round == 2 {
            broker.set(Mode::Frozen);
            scene.insert(1..=1);
        }
        let asked = Instant::now();
        scene.pg.stop("fast");
        assert!(asked.elapsed() < Duration::from_secs(30));
        scene.pg.resume();
    }
    broker.set(Mode::Open);
    scene.expect([1]);
}

#[test]
fn a_message_that_amqp_cannot_carry_is_named_without_a_connection_loop() {
    let mut scene = Scene::new();
    let broker = scene.proxy_broker();
    scene.pg.run(
        "ALTER TABLE outbox_messages ALTER event_type TYPE text, ALTER outbox_id DROP DEFAULT,
                  ALTER outbox_id TYPE text",
    );
    let relay = scene.relay(&[]);
    let (body, long_id) = (format!("to_jsonb(repeat('x', {MAX_MESSAGE_BYTES}))"), "i".repeat(256));
    let quoted_id = format!("'{long_id}'");
    let faults = [
        (("payload_json", body.as_str()), "message size"),
        (("headers_json", "jsonb_build_object('h', repeat('x', 200000))"), "frame_max"),
        (("event_type", "rpad('order.', 256, 'x')"), "routing key takes 256"),
        (("headers_json", "jsonb_build_object(repeat('h', 256), 1)"), "header name takes 256"),
        (("outbox_id", &quoted_id), "id takes 256"),
    ];
    for (number, (value, cause)) in (1..).step_by(3).zip(faults) {
        scene.pg.run(
            &[insert(number..=number), insert_with(number + 1..=number + 1, &[value]), insert(number + 2..=number + 2)]
                .join(";"),
        );
        let culprit = if value.0 == "outbox_id" { long_id.clone() } else { id(number + 1) };
        wait_for(cause, || relay.log().lines().any(|line| line.contains(cause) && line.contains(&culprit)));
        scene.hold(&culprit);
        scene.expect([number, number + 2]);
        scene.run(&["held", "discard", "--all", "--yes"]);
    }
    assert_eq!(relay.metric("reconnects_total broker"), 0.0);
    assert!(broker.accepted() <= 1 + 2 * faults.len());
}
