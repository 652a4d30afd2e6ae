//! Delivers the backfill, if one is owed, and then the stream.

use std::cell::Cell;

use tokio_util::sync::CancellationToken;

use super::{
    deduplication,
    delivery::Delivery,
    holder,
    keeper::Keeper,
    link::Link,
    setup,
    shared::{Ending, Session},
    streaming::Streaming,
};
use crate::{
    outbox::{cursor::Checkpoint, failure::Result, lsn::Lsn},
    postgres::{
        replication::Replication,
        slot,
        state::{
            backfill,
            record::{Phase, Record},
        },
    },
};

impl Session<'_> {
    pub async fn deliver(
        &self,
        record: Record,
        confirmed: Lsn,
        replication: Replication,
        link: &mut Link<'_>,
    ) -> Result<Ending> {
        let mut keeper = Keeper::new(self, record).await?;
        let mut replication = Some(replication);
        if let Phase::Backfill { total, done, .. } = keeper.record.phase {
            replication = None;
            if !self.backfill(&mut keeper, total, done, link).await? {
                return Ok(Ending::Stopped);
            }
        }
        let resume = keeper.record.resume;
        let mut from = Checkpoint { lsn: confirmed.max(resume.lsn), ..resume };
        if self.options.rules.to_stream {
            let established = deduplication::establish(self, &mut keeper.record, from, link);
            let Some(established) = self.stop.run_until_cancelled(established).await else {
                return Ok(Ending::Stopped);
            };
            from = established?;
        }
        keeper.inspect().await?;
        let end = if self.options.exit_when_drained { Some(slot::committed_so_far(self.sql).await?) } else { None };

        let settle = |entry, outcome| self.ledger.settle(entry, outcome);
        let delivery = self.delivery(from, &settle);
        let mut streaming = Streaming::start(self, &delivery, replication, from, end).await?;
        tracing::info!("relaying {} from {} of the slot {}", self.outbox.table.qualified, from.lsn, self.options.slot);
        self.drive(&delivery, &mut keeper, link, streaming.run()).await?;
        streaming.finish().await
    }

    /// Returns whether it got to the end.
    async fn backfill(&self, keeper: &mut Keeper<'_>, total: u64, done: u64, link: &mut Link<'_>) -> Result<bool> {
        tracing::info!(rows = total - done, "sending the rows owed from {} first", self.outbox.table.qualified);
        self.outbox.check_readable(self.sql, &self.server.settings.user).await?;
        let settle = |entry, outcome| self.ledger.settle(entry, outcome);
        let delivery = self.delivery(Checkpoint { lsn: Lsn(0), count: done }, &settle);
        let is_finished = Cell::new(false);
        let source = async {
            let opening = backfill::scan(self.server, &self.options.slot, self.outbox, done);
            let Some(mut scan) = self.stop.run_until_cancelled(opening).await.transpose()? else { return Ok(()) };
            let (mut last, mut is_read) = (done, true);
            while let Some(message) = scan.next().await? {
                // Two rows with one id share a number, so a number is complete only when the next one comes.
                last = message.sequence;
                delivery.until(|window| window.has_room() && self.ledger.has_room()).await;
                if self.stop.is_cancelled() {
                    (last, is_read) = (last - 1, false);
                    break;
                }
                delivery.push_row(message);
            }
            delivery.update(|window, _| window.cursor.reach(Checkpoint { lsn: Lsn(0), count: last }));
            delivery.until(|window| window.is_empty()).await;
            is_finished.set(is_read);
            Ok(())
        };
        self.drive(&delivery, keeper, link, source).await?;
        if is_finished.get() {
            self.sql.atomically("BEGIN", setup::finish_backfill(self.sql, &mut keeper.record, self.outbox)).await?;
            self.progress.update(|now| now.backfill_left = 0);
        }
        Ok(is_finished.get())
    }

    /// Runs a source until it has drained, or a stop has run out of patience, and records how far it got.
    async fn drive(
        &self,
        delivery: &Delivery<'_>,
        keeper: &mut Keeper<'_>,
        link: &mut Link<'_>,
        source: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        holder::load(self, delivery).await?;
        let ended = CancellationToken::new();
        let flow = async {
            let _ended = ended.drop_guard_ref();
            let give_up = async {
                self.stop.cancelled().await;
                delivery.give_up(self.options.shutdown_timeout).await;
            };
            tokio::select! {
                biased;
                () = give_up => Ok(()),
                Err(failure) = holder::run(self, delivery) => Err(failure),
                result = source => result,
                failure = link.publish(delivery) => Err(failure),
            }
        };
        tokio::try_join!(keeper.run(delivery, &ended), flow).map(drop)
    }
}
