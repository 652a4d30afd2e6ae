//! A seeded simulation of the state machine against a model broker, slot and store.
//!
//! A seed makes a [`Plan`]: the rules, the WAL, and when things go wrong. Two drivers then deliver it, as in the relay:
//! one reads the WAL and one retries held messages. Stops, kills and lost links strike between any two steps. The
//! [`Checker`] knows what really happened to each row, and every schedule has to finish once its faults are over.
//!
//! A schedule that fails is run again with each step printed. `OUTBOX_SCHEDULES` sets how many each test runs.

mod broker;
mod checker;
mod database;
mod driver;
mod plan;
mod source;

use std::{
    collections::BTreeSet,
    env, fmt, panic,
    time::{Duration, Instant},
};

use self::{checker::Checker, database::Database, driver::Driver, plan::Plan};
use super::Policy;

const SCHEDULES: u64 = 2_000;
/// Of simulated time, after the last fault.
const TIME_TO_FINISH: Duration = Duration::from_secs(300);
const MAX_STEPS: u32 = 100_000;

/// All that outlives a relay.
struct World {
    now: Instant,
    random: fastrand::Rng,
    plan: Plan,
    database: Database,
    checker: Checker,
    /// The stream drops a message whose publishing id is no higher than this.
    last_publishing_id: u64,
    /// The kinds of thing that have happened, so that a test can tell that it was not run on easy schedules only.
    seen: BTreeSet<&'static str>,
    is_traced: bool,
}

impl World {
    /// The time a little later. There are few such times, so events often coincide.
    fn soon(&mut self) -> Instant {
        self.now + self.plan.latency * self.random.u32(0..=4)
    }

    /// Whether a fault with that chance in a thousand strikes now.
    fn strikes(&mut self, chance: u32) -> bool {
        chance > 0 && self.now < self.plan.calm_at && self.random.u32(0..1000) < chance
    }

    fn note(&mut self, what: &'static str) {
        self.seen.insert(what);
        self.trace(format_args!("{what}"));
    }

    fn trace(&self, what: fmt::Arguments<'_>) {
        if self.is_traced {
            println!("{:9.3} {what}", (self.now - self.plan.start).as_secs_f64());
        }
    }
}

/// A relay, which is started again whenever it ends before its work is done.
#[derive(Default)]
struct Relay {
    drivers: Vec<Driver>,
    is_stopping: bool,
    is_drained: bool,
}

impl Relay {
    fn start_drivers(&mut self, world: &mut World) {
        if self.is_stopping && !self.drivers.is_empty() {
            return;
        }
        self.is_stopping = false;
        if !self.is_drained && self.drivers.iter().all(Driver::is_retrier) {
            self.drivers.push(Driver::of_wal(world));
        }
        if world.database.has_open_copies() && !self.drivers.iter().any(Driver::is_retrier) {
            self.drivers.push(Driver::of_held(world));
        }
    }

    /// Moves time on to the next event, and lets its driver handle it.
    fn step(&mut self, world: &mut World) {
        let wakes = self.drivers.iter().enumerate().filter_map(|(index, driver)| Some((driver.wake_at()?, index)));
        let (time, index) = wakes.min().expect("it never finishes: nothing is left that could wake it");
        world.now = world.now.max(time);
        self.drivers[index].step(world);
    }

    fn suffer(&mut self, world: &mut World) {
        let chances = world.plan.chances;
        if world.strikes(chances.kill) {
            world.note("a kill");
            for driver in self.drivers.drain(..) {
                driver.kill(world);
            }
        }
        if !self.is_stopping && world.strikes(chances.stop) {
            world.note("a stop");
            self.is_stopping = true;
            for driver in &mut self.drivers {
                driver.stop(world);
            }
        }
        for driver in &mut self.drivers {
            driver.suffer(world);
        }
    }

    fn drop_finished(&mut self) {
        self.is_drained |= self.drivers.iter().any(Driver::has_drained_wal);
        self.drivers.retain(|driver| !driver.has_finished());
    }
}

