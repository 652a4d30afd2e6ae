//! Concurrent writers, while the relay, the broker and the database are killed, frozen and cut off.
//!
//! `CHAOS_SEED`, `CHAOS_MESSAGES` and `CHAOS_FAULTS` set the run. The seed fixes the faults and the
//! writers' choices; their timing is the machine's.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use fastrand::Rng;

use crate::{
    shards,
    streams::Streamed,
    support::{process::Signal, proxy::Mode, *},
};

/// Above the number of any row.
const FIRST_MARK: u64 = 900_000_000_000;
const WRITERS: u64 = 3;
const LONG: Duration = Duration::from_secs(1200);

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

struct Chaos<'a> {
    scene: &'a mut Scene,
    nodes: &'a [Arc<Rabbit>],
    proxies: Vec<&'a Proxy>,
    /// The flags of each relay. Two with one slot are an active relay and its standby.
    relays: Vec<Vec<String>>,
    /// Whether some messages have a route that comes and goes, and delivered rows are pruned meanwhile.
    holds: bool,
    /// The rows that each prune took.
    pruned: Vec<Vec<u64>>,
    /// Finds the node to kill.
    victim: &'a dyn Fn(&mut Rng) -> usize,
}

/// Rows that the writers may have written so far. It grows with each fault, so that faults and writes overlap.
#[derive(Default)]
struct Pace {
    allowed: AtomicU64,
    next: AtomicU64,
    committed: AtomicU64,
    is_over: AtomicBool,
}

fn write(url: &str, mut random: Rng, pace: &Pace, holds: bool) {
    let kind =
        if holds { "CASE WHEN n % 97 = 0 THEN 'other.thing' ELSE 'order.confirmed' END" } else { "'order.confirmed'" };
    let mut client = None;
    while !pace.is_over.load(Relaxed) {
        let connected = client.take().or_else(|| ::postgres::Client::connect(url, ::postgres::NoTls).ok());
        let Some(mut connected) = connected else {
            thread::sleep(Duration::from_millis(50));
            continue;
        };
        if pace.committed.load(Relaxed) >= pace.allowed.load(Relaxed) {
            thread::sleep(Duration::from_millis(5));
            client = Some(connected);
            continue;
        }
        let (size, commits) =
            (if random.u8(..100) == 0 { random.u64(1..500) } else { random.u64(1..20) }, random.u8(..20) > 0);
        let first = pace.next.fetch_add(2 * size, Relaxed) + 1;
        // In two statements, so that transactions interleave in the WAL.
        let [one, two] = [first, first + size].map(|from| insert_with(from..=from + size - 1, &[("event_type", kind)]));
        if [format!("BEGIN; {one}"), format!("{two}; {}", if commits { "COMMIT" } else { "ROLLBACK" })]
            .iter()
            .all(|step| connected.batch_execute(step).is_ok())
        {
            pace.committed.fetch_add(if commits { 2 * size } else { 0 }, Relaxed);
            client = Some(connected);
        }
    }
}

