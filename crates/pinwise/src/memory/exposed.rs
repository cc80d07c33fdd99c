//! Memory that peers can reach: an MR with remote access.
//!
//! Its bytes can change at any time, so no Rust reference to them is ever made. The `unsafe` code
//! here reaches them through raw pointers alone: by racy copies, and by system calls for file I/O.

use std::{
    fmt, io,
    ops::RangeBounds,
    os::fd::{AsFd, AsRawFd},
    sync::atomic::{Ordering, fence},
};

use pinwise_base::racy;
use pinwise_verbs as verbs;
use rustix::mm::{self, Advice};

use super::{
    Buffer, Part, RegionOptions, Remote, page_size,
    parts::Span,
    registration::Range,
    slot::{AccessKind, SlotRef},
    within,
};
use crate::{Access, Domain, Error, ErrorKind, Refused, Result, gpu::GpuMemory};

/// An MR with remote access: memory that peers may read or write at any time, under an rkey of its
/// own.
///
/// It is never a slice, because its bytes can change under a borrow. Reach it by copies, atomic
/// loads and file I/O, or post ranges of it, as source or target, any number at once. A copy that
/// races with a peer's write may see old and new bytes mixed.
///
/// Clones and slices share the memory and the key. Access ends with [`revoke`](Self::revoke), or
/// when the last of them is dropped and no request refers to it. For a further card or PD,
/// [`expose`](Self::expose) the same bytes again.
#[doc(alias("MR", "ibv_mr", "rkey", "STag"))]
// Invariant: the view lies within `..slot.len()`. With a target, the slot's last registration covers
// that.
#[derive(Clone)]
pub struct Exposed {
    slot: SlotRef,
    offset: usize,
    len: usize,
    /// Of the slot's first byte. A [shared](Buffer::share) buffer has none.
    target: Option<verbs::Target>,
}

impl Exposed {
    /// Registers the slot's bytes in use for `access`.
    ///
    /// # Safety
    ///
    /// Nothing else refers to the slot or borrows its bytes, and `source` names those bytes.
    pub(super) unsafe fn new(
        mut slot: SlotRef,
        source: verbs::Source<'_>,
        domain: &Domain,
        access: Access,
        options: RegionOptions,
    ) -> Result<Self, Refused<SlotRef>> {
        let len = slot.len();
        let read_only = slot.access_kind == AccessKind::ReadOnly;
        let registration = if len == 0 {
            Err(Error::invalid_input("cannot expose memory of length 0"))
        } else {
            let options = options.resolve(access, read_only);
            // SAFETY: the slot ends its registrations before it lets go of the memory, and this
            // type hands out no reference to the bytes.
            unsafe { slot.register(domain, Range { source, ..slot.range(len) }, options) }
        };
        match registration {
            Ok(registration) => {
                // SAFETY: the caller's promise, and the registration covers the bytes in use.
                unsafe {
                    slot.get_unchecked_mut().push(registration);
                    Ok(Self::registered(slot))
                }
            }
            Err(error) => Err(Refused::new(error, slot)),
        }
    }

    /// # Safety
    ///
    /// Nothing borrows the slot's bytes, and its last registration covers those in use.
    pub(super) unsafe fn registered(slot: SlotRef) -> Self {
        let keys = slot.last().expect("the caller has registered it").keys();
        let target = verbs::Target { address: keys.remote_address, key: keys.remote_key };
        Self { offset: 0, len: slot.len(), target: Some(target), slot }
    }

    /// # Safety
    ///
    /// Nothing borrows the slot's bytes, and no peer reaches them.
    pub(super) unsafe fn unregistered(slot: SlotRef) -> Self {
        Self { offset: 0, len: slot.len(), target: None, slot }
    }

