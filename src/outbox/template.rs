//! The syntax of a template: text with fields in braces, as in `orders.{event_type}.{headers.region}`.

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part<Field> {
    Literal(String),
    Field(Field),
}

/// Splits a template at its braces. `{{` and `}}` stand for the braces themselves.
pub fn parse(template: &str) -> Result<Vec<Part<String>>, String> {
    let mut parts = Vec::new();
    let mut rest = template;
    while let Some(at) = rest.find(['{', '}']) {
        let (literal, brace) = rest.split_at(at);
        parts.push(Part::Literal(literal.into()));
        rest = if brace.starts_with("{{") || brace.starts_with("}}") {
            parts.push(Part::Literal(brace[..1].into()));
            &brace[2..]
        } else {
            let field = brace.strip_prefix('{').and_then(|opened| opened.split_once('}'));
            let (name, after) = field.filter(|(name, _)| !name.contains('{')).ok_or("its braces do not pair up")?;
            if name.trim().is_empty() {
                return Err("`{}` names no column".into());
            }
            parts.push(Part::Field(name.trim().into()));
            after
        };
    }
    parts.push(Part::Literal(rest.into()));
    parts.retain(|part| *part != Part::Literal(String::new()));
    Ok(parts)
}

/// The template's text, if it has no field.
pub fn constant<Field>(parts: &[Part<Field>]) -> Option<String> {
    parts.iter().map(|part| if let Part::Literal(text) = part { Some(text.as_str()) } else { None }).collect()
}

pub fn fields<Field>(parts: &[Part<Field>]) -> impl Iterator<Item = &Field> {
    parts.iter().filter_map(|part| if let Part::Field(field) = part { Some(field) } else { None })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_literals_and_escapes_are_told_apart() {
        let literal = |text: &str| Part::Literal(text.into());
        assert_eq!(parse("é.{ kind }{{"), Ok(vec![literal("é."), Part::Field("kind".into()), literal("{")]));
        assert_eq!(parse(""), Ok(vec![]));
        for wrong in ["{a", "a}", "{}", "{a{b}"] {
            assert!(parse(wrong).is_err(), "{wrong}");
        }
    }
}
