//! The flags that several commands share.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use crate::{
    net::secret::Secret,
    outbox::{
        definition::{Definition, StreamTarget},
        failure::{Failure, Result},
        headers::is_short_text,
        role::Role,
        shard::Shard,
        window::{Policy, Rules},
    },
    postgres::{name::SlotName, state::record::Start},
    rabbitmq::Broker,
    relay,
};

pub const MAX_IN_FLIGHT: u32 = 2048;
pub const MAX_IN_FLIGHT_BYTES: bytesize::ByteSize = bytesize::ByteSize::mib(8);

#[derive(Args)]
pub struct Global {
    /// The replication slot, which is the delivery cursor
    #[arg(long, global = true, value_name = "NAME", help_heading = "Connections")]
    pub slot: Option<SlotName>,
    /// Postgres, as a URL or key=value [default: DATABASE_URL, then the PG* variables]
    #[arg(long, global = true, value_name = "URL", help_heading = "Connections")]
    database_url: Option<String>,
    /// Read it from this file, at every connection
    #[arg(long, global = true, value_name = "FILE", conflicts_with = "database_url", help_heading = "Connections")]
    database_url_file: Option<PathBuf>,
    /// RabbitMQ; separate several nodes with commas [default: AMQP_URL, then amqp://localhost]
    #[arg(long, global = true, value_name = "URL", help_heading = "Connections")]
    amqp_url: Option<String>,
    /// Read it from this file, at every connection
    #[arg(long, global = true, value_name = "FILE", conflicts_with = "amqp_url", help_heading = "Connections")]
    amqp_url_file: Option<PathBuf>,
    /// RabbitMQ's stream port, for --stream [default: rabbitmq-stream://localhost]
    #[arg(long, global = true, value_name = "URL", help_heading = "Connections")]
    stream_url: Option<String>,
    /// Read it from this file, at every connection
    #[arg(long, global = true, value_name = "FILE", conflicts_with = "stream_url", help_heading = "Connections")]
    stream_url_file: Option<PathBuf>,
    /// At debug there is a line for each message
    #[arg(long, global = true, value_name = "LEVEL", default_value = "info", help_heading = "Logging")]
    pub log_level: LogLevel,
    /// How log lines are written to stderr
    #[arg(long, global = true, value_name = "FORMAT", default_value = "text", help_heading = "Logging")]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogLevel {
    Error,
    #[value(alias = "warning")]
    Warn,
    Info,
    #[value(alias = "trace")]
    Debug,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

fn secret(file: &Option<PathBuf>, url: &Option<String>, variable: Option<&str>, default: &str) -> Secret {
    let conventional = || std::env::var(variable?).ok().filter(|url| !url.trim().is_empty());
    file.clone().map_or_else(
        || Secret::Given(url.clone().or_else(conventional).unwrap_or_else(|| default.into())),
        Secret::file,
    )
}

impl Global {
    pub fn slot(&self) -> Result<&SlotName> {
        self.slot.as_ref().ok_or_else(|| Failure::operator("no slot is named", "pass --slot NAME"))
    }

    pub fn database(&self) -> Secret {
        secret(&self.database_url_file, &self.database_url, Some("DATABASE_URL"), "")
    }

    pub fn has_stream_url(&self) -> bool {
        self.stream_url.is_some() || self.stream_url_file.is_some()
    }

