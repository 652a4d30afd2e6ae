//! `--listen`: Prometheus metrics and health probes over HTTP.

mod metrics;

use std::{convert::Infallible, sync::Arc, time::Duration};

use http_body_util::Full;
use hyper::{
    Request, Response, StatusCode, body::Incoming, header::CONTENT_TYPE, server::conn::http1, service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{net::TcpListener, sync::Semaphore};

use self::metrics::Metrics;
use crate::relay::progress::{Progress, Snapshot};

/// Clients that connect and say nothing must not use up the descriptors that the relay needs.
const MAX_CLIENTS: usize = 64;
const CLIENT_DEADLINE: Duration = Duration::from_secs(5);

pub async fn serve(listener: TcpListener, slot: String, progress: Arc<Progress>) {
    let (metrics, clients) = (Arc::new(Metrics::new(slot, progress.clone())), Arc::new(Semaphore::new(MAX_CLIENTS)));
    while let Ok(permit) = clients.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (metrics, progress) = (metrics.clone(), progress.clone());
        let service =
            service_fn(move |request| std::future::ready(Ok::<_, Infallible>(answer(&request, &metrics, &progress))));
        let mut server = http1::Builder::new();
        server.timer(TokioTimer::new()).header_read_timeout(CLIENT_DEADLINE).keep_alive(false);
        tokio::spawn(async move {
            server.serve_connection(TokioIo::new(socket), service).await.ok();
            drop(permit);
        });
    }
}

fn answer(request: &Request<Incoming>, metrics: &Metrics, progress: &Progress) -> Response<Full<bytes::Bytes>> {
    let mut content_type = "text/plain; charset=utf-8";
    let (status, body) = match request.uri().path() {
        "/metrics" => {
            content_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
            (StatusCode::OK, metrics.render())
        }
        // Served by the relay's only thread, so an answer is the proof. A restart cures no outage.
        "/healthz" => (StatusCode::OK, "alive\n".into()),
        "/readyz" => readiness(&progress.snapshot()),
        _ => (StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n".into()),
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, hyper::header::HeaderValue::from_static(content_type));
    response
}

/// A standby is ready, or a rolling deployment would wait for ever for the new pod to become the active one.
fn readiness(now: &Snapshot) -> (StatusCode, String) {
    let (status, state) = match (now.postgres_up && !now.store_down, now.active, now.broker_up) {
        (false, ..) => (StatusCode::SERVICE_UNAVAILABLE, "not connected to Postgres"),
        (true, false, _) => (StatusCode::OK, "standby"),
        (true, true, false) => (StatusCode::SERVICE_UNAVAILABLE, "not connected to the broker"),
        (true, true, true) => (StatusCode::OK, "active"),
    };
    (status, format!("{state}\n"))
}
