//! Cuts a table into ranges of creation time, so that its oldest rows can be listed without reading the others.

use std::time::Duration;

use crate::{
    outbox::{
        failure::{Failure, Result},
        role::Role,
    },
    postgres::{
        batches::{self, TIME_LIMIT},
        literal,
        outbox_table::OutboxTable,
        sql::Sql,
    },
};

/// A table with fewer blocks is listed as quickly in one piece.
const FEWEST_BLOCKS: usize = 128;
const FIRST_ROWS: usize = 4_000;
/// Postgres sorts this many in memory.
const MOST_ROWS: usize = 64_000;

pub struct Slices {
    table: String,
    created: String,
    /// The last creation time of the slice before, as an SQL constant.
    after: Option<String>,
    /// About how many rows the next slice has. `None` for all that are left.
    size: Option<usize>,
    has_ended: bool,
}

impl Slices {
    /// `None` unless the table is large and an index gives its order, which none does where versions decide it.
    ///
    /// A list that is cut short is made again from the receipts. Those go by id, so two rows must not share one.
    pub async fn of(sql: &Sql, outbox: &OutboxTable) -> Result<Option<Self>> {
        let roles = &outbox.mapping.roles;
        let (Some(id), Some(created)) = (roles.get(&Role::Id), roles.get(&Role::CreatedAt)) else { return Ok(None) };
        if roles.contains_key(&Role::AggregateVersion) {
            return Ok(None);
        }
        let query = "
            SELECT coalesce(bool_or(indkey[0] = created.attnum AND amname = 'btree')
                            AND bool_or(indisunique AND indkey::int2[] <@ ARRAY[id.attnum, created.attnum]), false)
            FROM pg_index JOIN pg_class c ON c.oid = indexrelid JOIN pg_am ON pg_am.oid = relam
            JOIN pg_attribute id ON id.attrelid = indrelid AND id.attname = $2
            JOIN pg_attribute created ON created.attrelid = indrelid AND created.attname = $3
            WHERE indrelid = $1 AND indisvalid AND indpred IS NULL";
        if !sql.value::<bool>(query, &[&outbox.table.oid, &id.name, &created.name]).await? {
            return Ok(None);
        }
        if batches::blocks(sql, vec![outbox.table.oid]).await?.iter().all(|blocks| *blocks < FEWEST_BLOCKS) {
            return Ok(None);
        }
        Ok(Some(Self {
            table: outbox.table.qualified.clone(),
            created: outbox.required(Role::CreatedAt)?,
            after: None,
            size: Some(FIRST_ROWS),
            has_ended: false,
        }))
    }

    /// A condition on the table `t`. Each row meets exactly one, whatever is written meanwhile. Rows of one time stay
    /// together, and those without a time come first.
    pub async fn next(&mut self, sql: &Sql) -> Result<Option<String>> {
        if self.has_ended {
            return Ok(None);
        }
        let (end, created) = (self.find_end(sql).await?, &self.created);
        let condition = match (&self.after, &end) {
            (None, None) => "true".into(),
            (None, Some(end)) => format!("({created} <= {end} OR {created} IS NULL)"),
            (Some(after), Some(end)) => format!("{created} > {after} AND {created} <= {end}"),
            (Some(after), None) => format!("{created} > {after}"),
        };
        self.has_ended = end.is_none();
        self.after = end;
        Ok(Some(condition))
    }

    /// Hears how long the last slice took to read. One that is too slow for a single statement costs a pass over the
    /// whole table, so then all the rest is taken in one.
    pub fn took(&mut self, time: Duration) {
        self.size = self.size.filter(|_| time < TIME_LIMIT).map(|size| (size * 2).min(MOST_ROWS));
    }

    async fn find_end(&self, sql: &Sql) -> Result<Option<String>> {
        let Self { table, created, after, size: Some(size), .. } = self else { return Ok(None) };
        let is_later = after.as_ref().map_or_else(|| "IS NOT NULL".into(), |after| format!("> {after}"));
        let query = format!(
            "SELECT (SELECT {created} FROM {table} t WHERE {created} {is_later} ORDER BY 1 OFFSET {size} LIMIT 1)::text"
        );
        match sql
            .within(TIME_LIMIT, "BEGIN; SET LOCAL enable_sort = off", sql.value::<Option<String>>(&query, &[]))
            .await
        {
            Err(Failure::Contention(_)) => Ok(None),
            end => Ok(end?.map(|end| literal(&end))),
        }
    }
}
