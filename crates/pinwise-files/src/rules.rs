//! The decisions and errors that are the same for a local file and for one on a server.
//!
//! A protocol's client uses them so that both ends of a copy refuse the same things in the same words.
//! Only [`umask`] does I/O.

use std::{
    fmt::Display,
    hash::{BuildHasher, RandomState},
    path::Path,
};

use pinwise::{Error, Result};
use pinwise_base::system::ProcessStatus;
use rustix::io::Errno;

/// The most symbolic links in one path, as in Linux.
pub const MAX_LINKS: u32 = 40;
/// The mode of a draft until it takes the rights of the file that it replaces.
pub const PRIVATE: u32 = 0o600;

/// What to do about a file that a draft cannot stand in for.
pub(crate) const ANOTHER_NAME: &str = "copy to another name";

/// A name that no other copy takes, and that nobody can take beforehand.
pub fn draft_name() -> String {
    format!(".pinwise-{:016x}", RandomState::new().hash_one(()))
}

/// The process's umask. Without `/proc` it gives one that keeps files private.
pub fn umask() -> u32 {
    ProcessStatus::own().ok().and_then(|status| status.umask()).unwrap_or(0o077)
}

/// Refuses to follow a link that a stranger may have planted: one in a sticky directory that all may
/// write, unless it is `trusted` for belonging to the caller or to the directory's owner.
pub fn check_link(name: &Path, directory_mode: u32, trusted: bool) -> Result<()> {
    const STICKY_AND_OPEN: u32 = 0o1002;
    if trusted || directory_mode & STICKY_AND_OPEN != STICKY_AND_OPEN {
        return Ok(());
    }
    let why = format_args!("{name:?} is another user's link in a sticky directory");
    Err(Error::os(why, Errno::ACCESS).with_help("if you trust it, give the path that it leads to"))
}

/// Refuses to replace one of a file's several names.
pub fn check_one_name(links: u64) -> Result<()> {
    if links <= 1 {
        return Ok(());
    }
    let why = format_args!("it has {links} hard links, and the others would keep the old bytes");
    Err(irreplaceable(why))
}

/// Whether a file with this mode and no ACL gives each user the same under any group.
pub fn suits_any_group(mode: u32) -> bool {
    (mode >> 3) & 0o7 == mode & 0o7
}

/// The error for a target that no draft can stand in for.
pub fn irreplaceable(why: impl Display) -> Error {
    Error::os(why, Errno::PERM).with_help(ANOTHER_NAME)
}

/// The draft could not be given `what` of the old file, such as its owner.
pub fn cannot_keep(what: impl Display, cause: Error) -> Error {
    cause.context(format_args!("a new file cannot be given its {what}")).with_help(ANOTHER_NAME)
}

/// The target has another owner or group at the end of a copy than the draft was given at its start.
pub fn changed_hands() -> Error {
    Error::os("it was made or given away by someone else during the copy", Errno::BUSY)
}

/// Another program holds a lock on the target.
pub fn locked() -> Error {
    Error::os("another program is using it, and has locked it", Errno::BUSY)
}

/// As `cp`, a copy makes no file at the far end of a link.
pub fn dangling() -> Error {
    Error::os("it is a link that leads nowhere", Errno::NOENT)
}
