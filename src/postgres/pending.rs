//! Says what is on its way through a slot, for an audit that runs beside the relay.

use super::{
    audit::Pending,
    backlog::Backlog,
    continuity,
    outbox::Outbox,
    replication::Replication,
    server::Server,
    slot::Slot,
    sql::Sql,
    state::{record::Record, tables},
};
use crate::outbox::{
    definition::Source,
    failure::{Failure, Result},
};

/// Nothing is on its way through a slot that no relay will read on before a reset.
pub async fn of<'a>(server: &'a Server, sql: &Sql, record: &Record, outbox: &'a Outbox) -> Result<Pending<'a>> {
    if record.definition.source == Source::Poll || record.is_being_created() {
        return Ok(Pending::Everything);
    }
    // The slot comes first. A position is recorded before it is confirmed, so the record cannot seem to lag.
    let Some(slot) = Slot::find(sql, &record.slot).await? else { return Ok(Pending::Nothing) };
    let Some(record) = Record::load(sql, &record.slot).await? else { return Ok(Pending::Nothing) };
    let known = tables::load(sql, &record.slot).await?;
    let checked = async {
        let mut replication = Replication::connect(server).await?;
        let verified =
            continuity::verify(server, sql, &mut replication, &slot, outbox, Some((&record, &known))).await?;
        continuity::check_unmoved(&record, &verified)?;
        Ok(verified.confirmed.max(record.resume.lsn))
    };
    Ok(match checked.await {
        Ok(from) => Pending::In(Backlog::of_copy(server, &record.slot, outbox, from).await),
        Err(Failure::Operator(_)) => Pending::Nothing,
        Err(failure) => Pending::In(Err(failure)),
    })
}
