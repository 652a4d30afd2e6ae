//! Carries out the state machine's requests to the database, on a connection of its own.

use tokio::sync::{Notify, watch};

use super::progress::{Progress, Trouble};
use crate::{
    outbox::{
        cursor::Checkpoint,
        delivery::{Answer, Hold, Orders, Outcome, Request, Retry, Save},
        failure::{Failure, Result},
        message::Message,
        publishing_id::Hole,
    },
    postgres::{
        name::SlotName,
        outbox::Outbox,
        server::Server,
        slot,
        sql::Sql,
        state::{
            held::Held,
            receipts::{self, Fate},
            record::{Blocker, Phase, Record},
            row_lists::Length,
            unmarked::Marker,
        },
    },
};

/// After this many failed connections in a row the whole session starts over, which finds the server anew.
const MAX_FAILURES: u32 = 5;

/// What the pipeline's checkpoints are positions in, and so what a save does with them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    Wal,
    Backfill,
    /// The table's marks are the cursor.
    Marks,
    /// Held messages and replays have no position to keep.
    None,
}

pub struct Settings<'a> {
    pub server: &'a Server,
    pub slot: &'a SlotName,
    pub outbox: &'a Outbox,
    pub progress: &'a Progress,
    pub position: Position,
    pub max_attempts: u32,
    pub marks_rows: bool,
    /// False for a replay into one queue, which is not where the rows were meant to go.
    pub writes_receipts: bool,
    /// Told when messages have been set aside.
    pub holds_stored: &'a Notify,
}

pub struct Store<'a> {
    settings: Settings<'a>,
    /// `None` after a failure, until the next request.
    sql: Option<Sql>,
    failures: u32,
    /// `None` for a command, which does not own the slot.
    record: Option<Record>,
    /// The record's count of delivered messages, less the count at which the source started.
    delivered_before: u64,
    /// Sets this pipeline's held copies apart, where a row that is read again is meant to be held again.
    salt: Option<String>,
    /// Set for a backfill whose list is still being made.
    list_length: Option<watch::Receiver<Length>>,
}

impl<'a> Store<'a> {
    pub fn new(settings: Settings<'a>, sql: Option<Sql>, record: Option<Record>) -> Self {
        let salt = (settings.position == Position::Marks).then(|| uuid::Uuid::new_v4().to_string());
        Self { settings, sql, failures: 0, record, delivered_before: 0, salt, list_length: None }
    }

    /// Has the record enter the phase `Backfill` once the list is whole.
    pub fn follow(&mut self, list_length: watch::Receiver<Length>) {
        self.list_length = Some(list_length);
    }

    pub fn into_parts(self) -> (Option<Sql>, Option<Record>) {
        (self.sql, self.record)
    }

    /// What a pipeline must know before its first message: whether any aggregate is held, and the orders.
    pub async fn begin(&mut self, start: Checkpoint) -> Result<(bool, Orders)> {
        self.delivered_before = self.record.as_ref().map_or(0, |record| record.delivered).wrapping_sub(start.count);
        let sql = self.connection().await?;
        let has_held = self.keeps_position() && self.held(&sql).blocks_any().await?;
        let orders = self.orders(&sql, None).await?;
        self.sql = Some(sql);
        Ok((has_held, orders))
    }

    /// Fails only if trying again is of no use.
    pub async fn answer(&mut self, request: &Request, holes: Vec<Hole>) -> Result<Answer> {
        let progress = self.settings.progress;
        let answered = match self.connection().await {
            Ok(sql) => {
                let answered = self.carry_out(&sql, request, holes).await;
                self.sql = matches!(answered, Ok(_) | Err(Failure::Contention(_))).then_some(sql);
                answered
            }
            Err(failure) => Err(failure),
        };
        self.failures = if self.sql.is_some() { 0 } else { self.failures + 1 };
        if self.keeps_position() {
            progress.update(|now| now.store_down = answered.is_err());
        }
        match answered {
            Ok(answer) => {
                progress.report(Trouble::Store, None);
                Ok(answer)
            }
            Err(failure @ (Failure::Outage(_) | Failure::Contention(_) | Failure::Overloaded(_)))
                if self.failures < MAX_FAILURES =>
            {
                let cause = format!("the relay cannot record its progress in Postgres: {}", failure.cause());
                let remedy =
                    "it keeps trying; look for a lock on the outbox_cdc schema, or an absent synchronous standby";
                progress.report(Trouble::Store, Some(Blocker::new(cause, remedy)));
                Ok(Answer::Failed)
            }
            Err(failure) => Err(failure),
        }
    }

    async fn connection(&mut self) -> Result<Sql> {
        match self.sql.take() {
            Some(sql) => Ok(sql),
            None => self.settings.server.sql().await,
        }
    }

    fn keeps_position(&self) -> bool {
        self.settings.position != Position::None
    }

    fn held<'s>(&'s self, sql: &'s Sql) -> Held<'s> {
        Held { sql, slot: self.settings.slot }
    }

    async fn carry_out(&mut self, sql: &Sql, request: &Request, holes: Vec<Hole>) -> Result<Answer> {
        match request {
            Request::Save(save) => {
                self.save(sql, save, holes).await?;
                Ok(Answer::Saved { may_confirm: self.may_confirm(sql).await? })
            }
            Request::Lookup(keys, _) => {
                let held = self.held(sql).blocked_among(keys).await?;
                Ok(Answer::Found { has_held: !held.is_empty() || self.held(sql).blocks_any().await?, held })
            }
            Request::Check(stuck) => {
                let has_news = self.keeps_position() && self.take_news(holes);
                match &self.record {
                    Some(record) if has_news => record.save_progress(sql).await?,
                    Some(record) => record.check_owned(sql).await?,
                    None => {}
                }
                Ok(Answer::Checked(self.orders(sql, stuck.as_deref()).await?))
            }
        }
    }

