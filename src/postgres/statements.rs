//! The statements under sql/, with the user's names in place of the examples.

use super::name::quote;

const TABLE: &str = include_str!("../../sql/outbox.sql");
const PUBLICATION: &str = include_str!("../../sql/publication.sql");
const GRANTS: &str = include_str!("../../sql/grants.sql");

/// `table` is already quoted, here and below.
pub fn table(table: &str) -> String {
    rename(TABLE, &[("outbox_messages", table)])
}

pub fn publication(name: &str, tables: &str) -> String {
    rename(PUBLICATION, &[("orders_outbox", &quote(name)), ("outbox_messages", tables)])
}

pub fn filtered(table: &str, row_filter: Option<&str>) -> String {
    row_filter.map_or_else(|| table.into(), |filter| format!("{table} WHERE ({filter})"))
}

/// The sections of sql/grants.sql, which blank lines separate.
#[derive(Clone, Copy)]
pub enum Part {
    Role,
    Replication,
    Tables,
}

/// `role` has no quote, backslash or dollar sign in it.
pub fn grants(part: Part, role: &str, tables: &str) -> String {
    let section = GRANTS.splitn(3, "\n\n").nth(part as usize).unwrap_or_default();
    let names =
        [("outbox_relay", quote(role)), ("'outbox_relay'", format!("'{role}'")), ("outbox_messages", tables.into())];
    rename(section, &names.each_ref().map(|(example, name)| (*example, name.as_str())))
}

/// Word by word, so that a user's name is never itself searched for an example.
fn rename(statements: &str, names: &[(&str, &str)]) -> String {
    let ends_word = |character: char| !character.is_alphanumeric() && !"_'".contains(character);
    let renamed = statements.split_inclusive(ends_word).map(|piece| {
        let (word, end) = piece.split_at(piece.find(ends_word).unwrap_or(piece.len()));
        [names.iter().find(|(example, _)| *example == word).map_or(word, |(_, name)| name), end].concat()
    });
    renamed.collect()
}
