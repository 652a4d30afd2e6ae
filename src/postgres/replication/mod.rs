//! The replication connection: a thin client on postgres-protocol, since tokio-postgres has no such mode.

mod login;

use bytes::BufMut;
use fallible_iterator::FallibleIterator;
use postgres_protocol::message::{
    backend::{ErrorFields, Message},
    frontend,
};

use super::{
    RESET,
    framing::{self, Frame, Malformed},
    pgoutput::POSTGRES_EPOCH,
};
use crate::{
    net::{self, wire::Wire},
    outbox::{
        delivery::Confirmable,
        failure::{Failure, Result},
        lsn::Lsn,
    },
};

pub struct Replication {
    wire: Wire,
    /// The walsender's process id.
    pub pid: i32,
    /// Set once the commands are about a slot, which changes what some errors mean.
    is_about_slot: bool,
}

/// Which cluster this is, and which branch of its history.
#[derive(Clone, Debug)]
pub struct System {
    pub id: String,
    pub timeline: u32,
}

impl Replication {
    /// Runs SQL or a replication command, and returns its rows as text, with NULL as empty.
    pub async fn query(&mut self, command: &str) -> Result<Vec<Vec<String>>> {
        frontend::query(command, &mut self.wire.output)?;
        self.rows().await
    }

    /// One value of a command's only row.
    pub async fn value<T: std::str::FromStr>(&mut self, command: &str, column: usize) -> Result<T> {
        field(&self.query(command).await?, column)
    }

    pub async fn identify(&mut self) -> Result<System> {
        let rows = net::within(net::RESPONSE_TIMEOUT, self.query("IDENTIFY_SYSTEM")).await?;
        Ok(System { id: field(&rows, 0)?, timeline: field(&rows, 1)? })
    }

    /// Where the server's history left `earlier`, if that timeline is part of it.
    pub async fn end_of_timeline(&mut self, earlier: u32, current: u32) -> Result<Option<Lsn>> {
        if earlier > current {
            return Ok(None);
        }
        let history: String = self.value(&format!("TIMELINE_HISTORY {current}"), 1).await?;
        Ok(history.lines().find_map(|line| {
            let mut fields = line.split_whitespace();
            (fields.next()?.parse() == Ok(earlier)).then(|| fields.next()?.parse().ok())?
        }))
    }

    /// Creating a slot waits for other transactions, and streaming goes on for ever. Neither locks a table.
    pub async fn lift_deadlines(&mut self) -> Result<()> {
        let statements = "SET statement_timeout = 0; SET lock_timeout = 0; SET idle_in_transaction_session_timeout = 0";
        self.is_about_slot = true;
        net::within(net::RESPONSE_TIMEOUT, self.query(statements)).await.map(drop)
    }

    /// Sends a START_REPLICATION command and waits for the stream to open.
    pub async fn start(&mut self, command: &str) -> Result<()> {
        self.lift_deadlines().await?;
        frontend::query(command, &mut self.wire.output)?;
        while !matches!(net::within(net::RESPONSE_TIMEOUT, self.frame()).await?, Frame::CopyBoth) {}
        Ok(())
    }

    /// The next frame among the bytes already received. An error from the server is returned as one.
    pub fn buffered(&mut self) -> Result<Option<Frame>> {
        loop {
            match framing::split(&mut self.wire.input)? {
                Some(Frame::Other(Message::ErrorResponse(body))) => {
                    return Err(reported(body.fields(), self.is_about_slot));
                }
                Some(Frame::Other(Message::NoticeResponse(body))) => {
                    // Postgres 18 warns that it found no publication for a change, and goes on without it. Harmless
                    // warnings share its code, so it is known by the routine that raises it.
                    if body
                        .fields()
                        .any(|field| Ok(field.type_() == b'R' && field.value_bytes() == b"LoadPublications"))?
                    {
                        return Err(reported(body.fields(), self.is_about_slot));
                    }
                }
                frame => return Ok(frame),
            }
        }
    }

    /// Sends what is queued and waits for more bytes. Cancel-safe.
    pub async fn receive(&mut self) -> Result<()> {
        Ok(self.wire.exchange().await?)
    }

