//! From a path to the server's handles, by way of exports and symbolic links.
//!
//! It only asks the server, and caches nothing.

use std::{ffi::OsStr, fmt::Display, os::unix::ffi::OsStrExt, path::Path};

use pinwise::{Error, Result};
use pinwise_files::rules::{self, MAX_LINKS};
use rustix::io::Errno;

use crate::{
    Client, Kind,
    operation::{GetAttributes, Handle, Lookup, MAX_NAME, MAX_PATH, Name, Node, ReadLink},
    status::unless_missing,
    v4::walk::{Reached, Walk},
};

/// Whether a link that is the path's last name stands for its target.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Last {
    Follow,
    Stay,
}

/// Where a path leads.
pub(crate) struct Place {
    /// Its directory and its name there, unless it is a root.
    entry: Option<(Handle, Vec<u8>)>,
    /// What is there now.
    pub node: Option<Node>,
    /// Its last name is one that a link gave.
    pub is_link_target: bool,
}

impl Place {
    pub(crate) fn name(&self) -> Result<Name<'_>> {
        let name = self.entry.as_ref().map(|(directory, name)| Name { directory, name });
        name.ok_or_else(|| Error::os("it is the root of what the server exports", Errno::BUSY))
    }

    pub(crate) fn existing(&self) -> Result<&Node> {
        self.node.as_ref().ok_or_else(|| Error::os("the server has no such name", Errno::NOENT))
    }
}

