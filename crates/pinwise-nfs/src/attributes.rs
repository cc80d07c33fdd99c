//! What a server says of a file, as plain values that both versions decode into.

use std::{
    ffi::OsString,
    time::{Duration, SystemTime},
};

use pinwise::Result;
use pinwise_files::Times;

use crate::{operation::Handle, status::server_sent};

/// The type of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// A regular file.
    File,
    /// A directory.
    Directory,
    /// A block device.
    BlockDevice,
    /// A character device.
    CharacterDevice,
    /// A symbolic link.
    Symlink,
    /// A socket.
    Socket,
    /// A named pipe.
    Fifo,
    /// Any other type, such as a named attribute.
    Other,
}

impl Kind {
    /// Both versions number the types alike.
    pub(crate) fn from_wire(number: u32) -> Self {
        match number {
            1 => Self::File,
            2 => Self::Directory,
            3 => Self::BlockDevice,
            4 => Self::CharacterDevice,
            5 => Self::Symlink,
            6 => Self::Socket,
            7 => Self::Fifo,
            _ => Self::Other,
        }
    }
}

/// The attributes of a file. Those that an NFSv4 server does not keep are zero or empty.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attributes {
    /// Its type.
    pub kind: Kind,
    /// Its permissions, with the set-id and sticky bits.
    pub mode: u32,
    /// How many names it has.
    pub links: u32,
    /// Its owner: a number, or from some NFSv4 servers `name@domain`. The server chooses this text.
    pub owner: String,
    /// Its group, likewise.
    pub group: String,
    /// Its length in bytes.
    pub size: u64,
    /// The bytes of storage that it takes.
    pub used: u64,
    /// Its inode number.
    pub file_id: u64,
    /// When it was last read.
    pub accessed: SystemTime,
    /// When its contents last changed.
    pub modified: SystemTime,
    /// When its attributes last changed.
    pub changed: SystemTime,
    /// NFSv4's change attribute, which also counts changes within one tick of the server's clock.
    pub(crate) change: u64,
}

impl Attributes {
    pub(crate) fn times(&self) -> Times {
        Times { accessed: self.accessed, modified: self.modified }
    }

    /// Whether the file may have been written between `earlier` and these. A writer can set the time of
    /// modification back, so a change of attributes alone counts too.
    pub(crate) fn differ_from(&self, earlier: &Self) -> bool {
        let stamp = |file: &Self| (file.size, file.modified, file.changed, file.change);
        stamp(self) != stamp(earlier)
    }
}

/// One name in a directory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// Never empty, `.` or `..`, and without `/` or NUL. It may hold any other byte.
    pub name: OsString,
    /// `None` if the server lists the name and refuses to say more.
    pub attributes: Option<Attributes>,
    /// If it was asked for, and the server gave it.
    pub(crate) handle: Option<Handle>,
}

pub(crate) fn time(seconds: i64, nanoseconds: u32) -> Result<SystemTime> {
    let whole = Duration::from_secs(seconds.unsigned_abs());
    let time = if seconds < 0 {
        SystemTime::UNIX_EPOCH.checked_sub(whole)
    } else {
        SystemTime::UNIX_EPOCH.checked_add(whole)
    };
    (time.and_then(|time| time.checked_add(Duration::from_nanos(nanoseconds.into()))))
        .ok_or_else(|| server_sent(format_args!("a time of {seconds} s and {nanoseconds} ns")))
}
