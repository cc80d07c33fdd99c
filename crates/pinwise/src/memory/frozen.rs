//! Read-only, shared memory.
//!
//! A frozen slot has any number of references and no writer, which is what makes its slices sound.
//! Nothing here calls a device.

use std::{
    fmt,
    ops::{Deref, RangeBounds},
    slice,
    sync::LazyLock,
};

use super::{Buffer, Part, parts::Span, slot::SlotRef, within};
use crate::{Domain, Error, Refused, Result};

/// Memory that anyone may read and nobody may change. Clones and slices share it.
///
/// It is posted by reference, any number of times at once and on any number of workers. Each
/// request keeps it alive until the device is done.
// Invariant: nothing writes the slot while any reference to it exists.
#[derive(Clone)]
pub struct Frozen {
    slot: SlotRef,
    offset: usize,
    len: usize,
}

impl Frozen {
    #[inline]
    pub(super) fn new(slot: SlotRef) -> Self {
        Self { offset: 0, len: slot.len(), slot }
    }

    #[inline]
    pub(super) fn span(&self) -> Span<'_> {
        Span { slot: &self.slot, offset: self.offset, len: self.len }
    }

    /// A range of it, sharing its memory.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = within(range, self.len)?;
        Ok(Self { slot: self.slot.clone(), offset: self.offset + range.start, len: range.len() })
    }

    /// A range of it to post, borrowed, which is cheaper than a [`slice`](Self::slice).
    #[inline]
    pub fn part(&self, range: impl RangeBounds<usize>) -> Result<Part<'_, Self>> {
        Part::new(self.span(), range)
    }

    /// Whether it can be posted on `domain`'s connections: an MR of that PD covers it, or it is
    /// empty.
    #[inline]
    pub fn is_registered(&self, domain: &Domain) -> bool {
        self.len == 0 || self.slot.key(domain.id()).is_some()
    }

    /// The whole buffer that was frozen, if no clone, slice or request still refers to it. Memory
    /// that was handed over read-only never thaws.
    #[inline]
    pub fn thaw(self) -> Result<Buffer, Refused<Self>> {
        // Made once, so that trying allocates nothing.
        static SHARED: LazyLock<Error> = LazyLock::new(|| {
            let message = "cannot thaw: a clone, slice or posted request still refers to the \
                           memory, or it never was a buffer";
            Error::invalid_input(message)
        });
        // SAFETY: a frozen slot is never exposed.
        unsafe { Buffer::from_slot(self.slot) }
            .map_err(|slot| Refused::new(SHARED.clone(), Self { slot, ..self }))
    }
}

impl From<Buffer> for Frozen {
    fn from(buffer: Buffer) -> Self {
        buffer.freeze()
    }
}

/// With no copy, and with no MR.
impl From<Vec<u8>> for Frozen {
    fn from(bytes: Vec<u8>) -> Self {
        Buffer::from(bytes).freeze()
    }
}

/// With no copy. The `Bytes` and its clones count as one reference to the memory.
impl From<Frozen> for bytes::Bytes {
    fn from(frozen: Frozen) -> Self {
        Self::from_owner(frozen)
    }
}

impl Deref for Frozen {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies in the slot, which is initialised and which nothing writes.
        unsafe { slice::from_raw_parts(self.slot.start.as_ptr().add(self.offset), self.len) }
    }
}

impl AsRef<[u8]> for Frozen {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Frozen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frozen").field("len", &self.len).finish()
    }
}
