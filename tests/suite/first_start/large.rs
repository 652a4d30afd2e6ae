//! A first start on a large table with an index on the creation time, whose list is sent while it is made.

use crate::support::*;

const ROWS: u64 = 14_000;
/// The first slice has at least this many rows.
const HEAD: u64 = 4_000;
/// Seven rows share each time.
const CREATED: (&str, &str) = ("created_at", "timestamp '2020-06-01' + n / 7 * interval '1 ms'");
/// Keeps the second slice from being listed for as long as the table `gate` has a row.
const GATE: &str = "
    CREATE TABLE gate AS SELECT;
    CREATE FUNCTION wait_at_gate() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        WHILE EXISTS (SELECT FROM public.gate) LOOP PERFORM pg_sleep(0.02); END LOOP;
        RETURN NEW;
    END $$;
    CREATE TRIGGER wait_at_gate BEFORE INSERT ON outbox_cdc.row_lists FOR EACH ROW WHEN (NEW.first > 5000)
        EXECUTE FUNCTION wait_at_gate()";
const AT_GATE: &str = "EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep')";
const OPEN_GATE: &str = "DELETE FROM gate";

/// The younger rows lie first in the table.
fn large_table() -> Scene {
    let scene = Scene::new();
    scene.run(&["init"]);
    scene.drop_slot_by_hand();
    scene.pg.run("DELETE FROM outbox_cdc.slots; DELETE FROM outbox_cdc.tables");
    scene.pg.run(GATE);
    scene.pg.run(&sql_file("indexes.sql"));
    scene.insert_with(7_000..=ROWS, &[CREATED]);
    scene.insert_with(1..=6_999, &[CREATED]);
    scene
}

fn update(scene: &Scene, number: u64, assignments: &str) {
    scene.pg.run(&format!("UPDATE outbox_messages SET {assignments} WHERE outbox_id = '{}'", id(number)));
}

fn spawn_up_to_gate(scene: &Scene, flags: &[&str]) -> Relay {
    let relay = scene.spawn(flags);
    scene.pg.wait_until(AT_GATE);
    relay
}

#[test]
fn the_oldest_rows_arrive_before_the_rest_is_listed_and_what_is_written_meanwhile_comes_once_and_last() {
    let scene = large_table();
    scene.pg.run("ALTER TABLE outbox_messages ALTER created_at DROP NOT NULL");
    scene.insert_with(0..=0, &[("created_at", "NULL")]);
    update(&scene, 10, "status = 'published', published_at = now()");
    update(&scene, 13_000, "status = 'failed'");
    let relay = spawn_up_to_gate(&scene, &["--exit-when-drained"]);
    wait_for("the oldest rows", || u64::from(scene.queue.depth()) >= HEAD);

    scene.pg.run("BEGIN; LOCK outbox_messages NOWAIT; COMMIT");
    update(&scene, 13_500, "attempt_count = 1");
    scene.insert_with(ROWS + 1..=ROWS + 20, &[("created_at", "timestamp '2020-06-01' + n % 20 * interval '100 ms'")]);
    scene.pg.run(OPEN_GATE);
    relay.succeeds();
    scene.expect_once((0..=ROWS + 20).filter(|number| ![10, 13_000].contains(number)));
    assert!(scene.pg.holds("NOT EXISTS (SELECT FROM outbox_cdc.row_lists)"));
}

#[test]
fn a_stop_before_the_list_is_whole_repeats_nothing() {
    let scene = large_table();
    let relay = spawn_up_to_gate(&scene, &[]);
    wait_for("the first row", || scene.queue.depth() > 0);
    relay.stop();
    scene.insert_old(ROWS + 1..=ROWS + 20);
    scene.pg.run(OPEN_GATE);
    scene.drain(&[]);
    scene.expect_once(1..=ROWS + 20);
}

#[test]
fn a_kill_before_the_list_is_whole_loses_neither_listed_nor_unlisted_rows() {
    let scene = large_table();
    // The last of its time, since an update moves a row behind the others of that time.
    update(&scene, 97, "event_type = 'other.thing'");
    let relay = spawn_up_to_gate(&scene, &["--max-in-flight", "1"]);
    scene.pg.wait_until("(SELECT sum(cardinality(uuids)) = 96 FROM outbox_cdc.receipts) IS TRUE");
    scene.insert_old(ROWS + 1..=ROWS + 20);
    relay.kill();
    scene.pg.run(OPEN_GATE);
    scene.bind_the_rest();
    scene.drain(&[]);
    scene.expect_once(1..=ROWS + 20);
}

#[test]
fn the_list_is_finished_and_its_snapshot_let_go_while_the_broker_refuses() {
    let scene = large_table();
    update(&scene, 97, "event_type = 'other.thing'");
    scene.pg.run(OPEN_GATE);
    let relay = scene.spawn(&["--max-in-flight", "1"]);
    scene.wait_until_stuck_on(&id(97));
    let phase = format!(r#"{{"backfill": {{"total": {ROWS}, "done": 96}}}}"#);
    scene.pg.wait_until(&format!("(SELECT phase = '{phase}' FROM outbox_cdc.slots)"));
    scene.pg.wait_until(
        "NOT EXISTS (SELECT FROM pg_stat_activity WHERE application_name = 'outbox-cdc' AND backend_xmin IS NOT NULL)",
    );
    assert_eq!(scene.status()["backfill_rows"], ROWS - 96);
    relay.kill();
    scene.bind_the_rest();
    scene.drain(&[]);
    scene.expect_once(1..=ROWS);
}

#[test]
fn a_table_that_is_rewritten_while_it_is_listed_loses_no_row() {
    let scene = large_table();
    let _relay = spawn_up_to_gate(&scene, &[]);
    scene.pg.run("ALTER TABLE outbox_messages ALTER attempt_count TYPE bigint");
    scene.pg.run(OPEN_GATE);
    scene.expect(1..=ROWS);
}

#[test]
fn init_lists_every_slice_before_it_returns() {
    let scene = large_table();
    scene.pg.run(OPEN_GATE);
    assert_eq!(scene.json(&["init"])["backfill_rows"], ROWS);
    scene.drain(&[]);
    scene.expect_once(1..=ROWS);
}