    #[inline]
    pub(super) fn span(&self) -> Span<'_> {
        Span { slot: &self.slot, offset: self.offset, len: self.len }
    }

    /// Its length.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it is an empty slice.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address and rkey that a peer needs. The rkey of a slice opens all of what was exposed.
    /// A [shared](Buffer::share) buffer has no rkey itself, and gives an empty range.
    #[doc(alias = "rkey")]
    pub fn remote(&self) -> Remote {
        let Some(target) = self.target else { return Remote::default() };
        Remote::new(target.address.wrapping_add(self.offset as u64), target.key, self.len)
    }

    /// A range of it, sharing its memory and its key.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = within(range, self.len)?;
        Ok(Self { offset: self.offset + range.start, len: range.len(), ..self.clone() })
    }

    /// A range of it to post, borrowed, which is cheaper than a [`slice`](Self::slice).
    #[inline]
    pub fn part(&self, range: impl RangeBounds<usize>) -> Result<Part<'_, Self>> {
        Part::new(self.span(), range)
    }

    /// Deregisters the MR (`ibv_dereg_mr`), and returns the whole buffer that was exposed. The rkey
    /// fails from now on.
    ///
    /// It is refused while a clone, slice, further MR or posted request refers to the memory. It is
    /// also refused for a [further MR](Self::expose), and for memory that never was a [`Buffer`]:
    /// [`deregister`](Self::deregister) those instead.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn revoke(mut self) -> Result<Buffer, Refused<Self>> {
        let ended = match self.slot.access_kind {
            AccessKind::Private => self.end_key(),
            _ => Err(Error::invalid_input("cannot revoke: the memory never was a buffer")),
        };
        match ended {
            // SAFETY: the slot is unshared and private, and its one key for peers has ended.
            Ok(()) => Ok(unsafe { Buffer::from_slot_unchecked(self.slot) }),
            Err(error) => Err(Refused::new(error, self)),
        }
    }

    /// Deregisters the MR (`ibv_dereg_mr`) and drops this handle. Unlike a drop, success proves that
    /// the rkey fails from now on, and that no byte lands through it any more.
    ///
    /// It is refused while a clone, slice or posted request refers to this MR.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn deregister(mut self) -> Result<(), Refused<Self>> {
        self.end_key().map_err(|error| Refused::new(error, self))
    }

    fn end_key(&mut self) -> Result<()> {
        match self.slot.get_mut() {
            Some(slot) if self.target.is_some() => slot.pop(),
            Some(_) => Ok(()),
            None => Err(Error::invalid_input(
                "cannot revoke: a clone, slice or posted request still refers to the memory",
            )),
        }
    }

    /// The address of `len` bytes at `offset`, once the processor is known to reach them.
    #[inline]
    fn pointer(&self, offset: usize, len: usize, write: bool) -> Result<*mut u8> {
        within(offset..offset.saturating_add(len), self.len)?;
        match self.slot.access_kind {
            AccessKind::Device => {
                Err(unreachable_by_processor("only a device can reach this memory"))
            }
            AccessKind::ReadOnly if write => {
                Err(unreachable_by_processor("this memory is read-only"))
            }
            _ => Ok(self.slot.start.as_ptr().wrapping_add(self.offset + offset)),
        }
    }

    #[inline]
    fn word<T>(&self, offset: usize, write: bool) -> Result<*mut T> {
        let word = self.pointer(offset, size_of::<T>(), write)?.cast::<T>();
        if word.addr() % size_of::<T>() == 0 {
            Ok(word)
        } else {
            Err(misaligned(offset, size_of::<T>()))
        }
    }

    /// Where `len` bytes at `offset` lie in a GPU's memory, which the processor was `refused`.
    #[cold]
    fn on_gpu(&self, offset: usize, len: usize, refused: Error) -> Result<(&GpuMemory, usize)> {
        let on_gpu = self.slot.gpu().ok_or(refused)?;
        within(offset..offset.saturating_add(len), self.len)?;
        Ok((&on_gpu.memory, self.offset + offset))
    }

    #[cold]
    fn read_gpu(&self, offset: usize, out: &mut [u8], refused: Error) -> Result<()> {
        let (memory, offset) = self.on_gpu(offset, out.len(), refused)?;
        memory.read_at(offset, out)
    }

    #[cold]
    fn write_gpu(&self, offset: usize, bytes: &[u8], refused: Error) -> Result<()> {
        let (memory, offset) = self.on_gpu(offset, bytes.len(), refused)?;
        memory.write_at(offset, bytes)
    }

    /// Copies the bytes at `offset` into `out`.
    pub fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let from = match self.pointer(offset, out.len(), false) {
            Ok(from) => from,
            Err(refused) => return self.read_gpu(offset, out, refused),
        };
        // SAFETY: `pointer` checked the range, and no reference to exposed bytes exists.
        unsafe { racy::copy(from, out.as_mut_ptr(), out.len()) }?;
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies `bytes` to `offset`.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let to = match self.pointer(offset, bytes.len(), true) {
            Ok(to) => to,
            Err(refused) => return self.write_gpu(offset, bytes, refused),
        };
        fence(Ordering::Release);
        // SAFETY: `pointer` checked the range and that it is writable, and no reference to it
        // exists.
        unsafe { racy::copy(bytes.as_ptr(), to, bytes.len()) }?;
        Ok(())
    }

    /// Fills all of it from `file` at `position`, with no copy between. It fails if the file ends
    /// first.
    pub fn read_from_file(&self, file: impl AsFd, position: u64) -> Result<()> {
        let to = self.pointer(0, self.len, true)?;
        let fd = file.as_fd().as_raw_fd();
        // SAFETY: `pointer` checked the range, and the kernel's writes need no Rust reference.
        self.transfer("read", position, |done, at| unsafe {
            libc::pread64(fd, to.add(done).cast(), self.len - done, at)
        })
    }

    /// As [`read_from_file`](Self::read_from_file), if that takes no wait for a disk. It says
    /// whether it did. If not, the bytes are in any state, and the waiting call tells what is
    /// wrong, if anything.
    pub fn try_read_from_file(&self, file: impl AsFd, position: u64) -> Result<bool> {
        let to =
            libc::iovec { iov_base: self.pointer(0, self.len, true)?.cast(), iov_len: self.len };
        let fd = file.as_fd().as_raw_fd();
        let Ok(at) = position.try_into() else {
            return Ok(false);
        };
        // SAFETY: `pointer` checked the range, and the kernel's writes need no Rust reference.
        let read = unsafe { libc::preadv2(fd, &to, 1, at, libc::RWF_NOWAIT) };
        Ok(usize::try_from(read) == Ok(self.len))
    }

    /// Gives its whole pages back to the system, which then read as zeros. They stay charged, and
    /// peers can still reach them. A write that is landing meanwhile may be lost: see
    /// [`peer_written`](crate::ConnectionInfo::peer_written).
    ///
    /// It fails with [`ErrorKind::Unsupported`] for memory that a card has pinned, that pinwise did
    /// not map, or that is from the system's [huge-page pools](crate::Pages::Huge).
    pub fn discard(&self) -> Result<()> {
        let start = self.pointer(0, self.len, true)?;
        let page = page_size();
        if !self.slot.is_anonymous() || self.slot.is_pinned() {
            let message = "cannot discard pages that are pinned, that are from a huge-page pool, \
                           or that pinwise did not map";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        // Partial pages at either end are left alone, as they may hold other buffers.
        let head = start.addr().wrapping_neg() % page;
        let len = self.len.saturating_sub(head) / page * page;
        // SAFETY: the pages lie within our range, and stay mapped. Nothing borrows their bytes.
        unsafe { mm::madvise(start.wrapping_add(head).cast(), len, Advice::LinuxDontNeed) }
            .map_err(|errno| Error::os(format_args!("cannot discard {len} bytes"), errno))
    }

    /// Writes all of it to `file` at `position`, with no copy between.
    pub fn write_to_file(&self, file: impl AsFd, position: u64) -> Result<()> {
        let from = self.pointer(0, self.len, false)?;
        let fd = file.as_fd().as_raw_fd();
        // SAFETY: `pointer` checked the range, and the kernel's reads need no Rust reference.
        self.transfer("write", position, |done, at| unsafe {
            libc::pwrite64(fd, from.add(done).cast(), self.len - done, at)
        })
    }

    /// Repeats a `pread` or `pwrite` until all has moved. `call` gets the bytes done and the
    /// position.
    fn transfer(
        &self,
        verb: &str,
        position: u64,
        call: impl Fn(usize, i64) -> isize,
    ) -> Result<()> {
        let mut done = 0;
        while done < self.len {
            // A position past `i64::MAX` turns negative, which the kernel refuses.
            let cause = match call(done, position.saturating_add(done as u64) as i64) {
                moved @ 1.. => {
                    done += moved as usize;
                    continue;
                }
                0 => io::Error::other(format!("the file ends after {done}")),
                _ => io::Error::last_os_error(),
            };
            if cause.kind() != io::ErrorKind::Interrupted {
                let len = self.len;
                return Err(Error::os(
                    format_args!("cannot {verb} {len} bytes at {position}"),
                    cause,
                ));
            }
        }
        Ok(())
    }
}

