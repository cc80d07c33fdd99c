//! What a copy of a tree does with the folders at one end, be that this host or the server.

use std::{
    ffi::{OsStr, OsString},
    path::Path,
};

use pinwise::Result;
use pinwise_files::{Times, Unsynced};

use crate::{
    Client,
    listing::{Listing, Room},
    operation::Node,
    paths::Last,
};

/// A folder's name for itself.
pub(super) const ITSELF: &str = ".";

/// One end of a copy. Only [`locate`](Self::locate) follows links.
pub(super) trait Side: Sync {
    type Folder: Clone + Send + Sync;

    fn new(client: &Client) -> Self;

    /// The folder that holds what `path` leads to, and its name there. Only that last name may be missing.
    fn locate(&self, path: &Path, last: Last) -> impl Step<(Self::Folder, OsString)>;

    fn lookup(&self, folder: &Self::Folder, name: &OsStr) -> impl Step<Option<Node>>;

    /// The folder `node`, which has that name.
    fn enter(&self, folder: &Self::Folder, name: &OsStr, node: &Node) -> Result<Self::Folder>;

    /// An entry may lack its attributes or its handle.
    fn list(&self, folder: &Self::Folder, room: &Room) -> impl Step<Listing>;

    /// It gets `mode` less the umask.
    fn make_folder(&self, folder: &Self::Folder, name: &OsStr, mode: u32) -> impl Step<()>;

    fn read_link(&self, folder: &Self::Folder, name: &OsStr, link: &Node) -> impl Step<OsString>;

    /// It fails if the name is taken.
    fn make_link(
        &self,
        folder: &Self::Folder,
        name: &OsStr,
        target: &OsStr,
        times: Times,
    ) -> impl Step<()>;

    fn set_link_times(
        &self,
        folder: &Self::Folder,
        name: &OsStr,
        link: &Node,
        times: Times,
    ) -> impl Step<()>;

    /// Puts the link `draft` in the place of the link `old`, which has `name`.
    fn replace_link(
        &self,
        folder: &Self::Folder,
        draft: &OsStr,
        name: &OsStr,
        old: &Node,
    ) -> impl Step<()>;

    /// Only for a name that no other file ever has.
    fn remove(&self, folder: &Self::Folder, name: &OsStr, is_folder: bool) -> impl Step<()>;

    fn set_times(&self, folder: &Self::Folder, times: Times) -> impl Step<()>;

    fn set_mode(&self, folder: &Self::Folder, mode: u32) -> impl Step<()>;

    /// What is left to do for the folder's changes to be durable.
    fn unsynced(&self, folder: &Self::Folder) -> Result<Option<Unsynced>>;
}

/// What a trait's `async fn` returns, where callers must know that it is `Send`.
pub(super) trait Step<T>: Future<Output = Result<T>> + Send {}

impl<T, F: Future<Output = Result<T>> + Send> Step<T> for F {}
