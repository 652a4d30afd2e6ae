//! Writers, migrations, kills and pruning in a random order. A ledger of the committed rows is the oracle.
//!
//! `MIGRATIONS_SEED` replaces the fixed seeds. A seed fixes the steps, and not how the writers fall between them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, RwLock,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    thread,
    time::Duration,
};

use ::postgres::{Client, error::SqlState};
use fastrand::Rng;

use crate::{support::*, verify::verify};

const ROUNDS: usize = 3;
/// A row is `removed` when a migration, and not pruning, has taken it out of the table.
const LEDGER: &str = "CREATE TABLE ledger (n bigint PRIMARY KEY, removed boolean DEFAULT false)";
const NUMBER: &str = "right(outbox_id::text, 12)::bigint";
const ALTER: &str = "ALTER PUBLICATION orders_outbox";

#[derive(Clone, Copy, Debug)]
enum Step {
    Kill,
    Prune,
    Rename,
    Truncate,
    ChangeOwner,
    PublishNoInserts,
    LeavePublication,
    Swap,
    Unlog,
    Inherit,
    AttachToParent,
    AttachLoaded,
    Detach,
}

#[derive(Default)]
struct Writers {
    last_number: AtomicU64,
    /// Each write holds it for reading.
    pause: RwLock<()>,
    is_done: AtomicBool,
}

impl Writers {
    fn insert_into(&self, table: &str, count: u64, values: &[(&str, &str)]) -> String {
        let first = self.last_number.fetch_add(count, Ordering::Relaxed) + 1;
        let last = first + count - 1;
        let rows = insert_with(first..=last, values).replace("outbox_messages", table);
        format!("{rows}; INSERT INTO ledger SELECT generate_series({first}, {last})")
    }

    fn write(&self, mut client: Client, mut random: Rng) {
        while !self.is_done.load(Ordering::Relaxed) {
            thread::sleep(Duration::from_millis(random.u64(20..120)));
            let _writing = self.pause.read();
            let rows = self.insert_into("outbox_messages", random.u64(1..4), &[]);
            // It fails while the table has another name.
            client.batch_execute(&format!("{rows}; SELECT pg_sleep({})", random.f32() / 50.0)).ok();
        }
    }
}

struct Run {
    scene: Scene,
    random: Rng,
    writers: Arc<Writers>,
    relay: Option<Relay>,
    is_partitioned: bool,
    /// Makes names and partition bounds unique.
    serial: u32,
    /// Counts the relays. Each puts its number into a header.
    relays: u32,
    /// For each relay that was killed, the rows that had no receipt then.
    unsaved: BTreeMap<String, BTreeSet<u64>>,
}

impl Drop for Run {
    fn drop(&mut self) {
        self.writers.is_done.store(true, Ordering::Relaxed);
    }
}

impl Run {
    fn numbers(&self, query: &str) -> BTreeSet<u64> {
        self.scene.pg.column(query).iter().map(|number| number.parse().unwrap()).collect()
    }

    fn arrived(&self) -> BTreeSet<u64> {
        self.scene.arrived().into_iter().collect()
    }

    /// One transaction, which is tried again if it loses a deadlock.
    fn migrate(&self, statements: &str) {
        while let Err(error) = self.scene.pg.connect().batch_execute(statements) {
            assert_eq!(error.code(), Some(&SqlState::T_R_DEADLOCK_DETECTED), "{statements}: {error:?}");
        }
    }

    fn write(&self, table: &str) {
        self.migrate(&self.writers.insert_into(table, 3, &[]));
    }

    fn write_between(&self, before: &str, table: &str, after: &str) {
        self.migrate(before);
        self.write(table);
        self.migrate(after);
    }

    fn remove_rows_of(table: &str) -> String {
        format!("LOCK outbox_messages; UPDATE ledger SET removed = true WHERE n IN (SELECT {NUMBER} FROM {table})")
    }

