//! What `sslmode` and its companions ask for.

use std::path::{Path, PathBuf};

use tokio_postgres::config::{SslMode, SslNegotiation};

use super::options::{Options, home_file, invalid};
use crate::{
    net::tls::{Identity, TlsSettings, Trust, Version},
    outbox::failure::Result,
};

const MODES: [&str; 7] = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full", "no-verify"];

/// A server insists on this where TLS starts without asking.
const ALPN: &[u8] = b"\x0apostgresql";

pub struct Encryption {
    pub attempts: &'static [SslMode],
    pub negotiation: SslNegotiation,
    pub tls: TlsSettings,
}

pub fn read(options: &mut Options) -> Result<Encryption> {
    let mut mode = options.choice("sslmode", &MODES)?;
    let mut authority = options.path("sslrootcert");
    let mut certificate = options.path("sslcert");
    let key = options.path("sslkey").or_else(|| home_file(".postgresql/postgresql.key"));
    // libpq has no use for a certificate without a key. Prisma names the server's CA so.
    if certificate.is_some() && key.is_none() && authority.is_none() {
        authority = certificate.take();
        mode = mode.filter(|mode| *mode != "prefer").or(Some("require"));
    }
    let authority = authority.or_else(|| home_file(".postgresql/root.crt"));
    let is_system = authority.as_deref() == Some(Path::new("system"));
    let mode = mode.unwrap_or(if is_system { "verify-full" } else { "prefer" });
    let trust = match (mode, authority) {
        ("no-verify", _) => Trust::Anyone,
        ("verify-full", None) => Trust::System,
        ("verify-full", _) if is_system => Trust::System,
        // Anyone can get a certificate from a public CA, so with those only the host name proves anything.
        _ if is_system => return Err(invalid("with sslrootcert=system, sslmode must be verify-full")),
        ("verify-ca", None) => return Err(invalid("sslmode=verify-ca needs sslrootcert=FILE")),
        (_, Some(path)) => Trust::File(path),
        (_, None) => Trust::Anyone,
    };
    let attempts: &[SslMode] = match mode {
        "disable" => &[SslMode::Disable],
        "allow" => &[SslMode::Disable, SslMode::Prefer],
        "prefer" => &[SslMode::Prefer, SslMode::Disable],
        _ => &[SslMode::Require],
    };
    let is_direct = options.choice("sslnegotiation", &["postgres", "direct"])? == Some("direct");
    if is_direct && attempts != [SslMode::Require] {
        return Err(invalid("sslnegotiation=direct needs sslmode=require, or a stricter one"));
    }
    let oldest = options.choice("ssl_min_protocol_version", &["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"])?;
    let tls = TlsSettings {
        trust,
        check_name: mode == "verify-full",
        server_name: None,
        omit_sni: options.choice("sslsni", &["1", "0"])? == Some("0"),
        identity: identity(options, certificate, key)?,
        min_version: oldest.map(version).unwrap_or_default(),
        max_version: options.choice("ssl_max_protocol_version", &["TLSv1.2", "TLSv1.3"])?.map(version),
        alpn: is_direct.then_some(ALPN),
    };
    let negotiation = if is_direct { SslNegotiation::Direct } else { SslNegotiation::Postgres };
    Ok(Encryption { attempts, negotiation, tls })
}

fn version(name: &str) -> Version {
    if name == "TLSv1.3" { Version::Tls13 } else { Version::Tls12 }
}

fn identity(options: &mut Options, certificate: Option<PathBuf>, key: Option<PathBuf>) -> Result<Option<Identity>> {
    let password = options.text("sslpassword").unwrap_or_default();
    if options.choice("sslcertmode", &["allow", "disable"])? == Some("disable") {
        return Ok(None);
    }
    // JDBC takes the certificate from a key file that is named so.
    let archive = key.clone().filter(|key| key.extension().is_some_and(|ending| ending == "p12" || ending == "pfx"));
    match (certificate.or(archive).or_else(|| home_file(".postgresql/postgresql.crt")), key) {
        (Some(certificate), Some(key)) => Ok(Some(Identity { certificate, key, password })),
        (Some(_), None) => Err(invalid("sslcert needs sslkey")),
        (None, _) => Ok(None),
    }
}
