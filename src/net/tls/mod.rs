//! TLS clients, with the levels of checking that libpq has.
//!
//! The library is OpenSSL, as in libpq. rustls refuses certificates that psql accepts, such as those of X.509
//! version 1, which the recipe in the Postgres manual makes.

mod files;
mod host_name;

use std::{net::IpAddr, path::PathBuf, pin::Pin};

use openssl::{
    error::ErrorStack,
    hash::MessageDigest,
    nid::Nid,
    ssl::{Ssl, SslContext, SslContextBuilder, SslMethod, SslMode, SslRef, SslVerifyMode, SslVersion},
    x509::{X509VerifyResult, verify::X509VerifyFlags},
};
use tokio_openssl::SslStream;

use super::{errors, wire::Socket};
use crate::outbox::failure::{Failure, Report, Result};

#[derive(Clone, Default)]
pub struct TlsSettings {
    pub trust: Trust,
    pub check_name: bool,
    /// The name to ask for and to check, where it is not the host's.
    pub server_name: Option<String>,
    /// Leaves the server's name out of the handshake.
    pub omit_sni: bool,
    pub identity: Option<Identity>,
    pub min_version: Version,
    pub max_version: Option<Version>,
    /// The application protocol to announce, behind a byte with its length.
    pub alpn: Option<&'static [u8]>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Trust {
    #[default]
    System,
    File(PathBuf),
    /// Encrypts without knowing for whom, as `sslmode=require` does.
    Anyone,
}

/// The client's certificate. Has no `Debug`, because it holds a password.
#[derive(Clone)]
pub struct Identity {
    pub certificate: PathBuf,
    /// The same file as the certificate, if that holds both.
    pub key: PathBuf,
    /// Empty if the key is not encrypted.
    pub password: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Version {
    #[default]
    Tls12,
    Tls13,
}

impl From<Version> for SslVersion {
    fn from(version: Version) -> Self {
        match version {
            Version::Tls12 => Self::TLS1_2,
            Version::Tls13 => Self::TLS1_3,
        }
    }
}

/// All that one handshake with one host needs.
pub struct Connector {
    session: Ssl,
    /// What the server's certificate must list.
    expected_name: Option<String>,
}

impl TlsSettings {
    /// Reads the files, so that each connection uses the certificates of the moment.
    pub fn connector(&self, host: &str) -> Result<Connector> {
        let name = self.server_name.as_deref().unwrap_or(host);
        let mut context = SslContext::builder(SslMethod::tls_client())?;
        context.set_min_proto_version(Some(self.min_version.into()))?;
        context.set_max_proto_version(self.max_version.map(Into::into))?;
        // A write that had to wait is tried again from a buffer that may have grown, and so moved.
        context.set_mode(SslMode::AUTO_RETRY | SslMode::ACCEPT_MOVING_WRITE_BUFFER | SslMode::ENABLE_PARTIAL_WRITE);
        context.set_read_ahead(true);
        if let Some(protocol) = self.alpn {
            context.set_alpn_protos(protocol)?;
        }
        self.trust.apply(&mut context)?;
        if let Some(identity) = &self.identity {
            files::present(identity, &mut context)?;
        }
        let mut session = Ssl::new(&context.build())?;
        let is_dns_name = name.parse::<IpAddr>().is_err() && !name.contains('\0');
        if is_dns_name && !self.omit_sni {
            session.set_hostname(name)?;
        }
        Ok(Connector { session, expected_name: self.check_name.then(|| name.to_owned()) })
    }
}

impl Trust {
    fn apply(&self, context: &mut SslContextBuilder) -> Result<()> {
        match self {
            Self::Anyone => return Ok(()),
            Self::System => context.set_default_verify_paths()?,
            Self::File(path) => {
                for certificate in files::certificates(path)? {
                    context.cert_store_mut().add_cert(certificate)?;
                }
                // Whatever the file holds is trusted, be it an intermediate CA or the server's own certificate.
                context.verify_param_mut().set_flags(X509VerifyFlags::PARTIAL_CHAIN)?;
            }
        }
        context.set_verify(SslVerifyMode::PEER);
        Ok(())
    }
}

impl Connector {
    pub async fn handshake<S: Socket>(self, socket: S) -> Result<SslStream<S>> {
        let mut stream = SslStream::new(self.session, socket)?;
        if let Err(error) = Pin::new(&mut stream).connect().await {
            let verdict = stream.ssl().verify_result();
            if stream.ssl().verify_mode() == SslVerifyMode::NONE || verdict == X509VerifyResult::OK {
                return Err(errors::during_handshake(&error));
            }
            return Err(Failure::Handshake(Report::new(
                format!("the server's certificate is not trusted: {}", verdict.error_string()),
                "name the CA that signed it in the URL, as sslrootcert for Postgres or cacertfile for RabbitMQ, and \
                 check that it has not expired",
            )));
        }
        if let Some(name) = &self.expected_name {
            host_name::check(stream.ssl().peer_certificate().as_deref(), name)?;
        }
        Ok(stream)
    }
}

/// What SCRAM binds a login to: the server's certificate, hashed as RFC 5929 says.
pub fn end_point_hash(session: &SslRef) -> Option<Vec<u8>> {
    let certificate = session.peer_certificate()?;
    let digest = match certificate.signature_algorithm().object().nid().signature_algorithms()?.digest {
        Nid::MD5 | Nid::SHA1 => MessageDigest::sha256(),
        other => MessageDigest::from_nid(other)?,
    };
    Some(certificate.digest(digest).ok()?.to_vec())
}

impl From<ErrorStack> for Failure {
    fn from(stack: ErrorStack) -> Self {
        let cause = format!("cannot set up TLS: {}", errors::reason(&stack));
        Self::operator(cause, "check the URL's TLS options, and this machine's OpenSSL configuration")
    }
}
