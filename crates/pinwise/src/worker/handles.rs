//! Handles to what a worker owns: QPs, SRQs and listeners.
//!
//! Handles may cross threads, so none of them touches the device. Dropping one puts a notice in the
//! worker's [`DropQueue`]. The worker wakes if it sleeps, and acts on the notice when it is next
//! polled.

use std::{
    fmt,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use pinwise_verbs::ListenerId;

use super::drop_queue::DropQueue;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub(super) enum Dropped {
    Connection(ConnectionId),
    Listener(ListenerId),
    Shared(SharedId),
    Loan {
        connection: ConnectionId,
        /// Among the connection's loans.
        index: usize,
        /// The peer was asked to invalidate its rkey.
        offered: bool,
    },
}

/// Tells its worker when it is dropped.
pub(super) struct DropGuard {
    drop_queue: Arc<DropQueue>,
    notice: Option<Dropped>,
}

impl DropGuard {
    pub(super) fn new(drop_queue: &Arc<DropQueue>, notice: Dropped) -> Self {
        Self { drop_queue: drop_queue.clone(), notice: Some(notice) }
    }

    pub(super) fn check_worker(&self, drop_queue: &Arc<DropQueue>, what: &str) -> Result<()> {
        if Arc::ptr_eq(&self.drop_queue, drop_queue) {
            return Ok(());
        }
        Err(Error::invalid_input(format!("the {what} belongs to another worker")))
    }

    pub(super) fn set(&mut self, notice: Dropped) {
        self.notice = Some(notice);
    }

    pub(super) fn disarm(mut self) {
        self.notice = None;
    }
}

impl Drop for DropGuard {
    fn drop(&mut self) {
        if let Some(notice) = self.notice {
            self.drop_queue.put(notice);
        }
    }
}

/// An index into one of a worker's tables, with a serial number that is unique in the process, so
/// that a stale id or another worker's matches nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Serial(u64);

impl Serial {
    pub(super) fn new(index: usize) -> Self {
        static MADE: AtomicU32 = AtomicU32::new(1);
        Self(u64::from(MADE.fetch_add(1, Ordering::Relaxed)) << 32 | index as u64)
    }

    #[inline]
    pub(super) fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

pub(super) type SharedId = Serial;

/// Names a [`Connection`] in events, and may stand for it in a worker's calls.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub(super) Serial);

impl ConnectionId {
    /// It equals no connection's id, as no table has an entry at its index.
    pub(super) const NONE: Self = Self(Serial(u64::MAX));

    /// A small number, counted from 0 and unique among its worker's connections, to index a table
    /// of your own. It is used again after the connection is dropped.
    #[inline]
    pub fn index(self) -> usize {
        self.0.index()
    }
}

impl fmt::Debug for ConnectionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connection({})", self.index())
    }
}

/// A queue pair (QP) of a [`Worker`](crate::Worker), with its `rdma_cm_id` if it has one.
///
/// Dropping it ends the connection at the worker's next poll, and wakes a worker that sleeps. Its
/// events are discarded, other than completions of shared receives, and its posted memory is freed
/// once the device has let go. To get posted buffers back,
/// [`disconnect`](crate::Worker::disconnect) and take the events first.
#[doc(alias("QP", "ibv_qp", "queue pair", "rdma_cm_id", "ibv_destroy_qp"))]
#[must_use = "dropping a connection ends it"]
pub struct Connection {
    pub(super) id: ConnectionId,
    pub(super) _guard: DropGuard,
}

impl Connection {
    /// What events call it.
    #[inline]
    pub fn id(&self) -> ConnectionId {
        self.id
    }
}

impl From<&Connection> for ConnectionId {
    #[inline]
    fn from(connection: &Connection) -> Self {
        connection.id
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.fmt(f)
    }
}

/// A listening `rdma_cm_id`: a port on which peers' requests to connect arrive.
///
/// Dropping it stops that at the worker's next poll or listen. Accepted connections live on.
#[doc(alias = "rdma_cm_id")]
#[must_use = "dropping a listener closes it"]
pub struct Listener {
    pub(super) id: ListenerId,
    pub(super) address: SocketAddr,
    pub(super) guard: DropGuard,
}

impl Listener {
    /// The address that it listens on, with the port filled in.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}

/// A shared receive queue (SRQ), which many of a worker's connections draw on.
///
/// After it is dropped, the queue and its posted memory go with the last connection that uses it.
#[doc(alias("SRQ", "ibv_srq"))]
#[must_use = "dropping the queue discards its receives"]
pub struct SharedReceives {
    pub(super) id: SharedId,
    pub(super) _guard: DropGuard,
}

impl SharedReceives {
    pub(super) fn id(&self) -> SharedId {
        self.id
    }
}

impl fmt::Debug for SharedReceives {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedReceives").field(&self.id.index()).finish()
    }
}
