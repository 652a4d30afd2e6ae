//! Sorts what Postgres reports into kinds of failure, by SQLSTATE. The text may be in any language.

use std::error::Error;

use crate::outbox::failure::{Failure, Report};

/// The error's DETAIL is left out on purpose: it can quote a row.
pub fn classify(sqlstate: &str, message: &str, hint: Option<&str>) -> Failure {
    let bare = || Report::without_remedy(message);
    let fix = |remedy: &str| Report::new(message, remedy);
    match sqlstate {
        _ if message.contains("unsupported startup parameter") => Failure::Operator(fix(
            "a connection pooler such as PgBouncer is in between; point --database-url at Postgres itself",
        )),
        "28P01" => Failure::LoginRefused(fix("correct the user or password in --database-url")),
        "28000" => Failure::LoginRefused(fix(
            "correct the user, password or sslmode in --database-url, or admit this connection in pg_hba.conf",
        )),
        "3D000" => Failure::Operator(fix("correct the database name in --database-url")),
        "42501" => Failure::Denied(fix("`outbox-cdc init --sql` prints the grants that the role needs")),
        "53400" => Failure::NoFreeSlot(fix(
            "raise max_replication_slots and restart Postgres, or drop a slot that is not in use",
        )),
        "53300" => Failure::Overloaded(bare()),
        // A serialization failure, a deadlock, lock_timeout and statement_timeout.
        "40001" | "40P01" | "55P03" | "57014" => Failure::Contention(bare()),
        // A lost race for the slot, a server that turned read-only, an idle transaction, and a disk fault.
        "55006" | "25006" | "25P03" | "58030" => Failure::Outage(bare()),
        // Connection faults, exhausted resources, shutdown and start-up.
        _ if ["08", "53", "57"].iter().any(|class| sqlstate.starts_with(class)) => Failure::Outage(bare()),
        _ => Failure::Operator(fix(hint.unwrap_or("run `outbox-cdc doctor`"))),
    }
}

/// Whether pg_hba.conf turned the connection away before any password was asked for. A refused password can have
/// the same SQLSTATE, so this goes by the routine that raised it.
pub(super) fn is_refused_by_hba(error: &tokio_postgres::Error) -> bool {
    error.as_db_error().is_some_and(|reported| reported.routine() == Some("ClientAuthentication"))
}

pub(super) fn no_password() -> Failure {
    Failure::LoginRefused(Report::new(
        "the server asks for a password, and none was given",
        "put it in --database-url or PGPASSWORD, or in a line of the password file that matches this host and user",
    ))
}

pub(super) fn no_tls() -> Failure {
    Failure::Handshake(Report::new("the server does not support TLS", "turn ssl on in Postgres, or lower sslmode"))
}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Self {
        if let Some(reported) = error.as_db_error() {
            return classify(reported.code().code(), reported.message(), reported.hint());
        }
        let Some(source) = error.source() else { return Failure::outage(error) };
        if let Some(failure) = source.downcast_ref::<Failure>() {
            return failure.clone();
        }
        if let Some(io) = source.downcast_ref::<std::io::Error>() {
            return crate::net::errors::classify(io);
        }
        // The client's own objections have no codes.
        match source.to_string().as_str() {
            "password missing" => no_password(),
            "server does not support TLS" => no_tls(),
            _ => Failure::Handshake(Report::new(
                format!("{error}: {source}"),
                "correct --database-url, or the server's settings",
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outages_are_retried_and_mistakes_are_not() {
        for outage in ["57P01", "57P03", "08006", "53300", "55006"] {
            assert!(classify(outage, "", None).is_transient(), "{outage}");
        }
        for mistake in ["28P01", "3D000", "42501", "53400", "55000", "58P01"] {
            assert!(!classify(mistake, "", None).is_transient(), "{mistake}");
        }
    }
}
