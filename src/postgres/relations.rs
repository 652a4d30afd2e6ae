//! Decides which of the outbox's tables, if any, a relation in the WAL is.
//!
//! The catalogs do not know a parent that a table has been detached from since. The stream does: before a partition's
//! first change, pgoutput describes the parent and then the partition, and the change then names the parent.

use std::collections::HashMap;

use super::{coverage::Coverage, name::TableName, outbox::Outbox, server::Server, sql::Sql, table::Table};
use crate::outbox::{
    failure::Result,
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
    /// A partition or a parent of the table with this oid.
    Family(u32),
    /// A pattern matches it. Its rows are delivered, though the slot may know nothing else of it.
    Matched {
        source: SourceTable,
        is_ready_to_join: bool,
    },
}

pub struct Relations<'a> {
    outbox: &'a Outbox,
    /// Places in `outbox.tables`.
    by_oid: HashMap<u32, usize>,
    by_name: HashMap<(String, String), usize>,
    /// `None` for another table. A shape that cannot be mapped fails only when a row of it comes.
    layouts: HashMap<u32, Option<Result<Layout>>>,
    /// The oid and the place of the relation that was described last, if it is ours and no change has come since.
    just_described: Option<(u32, usize)>,
    last_stranger: Option<Relation>,
    /// For each relation of ours that arrives under a parent which only the stream knows: that parent, and the place.
    former_parents: HashMap<u32, (u32, usize)>,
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
            layouts: HashMap::new(),
            just_described: None,
            last_stranger: None,
            former_parents: HashMap::new(),
        }
    }

    /// `None` if the relation has not been described.
    pub fn layout_for_insert(&mut self, oid: u32) -> Option<&Option<Result<Layout>>> {
        self.note_change(Some(oid));
        self.layouts.get(&oid)
    }

    /// Takes note of the relation that a change names. A truncation has none.
    pub fn note_change(&mut self, named: Option<u32>) {
        let Some(((oid, place), named)) = self.just_described.take().zip(named) else { return };
        if let Some((parent, _)) = self.former_parents.remove(&oid)
            && self.place_under(parent).is_none()
        {
            self.layouts.insert(parent, None);
        }
        if let Some(parent) = self.last_stranger.take().filter(|stranger| stranger.oid == named) {
            self.former_parents.insert(oid, (named, place));
            self.layouts.insert(named, Some(self.layout(place, parent.columns)));
        }
    }

    fn place_under(&self, parent: u32) -> Option<usize> {
        self.former_parents.values().find(|(former, _)| *former == parent).map(|(_, place)| *place)
    }

    fn layout(&self, place: usize, columns: Vec<Column>) -> Result<Layout> {
        Layout::new(&self.outbox.tables[place].mapping, columns)
    }

    /// Returns the relation if only the catalogs can say what it is. Older WAL can know a table by an earlier name
    /// or an earlier oid.
    pub fn describe(&mut self, relation: Relation) -> Option<Relation> {
        self.just_described = None;
        let by_name = || self.by_name.get(&(relation.schema.clone(), relation.name.clone()));
        let Some(place) = self.by_oid.get(&relation.oid).or_else(by_name).copied() else { return Some(relation) };
        // The table may be renamed aside while transactions that write to it are still to come.
        self.by_oid.insert(relation.oid, place);
        self.just_described = Some((relation.oid, place));
        self.layouts.insert(relation.oid, Some(self.layout(place, relation.columns)));
        None
    }

    pub fn resolve(&mut self, relation: Relation, kinship: Kinship) {
        let oid = relation.oid;
        let layout = match kinship {
            Kinship::Stranger => {
                let layout = self.place_under(oid).map(|place| self.layout(place, relation.columns.clone()));
                self.last_stranger = Some(relation);
                layout
            }
            Kinship::Family(table) => {
                let place = self.by_oid.get(&table).copied();
                self.just_described = place.map(|place| (oid, place));
                place.map(|place| self.layout(place, relation.columns))
            }
            // One that is no outbox yet is sent from the table once it is.
            Kinship::Matched { source, .. } => {
                let mapping = Mapping::resolve(&self.outbox.definition, source, &relation.columns).ok();
                mapping.map(|mapping| Layout::new(&mapping, relation.columns))
            }
        };
        self.layouts.insert(oid, layout);
    }
}

pub async fn look_up(server: &Server, sql: &Sql, outbox: &Outbox, relation: &Relation) -> Result<Kinship> {
    // Not pg_partition_tree, which locks every partition. Rows of a table that the outbox merely inherits from are
    // that table's own.
    let query = "
        WITH RECURSIVE up(oid) AS (SELECT $1 UNION SELECT inhparent FROM pg_inherits JOIN up ON inhrelid = oid),
                     down(oid) AS (SELECT $1 UNION SELECT inhrelid FROM pg_inherits JOIN down ON inhparent = down.oid
                                                   JOIN pg_class c ON c.oid = inhrelid WHERE relispartition)
        SELECT oid FROM (TABLE up UNION TABLE down) family";
    for oid in sql.values::<u32>(query, &[&relation.oid]).await? {
        if outbox.tables.iter().any(|table| table.table.oid == oid) {
            return Ok(Kinship::Family(oid));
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
        let has_been_tried =
            outbox.waiting.iter().any(|waiting| waiting.table.oid == relation.oid && waiting.is_carried);
        let source = SourceTable {
            schema: relation.schema.clone(),
            name: relation.name.clone(),
            qualified: row.try_get::<_, &str>(0)?.into(),
            is_tenant: pattern.has_schema_pattern(),
            time_zone: outbox.time_zone.clone(),
        };
        let is_ready_to_join = row.try_get(1)? && coverage.values().any(Coverage::is_carried) && !has_been_tried;
        return Ok(Kinship::Matched { source, is_ready_to_join });
    }
    Ok(Kinship::Stranger)
}
