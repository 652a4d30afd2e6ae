//! `--shard`, which needs the row filters of Postgres 15.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use crate::{support::*, tables::emit};

fn flags(index: u8, count: u8) -> [String; 4] {
    ["--slot".into(), format!("shard_{index}_of_{count}"), "--shard".into(), format!("{index}/{count}")]
}

fn on_each(count: u8, work: impl Fn(&[&str])) {
    (0..count).for_each(|index| work(&flags(index, count).each_ref().map(String::as_str)));
}

#[cfg(feature = "before-postgres-15")]
#[test]
fn shards_are_refused_before_postgres_15() {
    Scene::new().spawn(&["--shard", "0/2"]).fails(&["Postgres 15"]);
}

#[test]
#[cfg_attr(feature = "before-postgres-15", ignore = "shards need Postgres 15")]
fn every_row_and_tableless_message_belongs_to_one_shard_with_its_aggregate() {
    for (kind, aggregate) in [
        ("varchar(100)", "'é-' || nullif(n % 16, 0)"),
        ("bigint", "nullif(n % 16, 0) * -4000000000"),
        ("uuid", "md5(nullif(n % 16, 0)::text)::uuid"),
    ] {
        let scene = Scene::new();
        scene.pg.run(&format!(
            "ALTER TABLE outbox_messages DROP aggregate_id, ADD aggregate_id {kind}; {}",
            sql_file("emit.sql")
        ));
        scene.insert_with(1..=32, &[("aggregate_id", aggregate)]);
        on_each(3, |shard| drop(scene.run(&[&["init"], shard].concat())));
        scene.insert_with(33..=64, &[("aggregate_id", aggregate)]);
        (65..=80)
            .for_each(|n| scene.pg.run(&emit(n, &format!("(SELECT ({aggregate})::text FROM CAST({n} AS bigint) n)"))));
        // Shard by shard, so an aggregate that was split between two would come out of order.
        let counts = std::cell::RefCell::new(vec![0]);
        on_each(3, |shard| {
            scene.drain(&[shard, &["--message-prefix", "outbox"]].concat());
            let (arrived, before) = (scene.arrived(), *counts.borrow().last().unwrap());
            assert!(arrived.len() > before && (arrived.len() - before) % 5 == 0, "each aggregate has five messages");
            counts.borrow_mut().push(arrived.len());
        });
        assert_eq!(scene.expect_in(Order::Aggregate, 1..=80), 0);
    }
}

#[test]
#[cfg_attr(feature = "before-postgres-15", ignore = "shards need Postgres 15")]
fn doctor_reset_and_prune_respect_shards() {
    let scene = Scene::new();
    let [first, second] = [flags(0, 2), flags(1, 2)];
    let [first, second] = [&first, &second].map(|flags| flags.each_ref().map(String::as_str));
    scene.insert(1..=32);
    scene.drain(&first);
    let delivered = scene.arrived();
    scene.spawn(&["doctor", first[0], first[1]]).fails(&["no slot delivers the shard 1/2"]);
    scene.spawn(&[first[0], first[1], "--shard", "1/2"]).fails(&["filter rows", "--shard"]);
    assert_eq!(scene.prune(&first[..2]), (1..=32).filter(|n| !delivered.contains(n)).collect::<Vec<_>>());

    scene.drain(&second);
    assert_eq!(scene.expect_in(Order::Aggregate, 1..=32), 0);
    scene.run(&["doctor", first[0], first[1]]);
    scene.insert(33..=64);
    scene.run(&["slot", "reset", "--yes", second[0], second[1]]);
    on_each(2, |shard| scene.drain(shard));
    assert_eq!(scene.expect_in(Order::Aggregate, 33..=64), 0);
}

#[test]
#[cfg_attr(feature = "before-postgres-15", ignore = "shards need Postgres 15")]
fn the_count_can_be_changed_while_the_application_writes() {
    let scene = Scene::new();
    on_each(2, |shard| scene.drain(shard));
    // The writer goes on until the sender is dropped, which a failed step does too.
    let (mut client, (writing, stop)) = (scene.pg.connect(), mpsc::channel::<()>());
    let writer = thread::spawn(move || {
        let is_due = || stop.recv_timeout(Duration::from_millis(5)) == Err(RecvTimeoutError::Timeout);
        (1..).take_while(|_| is_due()).inspect(|n| client.batch_execute(&insert(*n..=*n)).unwrap()).count() as u64
    });
    let more_rows = || {
        let before = scene.rows().len();
        wait_for("the writer", || scene.rows().len() > before + AGGREGATES as usize);
    };
    // The row that is being written may fall on either side.
    let written = || scene.rows().len() as u64;
    more_rows();
    let before_new_slots = written();
    on_each(3, |shard| drop(scene.run(&[&["init", "--start-from", "now"], shard].concat())));
    let after_new_slots = written() + 1;
    scene.spawn(&["doctor", "--slot", "shard_0_of_2"]).fails(&["overlap"]);
    more_rows();
    let before_last_drain = written();
    on_each(2, |shard| scene.drain(shard));
    let after_last_drain = written() + 1;
    more_rows();
    on_each(2, |shard| drop(scene.run(&["slot", "drop", "--yes", shard[0], shard[1]])));
    on_each(3, |shard| scene.drain(shard));
    drop(writing);
    let written = writer.join().unwrap();
    on_each(3, |shard| scene.drain(shard));
    let arrived = scene.arrived();
    for number in 1..=written {
        let copies = arrived.iter().filter(|other| **other == number).count();
        let expected = if number <= before_new_slots || number > after_last_drain {
            1..=1
        } else if number > after_new_slots && number <= before_last_drain {
            2..=2
        } else {
            1..=2
        };
        assert!(expected.contains(&copies), "{number} came {copies} times");
    }
    scene.expect_in(Order::Aggregate, 1..=written);
    scene.run(&["doctor", "--slot", "shard_0_of_3"]);
}
