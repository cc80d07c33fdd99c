//! Inline data for a card that has none: the bytes are copied to a ring of registered memory.
//!
//! The ring has a slot for each request that its send queue can hold. Requests complete in order,
//! so a slot's former request has completed by the time that the ring comes round.

use std::{io, ptr};

use pinwise_verbs::Segment;

use crate::{
    memory::SharedPd,
    sys::{Owned, verbs::*},
};

/// The most bytes in one request. It covers what perftest's latency tests ask for.
pub(crate) const MOST_COPIED_BYTES: u32 = 256;

const BLOCK_BYTES: usize = 4096;

/// Aligned, so that where pages are of this size, pinning the ring pins nothing else.
#[derive(Clone)]
#[repr(align(4096))]
struct Block(#[expect(dead_code, reason = "it is reached by pointer")] [u8; BLOCK_BYTES]);

pub(super) struct InlineCopies {
    /// Dropped before the memory. The card only reads it.
    _mr: Owned<Mr>,
    memory: Vec<Block>,
    key: u32,
    slot_bytes: usize,
    slots: usize,
    next: usize,
    /// The one segment of each request that was copied since [`begin`](Self::begin). A list of
    /// work requests points into it, so it has room for them all from the start.
    segments: Vec<Segment>,
}

impl InlineCopies {
    /// For a send queue of `slots` requests in `domain`, which must outlive it.
    pub(super) fn new(domain: &SharedPd, slots: u32, slot_bytes: u32) -> io::Result<Self> {
        let verbs = domain.context.verbs;
        let slots = slots as usize;
        let slot_bytes = slot_bytes as usize;
        let len = slots * slot_bytes;
        let mut memory = vec![Block([0; BLOCK_BYTES]); len.div_ceil(BLOCK_BYTES)];
        let start = memory.as_mut_ptr().cast();
        // SAFETY: the domain is live, and the memory stays in place for longer than the MR.
        let (mr, key) = unsafe {
            let register = || (verbs.ibv_reg_mr)(domain.pd.raw(), start, len, 0);
            let mr = Owned::create(register, verbs.ibv_dereg_mr)?;
            let key = (*mr.raw()).lkey;
            (mr, key)
        };
        Ok(Self { _mr: mr, memory, key, slot_bytes, slots, next: 0, segments: Vec::new() })
    }

    /// Makes room for a list of that many `requests`.
    pub(super) fn begin(&mut self, requests: usize) {
        self.segments.clear();
        self.segments.reserve(requests);
    }

    /// Turns an inline request into one that names a copy of its bytes.
    ///
    /// # Safety
    ///
    /// Its segments are pointers to readable bytes, its queue has a free slot for it, and it is one
    /// of the requests that `begin` was told of.
    pub(super) unsafe fn copy(&mut self, wr: &mut SendWr) {
        let slot = self.memory.as_mut_ptr().cast::<u8>().wrapping_add(self.next * self.slot_bytes);
        self.next = (self.next + 1) % self.slots;
        let mut len = 0;
        for index in 0..wr.num_sge as usize {
            // SAFETY: the caller's promise. The piece is checked to fit the slot, which is free.
            unsafe {
                let piece = *wr.sg_list.add(index);
                let piece_len = piece.len as usize;
                assert!(piece_len <= self.slot_bytes - len, "a request fits the inline size");
                let source = ptr::with_exposed_provenance(piece.address as usize);
                ptr::copy_nonoverlapping(source, slot.add(len), piece_len);
                len += piece_len;
            }
        }
        let address = slot.expose_provenance() as u64;
        self.segments.push(Segment { address, len: len as u32, key: self.key });
        wr.sg_list = self.segments.as_ptr().wrapping_add(self.segments.len() - 1);
        wr.num_sge = 1;
    }
}
