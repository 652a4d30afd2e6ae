//! The real binary against real servers. `scripts/test` puts the servers' programs on PATH.

mod broker;
mod chaos;
mod connections;
mod cursor;
mod delivery;
mod doctor;
mod failover;
mod held;
mod horizon;
mod links;
mod metrics;
mod operating;
mod prune;
mod replay;
mod shards;
mod slot;
mod starting;
mod streams;
mod support;
mod tables;
