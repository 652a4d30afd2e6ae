//! Splits a libpq connection string, in either of its forms, into keywords and values.
//!
//! tokio-postgres has a parser too, but it rejects the certificate keywords. No error here quotes the
//! text, because a password that breaks the syntax can land in any part of it.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;

pub type Keywords = BTreeMap<String, String>;

pub fn parse(text: &str) -> Result<Keywords, &'static str> {
    match text.split_once("://") {
        Some((scheme, rest)) if !scheme.contains('=') => {
            // SQLAlchemy's `postgresql+psycopg` is common in DATABASE_URL.
            let scheme = scheme.split('+').next().unwrap_or_default().to_ascii_lowercase();
            if scheme == "postgres" || scheme == "postgresql" {
                url(rest)
            } else {
                Err("it must start with postgres://")
            }
        }
        _ => pairs(text),
    }
}

fn url(text: &str) -> Result<Keywords, &'static str> {
    let decode = |part: &str| percent_decode_str(part).decode_utf8().map(String::from).map_err(|_| "it is not UTF-8");
    let mut keywords = Keywords::new();
    // An `@` in the query is no end of a password, but one after a `?` in a password is.
    let before_path = text.split('/').next().unwrap_or_default();
    let at = before_path
        .rmatch_indices('@')
        .map(|(at, _)| at)
        .find(|at| before_path[..*at].split_once('?').is_none_or(|(_, query)| !query.contains('=')));
    let (login, rest) = at.map_or(("", text), |at| (&text[..at], &text[at + 1..]));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (servers, database) = rest.split_once('/').unwrap_or((rest, ""));
    if database.contains('@') {
        return Err("a password with / ? or @ in it must be percent-encoded");
    }
    let (mut hosts, mut ports) = (Vec::new(), Vec::new());
    for server in servers.split(',').map(str::trim) {
        let (host, port) = match server.strip_prefix('[') {
            Some(bracketed) => bracketed.split_once(']').map(|(host, port)| (host, port.trim_start_matches(':'))),
            None => Some(server.split_once(':').unwrap_or((server, ""))),
        }
        .ok_or("an IPv6 address lacks its closing bracket")?;
        hosts.push(host);
        ports.push(port);
    }
    let (hosts, ports) = (hosts.join(","), ports.join(","));
    for (keyword, value) in
        [("user", user), ("password", password), ("host", &hosts), ("port", &ports), ("dbname", database)]
    {
        if !value.is_empty() {
            keywords.insert(keyword.into(), decode(value)?);
        }
    }
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (keyword, value) = pair.split_once('=').ok_or("an option after the ? has no value")?;
        keywords.insert(decode(keyword)?.to_ascii_lowercase(), decode(value)?);
    }
    Ok(keywords)
}

fn pairs(mut text: &str) -> Result<Keywords, &'static str> {
    let mut keywords = Keywords::new();
    while !text.trim().is_empty() {
        let pair = text.split_once('=').filter(|(keyword, _)| !keyword.trim().contains(char::is_whitespace));
        let (keyword, rest) = pair.ok_or("it is neither a postgres:// URL nor a list of key=value")?;
        let quoted = rest.trim_start().strip_prefix('\'');
        let mut characters = quoted.unwrap_or(rest.trim_start()).chars();
        let mut value = String::new();
        loop {
            match characters.next() {
                Some('\\') => value.extend(characters.next()),
                Some('\'') if quoted.is_some() => break,
                None if quoted.is_some() => return Err("a quoted value lacks its closing quote"),
                Some(character) if quoted.is_some() || !character.is_whitespace() => value.push(character),
                _ => break,
            }
        }
        keywords.insert(keyword.trim().to_ascii_lowercase(), value);
        text = characters.as_str();
    }
    Ok(keywords)
}

/// The password of the first line of a `.pgpass` file that matches host, port, database and user.
pub fn password_from_file(file: &str, wanted: [&str; 4]) -> Option<String> {
    file.lines().filter(|line| !line.starts_with('#')).find_map(|line| {
        let (mut fields, mut characters) = (vec![String::new()], line.chars());
        while let Some(character) = characters.next() {
            match character {
                ':' => fields.push(String::new()),
                '\\' => fields.last_mut()?.extend(characters.next()),
                _ => fields.last_mut()?.push(character),
            }
        }
        fields
            .iter()
            .zip(wanted)
            .all(|(field, wanted)| field == "*" || field == wanted)
            .then(|| fields.get(4).cloned())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flat(text: &str) -> String {
        parse(text).unwrap().iter().map(|(keyword, value)| format!("{keyword}={value};")).collect()
    }

    #[test]
    fn both_forms_mean_the_same() {
        let expected = "dbname=my db;host=a,::1;password=p@ss 'w;port=1,;sslmode=require;user=u;";
        assert_eq!(flat("PostgreSQL://u:p@ss%20'w@a:1,[::1]/my%20db?sslmode=require"), expected);
        assert_eq!(flat(r"host=a,::1 port = 1, user=u password='p@ss \'w' dbname=my\ db  sslmode=require"), expected);
        assert_eq!(flat("postgres:///db?host=%2Ftmp"), "dbname=db;host=/tmp;");
        assert_eq!(flat("postgres://h?user=a@b"), "host=h;user=a@b;");
        assert_eq!(flat("postgres://u:a?b@h"), "host=h;password=a?b;user=u;");
        assert_eq!(flat(""), "");
    }

    #[test]
    fn nonsense_is_refused() {
        for wrong in ["mysql://h/db", "just words", "password='open", "postgres://u:a/b@h/db", "postgres://[::1/db"] {
            assert!(parse(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn the_first_matching_line_of_a_password_file_counts() {
        let file = "# comment\r\nother:*:*:*:no\r\nh:*:db:u:a\\:b\r\n*:*:*:*:fallback";
        assert_eq!(password_from_file(file, ["h", "1", "db", "u"]).as_deref(), Some("a:b"));
        assert_eq!(password_from_file(file, ["x", "1", "db", "u"]).as_deref(), Some("fallback"));
    }
}
