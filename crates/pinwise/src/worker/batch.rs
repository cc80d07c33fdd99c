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

/// How much of each list is in use. These are bytes, so that staging multiplies nothing, and one
/// word, so that one store empties the batch.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub(super) struct Used {
    requests: u16,
    segments: u16,
    copies: u32,
}

/// Requests of one connection that its `InFlight` holds and the device has not seen yet.
// Invariant: the requests and segments that `used` counts are initialised.
pub(super) struct Batch {
    /// The QP of the connection that is [posted to](super::table::Conns::posting).
    pub(super) qp: QpId,
    /// The number of the last staged request that has a buffer and did not ask for a signal.
    pub(super) stranded: Option<u32>,
    used: Used,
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
            stranded: None,
            used: Used::default(),
            // SAFETY: all of its bytes may be uninitialised.
            lists: unsafe { Box::new_uninit().assume_init() },
            copies: Vec::new(),
        }
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.used.requests == 0
    }

    /// Whether one more request fits, if it has at most one SGE and these `borrowed` bytes.
    #[inline(always)]
    pub(super) fn has_room(&self, borrowed: usize) -> bool {
        usize::from(self.used.requests) < BATCH_REQUESTS * REQUEST
            && (borrowed == 0 || borrowed <= self.copies.len() - self.used.copies as usize)
    }

    /// Whether one more request of any shape fits.
    #[inline]
    pub(super) fn has_room_for_list(&self, shape: Shape) -> bool {
        self.has_room(shape.borrowed)
            && usize::from(self.used.segments) / SEGMENT + shape.segments <= LIST_SEGMENTS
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
        let offset = self.used.segments;
        self.used.segments = offset + SEGMENT as u16;
        let first = self.lists.segments.as_mut_ptr().cast::<Segment>();
        // SAFETY: the caller's promise.
        unsafe { first.byte_add(offset.into()).write(segment) };
    }

    /// Stages an SGE for `len` bytes of the next request, which is inline. Borrowed ones are copied.
    ///
    /// # Safety
    ///
    /// The batch had room for that request with those bytes.
    #[inline(always)]
    pub(super) unsafe fn push_inline(&mut self, bytes: InlineBytes<'_>, len: usize) {
        let start = match bytes {
            InlineBytes::Held(start) => start,
            // SAFETY: the caller's promise. No reference to the room is made, so the pointers to
            // earlier copies stay valid.
            InlineBytes::Borrowed(bytes) => unsafe {
                let offset = self.used.copies;
                self.used.copies = offset + bytes.len() as u32;
                let start = self.copies.as_mut_ptr().add(offset as usize).cast::<u8>();
                start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                start
            },
        };
        let address = start.expose_provenance() as u64;
        // SAFETY: the caller's promise.
        unsafe { self.push_segment(Segment { address, len: len as u32, key: 0 }) };
    }

    /// Stages a request, whose SGEs have just been staged.
    ///
    /// # Safety
    ///
    /// The batch had room for it.
    #[inline(always)]
    pub(super) unsafe fn push(&mut self, request: SendRequest) {
        let offset = self.used.requests;
        self.used.requests = offset + REQUEST as u16;
        let first = self.lists.requests.as_mut_ptr().cast::<SendRequest>();
        // SAFETY: the caller's promise.
        unsafe { first.byte_add(offset.into()).write(request) };
    }

    /// Where the next request begins.
    #[inline]
    pub(super) fn mark(&self) -> Used {
        self.used
    }

    /// Forgets the SGEs that were staged since `mark`.
    #[inline]
    pub(super) fn forget_segments(&mut self, mark: Used) {
        self.used.segments = self.used.segments.min(mark.segments);
    }

    /// Signals the last request.
    pub(super) fn signal_last(&mut self) {
        let last = &mut self.lists.requests[usize::from(self.used.requests) / REQUEST - 1];
        // SAFETY: `used` counts it.
        unsafe { last.assume_init_mut() }.flags |= SendFlags::SIGNALLED;
    }

    /// Empties it, and returns what it held.
    #[inline(always)]
    pub(super) fn take(&mut self) -> (&[SendRequest], &[Segment]) {
        let used = std::mem::take(&mut self.used);
        // SAFETY: `used` counted these, so they are in bounds and initialised.
        unsafe {
            let requests =
                self.lists.requests.get_unchecked(..usize::from(used.requests) / REQUEST);
            let segments =
                self.lists.segments.get_unchecked(..usize::from(used.segments) / SEGMENT);
            (requests.assume_init_ref(), segments.assume_init_ref())
        }
    }
}
