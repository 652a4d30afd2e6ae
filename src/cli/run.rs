//! `outbox-cdc run`

use std::{sync::Arc, time::Duration};

use bytesize::ByteSize;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{
    flags::{self, Global, LogFormat, MAX_IN_FLIGHT, MAX_IN_FLIGHT_BYTES},
    time::duration,
};
use crate::{
    observe,
    outbox::{
        definition::Definition,
        failure::{Failure, Result},
        window::{Policy, Rules},
    },
    relay::{self, Options, Retention, progress::Progress},
};

#[derive(clap::Args)]
#[command(next_help_heading = "Relay")]
pub struct Args {
    /// What to do with a message that the broker refuses
    #[arg(long, value_name = "POLICY", default_value = "wait")]
    on_failure: Policy,
    /// Attempts at a held message before it counts as failed
    #[arg(long, value_name = "COUNT", default_value_t = 10, value_parser = flags::up_to(1_000_000))]
    max_attempts: u32,
    /// Messages that may be read and not yet acknowledged
    #[arg(long, value_name = "COUNT", default_value_t = MAX_IN_FLIGHT, value_parser = flags::up_to(1_000_000))]
    max_in_flight: u32,
    /// The same limit in bytes; one message of any size always fits
    #[arg(long, value_name = "SIZE", default_value_t = MAX_IN_FLIGHT_BYTES)]
    max_in_flight_bytes: ByteSize,
    /// Set status and published_at on each row after the broker's acknowledgement
    #[arg(long)]
    mark_published: bool,
    /// Delete delivered rows once they are this old, as in 7d
    #[arg(long, value_name = "AGE", value_parser = duration)]
    retention: Option<Duration>,
    /// Detach expired partitions for archiving, and delete nothing
    #[arg(long, requires = "retention")]
    retention_detach: bool,
    /// Deliver what is committed at launch, then exit
    #[arg(long)]
    exit_when_drained: bool,
    /// How long to drain after SIGTERM
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = duration)]
    shutdown_timeout: Duration,
    /// Serve /metrics, /healthz and /readyz here, as in 127.0.0.1:9464
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    #[command(flatten)]
    outbox: flags::Outbox,
    #[command(flatten)]
    creation: flags::Creation,
}

pub async fn run(global: &Global, args: Args) -> Result<()> {
    let (slot, progress) = (global.slot()?, Arc::new(Progress::default()));
    let shutdown = on_signals()?;
    if let Some(address) = &args.listen {
        tokio::spawn(observe::serve(bind(address).await?, slot.to_string(), progress.clone()));
    }
    let options = options(global, args)?;
    // Where many relays' lines are mixed, each must say whose it is. A terminal needs no reminder.
    let span = match global.log_format {
        LogFormat::Json => tracing::error_span!("relay", slot = &**slot, instance = relay::instance()),
        LogFormat::Text => tracing::Span::none(),
    };
    relay::run(&options, &progress, &shutdown).instrument(span).await
}

fn options(global: &Global, args: Args) -> Result<Options> {
    let slot = global.slot()?.clone();
    let standard = Definition::standard(&slot);
    let stream = args.outbox.over(standard.clone()).stream;
    if stream.is_none() && global.has_stream_url() {
        return Err(Failure::operator("--stream-url is given, and no stream is named", "add --stream NAME"));
    }
    // The table, the publication and the shard belong to the slot. Everything else goes when its flag does.
    let define = move |stored: Option<&Definition>| {
        let Definition { table, publication, shard, message_prefix, .. } = stored.unwrap_or(&standard).clone();
        if let Some(prefix) = message_prefix.filter(|_| args.outbox.message_prefix.is_none()) {
            let cause =
                "this slot carries tableless messages, which would be skipped for good without --message-prefix";
            return Err(Failure::operator(
                cause,
                format!("pass --message-prefix {prefix}, or --message-prefix '' to stop delivering them"),
            ));
        }
        Ok(args.outbox.over(Definition { table, publication, shard, ..standard.clone() }))
    };
    Ok(Options {
        slot,
        database: global.database(),
        broker: global.broker(stream.as_ref())?,
        define: Box::new(define),
        rules: Rules {
            policy: args.on_failure,
            max_messages: args.max_in_flight as usize,
            max_bytes: args.max_in_flight_bytes.0.max(1) as usize,
            to_stream: stream.is_some(),
        },
        start: args.creation.start(),
        failover: !args.creation.failover.no_failover,
        max_attempts: args.max_attempts,
        mark_published: args.mark_published,
        retention: args.retention.map(|age| Retention { age, detach: args.retention_detach }),
        exit_when_drained: args.exit_when_drained,
        shutdown_timeout: args.shutdown_timeout,
    })
}

/// `:9464` means every interface, as it does for other exporters.
async fn bind(address: &str) -> Result<TcpListener> {
    let address = address.trim();
    let address = if address.starts_with(':') { format!("0.0.0.0{address}") } else { address.into() };
    let bound = TcpListener::bind(&address).await;
    bound.map_err(|error| {
        Failure::operator(format!("cannot listen on {address}: {error}"), "give --listen a free HOST:PORT")
    })
}

/// The first SIGTERM or SIGINT starts a drain, and the second ends the process.
fn on_signals() -> Result<CancellationToken> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let shutdown = CancellationToken::new();
    let drain = shutdown.clone();
    tokio::spawn(async move {
        loop {
            let received = tokio::select! {
                _ = terminate.recv() => SignalKind::terminate(),
                _ = interrupt.recv() => SignalKind::interrupt(),
            };
            if drain.is_cancelled() {
                std::process::exit(128 + received.as_raw_value());
            }
            tracing::info!("draining; a second signal exits at once");
            drain.cancel();
        }
    });
    Ok(shutdown)
}
