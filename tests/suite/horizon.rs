//! Each way in which a row could be taken for delivered when it is not. Pruning is the probe.

use crate::support::*;

#[test]
fn rows_from_before_an_adopted_slot_or_start_from_now_are_not_proven() {
    // A few are remembered by id, and many as a range.
    for (is_adopted, count) in [(true, 5), (false, 5), (true, 10_005)] {
        let scene = Scene::new();
        scene.insert_old(1..=count);
        if is_adopted {
            scene.create_slot_by_hand();
        }
        scene.drain(&["--start-from", "now"]);
        // An update gives a row a new transaction id, inside the proven range.
        scene.pg.run(&format!("UPDATE outbox_messages SET attempt_count = 1 WHERE outbox_id = '{}'", id(1)));
        scene.insert(20_001..=20_002);
        scene.drain(&[]);
        scene.expect_once(20_001..=20_002);
        assert_eq!(scene.prune(&[]), (1..=count).collect::<Vec<_>>());
        assert_eq!(scene.prune(&["--include-unproven"]), [0; 0]);
    }
}

#[test]
fn the_backlog_of_an_adopted_slot_is_proven_as_it_is_delivered() {
    let scene = Scene::new();
    scene.insert(1..=1);
    scene.create_slot_by_hand();
    scene.insert(2..=5);
    scene.drain(&[]);
    assert_eq!(scene.prune(&[]), [1]);
}

#[test]
fn rows_skipped_by_advance_are_not_proven_and_the_skip_outlasts_a_crash() {
    for count in [3, 10_005] {
        let mut scene = Scene::new();
        scene.insert_old(1..=1);
        scene.drain(&[]);
        scene.insert(101..=100 + count);
        let (to, saved_slot) = (scene.wal_end(), scene.saved_slot());
        scene.run(&["slot", "advance", "--to", &to, "--yes"]);
        scene.crash_back_to(&saved_slot);
        assert!(scene.pg.holds(&format!("{CONFIRMED} < '{to}'")), "the crash should move the slot back");
        scene.insert(20_001..=20_001);
        assert_eq!(scene.status()["pending_messages"], 1);
        scene.drain(&[]);
        scene.expect_once([1, 20_001]);
        assert_eq!(scene.prune(&[]), (101..=100 + count).collect::<Vec<_>>());
    }
}

#[test]
fn a_skipped_commit_that_still_waits_for_a_synchronous_standby_is_not_proven() {
    let scene = Scene::new();
    scene.drain(&[]);
    let commit = scene.commit_without_standby(1..=1);
    let advance = scene.spawn(&["slot", "advance", "--to", &scene.wal_end(), "--yes"]);
    advance.wait_for_log("waits for a synchronous standby");
    scene.pg.set("synchronous_standby_names", "");
    commit.join().unwrap();
    advance.succeeds();
    scene.insert(2..=2);
    scene.drain(&[]);
    scene.expect_once(2..=2);
    assert_eq!(scene.prune(&[]), [1]);
}

#[test]
fn rows_of_a_partition_attached_with_its_data_are_not_proven() {
    let scene = Scene::new();
    scene.pg.run(PARTITIONED);
    scene.drain(&[]);
    let load = |table: &str, number, year| {
        insert_with(number..=number, &[("created_at", &format!("'{year}-06-01'"))]).replace("outbox_messages", table)
    };
    let attach = |table: &str, year: u32| {
        format!(
            "ALTER TABLE outbox_messages ATTACH PARTITION {table} FOR VALUES FROM ('{year}-01-01') TO ('{}-01-01')",
            year + 1
        )
    };
    scene.pg.run(&format!("CREATE TABLE loaded (LIKE plain INCLUDING DEFAULTS); {}", load("loaded", 1, 2018)));
    scene.drain(&[]);
    scene.pg.run(&format!("ALTER TABLE loaded RENAME TO renamed; {}", attach("renamed", 2018)));
    scene.pg.run(&format!(
        "BEGIN; CREATE TABLE at_once (LIKE plain INCLUDING DEFAULTS); {}; {}; SAVEPOINT s; {}; RELEASE s; {}; COMMIT",
        load("at_once", 2, 2019),
        load("at_once", 4, 2019),
        load("at_once", 5, 2019),
        attach("at_once", 2019)
    ));
    scene.pg.run(&format!("UPDATE outbox_messages SET attempt_count = 1 WHERE outbox_id = '{}'", id(4)));
    scene.pg.run(&format!(
        "CREATE TABLE branch (LIKE plain INCLUDING DEFAULTS) PARTITION BY LIST (aggregate_type);
         CREATE TABLE twig PARTITION OF branch DEFAULT; {}; {}",
        load("branch", 6, 2017),
        attach("branch", 2017)
    ));
    scene.pg.run("CREATE TABLE honest PARTITION OF outbox_messages FOR VALUES FROM ('2020-01-01') TO ('2021-01-01')");
    scene.insert_old(3..=3);
    assert_eq!(scene.prune(&[]), [1, 2, 3, 4, 5, 6]);
    let log = scene.relay(&[]).stop();
    assert!(["renamed", "at_once", "twig"].iter().all(|name| log.contains(name)) && !log.contains("honest"), "{log}");
    scene.drain(&[]);
    assert_eq!(scene.prune(&[]), [1, 2, 4, 5, 6]);
    scene.run(&["slot", "reset", "--yes"]);
    scene.drain(&[]);
    scene.expect_once([3, 6, 1, 2, 5, 4]);
    assert_eq!(scene.prune(&[]), [0; 0]);
}

