//! Any bytes from a server give frames and changes, or an error: never a panic or a large allocation.
//!
//! Each file in `seeds/` holds the frames of one transaction, whole or streamed. To start from them:
//! `mkdir -p fuzz/corpus/replication && cargo +nightly fuzz run replication fuzz/corpus/replication fuzz/seeds`

#![no_main]

use bytes::BytesMut;
use outbox_cdc::decoding::{
    framing::{self, Frame},
    pgoutput,
};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Directly too, so that the decoder is reached without a well-formed frame around it.
    pgoutput::decode(bytes).ok();
    pgoutput::decode_in_block(bytes).ok();
    let mut input = BytesMut::from(bytes);
    while let Ok(Some(frame)) = framing::split(&mut input) {
        if let Frame::Data(change, _) = frame {
            pgoutput::decode(&change).ok();
            pgoutput::decode_in_block(&change).ok();
        }
    }
    assert!(input.capacity() <= bytes.len().max(8));
});
