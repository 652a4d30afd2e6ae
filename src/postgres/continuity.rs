//! Checks that a slot has carried every insert since it was last seen.
//!
//! These checks are alarms. They stop the relay when rows may be going past the slot, and nothing is deleted, or
//! called delivered, on their word.

use super::{
    RESET,
    coverage::Coverage,
    name::SlotName,
    outbox::Outbox,
    outbox_table::OutboxTable,
    publication::{Publication, Published},
    replication::Replication,
    server::Server,
    slot::Slot,
    sql::Sql,
    state::{
        record::{Identity, Record},
        tables::{self, KnownTable},
    },
};
use crate::outbox::{
    failure::{Failure, Result},
    lsn::Lsn,
};

/// How a table stands to what the slot knows of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It has been carried without a break.
    Carried,
    /// The same, and it used to have this name.
    Renamed(String),
    /// It has taken over the name of an earlier table, and has been carried since. It may have come with rows.
    Replaced,
    /// The slot has not read it yet.
    New,
}

/// What [`verify`] found.
pub struct Verified {
    pub confirmed: Lsn,
    pub identity: Identity,
    pub published: Published,
    /// In the order of the outbox's tables.
    pub standings: Vec<Standing>,
}

pub fn lost(slot: &SlotName) -> Failure {
    Failure::operator(format!("the slot {slot} is gone, and rows written since are not in any slot"), RESET)
}

pub fn decommissioned(slot: &SlotName) -> Failure {
    let cause = format!("the slot {slot} was decommissioned with `outbox-cdc slot drop`");
    Failure::operator(cause, "remove its relays, or bring it back with `outbox-cdc init`")
}

pub fn replaced(table: &OutboxTable) -> Failure {
    let name = &table.table.qualified;
    let cause = format!("{name} is not the table that the slot has been reading, so its rows may not reach the slot");
    Failure::operator(cause, RESET)
}

pub fn left_out(publication: &str, table: &str) -> Failure {
    let cause = format!(
        "the publication {publication} or the table {table} was dropped or changed, so rows may have been left out"
    );
    Failure::operator(cause, RESET)
}

pub async fn identify(replication: &mut Replication, outbox: &Outbox, published: &Published) -> Result<Identity> {
    let system = replication.identify().await?;
    let mut identity = Identity { system_id: system.id, timeline: system.timeline, ..Identity::default() };
    identity.table_oid = outbox.tables.first().map_or(0, |first| first.table.oid);
    if let Some(publication) = &published.publication {
        identity.publication.clone_from(&publication.version);
        identity.publication_settings.clone_from(&publication.settings);
    }
    Ok(identity)
}

pub async fn system_id(sql: &Sql) -> Result<String> {
    sql.value("SELECT system_identifier::text FROM pg_control_system()", &[]).await
}

/// Everything that must hold for an existing slot to be read on. Without a record, the slot is someone else's.
pub async fn verify(
    server: &Server,
    sql: &Sql,
    replication: &mut Replication,
    slot: &Slot,
    outbox: &Outbox,
    record: Option<(&Record, &[KnownTable])>,
) -> Result<Verified> {
    let confirmed = slot.usable()?;
    let published = Published::read(server, sql, outbox).await?;
    let identity = identify(replication, outbox, &published).await?;
    let standings = match record {
        Some((record, known)) => {
            check_history(&record.identity, &identity, replication, confirmed).await?;
            standings(&record.identity, known, outbox, &published)?
        }
        None => vec![Standing::Carried; outbox.tables.len()],
    };
    let read = outbox.tables.iter().zip(&standings).filter(|(_, standing)| **standing != Standing::New);
    let read: Vec<&OutboxTable> = read.map(|(table, _)| table).collect();
    published.check_leaves(&read)?;
    published.check(server, sql, outbox, &read).await?;
    Ok(Verified { confirmed, identity, published, standings })
}

