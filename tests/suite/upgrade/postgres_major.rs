//! A major upgrade of Postgres, and a move. These bring their own versions, whichever the other tests run on.

use std::{
    path::PathBuf,
    process::Command,
    sync::{LazyLock, Mutex},
};

use ::postgres::{Client, NoTls};

use super::assert_states;
use crate::support::{
    process::{self, Daemon, free_port, project, scratch},
    *,
};

static POSTGRES_14: LazyLock<PathBuf> = LazyLock::new(|| programs("oldest"));
static POSTGRES_18: LazyLock<PathBuf> = LazyLock::new(|| programs("newest"));

fn programs(servers: &str) -> PathBuf {
    static INSTALLING: Mutex<()> = Mutex::new(());
    let _alone = INSTALLING.lock();
    process::run(Command::new(project("scripts/servers")).env("OUTBOX_SERVERS", servers)).trim().into()
}

struct Cluster {
    programs: &'static PathBuf,
    dir: PathBuf,
    port: u16,
    daemon: Option<Daemon>,
}

impl Cluster {
    fn new(programs: &'static PathBuf) -> Self {
        let mut cluster = Self { programs, dir: scratch(), port: free_port(), daemon: None };
        cluster.start();
        cluster
    }

    fn start(&mut self) {
        let path = format!("PATH={}:{}", self.programs.display(), std::env::var("PATH").unwrap());
        let (script, dir) = (project("scripts/run-postgres").display().to_string(), self.dir.display().to_string());
        // A slot survives pg_upgrade only if nothing has committed since its position, and ANALYZE commits.
        let arguments = [path, script, dir, self.port.to_string(), "fsync=off".into(), "autovacuum=off".into()];
        self.daemon = Some(Daemon::spawn("env".as_ref(), &arguments, &self.dir.join("log")));
        wait_for("Postgres to accept connections", || Client::connect(&self.url(), NoTls).is_ok());
    }

    fn stop(&mut self) {
        process::run(self.program("pg_ctl").args(["stop", "-D"]).arg(self.dir.join("data")));
        self.daemon = None;
    }

    fn program(&self, name: &str) -> Command {
        let mut command = Command::new(project("scripts/unprivileged"));
        command.args(["env", "-C"]).arg(&self.dir).arg(self.programs.join(name));
        command
    }

    fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/postgres", self.port)
    }

    fn run(&self, statements: &str) {
        Client::connect(&self.url(), NoTls).unwrap().batch_execute(statements).unwrap();
    }

    fn upgraded(mut self) -> Self {
        let mut new = Self::new(&POSTGRES_18);
        self.stop();
        new.stop();
        // Postgres 18 turns checksums on by default, and pg_upgrade needs both clusters to agree.
        if self.programs != new.programs {
            process::run(new.program("pg_checksums").args(["--disable", "--no-sync"]).arg(new.dir.join("data")));
        }
        let mut upgrade = new.program("pg_upgrade");
        upgrade.args(["--username=postgres", "--no-sync", "--link"]);
        upgrade.args(["-o", "-c wal_level=logical", "-O", "-c wal_level=logical"]);
        upgrade.arg("-b").arg(self.programs).arg("-d").arg(self.dir.join("data")).arg("-D").arg(new.dir.join("data"));
        let output = upgrade.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
        new.start();
        new
    }
}

/// A cluster whose rows 1 to 2,005 are delivered, some from the table and some from the WAL.
fn drained(scene: &mut Scene, programs: &'static PathBuf) -> Cluster {
    let cluster = Cluster::new(programs);
    scene.database_url = cluster.url();
    cluster.run(&sql_file("outbox.sql"));
    cluster.run(&insert(1..=2_000));
    scene.run(&["init"]);
    cluster.run(&insert(2_001..=2_005));
    scene.drain(&[]);
    scene.expect_once(1..=2_005);
    cluster
}

/// The relay names one command, after which it sends the three new rows and no others.
fn assert_carries_on(scene: &mut Scene, cluster: &Cluster) {
    scene.database_url = cluster.url();
    cluster.run(&insert(3_001..=3_003));
    scene.spawn(&[]).fails(&LOST);
    scene.run(&["slot", "reset", "--yes"]);
    scene.drain(&[]);
    scene.expect_once(3_001..=3_003);
    assert_states(scene, &[], &[("delivered", 2_008)]);
    assert_eq!(scene.json(&["prune", "--older-than", "0s", "--yes"])["rows"], 2_008);
}

#[test]
fn after_pg_upgrade_from_14_to_18_one_reset_sends_only_the_new_rows() {
    let mut scene = Scene::new();
    let upgraded = drained(&mut scene, &POSTGRES_14).upgraded();
    assert_carries_on(&mut scene, &upgraded);
}

#[test]
fn after_a_dump_and_restore_one_reset_sends_only_the_new_rows() {
    let mut scene = Scene::new();
    let (old, new) = (drained(&mut scene, &POSTGRES_14), Cluster::new(&POSTGRES_18));
    process::run(new.program("pg_dump").args(["--format=custom", "--file=dump", &old.url()]));
    process::run(new.program("pg_restore").args(["--exit-on-error", "--dbname", &new.url(), "dump"]));
    assert_carries_on(&mut scene, &new);
}

#[test]
fn a_slot_that_pg_upgrade_keeps_loses_no_message_whose_row_is_deleted_at_once() {
    let mut scene = Scene::new();
    let old = drained(&mut scene, &POSTGRES_18);
    // pg_upgrade refuses a slot with any commit ahead of it, and the relay's last record of its position is one.
    old.run("SELECT pg_replication_slot_advance('orders_outbox', pg_current_wal_lsn())");
    let upgraded = old.upgraded();
    scene.database_url = upgraded.url();
    let insert_and_delete = |number| {
        let delete = format!("DELETE FROM outbox_messages WHERE outbox_id = '{}'", id(number));
        upgraded.run(&format!("{}; {delete}", insert(number..=number)));
    };
    insert_and_delete(3_001);
    upgraded.run(&insert(3_002..=3_002));
    scene.spawn(&[]).fails(&LOST);
    assert_eq!(scene.json(&["slot", "reset", "--yes"])["kept_slot"], true);
    insert_and_delete(3_003);
    scene.drain(&[]);
    scene.expect_once(3_001..=3_003);
}
