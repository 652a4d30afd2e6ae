//! Transactions that Postgres streams before they commit.

use std::{cell::RefCell, ops::RangeInclusive, time::Duration};

use ::postgres::Client;

use crate::{
    streams::Streamed,
    support::{proxy::Mode, *},
};

const STREAMING_OFF: &str = "with streaming off";
/// Several times what Postgres is allowed to keep in memory here.
const BULK: &str = "INSERT INTO bulk SELECT generate_series(1, 5000)";

/// A scene in which a few hundred rows are a large transaction.
struct Bulk {
    streamed: Streamed,
    is_into_stream: bool,
    expected: RefCell<Vec<u64>>,
}

impl Bulk {
    fn new(is_into_stream: bool) -> Self {
        let mut streamed = Streamed::on(Rabbit::shared());
        let scene = &mut streamed.scene;
        if !is_into_stream {
            scene.amqp_url = scene.rabbit.url();
        }
        scene.pg.set("logical_decoding_work_mem", "64kB");
        scene.pg.run("CREATE TABLE bulk (n int)");
        Self { streamed, is_into_stream, expected: RefCell::default() }
    }

    /// One that delivers into a queue, and then one that delivers into a stream.
    fn both() -> impl Iterator<Item = Self> {
        [false, true].into_iter().map(Self::new)
    }

    fn scene(&self) -> &Scene {
        &self.streamed.scene
    }

    fn pg(&self) -> &Postgres {
        &self.scene().pg
    }

    fn relay(&self, flags: &[&str]) -> Relay {
        self.scene().relay(&if self.is_into_stream { self.streamed.flags(flags) } else { flags.to_vec() })
    }

    /// A transaction that stays open.
    fn begin(&self, statements: &str) -> Client {
        let mut client = self.pg().connect();
        run(&mut client, &format!("BEGIN; {statements}"));
        client
    }

    /// Exactly these have arrived since the last call, once each and in order.
    #[track_caller]
    fn expect(&self, numbers: impl IntoIterator<Item = u64>) {
        self.scene().wait_until_confirmed();
        let mut expected = self.expected.borrow_mut();
        expected.extend(numbers);
        let arrived = if self.is_into_stream { self.streamed.stored() } else { self.scene().arrived() };
        let difference = arrived.iter().zip(&*expected).find(|(arrived, expected)| arrived != expected);
        assert_eq!((arrived.len(), difference), (expected.len(), None));
    }

    /// Commits a row beside the open transactions, and confirms the slot beyond what they have written so far.
    #[track_caller]
    fn overtake(&self, number: u64) {
        self.scene().insert(number..=number);
        self.expect([number]);
    }

    #[track_caller]
    fn assert_only_streamed(&self, relay: Relay) {
        self.pg().wait_until("(SELECT stream_txns > 0 FROM pg_stat_replication_slots)");
        assert!(!relay.stop().contains(STREAMING_OFF));
        assert_eq!(self.pg().value("SELECT spill_bytes FROM pg_stat_replication_slots"), "0");
    }
}

#[track_caller]
fn run(client: &mut Client, statements: &str) {
    client.batch_execute(statements).unwrap();
}

/// Rows of 100 kB, which Postgres compresses in the WAL and the relay has to keep in full.
fn insert_large(numbers: RangeInclusive<u64>) -> String {
    insert_with(numbers, &[("payload_json", "to_jsonb(repeat('x', 100000))")])
}

#[test]
fn a_bulk_write_to_another_table_is_not_spilled_and_keeps_its_own_outbox_rows() {
    for bulk in Bulk::both() {
        let relay = bulk.relay(&[]);
        bulk.pg().run(BULK);
        bulk.overtake(1);
        bulk.pg().run(&format!("{}; {BULK}; {}", insert(2..=2), insert(3..=3)));
        bulk.expect(2..=3);
        bulk.assert_only_streamed(relay);
    }
}

#[test]
fn streamed_rows_that_are_rolled_back_are_never_sent() {
    for bulk in Bulk::both() {
        let relay = bulk.relay(&[]);
        let mut writer = bulk.begin(&insert(10_001..=11_000));
        bulk.overtake(1);
        let [kept, outer, inner, last] = [3..=500, 20_001..=20_500, 30_001..=30_500, 501..=1_000].map(insert);
        run(&mut writer, "ROLLBACK");
        run(&mut writer, &format!("BEGIN; {kept}; SAVEPOINT a; SAVEPOINT b; {inner}; RELEASE b; {outer}"));
        bulk.overtake(2);
        run(&mut writer, &format!("ROLLBACK TO a; SAVEPOINT c; {last}; RELEASE c; COMMIT"));
        bulk.expect(3..=1_000);
        bulk.assert_only_streamed(relay);
    }
}

