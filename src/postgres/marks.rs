//! The table's own marks, which say that a row was sent, or given up, by some relay.
//!
//! Marks are values and never SQL: the relay's role stores them, and an administrator's command reads them.

use super::{identifier, literal, table::Table};
use crate::outbox::{
    definition::{Definition, Source, spell_flag},
    failure::{Failure, Result},
    mapping::{self, Mapping},
    mark::Mark,
    role::{Column, Kind, Role, same_name},
};

/// The standard table's columns that play no role in a message.
const BOOKKEEPING: [&str; 3] = ["attempt_count", "available_at", "last_error"];

/// Conditions on the table `t`, none of which is ever NULL.
#[derive(Clone, Debug)]
pub struct Marks {
    sent: Vec<String>,
    failed: Vec<String>,
    /// The assignments that mark a row as sent, or why there are none.
    assignments: Result<Vec<String>>,
    /// The columns that those assignments write.
    pub columns: Vec<String>,
    /// Nothing but one standard column says that a row was sent, and another library may mean something else by it.
    pub is_lone: bool,
    /// Whether such a column counts. The first start on the table decides that.
    pub is_trusted: bool,
    /// That column, if it is a time. It never counts, because an application may fill it as it inserts a row, and
    /// nothing in the table tells that from a relay's mark.
    pub lone_time: Option<String>,
    /// The columns that the relay does not know, any of which may be the real mark.
    pub unknown_columns: Vec<Column>,
}

impl Marks {
    pub fn resolve(definition: &Definition, table: &Table, mapping: &Mapping) -> Result<Self> {
        let failed = definition.failed_when.iter().map(|mark| Test::of(mark, table, "--failed-when"));
        let failed: Vec<Test> = failed.collect::<Result<_>>()?;
        let is_known = |column: &Column| {
            mapping.roles.values().any(|known| known == column)
                || mapping.reads(&column.name)
                || BOOKKEEPING.iter().any(|known| same_name(known, &column.name))
                || failed.iter().any(|test| test.column == column)
        };
        let unknown_columns: Vec<Column> = table.columns.iter().filter(|column| !is_known(column)).cloned().collect();
        let mut marks = Self {
            sent: Vec::new(),
            failed: failed.iter().map(Test::condition).collect(),
            assignments: Ok(Vec::new()),
            columns: Vec::new(),
            is_lone: false,
            is_trusted: unknown_columns.is_empty(),
            lone_time: None,
            unknown_columns,
        };
        if definition.sent_when.is_empty() {
            marks.use_standard(table, mapping);
        } else {
            let sent = definition.sent_when.iter().map(|mark| Test::of(mark, table, "--sent-when"));
            let sent: Vec<Test> = sent.collect::<Result<_>>()?;
            marks.sent = sent.iter().map(Test::condition).collect();
            marks.write_with(&sent);
        }
        if let Some(time) = marks.lone_time.as_ref().filter(|_| definition.source == Source::Poll) {
            let (name, flag) = (&table.qualified, spell_flag("--sent-when", time));
            marks.assignments = Err(Failure::operator(
                format!("a row that is inserted into {name} with {time} already set would never be polled"),
                format!("if only a relay sets that column, pass {flag}; otherwise name another mark with --sent-when"),
            ));
        }
        Ok(marks)
    }

    /// Where the table has both standard marks, a row counts as sent only if they agree.
    fn use_standard(&mut self, table: &Table, mapping: &Mapping) {
        let status = mapping.roles.get(&Role::Status);
        let with_status = |value: &str| Test::new(status?, Some(value), table).ok();
        // A time that a row has from the start cannot be a relay's mark.
        let time = mapping.roles.get(&Role::PublishedAt).filter(|time| !table.details(&time.name).is_set_at_insert);
        let time = time.map(|column| Test { column, value: None });
        self.failed.extend(with_status("failed").as_ref().map(Test::condition));
        if let Some(status) = status.filter(|_| with_status("published").is_none()) {
            let cause = format!("the column {} cannot hold the value published", status.name);
            self.assignments = Err(Failure::operator(cause, format!("pass --sent-when {}=VALUE", status.name)));
            return;
        }
        let tests: Vec<Test> = with_status("published").into_iter().chain(time).collect();
        self.is_lone = tests.len() == 1;
        if let [Test { column, value: None }] = tests[..] {
            self.lone_time = Some(column.name.clone());
        }
        if !tests.is_empty() {
            self.sent.push(tests.iter().map(Test::condition).collect::<Vec<_>>().join(" AND "));
        }
        self.write_with(&tests);
    }

