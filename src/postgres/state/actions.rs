//! The record of what operators did.

use crate::{
    outbox::failure::Result,
    postgres::{name::SlotName, sql::Sql},
};

/// Returns the entry's number. `detail` never holds a payload.
pub async fn record(sql: &Sql, slot: &SlotName, action: &str, detail: &serde_json::Value) -> Result<i64> {
    let who = format!("{}@{}", whoami::username().unwrap_or_default(), whoami::hostname().unwrap_or_default());
    // jsonb cannot hold a NUL, and a refused message's routing key can.
    let detail = detail.to_string().replace("\\u0000", "\\u003f");
    let statement = "
        INSERT INTO outbox_cdc.actions (slot, os_user, action, detail)
        VALUES ($1, $2, $3, $4::text::jsonb) RETURNING seq";
    sql.value(statement, &[&&**slot, &who, &action, &detail]).await
}
