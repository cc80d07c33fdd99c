//! A range of a peer's memory.
//!
//! It is a plain value that comes from a peer or goes to one, so reading and slicing check every
//! length.

use std::ops::RangeBounds;

use pinwise_verbs::Target;

use super::within;
use crate::{Error, Result};

/// A remote address, length and rkey (STag): a range of a peer's memory.
///
/// It is only a claim: the peer's device checks every access, and a bad one ends the connection.
#[doc(alias("rkey", "STag", "remote_addr"))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Remote {
    address: u64,
    key: u32,
    len: usize,
}

impl Remote {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const BYTES: usize = 20;

    /// A range from its parts, for protocols that carry them in a form of their own.
    #[inline]
    pub fn new(address: u64, key: u32, len: usize) -> Self {
        Self { address, key, len }
    }

    /// The peer's address for its first byte (`remote_addr`).
    #[doc(alias = "remote_addr")]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its rkey, which iWARP calls an STag.
    #[doc(alias("rkey", "STag"))]
    pub fn key(&self) -> u32 {
        self.key
    }

    /// Its length.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether its length is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A range of it.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = within(range, self.len)?;
        // The address is the peer's claim and may be anything, so the sum must not panic.
        Ok(Self::new(self.address.wrapping_add(range.start as u64), self.key, range.len()))
    }

    /// A form to send to a peer: big-endian, the address (8 bytes), the length (8) and the key (4).
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..8].copy_from_slice(&self.address.to_be_bytes());
        bytes[8..16].copy_from_slice(&(self.len as u64).to_be_bytes());
        bytes[16..].copy_from_slice(&self.key.to_be_bytes());
        bytes
    }

    /// Reads [`to_bytes`](Self::to_bytes)' form from the start of `bytes`. What follows is left
    /// alone, since InfiniBand and RoCE pad private data.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if bytes.len() < Self::BYTES {
            let message =
                format!("a remote range takes {} bytes, not {}", Self::BYTES, bytes.len());
            return Err(Error::protocol(message));
        }
        let number = |from, to| bytes[from..to].iter().fold(0, |n, &byte| n << 8 | u64::from(byte));
        // A 32-bit host cannot post more than `usize::MAX` bytes, so clamping loses nothing.
        let len = usize::try_from(number(8, 16)).unwrap_or(usize::MAX);
        Ok(Self::new(number(0, 8), number(16, 20) as u32, len))
    }

    #[inline]
    pub(crate) fn target(&self) -> Target {
        Target { address: self.address, key: self.key }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn has_one_wire_form() {
        let remote = Remote::new(0x0102_0304_0506_0708, 0xa1a2_a3a4, 0x1000);
        let bytes = *b"\x01\x02\x03\x04\x05\x06\x07\x08\0\0\0\0\0\0\x10\0\xa1\xa2\xa3\xa4";
        assert_eq!(remote.to_bytes(), bytes);
        assert_eq!(Remote::from_bytes(&[&bytes[..], &[0; 36]].concat()).unwrap(), remote);
        assert!(Remote::from_bytes(&bytes[..19]).is_err());
    }

    #[test]
    fn slices_stay_inside() {
        let remote = Remote::new(1000, 7, 100);
        assert_eq!(remote.slice(10..=19).unwrap(), Remote::new(1010, 7, 10));
        assert_eq!(remote.slice(100..).unwrap(), Remote::new(1100, 7, 0));
        assert!(remote.slice(..101).is_err());
        assert!(remote.slice(..=usize::MAX).is_err());
    }
}
