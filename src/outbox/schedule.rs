//! Reads a row's times, and decides whether the row asks to be sent later.

use std::{borrow::Cow, sync::LazyLock};

use jiff::{
    SignedDuration, Timestamp,
    civil::DateTime,
    fmt::temporal::Pieces,
    tz::{TimeZone, TimeZoneDatabase},
};

use super::{message::NEVER, value::Problem};

/// Two clocks, or two readings of one clock, may differ by this much without a delay being meant.
const TOLERANCE: SignedDuration = SignedDuration::from_secs(1);
const NOT_A_TIME: Problem = "is not a time such as 2030-01-31T12:00:00Z";
const UNKNOWN_ZONE: Problem = "has no zone, and the database's TimeZone is not a name such as Europe/Paris";

/// Bundled, so that a time reads the same in an image that has no zone files.
static ZONES: LazyLock<TimeZoneDatabase> = LazyLock::new(TimeZoneDatabase::bundled);

/// The zone that Postgres's `TimeZone` setting stands for.
pub fn zone(setting: &str) -> Option<TimeZone> {
    // Postgres also takes a POSIX rule that leaves out the zone's abbreviation.
    let is_bare_offset = setting.starts_with(|first: char| first == '+' || first == '-' || first.is_ascii_digit());
    if is_bare_offset {
        return TimeZone::posix(&format!("UTC{setting}")).ok();
    }
    ZONES.get(setting).or_else(|_| TimeZone::posix(setting)).ok()
}

#[derive(Clone, Copy)]
enum Moment {
    /// Microseconds since 1970.
    Absolute(i64),
    Local(DateTime),
}

impl Moment {
    fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        if text == "-infinity" || text.ends_with(" BC") {
            return Some(Self::Absolute(i64::MIN));
        }
        let year = text.split_once('-').and_then(|(year, _)| year.parse::<u32>().ok());
        if text == "infinity" || year.is_some_and(|year| year >= 9999) {
            return Some(Self::Absolute(NEVER));
        }
        let pieces = Pieces::parse(text).ok()?;
        let local = pieces.date().to_datetime(pieces.time().unwrap_or_default());
        match pieces.to_numeric_offset() {
            Some(offset) => Some(Self::Absolute(offset.to_timestamp(local).ok()?.as_microsecond())),
            None => Some(Self::Local(local)),
        }
    }

    fn microseconds(self, zone: Option<&TimeZone>) -> Result<i64, Problem> {
        match self {
            Self::Absolute(microseconds) => Ok(microseconds),
            // Where the clocks change, Postgres also takes the later reading. It is never too early.
            Self::Local(local) => {
                let time = zone.ok_or(UNKNOWN_ZONE)?.to_ambiguous_timestamp(local).later();
                time.map(Timestamp::as_microsecond).map_err(|_| NOT_A_TIME)
            }
        }
    }
}

/// When the row is due, if that is more than a second after both its commit and its creation.
pub fn due(
    available: &str,
    created: Option<&str>,
    commit: i64,
    zone: Option<&TimeZone>,
) -> Result<Option<i64>, Problem> {
    let available = Moment::parse(available).ok_or(NOT_A_TIME)?;
    let created = created.and_then(Moment::parse);
    if let (Moment::Local(available), Some(Moment::Local(created))) = (available, created)
        && available.duration_since(created) <= TOLERANCE
    {
        return Ok(None);
    }
    let available = available.microseconds(zone)?;
    let created = created.map_or(Ok(i64::MIN), |created| created.microseconds(zone))?;
    let delay = SignedDuration::from_micros(available.saturating_sub(commit.max(created)));
    Ok((delay > TOLERANCE).then_some(available))
}

/// A timestamp with a zone in UTC, and one without as it reads. A date and `infinity` stay as they are.
pub fn to_rfc3339(rendered: &str) -> Cow<'_, str> {
    if let Ok(time) = rendered.parse::<Timestamp>() {
        return time.to_string().into();
    }
    if rendered.contains(':') { rendered.replacen(' ', "T", 1).into() } else { rendered.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(time: &str) -> i64 {
        time.parse::<Timestamp>().unwrap().as_microsecond()
    }

    fn due_in(setting: &str, available: &str, created: Option<&str>) -> Result<Option<i64>, Problem> {
        due(available, created, at("2030-01-01T12:00:00Z"), zone(setting).as_ref())
    }

    #[test]
    fn a_row_is_scheduled_only_when_it_is_over_a_second_after_both_commit_and_creation() {
        let later = "2030-01-01 12:00:01.000001+00";
        assert_eq!(due_in("UTC", later, None), Ok(Some(at(later))));
        assert_eq!(due_in("UTC", later, Some("2030-01-01 11:00:00")), Ok(Some(at(later))));
        assert_eq!(due_in("UTC", later, Some("2030-01-01 12:00:00.5")), Ok(None));
        assert_eq!(due_in("UTC", "2030-01-01 12:00:01+00", Some("2020-01-01 00:00:00")), Ok(None));
        // A writer in a zone east of the database's puts both times hours ahead.
        assert_eq!(due_in("UTC", "2030-01-01 21:00:00.2", Some("2030-01-01 21:00:00")), Ok(None));
    }

    #[test]
    fn a_time_without_a_zone_is_read_as_postgres_reads_it() {
        let cases = [
            ("America/New_York", "2030-07-01 08:00:00", "2030-07-01T12:00:00Z"),
            ("America/New_York", "2030-11-03 01:30:00", "2030-11-03T06:30:00Z"),
            ("America/New_York", "2030-03-10 02:30:00", "2030-03-10T07:30:00Z"),
            ("Asia/Kolkata", "2030-07-01", "2030-06-30T18:30:00Z"),
            ("<+03>-03", "2030-07-01 15:00:00", "2030-07-01T12:00:00Z"),
            ("+03:00", "2030-07-01 09:00:00", "2030-07-01T12:00:00Z"),
            ("localtime", "2030-07-01 17:30:00+05:30", "2030-07-01T12:00:00Z"),
        ];
        for (setting, available, expected) in cases {
            assert_eq!(due_in(setting, available, None), Ok(Some(at(expected))), "{available} in {setting}");
        }
        assert_eq!(due_in("localtime", "2030-07-01 08:00:00", None), Err(UNKNOWN_ZONE));
    }

    #[test]
    fn the_ends_of_time_mean_never_and_now() {
        for never in ["infinity", "9999-12-31 23:59:59.999999", "20000-01-01 00:00:00+00"] {
            assert_eq!(due_in("UTC", never, None), Ok(Some(NEVER)));
        }
        for now in ["-infinity", "0044-03-15 00:00:00 BC", "0001-01-01 00:00:00"] {
            assert_eq!(due_in("UTC", now, None), Ok(None));
        }
        assert_eq!(due_in("UTC", "tomorrow", None), Err(NOT_A_TIME));
        assert!(Timestamp::from_microsecond(NEVER).is_ok());
    }
}
