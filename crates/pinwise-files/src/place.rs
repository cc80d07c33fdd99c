//! From a path to a directory and a name, past every link that is safe to follow.
//!
//! The kernel's walk will not do. A rename needs the name at the far end of the links, and
//! `fs.protected_symlinks` may be off and guards only a path's last name. So this module walks
//! with `openat`, one name at a time. It changes nothing.

use std::{
    ffi::{OsStr, OsString},
    fs::{File, Metadata},
    io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::Path,
    sync::Arc,
};

use pinwise::{Error, Result};
use rustix::{
    fs::{CWD, Mode, OFlags, PROC_SUPER_MAGIC, fstatfs, openat, readlinkat},
    io::Errno,
    process::geteuid,
};

use crate::{
    rules::{self, MAX_LINKS},
    stdio,
};

/// Where a path leads.
#[derive(Debug)]
pub(crate) struct Place {
    /// Open with `O_PATH`, so renaming what is above it changes nothing.
    pub directory: Arc<File>,
    pub name: OsString,
    /// The name is a link in `/proc`, such as `/dev/stdout` leads to. It stands for an open file,
    /// which may have no name.
    pub is_descriptor: bool,
}

/// The names in a path, last first. A final slash becomes `.`, which only a directory has.
fn names(path: &[u8]) -> Vec<OsString> {
    let mut names = Vec::new();
    if path.ends_with(b"/") {
        names.push(".".into());
    }
    for name in path.rsplit(|&byte| byte == b'/').filter(|name| !name.is_empty()) {
        names.push(OsStr::from_bytes(name).into());
    }
    names
}

fn start(path: &str) -> io::Result<Arc<File>> {
    Ok(Arc::new(openat(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?.into()))
}

fn path_error(cause: impl Into<io::Error>) -> Error {
    Error::os("the path cannot be followed", cause)
}

impl Place {
    /// Only the last name may be missing, and not if a link gave it.
    pub(crate) fn find(path: &Path) -> Result<Self> {
        let directory = start(if path.is_absolute() { "/" } else { "." }).map_err(path_error)?;
        let mut place = Self { directory, name: OsString::new(), is_descriptor: false };
        let mut left = names(path.as_os_str().as_bytes());
        let mut links = 0;
        let mut ends_in_link = false;
        while let Some(name) = left.pop() {
            place.name = name;
            place.is_descriptor = false;
            let mut found = match place.open_component(left.is_empty()) {
                Err(Errno::NOENT) if left.is_empty() && ends_in_link => {
                    return Err(rules::dangling());
                }
                Err(Errno::NOENT) if left.is_empty() => return Ok(place),
                found => found.map_err(path_error)?,
            };
            let metadata = found.metadata().map_err(path_error)?;
            if metadata.is_symlink() {
                links += 1;
                if links > MAX_LINKS {
                    return Err(path_error(Errno::LOOP));
                }
                if fstatfs(&found).map_err(path_error)?.f_type != PROC_SUPER_MAGIC {
                    ends_in_link |= left.is_empty();
                    left.extend(place.follow(&found, &metadata)?);
                    continue;
                }
                // Only the kernel can follow such a link: its text may be `pipe:[7]`.
                place.is_descriptor = true;
                found = place.open(OFlags::PATH).map_err(path_error)?;
                place.check_standard_stream(&found)?;
            }
            if left.is_empty() {
                return Ok(place);
            }
            place.directory = Arc::new(found);
        }
        Err(path_error(Errno::NOENT))
    }

    /// Moves to where the link's target starts, and gives the target's names.
    fn follow(&mut self, link: &File, metadata: &Metadata) -> Result<Vec<OsString>> {
        let directory = self.directory.metadata().map_err(path_error)?;
        let trusted = [geteuid().as_raw(), directory.uid()].contains(&metadata.uid());
        rules::check_link(self.name.as_ref(), directory.mode(), trusted)?;
        // By its descriptor, so that it is the link that was checked.
        let target = readlinkat(link, "", Vec::new()).map_err(path_error)?;
        if target.as_bytes().starts_with(b"/") {
            self.directory = start("/").map_err(path_error)?;
        }
        Ok(names(target.as_bytes()))
    }

    /// It does not follow a link that has taken the name since.
    pub(crate) fn open(&self, mut flags: OFlags) -> Result<File, Errno> {
        flags |= OFlags::CLOEXEC | OFlags::NOCTTY;
        flags.set(OFlags::NOFOLLOW, !self.is_descriptor);
        openat(&self.directory, &self.name, flags, Mode::empty()).map(File::from)
    }

    /// What is there now, if anything.
    pub(crate) fn metadata(&self) -> Result<Option<Metadata>> {
        match self.open(OFlags::PATH) {
            Err(Errno::NOENT) => Ok(None),
            found => found.map_err(path_error)?.metadata().map(Some).map_err(path_error),
        }
    }

    /// Opens the name with `O_PATH`. Only `O_DIRECTORY` makes that trigger an automount.
    fn open_component(&self, is_last: bool) -> Result<File, Errno> {
        if is_last {
            return self.open(OFlags::PATH);
        }
        match self.open(OFlags::PATH | OFlags::DIRECTORY) {
            // It may be a link.
            Err(Errno::NOTDIR) => self.open(OFlags::PATH),
            opened => opened,
        }
    }

    /// Fails if the place is `/dev/stdin` or the like, and that stream was closed.
    fn check_standard_stream(&self, found: &File) -> Result<()> {
        let Some(descriptor) = self.name.to_str().and_then(|name| name.parse().ok()) else {
            return Ok(());
        };
        stdio::check_open(descriptor, found).map_err(path_error)
    }
}
