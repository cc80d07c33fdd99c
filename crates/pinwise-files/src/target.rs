//! Where a download goes: a draft of a local file, or a device or a pipe in place.
//!
//! Its writes and syncs block.

use std::{
    fs::{File, Metadata},
    io::{self, Seek, SeekFrom, Write},
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::Path,
};

use pinwise::{Error, Result};
use rustix::{
    fs::{FallocateFlags, OFlags, fallocate, fsync},
    io::Errno,
};

use crate::{
    appender::Appender,
    device,
    draft::{Draft, sync_error},
    holes::{self, BLOCK, ZEROS},
    place::Place,
    rules, stdio, writeback,
};

/// How much is written before the storage is told to start on it: a quarter of the copy so far, within these
/// bounds. So a small copy overlaps with its writeback too.
const LEAST_BATCH: u64 = 256 << 10;
const MOST_BATCH: u64 = 2 << 20;
/// Fewer zeros amid data are written, as each hole costs a system call, an extent and a request to the storage.
const LEAST_HOLE: usize = 32 << 10;
/// A device zeroes a range while the caller waits, so fewer zeros go faster through the page cache.
const LEAST_DEVICE_HOLE: u64 = 1 << 20;

/// The local end of a `get`.
///
/// For a regular file the bytes go to a draft in the same directory, and the file stays as it was until
/// [`finish`](Self::finish). Dropping the target removes the draft. A device, a pipe and an open
/// descriptor such as `/dev/stdout` are written in place.
#[derive(Debug)]
pub struct Target {
    file: File,
    /// What errors call it.
    label: String,
    draft: Option<Draft>,
    /// Only for a draft.
    appender: Appender,
    written: u64,
    /// The bytes since writeback was last started.
    dirty: u64,
    /// The first write that failed. It is not known how much of it was done, so nothing may follow it.
    outcome: Result<()>,
}

fn is_standard_output(found: &Metadata) -> bool {
    let output = stdio::output().and_then(|output| output.metadata());
    output.is_ok_and(|output| output.dev() == found.dev() && output.ino() == found.ino())
}

fn open(path: &Path, mode: u32) -> Result<(Option<Draft>, File)> {
    let place = Place::find(path)?;
    let file = match place.metadata()? {
        // Opening it anew would lose its offset, and what the shell has appended to.
        Some(found) if place.is_descriptor && is_standard_output(&found) => stdio::output(),
        Some(found) if found.file_type().is_block_device() => Ok(device::open_target(&place)?),
        Some(_) if place.is_descriptor => {
            place.open(OFlags::WRONLY | OFlags::TRUNC).map_err(Into::into)
        }
        Some(found) if !found.is_file() => place.open(OFlags::WRONLY).map_err(Into::into),
        _ => return Draft::create(place, mode & 0o777).map(|(draft, file)| (Some(draft), file)),
    };
    Ok((None, file.map_err(|cause| Error::os("it cannot be opened", cause))?))
}

/// Names the target in `error`. A local file that no draft can replace can still be written in place.
fn cannot_write(label: &str, mut error: Error) -> Error {
    if error.help() == Some(rules::ANOTHER_NAME) {
        error = error
            .with_help("copy to another name, or overwrite it in place with `get URL - >FILE`");
    }
    error.context(format_args!("cannot write {label}"))
}

impl Target {
    /// A new file gets `mode` as `open(2)` gives it: less the umask, or under the directory's default
    /// ACL. A replaced one keeps its owner, group, permissions, ACL and extended attributes.
    ///
    /// It refuses a file that is write-protected, locked or has other hard links, or whose owner or
    /// attributes this process cannot give to a new one. It also refuses a mounted or locked device, a link that
    /// leads nowhere, and another user's link in a sticky directory.
    pub fn create(path: impl AsRef<Path>, mode: u32) -> Result<Self> {
        let label = format!("{:?}", path.as_ref());
        let (draft, file) =
            open(path.as_ref(), mode).map_err(|error| cannot_write(&label, error))?;
        Ok(Self::new(file, label, draft))
    }

