//! Reads listed rows of the table as messages, a short batch at a time. No lock or snapshot outlasts a batch.

use tokio_postgres::Row;

use super::{
    batches::Batches,
    identifier,
    outbox::Outbox,
    outbox_table::{OutboxTable, rendered_bytes},
    sql::{Parameters, Sql},
    state::row_lists::Page,
};
use crate::outbox::{
    definition::Source,
    failure::{Failure, Result},
    message::Message,
    role::Role,
    row::{Layout, Origin},
};

const BATCH_ROWS: usize = 1_000;
/// A batch ends with the row that takes it past this.
const BATCH_BYTES: usize = 1 << 20;
/// A long list of places looks to the planner like more work than reading the whole table.
const BEGIN: &str = "BEGIN; SET LOCAL enable_seqscan = off; SET LOCAL random_page_cost = 1";
/// The columns of a query's result that come before the row's own.
const LEADING: usize = 3;

pub struct Scan<'a> {
    sql: &'a Sql,
    outbox: &'a Outbox,
    replay: Option<String>,
    batches: Batches,
}

/// The rows that a query gave for the first `covered` of some ids.
struct Batch {
    /// Each message's `sequence` is its id's place among those ids, from 1.
    messages: Vec<Message>,
    covered: usize,
}

impl<'a> Scan<'a> {
    pub fn new(sql: &'a Sql, outbox: &'a Outbox, replay: Option<String>) -> Self {
        Self { sql, outbox, replay, batches: Batches::new(1, 64, BATCH_ROWS) }
    }

    /// Takes some rows off the front of the page. Each message's `sequence` is its row's number. A row that is gone
    /// gives no message, nor does a polled one that has been marked since. Rows that share an id may share a number.
    pub async fn next(&mut self, page: &mut Page) -> Result<Vec<Message>> {
        let mut batch = Batch { messages: Vec::new(), covered: page.ids.len() };
        if let Some(table) = self.outbox.table(&page.table) {
            let mut query = Query::new(self.sql, table, self.replay.as_deref())?;
            if self.outbox.definition.source == Source::Poll && self.replay.is_none() {
                query.is_wanted = format!("NOT {} AND NOT {}", table.marks.is_marked(), table.marks.is_failed());
            }
            match self.batches.run(self.sql, BEGIN, async |size| query.read(page, size.min(page.ids.len())).await).await
            {
                Err(_) if table.is_matched && table.is_dropped(self.sql).await? => {}
                Ok(read) if read.messages.len() < read.covered && !table.exists(self.sql).await? => {
                    let cause = format!("another table has taken the name {} while its rows were read", page.table);
                    return Err(Failure::operator(cause, "run the command again"));
                }
                read => batch = read?,
            }
        }
        if batch.messages.iter().map(|message| message.body.len()).sum::<usize>() >= BATCH_BYTES / 2 {
            self.batches.limit_next(batch.covered);
        }
        for message in &mut batch.messages {
            message.sequence += page.first - 1;
        }
        page.first += batch.covered as u64;
        page.ids.drain(..batch.covered);
        page.places.drain(..batch.covered.min(page.places.len()));
        Ok(batch.messages)
    }
}

struct Query<'a> {
    sql: &'a Sql,
    table: &'a OutboxTable,
    layout: Layout,
    replay: Option<&'a str>,
    /// A condition on the table `t`.
    is_wanted: String,
}

impl<'a> Query<'a> {
    fn new(sql: &'a Sql, table: &'a OutboxTable, replay: Option<&'a str>) -> Result<Self> {
        let mapping = &table.mapping;
        let is_time = |name: &str| {
            [Role::CreatedAt, Role::AvailableAt]
                .iter()
                .any(|role| mapping.roles.get(role).is_some_and(|it| it.name == name))
        };
        let columns = table.table.columns.iter().filter(|column| mapping.reads(&column.name) || is_time(&column.name));
        Ok(Self {
            sql,
            table,
            layout: Layout::new(mapping, columns.cloned().collect())?,
            replay,
            is_wanted: "true".into(),
        })
    }

