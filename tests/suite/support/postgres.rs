//! A Postgres of the test's own.

use std::{
    cell::{RefCell, RefMut},
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use postgres::{Client, NoTls, SimpleQueryMessage};

use super::{
    process::{self, Daemon, Signal, free_port, project, scratch},
    wait_for,
};

/// The tests kill processes, not the machine, so nothing depends on fsync.
const SETTINGS: [&str; 4] = ["fsync=off", "shared_buffers=32MB", "max_replication_slots=16", "max_wal_senders=16"];

pub struct Postgres {
    pub dir: PathBuf,
    pub port: u16,
    pub database: String,
    settings: Vec<String>,
    daemon: Option<Daemon>,
    client: RefCell<Option<Client>>,
}

impl Postgres {
    pub fn start(settings: &[&str]) -> Self {
        // Copying a cluster takes a tenth of what initdb does.
        static TEMPLATE: LazyLock<PathBuf> = LazyLock::new(|| {
            let mut first = Postgres::fresh();
            first.stop("fast");
            first.copy_data()
        });
        Self::from_copy(&TEMPLATE, settings)
    }

    /// A cluster with a system identifier of its own.
    pub fn fresh() -> Self {
        Self::launch(scratch(), &[])
    }

    pub fn from_copy(data: &Path, settings: &[&str]) -> Self {
        let dir = scratch();
        process::run(Command::new("cp").arg("-a").arg(data).arg(dir.join("data")));
        Self::launch(dir, settings)
    }

    fn launch(dir: PathBuf, settings: &[&str]) -> Self {
        let settings = SETTINGS.iter().chain(settings).map(ToString::to_string).collect();
        let mut postgres = Self {
            dir,
            port: free_port(),
            database: "postgres".into(),
            settings,
            daemon: None,
            client: RefCell::default(),
        };
        postgres.resume();
        postgres
    }

    /// A streaming standby on the physical slot `standby`.
    pub fn standby(&self, settings: &[&str]) -> Self {
        let dir = scratch();
        let source =
            format!("host=127.0.0.1 port={} user=postgres dbname=postgres application_name=standby", self.port);
        let options = ["-R", "-C", "-S", "standby", "-c", "fast", "--no-sync", "-d", &source, "-D"];
        process::run(Command::new("pg_basebackup").args(options).arg(dir.join("data")));
        Self::launch(dir, settings)
    }

    pub fn resume(&mut self) {
        let arguments = [vec![self.dir.display().to_string(), self.port.to_string()], self.settings.clone()].concat();
        self.daemon = Some(Daemon::spawn(&project("scripts/run-postgres"), &arguments, &self.dir.join("log")));
        let path = self.dir.join("log");
        wait_for("Postgres to accept connections", || {
            let log = fs::read_to_string(&path).unwrap();
            assert!(!log.contains("not found"), "Postgres is not installed; run the tests with scripts/test:\n{log}");
            Client::connect(&self.local(), NoTls).is_ok()
        });
    }

    /// `immediate` is a crash: what was only in memory is lost.
    pub fn stop(&mut self, mode: &str) {
        let Some(pid) = self.pid() else { return };
        process::signal(pid, if mode == "fast" { Signal::INT } else { Signal::QUIT });
        wait_for("Postgres to stop", || self.pid().is_none());
        self.daemon = None;
        self.client = RefCell::default();
    }

    pub fn restart(&mut self, mode: &str) {
        self.stop(mode);
        self.resume();
    }

    /// Restarts it on another loopback address, where it can have another server's port.
    pub fn move_to(&mut self, address: &str, port: u16) {
        self.stop("fast");
        self.settings.push(format!("listen_addresses={address}"));
        self.port = port;
        self.resume();
    }

    /// The server must be stopped.
    pub fn copy_data(&self) -> PathBuf {
        let copy = scratch().join("data");
        process::run(Command::new("cp").arg("-a").arg(self.dir.join("data")).arg(&copy));
        copy
    }

    pub fn restore(&mut self, copy: &Path) {
        self.stop("immediate");
        fs::remove_dir_all(self.dir.join("data")).unwrap();
        fs::rename(copy, self.dir.join("data")).unwrap();
        self.resume();
    }

    pub fn pid(&self) -> Option<u32> {
        fs::read_to_string(self.dir.join("data/postmaster.pid")).ok()?.lines().next()?.parse().ok()
    }

    pub fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/{}", self.port, self.database)
    }

    /// Over the Unix socket, which the tests' rules in pg_hba.conf leave alone.
    fn local(&self) -> String {
        format!("host={} port={} user=postgres dbname={}", self.dir.display(), self.port, self.database)
    }

    pub fn connect(&self) -> Client {
        Client::connect(&self.local(), NoTls).unwrap()
    }

    pub fn switch_to(&mut self, database: &str) {
        self.database = database.into();
        self.client = RefCell::default();
    }

    fn client(&self) -> RefMut<'_, Client> {
        RefMut::map(self.client.borrow_mut(), |client| client.get_or_insert_with(|| self.connect()))
    }

    #[track_caller]
    pub fn run(&self, statements: &str) {
        if let Err(error) = self.client().batch_execute(statements) {
            panic!("{statements}: {error:?}");
        }
    }

    /// The first column, as text.
    #[track_caller]
    pub fn column(&self, query: &str) -> Vec<String> {
        let rows = self.client().simple_query(query).unwrap().into_iter().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some(row.get(0).unwrap_or_default().to_owned()),
            _ => None,
        });
        rows.collect()
    }

    #[track_caller]
    pub fn value(&self, query: &str) -> String {
        self.column(query).pop().unwrap_or_default()
    }

    #[track_caller]
    pub fn holds(&self, condition: &str) -> bool {
        self.value(&format!("SELECT {condition}")) == "t"
    }

    #[track_caller]
    pub fn wait_until(&self, condition: &str) {
        wait_for(condition, || self.holds(condition));
    }

    pub fn version(&self) -> u32 {
        self.value("SELECT current_setting('server_version_num')::int / 10000").parse().unwrap()
    }

    pub fn set(&self, name: &str, value: &str) {
        self.run(&format!("ALTER SYSTEM SET {name} = '{value}'"));
        self.run("SELECT pg_reload_conf()");
        self.wait_until(&format!("current_setting('{name}') = '{value}'"));
    }

    /// Takes effect at the next start.
    pub fn set_host_rules(&self, rules: &str) {
        fs::write(self.dir.join("data/pg_hba.conf"), format!("local all postgres trust\n{rules}\n")).unwrap();
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.stop("immediate");
        fs::remove_dir_all(&self.dir).ok();
    }
}