async fn check_history(was: &Identity, now: &Identity, replication: &mut Replication, confirmed: Lsn) -> Result<()> {
    if now.system_id != was.system_id {
        let cause = format!("this is cluster {}, and the slot was read on cluster {}", now.system_id, was.system_id);
        return Err(Failure::operator(cause, format!("if the database was upgraded or moved, {RESET}")));
    }
    if now.timeline != was.timeline {
        // The timeline is recorded before anything on it is confirmed, so no relay put the slot past the fork.
        let fork = replication.end_of_timeline(was.timeline, now.timeline).await?;
        if fork.is_none_or(|fork| confirmed > fork) {
            let cause = format!("the slot does not date from before the switch to timeline {}", now.timeline);
            return Err(Failure::operator(cause, RESET));
        }
    }
    Ok(())
}

/// Fails if something else has advanced or recreated the slot. After a promotion the slot's copy can be newer than
/// the record's, and the check of the timeline stands in for this one.
pub fn check_unmoved(record: &Record, verified: &Verified) -> Result<()> {
    let Verified { confirmed, identity, .. } = verified;
    if *confirmed <= record.ceiling() || identity.timeline != record.identity.timeline {
        return Ok(());
    }
    let (slot, ceiling) = (&record.slot, record.ceiling());
    Err(Failure::operator(
        format!("the slot {slot} is at {confirmed}, and no relay took it past {ceiling}, so it has skipped WAL"),
        format!("{RESET}; if the skip was meant, accept it with `outbox-cdc slot advance --to {confirmed}`"),
    ))
}

/// Fails if rows may have gone past the slot since `was` and `known` were recorded.
pub fn standings(
    was: &Identity,
    known: &[KnownTable],
    outbox: &Outbox,
    published: &Published,
) -> Result<Vec<Standing>> {
    let mut standings = Vec::new();
    for table in &outbox.tables {
        standings.push(standing(known, outbox, table, published.coverage(table)?)?);
    }
    if !published.publication.as_ref().is_some_and(|now| has_lasted(was, now)) {
        return Err(left_out(&outbox.definition.publication, &outbox.label()));
    }
    let is_all_new = outbox.tables.iter().zip(&standings).all(|(table, it)| *it == Standing::New && !table.is_matched);
    match outbox.tables.first().filter(|_| is_all_new && !known.is_empty()) {
        Some(other) => {
            Err(replaced(other).with_remedy(format!("correct --table; if the slot is to read it now, {RESET}")))
        }
        None => Ok(standings),
    }
}

/// A change that can be seen, such as a new owner, explains a new version. One that cannot was undone again, and may
/// have kept inserts out meanwhile.
fn has_lasted(was: &Identity, now: &Publication) -> bool {
    // Release 0.1.0 kept more behind the version.
    let version = was.publication.split(' ').next().unwrap_or_default();
    let is_same_publication = was.publication.split(':').next() == now.version.split(':').next();
    let is_explained = !was.publication_settings.is_empty() && was.publication_settings != now.settings;
    version == now.version || (is_same_publication && is_explained)
}

/// Whether more than the publication's owner differs between two of its [`Publication::settings`]. Such a change may
/// be the second of two, of which the first kept inserts out.
pub fn is_reconfigured(was: &str, now: &str) -> bool {
    let options = |settings: &str| {
        let mut options: serde_json::Map<_, _> = serde_json::from_str(settings).ok()?;
        options.remove("pubowner");
        Some(options)
    };
    options(was).is_some_and(|was| Some(was) != options(now))
}

fn standing(known: &[KnownTable], outbox: &Outbox, table: &OutboxTable, coverage: &Coverage) -> Result<Standing> {
    let by_name = tables::find(known, table.name());
    match by_name.or_else(|| outbox.before_rename(table, known)) {
        None => Ok(Standing::New),
        Some(earlier) if earlier.relation != table.table.oid => match (table.is_matched, coverage.was_always_carried) {
            (true, _) => Ok(Standing::New),
            (false, true) => Ok(Standing::Replaced),
            (false, false) => Err(replaced(table)),
        },
        Some(earlier) if !coverage.continues(&earlier.carriers) => {
            Err(left_out(&outbox.definition.publication, &table.table.qualified))
        }
        Some(_) if by_name.is_some() => Ok(Standing::Carried),
        Some(earlier) => Ok(Standing::Renamed(earlier.name.clone())),
    }
}
