//! All the tables that a definition names at one moment.

use std::collections::{BTreeMap, HashMap};

use super::{
    name::TableName,
    outbox_table::OutboxTable,
    sql::Sql,
    state::{
        record::Record,
        tables::{self, KnownTable},
    },
    table::Table,
    types::Types,
};
use crate::outbox::{
    definition::{Definition, Source},
    failure::{Failure, Report, Result},
    lsn::Lsn,
    mapping::SourceTable,
};

const WAL_POSITION: &str = "SELECT CASE WHEN pg_is_in_recovery() THEN '0/0' ELSE pg_current_wal_insert_lsn() END";

#[derive(Clone, Debug)]
pub struct Outbox {
    /// With each plain name schema-qualified.
    pub definition: Definition,
    /// Sorted by [`OutboxTable::name`].
    pub tables: Vec<OutboxTable>,
    /// New tables that a pattern matches and that cannot be relayed yet.
    pub waiting: Vec<WaitingTable>,
    pub types: Types,
    pub time_zone: String,
    /// Why this will not do for a slot that knows no table yet.
    first_fault: Option<Failure>,
}

#[derive(Clone, Debug)]
pub struct WaitingTable {
    pub table: Table,
    pub failure: Failure,
    /// Whether the publication carried it when it was last tried.
    pub is_carried: bool,
}

/// How a table came to be one of the outbox's.
#[derive(Clone, Debug, Default)]
struct Found {
    /// The name that `--table` gives it, if the table has since been renamed.
    former_name: Option<String>,
    is_matched: bool,
    is_tenant: bool,
}

struct Search {
    /// By oid.
    found: BTreeMap<u32, Found>,
    /// A pattern that matches nothing.
    fruitless: Option<String>,
}

/// The tables that the definition names now.
async fn find_tables(sql: &Sql, definition: &Definition, known: &[KnownTable]) -> Result<Search> {
    let mut found = BTreeMap::new();
    let mut fruitless = None;
    for typed in definition.tables() {
        let name = TableName::read(typed)?;
        let oids = Table::find(sql, &name).await?;
        if name.is_pattern() && oids.is_empty() {
            fruitless = Some(typed.clone());
        } else if name.is_pattern() {
            for oid in oids {
                found.entry(oid).or_insert(Found {
                    former_name: None,
                    is_matched: true,
                    is_tenant: name.has_schema_pattern(),
                });
            }
        } else if let Some(oid) = oids.first() {
            found.insert(*oid, Found::default());
        } else {
            let renamed = find_renamed(sql, &name, known).await?.ok_or_else(|| no_table(typed))?;
            found.insert(renamed.relation, Found { former_name: Some(renamed.name.clone()), ..Found::default() });
        }
    }
    Ok(Search { found, fruitless })
}

/// A publication follows a table through a rename, so the slot does too, while no other table takes the name.
async fn find_renamed<'a>(sql: &Sql, name: &TableName, known: &'a [KnownTable]) -> Result<Option<&'a KnownTable>> {
    let Some(table) = known.iter().find(|table| TableName::read(&table.name).is_ok_and(|was| was.is_named_by(name)))
    else {
        return Ok(None);
    };
    let query = "SELECT EXISTS (SELECT FROM pg_publication_rel WHERE prrelid = $1 AND concat(oid, ':', xmin) = ANY($2))
                     OR EXISTS (SELECT FROM pg_class WHERE oid = $1 AND 'all' = ANY($2))";
    Ok(sql.value::<bool>(query, &[&table.relation, &table.carriers]).await?.then_some(table))
}

pub fn no_table(name: &str) -> Failure {
    let remedy = "name the outbox table with --table, or create it with `outbox-cdc init`. A relay that starts \
                  before the application's migrations needs --wait-for-table. If the table was dropped, run \
                  `outbox-cdc slot reset` once it is back";
    Failure::NoTable(Report::new(format!("the table {name} does not exist"), remedy))
}

fn no_match(pattern: &str) -> Failure {
    let remedy = "correct --table. A relay that starts before the application's migrations needs --wait-for-table";
    Failure::NoTable(Report::new(format!("no table matches {pattern}"), remedy))
}

