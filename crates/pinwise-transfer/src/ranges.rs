//! Lists of ranges, as callers give them, and their checks.
//!
//! A list is never expanded: a page takes the 8 bytes of its index, here and in a transfer.

use std::{fmt, ops::Range, sync::Arc};

use pinwise::{Error, Result};

/// Ranges of bytes, in an order that matters: a transfer or a lease takes them end to end.
///
/// Clones share the lists. One range converts from `start..end`.
#[derive(Clone)]
pub struct Ranges(Kind);

#[derive(Clone)]
enum Kind {
    /// With the size of its pages, or 0.
    One(Range<u64>, u64),
    Pages {
        indices: Arc<[u64]>,
        page_bytes: u64,
    },
    List {
        offsets: Arc<[u64]>,
        lengths: Arc<[u64]>,
        bytes: u64,
    },
}

impl Ranges {
    /// The most ranges in a lease or a batch.
    pub const MAX: usize = 1 << 24;

    /// Pages by their indices: page `i` starts at `i × page_bytes`.
    pub fn pages(indices: impl Into<Arc<[u64]>>, page_bytes: u64) -> Self {
        Self(Kind::Pages { indices: indices.into(), page_bytes })
    }

    /// One range of bytes that consists of pages. A lease of it refuses a batch that counts pages of
    /// another size, as a lease of [`pages`](Self::pages) does.
    pub fn paged(range: Range<u64>, page_bytes: u64) -> Self {
        Self(Kind::One(range, page_bytes))
    }

    /// Ranges by their offsets and lengths, of which there must be as many. A length may be 0.
    pub fn new(offsets: impl Into<Arc<[u64]>>, lengths: impl Into<Arc<[u64]>>) -> Result<Self> {
        let offsets = offsets.into();
        let lengths = lengths.into();
        if offsets.len() != lengths.len() {
            return Err(Error::invalid_input(format!(
                "the lists are of unequal length: {} offsets and {} lengths",
                offsets.len(),
                lengths.len()
            )));
        }
        let bytes = lengths.iter().fold(0u64, |sum, &len| sum.saturating_add(len));
        Ok(Self(Kind::List { offsets, lengths, bytes }))
    }

    /// The sum of their lengths.
    pub fn bytes(&self) -> u64 {
        match &self.0 {
            Kind::One(range, _) => range.end.saturating_sub(range.start),
            Kind::Pages { indices, page_bytes } => page_bytes.saturating_mul(indices.len() as u64),
            Kind::List { bytes, .. } => *bytes,
        }
    }

    pub(crate) fn count(&self) -> usize {
        match &self.0 {
            Kind::One(..) => 1,
            Kind::Pages { indices, .. } => indices.len(),
            Kind::List { offsets, .. } => offsets.len(),
        }
    }

