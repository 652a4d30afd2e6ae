//! What a migration of the table or its publication, or a hand on the slot, does to rows that are yet to be sent.

use std::time::{Duration, Instant};

use crate::support::*;

const SWAP: &str = "ALTER TABLE outbox_messages RENAME TO outbox_old;
                    CREATE TABLE outbox_messages (LIKE outbox_old INCLUDING ALL)";
const COPY: &str = "INSERT INTO outbox_messages SELECT * FROM outbox_old";

/// A running relay that has delivered the rows 1 to 3.
fn delivering(scene: &Scene) -> Relay {
    let relay = scene.relay(&[]);
    scene.insert(1..=3);
    scene.expect_once(1..=3);
    scene.wait_until_confirmed();
    relay
}

fn reset_and_drain(scene: &Scene) {
    scene.run(&["slot", "reset", "--yes"]);
    scene.drain(&[]);
    scene.run(&["verify"]);
}

#[test]
fn a_swapped_table_stops_the_relay_in_ten_seconds_and_a_reset_sends_no_copied_history() {
    let scene = Scene::new();
    let relay = delivering(&scene);
    scene.pg.run(&format!("{SWAP}; {COPY}"));
    let swapped = Instant::now();
    scene.insert(4..=6);
    relay.fails(&["outbox_messages", LOST[0]]);
    assert!(swapped.elapsed() < Duration::from_secs(10), "noticed after {:?}", swapped.elapsed());
    scene.spawn(&["verify"]).fails(&["3 rows missed"]);
    reset_and_drain(&scene);
    scene.expect_once(4..=6);
}

#[test]
fn rows_that_wait_in_the_slot_are_delivered_though_a_swap_left_them_in_the_old_table() {
    let scene = Scene::new();
    delivering(&scene).stop();
    scene.insert(4..=5);
    scene.pg.run(SWAP);
    scene.insert(6..=7);
    scene.spawn(&[]).fails(&LOST);
    assert_eq!(scene.prune(&["--include-unproven"]), [6, 7]);
    reset_and_drain(&scene);
    assert_eq!(scene.expect_in(Order::Any, 4..=7), 0);
}

#[test]
fn a_swap_that_also_publishes_the_new_table_does_not_stop_the_relay() {
    let scene = Scene::new();
    let relay = delivering(&scene);
    scene.pg.run(&format!("{SWAP}; {COPY}; ALTER PUBLICATION orders_outbox ADD TABLE outbox_messages"));
    scene.insert(4..=6);
    scene.pg.wait_until("(SELECT relation = 'outbox_messages'::regclass FROM outbox_cdc.tables)");
    scene.insert(7..=7);
    scene.wait_until_confirmed();
    scene.expect_once(4..=7);
    relay.stop();
    assert_eq!(scene.prune(&[]), [0; 0]);
}

#[test]
fn a_table_that_takes_over_the_name_with_rows_of_its_own_stops_the_relay() {
    let scene = Scene::new();
    let relay = delivering(&scene);
    scene.pg.run(&format!("{SWAP}; {}; ALTER PUBLICATION orders_outbox ADD TABLE outbox_messages", insert(4..=5)));
    relay.fails(&LOST);
    assert_eq!(scene.prune(&["--include-unproven"]), [4, 5]);
    reset_and_drain(&scene);
    scene.expect_once(4..=5);
}

#[test]
fn rows_that_arrive_under_a_new_partitioned_parent_are_delivered() {
    let scene = Scene::new();
    let relay = delivering(&scene);
    scene.pg.run(
        "CREATE TABLE parent (LIKE outbox_messages INCLUDING DEFAULTS) PARTITION BY RANGE (created_at);
         ALTER TABLE parent ATTACH PARTITION outbox_messages DEFAULT;
         ALTER PUBLICATION orders_outbox ADD TABLE parent",
    );
    scene.insert(4..=103);
    scene.expect_once(4..=103);
    relay.stop();
    scene.pg.run(&insert(104..=105).replace("outbox_messages", "parent"));
    assert_eq!(scene.prune(&["--include-unproven"]), [104, 105]);
    scene.drain(&[]);
    scene.expect_once(104..=105);
}

