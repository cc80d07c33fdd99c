//! A buffer that several requests fill.
//!
//! It wraps a buffer's slot so that work requests can share it, and shows no byte until they have
//! all ended.

use std::{fmt, ops::RangeBounds};

use super::{Buffer, Part, parts::Span, slot::SlotRef};
use crate::{Error, Refused, Result};

/// A [`Buffer`] whose bytes in use are being filled, a [part](Self::part) at a time, by reads or
/// receives. It needs no registration beyond the buffer's, and peers cannot reach it.
///
/// Nobody sees its bytes until it is a buffer again, once all of those requests have ended.
// Invariant: no slice of the slot exists, and no peer has a key to it.
pub struct Assembly(SlotRef);

impl Assembly {
    pub(super) fn new(slot: SlotRef) -> Self {
        Self(slot)
    }

    /// A range of it for a request to fill.
    #[inline]
    pub fn part(&self, range: impl RangeBounds<usize>) -> Result<Part<'_, Self>> {
        Part::new(Span { slot: &self.0, offset: 0, len: self.0.len() }, range)
    }

    /// The buffer, if no request still refers to it.
    pub fn finish(self) -> Result<Buffer, Refused<Self>> {
        // SAFETY: it came from a buffer, and has no way to be exposed or lent.
        unsafe { Buffer::from_slot(self.0) }.map_err(|slot| {
            let message = "cannot finish the assembly: a posted request still refers to it";
            Refused::new(Error::invalid_input(message), Self(slot))
        })
    }
}

impl fmt::Debug for Assembly {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Assembly").field("len", &self.0.len()).finish()
    }
}
