//! Which of a slot's bytes its holder may see.
//!
//! Memory is recycled without being cleared, so a slot may hold what an earlier holder or peer
//! left. Every slice, post, key and loan covers at most the slot's length, and this module alone
//! sets that length: it grows only over bytes that are the holder's own, or that have just been
//! overwritten.
//!
//! Each `unsafe` function here takes the `start` of the slot that the [`Contents`] describes.

use std::{
    ptr::NonNull,
    slice,
    sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed},
};

// Invariant: `len <= clean <= capacity`, except between `post_receive` and `end_receive`.
pub(super) struct Contents {
    /// The bytes in use. During a receive it is instead the slot's offset in the message.
    len: usize,
    /// The bytes before this are zeros or the present holder's. The rest may be anyone's.
    clean: usize,
}

impl Contents {
    /// Of a slot whose bytes are all in use: they are zeros, or its holder has handed them over.
    pub(super) fn full(capacity: usize) -> Self {
        Self { len: capacity, clean: capacity }
    }

    /// Of an empty slot whose first `zeros` bytes are known to be zero, or its holder's own.
    #[inline]
    pub(super) fn empty(zeros: usize) -> Self {
        Self { len: 0, clean: zeros }
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Sets the length, and zeroes whatever that would uncover of an earlier holder's.
    ///
    /// # Safety
    ///
    /// `len` is within the capacity, and the bytes are the caller's alone.
    #[inline]
    pub(super) unsafe fn resize(&mut self, start: NonNull<u8>, len: usize) {
        if self.clean < len {
            // SAFETY: the caller's promise.
            unsafe { start.add(self.clean).write_bytes(0, len - self.clean) };
            self.clean = len;
        }
        self.len = len;
    }

    /// Shortens it to at most `len`, and gives up the bytes beyond.
    #[inline]
    pub(super) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
        self.disown_slack();
    }

    /// Appends `bytes`.
    ///
    /// # Safety
    ///
    /// They fit the capacity, and the slot's bytes are the caller's alone.
    #[inline]
    pub(super) unsafe fn append(&mut self, start: NonNull<u8>, bytes: &[u8]) {
        // SAFETY: the caller's promise, which also rules out that `bytes` borrows from the slot.
        unsafe {
            start.add(self.len).copy_from_nonoverlapping(NonNull::from(bytes).cast(), bytes.len())
        };
        // SAFETY: they have just been written.
        unsafe { self.advance(bytes.len()) };
    }

    /// Lengthens it over `count` bytes that the holder has written.
    ///
    /// # Safety
    ///
    /// They fit the capacity, and the holder has written every one.
    #[inline]
    pub(super) unsafe fn advance(&mut self, count: usize) {
        self.len += count;
        self.clean = self.clean.max(self.len);
    }

    /// Notes that a device may fill the slot with a message's bytes from `offset` on. Until
    /// [`end_receive`](Self::end_receive) the length means nothing, and nobody may look at the
    /// bytes.
    #[inline(always)]
    pub(super) fn post_receive(&mut self, offset: usize) {
        self.len = offset;
    }

    /// How many of the first `bytes` of a posted receive's message lie in this slot.
    #[inline(always)]
    pub(super) fn share_of(&self, bytes: usize, capacity: usize) -> usize {
        bytes.saturating_sub(self.len).min(capacity)
    }

    /// Takes its share of the `received` bytes as its length. What lies beyond may be an earlier
    /// message, or part of one that failed.
    #[inline(always)]
    pub(super) fn end_receive(&mut self, received: usize, capacity: usize) {
        self.len = self.share_of(received, capacity);
        self.clean = self.len;
    }

    /// As [`end_receive`](Self::end_receive), if the whole message lies in this slot. Says whether it
    /// does.
    #[inline(always)]
    pub(super) fn try_end_receive(&mut self, received: usize, capacity: usize) -> bool {
        let has_all = self.len == 0 && received <= capacity;
        if has_all {
            *self = Self::full(received);
        }
        has_all
    }

    /// Whether all that the holder has put at or after `offset` is zeros.
    ///
    /// # Safety
    ///
    /// Nothing writes the holder's bytes meanwhile.
    pub(super) unsafe fn is_blank_from(&self, start: NonNull<u8>, offset: usize) -> bool {
        // SAFETY: these bytes lie in the slot, and the caller rules out writes.
        let own = unsafe { slice::from_raw_parts(start.as_ptr(), self.clean) };
        // Within a block nothing branches, so that the loop is vectorised.
        own[offset..].chunks(512).all(|block| block.iter().fold(0, |any, byte| any | byte) == 0)
    }

    /// Zeroes all that is not the holder's, ahead of a key that opens the whole capacity. Other
    /// threads, and a peer that still has such a key, may be at those bytes too.
    ///
    /// # Safety
    ///
    /// The slot is writable, and has this `capacity`.
    pub(super) unsafe fn scrub(&self, start: NonNull<u8>, capacity: usize) {
        let mut offset = self.clean;
        while offset < capacity {
            // SAFETY: the offset lies in the slot, and no reference covers bytes beyond `clean`. A
            // word is stored only where it is aligned and fits.
            unsafe {
                let at = start.as_ptr().add(offset);
                if at.addr().is_multiple_of(8) && capacity - offset >= 8 {
                    AtomicU64::from_ptr(at.cast()).store(0, Relaxed);
                    offset += 8;
                } else {
                    AtomicU8::from_ptr(at).store(0, Relaxed);
                    offset += 1;
                }
            }
        }
    }

    /// Makes an empty slot `len` zeros, under a key that opens its whole capacity.
    ///
    /// # Safety
    ///
    /// As for [`scrub`](Self::scrub), and `len` is within the capacity.
    pub(super) unsafe fn open(&mut self, start: NonNull<u8>, len: usize, capacity: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.scrub(start, capacity) };
        self.len = len;
        self.disown_slack();
    }

    /// Gives up the bytes beyond the length, as when a peer may write them. Growing then uncovers
    /// zeros.
    #[inline]
    pub(super) fn disown_slack(&mut self) {
        self.clean = self.len;
    }
}
