//! The work requests that are staged for one connection, to go to the device as one list.
//!
//! This is the hot path, and part of the memory core. Its room is fixed, so staging a request is a
//! few stores.

use std::mem::MaybeUninit;

use pinwise_verbs::{QpId, Segment, SendFlags, SendRequest};

use crate::memory::segments::{InlineBytes, Shape};

/// The requests that are staged before the device gets them unasked.
const BATCH_REQUESTS: usize = 256;
/// A scatter or gather list is staged only if it ends within this many SGEs.
pub(super) const LIST_SEGMENTS: usize = 256;
/// So there is always room for one more SGE for each further request.
const BATCH_SEGMENTS: usize = LIST_SEGMENTS + BATCH_REQUESTS;
/// Room for staged requests' borrowed bytes, made on first use.
const BATCH_BYTES: usize = 16 << 10;

const REQUEST: usize = size_of::<SendRequest>();
const SEGMENT: usize = size_of::<Segment>();
const _: () = assert!(size_of::<Lists>() <= u16::MAX as usize);

/// Only the part that has been used is resident.
struct Lists {
    requests: [MaybeUninit<SendRequest>; BATCH_REQUESTS],
    segments: [MaybeUninit<Segment>; BATCH_SEGMENTS],
}

/// How much of each list is in use: the bytes of requests in the high half, and those of SGEs in the
/// low. So staging multiplies nothing, and the usual request adds to both in one step.
#[derive(Clone, Copy, Default)]
pub(super) struct Used(u32);

impl Used {
    const ONE_REQUEST: u32 = (REQUEST as u32) << 16;
    const ONE_SEGMENT: u32 = SEGMENT as u32;

    #[inline(always)]
    fn request_bytes(self) -> usize {
        (self.0 >> 16) as usize
    }

    #[inline(always)]
    fn segment_bytes(self) -> usize {
        usize::from(self.0 as u16)
    }
}

/// Requests of one connection that its `InFlight` holds and the device has not seen yet.
// Invariant: the requests and segments that `used` counts are initialised.
// Its fields stay in order, so that one store empties it.
#[repr(C)]
pub(super) struct Batch {
    used: Used,
    /// The bytes of `copies` that are in use.
    copied: u32,
    /// The QP of the connection that is [posted to](super::table::Conns::posting).
    pub(super) qp: QpId,
    /// The number of the last staged request that has a buffer and did not ask for a signal.
    stranded: u32,
    /// `u32::MAX` while there is such a request, and otherwise 0. So one comparison with `used` finds
    /// a batch that is neither empty nor has one.
    ready_above: u32,
    lists: Box<Lists>,
    /// Borrowed bytes of inline requests. Segments point into it, so it is replaced only while none
    /// is staged.
    copies: Vec<MaybeUninit<u8>>,
}

impl Batch {
    /// What it takes from the heap, at most.
    pub(super) const BYTES: usize = size_of::<Lists>() + BATCH_BYTES;

    pub(super) fn new() -> Self {
        Self {
            qp: QpId(0),
            stranded: 0,
            ready_above: 0,
            used: Used::default(),
            copied: 0,
            // SAFETY: all of its bytes may be uninitialised.
            lists: unsafe { Box::new_uninit().assume_init() },
            copies: Vec::new(),
        }
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.used.0 == 0
    }

    /// Whether it has requests, and none is [stranded](Self::strand).
    #[inline(always)]
    pub(super) fn is_ready(&self) -> bool {
        self.used.0 > self.ready_above
    }

    /// Notes that request `number` has a buffer, and did not ask for a signal.
    #[inline(always)]
    pub(super) fn strand(&mut self, number: u32) {
        self.stranded = number;
        self.ready_above = u32::MAX;
    }

    /// The number of the last such request, which is then forgotten.
    pub(super) fn take_stranded(&mut self) -> Option<u32> {
        (std::mem::take(&mut self.ready_above) != 0).then_some(self.stranded)
    }

    /// Whether one more request fits, if it has at most one SGE.
    #[inline(always)]
    pub(super) fn has_room(&self) -> bool {
        self.used.0 < BATCH_REQUESTS as u32 * Used::ONE_REQUEST
    }

