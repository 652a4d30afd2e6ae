//! Rewrites an array or an hstore, as Postgres renders it, as JSON.

use super::role::Element;

/// `{1,NULL,"a b"}`, nested or not, and with or without its bounds in front.
pub fn array_to_json(rendered: &str, element: Element) -> Option<String> {
    let mut rest = &rendered[rendered.find('{')?..];
    let mut json = String::with_capacity(rest.len());
    while let Some(first) = rest.chars().next() {
        let punctuation = match first {
            '{' => '[',
            '}' => ']',
            ',' => ',',
            _ => {
                let item = take_item(&mut rest)?;
                push_item(&mut json, item.as_deref(), element);
                continue;
            }
        };
        json.push(punctuation);
        rest = &rest[1..];
    }
    Some(json)
}

/// `"a"=>"1", "b"=>NULL`
pub fn hstore_to_json(mut rest: &str) -> Option<String> {
    let mut json = String::from("{");
    while !rest.is_empty() {
        let key = take_item(&mut rest)??;
        push_item(&mut json, Some(&key), Element::Text);
        rest = rest.strip_prefix("=>")?;
        json.push(':');
        let value = take_item(&mut rest)?;
        push_item(&mut json, value.as_deref(), Element::Text);
        if let Some(next) = rest.strip_prefix(", ") {
            json.push(',');
            rest = next;
        }
    }
    json.push('}');
    Some(json)
}

/// Takes a quoted or a bare item off the front. The inner `None` is a NULL.
fn take_item(rest: &mut &str) -> Option<Option<String>> {
    let Some(quoted) = rest.strip_prefix('"') else {
        let (bare, after) = rest.split_at(rest.find([',', '}']).unwrap_or(rest.len()));
        *rest = after;
        return Some((bare != "NULL").then(|| bare.to_owned()));
    };
    let mut item = String::new();
    let mut characters = quoted.chars();
    loop {
        match characters.next()? {
            '"' => break,
            '\\' => item.push(characters.next()?),
            other => item.push(other),
        }
    }
    *rest = characters.as_str();
    Some(Some(item))
}

fn push_item(json: &mut String, item: Option<&str>, element: Element) {
    match (item, element) {
        (None, _) => json.push_str("null"),
        (Some(flag), Element::Bool) => json.push_str(if flag == "t" { "true" } else { "false" }),
        (Some(document), Element::Json) => json.push_str(document),
        // JSON has no number for NaN or Infinity.
        (Some(digits), Element::Number) if digits.ends_with(|last: char| last.is_ascii_digit()) => {
            json.push_str(digits)
        }
        (Some(text), _) => json.push_str(&serde_json::Value::from(text).to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arrays_keep_their_nesting_nulls_and_odd_characters() {
        let cases = [
            (r#"{é,"NULL",NULL,"a \"b\", {c}\\",""}"#, Element::Text, r#"["é","NULL",null,"a \"b\", {c}\\",""]"#),
            ("[0:1][1:2]={{1.50,NaN},{-3,1e+20}}", Element::Number, r#"[[1.50,"NaN"],[-3,1e+20]]"#),
            ("{t,f}", Element::Bool, "[true,false]"),
            (r#"{"{\"a\": 1}",2}"#, Element::Json, r#"[{"a": 1},2]"#),
            ("{}", Element::Text, "[]"),
        ];
        for (rendered, element, json) in cases {
            assert_eq!(array_to_json(rendered, element).unwrap(), json);
        }
        assert_eq!(array_to_json(r#"{"open"#, Element::Text), None);
    }

    #[test]
    fn an_hstore_is_an_object_of_strings() {
        assert_eq!(hstore_to_json(r#""a"=>NULL, "b\"=>"=>"1, 2""#).unwrap(), r#"{"a":null,"b\"=>":"1, 2"}"#);
        assert_eq!(hstore_to_json("").unwrap(), "{}");
        assert_eq!(hstore_to_json("a"), None);
    }
}
