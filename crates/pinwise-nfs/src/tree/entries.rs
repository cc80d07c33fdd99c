//! What becomes of one entry of a tree: it is skipped, copied, entered or refused.
//!
//! No link is followed at either end. A name that has something of another kind at the target is refused,
//! so a link that was copied or planted there leads no later file anywhere.

use std::{
    ffi::{OsStr, OsString},
    iter,
    path::PathBuf,
    sync::Arc,
    time::SystemTime,
};

use async_lock::OnceCell;
use pinwise::{Error, Result};
use pinwise_files::{Maker, Times, Unsynced};
use rustix::io::Errno;

use super::{
    TreeOptions,
    files::{Copied, Direction, File, SourceFolder, TargetFolder},
    side::{ITSELF, Side},
    tally::{Tally, is_server_gone},
};
use crate::{
    Attributes, Client, Entry, Kind,
    listing::{Listing, Room},
    operation::Node,
    paths::Last,
    status::{self, server_sent, unless_missing},
};

/// How many folders may lie within each other. Each holds a descriptor while it is copied.
const MAX_DEPTH: usize = 256;
/// What the owner needs in order to fill a folder.
const OWNER_BITS: u32 = 0o700;
/// The permissions and the sticky bit.
const FOLDER_BITS: u32 = 0o1777;

/// What all the entries of one copy share.
pub(super) struct Copier<D: Direction> {
    pub client: Client,
    pub from: D::From,
    pub to: D::To,
    pub recursive: bool,
    pub read_once: bool,
    pub maker: Maker,
    pub tally: Tally,
    /// The most data in one call.
    pub piece: OnceCell<usize>,
    room: Room,
    /// Each [`Pair`] holds a clone, which counts them.
    open_pairs: Arc<()>,
}

/// A folder and its copy. The entries in flight and the folders inside hold it, and the last one
/// [leaves](Copier::leave) it.
pub(super) struct Pair<D: Direction> {
    pub from: SourceFolder<D>,
    pub to: TargetFolder<D>,
    pub parent: Option<Arc<Self>>,
    /// For errors. That of a source is its path.
    label: OsString,
    /// `None` for the folders that hold a source and its copy, which are not themselves copied.
    copy: Option<FolderCopy>,
    _counted: Arc<()>,
}

struct FolderCopy {
    source: Node,
    is_made: bool,
    is_private: bool,
    /// The mode that it is still to get.
    last_mode: Option<u32>,
    mark: Option<String>,
}

impl<D: Direction> Pair<D> {
    fn lineage(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |pair| pair.parent.as_deref())
    }

    /// Its path at the source.
    pub(super) fn path(&self) -> PathBuf {
        let labels: Vec<_> = self.lineage().map(|pair| &pair.label).collect();
        labels.into_iter().rev().filter(|label| !label.is_empty()).collect()
    }
}

/// A folder whose entries are being copied.
pub(super) struct Level<D: Direction> {
    pub pair: Arc<Pair<D>>,
    /// The entries that have not been started, last first.
    pub left: Listing,
    /// What the target holds, in order. `None` if that may not be listed.
    held: Option<Listing>,
}

/// What a target has under a name.
pub(super) enum There {
    Nothing,
    Node(Node),
    Unknown,
}

/// An entry whose turn has come.
pub(super) struct Item {
    pub name: OsString,
    /// `None` if the listing did not say.
    pub node: Option<Node>,
    pub there: There,
    /// For a source as it was given: its path, its name at the target and its mark.
    pub root: Option<super::landing::Root>,
}

impl Item {
    pub(super) fn label(&self) -> &OsStr {
        self.root.as_ref().map_or(&self.name, |root| root.path.as_os_str())
    }

    fn target(&self) -> &OsStr {
        self.root.as_ref().map_or(&self.name, |root| &root.target)
    }
}

fn node_of(entry: &Entry) -> Option<Node> {
    Some(Node { handle: entry.handle.clone()?, attributes: entry.attributes.clone()? })
}

pub(super) fn find(entries: &[Entry], name: &OsStr) -> Option<usize> {
    entries.binary_search_by(|entry| entry.name.as_os_str().cmp(name)).ok()
}

impl<D: Direction> Level<D> {
    pub(super) fn next(&mut self) -> Option<Item> {
        let entry = self.left.entries.pop()?;
        let there = match &self.held {
            Some(held) => match find(&held.entries, &entry.name) {
                Some(index) => node_of(&held.entries[index]).map_or(There::Unknown, There::Node),
                None => There::Nothing,
            },
            None => There::Unknown,
        };
        Some(Item { node: node_of(&entry), name: entry.name, there, root: None })
    }
}

