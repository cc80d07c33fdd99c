//! Which name each source of a copy gets. It changes nothing.
//!
//! The rules are those of `cp -r`, but for one case. `cp -r a b` makes `b` a copy of `a` if `b` is missing,
//! and so makes `b/a` the second time. Here the second run sees that `b` is that copy.

use std::{
    collections::HashSet,
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
};

use pinwise::{Error, Result};
use pinwise_files::Maker;
use rustix::io::Errno;

use super::{
    TreeEvent,
    entries::{Copier, find, have_same_real_time, missing},
    files::{Direction, TargetFolder},
    side::{ITSELF, Side},
    tally::{cannot_copy, is_server_gone},
};
use crate::{
    Attributes, Entry, Kind,
    operation::Node,
    paths::{Last, components, ends_as_directory, shown},
};

pub(super) struct Landing<D: Direction> {
    /// It gets the sources' names.
    pub folder: TargetFolder<D>,
    /// For errors.
    pub destination: PathBuf,
    pub roots: Vec<Root>,
}

/// A source as it was given.
pub(super) struct Root {
    pub path: PathBuf,
    /// Its name in the landing's folder, or [`ITSELF`].
    pub target: OsString,
    /// What its copy holds until it is finished, where only that tells a second run that it is the copy.
    pub mark: Option<String>,
}

/// The last name of `path`, unless that is `.` or `..`, or it is a root.
fn own_name(path: &Path) -> Option<&OsStr> {
    let bytes = path.as_os_str().as_encoded_bytes();
    let last = bytes.rsplit(|&byte| byte == b'/').find(|name| !name.is_empty())?;
    components(last).next().filter(|&name| name != b"..").map(|name| shown(name).as_os_str())
}

pub(super) async fn plan<D: Direction>(
    copier: &Copier<D>,
    sources: &[&Path],
    destination: &Path,
) -> Result<Landing<D>> {
    let failed = |error: Error| error.context(format_args!("cannot copy to {destination:?}"));
    // Without a final slash, so that the name may be missing.
    let plain: PathBuf = destination.components().collect();
    let located = if own_name(destination).is_some() { &plain } else { destination };
    let (parent, name) = copier.to.locate(located, Last::Follow).await.map_err(failed)?;
    let there = copier.to.lookup(&parent, &name).await.map_err(failed)?;
    let folder = match &there {
        Some(node) if node.attributes.kind == Kind::Directory => {
            Some((copier.to.enter(&parent, &name, node).map_err(failed)?, node))
        }
        _ => None,
    };
    if let [source] = *sources {
        let is_itself = becomes_destination(copier, source, destination, folder.as_ref()).await;
        if is_itself.map_err(|error| cannot_copy(source, error))? {
            copier.tally.tell(TreeEvent::Landing { source, target: destination });
            let mark = own_name(source).map(Maker::mark_name);
            let roots = vec![Root { path: source.into(), target: name, mark }];
            return Ok(Landing { folder: parent, destination: destination.into(), roots });
        }
    }
    let Some((folder, _)) = folder else {
        let errno = if there.is_some() { Errno::NOTDIR } else { Errno::NOENT };
        return Err(failed(Error::os("several sources need a folder that exists", errno)));
    };
    let mut taken = HashSet::new();
    let mut roots = Vec::new();
    for &source in sources {
        let name = own_name(source);
        let target = name.map_or(destination.into(), |name| destination.join(name));
        if !taken.insert(name) {
            return Err(Error::invalid_input(format!("two sources would both land at {target:?}")));
        }
        copier.tally.tell(TreeEvent::Landing { source, target: &target });
        let target = name.unwrap_or(ITSELF.as_ref()).into();
        roots.push(Root { path: source.into(), target, mark: None });
    }
    Ok(Landing { folder, destination: destination.into(), roots })
}

