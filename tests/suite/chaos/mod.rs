//! Concurrent writers, while the relay, the broker and the database are killed, frozen and cut off.
//!
//! `CHAOS_SEED`, `CHAOS_MESSAGES` and `CHAOS_FAULTS` set the run. The seed fixes the faults and the
//! writers' choices; their timing is the machine's.

mod run;
mod writers;

use std::collections::HashSet;

use fastrand::Rng;

use self::run::{Chaos, QUEUE_LENGTH, Variant};
use crate::{
    polling::{POLL, Pooler},
    streams::Streamed,
    support::*,
};

/// A shorter run has so few messages to each fault that its share of duplicates says nothing.
const LONG_RUN: usize = 200_000;

struct Outcome {
    committed: usize,
    duplicates: usize,
    /// Each aggregate, with each routing key that its messages had.
    routes: HashSet<(u64, String)>,
}

fn words(flags: &[&str]) -> Vec<String> {
    flags.iter().map(ToString::to_string).collect()
}

/// Runs chaos into the scene's queue and checks it.
fn into_a_queue(mut scene: Scene, relays: Vec<Vec<String>>, variant: Variant, order: Order) -> Outcome {
    let pooler = (variant == Variant::Polled).then(|| Pooler::before(&scene.pg, "postgres"));
    let database = Proxy::to(pooler.as_ref().map_or(scene.pg.port, |pooler| pooler.port));
    scene.database_url = format!("postgres://postgres@127.0.0.1:{}/postgres?sslmode=disable", database.port);
    let broker = scene.proxy_broker();
    let nodes = [scene.rabbit.clone()];
    let mut chaos = Chaos {
        scene: &mut scene,
        nodes: &nodes,
        proxies: vec![&database, &broker],
        relays,
        variant,
        victim: &|_| 0,
        pruned: Vec::new(),
        consumed: Vec::new(),
    };
    let committed = chaos.run();
    // Where the queue has room, only now and in one go: a consumer that comes and goes has its own redeliveries.
    wait_for("the queue to answer", || {
        chaos.consume();
        !chaos.consumed.is_empty()
    });
    let duplicates = report(&committed, &chaos.arrived(), order);
    let routes = chaos.consumed.into_iter().map(|(number, key)| (number % AGGREGATES, key)).collect();
    if variant == Variant::Holds {
        assert!(scene.rows().len() < committed.len(), "nothing was pruned");
        assert!(scene.pg.holds("EXISTS (SELECT FROM outbox_cdc.held_messages)"), "nothing was held");
    }
    Outcome { committed: committed.len(), duplicates, routes }
}

fn queue_scene() -> Scene {
    Scene::on(Postgres::start(&[]), Rabbit::private(), "quorum")
}

fn report(committed: &[u64], arrived: &[u64], order: Order) -> usize {
    let duplicates = checker::check(committed, arrived, order);
    let share = 100.0 * duplicates as f64 / committed.len() as f64;
    println!("0 lost, 0 invented, 0 out of order ({order:?}), {duplicates} duplicates ({share:.1}%)");
    duplicates
}

#[test]
fn under_default_settings_nothing_is_lost_and_first_copies_are_in_commit_order() {
    into_a_queue(queue_scene(), vec![vec![], vec![]], Variant::Plain, Order::Commit);
}

#[test]
fn a_classic_queue_that_fills_up_loses_nothing_and_keeps_each_aggregate_in_order() {
    let mut scene = Scene::on(Postgres::start(&[]), Rabbit::private(), "classic");
    scene.queue.delete();
    scene.queue = scene.another_queue("order.#", Some(QUEUE_LENGTH.into()));
    let Outcome { committed, duplicates, .. } =
        into_a_queue(scene, vec![vec![], vec![]], Variant::FullQueue, Order::Aggregate);
    assert!(committed < LONG_RUN || duplicates * 10 < committed, "10% or more are duplicates");
}

#[test]
fn tenants_come_and_go_and_nothing_is_lost() {
    into_a_queue(queue_scene(), vec![words(&["--table", "tenant_*.outbox_messages"]); 2], Variant::Tenants, Order::Any);
}

#[test]
fn two_pollers_behind_a_pooler_lose_nothing_while_transactions_commit_late() {
    let scene = Scene::on(Postgres::start(&["wal_level=replica"]), Rabbit::private(), "quorum");
    scene.pg.run(&sql_file("poll_index.sql"));
    into_a_queue(scene, vec![words(&POLL); 2], Variant::Polled, Order::Any);
}

#[test]
fn holding_aggregates_and_pruning_lose_nothing_and_keep_each_aggregate_in_order() {
    let relays = vec![words(&["--on-failure", "hold-aggregate", "--max-attempts", "3"]); 2];
    into_a_queue(queue_scene(), relays, Variant::Holds, Order::Aggregate);
}

#[test]
fn holding_messages_and_pruning_lose_nothing() {
    into_a_queue(queue_scene(), vec![words(&["--on-failure", "hold-message"]); 2], Variant::Holds, Order::Any);
}

#[test]
#[cfg_attr(feature = "before-postgres-15", ignore = "shards need Postgres 15")]
fn four_shards_each_deliver_their_own_messages_with_each_aggregate_in_order() {
    let scene = queue_scene();
    let shard = |index| {
        let (slot, shard, key) = (format!("shard_{index}"), format!("{index}/4"), format!("order.{index}"));
        words(&["--slot", &slot, "--shard", &shard, "--routing-key", &key])
    };
    let routes = into_a_queue(scene, (0..4).map(shard).collect(), Variant::Plain, Order::Aggregate).routes;
    assert_eq!(routes.len() as u64, AGGREGATES, "each aggregate comes from one shard");
}

#[test]
fn a_stream_on_three_nodes_gets_each_message_exactly_once_while_its_leader_dies() {
    let nodes = Rabbit::cluster(3);
    let mut streamed = Streamed::on(nodes[0].clone());
    streamed.url = [streamed.url.clone(), nodes[1].stream_url(), nodes[2].stream_url()].join(",");
    let (database, relays) = (streamed.scene.proxy_postgres(), vec![words(&streamed.flags(&[])); 2]);
    let find_leader = format!(
        r#"{{ok, Q}} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"/">>, queue, <<"{}">>)), node(amqqueue:get_pid(Q))."#,
        streamed.stream.name
    );
    let leader = |_: &mut Rng| {
        let found = nodes[0].eval(&find_leader);
        nodes.iter().position(|node| found.contains(&format!("{}@", node.name))).unwrap()
    };
    let committed = Chaos {
        scene: &mut streamed.scene,
        nodes: &nodes,
        proxies: vec![&database, &streamed.proxy],
        relays,
        variant: Variant::Plain,
        pruned: Vec::new(),
        consumed: Vec::new(),
        victim: &leader,
    }
    .run();
    assert_eq!(report(&committed, &streamed.stored(), Order::Commit), 0);
}
