//! The optional properties of a message, such as its priority.

use compact_str::format_compact;

use super::{
    Text,
    headers::{Header, is_short_text},
    interval::Interval,
    message::Message,
    role::Role,
    value::{Problem, Value},
};

/// Ten years. RabbitMQ closes the channel on a longer expiration.
const MAX_EXPIRATION_MS: u64 = 315_360_000_000;

/// A value that its property cannot hold travels as a header, so that the row is still delivered whole.
pub fn set(message: &mut Message, role: Role, value: Value) -> Result<(), Problem> {
    let text = if role == Role::Expiration { duration_text(value)? } else { value.into_text()?.map(Text::from) };
    let Some(text) = text.filter(|text| !text.trim().is_empty()) else { return Ok(()) };
    if !try_set(message, role, &text) {
        message.own_headers.push((format_compact!("outbox_{role}"), Header::Text(text)));
    }
    Ok(())
}

/// Whether the property can hold the text.
pub fn fits(role: Role, text: &str) -> bool {
    try_set(&mut Message::default(), role, text)
}

/// The number of milliseconds that the delayed-message exchange expects.
pub fn delay(value: Value) -> Result<Option<Header>, Problem> {
    let Some(text) = duration_text(value)? else { return Ok(None) };
    let delay = milliseconds(&text).ok_or("is neither a number of milliseconds nor an interval")?;
    Ok(Some(Header::Integer(delay)))
}

fn duration_text(value: Value) -> Result<Option<Text>, Problem> {
    match value {
        Value::Interval(interval) => Ok(Some(format_compact!("{}", interval.milliseconds()))),
        other => Ok(other.into_text()?.map(Text::from)),
    }
}

fn try_set(message: &mut Message, role: Role, text: &str) -> bool {
    let property = match role {
        Role::Priority => {
            message.priority = whole_number(text).and_then(|level| level.try_into().ok());
            return message.priority.is_some();
        }
        Role::Expiration => {
            let span = milliseconds(text).and_then(|span| span.try_into().ok());
            message.expiration_ms = span.filter(|span| *span <= MAX_EXPIRATION_MS);
            return message.expiration_ms.is_some();
        }
        _ if !is_short_text(text) => return false,
        Role::ContentType => &mut message.content_type,
        Role::ContentEncoding => &mut message.content_encoding,
        Role::CorrelationId => &mut message.correlation_id,
        Role::ReplyTo => &mut message.reply_to,
        _ => return false,
    };
    *property = Some(text.into());
    true
}

/// A `numeric` column renders 5 as `5.00`.
fn whole_number(text: &str) -> Option<i64> {
    let (whole, fraction) = text.trim().split_once('.').unwrap_or((text.trim(), ""));
    whole.parse().ok().filter(|_| fraction.bytes().all(|digit| digit == b'0'))
}

/// A count of milliseconds, or a duration such as `60 days` or `PT1H`.
fn milliseconds(text: &str) -> Option<i64> {
    if let Some(count) = whole_number(text) {
        return Some(count);
    }
    let span: jiff::Span = text.trim().parse().ok()?;
    let time = span.years(0).months(0).to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?;
    let interval = Interval { years: span.get_years().into(), months: span.get_months(), days: 0, time };
    interval.milliseconds().try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expiration_is_milliseconds_or_a_duration_of_up_to_ten_years() {
        let expiration = |text: &str| {
            let mut message = Message::default();
            set(&mut message, Role::Expiration, Value::Text(text.into())).unwrap();
            assert_eq!(message.own_headers.is_empty(), message.expiration_ms.is_some());
            message.expiration_ms
        };
        assert_eq!(["1500", "1500.00", "PT1.5S", "00:00:01.5"].map(expiration), [Some(1500); 4]);
        assert_eq!(["5184000000", "60 days", "2 months"].map(expiration), [Some(5_184_000_000); 3]);
        assert_eq!(["-5", "1.5", "soon", "11 years"].map(expiration), [None; 4]);
    }
}
