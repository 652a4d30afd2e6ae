//! A definition resolved against one real table, and the SQL that follows from it.
//!
//! Every expression here calls the table `t`.

use std::{collections::HashSet, sync::Arc};

use super::{
    batches::{self, Batches, LEAVES},
    identifier,
    marks::Marks,
    sql::Sql,
    table::Table,
};
use crate::outbox::{
    definition::Definition,
    failure::{Failure, Result},
    lsn::Lsn,
    mapping::{Mapping, SourceTable},
    receipt::{CHECKSUM_BYTES, IdKind},
    role::{Kind, Role},
    shard::Shard,
};

#[derive(Clone, Debug)]
pub struct OutboxTable {
    pub table: Table,
    pub mapping: Mapping,
    pub marks: Marks,
    /// The shard's condition, as the publication has it.
    pub row_filter: Option<String>,
    /// A pattern matched it, so it may come and go.
    pub is_matched: bool,
    /// Rows that committed before this are sent from the table if the slot has them in a shape that is of no use.
    pub complete_at: Lsn,
}

/// The first byte of the aggregate id's hash, as `Shard::owns` computes it. `None` if the type cannot be hashed.
pub fn shard_bucket(column: &str, kind: Kind) -> Option<String> {
    let key = match kind {
        Kind::Text => column.to_owned(),
        Kind::Uuid => format!("uuid_send({column})"),
        Kind::Integer => format!("int8send({column})"),
        _ => return None,
    };
    Some(format!("coalesce(get_byte(decode(md5({key}), 'hex'), 0), 0)"))
}

pub fn in_shard(bucket: &str, shard: Shard) -> String {
    format!("{bucket} % {} = {}", shard.count, shard.index)
}

/// A value as its type's output function renders it and as pgoutput sends it, which a cast to text is not.
pub fn rendered_bytes(column: &str) -> String {
    let encoding = "CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END::name";
    format!("convert_to(concat({column}), {encoding})")
}

impl OutboxTable {
    pub fn new(definition: &Definition, table: Table, source: SourceTable, is_matched: bool) -> Result<Self> {
        let resolve = || {
            let mapping = Mapping::resolve(definition, source, &table.columns)?;
            let marks = Marks::resolve(definition, &table, &mapping)?;
            Ok::<_, Failure>((mapping, marks))
        };
        let (mapping, marks) = resolve().map_err(|failure| failure.during(&table.qualified))?;
        let mut outbox = Self { table, mapping, marks, row_filter: None, is_matched, complete_at: Lsn(0) };
        if let Some(shard) = definition.shard {
            outbox.row_filter = Some(in_shard(&outbox.shard_bucket()?, shard));
        }
        Ok(outbox)
    }

    /// The name under which the slot knows the table. It differs from the table's own after a rename.
    pub fn name(&self) -> &Arc<str> {
        &self.mapping.source.qualified
    }

    /// Has no `t.` in it, so that it can be a publication's row filter.
    pub fn shard_bucket(&self) -> Result<String> {
        let key = self.mapping.require(Role::AggregateId)?;
        shard_bucket(&identifier(&key.name), key.kind).ok_or_else(|| {
            let cause = format!("--shard cannot hash {}, which is not text, a uuid or an integer", key.name);
            Failure::operator(cause, "name another column with --column aggregate_id=NAME")
        })
    }

    pub fn column(&self, role: Role) -> Option<String> {
        self.required(role).ok()
    }

    pub fn required(&self, role: Role) -> Result<String> {
        let column = self.mapping.require(role).map_err(|failure| failure.during(&self.table.qualified))?;
        Ok(format!("t.{}", identifier(&column.name)))
    }

    pub fn id_kind(&self) -> IdKind {
        self.mapping.roles.get(&Role::Id).map_or(IdKind::Text, |column| IdKind::of(column.kind))
    }

    /// The id as a receipt has it.
    pub fn id_text(&self) -> String {
        format!("concat({})", self.column(Role::Id).unwrap_or_default())
    }

