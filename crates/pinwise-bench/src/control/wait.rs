//! Sleeping on descriptors, and the errors that end a wait on the control connection.

use std::{io, time::Duration};

use pinwise::{Error, ErrorKind, Result};
use rustix::event::{PollFd, Timespec};

/// What ends a wait that the user stopped.
pub(super) fn stopped() -> Error {
    Error::new(ErrorKind::Disconnected, "the test was stopped")
}

pub(super) fn lost(cause: io::Error) -> Error {
    Error::os("the control connection failed", cause)
}

/// Sleeps until one of `descriptors` is ready, a signal comes or `timeout` has passed.
pub(crate) fn sleep_on(descriptors: &mut [PollFd<'_>], timeout: Duration) -> Result<()> {
    match rustix::event::poll(descriptors, Timespec::try_from(timeout).ok().as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
        Err(errno) => Err(Error::os("cannot wait for the peer", errno)),
    }
}
