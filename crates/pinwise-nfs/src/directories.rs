//! Making directories, and removing names.
//!
//! These calls must not run twice. After a lost reply each looks at what has become of its name.

use std::{os::unix::ffi::OsStrExt, path::Path};

use pinwise::{Error, Result};
use rustix::io::Errno;

use crate::{
    Client, Entry, Kind,
    client::attempt,
    listing::{Listing, Room},
    operation::{Detail, Handle, MAX_PATH, MakeDirectory, Name, Remove},
    paths::{Last, not_a_directory, shown},
    status::{self, unless_missing},
    waiting::{RetryDeadline, lost_reply},
};

/// A deeper tree has paths that are too long for anything to use.
const MAX_DEPTH: usize = MAX_PATH / 2;

/// A directory that is being emptied.
struct Level {
    name: Vec<u8>,
    handle: Handle,
    left: Listing,
}

impl Client {
    /// As [`create_dir`](Self::create_dir), under any runtime.
    pub async fn create_dir_async(&self, path: impl AsRef<Path>, mode: u32) -> Result<()> {
        let path = path.as_ref();
        attempt("make the directory", path, self.make(path, mode)).await
    }

    async fn make(&self, path: &Path, mode: u32) -> Result<()> {
        let place = self.locate(path, Last::Stay).await?;
        if place.node.is_some() {
            return Err(Error::os("the name is taken", Errno::EXIST));
        }
        let call = MakeDirectory { at: place.name()?, mode };
        let mut retry = RetryDeadline::new(self.connection().timeout);
        while self.connection().run_once(&call).await?.is_none() {
            // Nothing tells whose it is, and a caller may be using it as a lock.
            if self.handle_at(call.at).await?.is_some() {
                let why = "the reply was lost, and now the name is taken, perhaps by this call";
                return Err(Error::os(why, Errno::EXIST));
            }
            retry.pause(lost_reply()).await?;
        }
        Ok(())
    }

    /// As [`create_dir_all`](Self::create_dir_all), under any runtime.
    pub async fn create_dir_all_async(&self, path: impl AsRef<Path>, mode: u32) -> Result<()> {
        let path = path.as_ref();
        attempt("make the directory", path, async {
            let mut missing = Vec::new();
            for ancestor in path.ancestors() {
                match self.is_there_as_directory(ancestor).await {
                    Ok(true) => break,
                    Err(error) if !status::is(&error, Errno::NOENT) => return Err(error),
                    _ => missing.push(ancestor),
                }
            }
            // Above an export nothing can be made, and the path itself then has the best error.
            if missing.len() == path.ancestors().count() {
                missing.truncate(1);
            }
            while let Some(next) = missing.pop() {
                // A parent must let its owner make what is inside.
                match self.make(next, if missing.is_empty() { mode } else { mode | 0o300 }).await {
                    Err(error) if status::is(&error, Errno::EXIST) => {
                        // Someone else may have made it meanwhile.
                        if !self.is_there_as_directory(next).await? {
                            return Err(error);
                        }
                    }
                    made => made?,
                }
            }
            Ok(())
        })
        .await
    }

    /// It fails if something else is there.
    async fn is_there_as_directory(&self, path: &Path) -> Result<bool> {
        let place = self.locate(path, Last::Follow).await?;
        match &place.node {
            Some(node) if node.attributes.kind != Kind::Directory => {
                Err(not_a_directory(place.name()?.name))
            }
            node => Ok(node.is_some()),
        }
    }

    /// As [`remove`](Self::remove), under any runtime.
    pub async fn remove_async(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        attempt("remove", path, self.remove_path(path, false)).await
    }

    /// As [`remove_all`](Self::remove_all), under any runtime.
    pub async fn remove_all_async(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        attempt("remove", path, self.remove_path(path, true)).await
    }

    async fn remove_path(&self, path: &Path, with_contents: bool) -> Result<()> {
        let mut names = path.as_os_str().as_bytes().rsplit(|&byte| byte == b'/');
        if matches!(names.find(|name| !name.is_empty()), Some(b"." | b"..")) {
            return Err(Error::os("the path ends in `.` or `..`", Errno::INVAL));
        }
        let place = self.locate(path, Last::Stay).await?;
        let node = place.existing()?;
        let at = place.name()?;
        let is_directory = node.attributes.kind == Kind::Directory;
        if is_directory && with_contents {
            self.empty(&node.handle).await?;
        }
        self.unlink(Remove { at, is_directory }, &node.handle).await
    }

    /// Takes the name from `file`. After a lost reply, another file that has the name is left alone.
    async fn unlink(&self, call: Remove<'_>, file: &[u8]) -> Result<()> {
        let mut retry = RetryDeadline::new(self.connection().timeout);
        while self.connection().run_once(&call).await?.is_none() {
            retry.pause(lost_reply()).await?;
            if self.handle_at(call.at).await?.as_deref() != Some(file) {
                break;
            }
        }
        Ok(())
    }

    /// It goes by handles, so a directory that is swapped for a link meanwhile leads nowhere else.
    async fn empty(&self, top: &[u8]) -> Result<()> {
        let room = self.room();
        let left = self.listing(top, Detail::Attributes, &room).await?;
        let mut levels = vec![Level { name: Vec::new(), handle: top.to_vec(), left }];
        while let Some(level) = levels.last_mut() {
            let (name, outcome) = match level.left.entries.pop() {
                Some(entry) => {
                    (entry.name.clone(), self.remove_or_enter(&mut levels, entry, &room).await)
                }
                None => {
                    let (Some(done), Some(parent)) = (levels.pop(), levels.last()) else { break };
                    let at = Name { directory: &parent.handle, name: &done.name };
                    let outcome =
                        self.unlink(Remove { at, is_directory: true }, &done.handle).await;
                    (shown(&done.name).into(), outcome)
                }
            };
            if let Err(error) = unless_missing(outcome) {
                let path: std::path::PathBuf = levels.iter().map(|l| shown(&l.name)).collect();
                return Err(error.context(format_args!("at {:?}", path.join(name))));
            }
        }
        Ok(())
    }

    async fn remove_or_enter(
        &self,
        levels: &mut Vec<Level>,
        entry: Entry,
        room: &Room,
    ) -> Result<()> {
        let depth = levels.len();
        let name = entry.name.as_bytes();
        let at = Name { directory: &levels[depth - 1].handle, name };
        let node = self.lookup(at).await?;
        if node.attributes.kind != Kind::Directory {
            return self.unlink(Remove { at, is_directory: false }, &node.handle).await;
        }
        if depth > MAX_DEPTH {
            return Err(Error::os(format_args!("it is more than {MAX_DEPTH} deep"), Errno::LOOP));
        }
        let left = self.listing(&node.handle, Detail::Attributes, room).await?;
        levels.push(Level { name: name.to_vec(), handle: node.handle, left });
        Ok(())
    }
}
