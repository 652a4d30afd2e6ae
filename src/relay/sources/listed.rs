//! A stored list of rows as a source, for a backfill or a replay.

use std::{num::NonZeroU32, time::Duration};

use tokio::{sync::watch, time::Instant};

use super::Fetch;
use crate::{
    outbox::{cursor::Checkpoint, delivery::SourceEvent, failure::Result, message::Message},
    postgres::{
        outbox::Outbox,
        scan::Scan,
        sql::Sql,
        state::row_lists::{self, Page},
    },
};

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
}

impl<'a> Listed<'a> {
    pub fn new(rows: Rows<'a>, queue: Option<&'a str>, rate: Option<NonZeroU32>) -> Self {
        Self { rows, queue, rate, unsent: Vec::new(), due: Instant::now() }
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
            let Some(messages) = self.rows.next().await? else { return Ok(None) };
            self.unsent = messages;
            self.unsent.reverse();
        }
        let mut events = Vec::new();
        for _ in 0..self.allowance().await {
            let Some(mut message) = self.unsent.pop() else { break };
            if let Some(queue) = self.queue {
                message.redirect("", queue);
                message.scheduled_for = None;
            }
            // Rows that share an id may share a number, so a number is complete only when a higher one comes.
            events.push(SourceEvent::Reached(Checkpoint::after(message.sequence - 1)));
            events.push(SourceEvent::Message(message));
        }
        let complete = self.unsent.last().map_or(self.rows.done, |next| next.sequence - 1);
        events.push(SourceEvent::Reached(Checkpoint::after(complete)));
        Ok(Some(events))
    }
}
