//! Finds the primary among the hosts and their addresses, and opens SQL connections to it.

use std::{fmt, net::SocketAddr, path::PathBuf, sync::Arc, time::SystemTime};

use tokio::net::{UnixStream, lookup_host};
use tokio_postgres::{Config, config::SslMode};

use super::{
    encryption::Encryption,
    errors, session,
    settings::{Host, Settings},
    sql::Sql,
};
use crate::{
    net::{self, Input, secret::Secret, wire::Socket},
    outbox::failure::{Failure, Report, Result},
};

const OLDEST_VERSION: i32 = 14;

/// One running primary. Every connection opened through it reaches that same process, or fails.
#[derive(Clone)]
pub struct Server {
    /// As the URL was when the server was found. Each later connection reads the credentials again.
    pub settings: Arc<Settings>,
    pub host: Host,
    pub version: i32,
    /// How replication connections are opened.
    pub wal_input: Input,
    /// The one of `settings.attempts` that the server took.
    pub(super) ssl_mode: SslMode,
    url: Secret,
    /// The one of the host's addresses where the primary answered.
    address: Address,
    started: Option<SystemTime>,
    is_sql_ascii: bool,
    is_pooled: bool,
}

#[derive(Clone)]
enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

/// Why one attempt to log in failed.
struct Refusal {
    failure: Failure,
    /// It came from pg_hba.conf or the handshake, which can treat encrypted and plain connections differently.
    depends_on_encryption: bool,
}

impl Server {
    pub async fn connect(url: &Secret) -> Result<(Self, Sql)> {
        let settings = Arc::new(Settings::parse(&url.read()?)?);
        let mut failures = Vec::new();
        for host in &settings.hosts {
            let addresses = match net::within(settings.connect_timeout, resolve(host)).await {
                Ok(addresses) => addresses,
                Err(failure) => {
                    failures.push(failure.during(host));
                    continue;
                }
            };
            for address in &addresses {
                let mut server = Self {
                    settings: settings.clone(),
                    host: host.clone(),
                    version: 0,
                    wal_input: Input::Ordinary,
                    ssl_mode: SslMode::Disable,
                    url: url.clone(),
                    address: address.clone(),
                    started: None,
                    is_sql_ascii: false,
                    is_pooled: false,
                };
                let place = match address {
                    Address::Tcp(address) if addresses.len() > 1 => format!("{host} ({})", address.ip()),
                    _ => host.to_string(),
                };
                match server.negotiate().await {
                    Ok(sql) => return Ok((server, sql)),
                    Err(failure) => failures.push(failure.during(place)),
                }
            }
        }
        Err(net::all_failed(failures))
    }

    pub async fn sql(&self) -> Result<Sql> {
        let mut server = self.with_current_credentials().map_err(|failure| failure.during(self))?;
        server.open().await.map_err(|refusal| refusal.failure.during(self))
    }

    /// Whether the database stores any bytes as text, unchecked. Its WAL then arrives unchecked too.
    pub fn is_sql_ascii(&self) -> bool {
        self.is_sql_ascii
    }

    pub fn is_pooled(&self) -> bool {
        self.is_pooled
    }

    /// Advisory locks and replication need a session of their own.
    pub fn check_is_direct(&self) -> Result<()> {
        if self.is_pooled { Err(errors::pooler().during(self)) } else { Ok(()) }
    }

    /// The same server, with the user, password and certificates that the URL gives now.
    pub(super) fn with_current_credentials(&self) -> Result<Self> {
        // It was good before, so it may be halfway through a rotation.
        let settings = Settings::parse(&self.url.read()?).map_err(|failure| {
            Failure::LoginRefused(Report { cause: failure.cause().into(), remedy: failure.remedy().map(Into::into) })
        })?;
        // A password that is meant for another server, or for an encrypted connection, must not go to this one.
        let is_same_way = settings.database == self.settings.database && settings.attempts == self.settings.attempts;
        match settings.hosts.iter().find(|host| host.is_same_as(&self.host)).cloned() {
            Some(host) if is_same_way => Ok(Self { settings: Arc::new(settings), host, ..self.clone() }),
            _ => Err(Failure::outage("the URL now names another host, database or sslmode")),
        }
    }

    async fn negotiate(&mut self) -> Result<Sql> {
        let attempts = match self.address {
            Address::Tcp(_) => self.settings.attempts,
            Address::Unix(_) => &[SslMode::Disable],
        };
        let mut failures = Vec::new();
        for mode in attempts {
            self.ssl_mode = *mode;
            let mut opened = self.open().await;
            if matches!(opened, Err(Refusal { failure: Failure::Pooler(_), .. })) {
                self.is_pooled = true;
                opened = self.open().await;
            }
            match opened {
                Ok(sql) => return Ok(sql),
                Err(refusal) if refusal.depends_on_encryption => failures.push(refusal.failure),
                Err(refusal) => return Err(refusal.failure),
            }
        }
        Err(net::all_failed(failures))
    }

