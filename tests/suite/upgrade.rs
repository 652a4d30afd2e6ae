//! Carrying on from what the real release 0.1.0 left in the database.

mod postgres_major;

use std::{process::Command, sync::LazyLock};

use crate::{
    streams::Streamed,
    support::{
        process::{self, project},
        proxy::Mode,
        *,
    },
};

static FIRST_RELEASE: LazyLock<String> = LazyLock::new(|| {
    let build = |_| process::run(&mut Command::new(project("scripts/first-release"))).trim().into();
    std::env::var("OUTBOX_FIRST_RELEASE").unwrap_or_else(build)
});

/// Release 0.1.0, with the scene's connections.
struct Old<'a>(&'a Scene);

impl Old<'_> {
    fn spawn(&self, arguments: &[&str]) -> Relay {
        let current = self.0.command(arguments);
        let variables = current.get_envs().filter_map(|(name, value)| Some((name, value?)));
        Relay::spawn(Command::new(&*FIRST_RELEASE).env_clear().envs(variables).args(arguments), 0)
    }

    #[track_caller]
    fn relay(&self, flags: &[&str]) -> Relay {
        let relay = self.spawn(flags);
        relay.wait_for_log("relaying");
        relay
    }

    #[track_caller]
    fn run(&self, arguments: &[&str]) -> String {
        self.spawn(arguments).succeeds()
    }

    /// Runs the relay until it would prune whatever was written so far.
    #[track_caller]
    fn prove(&self, slot: &str, flags: &[&str]) {
        let next = self.0.pg.value("SELECT pg_snapshot_xmax(pg_current_snapshot())");
        let is_proven =
            format!("(SELECT (horizon->'below')::bigint >= {next} FROM outbox_cdc.slots WHERE slot = '{slot}')");
        wait_for("release 0.1.0 to prove its deliveries", || {
            self.run(&[flags, &["--slot", slot, "--exit-when-drained"]].concat());
            self.0.pg.holds(&is_proven)
        });
    }
}

/// Asserts that `verify` passes, and finds rows in these states and no others.
#[track_caller]
fn assert_states(scene: &Scene, flags: &[&str], expected: &[(&str, u64)]) {
    let report = scene.json(&[&["verify"], flags].concat());
    let counts = report["counts"].as_object().unwrap().iter();
    let mut found: Vec<_> = counts.map(|(state, count)| (state.as_str(), count.as_u64().unwrap())).collect();
    found.retain(|(_, count)| *count > 0);
    found.sort();
    assert_eq!(found, expected);
}

fn schema_version(scene: &Scene) -> String {
    scene.pg.value("SELECT version FROM outbox_cdc.version")
}

fn reset_and_drain(scene: &Scene) {
    scene.run(&["slot", "reset", "--yes"]);
    scene.drain(&[]);
}

#[test]
fn a_backlog_is_delivered_and_what_was_proven_stays_prunable_under_the_same_grants() {
    let mut scene = Scene::new();
    scene.pg.run(&Old(&scene).run(&["init", "--sql"]));
    scene.pg.run("GRANT DELETE ON outbox_messages TO outbox_relay");
    scene.database_url = scene.pg.url().replace("postgres@", "outbox_relay@");
    let old = Old(&scene);
    scene.insert(1..=10);
    old.run(&["init"]);
    scene.insert_singly(11..=20);
    old.prove("orders_outbox", &[]);
    scene.expect_once(1..=20);
    scene.insert_singly(21..=30);

    assert_eq!(scene.status()["pending_messages"], 10);
    scene.run(&["doctor"]);
    assert_eq!(schema_version(&scene), "1", "looking changes nothing");
    assert_states(&scene, &[], &[("delivered", 20), ("pending", 10)]);
    assert_eq!(scene.prune(&["--include-unproven"]), (21..=30).collect::<Vec<_>>());
    scene.drain(&[]);
    scene.expect_once(21..=30);
    assert_states(&scene, &[], &[("delivered", 10)]);
    assert!(scene.prune(&[]).is_empty());
    old.spawn(&[]).fails(&["upgrade outbox-cdc"]);
}