fn simulate(seed: u64, policy: Policy, to_stream: bool, is_traced: bool) -> World {
    // The jitter of the machine's pauses comes from this generator.
    fastrand::seed(seed);
    let mut random = fastrand::Rng::with_seed(seed);
    let plan = Plan::new(&mut random, policy, to_stream);
    let mut world = World {
        now: plan.start,
        random,
        database: Database::default(),
        checker: Checker::new(&plan),
        plan,
        last_publishing_id: 0,
        seen: BTreeSet::new(),
        is_traced,
    };
    world.trace(format_args!("{}", world.plan));
    let mut relay = Relay::default();
    for _ in 0..MAX_STEPS {
        relay.start_drivers(&mut world);
        if relay.drivers.is_empty() {
            world.checker.check_end(&world.plan);
            return world;
        }
        // One that has nothing to read finishes as it starts.
        if !relay.drivers.iter().any(Driver::has_finished) {
            relay.step(&mut world);
        }
        relay.drop_finished();
        relay.suffer(&mut world);
        relay.drop_finished();
        assert!(world.now < world.plan.calm_at + TIME_TO_FINISH, "it never finishes, though the faults are over");
    }
    panic!("it never finishes: it goes round in circles");
}

/// `also` names what must happen under these rules, beside what must happen under any.
fn simulate_many(policy: Policy, to_stream: bool, also: &[&str]) {
    let schedules = env::var("OUTBOX_SCHEDULES").map_or(SCHEDULES, |count| count.parse().unwrap());
    let mut seen = BTreeSet::new();
    for seed in 0..schedules {
        let Ok(world) = panic::catch_unwind(|| simulate(seed, policy, to_stream, false)) else {
            println!("seed {seed}, step by step:");
            simulate(seed, policy, to_stream, true);
            panic!("seed {seed} failed once, and not when it was run again");
        };
        seen.extend(world.seen);
    }
    let always = [
        "a kill",
        "a clean stop",
        "a stop that gave up",
        "a source that ends inside a transaction",
        "a lost link",
        "a missed deadline for confirms",
        "an alarm",
        "an unsendable message",
        "a frozen store",
        "a write that failed after its commit",
        "a copy of a paused type",
        "a copy behind another",
        "a scheduled copy",
        "a released copy",
        "a retry that is held again",
    ];
    let queues: &[&str] =
        if to_stream { &[] } else { &["a return", "an allowed return", "a nack", "a closed channel"] };
    for what in always.iter().chain(queues).chain(also) {
        assert!(seen.contains(what), "no schedule had {what}");
    }
}

#[test]
fn wait_keeps_its_promises_into_queues() {
    simulate_many(Policy::Wait, false, &["an operator's hold"]);
}

#[test]
fn wait_keeps_its_promises_into_a_stream() {
    simulate_many(Policy::Wait, true, &["an operator's hold"]);
}

#[test]
fn hold_aggregate_keeps_its_promises_into_queues() {
    simulate_many(Policy::HoldAggregate, false, &["a refused copy"]);
}

#[test]
fn hold_aggregate_keeps_its_promises_into_a_stream() {
    simulate_many(Policy::HoldAggregate, true, &["a refused copy"]);
}

#[test]
fn hold_message_keeps_its_promises_into_queues() {
    simulate_many(Policy::HoldMessage, false, &["a refused copy"]);
}

#[test]
fn hold_message_keeps_its_promises_into_a_stream() {
    simulate_many(Policy::HoldMessage, true, &["a refused copy"]);
}

#[test]
fn a_seed_always_gives_the_same_schedule() {
    for seed in 0..20 {
        let [first, second] = [(); 2].map(|()| simulate(seed, Policy::Wait, false, false));
        assert_eq!(first.now - first.plan.start, second.now - second.plan.start);
        assert_eq!(first.random, second.random);
    }
}
