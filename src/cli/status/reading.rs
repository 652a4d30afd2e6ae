//! One look at a slot: where it is, what waits, and what blocks it.

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use crate::{
    cli::{
        flags::{self, Global},
        output,
        target::{Narrowed, Target},
    },
    outbox::{
        definition::Source,
        failure::{Failure, Result},
        lsn::Lsn,
    },
    postgres::{
        continuity, lock, poll,
        replication::Replication,
        slot::Slot,
        state::{
            record::{Blocker, Phase},
            row_lists, tables,
        },
    },
};

/// Under `--source poll`, counting a table's backlog stops here.
const MAX_POLLED_COUNT: u64 = 200_000;

#[derive(Default, Serialize)]
pub struct Status {
    slot: String,
    table: String,
    /// Tables that a pattern matches and that no relay has taken up yet. The rows in them are not counted as pending.
    new_tables: Vec<String>,
    source: Source,
    active: bool,
    relay_address: Option<String>,
    confirmed_lsn: Option<Lsn>,
    pub lag_bytes: u64,
    retained_wal_bytes: u64,
    safe_wal_bytes: Option<i64>,
    pub pending_messages: Option<u64>,
    pub pending_is_lower_bound: bool,
    /// Why the slot's messages could not be counted.
    pending_error: Option<String>,
    oldest_pending_seconds: Option<f64>,
    backfill_rows: u64,
    pub delivered_messages: u64,
    held_messages: i64,
    failed_messages: i64,
    scheduled_messages: i64,
    paused_event_types: Vec<String>,
    blocker: Option<Blocker>,
    /// Why delivery is slower than it could be.
    slowdown: Option<Blocker>,
}

impl Status {
    pub async fn read(global: &Global, flags: &flags::Outbox, counting_time: Duration) -> Result<Self> {
        let target = Target::known(global).await?;
        target.limit_lock_waits().await?;
        let (slot, record) = (target.slot.as_ref(), target.record.as_ref());
        let owner = lock::owner(&target.sql, target.name).await?;
        let definition = target.definition(flags);
        let narrowed = target.narrowed(flags).await;
        let mut status = Self {
            slot: target.name.to_string(),
            table: narrowed.as_ref().map_or_else(|_| definition.table.clone(), Narrowed::label),
            source: definition.source,
            active: owner.is_some(),
            relay_address: owner.and_then(|owner| owner.address),
            confirmed_lsn: slot.and_then(|slot| slot.confirmed),
            lag_bytes: slot.map_or(0, Slot::lag_bytes),
            retained_wal_bytes: slot.map_or(0, |slot| slot.retained_bytes),
            safe_wal_bytes: slot.and_then(|slot| slot.safe_bytes),
            ..Self::default()
        };
        if let Some(record) = record {
            let is_legacy = record.legacy.is_some();
            let counts = target.held().counts(narrowed.as_ref().ok().and_then(Narrowed::names), is_legacy).await?;
            status.held_messages = counts.held;
            status.failed_messages = counts.failed;
            status.scheduled_messages = counts.scheduled;
            status.delivered_messages = record.delivered;
            if !is_legacy {
                status.paused_event_types = target.held().paused_types().await?;
            }
            match record.blocker.clone().filter(|_| status.active) {
                Some(slowdown) if slowdown.is_slowdown => status.slowdown = Some(slowdown),
                blocker => status.blocker = blocker,
            }
        }
        match status.examine(&target, narrowed, counting_time).await {
            Ok(()) => {}
            Err(failure @ (Failure::Operator(_) | Failure::NoTable(_) | Failure::Unmappable(_))) => {
                status.pending_is_lower_bound = true;
                status.blocker = Some(Blocker::from(&failure));
            }
            // These say that the backlog cannot be seen from here, not that the relay is in trouble.
            Err(failure) => {
                status.pending_messages = None;
                status.pending_error = Some(failure.to_string());
            }
        }
        if let Some(pid) = slot.and_then(|slot| slot.reader_pid).filter(|_| !status.active) {
            status.blocker.get_or_insert(Blocker::new(
                format!("process {pid}, which is no relay, is reading the slot"),
                "stop it",
            ));
        } else if !status.active && status.may_have_work() {
            status.blocker.get_or_insert(Blocker::new(
                "no relay is running",
                format!("start `{}`", definition.command_line(target.name)),
            ));
        }
        Ok(status)
    }

    fn may_have_work(&self) -> bool {
        self.pending_messages != Some(0) || self.pending_is_lower_bound || !self.new_tables.is_empty()
    }

    async fn examine(
        &mut self,
        target: &Target<'_>,
        narrowed: Result<Narrowed>,
        counting_time: Duration,
    ) -> Result<()> {
        match &target.record {
            Some(record) if record.phase == Phase::Dropped && target.slot.is_none() => {
                return Err(continuity::decommissioned(target.name));
            }
            Some(record) if record.is_being_created() => {
                return Err(Failure::outage("the slot is being created; a relay finishes that"));
            }
            _ if self.source == Source::Wal => target.position().await.map(drop)?,
            _ => {}
        }
        let narrowed = narrowed?;
        self.new_tables = new_tables(target, &narrowed).await?;
        if self.source == Source::Wal {
            target.check_continuity(&mut Replication::connect(&target.server).await?, &narrowed.outbox).await?;
        }
        self.pending_messages = Some(0);
        let count = async {
            match self.source {
                Source::Wal => self.count_in_slot(target, &narrowed).await,
                Source::Poll => self.count_in_tables(target, &narrowed).await,
            }
        };
        let counted = tokio::time::timeout(counting_time, count).await;
        self.pending_is_lower_bound |= counted.is_err();
        counted.unwrap_or(Ok(()))
    }

