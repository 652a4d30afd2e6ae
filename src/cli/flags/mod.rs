//! The flags that several commands share.

mod filter;
mod global;
mod outbox;
mod relay;

use clap::{Args, ValueEnum};

pub use self::{
    filter::Filter,
    global::{Global, LogFormat, LogLevel},
    outbox::Outbox,
    relay::Relay,
};
use crate::postgres::state::record::Start;

/// The flags for making a slot.
#[derive(Args)]
#[command(next_help_heading = "First start")]
pub struct Creation {
    /// What a first start does with the rows in the table [default: sends them, if it can tell which were sent]
    #[arg(long, value_name = "WHERE")]
    start_from: Option<StartFrom>,
    #[command(flatten)]
    pub failover: Failover,
}

#[derive(Args)]
pub struct Failover {
    /// Do not make a new slot a failover slot on Postgres 17 and later
    #[arg(long, help_heading = "First start")]
    pub no_failover: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum StartFrom {
    /// Send every row that is not known to be sent
    Table,
    /// Send none of them
    Now,
}

impl Creation {
    pub fn start(&self) -> Option<Start> {
        self.start_from.map(|from| match from {
            StartFrom::Table => Start::Table,
            StartFrom::Now => Start::Now,
        })
    }
}

/// A count from 1 up to a limit that is far above real use.
pub fn up_to(limit: i64) -> clap::builder::RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=limit)
}
