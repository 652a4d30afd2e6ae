//! The filters that the relay adds to MiniJinja's own.

use std::{error::Error as _, fmt};

use base64::{
    Engine,
    engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT},
};
use minijinja::{Environment, Error, ErrorKind, Value as Operand};

use super::convert;
use crate::outbox::{
    json_path::Spelling,
    value::{NULL, Problem, Value},
};

type Filter = fn(&Operand) -> Result<Operand, Problem>;

const FILTERS: [(&str, Filter); 6] = [
    ("b64decode", decode_base64),
    ("b64encode", |operand| Ok(STANDARD.encode(bytes(operand)?).into())),
    ("hex", |operand| Ok(hex::encode(bytes(operand)?).into())),
    // MiniJinja's own would replace what is not UTF-8.
    ("string", |operand| Ok(text(operand)?.into())),
    ("fromjson", |operand| convert::to_document(Value::Text(text(operand)?.into()), Spelling::Exact)),
    ("tojson", |operand| Ok(convert::to_json(operand)?.into())),
];

/// Carries a problem through MiniJinja.
#[derive(Debug)]
struct Rejected(Problem);

impl fmt::Display for Rejected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for Rejected {}

pub fn add_to(environment: &mut Environment) {
    for (name, filter) in FILTERS {
        environment.add_filter(name, move |operand: &Operand| apply(operand, filter));
    }
    environment.add_filter("substring", |operand: &Operand, start: isize, end: Option<isize>| {
        apply(operand, |operand| Ok(substring(&text(operand)?, start, end).into()))
    });
}

fn apply(operand: &Operand, filter: impl Fn(&Operand) -> Result<Operand, Problem>) -> Result<Operand, Error> {
    if operand.is_undefined() {
        return Err(Error::from(ErrorKind::UndefinedError));
    }
    filter(operand).map_err(|problem| Error::from(ErrorKind::InvalidOperation).with_source(Rejected(problem)))
}

/// Counts characters from 0, and from the end if negative. The one at `end` is left out.
fn substring(text: &str, start: isize, end: Option<isize>) -> String {
    let length = text.chars().count();
    let place = |at: isize| usize::try_from(at).unwrap_or_else(|_| length.saturating_add_signed(at));
    text.chars().take(end.map_or(length, place)).skip(place(start)).collect()
}

/// What one of these filters found wrong.
pub fn problem_in(error: &Error) -> Option<Problem> {
    error.source()?.downcast_ref().map(|Rejected(problem)| *problem)
}

/// Takes either alphabet, with or without padding and line breaks.
fn decode_base64(operand: &Operand) -> Result<Operand, Problem> {
    let mut encoded = bytes(operand)?;
    encoded.retain(|byte| !byte.is_ascii_whitespace());
    for byte in &mut encoded {
        match byte {
            b'-' => *byte = b'+',
            b'_' => *byte = b'/',
            _ => {}
        }
    }
    let decoded = STANDARD_PAD_INDIFFERENT.decode(encoded).map_err(|_| "is not valid base64")?;
    convert::to_operand(Value::Bytes(decoded))
}

fn text(operand: &Operand) -> Result<String, Problem> {
    Ok(convert::to_value(operand)?.into_text()?.ok_or(NULL)?.into_owned())
}

fn bytes(operand: &Operand) -> Result<Vec<u8>, Problem> {
    match convert::to_value(operand)? {
        Value::Bytes(bytes) => Ok(bytes),
        other => Ok(other.into_text()?.ok_or(NULL)?.into_owned().into_bytes()),
    }
}