#[test]
fn the_horizon_freezes_when_the_table_leaves_the_publication_between_two_checks() {
    let scene = Scene::new();
    let mut relay = scene.relay(&[]);
    scene.insert(1..=1);
    scene.wait_until_confirmed();
    scene.pg.run(&format!(
        "ALTER PUBLICATION orders_outbox DROP TABLE outbox_messages; {};
                           ALTER PUBLICATION orders_outbox ADD TABLE outbox_messages",
        insert(2..=2)
    ));
    let passed = format!("{CONFIRMED} >= '{}'", scene.wal_end());
    wait_for("the relay to pass the row, or to notice first", || scene.pg.holds(&passed) || !relay.is_running());
    // A stop stores a last horizon, unless it notices.
    if relay.is_running() {
        relay.signal(process::Signal::TERM);
    }
    relay.fails(&LOST);
    assert_eq!(scene.prune(&["--include-unproven"]), [2]);
}

#[test]
fn a_transaction_id_that_is_reused_after_a_crash_is_not_proven() {
    let mut scene =
        Scene::on(Postgres::start(&["wal_writer_delay=10s", "autovacuum=off"]), Rabbit::shared(), "classic");
    let relay = scene.relay(&[]);
    scene.insert(1..=1);
    scene.wait_until_confirmed();
    // With the WAL writer stopped, these ids are spent in memory only, and the relay samples past them.
    let writer: u32 =
        scene.pg.value("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'").parse().unwrap();
    process::signal(writer, process::Signal::STOP);
    scene.pg.run("DO $$ BEGIN FOR i IN 1..100 LOOP PERFORM pg_current_xact_id(); ROLLBACK; END LOOP; END $$");
    let (spent, now) =
        (scene.pg.value("SELECT pg_snapshot_xmax(pg_current_snapshot())"), scene.pg.value("SELECT clock_timestamp()"));
    scene.pg.wait_until(&format!(
        "EXISTS (SELECT FROM pg_stat_activity WHERE query LIKE '%FROM pg_current_snapshot() s'
                 AND query_start > '{now}')"
    ));
    relay.signal(process::Signal::STOP);
    process::signal(writer, process::Signal::KILL);
    scene.pg.restart("immediate");

    // The cursor will pass the old sample's position, and stop before this row.
    scene.pg.run("CREATE TABLE filler AS SELECT generate_series(1, 10000)");
    scene.insert_unroutable(2..=2);
    assert!(
        scene.pg.holds(&format!("(SELECT max(xmin::text::bigint) < {spent} FROM outbox_messages)")),
        "the id should be reused"
    );
    relay.signal(process::Signal::CONT);
    relay.wait_for_metric("messages_retried_total", |count| count >= 2.0);
    relay.stop();
    assert_eq!(scene.prune(&["--include-unproven"]), [2]);
}

#[test]
fn the_horizon_is_void_on_another_cluster() {
    let mut scene = Scene::new();
    scene.insert(1..=3);
    scene.drain(&[]);
    scene.expect_once(1..=3);
    let (dump, other) = (process::scratch().join("dump"), Postgres::fresh());
    process::run(std::process::Command::new("pg_dump").args(["-Fc", "-d", &scene.pg.url(), "-f"]).arg(&dump));
    process::run(std::process::Command::new("pg_restore").args(["-d", &other.url()]).arg(&dump));
    (scene.database_url, scene.pg) = (other.url(), other);
    scene.pg.run(
        "UPDATE outbox_cdc.slots SET horizon = jsonb_set(horizon, '{below}', '1000000'),
                  identity = jsonb_set(identity, '{table_oid}', to_jsonb('outbox_messages'::regclass::oid::bigint))",
    );
    assert_eq!(scene.prune(&["--include-unproven"]), [1, 2, 3]);
    scene.pg.run("SELECT pg_create_logical_replication_slot('orders_outbox', 'pgoutput')");
    scene.spawn(&[]).fails(&["cluster", LOST[0]]);
    scene.run(&["slot", "reset", "--yes"]);
    scene.drain(&[]);
    scene.expect_once(1..=3);
}

