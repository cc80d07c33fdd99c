//! Showing that a file stood still without reading it twice: nobody had it open for writing.
//!
//! Every write needs such an open file, a store through a mapping too. The kernel grants a read lease only
//! while there is none, and inotify reports each that is closed. So if a lease is granted at the end and no
//! event has come, there was none at any time. The lease is given up at once, and holds up no writer.

use std::{
    fs::{File, Metadata},
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    thread,
};

use rustix::{
    fs::inotify::{self, CreateFlags, WatchFlags},
    io::ioctl_fionread,
};

use crate::{draft::in_proc, unsynced::is_local};

/// A file with less data is read again in less time than the kernel takes to end a watch.
const LARGE: u64 = 16 << 20;
/// The same on every architecture but PA-RISC. `libc` lacks it for glibc.
const F_SETSIG: libc::c_int = 10;

/// Sees whether anyone opens a file for writing.
#[derive(Debug)]
pub(crate) struct WriterWatch {
    /// `None` only while it is dropped.
    events: Option<OwnedFd>,
}

/// False also if the kernel will not say, as for another user's file.
fn has_no_writer(file: &File) -> bool {
    // SAFETY: these commands take an integer and no pointer, and `file` keeps the descriptor open.
    let fcntl =
        |command, value: libc::c_int| unsafe { libc::fcntl(file.as_raw_fd(), command, value) };
    // A writer that comes in the instant of the lease raises a signal. SIGIO would end the process, and
    // SIGURG is ignored by default.
    fcntl(F_SETSIG, libc::SIGURG) == 0
        && fcntl(libc::F_SETLEASE, libc::F_RDLCK) == 0
        && fcntl(libc::F_SETLEASE, libc::F_UNLCK) == 0
}

impl WriterWatch {
    /// `None` if the file has a writer now, if this kernel cannot see all of its writers, or if it is small.
    pub(crate) fn start(file: &File, metadata: &Metadata) -> Option<Self> {
        // The second reading skips holes.
        let stored = metadata.len().min(metadata.blocks().saturating_mul(512));
        // A memfd has no name, and the kernel does not count its first descriptor as a writer.
        let is_suitable = metadata.is_file() && stored >= LARGE && metadata.nlink() > 0;
        if !(is_suitable && is_local(file).ok()? && has_no_writer(file)) {
            return None;
        }
        let events = inotify::init(CreateFlags::CLOEXEC).ok()?;
        // `truncate(2)` opens nothing, and shows as a modification.
        inotify::add_watch(&events, in_proc(file), WatchFlags::CLOSE_WRITE | WatchFlags::MODIFY)
            .ok()?;
        Some(Self { events: Some(events) })
    }

    /// Fails if the file has been open for writing since the start.
    pub(crate) fn check(&self, file: &File) -> io::Result<()> {
        // In this order: a writer's event is queued before the kernel stops counting it.
        if has_no_writer(file) && self.events.as_ref().map(ioctl_fionread) == Some(Ok(0)) {
            return Ok(());
        }
        Err(io::Error::other("it was opened for writing, and may have changed during the copy"))
    }
}

impl Drop for WriterWatch {
    fn drop(&mut self) {
        // The close waits some 10 ms for a grace period. With no thread to be had, this one waits.
        let events = self.events.take();
        drop(thread::Builder::new().name("unwatch".into()).spawn(move || drop(events)));
    }
}