    fn take(&mut self, step: Step) {
        self.serial += 1;
        let (name, year) = (format!("table_{}", self.serial), 1900 + self.serial);
        let like = format!("CREATE TABLE {name} (LIKE outbox_messages INCLUDING DEFAULTS)");
        let bounds = format!("FOR VALUES FROM ('{year}-01-01') TO ('{year}-12-31')");
        let date = format!("'{year}-06-01'");
        let is_listed = self.scene.pg.holds("'outbox_messages'::regclass IN (SELECT prrelid FROM pg_publication_rel)");
        let (leave, join) = match is_listed {
            true => (format!("{ALTER} DROP TABLE outbox_messages"), format!("{ALTER} ADD TABLE outbox_messages")),
            false => (String::new(), String::new()),
        };
        match step {
            Step::Kill => self.kill(),
            Step::Prune => self.prune(),
            Step::Rename => self.write_between(
                &format!("ALTER TABLE outbox_messages RENAME TO {name}"),
                &name,
                &format!("ALTER TABLE {name} RENAME TO outbox_messages"),
            ),
            Step::Truncate => {
                self.migrate(&format!("{}; TRUNCATE outbox_messages", Self::remove_rows_of("outbox_messages")));
            }
            Step::ChangeOwner => self.migrate(&format!("CREATE ROLE {name} SUPERUSER; {ALTER} OWNER TO {name}")),
            Step::PublishNoInserts => {
                let operations = if self.random.bool() { "insert" } else { "insert, truncate" };
                let restore = format!("{ALTER} SET (publish = '{operations}')");
                self.write_between(&format!("{ALTER} SET (publish = 'truncate')"), "outbox_messages", &restore);
            }
            Step::LeavePublication => self.write_between(&leave, "outbox_messages", &join),
            Step::Swap => {
                let fill = match self.random.bool() {
                    true => format!("INSERT INTO outbox_messages SELECT * FROM {name}"),
                    false => Self::remove_rows_of(&name),
                };
                let join = if self.random.bool() { &join } else { "" };
                self.migrate(&format!(
                    "ALTER TABLE outbox_messages RENAME TO {name};
                     CREATE TABLE outbox_messages (LIKE {name} INCLUDING ALL); {fill}; {join}"
                ));
            }
            Step::Unlog if self.is_partitioned => self.write_between(
                "ALTER TABLE current_rows SET UNLOGGED",
                "outbox_messages",
                "ALTER TABLE current_rows SET LOGGED",
            ),
            Step::Unlog => self.write_between(
                &format!("{leave}; ALTER TABLE outbox_messages SET UNLOGGED"),
                "outbox_messages",
                &format!("ALTER TABLE outbox_messages SET LOGGED; {join}"),
            ),
            Step::Inherit => self.write_between(
                &format!("CREATE TABLE {name} () INHERITS (outbox_messages)"),
                &name,
                &format!("ALTER TABLE {name} NO INHERIT outbox_messages; INSERT INTO outbox_messages SELECT * FROM {name}"),
            ),
            Step::AttachToParent => self.write_between(
                &format!(
                    "{like} PARTITION BY RANGE (created_at); ALTER TABLE {name} ATTACH PARTITION outbox_messages DEFAULT; {}",
                    join.replace("outbox_messages", &name)
                ),
                &name,
                &format!("ALTER TABLE {name} DETACH PARTITION outbox_messages"),
            ),
            Step::AttachLoaded => self.migrate(&format!(
                "{like}; {}; ALTER TABLE outbox_messages ATTACH PARTITION {name} {bounds}",
                self.writers.insert_into(&name, 3, &[("created_at", &date)])
            )),
            Step::Detach => self.migrate(&format!(
                "LOCK outbox_messages; CREATE TABLE {name} PARTITION OF outbox_messages {bounds}; {}; {};
                 ALTER TABLE outbox_messages DETACH PARTITION {name}",
                self.writers.insert_into("outbox_messages", 3, &[("created_at", &date)]),
                Self::remove_rows_of(&name)
            )),
        }
        self.write("outbox_messages");
    }

    fn spawn(&mut self, flags: &[&str]) -> Relay {
        self.relays += 1;
        self.scene.spawn(&[&["--header", &format!("sender=relay {}", self.relays)], flags].concat())
    }

    /// The rows that only a relay has sent which was killed before it could save their receipts.
    fn in_doubt(&self) -> BTreeSet<u64> {
        let (mut unsaved, mut saved) = (BTreeSet::new(), BTreeSet::new());
        for message in self.scene.received() {
            let of_sender = message.headers()["sender"].as_str().and_then(|sender| self.unsaved.get(sender));
            match of_sender.is_some_and(|rows| rows.contains(&message.number())) {
                true => unsaved.insert(message.number()),
                false => saved.insert(message.number()),
            };
        }
        &unsaved - &saved
    }

    fn kill(&mut self) {
        self.relay = None;
        let query =
            "SELECT n FROM ledger EXCEPT SELECT right(unnest(uuids)::text, 12)::bigint FROM outbox_cdc.receipts";
        self.unsaved.insert(format!("relay {}", self.relays), self.numbers(query));
        self.relay = Some(self.spawn(&[]));
    }

    fn prune(&self) {
        self.scene.run(&["prune", "--older-than", "0s", "--yes"]);
        let gone = self
            .numbers(&format!("SELECT n FROM ledger WHERE NOT removed EXCEPT SELECT {NUMBER} FROM outbox_messages"));
        let lost = &gone - &self.arrived();
        assert!(lost.is_empty(), "pruned, and not delivered: {lost:?}");
    }

