//! The one place that sorts failures: try again, this message is refused, or an operator is needed.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::printable;

pub type Result<T> = std::result::Result<T, Failure>;

/// A failure that is not about one message.
#[derive(Clone, Debug)]
pub struct Failure {
    /// Time alone may cure it. Otherwise it needs an operator.
    pub transient: bool,
    pub cause: String,
    pub remedy: Option<String>,
    pub sqlstate: Option<String>,
}

impl Failure {
    pub fn retry(cause: impl fmt::Display) -> Self {
        Self { transient: true, cause: cause.to_string(), remedy: None, sqlstate: None }
    }

    pub fn operator(cause: impl fmt::Display, remedy: impl fmt::Display) -> Self {
        Self::retry(cause).needs(remedy)
    }

    /// Hands the failure to an operator, with what to do about it.
    pub fn needs(self, remedy: impl fmt::Display) -> Self {
        Self { transient: false, remedy: Some(remedy.to_string()), ..self }
    }

    pub fn during(self, activity: impl fmt::Display) -> Self {
        Self { cause: format!("{activity}: {}", self.cause), ..self }
    }

    /// For a command, which reports an outage where the relay would wait it out.
    pub fn or_check_server(self) -> Self {
        let remedy = self.remedy.or_else(|| Some("check that the server is running, and that the URL names it".into()));
        Self { remedy, ..self }
    }

    /// The role may not do this, or may not write at all.
    pub fn is_denial(&self) -> bool {
        matches!(self.sqlstate.as_deref(), Some("42501" | "25006"))
    }

    /// Replaces the remedy if the cause is a missing privilege.
    pub fn if_denied(self, remedy: impl fmt::Display) -> Self {
        if self.is_denial() { self.needs(remedy) } else { self }
    }

    /// Sorts an error from Postgres. Its DETAIL is left out on purpose: it can quote a row.
    pub fn postgres(sqlstate: &str, message: &str, hint: Option<&str>) -> Self {
        let failure = Self { sqlstate: Some(sqlstate.into()), ..Self::retry(message) };
        let remedy = match sqlstate {
            _ if message.contains("unsupported startup parameter") => {
                "a connection pooler such as PgBouncer is in between; point --database-url at Postgres itself"
            }
            "28P01" => "correct the user or password in --database-url",
            "28000" => "correct the user or sslmode in --database-url, or admit this connection in pg_hba.conf",
            "3D000" => "correct the database name in --database-url",
            "42501" => "`outbox-cdc init --sql` prints the grants that the role needs",
            "53400" => "raise max_replication_slots and restart Postgres, or drop a slot that is not in use",
            // Contention, cancellation, a lost race for the slot, and a server that turned read-only.
            "40001" | "40P01" | "55006" | "55P03" | "25006" | "25P03" | "58030" => return failure,
            // Connection faults, exhausted resources, shutdown and start-up.
            _ if ["08", "53", "57"].iter().any(|class| sqlstate.starts_with(class)) => return failure,
            _ => hint.unwrap_or("run `outbox-cdc doctor`"),
        };
        failure.needs(remedy)
    }

    /// Sorts the reply with which RabbitMQ closed, or declined, an AMQP connection.
    pub fn amqp_connection(code: u16, text: &str) -> Self {
        let failure = Self::retry(text);
        match code {
            403 => failure.needs("correct the user or password in --amqp-url"),
            530 if !text.contains("limit") => {
                failure.needs("correct the vhost in --amqp-url, or grant access with `rabbitmqctl set_permissions`")
            }
            _ => failure,
        }
    }

    /// Sorts an answer of the stream protocol other than "OK".
    pub fn stream(code: &rabbitmq_stream_protocol::ResponseCode) -> Self {
        use rabbitmq_stream_protocol::ResponseCode as Code;
        let failure = Self::retry(format!("the broker answered {code:?}"));
        match code {
            Code::AuthenticationFailure
            | Code::AuthenticationFailureLoopback
            | Code::SaslMechanismNotSupported
            | Code::SaslError => failure.needs("correct the user or password in --stream-url"),
            Code::VirtualHostAccessFailure => failure.needs("correct the vhost in --stream-url, or grant access to it"),
            Code::AccessRefused => {
                failure.needs("let the broker user create and write to the stream, with `rabbitmqctl set_permissions`")
            }
            Code::PreconditionFailed => {
                failure.needs("check that --stream is a valid name, and not that of another kind of queue")
            }
            _ => failure,
        }
    }

