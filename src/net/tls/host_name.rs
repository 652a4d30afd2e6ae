//! Matches a certificate to a host by libpq's rules. OpenSSL's own never find an address in the common name.

use std::net::IpAddr;

use openssl::{nid::Nid, x509::X509Ref};

use crate::outbox::failure::{Failure, Report, Result};

#[derive(Default)]
struct Names {
    dns: Vec<String>,
    addresses: Vec<IpAddr>,
    common: Option<String>,
}

pub fn check(certificate: Option<&X509Ref>, host: &str) -> Result<()> {
    let names = certificate.map(Names::of).unwrap_or_default();
    if names.cover(host) {
        return Ok(());
    }
    let mut listed = names.dns;
    listed.extend(names.addresses.iter().map(IpAddr::to_string));
    if listed.is_empty() {
        listed.extend(names.common);
    }
    Err(Failure::Handshake(Report::new(
        format!("the server's certificate is not valid for name {host}; it lists [{}]", listed.join(", ")),
        "connect by a name that the certificate lists",
    )))
}

impl Names {
    fn of(certificate: &X509Ref) -> Self {
        let common = certificate.subject_name().entries_by_nid(Nid::COMMONNAME).next();
        let common = common.map(|entry| String::from_utf8_lossy(entry.data().as_slice()).into_owned());
        let mut names = Self { common, ..Self::default() };
        for name in certificate.subject_alt_names().into_iter().flatten() {
            if let Some(dns) = name.dnsname() {
                names.dns.push(dns.to_owned());
            } else if let Some(address) = name.ipaddress().and_then(address) {
                names.addresses.push(address);
            }
        }
        names
    }

    fn cover(&self, host: &str) -> bool {
        let address = host.parse::<IpAddr>().ok();
        if address.is_some_and(|address| self.addresses.contains(&address)) {
            return true;
        }
        if self.dns.iter().any(|pattern| matches(pattern, host)) {
            return true;
        }
        // The common name counts only where the certificate lists no name of the host's kind.
        let lists_its_kind = if address.is_some() { !self.addresses.is_empty() } else { !self.dns.is_empty() };
        !lists_its_kind && self.common.as_ref().is_some_and(|pattern| matches(pattern, host))
    }
}

fn address(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

/// A leading `*` stands for exactly one label of a name.
fn matches(pattern: &str, host: &str) -> bool {
    let host = host.strip_suffix('.').unwrap_or(host);
    match (pattern.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((label, rest))) => {
            !label.is_empty() && rest.eq_ignore_ascii_case(domain) && host.parse::<IpAddr>().is_err()
        }
        _ => pattern.eq_ignore_ascii_case(host),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_stands_for_one_label() {
        assert!(matches("*.example.com", "DB.Example.com"));
        for other in ["example.com", "a.db.example.com", ".example.com", "db.example.org"] {
            assert!(!matches("*.example.com", other), "{other}");
        }
        assert!(!matches("*.0.0.1", "127.0.0.1"));
    }

    #[test]
    fn the_common_name_counts_only_without_a_name_of_the_hosts_kind() {
        let common = |name: &str| Names { common: Some(name.into()), ..Names::default() };
        assert!(common("db").cover("db"));
        assert!(!Names { dns: vec!["other".into()], ..common("db") }.cover("db"));
        assert!(Names { dns: vec!["other".into()], ..common("127.0.0.1") }.cover("127.0.0.1"));
        assert!(!Names { addresses: vec![[127, 0, 0, 2].into()], ..common("127.0.0.1") }.cover("127.0.0.1"));
    }
}
