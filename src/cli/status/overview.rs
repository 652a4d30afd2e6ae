//! `outbox-cdc status` without `--slot`

use serde_json::{Value, json};

use crate::{
    cli::{
        flags::Global,
        output::{self, Format},
        target::slot_names,
    },
    outbox::{
        definition::Source,
        failure::{Failure, Result},
    },
    postgres::{lock, name::SlotName, server::Server, slot::Slot, state::record::Record},
};

pub async fn run(global: &Global, format: &Format) -> Result<()> {
    let (server, sql) = Server::connect(&global.database()).await.map_err(Failure::or_check_server)?;
    let (mut slots, mut rows) = (Vec::<Value>::new(), Vec::new());
    for name in slot_names(&sql).await?.iter().filter_map(|name| name.parse::<SlotName>().ok()) {
        let (slot, record) = (Slot::find(&sql, &name).await?, Record::load(&sql, &name).await?);
        let is_active = lock::owner(&sql, &name).await?.is_some();
        let table = record.as_ref().map(|record| record.definition.tables().cloned().collect::<Vec<_>>().join(", "));
        let source = record.as_ref().map_or(Source::Wal, |record| record.definition.source);
        let blocker = record.and_then(|record| record.blocker).filter(|blocker| is_active && !blocker.is_slowdown);
        let (relay, lag) = (if is_active { "attached" } else { "none" }, slot.as_ref().map(Slot::lag_bytes));
        let behind = match (source, &slot) {
            (Source::Poll, _) => "polled".into(),
            (_, None) => "the slot is gone".into(),
            (_, Some(slot)) if slot.invalidated.is_some() => "the slot is invalidated".into(),
            (_, Some(slot)) => output::bytes(slot.lag_bytes()),
        };
        let cause = blocker.as_ref().map(|blocker| blocker.cause.clone()).unwrap_or_default();
        rows.push([
            name.to_string(),
            table.clone().unwrap_or_else(|| "not read by outbox-cdc".into()),
            relay.into(),
            behind,
            cause,
        ]);
        slots.push(json!({
            "slot": &*name, "table": table, "source": source, "active": is_active, "lag_bytes": lag, "blocker": blocker,
        }));
    }
    let text = match rows.is_empty() {
        true => format!("The database {} has no logical slots.", server.settings.database),
        false => output::table(["SLOT", "TABLE", "RELAY", "BEHIND", "BLOCKED BY"], rows),
    };
    format.report(&json!({"slots": slots}), text);
    Ok(())
}
