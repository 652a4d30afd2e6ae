//! Sorts a failed read, write or TLS handshake into a kind of failure.

use crate::outbox::failure::{Failure, Report};

/// A certificate that was rejected will be rejected again.
pub fn classify(error: &std::io::Error) -> Failure {
    let remedy = match error.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>()) {
        Some(rustls::Error::InvalidCertificate(_)) => {
            "name the CA that signed the server's certificate, and a host name that it lists"
        }
        Some(rustls::Error::AlertReceived(rustls::AlertDescription::InternalError)) | None => {
            return Failure::outage(error);
        }
        Some(rustls::Error::AlertReceived(_)) => {
            "the server declined the TLS handshake; check the client certificate and key"
        }
        Some(_) => "check that this port speaks TLS 1.2 or later",
    };
    Failure::Handshake(Report::new(error, remedy))
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        classify(&error)
    }
}