#[test]
fn rows_that_were_written_under_a_parent_are_delivered_after_the_table_is_detached() {
    // With little memory, Postgres streams the transaction before its commit.
    for memory in ["logical_decoding_work_mem=64MB", "logical_decoding_work_mem=64kB"] {
        let scene = Scene::on(Postgres::start(&[memory]), Rabbit::shared(), "classic");
        let into = |table: &str, number| insert(number..=number).replace("outbox_messages", table);
        scene.pg.run(
            "CREATE TABLE parent (LIKE outbox_messages INCLUDING DEFAULTS) PARTITION BY LIST (aggregate_type);
             CREATE TABLE sibling PARTITION OF parent DEFAULT; CREATE TABLE other (LIKE outbox_messages INCLUDING ALL);
             CREATE PUBLICATION orders_outbox FOR TABLE outbox_messages, parent, other WITH (publish_via_partition_root)",
        );
        scene.insert(1..=1);
        scene.drain(&[]);
        // A row of another table right after the outbox's description is still that table's.
        scene.pg.run(&format!(
            "{}; UPDATE outbox_messages SET attempt_count = 1; {}",
            into("other", 9_001),
            into("other", 9_002)
        ));
        scene.pg.run("ALTER TABLE parent ATTACH PARTITION outbox_messages FOR VALUES IN ('order')");
        scene.pg.run(&format!("UPDATE outbox_messages SET attempt_count = 2; {}", insert(2..=1_000)));
        scene.pg.run("ALTER TABLE parent DETACH PARTITION outbox_messages");
        scene.insert(1_001..=1_001);
        scene.pg.run(&into("parent", 9_003));
        scene.drain(&[]);
        assert_eq!(scene.json(&["verify"])["counts"]["delivered"], 1_001);
        scene.expect_once(1..=1_001);
    }
}

/// A scene whose table has become a partition of a published parent, beside a table that is no outbox.
fn beside_a_sibling() -> Scene {
    let scene = Scene::new();
    scene.pg.run(
        "CREATE TABLE parent (LIKE outbox_messages INCLUDING DEFAULTS) PARTITION BY LIST (aggregate_type);
         CREATE TABLE sibling PARTITION OF parent FOR VALUES IN ('private');
         CREATE PUBLICATION orders_outbox FOR ALL TABLES WITH (publish = 'insert', publish_via_partition_root)",
    );
    scene.drain(&[]);
    scene.pg.run("ALTER TABLE parent ATTACH PARTITION outbox_messages FOR VALUES IN ('order')");
    scene
}

fn into_sibling(numbers: std::ops::RangeInclusive<u64>) -> String {
    insert_with(numbers, &[("aggregate_type", "'private'")]).replace("outbox_messages", "parent")
}

#[test]
fn the_rows_of_another_partition_are_not_sent_before_or_after_the_table_is_detached() {
    for is_detached in [false, true] {
        let scene = beside_a_sibling();
        scene.insert(1..=2);
        if is_detached {
            scene.pg.run("ALTER TABLE parent DETACH PARTITION outbox_messages");
        }
        scene.pg.run(&into_sibling(9_001..=9_002));
        scene.spawn(&["--exit-when-drained"]).fails(&["public.parent", "start the relay again"]);
        scene.drain(&[]);
        assert_eq!(scene.arrived(), [1, 2]);
    }
}

#[test]
fn rows_that_are_mixed_with_those_of_another_partition_are_left_to_a_reset() {
    let scene = beside_a_sibling();
    scene.pg.run(&format!("{}; {}", into_sibling(9_001..=9_002), insert(1..=3)));
    scene.spawn(&["--exit-when-drained"]).fails(&["public.parent", LOST[0]]);
    reset_and_drain(&scene);
    scene.expect(1..=3);
}

