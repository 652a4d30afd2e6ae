//! An SQL connection.

use std::ops::Deref;

use tokio_postgres::Client;
use tokio_util::task::AbortOnDropHandle;

use crate::outbox::failure::Result;

/// An SQL connection. Dropping it closes the socket at once, whatever query is running.
pub struct Sql {
    client: Client,
    _connection: AbortOnDropHandle<std::result::Result<(), tokio_postgres::Error>>,
}

impl Deref for Sql {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Sql {
    pub(super) fn new(
        client: Client,
        connection: impl Future<Output = std::result::Result<(), tokio_postgres::Error>> + Send + 'static,
    ) -> Self {
        Self { client, _connection: AbortOnDropHandle::new(tokio::spawn(connection)) }
    }

    /// Runs `work`, which uses this connection, between `begin` and a commit. Nothing else may use the
    /// connection meanwhile.
    pub async fn atomically<T>(&self, begin: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let done = async {
            self.batch_execute(begin).await?;
            work.await
        };
        let result = done.await;
        let ended = self.batch_execute(if result.is_ok() { "COMMIT" } else { "ROLLBACK" }).await;
        let value = result?;
        ended?;
        Ok(value)
    }
}

/// Sent at start-up, where they override the database's and the role's settings. A pooler refuses
/// them, which is wanted: advisory locks and replication need a session of their own.
pub(super) const SESSION_SETTINGS: [&str; 17] = [
    // Values must read the same whatever the server's habits are.
    "DateStyle=ISO",
    "IntervalStyle=postgres",
    "bytea_output=hex",
    "extra_float_digits=3",
    // A row-level policy must fail a scan, not shorten it.
    "row_security=off",
    // Postgres 18 reports skipped rows as a warning.
    "client_min_messages=warning",
    // The relay's bookkeeping must not wait for an absent standby, nor be lost in a crash.
    "synchronous_commit=local",
    "default_transaction_isolation=read\\ committed",
    "statement_timeout=0",
    "lock_timeout=0",
    "idle_in_transaction_session_timeout=0",
    "idle_session_timeout=0",
    "jit=off",
    // The server must let go of the slot when the relay's host disappears.
    "wal_sender_timeout=30s",
    "tcp_keepalives_idle=10",
    "tcp_keepalives_interval=5",
    "tcp_keepalives_count=3",
];