/// What is left to do for an entry.
#[expect(
    clippy::large_enum_variant,
    reason = "few exist at once, and a box would cost each entry an allocation"
)]
pub(super) enum Next<D: Direction> {
    Nothing,
    Walk(Level<D>),
    Publish { draft: Unsynced, bytes: u64 },
}

pub(super) fn missing() -> Error {
    Error::os("it is not there", Errno::NOENT)
}

fn noun(kind: Kind) -> &'static str {
    match kind {
        Kind::File => "a file",
        Kind::Directory => "a folder",
        Kind::Symlink => "a link",
        Kind::BlockDevice => "a block device",
        Kind::CharacterDevice => "a character device",
        Kind::Socket => "a socket",
        Kind::Fifo => "a named pipe",
        Kind::Other => "a special file",
    }
}

fn check_same_kind(source: &Node, target: &Node) -> Result<()> {
    if source.attributes.kind == target.attributes.kind {
        return Ok(());
    }
    let ours = noun(source.attributes.kind);
    let theirs = noun(target.attributes.kind);
    let why = format_args!("it is {ours}, and the target has {theirs} of that name");
    Err(Error::os(why, Errno::EXIST).with_help("move or remove what is in the way"))
}

/// Whether `kept` is what a file system makes of `time`. Some count in seconds, or in steps of 100 ns.
fn is_same_time(time: SystemTime, kept: SystemTime) -> bool {
    let (seconds, nanoseconds) = Times::split(time);
    let rounded = |step| (seconds, nanoseconds - nanoseconds % step);
    [1, 100, 1000, 1_000_000_000].map(rounded).contains(&Times::split(kept))
}

/// Whether both have a time of modification that says when they were written, and it is the same. Nix, image
/// layers, zip and npm give every file one time, which is before 1990.
pub(super) fn have_same_real_time(source: &Attributes, target: &Attributes) -> bool {
    const START_OF_1990: i64 = 631_152_000;
    Times::split(source.modified).0 >= START_OF_1990
        && is_same_time(source.modified, target.modified)
}

/// A writer can set the time of modification back, so the source must also not have been touched since the
/// copy was. A target's clock that is ahead hides such a change for as long.
fn is_up_to_date(source: &Attributes, target: &Attributes) -> bool {
    source.size == target.size
        && have_same_real_time(source, target)
        && source.changed <= target.changed
}

fn file_size(attributes: &Attributes) -> u64 {
    if attributes.kind == Kind::File { attributes.size } else { 0 }
}

impl<D: Direction> Copier<D> {
    pub(super) fn new(client: &Client, options: TreeOptions) -> Self {
        Self {
            client: client.clone(),
            from: Side::new(client),
            to: Side::new(client),
            recursive: options.recursive,
            read_once: options.read_once,
            maker: Maker::own(),
            tally: Tally::new(options.watcher),
            piece: OnceCell::new(),
            room: client.room(),
            open_pairs: Arc::default(),
        }
    }

    /// What a source that is a link stands for.
    pub(super) fn last(&self) -> Last {
        if self.recursive { Last::Stay } else { Last::Follow }
    }

    pub(super) fn open_pairs(&self) -> usize {
        Arc::strong_count(&self.open_pairs) - 1
    }

    /// The folders that hold a source and its copy.
    pub(super) fn outer_pair(&self, from: SourceFolder<D>, to: TargetFolder<D>) -> Pair<D> {
        let _counted = self.open_pairs.clone();
        Pair { from, to, parent: None, label: OsString::new(), copy: None, _counted }
    }

    /// A folder's entries, in order.
    pub(super) async fn list<S: Side>(&self, side: &S, folder: &S::Folder) -> Result<Listing> {
        let mut listing = side.list(folder, &self.room).await?;
        listing.entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(listing)
    }