    /// The offset and the length of one range.
    #[inline]
    pub(crate) fn get(&self, index: usize) -> (u64, u64) {
        match &self.0 {
            Kind::One(range, _) => (range.start, self.bytes()),
            Kind::Pages { indices, page_bytes } => {
                (indices[index].saturating_mul(*page_bytes), *page_bytes)
            }
            Kind::List { offsets, lengths, .. } => (offsets[index], lengths[index]),
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (u64, u64)> {
        (0..self.count()).map(|index| self.get(index))
    }

    /// The size of the pages that their maker thinks in, or 0.
    pub(crate) fn unit(&self) -> u64 {
        match &self.0 {
            Kind::One(_, page_bytes) => *page_bytes,
            _ => self.page_bytes(),
        }
    }

    /// The size of a page, or 0 if they are not a list of pages.
    pub(crate) fn page_bytes(&self) -> u64 {
        match &self.0 {
            Kind::Pages { page_bytes, .. } => *page_bytes,
            _ => 0,
        }
    }

    /// How many numbers describe them to a peer: an index for a page, or else an offset and a length.
    pub(crate) fn word_count(&self) -> usize {
        match &self.0 {
            Kind::Pages { indices, .. } => indices.len(),
            _ => 2 * self.count(),
        }
    }

    pub(crate) fn word(&self, at: usize) -> u64 {
        if let Kind::Pages { indices, .. } = &self.0 {
            return indices[at];
        }
        let (offset, len) = self.get(at / 2);
        if at.is_multiple_of(2) { offset } else { len }
    }

    /// Checks that they lie in the `limit` bytes of `place`, and returns the least range that covers
    /// all their bytes.
    pub(crate) fn check_within(&self, limit: u64, place: &str) -> Result<Range<u64>> {
        self.check_form()?;
        let mut start = u64::MAX;
        let mut end = 0;
        for (index, (offset, len)) in self.iter().enumerate() {
            if offset.checked_add(len).is_none_or(|end| end > limit) {
                let what = self.describe(index);
                let message = format!("{what} is out of bounds: {place} has {limit} bytes");
                return Err(Error::invalid_input(message));
            }
            if len > 0 {
                start = start.min(offset);
                end = end.max(offset + len);
            }
        }
        Ok(start.min(end)..end)
    }

    fn check_form(&self) -> Result<()> {
        let why = match &self.0 {
            Kind::One(range, _) if range.end < range.start => {
                format!("the range {range:?} ends before it starts")
            }
            Kind::Pages { page_bytes: 0, .. } => "a page must have at least 1 byte".into(),
            _ if self.count() > Self::MAX => {
                format!("there are {} ranges, and the limit is {}", self.count(), Self::MAX)
            }
            _ if self.bytes() == u64::MAX => "the ranges' lengths overflow 64 bits".into(),
            _ => return Ok(()),
        };
        Err(Error::invalid_input(why))
    }

    /// Checks that no byte is in two of them, as it must not be in a transfer's target. They have
    /// passed [`check_within`](Self::check_within).
    pub(crate) fn check_disjoint(&self, place: &str) -> Result<()> {
        if self.is_ascending() || self.has_distinct_pages() {
            return Ok(());
        }
        let mut order: Vec<u32> = (0..self.count() as u32).collect();
        order.retain(|&index| self.get(index as usize).1 > 0);
        order.sort_unstable_by_key(|&index| (self.get(index as usize).0, index));
        for pair in order.windows(2) {
            let (offset, len) = self.get(pair[0] as usize);
            if offset + len > self.get(pair[1] as usize).0 {
                let first = self.describe(pair[0] as usize);
                let second = self.describe(pair[1] as usize);
                let message = format!("{first} and {second} overlap in {place}");
                return Err(Error::invalid_input(message).with_help("write each byte only once"));
            }
        }
        Ok(())
    }

    fn is_ascending(&self) -> bool {
        let mut end = 0;
        self.iter().all(|(offset, len)| std::mem::replace(&mut end, offset + len) <= offset)
    }

    /// A quick proof for pages, by a bitmap. It gives up where that would be larger than the list.
    fn has_distinct_pages(&self) -> bool {
        let Kind::Pages { indices, .. } = &self.0 else { return false };
        let words = indices.iter().max().map_or(0, |highest| highest / 64 + 1);
        if words > indices.len() as u64 {
            return false;
        }
        let mut seen = vec![0u64; words as usize];
        indices.iter().all(|&index| {
            let word = &mut seen[(index / 64) as usize];
            let bit = 1 << (index % 64);
            let is_new = *word & bit == 0;
            *word |= bit;
            is_new
        })
    }

    fn describe(&self, index: usize) -> String {
        let (offset, len) = self.get(index);
        match &self.0 {
            Kind::One(range, _) => format!("the range {range:?}"),
            Kind::Pages { indices, .. } => {
                format!("page {} (entry {index}, of {len} bytes)", indices[index])
            }
            Kind::List { .. } => format!("range {index} ({len} bytes at {offset})"),
        }
    }
}

impl From<Range<u64>> for Ranges {
    fn from(range: Range<u64>) -> Self {
        Self(Kind::One(range, 0))
    }
}

impl From<&Self> for Ranges {
    fn from(ranges: &Self) -> Self {
        ranges.clone()
    }
}

impl fmt::Debug for Ranges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ranges")
            .field("count", &self.count())
            .field("bytes", &self.bytes())
            .finish()
    }
}
