//! From what the user posts to the segments that a device takes.

use pinwise_verbs::Segment;

use super::{
    parts::{Kind, Memory, Piece},
    slot::{Reach, Slot},
};
use crate::device::DomainId;

/// How much of a [`Buffer`](super::Buffer) a request covers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Extent {
    InUse,
    Capacity,
}

impl Extent {
    #[inline(always)]
    pub(super) fn of(self, slot: &Slot) -> usize {
        match self {
            Self::InUse => slot.len(),
            Self::Capacity => slot.capacity,
        }
    }
}

/// A list in sum, to check before anything is taken.
#[derive(Clone, Copy, Default)]
pub(crate) struct Shape {
    /// Saturating.
    pub(crate) len: usize,
    /// Pieces that are not empty.
    pub(crate) segments: usize,
    /// Bytes that must be copied before the post returns.
    pub(crate) borrowed: usize,
    pub(crate) read_only: bool,
    pub(crate) never_inline: bool,
}

impl Shape {
    #[inline(always)]
    pub(crate) fn of(list: &impl Memory, extent: Extent) -> Self {
        let mut shape = Self::default();
        list.visit(&mut |Piece(kind)| {
            let len = match kind {
                Kind::Owned(slot) => extent.of(slot),
                Kind::Shared(span) => {
                    shape.read_only |= span.slot.reach == Reach::ReadOnly;
                    shape.never_inline |= span.slot.never_inline;
                    span.len
                }
                Kind::Borrowed(bytes) => {
                    shape.borrowed = shape.borrowed.saturating_add(bytes.len());
                    bytes.len()
                }
            };
            shape.len = shape.len.saturating_add(len);
            shape.segments += usize::from(len != 0);
        });
        shape
    }
}

/// Appends a list's segments by their keys in `domain`. If a piece has no key there, it appends
/// nothing and returns false; for a receive, a key at a chosen address is none. The list's length
/// fits a `u32`.
#[inline(always)]
#[must_use]
pub(crate) fn by_key(
    list: &impl Memory,
    extent: Extent,
    domain: DomainId,
    out: &mut Vec<Segment>,
) -> bool {
    let before = out.len();
    let mut keyed = true;
    list.visit(&mut |Piece(kind)| {
        let (slot, offset, len) = match kind {
            Kind::Owned(slot) => (slot, 0, extent.of(slot)),
            Kind::Shared(span) => (&**span.slot, span.offset, span.len),
            Kind::Borrowed(bytes) => return keyed &= bytes.is_empty(),
        };
        if len != 0 {
            match slot.key(domain).filter(|key| extent == Extent::InUse || !key.renamed) {
                Some(key) => {
                    let address = key.address.wrapping_add(offset as u64);
                    out.push(Segment { address, len: len as u32, key: key.key });
                }
                None => keyed = false,
            }
        }
    });
    if !keyed {
        out.truncate(before);
    }
    keyed
}

/// Appends the segments of an inline request, which are plain pointers. Borrowed bytes are copied
/// to `copies`, which must have the room: segments point into it, so it may not move.
#[inline(always)]
pub(crate) fn by_pointer(list: &impl Memory, copies: &mut Vec<u8>, out: &mut Vec<Segment>) {
    list.visit(&mut |Piece(kind)| {
        let (start, len) = match kind {
            Kind::Owned(slot) => (slot.start.as_ptr().cast_const(), slot.len()),
            Kind::Shared(span) => {
                (span.slot.start.as_ptr().cast_const().wrapping_add(span.offset), span.len)
            }
            Kind::Borrowed(bytes) => {
                let at = copies.len();
                assert!(bytes.len() <= copies.capacity() - at, "room is made before staging");
                copies.extend_from_slice(bytes);
                (copies.as_ptr().wrapping_add(at), bytes.len())
            }
        };
        if len != 0 {
            out.push(Segment {
                address: start.expose_provenance() as u64,
                len: len as u32,
                key: 0,
            });
        }
    });
}
