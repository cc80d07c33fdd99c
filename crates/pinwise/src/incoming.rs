//! Requests to connect, and the bound on those that await an answer.
//!
//! A request belongs to no worker. It owns its CM id or socket, and its share of the budget.

use std::{fmt, net::SocketAddr, sync::Arc};

use pinwise_verbs::{self as verbs, ListenerId, QueueShape};

use crate::{Charge, Device, Error, ErrorKind, Event, Result, budget::allocation};

/// Requests that may await an answer from one listener.
const MOST_UNANSWERED: usize = 4096;
/// Requests that a listener's charge covers, so that a peer is heard however full the budget.
const PREPAID: usize = 16;
/// The provider's own record of a request.
const PROVIDER_BYTES: usize = 192;

/// A peer's request to connect (`RDMA_CM_EVENT_CONNECT_REQUEST`).
///
/// Any worker of [its card](Self::device) may [accept](crate::Worker::accept) it, on any thread
/// (`rdma_migrate_id`). It outlives the listener and the worker that reported it. Dropping it
/// rejects it.
#[doc(alias("RDMA_CM_EVENT_CONNECT_REQUEST", "rdma_get_request", "rdma_migrate_id"))]
// Its box is the second word, as a `Completion`'s `Returned` is.
#[repr(C)]
pub struct Incoming {
    /// The worker's listener that it came to. An acceptor's requests have none.
    pub(crate) listener: Option<ListenerId>,
    pub(crate) request: Box<ConnectRequest>,
}

pub(crate) struct ConnectRequest {
    pub(crate) request: Box<dyn verbs::Request>,
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    pub(crate) data: Vec<u8>,
    pub(crate) device: Device,
    pub(crate) _place: Place,
}

impl Incoming {
    /// The card that it came by.
    pub fn device(&self) -> &Device {
        &self.request.device
    }

    /// The address that the peer dialled.
    pub fn local_addr(&self) -> SocketAddr {
        self.request.local
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.request.peer
    }

    /// The peer's private data. InfiniBand and RoCE pad it with zeros.
    #[doc(alias = "private_data")]
    pub fn data(&self) -> &[u8] {
        &self.request.data
    }

    /// Turns it down (`rdma_reject`), and shows the peer `data`. Data beyond
    /// [the limit](crate::Capabilities::max_reject_data) is an error, and the peer is shown none.
    #[doc(alias = "rdma_reject")]
    pub fn reject(self, data: &[u8]) -> Result<()> {
        self.request.request.reject(data)
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Incoming")
            .field("peer", &self.request.peer)
            .field("local", &self.request.local)
            .field("device", &self.request.device.name())
            .finish()
    }
}

/// A listener's charge, of which each unanswered request holds a reference.
pub(crate) struct Backlog(Arc<Charge>);

/// One request's place in a [`Backlog`].
pub(crate) struct Place {
    _listener: Arc<Charge>,
    _beyond_prepaid: Option<Charge>,
}

impl Backlog {
    /// What a listener of `device` is charged.
    pub(crate) fn estimate(device: &Device) -> usize {
        let data = device.capabilities().max_request_data as usize;
        device.raw().queue_bytes(QueueShape::Listener) + PREPAID * request_bytes(data)
    }

    pub(crate) fn new(listener: Charge) -> Self {
        Self(Arc::new(listener))
    }

    /// A place for a request of `peer` with `data` bytes. Without one the request must be dropped,
    /// and that has been logged.
    pub(crate) fn admit(&self, peer: SocketAddr, data: usize) -> Option<Place> {
        let unanswered = Arc::strong_count(&self.0) - 1;
        let charge = match unanswered {
            ..PREPAID => Ok(None),
            PREPAID..MOST_UNANSWERED => {
                self.0.owner().charge_records(request_bytes(data), "a request to connect").map(Some)
            }
            _ => {
                let message = format!("{MOST_UNANSWERED} requests await an answer already");
                Err(Error::new(ErrorKind::QueueFull, message))
            }
        };
        match charge {
            Ok(charge) => Some(Place { _listener: self.0.clone(), _beyond_prepaid: charge }),
            Err(error) => {
                tracing::warn!(%peer, %error, limit = error.limit(), "refused a connection");
                None
            }
        }
    }
}

fn request_bytes(data: usize) -> usize {
    // A queue of events may have room for twice what it holds.
    allocation(size_of::<ConnectRequest>())
        + PROVIDER_BYTES
        + allocation(data)
        + 2 * size_of::<Event>()
}
