//! The record of what operators did.

use crate::{
    outbox::failure::Result,
    postgres::{name::SlotName, server::Sql},
};

/// Returns the entry's number. `detail` never holds a payload.
pub async fn record(sql: &Sql, slot: &SlotName, action: &str, detail: &serde_json::Value) -> Result<i64> {
    let who = format!("{}@{}", whoami::username().unwrap_or_default(), whoami::hostname().unwrap_or_default());
    let statement =
        "INSERT INTO outbox_cdc.actions (slot, os_user, action, detail) VALUES ($1, $2, $3, $4) RETURNING seq";
    Ok(sql.query_one_scalar(statement, &[&&**slot, &who, &action, detail]).await?)
}