#[test]
fn two_transactions_streamed_at_once_arrive_in_commit_order() {
    for bulk in Bulk::both() {
        let relay = bulk.relay(&[]);
        let mut earlier = bulk.begin(&insert(1_001..=1_500));
        let mut later = bulk.begin(&insert(2..=500));
        run(&mut earlier, &insert(1_501..=2_000));
        run(&mut later, &insert(501..=1_000));
        bulk.overtake(1);
        run(&mut later, "COMMIT");
        run(&mut earlier, "COMMIT");
        bulk.expect(2..=2_000);
        bulk.assert_only_streamed(relay);
    }
}

#[test]
fn a_streamed_transaction_that_is_prepared_waits_for_its_commit() {
    for mut bulk in Bulk::both() {
        bulk.pg().run("ALTER SYSTEM SET max_prepared_transactions = 2");
        bulk.streamed.scene.pg.restart("fast");
        let relay = bulk.relay(&[]);
        bulk.begin(&format!("{}; PREPARE TRANSACTION 'kept'", insert(2..=1_000)));
        bulk.begin(&format!("{}; PREPARE TRANSACTION 'undone'", insert(2_001..=3_000)));
        bulk.overtake(1);
        bulk.pg().run("ROLLBACK PREPARED 'undone'");
        bulk.pg().run("COMMIT PREPARED 'kept'");
        bulk.expect(2..=1_000);
        bulk.assert_only_streamed(relay);
    }
}

#[test]
fn a_table_altered_inside_a_streamed_transaction_is_read_as_it_was_at_each_row() {
    for bulk in Bulk::both() {
        let relay = bulk.relay(&[]);
        bulk.overtake(1);
        let add = |column: &str| format!("ALTER TABLE outbox_messages ADD {column} int");
        let mut writer = bulk.begin(&[insert(2..=500), add("kept"), insert(501..=1_000)].join(";"));
        run(&mut writer, &format!("SAVEPOINT a; {}; {}", add("undone"), insert(5_001..=5_500)));
        bulk.scene().write_elsewhere();
        bulk.expect([]);
        run(&mut writer, &format!("ROLLBACK TO a; {}; COMMIT", insert(1_001..=1_500)));
        bulk.expect(2..=1_500);
        // Postgres does not describe the table again for this one.
        bulk.overtake(1_501);
        run(&mut writer, &format!("BEGIN; {}; {}", add("undone"), insert(5_001..=5_500)));
        bulk.scene().write_elsewhere();
        bulk.expect([]);
        run(&mut writer, "ROLLBACK");
        bulk.overtake(1_502);
        bulk.assert_only_streamed(relay);
    }
}

#[test]
fn a_tenant_table_made_inside_a_streamed_transaction_delivers_its_rows() {
    for bulk in Bulk::both() {
        let create = |schema: &str| {
            format!(
                "CREATE SCHEMA {schema}; SET LOCAL search_path = {schema};
                 CREATE TABLE outbox_messages (LIKE public.outbox_messages INCLUDING ALL)"
            )
        };
        bulk.pg().run(&create("tenant_a"));
        bulk.pg().run("CREATE PUBLICATION orders_outbox FOR ALL TABLES WITH (publish = 'insert')");
        let _relay = bulk.relay(&["--table", "tenant_*.outbox_messages"]);
        let mut writer = bulk.begin(&format!("{}; {}", create("tenant_b"), insert(2..=1_000)));
        bulk.pg().run(&format!("SET LOCAL search_path = tenant_a; {}", insert(1..=1)));
        bulk.expect([1]);
        run(&mut writer, "COMMIT");
        bulk.expect(2..=1_000);
        bulk.pg().wait_until("(SELECT stream_txns > 0 FROM pg_stat_replication_slots)");
    }
}

#[test]
fn a_logical_message_that_a_savepoint_undoes_in_a_large_transaction_is_never_sent() {
    for bulk in Bulk::both() {
        bulk.pg().run(&sql_file("emit.sql"));
        let relay = bulk.relay(&["--message-prefix", "outbox"]);
        let emit =
            |number| format!("SELECT outbox_emit('order', 'o', 'order.made', '1', outbox_id => '{}')", id(number));
        let mut writer = bulk.begin(&format!("{}; {}; SAVEPOINT a; {}; {BULK}", emit(2), insert(3..=3), emit(9)));
        bulk.overtake(1);
        run(&mut writer, &format!("ROLLBACK TO a; {}; COMMIT", emit(4)));
        bulk.expect(2..=4);
        relay.wait_for_log("has emitted a logical message");
    }
}

#[test]
fn a_relay_killed_while_a_transaction_is_streamed_sends_all_of_it_after_the_commit() {
    for bulk in Bulk::both() {
        let relay = bulk.relay(&[]);
        let mut writer = bulk.begin(&insert(3..=1_000));
        bulk.overtake(1);
        relay.kill();
        let _relay = bulk.relay(&[]);
        run(&mut writer, &insert(1_001..=2_000));
        bulk.overtake(2);
        run(&mut writer, "COMMIT");
        bulk.expect(3..=2_000);
    }
}

