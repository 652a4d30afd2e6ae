//! Decides which of the tables' rows a slot is to send before it streams, and which it skips.

use super::Setup;
use crate::{
    outbox::failure::Result,
    postgres::{
        audit::{Audit, Pending, Scope, State, Verdicts},
        backlog::Backlog,
        continuity, literal,
        outbox::Outbox,
        outbox_table::OutboxTable,
        slot,
        state::{
            self,
            held::Held,
            receipts::Fate,
            record::{Identity, Phase, Record, Start},
            row_lists,
            tables::{self, KnownTable},
        },
    },
};

/// No receipt, and no plan to send them.
const UNACCOUNTED: [State; 4] = [State::Listed, State::MarkedByOther, State::Missed, State::InNewTable];

pub struct Selection<'a> {
    pub tables: Vec<&'a OutboxTable>,
    pub start: Start,
    /// One in which exactly those rows are visible that the slot does not carry.
    pub snapshot: Option<String>,
    pub pending: Pending<'a>,
}

/// The list goes before the slot, so an unsent row would overtake an older one that waits there. Such a one is listed
/// too, and comes twice. Taking it out of the slot instead would lose it if it were deleted before it is sent.
fn unsent_and_older(verdicts: &Verdicts) -> String {
    let (unsent, is_pending) = (verdicts.rows(&State::UNSENT), State::among(&[State::Pending]));
    if verdicts.count(&State::UNSENT) == 0 {
        return unsent;
    }
    let is_older = format!("(created >= (SELECT max(created) FROM {unsent})) IS NOT TRUE");
    format!("{} WHERE ({} OR {is_pending} AND {is_older})", verdicts.table, State::among(&State::UNSENT))
}

/// The rows to send and the rows to skip, each as what follows FROM.
fn split(audit: &Audit<'_>, verdicts: &Verdicts, start: Start) -> (String, String) {
    let none = format!("{} WHERE false", audit.rows);
    match start {
        Start::Table => (unsent_and_older(verdicts), none),
        // A list is there already only if it was cut short, and the new one replaces it.
        Start::First => (verdicts.rows(&[State::Listed, State::Missed, State::InNewTable]), none),
        Start::Missed => (verdicts.rows(&UNACCOUNTED), none),
        Start::Now => (none, verdicts.rows(&UNACCOUNTED)),
        Start::Since(time) => {
            let is_since = format!("created >= {}::timestamptz", literal(&time.to_string()));
            let left_alone = [State::Held, State::Scheduled, State::Discarded, State::Pending];
            let skipped = format!("{} AND ({is_since}) IS NOT TRUE", verdicts.rows(&UNACCOUNTED));
            (audit.rows_but(&is_since, verdicts, &left_alone), skipped)
        }
    }
}

impl Setup<'_> {
    /// How many rows the selection would send, and how many it would skip.
    pub async fn count(&self, selection: Selection<'_>) -> Result<(u64, u64)> {
        let Selection { tables, start, pending, .. } = selection;
        state::prepare(self.sql).await?;
        Audit::run(self.server, self.sql, Scope::of(&tables), async |audit| {
            let verdicts = audit.judge(self.slot, pending).await?;
            let (sent, skipped) = split(audit, &verdicts, start);
            Ok((audit.count(&sent).await?, audit.count(&skipped).await?))
        })
        .await
    }

    /// Lists the rows and saves the record, in one transaction. A slot that is being created starts a new list. Any
    /// other adds to the one that it has, and comes to know the `joining` tables at the same time.
    pub(super) async fn list(
        &self,
        record: &mut Record,
        selection: Selection<'_>,
        joining: &[KnownTable],
    ) -> Result<()> {
        let Selection { tables, start, snapshot, pending } = selection;
        let (sql, slot) = (self.sql, self.slot);
        let scope = Scope { snapshot, with_order: start != Start::Now, ..Scope::of(&tables) };
        Audit::run(self.server, sql, scope, async |audit| {
            let verdicts = audit.judge(slot, pending).await?;
            let (sent, skipped) = split(audit, &verdicts, start);
            let listed = async {
                let (length, done) = match record.phase {
                    Phase::Backfill { total, done } => (total, done),
                    _ => (0, 0),
                };
                if record.is_being_created() {
                    Held { sql, slot }.forget_closed().await?;
                }
                if length == 0 {
                    row_lists::clear(sql, slot).await?;
                }
                let total = length + audit.list(&sent, slot, length).await?;
                audit.write_receipts(&skipped, slot, Fate::Skipped).await?;
                if start == Start::First {
                    audit.write_receipts(&verdicts.rows(&[State::MarkedByOther]), slot, Fate::MarkedSent).await?;
                }
                tables::save(sql, slot, joining).await?;
                record.phase = Phase::listed(total, done);
                record.save(sql).await
            };
            sql.patiently("BEGIN", listed).await
        })
        .await
    }

    /// Fails if the publication's options have changed, and the tables have rows that the slot has missed.
    pub(super) async fn check_reconfiguration(&self, outbox: &Outbox, record: &Record, now: &Identity) -> Result<()> {
        if !continuity::is_reconfigured(&record.identity.publication_settings, &now.publication_settings) {
            return Ok(());
        }
        let count = async |audit: &mut Audit<'_>| {
            slot::terminate_stale_walsender(self.server, self.sql, self.slot).await?;
            let pending = Pending::In(Backlog::of_idle_slot(self.server, self.slot, outbox, record.resume).await);
            Ok(audit.judge(self.slot, pending).await?.count(&State::MISSED))
        };
        match Audit::run(self.server, self.sql, Scope::of(&outbox.all()), count).await? {
            0 => Ok(()),
            _ => Err(continuity::left_out(&outbox.definition.publication, &outbox.label())),
        }
    }

    /// Records that the slot has jumped, on an operator's word. A row that it carries after all gets its own receipt.
    pub(super) async fn skip_unsettled(&self, outbox: &Outbox) -> Result<()> {
        Audit::run(self.server, self.sql, Scope::of(&outbox.all()), async |audit| {
            let verdicts = audit.judge(self.slot, Pending::Nothing).await?;
            self.sql
                .patiently("BEGIN", audit.write_receipts(&verdicts.rows(&State::MISSED), self.slot, Fate::Skipped))
                .await
        })
        .await
    }
}
