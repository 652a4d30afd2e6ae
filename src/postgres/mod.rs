//! Everything that talks to Postgres.

pub mod backlog;
pub mod conninfo;
pub mod continuity;
pub mod framing;
pub mod lock;
pub mod name;
pub mod outbox_table;
pub mod pgoutput;
pub mod prune;
pub mod publication;
pub mod reader;
pub mod replication;
pub mod scan;
pub mod server;
pub mod settings;
pub mod slot;
pub mod state;
pub mod statements;
pub mod table;
pub mod writers;

use std::error::Error;

pub use postgres_protocol::escape::{escape_identifier as identifier, escape_literal as literal};
use tokio_postgres::types::{FromSql, PgLsn, Type};

use crate::outbox::{failure::Failure, lsn::Lsn};

/// The remedy for a slot that can no longer be trusted to have carried every row.
pub const RESET: &str = "`outbox-cdc slot reset` repairs it and sends what was missed from the table";

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Self {
        if let Some(reported) = error.as_db_error() {
            return Failure::postgres(reported.code().code(), reported.message(), reported.hint());
        }
        match error.source() {
            Some(source) => match source.downcast_ref::<std::io::Error>() {
                Some(io) => Failure::io(io),
                // The client's own objections: no password, no TLS, no channel binding.
                None => {
                    Failure::operator(format!("{error}: {source}"), "correct --database-url, or the server's settings")
                }
            },
            None => Failure::retry(error),
        }
    }
}

impl FromSql<'_> for Lsn {
    fn from_sql(kind: &Type, raw: &[u8]) -> Result<Self, Box<dyn Error + Sync + Send>> {
        PgLsn::from_sql(kind, raw).map(|lsn| Lsn(lsn.into()))
    }

    fn accepts(kind: &Type) -> bool {
        *kind == Type::PG_LSN
    }
}
