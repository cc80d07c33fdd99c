//! An initiator's copy of a lease's ranges.
//!
//! To its peer a lease is one run of bytes. The table says where each of those lies in the owner's
//! region. It comes from the peer, so it is charged before it is fetched and checked before it is used.

use pinwise::{Charge, Error, Owner, Result};

use crate::{
    Ranges,
    wire::{Claim, Opened},
};

pub(crate) struct Table {
    claim: Claim,
    page_bytes: u64,
    count: usize,
    /// Page indices; or else pairs of an offset and a length, and once the table is whole, pairs of an
    /// offset and where that range ends in the lease.
    words: Vec<u64>,
    bytes: u64,
    _charge: Charge,
}

impl Table {
    /// An empty table with room for all that `opened` announces.
    pub(super) fn new(opened: &Opened, owner: &Owner) -> Result<Self> {
        let count = opened.count as usize;
        if count > 2 * Ranges::MAX || opened.page_bytes == 0 && !count.is_multiple_of(2) {
            return Err(Error::protocol(format!("the peer announced a table of {count} words")));
        }
        let charge = owner.charge(size_of::<Self>() + 8 * count);
        let charge = charge.map_err(|error| error.context("cannot hold the lease's ranges"))?;
        Ok(Self {
            claim: opened.claim,
            page_bytes: opened.page_bytes,
            count,
            words: Vec::with_capacity(count),
            bytes: 0,
            _charge: charge,
        })
    }

    /// Adds the next words, and says whether it is whole now.
    pub(super) fn extend(&mut self, opened: &Opened) -> Result<bool> {
        let missing = self.count - self.words.len();
        if opened.claim != self.claim || !(missing.min(1)..=missing).contains(&opened.words.len()) {
            return Err(Error::protocol("the peer's table does not match its own header"));
        }
        self.words.extend(&opened.words);
        if self.words.len() < self.count {
            return Ok(false);
        }
        let overflow = || Error::protocol("the peer's ranges overflow 64 bits");
        if self.page_bytes > 0 {
            self.bytes = self.page_bytes.checked_mul(self.count as u64).ok_or_else(overflow)?;
            return Ok(true);
        }
        for [_, len] in self.words.as_chunks_mut().0 {
            self.bytes = self.bytes.checked_add(*len).ok_or_else(overflow)?;
            *len = self.bytes;
        }
        Ok(true)
    }

    pub(crate) fn claim(&self) -> Claim {
        self.claim
    }

    pub(crate) fn words(&self) -> &[u64] {
        &self.words
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The offset in the region of the lease's byte `at`, and how many bytes follow on from it there.
    /// The offsets are the peer's word, and its device checks them, so they may wrap.
    #[inline]
    pub(super) fn locate(&self, at: u64) -> (u64, u64) {
        if let Some(page) = at.checked_div(self.page_bytes) {
            let within = at - page * self.page_bytes;
            let start = self.words[page as usize].wrapping_mul(self.page_bytes);
            return (start.wrapping_add(within), self.page_bytes - within);
        }
        let ranges: &[[u64; 2]] = self.words.as_chunks().0;
        let index = ranges.partition_point(|&[_, end]| end <= at);
        let start = index.checked_sub(1).map_or(0, |before| ranges[before][1]);
        let [offset, end] = ranges[index];
        (offset.wrapping_add(at - start), end - at)
    }
}
