//! Where an upload comes from: a local file, device or pipe.
//!
//! Its reads block. It polls a pipe, so that a watcher can end the wait.

use std::{
    fmt,
    fs::{File, Metadata},
    io::{self, Read, Seek, SeekFrom},
    num::NonZeroU64,
    os::unix::fs::{FileExt, FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use pinwise::{Error, Result};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::OFlags,
    io::Errno,
};

use crate::{
    device::{self, DirectReader},
    holes,
    place::Place,
    reread::{Reread, changed},
    rules, stdio,
    writers::WriterWatch,
};

/// How long a silent pipe keeps the watcher waiting.
const POLL_PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// The local end of a `put`: a file, a device or a pipe, from where it stands to its end.
///
/// Reading it fails if it changes meanwhile, so the bytes are right once a read has returned 0. To show
/// that, a file's size and times are watched, and a file or a block device is read a second time at its
/// end. A large file that nobody has open for writing is read once, and fails if anyone opens it so.
/// Anything else is a stream, which is read once and cannot seek.
pub struct Source {
    path: PathBuf,
    input: Reread<Input>,
}

type Watcher = Box<dyn FnMut(u64) -> io::Result<()> + Send>;

struct Input {
    file: File,
    /// As it was opened.
    metadata: Metadata,
    /// `None` for a stream.
    len: Option<u64>,
    origin: u64,
    position: u64,
    watcher: Watcher,
    /// For a block device.
    direct: Option<DirectReader>,
    /// No second reading will tell a `chmod` or a new link from a write.
    is_read_once: bool,
    /// It stands in for the second reading.
    writers: Option<WriterWatch>,
}

/// What a write changes, unless the writer sets the time back.
fn content_stamp(file: &Metadata) -> impl PartialEq {
    (file.len(), file.mtime(), file.mtime_nsec())
}

/// With `ctime`, which nobody can set back, but which `chmod`, `ln` and `mv` change too.
fn stamp(file: &Metadata) -> impl PartialEq {
    (content_stamp(file), file.ctime(), file.ctime_nsec())
}

impl Input {
    fn new(mut file: File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        if metadata.is_dir() {
            return Err(Errno::ISDIR.into());
        }
        let mut origin = 0;
        let mut end = None;
        let mut direct = None;
        if metadata.file_type().is_block_device() {
            direct = Some(DirectReader::new(&file)?);
            origin = file.stream_position()?;
            end = Some(file.seek(SeekFrom::End(0))?);
            file.seek(SeekFrom::Start(origin))?;
        } else if metadata.is_file() && !is_generated(&file, &metadata)? {
            origin = file.stream_position()?;
            end = Some(metadata.len());
        }
        let len = end.map(|end| end.saturating_sub(origin));
        Ok(Self {
            writers: len.and_then(|_| WriterWatch::start(&file, &metadata)),
            file,
            metadata,
            len,
            origin,
            position: origin,
            watcher: Box::new(|_| Ok(())),
            direct,
            is_read_once: false,
        })
    }

    /// Whether a regular file's size or times show a change. A device and a stream have none that do.
    fn has_changed(&self) -> io::Result<bool> {
        if self.len.is_none() || !self.metadata.is_file() {
            return Ok(false);
        }
        let now = self.file.metadata()?;
        if self.is_read_once {
            Ok(stamp(&now) != stamp(&self.metadata))
        } else {
            Ok(content_stamp(&now) != content_stamp(&self.metadata))
        }
    }

    /// The next read notices if the file has changed meanwhile.
    fn pass_hole(&mut self, block: u64) -> io::Result<u64> {
        let Some(len) = self.len.filter(|_| self.metadata.is_file()) else { return Ok(0) };
        let data = holes::next_data(&self.file, self.position)?.min(self.origin + len);
        let skipped = data.saturating_sub(self.position) / block * block;
        self.position = self.file.seek(SeekFrom::Start(self.position + skipped))?;
        Ok(skipped)
    }

    fn report(&mut self) -> io::Result<()> {
        (self.watcher)(self.position.saturating_sub(self.origin))
    }
}

/// Whether its size says nothing of its bytes, as in `/proc` and `/sys`.
fn is_generated(file: &File, metadata: &Metadata) -> io::Result<bool> {
    let last = metadata.len().saturating_sub(1);
    let found = match file.read_at(&mut [0; 2], last) {
        Err(cause) if cause.kind() == io::ErrorKind::NotSeekable => return Ok(true),
        found => found? as u64,
    };
    // A file that has just been written is no such file: its first read will fail.
    Ok(last + found != metadata.len() && stamp(&file.metadata()?) == stamp(metadata))
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.len.is_none()
            && poll(&mut [PollFd::new(&self.file, PollFlags::IN)], Some(&POLL_PERIOD))? == 0
        {
            self.report()?;
        }
        let count = match &mut self.direct {
            Some(direct) => {
                let count = direct.read_at(buffer, self.position)?;
                // The file's offset stays the truth for a relative seek.
                self.file.seek_relative(count as i64)?;
                count
            }
            None => self.file.read(buffer)?,
        };
        self.position += count as u64;
        if self.has_changed()? {
            return Err(changed());
        }
        if let Some(writers) = self.writers.as_ref().filter(|_| count == 0) {
            writers.check(&self.file)?;
        }
        // Also at the end: Ctrl-C ends whatever feeds a pipe, and that must not pass for the end of the data.
        self.report()?;
        Ok(count)
    }
}