    pub fn has_unsent(&self) -> bool {
        self.wire.has_unsent()
    }

    /// Cancel-safe.
    pub async fn flush(&mut self) -> Result<()> {
        Ok(self.wire.flush().await?)
    }

    /// Queues a status update. This is the only place that moves a slot while streaming.
    ///
    /// Postgres can take any client that reports a flushed position for a synchronous standby. So the position is
    /// taken back at once, which leaves the slot where it is.
    pub fn confirm(&mut self, position: Confirmable) {
        self.status(position.checkpoint().lsn, false);
        self.ping(false);
    }

    /// Queues a status update that confirms nothing.
    pub fn ping(&mut self, wants_reply: bool) {
        self.status(Lsn(0), wants_reply);
    }

    fn status(&mut self, position: Lsn, wants_reply: bool) {
        let output = &mut self.wire.output;
        output.put_u8(b'd');
        output.put_u32(38);
        output.put_u8(b'r');
        for _written_flushed_applied in 0..3 {
            output.put_u64(position.0);
        }
        output.put_i64(jiff::Timestamp::now().as_microsecond() - POSTGRES_EPOCH);
        output.put_u8(wants_reply.into());
    }

    /// Ends the stream. The server's answer proves that it has taken every status update before it.
    pub async fn finish(mut self) -> Result<()> {
        frontend::copy_done(&mut self.wire.output);
        // Within a large transaction a walsender reads only when it cannot write, so its socket is left to fill.
        let patience = std::time::Duration::from_millis(200);
        while tokio::time::timeout(patience, self.skip_to_end()).await.ok().transpose()?.is_none() {
            tokio::time::sleep(patience).await;
        }
        frontend::terminate(&mut self.wire.output);
        self.flush().await
    }

    async fn skip_to_end(&mut self) -> Result<()> {
        while !matches!(self.frame().await?, Frame::Other(Message::CopyDone)) {}
        Ok(())
    }

    async fn frame(&mut self) -> Result<Frame> {
        loop {
            match self.buffered()? {
                Some(frame) => return Ok(frame),
                None => self.receive().await?,
            }
        }
    }

    async fn message(&mut self) -> Result<Message> {
        match self.frame().await? {
            Frame::Other(message) => Ok(message),
            _ => Err(Malformed("WAL arrives before it was asked for").into()),
        }
    }

    /// Reads until the server is ready again. After an error the connection is of no further use.
    async fn rows(&mut self) -> Result<Vec<Vec<String>>> {
        let mut rows = Vec::new();
        loop {
            match self.message().await? {
                Message::DataRow(row) => {
                    let text =
                        |range| String::from_utf8_lossy(row.buffer().get(range).unwrap_or_default()).into_owned();
                    rows.push(row.ranges().map(|range| Ok(range.map(text).unwrap_or_default())).collect()?);
                }
                Message::BackendKeyData(key) => self.pid = key.process_id(),
                Message::ReadyForQuery(_) => return Ok(rows),
                _ => {}
            }
        }
    }
}

pub(super) fn field<T: std::str::FromStr>(rows: &[Vec<String>], column: usize) -> Result<T> {
    let value = rows.first().and_then(|row| row.get(column)?.parse().ok());
    Ok(value.ok_or(Malformed("a command's answer has an unexpected shape"))?)
}

fn reported(mut fields: ErrorFields<'_>, is_about_slot: bool) -> Failure {
    let (mut sqlstate, mut message, mut hint) = (String::new(), String::new(), None);
    while let Ok(Some(field)) = fields.next() {
        let value = String::from_utf8_lossy(field.value_bytes()).into_owned();
        match field.type_() {
            b'C' => sqlstate = value,
            b'M' => message = value,
            b'H' => hint = Some(value),
            _ => {}
        }
    }
    let failure = crate::postgres::errors::classify(&sqlstate, &message, hint.as_deref());
    // No such slot or publication, an invalidated slot, or WAL that is gone. The codes are used, and
    // not the text, because the server may speak another language.
    if is_about_slot && ["42704", "55000", "58P01"].contains(&sqlstate.as_str()) {
        failure.needs(RESET)
    } else {
        failure
    }
}