    pub(super) async fn copy(&self, pair: &Arc<Pair<D>>, item: &mut Item) -> Result<Next<D>> {
        let node = match item.node.take() {
            Some(node) => node,
            None => {
                let node = self.from.lookup(&pair.from, &item.name).await?.ok_or_else(missing)?;
                self.tally.expect(file_size(&node.attributes));
                node
            }
        };
        let meter = self.tally.meter(file_size(&node.attributes));
        let old = match std::mem::replace(&mut item.there, There::Unknown) {
            There::Nothing => None,
            There::Node(old) => Some(old),
            There::Unknown => self.to.lookup(&pair.to, item.target()).await?,
        };
        let kind = node.attributes.kind;
        if !matches!(kind, Kind::File | Kind::Directory | Kind::Symlink) {
            let why =
                format_args!("it is {}, and only files, folders and links are copied", noun(kind));
            return Err(Error::os(why, Errno::INVAL));
        }
        if let Some(old) = &old {
            check_same_kind(&node, old)?;
        }
        if kind == Kind::Directory {
            return self.enter(pair, item, node, old).await.map(Next::Walk);
        }
        if kind == Kind::Symlink {
            return self.copy_link(pair, item, &node, old).await.map(|()| Next::Nothing);
        }
        if old.as_ref().is_some_and(|old| is_up_to_date(&node.attributes, &old.attributes)) {
            drop(meter);
            self.tally.count(|totals| totals.skipped += 1);
            return Ok(Next::Nothing);
        }
        let is_private = pair.copy.as_ref().is_some_and(|copy| copy.is_private);
        let target = item.target();
        let file = File {
            from: &pair.from,
            name: &item.name,
            node,
            to: &pair.to,
            target,
            old,
            is_private,
        };
        match D::copy(self, file, meter).await? {
            Copied { bytes, draft: Some(draft) } => Ok(Next::Publish { draft, bytes }),
            Copied { bytes, draft: None } => {
                self.tally.count_file(bytes);
                Ok(Next::Nothing)
            }
        }
    }

    async fn copy_link(
        &self,
        pair: &Pair<D>,
        item: &Item,
        link: &Node,
        old: Option<Node>,
    ) -> Result<()> {
        let text = self.from.read_link(&pair.from, &item.name, link).await?;
        let times = link.attributes.times();
        let name = item.target();
        match old {
            None => self.to.make_link(&pair.to, name, &text, times).await?,
            Some(old) if self.to.read_link(&pair.to, name, &old).await? == text => {
                // An interrupted run may have left it without its times. Ganesha keeps none for a link.
                if !is_same_time(times.modified, old.attributes.modified) {
                    unless_gone(self.to.set_link_times(&pair.to, name, &old, times).await)?;
                }
                self.tally.count(|totals| totals.skipped += 1);
                return Ok(());
            }
            Some(old) => {
                let draft = OsString::from(self.maker.draft_name());
                let mut outcome = self.to.make_link(&pair.to, &draft, &text, times).await;
                if outcome.is_ok() {
                    outcome = self.to.replace_link(&pair.to, &draft, name, &old).await;
                }
                if outcome.as_ref().is_err_and(|error| !is_server_gone(error)) {
                    // If this fails too, the next run removes it.
                    let _ = self.to.remove(&pair.to, &draft, false).await;
                }
                outcome?;
            }
        }
        self.tally.count(|totals| totals.links += 1);
        Ok(())
    }

    /// Lists a folder, and makes or opens its copy.
    async fn enter(
        &self,
        parent: &Arc<Pair<D>>,
        item: &Item,
        source: Node,
        old: Option<Node>,
    ) -> Result<Level<D>> {
        self.check_may_enter(parent, &source)?;
        let from = self.from.enter(&parent.from, &item.name, &source)?;
        let mut left = self.list(&self.from, &from).await?;
        // Another copy's drafts are nobody's files.
        left.entries.retain(|entry| !Maker::has_made(&entry.name));
        let name = item.target();
        let mode = source.attributes.mode & FOLDER_BITS;
        let (target, is_made) = match old {
            Some(old) => (old, false),
            None => self.make_folder(&parent.to, name, mode | OWNER_BITS).await?,
        };
        check_same_kind(&source, &target)?;
        let to = self.to.enter(&parent.to, name, &target)?;
        let mark = item.root.as_ref().and_then(|root| root.mark.clone());
        if let Some(mark) = &mark {
            // It is there already, or the folder is read-only. Anything else fails the files too.
            unless_gone(self.to.make_folder(&to, mark.as_ref(), OWNER_BITS).await)?;
        }
        let held = if is_made { Some(Listing::new(&self.room)) } else { self.tidy(&to).await? };
        // Also if an interrupted run made it. This only ever takes rights away.
        let own_mode = target.attributes.mode;
        let last_mode = own_mode & !(OWNER_BITS & !mode);
        let last_mode = (last_mode != own_mode && name != ITSELF).then_some(last_mode);
        let is_private = is_made && own_mode & 0o022 == 0;
        let pair = Arc::new(Pair {
            from,
            to,
            parent: Some(parent.clone()),
            label: item.label().into(),
            copy: Some(FolderCopy { source, is_made, is_private, last_mode, mark }),
            _counted: self.open_pairs.clone(),
        });
        self.drop_repeats(&pair, &mut left.entries);
        let described = left.entries.iter().filter(|entry| entry.handle.is_some());
        let sizes = described.filter_map(|entry| entry.attributes.as_ref()).map(file_size);
        self.tally.expect(sizes.fold(0, u64::saturating_add));
        left.entries.reverse();
        Ok(Level { pair, left, held })
    }

