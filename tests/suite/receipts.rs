//! Each way in which a row could be taken for delivered when it is not. Pruning is the probe.

use crate::support::*;

const RECEIPTED_IDS: &str =
    "(SELECT coalesce(sum(coalesce(cardinality(uuids), cardinality(numbers), cardinality(texts))), 0)
                              FROM outbox_cdc.receipts)";

/// Runs a relay until it has looked into every file of the table, and returns its log.
fn look_into_files(scene: &Scene) -> String {
    let relay = scene.relay(&[]);
    scene.pg.wait_until(
        "(SELECT files @> ARRAY(SELECT relfilenode FROM pg_class WHERE relkind = 'r'
                                AND relation IN (oid, pg_partition_root(oid)))
          FROM outbox_cdc.tables)",
    );
    relay.stop()
}

#[test]
fn rows_from_before_an_adopted_slot_or_start_from_now_are_not_proven() {
    // The largest count takes more than one receipt.
    for (is_adopted, count) in [(true, 5), (false, 5), (true, 10_005)] {
        let scene = Scene::new();
        scene.insert_old(1..=count);
        if is_adopted {
            scene.create_slot_by_hand();
        }
        scene.drain(&["--start-from", "now"]);
        // An update makes a row look as new as a delivered one.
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
    scene.pg.run("SET synchronous_commit = local; ALTER ROLE postgres SET synchronous_commit = local");
    let mut advance = scene.spawn(&["slot", "advance", "--to", &scene.wal_end(), "--yes"]);
    wait_for("the command to end, or to wait for the standby too", || {
        !advance.is_running()
            || scene.pg.holds("(SELECT count(*) > 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep')")
    });
    assert_eq!(scene.rows(), [0; 0], "the row should still be invisible");
    scene.pg.set("synchronous_standby_names", "");
    commit.join().unwrap();
    advance.succeeds();
    scene.insert(2..=2);
    scene.drain(&[]);
    scene.expect_once(2..=2);
    assert_eq!(scene.prune(&[]), [1]);
    assert_eq!(scene.json(&["verify"])["counts"]["skipped"], 1);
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
    let log = look_into_files(&scene);
    assert!(["renamed", "at_once", "twig"].iter().all(|name| log.contains(name)) && !log.contains("honest"), "{log}");
    scene.drain(&[]);
    assert_eq!(scene.prune(&[]), [1, 2, 4, 5, 6]);
    scene.run(&["slot", "reset", "--yes"]);
    scene.drain(&[]);
    scene.expect_once([3, 6, 1, 2, 5, 4]);
    assert_eq!(scene.prune(&[]), [0; 0]);
}

#[test]
fn a_row_written_while_the_table_was_briefly_out_of_the_publication_is_not_proven() {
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
    scene.pad_wal();
    wait_for("the relay to pass the row, or to notice first", || scene.pg.holds(&passed) || !relay.is_running());
    // A stop before the next check must not wipe out the traces.
    if relay.is_running() {
        relay.signal(process::Signal::TERM);
    }
    relay.exit_code();
    scene.spawn(&[]).fails(&LOST);
    assert_eq!(scene.prune(&["--include-unproven"]), [2]);
}

#[test]
fn a_transaction_id_that_is_reused_after_a_crash_is_not_proven() {
    let mut scene =
        Scene::on(Postgres::start(&["wal_writer_delay=10s", "autovacuum=off"]), Rabbit::shared(), "classic");
    let relay = scene.relay(&[]);
    scene.insert(1..=1);
    scene.wait_until_confirmed();
    scene.pg.wait_until("(SELECT swept_seq > 0 FROM outbox_cdc.tables)");
    // With the WAL writer stopped, these ids are spent in memory only.
    let writer: u32 =
        scene.pg.value("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'").parse().unwrap();
    process::signal(writer, process::Signal::STOP);
    scene.pg.run("DO $$ BEGIN FOR i IN 1..100 LOOP PERFORM pg_current_xact_id(); ROLLBACK; END LOOP; END $$");
    let spent = scene.pg.value("SELECT pg_snapshot_xmax(pg_current_snapshot())");
    scene.wait_for_feedback();
    relay.signal(process::Signal::STOP);
    process::signal(writer, process::Signal::KILL);
    scene.pg.restart("immediate");

    // The cursor will pass the position at which the ids were spent, and stop before this row.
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
fn on_another_cluster_only_the_rows_with_receipts_are_proven() {
    let mut scene = Scene::new();
    scene.insert(1..=3);
    scene.drain(&[]);
    scene.expect_once(1..=3);
    scene.insert(4..=5);
    let (dump, other) = (process::scratch().join("dump"), Postgres::fresh());
    process::run(std::process::Command::new("pg_dump").args(["-Fc", "-d", &scene.pg.url(), "-f"]).arg(&dump));
    process::run(std::process::Command::new("pg_restore").args(["-d", &other.url()]).arg(&dump));
    (scene.database_url, scene.pg) = (other.url(), other);
    assert_eq!(scene.json(&["prune", "--older-than", "0s", "--include-unproven", "--dry-run"])["rows"], 3);
    scene.pg.run("SELECT pg_create_logical_replication_slot('orders_outbox', 'pgoutput')");
    scene.spawn(&[]).fails(&["cluster", LOST[0]]);
    assert_eq!(scene.prune(&["--include-unproven"]), [4, 5]);
    assert_eq!(scene.json(&["slot", "reset", "--yes"])["kept_slot"], true);
    scene.drain(&[]);
    scene.expect_once(4..=5);
}

#[test]
fn receipts_hold_across_transaction_id_wraparound() {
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
    // Two status updates are further apart than two sweeps of the receipts.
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
    assert_mentions(&look_into_files(&scene), &["old_rows", LOST[0]]);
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
        assert_eq!(look_into_files(&scene).contains("rewritten"), unlogged);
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

#[test]
fn receipts_go_soon_after_their_rows_whoever_deletes_them() {
    let scene = Scene::new();
    let _relay = scene.relay(&[]);
    scene.insert(1..=100);
    // The relay has now seen a table without deletions, whose receipts it does not compare.
    scene.pg.wait_until("(SELECT swept_seq > 0 FROM outbox_cdc.tables)");
    for first in (101..2_101).step_by(100) {
        scene.pg.run(&format!(
            "{}; DELETE FROM outbox_messages WHERE outbox_id > '{}'",
            insert(first..=first + 99),
            id(100)
        ));
    }
    scene.expect_once(1..=2_100);
    scene.wait_until_confirmed();
    scene.pg.wait_until(&format!("{RECEIPTED_IDS} = 100"));
    assert_eq!(scene.json(&["verify"])["counts"]["delivered"], 100);

    scene.pg.run("TRUNCATE outbox_messages");
    scene.pg.wait_until("NOT EXISTS (SELECT FROM outbox_cdc.receipts)");
}

#[test]
fn pruning_takes_the_receipts_of_the_pruned_rows_and_no_others() {
    let scene = Scene::new();
    scene.insert_old(1..=50);
    scene.insert(51..=60);
    scene.drain(&[]);
    scene.run(&["prune", "--older-than", "7d", "--yes"]);
    assert_eq!(scene.pg.value(&format!("SELECT {RECEIPTED_IDS}")), "10");
    assert_eq!(scene.json(&["verify"])["counts"]["delivered"], 10);
}

#[test]
fn an_id_that_is_used_again_does_not_inherit_the_receipt() {
    // Either the creation time or the payload tells the rows apart.
    for (created_at, payload) in [(", created_at timestamptz DEFAULT now()", "{}"), ("", r#"{"again": true}"#)] {
        let scene = Scene::new();
        scene.pg.run(&format!(
            "DROP TABLE outbox_messages;
             CREATE TABLE outbox_messages (id serial PRIMARY KEY, event_type text, payload jsonb {created_at})"
        ));
        let insert = |payload: &str| {
            scene.pg.run(&format!(
                "INSERT INTO outbox_messages (event_type, payload)
                 SELECT 'order.confirmed', '{payload}' FROM generate_series(1, 3)"
            ));
        };
        scene.run(&["init"]);
        insert("{}");
        scene.drain(&[]);
        scene.take(3);
        assert_eq!(scene.json(&["verify"])["counts"]["delivered"], 3);

        scene.drop_slot_by_hand();
        scene.pg.run("TRUNCATE outbox_messages RESTART IDENTITY");
        insert(payload);
        scene.spawn(&["verify"]).fails(&["3 rows missed"]);
        if !created_at.is_empty() {
            assert_eq!(scene.json(&["prune", "--older-than", "0s", "--yes"])["rows"], 0);
        }
        scene.run(&["slot", "reset", "--yes"]);
        scene.drain(&[]);
        assert!(scene.take(3).iter().all(|message| message.text() == payload));
        assert_eq!(scene.json(&["verify"])["counts"]["delivered"], 3);
    }
}

#[test]
fn a_mark_that_another_slots_relay_wrote_without_delivering_settles_nothing() {
    let scene = Scene::new();
    scene.drain(&[]);
    scene.run(&["init", "--slot", "marker", "--allow-unroutable", "other.#"]);
    scene.drop_slot_by_hand();
    scene.insert_unroutable(1..=2);
    scene.drain(&["--slot", "marker", "--mark-published", "--allow-unroutable", "other.#"]);
    assert!(scene.pg.holds("(SELECT bool_and(status = 'published') FROM outbox_messages)"));
    assert_eq!(scene.prune(&[]), [1, 2]);
    assert_eq!(scene.json(&["slot", "reset", "--dry-run"])["backfill_rows"], 2);
}

#[test]
fn receipts_match_their_rows_whatever_the_types_of_id_payload_and_time() {
    let long = "repeat('é', 3000) || n";
    let cases = [
        ("bigint", "-n", "json", format!("json_build_object('a',  {long})"), "timestamptz"),
        ("text", r#"'a "b", {c}\ ' || n"#, "text", long.into(), "timestamp"),
        ("char(8)", "n", "bytea", format!("convert_to({long}, 'UTF8')"), "timestamptz(0)"),
        ("numeric(9, 2)", "n", "jsonb", format!("to_jsonb({long})"), "timestamp(3)"),
        ("bytea", "convert_to('id' || n, 'UTF8')", "varchar", "''".into(), "timestamptz"),
    ];
    for (id_type, id, payload_type, payload, time_type) in cases {
        let scene = Scene::new();
        scene.pg.run(&format!(
            "ALTER DATABASE postgres SET timezone = 'America/St_Johns'; ALTER DATABASE postgres SET datestyle = 'SQL, DMY';
             ALTER DATABASE postgres SET bytea_output = 'escape'; DROP TABLE outbox_messages;
             CREATE TABLE outbox_messages (id {id_type} PRIMARY KEY, event_type text, payload {payload_type},
                                           created_at {time_type})"
        ));
        // The first rows go by the backfill, and the others through the slot.
        for numbers in ["1, 3", "4, 6"] {
            scene.pg.run(&format!(
                "INSERT INTO outbox_messages
                 SELECT {id}, 'order.confirmed', {payload}, now() - n * interval '1 day' FROM generate_series({numbers}) n"
            ));
            scene.drain(if id_type == "bytea" { &["--set", "id={id}"] } else { &[] });
        }
        assert_eq!(scene.json(&["verify"])["counts"]["delivered"], 6, "{id_type}");
        assert_eq!(scene.json(&["prune", "--older-than", "108h", "--yes"])["rows"], 2, "{id_type}");
        assert_eq!(scene.json(&["verify"])["counts"]["delivered"], 4, "{id_type}");
        assert_eq!(scene.pg.value(&format!("SELECT {RECEIPTED_IDS}")), "4", "{id_type}");
    }
}
