//! The slots that read some tables, and the rows that they are not done with.

use crate::{
    outbox::failure::Result,
    postgres::{
        audit::{Audit, Pending, State},
        continuity, literal,
        name::TableName,
        outbox::Outbox,
        outbox_table::{OutboxTable, in_shard},
        parameter::array_literal,
        pending,
        publication::Publication,
        server::Server,
        slot,
        sql::Sql,
        state::{
            record::{Phase, Record},
            tables,
        },
        table::Table,
    },
};

pub struct Readers {
    /// Each slot, with the numbers of the tables that it reads, counted from 1.
    slots: Vec<(Record, Vec<i32>)>,
    table_names: String,
    pub obstacles: Vec<String>,
}

impl Readers {
    pub async fn find(sql: &Sql, tables: &[&OutboxTable]) -> Result<Self> {
        let oids: Vec<u32> = tables.iter().map(|table| table.table.oid).collect();
        let mut unrecorded = slot::namesakes_reading(sql, &oids).await?;
        let (mut slots, mut obstacles) = (Vec::new(), Vec::new());
        for record in Record::all(sql).await? {
            unrecorded.retain(|name| **name != *record.slot);
            let numbers = read_by(sql, &record, tables).await?;
            if numbers.is_empty() {
                continue;
            }
            if record.legacy.is_some() {
                obstacles.push(format!(
                    "the slot {} is still run by outbox-cdc 0.1.0, which keeps no receipts",
                    record.slot
                ));
            } else if record.phase != Phase::Streaming {
                obstacles.push(format!("the slot {} has rows still to send from the table", record.slot));
            }
            slots.push((record, numbers));
        }
        for name in unrecorded {
            obstacles.push(format!("the slot {name} reads the table, and no relay has recorded its progress"));
        }
        let table_names = literal(&array_literal(tables.iter().map(|table| &**table.name())));
        Ok(Self { slots, table_names, obstacles })
    }

    pub fn has_shards(&self) -> bool {
        self.slots.iter().any(|(record, _)| record.definition.shard.is_some())
    }

    /// It is asked anew in every statement, because a reset or a new slot can come to need old rows during a long prune.
    pub fn none_is_starting(&self) -> String {
        format!(
            r#"NOT EXISTS (SELECT FROM outbox_cdc.slots s JOIN outbox_cdc.tables k USING (slot)
                           WHERE k.name = ANY({}::text[]) AND s.phase NOT IN ('"streaming"', '"dropped"'))"#,
            self.table_names
        )
    }

    /// Makes a table with the `leaf` and `place` of each row that must stay, and returns its name.
    pub async fn spare(
        &self,
        server: &Server,
        audit: &mut Audit<'_>,
        outbox: &Outbox,
        include_unproven: bool,
    ) -> Result<String> {
        let (sql, rows) = (audit.sql, audit.rows.clone());
        let (mut selects, mut is_read) = (Vec::new(), vec!["false".to_owned()]);
        for (record, numbers) in self.slots.iter().filter(|_| self.obstacles.is_empty()) {
            let shard =
                record.definition.shard.map_or_else(|| "true".into(), |shard| in_shard("coalesce(bucket, 0)", shard));
            let is_its = format!("(tbl = ANY(ARRAY{numbers:?}) AND {shard})");
            let mut may_go = State::SETTLED.to_vec();
            let view;
            let mut on_its_way = Pending::Nothing;
            if include_unproven {
                may_go.push(State::Skipped);
                view = if record.definition == outbox.definition {
                    outbox.clone()
                } else {
                    Outbox::of_record(sql, record).await?
                };
                on_its_way = pending::of(server, sql, record, &view).await?;
                // While the slot is in trouble, a row without a receipt is one that a reset has to send.
                if matches!(on_its_way, Pending::In(_)) && has_seen_every_change(sql, record, &view).await? {
                    may_go.extend(State::MISSED);
                }
            }
            let verdicts = audit.judge(&record.slot, on_its_way).await?;
            selects.push(format!(
                "SELECT leaf, place FROM {} WHERE {is_its} AND NOT {}",
                verdicts.table,
                State::among(&may_go)
            ));
            is_read.push(is_its);
        }
        // A row that was delivered may be held too, as a copy that a crash made.
        selects.push(format!(
            "SELECT leaf, place FROM {rows} WHERE is_failed OR NOT ({})
             UNION ALL
             SELECT leaf, place FROM {rows} WHERE (({})[tbl], id) IN (
                 SELECT table_name, coalesce(row_id, id) FROM outbox_cdc.held_messages WHERE closed_at IS NULL)",
            is_read.join(" OR "),
            audit.names()
        ));
        let spared = audit.next_table_name();
        let statement = format!("CREATE UNLOGGED TABLE {spared} AS {}", selects.join(" UNION ALL "));
        sql.patiently("BEGIN", sql.script(&statement)).await?;
        Ok(spared)
    }
}

/// Whether a relay has accepted the tables and the publication as they are now. Until then it may yet demand a reset.
async fn has_seen_every_change(sql: &Sql, record: &Record, outbox: &Outbox) -> Result<bool> {
    let known = tables::load(sql, &record.slot).await?;
    let is_replaced =
        |table: &OutboxTable| tables::find(&known, table.name()).is_some_and(|it| it.relation != table.table.oid);
    let Some(publication) = Publication::find(sql, &outbox.definition.publication).await? else { return Ok(false) };
    let is_reconfigured = continuity::is_reconfigured(&record.identity.publication_settings, &publication.settings);
    Ok(!is_reconfigured && !outbox.tables.iter().any(is_replaced))
}

/// A slot reads the tables that it knows, and those that it will know once it next looks.
pub async fn read_by(sql: &Sql, record: &Record, tables: &[&OutboxTable]) -> Result<Vec<i32>> {
    let known = tables::load(sql, &record.slot).await?;
    let mut oids: Vec<u32> = known.iter().map(|table| table.relation).collect();
    oids.push(record.identity.table_oid);
    for typed in record.definition.tables() {
        oids.extend(Table::find(sql, &TableName::read(typed)?).await?);
    }
    let is_read = |table: &OutboxTable| oids.contains(&table.table.oid) || tables::find(&known, table.name()).is_some();
    Ok((1..).zip(tables).filter(|(_, table)| is_read(table)).map(|(number, _)| number).collect())
}
