//! The statements under sql/, with the user's names in place of the examples.

use super::name::quote;

const TABLE: &str = include_str!("../../sql/outbox.sql");
const PUBLICATION: &str = include_str!("../../sql/publication.sql");
const GRANTS: &str = include_str!("../../sql/grants.sql");

/// `table` is already quoted, here and below.
pub fn table(table: &str) -> String {
    rename(TABLE, &[("outbox_messages", table)])
}

pub fn publication(name: &str, table: &str, row_filter: Option<&str>) -> String {
    rename(PUBLICATION, &[("orders_outbox", &quote(name)), ("outbox_messages", &filtered(table, row_filter))])
}

pub fn filtered(table: &str, row_filter: Option<&str>) -> String {
    row_filter.map_or_else(|| table.into(), |filter| format!("{table} WHERE ({filter})"))
}

pub fn grants(role: &str, table: &str) -> String {
    rename(GRANTS, &[("outbox_relay", &quote(role)), ("outbox_messages", table)])
}

/// Word by word, so that a user's name is never itself searched for an example.
fn rename(statements: &str, names: &[(&str, &str)]) -> String {
    let ends_word = |character: char| !character.is_alphanumeric() && character != '_';
    let renamed = statements.split_inclusive(ends_word).map(|piece| {
        let (word, end) = piece.split_at(piece.find(ends_word).unwrap_or(piece.len()));
        [names.iter().find(|(example, _)| *example == word).map_or(word, |(_, name)| name), end].concat()
    });
    renamed.collect()
}