/// Whether the copy of an only source is `destination` itself, which is the `existing` folder or no folder.
async fn becomes_destination<D: Direction>(
    copier: &Copier<D>,
    source: &Path,
    destination: &Path,
    existing: Option<&(TargetFolder<D>, &Node)>,
) -> Result<bool> {
    let (parent, name) = copier.from.locate(source, copier.last()).await?;
    let node = copier.from.lookup(&parent, &name).await?.ok_or_else(missing)?;
    let is_folder = node.attributes.kind == Kind::Directory;
    let Some((folder, there)) = existing else {
        // A destination that is a link is followed, so the next run would write wherever this one's server said.
        if node.attributes.kind == Kind::Symlink {
            let why = "it is a link, and the destination itself would become one";
            return Err(Error::invalid_input(why).with_help(
                "end it in `/` to copy the folder that it leads to, or copy it into a folder",
            ));
        }
        if !is_folder && ends_as_directory(destination) {
            return Err(Error::os(
                format_args!("there is no folder {destination:?}"),
                Errno::NOTDIR,
            ));
        }
        return Ok(true);
    };
    // No first run has made a destination such as `.`.
    let can_be_copy = is_folder && copier.recursive && own_name(destination).is_some();
    let Some(own) = own_name(source).filter(|_| can_be_copy) else { return Ok(false) };
    let mark = copier.to.lookup(folder, Maker::mark_name(own).as_ref()).await?;
    // Anyone can put a mark in a folder that all may write.
    if mark.is_some_and(|mark| mark.attributes.owner == there.attributes.owner) {
        return Ok(true);
    }
    let source_folder = copier.from.enter(&parent, &name, &node)?;
    if copier.to.lookup(folder, own).await?.is_some()
        && copier.from.lookup(&source_folder, own).await?.is_none()
    {
        return Ok(false);
    }
    let mut held = match copier.list(&copier.to, folder).await {
        Err(error) if !is_server_gone(&error) => return Ok(false),
        held => held?,
    };
    let mut ours = copier.list(&copier.from, &source_folder).await?;
    held.entries.retain(|entry| !Maker::has_made(&entry.name));
    // A server may list names alone.
    for entry in &mut held.entries {
        if let Some(index) = find(&ours.entries, &entry.name) {
            describe(&copier.from, &source_folder, &mut ours.entries[index]).await?;
            describe(&copier.to, folder, entry).await?;
        }
    }
    match judge(own, (&node.attributes, &ours.entries), (&there.attributes, &held.entries)) {
        Verdict::Copy => Ok(true),
        Verdict::Other => Ok(false),
        Verdict::Unclear => {
            let why =
                format!("{destination:?} has much the same names, and may be an earlier copy");
            Err(Error::invalid_input(why).with_help(
                "end the source in `/.` to bring that up to date, or end the destination in `/.` to copy into it",
            ))
        }
    }
}

async fn describe<S: Side>(side: &S, folder: &S::Folder, entry: &mut Entry) -> Result<()> {
    if entry.attributes.is_none() {
        entry.attributes = side.lookup(folder, &entry.name).await?.map(|node| node.attributes);
    }
    Ok(())
}

enum Verdict {
    Copy,
    Other,
    Unclear,
}

/// A folder, and its entries in order.
type Contents<'a> = (&'a Attributes, &'a [Entry]);

fn has_kept_time(source: &Attributes, target: &Attributes) -> bool {
    // Two files that were made within one tick of a clock have the same time too.
    let was_set = target.changed != target.modified;
    source.kind == target.kind && was_set && have_same_real_time(source, target)
}

/// Whether a folder is a finished copy of the one named `own`: it has no other names, and a time shows
/// that it came from there.
fn judge(own: &OsStr, (source, ours): Contents<'_>, (target, held): Contents<'_>) -> Verdict {
    let mut shared = 0;
    let mut has_proof = has_kept_time(source, target) && held.is_empty() == ours.is_empty();
    for entry in held {
        let Some(index) = find(ours, &entry.name) else { continue };
        shared += 1;
        // The folder of that name may be the copy, and its time may be that of its namesake inside.
        if entry.name != own
            && let (Some(source), Some(target)) = (&ours[index].attributes, &entry.attributes)
        {
            has_proof |= has_kept_time(source, target);
        }
    }
    if has_proof && shared == held.len() {
        Verdict::Copy
    } else if find(held, own).is_none() && 2 * shared + usize::from(has_proof) > held.len() {
        Verdict::Unclear
    } else {
        Verdict::Other
    }
}
