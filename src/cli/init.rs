//! `outbox-cdc init`

use serde_json::json;

use super::{
    flags::{self, Global},
    output::{self, Format, say},
    target::Target,
};
use crate::{
    outbox::{
        definition::{Definition, Source},
        failure::{Failure, Result},
        printable,
        role::{Kind, Role},
    },
    postgres::{
        first_start, identifier,
        lease::Lease,
        name::TableName,
        outbox::Outbox,
        outbox_table::{in_shard, shard_bucket},
        replication::Replication,
        slot,
        state::record::{Phase, Record},
        statements::{self, Part},
        table::Table,
    },
    relay::setup::Intent,
};

#[derive(clap::Args)]
pub struct Args {
    /// Only print the statements, for your own migrations. Needs no connection
    #[arg(long, conflicts_with = "json")]
    sql: bool,
    /// The role that the printed grants are for
    #[arg(long, value_name = "NAME", default_value = "outbox_relay", requires = "sql", value_parser = role)]
    role: String,
    /// Print only the statements for the administrator, or only those for the table's owner
    #[arg(long, value_name = "WHO", requires = "sql")]
    part: Option<Runner>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    outbox: flags::Outbox,
    #[command(flatten)]
    creation: flags::Creation,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Runner {
    Admin,
    Owner,
}

/// The name goes inside a dollar-quoted block.
fn role(text: &str) -> std::result::Result<String, String> {
    let is_sound = (1..64).contains(&text.len()) && !text.contains(|c: char| "$'\\".contains(c) || c.is_control());
    if is_sound { Ok(text.into()) } else { Err("it must have 1 to 63 bytes, and no $, ' or \\".into()) }
}

pub async fn run(global: &Global, args: Args) -> Result<()> {
    if args.sql {
        return print_statements(&args.outbox.over(Definition::standard(global.slot()?)), &args.role, args.part);
    }
    let target = Target::connect(global).await?;
    let (sql, name, definition) = (&target.sql, target.name, target.definition(&args.outbox));
    let mut replication = None;
    if definition.source == Source::Wal {
        slot::check_wal_level(sql).await?;
        replication = Some(Replication::connect(&target.server).await?);
    }
    let missing = missing_tables(&target, &definition).await?;
    // In one transaction, so that a wrong template or column leaves no table behind.
    let opened = sql.atomically("BEGIN", async {
        for table in &missing {
            let created = sql.script(&statements::table(&table.folded())).await;
            created.map_err(|failure| failure.during("cannot create the table"))?;
        }
        target.outbox(&args.outbox).await
    });
    let mut outbox = opened.await?;

    // Run again beside a relay, as a deployment's first step is, it must not disturb that relay.
    let is_set_up = |record: &&Record| {
        matches!(record.phase, Phase::Streaming | Phase::Backfill { .. })
            && record.definition.source == definition.source
            && (definition.source == Source::Poll || target.slot.is_some())
    };
    let record = match target.record.as_ref().filter(is_set_up) {
        Some(record) => {
            if let Some(replication) = &mut replication {
                target.check_continuity(replication, &outbox).await?;
            }
            record.clone()
        }
        None => output::busy("setting up", set_up(&target, replication, &mut outbox, &args)).await?,
    };

    let state = |is_new| if is_new { "created" } else { "found" };
    let (table, publication) = (outbox.label(), &outbox.definition.publication);
    let mut rows = vec![["table".into(), format!("{table} ({})", state(!missing.is_empty()))]];
    let mut json =
        json!({"slot": &**name, "table": table, "created_table": !missing.is_empty(), "created_slot": false});
    let unsent = match definition.source {
        Source::Poll => first_start::count_unsent(sql, &outbox.all()).await?,
        Source::Wal => {
            let position =
                record.resume.lsn.max(target.slot.as_ref().and_then(|slot| slot.confirmed).unwrap_or_default());
            rows.push(["publication".into(), publication.clone()]);
            rows.push(["slot".into(), format!("{name} at {position} ({})", state(target.slot.is_none()))]);
            json["publication"] = json!(publication);
            json["confirmed_lsn"] = json!(position);
            json["created_slot"] = target.slot.is_none().into();
            record.backfill_left()
        }
    };
    rows.push(["backfill".into(), format!("{} to send first", output::count(unsent, "row"))]);
    json["backfill_rows"] = unsent.into();
    let command = printable(&outbox.definition.command_line(name));
    args.format.report(&json, format!("{}\nStart the relay with: {command}", output::table(["", ""], rows)));
    Ok(())
}

/// A slot that has been in use follows a table that is renamed, so a second one must not be made under its name.
async fn missing_tables(target: &Target<'_>, definition: &Definition) -> Result<Vec<TableName>> {
    if target.record.is_some()
        && Outbox::open(&target.sql, definition.clone(), &target.known_tables().await?).await.is_ok()
    {
        return Ok(Vec::new());
    }
    let mut missing = Vec::new();
    for typed in definition.tables() {
        let name = TableName::read(typed)?;
        if !name.is_pattern() && Table::find(&target.sql, &name).await?.is_empty() {
            missing.push(name);
        }
    }
    Ok(missing)
}

async fn set_up(
    target: &Target<'_>,
    replication: Option<Replication>,
    outbox: &mut Outbox,
    args: &Args,
) -> Result<Record> {
    let (setup, start) = (target.setup(!args.creation.failover.no_failover), args.creation.start());
    outbox.check_is_not_empty()?;
    let record = match replication {
        Some(mut replication) => {
            let _lock = setup.seize().await?;
            setup.open(&mut replication, outbox, start, Intent::Operator).await?.0
        }
        None => {
            for table in &outbox.tables {
                table.marks.assignments(&table.table)?;
            }
            setup.prepare(outbox, start).await?;
            let lease = Lease::new(target.name);
            if !lease.take(&target.sql).await? {
                return Err(Failure::operator("a relay is running under this name", "restart it with --source poll"));
            }
            let record = setup.open_for_polling(outbox, start, Intent::Operator).await;
            lease.release(&target.sql).await?;
            record?
        }
    };
    target.record_action("init", &json!({"table": outbox.label(), "lsn": record.resume.lsn})).await?;
    Ok(record)
}

fn print_statements(definition: &Definition, role: &str, only: Option<Runner>) -> Result<()> {
    let names = definition.tables().map(|typed| TableName::read(typed)).collect::<Result<Vec<_>>>()?;
    if names.iter().any(TableName::is_pattern) {
        let cause = "--sql makes no connection, so it cannot tell which tables a * matches";
        return Err(Failure::operator(cause, "name one of them, and repeat its statements for each"));
    }
    let is_polled = definition.source == Source::Poll;
    let tables: Vec<String> = names.iter().map(TableName::folded).collect();
    let grants = |part| statements::grants(part, role, &tables.join(", "));
    if only != Some(Runner::Owner) {
        say(grants(Part::Role));
        if !is_polled {
            say(grants(Part::Replication));
        }
    }
    if only == Some(Runner::Admin) {
        return Ok(());
    }
    for table in &tables {
        say(format!("\n{}", statements::table(table)));
    }
    if !is_polled {
        // With no connection there is only the standard table to go by, whose aggregate id is text.
        let key = definition.columns.get(&Role::AggregateId).filter(|name| !name.is_empty());
        let bucket =
            shard_bucket(&identifier(key.map_or(Role::AggregateId.standard_column(), String::as_str)), Kind::Text);
        let row_filter = definition.shard.zip(bucket).map(|(shard, bucket)| in_shard(&bucket, shard));
        let listed: Vec<String> =
            tables.iter().map(|table| statements::filtered(table, row_filter.as_deref())).collect();
        say(format!("\n{}", statements::publication(&definition.publication, &listed.join(", "))));
    }
    say(format!("\n{}", grants(Part::Tables)));
    if is_polled {
        say(format!("GRANT UPDATE ON {} TO {};", tables.join(", "), identifier(role)));
    }
    for schema in names.iter().filter_map(TableName::quoted_schema) {
        say(format!("GRANT USAGE ON SCHEMA {schema} TO {};", identifier(role)));
    }
    Ok(())
}
