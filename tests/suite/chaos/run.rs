//! One run: the faults, and the wait for the relays to drain.

use std::{
    collections::HashSet,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use fastrand::Rng;

use super::writers::{self, Ends, Pace};
use crate::support::{process::Signal, proxy::Mode, queue::Received, *};

/// The limit of the queue in a run where it fills.
pub const QUEUE_LENGTH: u32 = 1_000;
/// Above the number of any row.
const FIRST_MARK: u64 = 900_000_000_000;
const WRITERS: u64 = 3;
const LIVE_TENANTS: u64 = 3;
const LONG: Duration = Duration::from_secs(1200);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Variant {
    Plain,
    /// Some messages have a route that comes and goes, and delivered rows are pruned meanwhile.
    Holds,
    /// The queue rejects what it has no room for, and its consumer falls behind.
    FullQueue,
    /// With each fault a tenant comes, and another goes.
    Tenants,
    /// The relays poll, and some transactions commit late.
    Polled,
}

#[derive(Clone, Copy)]
enum Fault {
    KillRelay,
    StopRelay,
    FreezeRelay,
    KillBroker,
    FreezeBroker,
    RestartPostgres,
    CutLinks,
    StallAndCut(Mode),
    Stall,
    FillQueue,
}

const FAULTS: [Fault; 12] = [
    Fault::KillRelay,
    Fault::KillRelay,
    Fault::KillRelay,
    Fault::StopRelay,
    Fault::FreezeRelay,
    Fault::KillBroker,
    Fault::FreezeBroker,
    Fault::RestartPostgres,
    Fault::CutLinks,
    Fault::StallAndCut(Mode::Frozen),
    Fault::StallAndCut(Mode::Deaf),
    Fault::Stall,
];

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

pub struct Chaos<'a> {
    pub scene: &'a mut Scene,
    pub nodes: &'a [Arc<Rabbit>],
    pub proxies: Vec<&'a Proxy>,
    /// The flags of each relay. Two with one slot are an active relay and its standby.
    pub relays: Vec<Vec<String>>,
    pub variant: Variant,
    /// Finds the node to kill.
    pub victim: &'a dyn Fn(&mut Rng) -> usize,
    /// The rows that each prune took.
    pub pruned: Vec<Vec<u64>>,
    /// The number and the routing key of each message that was taken from the queue.
    pub consumed: Vec<(u64, String)>,
}

