//! The checks on the database: the table, its publication and its slot.

use super::{
    findings::Findings,
    server::{capacity, encryption, failover, wal_limit},
};
use crate::{
    cli::{flags, output, target::Target},
    outbox::{
        failure::{Failure, Result},
        shard::Shard,
    },
    postgres::{
        continuity, lock,
        outbox_table::OutboxTable,
        publication,
        replication::Replication,
        slot,
        state::{
            self,
            record::{Phase, Record},
        },
        table::Leaf,
    },
};

pub async fn examine(findings: &mut Findings, target: &Target<'_>, flags: &flags::Outbox) -> Result<()> {
    let Target { server, sql, .. } = target;
    target.limit_lock_waits().await?;
    encryption(findings, target).await?;
    findings.note("wal_level", slot::check_wal_level(sql).await, |()| "logical".into());
    let is_running = lock::owner(sql, target.name).await?.is_some();
    capacity(findings, target, is_running).await?;
    let mut replication = match Replication::connect(server).await {
        // With every sender in use, that is the finding, and it is made above.
        Err(Failure::Overloaded(_)) => None,
        connected => findings.note("replication", connected, |_| {
            format!("{} may replicate, with no pooler in between", server.settings.user)
        }),
    };
    state_schema(findings, target).await?;

    let opened =
        target.outbox(flags).await.and_then(|outbox| outbox.leaves.iter().try_for_each(Leaf::check).map(|()| outbox));
    if let Some(outbox) = findings.note("table", opened, |outbox| outbox.table.qualified.clone()) {
        findings.ok("mapping", mapping(&outbox));
        findings.note("privileges", outbox.check_readable(sql, &server.settings.user).await, |()| {
            "every row can be read".into()
        });
        publication_health(findings, target, &outbox).await?;
        slot_health(findings, target, &outbox, replication.as_mut()).await;
        shards(findings, target, &outbox).await?;
        if outbox.definition.message_prefix.is_some() {
            findings.note("tableless", publication::check_emit_is_restricted(sql).await, |()| {
                "PUBLIC may not emit messages".into()
            });
        }
    }
    if let Some(record) = &target.record {
        if let Some(blocker) = record.blocker.as_ref().filter(|_| is_running) {
            findings.fault("delivery", Failure::operator(&blocker.cause, &blocker.remedy));
        }
        let failed = target.held().counts().await?.failed as u64;
        if failed > 0 {
            findings.warn(
                "held",
                format!("{} out of attempts", output::count(failed, "message")),
                "see `outbox-cdc held list`",
            );
        }
    }
    wal_limit(findings, target).await?;
    failover(findings, target).await
}

async fn state_schema(findings: &mut Findings, target: &Target<'_>) -> Result<()> {
    let query = "
        SELECT coalesce(
            (SELECT has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(c.oid, 'UPDATE')
             FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
             WHERE nspname = 'outbox_cdc' AND relname = 'slots'),
            (SELECT has_schema_privilege(oid, 'CREATE') FROM pg_namespace WHERE nspname = 'outbox_cdc'),
            has_database_privilege(current_database(), 'CREATE'))";
    match (target.sql.query_one_scalar(query, &[]).await?, &target.slot) {
        (true, _) => findings.ok("state", "the role may use the outbox_cdc schema"),
        (false, Some(_)) => findings.warn(
            "state",
            "without the outbox_cdc schema there is no backfill, holding, pruning or reset",
            state::GRANT,
        ),
        (false, None) => findings.fault(
            "state",
            Failure::operator("without the outbox_cdc schema the relay cannot create a slot", state::GRANT),
        ),
    }
    Ok(())
}

fn mapping(outbox: &OutboxTable) -> String {
    let definition = &outbox.definition;
    let mut parts: Vec<String> =
        outbox.mapping.roles.iter().map(|(role, column)| format!("{role}={}", column.name)).collect();
    parts.extend(definition.header_columns.iter().map(|(column, header)| format!("header {header}={column}")));
    let destination = definition.stream.as_ref().map_or_else(
        || format!("exchange '{}', routing key '{}'", definition.exchange, definition.routing_key),
        |stream| format!("stream {}", stream.name),
    );
    format!("{}; {destination}", parts.join(", "))
}

async fn publication_health(findings: &mut Findings, target: &Target<'_>, outbox: &OutboxTable) -> Result<()> {
    let (Target { server, sql, .. }, name) = (target, &outbox.definition.publication);
    let is_first_start = target.slot.is_none() && target.record.is_none();
    if is_first_start && publication::fingerprint(server, sql, outbox).await?.is_none() {
        let query = "
            SELECT pg_has_role(relowner, 'USAGE') AND has_database_privilege(current_database(), 'CREATE')
            FROM pg_class WHERE oid = $1";
        let may_create = match sql.query_one_scalar(query, &[&outbox.table.oid]).await? {
            true => Ok(()),
            false => Err(Failure::operator(
                format!("{name} does not exist, and this role may not create it"),
                "have the table's owner run what `outbox-cdc init --sql` prints",
            )),
        };
        findings.note("publication", may_create, |()| format!("{name} will be created at first start"));
        return Ok(());
    }
    findings.note("publication", publication::check(server, sql, outbox).await, |()| {
        format!("{name} carries every insert")
    });
    let query = "
        SELECT FROM pg_publication, pg_class c
        WHERE pubname = $1 AND c.oid = $2 AND (pubupdate OR pubdelete) AND relreplident IN ('d', 'n')
          AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary AND relreplident = 'd')";
    if sql.query_opt(query, &[name, &outbox.table.oid]).await?.is_some() {
        let fix = format!("add a primary key, or ALTER TABLE {} REPLICA IDENTITY FULL", outbox.table.qualified);
        findings.warn(
            "publication",
            "it publishes updates or deletes of a table with no key, so those statements fail",
            fix,
        );
    }
    Ok(())
}

async fn slot_health(
    findings: &mut Findings,
    target: &Target<'_>,
    outbox: &OutboxTable,
    replication: Option<&mut Replication>,
) {
    let Target { server, sql, name, .. } = target;
    let verdict = async {
        let slot = match (&target.slot, target.record.as_ref().map(|record| &record.phase)) {
            (_, Some(Phase::Creating(_) | Phase::Dropping(_))) => {
                return Ok("is being created; a relay finishes that".into());
            }
            (Some(slot), _) => slot,
            (None, None) => {
                return target
                    .setup(outbox, true)
                    .check_is_only_slot()
                    .await
                    .map(|()| "will be created at first start".into());
            }
            (None, Some(Phase::Dropped)) => return Err(continuity::decommissioned(name)),
            (None, Some(_)) => return Err(continuity::lost(name)),
        };
        let confirmed = slot.usable()?;
        if let Some((record, replication)) =
            target.record.as_ref().filter(|record| record.phase != Phase::Dropped).zip(replication)
        {
            let now = continuity::Identity::read(server, sql, replication.identify().await?, outbox).await?;
            record.identity.check(&now, replication, outbox, confirmed).await?;
            record.check_unmoved(&now, confirmed)?;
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

async fn shards(findings: &mut Findings, target: &Target<'_>, outbox: &OutboxTable) -> Result<()> {
    let records = Record::on_table(&target.sql, &outbox.table).await?;
    let others = records
        .iter()
        .filter(|record| record.slot != *target.name)
        .filter_map(|record| Some((&record.slot, record.definition.shard?)));
    let Some(own) = outbox.definition.shard else { return Ok(()) };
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
