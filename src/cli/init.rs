//! `outbox-cdc init`

use serde_json::json;

use super::{
    flags::{self, Global},
    output::{self, Format, say},
    target::Target,
};
use crate::{
    outbox::{
        definition::Definition,
        failure::{Failure, Result},
        printable,
        role::{Kind, Role},
    },
    postgres::{
        continuity, identifier, name::TableName, replication::Replication, slot, state::record::Phase, statements,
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
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    outbox: flags::Outbox,
    #[command(flatten)]
    creation: flags::Creation,
}

/// The name goes inside a dollar-quoted block.
fn role(text: &str) -> std::result::Result<String, String> {
    let is_sound = (1..64).contains(&text.len()) && !text.contains(|c: char| c == '$' || c.is_control());
    if is_sound { Ok(text.into()) } else { Err("it must have 1 to 63 bytes, and no $".into()) }
}

pub async fn run(global: &Global, args: Args) -> Result<()> {
    if args.sql {
        return print_statements(&args.outbox.over(Definition::standard(global.slot()?)), &args.role);
    }
    let target = Target::connect(global).await?;
    let (server, sql, name) = (&target.server, &target.sql, target.name);
    slot::check_wal_level(sql).await?;
    let mut replication = Replication::connect(server).await?;
    let definition = target.definition(&args.outbox);
    let creates_table = Table::find(sql, &definition.table).await?.is_none();
    // In one transaction, so that a wrong template or column leaves no table behind.
    let opened = sql.atomically("BEGIN", async {
        if creates_table {
            let created = sql.batch_execute(&statements::table(&TableName::read(&definition.table)?.folded())).await;
            created.map_err(|error| Failure::from(error).during("cannot create the table"))?;
        }
        target.outbox(&args.outbox).await
    });
    let outbox = opened.await?;

    // Run again beside a relay, as a deployment's first step is, it must not disturb that relay.
    let existing =
        target.record.clone().filter(|record| matches!(record.phase, Phase::Streaming | Phase::Backfill { .. }));
    let (record, position) = match existing.zip(target.slot.as_ref()) {
        Some((record, slot)) => {
            let (position, _) =
                continuity::verify(server, sql, &mut replication, slot, &outbox, Some(&record.identity)).await?;
            (record, position)
        }
        None => {
            let _lock = target.seize().await?;
            let setup = target.setup(&outbox, !args.creation.failover.no_failover);
            let opened = output::busy(
                "creating the slot",
                setup.open(&mut replication, args.creation.start(), Intent::Operator),
            )
            .await?;
            target.record_action("init", &json!({"table": outbox.table.qualified, "lsn": opened.1})).await?;
            opened
        }
    };
    let owed = record.backfill_left();
    let (table, publication) = (&outbox.table.qualified, &outbox.definition.publication);
    let state = |is_new| if is_new { "created" } else { "found" };
    let rows = [
        ["table".into(), format!("{table} ({})", state(creates_table))],
        ["publication".into(), publication.clone()],
        ["slot".into(), format!("{name} at {position} ({})", state(target.slot.is_none()))],
        ["backfill".into(), format!("{} to send first", output::count(owed, "row"))],
    ];
    let json = json!({
        "slot": &**name, "table": table, "publication": publication, "confirmed_lsn": position,
        "created_table": creates_table, "created_slot": target.slot.is_none(), "backfill_rows": owed,
    });
    args.format.report(
        &json,
        format!(
            "{}\nStart the relay with: {}",
            output::table(["", ""], rows),
            printable(&outbox.definition.command_line(name))
        ),
    );
    Ok(())
}

fn print_statements(definition: &Definition, role: &str) -> Result<()> {
    let name = TableName::read(&definition.table)?;
    let table = name.folded();
    // With no connection there is only the standard table to go by, whose aggregate id is text.
    let key = definition.columns.get(&Role::AggregateId).map_or(Role::AggregateId.standard_column(), String::as_str);
    let row_filter = definition.shard.and_then(|shard| shard.condition(&identifier(key), Kind::Text));
    say(statements::table(&table));
    say(format!("\n{}", statements::publication(&definition.publication, &table, row_filter.as_deref())));
    say(format!("\n{}", statements::grants(role, &table)));
    if let Some(schema) = name.quoted_schema() {
        say(format!("GRANT USAGE ON SCHEMA {schema} TO {};", identifier(role)));
    }
    Ok(())
}