    /// Looks for each row where it was, and then by its id, which finds it after an update too.
    async fn read(&self, page: &Page, size: usize) -> Result<Batch> {
        let ids: Vec<&str> = page.ids[..size].iter().map(String::as_str).collect();
        let mut batch = Batch { messages: Vec::new(), covered: size };
        if let Some(places) = page.places.get(..size) {
            let nearby =
                self.table.created_between("$3::timestamptz", "$4::timestamptz").filter(|_| page.created.is_some());
            // An id that is not UTF-8 cannot be named, so its row is known by its place alone.
            let nameable: Vec<Option<&str>> =
                ids.iter().map(|id| Some(*id).filter(|id| !id.contains(char::REPLACEMENT_CHARACTER))).collect();
            let join = format!(
                "unnest($1, $2::tid[]) WITH ORDINALITY l(id, place, n)
                 ON t.ctid = l.place AND ({} = l.id) IS NOT FALSE AND t.ctid = ANY($2::tid[]) AND {}",
                self.table.id_text(),
                nearby.as_deref().unwrap_or("true")
            );
            let (oldest, newest) = page.created.clone().unzip();
            batch = self.fetch(&join, &[&nameable, &places.to_vec(), &oldest, &newest], size).await?;
        }
        let mut missing: Vec<Option<&str>> = ids[..batch.covered].iter().copied().map(Some).collect();
        for message in &batch.messages {
            missing[message.sequence as usize - 1] = None;
        }
        if missing.iter().any(Option::is_some) {
            let join = format!(
                "unnest($1) WITH ORDINALITY l(id, n) ON l.id IS NOT NULL AND {}",
                self.table.equals(Role::Id, "l.id")?
            );
            let moved = self.fetch(&join, &[&missing], batch.covered).await?;
            batch.covered = moved.covered;
            batch.messages.retain(|message| message.sequence as usize <= moved.covered);
            batch.messages.extend(moved.messages);
            batch.messages.sort_by_key(|message| message.sequence);
        }
        Ok(batch)
    }

    async fn fetch(&self, join: &str, parameters: Parameters<'_>, size: usize) -> Result<Batch> {
        let names: Vec<String> = self.layout.columns().iter().map(|it| format!("t.{}", identifier(&it.name))).collect();
        let values =
            names.iter().map(|name| format!("CASE WHEN num_nulls({name}) = 0 THEN {} END", rendered_bytes(name)));
        let created = self.table.column(Role::CreatedAt).map_or_else(
            || "now()".into(),
            |time| format!("CASE WHEN isfinite({time}) THEN {time}::timestamptz ELSE now() END"),
        );
        // The rows are sorted before their values are rendered, which may make them large. The condition comes last,
        // or the planner might read the whole index of unsent rows for each batch.
        let query = format!(
            "SELECT outbox_cdc_number, (date_part('epoch', {created}) * 1e6)::bigint,
                    (date_part('epoch', now()) * 1e6)::bigint, {}
             FROM (SELECT l.n outbox_cdc_number, {} outbox_cdc_is_wanted, {}
                   FROM {} t JOIN {join} ORDER BY l.n OFFSET 0) t WHERE outbox_cdc_is_wanted",
            values.collect::<Vec<_>>().join(", "),
            self.is_wanted,
            names.join(", "),
            self.table.table.qualified,
        );
        let (mut rows, mut bytes, mut covered) = (Vec::new(), 0, size);
        let keep = |row: Row| {
            let number = row.try_get::<_, i64>(0).unwrap_or_default() as usize;
            if number <= covered {
                bytes += row.raw_size_bytes();
                covered = if bytes >= BATCH_BYTES { number } else { covered };
                rows.push(row);
            }
        };
        self.sql.each_row(&query, parameters, keep).await?;
        Ok(Batch { messages: rows.into_iter().map(|row| self.message(&row)).collect::<Result<_>>()?, covered })
    }

    fn message(&self, row: &Row) -> Result<Message> {
        let values = (LEADING..row.len()).map(|index| Ok(row.try_get::<_, Option<&[u8]>>(index)?));
        let origin = Origin { timestamp: row.try_get(1)?, replay: self.replay, ..Origin::default() };
        let mut message = self.layout.message(&values.collect::<Result<Vec<_>>>()?, origin);
        message.sequence = row.try_get::<_, i64>(0)? as u64;
        // The commit's time is not known. A row whose time has come keeps its place in the order.
        let now: i64 = row.try_get(2)?;
        message.scheduled_for = message.scheduled_for.filter(|time| *time > now);
        Ok(message)
    }
}
