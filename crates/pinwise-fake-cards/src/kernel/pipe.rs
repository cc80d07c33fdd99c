//! The files that the fake hands to programs: device nodes, and channels of events.
//!
//! Each is the reading end of a pipe. The fake keeps the other end, where it sees the file close.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
};

use rustix::fs::Mode;

use super::{Result, errno};
use crate::protocol::NODE_MARK;

/// A file's inode, by which a process names it to the fake.
pub(crate) type FileId = u64;

#[derive(Debug)]
pub(crate) struct Pipe {
    pub(crate) id: FileId,
    writer: File,
}

impl Pipe {
    /// Also returns the program's end.
    pub(crate) fn new() -> Result<(Self, OwnedFd)> {
        let (reader, writer) = io::pipe().map_err(errno)?;
        rustix::io::ioctl_fionbio(&writer, true)?;
        rustix::fs::fchmod(&writer, Mode::from_raw_mode(NODE_MARK | 0o600))?;
        let writer = File::from(OwnedFd::from(writer));
        let id = writer.metadata().map_err(errno)?.ino();
        Ok((Self { id, writer }, reader.into()))
    }

    /// Adds a record for the program to read, and says whether it could.
    pub(crate) fn push(&self, record: &[u8]) -> bool {
        loop {
            match (&self.writer).write(record) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && self.grow() => {}
                outcome => return outcome.is_ok(),
            }
        }
    }

    fn grow(&self) -> bool {
        let fd = self.writer.as_raw_fd();
        // SAFETY: both commands take and return only numbers.
        unsafe { libc::fcntl(fd, libc::F_SETPIPE_SZ, 2 * libc::fcntl(fd, libc::F_GETPIPE_SZ)) > 0 }
    }

    /// Takes back all that the program has not read.
    pub(crate) fn take_unread(&self) -> Vec<u8> {
        let mut unread = Vec::new();
        if rustix::io::ioctl_fionread(&self.writer) == Ok(0) {
            return unread;
        }
        let path = format!("/proc/self/fd/{}", self.writer.as_raw_fd());
        if let Ok(mut reader) = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
        {
            // One call, so that it cannot cut a record in two.
            unread.resize(rustix::io::ioctl_fionread(&reader).unwrap_or(0) as usize, 0);
            let len = reader.read(&mut unread).unwrap_or(0);
            unread.truncate(len);
        }
        unread
    }

    /// Takes back the unread records of `len` bytes that start with `element`, and counts them.
    pub(crate) fn withdraw(&self, len: usize, element: u64) -> u32 {
        let mut withdrawn = 0;
        for record in self.take_unread().chunks(len) {
            if record.starts_with(&element.to_ne_bytes()) {
                withdrawn += 1;
            } else {
                self.push(record);
            }
        }
        withdrawn
    }
}

impl AsFd for Pipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.writer.as_fd()
    }
}
