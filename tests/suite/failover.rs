//! Promotions, restores and absent standbys.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use crate::support::*;

const SYNCING: [&str; 2] = ["hot_standby_feedback=on", "sync_replication_slots=on"];

fn with_standby(scene: &mut Scene, settings: &[&str]) -> Postgres {
    let standby = scene.pg.standby(settings);
    scene.database_url = format!(
        "postgres://postgres@127.0.0.1:{},127.0.0.1:{}/postgres?target_session_attrs=read-write",
        standby.port, scene.pg.port
    );
    standby
}

fn fail_over(scene: &mut Scene, standby: Postgres) {
    scene.pg.stop("immediate");
    standby.run("SELECT pg_promote()");
    scene.pg = standby;
}

#[test]
fn a_promotion_under_load_loses_nothing() {
    let mut scene = Scene::new();
    let has_failover_slots = scene.pg.version() >= 17;
    let standby = with_standby(&mut scene, if has_failover_slots { &SYNCING } else { &[] });
    let relay = scene.relay(&[]);
    if has_failover_slots {
        scene.pg.set("synchronized_standby_slots", "standby");
        wait_for("the slot to be synchronised", || {
            scene.pg.run("SELECT pg_current_xact_id(), pg_log_standby_snapshot()");
            standby.holds("EXISTS (SELECT FROM pg_replication_slots WHERE synced AND NOT temporary)")
        });
    } else {
        scene.pg.set("synchronous_standby_names", "standby");
        standby.wait_until("to_regclass('outbox_cdc.slots') IS NOT NULL");
    }
    let (mut writer, is_over) = (scene.pg.connect(), AtomicBool::new(false));
    thread::scope(|threads| {
        threads.spawn(|| {
            (1..)
                .take_while(|n| !is_over.load(Ordering::Relaxed) && writer.batch_execute(&insert(*n..=*n)).is_ok())
                .count()
        });
        relay.wait_for_metric("messages_published_total", |count| count > 1_000.0);
        fail_over(&mut scene, standby);
        is_over.store(true, Ordering::Relaxed);
    });
    let _relay = if has_failover_slots {
        relay
    } else {
        relay.fails(&LOST);
        scene.run(&["slot", "reset", "--yes"]);
        scene.relay(&[])
    };
    scene.insert(1_000_001..=1_000_010);
    let survivors = scene.rows();
    wait_for("the last message", || scene.arrived().contains(&1_000_010));
    // Without failover slots the relay can publish a commit that the standby never gets.
    let arrived: Vec<u64> =
        scene.arrived().into_iter().filter(|number| has_failover_slots || survivors.contains(number)).collect();
    checker::check(&survivors, &arrived, Order::Commit);
}

#[test]
fn a_new_slot_is_a_failover_slot_where_postgres_has_them() {
    let scene = Scene::new();
    scene.run(&["init"]);
    let is_failover_slot =
        "coalesce((SELECT to_jsonb(s)->>'failover' FROM pg_replication_slots s WHERE slot_name = '{}')::bool, false)";
    assert_eq!(scene.pg.holds(&is_failover_slot.replace("{}", "orders_outbox")), scene.pg.version() >= 17);
    scene.run(&["init", "--slot", "opted_out", "--no-failover"]);
    assert!(!scene.pg.holds(&is_failover_slot.replace("{}", "opted_out")));
}

#[test]
#[cfg_attr(feature = "before-postgres-17", ignore = "failover slots need Postgres 17")]
fn an_absent_standby_that_holds_back_the_slot_is_reported() {
    let scene = Scene::new();
    let relay = scene.relay(&[]);
    let mut standby = scene.pg.standby(&SYNCING);
    scene.pg.set("synchronized_standby_slots", "standby");
    standby.stop("fast");
    scene.insert(1..=1);
    relay.wait_for_log("synchronized_standby_slots");
    wait_for("status to say so", || scene.run(&["status"]).contains("synchronized_standby_slots"));
    scene.spawn(&["doctor"]).fails(&["which no standby is using"]);
    assert!(scene.arrived().is_empty());
    standby.resume();
    scene.expect_once([1]);
}

#[test]
fn a_slot_that_is_missing_after_a_promotion_or_made_after_it_stops_the_relay() {
    let mut scene = Scene::new();
    let standby = with_standby(&mut scene, &[]);
    let relay = scene.relay(&[]);
    standby.wait_until(&format!("pg_last_wal_replay_lsn() >= '{}'", scene.wal_end()));
    fail_over(&mut scene, standby);
    relay.fails(&LOST);
    scene.insert(1..=1);
    scene.pg.run("SELECT pg_create_logical_replication_slot('orders_outbox', 'pgoutput')");
    scene.spawn(&[]).fails(&["timeline", LOST[0]]);
    scene.run(&["slot", "reset", "--yes"]);
    scene.drain(&[]);
    scene.expect_once([1]);
}

#[test]
fn after_a_restore_no_position_from_the_erased_history_is_confirmed() {
    let mut scene = Scene::new();
    scene.drain(&[]);
    scene.pg.stop("fast");
    let backup = scene.pg.copy_data();
    scene.pg.resume();
    let relay = scene.relay(&[]);
    scene.insert(1..=5_000);
    scene.expect_once(1..=5_000);
    scene.wait_until_confirmed();
    let erased = scene.wal_end();

    scene.pg.restore(&backup);
    scene.insert(6_001..=6_010);
    relay.wait_for_logs("relaying", 2);
    scene.insert(6_011..=6_020);
    scene.expect_once(6_001..=6_020);
    scene.wait_until_confirmed();
    assert!(scene.pg.holds(&format!("{CONFIRMED} <= pg_current_wal_lsn() AND {CONFIRMED} < '{erased}'")));
}

#[test]
fn a_commit_that_waits_for_an_absent_synchronous_standby_is_published_from_the_wal() {
    let scene = Scene::new();
    let _relay = scene.relay(&[]);
    let commit = scene.commit_without_standby(1..=1);
    assert_eq!(scene.take(1)[0].text(), r#"{"n": 1}"#);
    assert!(scene.rows().is_empty() && !commit.is_finished());
    scene.wait_until_confirmed();
    scene.pg.set("synchronous_standby_names", "");
    commit.join().unwrap();
}
