//! libpq's connection options. Each one is enforced or refused; none is ignored.

use std::{
    env,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use tokio_postgres::config::{ChannelBinding, SslMode, SslNegotiation};

use super::conninfo::{self, Keywords};
use crate::{
    net::{
        Keepalive, RESPONSE_TIMEOUT,
        tls::{Identity, TlsSettings, Trust, Version},
    },
    outbox::failure::{Failure, Result},
};

const VARIABLES: [(&str, &str); 24] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("gssencmode", "PGGSSENCMODE"),
    // Read only to be refused: going on without them would connect elsewhere, or less safely, than asked.
    ("service", "PGSERVICE"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("require_auth", "PGREQUIREAUTH"),
    ("requirepeer", "PGREQUIREPEER"),
];

/// Has no `Debug`, because it holds passwords.
#[derive(Clone)]
pub struct Settings {
    pub hosts: Vec<Host>,
    pub user: String,
    pub database: String,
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

impl std::fmt::Display for Host {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Postgres at {}:{}", self.name, self.port)
    }
}

/// Hands out each keyword once, so that what is left at the end is what nothing understood.
struct Options(Keywords);

impl Options {
    fn text(&mut self, keyword: &str) -> Option<String> {
        self.0.remove(keyword).filter(|value| !value.is_empty())
    }

    fn list(&mut self, keyword: &str) -> Vec<String> {
        self.text(keyword).iter().flat_map(|list| list.split(',')).map(|item| item.trim().to_owned()).collect()
    }

    fn number<T: FromStr>(&mut self, keyword: &str) -> Result<Option<T>> {
        self.text(keyword)
            .map(|value| value.trim().parse().map_err(|_| invalid(format!("{keyword} is no whole number"))))
            .transpose()
    }

    fn seconds(&mut self, keyword: &str) -> Result<Option<Duration>> {
        Ok(self
            .number::<u32>(keyword)?
            .filter(|seconds| *seconds > 0)
            .map(|seconds| Duration::from_secs(seconds.into())))
    }

    /// One of `allowed`, whose first is the default.
    fn choice(&mut self, keyword: &str, allowed: &[&'static str]) -> Result<&'static str> {
        let Some(value) = self.text(keyword) else { return Ok(allowed[0]) };
        let chosen = allowed.iter().find(|choice| choice.eq_ignore_ascii_case(value.trim()));
        chosen.copied().ok_or_else(|| invalid(format!("{keyword} must be one of {}", allowed.join(", "))))
    }

    /// The named file, or else libpq's default one if it exists.
    fn file(&mut self, keyword: &str, default: &str) -> Option<PathBuf> {
        self.text(keyword)
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(default)).filter(|path| path.exists()))
    }
}

fn invalid(cause: impl std::fmt::Display) -> Failure {
    let remedy = "correct --database-url or the PG* variables; a URL reads postgres://user:password@host:5432/database";
    Failure::operator(format!("the database URL is not usable: {cause}"), remedy)
}

impl Settings {
    pub fn parse(text: &str) -> Result<Self> {
        let mut options = Options(conninfo::parse(text).map_err(invalid)?);
        for (keyword, variable) in VARIABLES {
            if let Some(value) = env::var(variable).ok().filter(|value| !value.is_empty()) {
                options.0.entry(keyword.into()).or_insert(value);
            }
        }
        let user =
            options.text("user").or_else(|| whoami::username().ok()).ok_or_else(|| invalid("it names no user"))?;
        let database = options.text("dbname").unwrap_or_else(|| user.clone());
        let (attempts, tls) = encryption(&mut options)?;
        let standard = Keepalive::default();
        let settings = Self {
            hosts: hosts(&mut options, &user, &database)?,
            options: options.text("options").unwrap_or_default(),
            application_name: options.text("application_name").unwrap_or_else(|| "outbox-cdc".into()),
            connect_timeout: options.seconds("connect_timeout")?.unwrap_or(RESPONSE_TIMEOUT),
            keepalive: Keepalive {
                enabled: options.choice("keepalives", &["1", "0"])? == "1",
                idle: options.seconds("keepalives_idle")?.unwrap_or(standard.idle),
                interval: options.seconds("keepalives_interval")?.unwrap_or(standard.interval),
                retries: options.number("keepalives_count")?.filter(|count| *count > 0).unwrap_or(standard.retries),
                user_timeout: options.number::<u32>("tcp_user_timeout")?.map(|ms| Duration::from_millis(ms.into())),
            },
            // The slot lives on the primary, so the values that ask for a standby cannot be met.
            must_be_writable: options.choice("target_session_attrs", &["any", "primary", "read-write"])?
                == "read-write",
            channel_binding: match options.choice("channel_binding", &["prefer", "require", "disable"])? {
                "require" => ChannelBinding::Require,
                "disable" => ChannelBinding::Disable,
                _ => ChannelBinding::Prefer,
            },
            user,
            database,
            attempts,
            ssl_negotiation: SslNegotiation::Postgres,
            tls,
        };
        options.choice("gssencmode", &["disable", "prefer"])?;
        options.choice("sslnegotiation", &["postgres"])?;
        options.choice("client_encoding", &["UTF8", "UTF-8", "auto"])?;
        options.choice("replication", &["database"])?;
        match options.0.keys().next() {
            Some(unknown) if unknown.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_') => {
                Err(invalid(format!("the option {unknown} is not supported; remove it")))
            }
            Some(_) => Err(invalid("it has an option that is not supported")),
            None => Ok(settings),
        }
    }
}