impl Outbox {
    pub async fn open(sql: &Sql, mut definition: Definition, known: &[KnownTable]) -> Result<Self> {
        let Search { found, fruitless } = find_tables(sql, &definition, known).await?;
        let types = Types::load(sql).await?;
        let time_zone: String = sql.value("SELECT current_setting('TimeZone')", &[]).await?;
        let by_oid: HashMap<u32, &KnownTable> = known.iter().map(|table| (table.relation, table)).collect();
        let known: HashMap<&str, &KnownTable> = known.iter().map(|table| (table.name.as_str(), table)).collect();
        let (mut tables, mut waiting) = (Vec::new(), Vec::new());
        let loaded = Table::load(sql, &types, &found.keys().copied().collect()).await?;
        let needs_position = definition.source == Source::Wal && found.values().any(|table| table.is_matched);
        let now = if needs_position { sql.value(WAL_POSITION, &[]).await? } else { Lsn(0) };
        for table in loaded {
            let Some(Found { former_name, is_matched, is_tenant }) = found.get(&table.oid).cloned() else { continue };
            let name = former_name.unwrap_or_else(|| table.qualified.clone());
            let earlier = known.get(name.as_str());
            let source = SourceTable {
                schema: table.schema.clone(),
                name: table.name.clone(),
                qualified: name.into(),
                is_tenant,
                time_zone: time_zone.clone(),
            };
            match OutboxTable::new(&definition, table.clone(), source, is_matched) {
                Ok(mut outbox) => {
                    if let Some(earlier) = earlier.or(by_oid.get(&table.oid)) {
                        outbox.marks.is_trusted = earlier.trusts_marks;
                    }
                    if is_matched {
                        // A position from another cluster may lie ahead.
                        outbox.complete_at = by_oid.get(&table.oid).map_or(now, |known| known.complete_at.min(now));
                    }
                    tables.push(outbox);
                }
                // A tenant whose migration is half done must not stop the others.
                Err(failure) if is_matched && earlier.is_none_or(|earlier| earlier.relation != table.oid) => {
                    waiting.push(WaitingTable { table, failure, is_carried: true });
                }
                Err(failure) => return Err(failure),
            }
        }
        tables.sort_by(|one, other| one.name().cmp(other.name()));
        for typed in std::iter::once(&mut definition.table).chain(&mut definition.other_tables) {
            let name = TableName::read(typed)?;
            let is_it = |table: &&OutboxTable| TableName::read(table.name()).is_ok_and(|own| own.is_named_by(&name));
            if let Some(table) = tables.iter().filter(|table| !table.is_matched).find(is_it) {
                *typed = table.name().to_string();
            }
        }
        let unmappable = waiting.first().map(|table| table.failure.clone());
        let first_fault = fruitless.as_deref().map(no_match).or(unmappable).filter(|_| known.is_empty());
        Ok(Self { definition, tables, waiting, types, time_zone, first_fault })
    }

    /// As the slot's relay last had it.
    pub async fn of_record(sql: &Sql, record: &Record) -> Result<Self> {
        Self::open(sql, record.definition.clone(), &tables::of(sql, Some(record)).await?).await
    }

    pub fn table(&self, name: &str) -> Option<&OutboxTable> {
        let index = self.tables.binary_search_by(|table| (**table.name()).cmp(name)).ok()?;
        Some(&self.tables[index])
    }

    /// What the slot knows of the table under a former name. `None` if it knows the present one.
    pub fn before_rename<'a>(&self, table: &OutboxTable, known: &'a [KnownTable]) -> Option<&'a KnownTable> {
        if tables::find(known, table.name()).is_some() {
            return None;
        }
        known.iter().find(|it| it.relation == table.table.oid && self.table(&it.name).is_none())
    }

    pub fn all(&self) -> Vec<&OutboxTable> {
        self.tables.iter().collect()
    }

    pub fn waiting_names(&self) -> Vec<&str> {
        self.waiting.iter().map(|waiting| waiting.table.qualified.as_str()).collect()
    }

    /// Whether the definition names other tables now, or one of them has another name.
    pub async fn has_changed(&self, sql: &Sql, known: &[KnownTable]) -> Result<bool> {
        let found = match find_tables(sql, &self.definition, known).await {
            Err(Failure::NoTable(_)) => return Ok(true),
            search => search?.found,
        };
        let tables = self.tables.iter().map(|it| &it.table).chain(self.waiting.iter().map(|it| &it.table));
        let (oids, names): (Vec<u32>, Vec<&str>) = tables.map(|table| (table.oid, table.qualified.as_str())).unzip();
        if oids.len() != found.len() || !oids.iter().all(|oid| found.contains_key(oid)) {
            return Ok(true);
        }
        let query = "SELECT EXISTS (SELECT FROM unnest($1, $2) t(oid, name) JOIN pg_class c USING (oid)
                                    JOIN pg_namespace n ON n.oid = relnamespace WHERE format('%I.%I', nspname, relname) <> name)";
        sql.value(query, &[&oids, &names]).await
    }

    /// The same, or a table's columns have changed.
    pub async fn is_stale(&self, sql: &Sql, known: &[KnownTable]) -> Result<bool> {
        let now = Table::load(sql, &self.types, &self.tables.iter().map(|it| it.table.oid).collect()).await?;
        let was: HashMap<u32, &Table> = self.tables.iter().map(|it| (it.table.oid, &it.table)).collect();
        let is_same = |table: &Table| was.get(&table.oid).is_some_and(|was| was.columns == table.columns);
        Ok(!now.iter().all(is_same) || self.has_changed(sql, known).await?)
    }

    /// Takes a new table out of those that are relayed, until the failure is mended.
    pub fn set_waiting(&mut self, oid: u32, failure: Failure, is_carried: bool) {
        if let Some(place) = self.tables.iter().position(|table| table.table.oid == oid) {
            self.waiting.push(WaitingTable { table: self.tables.remove(place).table, failure, is_carried });
        }
    }

    /// The tables as `--table` names them.
    pub fn label(&self) -> String {
        self.definition.tables().cloned().collect::<Vec<_>>().join(", ")
    }

    /// A first start needs a table for each pattern, and every table mapped, or a mistyped flag would go unnoticed.
    pub fn check_is_not_empty(&self) -> Result<()> {
        match &self.first_fault {
            Some(fault) => Err(fault.clone()),
            None if self.tables.is_empty() => Err(no_match(&self.label())),
            None => Ok(()),
        }
    }
}
