//! Exactly once into a stream, and each way in which deduplication could lose a message.

use std::sync::Arc;

use crate::support::{
    certificates::file,
    process::{free_port, unique},
    proxy::Mode,
    queue::Queue,
    *,
};

pub struct Streamed {
    pub scene: Scene,
    pub stream: Queue,
    pub proxy: Proxy,
    pub url: String,
}

impl Streamed {
    pub fn on(rabbit: Arc<Rabbit>) -> Self {
        let (stream, proxy) = (Queue { url: rabbit.url(), name: unique("stream") }, Proxy::to(rabbit.stream_port));
        let mut scene = Scene::on(Postgres::start(&[]), rabbit, "classic");
        scene.amqp_url = "not even a URL".into();
        Self { scene, stream, url: format!("rabbitmq-stream://127.0.0.1:{}", proxy.port), proxy }
    }

    fn new() -> Self {
        Self::on(Rabbit::shared())
    }

    pub fn flags<'a>(&'a self, more: &[&'a str]) -> Vec<&'a str> {
        [&["--stream-url", &self.url, "--stream", &self.stream.name], more].concat()
    }

    fn relay(&self, more: &[&str]) -> Relay {
        self.scene.relay(&self.flags(more))
    }

    fn drain(&self) {
        self.scene.drain(&self.flags(&[]));
    }

    pub fn stored(&self) -> Vec<u64> {
        self.stream.read_stream(|message| message.number())
    }

    #[track_caller]
    fn expect(&self, numbers: impl IntoIterator<Item = u64>) {
        assert_eq!(self.stored(), numbers.into_iter().collect::<Vec<_>>());
    }

    /// Gets rows into the stream and kills the relay before it hears so, which leaves the broker's last
    /// id ahead of everything that the database knows.
    fn store_unconfirmed(&self, numbers: std::ops::RangeInclusive<u64>) {
        let relay = self.relay(&[]);
        self.proxy.set(Mode::Deaf);
        self.scene.insert_singly(numbers.clone());
        wait_for("the broker to store them", || self.stored().contains(numbers.end()));
        relay.kill();
        self.proxy.cut();
        self.proxy.set(Mode::Open);
    }
}

#[test]
fn a_message_keeps_its_properties_in_a_stream_over_tls() {
    let mut streamed = Streamed::new();
    streamed.url = format!("rabbitmq-stream+tls://localhost:{}", streamed.scene.rabbit.stream_tls_port);
    streamed.scene.spawn(&streamed.flags(&[])).fails(&["is not trusted"]);
    streamed.url += &format!("?cacertfile={}", file("ca.crt"));
    streamed
        .scene
        .spawn(
            &streamed
                .flags(&[])
                .iter()
                .map(|flag| flag.replace("//", "//guest:wrong@"))
                .collect::<Vec<_>>()
                .iter()
                .map(String::as_str)
                .collect::<Vec<_>>(),
        )
        .fails(&["password"]);
    streamed.drain();
    streamed
        .scene
        .insert_with(1..=1, &[("headers_json", r#"'{"correlation_id": "c", "n": 1.5, "t": true, "list": [1]}'"#)]);
    streamed.drain();
    let message = streamed.stream.read_stream(|message| message).remove(0);
    let texts = [message.properties.content_type(), message.properties.correlation_id()]
        .map(|text| text.as_ref().unwrap().as_str());
    assert_eq!((message.id(), message.text(), texts), (id(1).as_str(), r#"{"n": 1}"#, ["application/json", "c"]));
    let headers = message.headers();
    assert!(
        headers["n"] == 1.5 && headers["t"] == true && headers["list"] == "[1]" && headers["aggregate_id"] == "o-1",
        "{headers}"
    );
}

#[test]
fn what_a_killed_relay_had_sent_is_not_stored_twice_by_its_standby() {
    let streamed = Streamed::new();
    streamed.store_unconfirmed(1..=20);
    let (active, standby) = (streamed.relay(&["--max-in-flight", "5"]), streamed.scene.spawn(&streamed.flags(&[])));
    streamed.scene.insert(21..=30_000);
    active.wait_for_metric("messages_published_total", |count| count > 200.0);
    active.kill();
    streamed.scene.wait_until_confirmed();
    assert!((29_980.0..=30_000.0).contains(&standby.metric("messages_published_total")));
    streamed.expect(1..=30_000);
}

#[test]
fn a_slot_that_a_crash_moved_back_repeats_nothing() {
    let mut streamed = Streamed::new();
    streamed.drain();
    let saved_slot = streamed.scene.saved_slot();
    streamed.scene.insert_singly(1..=10);
    streamed.drain();
    streamed.store_unconfirmed(11..=20);
    let confirmed = streamed.scene.pg.value(&format!("SELECT {CONFIRMED}"));
    streamed.scene.crash_back_to(&saved_slot);
    assert!(streamed.scene.pg.holds(&format!("{CONFIRMED} < '{confirmed}'")), "the crash should move the slot back");
    streamed.scene.insert(21..=30);
    streamed.drain();
    streamed.expect(1..=30);
}

#[test]
fn new_messages_survive_an_advance() {
    let streamed = Streamed::new();
    streamed.store_unconfirmed(1..=10);
    streamed.scene.run(&["slot", "advance", "--yes", "--to", &streamed.scene.wal_end()]);
    streamed.scene.insert(11..=25);
    streamed.drain();
    streamed.expect(1..=25);
}

#[test]
fn new_messages_survive_a_reset_and_its_backfill() {
    let streamed = Streamed::new();
    streamed.scene.insert(1..=5);
    streamed.drain();
    streamed.store_unconfirmed(6..=10);
    streamed.scene.insert(11..=12);
    streamed.scene.run(&["slot", "reset", "--yes"]);
    streamed.scene.insert(13..=14);
    streamed.drain();
    streamed.expect((1..=10).chain(6..=14));
}

#[test]
fn new_messages_survive_a_restored_database_whether_it_has_fewer_or_more() {
    for count in [3, 30] {
        let mut streamed = Streamed::new();
        streamed.drain();
        streamed.scene.pg.stop("fast");
        let backup = streamed.scene.pg.copy_data();
        streamed.scene.pg.resume();
        streamed.scene.insert_singly(1..=10);
        streamed.drain();
        streamed.scene.pg.restore(&backup);
        streamed.scene.insert_singly(101..=100 + count);
        streamed.drain();
        streamed.expect((1..=10).chain(101..=100 + count));
    }
}

#[test]
fn new_messages_survive_an_asynchronous_failover_that_rolls_the_counter_back() {
    let mut streamed = Streamed::new();
    streamed.drain();
    let scene = &streamed.scene;
    let has_failover_slots = scene.pg.version() >= 17;
    let mut standby = scene.pg.standby(if has_failover_slots {
        &["hot_standby_feedback=on", "sync_replication_slots=on"]
    } else {
        &[]
    });
    wait_for("the slot to be synchronised", || {
        streamed.drain();
        has_failover_slots.then(|| scene.pg.run("SELECT pg_log_standby_snapshot()"));
        !has_failover_slots || standby.holds("EXISTS (SELECT FROM pg_replication_slots WHERE synced AND NOT temporary)")
    });
    standby.stop("fast");
    scene.insert_singly(1..=10);
    streamed.drain();

    streamed.scene.pg.stop("immediate");
    standby.resume();
    standby.run("SELECT pg_promote()");
    (streamed.scene.database_url, streamed.scene.pg) = (standby.url(), standby);
    streamed.scene.insert_singly(101..=120);
    if !has_failover_slots {
        streamed.scene.run(&["slot", "reset", "--yes"]);
    }
    streamed.drain();
    streamed.expect((1..=10).chain(101..=120));
}

#[test]
fn new_messages_survive_a_recreated_stream() {
    let streamed = Streamed::new();
    let relay = streamed.relay(&[]);
    streamed.scene.insert(1..=10);
    streamed.scene.wait_until_confirmed();
    streamed.stream.delete();
    relay.wait_for_log("connecting to the broker again");
    streamed.scene.insert(11..=15);
    streamed.scene.wait_until_confirmed();
    streamed.expect(11..=15);
}

/// Leaves the row 2 in the stream, and the row 1 not.
fn leave_a_hole(streamed: &Streamed, flags: &[&str]) {
    let relay = streamed.relay(flags);
    streamed.proxy.swallow(&id(1));
    streamed.scene.insert(1..=1);
    wait_for("the batch to vanish", || streamed.proxy.has_swallowed());
    streamed.scene.insert(2..=2);
    relay.wait_for_metric("in_flight_messages", |count| count == 1.0 && relay.metric("pending_messages") == 2.0);
    streamed.scene.pg.wait_until("(SELECT holes <> '[]' FROM outbox_cdc.slots)");
    relay.kill();
}

#[test]
fn a_batch_that_fails_while_a_later_one_is_stored_is_not_taken_for_a_duplicate() {
    let streamed = Streamed::new();
    leave_a_hole(&streamed, &[]);
    streamed.drain();
    streamed.expect([2, 1, 2]);
}

#[test]
fn a_failed_batch_is_remembered_through_the_backfill_of_a_new_table() {
    let (streamed, tables) = (Streamed::new(), ["--table", "public.outbox_*"]);
    leave_a_hole(&streamed, &tables);
    streamed.scene.pg.run("CREATE TABLE outbox_new (LIKE outbox_messages INCLUDING ALL)");
    streamed.scene.pg.run(&insert(3..=3).replace("outbox_messages", "outbox_new"));
    streamed.scene.drain(&streamed.flags(&tables));
    streamed.expect([2, 3, 1, 2]);
}

#[test]
fn deduplication_is_used_only_on_a_connection_to_the_leader() {
    let nodes = Rabbit::cluster(2);
    for node in &nodes {
        node.eval(&format!("application:set_env(rabbitmq_stream, advertised_port, {}).", free_port()));
    }
    let mut streamed = Streamed::on(nodes[0].clone());
    // The node that creates the stream leads it.
    streamed.drain();
    let go_through = |streamed: &mut Streamed, proxy: Proxy| {
        (streamed.url, streamed.proxy) = (format!("rabbitmq-stream://127.0.0.1:{}", proxy.port), proxy);
    };

    let [leader, other] = [0, 1].map(|index| nodes[index].stream_port);
    go_through(&mut streamed, Proxy::among(vec![other, other, other, other, other, other, leader]));
    streamed.store_unconfirmed(1..=2);
    streamed.drain();
    streamed.expect(1..=2);

    go_through(&mut streamed, Proxy::to(other));
    let relay = streamed.relay(&[]);
    relay.wait_for_each(&["leader", "can repeat messages", "advertised_host"]);
    streamed.proxy.set(Mode::Deaf);
    streamed.proxy.swallow(&id(3));
    streamed.scene.insert(3..=3);
    wait_for("the batch to vanish", || streamed.proxy.has_swallowed());
    streamed.scene.insert(4..=4);
    wait_for("the broker to store the next", || streamed.stored().contains(&4));
    relay.kill();
    go_through(&mut streamed, Proxy::to(leader));
    streamed.drain();
    streamed.expect([1, 2, 4, 3, 4]);
}

#[test]
fn a_message_too_large_for_a_frame_is_named_and_its_retry_and_a_replay_are_not_discarded() {
    let streamed = Streamed::new();
    let (scene, relay) = (&streamed.scene, streamed.relay(&["--on-failure", "hold-aggregate"]));
    scene.insert_with(1..=1, &[("payload_json", "to_jsonb(repeat('x', 2000000))")]);
    scene.insert(2..=AGGREGATES + 2);
    scene.wait_until_confirmed();
    relay.wait_for_each(&[&id(1), "frame_max"]);
    scene.run(&["held", "retry", &id(1), "--payload", "{}", "--yes"]);
    wait_for("the release", || scene.json(&["held", "list"])["total"] == 0);
    scene.run(&["replay", "--id", &id(2), "--stream-url", &streamed.url, "--yes"]);
    scene.insert(100..=100);
    scene.wait_until_confirmed();
    streamed.expect((2..=AGGREGATES).chain([AGGREGATES + 2, 1, AGGREGATES + 1, 2, 100]));
}

#[test]
fn a_super_stream_keeps_each_aggregate_in_one_partition_exactly_once() {
    let streamed = Streamed::new();
    let (scene, name) = (&streamed.scene, &streamed.stream.name);
    let flags = streamed.flags(&["--partitions", "3", "--max-in-flight", "50"]);
    let mut first = scene.spawn(&[&flags[..], &["--exit-when-drained"]].concat());
    if first.exit_code() != Some(0) {
        first.wait_for_each(&["RabbitMQ 3.13", "add_super_stream"]);
        let ctl = format!(
            r#"rabbit_stream_manager:create_super_stream(<<"/">>, <<"{name}">>,
               [<<"{name}-0">>, <<"{name}-1">>, <<"{name}-2">>], #{{}}, [<<"0">>, <<"1">>, <<"2">>], <<"t">>)."#
        );
        scene.rabbit.eval(&ctl);
    }
    let relay = scene.relay(&flags);
    scene.insert(1..=20_000);
    relay.wait_for_metric("messages_published_total", |count| count > 200.0);
    relay.kill();
    streamed.drain();

    let partitions = [0, 1, 2].map(|index| {
        Queue { name: format!("{name}-{index}"), ..streamed.stream.clone() }.read_stream(|message| message.number())
    });
    assert!(partitions.iter().all(|partition| !partition.is_empty() && partition.is_sorted()));
    assert_eq!(checker::check(&(1..=20_000).collect::<Vec<_>>(), &partitions.concat(), Order::Aggregate), 0);
    scene.spawn(&streamed.flags(&["--partitions", "2"])).fails(&["--partitions"]);
}

#[test]
fn status_and_the_metrics_see_the_backlog_while_the_stream_is_out_of_reach() {
    let streamed = Streamed::new();
    streamed.drain();
    streamed.proxy.set(Mode::Down);
    streamed.scene.insert(1..=3);
    let relay = streamed.scene.spawn(&streamed.flags(&[]));
    relay.wait_for_metric("oldest_pending_age_seconds", |age| age > 0.0);
    let status = streamed.scene.status();
    assert!(status["pending_messages"] == 3 && status["blocker"].to_string().contains("not answering"), "{status}");
    streamed.proxy.set(Mode::Open);
    streamed.scene.wait_until_confirmed();
    streamed.expect(1..=3);
}
