//! Reads a connection string in any of the forms that applications keep, as libpq's keywords and values.
//!
//! tokio-postgres has a parser too, but it rejects the certificate keywords and knows libpq's forms alone. No error
//! here quotes the text, because a password that breaks the syntax can land in any part of it.

mod dialects;
mod pairs;
mod url;

use std::collections::BTreeMap;

/// libpq's keywords, and `search_path`.
pub type Keywords = BTreeMap<&'static str, String>;

/// Names and values, as they were written and in that order.
type Pairs = Vec<(String, String)>;

/// Where the same name means different things, the syntax tells whose it is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Syntax {
    Url,
    Jdbc,
    /// `host=db user=app`
    Libpq,
    /// `Host=db;Username=app`, from Npgsql or PDO.
    Semicolons,
}

pub fn parse(text: &str) -> Result<Keywords, String> {
    let (syntax, pairs) = split(text)?;
    if pairs.iter().any(|(_, value)| value.contains('\0')) {
        return Err("it has a NUL character".into());
    }
    dialects::translate(syntax, pairs)
}

fn split(text: &str) -> Result<(Syntax, Pairs), &'static str> {
    if let Some(rest) = text.strip_prefix("jdbc:") {
        return Ok((Syntax::Jdbc, url::jdbc(rest)?));
    }
    if let Some((scheme, rest)) = text.split_once("://").filter(|(scheme, _)| !scheme.contains('=')) {
        return Ok((Syntax::Url, url::split(scheme, rest)?));
    }
    let text = text.strip_prefix("pgsql:").unwrap_or(text);
    if pairs::has_semicolons(text) {
        Ok((Syntax::Semicolons, pairs::by_semicolons(text)?))
    } else {
        Ok((Syntax::Libpq, pairs::by_spaces(text)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flat(text: &str) -> String {
        let keywords = parse(text).unwrap_or_else(|cause| panic!("{text}: {cause}"));
        keywords.iter().map(|(keyword, value)| format!("{keyword}={value}")).collect::<Vec<_>>().join("|")
    }

    #[test]
    fn every_syntax_can_say_the_same() {
        for text in [
            "PostgreSQL://u:p@ss%20'w;@a:1,[::1]/my%20db?sslmode=require",
            r"host=a,::1 port = 1, user=u password='p@ss \'w;' dbname=my\ db  sslmode=require",
            "jdbc:postgresql://a:1,[::1]/my%20db?user=u&password=p%40ss+'w;&sslmode=require",
            "postgresql+psycopg://u:p%40ss%20'w;@/my%20db?host=a:1&host=[::1]&sslmode=require",
            r#"Server=a:1,::1; User Id=u; Password="p@ss 'w;"; Database=my db; SSL Mode=Require;"#,
            "Host=a:1,[::1];Username=u;PWD='p@ss ''w;';DB=my db;SslMode=Require",
        ] {
            assert_eq!(flat(text), "dbname=my db|host=a,::1|password=p@ss 'w;|port=1,|sslmode=require|user=u");
        }
    }

    #[test]
    fn each_option_means_what_it_does_at_home() {
        for (text, expected) in [
            ("", ""),
            ("postgres:///db?host=%2Ftmp", "dbname=db|host=/tmp"),
            ("postgres://h?user=a@b", "host=h|user=a@b"),
            ("postgres://u:a?b@h", "host=h|password=a?b|user=u"),
            ("postgres://?password=a+b", "password=a+b"),
            ("postgres://?options=-c+role%3Dapp", "options=-c role=app"),
            ("postgres://?host=a&host=b", "host=b"),
            ("host=h password=a;b=c", "host=h|password=a;b=c"),
            ("password='a;host=b' host=h", "host=h|password=a;host=b"),
            ("postgres://?schema=Shop&connection_limit=5&pgbouncer=true", "search_path=\"Shop\""),
            ("postgres://?sslaccept=strict", "sslmode=verify-full"),
            ("postgres://?sslaccept=strict&sslmode=disable", "sslmode=disable"),
            ("postgres://?sslmode=require&sslaccept=accept_invalid_certs", "sslmode=no-verify"),
            ("postgres://?sslcert=ca&sslidentity=me", "sslcert=me|sslkey=me|sslmode=require|sslrootcert=ca"),
            ("postgres://?ssl=true", "sslmode=verify-full"),
            ("postgres://?ssl=0", "sslmode=disable"),
            ("postgres://?ssl=no-verify", "sslmode=no-verify"),
            ("postgres://?sslmode=require&ssl=true", "sslmode=require"),
            ("postgresql+asyncpg://?ssl=require&prepared_statement_cache_size=0", "sslmode=require"),
            ("postgresql+pg8000://?unix_sock=/run/pg/.s.PGSQL.5433", "host=/run/pg|port=5433"),
            ("postgis://?pool=5&encoding=unicode&schema_search_path=a,b&timeout=5000", "search_path=a,b"),
            ("pdo-pgsql://h?serverVersion=16&charset=utf8", "host=h"),
            ("pgsql:host=h;dbname=d", "dbname=d|host=h"),
            ("jdbc:postgresql:shop?ssl", "dbname=shop|host=localhost|sslmode=verify-full"),
            ("jdbc:postgresql://h/?ssl=false&targetServerType=master", "host=h|target_session_attrs=primary"),
            (
                "jdbc:postgresql://h?ssl=true&sslfactory=org.postgresql.ssl.NonValidatingFactory",
                "host=h|sslmode=no-verify",
            ),
            ("Host=h;Timeout=3;Command Timeout=9;Search Path=a, b", "connect_timeout=3|host=h|search_path=a, b"),
            ("Host=a,b:2;Port=1", "host=a,b|port=1,2"),
            ("Host=h;SSL Mode=VerifyFull;Trust Server Certificate=true", "host=h|sslmode=verify-full"),
            ("Host=h;SSL Mode=VerifyCA;Root Certificate=ca", "host=h|sslmode=verify-ca|sslrootcert=ca"),
            ("Host=h;SSL Certificate=me", "host=h|sslcert=me|sslkey=me"),
            ("Password=a b;Host=h", "host=h|password=a b"),
        ] {
            assert_eq!(flat(text), expected, "{text}");
        }
    }

    #[test]
    fn nonsense_and_unknown_demands_are_refused_without_quoting_the_password() {
        for wrong in [
            "mysql://h/db",
            "jdbc:mysql://h/db",
            "prisma+postgres://h/?api_key=cret",
            "just words",
            "password='cret",
            "postgres://u:se/cret@h/db",
            "postgres://[::1/db",
            "postgres://h?sslmod=require",
            "postgres://h?ssl=maybe",
            "postgres://h?auth_timeout=1",
            "postgres://h?password=se&cret=1",
            "postgres://h?user=a%00b",
            "jdbc:postgresql://h?sslfactory=com.example.Pinning",
            "jdbc:postgresql://h?socketFactory=com.example.Tunnel",
            "Host=h;Password=se;cret=1",
            "Host=h;Password=\"cret",
            "Host=h;Check Certificate Revocation=true",
            "user=u;secretword=cret1",
        ] {
            let cause = parse(wrong).expect_err(wrong);
            assert!(!cause.replace("secretword", "").contains("cret"), "{cause}");
        }
    }
}
