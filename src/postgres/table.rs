//! What the catalogs say about a table. Nothing here locks it.

use std::collections::HashMap;

use super::{name::TableName, sql::Sql, types::Types};
use crate::outbox::{
    failure::{Failure, Result},
    role::Column,
};

#[derive(Clone, Debug)]
pub struct Table {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    /// Schema-qualified and quoted.
    pub qualified: String,
    pub is_partitioned: bool,
    pub columns: Vec<Column>,
    /// By column name, for those that have anything to say.
    details: HashMap<String, Details>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Details {
    /// It has a default, or is NOT NULL.
    pub is_set_at_insert: bool,
    pub has_zone: bool,
    pub generated: Option<Generated>,
    /// An enum's values.
    pub labels: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Generated {
    Stored,
    Virtual,
}

/// The first version that can publish a stored generated column.
pub const GENERATED_COLUMNS: i32 = 18;
/// The schemas that a `*` never matches.
const SYSTEM_SCHEMAS: &str = "nspname ~ '^pg_' OR nspname IN ('information_schema', 'outbox_cdc')";

impl Table {
    /// The tables that a `--table` names now: at most one, unless it is a pattern.
    pub async fn find(sql: &Sql, name: &TableName) -> Result<Vec<u32>> {
        if !name.is_pattern() {
            let query = "SELECT oid FROM pg_class WHERE oid = coalesce(to_regclass($1), to_regclass($2))";
            return sql.values(query, &[&name.folded(), &name.verbatim()]).await;
        }
        let (schema, table) = name.like();
        let query = format!(
            "SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
             WHERE coalesce(nspname LIKE $1, nspname = current_schema()) AND relname LIKE $2
               AND relkind IN ('r', 'p') AND NOT relispartition AND NOT ({SYSTEM_SCHEMAS})"
        );
        sql.values(&query, &[&schema, &table]).await
    }

    /// Whether a pattern matches a name, which need not be that of a table that exists.
    pub async fn matches(sql: &Sql, pattern: &TableName, schema: &str, name: &str) -> Result<bool> {
        let query = format!(
            "SELECT coalesce(nspname LIKE $1, nspname = current_schema()) AND $4 LIKE $2 AND NOT ({SYSTEM_SCHEMAS})
             FROM (SELECT $3 nspname) n"
        );
        let (schemas, tables) = pattern.like();
        sql.value(&query, &[&schemas, &tables, &schema, &name]).await
    }

    /// Those of the tables that exist, by name.
    pub async fn load(sql: &Sql, types: &Types, oids: &Vec<u32>) -> Result<Vec<Self>> {
        let query = "
            SELECT c.oid, nspname::text, relname::text, format('%I.%I', nspname, relname), relkind::text,
                   coalesce(a.names, '{}'), coalesce(a.types, '{}'), coalesce(a.defaults, '{}'),
                   coalesce(a.generated, '{}'), coalesce(a.labels, '{}'), coalesce(a.zoned, '{}')
            FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace, LATERAL (
                SELECT array_agg(attname::text ORDER BY attnum) names, array_agg(atttypid ORDER BY attnum) types,
                       array_agg(atthasdef OR attnotnull ORDER BY attnum) defaults,
                       array_agg(attgenerated::text ORDER BY attnum) generated,
                       array_agg(attname::text) FILTER (WHERE CASE WHEN atttypid < 16384 THEN atttypid ELSE (
                           SELECT typbasetype FROM pg_type WHERE oid = atttypid) END = 'timestamptz'::regtype) zoned,
                       array_agg(CASE WHEN atttypid >= 16384 THEN (
                           SELECT jsonb_agg(enumlabel ORDER BY enumsortorder) FROM pg_type t
                           JOIN pg_enum ON enumtypid IN (t.oid, t.typbasetype) WHERE t.oid = atttypid) END
                           ORDER BY attnum) labels
                FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) a
            WHERE c.oid = ANY($1) ORDER BY 2, 3";
        sql.rows(query, &[oids]).await?.iter().map(|row| Self::from_row(row, types)).collect()
    }

    fn from_row(row: &tokio_postgres::Row, types: &Types) -> Result<Self> {
        let qualified: String = row.try_get(3)?;
        let kind: &str = row.try_get(4)?;
        if kind != "r" && kind != "p" {
            return Err(Failure::operator(format!("{qualified} is not a table"), "name the outbox table with --table"));
        }
        let names: Vec<String> = row.try_get(5)?;
        let type_oids: Vec<u32> = row.try_get(6)?;
        let defaults: Vec<bool> = row.try_get(7)?;
        let generated: Vec<&str> = row.try_get(8)?;
        let labels: Vec<Option<tokio_postgres::types::Json<Vec<String>>>> = row.try_get(9)?;
        let zoned: Vec<&str> = row.try_get(10)?;
        let mut details = HashMap::new();
        for (((name, is_set_at_insert), generated), labels) in names.iter().zip(defaults).zip(generated).zip(labels) {
            let generated = match generated {
                "" => None,
                "s" => Some(Generated::Stored),
                _ => Some(Generated::Virtual),
            };
            let labels = labels.map(|json| json.0).unwrap_or_default();
            let found = Details { is_set_at_insert, has_zone: zoned.contains(&name.as_str()), generated, labels };
            if found != Details::default() {
                details.insert(name.clone(), found);
            }
        }
        let columns = names.into_iter().zip(type_oids).map(|(name, oid)| Column { name, kind: types.kind_of(oid) });
        Ok(Self {
            oid: row.try_get(0)?,
            schema: row.try_get(1)?,
            name: row.try_get(2)?,
            qualified,
            is_partitioned: kind == "p",
            columns: columns.collect(),
            details,
        })
    }

    /// Fails if no publication on that version of Postgres could carry the column.
    pub fn check_can_publish(&self, column: &str, version: i32) -> Result<()> {
        match self.details(column).generated {
            None => Ok(()),
            Some(Generated::Stored) if version >= GENERATED_COLUMNS => Ok(()),
            Some(_) => Err(Failure::operator(
                format!("the column {column} is generated, and only stored ones can be published, from Postgres 18 on"),
                "fill it with a default or a trigger, or name another with --column",
            )),
        }
    }

    pub fn details(&self, column: &str) -> Details {
        self.details.get(column).cloned().unwrap_or_default()
    }
}
