//! Has the storage write while a copy goes on, so that the last sync finds little to do.

use std::{fs::File, io, os::fd::AsRawFd};

use libc::{SYNC_FILE_RANGE_WAIT_AFTER, SYNC_FILE_RANGE_WAIT_BEFORE, SYNC_FILE_RANGE_WRITE};

fn sync_whole_range(file: &File, flags: libc::c_uint) -> io::Result<()> {
    // SAFETY: the descriptor is open, and the call takes no pointer.
    if unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, flags) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// Starts to write all dirty pages of `file`, and does not wait for them.
///
/// It is only a hint, and does nothing for a pipe. As it does not wait, it takes no write error away from
/// the next `fsync`.
pub(crate) fn start(file: &File) {
    let _ = sync_whole_range(file, SYNC_FILE_RANGE_WRITE);
}

/// Writes all dirty pages of `file`, and waits. That is the long part of an `fsync`, which must still follow.
/// An error is told only here, and not again by that `fsync`.
pub(crate) fn complete(file: &File) -> io::Result<()> {
    let flags = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
    match sync_whole_range(file, flags) {
        // A sandbox may lack the call.
        Err(cause) if cause.kind() == io::ErrorKind::Unsupported => file.sync_data(),
        outcome => outcome,
    }
}
