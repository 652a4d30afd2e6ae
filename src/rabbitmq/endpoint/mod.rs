//! Broker URLs. No error quotes the URL.

mod options;

use std::{fmt, time::Duration};

use percent_encoding::percent_decode_str;
use url::Url;

use crate::{
    net::{RESPONSE_TIMEOUT, tls::TlsSettings},
    outbox::failure::{Failure, Result},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Amqp,
    Stream,
}

impl Protocol {
    /// The plain and the encrypted scheme, each with its port.
    fn schemes(self) -> [(&'static str, u16); 2] {
        match self {
            Self::Amqp => [("amqp", 5672), ("amqps", 5671)],
            Self::Stream => [("rabbitmq-stream", 5552), ("rabbitmq-stream+tls", 5551)],
        }
    }
}

/// One node. Has no `Debug`, because it holds a password.
#[derive(Clone)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: String,
    pub vhost: String,
    pub tls: Option<TlsSettings>,
    /// Log in by the client certificate.
    pub external_auth: bool,
    pub heartbeat_seconds: u16,
    pub frame_max: Option<u32>,
    pub connect_timeout: Duration,
}

impl Endpoint {
    /// The SASL mechanism, and its response.
    pub fn credentials(&self) -> (&'static str, String) {
        if self.external_auth {
            ("EXTERNAL", "\0".into())
        } else {
            ("PLAIN", format!("\0{}\0{}", self.user, self.password))
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RabbitMQ at {}:{}", self.host, self.port)
    }
}

/// Whether a broker's version comes before `release`. One that cannot be read does not.
pub fn is_older(version: &str, release: [u32; 2]) -> bool {
    let numbers: Vec<u32> = version.split('.').map_while(|part| part.parse().ok()).collect();
    numbers.len() >= 2 && numbers[..2] < release[..]
}

/// Several nodes are several URLs with commas between them, or one URL with several hosts.
pub fn parse(text: &str, protocol: Protocol) -> Result<Vec<Endpoint>> {
    let mut urls: Vec<String> = Vec::new();
    for piece in text.split([',', '\n']).map(str::trim).filter(|piece| !piece.is_empty()) {
        match urls.last_mut() {
            Some(url) if !piece.contains("://") => url.extend([",", piece]),
            _ => urls.push(piece.into()),
        }
    }
    let nodes = urls.iter().flat_map(|url| one_for_each_host(url)).map(|url| node(&url, protocol));
    let nodes = nodes.collect::<std::result::Result<Vec<_>, _>>();
    nodes.and_then(|nodes| if nodes.is_empty() { Err("it is empty".into()) } else { Ok(nodes) }).map_err(|cause| {
        let flag = if protocol == Protocol::Amqp { "--amqp-url" } else { "--stream-url" };
        let (scheme, port) = protocol.schemes()[0];
        let remedy = format!(
            "write {scheme}://user:password@host:{port}/vhost, with / ? # and % in the password percent-encoded"
        );
        Failure::operator(format!("{flag} is not usable: {cause}"), remedy)
    })
}

fn one_for_each_host(url: &str) -> Vec<String> {
    let authority = url.find("://").map_or(0, |at| at + 3);
    let end = url[authority..].find(['/', '?']).map_or(url.len(), |at| authority + at);
    let start = url[..end].rfind('@').map_or(authority, |at| authority.max(at + 1));
    url[start..end].split(',').map(|host| [&url[..start], host, &url[end..]].concat()).collect()
}

fn node(text: &str, protocol: Protocol) -> std::result::Result<Endpoint, String> {
    let [plain, encrypted] = protocol.schemes();
    let wrong_scheme = || format!("it must start with {}:// or {}://", plain.0, encrypted.0);
    let url =
        Url::parse(text).map_err(|error| if text.contains("://") { error.to_string() } else { wrong_scheme() })?;
    let (scheme, port) =
        [plain, encrypted].into_iter().find(|(scheme, _)| *scheme == url.scheme()).ok_or_else(wrong_scheme)?;
    if url.fragment().is_some() || url.path().contains('@') {
        return Err("it has a stray # or @".into());
    }
    let decode = |part: &str, default: &str| {
        let decoded = percent_decode_str(part).decode_utf8().map_err(|_| "it is not UTF-8")?;
        Ok::<_, String>(if decoded.is_empty() { default.into() } else { decoded.into_owned() })
    };
    let mut node = Endpoint {
        host: decode(url.host_str().unwrap_or_default().trim_matches(['[', ']']), "localhost")?,
        port: url.port().unwrap_or(port),
        user: decode(url.username(), "guest")?,
        password: decode(url.password().unwrap_or_default(), if url.username().is_empty() { "guest" } else { "" })?,
        // By the letter a bare slash is the vhost "", but nobody who types it means that.
        vhost: decode(url.path().strip_prefix('/').unwrap_or_default(), "/")?,
        tls: None,
        external_auth: false,
        heartbeat_seconds: 10,
        frame_max: None,
        connect_timeout: RESPONSE_TIMEOUT,
    };
    options::apply(&url, scheme == encrypted.0, &mut node)?;
    Ok(node)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nodes(text: &str) -> Vec<String> {
        let describe =
            |node: Endpoint| format!("{}:{}@{}:{} {}", node.user, node.password, node.host, node.port, node.vhost);
        parse(text, Protocol::Amqp).unwrap().into_iter().map(describe).collect()
    }

    #[test]
    fn several_nodes_can_be_written_either_way() {
        let expected = ["u:a,b@one:5672 v", "u:a,b@::1:1 v"];
        assert_eq!(nodes("amqp://u:a,b@one/v, AMQP://u:a,b@[::1]:1/v"), expected);
        assert_eq!(nodes("amqp://u:a,b@one,[::1]:1/v"), expected);
    }

    #[test]
    fn every_spelling_of_the_default_vhost_is_one() {
        for url in ["amqp://h", "amqp://h/", "amqp://h/%2f", "amqp://h//"] {
            assert_eq!(nodes(url), ["guest:guest@h:5672 /"]);
        }
    }

    #[test]
    fn other_clients_options_keep_their_meaning() {
        let node = |options: &str| parse(&format!("amqps://h?{options}"), Protocol::Amqp).unwrap().remove(0);
        assert_eq!(node("frameMax=0x2000&channelMax=4").frame_max, Some(8192));
        assert_eq!(node("heartbeat_interval=30&blocked_connection_timeout=0.5").heartbeat_seconds, 30);
        assert_eq!(node("connection_timeout=0").connect_timeout, RESPONSE_TIMEOUT);
        assert!(node("auth_mechanism=external&auth_mechanism=plain").external_auth);
        assert!(!node("auth_mechanism=amqplain&auth_mechanism=external").external_auth);
        assert!(node("server_name_indication=disable").tls.unwrap().check_name);
        assert!(!node("server_name_indication=disable&cacertfile=ca").tls.unwrap().check_name);
    }

    #[test]
    fn what_cannot_be_honoured_is_refused_without_quoting_the_password() {
        for url in [
            "",
            "h:5672",
            "http://h",
            "amqp://u:se/cret@h",
            "amqp://u:1#cret@h",
            "amqp://h?cacertfile=x",
            "amqps://h?verify=perhaps",
            "amqps://h?ssl_options=cret",
            "amqp://h?auth_mechanism=gssapi",
        ] {
            assert!(!parse(url, Protocol::Amqp).err().unwrap().to_string().contains("cret"), "{url}");
        }
    }
}
