//! Times and durations, as people type them.

use std::{fmt, str::FromStr, time::Duration};

use jiff::{Span, SpanRelativeTo, Timestamp, civil};

use crate::{
    outbox::failure::{Failure, Result},
    postgres::{prune, sql::Sql},
};

const FORMS: &str = "write a time as 2027-01-31T12:00:00Z, as psql prints it, as a date, or as an age such as 2h";

pub fn duration(text: &str) -> std::result::Result<Duration, String> {
    let forms = "write a number and a unit, such as 30s, 15m, 12h, 7d or 2w";
    // Some tools read `1M` as a month. Reading it as a minute would prune nearly everything.
    if text.trim().strip_suffix('M').is_some_and(|number| number.ends_with(|c: char| c.is_ascii_digit() || c == ' ')) {
        return Err(format!("M could be minutes or months; {forms}"));
    }
    let span = text
        .trim()
        .to_lowercase()
        .parse::<Span>()
        .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    span.map(|span| span.unsigned_abs()).map_err(|_| forms.into())
}

#[derive(Clone, Debug, PartialEq)]
pub enum TypedTime {
    Ago(Duration),
    /// Starts with an ISO date. Postgres reads the rest, in its own time zone if none is given.
    Written(String),
}

impl FromStr for TypedTime {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let text = text.trim();
        if text.get(..10).is_some_and(|date| date.parse::<civil::Date>().is_ok()) {
            return Ok(Self::Written(text.into()));
        }
        let age = if text.eq_ignore_ascii_case("now") { Ok(Duration::ZERO) } else { duration(text) };
        age.map(Self::Ago).map_err(|_| FORMS.into())
    }
}

/// A time, and how it is echoed back.
#[derive(Clone, Debug)]
pub struct Moment {
    pub instant: Timestamp,
    shown: String,
}

impl TypedTime {
    pub async fn resolve(&self, sql: &Sql) -> Result<Moment> {
        let text = match self {
            Self::Ago(age) => prune::ago(sql, *age).await?.to_string(),
            Self::Written(text) => text.clone(),
        };
        let query = "SELECT t, format('%s (%s)', date_trunc('second', t), current_setting('TimeZone')) \
                     FROM CAST($1::text AS timestamptz) t";
        let row = sql.row(query, &[&text]).await;
        let row = row.map_err(|failure| if failure.is_transient() { failure } else { failure.needs(FORMS) })?;
        let instant = Timestamp::try_from(row.try_get::<_, std::time::SystemTime>(0)?)
            .map_err(|error| Failure::operator(error, FORMS))?;
        Ok(Moment { instant, shown: row.try_get(1)? })
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.shown)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ages_are_read_in_their_usual_spellings() {
        for text in ["2h", " 2H ", "2 hours", "2h ago", "-2h", "120m", "PT2H", "1h 60min"] {
            assert_eq!(text.parse(), Ok(TypedTime::Ago(Duration::from_secs(7200))), "{text}");
        }
        assert_eq!(duration("1w"), duration("7 Days"));
    }

    #[test]
    fn what_is_ambiguous_is_refused() {
        for text in ["", "7", "1M", "1 month", "01/02/2027", "2027-13-01", "soon"] {
            assert!(text.parse::<TypedTime>().is_err(), "{text}");
        }
    }
}
