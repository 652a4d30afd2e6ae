//! Keeps checking that the tables' names still lead to what the slot carries.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use tokio::sync::mpsc;

use super::ChangedLeaves;
use crate::{
    outbox::{
        definition::Source,
        failure::{Failure, Result},
    },
    postgres::{
        continuity,
        coverage::Coverage,
        publication::Published,
        slot::{self, SenderState, Slot},
        sql::Sql,
        state::{
            record::{Blocker, Record},
            tables::{self, KnownTable},
        },
    },
    relay::{ownership::Ownership, progress::Trouble, session::Round},
};

const INTERVAL: Duration = Duration::from_secs(2);
/// With very many tables the looks are rarer, up to this.
const LONGEST_INTERVAL: Duration = Duration::from_secs(5);
/// A table that cannot be relayed is tried again this often, even if nothing about it seems to have changed.
const WAITING_TABLE_RETRY: Duration = Duration::from_secs(120);

pub struct Watch<'a> {
    round: &'a Round<'a>,
    /// The owner's, if it can be shared.
    shared: Option<&'a Sql>,
    own: Option<Sql>,
    record: Record,
    known: Vec<KnownTable>,
    changed_leaves: mpsc::UnboundedSender<ChangedLeaves>,
    began: Instant,
    /// The versions of the waiting tables' catalog rows at the first look.
    waiting_versions: Option<String>,
    sender: SenderState,
    alarm: Option<Failure>,
}

impl<'a> Watch<'a> {
    pub async fn new(
        round: &'a Round<'a>,
        record: &Record,
        ownership: &'a Ownership,
        sql: &Sql,
    ) -> Result<(Self, mpsc::UnboundedReceiver<ChangedLeaves>)> {
        let outbox = round.outbox;
        round.progress.update(|now| {
            now.tables = outbox.tables.len();
            now.waiting_tables = outbox.waiting.len();
        });
        let waiting = outbox.waiting.first().map(|waiting| {
            let cause =
                format!("the rows of {} wait in their table: {}", waiting.table.qualified, waiting.failure.cause());
            Blocker { cause, ..Blocker::from(&waiting.failure) }
        });
        round.progress.report(Trouble::WaitingTable, waiting);
        let (changed_leaves, receiver) = mpsc::unbounded_channel();
        let watch = Self {
            round,
            shared: ownership.shared_connection(),
            own: None,
            record: record.clone(),
            known: tables::load(sql, &record.slot).await?,
            changed_leaves,
            began: Instant::now(),
            waiting_versions: None,
            sender: SenderState::Idle,
            alarm: None,
        };
        Ok((watch, receiver))
    }

    pub async fn run(&mut self) -> Infallible {
        while !self.round.stop.is_cancelled() {
            let started = Instant::now();
            self.look().await;
            tokio::time::sleep((started.elapsed() * 20).clamp(INTERVAL, LONGEST_INTERVAL)).await;
        }
        std::future::pending().await
    }

    /// Stops the round if the tables have changed, or rows may be going past the slot. What was read is delivered first.
    pub async fn look(&mut self) {
        let own = self.own.take();
        let looked = async {
            let Some(sql) = self.shared else {
                let sql = match own {
                    Some(sql) => sql,
                    None => self.round.server.sql().await?,
                };
                let has_changed = self.has_changed(&sql).await?;
                self.own = Some(sql);
                return Ok(has_changed);
            };
            self.has_changed(sql).await
        };
        match looked.await {
            Ok(false) => return,
            Ok(true) => tracing::info!("the outbox's tables have changed; reading them again"),
            Err(failure @ (Failure::Operator(_) | Failure::Denied(_))) => self.alarm = Some(failure),
            Err(failure) => return tracing::warn!("cannot check the outbox's tables: {failure}"),
        }
        self.round.stop.cancel();
    }

    pub fn result(self) -> Result<()> {
        self.alarm.map_or(Ok(()), Err)
    }

    async fn has_changed(&mut self, sql: &Sql) -> Result<bool> {
        let outbox = self.round.outbox;
        if outbox.definition.source == Source::Wal {
            self.look_at_slot(sql).await?;
        }
        if outbox.has_changed(sql, &self.known).await? || self.has_waiting_table_changed(sql).await? {
            return Ok(true);
        }
        if outbox.definition.source == Source::Poll {
            return Ok(false);
        }
        match self.check_publication(sql).await {
            // A table that was dropped or replaced since the look above is set-up's to judge.
            Err(_) if outbox.has_changed(sql, &self.known).await? => Ok(true),
            checked => checked,
        }
    }

