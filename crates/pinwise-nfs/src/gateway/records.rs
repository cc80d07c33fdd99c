//! Reading RPC's record marking (RFC 5531, section 11) from a socket that does not block.
//!
//! It takes buffers from the pool that it is given, and keeps at most one.

use std::io::{self, Read};

use pinwise::{Buffer, Error, ErrorKind, Pool, Result};
use pinwise_rpc::coarse;

use crate::tcp::LAST_FRAGMENT;

/// The XID and the direction: all that is kept of a record that is too long.
const HEAD: usize = 8;

#[derive(Debug)]
pub(super) struct Record {
    pub(super) bytes: Buffer,
    /// Its length on the wire. Only its head is kept if that is over the limit.
    pub(super) len: usize,
}

/// What one read has brought.
pub(super) enum Step {
    /// The socket has nothing now.
    Blocked,
    /// Part of a record, and more may be there.
    More,
    Whole(Record),
}

#[derive(Debug, Default)]
pub(super) struct Records {
    mark: [u8; 4],
    /// How much of the fragment's mark has come.
    marked: usize,
    /// How much of the fragment has come.
    got: usize,
    /// The earlier fragments' bytes.
    before: usize,
    buffer: Option<Buffer>,
}

/// The bytes that were read; none if that would block.
fn read(source: &mut impl Read, into: &mut [u8]) -> Result<Option<usize>> {
    match source.read(into) {
        Ok(0) => Err(Error::new(ErrorKind::Disconnected, "the NFS server closed the connection")),
        Ok(len) => Ok(Some(len)),
        Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Ok(None),
        Err(cause) => Err(Error::os("cannot read from the NFS server", cause)),
    }
}

impl Records {
    /// Reads once. After [`ErrorKind::OverBudget`] it can go on later.
    pub(super) fn advance(
        &mut self,
        source: &mut impl Read,
        pool: &Pool,
        longest: usize,
    ) -> Result<Step> {
        if self.marked < 4 {
            let Some(len) = read(source, &mut self.mark[self.marked..])? else {
                return Ok(Step::Blocked);
            };
            self.marked += len;
            if self.marked < 4 {
                return Ok(Step::More);
            }
        }
        let mark = u32::from_be_bytes(self.mark);
        let fragment = (mark & !LAST_FRAGMENT) as usize;
        let at = self.before.saturating_add(self.got);
        let end = self.before.saturating_add(fragment);
        let keep = if end <= longest { end } else { HEAD };
        let buffer = self.make_room(pool, keep, longest)?;
        if at < end {
            let len = match buffer.get_mut(at..keep).filter(|space| !space.is_empty()) {
                Some(space) => read(source, space)?,
                // The rest of a record that is too long is read and thrown away.
                None => read(source, &mut [0; 16 << 10][..(end - at).min(16 << 10)])?,
            };
            let Some(len) = len else { return Ok(Step::Blocked) };
            self.got += len;
        }
        if self.got < fragment {
            return Ok(Step::More);
        }
        self.marked = 0;
        self.got = 0;
        self.before = end;
        if mark & LAST_FRAGMENT == 0 {
            return Ok(Step::More);
        }
        let bytes = self.buffer.take().expect("room was made above");
        Ok(Step::Whole(Record { bytes, len: std::mem::take(&mut self.before) }))
    }

    fn make_room(&mut self, pool: &Pool, len: usize, longest: usize) -> Result<&mut Buffer> {
        let buffer = match &mut self.buffer {
            Some(buffer) => buffer,
            none => none.insert(pool.take(coarse(len))?),
        };
        if buffer.capacity() < len {
            let mut larger = pool.take(coarse(len.max(longest.min(2 * buffer.capacity()))))?;
            larger.extend_from(buffer)?;
            *buffer = larger;
        }
        buffer.set_len(len)?;
        Ok(buffer)
    }
}

#[cfg(test)]
mod tests {
    use pinwise::Device;

    use super::*;

    /// Gives `step` bytes at a time, and would block in between.
    struct Trickle<'a>(&'a [u8], usize, bool);

    impl Read for Trickle<'_> {
        fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
            self.2 = !self.2;
            let len = into.len().min(self.1);
            if self.2 {
                self.0.read(&mut into[..len])
            } else {
                Err(io::ErrorKind::WouldBlock.into())
            }
        }
    }

    #[test]
    fn records_are_whole_however_they_are_cut() {
        let pool = Pool::new(Device::open("soft").unwrap().domain()).unwrap();
        let bytes: Vec<u8> = (0..=255).cycle().take(900).collect();
        let mut stream = Vec::new();
        for cuts in [&[40][..], &[3, 3, 100, 500], &[900], &[5, 700, 900, 900], &[12]] {
            for (index, &end) in cuts.iter().enumerate() {
                let start = if index == 0 { 0 } else { cuts[index - 1] };
                let last = if index + 1 == cuts.len() { LAST_FRAGMENT } else { 0 };
                stream.extend((last | (end - start) as u32).to_be_bytes());
                stream.extend(&bytes[start..end]);
            }
        }
        for step in [1, 3, 64, 5000] {
            let mut source = Trickle(&stream, step, false);
            let mut records = Records::default();
            let mut seen = vec![];
            while let Ok(step) = records.advance(&mut source, &pool, 600) {
                if let Step::Whole(record) = step {
                    seen.push((record.bytes.to_vec(), record.len));
                }
            }
            let expected = [(40, 40), (500, 500), (8, 900), (8, 900), (12, 12)];
            assert_eq!(seen, expected.map(|(kept, len)| (bytes[..kept].to_vec(), len)));
        }
    }
}
