//! The memfds that hold a connection's rings: making ours, and checking the peer's.
//!
//! Each end makes one file, and is the only one that writes to it. The peer gets a descriptor that
//! can only read. So it can neither change our words, nor take a lock of the file that our
//! `madvise` would wait for.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    ptr::{self, NonNull},
};

use pinwise_verbs::{Error, Result};
use rustix::{
    fs::{self, MemfdFlags, Mode, OFlags, SealFlags},
    mm::{self, Advice, MapFlags, ProtFlags},
    param::page_size,
};

use super::ring::FILE_BYTES;
use crate::socket;

/// A file that could shrink would end its reader with `SIGBUS`.
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

/// A mapping of [`FILE_BYTES`], none of which can fault.
#[derive(Debug)]
pub(super) struct Mapping(NonNull<u8>);

// SAFETY: it is only an address, and whoever uses that does so with atomic accesses.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Makes our file. Returns it mapped for writing, and the descriptor for the peer.
    pub(super) fn create() -> Result<(Self, OwnedFd)> {
        let failure = |cause| socket::failure("cannot make a ring in shared memory", cause);
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = fs::memfd_create("pinwise-shm", flags).map_err(failure)?;
        fs::ftruncate(&file, FILE_BYTES as u64).map_err(failure)?;
        fs::fcntl_add_seals(&file, SEALS).map_err(failure)?;
        let path = format!("/proc/thread-self/fd/{}", file.as_raw_fd());
        let read_only =
            fs::open(&path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).map_err(|cause| {
                socket::failure(format_args!("cannot open a ring as {path}"), cause)
            })?;
        // Otherwise another user could open it for writing in the same way.
        fs::fchmod(&file, Mode::empty()).map_err(failure)?;
        Ok((Self::new(file.as_fd(), ProtFlags::READ | ProtFlags::WRITE)?, read_only))
    }

    /// Checks the peer's file, and maps it for reading.
    pub(super) fn of_peer(file: BorrowedFd<'_>) -> Result<Self> {
        let refuse = |why| Err(Error::protocol(format!("the peer's ring {why}")));
        // This comes first, as it asks nothing of a file system, which might never answer.
        if !fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SEALS)) {
            return refuse("is no memfd whose size is sealed");
        }
        // A hole in huge pages gives `SIGBUS` when none is free.
        if !fs::fstatfs(file).is_ok_and(|system| system.f_type as u64 == libc::TMPFS_MAGIC as u64) {
            return refuse("is not in ordinary pages");
        }
        if !fs::fstat(file).is_ok_and(|status| status.st_size as u64 == FILE_BYTES as u64) {
            return refuse("has the wrong size");
        }
        Self::new(file, ProtFlags::READ)
    }

    fn new(file: BorrowedFd<'_>, rights: ProtFlags) -> Result<Self> {
        // SAFETY: a new mapping at an address of the kernel's choosing replaces nothing.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), FILE_BYTES, rights, MapFlags::SHARED, file, 0) };
        let start = start.map_err(|cause| {
            let error = Error::os("cannot map a ring", cause);
            if io::Error::from(cause).kind() != io::ErrorKind::OutOfMemory {
                return error;
            }
            error.with_help("each shm connection takes two mappings: raise `vm.max_map_count`")
        })?;
        Ok(Self(NonNull::new(start.cast()).expect("no mapping is at address 0")))
    }

    /// The address of a byte, for an `offset` below [`FILE_BYTES`].
    #[inline(always)]
    pub(super) fn at(&self, offset: usize) -> *mut u8 {
        debug_assert!(offset < FILE_BYTES);
        self.0.as_ptr().wrapping_add(offset)
    }

    /// Frees all pages of our own file but the first. They read as zeros afterwards.
    pub(super) fn free_pages(&self) {
        let first = page_size();
        // SAFETY: the range is within the mapping, and no reference to it exists. After a failure
        // the pages merely stay.
        let _ =
            unsafe { mm::madvise(self.at(first).cast(), FILE_BYTES - first, Advice::LinuxRemove) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is our own mapping, and no address in it outlives it.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), FILE_BYTES) };
    }
}
