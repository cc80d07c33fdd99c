//! The blocking form of each call, which also says what the call does.

use std::{
    io::{Read, Seek},
    net::SocketAddr,
    path::{Path, PathBuf},
};

use pinwise::Result;
use pinwise_rpc::Endpoint;

use crate::{
    Attributes, Client, ClientConfig, Entry, Reader, Source, Target, TreeOptions, TreeTotals,
    waiting::block,
};

impl Client {
    /// Connects to `server`, whose port is usually [`PORT`](crate::PORT), through the card of the
    /// endpoint that the route to it uses. A `&Device` is an endpoint with that one card. Version 3 also
    /// asks the same host for its exports, over TCP.
    ///
    /// The client's transfers will together take up to half of the memory that is free now, under the
    /// endpoint's budget and the locked-memory limit.
    pub fn connect(
        endpoint: impl Into<Endpoint>,
        server: SocketAddr,
        config: ClientConfig,
    ) -> Result<Self> {
        block(Self::connect_async(endpoint, server, config))
    }

    pinwise_runtime::blocking! {
        /// The attributes at `path`: those of a symbolic link itself, unless the path ends in `/`.
        stat = stat_async(path: impl AsRef<Path>) -> Attributes;

        /// The target of a symbolic link.
        read_link = read_link_async(path: impl AsRef<Path>) -> PathBuf;

        /// A directory's entries in the server's order, without `.` and `..`. They are charged to the
        /// budget until the call returns. It fails if that has no room for them, or they pass 1 GiB, as
        /// about 4 million do.
        list = list_async(path: impl AsRef<Path>) -> Vec<Entry>;

        /// Starts to read a regular file.
        open = open_async(path: impl AsRef<Path>) -> Reader;

        /// Copies a regular file to a local file, device or pipe by the rules of [`Target`], and returns its
        /// size. A new file gets the permissions of the server's. It fails if that changes meanwhile.
        get = get_async(path: impl AsRef<Path>, file: impl AsRef<Path>) -> u64;

        /// Makes or replaces a regular file with the rest of `source`, and returns its size.
        ///
        /// The bytes go to a draft in the same directory, which is renamed once the server has committed
        /// them all. So the path holds the old contents or the new, whatever fails. If the server restarts
        /// meanwhile, what it had not committed is read from `source` and written again. A source that
        /// cannot seek, such as a pipe, is written through to the server's disk piece by piece.
        /// Any other is read a second time at its end, and the call fails if it has changed.
        ///
        /// A new file gets `mode`, with no umask, as far as the directory's default ACL allows. A replaced
        /// one keeps its owner, group, permissions and ACL. The call fails if the server does not allow
        /// that, or the file is write-protected or has other hard links.
        put = put_async(path: impl AsRef<Path>, source: impl Read + Seek, mode: u32) -> u64;

        /// As [`put`](Self::put), from a local file, device or pipe. A new file gets the source's
        /// [mode](Source::mode).
        put_from = put_from_async(path: impl AsRef<Path>, source: Source) -> u64;

        /// Copies files, links and whole folders from the server, as `cp -r` does, several files at a time and
        /// with their times. Each file is copied by the rules of [`get`](Self::get).
        ///
        /// If `destination` is a folder, each source lands in it under its own name, and one that ends in `/.`
        /// gives its contents. Otherwise there must be one source, whose copy gets that name. The same call
        /// again finds that copy, and skips the files that are up to date.
        ///
        /// What cannot be copied is told to the [watcher](TreeOptions::watch), and the rest goes on. The call
        /// then fails at its end, with the first cause. So success means that all is durable at the target.
        get_tree = get_tree_async(sources: &[impl AsRef<Path>], destination: impl AsRef<Path>, options: TreeOptions) -> TreeTotals;

        /// As [`get_tree`](Self::get_tree), to the server. Each file is copied by the rules of
        /// [`put_from`](Self::put_from).
        put_tree = put_tree_async(sources: &[impl AsRef<Path>], destination: impl AsRef<Path>, options: TreeOptions) -> TreeTotals;

        /// Makes a directory with `mode`, and no umask. It fails if the name is taken, also when a lost
        /// reply hides whether this call took it.
        create_dir = create_dir_async(path: impl AsRef<Path>, mode: u32) -> ();

        /// Makes whichever of a directory and its parents are missing.
        create_dir_all = create_dir_all_async(path: impl AsRef<Path>, mode: u32) -> ();

        /// Removes a file, a link itself, or an empty directory.
        remove = remove_async(path: impl AsRef<Path>) -> ();

        /// As [`remove`](Self::remove), with all that a directory holds. It follows no link inside.
        remove_all = remove_all_async(path: impl AsRef<Path>) -> ();
    }

    /// Waits until the drafts of cancelled `put`s are removed and no second connection is half made, and drops
    /// this handle. If no clone or [`Reader`] is left, it tells an NFSv4.1 server to forget the client.
    /// Without that the server does so when the client's lease ends.
    pub fn close(self) -> Result<()> {
        block(self.close_async())
    }

    /// As [`close`](Self::close), for a process that is about to exit. The connection, its thread and its
    /// memory are never freed, which the kernel then does in less time.
    pub fn close_for_exit(self) -> Result<()> {
        block(self.close_for_exit_async())
    }
}

impl Reader {
    /// The next bytes, in the buffer that the server wrote them to, or `None` at the end. It fails if the
    /// file has changed. After an error it can be called again, and goes on at the same byte.
    pub fn read(&mut self) -> Result<Option<&[u8]>> {
        block(self.read_async())
    }

    /// Writes the rest of the file to `target`, finishes that, and returns the number of bytes. After each
    /// piece, `progress` is told how far it has come in the file.
    pub fn save(self, target: Target, progress: impl FnMut(u64)) -> Result<u64> {
        block(self.save_async(target, progress))
    }
}
