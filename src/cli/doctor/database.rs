//! The checks on the database, in the order in which a start would meet them.

use super::{findings::Findings, server, slot};
use crate::{
    cli::{
        flags, output,
        target::{Narrowed, Target},
    },
    outbox::{
        definition::Source,
        failure::{Failure, Result},
    },
    postgres::{
        self, first_start, lock,
        outbox::Outbox,
        outbox_table::{self, OutboxTable},
        poll,
        replication::Replication,
        state::{self, record::Start},
    },
    relay::{Options, preflight},
};

pub async fn examine(
    findings: &mut Findings,
    target: &Target<'_>,
    flags: &flags::Outbox,
    options: &Options,
) -> Result<()> {
    let sql = &target.sql;
    target.limit_lock_waits().await?;
    server::encryption(findings, target).await?;
    let is_running = lock::owner(sql, target.name).await?.is_some();
    let mut replication = None;
    if options.source == Source::Wal {
        replication = examine_replication(findings, target, is_running).await?;
    }
    findings.note("state", state::check_privileges(sql).await, |()| "the role may use the outbox_cdc schema".into());

    let opened = target.narrowed(flags).await.and_then(|it| it.outbox.check_is_not_empty().map(|()| it));
    let opened = match opened {
        Err(failure @ Failure::NoTable(_)) if options.wait_for_table => {
            findings.warn("table", failure.cause(), "the relay waits until the application's migrations have made it");
            None
        }
        opened => findings.note("table", opened, Narrowed::label),
    };
    if let Some(narrowed) = opened {
        examine_tables(findings, target, &narrowed, options).await?;
        if options.source == Source::Wal {
            slot::publication(findings, target, &narrowed.outbox, &narrowed.tables()).await?;
            slot::health(findings, target, &narrowed.outbox, replication.as_mut()).await;
        }
        slot::shards(findings, target, &narrowed.outbox).await?;
    }
    examine_delivery(findings, target, is_running).await?;
    if options.source == Source::Wal {
        server::wal_limit(findings, target).await?;
        server::hazards(findings, target).await?;
        server::failover(findings, target).await?;
    }
    Ok(())
}

async fn examine_replication(
    findings: &mut Findings,
    target: &Target<'_>,
    is_running: bool,
) -> Result<Option<Replication>> {
    findings
        .note("wal_level", postgres::slot::check_wal_level(&target.sql).await, |()| "allows logical decoding".into());
    server::capacity(findings, target, is_running).await?;
    let user = &target.server.settings.user;
    Ok(match Replication::connect(&target.server).await {
        // With every sender in use, that is the finding, and it is made above.
        Err(Failure::Overloaded(_)) => None,
        connected => {
            findings.note("replication", connected, |_| format!("{user} may replicate, with no pooler in between"))
        }
    })
}

async fn examine_tables(
    findings: &mut Findings,
    target: &Target<'_>,
    narrowed: &Narrowed,
    options: &Options,
) -> Result<()> {
    let (sql, outbox, tables) = (&target.sql, &narrowed.outbox, narrowed.tables());
    let mut mappings: Vec<String> = tables.iter().map(|table| mapping(outbox, table)).collect();
    mappings.sort();
    mappings.dedup();
    for mapping in mappings {
        findings.ok("mapping", mapping);
    }
    for waiting in &outbox.waiting {
        findings.fault("table", waiting.failure.clone());
    }
    let permitted = async {
        outbox_table::check_readable(sql, &tables, &target.server.settings.user).await?;
        outbox_table::check_unlocked(sql, &tables).await?;
        for table in &tables {
            preflight::check_table(options, sql, table).await?;
        }
        Ok(())
    };
    let is_permitted = findings.note("privileges", permitted.await, |()| "every row can be read".into()).is_some();
    if outbox.definition.message_prefix.is_some() {
        let detail =
            if options.allow_public_emit { "any role may emit messages" } else { "PUBLIC may not emit messages" };
        findings.note("tableless", preflight::check_tableless(options, sql, outbox).await, |()| detail.into());
    }
    if is_permitted && target.record.is_none() && target.slot.is_none() {
        let counted = async {
            let mut outbox = outbox.clone();
            target.setup(false).check_marks(&mut outbox, options.start).await?;
            if options.start == Some(Start::Now) { Ok(0) } else { first_start::count_unsent(sql, &outbox.all()).await }
        };
        findings.note("first start", counted.await, |rows| {
            format!("would send {} from the table", output::count(*rows, "row"))
        });
    }
    if is_permitted && options.source == Source::Poll {
        for table in &tables {
            if let Some(statement) = poll::missing_index(sql, table).await? {
                findings.warn("poll index", format!("each poll reads all of {}", table.table.qualified), statement);
            }
        }
    }
    Ok(())
}

async fn examine_delivery(findings: &mut Findings, target: &Target<'_>, is_running: bool) -> Result<()> {
    let Some(record) = &target.record else { return Ok(()) };
    match record.blocker.as_ref().filter(|_| is_running) {
        Some(slowdown) if slowdown.is_slowdown => findings.warn("delivery", &slowdown.cause, &slowdown.remedy),
        Some(blocker) => findings.fault("delivery", Failure::operator(&blocker.cause, &blocker.remedy)),
        None => {}
    }
    let failed = target.held().counts(None, record.legacy.is_some()).await?.failed as u64;
    if failed > 0 {
        findings.warn(
            "held",
            format!("{} out of attempts", output::count(failed, "message")),
            "see `outbox-cdc held list`",
        );
    }
    Ok(())
}

fn mapping(outbox: &Outbox, table: &OutboxTable) -> String {
    let definition = &outbox.definition;
    let columns = table.mapping.roles.iter().filter(|(role, _)| !definition.set.contains_key(role));
    let mut parts: Vec<String> = columns.map(|(role, column)| format!("{role}={}", column.name)).collect();
    parts.extend(definition.set.iter().map(|(role, template)| format!("{role} set to '{template}'")));
    parts.extend(definition.header_columns.iter().map(|(column, header)| format!("header {header}={column}")));
    parts.extend(definition.headers.iter().map(|(header, template)| format!("header {header} set to '{template}'")));
    parts.extend(definition.skip_when.iter().map(|mark| format!("skipped when {mark}")));
    parts.extend(definition.sent_when.iter().map(|mark| format!("sent when {mark}")));
    parts.extend(definition.failed_when.iter().map(|mark| format!("failed when {mark}")));
    let destination = definition.stream.as_ref().map_or_else(
        || format!("exchange '{}', routing key '{}'", definition.exchange, definition.routing_key),
        |stream| format!("stream {}", stream.name),
    );
    format!("{}; {destination}", parts.join(", "))
}
