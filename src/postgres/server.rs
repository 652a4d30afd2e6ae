//! Chooses the primary among the hosts, and opens SQL connections to it.

use std::{sync::Arc, time::SystemTime};

use rustls::ClientConfig;
use tokio::net::UnixStream;
use tokio_postgres::{Config, config::SslMode, tls::MakeTlsConnect};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{
    settings::{Host, Settings},
    sql::{SESSION_SETTINGS, Sql},
};
use crate::{
    net::{
        self, Input,
        secret::Secret,
        tls::{TlsSettings, Trust},
        wire::Socket,
    },
    outbox::failure::{Failure, Result},
};

const OLDEST_VERSION: i32 = 14;

/// One running primary. Every connection opened through it reaches that same process, or fails.
#[derive(Clone)]
pub struct Server {
    pub settings: Arc<Settings>,
    pub host: Host,
    pub ssl_mode: SslMode,
    pub version: i32,
    /// How replication connections are opened.
    pub wal_input: Input,
    pub(super) tls: Arc<ClientConfig>,
    started: Option<SystemTime>,
}

impl Server {
    pub async fn connect(url: &Secret) -> Result<(Self, Sql)> {
        let settings = Arc::new(Settings::parse(&url.read()?)?);
        let unused = TlsSettings { trust: Trust::Anyone, ..TlsSettings::default() };
        let tls = if settings.attempts == [SslMode::Disable] { &unused } else { &settings.tls };
        let tls = Arc::new(tls.load()?);
        let mut failures = Vec::new();
        for host in &settings.hosts {
            let (settings, tls) = (settings.clone(), tls.clone());
            let mut server = Self {
                settings,
                host: host.clone(),
                ssl_mode: SslMode::Disable,
                version: 0,
                wal_input: Input::Ordinary,
                tls,
                started: None,
            };
            match server.negotiate().await {
                Ok(sql) => return Ok((server, sql)),
                Err(failure) => failures.push(failure.during(&server)),
            }
        }
        Err(net::all_failed(failures))
    }

    pub async fn sql(&self) -> Result<Sql> {
        self.clone().open().await.map_err(|failure| failure.during(self))
    }

    async fn negotiate(&mut self) -> Result<Sql> {
        let attempts = if self.host.socket_path().is_some() { &[SslMode::Disable] } else { self.settings.attempts };
        let mut failures: Vec<Failure> = Vec::new();
        for mode in attempts {
            self.ssl_mode = *mode;
            match self.open().await {
                // Only pg_hba.conf or the handshake can take a different view of the other kind of connection.
                Err(failure @ Failure::Handshake(_)) => {
                    failures.push(failure);
                }
                other => return other,
            }
        }
        Err(net::all_failed(failures))
    }

    async fn open(&mut self) -> Result<Sql> {
        net::within(self.settings.connect_timeout, async {
            let mut config = Config::new();
            config.user(&self.settings.user).dbname(&self.settings.database).options(self.options());
            config.application_name(&self.settings.application_name);
            config.ssl_mode(self.ssl_mode).channel_binding(self.settings.channel_binding);
            if let Some(password) = &self.host.password {
                config.password(password);
            }
            let mut tls = MakeRustlsConnect::new(ClientConfig::clone(&self.tls));
            let Ok(tls) = MakeTlsConnect::<Box<dyn Socket>>::make_tls_connect(&mut tls, &self.host.name);
            let (client, connection) = config.connect_raw(self.socket(Input::Ordinary).await?, tls).await?;
            let sql = Sql::new(client, connection);
            self.examine(&sql).await?;
            Ok::<_, Failure>(sql)
        })
        .await
    }

    async fn examine(&mut self, sql: &Sql) -> Result<()> {
        let query = "SELECT current_setting('server_version_num')::int / 10000, pg_postmaster_start_time(),
                            pg_is_in_recovery(), current_setting('transaction_read_only')::bool,
                            CASE WHEN current_setting('transaction_timeout', true) <> '0'
                                 THEN set_config('transaction_timeout', '0', false) END,
                            -- Hosts turn this on when the disk fills, which is when the slot most needs to move.
                            set_config('default_transaction_read_only', 'off', false)";
        let row = sql.query_typed_one(query, &[]).await?;
        self.version = row.try_get(0)?;
        if self.version < OLDEST_VERSION {
            return Err(Failure::operator(
                format!("it is version {}", self.version),
                "upgrade to Postgres 14 or later",
            ));
        }
        if *self.started.get_or_insert(row.try_get(1)?) != row.try_get::<_, SystemTime>(1)? {
            return Err(Failure::outage("it has restarted, or another server has its address"));
        }
        // Not an operator's matter: in a failover the right server is a standby until it is promoted.
        if row.try_get(2)? {
            return Err(Failure::outage("it is a standby, and the slot is read on the primary"));
        }
        if row.try_get(3)? && self.settings.must_be_writable {
            return Err(Failure::outage("it is read-only, and target_session_attrs is read-write"));
        }
        Ok(())
    }

    pub(super) async fn socket(&self, input: Input) -> std::io::Result<Box<dyn Socket>> {
        Ok(match self.host.socket_path() {
            Some(path) => Box::new(UnixStream::connect(path).await?),
            None => {
                let Host { address, port, .. } = &self.host;
                Box::new(net::connect_tcp(address, *port, self.settings.keepalive, input).await?)
            }
        })
    }

    pub(super) fn options(&self) -> String {
        SESSION_SETTINGS
            .iter()
            .fold(self.settings.options.clone(), |options, setting| format!("{options} -c {setting}"))
    }
}

impl std::fmt::Display for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Postgres at {}:{}", self.host.name, self.host.port)
    }
}