impl Seek for Input {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        // A character device may accept a seek and ignore it.
        if self.len.is_none() {
            return Err(Errno::SPIPE.into());
        }
        if let Some(direct) = &mut self.direct {
            direct.discard_buffer();
        }
        self.position = self.file.seek(to)?;
        Ok(self.position)
    }
}

fn open(path: &Path) -> Result<File> {
    let place = Place::find(path)?;
    if place.metadata()?.is_some_and(|found| found.file_type().is_block_device()) {
        return device::open_source(&place);
    }
    place.open(OFlags::RDONLY).map_err(|errno| Error::os("it cannot be opened", errno))
}

impl Source {
    /// It refuses a directory, a device that is mounted for writing, and another user's link in a sticky directory.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file =
            open(path).map_err(|error| error.context(format_args!("cannot read {path:?}")))?;
        Self::new(Ok(file), path)
    }

    /// Standard input, from where it stands. Its [path](Self::path) is `-`. It fails if the
    /// process was started with that closed.
    pub fn stdin() -> Result<Self> {
        Self::new(stdio::input(), "-".as_ref())
    }

    pub(crate) fn new(file: io::Result<File>, path: &Path) -> Result<Self> {
        let input = (file.and_then(Input::new))
            .map_err(|cause| Error::os(format_args!("cannot read {path:?}"), cause))?;
        let mut input = Reread::new(input);
        input.pass_hole = Input::pass_hole;
        if input.source.writers.is_some() {
            input.origin = None;
        }
        Ok(Self { path: path.into(), input })
    }

    /// Leaves out the second reading. A change to a device then goes unnoticed, as does one that leaves
    /// a file's size and times as they were. And a `chmod`, `ln` or `mv` of the file counts as a change.
    #[must_use]
    pub fn read_once(mut self) -> Self {
        self.input.origin = None;
        self.input.source.is_read_once = true;
        self.input.source.writers = None;
        self
    }

    /// Calls `watcher` with the offset from the start after each read, and ten times a second while a
    /// stream is silent. Its error fails the read.
    #[must_use]
    pub fn watch(mut self, watcher: impl FnMut(u64) -> io::Result<()> + Send + 'static) -> Self {
        self.input.source.watcher = Box::new(watcher);
        self
    }

    /// If it stands in a file's hole, moves on by as many whole blocks of this size as lie in that, and
    /// returns their bytes. They count as zeros that were read.
    pub fn skip_hole(&mut self, block: NonZeroU64) -> io::Result<u64> {
        self.input.skip_hole(block.get())
    }

    /// The path that it was opened by.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its bytes from where it stood at first, or `None` for a stream.
    pub fn size(&self) -> Option<u64> {
        self.input.source.len
    }

    /// The permissions for a new copy: its own less the umask. A block device's image is private, as
    /// the copy will not belong to the device's group.
    pub fn mode(&self) -> u32 {
        let metadata = &self.input.source.metadata;
        let allowed = match metadata.file_type() {
            kind if kind.is_file() => 0o777,
            kind if kind.is_block_device() => rules::PRIVATE,
            _ => 0o666,
        };
        metadata.mode() & allowed & !rules::umask()
    }
}

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.input.read(buffer)
    }
}

/// It can go back to what it has read, unless it is a stream.
impl Seek for Source {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.input.seek(to)
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Source").field("path", &self.path).field("size", &self.size()).finish()
    }
}
