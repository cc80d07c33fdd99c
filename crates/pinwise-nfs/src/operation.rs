//! What the client asks of a server, whatever the version. `v3` and `v4` put each on the wire.

use pinwise::Frozen;
use pinwise_files::Times;

use crate::{Attributes, Entry, acl::Acl};

/// The server's name for a file.
pub(crate) type Handle = Vec<u8>;
/// Changes when the server may have lost what it had not committed, or has renumbered a directory.
pub(crate) type Verifier = [u8; 8];

/// The longest path or target of a link, as in Linux.
pub(crate) const MAX_PATH: usize = 4096;
/// The longest name. A file system that counts 255 UTF-16 units has names of 765 bytes.
pub(crate) const MAX_NAME: usize = 1024;

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub handle: Handle,
    pub attributes: Attributes,
}

/// A name in a directory.
#[derive(Clone, Copy)]
pub(crate) struct Name<'a> {
    pub directory: &'a [u8],
    pub name: &'a [u8],
}

pub(crate) trait Operation: Sync {
    type Output;
    /// Doing it twice is not the same as doing it once.
    const ONCE: bool = false;
}

pub(crate) struct GetAttributes<'a>(pub &'a [u8]);

impl Operation for GetAttributes<'_> {
    type Output = Attributes;
}

pub(crate) struct Lookup<'a>(pub Name<'a>);

impl Operation for Lookup<'_> {
    type Output = (Handle, Option<Attributes>);
}

pub(crate) struct ReadLink<'a>(pub &'a [u8]);

impl Operation for ReadLink<'_> {
    type Output = Vec<u8>;
}

pub(crate) struct GetLimits<'a>(pub &'a [u8]);

/// The most bytes in one READ and one WRITE.
pub(crate) struct Limits {
    pub read: u64,
    pub write: u64,
}

impl Operation for GetLimits<'_> {
    type Output = Limits;
}

pub(crate) struct ReadDirectory<'a> {
    pub directory: &'a [u8],
    pub cookie: u64,
    pub verifier: Verifier,
    pub bytes: u32,
    pub detail: Detail,
}

/// What a listing says of each entry. Each includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Detail {
    Name,
    Attributes,
    Handle,
}

pub(crate) struct Page {
    pub entries: Vec<Entry>,
    /// Where the next page starts.
    pub cookie: u64,
    pub verifier: Verifier,
    pub is_last: bool,
}

impl Operation for ReadDirectory<'_> {
    type Output = Page;
}

/// Its data stays in the answer: see `Answer::data`.
pub(crate) struct Read<'a> {
    pub file: &'a [u8],
    pub offset: u64,
    pub count: u32,
}

/// What a READ says of its data.
pub(crate) struct Fetched {
    pub count: usize,
    pub eof: bool,
}

impl Operation for Read<'_> {
    type Output = Fetched;
}

/// As [`Read`], with the file's size and times after the data has left it, where one call can give both.
pub(crate) struct ReadAndCheck<'a>(pub Read<'a>);

impl Operation for ReadAndCheck<'_> {
    type Output = (Fetched, Option<Attributes>);
}

pub(crate) struct Write<'a> {
    pub file: &'a [u8],
    pub offset: u64,
    pub data: Frozen,
    pub stable: bool,
}

impl Write<'_> {
    /// `FILE_SYNC` or `UNSTABLE`.
    pub(crate) fn stable_how(&self) -> u32 {
        if self.stable { 2 } else { 0 }
    }
}

pub(crate) struct Written {
    pub count: u32,
    pub stable: bool,
    pub verifier: Verifier,
}

impl Operation for Write<'_> {
    type Output = Written;
}

pub(crate) struct Commit<'a>(pub &'a [u8]);

impl Operation for Commit<'_> {
    type Output = Verifier;
}

/// Makes a regular file, unless the name is taken.
pub(crate) struct Create<'a> {
    pub at: Name<'a>,
    pub mode: u32,
}

impl Operation for Create<'_> {
    type Output = Option<Handle>;
    const ONCE: bool = true;
}

pub(crate) struct MakeDirectory<'a> {
    pub at: Name<'a>,
    pub mode: u32,
}

impl Operation for MakeDirectory<'_> {
    type Output = ();
    const ONCE: bool = true;
}

pub(crate) struct MakeLink<'a> {
    pub at: Name<'a>,
    pub target: &'a [u8],
}

impl Operation for MakeLink<'_> {
    type Output = ();
    const ONCE: bool = true;
}

pub(crate) struct Remove<'a> {
    pub at: Name<'a>,
    pub is_directory: bool,
}

impl Operation for Remove<'_> {
    type Output = ();
    const ONCE: bool = true;
}

pub(crate) struct Rename<'a> {
    pub from: Name<'a>,
    pub to: Name<'a>,
}

impl Operation for Rename<'_> {
    type Output = ();
    const ONCE: bool = true;
}

#[derive(Clone, Copy)]
pub(crate) enum Setting<'a> {
    Mode(u32),
    /// As the server gave it in [`Attributes`].
    Owner(&'a str),
    Group(&'a str),
    Times(Times),
}

pub(crate) struct SetAttribute<'a>(pub &'a [u8], pub Setting<'a>);

impl Operation for SetAttribute<'_> {
    type Output = ();
}

/// Whether the server would let the caller write a file.
pub(crate) struct MayWrite<'a>(pub &'a [u8]);

impl MayWrite<'_> {
    /// The bit of ACCESS, in both versions.
    pub(crate) const MODIFY: u32 = 4;
}

impl Operation for MayWrite<'_> {
    type Output = bool;
}

pub(crate) struct GetAcl<'a>(pub &'a [u8]);

impl Operation for GetAcl<'_> {
    /// `None` if the server keeps none for the file.
    type Output = Option<Acl>;
}

pub(crate) struct SetAcl<'a>(pub &'a [u8], pub &'a Acl);

impl Operation for SetAcl<'_> {
    type Output = ();
}

pub(crate) fn verifier(results: &mut pinwise_rpc::Decoder<'_>) -> pinwise::Result<Verifier> {
    results.u64().map(u64::to_be_bytes)
}
