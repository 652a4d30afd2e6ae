//! A CA with a server and a client certificate, and a second CA that signed neither.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf, sync::LazyLock};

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
        fs::write(directory.join(format!("{file}.crt")), certificate.unwrap().pem()).unwrap();
        let key_file = directory.join(format!("{file}.key"));
        fs::write(&key_file, key.serialize_pem()).unwrap();
        // Postgres insists on a key that only its own user can read.
        fs::set_permissions(&key_file, fs::Permissions::from_mode(0o600)).unwrap();
        if rustix::process::geteuid().is_root() {
            super::process::run(std::process::Command::new("chown").arg("nobody").arg(&key_file));
        }
        Issuer::new(parameters, key)
    };
    let authority = make("ca", "Test CA", &[], None);
    make("other-ca", "Other CA", &[], None);
    make("self-signed", "localhost", &[], None);
    make("server", "server", &["localhost"], Some(&authority));
    make("client", "relay", &[], Some(&authority));
    directory
}
