//! The flags that several commands share.

mod global;
mod outbox;

use clap::{Args, ValueEnum};

pub use self::{
    global::{Global, LogFormat, LogLevel},
    outbox::Outbox,
};
use crate::{
    outbox::window::{Policy, Rules},
    postgres::state::record::Start,
};

pub const MAX_IN_FLIGHT: u32 = 2048;
pub const MAX_IN_FLIGHT_BYTES: bytesize::ByteSize = bytesize::ByteSize::mib(8);

/// The flags for making a slot.
#[derive(Args)]
#[command(next_help_heading = "First start")]
pub struct Creation {
    /// Whether a new slot first sends the rows that are already in the table
    #[arg(long, value_name = "WHERE", default_value = "table")]
    start_from: StartFrom,
    #[command(flatten)]
    pub failover: Failover,
}

#[derive(Args)]
pub struct Failover {
    /// Do not make it a failover slot on Postgres 17 and later
    #[arg(long, help_heading = "First start")]
    pub no_failover: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum StartFrom {
    Table,
    Now,
}

impl Creation {
    pub fn start(&self) -> Start {
        match self.start_from {
            StartFrom::Table => Start::Table,
            StartFrom::Now => Start::Now,
        }
    }
}

pub fn default_rules(to_stream: bool) -> Rules {
    Rules {
        policy: Policy::Wait,
        max_messages: MAX_IN_FLIGHT as usize,
        max_bytes: MAX_IN_FLIGHT_BYTES.0 as usize,
        to_stream,
    }
}

/// A count from 1 up to a limit that is far above real use.
pub fn up_to(limit: i64) -> clap::builder::RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=limit)
}
