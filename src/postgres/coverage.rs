//! Whether, and by which catalog rows, a publication carries each table. Nothing here locks a table.

use std::collections::HashMap;

use super::{RESET, server::Server, sql::Sql};
use crate::outbox::failure::{Failure, Result};

#[derive(Clone, Debug, Default)]
pub struct Coverage {
    /// Each catalog row that puts the table, or a parent of it, into the publication, by its oid and `xmin`. One
    /// that is dropped and made again reads differently. Empty if the table is not carried.
    pub carriers: Vec<String>,
    /// One of them is no younger than the table's name, so no row was inserted under that name without it.
    pub was_always_carried: bool,
    /// The columns that the publication lists, if it has a list.
    pub columns: Option<Vec<String>>,
    pub has_row_filter: bool,
    /// The table, its partitions and its parents: every name under which its rows can arrive.
    pub family: Vec<u32>,
    /// The relations that store its rows.
    pub leaves: Vec<Leaf>,
}

#[derive(Clone, Debug, serde::Deserialize)]
pub struct Leaf {
    pub oid: u32,
    pub qualified: String,
    /// Changes when the leaf is rewritten, as by SET LOGGED.
    pub file: u32,
    is_logged: bool,
    is_inheritance_child: bool,
}

impl Coverage {
    /// By the table's oid. A table that is gone is left out.
    pub async fn read(server: &Server, sql: &Sql, publication: &str, tables: &Vec<u32>) -> Result<HashMap<u32, Self>> {
        let (restrictions, by_schema) = match server.version {
            ..15 => ("NULL::int2[] attributes, false is_filtered", ""),
            _ => (
                "r.prattrs::int2[] attributes, r.prqual IS NOT NULL is_filtered",
                "UNION ALL
                 SELECT up.root, up.oid, 1000, concat(n.oid, ':', n.xmin, ':', d.xmin, up.path), n.xmin, NULL, false
                 FROM up JOIN pg_depend d ON d.classid = 'pg_class'::regclass AND d.objid = up.oid AND d.objsubid = 0
                                         AND d.refclassid = 'pg_namespace'::regclass
                 JOIN pg_publication_namespace n ON n.pnnspid = d.refobjid AND n.pnpubid = (SELECT oid FROM p)",
            ),
        };
        // Of several carriers, the topmost decides the columns and the row filter.
        let query = format!(
            "WITH RECURSIVE p AS (SELECT oid, xmin, puballtables FROM pg_publication WHERE pubname = $2),
             up(root, oid, height, path) AS (
                 SELECT oid, oid, 0, '' FROM unnest($1) oid
                 UNION ALL
                 SELECT root, inhparent, height + 1, concat(path, '/', i.xmin)
                 FROM up JOIN pg_class c USING (oid) JOIN pg_inherits i ON inhrelid = up.oid WHERE relispartition),
             down(root, oid) AS (
                 SELECT oid, oid FROM unnest($1) oid
                 UNION ALL
                 SELECT root, inhrelid FROM down JOIN pg_inherits ON inhparent = down.oid),
             carriers AS (
                 SELECT up.root, up.oid, height, concat(r.oid, ':', r.xmin, up.path) carrier, r.xmin since, {restrictions}
                 FROM up JOIN pg_publication_rel r ON r.prrelid = up.oid AND r.prpubid = (SELECT oid FROM p)
                 UNION ALL
                 SELECT root, root, 1000, 'all', NULL, NULL, false FROM unnest($1) root, p WHERE puballtables
                 {by_schema}),
             carried AS (
                 SELECT root, array_agg(carrier) carriers, max(coalesce(age(since), 2147483647)) age
                 FROM carriers GROUP BY root),
             topmost AS (SELECT DISTINCT ON (root) * FROM carriers ORDER BY root, height DESC),
             families AS (
                 SELECT root, array_agg(DISTINCT oid) family
                 FROM (SELECT root, oid FROM up UNION ALL SELECT root, oid FROM down) both_ways GROUP BY root),
             leaves AS (
                 SELECT root, jsonb_agg(jsonb_build_object(
                            'oid', c.oid::bigint, 'qualified', format('%s.%I', relnamespace::regnamespace, relname),
                            'file', relfilenode::bigint, 'is_logged', relpersistence = 'p' AND relkind = 'r',
                            'is_inheritance_child', c.oid <> root AND NOT relispartition) ORDER BY c.oid) leaves
                 FROM down JOIN pg_class c USING (oid) WHERE relkind <> 'p' GROUP BY root)
             SELECT root, coalesce(carriers, '{{}}'), coalesce(carried.age >= age(c.xmin), false),
                    (SELECT array_agg(attname::text) FROM pg_attribute
                     WHERE attributes IS NOT NULL AND attrelid = topmost.oid AND attnum = ANY(attributes)),
                    coalesce(is_filtered, false), family, coalesce(leaves, '[]')
             FROM families JOIN pg_class c ON c.oid = root
             LEFT JOIN carried USING (root) LEFT JOIN topmost USING (root) LEFT JOIN leaves USING (root)"
        );
        let mut found = HashMap::new();
        for row in sql.rows(&query, &[tables, &publication]).await? {
            let coverage = Self {
                carriers: row.try_get(1)?,
                was_always_carried: row.try_get(2)?,
                columns: row.try_get(3)?,
                has_row_filter: row.try_get(4)?,
                family: row.try_get(5)?,
                leaves: row.try_get::<_, tokio_postgres::types::Json<_>>(6)?.0,
            };
            found.insert(row.try_get(0)?, coverage);
        }
        Ok(found)
    }

    pub fn is_carried(&self) -> bool {
        !self.carriers.is_empty()
    }

    /// Whether the table has been carried without a break since it had these carriers.
    pub fn continues(&self, earlier: &[String]) -> bool {
        self.carriers.iter().any(|carrier| earlier.contains(carrier))
    }

    pub fn files(&self) -> Vec<u32> {
        self.leaves.iter().map(|leaf| leaf.file).collect()
    }

    /// Fails if inserts into some part of the table would not reach the slot.
    pub fn check_leaves(&self) -> Result<()> {
        self.leaves.iter().try_for_each(Leaf::check)
    }
}

impl Leaf {
    /// A condition that lets Postgres skip the other partitions, which the oid alone would not.
    pub async fn bounds_unless_empty(&self, sql: &Sql) -> Result<Option<String>> {
        let query =
            "SELECT CASE WHEN pg_relation_size($1) > 0 THEN coalesce(pg_get_partition_constraintdef($1), 'true') END";
        sql.value(query, &[&self.oid]).await
    }

    fn check(&self) -> Result<()> {
        let name = &self.qualified;
        if self.is_inheritance_child {
            let cause = format!(
                "{name} inherits from the outbox table, and a publication misses children that are added later"
            );
            return Err(Failure::operator(cause, "use declarative partitioning, as in sql/outbox_partitioned.sql"));
        }
        if !self.is_logged {
            let cause = format!("{name} is unlogged or foreign, so its rows never reach the WAL");
            return Err(Failure::operator(cause, format!("ALTER TABLE {name} SET LOGGED. If it has rows, {RESET}")));
        }
        Ok(())
    }
}
