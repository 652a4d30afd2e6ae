//! Reads certificates and keys: PEM, and the DER and PKCS #12 files that Java, .NET and Prisma use.

use std::{fmt::Display, fs, path::Path};

use openssl::{
    pkcs12::Pkcs12,
    pkey::{PKey, Private},
    ssl::SslContextBuilder,
    x509::X509,
};

use super::Identity;
use crate::{
    net::{errors::reason, text_file},
    outbox::failure::{Failure, Report, Result},
};

const CERTIFICATES: &str = "name a PEM file with certificates";
const KEY: &str = "name a PEM file with a private key, and give its password in the URL if it is encrypted";

enum Contents {
    Pem(String),
    Der(Vec<u8>),
}

pub fn certificates(path: &Path) -> Result<Vec<X509>> {
    let found = match read(path, CERTIFICATES)? {
        Contents::Pem(text) => {
            X509::stack_from_pem(text.as_bytes()).map_err(|stack| unusable(path, reason(&stack), CERTIFICATES))?
        }
        Contents::Der(bytes) => X509::from_der(&bytes).into_iter().collect(),
    };
    if found.is_empty() {
        return Err(unusable(path, "it holds no certificate", CERTIFICATES));
    }
    Ok(found)
}

/// Makes the client show this certificate to a server that asks for one.
pub fn present(identity: &Identity, context: &mut SslContextBuilder) -> Result<()> {
    let (chain, key) = chain_and_key(identity)?;
    let refused = |stack| unusable(&identity.certificate, reason(&stack), "name a certificate and its own key");
    for (index, certificate) in chain.into_iter().enumerate() {
        if index == 0 {
            context.set_certificate(&certificate).map_err(refused)?;
        } else {
            context.add_extra_chain_cert(certificate).map_err(refused)?;
        }
    }
    context.set_private_key(&key).map_err(refused)?;
    context.check_private_key().map_err(refused)
}

fn chain_and_key(identity: &Identity) -> Result<(Vec<X509>, PKey<Private>)> {
    let no_key = || unusable(&identity.key, "it holds no private key, or the key's password is wrong", KEY);
    // Without a callback, OpenSSL would ask for a missing password on the terminal.
    let password = |buffer: &mut [u8]| {
        let length = identity.password.len().min(buffer.len());
        buffer[..length].copy_from_slice(&identity.password.as_bytes()[..length]);
        Ok(length)
    };
    let key = match read(&identity.key, KEY)? {
        Contents::Pem(text) => PKey::private_key_from_pem_callback(text.as_bytes(), password),
        Contents::Der(bytes) => {
            if let Ok(archive) = Pkcs12::from_der(&bytes) {
                return unpack(&archive, &identity.password).ok_or_else(no_key);
            }
            PKey::private_key_from_der(&bytes).or_else(|_| PKey::private_key_from_pkcs8_callback(&bytes, password))
        }
    };
    Ok((certificates(&identity.certificate)?, key.map_err(|_| no_key())?))
}

fn unpack(archive: &Pkcs12, password: &str) -> Option<(Vec<X509>, PKey<Private>)> {
    // The library panics on a password that is no C string.
    if password.contains('\0') {
        return None;
    }
    let parts = archive.parse2(password).ok()?;
    let mut chain = vec![parts.cert?];
    chain.extend(parts.ca.into_iter().flatten());
    Some((chain, parts.pkey?))
}

fn read(path: &Path, remedy: &str) -> Result<Contents> {
    let text = text_file::read(path).map_err(|error| unusable(path, error, remedy))?;
    if !text.contains("-----BEGIN ") {
        return fs::read(path).map(Contents::Der).map_err(|error| unusable(path, error, remedy));
    }
    // A block copied out of YAML is indented, and files that were joined keep their byte order marks.
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let lines: Vec<&str> = text.lines().map(|line| line.trim_start_matches('\u{feff}').trim()).collect();
    Ok(Contents::Pem(lines.join("\n")))
}

/// Counts as a refused login, since a running relay may have met the files halfway through their renewal.
fn unusable(path: &Path, cause: impl Display, remedy: &str) -> Failure {
    Failure::LoginRefused(Report::new(format!("cannot use {}: {cause}", path.display()), remedy))
}
