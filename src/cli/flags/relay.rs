//! The flags of the relay itself, which `doctor` takes too.

use std::time::Duration;

use bytesize::ByteSize;
use clap::{Args, ValueEnum};

use super::{Creation, Global, Outbox, up_to};
use crate::{
    cli::time::duration,
    outbox::{
        definition::Definition,
        delivery::{Policy, Rules},
        failure::Result,
    },
    relay::{Options, Retention},
};

#[derive(Args)]
#[command(next_help_heading = "Relay")]
pub struct Relay {
    /// What to do with a message that the broker refuses
    #[arg(long, value_name = "POLICY", default_value = "wait")]
    on_failure: OnFailure,
    /// How often to try a held message before it counts as failed
    #[arg(long, value_name = "COUNT", default_value_t = 10, value_parser = up_to(1_000_000))]
    max_attempts: u32,
    /// How many messages may be read and not yet acknowledged
    #[arg(long, value_name = "COUNT", default_value_t = Rules::MAX_MESSAGES as u32, value_parser = up_to(1_000_000))]
    max_in_flight: u32,
    /// Bytes that may be read and not yet acknowledged. One message of any size always fits
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize(Rules::MAX_BYTES as u64))]
    max_in_flight_bytes: ByteSize,
    /// Messages of one aggregate that may be unacknowledged. Above 1, a full queue can put them out of order
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = up_to(1_000_000))]
    max_in_flight_per_aggregate: u32,
    /// Mark each row as sent after the broker's acknowledgement: status and published_at, or what --sent-when names
    #[arg(long)]
    mark_published: bool,
    /// With --source poll: how long to wait after a poll that found nothing
    #[arg(long, value_name = "DURATION", default_value = "100ms", value_parser = duration)]
    poll_interval: Duration,
    /// Delete delivered rows once they are this old, as in 7d
    #[arg(long, value_name = "AGE", value_parser = duration)]
    retention: Option<Duration>,
    /// With --retention: detach expired partitions for archiving, and delete nothing
    #[arg(long, requires = "retention")]
    retention_detach: bool,
    /// If the table does not exist yet, wait until the application's migrations have made it
    #[arg(long)]
    wait_for_table: bool,
    /// Use --message-prefix although any role that can connect could publish such messages
    #[arg(long)]
    allow_public_emit: bool,
    /// Deliver what is committed at launch, then exit
    #[arg(long)]
    exit_when_drained: bool,
    /// How long to wait for the broker's acknowledgements after SIGTERM
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = duration)]
    shutdown_timeout: Duration,
    /// Serve /metrics, /healthz and /readyz here, as in 127.0.0.1:9464
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<String>,
    #[command(flatten)]
    pub outbox: Outbox,
    #[command(flatten)]
    pub creation: Creation,
}

#[derive(Clone, Copy, ValueEnum)]
enum OnFailure {
    /// Retry the message until it is taken, and send nothing new meanwhile
    Wait,
    /// Set it aside with the later messages of its aggregate; other aggregates flow
    HoldAggregate,
    /// Set only that message aside
    HoldMessage,
}

impl Relay {
    /// `definition` gives the source and the destination. The rest of it is made anew at each connection.
    pub fn options(&self, global: &Global, definition: &Definition) -> Result<Options> {
        let (slot, flags) = (global.slot()?.clone(), self.outbox.clone());
        let policy = match self.on_failure {
            OnFailure::Wait => Policy::Wait,
            OnFailure::HoldAggregate => Policy::HoldAggregate,
            OnFailure::HoldMessage => Policy::HoldMessage,
        };
        Ok(Options {
            slot: slot.clone(),
            database: global.database(),
            broker: global.broker(definition.stream.as_ref())?,
            define: Box::new(move |stored| flags.for_relay(&slot, stored)),
            source: definition.source,
            poll_interval: self.poll_interval,
            rules: Rules {
                policy,
                max_messages: self.max_in_flight as usize,
                max_bytes: self.max_in_flight_bytes.0.max(1) as usize,
                max_in_flight_per_aggregate: self.max_in_flight_per_aggregate as usize,
                to_stream: definition.stream.is_some(),
                allow_unroutable: definition.allow_unroutable.clone(),
                shutdown_timeout: self.shutdown_timeout,
            },
            start: self.creation.start(),
            failover: !self.creation.failover.no_failover,
            max_attempts: self.max_attempts,
            mark_published: self.mark_published,
            retention: self.retention.map(|age| Retention { age, detach: self.retention_detach }),
            wait_for_table: self.wait_for_table,
            allow_public_emit: self.allow_public_emit,
            exit_when_drained: self.exit_when_drained,
        })
    }
}
