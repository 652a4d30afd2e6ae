//! The order service. It never talks to RabbitMQ.

use postgres::Client;
use serde_json::json;

use crate::Result;

/// The order and its event are committed together, or neither is.
pub fn confirm(database: &mut Client, order: i64) -> Result<()> {
    let mut transaction = database.transaction()?;
    if transaction.execute("INSERT INTO orders (id) VALUES ($1) ON CONFLICT DO NOTHING", &[&order])? == 0 {
        println!("order {order} was already confirmed");
        return Ok(());
    }
    transaction.execute(
        "INSERT INTO outbox_messages (aggregate_type, aggregate_id, event_type, payload_json)
         VALUES ('order', $1, 'order.confirmed', $2)",
        &[&order.to_string(), &json!({"order_id": order})],
    )?;
    transaction.commit()?;
    println!("confirmed order {order}");
    Ok(())
}
