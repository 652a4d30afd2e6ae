//! Decodes version 2 of pgoutput.
//!
//! A transaction arrives whole, after its commit. If streaming is on, one that outgrows `logical_decoding_work_mem`
//! arrives in blocks while it runs, and its commit or abort follows.

use bytes::Buf;

use super::framing::Malformed;
use crate::outbox::lsn::Lsn;

/// Postgres counts microseconds from 2000, not 1970.
pub const POSTGRES_EPOCH: i64 = 946_684_800_000_000;

/// The id of a transaction or a subtransaction, without its epoch.
pub type Xid = u32;

#[derive(Debug, PartialEq, Eq)]
pub enum Change<'a> {
    Begin {
        commit: Lsn,
        unix_micros: i64,
    },
    Commit {
        end: Lsn,
    },
    Relation {
        oid: u32,
        schema: &'a str,
        name: &'a str,
        columns: Vec<(&'a str, u32)>,
    },
    Insert {
        oid: u32,
        values: Vec<Option<&'a [u8]>>,
    },
    Message {
        transactional: bool,
        lsn: Lsn,
        prefix: &'a [u8],
        content: &'a [u8],
    },
    /// Opens a block, whose messages need [`decode_in_block`].
    StreamStart {
        xid: Xid,
    },
    StreamStop,
    StreamCommit {
        xid: Xid,
        commit: Lsn,
        end: Lsn,
        unix_micros: i64,
    },
    /// The two ids are equal if the whole transaction is rolled back.
    StreamAbort {
        xid: Xid,
        subxid: Xid,
    },
    /// An update or a delete in this table, or else a truncation.
    Other {
        oid: Option<u32>,
    },
    /// News of a type or an origin.
    Ignored,
}

pub fn decode(mut input: &[u8]) -> Result<Change<'_>, Malformed> {
    let tag = input.try_get_u8()?;
    change(tag, &mut input)
}

/// Within a block, a change also names the transaction or subtransaction that made it.
pub fn decode_in_block(mut input: &[u8]) -> Result<(Option<Xid>, Change<'_>), Malformed> {
    let tag = input.try_get_u8()?;
    let xid = match tag {
        b'R' | b'Y' | b'I' | b'U' | b'D' | b'T' | b'M' => Some(input.try_get_u32()?),
        b'O' | b'E' => None,
        _ => return Err(Malformed("a block of a streamed transaction does not end")),
    };
    Ok((xid, change(tag, &mut input)?))
}

fn change<'a>(tag: u8, input: &mut &'a [u8]) -> Result<Change<'a>, Malformed> {
    Ok(match tag {
        b'B' => Change::Begin { commit: Lsn(input.try_get_u64()?), unix_micros: unix_micros(input)? },
        b'C' => {
            take(input, 9)?; // flags, and the commit's own position
            Change::Commit { end: Lsn(input.try_get_u64()?) }
        }
        b'R' => {
            let (oid, schema, name) = (input.try_get_u32()?, text(input)?, text(input)?);
            take(input, 1)?; // replica identity
            Change::Relation { oid, schema, name, columns: counted(input, column)? }
        }
        b'I' => {
            let oid = input.try_get_u32()?;
            if input.try_get_u8()? != b'N' {
                return Err(Malformed("an insert has no new row"));
            }
            Change::Insert { oid, values: counted(input, value)? }
        }
        b'M' => Change::Message {
            transactional: input.try_get_u8()? & 1 == 1,
            lsn: Lsn(input.try_get_u64()?),
            prefix: terminated(input)?,
            content: sized(input)?,
        },
        b'S' => {
            let xid = input.try_get_u32()?;
            take(input, 1)?; // whether this is the first block
            Change::StreamStart { xid }
        }
        b'E' => Change::StreamStop,
        b'c' => {
            let xid = input.try_get_u32()?;
            take(input, 1)?; // flags
            Change::StreamCommit {
                xid,
                commit: Lsn(input.try_get_u64()?),
                end: Lsn(input.try_get_u64()?),
                unix_micros: unix_micros(input)?,
            }
        }
        b'A' => Change::StreamAbort { xid: input.try_get_u32()?, subxid: input.try_get_u32()? },
        b'U' | b'D' => Change::Other { oid: Some(input.try_get_u32()?) },
        b'T' => Change::Other { oid: None },
        b'Y' | b'O' => Change::Ignored,
        _ => return Err(Malformed("a change is of an unknown kind")),
    })
}

fn unix_micros(input: &mut &[u8]) -> Result<i64, Malformed> {
    Ok(input.try_get_i64()?.saturating_add(POSTGRES_EPOCH))
}

fn counted<'a, T>(
    input: &mut &'a [u8],
    item: impl Fn(&mut &'a [u8]) -> Result<T, Malformed>,
) -> Result<Vec<T>, Malformed> {
    let count = usize::from(input.try_get_u16()?);
    let mut items = Vec::with_capacity(count.min(input.len()));
    for _ in 0..count {
        items.push(item(input)?);
    }
    Ok(items)
}

