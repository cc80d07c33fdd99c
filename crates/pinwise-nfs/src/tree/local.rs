//! This host's end of a copy of a tree. Its calls block the task's thread.

use std::{
    ffi::{OsStr, OsString},
    mem,
    path::Path,
};

use pinwise::Result;
use pinwise_files::{Folder, Times, Unsynced};
use pinwise_runtime::time::yield_now;
use rustix::fs::{FileType, Stat};

use super::side::Side;
use crate::{
    Attributes, Client, Entry, Kind,
    attributes::time,
    listing::{Listing, Room},
    operation::Node,
    paths::Last,
};

/// How many entries are listed between two turns of the other files.
const PAGE: usize = 256;

pub(super) struct Local;

/// A local file as a server would show it. Its handle is its device and inode.
#[allow(clippy::unnecessary_cast, reason = "the fields' types differ between architectures")]
fn node(stat: &Stat) -> Result<Node> {
    let kind = match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => Kind::File,
        FileType::Directory => Kind::Directory,
        FileType::Symlink => Kind::Symlink,
        FileType::Fifo => Kind::Fifo,
        FileType::Socket => Kind::Socket,
        FileType::CharacterDevice => Kind::CharacterDevice,
        FileType::BlockDevice => Kind::BlockDevice,
        FileType::Unknown => Kind::Other,
    };
    let attributes = Attributes {
        kind,
        mode: stat.st_mode & 0o7777,
        links: stat.st_nlink as u32,
        owner: stat.st_uid.to_string(),
        group: stat.st_gid.to_string(),
        size: stat.st_size as u64,
        used: stat.st_blocks as u64 * 512,
        file_id: stat.st_ino,
        accessed: time(stat.st_atime, stat.st_atime_nsec as u32)?,
        modified: time(stat.st_mtime, stat.st_mtime_nsec as u32)?,
        changed: time(stat.st_ctime, stat.st_ctime_nsec as u32)?,
        change: 0,
    };
    let handle = [stat.st_dev.to_ne_bytes(), stat.st_ino.to_ne_bytes()].concat();
    Ok(Node { handle, attributes })
}

fn lookup(folder: &Folder, name: &OsStr) -> Result<Option<Node>> {
    folder.stat(name)?.as_ref().map(node).transpose()
}

impl Side for Local {
    type Folder = Folder;

    fn new(_: &Client) -> Self {
        Self
    }

    async fn locate(&self, path: &Path, last: Last) -> Result<(Folder, OsString)> {
        match last {
            Last::Follow => Folder::holding(path),
            Last::Stay => Folder::holding_link(path),
        }
    }

    async fn lookup(&self, folder: &Folder, name: &OsStr) -> Result<Option<Node>> {
        lookup(folder, name)
    }

    fn enter(&self, folder: &Folder, name: &OsStr, _: &Node) -> Result<Folder> {
        folder.enter(name)
    }

    async fn list(&self, folder: &Folder, room: &Room) -> Result<Listing> {
        let mut listing = Listing::new(room);
        let mut page = Vec::new();
        for name in folder.names()? {
            let name = name?;
            // An entry that cannot be examined fails when its turn comes.
            let found = lookup(folder, &name).ok().flatten();
            let (handle, attributes) = found.map(|node| (node.handle, node.attributes)).unzip();
            page.push(Entry { name, attributes, handle });
            if page.len() == PAGE {
                listing.extend(mem::take(&mut page))?;
                yield_now().await;
            }
        }
        listing.extend(page)?;
        Ok(listing)
    }

    async fn make_folder(&self, folder: &Folder, name: &OsStr, mode: u32) -> Result<()> {
        folder.make_folder(name, mode)
    }

    async fn read_link(&self, folder: &Folder, name: &OsStr, _: &Node) -> Result<OsString> {
        folder.read_link(name)
    }

    async fn make_link(
        &self,
        folder: &Folder,
        name: &OsStr,
        target: &OsStr,
        times: Times,
    ) -> Result<()> {
        folder.make_link(name, target, times)
    }

    async fn set_link_times(
        &self,
        folder: &Folder,
        name: &OsStr,
        _: &Node,
        times: Times,
    ) -> Result<()> {
        folder.set_link_times(name, times)
    }

    async fn replace_link(
        &self,
        folder: &Folder,
        draft: &OsStr,
        name: &OsStr,
        _: &Node,
    ) -> Result<()> {
        folder.rename(draft, name)
    }

    async fn remove(&self, folder: &Folder, name: &OsStr, is_folder: bool) -> Result<()> {
        folder.remove(name, is_folder)
    }

    async fn set_times(&self, folder: &Folder, times: Times) -> Result<()> {
        folder.set_times(times)
    }

    async fn set_mode(&self, folder: &Folder, mode: u32) -> Result<()> {
        folder.set_mode(mode)
    }

    fn unsynced(&self, folder: &Folder) -> Result<Option<Unsynced>> {
        folder.unsynced()
    }
}
