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
};

use async_lock::RwLock;
use pinwise_rpc::{Client, ClientConfig, Endpoint};

use crate::waiting::on_thread;

/// With less free memory than this, a client keeps to one connection.
const MIN_ROOM: usize = 64 << 20;

pub(crate) struct SecondConnection {
    /// `None` if it is not to be made.
    plan: Option<(Endpoint, SocketAddr, ClientConfig)>,
    started: Once,
    pieces: AtomicU64,
    made: Arc<OnceLock<Client>>,
}

impl SecondConnection {
    pub(crate) fn new(
        endpoint: &Endpoint,
        server: SocketAddr,
        config: ClientConfig,
        room: usize,
    ) -> Self {
        let plan = (room >= MIN_ROOM).then(|| (endpoint.clone(), server, config));
        Self { plan, started: Once::new(), pieces: AtomicU64::new(0), made: Arc::default() }
    }

    pub(crate) fn get(&self) -> Option<&Client> {
        self.made.get()
    }

    /// Starts to make it, unless that has been tried. It holds `background` for reading meanwhile, so that
    /// no process exits in mid-handshake: that can crash the connection manager of a server on Linux's siw.
    pub(crate) fn start(&self, background: &Arc<RwLock<()>>) {
        self.started.call_once(|| {
            let Some((endpoint, server, config)) = self.plan.clone() else { return };
            let Some(guard) = background.try_read_arc() else { return };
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

    /// Counts a piece, and gives the connection if the piece is to go through it.
    pub(crate) fn take_turn(&self) -> Option<Client> {
        let piece = self.pieces.fetch_add(1, Relaxed);
        self.get().filter(|_| piece.is_multiple_of(2)).cloned()
    }
}
