//! From what the user posts to the scatter or gather entries (SGEs) that a device takes.
//!
//! These functions are inlined into every post. They read slots, append to the worker's lists, and
//! take ownership of nothing.

use pinwise_verbs::Segment;

use super::{
    parts::{Kind, Memory, Piece},
    slot::{AccessKind, Slot},
};
use crate::device::DomainId;

/// How much of a [`Buffer`](super::Buffer) a request covers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Extent {
    /// Its length, for a request of the send queue.
    InUse,
    /// All of it, for a receive.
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
                    shape.read_only |= span.slot.access_kind == AccessKind::ReadOnly;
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

/// Appends a list's SGEs, with their lkeys in `domain`. The list's length fits a `u32`.
///
/// If a piece has no lkey there, it appends nothing and returns false. For a receive, an MR at a
/// chosen address or on a GPU may not count: mlx5's driver would take its address for a pointer.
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
            Kind::Borrowed(bytes) => {
                // Borrowed bytes lie in no MR, so they can only go inline.
                keyed &= bytes.is_empty();
                return;
            }
        };
        if len != 0 {
            match slot.key(domain).filter(|key| extent == Extent::InUse || key.takes_receives) {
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

/// Whether the lkey of any piece in `domain` is of an MR with on-demand paging.
#[inline(always)]
pub(crate) fn is_paged(list: &impl Memory, domain: DomainId) -> bool {
    #[cold]
    fn slot_is_paged(slot: &Slot, domain: DomainId) -> bool {
        slot.registrations()
            .find(|it| it.domain() == domain)
            .is_some_and(|it| it.options().on_demand)
    }
    let mut found = false;
    list.visit(&mut |Piece(kind)| match kind {
        Kind::Owned(slot) => found |= slot_is_paged(slot, domain),
        Kind::Shared(span) => found |= slot_is_paged(span.slot, domain),
        Kind::Borrowed(_) => {}
    });
    found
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
