//! What the fuzz target checks of the gateway's parsers.

use std::{
    io::{self, Read},
    sync::LazyLock,
};

use pinwise::{Device, Pool};
use pinwise_rpc::CallHeader;

use super::{
    bulk,
    records::{Records, Step},
};
use crate::{PROGRAM, tcp::LAST_FRAGMENT};

const LONGEST: usize = 100;

/// Gives a few bytes at a time, and would block in between.
struct Trickle<'a> {
    rest: &'a [u8],
    step: usize,
    blocks: bool,
}

impl Read for Trickle<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.blocks = !self.blocks;
        let len = into.len().min(self.step);
        if self.blocks {
            Err(io::ErrorKind::WouldBlock.into())
        } else {
            self.rest.read(&mut into[..len])
        }
    }
}

/// The whole records of a stream, read in the plainest way.
fn split(mut stream: &[u8]) -> Vec<Vec<u8>> {
    let mut records = Vec::new();
    let mut record = Vec::new();
    while let Some((&mark, rest)) = stream.split_first_chunk()
        && let mark = u32::from_be_bytes(mark)
        && let Some((fragment, rest)) = rest.split_at_checked((mark & !LAST_FRAGMENT) as usize)
    {
        record.extend_from_slice(fragment);
        if mark & LAST_FRAGMENT != 0 {
            records.push(std::mem::take(&mut record));
        }
        stream = rest;
    }
    records
}

/// However a stream is cut, its records are the same. As results, its bulk data lies within it, in order.
pub fn records(bytes: &[u8]) {
    static POOL: LazyLock<Pool> =
        LazyLock::new(|| Pool::new(Device::open("soft").unwrap().domain()).unwrap());
    let Some((&step, stream)) = bytes.split_first() else { return };
    let mut source = Trickle { rest: stream, step: usize::from(step) + 1, blocks: false };
    let mut records = Records::default();
    let mut expected = split(stream).into_iter();
    while let Ok(step) = records.advance(&mut source, &POOL, LONGEST) {
        let Step::Whole(record) = step else { continue };
        let whole = expected.next().expect("a record that was not sent");
        let kept = if whole.len() <= LONGEST { whole.len() } else { 8 };
        assert_eq!((&record.bytes[..], record.len), (&whole[..kept], whole.len()));
    }
    assert_eq!(expected.next(), None);

    let reply = [&[0, 1, 0, 0, 0, 0].map(u32::to_be_bytes).concat(), stream].concat();
    for (version, procedure) in [(3, 5), (3, 6), (4, 1)] {
        let found = bulk::find(CallHeader::new(0, PROGRAM, version, procedure), &reply, 3);
        assert!(found.len() <= 3 && found.is_sorted_by(|a, b| a.end < b.start));
        for range in found {
            assert_eq!(reply[range.start - 4..range.start], (range.len() as u32).to_be_bytes());
            assert!(range.end.next_multiple_of(4) <= reply.len());
        }
    }
}
