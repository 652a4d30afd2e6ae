//! Sockets, TLS and secrets, as both adapters need them.

pub mod secret;
pub mod tls;
pub mod wire;

use std::{io, time::Duration};

use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;

use crate::outbox::failure::{Failure, Result};

/// How long a server has to answer something that takes it no real work.
pub const PROMPTLY: Duration = Duration::from_secs(10);

/// How long a small write may take, which can wait for a lock, a disk or a standby.
pub const BRIEF_WRITE: Duration = Duration::from_secs(30);

const LOCAL_INPUT_BYTES: usize = 48 * 1024;

/// How the kernel notices a peer that vanished without a word.
#[derive(Clone, Copy, Debug)]
pub struct Keepalive {
    pub enabled: bool,
    pub idle: Duration,
    pub interval: Duration,
    pub retries: u32,
    pub user_timeout: Option<Duration>,
}

impl Default for Keepalive {
    fn default() -> Self {
        let (idle, interval) = (Duration::from_secs(10), Duration::from_secs(5));
        Self { enabled: true, idle, interval, retries: 3, user_timeout: None }
    }
}

pub async fn connect_tcp(host: &str, port: u16, keepalive: Keepalive) -> io::Result<TcpStream> {
    let stream = TcpStream::connect((host, port)).await?;
    stream.set_nodelay(true)?;
    let socket = SockRef::from(&stream);
    if keepalive.enabled {
        let probes = TcpKeepalive::new().with_time(keepalive.idle).with_interval(keepalive.interval);
        socket.set_tcp_keepalive(&probes.with_retries(keepalive.retries))?;
    }
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(keepalive.user_timeout)?;
    Ok(stream)
}

/// Makes a peer on this machine, which writes a row at a time, pass on its rows in batches.
///
/// Over loopback the sender does the receiver's network work too, for each write, unless the receiver's
/// window is shut and the writes pile up. A small buffer keeps it shut during a backlog. On a real
/// network that would cap the rate at one buffer for each round trip.
pub fn batch_local_input(stream: &TcpStream) -> io::Result<()> {
    if stream.peer_addr()?.ip().is_loopback() {
        SockRef::from(stream).set_recv_buffer_size(LOCAL_INPUT_BYTES)?;
    }
    Ok(())
}

/// Turns silence into a failure that is retried.
pub async fn within<T, E: Into<Failure>>(
    deadline: Duration,
    work: impl Future<Output = std::result::Result<T, E>>,
) -> Result<T> {
    match tokio::time::timeout(deadline, work).await {
        Ok(result) => result.map_err(Into::into),
        Err(_) => Err(Failure::retry(format!("no answer within {} s", deadline.as_secs()))),
    }
}

/// One failure for a list of servers that all failed. An operator is needed if any of them says so.
pub fn all_failed(failures: Vec<Failure>) -> Failure {
    let causes: Vec<&str> = failures.iter().map(|failure| failure.cause.as_str()).collect();
    failures.iter().find(|failure| !failure.transient).cloned().unwrap_or_else(|| Failure::retry(causes.join("; ")))
}

/// Whether a host name or a socket directory is on this machine.
pub fn is_local(host: &str) -> bool {
    host.starts_with('/')
        || host == "localhost"
        || host.parse().is_ok_and(|address: std::net::IpAddr| address.is_loopback())
}
