//! A file or a block device as a disk.
//!
//! Its calls block, but for `try_read`. It keeps one piece of state: whether a sync has failed.

use std::{
    fs::File,
    io::{self, Seek, SeekFrom},
    os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt},
    path::Path,
    sync::Mutex,
};

use pinwise::{Error, Exposed, Result};
use pinwise_base::sync::lock;
use pinwise_files::holes::{self, Aligned, BLOCK, ZEROS};
use rustix::{
    fs::{
        AtFlags, FallocateFlags, OFlags, Statx, StatxFlags, fallocate, fcntl_setfl,
        ioctl_blksszget, statx,
    },
    io::Errno,
};

use crate::{Backend, PAGE, SECTOR, copy::pieces, locks, sys};

/// In a preallocated file, fewer zeros are written. `ZERO_RANGE` would split an extent for them.
const LEAST_ZERO_RANGE: u64 = 256 << 10;

/// A file or a block device.
///
/// It locks the file as QEMU does and as `flock` does, so a writer excludes every other program that locks
/// it, and a reader excludes writers. A block device that is mounted cannot be opened for writing.
///
/// A block device is always read and written directly (`O_DIRECT`), because its page cache misses what a
/// mounted file system or another host writes.
///
/// The holes of a [`put`](crate::Disk::put) free storage, unless the file was fully allocated when it was
/// opened. Then it stays so, and later writes still find room.
///
/// **Once a sync has failed, every later one fails too.** Linux reports lost pages once and then counts them
/// as written, so a sync that succeeded afterwards would be a lie.
#[derive(Debug)]
pub struct FileBackend {
    file: File,
    size: u64,
    block_size: u32,
    read_only: bool,
    is_device: bool,
    /// It is a file that had storage for all its bytes when it was opened.
    is_preallocated: bool,
    /// Whether a read can be told not to wait.
    quick_reads: bool,
    syncs: Syncs,
}

/// How a [`FileBackend`] is opened. By default that is for writing, and a file goes through the page cache.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct FileOptions {
    read_only: bool,
    direct: bool,
    raw: bool,
}

impl FileOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Refuses writers.
    pub fn read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }

    /// Bypasses the page cache for a file too, with `O_DIRECT`. That spares a copy and the cache's memory, but every read
    /// waits for the storage, and a file's blocks are as large as its file system needs.
    pub fn direct(self, direct: bool) -> Self {
        Self { direct, ..self }
    }

    /// Takes the file for a raw disk even if it starts as a qcow2 image does. By default such a file is
    /// opened only for reading, as a client would overwrite the image's tables.
    pub fn raw(self, raw: bool) -> Self {
        Self { raw, ..self }
    }
}

/// The first failure of a sync. The lock is held during each sync, as Linux tells only one caller of a loss.
#[derive(Debug, Default)]
struct Syncs(Mutex<Option<Error>>);

impl Syncs {
    fn run(&self, sync: impl FnOnce() -> io::Result<()>) -> Result<()> {
        let mut failure = lock(&self.0);
        if failure.is_none() {
            *failure = sync()
                .err()
                .map(|cause| Error::os("a sync has failed, and writes may be lost", cause));
        }
        failure.clone().map_or(Ok(()), Err)
    }
}

const CONVERT: &str = "convert it with `qemu-img convert -O raw`";

/// A first block that cannot be read is left for the clients to find.
fn starts_as_qcow2(file: &File) -> bool {
    let mut block = Aligned([0; PAGE as usize]);
    file.read_at(&mut block.0, 0).is_ok() && block.0.starts_with(b"QFI\xfb")
}

