//! Where a payload goes, and the copy that puts it in the host's memory.

use std::{
    marker::PhantomData,
    ops::Deref,
    ptr,
    sync::atomic::{Ordering, fence},
};

use libc::iovec;
use pinwise_base::{racy, racy::BusError};

use crate::device::MAX_SEGMENTS;

/// The ranges that one payload is scattered to, and room for one more of our own.
pub(crate) struct Targets {
    ranges: [iovec; MAX_SEGMENTS + 1],
    count: usize,
}

impl Default for Targets {
    #[inline(always)]
    fn default() -> Self {
        Self { ranges: [iovec { iov_base: ptr::null_mut(), iov_len: 0 }; _], count: 0 }
    }
}

impl Targets {
    #[inline(always)]
    pub(crate) fn push(&mut self, at: *mut u8, len: usize) {
        self.ranges[self.count] = iovec { iov_base: at.cast(), iov_len: len };
        self.count += 1;
    }
}

impl Deref for Targets {
    type Target = [iovec];

    #[inline(always)]
    fn deref(&self) -> &[iovec] {
        &self.ranges[..self.count]
    }
}

/// Bytes that have arrived: in staging, or in a peer's ring. The peer may be changing those, so they
/// can only be copied.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Arrived<'a> {
    start: *const u8,
    len: usize,
    passes_cache: bool,
    lifetime: PhantomData<&'a [u8]>,
}

impl<'a> From<&'a [u8]> for Arrived<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len(), passes_cache: false, lifetime: PhantomData }
    }
}

impl Arrived<'_> {
    /// # Safety
    ///
    /// The bytes stay mapped for reading while it is used.
    #[inline(always)]
    pub(crate) unsafe fn from_raw(start: *const u8, len: usize) -> Self {
        Self { start, len, passes_cache: false, lifetime: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    /// The same bytes, to be placed without going through the cache.
    pub(crate) fn past_cache(self) -> Self {
        Self { passes_cache: true, ..self }
    }

    /// Takes the first `len` bytes off.
    #[inline(always)]
    pub(crate) fn split_off(&mut self, len: usize) -> Self {
        assert!(len <= self.len);
        let first = Self { len, ..*self };
        self.start = self.start.wrapping_add(len);
        self.len -= len;
        first
    }

    /// A copy that can be checked, unless `buffer` is too short.
    pub(crate) fn copy_into(self, buffer: &mut [u8]) -> Option<&[u8]> {
        let copy = buffer.get_mut(..self.len)?;
        // SAFETY: the bytes are readable, and `copy` is as long.
        unsafe { racy::copy(self.start, copy.as_mut_ptr(), self.len) }.ok()?;
        Some(copy)
    }
}

/// Copies so that whoever watches the last byte or the last word finds the rest there before it.
///
/// # Safety
///
/// `to` is writable for the length of `bytes`, and does not overlap it.
#[inline(always)]
pub(crate) unsafe fn copy_end_last(bytes: Arrived<'_>, to: *mut u8) -> Result<(), BusError> {
    let Arrived { start: from, len, passes_cache, .. } = bytes;
    // SAFETY: every access is within the length of `bytes`.
    unsafe {
        if let Some(body) = len.checked_sub(8) {
            if passes_cache {
                racy::copy_past_cache(from, to, body)?;
            } else if body > 0 {
                racy::copy(from, to, body)?;
            }
            fence(Ordering::Release);
            racy::copy(from.add(body), to.add(body), 8)?;
        } else if let Some(body) = len.checked_sub(1) {
            racy::copy(from, to, body)?;
            fence(Ordering::Release);
            racy::copy(from.add(body), to.add(body), 1)?;
        }
    }
    Ok(())
}
