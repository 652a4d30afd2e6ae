//! Private servers, a faulty network, and the one checker.

pub mod certificates;
pub mod checker;
pub mod postgres;
pub mod process;
pub mod proxy;
pub mod queue;
pub mod rabbitmq;
pub mod relay;
pub mod scene;

use std::time::{Duration, Instant};

pub use self::{postgres::Postgres, proxy::Proxy, rabbitmq::Rabbit, relay::Relay, scene::*};

/// Only a hang gets near this. No test is about speed.
pub const PATIENCE: Duration = Duration::from_secs(90);

#[track_caller]
pub fn wait_for(what: &str, holds: impl FnMut() -> bool) {
    wait_up_to(PATIENCE, what, holds);
}

#[track_caller]
pub fn wait_up_to(patience: Duration, what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < patience, "timed out waiting for {what}");
        std::thread::sleep((started.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(250)));
    }
}

#[track_caller]
pub fn assert_mentions(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is not in:\n{text}");
    }
}