    fn add_pending(&mut self, count: u64, age: Option<f64>) {
        self.pending_messages = self.pending_messages.map(|pending| pending + count);
        if age > self.oldest_pending_seconds {
            self.oldest_pending_seconds = age;
        }
    }

    async fn count_in_slot(&mut self, target: &Target<'_>, narrowed: &Narrowed) -> Result<()> {
        let now = Timestamp::now();
        let age = |time: Timestamp| now.duration_since(time).as_secs_f64().max(0.0);
        let selected = narrowed.names();
        if let Some((record, Phase::Backfill { done, .. })) =
            target.record.as_ref().map(|record| (record, &record.phase))
        {
            let (rows, oldest) = match record.legacy {
                Some(_) => (record.backfill_left(), None),
                None => row_lists::remaining(&target.sql, target.name, *done, &selected).await?,
            };
            self.backfill_rows = rows;
            self.add_pending(rows, oldest.map(age));
        }
        let mut messages = target.backlog(&narrowed.outbox).await?.read().await?;
        while let Some(message) = messages.next().await? {
            if message.is_from(selected.as_deref()) {
                self.add_pending(1, Some(age(message.time())));
            }
        }
        Ok(())
    }

    async fn count_in_tables(&mut self, target: &Target<'_>, narrowed: &Narrowed) -> Result<()> {
        for table in narrowed.tables() {
            let (count, age) = poll::count(&target.sql, target.name, table, MAX_POLLED_COUNT).await?;
            self.add_pending(count, age);
            self.pending_is_lower_bound |= count == MAX_POLLED_COUNT;
        }
        Ok(())
    }

    pub fn rows(&self) -> Vec<[String; 2]> {
        let relay = match (self.active, &self.relay_address) {
            (true, Some(address)) => format!("attached from {address}"),
            (true, None) => "attached".into(),
            (false, _) => "none attached".into(),
        };
        let room = self.safe_wal_bytes.map_or_else(
            || "max_slot_wal_keep_size sets no limit".into(),
            |bytes| format!("{} more and the slot is invalidated", output::bytes(bytes.max(0) as u64)),
        );
        let mut pending = match (self.pending_messages, &self.pending_error) {
            (Some(count), _) => format!(
                "{}{}",
                if self.pending_is_lower_bound { "at least " } else { "" },
                output::count(count, "message")
            ),
            (None, Some(error)) => format!("unknown: {error}"),
            (None, None) => "unknown".into(),
        };
        if self.backfill_rows > 0 {
            pending += &format!(", {} of them from the table", self.backfill_rows);
        }
        if let Some(seconds) = self.oldest_pending_seconds {
            pending += &format!(", the oldest {} old", output::age(seconds));
        }
        let polled = if self.source == Source::Poll { ", by polling" } else { "" };
        let mut rows = vec![("slot", format!("{} on {}{polled}", self.slot, self.table)), ("relay", relay)];
        if let Some(confirmed) = self.confirmed_lsn {
            rows.push(("confirmed", format!("{confirmed}, {} behind", output::bytes(self.lag_bytes))));
            // An invalidated slot retains nothing, and has no room to speak of.
            if self.retained_wal_bytes > 0 {
                rows.push(("WAL retained", format!("{}; {room}", output::bytes(self.retained_wal_bytes))));
            }
        }
        rows.push(("pending", pending));
        if let [first, others @ ..] = &self.new_tables[..] {
            let more = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
            rows.push(("new tables", format!("{first}{more}, whose rows wait until a relay has taken them up")));
        }
        if self.held_messages + self.failed_messages > 0 {
            rows.push((
                "held",
                format!(
                    "{} waiting or queued, {} failed; see `outbox-cdc held list`",
                    self.held_messages, self.failed_messages
                ),
            ));
        }
        if self.scheduled_messages > 0 {
            let count = output::count(self.scheduled_messages as u64, "message");
            rows.push(("scheduled", format!("{count} for later; see `outbox-cdc held list --scheduled`")));
        }
        for kind in &self.paused_event_types {
            let end = format!("`outbox-cdc held retry --event-type {}`", shell_words::quote(kind));
            rows.push(("set aside", format!("every {kind}, until {}", output::for_slot(&end, &self.slot))));
        }
        for (name, blocker) in [("blocked", &self.blocker), ("slowed", &self.slowdown)] {
            if let Some(blocker) = blocker {
                rows.extend([(name, blocker.cause.clone()), ("fix", output::for_slot(&blocker.remedy, &self.slot))]);
            }
        }
        rows.into_iter().map(|(name, value)| [name.into(), value]).collect()
    }
}

async fn new_tables(target: &Target<'_>, narrowed: &Narrowed) -> Result<Vec<String>> {
    if target.record.is_none() {
        return Ok(Vec::new());
    }
    let known = target.known_tables().await?;
    let mut new = Vec::new();
    for table in narrowed.tables().into_iter().filter(|table| table.is_matched) {
        if tables::find(&known, table.name()).is_none_or(|known| known.relation != table.table.oid) {
            new.push(table.name().to_string());
        }
    }
    if narrowed.names().is_none() {
        new.extend(narrowed.outbox.waiting.iter().map(|waiting| waiting.table.qualified.clone()));
    }
    Ok(new)
}
