//! `outbox-cdc run`

use std::sync::Arc;

use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::flags::{self, Global, LogFormat};
use crate::{
    observe,
    outbox::failure::{Failure, Result},
    relay::{self, progress::Progress},
};

pub async fn run(global: &Global, args: flags::Relay) -> Result<()> {
    let (slot, progress) = (global.slot()?, Arc::new(Progress::default()));
    let shutdown = on_signals()?;
    if let Some(address) = &args.listen {
        tokio::spawn(observe::serve(bind(address).await?, slot.to_string(), progress.clone()));
    }
    let definition = args.outbox.for_relay(slot, None)?;
    if definition.stream.is_none() && global.has_stream_url() {
        return Err(Failure::operator("--stream-url is given, and no stream is named", "add --stream NAME"));
    }
    let options = args.options(global, &definition)?;
    // Where many relays' lines are mixed, each must say whose it is. A terminal needs no reminder.
    let span = match global.log_format {
        LogFormat::Json => tracing::error_span!("relay", slot = &**slot, instance = relay::instance()),
        LogFormat::Text => tracing::Span::none(),
    };
    relay::run(&options, &progress, &shutdown).instrument(span).await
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