fn encryption(options: &mut Options) -> Result<(&'static [SslMode], TlsSettings)> {
    let trust = match options.file("sslrootcert", ".postgresql/root.crt") {
        Some(path) if path == Path::new("system") => Trust::System,
        Some(path) => Trust::File(path),
        None => Trust::Anyone,
    };
    // Anyone can get a certificate from a public CA, so with those only the host name proves anything.
    let mode = match trust {
        Trust::System => options.choice("sslmode", &["verify-full"])?,
        _ => options.choice("sslmode", &["prefer", "disable", "allow", "require", "verify-ca", "verify-full"])?,
    };
    if mode.starts_with("verify") && trust == Trust::Anyone {
        return Err(invalid(format!("sslmode={mode} needs sslrootcert=FILE, or sslrootcert=system")));
    }
    let certificate = options.file("sslcert", ".postgresql/postgresql.crt");
    let identity = match (certificate, options.file("sslkey", ".postgresql/postgresql.key")) {
        (Some(_), None) => return Err(invalid("sslcert needs sslkey")),
        (certificate, key) => {
            certificate.zip(key).map(|(certificate, key)| Identity { certificate, key, password: String::new() })
        }
    };
    let require_1_3 =
        options.choice("ssl_min_protocol_version", &["TLSv1.2", "TLSv1", "TLSv1.1", "TLSv1.3"])? == "TLSv1.3";
    let attempts: &[SslMode] = match mode {
        "disable" => &[SslMode::Disable],
        "allow" => &[SslMode::Disable, SslMode::Prefer],
        "prefer" => &[SslMode::Prefer, SslMode::Disable],
        _ => &[SslMode::Require],
    };
    let min_version = if require_1_3 { Version::Tls13 } else { Version::Tls12 };
    Ok((
        attempts,
        TlsSettings { trust, check_name: mode == "verify-full", identity, min_version, ..TlsSettings::default() },
    ))
}

fn hosts(options: &mut Options, user: &str, database: &str) -> Result<Vec<Host>> {
    let (names, addresses, ports) = (options.list("host"), options.list("hostaddr"), options.list("port"));
    let count = names.len().max(addresses.len()).max(1);
    if ![0, 1, count].contains(&ports.len())
        || [&names, &addresses].iter().any(|list| ![0, count].contains(&list.len()))
    {
        return Err(invalid("its lists of hosts and ports differ in length"));
    }
    // The host is named in logs, and in ADO.NET's form it would take in the rest of the string, password and all.
    if names.iter().any(|name| name.contains(';')) {
        return Err(invalid("its settings are separated by semicolons, and libpq's by spaces"));
    }
    let password = options.text("password");
    let passwords = options.file("passfile", ".pgpass").and_then(|path| std::fs::read_to_string(path).ok());
    let host = |index: usize| {
        let given = |list: &[String]| list.get(index).filter(|item| !item.is_empty()).cloned();
        let port = given(&ports).or_else(|| ports.first().filter(|_| ports.len() == 1).cloned());
        let port: u16 = port.map_or(Ok(5432), |port| port.parse()).map_err(|_| invalid("its port is not a number"))?;
        let name = given(&names).or_else(|| given(&addresses)).unwrap_or_else(|| local_host(port));
        let listed_as = if name.starts_with('/') { "localhost" } else { &name };
        let from_file =
            || conninfo::password_from_file(passwords.as_ref()?, [listed_as, &port.to_string(), database, user]);
        Ok(Host {
            password: password.clone().or_else(from_file),
            address: given(&addresses).unwrap_or_else(|| name.clone()),
            name,
            port,
        })
    };
    (0..count).map(host).collect()
}

/// libpq's default socket directory depends on how it was built; these are the two in use.
fn local_host(port: u16) -> String {
    let has_socket = |directory: &&str| Path::new(directory).join(format!(".s.PGSQL.{port}")).exists();
    ["/var/run/postgresql", "/tmp"].into_iter().find(has_socket).unwrap_or("localhost").into()
}
