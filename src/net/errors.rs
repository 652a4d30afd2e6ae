//! Sorts a failed read, write or TLS handshake into a kind of failure.

use std::io;

use openssl::{error::ErrorStack, ssl};

use crate::outbox::failure::{Failure, Report};

/// OpenSSL's reason code for an alert from the peer is the alert's number plus this.
const ALERT_OFFSET: i32 = 1000;
const INTERNAL_ERROR_ALERT: i32 = ALERT_OFFSET + 80;
const PROTOCOL_VERSION_ALERT: i32 = ALERT_OFFSET + 70;
const UNEXPECTED_EOF: i32 = 294;
/// A failed handshake, a certificate that is bad, unsupported, revoked, expired or unknown, an unknown CA, access
/// denied, a bad signature, and a missing certificate.
const CERTIFICATE_ALERTS: [i32; 10] = [40, 42, 43, 44, 45, 46, 48, 49, 51, 116];

pub fn classify(error: &io::Error) -> Failure {
    let tls = error.get_ref().and_then(|inner| inner.downcast_ref::<ssl::Error>());
    match tls.and_then(ssl::Error::ssl_error) {
        // In TLS 1.3 the server's verdict on the client's certificate comes after the handshake.
        Some(stack) if is_certificate_alert(stack) => declined(stack),
        Some(stack) => Failure::outage(format!("TLS: {}", reason(stack))),
        None => Failure::outage(error),
    }
}

/// A handshake that was refused will be refused again. One that was cut off may not be.
pub(super) fn during_handshake(error: &ssl::Error) -> Failure {
    let Some(stack) = error.ssl_error() else { return Failure::outage(format!("the TLS handshake failed: {error}")) };
    let cause = format!("the TLS handshake failed: {}", reason(stack));
    match code(stack) {
        _ if is_certificate_alert(stack) => declined(stack),
        UNEXPECTED_EOF | INTERNAL_ERROR_ALERT => Failure::outage(cause),
        PROTOCOL_VERSION_ALERT => {
            Failure::Handshake(Report::new(cause, "allow the same TLS version, 1.2 or later, at both ends"))
        }
        _ => Failure::Handshake(Report::new(cause, "check that this port speaks TLS 1.2 or later")),
    }
}

/// OpenSSL's own words, without its codes and source lines.
pub(super) fn reason(stack: &ErrorStack) -> &'static str {
    stack.errors().first().and_then(openssl::error::Error::reason).unwrap_or("OpenSSL gives no reason")
}

fn code(stack: &ErrorStack) -> i32 {
    stack.errors().first().map_or(0, openssl::error::Error::reason_code)
}

fn is_certificate_alert(stack: &ErrorStack) -> bool {
    CERTIFICATE_ALERTS.contains(&(code(stack) - ALERT_OFFSET))
}

fn declined(stack: &ErrorStack) -> Failure {
    let cause = format!("the server declined the TLS handshake: {}", reason(stack));
    Failure::Handshake(Report::new(cause, "check the client certificate and key"))
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        classify(&error)
    }
}
