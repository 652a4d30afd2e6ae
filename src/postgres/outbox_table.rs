//! A definition resolved against the real table, and the SQL that follows from it.
//!
//! Every expression here calls the table `t`.

use super::{
    identifier,
    sql::Sql,
    table::{Leaf, Table},
};
use crate::outbox::{
    definition::Definition,
    failure::{Failure, Result},
    mapping::{Mapping, SourceTable},
    role::{Kind, Role},
};

/// The next transaction id, as a number.
pub const NEXT_TRANSACTION: &str = "(SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint)";

/// A row's `xmin` widened to 64 bits. After wraparound an old row can only seem newer, and so less
/// surely delivered, than it is.
pub fn row_transaction() -> String {
    format!("({NEXT_TRANSACTION} - (({NEXT_TRANSACTION} - t.xmin::text::bigint) & 4294967295))")
}

#[derive(Clone, Debug)]
pub struct OutboxTable {
    pub table: Table,
    pub leaves: Vec<Leaf>,
    pub mapping: Mapping,
    pub definition: Definition,
    /// The shard's condition, as the publication has it.
    pub row_filter: Option<String>,
}

impl OutboxTable {
    pub async fn open(sql: &Sql, mut definition: Definition) -> Result<Self> {
        let table = Table::find(sql, &definition.table).await?.ok_or_else(|| {
            let remedy = "name the outbox table with --table, or create it with `outbox-cdc init`; \
                          if it was dropped, `outbox-cdc slot reset` is needed afterwards";
            Failure::operator(format!("the table {} does not exist", definition.table), remedy)
        })?;
        definition.table.clone_from(&table.qualified);
        let source = SourceTable {
            schema: table.schema.clone(),
            name: table.name.clone(),
            qualified: table.qualified.as_str().into(),
            is_tenant: false,
            time_zone: sql.query_one_scalar("SELECT current_setting('TimeZone')", &[]).await?,
        };
        let mapping = Mapping::resolve(&definition, source, &table.columns)
            .map_err(|failure| failure.during(&table.qualified))?;
        let row_filter = definition.shard.map(|shard| {
            let key = mapping.require(Role::AggregateId)?;
            shard.condition(&identifier(&key.name), key.kind).ok_or_else(|| {
                let cause = format!("--shard cannot hash {}, which is not text, a uuid or an integer", key.name);
                Failure::operator(cause, "name another column with --column aggregate_id=NAME")
            })
        });
        let leaves = table.leaves(sql, &definition.publication).await?;
        Ok(Self { row_filter: row_filter.transpose()?, leaves, table, mapping, definition })
    }

    pub fn column(&self, role: Role) -> Option<String> {
        self.mapping.roles.get(&role).map(|column| format!("t.{}", identifier(&column.name)))
    }

    pub fn required(&self, role: Role) -> Result<String> {
        self.mapping.require(role).map(|column| format!("t.{}", identifier(&column.name)))
    }

    /// The id as a message has it.
    pub fn id_text(&self) -> String {
        format!("concat({})", self.column(Role::Id).unwrap_or_default())
    }

    /// A condition that the role's column is one of `texts`, an SQL `text[]`, in a form that an index
    /// can serve. A text that the column's type cannot hold matches nothing.
    pub fn is_among(&self, role: Role, texts: &str) -> Result<String> {
        let column = self.required(role)?;
        let typed = |kind: &str, pattern: &str| {
            format!("{column} = ANY(ARRAY(SELECT v::{kind} FROM unnest({texts}) v WHERE v ~* '{pattern}'))")
        };
        Ok(match self.mapping.require(role)?.kind {
            Kind::Uuid => typed("uuid", "^([0-9a-f]{4}-?){7}[0-9a-f]{4}$"),
            Kind::Integer => typed("bigint", "^-?([0-9]{1,18}|[1-8][0-9]{18}|9[01][0-9]{17}|92[01][0-9]{16})$"),
            Kind::Text => format!("{column} = ANY({texts})"),
            _ => format!("concat({column}) = ANY({texts})"),
        })
    }

    pub fn in_shard(&self) -> &str {
        self.row_filter.as_deref().unwrap_or("true")
    }

    /// Whether a polling relay has given the row this status.
    pub fn has_status(&self, status: &str) -> String {
        match (self.column(Role::Status), self.mapping.roles.get(&Role::PublishedAt)) {
            (Some(column), _) => format!("lower(btrim(concat({column}))) = '{status}'"),
            // A time that the server fills in cannot be a relay's mark.
            (None, Some(time)) if status == "published" && !self.table.defaulted.contains(&time.name) => {
                format!("t.{} IS NOT NULL", identifier(&time.name))
            }
            _ => "false".into(),
        }
    }

    /// The order of rows that have no known commit order: by version within an aggregate, otherwise by
    /// creation, then by the order of insertion as far as the table still shows it.
    pub fn order(&self) -> String {
        let is_serial = self.mapping.roles.get(&Role::Id).is_some_and(|id| id.kind == Kind::Integer);
        let inserted = self.column(Role::Id).filter(|_| is_serial).unwrap_or_else(row_transaction);
        let created = self
            .column(Role::CreatedAt)
            .map_or_else(|| inserted.clone(), |time| format!("coalesce({time}, '-infinity')"));
        let by_creation = format!("{created}, {inserted}, t.cmin::text::bigint, t.ctid");
        let Some((version, id)) = self.column(Role::AggregateVersion).zip(self.column(Role::AggregateId)) else {
            return by_creation;
        };
        let aggregate = self.column(Role::AggregateType).map_or_else(|| id.clone(), |kind| format!("{kind}, {id}"));
        // A row goes no earlier than any lower version of its aggregate.
        format!(
            "max({created}) OVER (PARTITION BY {aggregate} ORDER BY {version}, {created}), {version}, {by_creation}"
        )
    }

    /// Fails unless the role sees every row.
    pub async fn check_readable(&self, sql: &Sql, user: &str) -> Result<()> {
        let (table, user) = (&self.table.qualified, identifier(user));
        let remedy =
            format!("GRANT SELECT ON {table} TO {user}; under row-level security also ALTER ROLE {user} BYPASSRLS");
        let read = sql.batch_execute(&format!("SELECT t.*, t.xmin FROM {table} t LIMIT 0")).await;
        read.map_err(|error| Failure::from(error).if_denied(remedy))
    }

    /// Marks rows as a polling relay would.
    pub fn mark_published(&self) -> Result<String> {
        let set = |role, value| Some(format!("{} = {value}", identifier(&self.mapping.roles.get(&role)?.name)));
        let marks: Vec<String> =
            [set(Role::Status, "'published'"), set(Role::PublishedAt, "now()")].into_iter().flatten().collect();
        if marks.is_empty() {
            self.mapping.require(Role::Status).map_err(|failure| failure.during("--mark-published"))?;
        }
        Ok(format!(
            "UPDATE {} t SET {} WHERE {}",
            self.table.qualified,
            marks.join(", "),
            self.is_among(Role::Id, "$1::text[]")?
        ))
    }
}
