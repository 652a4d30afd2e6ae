//! The keywords of a connection string, with libpq's variables filling in what it leaves out.

use std::{env, fmt::Display, path::PathBuf, str::FromStr, time::Duration};

use crate::{
    outbox::failure::{Failure, Result},
    postgres::conninfo::{self, Keywords},
};

const VARIABLES: [(&str, &str); 27] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("sslcertmode", "PGSSLCERTMODE"),
    ("sslsni", "PGSSLSNI"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("gssencmode", "PGGSSENCMODE"),
    // Read only to be refused: going on without them would connect elsewhere, or less safely, than asked.
    ("service", "PGSERVICE"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("require_auth", "PGREQUIREAUTH"),
    ("requirepeer", "PGREQUIREPEER"),
];

/// Hands out each keyword once, so that what is left at the end is what nothing understood.
pub struct Options(Keywords);

pub fn invalid(cause: impl Display) -> Failure {
    let remedy = "correct --database-url or the PG* variables; a URL reads postgres://user:password@host:5432/database";
    Failure::operator(format!("the database URL is not usable: {cause}"), remedy)
}

/// One of libpq's default files, if it exists.
pub fn home_file(name: &str) -> Option<PathBuf> {
    Some(env::home_dir()?.join(name)).filter(|path| path.exists())
}

impl Options {
    pub fn read(text: &str) -> Result<Self> {
        let mut keywords = conninfo::parse(text).map_err(invalid)?;
        for (keyword, variable) in VARIABLES {
            if let Some(value) = env::var(variable).ok().filter(|value| !value.is_empty()) {
                keywords.entry(keyword).or_insert(value);
            }
        }
        Ok(Self(keywords))
    }

    pub fn text(&mut self, keyword: &str) -> Option<String> {
        self.0.remove(keyword).filter(|value| !value.is_empty())
    }

    pub fn path(&mut self, keyword: &str) -> Option<PathBuf> {
        self.text(keyword).map(PathBuf::from)
    }

    pub fn list(&mut self, keyword: &str) -> Vec<String> {
        self.text(keyword).iter().flat_map(|list| list.split(',')).map(|item| item.trim().to_owned()).collect()
    }

    pub fn number<T: FromStr>(&mut self, keyword: &str) -> Result<Option<T>> {
        self.text(keyword)
            .map(|value| value.trim().parse().map_err(|_| invalid(format!("{keyword} is no whole number"))))
            .transpose()
    }

    /// Zero asks for the default.
    pub fn seconds(&mut self, keyword: &str) -> Result<Option<Duration>> {
        let seconds = self.number::<u32>(keyword)?.filter(|seconds| *seconds > 0);
        Ok(seconds.map(|seconds| Duration::from_secs(seconds.into())))
    }

    /// One of `allowed`, if the keyword is given.
    pub fn choice(&mut self, keyword: &str, allowed: &[&'static str]) -> Result<Option<&'static str>> {
        let Some(value) = self.text(keyword) else { return Ok(None) };
        match allowed.iter().find(|choice| choice.eq_ignore_ascii_case(value.trim())) {
            Some(choice) => Ok(Some(choice)),
            None => Err(invalid(format!("{keyword} must be one of {}", allowed.join(", ")))),
        }
    }

    pub fn refuse_the_rest(self) -> Result<()> {
        match self.0.keys().next() {
            Some(keyword) => Err(invalid(format!("the option {keyword} is not supported; unset its variable"))),
            None => Ok(()),
        }
    }
}