fn column<'a>(input: &mut &'a [u8]) -> Result<(&'a str, u32), Malformed> {
    let (_flags, name, type_oid, _modifier) =
        (input.try_get_u8()?, text(input)?, input.try_get_u32()?, input.try_get_u32()?);
    Ok((name, type_oid))
}

fn value<'a>(input: &mut &'a [u8]) -> Result<Option<&'a [u8]>, Malformed> {
    match input.try_get_u8()? {
        b'n' => Ok(None),
        b't' => sized(input).map(Some),
        // Reading "unchanged TOAST value" as NULL would publish an empty body.
        _ => Err(Malformed("an inserted value is neither text nor NULL")),
    }
}

fn take<'a>(input: &mut &'a [u8], length: usize) -> Result<&'a [u8], Malformed> {
    input.split_off(..length).ok_or(Malformed("a change ends too soon"))
}

fn sized<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], Malformed> {
    let length = input.try_get_u32()?;
    take(input, length as usize)
}

fn terminated<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], Malformed> {
    let length = input.iter().position(|byte| *byte == 0).ok_or(Malformed("a name has no end"))?;
    Ok(&take(input, length + 1)?[..length])
}

fn text<'a>(input: &mut &'a [u8]) -> Result<&'a str, Malformed> {
    str::from_utf8(terminated(input)?).map_err(|_| Malformed("a name is not UTF-8"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn insert(values: &[Option<Vec<u8>>]) -> Vec<u8> {
        let encode = |value: &Option<Vec<u8>>| match value {
            Some(bytes) => [&b"t"[..], &(bytes.len() as u32).to_be_bytes(), bytes].concat(),
            None => b"n".to_vec(),
        };
        let encoded: Vec<u8> = values.iter().flat_map(encode).collect();
        [&b"I\0\0\0\x07N"[..], &(values.len() as u16).to_be_bytes(), &encoded].concat()
    }

    #[test]
    fn the_messages_around_a_block_decode_whole_or_not_at_all() {
        let commit = [&b"c\0\0\0\x09\0"[..], &[16, 24, 5].map(u64::to_be_bytes).concat()].concat();
        let cases: [(&[u8], _); 4] = [
            (b"S\0\0\0\x09\x01", Change::StreamStart { xid: 9 }),
            (b"E", Change::StreamStop),
            (b"A\0\0\0\x09\0\0\0\x0a", Change::StreamAbort { xid: 9, subxid: 10 }),
            (&commit, Change::StreamCommit { xid: 9, commit: Lsn(16), end: Lsn(24), unix_micros: POSTGRES_EPOCH + 5 }),
        ];
        for (bytes, change) in cases {
            assert_eq!(decode(bytes), Ok(change));
            assert!((0..bytes.len()).all(|cut| decode(&bytes[..cut]).is_err()));
            assert_eq!(decode_in_block(bytes).is_ok(), bytes == b"E");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_insert_decodes_whole_or_not_at_all(values: Vec<Option<Vec<u8>>>, cut: prop::sample::Index) {
            let bytes = insert(&values);
            let values = values.iter().map(Option::as_deref).collect();
            prop_assert_eq!(decode(&bytes), Ok(Change::Insert { oid: 7, values }));
            prop_assert!(decode(&bytes[..cut.index(bytes.len())]).is_err());
        }

        #[test]
        fn an_insert_in_a_block_is_the_same_after_its_transaction_id(values: Vec<Option<Vec<u8>>>, xid: Xid) {
            let plain = insert(&values);
            let in_block = [&plain[..1], &xid.to_be_bytes(), &plain[1..]].concat();
            prop_assert_eq!(decode_in_block(&in_block), Ok((Some(xid), decode(&plain).unwrap())));
        }

        #[test]
        fn arbitrary_bytes_give_an_error_or_a_change_of_their_kind(
            rest in prop::collection::vec(
                prop_oneof![Just(0), Just(1), Just(b'N'), Just(b'n'), Just(b't'), any::<u8>()], 0..80,
            ),
        ) {
            for tag in 0..=u8::MAX {
                let kinds: &[u8] = match decode(&[&[tag][..], &rest].concat()) {
                    Ok(Change::Begin { .. }) => b"B",
                    Ok(Change::Commit { .. }) => b"C",
                    Ok(Change::Relation { .. }) => b"R",
                    Ok(Change::Insert { .. }) => b"I",
                    Ok(Change::Message { .. }) => b"M",
                    Ok(Change::StreamStart { .. }) => b"S",
                    Ok(Change::StreamStop) => b"E",
                    Ok(Change::StreamCommit { .. }) => b"c",
                    Ok(Change::StreamAbort { .. }) => b"A",
                    Ok(Change::Other { .. }) => b"UDT",
                    Ok(Change::Ignored) => b"YO",
                    Err(_) => continue,
                };
                prop_assert!(kinds.contains(&tag));
            }
        }
    }
}
