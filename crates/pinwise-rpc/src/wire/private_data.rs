//! What each end says of itself while connecting (RFC 8797).
//!
//! These eight bytes are the connection manager's private data, in both directions.

use pinwise::{ByteSize, Error, Result};

const MAGIC: [u8; 4] = 0xf6ab_0e18_u32.to_be_bytes();
const VERSION: u8 = 1;
const KIB: usize = 1024;

/// The longest messages that go without chunks.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Thresholds {
    pub(crate) call: usize,
    pub(crate) reply: usize,
}

impl Thresholds {
    /// Calls have Linux's size, as a server keeps a receive for each credit. Replies have room for a page
    /// and its headers, as a client has receives only for the calls in flight.
    pub(crate) const DEFAULT: Self = Self { call: 4 * KIB, reply: 8 * KIB };

    pub(crate) fn both(bytes: usize) -> Self {
        Self { call: bytes, reply: bytes }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PrivateData {
    /// Remote invalidation is welcome.
    pub(crate) invalidate: bool,
    /// The longest message that this end sends.
    pub(crate) send: usize,
    /// The longest message that it can receive.
    pub(crate) receive: usize,
}

impl PrivateData {
    pub(crate) fn emit(self) -> [u8; 8] {
        let [a, b, c, d] = MAGIC;
        // A size is sent in KiB, less one.
        let size = |bytes| (bytes / KIB - 1) as u8;
        [a, b, c, d, VERSION, self.invalidate.into(), size(self.send), size(self.receive)]
    }

    /// It may lie at any offset (section 5.2). A peer that says nothing gets the protocol's minimum.
    pub(crate) fn parse(data: &[u8]) -> Self {
        let found = data.windows(8).find(|bytes| bytes[..4] == MAGIC && bytes[4] == VERSION);
        let bytes = found.unwrap_or(&[0; 8]);
        let size = |code| (usize::from(code) + 1) * KIB;
        Self { invalidate: bytes[5] & 1 != 0, send: size(bytes[6]), receive: size(bytes[7]) }
    }
}

pub(crate) fn check_inline(bytes: usize) -> Result<()> {
    if bytes.is_multiple_of(KIB) && (KIB..=256 * KIB).contains(&bytes) {
        return Ok(());
    }
    let size = ByteSize::from(bytes);
    let message =
        format!("the inline size is {size}, and must be a whole number of KiB from 1 to 256");
    Err(Error::invalid_input(message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_found_wherever_it_lies() {
        let linux = [0xf6, 0xab, 0x0e, 0x18, 1, 1, 3, 3];
        let meaning = PrivateData { invalidate: true, send: 4096, receive: 4096 };
        assert_eq!(meaning.emit(), linux);
        assert_eq!(PrivateData::parse(&[&[9; 3][..], &linux, &[0; 45]].concat()), meaning);
        let silent = PrivateData { invalidate: false, send: 1024, receive: 1024 };
        assert_eq!([PrivateData::parse(&[]), PrivateData::parse(&linux[..7])], [silent; 2]);
    }
}
