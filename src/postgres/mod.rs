//! Everything that talks to Postgres.

pub mod audit;
pub mod backlog;
pub mod batches;
mod conninfo;
pub mod continuity;
pub mod coverage;
mod decoding;
mod encryption;
pub mod errors;
pub mod first_start;
pub mod framing;
pub mod lease;
pub mod lock;
pub mod marks;
pub mod name;
pub mod outbox;
pub mod outbox_table;
mod parameter;
pub mod pending;
pub mod pgoutput;
pub mod poll;
pub mod prune;
pub mod publication;
pub mod reader;
mod relations;
pub mod replication;
pub mod scan;
pub mod server;
mod session;
mod settings;
pub mod slot;
pub mod sql;
pub mod state;
pub mod statements;
mod streamed;
pub mod sweep;
pub mod table;
pub mod types;
pub mod upgrade;
pub mod writers;

use std::error::Error;

pub use postgres_protocol::escape::{escape_identifier as identifier, escape_literal as literal};
use tokio_postgres::types::{FromSql, PgLsn, Type};

use crate::outbox::lsn::Lsn;

/// The remedy for a slot that can no longer be trusted to have carried every row.
pub const RESET: &str = "`outbox-cdc slot reset` repairs it and sends what was missed from the table";

impl FromSql<'_> for Lsn {
    fn from_sql(kind: &Type, raw: &[u8]) -> Result<Self, Box<dyn Error + Sync + Send>> {
        PgLsn::from_sql(kind, raw).map(|lsn| Lsn(lsn.into()))
    }

    fn accepts(kind: &Type) -> bool {
        *kind == Type::PG_LSN
    }
}
