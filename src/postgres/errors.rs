//! Sorts what Postgres reports into kinds of failure, by SQLSTATE. The text may be in any language.

use std::error::Error;

use crate::outbox::failure::{Failure, Report};

/// The error's DETAIL is left out on purpose: it can quote a row.
pub fn classify(sqlstate: &str, message: &str, hint: Option<&str>) -> Failure {
    let bare = || Report::without_remedy(message);
    let fix = |remedy: &str| Report::new(message, remedy);
    // The names of settings are the same in every language.
    let names = |setting: &str| message.contains(setting) || hint.is_some_and(|hint| hint.contains(setting));
    match sqlstate {
        _ if message.contains("unsupported startup parameter") => pooler(),

        "28P01" => Failure::LoginRefused(fix("correct the user or password in --database-url")),
        // pg_hba.conf, a role that is missing or may not log in, and every refusal by LDAP, PAM or a certificate.
        "28000" => Failure::LoginRefused(fix(
            "correct the user, password or sslmode in --database-url, or admit this connection in pg_hba.conf",
        )),
        "3D000" => Failure::Operator(fix("correct the database name in --database-url")),
        "42501" => Failure::Denied(fix("`outbox-cdc init --sql` prints the grants that the role needs")),

        "53400" if names("max_replication_slots") => Failure::NoFreeSlot(fix(
            "raise max_replication_slots and restart Postgres, or drop a slot that is not in use",
        )),
        "53400" if names("temp_file_limit") => Failure::Operator(fix(
            "have an administrator raise it for the relay's role, with ALTER ROLE ... SET temp_file_limit",
        )),
        "53400" => Failure::Operator(fix(hint.unwrap_or("raise that limit in the configuration of Postgres"))),
        "53300" if names("max_wal_senders") => {
            Failure::Overloaded(fix("if it lasts, raise max_wal_senders and restart Postgres"))
        }
        "53300" => Failure::Overloaded(fix(
            "if it lasts, raise max_connections, or the connection limit of the role or the database",
        )),
        "53100" => Failure::Outage(fix("free some disk space on the database server")),

        // A serialization failure, a deadlock, lock_timeout, and statement_timeout or a cancel request.
        "40001" | "40P01" | "55P03" | "57014" => Failure::Contention(bare()),

        // Start-up, shutdown and recovery. A standby with hot_standby off says this for ever.
        "57P03" => Failure::Outage(fix("wait for it to start; if it is a standby, name the primary in --database-url")),
        // A lost race for the slot, a server that turned read-only, a transaction that was idle or open for too
        // long, a disk fault, and old_snapshot_threshold before Postgres 17.
        "55006" | "25006" | "25P03" | "25P04" | "58030" | "72000" => Failure::Outage(bare()),
        // Connection faults, exhausted resources, and an operator's intervention.
        _ if ["08", "53", "57"].iter().any(|class| sqlstate.starts_with(class)) => Failure::Outage(bare()),

        // A missing schema, table or column.
        "3F000" | "42P01" | "42703" => Failure::Operator(fix(
            "if that is part of the outbox table, `outbox-cdc doctor` shows what the relay needs of it; otherwise \
             the Postgres log has the statement",
        )),
        "22021" | "22P05" => Failure::Operator(fix(
            "a value is not valid in the database's encoding, or has no equivalent in it; correct that value",
        )),
        "XX001" | "XX002" => Failure::Operator(fix("Postgres has found corrupt data; its log says where")),
        _ => match hint {
            Some(hint) => Failure::Operator(fix(hint)),
            None => {
                Failure::Operator(fix(&format!("the Postgres log has the details of this error, SQLSTATE {sqlstate}")))
            }
        },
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

pub fn pooler() -> Failure {
    Failure::Pooler(Report::new(
        "a connection pooler such as PgBouncer is in between, and the WAL cannot be read through one",
        "point --database-url at Postgres itself; where that is not possible, use --source poll",
    ))
}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Self {
        if let Some(reported) = error.as_db_error() {
            // A migration changed a column's type under a prepared statement. A new connection prepares it anew.
            if reported.code().code() == "0A000" && reported.routine() == Some("RevalidateCachedQuery") {
                return Failure::outage(reported.message());
            }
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
        for outage in ["57P01", "57P03", "08006", "53300", "55006", "25P04", "72000"] {
            assert!(classify(outage, "", None).is_transient(), "{outage}");
        }
        for mistake in ["28P01", "3D000", "42501", "53400", "55000", "58P01"] {
            assert!(!classify(mistake, "", None).is_transient(), "{mistake}");
        }
    }

    #[test]
    fn a_statement_that_gave_way_is_contention() {
        for sqlstate in ["55P03", "57014", "40P01", "40001"] {
            assert!(matches!(classify(sqlstate, "", None), Failure::Contention(_)), "{sqlstate}");
        }
    }
}