#[test]
fn a_partitioned_parent_that_takes_over_the_name_loses_no_row() {
    let scene = Scene::new();
    let relay = delivering(&scene);
    scene.pg.run(
        "ALTER TABLE outbox_messages RENAME TO outbox_old;
         CREATE TABLE outbox_messages (LIKE outbox_old INCLUDING DEFAULTS) PARTITION BY RANGE (created_at);
         ALTER TABLE outbox_messages ATTACH PARTITION outbox_old DEFAULT;
         ALTER PUBLICATION orders_outbox ADD TABLE outbox_messages",
    );
    scene.insert(4..=103);
    scene.pg.wait_until("(SELECT relation = 'outbox_messages'::regclass FROM outbox_cdc.tables)");
    scene.wait_until_confirmed();
    scene.expect_once(4..=103);
    relay.stop();
    assert_eq!(scene.json(&["verify"])["counts"]["delivered"], 103);
}

#[test]
fn rows_of_a_table_that_the_outbox_inherits_from_are_not_sent() {
    let scene = Scene::new();
    scene.pg.run(
        "CREATE PUBLICATION orders_outbox FOR ALL TABLES;
         CREATE TABLE base (LIKE outbox_messages INCLUDING DEFAULTS);
         ALTER TABLE outbox_messages INHERIT base",
    );
    scene.drain(&[]);
    scene.pg.run(&insert(1..=1).replace("outbox_messages", "base"));
    scene.insert(2..=2);
    scene.drain(&[]);
    scene.expect_once([2]);
}

#[test]
fn failed_rows_that_are_set_pending_after_init_are_spared_until_they_are_sent() {
    let scene = Scene::new();
    scene.insert_with(1..=5, &[("status", "'failed'")]);
    // With this row a backfill is still owed when the others change.
    scene.insert(6..=6);
    scene.run(&["init"]);
    scene.pg.run("UPDATE outbox_messages SET status = 'pending'");
    scene.drain(&[]);
    scene.expect_once([6]);
    assert_eq!(scene.prune(&[]), [1, 2, 3, 4, 5]);
    scene.spawn(&["verify"]).fails(&["5 rows missed"]);
    reset_and_drain(&scene);
    scene.expect_once(1..=5);
}

#[test]
fn a_reset_sends_the_rows_from_before_an_adopted_slot_whatever_their_dates() {
    let scene = Scene::new();
    scene.insert_with(1..=12_000, &[("created_at", "now() + interval '1 hour'")]);
    scene.create_slot_by_hand();
    scene.drain(&[]);
    scene.pg.run("UPDATE outbox_messages SET attempt_count = 1");
    scene.insert(12_001..=12_001);
    scene.drain(&[]);
    assert_eq!(scene.json(&["slot", "reset", "--dry-run"])["backfill_rows"], 12_000);
    reset_and_drain(&scene);
    assert_eq!(scene.expect_in(Order::Any, 1..=12_001), 0);
}

#[test]
fn a_slot_that_was_advanced_by_hand_past_a_single_row_is_noticed() {
    let scene = Scene::new();
    let relay = scene.relay(&[]);
    // The first rows make Postgres write whole pages, and the jump is to be small.
    for number in 1..=3 {
        let before =
            scene.pg.value(&format!("BEGIN; {}; SELECT pg_current_wal_insert_lsn(); COMMIT", insert(number..=number)));
        scene.pg.wait_until(&format!("{CONFIRMED} > '{before}'"));
    }
    scene.expect_once(1..=3);
    relay.kill();
    scene.pg.wait_until("NOT (SELECT active FROM pg_replication_slots)");
    scene.insert(4..=4);
    assert!(scene.pg.holds(&format!("pg_current_wal_flush_lsn() - {CONFIRMED} < 16000")), "the jump should be small");
    scene.pg.run("SELECT pg_replication_slot_advance('orders_outbox', pg_current_wal_flush_lsn())");
    scene.spawn(&[]).fails(&["skipped WAL", LOST[0]]);
    assert_eq!(scene.prune(&["--include-unproven"]), [4]);
    reset_and_drain(&scene);
    scene.expect_once([4]);
}

