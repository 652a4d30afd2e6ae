//! The flags that every command takes: the slot, the connections and logging.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use crate::{
    net::secret::Secret,
    outbox::{
        definition::StreamTarget,
        failure::{Failure, Result},
    },
    postgres::name::SlotName,
    rabbitmq::Broker,
    relay,
};

#[derive(Args)]
pub struct Global {
    /// The replication slot's name. With --source poll it only names the relay
    #[arg(long, global = true, value_name = "NAME", help_heading = "Connections")]
    pub slot: Option<SlotName>,
    /// Postgres, as a URL, a JDBC URL or a list of key=value [default: DATABASE_URL, then the PG* variables]
    #[arg(long, global = true, value_name = "URL", help_heading = "Connections")]
    database_url: Option<String>,
    /// Read the Postgres URL from this file, again at every connection
    #[arg(long, global = true, value_name = "FILE", conflicts_with = "database_url", help_heading = "Connections")]
    database_url_file: Option<PathBuf>,
    /// RabbitMQ; separate several nodes with commas [default: AMQP_URL, then amqp://localhost]
    #[arg(long, global = true, value_name = "URL", help_heading = "Connections")]
    amqp_url: Option<String>,
    /// Read the AMQP URL from this file, again at every connection
    #[arg(long, global = true, value_name = "FILE", conflicts_with = "amqp_url", help_heading = "Connections")]
    amqp_url_file: Option<PathBuf>,
    /// RabbitMQ's stream port, for --stream [default: rabbitmq-stream://localhost]
    #[arg(long, global = true, value_name = "URL", help_heading = "Connections")]
    stream_url: Option<String>,
    /// Read the stream URL from this file, again at every connection
    #[arg(long, global = true, value_name = "FILE", conflicts_with = "stream_url", help_heading = "Connections")]
    stream_url_file: Option<PathBuf>,
    /// How much to log. At debug there is a line for each message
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
    match file {
        Some(path) => Secret::file(path.clone()),
        None => Secret::Given(url.clone().or_else(conventional).unwrap_or_else(|| default.into())),
    }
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
