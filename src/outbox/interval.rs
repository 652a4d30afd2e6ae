//! An `interval` as Postgres renders it: `1 year 2 mons -3 days +04:05:06.7`.
//!
//! jiff cannot read this form, in which each part has a sign of its own.

use std::fmt;

use jiff::SignedDuration;

const DAY_MS: i128 = 86_400_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Interval {
    pub years: i32,
    pub months: i32,
    pub days: i32,
    pub time: SignedDuration,
}

impl Interval {
    pub fn parse(rendered: &str) -> Option<Self> {
        let mut interval = Self::default();
        let mut words = rendered.split(' ');
        while let Some(amount) = words.next() {
            if amount.contains(':') {
                interval.time = amount.parse().ok()?;
                continue;
            }
            let part = match words.next()? {
                "year" | "years" => &mut interval.years,
                "mon" | "mons" => &mut interval.months,
                "day" | "days" => &mut interval.days,
                _ => return None,
            };
            *part = amount.parse().ok()?;
        }
        Some(interval)
    }

    /// As Postgres counts: a month has 30 days, and a year 365.25.
    pub fn milliseconds(self) -> i128 {
        let days = i128::from(self.months) * 30 + i128::from(self.days);
        i128::from(self.years) * DAY_MS * 1461 / 4 + days * DAY_MS + self.time.as_millis()
    }
}

/// ISO 8601.
impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("P")?;
        for (amount, unit) in [(self.years, 'Y'), (self.months, 'M'), (self.days, 'D')] {
            if amount != 0 {
                write!(f, "{amount}{unit}")?;
            }
        }
        if self.time.is_negative() {
            write!(f, "T{}S", self.time.as_secs_f64())
        } else if self.time.is_positive() || *self == Self::default() {
            f.write_str(self.time.to_string().trim_start_matches('P'))
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_part_counts_with_its_own_sign() {
        let cases = [
            ("60 days", "P60D", 60 * DAY_MS),
            ("1 year 2 mons", "P1Y2M", 425 * DAY_MS + DAY_MS / 4),
            ("1 day -01:00:00", "P1DT-3600S", 23 * 3_600_000),
            ("-1 days +100:00:01.5", "P-1DT100H1.5S", 76 * 3_600_000 + 1500),
            ("00:00:00", "PT0S", 0),
        ];
        for (rendered, iso, milliseconds) in cases {
            let interval = Interval::parse(rendered).unwrap();
            assert_eq!((interval.to_string().as_str(), interval.milliseconds()), (iso, milliseconds));
        }
        assert_eq!(["infinity", "", "3 weeks"].map(Interval::parse), [None; 3]);
    }
}
