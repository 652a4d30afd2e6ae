//! When `slot reset` keeps the slot, and when it replaces it.

use crate::support::*;

fn insert_and_delete(number: u64) -> String {
    format!("{}; DELETE FROM outbox_messages WHERE outbox_id = '{}'", insert(number..=number), id(number))
}

#[track_caller]
fn reset_keeps_slot(scene: &Scene) -> bool {
    scene.json(&["slot", "reset", "--yes"])["kept_slot"].as_bool().unwrap()
}

#[test]
fn a_reset_keeps_the_slot_of_an_outbox_whose_rows_are_deleted_at_once() {
    let scene = Scene::new();
    let emit = |number| scene.pg.run(&format!("{}; DELETE FROM outbox_messages", insert(number..=number)));
    scene.run(&["init"]);
    emit(1);
    scene.drain(&[]);
    // Nothing waits in the slot now, but a row could come and go while a new slot is made.
    assert_eq!(scene.json(&["slot", "reset", "--yes"])["kept_slot"], true);
    emit(2);
    scene.drain(&[]);
    scene.expect_once(1..=2);
}

#[test]
fn a_row_that_comes_and_goes_during_a_reset_is_delivered_though_other_rows_stay() {
    let scene = Scene::new();
    scene.insert(1..=1);
    scene.drain(&[]);
    let mut writer = scene.pg.connect();
    writer.batch_execute(&format!("BEGIN; {}", insert_and_delete(2))).unwrap();
    let reset = scene.spawn(&["slot", "reset", "--yes"]);
    scene.pg.wait_until("(SELECT blocker IS NOT NULL FROM outbox_cdc.slots)");
    writer.batch_execute("COMMIT").unwrap();
    reset.succeeds();
    scene.insert(3..=3);
    scene.drain(&[]);
    assert_eq!(scene.arrived(), [1, 2, 3]);
}

#[test]
fn a_missed_row_does_not_overtake_an_older_one_that_waits_in_the_kept_slot() {
    let scene = Scene::new();
    scene.drain(&[]);
    scene.insert(1..=2);
    scene.pg.run("ALTER PUBLICATION orders_outbox DROP TABLE outbox_messages");
    scene.insert(3..=4);
    scene.pg.run("ALTER PUBLICATION orders_outbox ADD TABLE outbox_messages");
    scene.insert(5..=6);
    assert!(reset_keeps_slot(&scene));
    scene.drain(&[]);
    assert_eq!(scene.arrived(), [1, 2, 3, 4, 1, 2, 5, 6]);
}

#[test]
fn a_reset_replaces_a_slot_whose_publication_is_gone_or_leaves_out_a_column() {
    let scene = Scene::new();
    scene.drain(&[]);
    scene.pg.run("DROP PUBLICATION orders_outbox");
    assert!(!reset_keeps_slot(&scene));
    if scene.pg.version() >= 15 {
        scene.pg.run(
            "ALTER PUBLICATION orders_outbox SET TABLE outbox_messages
                 (outbox_id, aggregate_type, aggregate_id, event_type, event_version, payload_json)",
        );
    }
    scene.insert_with(1..=1, &[("headers_json", r#"'{"trace": "t"}'"#)]);
    assert_eq!(reset_keeps_slot(&scene), scene.pg.version() < 15);
    scene.drain(&[]);
    assert_eq!(scene.take(1)[0].headers()["trace"], "t");
}

#[test]
fn a_reset_needs_no_spare_slot_and_gives_the_slot_that_it_keeps_failover() {
    let scene = Scene::on(Postgres::start(&["max_replication_slots=1"]), Rabbit::shared(), "classic");
    let relay = scene.relay(&["--no-failover"]);
    assert!(reset_keeps_slot(&scene));
    relay.stop();
    scene.pg.run(&insert_and_delete(1));
    assert!(reset_keeps_slot(&scene));
    assert!(scene.pg.version() < 17 || scene.pg.holds("(SELECT failover FROM pg_replication_slots)"));
    scene.drain(&[]);
    scene.expect_once([1]);
}