macro_rules! atomic_words {
    ($($int:ty, $load:ident, $store:ident;)*) => {
        impl Exposed {$(
            #[doc = concat!("Loads the aligned, host-order `", stringify!($int), "` at `offset`, with acquire ordering.")]
            #[inline]
            pub fn $load(&self, offset: usize) -> Result<$int> {
                let word = match self.word::<$int>(offset, false) {
                    Ok(word) => word,
                    Err(refused) => {
                        let mut bytes = [0; size_of::<$int>()];
                        self.read_gpu(offset, &mut bytes, refused)?;
                        return Ok(<$int>::from_ne_bytes(bytes));
                    }
                };
                let mut value: $int = 0;
                // SAFETY: `word` checked the range, and no reference to exposed bytes exists.
                unsafe { racy::copy_one(word, &raw mut value) }?;
                fence(Ordering::Acquire);
                Ok(value)
            }

            #[doc = concat!("Stores an aligned, host-order `", stringify!($int), "` at `offset`, with release ordering.")]
            #[inline]
            pub fn $store(&self, offset: usize, value: $int) -> Result<()> {
                let word = match self.word::<$int>(offset, true) {
                    Ok(word) => word,
                    Err(refused) => return self.write_gpu(offset, &value.to_ne_bytes(), refused),
                };
                fence(Ordering::Release);
                // SAFETY: `word` checked the range and that it is writable, and no reference to it
                // exists.
                unsafe { racy::copy_one(&raw const value, word) }?;
                Ok(())
            }
        )*}
    };
}

atomic_words! {
    u8, load_u8, store_u8;
    u32, load_u32, store_u32;
    u64, load_u64, store_u64;
}

#[cold]
fn unreachable_by_processor(why: &str) -> Error {
    Error::new(ErrorKind::Unsupported, why)
}

#[cold]
fn misaligned(offset: usize, size: usize) -> Error {
    let message = format!("the word at offset {offset} is not aligned to its {size} bytes");
    Error::invalid_input(message)
}

impl fmt::Debug for Exposed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exposed").field("len", &self.len).finish()
    }
}
