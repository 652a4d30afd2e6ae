//! A CA with a server and a client certificate, and a second CA that signed neither.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use openssl::{
    asn1::Asn1Time,
    bn::BigNum,
    hash::MessageDigest,
    pkey::{PKey, Private},
    rsa::Rsa,
    x509::{X509, X509Name},
};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};

use super::process::scratch;

/// `ca.crt`, `other-ca.crt`, and `.crt` and `.key` of `server` (localhost), `client` (relay) and `self-signed`.
pub fn file(name: &str) -> String {
    static DIRECTORY: LazyLock<PathBuf> = LazyLock::new(generate);
    DIRECTORY.join(name).display().to_string()
}

fn generate() -> PathBuf {
    let directory = scratch();
    let make = |file: &str, name: &str, hosts: &[&str], issuer: Option<&Issuer<'_, KeyPair>>| {
        let mut parameters = CertificateParams::new(hosts.iter().map(ToString::to_string).collect::<Vec<_>>()).unwrap();
        parameters.distinguished_name.push(DnType::CommonName, name);
        parameters.is_ca =
            if issuer.is_none() { IsCa::Ca(BasicConstraints::Unconstrained) } else { IsCa::ExplicitNoCa };
        let key = KeyPair::generate().unwrap();
        let certificate =
            issuer.map_or_else(|| parameters.self_signed(&key), |issuer| parameters.signed_by(&key, issuer));
        save(&directory, file, certificate.unwrap().pem().as_bytes(), key.serialize_pem().as_bytes());
        Issuer::new(parameters, key)
    };
    let authority = make("ca", "Test CA", &[], None);
    make("other-ca", "Other CA", &[], None);
    make("self-signed", "localhost", &[], None);
    make("server", "server", &["localhost"], Some(&authority));
    make("client", "relay", &[], Some(&authority));
    directory
}

/// X.509 version 1, with no extensions: `ca.crt`, and `.crt` and `.key` of `server` (localhost) and `client` (relay).
pub fn version_1_file(name: &str) -> String {
    static DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| {
        let directory = scratch();
        let authority = version_1(&directory, "ca", "Old CA", None);
        version_1(&directory, "server", "localhost", Some(&authority));
        version_1(&directory, "client", "relay", Some(&authority));
        directory
    });
    DIRECTORY.join(name).display().to_string()
}

type Signer = (X509, PKey<Private>);

fn version_1(directory: &Path, file: &str, common_name: &str, issuer: Option<&Signer>) -> Signer {
    let key = PKey::from_rsa(Rsa::generate(2048).unwrap()).unwrap();
    let mut name = X509Name::builder().unwrap();
    name.append_entry_by_text("CN", common_name).unwrap();
    let name = name.build();
    let mut builder = X509::builder().unwrap();
    builder.set_serial_number(&BigNum::from_u32(fastrand::u32(1..)).unwrap().to_asn1_integer().unwrap()).unwrap();
    builder.set_subject_name(&name).unwrap();
    builder.set_issuer_name(issuer.map_or(&name, |(certificate, _)| certificate.subject_name())).unwrap();
    builder.set_not_before(&Asn1Time::from_unix(0).unwrap()).unwrap();
    builder.set_not_after(&Asn1Time::days_from_now(2).unwrap()).unwrap();
    builder.set_pubkey(&key).unwrap();
    builder.sign(issuer.map_or(&key, |(_, key)| key), MessageDigest::sha256()).unwrap();
    let certificate = builder.build();
    assert_eq!(certificate.version(), 0, "versions count from zero");
    save(directory, file, &certificate.to_pem().unwrap(), &key.private_key_to_pem_pkcs8().unwrap());
    (certificate, key)
}

fn save(directory: &Path, file: &str, certificate: &[u8], key: &[u8]) {
    fs::write(directory.join(format!("{file}.crt")), certificate).unwrap();
    let key_file = directory.join(format!("{file}.key"));
    fs::write(&key_file, key).unwrap();
    // Postgres insists on a key that only its own user can read.
    fs::set_permissions(&key_file, fs::Permissions::from_mode(0o600)).unwrap();
    if rustix::process::geteuid().is_root() {
        super::process::run(std::process::Command::new("chown").arg("nobody").arg(&key_file));
    }
}
