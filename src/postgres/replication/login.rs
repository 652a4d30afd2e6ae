//! Opens a replication connection: TLS, the start-up message and authentication.

use fallible_iterator::FallibleIterator;
use postgres_protocol::{
    authentication::{md5_hash, sasl},
    message::{backend::Message, frontend},
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_postgres::config::{ChannelBinding, SslMode, SslNegotiation};

use super::Replication;
use crate::{
    net::{
        self, tls,
        wire::{Socket, Wire},
    },
    outbox::failure::{Failure, Result},
    postgres::{errors, framing::Malformed, identifier, server::Server},
};

impl Replication {
    pub async fn connect(server: &Server) -> Result<Self> {
        server.check_is_direct()?;
        net::within(server.settings.connect_timeout, Self::open(server)).await.map_err(|failure| {
            let grant = format!(
                "ALTER ROLE {0} REPLICATION, or on Amazon RDS GRANT rds_replication TO {0}; where neither is possible, use --source poll",
                identifier(&server.settings.user)
            );
            failure.during(format!("replication connection to {server}")).if_denied(grant)
        })
    }

    async fn open(server: &Server) -> Result<Self> {
        let server = &server.with_current_credentials()?;
        let mut socket = server.socket(server.wal_input).await?;
        let mut binding = None;
        if agree_on_tls(server, &mut socket).await? {
            let encrypted = server.settings.tls.connector(&server.host.name)?.handshake(socket).await?;
            binding = tls::end_point_hash(encrypted.ssl());
            socket = Box::new(encrypted);
        }
        let mut this = Self { wire: Wire::new(socket), pid: 0, is_about_slot: false };
        let settings = &server.settings;
        let options = server.options();
        // Asked for UTF-8, the walsender of a SQL_ASCII database dies at the first invalid byte in any table.
        let encoding = if server.is_sql_ascii() { "SQL_ASCII" } else { "UTF8" };
        let parameters = [
            ("user", settings.user.as_str()),
            ("database", &settings.database),
            ("replication", "database"),
            ("client_encoding", encoding),
            ("application_name", &settings.application_name),
            ("options", &options),
        ];
        frontend::startup_message(parameters, &mut this.wire.output)?;
        this.authenticate(server, binding).await?;
        this.rows().await?;
        if server.version >= 17 {
            this.query("SET transaction_timeout = 0").await?;
        }
        Ok(this)
    }

    /// `binding` is the hash of the server's certificate.
    async fn authenticate(&mut self, server: &Server, binding: Option<Vec<u8>>) -> Result<()> {
        let settings = &server.settings;
        let refuse = |cause: &str| Failure::operator(cause, "correct --database-url, or the method in pg_hba.conf");
        let password = || server.host.password.as_deref().map(str::as_bytes).ok_or_else(errors::no_password);
        let binding = binding.filter(|_| settings.channel_binding != ChannelBinding::Disable);
        let request = self.message().await?;
        let can_bind = match &request {
            Message::AuthenticationSasl(offer) => {
                offer.mechanisms().any(|name| Ok(name == sasl::SCRAM_SHA_256_PLUS))?
            }
            _ => false,
        };
        if settings.channel_binding == ChannelBinding::Require && !(can_bind && binding.is_some()) {
            return Err(refuse("channel_binding=require, but the server does not use channel binding"));
        }
        match request {
            Message::AuthenticationOk => return Ok(()),
            Message::AuthenticationCleartextPassword => frontend::password_message(password()?, &mut self.wire.output)?,
            Message::AuthenticationMd5Password(body) => {
                let hash = md5_hash(settings.user.as_bytes(), password()?, body.salt());
                frontend::password_message(hash.as_bytes(), &mut self.wire.output)?;
            }
            Message::AuthenticationSasl(_) => {
                let (mechanism, binding) = match binding {
                    Some(hash) if can_bind => {
                        (sasl::SCRAM_SHA_256_PLUS, sasl::ChannelBinding::tls_server_end_point(hash))
                    }
                    Some(_) => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unrequested()),
                    None => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unsupported()),
                };
                self.scram(mechanism, sasl::ScramSha256::new(password()?, binding)).await?;
            }
            _ => return Err(refuse("the server asks for an authentication method that is not supported")),
        }
        match self.message().await? {
            Message::AuthenticationOk => Ok(()),
            _ => Err(Malformed("authentication does not end").into()),
        }
    }

    async fn scram(&mut self, mechanism: &str, mut exchange: sasl::ScramSha256) -> Result<()> {
        let out_of_turn = || Failure::from(Malformed("the SCRAM exchange is out of order"));
        frontend::sasl_initial_response(mechanism, exchange.message(), &mut self.wire.output)?;
        let Message::AuthenticationSaslContinue(challenge) = self.message().await? else { return Err(out_of_turn()) };
        exchange.update(challenge.data())?;
        frontend::sasl_response(exchange.message(), &mut self.wire.output)?;
        let Message::AuthenticationSaslFinal(proof) = self.message().await? else { return Err(out_of_turn()) };
        Ok(exchange.finish(proof.data())?)
    }
}

/// Whether the TLS handshake comes next.
async fn agree_on_tls(server: &Server, socket: &mut Box<dyn Socket>) -> Result<bool> {
    if server.ssl_mode == SslMode::Disable {
        return Ok(false);
    }
    if server.settings.ssl_negotiation == SslNegotiation::Direct {
        return Ok(true);
    }
    let mut request = bytes::BytesMut::new();
    frontend::ssl_request(&mut request);
    socket.write_all(&request).await?;
    // One byte and no more: anything sent behind it in the clear must not pass for TLS data.
    let is_agreed = socket.read_u8().await? == b'S';
    if !is_agreed && server.ssl_mode == SslMode::Require {
        return Err(errors::no_tls());
    }
    Ok(is_agreed)
}
