//! One thread's queue pairs (QPs) and completion queues (CQs) on one device.
//!
//! | To find where | See |
//! |---|---|
//! | A QP is sized, charged and created | [`create`] |
//! | It is connected | [`connect`] |
//! | Work requests are posted | [`post`], [`batch`], [`receive`] |
//! | CQs are polled, and a QP is destroyed | [`poll`], [`wait`], [`retire`] |
//! | An rkey is lent and revoked | [`lend`], [`bind`] |
//!
//! All of them reach the device through the provider's [`Engine`]. Only the modules that hand
//! memory to the device or take it back may hold `unsafe` code.

#[allow(unsafe_code)]
mod batch;
#[allow(unsafe_code)]
mod bind;
mod completion_queues;
mod config;
mod connect;
mod connection;
mod create;
mod drop_queue;
mod event;
mod handles;
mod keepalive;
#[allow(unsafe_code)]
mod lend;
#[allow(unsafe_code)]
mod poll;
#[allow(unsafe_code)]
mod post;
#[allow(unsafe_code)]
mod receive;
mod records;
mod refusals;
mod request;
#[allow(unsafe_code)]
mod retire;
mod shared;
#[allow(unsafe_code)]
mod table;
#[cfg(any(feature = "tokio", doc))]
mod tokio;
mod unanswered;
mod wait;
mod windows;

use std::{
    collections::{HashMap, VecDeque},
    fmt,
    os::fd::OwnedFd,
    sync::Arc,
    time::Instant,
};

use pinwise_base::spin::Spin;
use pinwise_verbs::{Engine, ListenerId, QpId};
use rustc_hash::FxHashMap;
use slab::Slab;

pub(crate) use self::wait::sleep_on;
use self::{
    batch::Batch, completion_queues::CompletionQueues, connection::Conn, drop_queue::DropQueue,
    handles::Dropped, keepalive::Keepalive, poll::Polled, receive::ReceiveList,
    shared::SharedQueue, table::Conns, windows::WindowPools,
};
pub use self::{
    config::ConnectionConfig,
    connection::ConnectionInfo,
    event::{Completion, Event, Operation},
    handles::{Connection, ConnectionId, Listener, SharedReceives},
    lend::{Loan, Unreturned},
    request::Request,
};
use crate::{Charge, Device, Error, ErrorKind, Incoming, Result, incoming::Backlog};

/// One thread's QPs on one device, with the CQs and the completion channel that they need.
///
/// A worker is `Send` but not `Sync`: use one a core, and posting and polling take no lock. It
/// makes completion queues as connections need them, so the device's limit on one queue's size is
/// no limit on connections, and a queue cannot overflow.
///
/// | To | Call |
/// |---|---|
/// | make a connection | [`create`](Self::create), post its first receives, then [`connect`](Self::connect), [`accept`](Self::accept) or [`connect_direct`](Self::connect_direct) |
/// | move bytes | [`post`](Self::post), [`receive`](Self::receive) |
/// | let a peer reach a buffer for a while | [`lend`](Self::lend), [`revoke`](Self::revoke) |
/// | spin | [`poll`](Self::poll) |
/// | block | [`wait`](Self::wait), or [`wait_incoming`](Self::wait_incoming), [`wait_connected`](Self::wait_connected) and [`wait_completion`](Self::wait_completion) |
/// | await under tokio | [`wait_tokio`](Self::wait_tokio) |
/// | sleep in your own event loop | [`arm`](Self::arm), and the worker's file descriptor |
///
/// Dropping a worker ends its connections. Posted memory is freed only once the device has let go
/// of it.
#[doc(alias("CQ", "ibv_cq", "ibv_create_cq", "ibv_comp_channel", "rdma_event_channel"))]
pub struct Worker {
    // Hot: a post or a poll touches these.
    batch: Batch,
    conns: Conns,
    events: VecDeque<Event>,
    engine: Box<dyn Engine>,
    queues: CompletionQueues,
    polled: Polled,
    drop_queue: Arc<DropQueue>,
    keepalive: Keepalive,
    // Cold.
    /// Whether a wait polls on before it sleeps.
    spin: Spin,
    /// A wait has taken this from the engine, and the caller has not yet.
    has_served: bool,
    receive_list: ReceiveList,
    shared: Slab<SharedQueue>,
    windows: WindowPools,
    /// An empty list to swap for the drop queue's, so that dropping a loan allocates nothing.
    spare_drops: Vec<Dropped>,
    /// Connections with revocations that wait for room, and now have some.
    pending_revocations: Vec<ConnectionId>,
    /// Connections by the id that the provider's events give.
    by_qp: HashMap<QpId, usize>,
    /// Connections on a shared receive queue, by the number that its completions give.
    by_number: FxHashMap<u32, ConnectionId>,
    /// The most connections since the tables were last trimmed.
    most_conns: usize,
    listeners: HashMap<ListenerId, Backlog>,
    /// For the listener that `soft` opens for direct connections.
    direct_listener: Option<Charge>,
    /// For events that have piled up.
    backlog: Option<Charge>,
    /// For its engine and its own tables.
    charge: Charge,
    _eventfd: Arc<OwnedFd>,
    device: Device,
    /// A copy of the descriptor, which tokio watches.
    #[cfg(feature = "tokio")]
    watched_fd: Option<::tokio::net::unix::pipe::Receiver>,
}

