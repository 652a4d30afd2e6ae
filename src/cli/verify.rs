//! `outbox-cdc verify`

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    flags::{self, Global},
    output::{self, Format},
    target::Target,
};
use crate::{
    outbox::{
        definition::spell_flag,
        failure::{Failure, Result},
    },
    postgres::{
        audit::{Audit, Judged, State},
        outbox_table::OutboxTable,
        pending, prune,
    },
};

const LISTED: usize = 20;
/// In the order in which they are printed.
const STATES: [&str; 9] =
    ["delivered", "marked_sent", "pending", "held", "scheduled", "discarded", "unrouted", "skipped", "missed"];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    filter: flags::Filter,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    outbox: flags::Outbox,
}

#[derive(Default)]
struct Report {
    counts: BTreeMap<&'static str, u64>,
    first_missed: Vec<Judged>,
    /// Only with `--id`.
    rows: Vec<Judged>,
}

fn name(state: State) -> &'static str {
    match state {
        State::Delivered => "delivered",
        State::MarkedSent => "marked_sent",
        State::Listed | State::Pending | State::InNewTable => "pending",
        State::Held => "held",
        State::Scheduled => "scheduled",
        State::Discarded => "discarded",
        State::Unrouted => "unrouted",
        State::LeftOut | State::Failed | State::Skipped => "skipped",
        State::MarkedByOther | State::Missed => "missed",
    }
}

pub async fn run(global: &Global, args: Args) -> Result<()> {
    let target = Target::with_receipts(global, &args.outbox).await?;
    let (server, sql, slot) = (&target.server, &target.sql, target.name);
    let Some(record) = &target.record else {
        let cause = format!("no relay has read the slot {slot} yet, so there are no receipts to compare with");
        return Err(Failure::operator(cause, "start the relay, or run `outbox-cdc init`"));
    };
    let narrowed = target.narrowed(&args.outbox).await?;
    let tables = narrowed.tables();
    target.check_readable(&tables).await?;
    let read = prune::read_by(sql, record, &tables).await?;
    if let Some((_, table)) = (1..).zip(&tables).find(|(number, _)| !read.contains(number)) {
        let its_own: Vec<&str> = record.definition.tables().map(String::as_str).collect();
        let cause = format!("the slot {slot} does not read {}; it reads {}", table.name(), its_own.join(", "));
        return Err(Failure::operator(cause, "correct --table or --slot"));
    }
    let (scope, words) = args.filter.resolve(sql, &tables).await?;
    let compare = async |audit: &mut Audit<'_>| {
        let verdicts = audit.judge(slot, pending::of(server, sql, record, &narrowed.outbox).await?).await?;
        let mut report = Report { counts: STATES.map(|state| (state, 0)).into(), ..Report::default() };
        for (state, count) in &verdicts.counts {
            *report.counts.entry(name(*state)).or_default() += count;
        }
        if verdicts.count(&State::MISSED) > 0 {
            report.first_missed = audit.sample(&verdicts, &State::MISSED, LISTED).await?;
        }
        if !args.filter.id.is_empty() {
            report.rows = audit.each_row(slot, &verdicts).await?;
        }
        Ok(report)
    };
    let report = output::busy("comparing rows with receipts", Audit::run(server, sql, scope, compare)).await?;

    let (total, missed) = (report.counts.values().sum::<u64>(), report.counts["missed"]);
    let describe = |rows: &[Judged]| rows.iter().map(|row| describe(row, &tables)).collect::<Vec<_>>();
    let mut json = json!({
        "slot": &**slot, "table": narrowed.label(), "filter": words, "rows": total, "counts": report.counts,
        "first_missed": describe(&report.first_missed),
    });
    if !args.filter.id.is_empty() {
        json["messages"] = describe(&report.rows).into();
    }
    args.format.report(&json, text(&report, &tables));
    if total == 0 && !args.filter.id.is_empty() {
        let cause = format!("no row of {} has {words}", narrowed.label());
        return Err(Failure::operator(cause, "check the id; a row that was deleted takes its receipt with it"));
    }
    if missed == 0 {
        return Ok(());
    }
    let cause = format!("{} missed: not delivered, and not on the way", output::count(missed, "row"));
    Err(Failure::operator(cause, remedy(&report, &tables, missed, narrowed.outbox.tables.len() > 1)))
}

fn delivered_at(row: &Judged) -> Option<jiff::Timestamp> {
    row.delivered_at?.try_into().ok()
}

fn describe(row: &Judged, tables: &[&OutboxTable]) -> Value {
    json!({"id": row.id, "table": tables[row.table].name(), "state": name(row.state), "delivered_at": delivered_at(row)})
}

fn text(report: &Report, tables: &[&OutboxTable]) -> String {
    let list = |rows: &[Judged]| {
        let rows = rows.iter().map(|row| {
            let time = delivered_at(row).map(|time| format!("{time:.0}")).unwrap_or_default();
            [row.id.clone(), tables[row.table].name().to_string(), name(row.state).into(), time]
        });
        output::table(["ID", "TABLE", "STATE", "DELIVERED AT"], rows)
    };
    if !report.rows.is_empty() {
        return list(&report.rows);
    }
    let shown = STATES.into_iter().filter(|state| report.counts[state] > 0 || ["delivered", "missed"].contains(state));
    let counts = output::table(["", ""], shown.map(|state| [state.into(), output::count(report.counts[state], "row")]));
    if report.first_missed.is_empty() { counts } else { format!("{counts}\n\n{}", list(&report.first_missed)) }
}

fn remedy(report: &Report, tables: &[&OutboxTable], missed: u64, has_many_tables: bool) -> String {
    let reset = "`outbox-cdc slot reset` sends every row that is missed or skipped, and repairs the slot";
    let first = &report.first_missed;
    let is_one_table = first.iter().all(|row| row.table == first[0].table);
    // A command that is quoted here has to be pasted as it stands.
    let is_plain = |row: &Judged| !row.id.is_empty() && !row.id.contains(|c: char| c == '`' || c.is_control());
    if missed > first.len() as u64 || !is_one_table || !first.iter().all(is_plain) {
        return reset.into();
    }
    let mut words = vec!["outbox-cdc replay".to_owned()];
    if has_many_tables {
        words.push(spell_flag("--table", tables[first[0].table].name()));
    }
    for row in first {
        words.push(format!("--id={}", shell_words::quote(&row.id)));
    }
    format!("{reset}. `{}` sends only these", words.join(" "))
}
