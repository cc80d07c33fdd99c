//! Bounding the bytes that wait in the kernel for a peer to take them.
//!
//! Left alone, TCP accepts up to 4 MiB for each peer that has stopped reading. `TCP_NOTSENT_LOWAT`
//! limits what has not left yet and not what is in flight, so it costs no bandwidth while the
//! worker comes back in time. Every socket starts with a low limit. A connection that reaches it
//! may take one of the engine's few leases on a high one, so that a lone stream has a deep queue.

use std::{
    os::fd::AsFd,
    sync::Arc,
    time::{Duration, Instant},
};

use socket2::Socket;

use crate::socket::{self, Backlog};

/// The limit without a lease. TCP checks it once for each segment, so up to 64 KiB more can wait.
pub(crate) const LOW_LIMIT: u32 = 32 << 10;
const HIGH_LIMIT: u32 = 1 << 20;
const LEASES: usize = 4;
/// How often the holder of a lease must show that it still needs it.
const TERM: Duration = Duration::from_millis(200);

/// An engine's leases. Each one that is out holds a reference.
#[derive(Debug, Default)]
pub(super) struct Leases(Arc<()>);

/// The right to the high limit. It stays with its socket for as long as the bytes do.
#[derive(Debug)]
pub(crate) struct Lease {
    _counted: Arc<()>,
    pub(super) until: Instant,
}

impl Leases {
    /// Raises the socket's limit, if a lease is free.
    #[cold]
    pub(super) fn take(&self, socket: &Socket, now: Instant) -> Option<Lease> {
        let out = Arc::strong_count(&self.0) - 1;
        let raised = out < LEASES && socket.set_tcp_notsent_lowat(HIGH_LIMIT).is_ok();
        raised.then(|| Lease { _counted: Arc::clone(&self.0), until: now + TERM })
    }
}

impl Lease {
    /// Extends the lease if more than the low limit is waiting, and else ends it.
    pub(super) fn renew(self, socket: &Socket, now: Instant) -> Option<Self> {
        if socket::backlog(socket.as_fd(), Backlog::Unsent) > LOW_LIMIT as usize {
            return Some(Self { until: now + TERM, ..self });
        }
        // If this fails, the connection has gone.
        let _ = socket.set_tcp_notsent_lowat(LOW_LIMIT);
        None
    }
}
