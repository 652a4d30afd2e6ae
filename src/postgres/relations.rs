//! Decides which of the outbox's tables, if any, a relation in the WAL is.
//!
//! A table that is a partition of another published table arrives under that parent's name, as all its siblings do. The
//! catalogs cannot say whose such a row was. The stream can, up to a point: before a partition's first change, pgoutput
//! describes the parent and then the partition, and the change then names the parent.

use std::collections::HashMap;

use super::{RESET, coverage::Coverage, name::TableName, outbox::Outbox, server::Server, sql::Sql, table::Table};
use crate::outbox::{
    failure::{Failure, Report, Result},
    lsn::Lsn,
    mapping::{Mapping, SourceTable},
    role::Column,
    row::Layout,
};

/// A relation as pgoutput describes it, which is as it was when the rows were written.
pub struct Relation {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    pub columns: Vec<Column>,
}

/// What the catalogs say about a relation that is none of the outbox's tables by its oid or its name.
pub enum Kinship {
    Stranger,
    /// A partition of the table with this oid.
    Partition(u32),
    /// A pattern matches it. Its rows are delivered, though the slot may know nothing else of it.
    Matched {
        source: SourceTable,
        is_ready_to_join: bool,
    },
}

/// `None` for rows that are passed over. A shape that cannot be mapped fails only when a row of it comes.
type Reading = Option<Result<Layout>>;

struct Described {
    relation: Relation,
    /// Its table's place in `outbox.tables`.
    place: Option<usize>,
    /// It is no part of an outbox, and no pattern matches it.
    is_stranger: bool,
    reading: Reading,
    /// Stands in for `reading` in the transactions that committed before this position.
    earlier: Option<(Lsn, Reading)>,
}

pub struct Relations<'a> {
    outbox: &'a Outbox,
    /// Places in `outbox.tables`.
    by_oid: HashMap<u32, usize>,
    by_name: HashMap<(String, String), usize>,
    described: HashMap<u32, Described>,
    /// The relations that were described since the last change.
    just_described: Vec<u32>,
    /// For each partition that has arrived under a stranger's name: that stranger.
    parents: HashMap<u32, u32>,
    /// The parent that the last change named, if that change was known to be one partition's.
    provisional: Option<u32>,
    /// The first column that messages are made from, and that one of the tables was described without.
    pub absent_column: Option<String>,
    /// Whether one of the tables was described in a shape that its mapping cannot read.
    pub has_unreadable_shape: bool,
}

impl<'a> Relations<'a> {
    pub fn new(outbox: &'a Outbox) -> Self {
        let (mut by_oid, mut by_name) = (HashMap::new(), HashMap::new());
        for (place, table) in outbox.tables.iter().enumerate() {
            by_oid.insert(table.table.oid, place);
            by_name.insert((table.table.schema.clone(), table.table.name.clone()), place);
            if let Some(former) = TableName::read(table.name()).ok().and_then(|name| name.schema_and_table()) {
                by_name.insert(former, place);
            }
        }
        Self {
            outbox,
            by_oid,
            by_name,
            described: HashMap::new(),
            just_described: Vec::new(),
            parents: HashMap::new(),
            provisional: None,
            absent_column: None,
            has_unreadable_shape: false,
        }
    }

    /// `None` if the relation has not been described. `commit` is that of the row's transaction.
    pub fn layout_for_insert(&mut self, oid: u32, commit: Option<Lsn>) -> Option<&Reading> {
        self.note_change(Some(oid));
        let described = self.described.get(&oid)?;
        Some(match &described.earlier {
            Some((end, reading)) if commit.is_some_and(|commit| commit < *end) => reading,
            _ => &described.reading,
        })
    }

    /// Takes note of the relation that a change names. A truncation has none.
    pub fn note_change(&mut self, named: Option<u32>) {
        if let Some(parent) = self.provisional.take() {
            self.attribute(parent, None);
        }
        let Some((named, leaf)) = named.zip(self.just_described.pop()) else { return self.just_described.clear() };
        let is_under_parent = self.just_described.pop() == Some(named) && leaf != named;
        self.just_described.clear();
        if let Some(former) = self.parents.remove(&leaf).filter(|former| *former != named) {
            self.attribute(former, None);
        }
        if is_under_parent && self.described.get(&named).is_some_and(|parent| parent.is_stranger) {
            self.parents.insert(leaf, named);
            self.attribute(named, Some(leaf));
            self.provisional = Some(named);
        }
    }

    /// Decides whose the rows are that name the parent: those of the `leaf`, or else of any partition seen under it.
    fn attribute(&mut self, parent: u32, leaf: Option<u32>) {
        let seen = self.parents.iter().filter(|(oid, its)| **its == parent && leaf.is_none_or(|leaf| leaf == **oid));
        let mut places = seen.map(|(oid, _)| self.described.get(oid).and_then(|leaf| leaf.place));
        let place = places.next().flatten();
        let is_mixed = places.any(|other| other != place);
        let Some(described) = self.described.get_mut(&parent).filter(|parent| parent.is_stranger) else { return };
        let relation = &described.relation;
        described.reading = match is_mixed {
            true => Some(Err(mixed_rows(relation))),
            false => place.map(|place| Layout::new(&self.outbox.tables[place].mapping, relation.columns.clone())),
        };
    }

