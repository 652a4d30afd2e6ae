//! Checks, before anything is made or sent, that the database can do what the flags ask for.

use super::{Options, Retention};
use crate::{
    outbox::{
        definition::Source,
        delivery::Policy,
        failure::{Failure, Result},
        role::Role,
    },
    postgres::{
        outbox::Outbox,
        outbox_table::OutboxTable,
        prune::{self, Request},
        publication, slot,
        sql::Sql,
        state::{record::Record, tables, unmarked},
    },
};

/// The outbox as the flags and the slot's record define it.
pub async fn open(options: &Options, sql: &Sql) -> Result<Outbox> {
    if options.source == Source::Wal {
        slot::check_wal_level(sql).await?;
    }
    let stored = Record::load(sql, &options.slot).await?;
    let definition = (options.define)(stored.as_ref().map(|record| &record.definition))?;
    let known = tables::of(sql, stored.as_ref()).await?;
    let mut outbox = Outbox::open(sql, definition, &known).await?;
    if stored.is_none() {
        outbox.check_is_not_empty()?;
    }
    check_tableless(options, sql, &outbox).await?;
    let mut unfit = Vec::new();
    for table in &outbox.tables {
        let is_new =
            stored.is_some() && tables::find(&known, table.name()).is_none_or(|it| it.relation != table.table.oid);
        match check_table(options, sql, table).await {
            Err(failure) if table.is_matched && is_new && !failure.is_transient() => {
                unfit.push((table.table.oid, failure))
            }
            Err(_) if table.is_matched && !table.exists(sql).await? => {
                return Err(Failure::outage(format!("{} was just dropped", table.table.qualified)));
            }
            checked => checked?,
        }
    }
    for (oid, failure) in unfit {
        outbox.set_waiting(oid, failure, true);
    }
    Ok(outbox)
}

pub async fn check_tableless(options: &Options, sql: &Sql, outbox: &Outbox) -> Result<()> {
    match (&outbox.definition.message_prefix, options.source) {
        (None, _) => Ok(()),
        (Some(_), Source::Poll) => Err(Failure::operator(
            "tableless messages exist only in the WAL, so polling cannot deliver them",
            "leave out --source poll, or pass --message-prefix ''",
        )),
        (Some(_), Source::Wal) if options.allow_public_emit => Ok(()),
        (Some(_), Source::Wal) => publication::check_emit_is_restricted(sql).await,
    }
}

/// What the relay's own flags need of one table.
pub async fn check_table(options: &Options, sql: &Sql, table: &OutboxTable) -> Result<()> {
    if options.rules.policy == Policy::HoldAggregate && !table.mapping.provides(Role::AggregateId) {
        table.required(Role::AggregateId).map_err(|failure| failure.during("--on-failure hold-aggregate"))?;
    }
    if options.marks_rows() {
        let flag = if options.source == Source::Poll { "--source poll" } else { "--mark-published" };
        unless_locked(unmarked::check(sql, table).await).map_err(|failure| failure.during(flag))?;
    }
    if let Some(retention) = options.retention {
        check_retention(sql, table, retention).await.map_err(|failure| failure.during("--retention"))?;
    }
    Ok(())
}

async fn check_retention(sql: &Sql, table: &OutboxTable, retention: Retention) -> Result<()> {
    prune::check(sql, table, retention.request(sql).await?).await?;
    let name = &table.table.qualified;
    let probe = sql.script(&format!("DELETE FROM {name} WHERE false")).await;
    unless_locked(probe).map_err(|failure| failure.if_denied(format!("GRANT DELETE ON {name} to the role")))
}

/// A long migration is no reason not to deliver what is in the WAL.
fn unless_locked(probed: Result<()>) -> Result<()> {
    if matches!(probed, Err(Failure::Contention(_))) { Ok(()) } else { probed }
}

impl Retention {
    pub(super) async fn request(self, sql: &Sql) -> Result<Request> {
        Ok(Request { before: prune::ago(sql, self.age).await?, include_unproven: false, detach: self.detach })
    }
}
