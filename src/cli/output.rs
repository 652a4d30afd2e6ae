//! Results on stdout, questions and progress on stderr.

use std::{
    fmt::Display,
    io::{IsTerminal, Write},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};

use crate::outbox::{
    failure::{Failure, Result},
    message::Message,
    printable,
};

/// A closed pipe, as under `| head`, is no error.
pub fn say(text: impl Display) {
    writeln!(std::io::stdout(), "{}", text.to_string().trim_end_matches('\n')).ok();
}

#[derive(clap::Args)]
pub struct Format {
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

impl Format {
    pub fn report(&self, json: &Value, text: impl Display) {
        if self.json { say(format_args!("{json:#}")) } else { say(text) }
    }
}

/// The flags of a command that destroys or resends.
#[derive(clap::Args)]
pub struct Consent {
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    /// Only show what would be done
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    #[command(flatten)]
    pub format: Format,
}

impl Consent {
    /// Shows the plan, and returns whether to carry it out.
    pub fn ask(&self, json: &Value, plan: &str, question: &str) -> Result<bool> {
        if self.dry_run {
            self.format.report(json, plan);
            return Ok(false);
        }
        // With --json, stdout is for the result alone.
        if self.format.json {
            eprintln!("{}", plan.trim_end())
        } else {
            say(plan)
        }
        if self.yes {
            return Ok(true);
        }
        if !std::io::stdin().is_terminal() {
            return Err(Failure::operator("nothing was changed, because there is no terminal to ask at", "add --yes"));
        }
        eprint!("{question} [y/N] ");
        let mut answer = String::new();
        std::io::stdin().read_line(&mut answer)?;
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(true),
            _ => Err(Failure::outage("nothing was changed")),
        }
    }
}

/// Adds `--slot` to the commands that a remedy quotes, so that they can be pasted.
pub fn for_slot(remedy: &str, slot: &str) -> String {
    let complete = |part: &str| match part.starts_with("outbox-cdc ") && !part.contains("--slot") && !slot.is_empty() {
        true => format!("{part} --slot {slot}"),
        false => part.to_owned(),
    };
    remedy.split('`').map(complete).collect::<Vec<_>>().join("`")
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING);
    if header.iter().any(|name| !name.is_empty()) {
        table.set_header(header);
    }
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

/// Draws only on a terminal.
pub fn progress(total: Option<u64>, activity: &'static str) -> ProgressBar {
    let template = if total.is_some() {
        "{msg} {wide_bar} {human_pos}/{human_len}, {eta} left"
    } else {
        "{spinner} {msg} {elapsed}"
    };
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new).with_style(style).with_message(activity);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(200));
    }
    bar.with_finish(ProgressFinish::AndClear)
}

/// Shows a spinner while `work` runs.
pub async fn busy<T>(activity: &'static str, work: impl Future<Output = T>) -> T {
    let _spinner = progress(None, activity);
    work.await
}

pub fn bytes(count: u64) -> String {
    bytesize::ByteSize(count).to_string()
}

pub fn age(seconds: f64) -> String {
    format!("{:#}", jiff::SignedDuration::from_secs(seconds.round() as i64))
}

pub fn count(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", indicatif::HumanCount(number), if number == 1 { "" } else { "s" })
}

pub fn instant(microseconds: i64) -> jiff::Timestamp {
    jiff::Timestamp::from_microsecond(microseconds).unwrap_or(jiff::Timestamp::MAX)
}

pub fn describe(message: &Message, size: usize) -> Value {
    json!({
        "id": message.id,
        "table": message.row.as_ref().map(|row| &row.table),
        "type": message.event_type,
        "aggregate_type": message.aggregate_type,
        "aggregate_id": message.aggregate_id,
        "exchange": message.exchange,
        "routing_key": message.routing_key,
        "size_bytes": size,
        "lsn": message.position.map(|position| position.passed_at()),
        "timestamp": message.time(),
        "defect": message.defect,
    })
}

/// Text as it is, anything else as Postgres writes `bytea`.
pub fn payload(message: &Message) -> String {
    str::from_utf8(&message.body).map_or_else(|_| format!("\\x{}", hex::encode(&message.body)), String::from)
}
