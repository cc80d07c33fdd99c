//! What `get` and `put` share.
//!
//! `pinwise_files` does the local half of both, with calls that block the task's thread.

use std::ops::Range;

use pinwise::{Error, Pool};

use crate::Disk;

const MIN_IN_FLIGHT: u64 = 4;
const MAX_IN_FLIGHT: u64 = 32;
/// How often a copy uses each buffer, if it is long enough. The first use costs page faults at both ends.
const USES_OF_A_BUFFER: u64 = 16;

/// How far a copy has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// This many bytes have been copied.
    Copied(u64),
    /// All has been copied, and this many of its bytes were sent as data. The rest were holes.
    Moved(u64),
    /// This many bytes of the disk have been read a second time.
    Compared(u64),
    /// The server lost the session before the flush, so the copy starts again.
    Restarted,
}

impl Disk {
    /// The largest requests in flight in a copy of `len` bytes: few enough that the oldest never waits for
    /// memory that later ones hold.
    pub(crate) fn window(&self, len: u64) -> usize {
        let requests = len / self.max_io_size() as u64;
        let wanted = (requests / USES_OF_A_BUFFER).clamp(MIN_IN_FLIGHT, MAX_IN_FLIGHT);
        // On some devices a buffer that is lent is pinned twice.
        let room = self.session().pool().available() / 3;
        (room / Pool::slot_size(self.max_io_size())).clamp(1, wanted as usize)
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