    /// Of several values for one column, the first is written.
    fn write_with(&mut self, tests: &[Test]) {
        let mut assignments = Vec::new();
        for test in tests {
            if !self.columns.contains(&test.column.name) {
                self.columns.push(test.column.name.clone());
                assignments.push(test.assignment());
            }
        }
        self.assignments = assignments.into_iter().collect();
    }

    pub fn is_sent(&self) -> String {
        let is_in_doubt = self.lone_time.is_some() || (self.is_lone && !self.is_trusted);
        if is_in_doubt { any(&[]) } else { self.is_marked() }
    }

    /// As [`Self::is_sent`], whether or not the marks are trusted.
    pub fn is_marked(&self) -> String {
        any(&self.sent)
    }

    pub fn is_failed(&self) -> String {
        any(&self.failed)
    }

    /// The SET list that marks a row as sent.
    pub fn assignments(&self, table: &Table) -> Result<String> {
        let assignments = self.assignments.clone()?;
        if assignments.is_empty() {
            let name = &table.qualified;
            return Err(Failure::operator(
                format!("{name} has no column that marks a row as sent"),
                format!(
                    "ALTER TABLE {name} ADD published_at timestamptz; then pass --sent-when published_at. \
                     Or name the table's own mark with --sent-when"
                ),
            ));
        }
        Ok(assignments.join(", "))
    }
}

fn any(conditions: &[String]) -> String {
    if conditions.is_empty() { "false".into() } else { format!("(({}))", conditions.join(") OR (")) }
}

/// A mark, checked against the column's type.
struct Test<'a> {
    column: &'a Column,
    /// `None` stands for any value but NULL.
    value: Option<Value>,
}

enum Value {
    /// An SQL constant of the column's own type.
    Exact(String),
    /// Compared without regard to letter case and surrounding spaces.
    Text(String),
}

impl<'a> Test<'a> {
    fn of(mark: &Mark, table: &'a Table, flag: &str) -> Result<Self> {
        let find = || {
            let column = mapping::named(&mark.column, &table.columns)?.ok_or_else(|| {
                let names: Vec<&str> = table.columns.iter().map(|column| column.name.as_str()).collect();
                let cause = format!("the table has no column {}; its columns are {}", mark.column, names.join(", "));
                Failure::operator(cause, "name one of them")
            })?;
            Self::new(column, mark.value.as_deref(), table)
        };
        find().map_err(|failure| failure.during(format!("{flag} {mark}")))
    }

    fn new(column: &'a Column, value: Option<&str>, table: &Table) -> Result<Self> {
        let Some(typed) = value else { return Ok(Self { column, value: None }) };
        let unfit = |allowed: &str| {
            Failure::operator(format!("the column {} cannot hold {typed}", column.name), format!("write {allowed}"))
        };
        let labels = table.details(&column.name).labels;
        let value = match column.kind {
            _ if !labels.is_empty() => {
                let exact = labels.iter().find(|label| *label == typed);
                let label = exact.or_else(|| labels.iter().find(|label| label.eq_ignore_ascii_case(typed)));
                Value::Exact(literal(label.ok_or_else(|| unfit(&format!("one of {}", labels.join(", "))))?))
            }
            Kind::Bool => match typed.to_ascii_lowercase().as_str() {
                "true" | "t" | "yes" | "y" | "on" | "1" => Value::Exact("true".into()),
                "false" | "f" | "no" | "n" | "off" | "0" => Value::Exact("false".into()),
                _ => return Err(unfit("true or false")),
            },
            Kind::Integer | Kind::Decimal => match typed.parse::<f64>() {
                Ok(number) if number.is_finite() => Value::Exact(typed.into()),
                _ => return Err(unfit("a number")),
            },
            Kind::Time => return Err(unfit("the column's name alone, which means that it is not NULL")),
            _ => Value::Text(literal(typed)),
        };
        Ok(Self { column, value: Some(value) })
    }

    /// Made of immutable functions, so that a partial index can have it.
    fn condition(&self) -> String {
        let column = format!("t.{}", identifier(&self.column.name));
        match &self.value {
            None => format!("{column} IS NOT NULL"),
            Some(Value::Exact(value)) => format!("({column} = {value}) IS TRUE"),
            Some(Value::Text(value)) => format!("(lower(btrim({column}::text)) = lower({value})) IS TRUE"),
        }
    }

    fn assignment(&self) -> Result<String> {
        let name = &self.column.name;
        let value = match (&self.value, self.column.kind) {
            (Some(Value::Exact(value) | Value::Text(value)), _) => value,
            (None, Kind::Time) => "now()",
            (None, Kind::Bool) => "true",
            (None, _) => {
                let cause = format!("the relay does not know what to write into {name}");
                return Err(Failure::operator(cause, format!("pass --sent-when {name}=VALUE")));
            }
        };
        Ok(format!("{} = {value}", identifier(name)))
    }
}
