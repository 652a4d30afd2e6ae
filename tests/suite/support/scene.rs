//! One test's database, exchange and queue. Rows are known by a number, which is the end of their id.

use std::{cell::RefCell, collections::HashSet, fs, ops::RangeInclusive, process::Command, sync::Arc, thread};

use serde_json::Value;

pub use super::checker::Order;
use super::{
    Postgres, Proxy, Rabbit, Relay, checker,
    process::{free_port, project, unique},
    queue::{Queue, Received},
    wait_for,
};

/// Row n belongs to the aggregate n modulo this.
pub const AGGREGATES: u64 = 16;
pub const CONFIRMED: &str = "(SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name = 'orders_outbox')";
pub const PARTITIONED: &str = "
    ALTER TABLE outbox_messages RENAME TO plain;
    CREATE TABLE outbox_messages (LIKE plain INCLUDING DEFAULTS) PARTITION BY RANGE (created_at);
    CREATE TABLE current_rows PARTITION OF outbox_messages FOR VALUES FROM ('2021-01-01') TO ('2200-01-01')";
const SLOT_FILE: &str = "data/pg_replslot/orders_outbox/state";
pub const LOST: [&str; 1] = ["outbox-cdc slot reset"];

pub fn id(number: u64) -> String {
    format!("00000000-0000-0000-0000-{number:012}")
}

pub fn insert(numbers: RangeInclusive<u64>) -> String {
    insert_with(numbers, &[])
}

/// Each of `values` is a column and an SQL expression, which may use the row's number `n`.
pub fn insert_with(numbers: RangeInclusive<u64>, values: &[(&str, &str)]) -> String {
    let aggregate = format!("'o-' || n % {AGGREGATES}");
    let standard = [
        ("outbox_id", "lpad(n::text, 32, '0')::uuid"),
        ("aggregate_type", "'order'"),
        ("aggregate_id", &aggregate),
        ("event_type", "'order.confirmed'"),
        ("payload_json", "jsonb_build_object('n', n)"),
    ];
    let kept = standard.into_iter().filter(|(column, _)| values.iter().all(|(given, _)| given != column));
    let (columns, values): (Vec<&str>, Vec<&str>) = kept.chain(values.iter().copied()).unzip();
    format!(
        "INSERT INTO outbox_messages ({}) SELECT {} FROM generate_series({}::bigint, {}) n",
        columns.join(", "),
        values.join(", "),
        numbers.start(),
        numbers.end()
    )
}

pub fn sql_file(name: &str) -> String {
    fs::read_to_string(project("sql").join(name)).unwrap()
}

/// Fails the test at its end if a message that arrived once has come again since the queue was last read.
#[derive(Default)]
struct LateDuplicates(Option<(Queue, HashSet<String>)>);

impl Drop for LateDuplicates {
    fn drop(&mut self) {
        if let Some((queue, ids)) = self.0.take().filter(|_| !thread::panicking()) {
            queue.take_all(|message| assert!(!ids.contains(message.id()), "{} came again", message.id()));
        }
    }
}

pub struct Scene {
    /// First, so that it is dropped while the broker still runs.
    late_duplicates: RefCell<LateDuplicates>,
    pub pg: Postgres,
    pub rabbit: Arc<Rabbit>,
    pub exchange: String,
    pub queue: Queue,
    /// What the relay and the commands are given. A test may point them through a proxy.
    pub database_url: String,
    pub amqp_url: String,
    received: RefCell<Vec<Received>>,
}

impl Scene {
    /// The standard table, and a classic queue bound to `order.#`.
    pub fn new() -> Self {
        Self::on(Postgres::start(&[]), Rabbit::shared(), "classic")
    }

    pub fn on(pg: Postgres, rabbit: Arc<Rabbit>, queue_kind: &str) -> Self {
        pg.run(&sql_file("outbox.sql"));
        let (exchange, queue) = (unique("exchange"), Queue { url: rabbit.url(), name: unique("queue") });
        queue.declare(queue_kind, None);
        queue.bind(&exchange, "order.#");
        Self {
            late_duplicates: RefCell::default(),
            database_url: pg.url(),
            amqp_url: rabbit.url(),
            pg,
            rabbit,
            exchange,
            queue,
            received: RefCell::default(),
        }
    }

    pub fn another_queue(&self, key: &str, max_length: Option<i64>) -> Queue {
        let queue = Queue { name: unique("queue"), ..self.queue.clone() };
        queue.declare("classic", max_length);
        queue.bind(&self.exchange, key);
        queue
    }

    pub fn proxy_broker(&mut self) -> Proxy {
        let proxy = Proxy::to(self.rabbit.port);
        self.amqp_url = format!("amqp://guest:guest@127.0.0.1:{}", proxy.port);
        proxy
    }

    pub fn proxy_postgres(&mut self) -> Proxy {
        let proxy = Proxy::to(self.pg.port);
        self.database_url = format!("postgres://postgres@127.0.0.1:{}/postgres?sslmode=disable", proxy.port);
        proxy
    }

