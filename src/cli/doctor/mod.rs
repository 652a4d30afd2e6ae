//! `outbox-cdc doctor`

mod broker;
mod database;

use serde::Serialize;
use serde_json::json;

use super::{
    flags::{self, Global},
    output::{self, Format},
    target::Target,
};
use crate::outbox::{
    definition::Definition,
    failure::{Failure, Result},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    outbox: flags::Outbox,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Level {
    Ok,
    /// Works today, and is a risk.
    Warning,
    /// The relay does not deliver, or would not.
    Fault,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    level: Level,
    detail: String,
    fix: Option<String>,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn ok(&mut self, check: &'static str, detail: impl Into<String>) {
        self.0.push(Finding { check, level: Level::Ok, detail: detail.into(), fix: None });
    }

    fn warn(&mut self, check: &'static str, detail: impl Into<String>, fix: impl Into<String>) {
        self.0.push(Finding { check, level: Level::Warning, detail: detail.into(), fix: Some(fix.into()) });
    }

    fn fault(&mut self, check: &'static str, failure: Failure) {
        let fix =
            failure.remedy.unwrap_or_else(|| "check that the server is running, and that the URL names it".into());
        self.0.push(Finding { check, level: Level::Fault, detail: failure.cause, fix: Some(fix) });
    }

    /// Notes the result of a check, and hands on its value.
    fn note<T>(&mut self, check: &'static str, result: Result<T>, detail: impl FnOnce(&T) -> String) -> Option<T> {
        result.inspect(|value| self.ok(check, detail(value))).map_err(|failure| self.fault(check, failure)).ok()
    }
}

pub async fn run(global: &Global, args: Args) -> Result<()> {
    let mut findings = Findings::default();
    let mut definition = args.outbox.over(Definition::standard(global.slot()?));
    let connected = Target::connect(global).await;
    if let Some(target) =
        findings.note("postgres", connected, |target| format!("{}, version {}", target.server, target.server.version))
    {
        definition = target.definition(&args.outbox);
        if let Err(failure) = database::examine(&mut findings, &target, &args.outbox).await {
            findings.fault("postgres", failure);
        }
    }
    if let Err(failure) = broker::examine(&mut findings, global, &definition).await {
        findings.fault("broker", failure);
    }

    let slot = global.slot()?;
    let rows = findings.0.iter().flat_map(|Finding { check, level, detail, fix }| {
        let level = match level {
            Level::Ok => "ok",
            Level::Warning => "warning",
            Level::Fault => "FAULT",
        };
        std::iter::once([level.into(), (*check).into(), detail.clone()]).chain(
            fix.iter().map(|fix| [String::new(), String::new(), format!("fix: {}", output::for_slot(fix, slot))]),
        )
    });
    let faults = findings.0.iter().filter(|finding| finding.level == Level::Fault).count();
    args.format
        .report(&json!({"slot": &**slot, "faults": faults, "findings": findings.0}), output::table(["", "", ""], rows));
    if faults == 0 {
        Ok(())
    } else {
        Err(Failure::operator(format!("found {}", output::count(faults as u64, "fault")), "see the fix under each"))
    }
}

fn is_local(host: &str) -> bool {
    host.starts_with('/')
        || host == "localhost"
        || host.parse().is_ok_and(|address: std::net::IpAddr| address.is_loopback())
}
