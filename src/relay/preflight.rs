//! Checks, before anything is made or sent, that the database can do what the flags ask for.

use super::{Options, retention};
use crate::{
    outbox::{
        failure::{Failure, Result},
        role::Role,
        window::Policy,
    },
    postgres::{
        outbox_table::OutboxTable,
        publication,
        sql::Sql,
        state::{self, record::Record},
    },
};

pub async fn open_table(options: &Options, sql: &Sql) -> Result<OutboxTable> {
    let stored = Record::load(sql, &options.slot).await?;
    let outbox = OutboxTable::open(sql, (options.define)(stored.as_ref().map(|record| &record.definition))?).await?;
    if options.rules.policy == Policy::HoldAggregate {
        outbox.mapping.require(Role::AggregateId).map_err(|failure| failure.during("--on-failure hold-aggregate"))?;
    }
    if outbox.definition.message_prefix.is_some() {
        publication::check_emit_is_restricted(sql).await?;
    }
    if options.mark_published {
        let probe = sql.execute(&outbox.mark_published()?, &[&Vec::<&str>::new()]).await.map_err(Failure::from);
        let grant = format!("GRANT UPDATE (status, published_at) ON {} to the role", outbox.table.qualified);
        probe.map_err(|failure| failure.during("--mark-published").if_denied(grant))?;
    }
    if let Some(retention) = options.retention {
        retention::check(sql, &outbox, retention).await.map_err(|failure| failure.during("--retention"))?;
    }
    Ok(outbox)
}

pub async fn has_state(options: &Options, sql: &Sql) -> Result<bool> {
    let denial = match state::prepare(sql).await {
        Err(failure) if matches!(failure, Failure::Denied(_)) => failure,
        other => return other.map(|()| true),
    };
    let needs = [
        ("--on-failure", options.rules.policy != Policy::Wait),
        ("--retention", options.retention.is_some()),
        ("--stream", options.rules.to_stream),
        ("this slot's record", Record::load(sql, &options.slot).await?.is_some()),
    ];
    needs.iter().find(|(_, is_used)| *is_used).map_or(Ok(false), |(feature, _)| Err(denial.during(feature)))
}
