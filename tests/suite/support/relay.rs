//! A running `outbox-cdc`, whether a relay or a command.

use std::{
    fs::{self, File},
    io::{Read, Write},
    net::TcpStream,
    path::PathBuf,
    process::{Child, Command, Stdio},
};

use super::{
    assert_mentions,
    process::{self, Signal, scratch},
    wait_for,
};

pub struct Relay {
    child: Child,
    dir: PathBuf,
    /// Where it serves metrics, if it is a relay.
    port: u16,
}

impl Relay {
    pub fn spawn(command: &mut Command, port: u16) -> Self {
        let dir = scratch();
        command
            .stdin(Stdio::null())
            .stdout(File::create(dir.join("out")).unwrap())
            .stderr(File::create(dir.join("err")).unwrap());
        Self { child: command.spawn().unwrap(), dir, port }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.join("err")).unwrap()
    }

    pub fn output(&self) -> String {
        fs::read_to_string(self.dir.join("out")).unwrap()
    }

    #[track_caller]
    pub fn wait_for_log(&self, phrase: &str) {
        self.wait_for_logs(phrase, 1);
    }

    #[track_caller]
    pub fn wait_for_each(&self, phrases: &[&str]) {
        for phrase in phrases {
            self.wait_for_log(phrase);
        }
    }

    #[track_caller]
    pub fn wait_for_logs(&self, phrase: &str, times: usize) {
        wait_for(phrase, || {
            let log = self.log();
            assert!(
                !(log.contains("\n  fix: ") || log.contains("panicked")) || log.matches(phrase).count() >= times,
                "it failed before logging {phrase:?}"
            );
            log.matches(phrase).count() >= times
        });
    }

    pub fn signal(&self, signal: Signal) {
        process::signal(self.child.id(), signal);
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn exit_code(&mut self) -> Option<i32> {
        wait_for("outbox-cdc to exit", || !self.is_running());
        assert!(!self.log().contains("panicked"));
        self.child.wait().unwrap().code()
    }

    /// Returns what it printed.
    #[track_caller]
    pub fn succeeds(mut self) -> String {
        assert_eq!(self.exit_code(), Some(0));
        self.output()
    }

    /// Returns its error and its output.
    #[track_caller]
    pub fn fails(mut self, phrases: &[&str]) -> String {
        assert!(matches!(self.exit_code(), Some(1 | 2)), "it did not fail");
        let said = self.log() + &self.output();
        assert_mentions(&said, phrases);
        said
    }

    /// SIGTERM, and a clean exit. Returns the log.
    #[track_caller]
    pub fn stop(mut self) -> String {
        self.signal(Signal::TERM);
        assert_eq!(self.exit_code(), Some(0));
        self.log()
    }

    /// kill -9.
    pub fn kill(self) {}

    /// The status code and the body, or 0 if nothing listens.
    pub fn get(&self, path: &str) -> (u16, String) {
        let Ok(mut socket) = TcpStream::connect(("127.0.0.1", self.port)) else { return (0, String::new()) };
        let mut response = String::new();
        write!(socket, "GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
        socket.read_to_string(&mut response).unwrap();
        (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.into())
    }

    /// `name` may end with a label's value, as in `reconnects_total broker`.
    pub fn metric(&self, name: &str) -> f64 {
        let (name, label) = name.split_once(' ').unwrap_or((name, ""));
        let page = self.get("/metrics").1;
        let line = page.lines().find(|line| line.starts_with(&format!("outbox_cdc_{name}{{")) && line.contains(label));
        line.map_or(f64::NAN, |line| line.rsplit(' ').next().unwrap().parse().unwrap())
    }

    #[track_caller]
    pub fn wait_for_metric(&self, name: &str, holds: impl Fn(f64) -> bool) {
        wait_for(name, || holds(self.metric(name)));
    }

    pub fn peak_megabytes(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<u64>().unwrap() / 1024
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
        if std::thread::panicking() {
            let said = self.log() + &self.output();
            let lines: Vec<&str> = said.lines().collect();
            eprintln!("--- outbox-cdc said:\n{}", lines[lines.len().saturating_sub(15)..].join("\n"));
        }
    }
}
