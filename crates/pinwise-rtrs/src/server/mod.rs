//! The server as its user holds it: the checks at its start, its thread and its events.

mod chunks;
mod config;
mod driver;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod send_queue;
mod service;
mod session;
mod session_driver;
mod sizing;

use std::{
    fmt, iter,
    net::{SocketAddr, ToSocketAddrs},
    sync::{
        Mutex,
        mpsc::{self, Receiver},
    },
    time::Duration,
};

use pinwise::{ByteSize, Device, Error, ErrorKind, Features, Result};
use pinwise_base::sync::lock;
use pinwise_runtime::{Runtime, Stopper};

use self::driver::Driver;
pub use self::{
    config::{ServerConfig, Sizes},
    service::{ClientInfo, Direction, Request, Service},
    sizing::Footprint,
};
use crate::heartbeat::HeartbeatConfig;

/// Events that wait for their reader.
const EVENTS: usize = 256;

/// Something for a server's log. Its texts are safe to print.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A path takes requests.
    #[non_exhaustive]
    PathUp {
        /// Its session's name.
        session: String,
        /// Where it comes from.
        peer: SocketAddr,
    },
    /// A path has ended, or has failed to come up.
    #[non_exhaustive]
    PathDown {
        /// Its session's name, if the client has given one yet.
        session: String,
        /// Where it came from.
        peer: SocketAddr,
        /// Why.
        cause: Error,
    },
    /// A peer that the allow list admits was turned down.
    #[non_exhaustive]
    Rejected {
        /// Who.
        peer: SocketAddr,
        /// Why.
        cause: Error,
    },
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PathUp { session, peer } => {
                write!(f, "session \"{session}\": the path from {peer} is up")
            }
            Self::PathDown { session, peer, cause } => {
                write!(f, "session \"{session}\": the path from {peer} is down: {cause}")
            }
            Self::Rejected { peer, cause } => write!(f, "rejected {peer}: {cause}"),
        }
    }
}

/// Serves sessions on a thread of its own. Dropping it ends them without waiting for their requests.
#[derive(Debug)]
#[doc(alias = "rtrs_srv_open")]
pub struct Server {
    runtime: Runtime,
    addresses: Vec<SocketAddr>,
    sizes: Sizes,
    events: Mutex<Receiver<Event>>,
}

impl Server {
    /// Listens on `addresses`, with sessions [sized](ServerConfig::sizes) from the whole of the device's
    /// budget. Set that to a constant, so that a restart gives the same sizes. It takes fewer sessions
    /// if the locked-memory limit could not hold them all. It fails if that holds none, or if the machine
    /// could not hold the rest.
    ///
    /// RTRS has no authentication, so only this host is admitted unless the [runtime's
    /// settings](ServerConfig::runtime) name others.
    pub fn start(
        device: &Device,
        addresses: impl ToSocketAddrs,
        config: ServerConfig,
        service: impl Service,
    ) -> Result<Self> {
        crate::require_immediate_data(device)?;
        if config.always_invalidate {
            crate::require(
                device,
                Features::WINDOWS_TYPE_1,
                "invalidation needs type-1 memory windows",
            )?;
        }
        let sizes = config.sizes(device.domain().owner().budget().limit())?;
        let sizes = fit_sessions(device, sizes, config.always_invalidate)?;

        let settings =
            config.runtime.clone().default_handshake_timeout(HeartbeatConfig::LINUX.timeout);
        let settings = settings.this_host_by_default();
        let mut runtime = Runtime::new(device, settings);
        let mut bound = Vec::new();
        let (report, events) = mpsc::sync_channel(EVENTS);
        runtime.spawn(|cx| {
            bound = cx.listen_on_all(addresses)?;
            Ok(Driver::new(cx, &config, sizes, service, report))
        })?;
        Ok(Self { runtime, addresses: bound, sizes, events: events.into() })
    }

    /// The first address that it listens on, with the port filled in.
    pub fn local_addr(&self) -> SocketAddr {
        self.addresses[0]
    }

    /// All of them.
    pub fn local_addrs(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// What each session gets.
    pub fn sizes(&self) -> Sizes {
        self.sizes
    }

    /// What happens, waiting for each, until the server has ended. While 256 are unread, more are dropped.
    pub fn events(&self) -> impl Iterator<Item = Event> {
        iter::from_fn(|| lock(&self.events).recv().ok())
    }

    /// What shuts it down from another thread. It then starts no more requests, and answers those that run.
    pub fn stopper(&self) -> &Stopper {
        self.runtime.stopper()
    }

    /// [Stops](Self::stopper) it, and waits up to `timeout` for that.
    pub fn shutdown(self, timeout: Duration) -> Result<()> {
        self.runtime.shutdown(timeout).map(drop)
    }

    /// Waits until it has ended, and returns its failure if it had one.
    pub fn join(self) -> Result<()> {
        self.runtime.join().map(drop)
    }
}

/// Lowers the number of sessions to what this process may lock. A session's own sizes cannot follow that
/// limit, since they must be the same after a restart.
fn fit_sessions(device: &Device, mut sizes: Sizes, has_windows: bool) -> Result<Sizes> {
    let mapped = sizes.chunk_bytes() + sizes.queue_bytes();
    if device.supports(Features::PINS_MEMORY)
        && let Some(lockable) = pinwise::locked_memory_limit()
    {
        let mut pinned = mapped;
        if has_windows && device.supports(Features::UNBOUNDED_WINDOWS) {
            // Each window then has an MR of its chunk alone.
            pinned += sizes.chunk_bytes();
        }
        if lockable < pinned {
            let pinned = ByteSize::from(pinned);
            let lockable = ByteSize::from(lockable);
            let message =
                format!("one session takes {pinned}, and this process may lock {lockable}");
            return Err(Error::new(ErrorKind::SystemLimit, message).with_help(
                "raise the limit with `ulimit -l unlimited` or LimitMEMLOCK=, or lower `--memory`",
            ));
        }
        sizes.sessions = (lockable / pinned).min(sizes.sessions as usize) as u32;
    }

    // Taking as many sessions as fit here would let them fill the machine.
    let sessions = sizes.sessions;
    let needed = ByteSize::from(mapped.saturating_mul(sessions as usize));
    let machine = ByteSize::from(pinwise::machine_memory());
    if machine < needed {
        let message = format!(
            "{sessions} sessions take {needed}, and the machine or the cgroup has {machine}"
        );
        return Err(Error::new(ErrorKind::SystemLimit, message).with_help("lower `--memory`"));
    }
    Ok(sizes)
}