    /// `receipt::checksum` in SQL, where receipts of this table have one.
    pub fn checksum(&self) -> Option<String> {
        let is_needed = self.id_kind().needs_checksum(self.column(Role::CreatedAt).is_some());
        let payload = self.mapping.payload_column().filter(|_| is_needed)?;
        let bytes = rendered_bytes(&format!("t.{}", identifier(&payload.name)));
        Some(format!(
            "(SELECT ('x' || left(md5(substring(b FOR {CHECKSUM_BYTES})
                                      || substring(b FROM greatest({CHECKSUM_BYTES}, length(b) - {CHECKSUM_BYTES}) + 1)),
                                  8))::bit(32)::int
              FROM (SELECT {bytes} b OFFSET 0) payload)"
        ))
    }

    /// A condition that the role's column equals `text`, an SQL expression, in a form that an index can serve. A
    /// text that the column's type cannot hold matches nothing.
    pub fn equals(&self, role: Role, text: &str) -> Result<String> {
        let (column, value) = self.comparable(role, text)?;
        Ok(format!("{column} = {value}"))
    }

    /// The same for each element of `texts`, an SQL `text[]`.
    pub fn is_among(&self, role: Role, texts: &str) -> Result<String> {
        let (column, value) = self.comparable(role, "v")?;
        Ok(format!("{column} IN (SELECT {value} FROM unnest({texts}) v)"))
    }

    fn comparable(&self, role: Role, text: &str) -> Result<(String, String)> {
        let column = self.required(role)?;
        let typed = |kind: &str, pattern: &str| format!("CASE WHEN {text} ~* '{pattern}' THEN {text} END::{kind}");
        Ok(match self.mapping.require(role)?.kind {
            Kind::Uuid => (column, typed("uuid", "^([0-9a-f]{4}-?){7}[0-9a-f]{4}$")),
            Kind::Integer => {
                let fits = format!(
                    "{text} ~ '^-?[0-9]{{1,19}}$' AND lpad(ltrim({text}, '-'), 19, '0') COLLATE \"C\" <= '{}'
                     OR {text} = '{}'",
                    i64::MAX,
                    i64::MIN
                );
                (column, format!("CASE WHEN {fits} THEN {text} END::bigint"))
            }
            Kind::Text => (column, text.into()),
            Kind::Padded => (column, format!("{text}::bpchar")),
            // A receipt has the bytes in hexadecimal, and a person types the text that they spell.
            Kind::Bytes => (
                column,
                format!(
                    "CASE WHEN {text} ~ '^[\\\\]x([0-9a-f][0-9a-f])*$' THEN decode(substr({text}, 3), 'hex')
                          ELSE convert_to({text}, 'UTF8') END"
                ),
            ),
            _ => (format!("concat({column})"), text.into()),
        })
    }

    /// A condition on the creation time that lets Postgres skip partitions. Both bounds are `timestamptz`.
    pub fn created_between(&self, oldest: &str, newest: &str) -> Option<String> {
        let created = self.column(Role::CreatedAt).filter(|_| self.table.is_partitioned)?;
        // An hour of slack, for a time without a zone that falls where the clocks change.
        Some(format!("{created} BETWEEN {oldest} - interval '1 hour' AND {newest} + interval '1 hour'"))
    }

    pub fn in_shard(&self) -> &str {
        self.row_filter.as_deref().unwrap_or("true")
    }

    pub fn creation_time_has_zone(&self) -> bool {
        self.mapping.roles.get(&Role::CreatedAt).is_some_and(|column| self.table.details(&column.name).has_zone)
    }

    /// Those of the ids that some row has.
    pub async fn present(&self, sql: &Sql, batches: &mut Batches, ids: &[&str]) -> Result<HashSet<String>> {
        let (mut ids, mut is_wanted) = (ids.to_vec(), self.is_among(Role::Id, "$1")?);
        // Postgres takes a constant array through the index in order, which is several times faster for random ids.
        if self.id_kind() == IdKind::Uuid && !self.table.is_partitioned {
            ids.retain(|id| id.parse::<uuid::fmt::Hyphenated>().is_ok());
            is_wanted = format!("{} = ANY($1::uuid[])", self.required(Role::Id)?);
        }
        let query = format!("SELECT {} FROM {} t WHERE {is_wanted}", self.id_text(), self.table.qualified);
        let (mut rest, mut present) = (&ids[..], HashSet::new());
        while !rest.is_empty() {
            let look = async |size: usize| {
                let batch = rest[..size.min(rest.len())].to_vec();
                Ok((batch.len(), sql.values::<String>(&query, &[&batch]).await?))
            };
            let (count, found) = batches.run(sql, "BEGIN", look).await?;
            present.extend(found);
            rest = &rest[count..];
        }
        Ok(present)
    }

    /// Whether its name still leads to it.
    pub async fn exists(&self, sql: &Sql) -> Result<bool> {
        sql.value("SELECT to_regclass($1) IS NOT DISTINCT FROM $2", &[&self.table.qualified, &self.table.oid]).await
    }

    pub async fn is_dropped(&self, sql: &Sql) -> Result<bool> {
        sql.value("SELECT NOT EXISTS (SELECT FROM pg_class WHERE oid = $1)", &[&self.table.oid]).await
    }

    /// Fails unless the role sees every row.
    async fn check_readable(&self, sql: &Sql, user: &str) -> Result<()> {
        let (table, user) = (&self.table.qualified, identifier(user));
        let Err(failure) = sql.script(&format!("SELECT t.*, t.xmin FROM {table} t LIMIT 0")).await else {
            return Ok(());
        };
        let mut remedy =
            format!("GRANT SELECT ON {table} TO {user}; under row-level security also ALTER ROLE {user} BYPASSRLS");
        let query = "SELECT FROM pg_class WHERE oid = $1 AND NOT has_schema_privilege(relnamespace, 'USAGE')";
        if matches!(failure, Failure::Denied(_)) && sql.optional_row(query, &[&self.table.oid]).await?.is_some() {
            remedy = format!("GRANT USAGE ON SCHEMA {} TO {user}; {remedy}", identifier(&self.table.schema));
        }
        Err(failure.if_denied(remedy))
    }
}

