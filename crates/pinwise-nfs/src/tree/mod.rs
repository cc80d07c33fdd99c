//! Copies of whole folders, in either direction.
//!
//! | Module | Job |
//! |---|---|
//! | `side`, `local`, `remote` | What a copy does with the folders at each end |
//! | `files` | The two directions, and how each copies a regular file |
//! | `landing` | Which name each source gets |
//! | `entries` | What becomes of one entry |
//! | `walk` | Which entries are in flight, within the limits on memory and descriptors |
//! | `tally` | The totals, the failures and the watcher |

mod entries;
mod files;
mod landing;
mod local;
mod remote;
mod side;
mod tally;
mod walk;

use std::{fmt, io, path::Path};

use pinwise::{Error, Result};

use self::{
    entries::Copier,
    files::{Direction, Get, Put},
    tally::Watcher,
};
use crate::Client;

/// The settings of [`Client::get_tree`] and [`Client::put_tree`].
#[must_use]
pub struct TreeOptions {
    recursive: bool,
    read_once: bool,
    watcher: Watcher,
}

impl Default for TreeOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl TreeOptions {
    /// Folders are copied with all that they hold, and nobody watches.
    pub fn new() -> Self {
        Self { recursive: true, read_once: false, watcher: Box::new(|_, _| Ok(())) }
    }

    /// If false, a source that is a folder fails, and one that is a link is followed, as in `cp` without `-r`.
    pub fn recursive(mut self, recursive: bool) -> Self {
        self.recursive = recursive;
        self
    }

    /// Reads each local source [once](crate::Source::read_once). A server's files are never read twice.
    pub fn read_once(mut self, read_once: bool) -> Self {
        self.read_once = read_once;
        self
    }

    /// Calls `watcher` with each event and the totals so far, on the task's thread. Its error ends the copy.
    pub fn watch(
        mut self,
        watcher: impl FnMut(TreeEvent<'_>, &TreeTotals) -> io::Result<()> + Send + 'static,
    ) -> Self {
        self.watcher = Box::new(watcher);
        self
    }
}

impl fmt::Debug for TreeOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("TreeOptions");
        fields.field("recursive", &self.recursive).field("read_once", &self.read_once);
        fields.finish_non_exhaustive()
    }
}

/// What a [watcher](TreeOptions::watch) is told.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum TreeEvent<'a> {
    /// Where a source lands. This comes for each, before anything is copied.
    Landing {
        /// As it was given.
        source: &'a Path,
        /// The destination, or a name in it.
        target: &'a Path,
    },
    /// The totals may have changed.
    Progress,
    /// An entry was not copied, and the copy goes on.
    Failed {
        /// Its path at the source.
        path: &'a Path,
        /// The cause, with that path.
        error: &'a Error,
    },
}

/// What a copy of a tree has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TreeTotals {
    /// Regular files that were copied.
    pub files: u64,
    /// Their bytes.
    pub bytes: u64,
    /// Folders that were made.
    pub folders: u64,
    /// Symbolic links that were made.
    pub links: u64,
    /// Files and links that were up to date.
    pub skipped: u64,
    /// Entries that were not copied. A folder counts once.
    pub failed: u64,
    /// Drafts of dead copies that were removed.
    pub stale_drafts: u64,
    /// The bytes that have been moved, with those of unfinished and failed files.
    pub moved_bytes: u64,
    /// What `moved_bytes` will come to, for the folders that have been listed so far.
    pub expected_bytes: u64,
}

impl Client {
    /// As [`get_tree`](Self::get_tree), under any runtime. Local files are written on the task's own thread,
    /// and synced on another. If the future is dropped, each file is whole or as it was.
    pub async fn get_tree_async(
        &self,
        sources: &[impl AsRef<Path>],
        destination: impl AsRef<Path>,
        options: TreeOptions,
    ) -> Result<TreeTotals> {
        self.copy_tree::<Get>(paths(sources), destination.as_ref(), options).await
    }

    /// As [`put_tree`](Self::put_tree), under any runtime. Local files are read on the task's own thread. If
    /// the future is dropped, the drafts are removed in the background.
    pub async fn put_tree_async(
        &self,
        sources: &[impl AsRef<Path>],
        destination: impl AsRef<Path>,
        options: TreeOptions,
    ) -> Result<TreeTotals> {
        self.copy_tree::<Put>(paths(sources), destination.as_ref(), options).await
    }

    async fn copy_tree<D: Direction>(
        &self,
        sources: Vec<&Path>,
        destination: &Path,
        options: TreeOptions,
    ) -> Result<TreeTotals> {
        let copier = Copier::<D>::new(self, options);
        let landing = landing::plan(&copier, &sources, destination).await?;
        walk::run(&copier, landing).await;
        copier.tally.outcome()
    }
}

fn paths(sources: &[impl AsRef<Path>]) -> Vec<&Path> {
    sources.iter().map(AsRef::as_ref).collect()
}
