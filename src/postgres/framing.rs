//! Cuts the bytes of a replication connection into messages.

use bytes::{Buf, Bytes, BytesMut, TryGetError};
use postgres_protocol::message::backend;

use crate::{
    net::wire::READ_BYTES,
    outbox::{failure::Failure, lsn::Lsn},
};

/// Postgres builds no message above 1 GiB, so a longer one is noise.
const MAX_FRAME_BYTES: usize = 1 << 30;
/// A message's tag and length.
const HEAD_BYTES: usize = 5;
const MAX_GROWTH: usize = 32;

pub enum Frame {
    /// The server has switched to streaming.
    CopyBoth,
    /// One pgoutput message, and the position of the WAL record behind it. That is zero for a description.
    Data(Bytes, Lsn),
    Keepalive {
        sent: Lsn,
        wants_reply: bool,
    },
    Other(backend::Message),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Malformed(pub &'static str);

impl From<TryGetError> for Malformed {
    fn from(_: TryGetError) -> Self {
        Self("a message ends too soon")
    }
}

impl From<Malformed> for Failure {
    fn from(Malformed(cause): Malformed) -> Self {
        let remedy = "check that --database-url leads straight to Postgres, and that the slot uses pgoutput";
        Failure::operator(format!("the replication stream is malformed: {cause}"), remedy)
    }
}

/// Takes the first message out of `input`, if it is all there.
pub fn split(input: &mut BytesMut) -> Result<Option<Frame>, Malformed> {
    // The library's parser reserves whatever length is announced, and does not know CopyBothResponse.
    let Some((&tag, length)) = input.first().zip(input.get(1..HEAD_BYTES)) else { return Ok(None) };
    let length = (&*length).get_u32() as usize;
    if !(4..=MAX_FRAME_BYTES).contains(&length) {
        return Err(Malformed("a message has an impossible length"));
    }
    if input.len() <= length {
        // Room for a large message in one step spares copying it as it grows. It has to be really coming.
        if input.len() >= READ_BYTES / 2 {
            input.reserve((length - input.len()).min(input.len() * MAX_GROWTH) + READ_BYTES / 4);
        }
        return Ok(None);
    }
    let mut frame = input.split_to(length + 1);
    if length > READ_BYTES {
        // A buffer that has grown goes with its message. The next one might be small, and be kept for long.
        *input = BytesMut::from(&input[..]);
    }
    match tag {
        b'W' => Ok(Some(Frame::CopyBoth)),
        b'd' => copy_data(frame.freeze()).map(Some),
        _ => match backend::Message::parse(&mut frame) {
            Ok(Some(message)) => Ok(Some(Frame::Other(message))),
            _ => Err(Malformed("a message is of an unknown kind")),
        },
    }
}

fn copy_data(mut body: Bytes) -> Result<Frame, Malformed> {
    body.advance(HEAD_BYTES);
    let (kind, position, _) = (body.try_get_u8()?, Lsn(body.try_get_u64()?), body.try_get_u64()?);
    match kind {
        b'w' => Ok(body.try_get_u64().map(|_sent_at| Frame::Data(body, position))?),
        b'k' => Ok(Frame::Keepalive { sent: position, wants_reply: body.try_get_u8()? != 0 }),
        _ => Err(Malformed("a message is neither WAL data nor a keepalive")),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn data_frame(payload: &[u8]) -> Vec<u8> {
        [&b"d"[..], &(payload.len() as u32 + 29).to_be_bytes(), b"w", &[0; 24], payload].concat()
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn frames_come_out_whole_however_the_bytes_arrive(
            payloads in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..50), 0..10),
            chunk in 1..40usize,
        ) {
            let (mut input, mut found) = (BytesMut::new(), Vec::new());
            for bytes in payloads.iter().flat_map(|payload| data_frame(payload)).collect::<Vec<_>>().chunks(chunk) {
                input.extend_from_slice(bytes);
                while let Some(Frame::Data(payload, _)) = split(&mut input).unwrap() {
                    found.push(payload.to_vec());
                }
            }
            prop_assert_eq!(found, payloads);
        }

        #[test]
        fn an_announced_length_reserves_no_memory(
            tag: u8, length: u32, rest in prop::collection::vec(any::<u8>(), 0..64),
        ) {
            for length in [length, length % 70] {
                let mut input = BytesMut::from(&[&[tag][..], &length.to_be_bytes(), &rest].concat()[..]);
                while let Ok(Some(_)) = split(&mut input) {}
                prop_assert!(input.capacity() <= 5 + rest.len());
            }
        }
    }
}
