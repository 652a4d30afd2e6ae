//! How to reach Postgres and log in, from libpq's keywords. Each of those is enforced or refused.

mod encryption;
mod options;
mod passfile;

use std::{
    fmt,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio_postgres::config::{ChannelBinding, SslMode, SslNegotiation};

use self::options::{Options, home_file, invalid};
use crate::{
    net::{Keepalive, RESPONSE_TIMEOUT, tls::TlsSettings},
    outbox::failure::Result,
};

const DEFAULT_PORT: u16 = 5432;

/// Has no `Debug`, because it holds passwords.
#[derive(Clone)]
pub struct Settings {
    pub hosts: Vec<Host>,
    pub user: String,
    pub database: String,
    /// Command-line switches for the server's process.
    pub options: String,
    pub application_name: String,
    pub connect_timeout: Duration,
    pub keepalive: Keepalive,
    pub must_be_writable: bool,
    pub channel_binding: ChannelBinding,
    /// What to try over TCP, in order.
    pub attempts: &'static [SslMode],
    pub ssl_negotiation: SslNegotiation,
    pub tls: TlsSettings,
}

#[derive(Clone)]
pub struct Host {
    /// What the certificate must list, or the directory of a Unix socket.
    pub name: String,
    pub address: String,
    pub port: u16,
    pub password: Option<String>,
}

impl Host {
    pub fn socket_path(&self) -> Option<PathBuf> {
        self.address.starts_with('/').then(|| Path::new(&self.address).join(format!(".s.PGSQL.{}", self.port)))
    }

    /// Whether only the password can differ.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.name == other.name && self.address == other.address && self.port == other.port
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Postgres at {}:{}", self.name, self.port)
    }
}

impl Settings {
    pub fn parse(text: &str) -> Result<Self> {
        let mut options = Options::read(text)?;
        let user =
            options.text("user").or_else(|| whoami::username().ok()).ok_or_else(|| invalid("it names no user"))?;
        let database = options.text("dbname").unwrap_or_else(|| user.clone());
        let encryption = encryption::read(&mut options)?;
        let fallback_name = options.text("fallback_application_name").unwrap_or_else(|| "outbox-cdc".into());
        // The slot lives on the primary, so the values that ask for a standby cannot be met.
        let target = options.choice("target_session_attrs", &["any", "primary", "read-write"])?;
        let settings = Self {
            hosts: hosts(&mut options, &user, &database)?,
            options: server_options(&mut options),
            application_name: options.text("application_name").unwrap_or(fallback_name),
            connect_timeout: options.seconds("connect_timeout")?.unwrap_or(RESPONSE_TIMEOUT),
            keepalive: keepalive(&mut options)?,
            must_be_writable: target == Some("read-write"),
            channel_binding: match options.choice("channel_binding", &["prefer", "require", "disable"])? {
                Some("require") => ChannelBinding::Require,
                Some("disable") => ChannelBinding::Disable,
                _ => ChannelBinding::Prefer,
            },
            user,
            database,
            attempts: encryption.attempts,
            ssl_negotiation: encryption.negotiation,
            tls: encryption.tls,
        };
        options.choice("gssencmode", &["disable", "prefer"])?;
        options.choice("replication", &["database"])?;
        options.refuse_the_rest()?;
        Ok(settings)
    }
}

fn server_options(options: &mut Options) -> String {
    let mut switches = options.text("options").unwrap_or_default();
    if let Some(search_path) = options.text("search_path") {
        switches.push_str(" -c search_path=");
        for character in search_path.chars() {
            // The server splits at white space, which includes the vertical tab.
            if character == '\\' || character.is_whitespace() {
                switches.push('\\');
            }
            switches.push(character);
        }
    }
    switches
}

fn keepalive(options: &mut Options) -> Result<Keepalive> {
    let standard = Keepalive::default();
    Ok(Keepalive {
        enabled: options.choice("keepalives", &["1", "0"])? != Some("0"),
        idle: options.seconds("keepalives_idle")?.unwrap_or(standard.idle),
        interval: options.seconds("keepalives_interval")?.unwrap_or(standard.interval),
        retries: options.number("keepalives_count")?.filter(|count| *count > 0).unwrap_or(standard.retries),
        user_timeout: options.number::<u32>("tcp_user_timeout")?.map(|ms| Duration::from_millis(ms.into())),
    })
}

fn hosts(options: &mut Options, user: &str, database: &str) -> Result<Vec<Host>> {
    let names = options.list("host");
    let addresses = options.list("hostaddr");
    let ports = options.list("port");
    let count = names.len().max(addresses.len()).max(1);
    if ![0, 1, count].contains(&ports.len())
        || [&names, &addresses].iter().any(|list| ![0, count].contains(&list.len()))
    {
        return Err(invalid("its lists of hosts and ports differ in length"));
    }
    let password = options.text("password");
    let passfile = options.path("passfile").or_else(|| home_file(".pgpass"));
    let mut hosts = Vec::new();
    for index in 0..count {
        let given = |list: &[String], index: usize| list.get(index).filter(|item| !item.is_empty()).cloned();
        let port = match given(&ports, if ports.len() == 1 { 0 } else { index }) {
            Some(port) => port.parse().map_err(|_| invalid("its port is not a number"))?,
            None => DEFAULT_PORT,
        };
        let address = given(&addresses, index);
        let name = given(&names, index).or_else(|| address.clone()).unwrap_or_else(|| local_host(port));
        let listed_as = if name.starts_with('/') { "localhost" } else { &name };
        let password = match (&password, &passfile) {
            (None, Some(path)) => passfile::look_up(path, [listed_as, &port.to_string(), database, user])?,
            _ => password.clone(),
        };
        hosts.push(Host { address: address.unwrap_or_else(|| name.clone()), name, port, password });
    }
    Ok(hosts)
}

/// libpq's default socket directory depends on how it was built; these are the two in use.
fn local_host(port: u16) -> String {
    let has_socket = |directory: &&str| Path::new(directory).join(format!(".s.PGSQL.{port}")).exists();
    ["/var/run/postgresql", "/tmp"].into_iter().find(has_socket).unwrap_or("localhost").into()
}
