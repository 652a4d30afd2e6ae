//! Binds a mapping to one shape of the table, since a row in the WAL has the columns of its own time.

use std::sync::Arc;

use jiff::tz::TimeZone;

use super::{
    Text,
    failure::{Failure, Report, Result},
    field::Input,
    mapping::Mapping,
    role::{Column, Kind, Role},
    schedule,
    shape::Shape,
};

/// Where a row has one of the mapping's inputs.
#[derive(Clone, Debug)]
pub(super) enum Slot {
    Column(usize),
    Computed(Role),
    Json(String),
}

/// A mapping bound to one shape of the table.
#[derive(Clone, Debug)]
pub struct Layout {
    pub(super) columns: Vec<Column>,
    roles: [Option<usize>; Role::ALL.len()],
    /// One for each of the mapping's inputs.
    pub(super) slots: Vec<Slot>,
    pub(super) shape: Arc<Shape>,
    pub(super) table: Arc<str>,
    pub(super) tenant: Option<Text>,
    /// `None` if the database's is not known here.
    pub(super) zone: Option<TimeZone>,
}

impl Layout {
    pub fn new(mapping: &Mapping, mut columns: Vec<Column>) -> Result<Self> {
        for column in columns.iter_mut().filter(|column| column.kind == Kind::Unknown) {
            column.kind = present_kind(mapping, &column.name);
        }
        let mut roles = [None; Role::ALL.len()];
        for role in Role::ALL {
            roles[role as usize] = bind_role(mapping, role, &columns)?;
        }
        let slots = mapping.inputs.iter().map(|input| bind_input(mapping, input, &columns)).collect::<Result<_>>()?;
        let source = &mapping.source;
        Ok(Self {
            columns,
            roles,
            slots,
            shape: mapping.shape.clone(),
            table: source.qualified.clone(),
            tenant: source.is_tenant.then(|| source.schema.as_str().into()),
            zone: schedule::zone(&source.time_zone),
        })
    }

    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    pub(super) fn index_of(&self, role: Role) -> Option<usize> {
        self.roles[role as usize]
    }
}

/// Stands in for a type that has been dropped, or that was created after the start.
fn present_kind(mapping: &Mapping, name: &str) -> Kind {
    let inputs = mapping.inputs.iter().filter_map(|input| match input {
        Input::Column { column, .. } => Some(column),
        _ => None,
    });
    mapping.roles.values().chain(inputs).find(|column| column.name == name).map_or(Kind::Label, |column| column.kind)
}

fn bind_role(mapping: &Mapping, role: Role, columns: &[Column]) -> Result<Option<usize>> {
    let name = match mapping.roles.get(&role) {
        Some(column) => column.name.as_str(),
        None if !role.is_found_by_name() || mapping.unmapped.contains(&role) || mapping.is_computed(role) => {
            return Ok(None);
        }
        // A standard column may be added while the relay runs.
        None => role.standard_column(),
    };
    let is_required = mapping.required.contains(&role);
    let Some(index) = columns.iter().position(|column| column.name == name) else {
        return if is_required { Err(absent(name)) } else { Ok(None) };
    };
    if role.accepts(columns[index].kind) || mapping.is_computed(role) {
        Ok(Some(index))
    } else if role.is_published() || is_required {
        Err(unreadable(&columns[index]))
    } else {
        Ok(None)
    }
}

fn bind_input(mapping: &Mapping, input: &Input, columns: &[Column]) -> Result<Slot> {
    match input {
        Input::Column { column: Column { name, .. }, .. } => {
            let index = columns.iter().position(|column| column.name == *name).ok_or_else(|| absent(name))?;
            if columns[index].kind.is_readable() { Ok(Slot::Column(index)) } else { Err(unreadable(&columns[index])) }
        }
        Input::Computed(role) => Ok(Slot::Computed(*role)),
        Input::Source => {
            let source = serde_json::json!({"schema": mapping.source.schema, "table": mapping.source.name});
            Ok(Slot::Json(source.to_string()))
        }
    }
}

fn absent(name: &str) -> Failure {
    Failure::Unmappable(Report::new(
        format!("a row in the WAL has no column {name}, which messages are made from"),
        "put the column back, or name the one that the row has with --column; \
         `outbox-cdc slot reset` sends the waiting rows from the table as it is now",
    ))
}

fn unreadable(Column { name, kind }: &Column) -> Failure {
    Failure::Unmappable(Report::new(
        format!(
            "in a row in the WAL, the column {name} holds {}, which a message cannot use there",
            kind.description()
        ),
        "say how to read it with --set, or name another column with --column; \
         `outbox-cdc slot reset` sends the waiting rows from the table as it is now",
    ))
}
