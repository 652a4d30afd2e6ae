//! The tables of other outbox libraries.
