//! Has the storage write while a copy goes on, so that the last sync finds little to do.

use std::{fs::File, os::fd::AsRawFd};

/// Starts to write all dirty pages of `file`, and does not wait for them.
///
/// It is only a hint, and does nothing for a pipe. As it does not wait, it takes no write error away from
/// the next `fsync`.
pub(crate) fn start(file: &File) {
    // SAFETY: the descriptor is open, and the call takes no pointer.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}
