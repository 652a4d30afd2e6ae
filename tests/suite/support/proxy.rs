//! A TCP proxy on loopback that can freeze, cut, trickle and swallow.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Condvar, Mutex},
    thread,
};

use super::process::free_port;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Open,
    /// Bytes are held, and connections stay up.
    Frozen,
    /// The same for the server's bytes only: it gets everything, and its answers are held.
    Deaf,
    /// The same as `Frozen`, for the replication connections that are open now.
    ReplicationFrozen,
    /// A few bytes at a time.
    Trickle,
    /// Connections are closed as they come.
    Down,
}

#[derive(Default)]
struct State {
    mode: Mode,
    /// Both ends of each connection so far, and whether it replicates.
    connections: Vec<(TcpStream, TcpStream, bool)>,
    /// How many connections there were when the mode was set.
    existing: usize,
    accepted: usize,
    swallow: Option<Vec<u8>>,
    is_closed: bool,
}

pub struct Proxy {
    pub port: u16,
    shared: Arc<(Mutex<State>, Condvar)>,
}

fn contains(bytes: &[u8], needle: &[u8]) -> bool {
    bytes.windows(needle.len()).any(|window| window == needle)
}

impl Proxy {
    pub fn to(target: u16) -> Self {
        Self::among(vec![target])
    }

    /// A load balancer: each connection goes to the next port.
    pub fn among(targets: Vec<u16>) -> Self {
        let (port, shared) = (free_port(), Arc::<(Mutex<State>, Condvar)>::default());
        let (listener, proxy) =
            (TcpListener::bind(("127.0.0.1", port)).unwrap(), Self { port, shared: shared.clone() });
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut state = shared.0.lock().unwrap();
                if state.is_closed {
                    return;
                }
                let target = targets[state.accepted % targets.len()];
                state.accepted += 1;
                let Some(server) =
                    (state.mode != Mode::Down).then(|| TcpStream::connect(("127.0.0.1", target)).ok()).flatten()
                else {
                    continue;
                };
                let index = state.connections.len();
                for (from, to, is_answer) in [(&client, &server, false), (&server, &client, true)] {
                    to.set_nodelay(true).ok();
                    let (from, to, shared) = (from.try_clone().unwrap(), to.try_clone().unwrap(), shared.clone());
                    thread::spawn(move || pump(from, to, index, is_answer, &shared));
                }
                state.connections.push((client, server, false));
            }
        });
        proxy
    }

    pub fn set(&self, mode: Mode) {
        let mut state = self.shared.0.lock().unwrap();
        (state.mode, state.existing) = (mode, state.connections.len());
        self.shared.1.notify_all();
    }

    /// Closes every connection, and loses the bytes that it was holding.
    pub fn cut(&self) {
        for (client, server, _) in &self.shared.0.lock().unwrap().connections {
            client.shutdown(Shutdown::Both).ok();
            server.shutdown(Shutdown::Both).ok();
        }
    }

    /// Drops the next write from a client that has this text in it, and passes on the rest.
    pub fn swallow(&self, text: &str) {
        self.shared.0.lock().unwrap().swallow = Some(text.into());
    }

    pub fn has_swallowed(&self) -> bool {
        self.shared.0.lock().unwrap().swallow.is_none()
    }

    pub fn accepted(&self) -> usize {
        self.shared.0.lock().unwrap().accepted
    }
}

fn pump(
    mut from: TcpStream,
    mut to: TcpStream,
    index: usize,
    is_answer: bool,
    (state, changed): &(Mutex<State>, Condvar),
) {
    let (mut buffer, mut is_first) = (vec![0; 64 << 10], !is_answer);
    loop {
        let length = from.read(&mut buffer).unwrap_or(0);
        let (bytes, mut state) = (&buffer[..length], state.lock().unwrap());
        state.connections[index].2 |= std::mem::take(&mut is_first) && contains(bytes, b"replication\0database");
        let is_held = |state: &mut State| match state.mode {
            Mode::Frozen => true,
            Mode::Deaf => is_answer,
            Mode::ReplicationFrozen => state.connections[index].2 && index < state.existing,
            _ => false,
        };
        let mut state = changed.wait_while(state, is_held).unwrap();
        if state.swallow.take_if(|text| !is_answer && contains(bytes, text)).is_some() {
            continue;
        }
        // Tiny pieces throughout would take so long on a busy machine that the relay's deadlines would pass.
        let (head, rest) = bytes.split_at(if state.mode == Mode::Trickle { length.min(512) } else { 0 });
        let step = if state.mode == Mode::Trickle { 1021 } else { usize::MAX };
        drop(state);
        if length == 0 || head.chunks(7).chain(rest.chunks(step)).try_for_each(|piece| to.write_all(piece)).is_err() {
            to.shutdown(Shutdown::Both).ok();
            return;
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.cut();
        self.set(Mode::Down);
        self.shared.0.lock().unwrap().is_closed = true;
        TcpStream::connect(("127.0.0.1", self.port)).ok();
    }
}
