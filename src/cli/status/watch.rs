//! `outbox-cdc status --watch`

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use serde_json::json;

use super::reading::Status;
use crate::{
    cli::{
        flags::{self, Global},
        output::{self, Format, say},
    },
    outbox::failure::Result,
};

const INTERVAL: Duration = Duration::from_secs(2);
/// Less than a single `status` takes, so that watching a backlog does not slow its draining much.
const COUNTING_TIME: Duration = Duration::from_millis(500);
const HISTORY: usize = 40;
/// Rates are taken over this many readings.
const SMOOTHING: usize = 5;

#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    delivered: u64,
    lag_bytes: u64,
    /// Only an exact count.
    pending: Option<u64>,
}

pub async fn run(global: &Global, flags: &flags::Outbox, format: &Format) -> Result<()> {
    let (mut history, terminal) = (VecDeque::<Reading>::new(), console::Term::stdout());
    let mut tick = tokio::time::interval(INTERVAL);
    tick.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tick.tick().await;
        let status = match Status::read(global, flags, COUNTING_TIME).await {
            Ok(status) => status,
            // A view that is left open through a failover should come back by itself.
            Err(failure) if failure.is_transient() && !history.is_empty() => {
                tracing::warn!("{failure}");
                continue;
            }
            Err(failure) => return Err(failure),
        };
        let pending = status.pending_messages.filter(|_| !status.pending_is_lower_bound);
        history.push_back(Reading {
            at: Instant::now(),
            delivered: status.delivered_messages,
            lag_bytes: status.lag_bytes,
            pending,
        });
        history.drain(..history.len().saturating_sub(HISTORY));
        let (earlier, now) = (history[history.len().saturating_sub(SMOOTHING)], history[history.len() - 1]);
        let (current, drain) = (rate(&earlier, &now), seconds_to_drain(&earlier, &now));

        let view = if format.json {
            let mut line = json!(status);
            line["messages_per_second"] = json!(current);
            line["seconds_to_drain"] = json!(drain);
            line.to_string()
        } else {
            let rates: Vec<f64> =
                history.iter().zip(history.iter().skip(1)).map(|(earlier, later)| rate(earlier, later)).collect();
            let lags: Vec<f64> = history.iter().map(|reading| reading.lag_bytes as f64).collect();
            let mut rows = status.rows();
            rows.push(["rate".into(), format!("{:<HISTORY$} {current:.0} msg/s", sparkline(&rates))]);
            rows.push(["lag".into(), format!("{:<HISTORY$} {}", sparkline(&lags), output::bytes(now.lag_bytes))]);
            rows.push(["drained in".into(), drain.map_or_else(|| "not at this rate".into(), output::age)]);
            if terminal.is_term() {
                terminal.clear_screen()?;
            }
            output::table(["", ""], rows)
        };
        if terminal.write_line(&view).is_err() {
            return Ok(());
        }
        if !terminal.is_term() && !format.json {
            say("");
        }
    }
}

fn rate(earlier: &Reading, later: &Reading) -> f64 {
    later.delivered.saturating_sub(earlier.delivered) as f64 / (later.at - earlier.at).as_secs_f64().max(0.001)
}

/// By how fast the backlog shrinks, which allows for what is still being written.
fn seconds_to_drain(earlier: &Reading, now: &Reading) -> Option<f64> {
    let (before, left) = earlier.pending.zip(now.pending).unwrap_or((earlier.lag_bytes, now.lag_bytes));
    match before.saturating_sub(left) {
        _ if now.pending == Some(0) => Some(0.0),
        // A slot that is lost has no lag either.
        _ if left == 0 => None,
        0 => None,
        shrunk => Some(left as f64 / shrunk as f64 * (now.at - earlier.at).as_secs_f64()),
    }
}

fn sparkline(values: &[f64]) -> String {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let top = values.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
    values.iter().map(|value| BARS[(value / top * 7.0).round() as usize]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimate_goes_by_messages_if_they_are_counted_and_otherwise_by_bytes() {
        let start = Instant::now();
        let reading = |seconds, lag_bytes, pending| Reading {
            at: start + Duration::from_secs(seconds),
            delivered: 0,
            lag_bytes,
            pending,
        };
        assert_eq!(seconds_to_drain(&reading(0, 900, Some(30)), &reading(2, 800, Some(20))), Some(4.0));
        assert_eq!(seconds_to_drain(&reading(0, 900, None), &reading(2, 800, Some(20))), Some(16.0));
        assert_eq!(seconds_to_drain(&reading(0, 900, None), &reading(2, 950, None)), None);
    }
}
