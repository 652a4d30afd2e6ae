//! Both ends of an outbox: a service that confirms orders, and a consumer that ships each exactly once.
//!
//! They share a database here for brevity, and no table. docs/consumers.md explains the pattern.

mod fulfilment;
mod service;

use std::{error::Error, process::ExitCode};

use clap::{Parser, Subcommand};
use postgres::{Client, NoTls};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// An order service and its fulfilment consumer
#[derive(Parser)]
struct Args {
    #[arg(long, env = "DATABASE_URL", hide_env_values = true)]
    database_url: String,
    #[arg(long, env = "AMQP_URL", hide_env_values = true, default_value = "amqp://localhost")]
    amqp_url: String,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Create the tables and the queues
    Setup,
    /// Confirm orders, each in a transaction of its own
    Confirm {
        #[arg(required = true)]
        orders: Vec<i64>,
    },
    /// Ship confirmed orders until stopped
    Fulfil,
}

fn run(args: Args) -> Result<()> {
    let mut database = Client::connect(&args.database_url, NoTls)?;
    match args.command {
        Command::Setup => {
            database.batch_execute(include_str!("../../sql/outbox.sql"))?;
            database.batch_execute(include_str!("../../sql/inbox.sql"))?;
            database.batch_execute(include_str!("schema.sql"))?;
            fulfilment::declare_queues(&args.amqp_url)
        }
        Command::Confirm { orders } => orders.into_iter().try_for_each(|order| service::confirm(&mut database, order)),
        Command::Fulfil => fulfilment::consume(&mut database, &args.amqp_url),
    }
}

fn main() -> ExitCode {
    let Err(error) = run(Args::parse()) else { return ExitCode::SUCCESS };
    match error.source() {
        Some(cause) => eprintln!("orders: {error}: {cause}"),
        None => eprintln!("orders: {error}"),
    }
    ExitCode::FAILURE
}