    /// Nothing of the developer's own environment reaches it.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_outbox-cdc"));
        command.env_clear().env("HOME", &self.pg.dir).env("OUTBOX_CDC_SLOT", "orders_outbox");
        command.env("DATABASE_URL", &self.database_url).env("AMQP_URL", &self.amqp_url).args(arguments);
        // The other commands have to find the exchange in the slot's record.
        if arguments.first().is_none_or(|first| first.starts_with('-') || ["init", "doctor"].contains(first)) {
            command.env("OUTBOX_CDC_EXCHANGE", &self.exchange);
        }
        command
    }

    /// Starts a relay or a command, and does not wait.
    pub fn spawn(&self, arguments: &[&str]) -> Relay {
        let port = free_port();
        Relay::spawn(self.command(arguments).env("OUTBOX_CDC_LISTEN", format!("127.0.0.1:{port}")), port)
    }

    /// Starts a relay, and waits until it streams.
    #[track_caller]
    pub fn relay(&self, flags: &[&str]) -> Relay {
        let relay = self.spawn(flags);
        relay.wait_for_log("relaying");
        relay
    }

    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> String {
        self.spawn(arguments).succeeds()
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.run(&[arguments, &["--json"]].concat())).unwrap()
    }

    /// `status`, asked again until it has had the time to count everything.
    #[track_caller]
    pub fn status(&self) -> Value {
        let mut status = Value::Null;
        wait_for("an exact count", || {
            status = self.json(&["status"]);
            status["pending_is_lower_bound"] == false && status["pending_error"].is_null()
        });
        status
    }

    /// Waits until the relay has recorded that it is stuck on the message.
    #[track_caller]
    pub fn wait_until_stuck_on(&self, id: &str) {
        self.pg.wait_until(&format!("EXISTS (SELECT FROM outbox_cdc.slots WHERE blocker->>'message_id' = '{id}')"));
    }

    #[track_caller]
    pub fn hold(&self, id: &str) {
        self.wait_until_stuck_on(id);
        self.run(&["held", "add", id]);
    }

    /// The slot as it is on disk, for [`Self::crash_back_to`].
    pub fn saved_slot(&self) -> Vec<u8> {
        fs::read(self.pg.dir.join(SLOT_FILE)).unwrap()
    }

    /// Crashes Postgres as if it had not saved the slot since, which it does only now and then.
    pub fn crash_back_to(&mut self, saved_slot: &[u8]) {
        self.pg.stop("immediate");
        fs::write(self.pg.dir.join(SLOT_FILE), saved_slot).unwrap();
        self.pg.resume();
    }

    /// Delivers what is committed, with a relay that then exits.
    #[track_caller]
    pub fn drain(&self, flags: &[&str]) {
        self.run(&[flags, &["--exit-when-drained"]].concat());
    }

    /// A publication and a slot, as an administrator would make them.
    pub fn create_slot_by_hand(&self) {
        self.pg.run(&sql_file("publication.sql"));
        self.pg.run("SELECT pg_create_logical_replication_slot('orders_outbox', 'pgoutput')");
    }

    pub fn drop_slot_by_hand(&self) {
        self.pg.wait_until("NOT (SELECT active FROM pg_replication_slots WHERE slot_name = 'orders_outbox')");
        self.pg.run("SELECT pg_drop_replication_slot('orders_outbox')");
    }

    /// Writes WAL until `max_slot_wal_keep_size` invalidates the slot.
    pub fn invalidate_slot(&self) {
        self.pg.set("max_slot_wal_keep_size", "1MB");
        wait_for("the slot to be invalidated", || {
            self.write_elsewhere();
            self.pg.run("SELECT pg_switch_wal(); CHECKPOINT");
            self.pg.holds("(SELECT wal_status = 'lost' FROM pg_replication_slots WHERE slot_name = 'orders_outbox')")
        });
        self.pg.set("max_slot_wal_keep_size", "-1");
    }

    #[track_caller]
    pub fn insert(&self, numbers: RangeInclusive<u64>) {
        self.pg.run(&insert(numbers));
    }

    #[track_caller]
    pub fn insert_with(&self, numbers: RangeInclusive<u64>, values: &[(&str, &str)]) {
        self.pg.run(&insert_with(numbers, values));
    }

    /// Rows whose routing key, `other.thing`, no queue is bound to.
    pub fn insert_unroutable(&self, numbers: RangeInclusive<u64>) {
        self.insert_with(numbers, &[("event_type", "'other.thing'")]);
    }

    pub fn bind_the_rest(&self) {
        self.queue.bind(&self.exchange, "other.#");
    }

    pub fn insert_old(&self, numbers: RangeInclusive<u64>) {
        self.insert_with(numbers, &[("created_at", "'2020-06-01'")]);
    }

    pub fn insert_singly(&self, numbers: RangeInclusive<u64>) {
        numbers.for_each(|number| self.insert(number..=number));
    }

    /// Leaves the rows' commit waiting for an absent synchronous standby, until that setting is emptied.
    pub fn commit_without_standby(&self, numbers: RangeInclusive<u64>) -> thread::JoinHandle<()> {
        self.pg.set("synchronous_standby_names", "absent");
        // The checkpointer is the one that tells other sessions to wait.
        self.pg.run("CHECKPOINT");
        let mut writer = self.pg.connect();
        let commit = thread::spawn(move || writer.batch_execute(&insert(numbers)).unwrap());
        self.pg.wait_until("EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep')");
        commit
    }

    pub fn write_elsewhere(&self) {
        self.pg.run("CREATE TABLE IF NOT EXISTS elsewhere (n int); INSERT INTO elsewhere VALUES (1)");
    }

    pub fn wal_end(&self) -> String {
        self.pg.value("SELECT pg_current_wal_flush_lsn()")
    }

    /// The numbers of the rows that are in the table.
    pub fn rows(&self) -> Vec<u64> {
        self.pg
            .column("SELECT right(outbox_id::text, 12) FROM outbox_messages ORDER BY 1")
            .iter()
            .map(|number| number.parse().unwrap())
            .collect()
    }

    /// Waits until the slot has passed everything committed so far.
    #[track_caller]
    pub fn wait_until_confirmed(&self) {
        let end = self.wal_end();
        self.pad_wal();
        self.pg.wait_until(&format!("{CONFIRMED} >= '{end}'"));
    }

    /// Writes enough WAL for an idle relay to record a new position. It is in no transaction, so it waits for no standby.
    pub fn pad_wal(&self) {
        self.pg.run("SELECT pg_logical_emit_message(false, 'padding', repeat('x', 40000))");
    }

    /// Prunes whatever its age, and returns the rows that are left.
    #[track_caller]
    pub fn prune(&self, flags: &[&str]) -> Vec<u64> {
        self.run(&[&["prune", "--older-than", "0s", "--yes"], flags].concat());
        self.rows()
    }

    /// Waits for two status updates from the relay that were sent after this call.
    pub fn wait_for_feedback(&self) {
        for _ in 0..2 {
            let now = self.pg.value("SELECT clock_timestamp()");
            self.pg.wait_until(&format!(
                "EXISTS (SELECT FROM pg_stat_replication
                                         WHERE application_name = 'outbox-cdc' AND reply_time > '{now}')"
            ));
        }
    }

    /// Everything that has reached the queue so far, in order.
    pub fn received(&self) -> Vec<Received> {
        self.late_duplicates.borrow_mut().0 = None;
        self.queue.take_all(|message| self.received.borrow_mut().push(message));
        self.received.borrow().clone()
    }

    pub fn arrived(&self) -> Vec<u64> {
        self.received().iter().map(Received::number).collect()
    }

    /// Waits for the messages, checks them, forgets them, and returns the number of duplicates.
    #[track_caller]
    pub fn expect_in(&self, order: Order, committed: impl IntoIterator<Item = u64>) -> usize {
        let (committed, mut arrived): (Vec<u64>, _) = (committed.into_iter().collect(), Vec::new());
        let started = std::time::Instant::now();
        wait_for("the messages", || {
            arrived = self.arrived();
            let seen: HashSet<&u64> = arrived.iter().collect();
            // The checker has more to say about a loss than a timeout does.
            committed.iter().all(|number| seen.contains(number)) || started.elapsed() > super::PATIENCE * 2 / 3
        });
        self.received.take();
        checker::check(&committed, &arrived, order)
    }

    #[track_caller]
    pub fn expect(&self, committed: impl IntoIterator<Item = u64>) -> usize {
        self.expect_in(Order::Commit, committed)
    }

    #[track_caller]
    pub fn expect_once(&self, committed: impl IntoIterator<Item = u64>) {
        let committed: Vec<u64> = committed.into_iter().collect();
        assert_eq!(self.expect(committed.iter().copied()), 0, "duplicates");
        self.late_duplicates.borrow_mut().0 = Some((self.queue.clone(), committed.into_iter().map(id).collect()));
    }

    /// Waits for that many messages, and forgets them.
    #[track_caller]
    pub fn take(&self, count: usize) -> Vec<Received> {
        wait_for("the messages", || self.received().len() >= count);
        let taken = self.received.take();
        assert_eq!(taken.len(), count);
        taken
    }

    /// Starts an independent account of commit order, by Postgres's own `test_decoding`.
    pub fn start_witness(&self) {
        self.pg.run("SELECT pg_create_logical_replication_slot('witness', 'test_decoding')");
    }

    pub fn committed(&self) -> Vec<u64> {
        let query =
            "SELECT substr(data, strpos(data, '''') + 25, 12) FROM pg_logical_slot_peek_changes('witness', NULL, NULL)
                     WHERE data LIKE 'table public.outbox\\_messages: INSERT%'";
        self.pg.column(query).iter().map(|number| number.parse().unwrap()).collect()
    }
}
