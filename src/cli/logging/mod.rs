//! Logs go to stderr, as text or JSON.

mod queue;

use std::io::{self, IsTerminal, Stderr, Write, stderr};

use tracing::Level;
use tracing_subscriber::{
    Layer,
    filter::Targets,
    fmt::{self, writer::BoxMakeWriter},
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

use self::queue::Queue;
use super::{
    flags::{Global, LogFormat, LogLevel},
    output::for_slot,
};
use crate::outbox::{failure::Failure, printable};

/// What happens while nothing reads stderr.
#[derive(Clone, Copy)]
pub enum WhenUnread {
    /// For a command, whose lines must keep their place among its questions and results.
    Wait,
    /// For the relay, which must go on delivering.
    DropLines,
}

pub struct Log {
    queue: Option<Queue>,
}

pub fn start(global: &Global, when_unread: WhenUnread) -> Log {
    let level = match global.log_level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    let queue = match when_unread {
        WhenUnread::Wait => None,
        WhenUnread::DropLines => Some(Queue::to(stderr())),
    };
    let writer = match queue.clone() {
        Some(queue) => BoxMakeWriter::new(move || queue.clone()),
        None => BoxMakeWriter::new(fresh_line),
    };
    // Only our own lines: a library's can quote a frame, and so a payload or a password.
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    let lines = fmt::layer().with_writer(writer).with_target(false).log_internal_errors(false);
    let lines = match global.log_format {
        LogFormat::Text => lines.with_ansi(console::colors_enabled_stderr()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(ours).init();
    Log { queue }
}

/// On a terminal a spinner may have the line. It draws itself again below.
fn fresh_line() -> Stderr {
    if stderr().is_terminal() {
        console::Term::stderr().clear_line().ok();
    }
    stderr()
}

impl Log {
    /// Writes out what is queued, and then the failure that ends the process, if there is one.
    pub fn finish(mut self, global: &Global, failure: Option<&Failure>) {
        // First, so that a full queue cannot cost the line that matters most.
        if self.queue.as_ref().is_some_and(|queue| !queue.drain()) {
            return;
        }
        if let Some(failure) = failure {
            self.fatal(global, failure).ok();
        }
        if let Some(queue) = &self.queue {
            queue.drain();
        }
    }

    fn fatal(&mut self, global: &Global, failure: &Failure) -> io::Result<()> {
        let remedy = failure.remedy().map(|remedy| for_slot(remedy, global.slot.as_deref().unwrap_or_default()));
        if global.log_format == LogFormat::Json {
            let error_class = if failure.is_transient() { "retry" } else { "operator" };
            tracing::error!(error_class, remedy, instance = crate::relay::instance(), "{}", failure.cause());
            return Ok(());
        }
        let fix = remedy.map(|remedy| format!("  fix: {}\n", printable(&remedy))).unwrap_or_default();
        let text = format!("error: {}\n{fix}", printable(failure.cause()));
        match &mut self.queue {
            Some(queue) => queue.write_all(text.as_bytes()),
            None => stderr().write_all(text.as_bytes()),
        }
    }
}
