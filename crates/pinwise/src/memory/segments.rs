//! From what the user posts to the scatter or gather entries (SGEs) that a device takes.
//!
//! These functions read slots, and take ownership of nothing.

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

/// Where the bytes of a piece of an inline request are.
pub(crate) enum InlineBytes<'a> {
    /// They stay there until the request is retired.
    Held(*const u8),
    Borrowed(&'a [u8]),
}

impl<'a> Piece<'a> {
    #[inline(always)]
    pub(crate) fn len(self, extent: Extent) -> usize {
        match self.0 {
            Kind::Owned(slot) => extent.of(slot),
            Kind::Shared(span) => span.len,
            Kind::Borrowed(bytes) => bytes.len(),
        }
    }

    #[inline(always)]
    pub(crate) fn is_read_only(self) -> bool {
        matches!(self.0, Kind::Shared(span) if span.slot.access_kind == AccessKind::ReadOnly)
    }

    /// Its bytes, unless the processor must not copy them.
    #[inline(always)]
    pub(crate) fn inline_bytes(self) -> Option<InlineBytes<'a>> {
        match self.0 {
            Kind::Owned(slot) => Some(InlineBytes::Held(slot.start.as_ptr())),
            Kind::Shared(span) if span.slot.never_inline => None,
            Kind::Shared(span) => {
                Some(InlineBytes::Held(span.slot.start.as_ptr().wrapping_add(span.offset)))
            }
            Kind::Borrowed(bytes) => Some(InlineBytes::Borrowed(bytes)),
        }
    }

    /// Its SGE, if its usual lkey serves: that is of `domain`, and of no MR with on-demand paging.
    /// Its length fits a `u32`.
    #[inline(always)]
    pub(crate) fn by_usual_key(self, extent: Extent, domain: DomainId) -> Option<Segment> {
        let (slot, offset) = match self.0 {
            Kind::Owned(slot) => (slot, 0),
            Kind::Shared(span) => (&**span.slot, span.offset),
            Kind::Borrowed(_) => return None,
        };
        let usual = &slot.usual_key;
        if usual.domain != Some(domain) || extent == Extent::Capacity && !usual.takes_receives {
            return None;
        }
        let address = usual.address.wrapping_add(offset as u64);
        Some(Segment { address, len: self.len(extent) as u32, key: usual.key })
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
        list.visit(|Piece(kind)| {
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

/// Gives `each` of a list's SGEs, with their lkeys in `domain`. The list's length fits a `u32`.
///
/// If a piece has no lkey there, it is left out and the result is false. For a receive, an MR at a
/// chosen address or on a GPU may not count: mlx5's driver would take its address for a pointer.
#[inline(always)]
#[must_use]
pub(crate) fn by_key(
    list: &impl Memory,
    extent: Extent,
    domain: DomainId,
    mut each: impl FnMut(Segment),
) -> bool {
    let mut keyed = true;
    list.visit(|Piece(kind)| {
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
                    each(Segment { address, len: len as u32, key: key.key });
                }
                None => keyed = false,
            }
        }
    });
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
    list.visit(|Piece(kind)| match kind {
        Kind::Owned(slot) => found |= slot_is_paged(slot, domain),
        Kind::Shared(span) => found |= slot_is_paged(span.slot, domain),
        Kind::Borrowed(_) => {}
    });
    found
}

/// Gives `each` of an inline request's pieces that is not empty, with its length.
#[inline(always)]
pub(crate) fn by_pointer(list: &impl Memory, mut each: impl FnMut(InlineBytes<'_>, usize)) {
    list.visit(|piece| {
        let len = piece.len(Extent::InUse);
        if len != 0 {
            each(piece.inline_bytes().expect("its shape says that it can go inline"), len);
        }
    });
}