#[test]
fn changes_that_cannot_lose_a_row_stop_neither_a_running_relay_nor_the_next_start() {
    let scene = Scene::new();
    scene.pg.run("CREATE ROLE first_owner SUPERUSER; CREATE ROLE second_owner SUPERUSER; CREATE TABLE other (n int)");
    let relay = delivering(&scene);
    let changes = [
        "ALTER PUBLICATION orders_outbox OWNER TO first_owner",
        "ALTER PUBLICATION orders_outbox ADD TABLE other; ALTER TABLE outbox_messages OWNER TO first_owner;
         ALTER PUBLICATION orders_outbox SET (publish = 'insert, truncate')",
    ];
    for (number, change) in (4..).zip(changes) {
        scene.pg.run(change);
        scene.pg.wait_until(
            "(SELECT identity->>'publication' = concat(p.oid, ':', p.xmin) FROM outbox_cdc.slots, pg_publication p)",
        );
        scene.insert(number..=number);
        scene.expect_once([number]);
    }
    relay.stop();
    scene.insert(6..=6);
    scene.pg.run(
        "ALTER PUBLICATION orders_outbox OWNER TO second_owner; ALTER PUBLICATION orders_outbox SET (publish = 'insert')",
    );
    scene.drain(&[]);
    scene.expect_once([6]);
}

#[test]
fn a_spell_without_inserts_is_noticed_though_the_publication_ends_up_with_other_options() {
    let scene = Scene::new();
    let relay = delivering(&scene);
    scene.pg.run(&format!(
        "ALTER PUBLICATION orders_outbox SET (publish = 'update'); {};
         ALTER PUBLICATION orders_outbox SET (publish = 'insert, update')",
        insert(4..=4)
    ));
    relay.fails(&["left out", LOST[0]]);
    scene.spawn(&[]).fails(&["left out", LOST[0]]);
    assert_eq!(scene.prune(&["--include-unproven"]), [4]);
    reset_and_drain(&scene);
    scene.expect_once([4]);
}

#[test]
fn a_relay_that_exits_when_drained_still_reports_a_partition_that_came_with_rows() {
    let scene = Scene::new();
    scene.pg.run(PARTITIONED);
    scene.drain(&[]);
    scene.pg.run(&format!(
        "CREATE TABLE loaded (LIKE plain INCLUDING DEFAULTS); {}; ALTER TABLE outbox_messages ATTACH PARTITION loaded DEFAULT",
        insert_with(1..=2, &[("created_at", "'2019-06-01'")]).replace("outbox_messages", "loaded")
    ));
    let mut relay = scene.spawn(&["--exit-when-drained"]);
    assert_eq!(relay.exit_code(), Some(0));
    assert_mentions(&relay.log(), &["loaded", "2 rows", LOST[0]]);
}

#[test]
fn a_swap_that_leaves_rows_of_an_unfinished_backfill_behind_stops_the_relay_and_a_reset() {
    let scene = Scene::new();
    scene.insert(1..=3);
    scene.run(&["init"]);
    scene.pg.run(&format!("{SWAP}; ALTER PUBLICATION orders_outbox ADD TABLE outbox_messages"));
    scene.spawn(&["--exit-when-drained"]).fails(&["copy the rows of outbox_old"]);
    scene.spawn(&["slot", "reset", "--yes"]).fails(&["copy the rows of outbox_old"]);
    scene.pg.run(COPY);
    scene.drain(&[]);
    scene.expect(1..=3);
}

#[test]
fn a_mark_that_is_not_trusted_stays_so_when_the_table_is_renamed() {
    let scene = Scene::new();
    scene.pg.run("ALTER TABLE outbox_messages DROP published_at");
    scene.insert_with(1..=1, &[("status", "'draft'")]);
    scene.drain(&["--start-from", "table"]);
    scene.insert_with(2..=2, &[("status", "'published'")]);
    scene.pg.run("ALTER TABLE outbox_messages RENAME TO renamed");
    scene.run(&["init", "--table", "renamed"]);
    scene.drop_slot_by_hand();
    scene.run(&["slot", "reset", "--yes", "--table", "renamed"]);
    scene.drain(&["--table", "renamed"]);
    scene.expect_once(1..=2);
}
