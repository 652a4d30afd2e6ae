//! Hands log lines to a thread that writes them, so that a reader who stops cannot stop the relay.
//!
//! tracing-appender has the thread and a limit in lines. This adds a limit in bytes, since a line can quote a row's
//! ids, a count of what was dropped, and a wait at exit that lasts for as long as the reader makes progress.

use std::{
    io::{self, BufWriter, Write},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder};

const MAX_LINES: usize = 16 * 1024;
const MAX_BYTES: usize = 4 << 20;
/// Up to this much reaches a pipe in one piece, so lines stay whole beside those of another process.
const ATOMIC_WRITE_BYTES: usize = 4096;
/// How long the exit waits for a reader who takes nothing.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);

/// Each write is one line, which is queued whole or dropped whole.
#[derive(Clone)]
pub struct Queue {
    lines: NonBlocking,
    backlog: Arc<Backlog>,
}

#[derive(Default)]
struct Backlog {
    counts: Mutex<Counts>,
    progress: Condvar,
}

#[derive(Default)]
struct Counts {
    queued_bytes: usize,
    /// Since the log last said so.
    dropped_lines: u64,
}

/// The thread's end of the queue.
struct Output<W> {
    destination: W,
    backlog: Arc<Backlog>,
}

impl Backlog {
    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Queue {
    pub fn to(destination: impl Write + Send + 'static) -> Self {
        let backlog = Arc::<Backlog>::default();
        let output = BufWriter::with_capacity(ATOMIC_WRITE_BYTES, Output { destination, backlog: backlog.clone() });
        let (lines, guard) = NonBlockingBuilder::default().buffered_lines_limit(MAX_LINES).finish(output);
        // Dropped while the queue is full, the guard prints to stdout, which can be the same blocked pipe.
        std::mem::forget(guard);
        Self { lines, backlog }
    }

    /// Waits until every line is written. False if the reader has stopped.
    pub fn drain(&self) -> bool {
        let mut counts = self.backlog.counts();
        while counts.queued_bytes > 0 {
            let waited = self.backlog.progress.wait_timeout(counts, EXIT_PATIENCE);
            let (later, wait) = waited.unwrap_or_else(PoisonError::into_inner);
            if wait.timed_out() {
                return false;
            }
            counts = later;
        }
        true
    }
}

impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut counts = self.backlog.counts();
        if counts.queued_bytes >= MAX_BYTES {
            counts.dropped_lines += 1;
            return Ok(line.len());
        }
        let refused = self.lines.error_counter();
        let refused_before = refused.dropped_lines();
        self.lines.write_all(line)?;
        if refused.dropped_lines() == refused_before {
            counts.queued_bytes += line.len();
        } else {
            counts.dropped_lines += 1;
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<W: Write> Write for Output<W> {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        // There is nowhere to report that stderr is closed.
        self.destination.write_all(lines).ok();
        let dropped_lines = {
            let mut counts = self.backlog.counts();
            let has_room_again = counts.queued_bytes - lines.len() < ATOMIC_WRITE_BYTES;
            if has_room_again { std::mem::take(&mut counts.dropped_lines) } else { 0 }
        };
        // Queued before these bytes are counted off, so that the exit waits for it too.
        if dropped_lines > 0 {
            tracing::error!(dropped_lines, "log lines were dropped, because stderr was not read fast enough");
        }
        self.backlog.counts().queued_bytes -= lines.len();
        self.backlog.progress.notify_all();
        Ok(lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn an_unread_log_holds_a_bounded_number_of_bytes_and_keeps_whole_lines_in_order() {
        let (mut reader, writer) = io::pipe().unwrap();
        let mut queue = Queue::to(writer);
        let line = |number: usize| format!("{number:09999}\n");
        for number in 0..2_000 {
            queue.write_all(line(number).as_bytes()).unwrap();
        }
        assert!(queue.backlog.counts().queued_bytes < MAX_BYTES + 10_000);
        assert!(queue.backlog.counts().dropped_lines > 1_000);
        let expected: String = (0..MAX_BYTES / 10_000).map(line).collect();
        let mut read = vec![0; expected.len()];
        reader.read_exact(&mut read).unwrap();
        assert!(read == expected.as_bytes());
        drop(reader);
        assert!(queue.drain());
    }
}
