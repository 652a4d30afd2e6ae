//! Resolves a definition against a table: which column plays which role, and what the templates name.

use std::{collections::BTreeMap, sync::Arc};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{
    Text,
    definition::Definition,
    failure::{Failure, Result},
    headers,
    role::{Column, Role, same_name},
    template::{self, Part},
};

const URI_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'_').remove(b'-');
/// Headers that the relay sets itself.
const OWN_HEADERS: [&str; 7] = [
    "event_type",
    "event_version",
    "aggregate_type",
    "aggregate_id",
    "aggregate_version",
    "outbox_position",
    "outbox_replay",
];

/// Where a template or a header column takes its value from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Field {
    Role(Role),
    Column(String),
    Header(String),
}

#[derive(Clone, Debug)]
pub struct CloudEvents {
    /// The RabbitMQ binding's for an exchange, and the AMQP 1.0 binding's for a stream.
    pub prefix: &'static str,
    pub source: Text,
}

/// The table that a mapping is for.
#[derive(Clone, Debug, Default)]
pub struct SourceTable {
    pub schema: String,
    pub name: String,
    /// The name under which the slot knows the table: schema-qualified and quoted.
    pub qualified: Arc<str>,
    /// Set if `--table` matched the schema by a `*`. Equal aggregate ids of two tenants are then two aggregates.
    pub is_tenant: bool,
    /// The database's `TimeZone`, in which a time without a zone is read.
    pub time_zone: String,
}

#[derive(Clone, Debug)]
pub struct Mapping {
    pub source: SourceTable,
    pub roles: BTreeMap<Role, Column>,
    /// Roles that may not go missing from a later shape of the table.
    pub required: Vec<Role>,
    pub exchange: Vec<Part<Field>>,
    pub routing_key: Vec<Part<Field>>,
    pub header_columns: Vec<(Field, Text)>,
    pub cloudevents: Option<CloudEvents>,
}

impl Mapping {
    pub fn resolve(definition: &Definition, table: SourceTable, columns: &[Column]) -> Result<Self> {
        let roles = assign_roles(definition, columns)?;
        [Role::Id, Role::Payload].into_iter().try_for_each(|role| require(&roles, role, columns))?;
        let field = |name: &String| field(name, &roles, columns);
        let template = |flag: &str, text: &str| {
            let parts = template::parse(text).map_err(|cause| {
                Failure::operator(cause, "write each column as {name}, and a brace itself as {{ or }}")
            });
            parts
                .and_then(|parts| template::bind(&parts, field))
                .map_err(|failure| failure.during(format!("{flag} {text}")))
        };
        let (exchange, routing_key) = match &definition.stream {
            Some(stream) => (vec![Part::Literal(stream.name.clone())], Vec::new()),
            None => {
                (template("--exchange", &definition.exchange)?, template("--routing-key", &definition.routing_key)?)
            }
        };
        let mut header_columns: Vec<(Field, Text)> = Vec::new();
        for (column, header) in &definition.header_columns {
            let name = headers::safe_name(header);
            if OWN_HEADERS.contains(&name.as_str()) || header_columns.iter().any(|(_, other)| *other == name) {
                let remedy = format!("name it otherwise, with --header-column {column}=NAME");
                return Err(Failure::operator(format!("there is a header {name} already"), remedy));
            }
            header_columns.push((field(column).map_err(|failure| failure.during("--header-column"))?, name));
        }
        let source = utf8_percent_encode(&table.qualified, URI_SEGMENT);
        let prefix = if definition.stream.is_some() { "cloudEvents_" } else { "ce-" };
        let cloudevents = definition
            .cloudevents
            .then(|| CloudEvents { prefix, source: compact_str::format_compact!("/outbox-cdc/{source}") });
        let mut mapping =
            Self { source: table, roles, required: Vec::new(), exchange, routing_key, header_columns, cloudevents };

        let mut required = vec![Role::Id, Role::Payload];
        required.extend(definition.columns.keys().filter(|role| role.is_published()));
        required.extend(definition.cloudevents.then_some(Role::EventType));
        let is_split = definition.shard.is_some() || definition.stream.as_ref().is_some_and(|s| s.partitions.is_some());
        required.extend(is_split.then_some(Role::AggregateId));
        required.extend(mapping.fields().filter_map(|field| match field {
            Field::Role(role) => Some(*role),
            Field::Header(_) => Some(Role::Headers),
            Field::Column(_) => None,
        }));
        required.iter().try_for_each(|role| require(&mapping.roles, *role, columns))?;
        mapping.required = required;
        Ok(mapping)
    }

    pub fn require(&self, role: Role) -> Result<&Column> {
        self.roles.get(&role).ok_or_else(|| missing(role, ""))
    }

    /// The column whose checksum goes into receipts.
    pub fn payload_column(&self) -> Option<&Column> {
        self.roles.get(&Role::Payload)
    }

    pub fn fields(&self) -> impl Iterator<Item = &Field> {
        let in_templates = self.exchange.iter().chain(&self.routing_key).filter_map(|part| match part {
            Part::Field(field) => Some(field),
            Part::Literal(_) => None,
        });
        in_templates.chain(self.header_columns.iter().map(|(field, _)| field))
    }

    /// Whether a message is made from this column.
    pub fn reads(&self, name: &str) -> bool {
        let named = |role: &Role| self.fields().any(|field| *field == Field::Role(*role));
        self.roles.iter().any(|(role, column)| column.name == name && (role.is_published() || named(role)))
            || self.fields().any(|field| matches!(field, Field::Column(column) if column == name))
    }

