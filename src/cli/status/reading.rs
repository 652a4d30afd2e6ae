//! One look at a slot: where it is, what waits, and what blocks it.

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use crate::{
    cli::{
        flags::{self, Global},
        output,
        target::Target,
    },
    outbox::{
        failure::{Failure, Result},
        lsn::Lsn,
    },
    postgres::{
        backlog, continuity, lock,
        outbox_table::OutboxTable,
        replication::Replication,
        slot::{self, Slot},
        state::{
            backfill,
            record::{Blocker, Phase},
        },
    },
};

#[derive(Default, Serialize)]
pub struct Status {
    slot: String,
    table: String,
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
    blocker: Option<Blocker>,
}

impl Status {
    pub async fn read(global: &Global, flags: &flags::Outbox, counting_time: Duration) -> Result<Self> {
        let target = Target::known(global).await?;
        target.limit_lock_waits().await?;
        let (slot, record) = (target.slot.as_ref(), target.record.as_ref());
        let owner = lock::owner(&target.sql, target.name).await?;
        let mut status = Self {
            slot: target.name.to_string(),
            table: target.definition(flags).table,
            active: owner.is_some(),
            relay_address: owner.and_then(|owner| owner.address),
            confirmed_lsn: slot.and_then(|slot| slot.confirmed),
            lag_bytes: slot.map_or(0, Slot::lag_bytes),
            retained_wal_bytes: slot.map_or(0, |slot| slot.retained_bytes),
            safe_wal_bytes: slot.and_then(|slot| slot.safe_bytes),
            ..Self::default()
        };
        if let Some(record) = record {
            let counts = target.held().counts().await?;
            (status.held_messages, status.failed_messages, status.delivered_messages) =
                (counts.held, counts.failed, record.delivered);
            status.blocker = record.blocker.clone().filter(|_| status.active);
        }
        match status.examine(&target, flags, counting_time).await {
            // These say that the backlog cannot be seen from here, not that the relay is in trouble.
            Err(failure)
                if failure.is_transient() || matches!(failure, Failure::Denied(_) | Failure::NoFreeSlot(_)) =>
            {
                (status.pending_messages, status.pending_error) = (None, Some(failure.to_string()));
            }
            Err(failure) => {
                (status.pending_is_lower_bound, status.blocker) =
                    (true, Some(Blocker::new(failure.cause(), failure.remedy().unwrap_or_default())));
            }
            Ok(()) => {}
        }
        if let Some(pid) = slot.and_then(|slot| slot.reader_pid).filter(|_| !status.active) {
            status.blocker.get_or_insert(Blocker::new(
                format!("process {pid}, which is no relay, is reading the slot"),
                "stop it",
            ));
        } else if !status.active && (status.pending_messages != Some(0) || status.pending_is_lower_bound) {
            status.blocker.get_or_insert(Blocker::new(
                "no relay is running",
                format!("start `{}`", target.definition(flags).command_line(target.name)),
            ));
        }
        Ok(status)
    }

    async fn examine(&mut self, target: &Target<'_>, flags: &flags::Outbox, counting_time: Duration) -> Result<()> {
        let (server, sql, record) = (&target.server, &target.sql, target.record.as_ref());
        match record.map(|record| &record.phase) {
            Some(Phase::Dropped) if target.slot.is_none() => return Err(continuity::decommissioned(target.name)),
            Some(Phase::Creating(_) | Phase::Dropping(_)) => {
                return Err(Failure::outage("the slot is being created; a relay finishes that"));
            }
            _ => {}
        }
        let slot = target.slot.as_ref().ok_or_else(|| continuity::lost(target.name))?;
        let (from, outbox) = (target.position()?, target.outbox(flags).await?);
        let mut replication = Replication::connect(server).await?;
        let known = record.filter(|record| record.phase != Phase::Dropped);
        let (confirmed, now) =
            continuity::verify(server, sql, &mut replication, slot, &outbox, known.map(|record| &record.identity))
                .await?;
        known.iter().try_for_each(|record| record.check_unmoved(&now, confirmed))?;
        self.pending_messages = Some(0);
        let counted = tokio::time::timeout(counting_time, self.count(target, &outbox, replication, from)).await;
        self.pending_is_lower_bound = counted.is_err();
        counted.unwrap_or(Ok(()))
    }

    async fn count(
        &mut self,
        target: &Target<'_>,
        outbox: &OutboxTable,
        replication: Replication,
        from: Lsn,
    ) -> Result<()> {
        let age = |time: Timestamp| Timestamp::now().duration_since(time).as_secs_f64().max(0.0);
        let end = slot::committed_so_far(&target.sql).await?;
        if let Some(Phase::Backfill { total, done, .. }) = target.record.as_ref().map(|record| &record.phase) {
            self.backfill_rows = total - done;
            self.pending_messages = Some(self.backfill_rows);
            self.oldest_pending_seconds =
                backfill::next_created(&target.sql, target.name, outbox, *done).await?.map(age);
        }
        let mut reader = backlog::peek(replication, target.name, outbox, from).await?;
        while let Some(message) = reader.next_before(end).await? {
            self.oldest_pending_seconds.get_or_insert_with(|| age(message.time()));
            self.pending_messages = self.pending_messages.map(|count| count + 1);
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
        pending.extend((self.backfill_rows > 0).then(|| format!(", {} of them from the table", self.backfill_rows)));
        pending.extend(self.oldest_pending_seconds.map(|seconds| format!(", the oldest {} old", output::age(seconds))));
        let mut rows = vec![("slot", format!("{} on {}", self.slot, self.table)), ("relay", relay)];
        if let Some(confirmed) = self.confirmed_lsn {
            rows.push(("confirmed", format!("{confirmed}, {} behind", output::bytes(self.lag_bytes))));
            // An invalidated slot retains nothing, and has no room to speak of.
            rows.extend(
                (self.retained_wal_bytes > 0)
                    .then(|| ("WAL retained", format!("{}; {room}", output::bytes(self.retained_wal_bytes)))),
            );
        }
        rows.push(("pending", pending));
        if self.held_messages + self.failed_messages > 0 {
            rows.push((
                "held",
                format!(
                    "{} waiting or queued, {} failed; see `outbox-cdc held list`",
                    self.held_messages, self.failed_messages
                ),
            ));
        }
        if let Some(blocker) = &self.blocker {
            rows.extend([("blocked", blocker.cause.clone()), ("fix", output::for_slot(&blocker.remedy, &self.slot))]);
        }
        rows.into_iter().map(|(name, value)| [name.into(), value]).collect()
    }
}
