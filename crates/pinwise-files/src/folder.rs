//! A local folder, for a copy of a tree.
//!
//! All is done by the folder's descriptor and one name, and no link is followed. So nothing that is
//! made, swapped or renamed during the copy can lead out of the tree. Its calls block.

use std::{
    ffi::{OsStr, OsString},
    fs::{File, Metadata},
    io,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::Path,
    sync::{Arc, OnceLock},
    time::SystemTime,
};

use pinwise::{Error, Result};
use rustix::{
    fs::{
        self, AtFlags, Dir, Mode, OFlags, Stat, Timespec, Timestamps, mkdirat, readlinkat,
        renameat, symlinkat, unlinkat, utimensat,
    },
    io::Errno,
};

use crate::{
    Maker, Source, Unsynced,
    draft::{self, Draft},
    place::Place,
    unsynced::Volume,
};

/// The times that a copy keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Times {
    /// When the file was last read.
    pub accessed: SystemTime,
    /// When its contents last changed.
    pub modified: SystemTime,
}

impl Times {
    /// Seconds since 1970, which may be negative, and the nanoseconds after those.
    pub fn split(time: SystemTime) -> (i64, u32) {
        const BILLION: i128 = 1_000_000_000;
        let nanoseconds = match time.duration_since(SystemTime::UNIX_EPOCH) {
            Ok(since) => since.as_nanos() as i128,
            Err(before) => -(before.duration().as_nanos() as i128),
        };
        (nanoseconds.div_euclid(BILLION) as i64, nanoseconds.rem_euclid(BILLION) as u32)
    }

    pub(crate) fn stamps(self) -> Timestamps {
        let stamp = |time| {
            let (seconds, nanoseconds) = Self::split(time);
            Timespec { tv_sec: seconds, tv_nsec: nanoseconds.into() }
        };
        Timestamps { last_access: stamp(self.accessed), last_modification: stamp(self.modified) }
    }
}

pub(crate) fn times_error(errno: Errno) -> Error {
    Error::os("its times cannot be set", errno)
}

/// An open folder. Clones share one descriptor.
#[derive(Clone, Debug)]
pub struct Folder {
    /// Open with `O_PATH`.
    directory: Arc<File>,
    volume: Volume,
    /// Asked at the first draft.
    has_unnamed_files: OnceLock<bool>,
}

impl Folder {
    fn new(directory: Arc<File>) -> Result<Self> {
        let volume = Volume::of(&directory).map_err(|e| Error::os("it cannot be examined", e))?;
        Ok(Self { directory, volume, has_unnamed_files: OnceLock::new() })
    }

    /// The folder that holds what `path` leads to, and its name there, which may be missing. Links are
    /// followed as by [`Target`](crate::Target).
    pub fn holding(path: &Path) -> Result<(Self, OsString)> {
        let place = Place::find(path)?;
        Ok((Self::new(place.directory)?, place.name))
    }

    /// As [`holding`](Self::holding), but a last name that is a link stands for itself.
    pub fn holding_link(path: &Path) -> Result<(Self, OsString)> {
        match (path.parent(), path.file_name()) {
            // `Path` overlooks a final `/` or `/.`, after which a link is followed.
            (Some(parent), Some(name))
                if path.as_os_str().as_bytes().ends_with(name.as_bytes()) =>
            {
                Ok((Self::holding(&parent.join("."))?.0, name.into()))
            }
            _ => Self::holding(path),
        }
    }

    fn place(&self, name: &OsStr) -> Place {
        assert!(!name.as_bytes().contains(&b'/'), "a name in a folder has no slash");
        Place { directory: self.directory.clone(), name: name.into(), is_descriptor: false }
    }

    /// What has the name, if anything does.
    pub fn stat(&self, name: &OsStr) -> Result<Option<Stat>> {
        match fs::statat(&self.directory, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            found => found.map(Some).map_err(|errno| Error::os("it cannot be examined", errno)),
        }
    }

    /// The folder of that name. A link is refused.
    pub fn enter(&self, name: &OsStr) -> Result<Self> {
        let opened = self.place(name).open(OFlags::PATH | OFlags::DIRECTORY);
        Self::new(opened.map_err(|errno| Error::os("the folder cannot be opened", errno))?.into())
    }

    fn open_for_reading(&self) -> Result<File, Errno> {
        self.place(".".as_ref()).open(OFlags::RDONLY | OFlags::DIRECTORY)
    }

