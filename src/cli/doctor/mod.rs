//! `outbox-cdc doctor`

mod broker;
mod database;
mod findings;
mod server;
mod slot;

use serde_json::json;

use self::findings::{Finding, Findings, Level};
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
    relay: flags::Relay,
}

pub async fn run(global: &Global, args: Args) -> Result<()> {
    let mut findings = Findings::default();
    let mut definition = args.relay.outbox.over(Definition::standard(global.slot()?));
    let connected = Target::connect(global).await;
    if let Some(target) =
        findings.note("postgres", connected, |target| format!("{}, version {}", target.server, target.server.version))
    {
        definition = target.definition(&args.relay.outbox);
        let options = args.relay.options(global, &definition)?;
        if let Err(failure) = database::examine(&mut findings, &target, &args.relay.outbox, &options).await {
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
