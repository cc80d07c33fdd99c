//! The system calls that neither the standard library nor `rustix` offers safely.
//!
//! This module holds the crate's only `unsafe`.

use std::{fs::File, io, mem, os::fd::AsRawFd};

use libc::{c_int, c_short, off_t};

/// Bytes of a file, to lock. A `len` of 0 reaches past any end.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) start: off_t,
    pub(crate) len: off_t,
}

/// Returns the kind of lock that the kernel leaves in the request.
fn lock_command(file: &File, command: c_int, kind: c_int, span: Span) -> io::Result<c_int> {
    // SAFETY: it holds only integers, and these commands want its pid to be 0.
    let mut lock: libc::flock = unsafe { mem::zeroed() };
    lock.l_type = kind as c_short;
    lock.l_whence = libc::SEEK_SET as c_short;
    lock.l_start = span.start;
    lock.l_len = span.len;
    // SAFETY: the descriptor is open, and both callers' commands take a pointer to one `flock`.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(lock.l_type.into())
}

/// Takes an open-file-description lock, `F_RDLCK` or `F_WRLCK`, unless another's is in the way.
pub(crate) fn try_lock(file: &File, kind: c_int, span: Span) -> io::Result<bool> {
    match lock_command(file, libc::F_OFD_SETLK, kind, span) {
        Ok(_) => Ok(true),
        Err(cause) if matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
            Ok(false)
        }
        Err(cause) => Err(cause),
    }
}

/// Whether another holds a lock of either kind there.
pub(crate) fn is_locked(file: &File, span: Span) -> io::Result<bool> {
    Ok(lock_command(file, libc::F_OFD_GETLK, libc::F_WRLCK, span)? != libc::F_UNLCK)
}

/// Discards a range of a block device.
pub(crate) fn discard(device: &File, offset: u64, len: u64) -> io::Result<()> {
    const BLKDISCARD: libc::Ioctl = libc::_IO(0x12, 119);
    let range = [offset, len];
    // SAFETY: the descriptor is open, and the request only reads two 64-bit numbers from the pointer.
    if unsafe { libc::ioctl(device.as_raw_fd(), BLKDISCARD, range.as_ptr()) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}
