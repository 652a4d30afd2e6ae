//! Decides which column plays which role.

use std::collections::BTreeMap;

use super::{
    definition::Definition,
    failure::{Failure, Result},
    role::{Column, Kind, Role, same_name},
};

pub type Roles = BTreeMap<Role, Column>;

pub fn assign(definition: &Definition, columns: &[Column]) -> Result<Roles> {
    let mut roles = Roles::new();
    for (role, name) in definition.columns.iter().filter(|(_, name)| !name.is_empty()) {
        let column = named(name, columns).and_then(|found| found.ok_or_else(|| no_column(name, columns)));
        let column = column.map_err(|failure| failure.during(format!("--column {role}={name}")))?;
        roles.insert(*role, column.clone());
    }
    let claimed: Vec<Column> = roles.values().cloned().collect();
    let is_standard = is_standard_table(columns);
    for role in Role::ALL.into_iter().filter(|role| role.is_found_by_name() && !definition.columns.contains_key(role)) {
        // On the standard table, a user's own `id` or `type` column is no rival to the standard one.
        let fits = |name: &str| if is_standard { same_name(name, role.standard_column()) } else { role.goes_by(name) };
        // An ORM's `Id` beside an explicit aggregate id must still be found, so only aliases yield to a claim.
        let is_free = |column: &Column| !claimed.contains(column) || same_name(&column.name, role.names()[0]);
        // A column that would go into the message is not passed over for its type, but refused below.
        let is_eligible = |column: &Column| role.is_published() || role.accepts(column.kind);
        let found = columns.iter().filter(|column| fits(&column.name) && is_free(column) && is_eligible(column));
        match found.cloned().collect::<Vec<_>>().as_slice() {
            [] => {}
            [column] => {
                roles.insert(role, column.clone());
            }
            _ if role != Role::Id && definition.set.contains_key(&role) => {}
            rivals => {
                let cause = format!("more than one column could be the {role}: {}", list(rivals));
                return Err(Failure::operator(cause, format!("choose one, as in --column {role}={}", rivals[0].name)));
            }
        }
    }
    for (role, column) in &roles {
        let is_replaced = role.is_published() && definition.set.contains_key(role);
        if !is_replaced && !role.accepts(column.kind) {
            return Err(unsuitable(*role, column));
        }
    }
    Ok(roles)
}

/// Whether it is the standard table, give or take a column.
fn is_standard_table(columns: &[Column]) -> bool {
    let core = [Role::Id, Role::Payload, Role::AggregateType, Role::AggregateId, Role::EventType];
    let present = core.iter().filter(|role| columns.iter().any(|column| column.name == role.standard_column()));
    present.count() >= core.len() - 1
}

fn unsuitable(role: Role, Column { name, kind }: &Column) -> Failure {
    if !role.is_published() {
        return Failure::operator(
            format!("--column {role}={name}: the column holds no time"),
            "name a timestamp column",
        );
    }
    let mut remedy = match kind {
        Kind::Bytes => {
            format!("pass --set '{role}={{{name}}}' if it holds UTF-8 text, or else --set '{role}={{{name} | hex}}'")
        }
        _ if kind.is_collection() => format!("pass --set '{role}={{{name}}}' to send it as JSON"),
        _ if kind.is_readable() => format!("compute a value with --set '{role}=TEMPLATE'"),
        _ => "change the column's type to bytea, text or jsonb".into(),
    };
    remedy += &format!("; or name another column with --column {role}=NAME");
    if !matches!(role, Role::Id | Role::Payload) {
        remedy += &format!(", or none with --column {role}=");
    }
    Failure::operator(
        format!("the column {name} cannot be the {role}, because it holds {}", kind.description()),
        remedy,
    )
}

/// The column of that name, or else the only one with the same name in another case or spelling.
pub fn named<'a>(name: &str, columns: &'a [Column]) -> Result<Option<&'a Column>> {
    if let Some(exact) = columns.iter().find(|column| column.name == name.trim_matches('"')) {
        return Ok(Some(exact));
    }
    let mut alike = columns.iter().filter(|column| same_name(&column.name, name));
    match (alike.next(), alike.next()) {
        (Some(one), Some(other)) => Err(Failure::operator(
            format!("{name} could be {} or {}", one.name, other.name),
            "write the name exactly as the table has it",
        )),
        (only, _) => Ok(only),
    }
}

pub fn no_column(name: &str, columns: &[Column]) -> Failure {
    Failure::operator(format!("the table has no column {name}; its columns are {}", list(columns)), "name one of them")
}

pub fn list(columns: &[Column]) -> String {
    columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>().join(", ")
}