#[test]
fn the_horizon_holds_across_transaction_id_wraparound() {
    let mut scene = Scene::new();
    // Postgres allows no jump of half the id space, so the counter gets to the edge in three.
    for next in [0x5000_0000_u32, 0xA000_0000, 0xFFFF_FF00] {
        scene.pg.stop("fast");
        let data = scene.pg.dir.join("data");
        let unprivileged = || std::process::Command::new(process::project("scripts/unprivileged"));
        process::run(unprivileged().args(["pg_resetwal", "-x", &next.to_string(), "-u", &next.to_string()]).arg(&data));
        process::run(
            unprivileged().args(["truncate", "-s", "262144"]).arg(data.join(format!("pg_xact/{:04X}", next >> 20))),
        );
        scene.pg.resume();
        scene.pg.run("VACUUM FREEZE");
    }
    scene.insert(1..=1);
    scene.drain(&[]);
    scene.pg.run("DO $$ BEGIN FOR i IN 1..400 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$");
    scene.insert(2..=2);
    assert!(
        scene
            .pg
            .holds(&format!("(SELECT xmin::text::bigint < 1000 FROM outbox_messages WHERE outbox_id = '{}')", id(2)))
    );
    assert_eq!(scene.json(&["prune", "--older-than", "0s", "--dry-run"])["rows"], 1);
    scene.drain(&[]);
    scene.insert(3..=3);
    assert_eq!(scene.prune(&[]), [3]);
}

#[test]
fn an_idle_database_gets_no_steady_writes() {
    let scene = Scene::on(Postgres::start(&["autovacuum=off"]), Rabbit::shared(), "classic");
    scene.run(&["init", "--slot", "second"]);
    scene.run(&["init"]);
    let _relays = [scene.relay(&[]), scene.relay(&["--slot", "second"])];
    scene.insert(1..=10);
    let next_transaction = || scene.pg.value("SELECT pg_snapshot_xmax(pg_current_snapshot())");
    // Two status updates are further apart than the horizon's period.
    wait_for("the writes to end", || {
        let before = next_transaction();
        (0..2).for_each(|_| scene.wait_for_feedback());
        before == next_transaction()
    });
    assert_eq!(scene.prune(&[]), [0; 0]);
}

#[test]
fn rows_written_while_a_partition_was_unlogged_are_not_proven() {
    let scene = Scene::new();
    scene.pg.run(PARTITIONED);
    scene.pg.run("CREATE TABLE old_rows PARTITION OF outbox_messages DEFAULT");
    scene.drain(&[]);
    scene.pg.run("ALTER TABLE old_rows SET UNLOGGED");
    scene.insert_old(1..=1);
    scene.pg.run("ALTER TABLE old_rows SET LOGGED");
    scene.pg.run("UPDATE outbox_messages SET attempt_count = 1");
    scene.insert_old(2..=2);
    assert_mentions(&scene.relay(&[]).stop(), &["old_rows", LOST[0]]);
    scene.drain(&[]);
    assert_eq!(scene.prune(&[]), [1]);
}

#[test]
fn rows_written_while_the_table_was_unlogged_are_not_proven_and_other_rewrites_cost_nothing() {
    // Postgres lets a table become unlogged unless a publication names it.
    for (tables, unlogged, left) in [("ALL TABLES", true, &[2][..]), ("TABLE outbox_messages", false, &[])] {
        let scene = Scene::new();
        scene.pg.run(&format!("CREATE PUBLICATION orders_outbox FOR {tables}"));
        scene.insert(1..=1);
        scene.drain(&[]);
        if unlogged {
            assert_eq!(scene.prune(&[]), [0; 0]);
            scene.pg.run("ALTER TABLE outbox_messages SET UNLOGGED");
            scene.insert(2..=2);
            scene.pg.run("ALTER TABLE outbox_messages SET LOGGED");
        } else {
            scene.pg.run("ALTER TABLE outbox_messages ALTER attempt_count TYPE bigint");
        }
        assert_eq!(scene.relay(&[]).stop().contains("rewritten"), unlogged);
        scene.drain(&[]);
        assert_eq!(scene.prune(&[]), left);
    }
}

#[test]
fn a_row_that_the_backfill_left_out_as_failed_is_not_proven_when_its_status_changes() {
    let scene = Scene::new();
    scene.insert_with(1..=1, &[("status", "'failed'")]);
    scene.drain(&[]);
    scene.pg.run("UPDATE outbox_messages SET status = 'pending'");
    scene.drain(&[]);
    assert_eq!(scene.prune(&[]), [1]);
}

#[test]
fn rows_skipped_while_a_backfill_is_owed_are_not_proven_by_it() {
    let scene = Scene::new();
    scene.insert(1..=1);
    scene.run(&["init"]);
    scene.insert(2..=2);
    scene.run(&["slot", "advance", "--yes", "--to", &scene.wal_end()]);
    scene.drain(&[]);
    assert_eq!(scene.prune(&[]), [2]);
}

#[test]
fn the_mark_of_another_slots_relay_does_not_hide_a_row_from_a_reset() {
    let scene = Scene::new();
    scene.drain(&[]);
    scene.run(&["init", "--slot", "marker"]);
    scene.drop_slot_by_hand();
    scene.insert(1..=2);
    scene.drain(&["--slot", "marker", "--mark-published"]);
    scene.expect_once(1..=2);
    scene.run(&["slot", "reset", "--yes"]);
    assert!(scene.status()["oldest_pending_seconds"].as_f64() > Some(0.0));
    scene.drain(&[]);
    scene.expect_once(1..=2);
}
