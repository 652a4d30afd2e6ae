//! The checks on the publication and the slot.

use super::findings::Findings;
use crate::{
    cli::{output, target::Target},
    outbox::{
        failure::{Failure, Result},
        shard::Shard,
    },
    postgres::{
        continuity,
        outbox::Outbox,
        outbox_table::OutboxTable,
        prune,
        publication::Published,
        replication::Replication,
        state::record::{Phase, Record},
    },
};

pub async fn publication(
    findings: &mut Findings,
    target: &Target<'_>,
    outbox: &Outbox,
    tables: &[&OutboxTable],
) -> Result<()> {
    let (Target { server, sql, .. }, name) = (target, &outbox.definition.publication);
    let published = Published::read(server, sql, outbox).await?;
    if let Err(failure) = published.check_leaves(tables) {
        findings.fault("table", failure);
    }
    let is_first_start = target.slot.is_none() && target.record.is_none();
    let is_carried = |table: &&OutboxTable| published.coverage(table).is_ok_and(|coverage| coverage.is_carried());
    // The relay adds what a pattern matches.
    let will_be_added = |table: &&OutboxTable| {
        (table.is_matched && !is_carried(table)) || (is_first_start && published.publication.is_none())
    };
    let (to_add, to_check): (Vec<&OutboxTable>, Vec<_>) = tables.iter().partition(|table| will_be_added(table));
    if let Err(failure) = check_can_publish(server.version, &to_add) {
        findings.fault("publication", failure);
    } else if !to_add.is_empty() {
        let query = "
            SELECT bool_and(pg_has_role(relowner, 'USAGE'))
                   AND coalesce((SELECT pg_has_role(pubowner, 'USAGE') FROM pg_publication WHERE pubname = $2),
                                has_database_privilege(current_database(), 'CREATE'))
            FROM pg_class WHERE oid = ANY($1)";
        let oids: Vec<u32> = to_add.iter().map(|table| table.table.oid).collect();
        let (step, owner_runs) = match published.publication {
            None => ("create it".to_owned(), "what `outbox-cdc init --sql` prints".to_owned()),
            Some(_) => {
                let table = &to_add[0].table.qualified;
                (
                    format!("add {table} to it"),
                    format!("ALTER PUBLICATION {} ADD TABLE {table}", crate::postgres::identifier(name)),
                )
            }
        };
        if sql.value(query, &[&oids, name]).await? {
            let change =
                if published.publication.is_none() { "be created at first start" } else { "get the new tables" };
            findings.ok("publication", format!("{name} will {change}"));
        } else {
            let cause = format!("{name} is needed, and this role may not {step}");
            findings.fault("publication", Failure::operator(cause, format!("have the table's owner run {owner_runs}")));
        }
    }
    if to_check.is_empty() {
        return Ok(());
    }
    let checked = published.check(server, sql, outbox, &to_check).await;
    findings.note("publication", checked, |()| format!("{name} carries every insert"));
    let query = "
        SELECT c.oid::regclass::text FROM pg_publication, pg_class c
        WHERE pubname = $1 AND c.oid = ANY($2) AND (pubupdate OR pubdelete) AND relreplident IN ('d', 'n')
          AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary AND relreplident = 'd') LIMIT 1";
    let oids: Vec<u32> = to_check.iter().map(|table| table.table.oid).collect();
    if let Some(table) = sql.values::<String>(query, &[name, &oids]).await?.pop() {
        findings.warn(
            "publication",
            "it publishes updates or deletes of a table with no key, so those statements fail",
            format!("add a primary key, or ALTER TABLE {table} REPLICA IDENTITY FULL"),
        );
    }
    Ok(())
}

