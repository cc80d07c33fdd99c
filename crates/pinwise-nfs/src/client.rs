//! The client: connecting, and asking about one file.
//!
//! It holds what all clones of a `Client` share. The other calls are in the modules named for them.

use std::{
    ffi::OsString,
    fmt, mem,
    net::SocketAddr,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use futures_util::future::join;
use pinwise::{Error, Result};
use pinwise_rpc::{Auth, ClientStats, Endpoint};
use rustix::io::Errno;

use crate::{
    Attributes, ClientConfig, Kind, Version,
    config::own_credentials,
    connection::Connection,
    operation::ReadLink,
    paths::{Last, ends_as_directory},
    v3::mount::Exports,
};

/// A connection to an NFS server. Clones share it, and any number of threads and tasks may use it.
///
/// A path starts at the server's root, with or without a leading `/`: it is what would follow `HOST:` in
/// a mount of that version. Relative symbolic links are followed on that server. A link that is absolute
/// or leads above the root is refused with `EXDEV`, as it means another file on each host, and another
/// user's link in a sticky directory with `EACCES`. Nothing is cached but the list of exports.
///
/// Each call has a blocking form, and an `async` one that works under any runtime and may be dropped.
/// A call outlasts a lost connection or a restart of the server, up to the
/// [timeout](ClientConfig::timeout); the first connection, and each to rpcbind or MOUNT, is tried once.
/// Where a file system would give an `errno`, the error has the same [`raw_os_error`](pinwise::Error::raw_os_error).
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    connection: Connection,
    /// Only version 3 has them.
    exports: Option<Exports>,
    /// The caller's uid, as [`Attributes::owner`] spells it.
    user: String,
}

/// Puts what was tried before any error of `work`.
pub(crate) async fn attempt<T>(
    verb: &str,
    path: &Path,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    work.await.map_err(|error| error.context(format_args!("cannot {verb} {path:?}")))
}

impl Client {
    /// As [`connect`](Self::connect), under any runtime.
    pub async fn connect_async(
        endpoint: impl Into<Endpoint>,
        server: SocketAddr,
        config: ClientConfig,
    ) -> Result<Self> {
        let endpoint = endpoint.into();
        let ClientConfig { version, credentials, uid, gid, timeout, mount_port, pool } = config;
        if version != Version::V3 && mount_port.is_some() {
            let message = format!("a MOUNT port was given, and NFSv{version} has no MOUNT");
            let error = Error::invalid_input(message);
            return Err(error.with_help("choose version 3, or give no such port"));
        }
        let mut credentials = credentials.map_or_else(own_credentials, Ok)?;
        if uid.is_some() || gid.is_some() {
            credentials.uid = uid.unwrap_or(credentials.uid);
            credentials.gid = gid.unwrap_or(credentials.gid);
            credentials.groups.clear();
        }
        let user = credentials.uid.to_string();
        let auth = Auth::Sys(credentials);
        // MOUNT is asked over TCP while the RDMA connection is made.
        let exports = (version == Version::V3)
            .then(|| Exports::list(server, mount_port, auth.clone(), timeout));
        let connection =
            Connection::connect(&endpoint, server, version, auth, timeout, pool).await?;
        let exports = match exports {
            Some(exports) => Some(exports.await?),
            None => None,
        };
        Ok(Self(Arc::new(Shared { connection, exports, user })))
    }

    pub(crate) fn connection(&self) -> &Connection {
        &self.0.connection
    }

    pub(crate) fn exports(&self) -> Option<&Exports> {
        self.0.exports.as_ref()
    }

    pub(crate) fn user(&self) -> &str {
        &self.0.user
    }

    /// The counters of its connection, such as how often it has reconnected. They include those of the
    /// second connection that a long upload makes.
    pub fn stats(&self) -> Result<ClientStats> {
        let mut stats = self.connection().rpc.stats()?;
        if let Some(second) = self.connection().second.get() {
            let more = second.stats()?;
            stats.reconnects += more.reconnects;
            stats.calls += more.calls;
            stats.resent += more.resent;
            stats.invalidations += more.invalidations;
        }
        Ok(stats)
    }

    /// As [`stat`](Self::stat), under any runtime.
    pub async fn stat_async(&self, path: impl AsRef<Path>) -> Result<Attributes> {
        let path = path.as_ref();
        let last = if ends_as_directory(path) { Last::Follow } else { Last::Stay };
        attempt("look up", path, async {
            Ok(self.locate(path, last).await?.existing()?.attributes.clone())
        })
        .await
    }

    /// As [`read_link`](Self::read_link), under any runtime.
    pub async fn read_link_async(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let path = path.as_ref();
        attempt("read the link", path, async {
            let place = self.locate(path, Last::Stay).await?;
            let node = place.existing()?;
            if node.attributes.kind != Kind::Symlink {
                return Err(Error::os("it is not a symbolic link", Errno::INVAL));
            }
            Ok(OsString::from_vec(self.connection().run(&ReadLink(&node.handle)).await?).into())
        })
        .await
    }

    /// As [`close`](Self::close), under any runtime.
    pub async fn close_async(self) -> Result<()> {
        self.end().await.map(drop)
    }

    /// As [`close_for_exit`](Self::close_for_exit), under any runtime.
    pub async fn close_for_exit_async(self) -> Result<()> {
        self.end().await.map(mem::forget)
    }

    /// Gives what is left to free, if this was the last handle.
    async fn end(self) -> Result<Option<Shared>> {
        // A second connection that the server leaves unanswered must not keep the session alive.
        let handshake = self.connection().second.settle();
        join(self.end_session(), handshake).await.0
    }

    async fn end_session(self) -> Result<Option<Shared>> {
        // Waits for the threads that remove or publish drafts.
        drop(self.connection().background.write().await);
        let shared = Arc::into_inner(self.0);
        if let Some(sessions) = shared.as_ref().and_then(|it| it.connection.sessions.as_ref()) {
            sessions.end().await.map_err(|error| error.context("cannot end the session"))?;
        }
        Ok(shared)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let server = self.connection().rpc.server();
        let version = self.connection().version();
        f.debug_struct("Client").field("server", &server).field("version", &version).finish()
    }
}
