//! A second connection for long uploads.
//!
//! A software device, and Linux's server, do one connection's work on one core at a time. The second is made
//! in the background, and carries every other write. In version 4.1 both belong to the same session. Reads
//! gain nothing from it.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Once, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use async_lock::RwLock;
use pinwise_rpc::{Client, ClientConfig, Endpoint};

use crate::waiting::{on_thread, within};

/// With less free memory than this, a client keeps to one connection.
const MIN_ROOM: usize = 64 << 20;
/// How long a client that closes waits for the handshake.
const HANDSHAKE_WAIT: Duration = Duration::from_secs(5);

pub(crate) struct SecondConnection {
    /// `None` if it is not to be made.
    plan: Option<(Endpoint, SocketAddr, ClientConfig)>,
    started: Once,
    pieces: AtomicU64,
    made: Arc<OnceLock<Client>>,
    /// The thread that makes it holds this for reading.
    connecting: Arc<RwLock<()>>,
}

impl SecondConnection {
    pub(crate) fn new(
        endpoint: &Endpoint,
        server: SocketAddr,
        config: ClientConfig,
        room: usize,
    ) -> Self {
        let plan = (room >= MIN_ROOM).then(|| (endpoint.clone(), server, config));
        Self {
            plan,
            started: Once::new(),
            pieces: AtomicU64::new(0),
            made: Arc::default(),
            connecting: Arc::default(),
        }
    }

    pub(crate) fn get(&self) -> Option<&Client> {
        self.made.get()
    }

    /// Starts to make it, unless that has been tried.
    pub(crate) fn start(&self) {
        self.started.call_once(|| {
            let Some((endpoint, server, config)) = self.plan.clone() else { return };
            let Some(guard) = self.connecting.try_read_arc() else { return };
            let made = self.made.clone();
            // If the server takes no second connection, the first does all.
            drop(on_thread(move || {
                let _guard = guard;
                let client = Client::connect(endpoint, server, config)?;
                made.get_or_init(|| client);
                Ok(())
            }));
        });
    }

    /// Waits a while for a handshake that is under way. A process that exits in the middle of one can crash
    /// the connection manager of a server on Linux's siw.
    pub(crate) fn settle(&self) -> impl Future<Output = ()> + use<> {
        let connecting = self.connecting.clone();
        async move { drop(within(HANDSHAKE_WAIT, connecting.write()).await) }
    }

    /// Counts a piece, and gives the connection if the piece is to go through it.
    pub(crate) fn take_turn(&self) -> Option<Client> {
        let piece = self.pieces.fetch_add(1, Relaxed);
        self.get().filter(|_| piece.is_multiple_of(2)).cloned()
    }
}
