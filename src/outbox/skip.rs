//! The test behind `--skip-when`.

use super::{
    failure::{Failure, Result},
    field::{Field, Form, Input, Scope},
    mark::Mark,
    role::Kind,
    schedule,
    value::Value,
};

#[derive(Clone, Debug)]
pub struct Skip {
    pub field: Field,
    /// `None` stands for any value but NULL.
    wanted: Option<String>,
}

impl Skip {
    /// A value that the column can never have is refused, since the rows that it was meant for would be sent.
    pub fn resolve(mark: &Mark, scope: &mut Scope) -> Result<Self> {
        let field = scope.field(&mark.column)?;
        let kind = match (&field.form, field.inputs.first().map(|input| &scope.inputs[*input])) {
            (Form::Plain, Some(Input::Column { column, .. })) => column.kind,
            _ => Kind::Text,
        };
        let wanted = mark.value.as_deref().map(|value| {
            canonical(value, kind).ok_or_else(|| {
                let cause = format!("the column {} holds {}", mark.column, kind.description());
                Failure::operator(cause, "give a value of that type")
            })
        });
        Ok(Self { field, wanted: wanted.transpose()? })
    }

    pub fn matches(&self, value: Value) -> bool {
        match (&self.wanted, value) {
            (None, value) => value.into_text() != Ok(None),
            (Some(wanted), Value::Number(digits)) => without_trailing_zeros(&digits) == without_trailing_zeros(wanted),
            (Some(wanted), value) => value.into_text().is_ok_and(|text| text.as_deref() == Some(wanted)),
        }
    }
}

/// The value as a column of that kind would give it.
fn canonical(value: &str, kind: Kind) -> Option<String> {
    match kind {
        Kind::Bool => match value.to_ascii_lowercase().as_str() {
            "true" | "t" | "yes" | "y" | "on" | "1" => Some("true".into()),
            "false" | "f" | "no" | "n" | "off" | "0" => Some("false".into()),
            _ => None,
        },
        Kind::Integer => value.parse::<i64>().ok().map(|integer| integer.to_string()),
        Kind::Decimal => value.parse::<f64>().ok().map(|_| value.to_owned()),
        Kind::Uuid => value.parse::<uuid::Uuid>().ok().map(|uuid| uuid.to_string()),
        Kind::Time => Some(schedule::to_rfc3339(value).into_owned()),
        _ => Some(value.to_owned()),
    }
}

fn without_trailing_zeros(digits: &str) -> &str {
    let has_plain_fraction = digits.contains('.') && !digits.contains(['e', 'E']);
    if has_plain_fraction { digits.trim_end_matches('0').trim_end_matches('.') } else { digits }
}
