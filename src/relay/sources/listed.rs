//! A stored list of rows as a source, for a backfill or a replay.

use std::{convert::Infallible, num::NonZeroU32, time::Duration};

use tokio::{sync::watch, time::Instant};

use super::Fetch;
use crate::{
    outbox::{
        cursor::Checkpoint,
        delivery::SourceEvent,
        failure::{Failure, Result},
        message::Message,
    },
    postgres::{
        name::SlotName,
        outbox::Outbox,
        scan::Scan,
        server::Server,
        sql::Sql,
        state::row_lists::{self, Length, Page},
    },
};

/// The first version that can invalidate a slot for being idle.
const IDLE_SLOT_TIMEOUT: i32 = 18;
const TOUCH_INTERVAL: Duration = Duration::from_secs(2);

/// Nothing reads the slot during a backfill, however long that stalls. Advancing it to where it is counts as a use.
pub async fn keep_slot_in_use(server: &Server, slot: &SlotName) -> Infallible {
    if server.version < IDLE_SLOT_TIMEOUT {
        return std::future::pending().await;
    }
    let touch = "SELECT pg_replication_slot_advance(slot_name, confirmed_flush_lsn)::text FROM pg_replication_slots
                 WHERE slot_name = $1 AND NOT active AND current_setting('idle_replication_slot_timeout') <> '0'";
    let mut connection = None;
    loop {
        tokio::time::sleep(TOUCH_INTERVAL).await;
        let touched = async {
            let sql = match connection.take() {
                Some(sql) => sql,
                None => server.sql().await?,
            };
            sql.execute(touch, &[&&**slot]).await?;
            Ok::<_, Failure>(sql)
        };
        match touched.await {
            Ok(sql) => connection = Some(sql),
            Err(failure) => tracing::warn!("cannot keep the slot in use during the backfill: {failure}"),
        }
    }
}

/// Reads a list's rows a batch at a time. Each message's `sequence` is its row's number in the list.
pub struct Rows<'a> {
    sql: &'a Sql,
    scan: Scan<'a>,
    list: String,
    /// The number of the last row that was read.
    done: u64,
    page: Option<Page>,
}

impl<'a> Rows<'a> {
    pub fn new(sql: &'a Sql, outbox: &'a Outbox, list: &str, done: u64, replay: Option<String>) -> Self {
        Self { sql, scan: Scan::new(sql, outbox, replay), list: list.into(), done, page: None }
    }

    pub async fn next(&mut self) -> Result<Option<Vec<Message>>> {
        if self.page.as_ref().is_none_or(|page| page.ids.is_empty()) {
            self.page = row_lists::page(self.sql, &self.list, self.done).await?;
        }
        let Some(page) = &mut self.page else { return Ok(None) };
        let messages = self.scan.next(page).await?;
        self.done = page.first - 1;
        Ok(Some(messages))
    }
}

pub struct Listed<'a> {
    rows: Rows<'a>,
    /// Sends to this queue, and not to the rows' own destination.
    queue: Option<&'a str>,
    rate: Option<NonZeroU32>,
    /// Read, and held back by the rate. The next one is last.
    unsent: Vec<Message>,
    due: Instant,
    /// Set for a list that is still being made.
    length: Option<watch::Receiver<Length>>,
}

impl<'a> Listed<'a> {
    pub fn new(rows: Rows<'a>, queue: Option<&'a str>, rate: Option<NonZeroU32>) -> Self {
        Self { rows, queue, rate, unsent: Vec::new(), due: Instant::now(), length: None }
    }

    /// Has it wait at the end of a list that is not whole yet.
    pub fn follow(&mut self, length: watch::Receiver<Length>) {
        self.length = Some(length);
    }

    async fn wait_for_rows(&mut self) -> Result<()> {
        if let Some(length) = &mut self.length {
            let grown = length.wait_for(|length| length.is_final || length.rows > self.rows.done).await;
            grown.map_err(|_| Failure::outage("the list of rows to send was left unfinished"))?;
        }
        Ok(())
    }

    /// How many of the messages may go now. Waits until one may.
    async fn allowance(&mut self) -> usize {
        let Some(rate) = self.rate else { return self.unsent.len() };
        let count = (rate.get() as usize / 100).clamp(1, self.unsent.len().max(1));
        // A stall earns no burst afterwards, beyond what the timer's coarseness needs.
        self.due =
            self.due.max(Instant::now() - Duration::from_millis(10)) + Duration::from_secs(count as u64) / rate.get();
        tokio::time::sleep_until(self.due).await;
        count
    }
}

impl Fetch for Listed<'_> {
    async fn fetch(&mut self, _: &mut watch::Receiver<u64>) -> Result<Option<Vec<SourceEvent>>> {
        if self.unsent.is_empty() {
            self.wait_for_rows().await?;
            let Some(messages) = self.rows.next().await? else { return Ok(None) };
            self.unsent = messages;
            self.unsent.reverse();
        }
        let count = self.allowance().await;
        let mut events = Vec::with_capacity(3 * count + 1);
        for _ in 0..count {
            let Some(mut message) = self.unsent.pop() else { break };
            if let Some(queue) = self.queue {
                message.redirect("", queue);
                message.scheduled_for = None;
            }
            // Rows that share an id may share a number, so a number is complete only when a higher one comes.
            events.push(SourceEvent::Commit(Checkpoint::after(message.sequence - 1)));
            // Each row is a transaction, so that a stop reads on to the checkpoint after the last row that it sent.
            events.push(SourceEvent::Begin);
            events.push(SourceEvent::Message(message.into()));
        }
        let complete = self.unsent.last().map_or(self.rows.done, |next| next.sequence - 1);
        events.push(SourceEvent::Commit(Checkpoint::after(complete)));
        Ok(Some(events))
    }
}