/// After a restart Postgres spills what precedes the slot's position, and streams it from there later. It then
/// reports no rollback of a savepoint with more than 4,096 spilled changes.
#[test]
fn a_savepoint_that_was_spilled_and_then_streamed_is_still_rolled_back() {
    for bulk in Bulk::both() {
        let relay = bulk.relay(&[]);
        let mut writer = bulk.begin(&format!("{}; SAVEPOINT a; {}; {BULK}", insert(3..=3), insert(9..=9)));
        bulk.overtake(1);
        relay.kill();
        let _relay = bulk.relay(&[]);
        // One change is enough for Postgres to stream what it has spilled.
        run(&mut writer, "INSERT INTO bulk VALUES (1)");
        bulk.overtake(2);
        run(&mut writer, &format!("ROLLBACK TO a; {}; COMMIT", insert(4..=4)));
        bulk.expect(3..=4);
    }
}

#[test]
fn a_transaction_too_large_to_keep_is_read_again_and_streaming_comes_back() {
    for bulk in Bulk::both() {
        let relay = bulk.relay(&[]);
        bulk.overtake(1);
        let mut bystander = bulk.begin(&insert(201..=1_000));
        let mut writer = bulk.begin(&format!("{}; {BULK}", insert_large(3..=100)));
        bulk.overtake(2);
        relay.wait_for_log("has more than 8 MB");
        run(&mut writer, "COMMIT");
        run(&mut bystander, "COMMIT");
        bulk.expect((3..=100).chain(201..=1_000));
        wait_for("streaming to be on", || {
            // Each of these lets the slot give up older WAL.
            bulk.pg().run("CHECKPOINT");
            bulk.scene().wait_until_confirmed();
            relay.log().contains("streaming on again")
        });
        bulk.overtake(1_001);
        let before = bulk.pg().value("SELECT stream_txns FROM pg_stat_replication_slots");
        bulk.scene().insert(1_002..=2_000);
        bulk.expect(1_002..=2_000);
        bulk.pg().wait_until(&format!("(SELECT stream_txns > {before} FROM pg_stat_replication_slots)"));
        assert_eq!(relay.stop().matches("relaying").count(), 1);
    }
}

#[test]
fn a_stream_recognises_a_transaction_whether_or_not_it_was_streamed_the_first_time() {
    for [first, second] in [["64kB", "64MB"], ["64MB", "64kB"]] {
        let bulk = Bulk::new(true);
        bulk.pg().set("logical_decoding_work_mem", first);
        let relay = bulk.relay(&[]);
        bulk.overtake(1);
        bulk.streamed.proxy.set(Mode::Deaf);
        let [kept, undone, last] = [2..=100, 5_001..=5_500, 101..=600].map(insert);
        bulk.begin(&format!("{kept}; SAVEPOINT a; {undone}; ROLLBACK TO a; {last}; COMMIT"));
        wait_for("the broker to store some", || bulk.streamed.stored().len() > 1);
        relay.kill();
        bulk.streamed.proxy.cut();
        bulk.streamed.proxy.set(Mode::Open);
        bulk.pg().set("logical_decoding_work_mem", second);
        let _relay = bulk.relay(&[]);
        bulk.expect(2..=600);
        bulk.pg().wait_until("(SELECT stream_txns > 0 FROM pg_stat_replication_slots)");
    }
}

#[test]
fn a_relay_killed_halfway_through_a_large_transaction_stores_it_once_in_a_stream() {
    // The first is kept in memory, and the second is too large for that.
    for last in [10_000, 40_000] {
        let bulk = Bulk::new(true);
        let relay = bulk.relay(&["--max-in-flight", "5"]);
        bulk.scene().insert(1..=last);
        relay.wait_for_metric("messages_published_total", |count| count > 100.0);
        if last == 40_000 {
            relay.wait_for_log(STREAMING_OFF);
        }
        relay.kill();
        let _relay = bulk.relay(&[]);
        bulk.expect(1..=last);
    }
}

#[test]
fn two_million_rows_in_one_transaction_reach_a_stream_once_within_48_megabytes() {
    let bulk = Bulk::new(true);
    bulk.pg().set("logical_decoding_work_mem", "64MB");
    bulk.pg().set("max_wal_size", "4GB");
    bulk.pg().run("ALTER TABLE outbox_messages DROP CONSTRAINT outbox_messages_pkey");
    let relay = bulk.relay(&[]);
    bulk.scene().insert(1..=2_000_000);
    let passed = format!("{CONFIRMED} >= '{}'", bulk.scene().wal_end());
    bulk.scene().pad_wal();
    wait_up_to(Duration::from_secs(900), "every row", || bulk.pg().holds(&passed));
    println!("peak memory: {} MB", relay.peak_megabytes());
    assert!(relay.peak_megabytes() <= 48);
    bulk.expect(1..=2_000_000);
    bulk.streamed.stream.delete();
}
