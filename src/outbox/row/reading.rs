//! Reads a row's columns, roles and templates as values.

use std::{
    borrow::Cow,
    hash::{Hash, Hasher},
};

use super::Values;
use crate::outbox::{
    Text,
    field::{Field, Form, Template},
    has_nul,
    headers::{self, Header, Headers},
    json_path::Spelling,
    layout::{Layout, Slot},
    role::{Kind, Role},
    template::Part,
    value::{NULL, Problem, Value},
};

/// A column or a field that has no usable value.
#[derive(Clone, Copy)]
pub struct Fault<'a> {
    pub name: &'a str,
    pub problem: Problem,
}

pub type Reading<'a, T> = Result<T, Fault<'a>>;

pub struct Row<'a> {
    pub layout: &'a Layout,
    values: &'a Values<'a>,
    /// What each `--set` template gave.
    computed: Vec<(Role, Reading<'a, Value<'a>>)>,
}

impl<'a> Row<'a> {
    pub fn new(layout: &'a Layout, values: &'a Values<'a>) -> Self {
        let mut row = Self { layout, values, computed: Vec::new() };
        for (role, template) in &layout.shape.set {
            let value = row.template(template);
            row.computed.push((*role, value));
        }
        row
    }

    /// The role's column as Postgres renders it.
    pub fn rendered(&self, role: Role) -> Option<&'a [u8]> {
        self.bytes(self.layout.index_of(role)?)
    }

    pub fn is_computed(&self, role: Role) -> bool {
        self.computed.iter().any(|(computed, _)| *computed == role)
    }

    pub fn has(&self, role: Role) -> bool {
        self.layout.index_of(role).is_some() || self.is_computed(role)
    }

    /// The role's value, converted. A problem with either step is blamed on the role's column or template.
    pub fn role<T>(&self, role: Role, convert: impl FnOnce(Value<'a>) -> Result<T, Problem>) -> Reading<'a, T> {
        if let Some(at) = self.computed.iter().position(|(computed, _)| *computed == role) {
            let value = self.computed[at].1.clone()?;
            return convert(value).map_err(|problem| blame(&self.layout.shape.set[at].1, problem));
        }
        match self.layout.index_of(role) {
            Some(index) => convert(self.column(index)?).map_err(|problem| self.fault_in(index, problem)),
            None => convert(Value::Null).map_err(|problem| Fault { name: role.standard_column(), problem }),
        }
    }

    /// A template that is one field keeps that field's type. Any other is text.
    pub fn template(&self, template: &'a Template) -> Reading<'a, Value<'a>> {
        match template.as_slice() {
            [Part::Field(field)] => self.field(field),
            [Part::Literal(text)] => Ok(Value::Text(text.into())),
            parts => {
                let mut rendered = String::new();
                for part in parts {
                    match part {
                        Part::Literal(text) => rendered.push_str(text),
                        Part::Field(field) => rendered.push_str(&self.field_text(field)?),
                    }
                }
                Ok(Value::Text(rendered.into()))
            }
        }
    }

    pub fn field(&self, field: &'a Field) -> Reading<'a, Value<'a>> {
        let value = match &field.form {
            Form::Plain => return self.input(field.inputs[0]),
            Form::Path(path) => self.input(field.inputs[0])?.follow(path, Spelling::Exact),
            Form::Header(path) => self.input(field.inputs[0])?.follow(path, Spelling::Any),
            Form::Expression(expression) => {
                let values = field.inputs.iter().map(|input| self.input(*input));
                expression.evaluate(values.collect::<Result<_, _>>()?)
            }
        };
        value.map_err(|problem| Fault { name: &field.name, problem })
    }

    /// An exchange or a routing key. Its fields go into `route`, but for those that come from an id.
    pub fn destination(&self, template: &'a Template, custom: &Headers, route: &mut impl Hasher) -> Reading<'a, Text> {
        let mut rendered = Text::default();
        for part in template {
            match part {
                Part::Literal(text) => rendered.push_str(text),
                Part::Field(field) => {
                    let text = self.routing_text(field, custom)?;
                    if !field.inputs.iter().all(|input| self.is_id(*input)) {
                        text.hash(route);
                    }
                    rendered.push_str(&text);
                }
            }
        }
        Ok(rendered)
    }

    /// Bindings depend on the exact text, so a boolean, a time or an interval stays as Postgres renders it, and
    /// a header reads as the consumer gets it.
    fn routing_text(&self, field: &'a Field, custom: &Headers) -> Reading<'a, Cow<'a, str>> {
        if let Form::Plain = field.form
            && let Slot::Column(index) = self.layout.slots[field.inputs[0]]
            && matches!(self.layout.columns[index].kind, Kind::Bool | Kind::Time | Kind::Interval)
            && let Some(Ok(text)) = self.bytes(index).map(str::from_utf8)
        {
            return Ok(text.into());
        }
        let header = if let Form::Header(key) = &field.form { headers::find(custom, key) } else { None };
        let text = match header.and_then(Header::to_text) {
            Some(text) => Cow::Owned(text.into()),
            None => self.field_text(field)?,
        };
        without_nul(text).map_err(|problem| Fault { name: &field.name, problem })
    }

    fn field_text(&self, field: &'a Field) -> Reading<'a, Cow<'a, str>> {
        let text = self.field(field)?.into_text().and_then(|text| text.ok_or(NULL));
        text.map_err(|problem| Fault { name: &field.name, problem })
    }

    fn is_id(&self, input: usize) -> bool {
        [Role::Id, Role::AggregateId].into_iter().any(|role| match self.layout.slots[input] {
            Slot::Column(index) => self.layout.index_of(role) == Some(index),
            Slot::Computed(computed) => computed == role,
            Slot::Json(_) => false,
        })
    }

    fn input(&self, input: usize) -> Reading<'a, Value<'a>> {
        match &self.layout.slots[input] {
            Slot::Column(index) => self.column(*index),
            Slot::Computed(role) => self.role(*role, Ok),
            Slot::Json(json) => Ok(Value::Json(json.into())),
        }
    }

    fn bytes(&self, index: usize) -> Option<&'a [u8]> {
        self.values.get(index).copied().flatten()
    }

    fn column(&self, index: usize) -> Reading<'a, Value<'a>> {
        Value::read(self.layout.columns[index].kind, self.bytes(index)).map_err(|problem| self.fault_in(index, problem))
    }

    fn fault_in(&self, index: usize, problem: Problem) -> Fault<'a> {
        Fault { name: &self.layout.columns[index].name, problem }
    }
}

/// Names the template's first field.
pub fn blame(template: &Template, problem: Problem) -> Fault<'_> {
    let name = crate::outbox::template::fields(template).next().map_or("its template", |field| &field.name);
    Fault { name, problem }
}

/// JSON and bytes can hold a NUL, which neither AMQP's names nor the relay's own tables can.
pub fn without_nul(text: Cow<'_, str>) -> Result<Cow<'_, str>, Problem> {
    if has_nul(&text) { Err("holds a NUL character") } else { Ok(text) }
}