    async fn open(&mut self) -> std::result::Result<Sql, Refusal> {
        let mut config = Config::new();
        config.user(&self.settings.user).dbname(&self.settings.database);
        if !self.is_pooled {
            config.options(self.options());
        }
        config.application_name(&self.settings.application_name);
        config.ssl_mode(self.ssl_mode).channel_binding(self.settings.channel_binding);
        if self.ssl_mode == SslMode::Require {
            config.ssl_negotiation(self.settings.ssl_negotiation);
        }
        if let Some(password) = &self.host.password {
            config.password(password);
        }
        let encryption = Encryption { settings: self.settings.tls.clone(), host: self.host.name.clone() };
        let mut is_refused_by_hba = false;
        let opened = net::within(self.settings.connect_timeout, async {
            let login = config.connect_raw(self.socket(Input::Ordinary).await?, encryption).await;
            is_refused_by_hba = login.as_ref().is_err_and(errors::is_refused_by_hba);
            let (client, connection) = login?;
            let mut sql = Sql::new(client, connection);
            self.examine(&mut sql).await?;
            Ok::<_, Failure>(sql)
        });
        opened.await.map_err(|failure| Refusal {
            depends_on_encryption: is_refused_by_hba || matches!(failure, Failure::Handshake(_)),
            failure: self.with_login_advice(failure),
        })
    }

    fn with_login_advice(&self, failure: Failure) -> Failure {
        // As with libpq, a password in the password file runs to the end of its line.
        let ends_in_space = self.host.password.as_ref().is_some_and(|password| password.ends_with([' ', '\t']));
        match failure {
            Failure::LoginRefused(_) if ends_in_space => {
                failure.with_remedy("the password that was given ends in white space; check that it is meant to")
            }
            _ => failure.if_denied(
                "grant the role CONNECT on the database, and take out of the URL's options what it may not set",
            ),
        }
    }

    async fn examine(&mut self, sql: &mut Sql) -> Result<()> {
        // A pooler may drop the settings without a word. Its sessions are shared, so nothing may be set in them.
        let query = "SELECT current_setting('server_version_num')::int / 10000 AS version,
                            pg_postmaster_start_time() AS started,
                            pg_is_in_recovery() AS is_standby,
                            current_setting('transaction_read_only')::bool AS is_read_only,
                            current_setting('server_encoding') = 'SQL_ASCII' AS is_sql_ascii,
                            NOT is_ours AS is_pooled,
                            CASE WHEN is_ours AND current_setting('transaction_timeout', true) <> '0'
                                 THEN set_config('transaction_timeout', '0', false) END,
                            -- Hosts turn this on when the disk fills, which is when the slot most needs to move.
                            CASE WHEN is_ours THEN set_config('default_transaction_read_only', 'off', false) END
                     FROM (SELECT current_setting('outbox_cdc.session', true) IS NOT DISTINCT FROM 'on' is_ours) s";
        let row = sql.row(query, &[]).await?;
        self.version = row.try_get("version")?;
        self.is_sql_ascii = row.try_get("is_sql_ascii")?;
        if self.version < OLDEST_VERSION {
            return Err(Failure::operator(
                format!("it is version {}", self.version),
                "upgrade to Postgres 14 or later",
            ));
        }
        self.is_pooled = row.try_get("is_pooled")?;
        if self.is_pooled {
            sql.go_through_pooler(&self.settings.options, self.version);
        }
        let started: SystemTime = row.try_get("started")?;
        if self.started.is_some_and(|earlier| earlier != started) {
            return Err(Failure::outage("it has restarted, or another server has its address"));
        }
        self.started = Some(started);
        // An outage, because in a failover the right server is a standby until it is promoted.
        if row.try_get("is_standby")? {
            return Err(Failure::outage("it is a standby, and the slot is read on the primary").with_remedy(
                "unless a failover is under way, name the primary in --database-url, or list every host of the cluster",
            ));
        }
        if row.try_get("is_read_only")? && self.settings.must_be_writable {
            return Err(Failure::outage("it is read-only, and target_session_attrs is read-write")
                .with_remedy("turn default_transaction_read_only off, or use target_session_attrs=primary"));
        }
        Ok(())
    }

    pub(super) async fn socket(&self, input: Input) -> std::io::Result<Box<dyn Socket>> {
        Ok(match &self.address {
            Address::Unix(path) => Box::new(UnixStream::connect(path).await?),
            Address::Tcp(address) => Box::new(net::connect_to(*address, self.settings.keepalive, input).await?),
        })
    }

    pub(super) fn options(&self) -> String {
        session::startup_options(&self.settings.options)
    }
}

async fn resolve(host: &Host) -> std::io::Result<Vec<Address>> {
    match host.socket_path() {
        Some(path) => Ok(vec![Address::Unix(path)]),
        None => Ok(lookup_host((host.address.as_str(), host.port)).await?.map(Address::Tcp).collect()),
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.host.fmt(f)
    }
}