/// What would make the relay's own attempt to publish the tables fail, whatever its role may do.
fn check_can_publish(version: i32, tables: &[&OutboxTable]) -> Result<()> {
    for outbox in tables {
        if outbox.row_filter.is_some() && version < 15 {
            return Err(Failure::operator("--shard needs publication row filters", "upgrade to Postgres 15 or later"));
        }
        for column in outbox.table.columns.iter().filter(|column| outbox.mapping.reads(&column.name)) {
            outbox.table.check_can_publish(&column.name, version)?;
        }
    }
    Ok(())
}

pub async fn health(
    findings: &mut Findings,
    target: &Target<'_>,
    outbox: &Outbox,
    replication: Option<&mut Replication>,
) {
    let name = target.name;
    let verdict = async {
        let slot = match (&target.slot, &target.record) {
            (_, Some(record)) if record.is_being_created() => {
                return Ok("is being created; a relay finishes that".into());
            }
            (Some(slot), _) => slot,
            (None, None) => {
                target.setup(true).check_is_only_slot(outbox).await?;
                return Ok("will be created at first start".into());
            }
            (None, Some(_)) if target.check_is_not_polled().is_err() => {
                return Ok("will be created in place of polling".into());
            }
            (None, Some(record)) if record.phase == Phase::Dropped => return Err(continuity::decommissioned(name)),
            (None, Some(_)) => return Err(continuity::lost(name)),
        };
        let confirmed = slot.usable()?;
        if let Some(replication) = replication.filter(|_| target.record.is_some()) {
            target.check_continuity(replication, outbox).await?;
        }
        Ok(format!("is at {confirmed}, {} behind", output::bytes(slot.lag_bytes())))
    };
    findings.note("slot", verdict.await, |state: &String| format!("{name} {state}"));
    if let Some((slot, safe)) = target.slot.as_ref().and_then(|slot| Some((slot, slot.safe_bytes?.max(0) as u64)))
        && safe < slot.retained_bytes
    {
        let detail = format!(
            "it retains {} of WAL, and is invalidated after {} more",
            output::bytes(slot.retained_bytes),
            output::bytes(safe)
        );
        findings.warn("slot", detail, "get the relay delivering, or raise max_slot_wal_keep_size");
    }
}

pub async fn shards(findings: &mut Findings, target: &Target<'_>, outbox: &Outbox) -> Result<()> {
    let Some(own) = outbox.definition.shard else { return Ok(()) };
    let mut records = Vec::new();
    for record in Record::all(&target.sql).await? {
        if !prune::read_by(&target.sql, &record, &outbox.all()).await?.is_empty() {
            records.push(record);
        }
    }
    let others = records
        .iter()
        .filter(|record| record.slot != *target.name)
        .filter_map(|record| Some((&record.slot, record.definition.shard?)));
    let shards: Vec<_> = others.chain([(target.name, own)]).collect();
    let owners = |bucket: u8| shards.iter().filter(move |(_, shard)| shard.buckets().any(|owned| owned == bucket));
    let is_covered = |shard: &Shard| shard.buckets().all(|bucket| owners(bucket).next().is_some());
    let missing: Vec<String> = (0..own.count)
        .map(|index| Shard { index, ..own })
        .filter(|shard| !is_covered(shard))
        .map(|shard| shard.to_string())
        .collect();
    let overlap = (0..=u8::MAX)
        .map(|bucket| owners(bucket).map(|(slot, shard)| format!("{slot} ({shard})")).collect::<Vec<_>>())
        .find(|owners| owners.len() > 1);
    if !missing.is_empty() {
        let fix = format!("start a relay with a slot of its own and --shard {}", missing[0]);
        findings.fault("shards", Failure::operator(format!("no slot delivers the shard {}", missing.join(", ")), fix));
    }
    match overlap {
        Some(owners) => findings.fault(
            "shards",
            Failure::operator(
                format!("{} overlap", owners.join(" and ")),
                "drain the old one, then run `outbox-cdc slot drop --slot OLD`",
            ),
        ),
        None if missing.is_empty() => {
            findings.ok("shards", format!("every row belongs to one of {}", output::count(shards.len() as u64, "slot")))
        }
        None => {}
    }
    Ok(())
}
