//! How long to wait before trying again.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

/// The pause before attempt `failures + 1` at a connection or a waiting message: at most five seconds.
pub fn waiting(failures: u32) -> Duration {
    pause(failures, Duration::from_millis(50), Duration::from_secs(5))
}

/// The same for a cause that can end at any moment without notice, as a full queue does: under a second.
pub fn brief(failures: u32) -> Duration {
    pause(failures, Duration::from_millis(25), Duration::from_millis(800))
}

/// The pause before the next attempt at a held message: at most ten minutes.
pub fn held(failures: u32) -> Duration {
    pause(failures, Duration::from_secs(1), Duration::from_secs(600))
}

fn pause(failures: u32, first: Duration, cap: Duration) -> Duration {
    // Jitter adds up to the delay itself, hence half the cap.
    let delays = ExponentialBuilder::new().with_min_delay(first).with_max_delay(cap / 2).with_jitter();
    delays.without_max_times().build().nth(failures.saturating_sub(1).min(16) as usize).unwrap_or(cap)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_and_stay_under_their_cap() {
        assert!(waiting(1) <= Duration::from_millis(100));
        assert!((Duration::from_millis(2500)..=Duration::from_secs(5)).contains(&waiting(u32::MAX)));
        assert!((Duration::from_secs(4)..=Duration::from_secs(8)).contains(&held(3)));
    }
}
