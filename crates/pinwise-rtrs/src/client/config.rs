//! A client's settings, and the plain values that name and describe its paths.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use pinwise::{Error, Result};
use pinwise_runtime::RuntimeConfig;

use crate::{heartbeat::HeartbeatConfig, wire::LONGEST_NAME};

/// How a request's path is chosen among those that are up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Policy {
    /// Each in turn.
    RoundRobin,
    /// The one with the fewest requests.
    #[default]
    LeastInFlight,
    /// The one whose latest heartbeat came back soonest.
    LeastLatency,
}

/// The two ends of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathAddress {
    /// Where the server listens.
    pub server: SocketAddr,
    /// The local address, in place of the route's.
    pub source: Option<IpAddr>,
}

impl PathAddress {
    /// Leaves from this local address.
    #[must_use]
    pub fn source(self, source: IpAddr) -> Self {
        Self { source: Some(source), ..self }
    }
}

impl From<SocketAddr> for PathAddress {
    fn from(server: SocketAddr) -> Self {
        Self { server, source: None }
    }
}

impl fmt::Display for PathAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(source) = self.source {
            write!(f, "{source}@")?;
        }
        self.server.fmt(f)
    }
}

/// Names one of a client's paths, for as long as the client dialled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PathId(pub(super) u32);

/// How a path stands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PathStatus {
    /// Its name.
    pub id: PathId,
    /// Its ends.
    pub address: PathAddress,
    /// The card that it was last dialled by.
    pub device: Option<String>,
    /// Whether it takes requests.
    pub is_up: bool,
    /// The requests that it has been given, repeats included.
    pub requests: u64,
    /// Those that await their response.
    pub in_flight: u32,
    /// How often it has been lost after it was up.
    pub losses: u64,
    /// That of its latest heartbeat.
    pub round_trip: Option<Duration>,
    /// Why it was last lost, or failed to come up.
    pub last_error: Option<Error>,
}

/// The settings of a [`Client`](crate::Client).
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientConfig {
    pub(super) name: Option<String>,
    pub(super) policy: Policy,
    pub(super) heartbeats: HeartbeatConfig,
    pub(super) reconnect_timeout: Duration,
    pub(super) timeout: Duration,
    pub(super) runtime: RuntimeConfig,
}

impl Default for ClientConfig {
    fn default() -> Self {
        Self {
            name: None,
            policy: Policy::default(),
            heartbeats: HeartbeatConfig::LINUX,
            reconnect_timeout: Duration::from_secs(30),
            timeout: Duration::from_secs(120),
            runtime: RuntimeConfig::new(),
        }
    }
}

impl ClientConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The session's name at the server: up to 254 bytes, with no `/` or `.`. Linux's server refuses one
    /// that is in use. By default it is `pinwise-` and a random number.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// How paths are chosen.
    pub fn policy(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }

    /// How often a path is asked whether it is there, and the silence that then ends it; 5 s and 30 s by
    /// default, as in Linux. A path also has that long to finish its handshake.
    pub fn heartbeat(self, interval: Duration, timeout: Duration) -> Self {
        Self { heartbeats: HeartbeatConfig { interval, timeout }, ..self }
    }

    /// How long requests wait once no path is up; 30 s by default. After that they fail at once, as in
    /// Linux, until a path is back. Paths are dialled for ever.
    pub fn reconnect_timeout(self, reconnect_timeout: Duration) -> Self {
        Self { reconnect_timeout, ..self }
    }

    /// The longest that a request may take, and that one may wait for memory before that; 120 s by default.
    /// If it has been sent by then, its path is closed and dialled again, and pinwise's server lets no later
    /// request start until it has ended. It may be passed by a quarter, or by 1 s if that is less.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The settings of the threads that it shares with the endpoint's other clients, such as how long
    /// they spin and on which cores.
    pub fn runtime(self, runtime: RuntimeConfig) -> Self {
        Self { runtime, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        match &self.name {
            Some(name)
                if !(1..=LONGEST_NAME).contains(&name.len()) || name.contains(['/', '.', '\0']) =>
            {
                let message = format!(
                    "{name:?} is no session's name: that has 1 to {LONGEST_NAME} bytes, and no `/` or `.`"
                );
                Err(Error::invalid_input(message))
            }
            _ => self.heartbeats.check(),
        }
    }
}
