//! Block devices as the ends of a copy: whether one is in use, and reading it past its page cache.
//!
//! It opens devices, and reads `/proc/self/mountinfo`.

use std::{
    fs::{self, File},
    io,
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
};

use pinwise::{Error, Result};
use rustix::{
    fs::{OFlags, fcntl_getfl, fcntl_setfl, major, minor},
    io::Errno,
};

use crate::{locks, place::Place};

/// What one read takes from a device. It is a multiple of every block size.
const CHUNK: usize = 256 << 10;
/// `O_DIRECT` wants no more of a buffer's address.
const ALIGNMENT: usize = 4096;

fn open_error(errno: Errno) -> Error {
    match errno {
        Errno::BUSY => Error::os("it is mounted, or another program has claimed it", errno),
        _ => Error::os("it cannot be opened", errno),
    }
}

/// Opens a device to write it. Nobody can mount or export it until it is closed.
pub(crate) fn open_target(place: &Place) -> Result<File> {
    let file = place.open(OFlags::WRONLY | OFlags::EXCL).map_err(open_error)?;
    // A read-only export makes no claim, and shows only by its locks.
    locks::lock_unused(&file)?;
    Ok(file)
}

/// Opens a device to read it, unless a file system or another program may be writing it.
pub(crate) fn open_source(place: &Place) -> Result<File> {
    let file = place.open(OFlags::RDONLY).map_err(open_error)?;
    // The claim is given up at once, as it would keep other readers out. The second reading shows what
    // a later writer does.
    let is_claimed = || matches!(place.open(OFlags::RDONLY | OFlags::EXCL), Err(Errno::BUSY));
    if !is_mounted_read_only(&file) && locks::stays_busy(is_claimed) {
        return Err(open_error(Errno::BUSY));
    }
    Ok(file)
}

fn is_mounted_read_only(device: &File) -> bool {
    let Ok(metadata) = device.metadata() else { return false };
    let Ok(mounts) = fs::read("/proc/self/mountinfo") else { return false };
    let number = format!("{}:{}", major(metadata.rdev()), minor(metadata.rdev()));
    has_read_only_superblock(&String::from_utf8_lossy(&mounts), &number)
}

/// A line's third field is the device, and its last has the superblock's options. The mount's own options
/// will not do: a read-only bind mount can be of a file system that is written elsewhere.
fn has_read_only_superblock(mountinfo: &str, device: &str) -> bool {
    let mount = mountinfo.lines().find(|line| line.split(' ').nth(2) == Some(device));
    let options = mount.and_then(|line| line.rsplit(' ').next());
    options.is_some_and(|options| options.split(',').next() == Some("ro"))
}

/// Reads a device with `O_DIRECT`, at any offset and length.
///
/// A device's page cache misses what another host, or the owner of a loop device's file, has written.
/// Both readings would find the same stale bytes there.
pub(crate) struct DirectReader {
    file: File,
    /// What to restore, as standard input's flags are shared with other processes.
    flags: OFlags,
    /// Holds one aligned chunk.
    buffer: Vec<u8>,
    /// The device's bytes that are in the chunk.
    buffered: Range<u64>,
}

impl DirectReader {
    pub(crate) fn new(device: &File) -> io::Result<Self> {
        let file = device.try_clone()?;
        let flags = fcntl_getfl(&file)?;
        fcntl_setfl(&file, flags | OFlags::DIRECT)?;
        Ok(Self { file, flags, buffer: vec![0; CHUNK + ALIGNMENT], buffered: 0..0 })
    }

    pub(crate) fn read_at(&mut self, into: &mut [u8], offset: u64) -> io::Result<usize> {
        let padding = self.buffer.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        let chunk = &mut self.buffer[padding..][..CHUNK];
        if !self.buffered.contains(&offset) {
            let start = offset - offset % CHUNK as u64;
            // A read that fails may have overwritten part of the chunk.
            self.buffered = 0..0;
            let len = self.file.read_at(chunk, start)?;
            self.buffered = start..start + len as u64;
        }
        let count = into.len().min(self.buffered.end.saturating_sub(offset) as usize);
        into[..count].copy_from_slice(&chunk[(offset - self.buffered.start) as usize..][..count]);
        Ok(count)
    }

    /// Has the next read go to the device.
    pub(crate) fn discard_buffer(&mut self) {
        self.buffered = 0..0;
    }
}

impl Drop for DirectReader {
    fn drop(&mut self) {
        let _ = fcntl_setfl(&self.file, self.flags);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_superblock_says_that_nothing_writes() {
        let mountinfo = "30 1 7:1 / /a ro,relatime - ext4 /dev/loop1 rw\n\
                         31 1 7:2 / /b ro,relatime shared:1 - ext4 /dev/loop2 ro,norecovery\n";
        let found = ["7:1", "7:2", "7:3"].map(|device| has_read_only_superblock(mountinfo, device));
        assert_eq!(found, [false, true, false]);
    }
}
