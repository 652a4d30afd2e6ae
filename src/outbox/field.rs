//! Works out what the text between a template's braces stands for.

use std::sync::Arc;

use super::{
    Text,
    assignment::{Roles, named, no_column},
    expression::Expression,
    failure::{Failure, Result},
    json_path::Spelling,
    mapping::SourceTable,
    role::{Column, Role, same_name},
    template::{self, Part},
};

pub type Template = Vec<Part<Field>>;

/// Something that a field reads.
#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// A tableless message has the column under its role's standard name.
    Column { column: Column, role: Option<Role> },
    /// The value that `--set` gave the role.
    Computed(Role),
    /// The table's schema and name, as a JSON object.
    Source,
}

#[derive(Clone, Debug)]
pub struct Field {
    /// As the user wrote it.
    pub name: Text,
    /// Places in the mapping's inputs. Only an expression has other than one.
    pub inputs: Vec<usize>,
    pub form: Form,
}

#[derive(Clone, Debug)]
pub enum Form {
    Plain,
    /// Keys and indexes, parted by dots.
    Path(Text),
    /// A path into the headers, whose names match in any spelling.
    Header(Text),
    Expression(Arc<Expression>),
}

/// The names that fields can use, and the inputs that they have used so far.
pub struct Scope<'a> {
    pub columns: &'a [Column],
    pub roles: &'a Roles,
    pub source: &'a SourceTable,
    /// The roles whose `--set` value is known by the time that the next field is evaluated.
    pub computed: Vec<Role>,
    pub inputs: Vec<Input>,
}

impl Scope<'_> {
    pub fn template(&mut self, text: &str) -> Result<Template> {
        let parts = template::parse(text)
            .map_err(|cause| Failure::operator(cause, "write each column as {name}, and a brace itself as {{ or }}"))?;
        let mut template = Template::new();
        for part in parts {
            template.push(match part {
                Part::Literal(text) => Part::Literal(text),
                Part::Field(name) => match name.as_str() {
                    "source.schema" => Part::Literal(self.source.schema.clone()),
                    "source.table" => Part::Literal(self.source.name.clone()),
                    _ => Part::Field(self.field(&name)?),
                },
            });
        }
        Ok(template)
    }

    pub fn field(&mut self, name: &str) -> Result<Field> {
        let is_column = named(name, self.columns)?.is_some();
        if !is_column && Expression::is_meant_by(name) {
            return self.expression(name);
        }
        let (input, form) = match name.split_once('.').filter(|_| !is_column) {
            None => (self.input(name)?, Form::Plain),
            Some(("source", part @ ("schema" | "table"))) => (Input::Source, Form::Path(part.into())),
            Some((root, path)) => {
                let input = self.document(root)?;
                let form = if self.is_headers(&input) { Form::Header(path.into()) } else { Form::Path(path.into()) };
                (input, form)
            }
        };
        Ok(Field { name: name.into(), inputs: vec![self.register(input)], form })
    }

    fn expression(&mut self, text: &str) -> Result<Field> {
        let mut expression = Expression::compile(text)?;
        let mut inputs = Vec::new();
        for variable in &mut expression.variables {
            let input = match variable.name.as_str() {
                "source" if text.contains("source.schema") || text.contains("source.table") => Input::Source,
                name if variable.is_document => self.document(name)?,
                name => self.input(name)?,
            };
            if self.is_headers(&input) {
                variable.spelling = Spelling::Any;
            }
            inputs.push(self.register(input));
        }
        Ok(Field { name: text.into(), inputs, form: Form::Expression(Arc::new(expression)) })
    }

    /// A role that `--set` computes hides a column of the same name. The payload does not, since that
    /// column is often an envelope with more in it.
    fn input(&self, name: &str) -> Result<Input> {
        let hides = |role: &&Role| **role != Role::Payload && same_name(role.names()[0], name);
        match self.computed.iter().find(hides) {
            Some(role) => Ok(Input::Computed(*role)),
            None => self.column_or_role(name),
        }
    }

    /// What a path starts from.
    fn document(&self, name: &str) -> Result<Input> {
        let input = match (Role::Headers.goes_by(name), self.roles.get(&Role::Headers)) {
            (true, _) if self.computed.contains(&Role::Headers) => Input::Computed(Role::Headers),
            (true, Some(headers)) => self.column(headers)?,
            _ => self.column_or_role(name)?,
        };
        match &input {
            Input::Column { column, .. } if !column.kind.can_hold_json() => Err(Failure::operator(
                format!("the column {} cannot hold JSON: it holds {}", column.name, column.kind.description()),
                "follow a path only into a json, jsonb, text or bytea column",
            )),
            _ => Ok(input),
        }
    }

    fn is_headers(&self, input: &Input) -> bool {
        match input {
            Input::Computed(role) => *role == Role::Headers,
            Input::Column { column, .. } => {
                !self.computed.contains(&Role::Headers) && self.roles.get(&Role::Headers) == Some(column)
            }
            Input::Source => false,
        }
    }

    fn column_or_role(&self, name: &str) -> Result<Input> {
        if let Some(column) = named(name, self.columns)? {
            return self.column(column);
        }
        let Ok(role) = name.parse::<Role>() else { return Err(no_column(name, self.columns)) };
        if self.computed.contains(&role) {
            return Ok(Input::Computed(role));
        }
        let remedy = format!("name one of them, or map one with --column {role}=NAME");
        self.column(self.roles.get(&role).ok_or_else(|| no_column(name, self.columns).needs(remedy))?)
    }

    fn column(&self, column: &Column) -> Result<Input> {
        if !column.kind.is_readable() {
            let cause = format!("the column {} holds {}", column.name, column.kind.description());
            return Err(Failure::operator(cause, "change its type to bytea, text or jsonb, or name another column"));
        }
        let role = self.roles.iter().find(|(_, holder)| *holder == column).map(|(role, _)| *role);
        Ok(Input::Column { column: column.clone(), role })
    }

    fn register(&mut self, input: Input) -> usize {
        if let Some(known) = self.inputs.iter().position(|known| *known == input) {
            return known;
        }
        self.inputs.push(input);
        self.inputs.len() - 1
    }
}