#[test]
fn a_half_done_backfill_goes_on_and_the_history_that_it_left_out_is_never_sent() {
    let scene = Scene::new();
    scene.insert_with(21_001..=21_010, &[("status", "'published'"), ("published_at", "now()")]);
    scene.insert_with(21_011..=21_011, &[("status", "'failed'")]);
    // Release 0.1.0 listed 10,000 ids to a row, so this stops within the second.
    scene.insert(1..=10_499);
    scene.insert_unroutable(10_500..=10_600);
    let relay = Old(&scene).spawn(&[]);
    relay.wait_for_log("refused");
    scene.pg.wait_until("(SELECT phase->'backfill'->>'done' = '10499' FROM outbox_cdc.slots)");
    relay.kill();
    scene.insert(10_601..=10_610);
    scene.bind_the_rest();

    scene.drain(&[]);
    scene.expect_once(1..=10_610);
    assert_states(&scene, &[], &[("delivered", 10_610), ("marked_sent", 10), ("skipped", 1)]);
    reset_and_drain(&scene);
    assert!(scene.arrived().is_empty());
    assert_eq!(scene.prune(&[]), [21_011]);
}

#[test]
fn held_messages_keep_their_state_their_order_and_their_rows() {
    let scene = Scene::new();
    let (old, policy) = (Old(&scene), ["--on-failure", "hold-aggregate", "--max-attempts", "1"]);
    old.run(&["init"]);
    scene.insert_with(1..=2, &[("event_type", r#"'other.caf\"é'"#)]);
    old.prove("orders_outbox", &policy);
    // 17 and 33 are of the aggregate of 1.
    for number in [3, 17, 33] {
        scene.insert(number..=number);
    }
    old.prove("orders_outbox", &policy);
    old.run(&["held", "discard", &id(2), "--yes"]);
    scene.expect_once([3]);
    scene.insert(49..=49);

    scene.drain(&policy);
    assert!(scene.arrived().is_empty(), "a new message waits behind those that release 0.1.0 held");
    assert_states(&scene, &[], &[("delivered", 1), ("discarded", 1), ("held", 4)]);
    assert_eq!(scene.prune(&[]), [1, 17, 33, 49]);
    scene.bind_the_rest();
    scene.run(&["held", "retry", "--event-type", r#"other.caf\"é"#, "--yes"]);
    let _relay = scene.relay(&policy);
    scene.expect_once([1, 17, 33, 49]);
    scene.pg.wait_until("NOT EXISTS (SELECT FROM outbox_cdc.held_messages WHERE closed_at IS NULL)");
    assert_states(&scene, &[], &[("delivered", 4)]);
}

#[test]
fn a_held_message_that_is_read_again_after_the_upgrade_is_not_held_twice() {
    let mut scene = Scene::new();
    let policy = ["--on-failure", "hold-message", "--max-attempts", "1"];
    Old(&scene).run(&["init"]);
    let saved_slot = scene.saved_slot();
    scene.insert_unroutable(1..=1);
    Old(&scene).prove("orders_outbox", &policy);
    scene.crash_back_to(&saved_slot);
    scene.drain(&policy);
    assert_eq!(scene.pg.column("SELECT id FROM outbox_cdc.held_messages"), [id(1)]);
}

#[test]
fn a_stream_producer_carries_on_and_repeats_nothing() {
    let streamed = Streamed::on(Rabbit::shared());
    let (scene, flags) = (&streamed.scene, streamed.flags(&[]));
    let relay = Old(scene).relay(&flags);
    scene.insert_singly(1..=10);
    scene.wait_until_confirmed();
    // The stream stores these, and the relay dies before it hears so.
    streamed.proxy.set(Mode::Deaf);
    scene.insert_singly(11..=20);
    wait_for("the broker to store them", || streamed.stored().contains(&20));
    relay.kill();
    streamed.proxy.cut();
    streamed.proxy.set(Mode::Open);
    let producer = scene.pg.value("SELECT producer FROM outbox_cdc.slots");

    scene.insert_singly(21..=30);
    scene.drain(&flags);
    assert_eq!(streamed.stored(), (1..=30).collect::<Vec<_>>());
    assert_eq!(scene.pg.value("SELECT producer FROM outbox_cdc.slots"), producer);
}

#[test]
fn a_new_standby_takes_over_from_an_old_relay_and_no_old_one_takes_it_back() {
    let streamed = Streamed::on(Rabbit::shared());
    let (scene, flags) = (&streamed.scene, streamed.flags(&[]));
    let active = Old(scene).relay(&flags);
    let standby = scene.spawn(&flags);
    standby.wait_for_log("standing by");
    scene.spawn(&["verify"]).fails(&["0.1.0", "upgrade its relay first"]);
    assert_eq!(scene.status()["active"], true);
    scene.insert_singly(1..=50);
    active.stop();
    scene.insert_singly(51..=100);
    standby.wait_for_log("relaying");

    let late = Old(scene).spawn(&flags);
    scene.wait_until_confirmed();
    standby.stop();
    late.fails(&["upgrade outbox-cdc"]);
    scene.insert(101..=110);
    scene.drain(&flags);
    assert_eq!(streamed.stored(), (1..=110).collect::<Vec<_>>());
}

#[test]
fn another_slots_old_relay_goes_on_in_the_same_schema_and_neither_prunes_the_others_rows() {
    let scene = Scene::new();
    let (old, audit_queue) = (Old(&scene), scene.another_queue("audit", None));
    let audit = ["--slot", "audit", "--routing-key", "audit"];
    old.run(&["init"]);
    old.run(&[&["init"], &audit[..]].concat());
    let other = old.relay(&[&audit[..], &["--retention", "1s"]].concat());
    scene.insert(1..=10);
    scene.drain(&[]);
    scene.expect_once(1..=10);
    assert_eq!(schema_version(&scene), "1");
    assert_mentions(&scene.run(&["prune", "--older-than", "0s", "--yes"]), &["audit", "0.1.0"]);
    scene.insert(11..=20);
    wait_for("the old relay", || audit_queue.depth() == 20);
    other.wait_for_log("has been upgraded");
    other.stop();

    old.spawn(&[]).fails(&["has been upgraded"]);
    old.prove("audit", &audit[2..]);
    scene.insert(21..=30);
    scene.drain(&audit);
    assert_eq!((audit_queue.depth(), schema_version(&scene).as_str()), (30, "2"));
    assert_eq!(scene.prune(&[]), (11..=30).collect::<Vec<_>>());
    scene.drain(&[]);
    scene.expect_once(11..=30);
}

#[test]
fn rows_that_were_in_doubt_are_spared_and_a_reset_sends_them() {
    // Release 0.1.0 listed up to 10,000 of them by id, and kept a range for more.
    for last in [5, 10_005] {
        let scene = Scene::new();
        scene.insert_old(1..=last);
        scene.insert_with(30_001..=30_002, &[("status", "'published'"), ("published_at", "now()")]);
        Old(&scene).run(&["init", "--start-from", "now"]);
        scene.insert(20_001..=20_005);
        Old(&scene).prove("orders_outbox", &[]);
        scene.expect_once(20_001..=20_005);
        assert_states(&scene, &[], &[("delivered", 5), ("marked_sent", 2), ("skipped", last)]);
        assert_eq!(scene.prune(&[]), (1..=last).collect::<Vec<_>>());
        assert_eq!(scene.json(&["slot", "reset", "--yes"])["backfill_rows"], last);
    }
}

#[test]
fn a_lone_published_at_counts_in_an_upgrade_only_if_it_is_named() {
    for (flags, state) in [(&[][..], "skipped"), (&["--sent-when", "published_at"], "marked_sent")] {
        let scene = Scene::new();
        scene.pg.run("ALTER TABLE outbox_messages DROP status");
        scene.insert_with(1..=2, &[("published_at", "now()")]);
        Old(&scene).run(&["init", "--start-from", "now"]);
        scene.insert(3..=3);
        Old(&scene).prove("orders_outbox", &[]);
        scene.drain(flags);
        assert_states(&scene, &[], &[("delivered", 1), (state, 2)]);
    }
}

#[test]
fn a_partition_that_was_attached_since_the_last_run_is_not_taken_for_delivered() {
    let scene = Scene::new();
    scene.pg.run("CREATE TABLE history (LIKE outbox_messages INCLUDING DEFAULTS)");
    scene.pg.run(&insert_with(1..=5, &[("created_at", "'2020-06-01'")]).replace("outbox_messages", "history"));
    scene.pg.run(PARTITIONED);
    Old(&scene).run(&["init"]);
    scene.insert(6..=10);
    Old(&scene).prove("orders_outbox", &[]);
    scene.expect_once(6..=10);
    scene
        .pg
        .run("ALTER TABLE outbox_messages ATTACH PARTITION history FOR VALUES FROM ('2020-01-01') TO ('2021-01-01')");
    scene.drain(&[]);
    assert_states(&scene, &[], &[("delivered", 5), ("skipped", 5)]);
    reset_and_drain(&scene);
    scene.expect_once(1..=5);
}

#[test]
fn rows_that_the_old_relay_dropped_under_a_parents_name_are_not_taken_for_delivered() {
    let scene = Scene::new();
    let relay = Old(&scene).relay(&[]);
    scene.pg.run(
        "CREATE TABLE parent (LIKE outbox_messages) PARTITION BY RANGE (created_at);
         ALTER TABLE parent ATTACH PARTITION outbox_messages DEFAULT;
         ALTER PUBLICATION orders_outbox ADD TABLE parent",
    );
    scene.insert(1..=5);
    let next = scene.pg.value("SELECT pg_snapshot_xmax(pg_current_snapshot())");
    scene.pg.wait_until(&format!("(SELECT (horizon->'below')::bigint >= {next} FROM outbox_cdc.slots)"));
    relay.stop();
    assert!(scene.arrived().is_empty());
    assert_eq!(scene.prune(&[]), [1, 2, 3, 4, 5]);
    reset_and_drain(&scene);
    scene.expect_once(1..=5);
}

const SHARDS: [[&str; 4]; 2] = [["--slot", "even", "--shard", "0/2"], ["--slot", "odd", "--shard", "1/2"]];

#[test]
#[cfg_attr(feature = "before-postgres-15", ignore = "needs Postgres 15")]
fn shards_are_upgraded_one_at_a_time() {
    let scene = Scene::new();
    let (old, [even, odd]) = (Old(&scene), SHARDS);
    scene.insert(1..=32);
    old.prove("even", &even[2..]);
    old.prove("odd", &odd[2..]);
    scene.insert(33..=64);
    let still_old = old.relay(&odd);
    scene.drain(&even);
    scene.insert(65..=96);
    scene.drain(&even);
    assert_eq!(scene.expect_in(Order::Aggregate, 1..=96), 0);
    still_old.stop();
    old.prove("odd", &odd[2..]);

    scene.insert(97..=128);
    scene.drain(&odd);
    scene.drain(&even);
    assert_eq!(scene.expect_in(Order::Aggregate, 97..=128), 0);
    scene.run(&["doctor", "--slot", "even"]);
    assert!(scene.prune(&even[..2]).is_empty());
}

#[test]
#[cfg_attr(feature = "before-postgres-15", ignore = "needs Postgres 15")]
fn what_was_proven_of_one_shard_says_nothing_of_another() {
    let scene = Scene::new();
    scene.insert(1..=32);
    Old(&scene).prove("even", &SHARDS[0][2..]);
    scene.run(&["slot", "reset", "--yes", "--slot", "even", "--shard", "1/2"]);
    scene.drain(&["--slot", "even"]);
    assert_eq!(scene.expect_in(Order::Aggregate, 1..=32), 0);
}
