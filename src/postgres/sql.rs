//! An SQL connection on which every statement has a deadline, in the server and in the client.
//!
//! No statement is prepared by name and no setting outlasts its transaction, so nothing here needs a session.

use std::{
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::TryStreamExt;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::Notify,
};
use tokio_postgres::{
    AsyncMessage, Client, Connection, Row,
    types::{FromSqlOwned, ToSql, Type},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{parameter::Parameter, session};
use crate::outbox::failure::{Failure, Result};

/// As `statement_timeout` in the session's settings.
const STATEMENT_TIMEOUT: Duration = Duration::from_secs(10);
/// For work that locks nothing of the application's.
const LONG_TIMEOUT: Duration = Duration::from_secs(4 * 3600);
/// How much longer than the server the client waits.
const GRACE: Duration = Duration::from_secs(2);

pub type Parameters<'a> = &'a [&'a dyn Parameter];

/// Dropping it closes the socket at once, whatever statement is running.
pub struct Sql {
    client: Client,
    /// The statement timeout in force, in milliseconds.
    timeout: AtomicU64,
    /// A statement went unanswered, so every later one would queue behind it.
    is_stuck: AtomicBool,
    /// Behind a pooler: the settings, which each transaction has to make for itself.
    local_settings: Option<String>,
    in_transaction: AtomicBool,
    notified: Arc<Notify>,
    closed: CancellationToken,
    _connection: AbortOnDropHandle<()>,
}

fn typed<'a>(parameters: Parameters<'a>) -> Vec<(&'a (dyn ToSql + Sync), Type)> {
    parameters.iter().map(|parameter| parameter.typed()).collect()
}

impl Sql {
    pub(super) fn new<S, T>(client: Client, mut connection: Connection<S, T>) -> Self
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
        T: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let notified = Arc::new(Notify::new());
        let notify = notified.clone();
        let closed = CancellationToken::new();
        let close = closed.clone().drop_guard();
        let serve = async move {
            let _close = close;
            // The client hears of an error by itself, when the connection is dropped.
            while let Some(Ok(message)) = poll_fn(|context| connection.poll_message(context)).await {
                if matches!(message, AsyncMessage::Notification(_)) {
                    notify.notify_one();
                }
            }
        };
        Self {
            client,
            timeout: AtomicU64::new(STATEMENT_TIMEOUT.as_millis() as u64),
            is_stuck: AtomicBool::new(false),
            local_settings: None,
            in_transaction: AtomicBool::new(false),
            notified,
            closed,
            _connection: AbortOnDropHandle::new(tokio::spawn(serve)),
        }
    }

    /// `options` are the URL's own.
    pub(super) fn go_through_pooler(&mut self, options: &str, version: i32) {
        self.local_settings = Some(session::local_settings(options, version));
    }

    /// Ends when a channel that this session listens on has been notified since the last call.
    pub async fn notified(&self) {
        self.notified.notified().await;
    }

    /// Ends when the server or the network has closed the connection.
    pub async fn closed(&self) {
        self.closed.cancelled().await;
    }

    pub async fn rows(&self, query: &str, parameters: Parameters<'_>) -> Result<Vec<Row>> {
        self.run(self.client.query_typed(query, &typed(parameters))).await
    }

    pub async fn row(&self, query: &str, parameters: Parameters<'_>) -> Result<Row> {
        self.run(self.client.query_typed_one(query, &typed(parameters))).await
    }

    pub async fn optional_row(&self, query: &str, parameters: Parameters<'_>) -> Result<Option<Row>> {
        Ok(self.rows(query, parameters).await?.pop())
    }

    /// The first column of the only row.
    pub async fn value<T: FromSqlOwned>(&self, query: &str, parameters: Parameters<'_>) -> Result<T> {
        Ok(self.row(query, parameters).await?.try_get(0)?)
    }

    /// The first column of each row.
    pub async fn values<T: FromSqlOwned>(&self, query: &str, parameters: Parameters<'_>) -> Result<Vec<T>> {
        self.rows(query, parameters).await?.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    /// Hands over each row as it arrives, so that a large result need not be kept.
    pub async fn each_row(&self, query: &str, parameters: Parameters<'_>, mut take: impl FnMut(Row)) -> Result<()> {
        let read = async {
            let mut rows = std::pin::pin!(self.client.query_typed_raw(query, typed(parameters)).await?);
            while let Some(row) = rows.try_next().await? {
                take(row);
            }
            Ok(())
        };
        self.run(read).await
    }

    /// Returns the number of rows that the statement changed.
    pub async fn execute(&self, statement: &str, parameters: Parameters<'_>) -> Result<u64> {
        self.run(self.client.execute_typed(statement, &typed(parameters))).await
    }

    /// Runs statements that have no parameters.
    pub async fn script(&self, statements: &str) -> Result<()> {
        self.run(self.client.batch_execute(statements)).await
    }

    /// Runs `work`, which uses this connection, between `begin` and a commit. Nothing else may use the
    /// connection meanwhile, nor afterwards if this is cancelled.
    pub async fn atomically<T>(&self, begin: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let result = match self.begin(begin).await {
            Ok(()) => work.await,
            Err(failure) => Err(failure),
        };
        self.end(result).await
    }

    async fn begin(&self, begin: &str) -> Result<()> {
        self.in_transaction.store(true, Relaxed);
        let Some(settings) = &self.local_settings else { return self.in_time(self.client.batch_execute(begin)).await };
        let (first, rest) = begin.split_once(';').unwrap_or((begin, ""));
        let first = if first == "BEGIN" { "BEGIN ISOLATION LEVEL READ COMMITTED" } else { first };
        self.in_time(self.client.batch_execute(&format!("{first} READ WRITE; {settings}; {rest}"))).await
    }

    async fn end<T>(&self, result: Result<T>) -> Result<T> {
        self.in_transaction.store(false, Relaxed);
        let ended = self.in_time(self.client.batch_execute(if result.is_ok() { "COMMIT" } else { "ROLLBACK" })).await;
        let value = result?;
        ended?;
        Ok(value)
    }

    /// The same, with another limit on each statement.
    pub async fn within<T>(&self, limit: Duration, begin: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let milliseconds = limit.as_millis() as u64;
        // The client's own deadline also covers the network, so it is never shortened.
        let usual = self.timeout.fetch_max(milliseconds, Relaxed);
        let result = self.atomically(&format!("{begin}; SET LOCAL statement_timeout = {milliseconds}"), work).await;
        self.timeout.store(usual, Relaxed);
        result
    }

    /// A transaction for long work on the relay's own tables. The server ends it soon after the client has gone.
    pub async fn patiently<T>(&self, begin: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        // The planner has no statistics for what comes out of an array, and a nested loop would be quadratic.
        // Windows cannot watch for a client that has gone.
        let begin = format!(
            "{begin}; SET LOCAL work_mem = '64MB'; SET LOCAL enable_nestloop = off; SET LOCAL enable_mergejoin = off;
             SET LOCAL idle_in_transaction_session_timeout = '1h';
             SELECT set_config('client_connection_check_interval', '1s', true) WHERE version() !~* 'windows|visual|mingw'"
        );
        self.within(LONG_TIMEOUT, &begin, work).await
    }

    /// Begins a transaction that lasts until the connection is dropped.
    pub async fn hold_open(&self, begin: &str) -> Result<()> {
        self.begin(&format!("{begin}; SET LOCAL idle_in_transaction_session_timeout = '1h'")).await
    }

    async fn run<T>(
        &self,
        statement: impl Future<Output = std::result::Result<T, tokio_postgres::Error>>,
    ) -> Result<T> {
        if self.local_settings.is_none() || self.in_transaction.load(Relaxed) {
            return self.in_time(statement).await;
        }
        let result = match self.begin("BEGIN").await {
            Ok(()) => self.in_time(statement).await,
            Err(failure) => Err(failure),
        };
        self.end(result).await
    }

    async fn in_time<T>(&self, work: impl Future<Output = std::result::Result<T, tokio_postgres::Error>>) -> Result<T> {
        let deadline = Duration::from_millis(self.timeout.load(Relaxed)) + GRACE;
        if !self.is_stuck.load(Relaxed)
            && let Ok(result) = tokio::time::timeout(deadline, work).await
        {
            return Ok(result?);
        }
        self.is_stuck.store(true, Relaxed);
        Err(Failure::outage(format!("Postgres did not answer a statement within {} s", deadline.as_secs())))
    }
}