    /// Whether so many more borrowed bytes fit.
    #[inline(always)]
    pub(super) fn has_room_to_copy(&self, len: usize) -> bool {
        len <= self.copies.len() - self.copied as usize
    }

    /// Whether one more request of any shape fits.
    #[inline]
    pub(super) fn has_room_for_list(&self, shape: Shape) -> bool {
        self.has_room()
            && self.has_room_to_copy(shape.borrowed)
            && self.used.segment_bytes() / SEGMENT + shape.segments <= LIST_SEGMENTS
    }

    /// Gives an empty batch room for the borrowed bytes of any request that can go inline.
    pub(super) fn reserve_copies(&mut self, inline: usize) {
        assert!(self.is_empty(), "staged segments point into the room");
        let len = BATCH_BYTES.max(inline);
        if self.copies.len() < len {
            self.copies = Box::new_uninit_slice(len).into_vec();
        }
    }

    /// Stages an SGE of the next request.
    ///
    /// # Safety
    ///
    /// The batch had room for that request with this SGE.
    #[inline(always)]
    pub(super) unsafe fn push_segment(&mut self, segment: Segment) {
        let first = self.lists.segments.as_mut_ptr().cast::<Segment>();
        let offset = self.used.segment_bytes();
        self.used.0 += Used::ONE_SEGMENT;
        // SAFETY: the caller's promise.
        unsafe { first.byte_add(offset).write(segment) };
    }

    /// The SGE for `len` bytes of the next request, which is inline. Borrowed ones are copied.
    ///
    /// # Safety
    ///
    /// The batch has room for those.
    #[inline(always)]
    pub(super) unsafe fn inline(&mut self, bytes: InlineBytes<'_>, len: usize) -> Segment {
        let start = match bytes {
            InlineBytes::Held(start) => start,
            // SAFETY: the caller's promise. No reference to the room is made, so the pointers to
            // earlier copies stay valid.
            InlineBytes::Borrowed(bytes) => unsafe {
                let offset = self.copied;
                let start = self.copies.as_mut_ptr().add(offset as usize).cast::<u8>();
                self.copied = offset + bytes.len() as u32;
                start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                start
            },
        };
        Segment { address: start.expose_provenance() as u64, len: len as u32, key: 0 }
    }

    /// Stages a request, with its `last` SGE unless all have been staged.
    ///
    /// # Safety
    ///
    /// The batch had room for it.
    #[inline(always)]
    pub(super) unsafe fn push(&mut self, request: SendRequest, last: Option<Segment>) {
        let used = self.used;
        let Lists { requests, segments } = &mut *self.lists;
        self.used.0 = used.0 + Used::ONE_REQUEST + last.map_or(0, |_| Used::ONE_SEGMENT);
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(segment) = last {
                segments
                    .as_mut_ptr()
                    .byte_add(used.segment_bytes())
                    .cast::<Segment>()
                    .write(segment);
            }
            requests
                .as_mut_ptr()
                .byte_add(used.request_bytes())
                .cast::<SendRequest>()
                .write(request);
        }
    }

    /// Where the next request begins.
    #[inline]
    pub(super) fn mark(&self) -> Used {
        self.used
    }

    /// Forgets the SGEs that were staged since `mark`.
    ///
    /// # Safety
    ///
    /// Nothing else has been staged since, and it has not been emptied.
    #[inline]
    pub(super) unsafe fn forget_segments(&mut self, mark: Used) {
        self.used = mark;
    }

    /// Signals the last request.
    pub(super) fn signal_last(&mut self) {
        let last = &mut self.lists.requests[self.used.request_bytes() / REQUEST - 1];
        // SAFETY: `used` counts it.
        unsafe { last.assume_init_mut() }.flags |= SendFlags::SIGNALLED;
    }

    /// Empties it, and returns what it held.
    #[inline(always)]
    pub(super) fn take(&mut self) -> (&[SendRequest], &[Segment]) {
        let used = std::mem::take(&mut self.used);
        self.copied = 0;
        // SAFETY: `used` counted these, so they are in bounds and initialised.
        unsafe {
            let requests = self.lists.requests.get_unchecked(..used.request_bytes() / REQUEST);
            let segments = self.lists.segments.get_unchecked(..used.segment_bytes() / SEGMENT);
            (requests.assume_init_ref(), segments.assume_init_ref())
        }
    }
}