impl FileBackend {
    /// Opens it for reading and writing. Its size is a multiple of 512 bytes, and is taken now.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, FileOptions::new())
    }

    /// As [`open`](Self::open), with options.
    pub fn open_with(path: impl AsRef<Path>, options: FileOptions) -> Result<Self> {
        let path = path.as_ref();
        let FileOptions { read_only, direct, raw } = options;
        let failed = |cause: io::Error| Error::os(format_args!("cannot serve {path:?}"), cause);
        let unfit = |why: &str| Error::invalid_input(format!("cannot serve {path:?}: {why}"));
        let kind = path.metadata().map_err(failed)?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(unfit("it is neither a file nor a block device"));
        }
        let is_device = kind.is_block_device();
        let direct = direct || is_device;
        // On a device, O_EXCL fails if it is mounted, and keeps mounts out.
        let exclusive = if is_device && !read_only { libc::O_EXCL } else { 0 };
        let flags = exclusive | if direct { libc::O_DIRECT } else { 0 };
        let mut file = File::options()
            .read(true)
            .write(!read_only)
            .custom_flags(flags)
            .open(path)
            .map_err(failed)?;
        if !locks::try_lock(&file, read_only).map_err(failed)? {
            return Err(unfit("another export or program, such as QEMU, has locked it"));
        }
        let is_qcow2 = starts_as_qcow2(&file);
        if is_qcow2 && !read_only && !raw {
            let error = unfit(
                "it is a qcow2 image, which a client would destroy by writing it as a raw disk",
            );
            return Err(error.with_help(format!(
                "{CONVERT}, or give `--raw` if it is a raw disk that holds one"
            )));
        }
        let size = file.seek(SeekFrom::End(0)).map_err(failed)?;
        let block_size = if is_device {
            ioctl_blksszget(&file).map_err(|errno| failed(errno.into()))?
        } else if direct {
            match statx(&file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN) {
                Ok(Statx { stx_dio_offset_align: needed @ SECTOR.., .. }) => needed,
                // A file system that does not say is given whole pages.
                _ => PAGE,
            }
        } else {
            SECTOR
        };
        if size == 0 || !size.is_multiple_of(block_size.into()) {
            let why = format!(
                "it has {size} bytes, and a disk has one or more whole blocks of {block_size}"
            );
            let help = if is_qcow2 { CONVERT } else { "set its size with `truncate --size`" };
            return Err(unfit(&why).with_help(help));
        }
        // A direct read always waits for the storage, and noting a read's time may wait for a journal. Only a
        // file's owner can turn that off.
        let quick_reads = !direct && fcntl_setfl(&file, OFlags::NOATIME).is_ok();
        let allocated = file.metadata().map_err(failed)?.blocks() * 512;
        Ok(Self {
            file,
            size,
            block_size,
            read_only,
            is_device,
            is_preallocated: !is_device && allocated >= size,
            quick_reads,
            syncs: Syncs::default(),
        })
    }

    /// Whether the file system or the device could do it.
    fn allocate(&self, how: FallocateFlags, offset: u64, len: u64) -> Result<bool> {
        match fallocate(&self.file, how | FallocateFlags::KEEP_SIZE, offset, len) {
            Ok(()) => Ok(true),
            Err(Errno::OPNOTSUPP) => Ok(false),
            Err(errno) => {
                Err(Error::os(format_args!("cannot clear {len} bytes at {offset}"), errno))
            }
        }
    }

    fn overwrite(&self, offset: u64, len: u64) -> Result<()> {
        for (at, len) in pieces(offset..offset + len, ZEROS.len()) {
            self.file.write_all_at(&ZEROS[..len], at).map_err(|cause| {
                Error::os(format_args!("cannot zero {len} bytes at {at}"), cause)
            })?;
        }
        Ok(())
    }

    /// Writes zeros over the blocks that hold anything else. Storage may be thin though it cannot punch holes
    /// or show them, as NFSv3 and dm-thin are.
    fn overwrite_data(&self, offset: u64, len: u64) -> Result<()> {
        let mut buffer = Aligned([0; 128 << 10]);
        for (at, len) in pieces(offset..offset + len, buffer.0.len()) {
            if self.next_data(at)? >= at + len as u64 {
                continue;
            }
            let piece = &mut buffer.0[..len];
            self.read_slice(at, piece)?;
            for run in holes::runs(piece, BLOCK).filter(|run| !run.is_zero) {
                self.overwrite(at + run.range.start as u64, run.range.len() as u64)?;
            }
        }
        Ok(())
    }
}

impl Backend for FileBackend {
    fn size(&self) -> u64 {
        self.size
    }

    fn block_size(&self) -> u32 {
        self.block_size
    }

    fn is_read_only(&self) -> bool {
        self.read_only
    }

    fn read(&self, offset: u64, into: &Exposed) -> Result<()> {
        into.read_from_file(&self.file, offset)
    }

    fn try_read(&self, offset: u64, into: &Exposed) -> bool {
        self.quick_reads && into.try_read_from_file(&self.file, offset).unwrap_or(false)
    }

    fn read_slice(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let len = into.len();
        (self.file.read_exact_at(into, offset))
            .map_err(|cause| Error::os(format_args!("cannot read {len} bytes at {offset}"), cause))
    }

    fn next_data(&self, offset: u64) -> Result<u64> {
        if self.is_device {
            return Ok(offset);
        }
        holes::next_data(&self.file, offset)
            .map_err(|cause| Error::os(format_args!("cannot look for data at {offset}"), cause))
    }

    fn write(&self, offset: u64, from: &Exposed) -> Result<()> {
        from.write_to_file(&self.file, offset)
    }

    fn sync(&self) -> Result<()> {
        if self.read_only { Ok(()) } else { self.syncs.run(|| self.file.sync_data()) }
    }

    fn write_zeroes(&self, offset: u64, len: u64) -> Result<()> {
        if self.allocate(FallocateFlags::ZERO_RANGE, offset, len)? {
            return Ok(());
        }
        self.overwrite(offset, len)
    }

    fn zero_thinly(&self, offset: u64, len: u64) -> Result<()> {
        if self.next_data(offset)? >= offset + len {
            return Ok(());
        }
        let is_done = if self.is_preallocated {
            len >= LEAST_ZERO_RANGE && self.allocate(FallocateFlags::ZERO_RANGE, offset, len)?
        } else {
            // On a device this is no discard: it succeeds only if the device promises zeros.
            self.allocate(FallocateFlags::PUNCH_HOLE, offset, len)?
        };
        if is_done { Ok(()) } else { self.overwrite_data(offset, len) }
    }

    fn discard(&self, offset: u64, len: u64) -> Result<()> {
        if !self.is_device {
            return self.allocate(FallocateFlags::PUNCH_HOLE, offset, len).map(drop);
        }
        // On a device, punching a hole means writing zeros, which many that can discard cannot do.
        match sys::discard(&self.file, offset, len) {
            Err(cause) if cause.raw_os_error() != Some(libc::EOPNOTSUPP) => {
                Err(Error::os(format_args!("cannot discard {len} bytes at {offset}"), cause))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn a_failed_sync_is_never_forgotten() {
        let syncs = Syncs::default();
        syncs.run(|| Ok(())).unwrap();
        for result in [Err(Errno::NOSPC.into()), Ok(())] {
            assert_eq!(syncs.run(|| result).unwrap_err().raw_os_error(), Some(libc::ENOSPC));
        }
    }
}
