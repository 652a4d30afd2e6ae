//! Logs go to stderr, as text or JSON.

use std::io::{IsTerminal, Stderr, Write, stderr};

use tracing::Level;
use tracing_subscriber::{Layer, filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt};

use super::{
    flags::{Global, LogFormat, LogLevel},
    output::for_slot,
};
use crate::outbox::{failure::Failure, printable};

pub fn start(global: &Global) {
    let level = match global.log_level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    // Only our own lines: a library's can quote a frame, and so a payload or a password.
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    let lines = fmt::layer().with_writer(fresh_line).with_target(false).log_internal_errors(false);
    let lines = match global.log_format {
        LogFormat::Text => lines.with_ansi(console::colors_enabled_stderr()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(ours).init();
}

/// On a terminal a spinner may have the line. It draws itself again below.
fn fresh_line() -> Stderr {
    if stderr().is_terminal() {
        console::Term::stderr().clear_line().ok();
    }
    stderr()
}

pub fn fatal(global: &Global, failure: &Failure) {
    let remedy = failure.remedy().map(|remedy| for_slot(remedy, global.slot.as_deref().unwrap_or_default()));
    if global.log_format == LogFormat::Json {
        let error_class = if failure.is_transient() { "retry" } else { "operator" };
        return tracing::error!(error_class, remedy, instance = crate::relay::instance(), "{}", failure.cause());
    }
    let fix = remedy.map(|remedy| format!("  fix: {}\n", printable(&remedy))).unwrap_or_default();
    write!(stderr(), "error: {}\n{fix}", printable(failure.cause())).ok();
}
