//! What the catalogs say about the outbox table.

use tokio_postgres::types::Type;

use super::{name::TableName, sql::Sql, types::Types};
use crate::outbox::{
    failure::{Failure, Result},
    role::{Column, Kind},
};

#[derive(Clone, Debug)]
pub struct Table {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    /// Schema-qualified and quoted.
    pub qualified: String,
    pub columns: Vec<Column>,
    /// Columns that the server fills in.
    pub defaulted: Vec<String>,
    pub is_partitioned: bool,
    types: Types,
}

/// A relation that stores rows: the table itself, or one of its partitions.
#[derive(Clone, Debug)]
pub struct Leaf {
    pub oid: u32,
    pub qualified: String,
    /// The transaction that last attached it, or a partition above it. 0 for the table itself.
    pub attached_by: u32,
    /// No row can have got into it unseen. Either it was created as a partition, as were those above it, and
    /// has its first file; or the publication names it, and Postgres then does not let it become unlogged.
    pub is_pristine: bool,
    /// Changes when the partition is rewritten, as by SET LOGGED, which gives every row a new transaction id.
    pub file: u32,
    is_logged: bool,
    is_inheritance_child: bool,
}

impl Table {
    pub async fn find(sql: &Sql, name: &str) -> Result<Option<Self>> {
        let parsed = TableName::read(name)?;
        let query = "
            SELECT c.oid, n.nspname::text, c.relname::text, format('%I.%I', n.nspname, c.relname), c.relkind::text
            FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
            WHERE c.oid = coalesce(to_regclass($1), to_regclass($2))";
        let names = [(&parsed.folded() as _, Type::TEXT), (&parsed.verbatim() as _, Type::TEXT)];
        let Some(row) = sql.query_typed_opt(query, &names).await? else { return Ok(None) };
        let mut table = Self {
            oid: row.try_get(0)?,
            schema: row.try_get(1)?,
            name: row.try_get(2)?,
            qualified: row.try_get(3)?,
            is_partitioned: row.try_get::<_, &str>(4)? == "p",
            columns: Vec::new(),
            defaulted: Vec::new(),
            types: Types::load(sql).await?,
        };
        if !table.is_partitioned && row.try_get::<_, &str>(4)? != "r" {
            return Err(Failure::operator(
                format!("{} is not a table", table.qualified),
                "name the outbox table with --table",
            ));
        }
        let query = "SELECT a.attname::text, a.atttypid, coalesce(nullif(t.typbasetype, 0), t.oid), a.atthasdef
                     FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
                     WHERE a.attrelid = $1 AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum";
        for row in sql.query_typed(query, &[(&table.oid, Type::OID)]).await? {
            let column = Column { name: row.try_get(0)?, kind: table.kind_of(row.try_get(2)?) };
            table.defaulted.extend(row.try_get::<_, bool>(3)?.then(|| column.name.clone()));
            table.columns.push(column);
        }
        Ok(Some(table))
    }

    pub fn kind_of(&self, type_oid: u32) -> Kind {
        self.types.kind_of(type_oid)
    }

    /// Reads only catalogs, so it does not queue behind a lock on the table.
    pub async fn leaves(&self, sql: &Sql, publication: &str) -> Result<Vec<Leaf>> {
        // ATTACH PARTITION updates the catalog row of every column but the system ones. A column whose row was
        // written by the same command as theirs shows that the table has never been attached that way.
        let query = "
            WITH RECURSIVE tree(oid, attached_by, born_attached) AS (
                SELECT $1, NULL::xid, true
                UNION ALL
                SELECT i.inhrelid,
                       CASE WHEN age(tree.attached_by) < age(i.xmin) THEN tree.attached_by ELSE i.xmin END,
                       tree.born_attached AND EXISTS (
                           SELECT FROM pg_attribute system JOIN pg_attribute own USING (attrelid)
                           WHERE attrelid = i.inhrelid AND system.attnum = -1 AND own.attnum > 0
                             AND own.xmin = system.xmin AND own.cmin = system.cmin
                             AND own.xmax = '0' AND system.xmax = '0')
                FROM pg_inherits i JOIN tree ON tree.oid = i.inhparent)
            SELECT c.oid, format('%s.%I', c.relnamespace::regnamespace, c.relname),
                   coalesce(tree.attached_by::text::oid, 0),
                   tree.born_attached AND c.relfilenode = c.oid
                   OR c.oid = $1 AND EXISTS (SELECT FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid
                                             WHERE prrelid = $1 AND pubname = $2),
                   c.relpersistence = 'p' AND c.relkind = 'r', c.oid <> $1 AND NOT c.relispartition, c.relfilenode
            FROM tree JOIN pg_class c USING (oid) WHERE c.relkind <> 'p'";
        let rows = sql.query_typed(query, &[(&self.oid, Type::OID), (&publication, Type::TEXT)]).await?;
        let leaves = rows.iter().map(|row| {
            Ok(Leaf {
                oid: row.try_get(0)?,
                qualified: row.try_get(1)?,
                attached_by: row.try_get(2)?,
                is_pristine: row.try_get(3)?,
                is_logged: row.try_get(4)?,
                is_inheritance_child: row.try_get(5)?,
                file: row.try_get(6)?,
            })
        });
        leaves.collect()
    }
}

impl Leaf {
    /// Fails if inserts here would not reach the slot.
    pub fn check(&self) -> Result<()> {
        let name = &self.qualified;
        if self.is_inheritance_child {
            let cause = format!(
                "{name} inherits from the outbox table, and a publication misses children that are added later"
            );
            return Err(Failure::operator(cause, "use declarative partitioning, as in sql/outbox_partitioned.sql"));
        }
        if !self.is_logged {
            let cause = format!("{name} is unlogged or foreign, so its rows never reach the WAL");
            let remedy = format!("ALTER TABLE {name} SET LOGGED; if it has rows, `outbox-cdc slot reset` sends them");
            return Err(Failure::operator(cause, remedy));
        }
        Ok(())
    }
}
