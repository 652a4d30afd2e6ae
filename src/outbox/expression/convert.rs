//! Carries values into and out of an expression, so that JSON which passes through keeps its bytes.

use std::{fmt, sync::Arc};

use minijinja::{
    Value as Operand,
    value::{Enumerator, Object, ObjectRepr, ValueKind},
};

use crate::outbox::{
    json_path::{self, Level, Spelling},
    value::{MISSING, NOT_UTF8, Problem, Value},
};

/// A valid JSON object or array, or a number that an integer would not spell the same way.
#[derive(Debug)]
struct Verbatim(String, Spelling);

impl Object for Verbatim {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        match self.0.as_bytes().first() {
            Some(b'{') => ObjectRepr::Map,
            Some(b'[') => ObjectRepr::Seq,
            _ => ObjectRepr::Plain,
        }
    }

    fn get_value(self: &Arc<Self>, key: &Operand) -> Option<Operand> {
        from_json(Level::parse(&self.0).ok()?.get(&key.to_string(), self.1)?, self.1).ok()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        match Level::parse(&self.0) {
            Ok(Level::Object(fields)) => Enumerator::Values(fields.keys().map(|key| key.as_str().into()).collect()),
            Ok(Level::Array(items)) => {
                Enumerator::Values(items.iter().map(|item| from_json(item.get(), self.1).unwrap_or_default()).collect())
            }
            _ => Enumerator::NonEnumerable,
        }
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Bytes that are not UTF-8. MiniJinja would make lossy text of its own kind of bytes.
#[derive(Debug)]
struct Binary(Vec<u8>);

/// What `Binary` leaves in any text that is made from it. Unicode reserves this code point for such use.
const TAINT: char = '\u{fdd0}';

impl Object for Binary {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{TAINT}")
    }
}

fn from_json(json: &str, spelling: Spelling) -> Result<Operand, Problem> {
    match Value::from_json(json)? {
        Value::Json(json) => Ok(Operand::from_object(Verbatim(json.into_owned(), spelling))),
        scalar => to_operand(scalar),
    }
}

/// A NULL is undefined, so that `default` replaces it and no filter makes the word "none" of it.
pub fn to_operand(value: Value) -> Result<Operand, Problem> {
    Ok(match value {
        Value::Null => Operand::UNDEFINED,
        Value::Bool(flag) => flag.into(),
        Value::Number(digits) => match digits.parse::<i64>() {
            Ok(integer) if integer.to_string() == digits => integer.into(),
            _ => Operand::from_object(Verbatim(digits.into_owned(), Spelling::Exact)),
        },
        Value::Text(text) => text.as_ref().into(),
        Value::Json(json) => from_json(&json, Spelling::Exact)?,
        Value::Bytes(bytes) if str::from_utf8(&bytes).is_ok() => Operand::from_bytes(bytes),
        Value::Bytes(bytes) => Operand::from_object(Binary(bytes)),
        Value::Interval(interval) => interval.to_string().into(),
    })
}

/// The JSON that the value holds. A NULL holds an empty object, in which every key is missing.
pub fn to_document(value: Value, spelling: Spelling) -> Result<Operand, Problem> {
    let source = value.into_source()?;
    let json = source.as_deref().map(json_path::trim).filter(|json| *json != "null").unwrap_or("{}");
    Level::parse(json)?;
    from_json(json, spelling)
}

pub fn to_value(operand: &Operand) -> Result<Value<'static>, Problem> {
    if let Some(Binary(bytes)) = operand.downcast_object_ref() {
        return Ok(Value::Bytes(bytes.clone()));
    }
    Ok(match operand.kind() {
        ValueKind::String if operand.as_str().is_some_and(|text| text.contains(TAINT)) => return Err(NOT_UTF8),
        ValueKind::Undefined => return Err(MISSING),
        ValueKind::None => Value::Null,
        ValueKind::Bool => Value::Bool(operand.is_true()),
        ValueKind::Number | ValueKind::Plain => Value::Number(operand.to_string().into()),
        ValueKind::String => Value::Text(operand.to_string().into()),
        ValueKind::Bytes => Value::Bytes(operand.as_bytes().unwrap_or_default().to_vec()),
        _ => Value::Json(to_json(operand)?.into()),
    })
}

pub fn to_json(operand: &Operand) -> Result<String, Problem> {
    const NO_JSON_FORM: Problem = "has no form in JSON";
    if let Some(Verbatim(json, _)) = operand.downcast_object_ref() {
        return Ok(json.clone());
    }
    let quoted = |text: &str| serde_json::Value::from(text).to_string();
    let items = || operand.try_iter().map_err(|_| NO_JSON_FORM);
    match operand.kind() {
        ValueKind::Undefined | ValueKind::None => Ok("null".into()),
        ValueKind::Bool => Ok(operand.is_true().to_string()),
        ValueKind::Number => Ok(operand.to_string()),
        ValueKind::String | ValueKind::Bytes | ValueKind::Plain => {
            Ok(quoted(&to_value(operand)?.into_text()?.unwrap_or_default()))
        }
        ValueKind::Seq | ValueKind::Iterable => {
            let items: Vec<String> = items()?.map(|item| to_json(&item)).collect::<Result<_, _>>()?;
            Ok(format!("[{}]", items.join(",")))
        }
        ValueKind::Map => {
            let mut fields = Vec::new();
            for key in items()? {
                let value = operand.get_item(&key).map_err(|_| NO_JSON_FORM)?;
                fields.push(format!("{}:{}", quoted(&key.to_string()), to_json(&value)?));
            }
            Ok(format!("{{{}}}", fields.join(",")))
        }
        _ => Err(NO_JSON_FORM),
    }
}