    async fn look_at_slot(&mut self, sql: &Sql) -> Result<()> {
        let (progress, name) = (self.round.progress, &self.record.slot);
        let slot = Slot::find(sql, name).await?.ok_or_else(|| continuity::lost(name))?;
        slot.usable()?;
        let sender = slot::sender_state(sql, &slot).await?;
        progress.update(|now| {
            now.lag_bytes = slot.lag_bytes();
            now.retained_bytes = slot.retained_bytes;
            now.safe_bytes = slot.safe_bytes;
            if sender == SenderState::Decoding {
                now.sender_busy_at = Some(Instant::now());
            }
        });
        let is_held_back = matches!(sender, SenderState::AwaitingStandby(_)) && sender == self.sender;
        self.sender = sender;
        progress.report(Trouble::AbsentStandby, is_held_back.then(absent_standby));
        Ok(())
    }

    async fn has_waiting_table_changed(&mut self, sql: &Sql) -> Result<bool> {
        let outbox = self.round.outbox;
        if outbox.waiting.is_empty() {
            return Ok(false);
        }
        let oids: Vec<u32> = outbox.waiting.iter().map(|waiting| waiting.table.oid).collect();
        let coverage = Coverage::read(self.round.server, sql, &outbox.definition.publication, &oids).await?;
        let is_carried = |oid: u32| coverage.get(&oid).is_some_and(Coverage::is_carried);
        let has_joined = outbox.waiting.iter().any(|waiting| !waiting.is_carried && is_carried(waiting.table.oid));
        let query =
            "SELECT coalesce(string_agg(concat(c.xmin, ' ', n.xmin, ' ', a.xmin), ' ' ORDER BY c.oid, attnum), '')
                     FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace JOIN pg_attribute a ON attrelid = c.oid
                     WHERE c.oid = ANY($1)";
        let versions: String = sql.value(query, &[&oids]).await?;
        let is_altered = *self.waiting_versions.get_or_insert_with(|| versions.clone()) != versions;
        Ok(has_joined || is_altered || self.began.elapsed() > WAITING_TABLE_RETRY)
    }

    /// Returns whether set-up has to look for rows that a change of its options may have left out.
    async fn check_publication(&mut self, sql: &Sql) -> Result<bool> {
        let Round { server, outbox, .. } = self.round;
        let published = Published::read(server, sql, outbox).await?;
        continuity::standings(&self.record.identity, &self.known, outbox, &published)?;
        let publication = published.existing(outbox)?;
        for (place, table) in outbox.tables.iter().enumerate() {
            let coverage = published.coverage(table)?;
            coverage.check_leaves()?;
            publication.check(server, table, coverage)?;
            let Ok(index) = self.known.binary_search_by(|known| known.name.as_str().cmp(table.name())) else {
                continue;
            };
            let known = &mut self.known[index];
            if known.carriers != coverage.carriers {
                known.carriers.clone_from(&coverage.carriers);
                tables::save_carriers(sql, &self.record.slot, known).await?;
            }
            let files = coverage.files();
            if known.files != files {
                let leaves = coverage.leaves.iter().filter(|leaf| !known.files.contains(&leaf.file)).cloned().collect();
                known.files.clone_from(&files);
                self.changed_leaves.send(ChangedLeaves { table: place, leaves, files }).ok();
            }
        }
        if continuity::is_reconfigured(&self.record.identity.publication_settings, &publication.settings) {
            return Ok(true);
        }
        if self.record.identity.publication != publication.version {
            self.record.identity.publication.clone_from(&publication.version);
            self.record.identity.publication_settings.clone_from(&publication.settings);
            self.record.save_identity(sql).await?;
        }
        Ok(false)
    }
}

fn absent_standby() -> Blocker {
    let cause = "Postgres holds back the slot until a standby in synchronized_standby_slots has the WAL";
    Blocker::new(cause, "bring the standby back, or take its slot out of synchronized_standby_slots")
}
