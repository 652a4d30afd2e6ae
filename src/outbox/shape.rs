//! A definition's templates, checked against one table.

use super::{
    Text,
    cloudevents::CloudEvents,
    definition::Definition,
    failure::{Failure, Result},
    field::{Scope, Template},
    headers::{BROKER_NAMES, DELAY},
    property,
    role::Role,
    schedule,
    skip::Skip,
    template::{self, Part},
    value::Value,
};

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

#[derive(Clone, Debug, Default)]
pub struct Shape {
    /// In the order of evaluation: the headers come first, so that the others can read them.
    pub set: Vec<(Role, Template)>,
    pub exchange: Template,
    pub routing_key: Template,
    pub headers: Vec<HeaderRule>,
    pub skip_when: Vec<Skip>,
    pub cloudevents: Option<CloudEvents>,
}

#[derive(Clone, Debug)]
pub struct HeaderRule {
    pub name: Text,
    pub template: Template,
    /// Set for `--header-column`, which passes on what is there and asks for nothing.
    pub may_be_missing: bool,
}

impl Shape {
    pub fn resolve(definition: &Definition, scope: &mut Scope) -> Result<Self> {
        let mut shape = Self::default();
        let mut set: Vec<_> = definition.set.iter().collect();
        set.sort_by_key(|(role, _)| **role != Role::Headers);
        for (role, text) in set {
            let template = computed(*role, text, scope).map_err(during(format!("--set {role}={text}")))?;
            shape.set.push((*role, template));
            if *role == Role::Headers {
                scope.computed.push(*role);
            }
        }
        scope.computed = definition.set.keys().copied().collect();

        if let Some(stream) = &definition.stream {
            shape.exchange = vec![Part::Literal(stream.name.clone())];
        } else {
            let Definition { exchange, routing_key, .. } = definition;
            shape.exchange = scope.template(exchange).map_err(during(format!("--exchange {exchange}")))?;
            shape.routing_key = scope.template(routing_key).map_err(during(format!("--routing-key {routing_key}")))?;
        }
        for (column, name) in &definition.header_columns {
            let template = vec![Part::Field(scope.field(column).map_err(during("--header-column".into()))?)];
            let rule = HeaderRule { name: name.into(), template, may_be_missing: true };
            shape.add_header(rule, &format!("--header-column {column}=NAME"))?;
        }
        for (name, text) in &definition.headers {
            let template = scope.template(text).map_err(during(format!("--header {name}={text}")))?;
            let rule = HeaderRule { name: name.into(), template, may_be_missing: false };
            shape.add_header(rule, &format!("--header NAME={text}"))?;
        }
        for mark in &definition.skip_when {
            shape.skip_when.push(Skip::resolve(mark, scope).map_err(during(format!("--skip-when {mark}")))?);
        }
        if definition.cloudevents {
            shape.cloudevents = Some(CloudEvents::new(&scope.source.qualified, definition.stream.is_some()));
        }
        Ok(shape)
    }

    pub fn template_for(&self, role: Role) -> Option<&Template> {
        self.set.iter().find(|(computed, _)| *computed == role).map(|(_, template)| template)
    }

    fn add_header(&mut self, rule: HeaderRule, renaming_flag: &str) -> Result<()> {
        let name = rule.name.as_str();
        let remedy = format!("name it otherwise, with {renaming_flag}");
        if OWN_HEADERS.contains(&name) || self.headers.iter().any(|other| other.name == name) {
            return Err(Failure::operator(format!("there is a header {name} already"), remedy));
        }
        if BROKER_NAMES.contains(&name) && name != DELAY {
            return Err(Failure::operator(format!("the header {name} has a meaning of its own to the broker"), remedy));
        }
        if name == DELAY
            && let Some(constant) = template::constant(&rule.template)
            && let Err(problem) = property::delay(Value::Text(constant.into()))
        {
            return Err(Failure::operator(format!("the header {name} {problem}"), "write it as 5000 or 5s"));
        }
        self.headers.push(rule);
        Ok(())
    }
}

fn during(flag: String) -> impl FnOnce(Failure) -> Failure {
    move |failure| failure.during(flag)
}

/// The template of a `--set`. A constant is checked now, since it would be wrong for every row.
fn computed(role: Role, text: &str, scope: &mut Scope) -> Result<Template> {
    if role.is_bookkeeping() {
        let cause = format!("the {role} is used in queries on the table, so it has to be a column");
        return Err(Failure::operator(cause, format!("name the column with --column {role}=NAME")));
    }
    let template = scope.template(text)?;
    let Some(constant) = template::constant(&template) else { return Ok(template) };
    let remedy = match role {
        Role::Id => "name a column in braces, so that each message has an id of its own",
        Role::AvailableAt if schedule::due(&constant, None, 0, Some(&jiff::tz::TimeZone::UTC)).is_err() => {
            "give a time such as 2030-01-31T12:00:00Z"
        }
        _ if !Role::PROPERTIES.contains(&role) || constant.is_empty() || property::fits(role, &constant) => {
            return Ok(template);
        }
        Role::Priority => "give a number from 0 to 255",
        Role::Expiration => "give milliseconds or a duration such as 60d, of at most ten years",
        _ => "give at most 255 bytes",
    };
    Err(Failure::operator(format!("that cannot be the {role} of every message"), remedy))
}
