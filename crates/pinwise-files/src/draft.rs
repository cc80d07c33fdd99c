//! A new file that takes a name's place once it is whole and durable.
//!
//! It creates, links, renames and removes names in the target's directory, and nowhere else.

use std::{fs::File, os::fd::AsRawFd, path::Path};

use pinwise::{Error, Result};
use rustix::{
    fs::{AtFlags, CWD, Mode, OFlags, fsync, getxattr, linkat, openat, renameat, syncfs, unlinkat},
    io::Errno,
};

use crate::{Maker, place::Place, rights::Rights, rules};

/// What is needed to put a draft in place. Dropped, it leaves nothing.
#[derive(Debug)]
pub(crate) struct Draft {
    place: Place,
    /// Where the file system allows, a draft has no name until the end. Then not even SIGKILL leaves it behind.
    name: Option<String>,
    /// The rights of the file that it replaces.
    rights: Option<Rights>,
    /// Whom its name tells of, in a copy of a tree.
    maker: Option<Maker>,
}

pub(crate) fn in_proc(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// Whether a file with no name would get the right mode there, and could be linked later.
pub(crate) fn has_unnamed_files(directory: &File) -> bool {
    // Before Linux 6.0, O_TMPFILE ignores the umask on a file system that has no ACLs.
    let default_acl = getxattr(in_proc(directory), "system.posix_acl_default", &mut [0u8; 0][..]);
    default_acl != Err(Errno::OPNOTSUPP) && Path::new(&in_proc(directory)).exists()
}

fn unnamed(directory: &File, mode: Mode) -> Option<File> {
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    openat(directory, ".", flags, mode).ok().map(File::from)
}

pub(crate) fn sync_error(cause: impl Into<std::io::Error>) -> Error {
    Error::os("the sync failed", cause)
}

impl Draft {
    /// With no file to replace it has `mode`, less the umask or as the directory's default ACL says.
    pub(crate) fn create(place: Place, mode: u32) -> Result<(Self, File)> {
        let may_be_unnamed = has_unnamed_files(&place.directory);
        Self::start(place, mode, may_be_unnamed, None)
    }

    pub(crate) fn start(
        place: Place,
        mode: u32,
        may_be_unnamed: bool,
        maker: Option<Maker>,
    ) -> Result<(Self, File)> {
        let rights = Rights::of_replaceable(&place)?;
        // Nobody may open the draft who could not open the old file.
        let mode = Mode::from_raw_mode(if rights.is_some() { rules::PRIVATE } else { mode });
        let mut draft = Self { place, name: None, rights, maker };
        let file = match may_be_unnamed.then(|| unnamed(&draft.place.directory, mode)).flatten() {
            Some(file) => file,
            None => draft.named(mode)?,
        };
        if let Some(rights) = &draft.rights {
            rights.give_owners(&file)?;
        }
        Ok((draft, file))
    }

    fn new_name(&self) -> String {
        self.maker.as_ref().map_or_else(rules::draft_name, Maker::draft_name)
    }

    fn named(&mut self, mode: Mode) -> Result<File> {
        let name = self.new_name();
        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = openat(&self.place.directory, &name, flags, mode).map_err(|errno| {
            let error = Error::os("no draft can be made in its directory", errno);
            match errno {
                Errno::ACCESS | Errno::PERM => error.with_help(
                    "copy to a directory that you may write, or overwrite a file that exists in place \
                     with `get URL - >FILE`",
                ),
                _ => error,
            }
        })?;
        self.name = Some(name);
        Ok(file.into())
    }

    fn link(&self, file: &File, name: impl AsRef<Path>) -> Result<(), Errno> {
        linkat(CWD, in_proc(file), &self.place.directory, name.as_ref(), AtFlags::SYMLINK_FOLLOW)
    }

    /// Gives `file`, whose bytes are synced, the target's name in one step, if it has no name and replaces
    /// nothing. Its link count is then still to be synced.
    pub(crate) fn link_if_new(&self, file: &File) -> bool {
        self.name.is_none() && self.rights.is_none() && self.link(file, &self.place.name).is_ok()
    }

    /// Gives `file` the target's rights, and a name of its own. Both must be durable before the rename is.
    pub(crate) fn prepare(&mut self, file: &File) -> Result<()> {
        // The target may have been protected, linked or made during the copy.
        if let Some(rights) = Rights::of_replaceable(&self.place)?.or(self.rights.take()) {
            rights.give_access(file)?;
        }
        if self.name.is_none() {
            let name = self.new_name();
            // A link cannot replace a name, so the draft gets its own first.
            self.link(file, &name)
                .map_err(|errno| Error::os("the draft cannot be given a name", errno))?;
            self.name = Some(name);
        }
        Ok(())
    }

    pub(crate) fn rename(&mut self) -> Result<()> {
        let name = self.name.as_ref().expect("it has been prepared");
        let directory = &self.place.directory;
        renameat(directory, name, directory, &self.place.name)
            .map_err(|errno| Error::os("the draft cannot take its place", errno))?;
        self.name = None;
        Ok(())
    }

    /// Puts `file`, whose bytes are written back, in the target's place.
    pub(crate) fn publish(mut self, file: &File) -> Result<()> {
        self.prepare(file)?;
        // Its bytes, its rights and its link count must be durable before the rename is.
        file.sync_all().map_err(sync_error)?;
        self.rename()?;
        sync_directory(&self.place.directory, file).map_err(|errno| {
            Error::os("it has the new bytes, but the sync of its directory failed", errno)
        })
    }
}

/// A directory that cannot be read or synced by itself is synced with its whole file system.
fn sync_directory(directory: &File, file: &File) -> Result<(), Errno> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    match openat(directory, ".", flags, Mode::empty()).and_then(fsync) {
        Err(Errno::ACCESS | Errno::INVAL) => syncfs(file),
        synced => synced,
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            // The copy has failed already, and that is the error to tell.
            let _ = unlinkat(&self.place.directory, name, AtFlags::empty());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, io::Write};

    use super::*;

    #[test]
    fn a_draft_with_a_name_is_published_or_removed() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        for publish in [false, true] {
            let mut draft =
                Draft { place: Place::find(&path).unwrap(), name: None, rights: None, maker: None };
            let mut file = draft.named(Mode::RWXU).unwrap();
            file.write_all(b"new").unwrap();
            if publish {
                draft.publish(&file).unwrap();
            } else {
                drop(draft);
            }
            assert_eq!(fs::read_dir(&folder).unwrap().count(), usize::from(publish));
        }
        assert_eq!(fs::read(path).unwrap(), b"new");
    }
}
