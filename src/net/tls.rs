//! TLS client settings, with the levels of checking that libpq has.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
    version::{TLS12, TLS13},
};
use sha2::{Digest, Sha256, Sha384, Sha512};
use tokio_rustls::{TlsConnector, client::TlsStream};
use x509_cert::{
    Certificate,
    der::{
        Decode, Encode,
        oid::db::{rfc4519::COMMON_NAME, rfc5912},
    },
    ext::pkix::{SubjectAltName, name::GeneralName},
};

use super::wire::Socket;
use crate::outbox::failure::{Failure, Result};

#[derive(Clone, Debug, Default)]
pub struct TlsSettings {
    pub trust: Trust,
    pub check_name: bool,
    /// The client's certificate and key files.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub require_1_3: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Trust {
    #[default]
    System,
    File(PathBuf),
    /// Encrypts without knowing for whom, as `sslmode=require` does.
    Anyone,
}

impl TlsSettings {
    /// Reads the files, so that renewed certificates are used at the next connection.
    pub fn load(&self) -> Result<ClientConfig> {
        #[expect(deprecated, reason = "ring lacks only post-quantum key exchange, and builds without CMake")]
        let provider = Arc::new(crypto::ring::default_provider());
        let trusted = match &self.trust {
            Trust::System => Some(rustls_native_certs::load_native_certs().certs),
            Trust::File(path) => Some(certificates(path)?),
            Trust::Anyone => None,
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().flatten().cloned());
        let algorithms = provider.signature_verification_algorithms;
        let verifier = Arc::new(Verifier { trusted, roots, check_name: self.check_name, algorithms });
        let unusable =
            |error| Failure::operator(format!("TLS: {error}"), "check that the client key belongs to the certificate");
        let versions = [&TLS13, &TLS12];
        let builder = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(if self.require_1_3 { &versions[..1] } else { &versions })
            .map_err(unusable)?
            .dangerous()
            .with_custom_certificate_verifier(verifier);
        let Some((certificate, key)) = &self.identity else { return Ok(builder.with_no_client_auth()) };
        let key =
            PrivateKeyDer::from_pem_file(key).map_err(|error| unreadable(key, &error, "an unencrypted private key"))?;
        builder.with_client_auth_cert(certificates(certificate)?, key).map_err(unusable)
    }
}

pub async fn handshake<S: Socket>(config: Arc<ClientConfig>, host: &str, socket: S) -> std::io::Result<TlsStream<S>> {
    let name = ServerName::try_from(host.to_owned()).map_err(std::io::Error::other)?;
    TlsConnector::from(config).connect(name, socket).await
}

/// What SCRAM binds a login to: the server's certificate, hashed as RFC 5929 says.
pub fn end_point_hash(certificate: &CertificateDer<'_>) -> Option<Vec<u8>> {
    match decode(certificate).ok()?.signature_algorithm.oid {
        rfc5912::SHA_1_WITH_RSA_ENCRYPTION | rfc5912::SHA_256_WITH_RSA_ENCRYPTION | rfc5912::ECDSA_WITH_SHA_256 => {
            Some(Sha256::digest(certificate).to_vec())
        }
        rfc5912::SHA_384_WITH_RSA_ENCRYPTION | rfc5912::ECDSA_WITH_SHA_384 => {
            Some(Sha384::digest(certificate).to_vec())
        }
        rfc5912::SHA_512_WITH_RSA_ENCRYPTION => Some(Sha512::digest(certificate).to_vec()),
        _ => None,
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<std::result::Result<Vec<_>, _>>) {
        Ok(found) if found.is_empty() => Err(unreadable(path, &"it holds no certificate", "certificates")),
        Ok(found) => Ok(found),
        Err(error) => Err(unreadable(path, &error, "certificates")),
    }
}

fn unreadable(path: &Path, cause: &dyn std::fmt::Display, wanted: &str) -> Failure {
    Failure::operator(format!("cannot read {}: {cause}", path.display()), format!("name a PEM file with {wanted}"))
}

#[derive(Debug)]
struct Verifier {
    trusted: Option<Vec<CertificateDer<'static>>>,
    roots: RootCertStore,
    check_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> std::result::Result<ServerCertVerified, Error> {
        let Some(trusted) = &self.trusted else { return Ok(ServerCertVerified::assertion()) };
        let (parsed, fields) = (ParsedCertificate::try_from(presented)?, decode(presented)?.tbs_certificate);
        if trusted.iter().any(|root| root == presented) {
            // A self-signed certificate that serves as its own CA, which the Web PKI does not allow for.
            let valid = fields.validity.not_before.to_unix_duration().as_secs()
                ..=fields.validity.not_after.to_unix_duration().as_secs();
            if !valid.contains(&now.as_secs()) {
                return Err(CertificateError::Expired.into());
            }
        } else {
            verify_server_cert_signed_by_trust_anchor(&parsed, &self.roots, intermediates, now, self.algorithms.all)?;
        }
        // Like libpq, fall back on the common name only where the certificate lists no host.
        let lists_hosts =
            fields.get::<SubjectAltName>().map_err(|_| CertificateError::BadEncoding)?.is_some_and(|(_, names)| {
                names.0.iter().any(|name| matches!(name, GeneralName::DnsName(_) | GeneralName::IpAddress(_)))
            });
        let common_name = fields.subject.0.iter().flat_map(|part| part.0.iter()).find(|part| part.oid == COMMON_NAME);
        let is_common_name =
            common_name.is_some_and(|part| part.value.value().eq_ignore_ascii_case(name.to_str().as_bytes()));
        if self.check_name && (lists_hosts || !is_common_name) {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        presented: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> std::result::Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, presented, signature, &self.algorithms)
    }

    /// By the bare key, so that the modes which check nothing else also work with an X.509 v1 certificate.
    fn verify_tls13_signature(
        &self,
        message: &[u8],
        presented: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> std::result::Result<HandshakeSignatureValid, Error> {
        let key = decode(presented)?.tbs_certificate.subject_public_key_info.to_der();
        let key = key.map_err(|_| CertificateError::BadEncoding)?;
        crypto::verify_tls13_signature_with_raw_key(message, &key.into(), signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn decode(certificate: &CertificateDer<'_>) -> std::result::Result<Certificate, CertificateError> {
    Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)
}