    /// Returns whether a relay could read the slot to its end.
    fn settle(&mut self) -> bool {
        let mut relay = self.relay.take().unwrap();
        wait_for("the relay to start or to give up", || relay.log().contains("relaying") || !relay.is_running());
        if relay.is_running() {
            relay.signal(process::Signal::TERM);
        }
        let mut outcomes = vec![(relay.exit_code(), relay.log())];
        let mut last = self.spawn(&["--exit-when-drained"]);
        outcomes.push((last.exit_code(), last.log()));
        for (code, log) in &outcomes {
            let has_remedy = [LOST[0], "declarative partitioning"].iter().any(|remedy| log.contains(remedy));
            assert!(*code == Some(0) || (*code == Some(1) && has_remedy), "{code:?}: {log}");
        }
        outcomes[1].0 == Some(0)
    }

    fn check_verify(&self, is_drained: bool) {
        let in_table: BTreeSet<u64> = self.scene.rows().into_iter().collect();
        let flags: Vec<String> = in_table.iter().map(|number| format!("--id={}", id(*number))).collect();
        let (code, report) = verify(&self.scene, &flags.iter().map(String::as_str).collect::<Vec<_>>());
        let called = |state: &str| -> BTreeSet<u64> {
            let rows = report["messages"].as_array().into_iter().flatten().filter(|row| row["state"] == state);
            rows.map(|row| row["id"].as_str().unwrap()[24..].parse().unwrap()).collect()
        };
        let (missed, pending, lacking) = (called("missed"), called("pending"), &in_table - &self.arrived());
        println!("{} rows, of which the broker lacks {}; drained: {is_drained}", in_table.len(), lacking.len());
        assert!(!is_drained || pending.is_empty(), "pending after a drain: {pending:?}");
        let named = &missed | &pending;
        assert_eq!(&lacking - &named, BTreeSet::new(), "the broker lacks rows that verify does not name");
        // A relay that has read the slot to its end has sent again whatever a killed one left unsaved.
        let in_doubt = if is_drained { BTreeSet::new() } else { self.in_doubt() };
        assert_eq!(&(&named - &lacking) - &in_doubt, BTreeSet::new(), "verify names rows that the broker has");
        assert_eq!(code, i32::from(!missed.is_empty()));
    }

    fn check_reset(&mut self) {
        self.scene.run(&["slot", "reset", "--yes"]);
        self.spawn(&["--exit-when-drained"]).succeeds();
        let arrived = self.arrived();
        assert_eq!(&self.numbers("SELECT n FROM ledger WHERE NOT removed") - &arrived, BTreeSet::new(), "lost");
        assert_eq!(&arrived - &self.numbers("SELECT n FROM ledger"), BTreeSet::new(), "invented");
        let report = self.scene.json(&["verify"]);
        assert_eq!(report["counts"]["delivered"], report["rows"]);
    }
}

fn run(seed: u64, is_partitioned: bool, published: &str) {
    use Step::*;
    let seed = std::env::var("MIGRATIONS_SEED").map_or(seed, |seed| seed.parse().unwrap());
    let scene = Scene::new();
    if is_partitioned {
        scene.pg.run(PARTITIONED);
    }
    scene.pg.run(&format!(
        "{LEDGER}; CREATE PUBLICATION orders_outbox FOR {published} WITH (publish = 'insert', publish_via_partition_root)"
    ));
    scene.run(&["init"]);
    let (random, writers) = (Rng::with_seed(seed), Arc::new(Writers::default()));
    let mut run = Run {
        scene,
        random,
        writers: writers.clone(),
        relay: None,
        is_partitioned,
        serial: 0,
        relays: 0,
        unsaved: BTreeMap::new(),
    };
    for _ in 0..2 {
        let (writers, client, random) = (writers.clone(), run.scene.pg.connect(), run.random.fork());
        thread::spawn(move || writers.write(client, random));
    }
    let mut steps =
        vec![Kill, Kill, Prune, Prune, Prune, Rename, Truncate, ChangeOwner, PublishNoInserts, LeavePublication, Unlog];
    match is_partitioned {
        true => steps.extend([AttachLoaded, AttachLoaded, Detach, Detach]),
        false => steps.extend([Swap, Swap, Inherit, AttachToParent]),
    }
    run.random.shuffle(&mut steps);
    for round in steps.chunks(steps.len().div_ceil(ROUNDS)) {
        println!("seed {seed}: {round:?}");
        let relay = run.spawn(&[]);
        relay.wait_for_log("relaying");
        run.relay = Some(relay);
        for step in round {
            run.take(*step);
        }
        let _paused = writers.pause.write();
        let is_drained = run.settle();
        run.check_verify(is_drained);
        run.prune();
        run.check_reset();
    }
}

#[test]
fn random_migrations_of_a_plain_table_lose_no_row() {
    run(1, false, "TABLE outbox_messages");
}

#[test]
fn random_migrations_of_a_partitioned_table_lose_no_row() {
    run(2, true, "TABLE outbox_messages");
}

#[test]
fn random_migrations_under_a_publication_for_all_tables_lose_no_row() {
    run(3, false, "ALL TABLES");
}