    fn new(file: File, label: String, draft: Option<Draft>) -> Self {
        Self {
            file,
            label,
            draft,
            appender: Appender::default(),
            written: 0,
            dirty: 0,
            outcome: Ok(()),
        }
    }

    /// Standard output, from where it stands. It fails if the process was started with that closed.
    pub fn stdout() -> Result<Self> {
        let file = stdio::output().map_err(|e| Error::os("cannot write to standard output", e))?;
        Ok(Self::new(file, "to standard output".into(), None))
    }

    /// Whether the bytes go to a draft, so that a failure leaves the target as it was.
    pub fn has_draft(&self) -> bool {
        self.draft.is_some()
    }

    /// Whether it is a block device, which a failure leaves partly written.
    pub fn is_block_device(&self) -> bool {
        self.file.metadata().is_ok_and(|found| found.file_type().is_block_device())
    }

    /// Whether what the process prints would end up in the copy.
    pub fn is_stdout(&self) -> bool {
        self.file.metadata().is_ok_and(|found| is_standard_output(&found))
    }

    fn failed(&self, cause: impl Into<io::Error>) -> Error {
        Error::os(format_args!("cannot write {}", self.label), cause)
    }

    /// Runs a step that writes, unless an earlier one has failed.
    fn step<T>(&mut self, step: impl FnOnce(&mut Self) -> io::Result<T>) -> Result<T> {
        self.outcome.clone()?;
        let outcome = step(self).map_err(|cause| self.failed(cause));
        outcome.inspect_err(|error| self.outcome = Err(error.clone()))
    }

    fn flush(&mut self) -> Result<()> {
        self.step(|target| target.appender.flush(&target.file))
    }

    /// Fails if it is a block device with no room for `len` more bytes, before any is overwritten. A draft
    /// is written faster once it knows of them.
    pub fn check_room(&mut self, len: u64) -> Result<()> {
        if self.has_draft() {
            self.appender.expect(&self.file, len);
            return Ok(());
        }
        match self.room().map_err(|cause| self.failed(cause))? {
            Some(room) if room < len => {
                let label = &self.label;
                let why =
                    format_args!("cannot write {label}: it has room for {room} bytes of {len}");
                Err(Error::os(why, Errno::NOSPC))
            }
            _ => Ok(()),
        }
    }

    fn room(&mut self) -> io::Result<Option<u64>> {
        if !self.file.metadata()?.file_type().is_block_device() {
            return Ok(None);
        }
        let position = self.file.stream_position()?;
        let size = self.file.seek(SeekFrom::End(0))?;
        self.file.seek(SeekFrom::Start(position))?;
        Ok(Some(size.saturating_sub(position)))
    }

