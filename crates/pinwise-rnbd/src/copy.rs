//! What `get` and `put` share.
//!
//! `pinwise_files` does the local half of both, with calls that block the task's thread.

use std::ops::Range;

use pinwise::{Error, Pool};

use crate::Disk;

const MAX_IN_FLIGHT: usize = 32;

/// How far a copy has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// This many bytes have been copied.
    Copied(u64),
    /// This many bytes of the disk have been read a second time.
    Compared(u64),
    /// The server lost the session before the flush, so the copy starts again.
    Restarted,
}

impl Disk {
    /// Requests in flight: few enough that the oldest never waits for memory that later ones hold.
    pub(crate) fn window(&self) -> usize {
        // On some devices a buffer that is lent is pinned twice.
        let room = self.session().pool().available() / 3;
        (room / Pool::slot_size(self.max_io_size())).clamp(1, MAX_IN_FLIGHT)
    }
}

/// Cuts a range into the offset and length of each request.
pub(crate) fn pieces(range: Range<u64>, most: usize) -> impl Iterator<Item = (u64, usize)> {
    let end = range.end;
    range.step_by(most).map(move |at| (at, (end - at).min(most as u64) as usize))
}

/// Whether a request of the extension has to be done without it. A pinwise that lacks the extension says
/// `EINVAL`, and sees such a request if it takes over in the middle of a copy.
pub(crate) fn is_unsupported(error: &Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EINVAL))
}
