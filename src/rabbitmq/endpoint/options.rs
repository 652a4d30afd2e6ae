//! The options after the `?` of a broker URL: RabbitMQ's own, and those of amqplib, pika, aio-pika and Symfony.

use std::{path::PathBuf, time::Duration};

use url::Url;

use super::Endpoint;
use crate::net::{
    tls::{Identity, TlsSettings, Trust, Version},
    url_option::{boolean, is_tuning, normalized, unsupported},
};

/// What tunes the application's own client, beyond what [`is_tuning`] knows by a part of its name.
const IGNORED: [&str; 12] = [
    "channelmax",
    "requestedchannelmax",
    "locale",
    "name",
    "connectionname",
    "clientproperties",
    "connectionattempts",
    "tcpoptions",
    "failfast",
    "autosetup",
    "lazy",
    // It means something to a server only, and RabbitMQ's examples carry it.
    "failifnopeercert",
];

#[derive(Default)]
struct TlsOptions {
    authority: Option<PathBuf>,
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
    key_password: String,
    skips_verification: bool,
    server_name: Option<String>,
    min_version: Version,
}

pub fn apply(url: &Url, is_encrypted: bool, node: &mut Endpoint) -> Result<(), String> {
    let mut tls = TlsOptions::default();
    let mut mechanisms = Vec::new();
    for (written, value) in url.query_pairs() {
        let name = normalized(&written);
        let number = || whole_number(&value).ok_or_else(|| format!("{written} is no whole number"));
        match name.as_str() {
            "authmechanism" => mechanisms.push(value.to_ascii_lowercase()),
            "heartbeat" | "heartbeatinterval" | "requestedheartbeat" => {
                node.heartbeat_seconds = number()?.try_into().unwrap_or(u16::MAX);
            }
            "framemax" => node.frame_max = Some(number()?),
            "connectiontimeout" if number()? > 0 => node.connect_timeout = Duration::from_millis(number()?.into()),
            _ if tls.take(&name, &value)? => {
                if !is_encrypted {
                    return Err(format!("{written} needs amqps:// or rabbitmq-stream+tls://"));
                }
            }
            _ if is_tuning(&name) || IGNORED.contains(&name.as_str()) => {}
            _ => return Err(unsupported(&written)),
        }
    }
    if !mechanisms.is_empty() {
        // They are listed by preference. AMQPLAIN sends what PLAIN does, in another encoding.
        let usable = mechanisms.iter().find(|name| ["plain", "amqplain", "external"].contains(&name.as_str()));
        node.external_auth = usable.ok_or("auth_mechanism must be plain or external")? == "external";
    }
    if is_encrypted {
        node.tls = Some(tls.into_settings()?);
    }
    Ok(())
}

/// amqplib's examples are in hexadecimal.
fn whole_number(text: &str) -> Option<u32> {
    match text.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None => text.trim().parse().ok(),
    }
}

impl TlsOptions {
    /// Whether the option is one of these.
    fn take(&mut self, name: &str, value: &str) -> Result<bool, String> {
        match name {
            "cacertfile" | "cafile" | "cacert" => self.authority = Some(value.into()),
            "certfile" | "cert" => self.certificate = Some(value.into()),
            "keyfile" | "key" => self.key = Some(value.into()),
            "password" => self.key_password = value.into(),
            "verify" => {
                self.skips_verification = match value.to_ascii_lowercase().as_str() {
                    "verify_peer" => false,
                    "verify_none" => true,
                    other => !boolean(other).ok_or("verify must be verify_peer or verify_none")?,
                };
            }
            "noverifyssl" => self.skips_verification = boolean(value).ok_or("no_verify_ssl must be 1 or 0")?,
            "servernameindication" => self.server_name = Some(value.into()),
            "versions" if value.eq_ignore_ascii_case("tlsv1.3") => self.min_version = Version::Tls13,
            "versions" if value.to_ascii_lowercase().contains("tlsv1.2") => {}
            // Erlang's default once allowed one intermediate CA, and URLs raise it. OpenSSL's needs no raising.
            "depth" => {}
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn into_settings(self) -> Result<TlsSettings, String> {
        let identity = match (self.certificate, self.key) {
            (Some(certificate), key) => {
                let key = key.unwrap_or_else(|| certificate.clone());
                Some(Identity { certificate, key, password: self.key_password })
            }
            (None, Some(_)) => return Err("keyfile needs certfile".into()),
            (None, None) => None,
        };
        let omit_sni = self.server_name.as_deref() == Some("disable");
        let trust = match self.authority {
            _ if self.skips_verification => Trust::Anyone,
            Some(path) => Trust::File(path),
            None => Trust::System,
        };
        // Without the name Erlang checks only the CA. That proves nothing where the CA is a public one.
        let check_name = match trust {
            Trust::Anyone => false,
            Trust::File(_) => !omit_sni,
            Trust::System => true,
        };
        Ok(TlsSettings {
            trust,
            check_name,
            server_name: self.server_name.filter(|name| !omit_sni && !name.is_empty()),
            omit_sni,
            identity,
            min_version: self.min_version,
            ..TlsSettings::default()
        })
    }
}
