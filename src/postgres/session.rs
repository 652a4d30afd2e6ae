//! The settings that the relay's connections run under, whatever those of the database and the role are.

use super::{identifier, literal};

/// These hold for every statement.
const SETTINGS: [(&str, &str); 11] = [
    // Values must read the same whatever the server's habits are.
    ("DateStyle", "ISO"),
    ("IntervalStyle", "postgres"),
    ("bytea_output", "hex"),
    ("extra_float_digits", "3"),
    // A row-level policy must fail a scan, not shorten it.
    ("row_security", "off"),
    // Postgres 18 reports skipped rows as a warning.
    ("client_min_messages", "warning"),
    // The relay's bookkeeping must not wait for an absent standby, nor be lost in a crash.
    ("synchronous_commit", "local"),
    // A statement that the relay has abandoned must not stay behind, nor a transaction of a relay that is frozen.
    ("statement_timeout", "10s"),
    ("lock_timeout", "5s"),
    ("idle_in_transaction_session_timeout", "15s"),
    ("jit", "off"),
];

/// These are for a session of the relay's own.
const SESSION_SETTINGS: [(&str, &str); 7] = [
    // Shows that the others have arrived.
    ("outbox_cdc.session", "on"),
    ("default_transaction_isolation", "read\\ committed"),
    ("idle_session_timeout", "0"),
    // The server must let go of the slot when the relay's host disappears.
    ("wal_sender_timeout", "30s"),
    ("tcp_keepalives_idle", "10"),
    ("tcp_keepalives_interval", "5"),
    ("tcp_keepalives_count", "3"),
];

/// The `options` of a start-up message, after the URL's own.
pub fn startup_options(own: &str) -> String {
    let settings = SETTINGS.iter().chain(&SESSION_SETTINGS);
    settings.fold(own.into(), |options, (name, value)| format!("{options} -c {name}={value}"))
}

/// The same as statements for one transaction, since a pooler passes on no `options`.
pub fn local_settings(own: &str, version: i32) -> String {
    let switches = words(own);
    let own = switches.iter().filter_map(|word| word.trim_start_matches("-c").trim_start_matches("--").split_once('='));
    let mut statements = Vec::new();
    for (name, value) in own.chain(SETTINGS) {
        // A search path is a list, which one quoted string would not be. Its names are quoted one by one.
        let items = value.split(',').map(|item| literal(item.trim().trim_matches('"')));
        let value = if name == "search_path" { items.collect::<Vec<_>>().join(", ") } else { literal(value) };
        statements.push(format!("SET LOCAL {} = {value}", identifier(&name.replace('-', "_"))));
    }
    if version >= 17 {
        statements.push("SET LOCAL transaction_timeout = 0".into());
    }
    statements.join("; ")
}

/// Splits as Postgres does: at spaces that no backslash escapes.
fn words(options: &str) -> Vec<String> {
    let (mut words, mut word) = (Vec::new(), String::new());
    let mut characters = options.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => word.extend(characters.next()),
            ' ' => words.push(std::mem::take(&mut word)),
            _ => word.push(character),
        }
    }
    words.push(word);
    words
}
