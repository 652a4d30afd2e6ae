//! Child processes that cannot outlive the tests.

use std::{
    fs::{self, File},
    net::TcpStream,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering},
    },
};

pub use rustix::process::Signal;

pub fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn unique(prefix: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("{prefix}{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

/// A new directory, removed when the test process ends.
pub fn scratch() -> PathBuf {
    static ROOT: LazyLock<(PathBuf, Child)> = LazyLock::new(|| {
        let root = tempfile::Builder::new().prefix("outbox-cdc-test-").tempdir().unwrap().keep();
        // Postgres may run as another user.
        fs::set_permissions(&root, fs::Permissions::from_mode(0o755)).unwrap();
        let mut sweeper = Command::new("bash");
        sweeper.args(["-c", r#"read -r _; until rm -rf "$0"; do sleep 0.2; done"#]).arg(&root).process_group(0);
        (root, sweeper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    });
    let directory = ROOT.0.join(unique(""));
    fs::create_dir(&directory).unwrap();
    fs::set_permissions(&directory, fs::Permissions::from_mode(0o755)).unwrap();
    directory
}

/// Below the ephemeral range, so that no outgoing connection takes it while its server restarts.
pub fn free_port() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let candidates = std::iter::repeat_with(|| {
        10_000 + (std::process::id() * 1_009 + NEXT.fetch_add(1, Ordering::Relaxed)) % 15_000
    });
    // Not by binding it: a child that another thread is just starting would inherit the listener for a moment.
    candidates.map(|port| port as u16).find(|port| TcpStream::connect(("127.0.0.1", *port)).is_err()).unwrap()
}

pub fn signal(pid: u32, signal: Signal) {
    rustix::process::kill_process(rustix::process::Pid::from_raw(pid as i32).unwrap(), signal).ok();
}

#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}

/// A server under a shell that kills its whole process group when the shell's stdin closes. That
/// happens on drop, and also if the test process is killed.
pub struct Daemon(Child);

impl Daemon {
    pub fn spawn(program: &Path, arguments: &[String], log: &Path) -> Self {
        let log = File::options().create(true).append(true).open(log).unwrap();
        let mut shell = Command::new("bash");
        shell
            .args(["-c", r#""$@" </dev/null & read -r _; kill -9 0"#, "-"])
            .arg(program)
            .args(arguments)
            .process_group(0);
        shell.env("ERLANG_COOKIE", format!("tests{}", std::process::id()));
        Self(shell.stdin(Stdio::piped()).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // Waiting closes stdin first.
        self.0.wait().ok();
    }
}