    /// Copies into the record what `status` and the next owner must hear of. Returns whether it needs saving.
    fn take_news(&mut self, holes: Vec<Hole>) -> bool {
        let Some(record) = &mut self.record else { return false };
        let now = self.settings.progress.snapshot();
        let blocker = now.blocker().cloned();
        let mut is_news = record.blocker != blocker || now.store_down;
        record.blocker = blocker;
        // A backfill runs before the link has been told of the recorded holes.
        if self.settings.position == Position::Wal && record.holes != holes {
            record.holes = holes;
            is_news = true;
        }
        if let Some(length) = self.list_length.take_if(|length| length.borrow().is_final) {
            let done = record.delivered.wrapping_sub(self.delivered_before);
            record.phase = Phase::Backfill { total: length.borrow().rows, done };
            is_news = true;
        }
        is_news
    }

    async fn orders(&self, sql: &Sql, stuck: Option<&Message>) -> Result<Orders> {
        if self.record.is_none() {
            return Ok(Orders { may_confirm: true, ..Orders::default() });
        }
        let held = self.held(sql);
        let paused_types = held.paused_types().await?.into_iter().map(Into::into).collect();
        let hold_stuck = match stuck {
            Some(message) => held.is_requested(message).await?,
            None => false,
        };
        let waiting_tables = self.waiting_tables().into_iter().map(String::from).collect();
        Ok(Orders { may_confirm: self.may_confirm(sql).await?, hold_stuck, paused_types, waiting_tables })
    }

    /// Those whose messages this pipeline sets aside.
    fn waiting_tables(&self) -> Vec<&'a str> {
        if self.settings.position == Position::Wal { self.settings.outbox.waiting_names() } else { Vec::new() }
    }

    async fn may_confirm(&self, sql: &Sql) -> Result<bool> {
        if self.settings.position != Position::Wal {
            return Ok(true);
        }
        let counts: bool = sql.value(&format!("SELECT {}", slot::COUNTS_AS_STANDBY), &[]).await?;
        self.settings
            .progress
            .report(Trouble::CountsAsStandby, counts.then(|| Blocker::from(&slot::counts_as_standby())));
        Ok(!counts)
    }

    /// The held copies and the marks come first, so that the checkpoint is never ahead of them.
    async fn save(&mut self, sql: &Sql, save: &Save, holes: Vec<Hole>) -> Result<()> {
        let Settings { slot, outbox, max_attempts, .. } = self.settings;
        let is_owned = self.record.as_ref().map_or_else(|| "true".into(), Record::is_owned);
        let (again, fresh): (Vec<&Hold>, Vec<&Hold>) = save.holds.iter().partition(|hold| hold.retry.is_some());
        if !fresh.is_empty() {
            let held = self.held(sql);
            let stored = async {
                self.check_owned(sql).await?;
                held.store(&fresh, max_attempts, self.salt.as_deref()).await?;
                let waiting = self.waiting_tables();
                if fresh.iter().filter_map(|hold| hold.message.row.as_ref()).any(|row| waiting.contains(&&*row.table)) {
                    held.park(outbox).await?;
                }
                Ok(())
            };
            sql.atomically(&held.begin_durably(), stored).await?;
            self.settings.holds_stored.notify_one();
        }
        let receipts =
            || save.receipts.iter().filter_map(|receipt| Some((receipt.row.as_ref()?, fate(receipt.outcome))));
        if self.settings.marks_rows {
            Marker { sql, slot, outbox, is_owned }.mark(receipts().map(|(row, _)| row)).await?;
        }
        if self.keeps_position() {
            self.take_news(holes);
            self.advance(save.checkpoint);
        }

        let held = self.held(sql);
        let released: Vec<Retry> = save.receipts.iter().filter_map(|receipt| receipt.released).collect();
        let changes_held = !released.is_empty() || !again.is_empty();
        let recorded = async {
            match self.record.as_ref().filter(|_| self.keeps_position()) {
                Some(record) => record.save_progress(sql).await?,
                None => self.check_owned(sql).await?,
            }
            if changes_held {
                held.record(&released, &again, max_attempts).await?;
            }
            receipts::write(sql, slot, receipts().filter(|_| self.settings.writes_receipts)).await
        };
        sql.atomically(&if changes_held { held.begin() } else { "BEGIN".into() }, recorded).await
    }

    async fn check_owned(&self, sql: &Sql) -> Result<()> {
        match &self.record {
            Some(record) => record.check_owned(sql).await,
            None => Ok(()),
        }
    }

    /// A save that fails is made again before any other request, so the record is never written ahead of receipts.
    fn advance(&mut self, checkpoint: Checkpoint) {
        let Some(record) = &mut self.record else { return };
        record.delivered = self.delivered_before.wrapping_add(checkpoint.count);
        match self.settings.position {
            Position::Wal => record.resume = checkpoint,
            Position::Backfill => record.set_backfill_done(checkpoint.count),
            Position::Marks | Position::None => {}
        }
        let left = match &self.list_length {
            Some(length) => length.borrow().rows.saturating_sub(checkpoint.count),
            None => record.backfill_left(),
        };
        self.settings.progress.update(|now| now.backfill_left = left);
    }
}

fn fate(outcome: Outcome) -> Fate {
    match outcome {
        Outcome::Published | Outcome::Held => Fate::Delivered,
        Outcome::Unrouted => Fate::Unrouted,
        Outcome::LeftOut => Fate::LeftOut,
    }
}
