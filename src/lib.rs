//! Relays a Postgres transactional outbox to RabbitMQ from a logical replication slot.
//!
//! ```text
//!   WAL ──▶ row ──▶ message ──▶ window ──▶ envelope ──▶ broker
//!                      ▲          │  ▲                     │
//!   table, held store ─┘          │  └────── verdict ──────┘
//!                                 ▼
//!   slot ◀── status update ◀── cursor
//! ```
//!
//! Data moves forward and only a verdict comes back. The slot's position is the delivery cursor, and it
//! passes a message only once the broker has taken it.
//!
//! Imports point one way: [`cli`] → [`observe`] → [`relay`] → [`postgres`], [`rabbitmq`] → [`net`] →
//! [`outbox`]. The two adapters do not know each other.
//!
//! The command line is the stable interface. This library serves the binary, and may change in any release.

pub mod cli;
pub mod net;
pub mod observe;
pub mod outbox;
pub mod postgres;
pub mod rabbitmq;
pub mod relay;

/// Property tests draw the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
