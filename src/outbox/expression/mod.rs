//! Fields that compute a value, as in `{address | split('/') | last}`. They are MiniJinja expressions.

mod convert;
mod filters;

use std::sync::LazyLock;

use minijinja::{Environment, ErrorKind, UndefinedBehavior, Value as Operand};

use super::{
    failure::{Failure, Result},
    json_path::Spelling,
    value::{Problem, Value},
};

const REMEDY: &str = "correct the expression; docs/message-format.md lists the filters";
const MISSING_OR_NULL: Problem = "is missing, or reads a value that is missing or NULL";

static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    // A missing value may be tested for, but never passes for an empty string.
    environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    filters::add_to(&mut environment);
    environment
});

#[derive(Debug)]
pub struct Expression {
    compiled: minijinja::Expression<'static, 'static>,
    /// In the order in which they are first written.
    pub variables: Vec<Variable>,
}

#[derive(Debug)]
pub struct Variable {
    pub name: String,
    /// A path leads into it, so its text is read as JSON.
    pub is_document: bool,
    /// How the keys of that path are matched.
    pub spelling: Spelling,
}

impl Expression {
    /// Whether a field is more than a name or a path, both of which may have dashes and spaces.
    pub fn is_meant_by(field: &str) -> bool {
        field.contains(['|', '[', '(', '~', '\''])
            || field.bytes().all(|byte| byte.is_ascii_digit())
            || ["true", "false"].contains(&field)
            || [" if ", " or ", " and ", " is ", " + ", " - ", " * ", " / ", " // ", " % ", "==", "!=", " < ", " > "]
                .iter()
                .any(|operator| field.contains(operator))
    }

    pub fn compile(text: &str) -> Result<Self> {
        let invalid =
            |detail: String| Failure::operator(format!("{{{text}}} is not a valid expression: {detail}"), REMEDY);
        let compiled =
            ENVIRONMENT.compile_expression_owned(text.to_owned()).map_err(|error| invalid(describe(&error)))?;
        let code = without_strings(text);
        check_names(&code).map_err(invalid)?;
        let mut variables = Vec::new();
        for name in compiled.undeclared_variables(false) {
            let is_function = uses(&code, &name).any(|(_, after)| after.starts_with('('));
            if is_function && ENVIRONMENT.globals().any(|(global, _)| global == name) {
                continue;
            }
            let is_document = uses(&code, &name).any(|(_, after)| after.starts_with('.') || after.starts_with("['"));
            variables.push(Variable { name, is_document, spelling: Spelling::Exact });
        }
        variables.sort_by_key(|variable| uses(&code, &variable.name).next().map(|(at, _)| at));

        // A trial on stand-ins finds the mistakes that no row could cure.
        let stand_ins = Operand::from_pairs(variables.iter().map(|variable| (variable.name.as_str(), "")));
        if let Err(error) = compiled.eval(stand_ins)
            && (variables.is_empty()
                || matches!(error.kind(), ErrorKind::TooManyArguments | ErrorKind::MissingArgument))
        {
            return Err(invalid(describe(&error)));
        }
        Ok(Self { compiled, variables })
    }

    /// Takes one value for each variable.
    pub fn evaluate(&self, values: Vec<Value>) -> std::result::Result<Value<'static>, Problem> {
        let mut context = Vec::with_capacity(values.len());
        for (variable, value) in self.variables.iter().zip(values) {
            let operand = if variable.is_document {
                convert::to_document(value, variable.spelling)?
            } else {
                convert::to_operand(value)?
            };
            context.push((variable.name.as_str(), operand));
        }
        match self.compiled.eval(Operand::from_pairs(context)) {
            Ok(result) if result.is_undefined() => Err(MISSING_OR_NULL),
            Ok(result) => convert::to_value(&result),
            Err(error) if error.kind() == ErrorKind::UndefinedError => Err(MISSING_OR_NULL),
            // The library's own message is not used, because it can quote the value.
            Err(error) => Err(filters::problem_in(&error).unwrap_or("cannot be computed from this row's values")),
        }
    }
}

fn describe(error: &minijinja::Error) -> String {
    error.detail().map_or_else(|| error.kind().to_string(), String::from)
}

/// The expression with each string emptied, and written `''`.
fn without_strings(text: &str) -> String {
    let mut code = String::new();
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        if character != '\'' && character != '"' {
            code.push(character);
            continue;
        }
        while let Some(inner) = characters.next().filter(|inner| *inner != character) {
            if inner == '\\' {
                characters.next();
            }
        }
        code.push_str("''");
    }
    code
}

fn is_in_name(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

fn first_name(code: &str) -> &str {
    code.trim_start().split(|character| !is_in_name(character)).next().unwrap_or_default()
}

/// Where the name stands alone, and what follows it there.
fn uses<'a>(code: &'a str, name: &'a str) -> impl Iterator<Item = (usize, &'a str)> {
    let found = code.match_indices(name).map(|(at, name)| (at, &code[at + name.len()..]));
    found.filter(|(at, after)| {
        !code[..*at].ends_with(|last| is_in_name(last) || last == '.') && !after.starts_with(is_in_name)
    })
}

/// MiniJinja looks up a filter, a test or a method only when a value reaches it, which would be too late.
fn check_names(code: &str) -> std::result::Result<(), String> {
    // A slice of a missing value is an empty list, and would be sent as one.
    if code.contains(':') {
        return Err("values have no slices, so write `| substring(start, end)`".into());
    }
    let mut state = ENVIRONMENT.empty_state();
    for name in code.split('|').skip(1).map(first_name) {
        if state.apply_filter(name, &[]).is_err_and(|error| error.kind() == ErrorKind::UnknownFilter) {
            return Err(format!("there is no filter {name}"));
        }
    }
    for name in code.split(" is ").skip(1).map(|test| first_name(test.trim_start().trim_start_matches("not "))) {
        if state.perform_test(name, &[]).is_err_and(|error| error.kind() == ErrorKind::UnknownTest) {
            return Err(format!("there is no test {name}"));
        }
    }
    for after_dot in code.split('.').skip(1) {
        let name = first_name(after_dot);
        if after_dot.trim_start()[name.len()..].starts_with('(') {
            return Err(format!("values have no methods, so write `| {name}(...)`"));
        }
    }
    Ok(())
}