    /// The exchange, if it is the same for every message.
    pub fn fixed_exchange(&self) -> Option<String> {
        self.exchange
            .iter()
            .map(|part| if let Part::Literal(text) = part { Some(text.as_str()) } else { None })
            .collect()
    }
}

fn missing(role: Role, detail: &str) -> Failure {
    let cause = format!("the table has no {} column{detail}", role.standard_column());
    Failure::operator(cause, format!("add one, or name the column with --column {role}=NAME"))
}

fn require(roles: &BTreeMap<Role, Column>, role: Role, columns: &[Column]) -> Result<()> {
    if roles.contains_key(&role) { Ok(()) } else { Err(missing(role, &format!("; its columns are {}", list(columns)))) }
}

fn assign_roles(definition: &Definition, columns: &[Column]) -> Result<BTreeMap<Role, Column>> {
    let mut roles = BTreeMap::new();
    for (role, name) in &definition.columns {
        let flag = format!("--column {role}={name}");
        let column = named(name, columns).and_then(|found| found.ok_or_else(|| no_column(name, columns)));
        let column = column.map_err(|failure| failure.during(&flag))?;
        if !role.accepts(column.kind) {
            return Err(Failure::operator(format!("{flag}: the column holds no time"), "name a timestamp column"));
        }
        roles.insert(*role, column.clone());
    }
    // On the standard table, give or take a column, a user's own `id` or `type` column is no rival to the standard one.
    let has = |role: Role| columns.iter().any(|column| column.name == role.standard_column());
    let is_standard = [Role::Id, Role::Payload, Role::AggregateType, Role::AggregateId, Role::EventType]
        .into_iter()
        .filter(|role| has(*role))
        .count()
        >= 4;
    let taken: Vec<Column> = roles.values().cloned().collect();
    for role in Role::ALL.into_iter().filter(|role| role.is_found_by_name() && !definition.columns.contains_key(role)) {
        let fits = |name: &str| if is_standard { same_name(name, role.standard_column()) } else { role.goes_by(name) };
        // An ORM's `Id` beside an explicit aggregate id must still be found, so only aliases yield to a claim.
        let is_free = |column: &Column| !taken.contains(column) || same_name(&column.name, role.names()[0]);
        let found = columns.iter().filter(|column| fits(&column.name) && role.accepts(column.kind) && is_free(column));
        match found.cloned().collect::<Vec<_>>().as_slice() {
            [] => {}
            [column] => drop(roles.insert(role, column.clone())),
            rivals => {
                let cause = format!("more than one column could be the {role}: {}", list(rivals));
                return Err(Failure::operator(cause, format!("choose one, as in --column {role}={}", rivals[0].name)));
            }
        }
    }
    Ok(roles)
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

fn field(name: &str, roles: &BTreeMap<Role, Column>, columns: &[Column]) -> Result<Field> {
    if let Some(column) = named(name, columns)? {
        let role = roles.iter().find(|(_, holder)| *holder == column);
        return Ok(role.map_or_else(|| Field::Column(column.name.clone()), |(role, _)| Field::Role(*role)));
    }
    let is_headers = |prefix: &str| {
        Role::Headers.goes_by(prefix) || roles.get(&Role::Headers).is_some_and(|column| same_name(&column.name, prefix))
    };
    match (name.split_once('.'), name.parse()) {
        (Some((prefix, key)), _) if is_headers(prefix) => Ok(Field::Header(key.into())),
        (_, Ok(role)) if roles.contains_key(&role) => Ok(Field::Role(role)),
        (_, Ok(role)) => {
            Err(no_column(name, columns).needs(format!("name one of them, or map one with --column {role}=NAME")))
        }
        _ => Err(no_column(name, columns)),
    }
}

fn no_column(name: &str, columns: &[Column]) -> Failure {
    Failure::operator(format!("the table has no column {name}; its columns are {}", list(columns)), "name one of them")
}

fn list(columns: &[Column]) -> String {
    columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::outbox::role::Kind;

    pub fn columns(names: &str) -> Vec<Column> {
        names.split(' ').map(|name| Column { name: name.into(), kind: Kind::Text }).collect()
    }

    fn resolve(names: &str) -> Result<Mapping> {
        Mapping::resolve(&Definition::standard("slot"), SourceTable::default(), &columns(names))
    }

    #[test]
    fn debeziums_table_is_found_in_any_casing() {
        for names in ["id aggregatetype aggregateid type payload", "Id AggregateType AggregateId Type Payload"] {
            let mapping = resolve(names).unwrap();
            let found = [Role::Id, Role::AggregateType, Role::AggregateId, Role::EventType, Role::Payload];
            assert_eq!(found.map(|role| mapping.roles[&role].name.clone()).join(" "), names);
        }
    }

    #[test]
    fn users_own_columns_do_not_disturb_the_standard_table() {
        let mapping =
            resolve("id type expiration outbox_id aggregate_type aggregate_id event_type payload_json").unwrap();
        assert_eq!(mapping.roles[&Role::Id].name, "outbox_id");
        assert_eq!(mapping.roles[&Role::EventType].name, "event_type");
        assert!(!mapping.roles.contains_key(&Role::Expiration));
    }

    #[test]
    fn rival_columns_are_named() {
        let failure = resolve("id event_id type payload").unwrap_err().to_string();
        assert!(failure.contains("id, event_id") && failure.contains("--column id="), "{failure}");
    }
}
