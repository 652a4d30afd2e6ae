//! Relays a Postgres transactional outbox to RabbitMQ from a logical replication slot.
//!
//! ```text
//!   WAL ────┐
//!   table ──┼─▶ message ──▶ state machine ──▶ broker
//!   held ───┘                 │   ▲              │
//!                             │   └── verdict ───┘
//!                             ▼
//!   slot ◀── confirm ◀── checkpoint and receipts
//! ```
//!
//! Data moves forward and only a verdict comes back. The slot's position is the delivery cursor, and it
//! passes a message only once the broker has taken it.
//!
//! Imports point one way: `cli` → `observe` → `relay` → `postgres`, `rabbitmq` → `net` → `outbox`.
//! The two adapters do not know each other.
//!
//! The command line is the stable interface. This library serves the binary, and may change in any release.

mod cli;
mod net;
mod observe;
mod outbox;
mod postgres;
mod rabbitmq;
mod relay;

pub use self::cli::main;

/// What the fuzzer needs.
pub mod decoding {
    pub use crate::postgres::{framing, pgoutput};
}

/// For the tests that change a login between two connections, which no command lets them time.
#[doc(hidden)]
pub mod connecting {
    pub use crate::{
        net::secret::Secret,
        outbox::failure::Failure,
        postgres::{replication::Replication, server::Server},
    };
}

/// Property tests draw the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
