//! The flags that select rows of the table, for `replay` and `verify`.

use crate::{
    cli::time::TypedTime,
    outbox::{
        failure::{Failure, Result},
        role::Role,
    },
    postgres::{
        audit::{Part, Scope},
        literal,
        outbox_table::OutboxTable,
        sql::Sql,
    },
};

#[derive(clap::Args)]
#[group(id = "filter", multiple = true)]
pub struct Filter {
    /// Rows with this id; may be repeated
    #[arg(long, value_name = "ID", allow_negative_numbers = true)]
    pub id: Vec<String>,
    /// Rows of this aggregate; may be repeated
    #[arg(long, value_name = "ID", allow_negative_numbers = true)]
    aggregate_id: Vec<String>,
    /// Rows of this type; may be repeated
    #[arg(long, value_name = "TYPE")]
    event_type: Vec<String>,
    /// Rows created at or after this time
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    since: Option<TypedTime>,
    /// Rows created before this time
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    until: Option<TypedTime>,
}

impl Filter {
    /// The rows of the tables that are the slot's and that match, and the filter in words.
    pub async fn resolve<'a>(&self, sql: &Sql, tables: &[&'a OutboxTable]) -> Result<(Scope<'a>, String)> {
        let mut scope = Scope::of(tables);
        let mut words = Vec::new();
        let lists =
            [(Role::Id, &self.id), (Role::AggregateId, &self.aggregate_id), (Role::EventType, &self.event_type)];
        for (role, values) in lists.into_iter().filter(|(_, values)| !values.is_empty()) {
            let literals: Vec<String> =
                values.iter().flat_map(|value| [literal(value), literal(value.trim())]).collect();
            let texts = format!("ARRAY[{}]::text[]", literals.join(", "));
            for Part { table, condition, .. } in &mut scope.parts {
                // The id is the row's own even where the message's is computed.
                if role != Role::Id && table.mapping.is_computed(role) {
                    let cause = format!("the {role} is computed by --set, so Postgres cannot select rows by it");
                    return Err(Failure::operator(cause, "select them by --id, --since or --until"));
                }
                *condition += &format!(" AND {}", table.is_among(role, &texts)?);
            }
            words.push(format!("{role} {}", values.join(" or ")));
        }
        for (time, operator, word) in [(&self.since, ">=", "since"), (&self.until, "<", "before")] {
            let Some(time) = time else { continue };
            let time = time.resolve(sql).await?;
            for Part { table, condition, .. } in &mut scope.parts {
                let (created, instant) = (table.required(Role::CreatedAt)?, literal(&time.instant.to_string()));
                *condition += &format!(" AND {created} {operator} {instant}::timestamptz");
            }
            words.push(format!("a creation time {word} {time}"));
        }
        Ok((scope, words.join(" and ")))
    }
}