    /// Returns the relation if only the catalogs can say what it is. Older WAL can know a table by an earlier name
    /// or an earlier oid.
    pub fn describe(&mut self, relation: Relation) -> Option<Relation> {
        self.just_described.push(relation.oid);
        let by_name = || self.by_name.get(&(relation.schema.clone(), relation.name.clone()));
        let Some(place) = self.by_oid.get(&relation.oid).or_else(by_name).copied() else { return Some(relation) };
        // The table may be renamed aside while transactions that write to it are still to come.
        self.by_oid.insert(relation.oid, place);
        let described = self.of_table(relation, place);
        self.described.insert(described.relation.oid, described);
        None
    }

    pub fn resolve(&mut self, relation: Relation, kinship: Kinship) {
        let oid = relation.oid;
        let other = |relation, reading| Described { relation, place: None, is_stranger: false, reading, earlier: None };
        let described = match kinship {
            Kinship::Stranger => Described { is_stranger: true, ..other(relation, None) },
            Kinship::Partition(table) => match self.by_oid.get(&table).copied() {
                Some(place) => self.of_table(relation, place),
                None => other(relation, None),
            },
            Kinship::Matched { source, .. } => {
                let reading = self.by_own_columns(source, &relation);
                other(relation, reading)
            }
        };
        self.described.insert(oid, described);
        self.attribute(oid, None);
    }

    fn of_table(&mut self, relation: Relation, place: usize) -> Described {
        let table = &self.outbox.tables[place];
        if self.absent_column.is_none() {
            let mut read = table.table.columns.iter().map(|it| &it.name).filter(|name| table.mapping.reads(name));
            self.absent_column = read.find(|name| relation.columns.iter().all(|it| it.name != **name)).cloned();
        }
        let layout = Layout::new(&table.mapping, relation.columns.clone());
        self.has_unreadable_shape |= layout.is_err();
        let earlier =
            layout.is_err().then(|| (table.complete_at, self.by_own_columns(table.mapping.source.clone(), &relation)));
        Described { relation, place: Some(place), is_stranger: false, reading: Some(layout), earlier }
    }

    /// For a table that is still being made. One that is no outbox yet is sent from the table once it is.
    fn by_own_columns(&self, source: SourceTable, relation: &Relation) -> Reading {
        let mapping = Mapping::resolve(&self.outbox.definition, source, &relation.columns).ok()?;
        Some(Layout::new(&mapping, relation.columns.clone()))
    }
}

fn mixed_rows(Relation { schema, name, .. }: &Relation) -> Failure {
    Failure::Unmappable(Report::new(
        format!(
            "Postgres sends the outbox's rows and another table's under the name of their parent {schema}.{name}, \
             and does not say whose this row is"
        ),
        format!(
            "if all its partitions are the outbox, name the parent with --table. Otherwise detach the outbox from it, \
             and start the relay again; if that stops at the same row, {RESET}"
        ),
    ))
}

pub async fn look_up(server: &Server, sql: &Sql, outbox: &Outbox, relation: &Relation) -> Result<Kinship> {
    let query =
        "WITH RECURSIVE up(oid) AS (SELECT $1 UNION SELECT inhparent FROM pg_inherits JOIN up ON inhrelid = oid)
                 TABLE up";
    for oid in sql.values::<u32>(query, &[&relation.oid]).await? {
        if outbox.tables.iter().any(|table| table.table.oid == oid) {
            return Ok(Kinship::Partition(oid));
        }
    }
    for typed in outbox.definition.tables() {
        let pattern = TableName::read(typed)?;
        if !pattern.is_pattern() || !Table::matches(sql, &pattern, &relation.schema, &relation.name).await? {
            continue;
        }
        let query = "SELECT format('%I.%I', $1, $2),
                            EXISTS (SELECT FROM pg_class WHERE oid = $3 AND relname = $2 AND NOT relispartition
                                       AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = $1))";
        let row = sql.row(query, &[&relation.schema, &relation.name, &relation.oid]).await?;
        let coverage = Coverage::read(server, sql, &outbox.definition.publication, &vec![relation.oid]).await?;
        let waiting = outbox.waiting.iter().find(|waiting| waiting.table.oid == relation.oid);
        let has_been_tried = waiting.is_some_and(|waiting| waiting.is_carried);
        // Its messages are set aside by name, and it may have had another when the row was written.
        let qualified = waiting.map_or(row.try_get::<_, &str>(0)?, |waiting| waiting.table.qualified.as_str());
        let source = SourceTable {
            schema: relation.schema.clone(),
            name: relation.name.clone(),
            qualified: qualified.into(),
            is_tenant: pattern.has_schema_pattern(),
            time_zone: outbox.time_zone.clone(),
        };
        let is_ready_to_join = row.try_get(1)? && coverage.values().any(Coverage::is_carried) && !has_been_tried;
        return Ok(Kinship::Matched { source, is_ready_to_join });
    }
    Ok(Kinship::Stranger)
}