pub(crate) fn components(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

/// For `{:?}`, which writes whatever a terminal would act on as an escape.
pub(crate) fn shown(path: &[u8]) -> &Path {
    OsStr::from_bytes(path).as_ref()
}

/// Whether its spelling says that it is a directory.
pub(crate) fn ends_as_directory(path: &Path) -> bool {
    matches!(last_name(path), b"" | b"." | b"..")
}

fn last_name(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default()
}

pub(crate) fn not_a_directory(name: &[u8]) -> Error {
    Error::os(format_args!("{:?} is in the way", shown(name)), Errno::NOTDIR)
}

/// A mount would follow it out of the export, to a file of the host that has mounted it.
fn leads_outside(why: impl Display) -> Error {
    Error::os(why, Errno::XDEV)
        .with_help("such a link means another file on each host: give the path that is meant")
}

fn check(names: &[Vec<u8>]) -> Result<()> {
    let length = names.iter().map(|name| 1 + name.len()).sum::<usize>();
    let longest = names.iter().map(Vec::len).max().unwrap_or(0);
    for (what, length, limit) in [("the path", length, MAX_PATH), ("a name", longest, MAX_NAME)] {
        if length > limit {
            let why = format_args!("{what} has {length} bytes, and the limit is {limit}");
            return Err(Error::os(why, Errno::NAMETOOLONG));
        }
    }
    if names.iter().any(|name| name.contains(&0)) {
        Err(Error::os("the path holds a NUL", Errno::INVAL))
    } else {
        Ok(())
    }
}

impl Client {
    pub(crate) async fn lookup(&self, at: Name<'_>) -> Result<Node> {
        let (handle, attributes) = self.connection().run(&Lookup(at)).await?;
        let attributes = match attributes {
            Some(attributes) => attributes,
            None => self.connection().run(&GetAttributes(&handle)).await?,
        };
        Ok(Node { handle, attributes })
    }

    /// The handle of what has the name now, if anything.
    pub(crate) async fn handle_at(&self, at: Name<'_>) -> Result<Option<Handle>> {
        Ok(unless_missing(self.connection().run(&Lookup(at)).await)?.map(|(handle, _)| handle))
    }

    /// The target of the link `at`, if that is safe to follow.
    async fn follow(&self, at: Name<'_>, link: &Node) -> Result<Vec<u8>> {
        let name = shown(at.name);
        let owner = &link.attributes.owner;
        if owner != self.user() {
            let directory = self.connection().run(&GetAttributes(at.directory)).await?;
            rules::check_link(name, directory.mode, *owner == directory.owner)?;
        }
        let target = self.connection().run(&ReadLink(&link.handle)).await?;
        if target.starts_with(b"/") {
            let target = shown(&target);
            return Err(leads_outside(format_args!("{name:?} is an absolute link, to {target:?}")));
        }
        Ok(target)
    }

    /// Only the last name may be missing.
    pub(crate) async fn locate(&self, path: &Path, last: Last) -> Result<Place> {
        let names = components(path.as_os_str().as_bytes()).map(<[u8]>::to_vec).collect();
        let place = self.walk(names, last).await?;
        match &place.node {
            Some(node) if node.attributes.kind != Kind::Directory && ends_as_directory(path) => {
                Err(not_a_directory(place.name()?.name))
            }
            _ => Ok(place),
        }
    }

    /// Looks up the first of `names`, if there is one, and in version 4.1 those after it too. Only that
    /// version may start at its root, with no `from`.
    async fn reach(&self, from: Option<&[u8]>, names: &[Vec<u8>]) -> Result<Reached> {
        if let Some(sessions) = &self.connection().sessions
            && (from.is_none() || !names.is_empty())
        {
            return sessions.walk(Walk { from, names }).await;
        }
        let directory = from.expect("version 3 starts at an export");
        let node = match names.first() {
            Some(name) => unless_missing(self.lookup(Name { directory, name }).await)?,
            None => None,
        };
        Ok(Reached { passed: 0, directory: directory.to_vec(), node })
    }

    /// A link or `..` rewrites the path, which may then be in another export, so the walk starts anew.
    async fn walk(&self, mut names: Vec<Vec<u8>>, last: Last) -> Result<Place> {
        let mut links = 0;
        let mut is_link_target = false;
        // The text of a link that was the last name has ended as a directory does.
        let mut needs_directory = false;
        'anew: loop {
            check(&names)?;
            // Version 4.1 joins the exports in one tree.
            let (mut at, mut from) = match self.exports() {
                Some(exports) => {
                    exports.root_of(&names).await.map(|(at, root)| (at, Some(root)))?
                }
                None => (0, None),
            };
            while at < names.len() {
                let plain = names[at..].iter().take_while(|name| *name != b"..").count();
                if plain == 0 {
                    if at == 0 && links > 0 {
                        return Err(leads_outside("a link leads above the server's root"));
                    }
                    names.drain(at.saturating_sub(1)..=at);
                    continue 'anew;
                }
                let Reached { passed, directory, node } =
                    self.reach(from.as_deref(), &names[at..at + plain]).await?;
                at += passed;
                let name = &names[at];
                let is_last = at + 1 == names.len();
                match node.as_ref().map(|node| (node.attributes.kind, node)) {
                    Some((Kind::Symlink, link)) if !is_last || last == Last::Follow => {
                        links += 1;
                        if links > MAX_LINKS {
                            let why = format_args!("the path has more than {MAX_LINKS} links");
                            return Err(Error::os(why, Errno::LOOP));
                        }
                        let target =
                            self.follow(Name { directory: &directory, name }, link).await?;
                        is_link_target |= is_last;
                        needs_directory |= is_last && ends_as_directory(shown(&target));
                        names.splice(at..=at, components(&target).map(<[u8]>::to_vec));
                        continue 'anew;
                    }
                    Some((kind, _)) if is_last && needs_directory && kind != Kind::Directory => {
                        return Err(not_a_directory(name));
                    }
                    _ if is_last => {
                        let entry = Some((directory, name.clone()));
                        return Ok(Place { entry, node, is_link_target });
                    }
                    Some((Kind::Directory, node)) => from = Some(node.handle.clone()),
                    Some(_) => return Err(not_a_directory(name)),
                    None => {
                        let why = format_args!("the server has no directory {:?}", shown(name));
                        return Err(Error::os(why, Errno::NOENT));
                    }
                }
                at += 1;
            }
            let handle = self.reach(from.as_deref(), &[]).await?.directory;
            let attributes = self.connection().run(&GetAttributes(&handle)).await?;
            return Ok(Place {
                entry: None,
                node: Some(Node { handle, attributes }),
                is_link_target,
            });
        }
    }
}