impl Chaos<'_> {
    fn spawn(&self, index: usize) -> Relay {
        self.scene.spawn(&self.relays[index].iter().map(String::as_str).collect::<Vec<_>>())
    }

    /// Returns what was committed, in commit order, once the relays have drained.
    fn run(&mut self) -> Vec<u64> {
        let (seed, messages, faults) =
            (setting("CHAOS_SEED", 1), setting("CHAOS_MESSAGES", 20_000), setting("CHAOS_FAULTS", 12));
        let (mut random, pace, url, holds) = (Rng::with_seed(seed), Pace::default(), self.scene.pg.url(), self.holds);
        for flags in &self.relays {
            self.scene.drain(&flags.iter().map(String::as_str).collect::<Vec<_>>());
        }
        self.scene.start_witness();
        self.nodes.iter().for_each(|node| node.save_declarations());
        let mut relays: Vec<Relay> = (0..self.relays.len()).map(|index| self.spawn(index)).collect();
        let mut kinds: Vec<u64> = (0..faults).map(|fault| fault % 12).collect();
        random.shuffle(&mut kinds);
        thread::scope(|threads| {
            let _end_writers = Ends(&pace.is_over);
            for _ in 0..WRITERS {
                let (random, url, pace) = (random.fork(), &url, &pace);
                threads.spawn(move || write(url, random, pace, holds));
            }
            for (fault, kind) in (1..).zip(kinds) {
                let (share, allowed) = (messages.div_ceil(faults), messages.div_ceil(faults) * fault);
                pace.allowed.store(allowed, Relaxed);
                let strike_at = allowed - random.u64(..share);
                wait_for("the writers", || pace.committed.load(Relaxed) >= strike_at);
                self.strike(kind, &mut random, &mut relays);
                // Each fault is to hit relays that are delivering, not ones still recovering from the last.
                // Holding counts: while the route is gone, every aggregate can come to be held.
                let settled = "(SELECT sum(delivered) FROM outbox_cdc.slots)";
                let before = self.scene.pg.value(&format!("SELECT {settled}"));
                wait_for("delivery to resume", || {
                    assert!(relays.iter_mut().all(Relay::is_running), "a relay gave up");
                    pace.allowed.fetch_max(pace.committed.load(Relaxed) + 1, Relaxed);
                    self.scene.pg.holds(&format!("{settled} > {before}"))
                });
            }
            wait_for("the writers", || pace.committed.load(Relaxed) >= messages);
        });
        let end = self.scene.wal_end();
        self.scene.bind_the_rest();
        wait_up_to(LONG, "the relays to drain", || {
            if holds {
                self.scene.run(&["held", "retry", "--all", "--yes"]);
            }
            self.scene.pg.holds(&format!(
                "(SELECT bool_and(confirmed_flush_lsn >= '{end}') FROM pg_replication_slots WHERE plugin = 'pgoutput')
                 AND NOT EXISTS (SELECT FROM outbox_cdc.held_messages WHERE closed_at IS NULL)"
            ))
        });
        if holds {
            self.scene.wait_until_confirmed();
            self.prune();
        }
        let committed = self.scene.committed();
        println!("seed {seed}: {} messages committed, {faults} faults", committed.len());
        committed
    }

    fn strike(&mut self, kind: u64, random: &mut Rng, relays: &mut [Relay]) {
        // The one sleep here is the length of an outage, not a wait for anything.
        let outage = Duration::from_millis(random.u64(50..1500));
        let active: Vec<usize> = (0..relays.len()).filter(|index| relays[*index].metric("active") == 1.0).collect();
        let (relay, proxy) = (
            active.get(random.usize(..relays.len()) % active.len().max(1)).copied().unwrap_or(0),
            self.proxies[random.usize(..self.proxies.len())],
        );
        let freeze = |signal: &dyn Fn(Signal)| {
            signal(Signal::STOP);
            thread::sleep(outage);
            signal(Signal::CONT);
        };
        match kind {
            0..3 => relays[relay] = self.spawn(relay),
            3 => drop(std::mem::replace(&mut relays[relay], self.spawn(relay)).stop()),
            4 => freeze(&|signal| relays[relay].signal(signal)),
            5 => {
                let node = &self.nodes[(self.victim)(random)];
                node.kill();
                node.resume();
            }
            6 => freeze(&|signal| self.nodes[0].signal(signal)),
            7 => self.scene.pg.restart(if random.u8(..4) == 0 { "fast" } else { "immediate" }),
            8 => self.proxies.iter().for_each(|proxy| proxy.cut()),
            _ => {
                proxy.set([Mode::Frozen, Mode::Deaf, Mode::Frozen][kind as usize - 9]);
                thread::sleep(outage);
                if kind < 11 {
                    proxy.cut();
                }
                proxy.set(Mode::Open);
            }
        }
        if self.holds {
            if random.bool() {
                self.scene.bind_the_rest();
                self.scene.run(&["held", "retry", "--all", "--yes", "--database-url", &self.scene.pg.url()]);
            } else {
                self.scene.queue.unbind(&self.scene.exchange, "other.#");
            }
            self.prune();
        }
    }

    /// Prunes, and leaves a mark in the queue, before which every row that is gone must turn out to be.
    fn prune(&mut self) {
        let before = self.scene.rows();
        self.scene.run(&["prune", "--older-than", "0s", "--yes", "--database-url", &self.scene.pg.url()]);
        self.scene.queue.mark(&id(FIRST_MARK + self.pruned.len() as u64));
        let left: HashSet<u64> = self.scene.rows().into_iter().collect();
        self.pruned.push(before.into_iter().filter(|number| !left.contains(number)).collect());
    }

    /// Takes the marks out of what arrived, checking each.
    fn check_marks(&self, arrived: &mut Vec<u64>) {
        let mut seen = HashSet::new();
        arrived.retain(|number| {
            let Some(mark) = number.checked_sub(FIRST_MARK) else {
                seen.insert(*number);
                return true;
            };
            assert!(self.pruned[mark as usize].iter().all(|gone| seen.contains(gone)), "an undelivered row was pruned");
            false
        });
    }
}

