//! Tells the operator what a driver is doing, by the log, the metrics and `status`.

use std::time::{Duration, Instant};

use super::{
    log,
    progress::{Progress, Trouble},
};
use crate::{
    outbox::{
        cursor::Ticket,
        delivery::{Delivery, Entry, Outcome, Policy, Window},
        failure::{Failure, Result},
        refusal::{Reason, Refusal},
    },
    postgres::state::record::Blocker,
};

/// At most so many lines about single messages are logged in each period, however many messages are in trouble.
const LINES_PER_PERIOD: u32 = 20;
const PERIOD: Duration = Duration::from_secs(10);
/// A trouble that lasts is logged again after this long.
const REMINDER: Duration = Duration::from_secs(60);

/// Which pipeline it is.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    /// The gauges and the blocker are about this one.
    NewMessages,
    HeldMessages {
        max_attempts: u32,
    },
    /// A person is waiting at a terminal, and hears of each message that is sent.
    Replay {
        to_queue: bool,
        sent: &'a dyn Fn(),
    },
}

pub struct Reporter<'a> {
    progress: &'a Progress,
    subject: Subject<'a>,
    /// Microseconds since 1970, read once for each batch of verdicts.
    clock: Option<i64>,
    period_began: Instant,
    lines: u32,
    reminded_at: Option<Instant>,
    is_slowed: bool,
    slowdown_logged_at: Option<Instant>,
}

impl<'a> Reporter<'a> {
    pub fn new(progress: &'a Progress, subject: Subject<'a>) -> Self {
        Self {
            progress,
            subject,
            clock: None,
            period_began: Instant::now(),
            lines: 0,
            reminded_at: None,
            is_slowed: false,
            slowdown_logged_at: None,
        }
    }

    fn is_for_new_messages(&self) -> bool {
        matches!(self.subject, Subject::NewMessages)
    }

    pub fn update(&mut self, delivery: &Delivery, now: Instant) {
        self.clock = None;
        if now - self.period_began > PERIOD {
            if self.lines > LINES_PER_PERIOD {
                let unlogged = self.lines - LINES_PER_PERIOD;
                tracing::warn!(
                    "{unlogged} more lines about refused and held messages were left out; see `outbox-cdc held list`"
                );
            }
            self.period_began = now;
            self.lines = 0;
        }
        if !self.is_for_new_messages() {
            return;
        }
        let window = delivery.window();
        self.progress.update(|snapshot| {
            snapshot.in_flight = window.in_flight();
            snapshot.in_window = window.len();
            snapshot.oldest_pending = window.oldest().map(|entry| entry.message.time());
            if !delivery.broker_is_in_trouble() {
                snapshot.unblock(Trouble::Broker);
            }
            if snapshot.has(Trouble::Message) && window.first_refused().is_none() {
                snapshot.unblock(Trouble::Message);
            }
        });
        if self.is_slowed != delivery.is_slowed_by_order(now) {
            self.is_slowed = !self.is_slowed;
            self.report_slowdown(now);
        }
    }

    fn report_slowdown(&mut self, now: Instant) {
        if !self.is_slowed {
            return self.progress.report(Trouble::Slowdown, None);
        }
        let cause = "the relay is falling behind because messages of one aggregate come close together. To keep their \
                     order, each waits until the broker has taken the one before it";
        let remedy = "if no queue ever rejects a message, raise --max-in-flight-per-aggregate. Otherwise let other \
                      aggregates pass with --on-failure hold-aggregate, or publish to a stream with --stream";
        let blocker = Blocker { is_slowdown: true, ..Blocker::new(cause, remedy) };
        if self.slowdown_logged_at.is_none_or(|at| now - at > 10 * REMINDER) {
            self.slowdown_logged_at = Some(now);
            tracing::warn!("{blocker}");
        }
        self.progress.block(Trouble::Slowdown, blocker);
    }

    pub fn sending(&self, entry: &Entry) {
        if entry.attempts > 1 {
            self.progress.retried.inc();
        }
    }

    pub fn settled(&mut self, entry: &Entry, outcome: Outcome) {
        // Those that were only queued behind another were never reported, and need no last word.
        let was_reported = entry.retry.is_some_and(|retry| retry.attempts > 0);
        if outcome == Outcome::Published && was_reported && self.may_log() {
            log::released(entry);
        } else if outcome != Outcome::Published || entry.refusal.is_none() || self.may_log() {
            log::settled(entry, outcome);
        }
        match outcome {
            Outcome::Published => self.progress.published.inc(),
            Outcome::Unrouted => self.progress.allowed_unroutable.inc(),
            Outcome::LeftOut => {
                self.progress.left_out.inc();
                return;
            }
            Outcome::Held => return,
        };
        match self.subject {
            Subject::Replay { sent, .. } => sent(),
            Subject::NewMessages if entry.message.position.is_some() => {
                let now = *self.clock.get_or_insert_with(|| jiff::Timestamp::now().as_microsecond());
                self.progress.commit_to_ack.observe(now.saturating_sub(entry.message.timestamp).max(0) as f64 / 1e6);
            }
            _ => {}
        }
    }