    pub fn broker(&self, stream: Option<&StreamTarget>) -> Result<Broker> {
        let url = match stream {
            Some(_) => secret(&self.stream_url_file, &self.stream_url, None, "rabbitmq-stream://localhost"),
            None => secret(&self.amqp_url_file, &self.amqp_url, Some("AMQP_URL"), "amqp://localhost"),
        };
        Ok(Broker::new(url, stream.cloned(), format!("outbox-cdc {} {}", self.slot()?, relay::instance())))
    }
}

/// What a slot relays and where to. A command takes what is not given from the relay's last start.
#[derive(Args, Clone)]
#[command(next_help_heading = "Outbox")]
pub struct Outbox {
    /// The outbox table; may be schema-qualified or quoted [default: outbox_messages]
    #[arg(long, value_name = "NAME")]
    table: Option<String>,
    /// The slot's publication [default: the slot's name]
    #[arg(long, value_name = "NAME", value_parser = publication)]
    publication: Option<String>,
    /// The exchange, as a template over columns [default: outbox]
    #[arg(long, value_name = "TEMPLATE")]
    exchange: Option<String>,
    /// The routing key, as a template over columns [default: {event_type}]
    #[arg(long, value_name = "TEMPLATE")]
    routing_key: Option<String>,
    /// Say which column plays a role, as in payload=body
    #[arg(long, value_name = "ROLE=NAME", value_delimiter = ',', value_parser = column)]
    column: Vec<(Role, String)>,
    /// Pass a further column on as a header
    #[arg(long, value_name = "NAME[=HEADER]", value_delimiter = ',', value_parser = header_column)]
    header_column: Vec<(String, String)>,
    /// Let messages with these routing keys go when no queue is bound; * and # as in a binding
    #[arg(long, value_name = "PATTERN", value_delimiter = ',', value_parser = name)]
    allow_unroutable: Vec<String>,
    /// Add CloudEvents 1.0 attributes, in binary mode
    #[arg(long)]
    cloudevents: bool,
    /// Also deliver pg_logical_emit_message calls with this prefix; '' turns that off again
    #[arg(long, value_name = "NAME")]
    pub message_prefix: Option<String>,
    /// Relay one part of the table, split by a hash of the aggregate id, as in 0/4
    #[arg(long, value_name = "INDEX/COUNT")]
    shard: Option<Shard>,
    /// Publish to this stream or super stream, exactly once, instead of an exchange
    #[arg(long, value_name = "NAME", value_parser = name)]
    stream: Option<String>,
    /// If the stream is missing, create a super stream with this many partitions
    #[arg(long, value_name = "COUNT", requires = "stream", value_parser = clap::value_parser!(u16).range(1..=256))]
    partitions: Option<u16>,
}

impl Outbox {
    /// `base` with whatever was given in place of its own settings.
    pub fn over(&self, mut base: Definition) -> Definition {
        let flags = self.clone();
        base.columns.extend(flags.column);
        Definition {
            table: flags.table.unwrap_or(base.table),
            publication: flags.publication.unwrap_or(base.publication),
            exchange: flags.exchange.unwrap_or(base.exchange),
            routing_key: flags.routing_key.unwrap_or(base.routing_key),
            columns: base.columns,
            header_columns: if flags.header_column.is_empty() { base.header_columns } else { flags.header_column },
            allow_unroutable: if flags.allow_unroutable.is_empty() {
                base.allow_unroutable
            } else {
                flags.allow_unroutable
            },
            cloudevents: flags.cloudevents || base.cloudevents,
            message_prefix: flags.message_prefix.or(base.message_prefix).filter(|prefix| !prefix.is_empty()),
            shard: flags.shard.or(base.shard),
            stream: flags.stream.map(|name| StreamTarget { name, partitions: flags.partitions }).or(base.stream),
        }
    }
}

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

fn name(text: &str) -> std::result::Result<String, String> {
    Some(text.trim())
        .filter(|name| !name.is_empty() && is_short_text(name))
        .map(String::from)
        .ok_or("it must have 1 to 255 bytes".into())
}

fn publication(text: &str) -> std::result::Result<String, String> {
    name(text.trim().trim_matches('"')).ok().filter(|name| name.len() < 64).ok_or("it must have 1 to 63 bytes".into())
}

fn column(text: &str) -> std::result::Result<(Role, String), String> {
    let (role, column) = text.split_once('=').ok_or("write ROLE=NAME, as in payload=body")?;
    Ok((role.parse()?, name(column)?))
}

fn header_column(text: &str) -> std::result::Result<(String, String), String> {
    let (column, header) = text.split_once('=').unwrap_or((text, text.trim().trim_matches('"')));
    Ok((name(column)?, name(header)?))
}