impl Chaos<'_> {
    fn flags(&self, index: usize) -> Vec<&str> {
        self.relays[index].iter().map(String::as_str).collect()
    }

    fn spawn(&self, index: usize) -> Relay {
        self.scene.spawn(&self.flags(index))
    }

    /// Returns what was committed, once the relays have drained. Unless they poll, that is in commit order.
    pub fn run(&mut self) -> Vec<u64> {
        let (seed, messages, count) =
            (setting("CHAOS_SEED", 1), setting("CHAOS_MESSAGES", 20_000), setting("CHAOS_FAULTS", 12));
        let (mut random, pace, url, variant) =
            (Rng::with_seed(seed), Pace::default(), self.scene.pg.url(), self.variant);
        let mut relays = self.start();
        let fill = (variant == Variant::FullQueue).then_some(Fault::FillQueue);
        let mut faults: Vec<Fault> = fill.into_iter().chain(FAULTS).cycle().take(count as usize).collect();
        random.shuffle(&mut faults);
        thread::scope(|threads| {
            let _end_writers = Ends(&pace);
            for _ in 0..WRITERS {
                let (random, url, pace) = (random.fork(), &url, &pace);
                threads.spawn(move || writers::write(url, random, pace, variant));
            }
            let share = messages.div_ceil(count);
            for (number, fault) in (1..).zip(faults) {
                pace.allowed.fetch_max(share * number, Relaxed);
                let strike_at = share * number - random.u64(..share);
                self.wait_for_writers(&pace, strike_at);
                if variant == Variant::Tenants {
                    self.change_tenants(&pace);
                }
                self.strike(fault, &mut random, &mut relays, &pace);
                if variant == Variant::Holds {
                    self.change_route(random.bool());
                    self.prune();
                }
                self.wait_for_delivery(&mut relays, &pace);
            }
            self.wait_for_writers(&pace, messages);
        });
        self.drain(&pace, &mut relays);
        let committed = self.committed();
        println!("seed {seed}: {} messages committed, {count} faults", committed.len());
        committed
    }

    fn start(&self) -> Vec<Relay> {
        if self.variant == Variant::Tenants {
            self.scene.pg.run(&create_tenant(0));
        }
        for index in 0..self.relays.len() {
            self.scene.drain(&self.flags(index));
        }
        if self.variant != Variant::Polled {
            self.scene.start_witness();
        }
        for node in self.nodes {
            node.save_declarations();
        }
        (0..self.relays.len()).map(|index| self.spawn(index)).collect()
    }

    fn wait_for_writers(&mut self, pace: &Pace, rows: u64) {
        wait_for("the writers", || {
            self.make_room();
            pace.committed.load(Relaxed) >= rows
        });
    }

    /// Each fault is to hit relays that are delivering, not ones still recovering from the last.
    /// Holding counts: while the route is gone, every aggregate can come to be held.
    fn wait_for_delivery(&mut self, relays: &mut [Relay], pace: &Pace) {
        let settled = "(SELECT sum(delivered) FROM outbox_cdc.slots)";
        let before = self.scene.pg.value(&format!("SELECT {settled}"));
        wait_for("delivery to resume", || {
            assert!(relays.iter_mut().all(Relay::is_running), "a relay gave up");
            pace.allowed.fetch_max(pace.committed.load(Relaxed) + 1, Relaxed);
            self.make_room();
            self.scene.pg.holds(&format!("{settled} > {before}"))
        });
    }

    fn drain(&mut self, pace: &Pace, relays: &mut [Relay]) {
        let passed = format!(
            "(SELECT bool_and(confirmed_flush_lsn >= '{}') FROM pg_replication_slots WHERE plugin = 'pgoutput')",
            self.scene.wal_end()
        );
        let is_drained = match self.variant {
            Variant::Polled => "NOT EXISTS (SELECT FROM outbox_messages WHERE published_at IS NULL)".into(),
            Variant::Tenants => format!("{passed} AND {}", is_streamed(pace.newest_tenant.load(Relaxed))),
            _ => format!("{passed} AND NOT EXISTS (SELECT FROM outbox_cdc.held_messages WHERE closed_at IS NULL)"),
        };
        self.scene.bind_the_rest();
        self.scene.pad_wal();
        wait_up_to(LONG, "the relays to drain", || {
            assert!(relays.iter_mut().all(Relay::is_running), "a relay gave up");
            if self.variant == Variant::Holds {
                self.scene.run(&["held", "retry", "--all", "--yes"]);
            }
            self.make_room();
            self.scene.pg.holds(&is_drained)
        });
        if self.variant == Variant::Holds {
            self.scene.wait_until_confirmed();
            self.prune();
        }
    }

    fn committed(&self) -> Vec<u64> {
        let of_tenants =
            "SELECT substr(data, strpos(data, '''') + 25, 12) FROM pg_logical_slot_peek_changes('witness', NULL, NULL)
             WHERE data LIKE 'table tenant%: INSERT%'";
        match self.variant {
            Variant::Polled => self.scene.rows(),
            Variant::Tenants => self.scene.pg.column(of_tenants).iter().map(|number| number.parse().unwrap()).collect(),
            _ => self.scene.committed(),
        }
    }

    fn strike(&mut self, fault: Fault, random: &mut Rng, relays: &mut [Relay], pace: &Pace) {
        // The sleeps here are the length of an outage, not a wait for anything.
        let outage = Duration::from_millis(random.u64(50..1500));
        let active: Vec<usize> = (0..relays.len()).filter(|index| relays[*index].metric("active") == 1.0).collect();
        let relay = active.get(random.usize(..relays.len()) % active.len().max(1)).copied().unwrap_or(0);
        let proxy = self.proxies[random.usize(..self.proxies.len())];
        let freeze = |signal: &dyn Fn(Signal)| {
            signal(Signal::STOP);
            thread::sleep(outage);
            signal(Signal::CONT);
        };
        match fault {
            Fault::KillRelay => relays[relay] = self.spawn(relay),
            Fault::StopRelay => {
                let stopping = std::mem::replace(&mut relays[relay], self.spawn(relay));
                stopping.stop();
            }
            Fault::FreezeRelay => freeze(&|signal| relays[relay].signal(signal)),
            Fault::KillBroker => {
                let node = &self.nodes[(self.victim)(random)];
                node.kill();
                node.resume();
            }
            Fault::FreezeBroker => freeze(&|signal| self.nodes[0].signal(signal)),
            Fault::RestartPostgres => self.scene.pg.restart(if random.u8(..4) == 0 { "fast" } else { "immediate" }),
            Fault::CutLinks => {
                for proxy in &self.proxies {
                    proxy.cut();
                }
            }
            Fault::StallAndCut(mode) => {
                proxy.set(mode);
                thread::sleep(outage);
                proxy.cut();
                proxy.set(Mode::Open);
            }
            Fault::Stall => {
                proxy.set(Mode::Frozen);
                thread::sleep(outage);
                proxy.set(Mode::Open);
            }
            Fault::FillQueue => self.fill_queue(relays, pace),
        }
    }

    /// Lets the queue overflow, and then frees one place at a time, which a message behind a rejected one can take.
    fn fill_queue(&mut self, relays: &[Relay], pace: &Pace) {
        let rejected = || relays.iter().map(|relay| relay.metric("messages_refused_total rejected").max(0.0)).sum();
        let before: f64 = rejected();
        pace.allowed.fetch_max(pace.committed.load(Relaxed) + 2 * u64::from(QUEUE_LENGTH), Relaxed);
        wait_for("the queue to reject a message", || rejected() > before);
        for _ in 0..30 {
            if let Some(message) = self.scene.queue.take_one() {
                self.consumed.push(summary(message));
            }
        }
    }

    /// Only between faults, since what a consumer is being sent is lost with the broker.
    fn make_room(&mut self) {
        if self.variant == Variant::FullQueue {
            self.consume();
        }
    }

    pub fn consume(&mut self) {
        self.scene.queue.take_all(|message| self.consumed.push(summary(message)));
    }

    /// The new tenant has rows before any relay has seen it. The old one goes with messages still in the slot.
    fn change_tenants(&self, pace: &Pace) {
        let (oldest, new) = (pace.oldest_tenant.load(Relaxed), pace.newest_tenant.load(Relaxed) + 1);
        let rows = || {
            let first = pace.take_numbers(50);
            insert(first..=first + 49)
        };
        if new - oldest >= LIVE_TENANTS {
            // Rows from before a tenant was taken up are only in its table, so it must have been by now.
            self.scene.pg.wait_until(&is_streamed(oldest));
            pace.oldest_tenant.store(oldest + 1, Relaxed);
            self.scene.pg.run(&format!("SET LOCAL search_path = tenant_{oldest}; {}", rows()));
            self.scene.pg.run(&format!("DROP SCHEMA tenant_{oldest} CASCADE"));
        }
        self.scene.pg.run(&format!("{}; {}", create_tenant(new), rows()));
        pace.newest_tenant.store(new, Relaxed);
    }

    fn change_route(&self, is_bound: bool) {
        if is_bound {
            self.scene.bind_the_rest();
            self.scene.run(&["held", "retry", "--all", "--yes", "--database-url", &self.scene.pg.url()]);
        } else {
            self.scene.queue.unbind(&self.scene.exchange, "other.#");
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

    /// What was consumed, without the marks, each of which is checked.
    pub fn arrived(&self) -> Vec<u64> {
        let (mut arrived, mut seen) = (Vec::new(), HashSet::new());
        for (number, _) in &self.consumed {
            if let Some(mark) = number.checked_sub(FIRST_MARK) {
                let pruned = &self.pruned[mark as usize];
                assert!(pruned.iter().all(|gone| seen.contains(gone)), "an undelivered row was pruned");
            } else {
                seen.insert(*number);
                arrived.push(*number);
            }
        }
        arrived
    }
}

fn summary(message: Received) -> (u64, String) {
    (message.number(), message.routing_key)
}

/// Leaves the tenant's schema as the search path for the rest of the transaction.
fn create_tenant(tenant: u64) -> String {
    format!("CREATE SCHEMA tenant_{tenant}; SET LOCAL search_path = tenant_{tenant}; {}", sql_file("outbox.sql"))
}

/// The condition that the relay has taken the tenant up, and has sent the rows that it had by then.
fn is_streamed(tenant: u64) -> String {
    format!(
        r#"EXISTS (SELECT FROM outbox_cdc.tables JOIN outbox_cdc.slots USING (slot)
                   WHERE name = 'tenant_{tenant}.outbox_messages' AND phase = '"streaming"')"#
    )
}
