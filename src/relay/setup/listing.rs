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

/// The rows in these states, and those waiting in the slot that they must not overtake, as what follows FROM.
///
/// The list goes before the slot, so a row there that may be earlier than an unsent one of its aggregate is listed too,
/// and comes twice. Taking it out of the slot instead would lose it if it were deleted before it is sent. A reset also
/// keeps the order between aggregates, unless versions give the order: creation times could then split an aggregate.
fn unsent_and_earlier(verdicts: &Verdicts, states: &[State], start: Start) -> String {
    let unsent = verdicts.rows(states);
    let is_reset = start == Start::Table;
    // A slot that has carried everything since it began to carry a table has only rows that are later.
    let may_be_earlier = is_reset || verdicts.has_gaps;
    if !may_be_earlier || verdicts.count(states) == 0 || verdicts.count(&[State::Pending]) == 0 {
        return unsent;
    }
    let (table, is_pending) = (&verdicts.table, State::among(&[State::Pending]));
    format!(
        "(SELECT * FROM {unsent} UNION ALL
          SELECT p.* FROM {table} p
          LEFT JOIN (SELECT tbl, coalesce(aggregate, '') AS aggregate, max(version) AS version,
                            max(version_text) version_text, max(created) created FROM {unsent} GROUP BY 1, 2) latest
                 ON latest.tbl = p.tbl AND latest.aggregate = coalesce(p.aggregate, '')
          WHERE {is_pending}
            AND (latest.tbl IS NOT NULL
                     AND coalesce(p.version > latest.version, p.version_text > latest.version_text,
                                  p.created > latest.created) IS NOT TRUE
                 OR {is_reset} AND p.version IS NULL AND p.version_text IS NULL
                     AND (p.created > (SELECT max(created) FROM {unsent})) IS NOT TRUE)) listed_rows"
    )
}

/// The rows to send and the rows to skip, each as what follows FROM.
fn split(audit: &Audit<'_>, verdicts: &Verdicts, start: Start) -> (String, String) {
    let none = format!("{} WHERE false", audit.rows);
    match start {
        Start::Table => (unsent_and_earlier(verdicts, &State::UNSENT, start), none),
        // A list is there already only if it was cut short, and the new one replaces it.
        Start::First => (unsent_and_earlier(verdicts, &[State::Listed, State::Missed, State::InNewTable], start), none),
        Start::Missed => (unsent_and_earlier(verdicts, &UNACCOUNTED, start), none),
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
        let with_aggregate = matches!(pending, Pending::In(_));
        let scope = Scope { snapshot, with_order: start != Start::Now, with_aggregate, ..Scope::of(&tables) };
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