    /// Sorts a failed read, write or handshake. A certificate that was rejected will be rejected again.
    pub fn io(error: &std::io::Error) -> Self {
        let failure = Self::retry(error);
        match error.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>()) {
            Some(rustls::Error::InvalidCertificate(_)) => {
                failure.needs("name the CA that signed the server's certificate, and a host name that it lists")
            }
            Some(rustls::Error::AlertReceived(rustls::AlertDescription::InternalError)) | None => failure,
            Some(rustls::Error::AlertReceived(_)) => {
                failure.needs("the server declined the TLS handshake; check the client certificate and key")
            }
            Some(_) => failure.needs("check that this port speaks TLS 1.2 or later"),
        }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::io(&error)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.cause))?;
        self.remedy.iter().try_for_each(|remedy| write!(f, ". Fix: {}", printable(remedy)))
    }
}

impl std::error::Error for Failure {}

/// Why one message cannot be delivered, although the broker is there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub reason: Reason,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Unroutable,
    Rejected,
    Forbidden,
    TooLarge,
    Invalid,
    NoDestination,
}

impl Reason {
    pub const ALL: [Reason; 6] =
        [Self::Unroutable, Self::Rejected, Self::Forbidden, Self::TooLarge, Self::Invalid, Self::NoDestination];

    pub fn name(self) -> &'static str {
        match self {
            Self::Unroutable => "unroutable",
            Self::Rejected => "rejected",
            Self::Forbidden => "forbidden",
            Self::TooLarge => "too_large",
            Self::Invalid => "invalid",
            Self::NoDestination => "no_destination",
        }
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Self::Unroutable => "bind a queue to the exchange for this routing key, or pass --allow-unroutable",
            Self::Rejected => "a bound queue is full or unavailable: drain it, raise its limit or bring it back",
            Self::Forbidden => "let the broker user write to the exchange, with `rabbitmqctl set_permissions`",
            Self::TooLarge => {
                "raise the broker's size limit, or once it is held shrink it with `outbox-cdc held retry`"
            }
            Self::Invalid => "once it is held, correct it with `outbox-cdc held retry`, or discard it",
            Self::NoDestination => "declare the exchange and bind a queue to it",
        }
    }
}

impl Refusal {
    pub fn new(reason: Reason, detail: impl fmt::Display) -> Self {
        Self { reason, detail: detail.to_string() }
    }

    /// Sorts the reply with which RabbitMQ closed a channel. `None` means that no message is to blame.
    pub fn amqp_channel(code: u16, text: &str) -> Option<Self> {
        let reason = match code {
            403 => Reason::Forbidden,
            404 => Reason::NoDestination,
            311 => Reason::TooLarge,
            406 if text.contains("message size") => Reason::TooLarge,
            406 => Reason::Invalid,
            _ => return None,
        };
        Some(Self::new(reason, text))
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.reason.name(), printable(&self.detail))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outages_are_retried_and_mistakes_are_not() {
        for outage in ["57P01", "57P03", "08006", "53300", "55006"] {
            assert!(Failure::postgres(outage, "", None).transient, "{outage}");
        }
        for mistake in ["28P01", "3D000", "42501", "53400", "55000", "58P01"] {
            assert!(!Failure::postgres(mistake, "", None).transient, "{mistake}");
        }
        assert!(Failure::amqp_connection(320, "CONNECTION_FORCED").transient);
        assert!(Failure::amqp_connection(530, "connection limit (1) is reached").transient);
        assert!(!Failure::amqp_connection(530, "vhost x not found").transient);
        assert_eq!(Refusal::amqp_channel(541, "INTERNAL_ERROR"), None);
    }

    #[test]
    fn users_text_cannot_drive_a_terminal() {
        assert_eq!(Failure::retry("a\x1b[2J\nb").to_string(), "a\\u{1b}[2J\\nb");
    }
}