/// Fails unless the role sees every row of each table. Only those that the catalogs leave in doubt are tried.
pub async fn check_readable(sql: &Sql, tables: &[&OutboxTable], user: &str) -> Result<()> {
    let query = "SELECT oid FROM pg_class WHERE oid = ANY($1) AND NOT relrowsecurity
                    AND has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(oid, 'SELECT')";
    let oids: Vec<u32> = tables.iter().map(|outbox| outbox.table.oid).collect();
    let readable: HashSet<u32> = sql.values(query, &[&oids]).await?.into_iter().collect();
    for outbox in tables.iter().filter(|outbox| !readable.contains(&outbox.table.oid)) {
        outbox.check_readable(sql, user).await?;
    }
    Ok(())
}

/// Fails if a reader of one of the tables would wait for a lock until the session's `lock_timeout`.
pub async fn check_unlocked(sql: &Sql, tables: &[&OutboxTable]) -> Result<()> {
    let oids: Vec<u32> = tables.iter().map(|outbox| outbox.table.oid).collect();
    // Measuring a relation takes a reader's lock on it for a moment.
    sql.execute(&format!("{LEAVES} SELECT count(pg_relation_size(oid)) FROM leaves"), &[&oids]).await.map(drop)
}

/// Counts the rows that meet each table's condition, in short statements that write nothing.
pub async fn count(
    sql: &Sql,
    tables: &[&OutboxTable],
    condition: impl Fn(&OutboxTable) -> Result<String>,
) -> Result<u64> {
    let mut total = 0;
    let blocks = batches::blocks(sql, tables.iter().map(|outbox| outbox.table.oid).collect()).await?;
    for (outbox, blocks) in tables.iter().zip(blocks) {
        let query = format!("SELECT count(*) FROM {} t WHERE {}", outbox.table.qualified, condition(outbox)?);
        let count = async |range: &str| sql.value::<i64>(&format!("{query} AND {range}"), &[]).await;
        total += batches::over_blocks(sql, "BEGIN", blocks, count).await?.iter().sum::<i64>() as u64;
    }
    Ok(total)
}
