//! A client's settings, and this process's credentials for `AUTH_SYS` (RFC 5531, appendix A).

use std::{fmt, str::FromStr, time::Duration};

use pinwise::{Error, Pool, Result};
use pinwise_rpc::Credentials;
use rustix::{process, system};

/// `AUTH_SYS` has room for no more.
const MAX_GROUPS: usize = 16;

/// A version of NFS. It parses from and prints as `3` or `4.1`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Version {
    /// RFC 1813. It needs the server's MOUNT service over TCP.
    V3,
    /// RFC 8881.
    #[default]
    V4_1,
}

impl FromStr for Version {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().trim_start_matches("nfs").trim_start_matches('v') {
            "3" | "3.0" => Ok(Self::V3),
            "4" | "4.1" => Ok(Self::V4_1),
            _ => Err(Error::invalid_input("the NFS version is 3 or 4.1")),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::V3 => "3",
            Self::V4_1 => "4.1",
        })
    }
}

/// The settings of a [`Client`](crate::Client).
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientConfig {
    pub(crate) version: Version,
    pub(crate) credentials: Option<Credentials>,
    pub(crate) uid: Option<u32>,
    pub(crate) gid: Option<u32>,
    pub(crate) timeout: Duration,
    pub(crate) mount_port: Option<u16>,
    pub(crate) pool: Option<Pool>,
}

impl Default for ClientConfig {
    fn default() -> Self {
        Self::new()
    }
}

impl ClientConfig {
    /// NFSv4.1, as this process's user, with a timeout of 2 minutes.
    pub fn new() -> Self {
        let timeout = Duration::from_secs(120);
        Self {
            version: Version::default(),
            credentials: None,
            uid: None,
            gid: None,
            timeout,
            mount_port: None,
            pool: None,
        }
    }

    /// The version to speak.
    pub fn version(mut self, version: Version) -> Self {
        self.version = version;
        self
    }

    /// Who the calls are from. The default is this process's user, group and first 16 further groups.
    pub fn credentials(mut self, credentials: Credentials) -> Self {
        self.credentials = Some(credentials);
        self
    }

    /// Claims this user in place of the one in the credentials, and none of their further groups.
    pub fn uid(mut self, uid: u32) -> Self {
        self.uid = Some(uid);
        self
    }

    /// Claims this group in place of the one in the credentials, and none of their further groups.
    pub fn gid(mut self, gid: u32) -> Self {
        self.gid = Some(gid);
        self
    }

    /// How long to wait for one answer, reconnecting meanwhile, and how long to go on asking a server
    /// that says to try later. The default outlasts the 90 s grace period of a restarted Linux server.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// The TCP port of the server's MOUNT service, so that rpcbind is not asked. Only version 3 has one.
    pub fn mount_port(mut self, port: u16) -> Self {
        self.mount_port = Some(port);
        self
    }

    /// Takes its buffers from this pool, so that the clients of several servers can share one. By
    /// default it makes its own, as it does on a card with whose default domain this pool is not
    /// registered.
    pub fn pool(mut self, pool: &Pool) -> Self {
        self.pool = Some(pool.clone());
        self
    }
}

pub(crate) fn host_name() -> String {
    system::uname().nodename().to_string_lossy().into_owned()
}

pub(crate) fn own_credentials() -> Result<Credentials> {
    let groups = process::getgroups().map_err(|cause| Error::os("cannot list groups", cause))?;
    let groups = groups.iter().take(MAX_GROUPS).map(|group| group.as_raw());
    let user = process::geteuid().as_raw();
    let group = process::getegid().as_raw();
    Ok(Credentials::new(host_name(), user, group, groups))
}
