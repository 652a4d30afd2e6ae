//! Failures that are not about one message, by what the caller should do about them.

use std::fmt;

use super::printable;

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Clone, Debug)]
pub enum Failure {
    /// A server or the network is away. Time alone may cure it.
    Outage(Report),
    /// A statement gave way to another session's lock, or ran out of time. The connection is still good.
    Contention(Report),
    /// The server has no connection or WAL sender to spare. Time alone may cure it.
    Overloaded(Report),
    /// Another process has taken over the slot. This one starts again, as a standby if need be.
    Superseded(Report),
    /// The server has no replication slot to spare.
    NoFreeSlot(Report),
    /// The password or the token was not accepted. A relay that has been running tries again, since it may be
    /// halfway through a rotation.
    LoginRefused(Report),
    /// The two ends could not agree on encryption or on a way to log in.
    Handshake(Report),
    /// A connection pooler is in between, and would not pass on the session's settings.
    Pooler(Report),
    /// The role may not do this.
    Denied(Report),
    /// The outbox table does not exist, which `--wait-for-table` waits out.
    NoTable(Report),
    /// A row in the WAL cannot be made into a message. What came before it can still be delivered.
    Unmappable(Report),
    /// Anything else that only an operator can put right.
    Operator(Report),
}

/// What an operator is told.
#[derive(Clone, Debug)]
pub struct Report {
    pub cause: String,
    pub remedy: Option<String>,
}

impl Report {
    pub fn new(cause: impl fmt::Display, remedy: impl fmt::Display) -> Self {
        Self { cause: cause.to_string(), remedy: Some(remedy.to_string()) }
    }

    pub fn without_remedy(cause: impl fmt::Display) -> Self {
        Self { cause: cause.to_string(), remedy: None }
    }
}

macro_rules! report_of {
    ($failure:expr) => {
        match $failure {
            Failure::Outage(report)
            | Failure::Contention(report)
            | Failure::Overloaded(report)
            | Failure::Superseded(report)
            | Failure::NoFreeSlot(report)
            | Failure::LoginRefused(report)
            | Failure::Handshake(report)
            | Failure::Pooler(report)
            | Failure::Denied(report)
            | Failure::NoTable(report)
            | Failure::Unmappable(report)
            | Failure::Operator(report) => report,
        }
    };
}

impl Failure {
    pub fn outage(cause: impl fmt::Display) -> Self {
        Self::Outage(Report::without_remedy(cause))
    }

    pub fn operator(cause: impl fmt::Display, remedy: impl fmt::Display) -> Self {
        Self::Operator(Report::new(cause, remedy))
    }

    /// Whether time alone may cure it.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Outage(_) | Self::Contention(_) | Self::Overloaded(_) | Self::Superseded(_))
    }

    pub fn cause(&self) -> &str {
        &report_of!(self).cause
    }

    pub fn remedy(&self) -> Option<&str> {
        report_of!(self).remedy.as_deref()
    }

    /// Hands the failure to an operator, with what to do about it.
    pub fn needs(self, remedy: impl fmt::Display) -> Self {
        Self::operator(self.cause(), remedy)
    }

    /// The same kind of failure, with another remedy.
    pub fn with_remedy(mut self, remedy: impl fmt::Display) -> Self {
        report_of!(&mut self).remedy = Some(remedy.to_string());
        self
    }

    pub fn during(mut self, activity: impl fmt::Display) -> Self {
        let report = report_of!(&mut self);
        report.cause = format!("{activity}: {}", report.cause);
        self
    }

    /// For a command, which reports an outage where the relay would wait it out.
    pub fn or_check_server(self) -> Self {
        match self.remedy() {
            Some(_) => self,
            None => self.with_remedy("check that the server is running, and that the URL names it"),
        }
    }

    /// Replaces the remedy if the cause is a missing privilege.
    pub fn if_denied(self, remedy: impl fmt::Display) -> Self {
        if matches!(self, Self::Denied(_)) { self.with_remedy(remedy) } else { self }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(self.cause()))?;
        match self.remedy() {
            Some(remedy) => write!(f, ". Fix: {}", printable(remedy)),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Failure {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_text_cannot_drive_a_terminal() {
        assert_eq!(Failure::outage("a\x1b[2J\nb").to_string(), "a\\u{1b}[2J\\nb");
    }
}