    /// Appends all of `bytes`. For a draft, a failure may be told only by a later call. After one, all
    /// further writes and [`finish`](Self::finish) fail too.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.step(|target| match target.draft {
            Some(_) => target.appender.write(&target.file, bytes),
            None => target.file.write_all(bytes),
        })?;
        self.written += bytes.len() as u64;
        self.dirty += bytes.len() as u64;
        if self.dirty >= (self.written / 4).clamp(LEAST_BATCH, MOST_BATCH) {
            writeback::start(&self.file);
            self.dirty = 0;
        }
        Ok(())
    }

    /// Has the storage start on all that has been appended, so that other work before
    /// [`finish`](Self::finish) overlaps with that.
    pub fn start_writeback(&mut self) -> Result<()> {
        self.flush()?;
        writeback::start(&self.file);
        self.dirty = 0;
        Ok(())
    }

    /// As [`write`](Self::write), but in a draft runs of zeros become holes: those of 32 KiB or more, and
    /// whole blocks at either end of `bytes`, which may be part of a longer run.
    pub fn write_sparse(&mut self, bytes: &[u8]) -> Result<()> {
        if self.draft.is_none() {
            return self.write(bytes);
        }
        let mut done = 0;
        for run in holes::runs(bytes, BLOCK).filter(|run| run.is_zero) {
            let zeros = run.range;
            if zeros.len() >= LEAST_HOLE || zeros.start == 0 || zeros.end == bytes.len() {
                self.write(&bytes[done..zeros.start])?;
                self.write_zeros(zeros.len() as u64)?;
                done = zeros.end;
            }
        }
        self.write(&bytes[done..])
    }

    /// Appends `len` zeros. In a draft they are a hole, and a block device may free their storage.
    pub fn write_zeros(&mut self, len: u64) -> Result<()> {
        if self.step(|target| target.skip(len))? {
            self.written += len;
            return Ok(());
        }
        for at in (0..len).step_by(ZEROS.len()) {
            self.write(&ZEROS[..(len - at).min(ZEROS.len() as u64) as usize])?;
        }
        Ok(())
    }

    /// Moves past `len` bytes if they can be made zeros without writing them, and says whether it did.
    fn skip(&mut self, len: u64) -> io::Result<bool> {
        if self.has_draft() {
            return self.appender.skip(&self.file, len).map(|()| true);
        }
        if len < LEAST_DEVICE_HOLE || !self.is_block_device() {
            return Ok(false);
        }
        // Unlike a discard, this succeeds only if the device promises zeros. After any failure they
        // are written, which shows a real fault.
        let how = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let position = self.file.stream_position()?;
        if fallocate(&self.file, how, position, len).is_err() {
            return Ok(false);
        }
        self.file.seek_relative(i64::try_from(len).map_err(|_| Errno::FBIG)?)?;
        Ok(true)
    }

    /// Makes the bytes durable and gives their number. A draft takes the file's place, and the
    /// directory is synced.
    pub fn finish(mut self) -> Result<u64> {
        self.flush()?;
        let Self { file, label, draft, written, .. } = self;
        let finished = match draft {
            Some(draft) => complete(&file, written).and_then(|()| draft.publish(&file)),
            None => sync_in_place(&file),
        };
        finished.map_err(|error| cannot_write(&label, error))?;
        Ok(written)
    }
}

fn complete(draft: &File, len: u64) -> Result<()> {
    // It may end in a hole, or short of what was allocated ahead.
    draft.set_len(len).map_err(|cause| Error::os("its size cannot be set", cause))?;
    // Before it gets a name, so that the sync which follows that is short.
    writeback::complete(draft).map_err(sync_error)
}

/// Only the sync tells of a device's failed writes, as they go through the page cache.
fn sync_in_place(file: &File) -> Result<()> {
    match fsync(file) {
        // A pipe, a socket or a terminal keeps nothing.
        Err(Errno::INVAL) => Ok(()),
        synced => synced.map_err(sync_error),
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, mem};

    use super::*;

    #[test]
    fn a_draft_whose_write_has_failed_is_never_published() {
        let steps: [fn(&mut Target) -> Result<()>; 4] = [
            |target| target.write(&[1; 100_000]),
            |target| target.write_sparse(&[1; 100_000]),
            |target| target.write_zeros(100_000),
            Target::start_writeback,
        ];
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        fs::write(&path, "old").unwrap();
        for step in steps {
            let mut target = Target::create(&path, 0o666).unwrap();
            target.write(b"new").unwrap();
            // The disk is full for one call.
            let full = File::options().write(true).open("/dev/full").unwrap();
            let draft = mem::replace(&mut target.file, full);
            step(&mut target).unwrap_err();
            target.file = draft;
            target.write(b"more").unwrap_err();
            let error = target.finish().unwrap_err();
            assert_eq!(error.raw_os_error(), Some(Errno::NOSPC.raw_os_error()), "{error}");
            assert_eq!(fs::read(&path).unwrap(), b"old");
            assert_eq!(folder.path().read_dir().unwrap().count(), 1);
        }
    }
}
