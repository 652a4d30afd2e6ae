//! The rows that are not marked as sent, as a source.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use tokio::sync::watch;

use super::{Fetch, listed::Rows};
use crate::{
    outbox::{cursor::Checkpoint, delivery::SourceEvent, failure::Result, message::Message, receipt::RowKey},
    postgres::{
        audit::{Audit, Part, Scope},
        name::SlotName,
        outbox::Outbox,
        outbox_table::OutboxTable,
        poll::{self, Unsent},
        scan::Scan,
        server::Server,
        sql::Sql,
        state::row_lists::{self, Page},
    },
};

/// After a poll that found nothing, rest at least this many times as long as it took.
const REST: u32 = 4;

pub struct Settings<'a> {
    pub server: &'a Server,
    pub sql: &'a Sql,
    pub slot: &'a SlotName,
    pub outbox: &'a Outbox,
    pub interval: Duration,
    /// The source ends after the rows of its first poll.
    pub ends_when_drained: bool,
}

pub struct Polling<'a> {
    settings: Settings<'a>,
    scan: Scan<'a>,
    /// The rows that the last poll found and that are not read yet: a few in memory, or many in a stored list.
    pages: VecDeque<Page>,
    listed: Option<Rows<'a>>,
    /// The rows that are handed over and not marked yet, each with its number.
    taken: VecDeque<(u64, RowKey)>,
    count: u64,
    has_polled: bool,
    /// Where the next poll begins, so that every table gets its turn.
    next_table: usize,
}

impl<'a> Polling<'a> {
    pub async fn open(settings: Settings<'a>) -> Result<Self> {
        let Settings { server, sql, slot, outbox, .. } = settings;
        row_lists::clear(sql, slot).await?;
        if !server.is_pooled() {
            sql.script(&format!("LISTEN {}", poll::CHANNEL)).await?;
        }
        let (pages, taken) = (VecDeque::new(), VecDeque::new());
        Ok(Self {
            settings,
            scan: Scan::new(sql, outbox, None),
            pages,
            listed: None,
            taken,
            count: 0,
            has_polled: false,
            next_table: 0,
        })
    }

    async fn read(&mut self) -> Result<Option<Vec<Message>>> {
        self.pages.retain(|page| !page.ids.is_empty());
        if let Some(page) = self.pages.front_mut() {
            return self.scan.next(page).await.map(Some);
        }
        let Some(rows) = &mut self.listed else { return Ok(None) };
        let messages = rows.next().await?;
        if messages.is_none() {
            self.listed = None;
            row_lists::clear(self.settings.sql, self.settings.slot).await?;
        }
        Ok(messages)
    }

    fn forget_marked(&mut self, recorded: u64) {
        let marked = self.taken.partition_point(|(number, _)| *number <= recorded);
        self.taken.drain(..marked);
    }

    /// Returns whether it found rows.
    async fn poll(&mut self, confirmed: &mut watch::Receiver<u64>) -> Result<bool> {
        let Settings { sql, slot, outbox, .. } = self.settings;
        self.forget_marked(*confirmed.borrow());
        let mut crowded = Vec::new();
        for _ in 0..outbox.tables.len() {
            if self.pages.iter().map(|page| page.ids.len()).sum::<usize>() >= poll::MAX_ROWS {
                break;
            }
            let table = &outbox.tables[self.next_table];
            self.next_table = (self.next_table + 1) % outbox.tables.len();
            let taken = self.taken.iter().filter(|(_, row)| row.table == *table.name());
            // To drain, every waiting row is listed at once, so that a busy writer cannot keep the relay running.
            let found = match self.settings.ends_when_drained {
                true => Ok(Unsent::TooMany),
                false => poll::find(sql, slot, table, taken.map(|(_, row)| row.id.as_str()).collect()).await,
            };
            match found {
                Ok(Unsent::Rows(page)) if page.ids.is_empty() => {}
                Ok(Unsent::Rows(page)) => self.pages.push_back(page),
                Ok(Unsent::TooMany) => crowded.push(table),
                Err(_) if table.is_matched && !table.exists(sql).await? => {}
                Err(failure) => return Err(failure),
            }
        }
        if !crowded.is_empty() {
            // A list has its tables in the outbox's order, and cannot leave out the rows that are under way.
            crowded.sort_by_key(|table| table.name());
            let count = self.count;
            confirmed.wait_for(|recorded| *recorded >= count).await.ok();
            self.list(&crowded).await?;
        }
        Ok(!self.pages.is_empty() || self.listed.is_some())
    }

    async fn list(&mut self, tables: &[&OutboxTable]) -> Result<()> {
        let Settings { server, sql, slot, outbox, .. } = self.settings;
        let parts = tables.iter().map(|table| Part::new(table, poll::condition(slot, table))).collect();
        let scope = Scope { parts, with_order: true, prefers_index: true, ..Scope::default() };
        let list = async |audit: &mut Audit<'_>| {
            let listed = async {
                // A relay that was frozen may have left a list behind.
                row_lists::clear(sql, slot).await?;
                audit.list(&audit.rows, slot, 0).await
            };
            sql.patiently("BEGIN", listed).await
        };
        if Audit::run(server, sql, scope, list).await? > 0 {
            self.listed = Some(Rows::new(sql, outbox, slot, 0, None));
        }
        Ok(())
    }
}

impl Fetch for Polling<'_> {
    async fn fetch(&mut self, confirmed: &mut watch::Receiver<u64>) -> Result<Option<Vec<SourceEvent>>> {
        let messages = loop {
            if let Some(messages) = self.read().await? {
                break messages;
            }
            if self.settings.ends_when_drained && self.has_polled {
                return Ok(None);
            }
            self.has_polled = true;
            let started = Instant::now();
            if !self.poll(confirmed).await? && !self.settings.ends_when_drained {
                let rest = self.settings.interval.max(started.elapsed() * REST);
                tokio::time::timeout(rest, self.settings.sql.notified()).await.ok();
            }
        };
        self.forget_marked(*confirmed.borrow());
        let mut events = Vec::new();
        for mut message in messages {
            self.count += 1;
            message.sequence = self.count;
            if let Some(row) = &message.row {
                self.taken.push_back((self.count, row.clone()));
            }
            events.push(SourceEvent::Message(message.into()));
            events.push(SourceEvent::Reached(Checkpoint::after(self.count)));
        }
        Ok(Some(events))
    }
}
