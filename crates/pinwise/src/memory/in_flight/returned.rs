//! What a completion owns: its request's buffers, and the error if that failed.
//!
//! All of it hangs from one word, so that the compiler can keep an [`Event`](crate::Event) in
//! registers. It does that only if dropping one reads no more than the event's tag and one word, at
//! the same place in every variant, and writes nothing. Otherwise each poll costs a sixth more.

use std::{
    mem::ManuallyDrop,
    ptr::{self, NonNull},
};

use super::BufferChain;
use crate::{Buffer, Error, Status, memory::pool::ThinPointer};

/// A buffer, or with this bit set an error. Both are aligned to words.
type Link = NonNull<()>;
const IS_ERROR: usize = 1;

/// How a request ended, and what it gives back.
// Invariant: `first` owns a chain of links, in which each buffer's `next` holds the following link
// in the guise of a buffer. The last is an error exactly if `status` is no success.
#[repr(C)]
pub(crate) struct Returned {
    first: Option<Link>,
    status: Status,
}

// SAFETY: it owns buffers and an error, which are `Send`.
unsafe impl Send for Returned {}
// SAFETY: those are `Sync` too, and a shared one only clones its error.
unsafe impl Sync for Returned {}

impl Returned {
    #[inline(always)]
    pub(crate) fn succeeded(buffers: BufferChain) -> Self {
        Self { first: buffers.0.map(Buffer::into_raw), status: Status::Success }
    }

    pub(crate) fn failed(mut buffers: BufferChain, status: Status, error: Error) -> Self {
        assert_ne!(status, Status::Success);
        let link = error.into_raw().map_addr(|address| address | IS_ERROR);
        // SAFETY: it is last, so `push` does not look into it, and from here on only this module does.
        buffers.push(unsafe { Buffer::from_raw(link) });
        Self { first: buffers.0.map(Buffer::into_raw), status }
    }

    #[inline(always)]
    pub(crate) fn status(&self) -> Status {
        self.status
    }

    #[inline(always)]
    pub(crate) fn error(&self) -> Option<Error> {
        // SAFETY: the chain of a failure is not empty, and ends in its error.
        (self.status != Status::Success)
            .then(|| unsafe { last_error(self.first.unwrap_unchecked()) })
    }

    /// Takes the first buffer.
    #[inline(always)]
    pub(crate) fn pop(&mut self) -> Option<Buffer> {
        let link = self.first?;
        if self.status != Status::Success && as_error(link).is_some() {
            return None;
        }
        // SAFETY: it is a buffer's, which leaves the chain here.
        let mut buffer = unsafe { Buffer::from_raw(link) };
        self.first = None;
        if buffer.slot().next.is_some() {
            std::hint::cold_path();
            self.first = buffer.slot_mut().next.take().map(Buffer::into_raw);
        }
        Some(buffer)
    }
}

impl Drop for Returned {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(first) = self.first {
            // SAFETY: the chain is not used again.
            unsafe { drop_chain(first) };
        }
    }
}

#[inline(always)]
fn as_error(link: Link) -> Option<NonNull<()>> {
    let pointer = link.as_ptr().map_addr(|address| address & !IS_ERROR);
    NonNull::new(pointer).filter(|&pointer| pointer != link)
}

/// # Safety
///
/// `link` begins a chain that ends in an error, and that nothing changes meanwhile.
#[cold]
#[inline(never)]
unsafe fn last_error(mut link: Link) -> Error {
    loop {
        // SAFETY: the caller's promise. What is made from a link is a copy, which is not dropped.
        unsafe {
            if let Some(error) = as_error(link) {
                return Error::clone(&ManuallyDrop::new(Error::from_raw(error)));
            }
            let buffer = ManuallyDrop::new(Buffer::from_raw(link));
            link = ptr::read(&buffer.slot().next).unwrap_unchecked().into_raw();
        }
    }
}

/// # Safety
///
/// The caller owns the chain that `first` begins, and does not use it again.
#[inline(never)]
unsafe fn drop_chain(first: Link) {
    let mut next = Some(first);
    while let Some(link) = next {
        if let Some(error) = as_error(link) {
            // SAFETY: the caller's promise.
            drop(unsafe { Error::from_raw(error) });
            return;
        }
        // SAFETY: as above. It is unlinked before it is dropped.
        let mut buffer = unsafe { Buffer::from_raw(link) };
        next = buffer.slot_mut().next.take().map(Buffer::into_raw);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_keeps_its_error_however_many_buffers_are_taken() {
        for (given, taken) in [(0, 0), (1, 0), (1, 1), (3, 1), (3, 3)] {
            let mut buffers = BufferChain::default();
            for len in 1..=given {
                buffers.push(Buffer::from(vec![0; len]));
            }
            let mut returned = Returned::failed(buffers, Status::Flushed, Error::protocol("lost"));
            for len in 1..=taken {
                assert_eq!(returned.error().unwrap().to_string(), "lost");
                let buffer = returned.pop().unwrap();
                assert!(buffer.len() == len && buffer.slot().next.is_none());
            }
            assert!(taken < given || returned.pop().is_none());
            assert_eq!(returned.error().unwrap().to_string(), "lost");
        }
    }
}