    fn check_may_enter(&self, parent: &Pair<D>, folder: &Node) -> Result<()> {
        if !self.recursive {
            let error = Error::os("it is a folder", Errno::ISDIR);
            return Err(error.with_help("copy recursively, with `-r`"));
        }
        let above = || parent.lineage().filter_map(|pair| pair.copy.as_ref());
        if above().any(|copy| copy.source.handle == folder.handle) {
            return Err(Error::os("the folder lies within itself", Errno::LOOP));
        }
        if above().count() >= MAX_DEPTH {
            let why = format_args!("it is more than {MAX_DEPTH} folders deep");
            return Err(Error::os(why, Errno::LOOP));
        }
        Ok(())
    }

    /// What has the name afterwards, and whether this call made it.
    async fn make_folder(
        &self,
        parent: &TargetFolder<D>,
        name: &OsStr,
        mode: u32,
    ) -> Result<(Node, bool)> {
        let is_made = match self.to.make_folder(parent, name, mode).await {
            // Another run of the same copy may be ahead.
            Err(error) if status::is(&error, Errno::EXIST) => false,
            made => made.map(|()| true)?,
        };
        self.tally.count(|totals| totals.folders += u64::from(is_made));
        Ok((self.to.lookup(parent, name).await?.ok_or_else(missing)?, is_made))
    }

    /// A folder that changes while it is listed may show a name twice. One is copied, and if the two are of
    /// different kinds, that is a failure.
    fn drop_repeats(&self, pair: &Pair<D>, entries: &mut Vec<Entry>) {
        let kind = |entry: &Entry| entry.attributes.as_ref().map(|attributes| attributes.kind);
        entries.dedup_by(|later, first| {
            if later.name == first.name && kind(later) != kind(first) {
                let error = server_sent("the name twice, for things of different kinds");
                self.tally.fail(&pair.path().join(&later.name), error);
            }
            later.name == first.name
        });
    }

    /// Lists a target's folder, if that can be done, and removes the drafts of dead copies.
    pub(super) async fn tidy(&self, folder: &TargetFolder<D>) -> Result<Option<Listing>> {
        let Some(held) = unless_gone(self.list(&self.to, folder).await)? else { return Ok(None) };
        for entry in held.entries.iter().filter(|entry| Maker::has_made(&entry.name)) {
            // Where the time is not known, the draft counts as recent.
            let changed = entry.attributes.as_ref().map_or_else(SystemTime::now, |it| it.changed);
            if self.maker.is_stale(&entry.name, changed)
                && unless_gone(self.to.remove(folder, &entry.name, false).await)?.is_some()
            {
                self.tally.count(|totals| totals.stale_drafts += 1);
            }
        }
        Ok(Some(held))
    }

    /// Gives a folder its times and its mode, now that nothing more is done inside.
    pub(super) async fn leave(&self, pair: &Pair<D>) -> Result<Option<Unsynced>> {
        let Some(copy) = &pair.copy else { return Ok(None) };
        // The mode may take away the right to open it.
        let unsynced = self.to.unsynced(&pair.to)?;
        if let Some(mark) = &copy.mark
            && self.to.lookup(&pair.to, mark.as_ref()).await?.is_some()
        {
            unless_missing(self.to.remove(&pair.to, mark.as_ref(), true).await)?;
        }
        let mut outcome = self.to.set_times(&pair.to, copy.source.attributes.times()).await;
        if let (Ok(()), Some(mode)) = (&outcome, copy.last_mode) {
            outcome = self.to.set_mode(&pair.to, mode).await;
        }
        match outcome {
            // A folder that was there may be another user's.
            Err(error) if !copy.is_made && status::is(&error, Errno::PERM) => {}
            outcome => outcome?,
        }
        Ok(unsynced)
    }
}

/// For a step that the copy can do without: `None` if it failed, unless the server has gone.
fn unless_gone<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if is_server_gone(&error) => Err(error),
        result => Ok(result.ok()),
    }
}
