//! What the checks have found.

use serde::Serialize;

use crate::outbox::failure::{Failure, Result};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    /// Works today, and is a risk.
    Warning,
    /// The relay does not deliver, or would not.
    Fault,
}

#[derive(Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub detail: String,
    pub fix: Option<String>,
}

#[derive(Default)]
pub struct Findings(pub Vec<Finding>);

impl Findings {
    pub fn ok(&mut self, check: &'static str, detail: impl Into<String>) {
        self.0.push(Finding { check, level: Level::Ok, detail: detail.into(), fix: None });
    }

    pub fn warn(&mut self, check: &'static str, detail: impl Into<String>, fix: impl Into<String>) {
        self.0.push(Finding { check, level: Level::Warning, detail: detail.into(), fix: Some(fix.into()) });
    }

    pub fn fault(&mut self, check: &'static str, failure: Failure) {
        let failure = match failure {
            Failure::Contention(_) => {
                failure.needs("another session has the table locked; find it in pg_locks, and let it end")
            }
            _ => failure.or_check_server(),
        };
        let fix = failure.remedy().map(String::from);
        self.0.push(Finding { check, level: Level::Fault, detail: failure.cause().into(), fix });
    }

    /// Notes the result of a check, and hands on its value.
    pub fn note<T>(&mut self, check: &'static str, result: Result<T>, detail: impl FnOnce(&T) -> String) -> Option<T> {
        match result {
            Ok(value) => {
                self.ok(check, detail(&value));
                Some(value)
            }
            Err(failure) => {
                self.fault(check, failure);
                None
            }
        }
    }
}
