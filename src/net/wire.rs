//! A buffered connection on which every wait is cancel-safe: bytes live in the buffers, not in futures.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::io::{poll_read_buf, poll_write_buf};

/// The input grows by this much when less than a quarter of it is free.
pub const READ_BYTES: usize = 128 * 1024;

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

pub struct Wire {
    socket: Box<dyn Socket>,
    pub input: BytesMut,
    pub output: BytesMut,
}

impl Wire {
    pub fn new(socket: Box<dyn Socket>) -> Self {
        Self { socket, input: BytesMut::new(), output: BytesMut::new() }
    }

    /// Writes what the socket will take, and is ready when more input has come.
    pub fn poll_exchange(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let written = self.poll_flush(context);
        if self.input.capacity() - self.input.len() < READ_BYTES / 4 {
            self.input.reserve(READ_BYTES);
        }
        // A peer that closes says why first, and that is worth more than the failed write.
        match (poll_read_buf(Pin::new(&mut self.socket), context, &mut self.input)?, written) {
            (Poll::Ready(0), _) => {
                Poll::Ready(Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed")))
            }
            (Poll::Ready(_), _) => Poll::Ready(Ok(())),
            (Poll::Pending, Poll::Ready(Err(error))) => Poll::Ready(Err(error)),
            (Poll::Pending, _) => Poll::Pending,
        }
    }

    pub async fn exchange(&mut self) -> io::Result<()> {
        poll_fn(|context| self.poll_exchange(context)).await
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        poll_fn(|context| self.poll_flush(context)).await
    }

    fn poll_flush(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.output.is_empty() {
            if ready!(poll_write_buf(Pin::new(&mut self.socket), context, &mut self.output))? == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
        }
        Pin::new(&mut self.socket).poll_flush(context)
    }
}

/// Writes the content behind its length, which is four bytes in both of RabbitMQ's protocols.
pub fn sized<T>(output: &mut BytesMut, content: impl FnOnce(&mut BytesMut) -> T) -> T {
    output.extend_from_slice(&[0; 4]);
    let start = output.len();
    let result = content(output);
    let length = (output.len() - start) as u32;
    output[start - 4..start].copy_from_slice(&length.to_be_bytes());
    result
}
