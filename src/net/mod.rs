//! Sockets, TLS and secrets, as both adapters need them.

pub mod errors;
pub mod secret;
pub mod text_file;
pub mod tls;
pub mod url_option;
pub mod wire;

use std::{io, net::SocketAddr, time::Duration};

use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpSocket, TcpStream, lookup_host};

use crate::outbox::failure::{Failure, Result};

/// How long a server has to answer something that takes it no real work.
pub const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);

const LOCAL_BUFFER_BYTES: u32 = 48 * 1024;
/// Loopback's own segments can outgrow so small a window, and then one moves only every 200 ms, by a timer.
const LOCAL_SEGMENT_BYTES: u32 = 16 * 1024;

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
        Self {
            enabled: true,
            idle: Duration::from_secs(10),
            interval: Duration::from_secs(5),
            retries: 3,
            user_timeout: None,
        }
    }
}

/// What kind of data a connection brings in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    Ordinary,
    /// A long run of small writes, from a sender whose speed is the limit.
    SmallWrites,
}

/// Connects to the first of the host's addresses that answers.
pub async fn connect_tcp(host: &str, port: u16, keepalive: Keepalive, input: Input) -> io::Result<TcpStream> {
    let mut last_error = io::ErrorKind::AddrNotAvailable.into();
    for address in lookup_host((host, port)).await? {
        match connect_to(address, keepalive, input).await {
            Ok(stream) => return Ok(stream),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}

pub async fn connect_to(address: SocketAddr, keepalive: Keepalive, input: Input) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    // Over loopback the sender does the receiver's network work for each write, unless the receiver's window
    // is shut and the writes pile up. A small buffer keeps it shut during a backlog. On a real network that
    // would cap the rate at one buffer for each round trip.
    if input == Input::SmallWrites && address.ip().is_loopback() && cfg!(target_os = "linux") {
        socket.set_recv_buffer_size(LOCAL_BUFFER_BYTES)?;
        SockRef::from(&socket).set_tcp_mss(LOCAL_SEGMENT_BYTES)?;
    }
    let stream = socket.connect(address).await?;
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

/// Turns silence into a failure that is retried.
pub async fn within<T, E: Into<Failure>>(
    deadline: Duration,
    work: impl Future<Output = std::result::Result<T, E>>,
) -> Result<T> {
    match tokio::time::timeout(deadline, work).await {
        Ok(result) => result.map_err(Into::into),
        Err(_) => Err(Failure::outage(format!("no answer within {} s", deadline.as_secs()))),
    }
}

/// One failure for a list of servers that all failed. An operator is needed if any of them says so.
pub fn all_failed(failures: Vec<Failure>) -> Failure {
    if let Some(failure) = failures.iter().find(|failure| !failure.is_transient()) {
        return failure.clone();
    }
    let causes: Vec<&str> = failures.iter().map(Failure::cause).collect();
    let outage = Failure::outage(causes.join("; "));
    match failures.iter().find_map(Failure::remedy) {
        Some(remedy) => outage.with_remedy(remedy),
        None => outage,
    }
}

/// Whether a host name or a socket directory is on this machine.
pub fn is_local(host: &str) -> bool {
    host.starts_with('/')
        || host == "localhost"
        || host.parse().is_ok_and(|address: std::net::IpAddr| address.is_loopback())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };

    use super::*;

    /// A sender waits for a timer whenever the window is open by less than a segment.
    #[tokio::test]
    async fn the_small_loopback_window_holds_several_of_the_senders_segments() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let mut receiver = connect_to(address, Keepalive::default(), Input::SmallWrites).await.unwrap();
        let (mut sender, _) = listener.accept().await.unwrap();
        // The kernel adjusts both sizes as data flows.
        let (sent, mut received) = (vec![1; 4 << 20], vec![0; 4 << 20]);
        tokio::try_join!(sender.write_all(&sent), receiver.read_exact(&mut received)).unwrap();
        // Linux reports twice the buffer, to allow for its own overhead.
        let window = SockRef::from(&receiver).recv_buffer_size().unwrap() / 2;
        let segment = SockRef::from(&sender).tcp_mss().unwrap() as usize;
        assert_eq!(window, LOCAL_BUFFER_BYTES as usize);
        assert!(window >= 3 * segment, "a window of {window} bytes for segments of {segment}");
    }
}
