//! A buffered connection on which every wait is cancel-safe: bytes live in the buffers, not in futures.

use std::{
    collections::VecDeque,
    future::poll_fn,
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::io::poll_read_buf;

/// The input grows by this much when less than a quarter of it is free.
pub const READ_BYTES: usize = 128 * 1024;
/// A smaller piece is cheaper to copy than to write from where it is.
const UNCOPIED_BYTES: usize = 8 * 1024;
const PIECES_PER_WRITE: usize = 64;

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

pub struct Wire {
    socket: Box<dyn Socket>,
    pub input: BytesMut,
    /// What is to be written before `output`. No piece is empty.
    earlier_output: VecDeque<Bytes>,
    pub output: BytesMut,
}

impl Wire {
    pub fn new(socket: Box<dyn Socket>) -> Self {
        Self { socket, input: BytesMut::new(), earlier_output: VecDeque::new(), output: BytesMut::new() }
    }

    pub fn has_unsent(&self) -> bool {
        !self.earlier_output.is_empty() || !self.output.is_empty()
    }

    /// Appends a part of `whole` to the output, without a copy if it is large.
    pub fn append(&mut self, whole: &Bytes, part: &[u8]) {
        if part.len() < UNCOPIED_BYTES {
            return self.output.extend_from_slice(part);
        }
        if !self.output.is_empty() {
            self.earlier_output.push_back(self.output.split().freeze());
        }
        self.earlier_output.push_back(whole.slice_ref(part));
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
        while self.has_unsent() {
            let mut pieces = [IoSlice::new(&[]); PIECES_PER_WRITE];
            let unsent = self.earlier_output.iter().map(|piece| &piece[..]).chain([&self.output[..]]);
            for (place, piece) in pieces.iter_mut().zip(unsent) {
                *place = IoSlice::new(piece);
            }
            let count = PIECES_PER_WRITE.min(self.earlier_output.len() + 1);
            match ready!(Pin::new(&mut self.socket).poll_write_vectored(context, &pieces[..count]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.forget_output(written),
            }
        }
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn forget_output(&mut self, mut written: usize) {
        while let Some(piece) = self.earlier_output.pop_front_if(|piece| piece.len() <= written) {
            written -= piece.len();
        }
        match self.earlier_output.front_mut() {
            Some(piece) => piece.advance(written),
            None => self.output.advance(written),
        }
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tokio::io::AsyncReadExt;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, ..crate::seeded() })]

        #[test]
        fn copied_and_uncopied_parts_arrive_in_order_however_little_the_socket_takes(
            lengths in prop::collection::vec(prop_oneof![0..20usize, UNCOPIED_BYTES - 1..2 * UNCOPIED_BYTES], 0..150),
            socket_bytes in 500..100_000usize,
        ) {
            let (near, mut far) = tokio::io::duplex(socket_bytes);
            let mut wire = Wire::new(Box::new(near));
            let mut expected = Vec::new();
            for (number, length) in lengths.into_iter().enumerate() {
                let whole: Bytes = (0..=length).map(|place| (number + place) as u8).collect();
                wire.append(&whole, &whole[1..]);
                expected.extend_from_slice(&whole[1..]);
            }
            let mut received = vec![0; expected.len()];
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            runtime.block_on(async { tokio::try_join!(wire.flush(), far.read_exact(&mut received)) }).unwrap();
            prop_assert!(received == expected && !wire.has_unsent());
        }
    }
}
