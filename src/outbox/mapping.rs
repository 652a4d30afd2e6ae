//! Resolves a definition against a table: which column plays which role, and what the templates read.

use std::sync::Arc;

pub use super::assignment::named;
use super::{
    assignment::{self, Roles},
    definition::Definition,
    failure::{Failure, Result},
    field::{Form, Input, Scope, Template},
    role::{Column, Role},
    shape::Shape,
    template,
};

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
    /// The id always has a column. The payload's is the first that `--set payload=` reads, if that is given.
    pub roles: Roles,
    /// Roles whose column may not go missing from a later shape of the table.
    pub(super) required: Vec<Role>,
    /// Roles that `--column ROLE=` has left without a column.
    pub(super) unmapped: Vec<Role>,
    /// Everything that the fields of `shape` read.
    pub(super) inputs: Vec<Input>,
    pub(super) shape: Arc<Shape>,
}

impl Mapping {
    pub fn resolve(definition: &Definition, table: SourceTable, columns: &[Column]) -> Result<Self> {
        let roles = assignment::assign(definition, columns)?;
        let require = |roles: &Roles, role: Role| {
            if roles.contains_key(&role) {
                return Ok(());
            }
            Err(missing(role, &format!("; its columns are {}", assignment::list(columns))))
        };
        let is_from_column = |role: &Role| !definition.set.contains_key(role);
        for role in [Role::Id, Role::Payload].into_iter().filter(is_from_column) {
            require(&roles, role)?;
        }
        let mut scope = Scope { columns, roles: &roles, source: &table, computed: Vec::new(), inputs: Vec::new() };
        let shape = Arc::new(Shape::resolve(definition, &mut scope)?);
        let inputs = scope.inputs;
        let unmapped = definition.columns.iter().filter(|(_, name)| name.is_empty()).map(|(role, _)| *role).collect();
        let mut mapping = Self { source: table, roles, required: Vec::new(), unmapped, inputs, shape };
        mapping.assign_receipt_columns();

        mapping.required = required_roles(definition);
        mapping.required.retain(is_from_column);
        mapping.required.push(Role::Id);
        if mapping.payload_column().is_some() {
            mapping.required.push(Role::Payload);
        }
        for role in &mapping.required {
            require(&mapping.roles, *role)?;
        }
        if definition.shard.is_some() {
            mapping.check_shard_key()?;
        }
        Ok(mapping)
    }

    /// The role's column.
    pub fn require(&self, role: Role) -> Result<&Column> {
        self.roles.get(&role).ok_or_else(|| missing(role, ""))
    }

    /// Whether messages have a value for the role, from a column or from `--set`.
    pub fn provides(&self, role: Role) -> bool {
        self.roles.contains_key(&role) || self.is_computed(role)
    }

    /// Whether `--set` gives the role its value, which can then differ from its column's.
    pub fn is_computed(&self, role: Role) -> bool {
        self.shape.template_for(role).is_some()
    }

    /// The column whose checksum goes into receipts.
    pub fn payload_column(&self) -> Option<&Column> {
        self.roles.get(&Role::Payload)
    }

    /// Whether a message is made from this column.
    pub fn reads(&self, name: &str) -> bool {
        let is_read = |role: Role| self.required.contains(&role) || (role.is_published() && !self.is_computed(role));
        self.roles.iter().any(|(role, column)| column.name == name && is_read(*role))
            || self.inputs.iter().any(|input| matches!(input, Input::Column { column, .. } if column.name == name))
    }

    /// The exchange, if it is the same for every message.
    pub fn fixed_exchange(&self) -> Option<String> {
        template::constant(&self.shape.exchange)
    }

    pub(super) fn inputs_of<'a>(&'a self, template: &'a Template) -> impl Iterator<Item = &'a Input> {
        template::fields(template).flat_map(|field| &field.inputs).map(|input| &self.inputs[*input])
    }

    /// The columns that the role's `--set` template reads, in order.
    fn columns_behind(&self, role: Role) -> Vec<Column> {
        let mut columns = Vec::new();
        for input in self.shape.template_for(role).into_iter().flat_map(|template| self.inputs_of(template)) {
            match input {
                Input::Column { column, .. } => columns.push(column.clone()),
                Input::Computed(other) => columns.extend(self.columns_behind(*other)),
                Input::Source => {}
            }
        }
        columns
    }

    /// A receipt names a row by columns, whatever `--set` makes of them.
    fn assign_receipt_columns(&mut self) {
        if self.is_computed(Role::Payload) {
            self.roles.remove(&Role::Payload);
            if let Some(first) = self.columns_behind(Role::Payload).first() {
                self.roles.insert(Role::Payload, first.clone());
            }
        }
        // A column that alone makes the message's id is unique. One that holds a whole document is no key, though.
        let mut id_fields = self.shape.template_for(Role::Id).into_iter().flat_map(|parts| template::fields(parts));
        if id_fields.all(|field| matches!(field.form, Form::Plain))
            && let [only] = self.columns_behind(Role::Id).as_slice()
        {
            self.roles.entry(Role::Id).or_insert_with(|| only.clone());
        }
    }

    /// Postgres splits the rows by a column, so one aggregate stays in one shard only if that column decides its id.
    fn check_shard_key(&self) -> Result<()> {
        let key = self.roles.get(&Role::AggregateId);
        let is_from_key = self.columns_behind(Role::AggregateId).iter().all(|column| Some(column) == key);
        if key.is_some() && is_from_key {
            return Ok(());
        }
        Err(Failure::operator(
            "--shard splits the table by a column, and --set aggregate_id= does not take its value from that column",
            "keep the aggregate id in a column, and name it with --column aggregate_id=NAME",
        ))
    }
}

/// The roles that the flags depend on.
fn required_roles(definition: &Definition) -> Vec<Role> {
    let mut required = Vec::new();
    for (role, name) in &definition.columns {
        if !name.is_empty() && !role.is_bookkeeping() {
            required.push(*role);
        }
    }
    if definition.cloudevents {
        required.push(Role::EventType);
    }
    if definition.shard.is_some() || definition.stream.as_ref().is_some_and(|stream| stream.partitions.is_some()) {
        required.push(Role::AggregateId);
    }
    required
}

fn missing(role: Role, detail: &str) -> Failure {
    let cause = format!("the table has no {} column{detail}", role.standard_column());
    Failure::operator(cause, format!("add one, or name the column with --column {role}=NAME"))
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
