//! Splits a URL. The `url` crate cannot, because these may list several hosts, or none.

use percent_encoding::percent_decode_str;

use super::Pairs;

/// libpq's, GeoDjango's and Rails' for PostGIS, Doctrine's, and Ecto's.
const SCHEMES: [&str; 7] = ["postgres", "postgresql", "postgis", "pgsql", "pdo-pgsql", "pdo_pgsql", "ecto"];

const WRONG_SCHEME: &str = "it must start with postgres://";

/// What a `+` stands for after the `?`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Plus {
    Itself,
    Space,
}

pub fn split(scheme: &str, rest: &str) -> Result<Pairs, &'static str> {
    // SQLAlchemy names its driver, as in `postgresql+psycopg`, and writes its options as a form does.
    let (scheme, plus) = match scheme.split_once('+') {
        Some((scheme, _driver)) => (scheme, Plus::Space),
        None => (scheme, Plus::Itself),
    };
    if scheme == "prisma" {
        return Err("it names Prisma's proxy, and the relay needs the direct URL of Postgres");
    }
    if !SCHEMES.iter().any(|known| known.eq_ignore_ascii_case(scheme)) {
        return Err(WRONG_SCHEME);
    }
    after_scheme(rest, plus)
}

/// `text` is what follows `jdbc:`.
pub fn jdbc(text: &str) -> Result<Pairs, &'static str> {
    let rest = text.strip_prefix("postgresql:").ok_or("a JDBC URL must start with jdbc:postgresql:")?;
    match rest.strip_prefix("//") {
        Some(rest) => after_scheme(rest, Plus::Space),
        None => after_scheme(&format!("localhost/{}", rest.trim_start_matches('/')), Plus::Space),
    }
}

fn after_scheme(text: &str, plus: Plus) -> Result<Pairs, &'static str> {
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
    let (hosts, ports) = hosts_and_ports(servers)?;
    let mut pairs = Pairs::new();
    for (keyword, value) in
        [("user", user), ("password", password), ("host", &hosts), ("port", &ports), ("dbname", database)]
    {
        if !value.is_empty() {
            pairs.push((keyword.into(), decode(value, Plus::Itself)?));
        }
    }
    pairs.extend(options(query, plus)?);
    Ok(pairs)
}

fn hosts_and_ports(servers: &str) -> Result<(String, String), &'static str> {
    let mut hosts = Vec::new();
    let mut ports = Vec::new();
    for server in servers.split(',').map(str::trim) {
        let (host, port) = match server.strip_prefix('[') {
            Some(bracketed) => bracketed.split_once(']').ok_or("an IPv6 address lacks its closing bracket")?,
            None => server.split_once(':').unwrap_or((server, "")),
        };
        hosts.push(host);
        ports.push(port.trim_start_matches(':'));
    }
    Ok((hosts.join(","), ports.join(",")))
}

fn options(query: &str, plus: Plus) -> Result<Pairs, &'static str> {
    let mut pairs = Pairs::new();
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (name, value) = match pair.split_once('=') {
            Some(both) => both,
            None if pair == "ssl" => ("ssl", "true"),
            None => return Err("an option after the ? has no value"),
        };
        // Postgres has no switch `-c+`, so there the `+` can only be a space.
        let plus = if name == "options" && value.starts_with("-c+") { Plus::Space } else { plus };
        let name = decode(name, plus)?;
        let value = decode(value, plus)?;
        // SQLAlchemy repeats `host=name:port` to list hosts. For libpq the last one counts.
        let is_listed = name == "host" && (plus == Plus::Space || value.contains(':'));
        match pairs.iter_mut().find(|(earlier, _)| is_listed && *earlier == name) {
            Some((_, hosts)) => *hosts = format!("{hosts},{value}"),
            None => pairs.push((name, value)),
        }
    }
    Ok(pairs)
}

fn decode(part: &str, plus: Plus) -> Result<String, &'static str> {
    let part = if plus == Plus::Space { part.replace('+', " ") } else { part.to_owned() };
    percent_decode_str(&part).decode_utf8().map(String::from).map_err(|_| "it is not UTF-8")
}