    /// Its names, without `.` and `..`.
    pub fn names(&self) -> Result<impl Iterator<Item = Result<OsString>> + use<>> {
        let failed = |errno| Error::os("the folder cannot be listed", errno);
        let entries = self.open_for_reading().and_then(Dir::new).map_err(failed)?;
        let names = entries.map(move |entry| {
            Ok(OsStr::from_bytes(entry.map_err(failed)?.file_name().to_bytes()).to_owned())
        });
        Ok(names.filter(|name| !name.as_ref().is_ok_and(|name| name == "." || name == "..")))
    }

    /// Makes a folder with `mode`, less the umask or as the default ACL says.
    pub fn make_folder(&self, name: &OsStr, mode: u32) -> Result<()> {
        mkdirat(&self.directory, name, Mode::from_raw_mode(mode))
            .map_err(|errno| Error::os("the folder cannot be made", errno))
    }

    /// Removes a file, a link or an empty folder.
    pub fn remove(&self, name: &OsStr, is_folder: bool) -> Result<()> {
        let flags = if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        unlinkat(&self.directory, name, flags)
            .map_err(|errno| Error::os(format_args!("{name:?} cannot be removed"), errno))
    }

    /// The target of a symbolic link.
    pub fn read_link(&self, name: &OsStr) -> Result<OsString> {
        let target = readlinkat(&self.directory, name, Vec::new())
            .map_err(|errno| Error::os("the link cannot be read", errno))?;
        Ok(OsString::from_vec(target.into_bytes()))
    }

    /// Makes a symbolic link, unless the name is taken.
    pub fn make_link(&self, name: &OsStr, target: &OsStr, times: Times) -> Result<()> {
        symlinkat(target, &self.directory, name)
            .map_err(|errno| Error::os("the link cannot be made", errno))?;
        self.set_link_times(name, times)
    }

    /// Sets the times of a symbolic link itself.
    pub fn set_link_times(&self, name: &OsStr, times: Times) -> Result<()> {
        utimensat(&self.directory, name, &times.stamps(), AtFlags::SYMLINK_NOFOLLOW)
            .map_err(times_error)
    }

    /// Gives the name `to` to what has the name `from`.
    pub fn rename(&self, from: &OsStr, to: &OsStr) -> Result<()> {
        renameat(&self.directory, from, &self.directory, to)
            .map_err(|errno| Error::os("the draft cannot take its place", errno))
    }

    /// Opens a regular file, and gives what it is like now. Anything else is refused.
    pub fn source(&self, name: &OsStr) -> Result<(Source, Metadata)> {
        let failed = |cause: io::Error| Error::os("it cannot be opened", cause);
        // Without NONBLOCK, the open would wait for a pipe that has taken the name.
        let opened = self.place(name).open(OFlags::RDONLY | OFlags::NONBLOCK);
        let file = opened.map_err(|errno| failed(errno.into()))?;
        let metadata = file.metadata().map_err(failed)?;
        if !metadata.is_file() {
            return Err(Error::os("it is no longer a regular file", Errno::INVAL));
        }
        Ok((Source::new(Ok(file), name.as_ref())?, metadata))
    }

    /// Starts a draft for a regular file, by the rules of [`Target::create`](crate::Target::create).
    pub fn draft(&self, name: &OsStr, mode: u32, maker: Maker) -> Result<Unsynced> {
        let may_be_unnamed =
            *self.has_unnamed_files.get_or_init(|| draft::has_unnamed_files(&self.directory));
        let (draft, file) =
            Draft::start(self.place(name), mode & 0o777, may_be_unnamed, Some(maker))?;
        Ok(Unsynced::new(file, Some(draft), self.volume))
    }

    /// Sets its own times.
    pub fn set_times(&self, times: Times) -> Result<()> {
        utimensat(&self.directory, ".", &times.stamps(), AtFlags::empty()).map_err(times_error)
    }

    /// Sets its own mode.
    pub fn set_mode(&self, mode: u32) -> Result<()> {
        fs::chmodat(&self.directory, ".", Mode::from_raw_mode(mode), AtFlags::empty())
            .map_err(|errno| Error::os("its mode cannot be set", errno))
    }

    /// What makes its names and attributes durable once it is [published](Unsynced::publish_all). A folder
    /// that may not be read has nothing of the kind, and all file systems are synced at once.
    pub fn unsynced(&self) -> Result<Option<Unsynced>> {
        match self.open_for_reading() {
            Ok(file) => Ok(Some(Unsynced::new(file, None, self.volume))),
            Err(Errno::ACCESS) => {
                fs::sync();
                Ok(None)
            }
            Err(errno) => Err(draft::sync_error(errno)),
        }
    }
}
