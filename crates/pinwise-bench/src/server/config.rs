//! What a server allows its clients, and the checks of a test against that.

use std::{fmt, net::TcpStream, sync::Arc, time::Duration};

use pinwise::{Error, ErrorKind, Result};
use pinwise_runtime::RuntimeConfig;

use super::Guest;
use crate::{Length, Settings};

/// The longest pause of a latency test that is served. Nothing interrupts one.
const LONGEST_GAP_US: u32 = 1_000_000;

type Handler = dyn Fn(TcpStream, [u8; 16], &Guest) -> Result<()> + Send + Sync;

/// Another protocol on a server's port.
#[derive(Clone)]
pub(super) struct Protocol {
    pub prefix: &'static [u8],
    pub handler: Arc<Handler>,
}

impl fmt::Debug for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Protocol({})", self.prefix.escape_ascii())
    }
}

/// The settings of a [`Server`](super::Server).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerConfig {
    /// Only its allow list counts. Without one, only this host is admitted.
    pub admission: RuntimeConfig,
    /// Connections that have not stated their test yet. A further one ends the oldest.
    pub max_handshakes: usize,
    /// How long a connection may take to say what it is, and then to state its test.
    pub handshake_timeout: Duration,
    /// Clients at once.
    pub max_clients: usize,
    /// Those that may come from one address.
    pub max_clients_per_host: usize,
    /// How long one client is served.
    pub max_duration: Duration,
    /// Whether a client may have the server's buffers put on huge pages.
    pub huge_pages: bool,
    /// Whether a client may have them put on a GPU.
    pub gpus: bool,
    /// The test to run with stock perftest, which does not say what it wants.
    pub perftest: Option<Settings>,
    pub(super) protocols: Vec<Protocol>,
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            admission: RuntimeConfig::new(),
            max_handshakes: 1024,
            handshake_timeout: Duration::from_secs(10),
            max_clients: 64,
            max_clients_per_host: 16,
            max_duration: Duration::from_secs(3600),
            huge_pages: false,
            gpus: false,
            perftest: None,
            protocols: Vec::new(),
        }
    }
}

pub(super) fn refusal(limit: &'static str, message: String, help: &str) -> Error {
    Error::new(ErrorKind::Rejected, message).with_limit(limit).with_help(help)
}

impl ServerConfig {
    /// Hands `handler` each admitted connection whose first 16 bytes start with `prefix`, with those
    /// bytes. The stream blocks, and the handler has a thread and one client's place.
    pub fn add_protocol(
        &mut self,
        prefix: &'static [u8],
        handler: impl Fn(TcpStream, [u8; 16], &Guest) -> Result<()> + Send + Sync + 'static,
    ) {
        self.protocols.push(Protocol { prefix, handler: Arc::new(handler) });
    }

    /// What ends a client that has had its time, or refuses one that would need more.
    pub(super) fn too_long(&self, what: &str) -> Error {
        let message = format!("{what} the {:?} for which a client is served", self.max_duration);
        refusal("max_duration", message, "shorten the test, or raise the server's --max-duration")
    }

    /// Refuses a client's test if it is beyond what is allowed, whoever else is being served.
    pub(super) fn check(&self, settings: &Settings) -> Result<()> {
        if let Length::Timed { seconds, .. } = settings.length
            && Duration::from_secs(seconds.into()) >= self.max_duration
        {
            return Err(self.too_long(&format!("-D {seconds} does not fit")));
        }
        if settings.latency_gap_us > LONGEST_GAP_US {
            let message = format!("--latency_gap is above {LONGEST_GAP_US}");
            return Err(Error::new(ErrorKind::Rejected, message));
        }
        if settings.huge_pages && !self.huge_pages {
            let message = "it keeps its huge pages from clients".to_owned();
            let help = "leave out --use_hugepages, or give the server --allow-huge-pages";
            return Err(refusal("allow_huge_pages", message, help));
        }
        if settings.gpu.is_some() && !self.gpus {
            let message = "it keeps its GPUs from clients".to_owned();
            let help = "leave out --use_cuda or --use_rocm, or give the server --allow-gpus";
            return Err(refusal("allow_gpus", message, help));
        }
        Ok(())
    }
}