struct Ends<'a>(&'a AtomicBool);

impl Drop for Ends<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn words(flags: &[&str]) -> Vec<String> {
    flags.iter().map(ToString::to_string).collect()
}

/// Runs chaos into a quorum queue and checks it. Returns each aggregate's routing keys.
fn into_a_queue(mut scene: Scene, relays: Vec<Vec<String>>, holds: bool, order: Order) -> HashSet<(u64, String)> {
    let (database, broker, nodes) = (scene.proxy_postgres(), scene.proxy_broker(), [scene.rabbit.clone()]);
    let proxies = vec![&database, &broker];
    let mut chaos =
        Chaos { scene: &mut scene, nodes: &nodes, proxies, relays, holds, pruned: Vec::new(), victim: &|_| 0 };
    let (committed, mut arrived, mut routes) = (chaos.run(), Vec::new(), HashSet::new());
    // Only now, and in one go: a consumer that comes and goes has its own redeliveries.
    wait_for("the queue to answer", || {
        chaos.scene.queue.take_all(|message| {
            arrived.push(message.number());
            routes.insert((message.number() % AGGREGATES, message.routing_key));
        });
        !arrived.is_empty()
    });
    chaos.check_marks(&mut arrived);
    report(&committed, &arrived, order);
    if holds {
        assert!(
            scene.rows().len() < committed.len() && scene.pg.holds("EXISTS (SELECT FROM outbox_cdc.held_messages)")
        );
    }
    routes
}

fn queue_scene() -> Scene {
    Scene::on(Postgres::start(&[]), Rabbit::private(), "quorum")
}

fn report(committed: &[u64], arrived: &[u64], order: Order) -> usize {
    let duplicates = checker::check(committed, arrived, order);
    println!("0 lost, 0 invented, 0 out of order ({order:?}), {duplicates} duplicates");
    duplicates
}

#[test]
fn under_default_settings_nothing_is_lost_and_first_copies_are_in_commit_order() {
    into_a_queue(queue_scene(), vec![vec![], vec![]], false, Order::Commit);
}

#[test]
fn holding_aggregates_and_pruning_lose_nothing_and_keep_each_aggregate_in_order() {
    let relays = vec![words(&["--on-failure", "hold-aggregate", "--max-attempts", "3"]); 2];
    into_a_queue(queue_scene(), relays, true, Order::Aggregate);
}

#[test]
fn holding_messages_and_pruning_lose_nothing() {
    into_a_queue(queue_scene(), vec![words(&["--on-failure", "hold-message"]); 2], true, Order::Any);
}

#[test]
fn four_shards_each_deliver_their_own_messages_with_each_aggregate_in_order() {
    let scene = queue_scene();
    if !shards::are_supported(&scene) {
        return;
    }
    let shard = |index| {
        let (slot, shard, key) = (format!("shard_{index}"), format!("{index}/4"), format!("order.{index}"));
        words(&["--slot", &slot, "--shard", &shard, "--routing-key", &key])
    };
    let routes = into_a_queue(scene, (0..4).map(shard).collect(), false, Order::Aggregate);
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
        holds: false,
        pruned: Vec::new(),
        victim: &leader,
    }
    .run();
    assert_eq!(report(&committed, &streamed.stored(), Order::Commit), 0);
}