impl Worker {
    /// A worker with no connections yet, which is [charged](Self::estimate) to the device's owner.
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_vector(device, 0)
    }

    /// A worker whose wake-ups use one of the device's
    /// [completion vectors](crate::Capabilities::completion_vectors), counted from 0.
    #[doc(alias = "comp_vector")]
    pub fn with_vector(device: &Device, vector: u32) -> Result<Self> {
        let name = device.name();
        let capabilities = device.capabilities();
        if vector >= capabilities.completion_vectors {
            let count = capabilities.completion_vectors;
            let message =
                format!("cannot use completion vector {vector}: {name} has {count}, from 0");
            return Err(Error::new(ErrorKind::DeviceLimit, message));
        }
        let charge = device.domain().owner().charge_records(Self::estimate(device), "a worker")?;
        let engine = device.raw().create_engine()?;
        let (drop_queue, eventfd) = DropQueue::new(engine.descriptor())?;
        Ok(Self {
            batch: Batch::new(),
            conns: Conns::new(),
            events: VecDeque::new(),
            engine,
            queues: CompletionQueues::new(device, vector),
            polled: Polled::new(device),
            drop_queue,
            keepalive: Keepalive::default(),
            spin: Spin::for_caller(Instant::now()),
            has_served: false,
            receive_list: ReceiveList::default(),
            shared: Slab::new(),
            windows: WindowPools::default(),
            spare_drops: Vec::new(),
            pending_revocations: Vec::new(),
            by_qp: HashMap::new(),
            by_number: FxHashMap::default(),
            most_conns: 0,
            listeners: HashMap::new(),
            direct_listener: None,
            backlog: None,
            charge,
            _eventfd: eventfd,
            device: device.clone(),
            #[cfg(feature = "tokio")]
            watched_fd: None,
        })
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Whether polls have moved bytes since the last call, as they do on `soft`. No event tells of a peer's
    /// reads and writes, so a loop that spins after its work asks this too.
    #[inline]
    pub fn take_served(&mut self) -> bool {
        self.engine.take_served() | std::mem::take(&mut self.has_served)
    }

    /// How many CQs it has at present. Every poll visits each of them.
    pub fn completion_queues(&self) -> usize {
        self.queues.len()
    }

    /// What is known of a connection, also after it has closed.
    pub fn info(&self, connection: impl Into<ConnectionId>) -> Result<ConnectionInfo> {
        Ok(self.conn(connection.into())?.info(&*self.engine))
    }

    #[inline]
    fn conn(&self, id: ConnectionId) -> Result<&Conn> {
        self.conns.get(id.index()).filter(|conn| conn.id == id).ok_or_else(unknown_connection)
    }
}

/// As [`Worker::conn`], borrowing no more than the table.
#[inline]
fn conn_mut(conns: &mut Conns, id: ConnectionId) -> Result<&mut Conn> {
    conns.get_mut(id.index()).filter(|conn| conn.id == id).ok_or_else(unknown_connection)
}

#[cold]
fn unknown_connection() -> Error {
    Error::invalid_input("the connection was dropped, or belongs to another worker")
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("device", &self.device.name())
            .field("connections", &self.conns.len())
            .finish()
    }
}