    /// Names a refused message, the broker's reason and the way out. Fails if that ends the run.
    pub fn refused(&mut self, window: &Window, ticket: Ticket, refusal: &Refusal, now: Instant) -> Result<()> {
        let Some(entry) = window.entry(ticket) else { return Ok(()) };
        self.progress.refused[refusal.reason as usize].inc();
        let subject = self.subject;
        match subject {
            // A full queue empties by itself. Any other refusal needs the person at the terminal.
            Subject::Replay { to_queue, .. } if refusal.reason != Reason::Rejected => {
                let remedy = match refusal.reason {
                    Reason::Unroutable if to_queue => "correct --queue, or declare that queue",
                    Reason::TooLarge | Reason::Invalid => "correct that row, or leave it out with the filters",
                    _ => refusal.remedy(),
                };
                return Err(Failure::operator(format!("{} is refused, {refusal}", entry.message), remedy));
            }
            Subject::Replay { .. } if self.is_time_to_remind(now) => log::refused(entry, refusal, refusal.remedy()),
            Subject::Replay { .. } => {}
            Subject::HeldMessages { max_attempts } if entry.attempts >= max_attempts && self.may_log() => {
                log::failed(entry)
            }
            Subject::NewMessages if window.rules().policy == Policy::Wait => self.stuck(window, now),
            _ if self.may_log() => {
                let remedy = format!("{}. It is held and retried; see `outbox-cdc held list`", refusal.remedy());
                log::refused(entry, refusal, &remedy);
            }
            _ => {}
        }
        Ok(())
    }

    /// Only the oldest refused message is reported. Those behind it come again, and are reported then.
    fn stuck(&mut self, window: &Window, now: Instant) {
        let Some((entry, refusal)) = window.first_refused() else { return };
        let message = &entry.message;
        let mut remedy = format!(
            "{}. To set it aside and go on: `outbox-cdc held add {}`",
            refusal.remedy(),
            shell_words::quote(&message.id)
        );
        if let Some(kind) = message.event_type.as_ref().filter(|_| refusal.reason == Reason::Unroutable) {
            let kind = shell_words::quote(kind);
            remedy += &format!(". To set aside every message of its type: `outbox-cdc held add --event-type {kind}`");
        }
        let mut blocker = Blocker::new(format!("{message} is refused, {refusal}"), &remedy);
        blocker.message_id = Some(message.id.to_string());
        blocker.reason = Some(refusal.reason);
        let is_news = self.progress.block(Trouble::Message, blocker);
        if (self.is_time_to_remind(now) || is_news) && self.may_log() {
            log::refused(entry, refusal, &crate::outbox::printable(&remedy));
        }
    }

    pub fn connected(&self, failures: u32) {
        if failures > 0 {
            tracing::info!("connected to the broker again");
        }
        if self.is_for_new_messages() {
            self.progress.update(|now| now.broker_up = true);
        }
    }

    /// Fails unless another connection may fare better.
    pub fn lost(&self, failure: Failure, attempt: u32) -> Result<()> {
        match (&failure, self.subject) {
            _ if failure.is_transient() => {
                tracing::warn!(attempt, error_class = "retry", "{failure}; connecting to the broker again");
            }
            (Failure::LoginRefused(_), Subject::NewMessages | Subject::HeldMessages { .. }) => {
                log::refused_login(&failure, attempt);
            }
            _ => return Err(failure),
        }
        if self.is_for_new_messages() {
            let blocker = match failure.remedy() {
                Some(_) => Blocker::from(&failure),
                None => Blocker::new(
                    format!("the broker is not answering: {}", failure.cause()),
                    "bring it back; the relay keeps trying",
                ),
            };
            self.progress.broker_reconnects.inc();
            self.progress.update(|now| now.broker_up = false);
            self.progress.block(Trouble::Broker, blocker);
        }
        Ok(())
    }

    pub fn alarm(&self, reason: &str) {
        let blocker =
            Blocker::new(format!("the broker has blocked publishing: {reason}"), "clear its memory or disk alarm");
        tracing::warn!(error_class = "retry", "{blocker}");
        if self.is_for_new_messages() {
            self.progress.block(Trouble::Broker, blocker);
        }
    }

    pub fn gave_up(&self, unconfirmed: usize) {
        if self.is_for_new_messages() {
            tracing::warn!(unconfirmed, "stopping before everything read was delivered; the slot keeps the rest");
        }
    }

    fn may_log(&mut self) -> bool {
        self.lines += 1;
        self.lines <= LINES_PER_PERIOD || tracing::enabled!(tracing::Level::DEBUG)
    }

    fn is_time_to_remind(&mut self, now: Instant) -> bool {
        let is_time = self.reminded_at.is_none_or(|at| now - at > REMINDER);
        if is_time {
            self.reminded_at = Some(now);
        }
        is_time
    }
}
