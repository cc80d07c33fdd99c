//! Where a payload goes, and the copy that puts it in the host's memory.

use std::{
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

/// Copies so that whoever watches the last byte or the last word finds the rest there before it.
///
/// # Safety
///
/// `to` is writable for the length of `bytes`, and does not overlap it.
#[inline(always)]
pub(crate) unsafe fn copy_end_last(bytes: &[u8], to: *mut u8) -> Result<(), BusError> {
    // SAFETY: every write is within the length of `bytes`.
    unsafe {
        if let Some((body, end)) = bytes.split_last_chunk::<8>() {
            if !body.is_empty() {
                racy::copy(body.as_ptr(), to, body.len())?;
            }
            fence(Ordering::Release);
            racy::copy(end.as_ptr(), to.add(body.len()), 8)?;
        } else if let Some((end, body)) = bytes.split_last() {
            racy::copy(body.as_ptr(), to, body.len())?;
            fence(Ordering::Release);
            racy::copy(end, to.add(body.len()), 1)?;
        }
    }
    Ok(())
}
