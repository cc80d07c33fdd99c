//! One process's end of RDS on one device.
//!
//! The node's state is one `Protocol` behind one lock. Sockets call it on their own threads through
//! `Shared::with`, and the worker's `Driver` does the I/O that it asks for.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, OnceLock, Weak},
    task::Waker,
    time::{Duration, Instant, SystemTime},
};

use pinwise::{Device, Error, ErrorKind, Pool, Result, ToSocketAddrs};
use pinwise_runtime::{Endpoint, Handle, Runtime, Stopper, block_on};

use crate::{
    Cookie, Footprint, NodeConfig, NodeInfo, Socket,
    config::{SPARE_HEADERS, SPARE_MAPS},
    driver::{Command, Driver, WORK},
    lock, monitor,
    protocol::Protocol,
    rdma::Lease,
    wire::{HEADER, MAP},
};

/// How long the worker may take over a command.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a node that is dropped waits for acknowledgements.
const DROP_TIMEOUT: Duration = Duration::from_secs(1);

/// The nodes of [`Socket::bind`], one for each card.
static PROCESS_NODES: Mutex<Vec<Node>> = Mutex::new(Vec::new());

/// What the worker shares with sockets and regions.
pub(crate) struct Shared {
    /// Never held during a wait, nor while a message is copied for a socket.
    pub(crate) protocol: Mutex<Protocol>,
    pub(crate) device: Device,
    pub(crate) pool: Pool,
    pub(crate) worker: Waker,
    pub(crate) unfinished: OnceLock<Unfinished>,
}

impl Shared {
    /// Calls on the protocol from outside the worker, and wakes whoever that concerns.
    pub(crate) fn with<T>(&self, call: impl FnOnce(&mut Protocol) -> T) -> T {
        let mut protocol = lock(&self.protocol);
        let mut wakeups = Vec::new();
        let had_work = protocol.has_work();
        let result = call(&mut protocol);
        let is_news = !had_work && protocol.has_work();
        protocol.poll_wakeups(&mut wakeups);
        drop(protocol);
        // Waking after the unlock keeps the woken from blocking on it at once.
        for wakeup in wakeups {
            wakeup.wake();
        }
        if is_news {
            self.worker.wake_by_ref();
        }
        result
    }

    pub(crate) fn release(&self, cookie: Cookie, lease: &Lease) {
        self.with(|protocol| protocol.remove_lease(cookie.key(), lease));
    }
}

/// What a [shutdown](Node::shutdown) gave up waiting for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unfinished {
    /// Messages that were not acknowledged, and may or may not have arrived.
    pub messages: usize,
    /// Regions that were still lent. Their keys have been ended.
    pub regions: usize,
}

pub(crate) struct Inner {
    pub(crate) shared: Arc<Shared>,
    handle: Handle<Command>,
    stopper: Stopper,
    runtime: Mutex<Option<Runtime>>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        if let Some(runtime) = lock(&self.runtime).take() {
            // Nobody is left to tell of a failure.
            let _ = runtime.shutdown(DROP_TIMEOUT);
        }
    }
}

/// One device's RDS in this process: its addresses, connections and memory, and one worker thread.
///
/// Clones and sockets share it. When the last of them is dropped, it waits up to a second for
/// acknowledgements and ends.
#[derive(Clone)]
pub struct Node(pub(crate) Arc<Inner>);

impl Node {
    /// Starts a node with no address yet, on a device or on the best card of an [`Endpoint`].
    ///
    /// Its memory is charged to the endpoint's owner, and its sizes follow from what that has left. Its
    /// buffers lie on the card's NUMA node, if there is one. It always has a thread of its own, and ends
    /// if its card is lost. It fails if the budget has no room for one peer, and names one that has.
    pub fn start(endpoint: impl Into<Endpoint>, config: NodeConfig) -> Result<Self> {
        Self::start_on(&endpoint.into().device()?, config)
    }

    /// As [`start`](Self::start), on the card that has `address`. It does not [bind](Self::bind) that.
    pub fn start_for(
        endpoint: impl Into<Endpoint>,
        address: SocketAddr,
        config: NodeConfig,
    ) -> Result<Self> {
        Self::start_on(&endpoint.into().cards().with_address(address)?, config)
    }

    fn start_on(device: &Device, config: NodeConfig) -> Result<Self> {
        let sizes = Footprint::node(device, config.clone())?.into_sizes();
        let builder = || match device.numa_node() {
            Some(node) => Pool::builder(device.domain()).numa_node(node),
            None => Pool::builder(device.domain()),
        };
        // Receives stay posted for long, and would keep the messages' arenas from being freed.
        let pool = builder().build()?;
        let receives = builder().build()?;
        let spare = builder().fixed(HEADER, SPARE_HEADERS).fixed(MAP, SPARE_MAPS).build()?;
        // Sequence numbers start from the clock, above those of any earlier process. So a peer takes
        // none of this process's messages for a repeat.
        let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let seed = clock ^ u64::from(std::process::id());
        let protocol =
            Protocol::new(sizes.limits, [pool.clone(), spare.clone()], clock.max(1), seed);

        let mut runtime = Runtime::new(device, config.runtime);
        let mut made = None;
        let handle = runtime.spawn(|cx| {
            cx.count_refusals(&protocol.traffic, &["max_connections"]);
            let shared = made.insert(Arc::new(Shared {
                protocol: Mutex::new(protocol),
                device: device.clone(),
                pool,
                worker: cx.waker(WORK),
                unfinished: OnceLock::new(),
            }));
            Driver::new(cx, shared.clone(), sizes, [spare, receives], config.port)
        })?;
        let shared = made.expect("the worker has started");
        let stopper = runtime.stopper().clone();
        Ok(Self(Arc::new(Inner { shared, handle, stopper, runtime: Mutex::new(Some(runtime)) })))
    }

    /// The process's node on the default device. It has the default settings, is made by the first call,
    /// and is kept until the process ends. [`Socket::bind`] uses it for that device's addresses.
    pub fn process() -> Result<Self> {
        Self::process_on(|endpoint| endpoint.device())
    }

    /// The process's node on the card that has `address`.
    pub(crate) fn process_for(address: SocketAddr) -> Result<Self> {
        let owns = |node: &&Self| {
            !node.device().is_lost() && lock(&node.0.shared.protocol).host(address.ip()).is_some()
        };
        let owner = lock(&PROCESS_NODES).iter().find(owns).cloned();
        owner
            .map_or_else(|| Self::process_on(|endpoint| endpoint.cards().with_address(address)), Ok)
    }

    fn process_on(pick: impl FnOnce(&Endpoint) -> Result<Device>) -> Result<Self> {
        let device = pick(&Endpoint::new()?)?;
        let mut nodes = lock(&PROCESS_NODES);
        nodes.retain(|node| !node.device().is_lost());
        if let Some(node) = nodes.iter().find(|node| node.device().name() == device.name()) {
            return Ok(node.clone());
        }
        let node = Self::start_on(&device, NodeConfig::new())?;
        nodes.push(node.clone());
        Ok(node)
    }

    /// Opens a socket on one of the device's addresses. Port 0 picks a free one, and port 1 is reserved.
    ///
    /// The first socket of an address makes this node its owner until the node ends, and lets its user
    /// and root reach it with `pinwise rds`. If it has another owner, the error is
    /// [`ErrorKind::AddressInUse`] and names that.
    pub fn bind(&self, address: impl ToSocketAddrs) -> Result<Socket> {
        let address = resolve(address, None)?;
        let attempt = format!("cannot bind {address}");
        check_unicast(address.ip()).map_err(|error| error.context(&attempt))?;
        monitor::serve(self)?;
        let bound = self.0.handle.call(COMMAND_TIMEOUT, |reply| Command::Bind(address, reply));
        Ok(Socket::new(self.clone(), bound.map_err(|error| error.context(attempt))?))
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.0.shared.device
    }

    /// Its pool, whose buffers an [`Rdma`](crate::Rdma) can use with no registration.
    pub fn pool(&self) -> &Pool {
        &self.0.shared.pool
    }

    /// Its sockets, connections, queues and counters.
    pub fn info(&self) -> Result<NodeInfo> {
        self.0.handle.call(COMMAND_TIMEOUT, Command::Info)
    }

    /// Ends its connections to one peer, or to all, and returns how many were up. They are made again
    /// as needed, and no message is lost. Transfers that were under way fail.
    pub fn reset(&self, peer: Option<IpAddr>) -> usize {
        let peer = peer.map(|peer| peer.to_canonical());
        self.0.shared.with(|protocol| protocol.reset(Instant::now(), peer))
    }

    /// Takes no more connections at the addresses that it has, while its sockets go on: the first
    /// step of a service that answers what has arrived before it [shuts down](Self::shutdown).
    pub fn stop_listening(&self) -> Result<()> {
        block_on(COMMAND_TIMEOUT, self.0.handle.send_async(Command::StopListening))
    }

    /// Sends the acknowledgements that wait for replies, and returns once they have left.
    pub(crate) fn release_acks(&self) {
        // A worker that has ended, or that this thread may not wait for, has the timer to fall back on.
        let _ = self.0.handle.call(DROP_TIMEOUT, Command::ReleaseAcks);
    }

    /// What starts a [shutdown](Self::shutdown) from another thread, such as one that waits for signals.
    pub fn stopper(&self) -> &Stopper {
        &self.0.stopper
    }

    /// Refuses new sockets, peers and messages, and waits up to `timeout` until all that was sent is
    /// acknowledged and every region is revoked or used up. Only then does it close its connections.
    /// Sockets can still read what has arrived.
    pub fn shutdown(&self, timeout: Duration) -> Result<Unfinished> {
        self.0.stopper.stop(timeout);
        let mut runtime = lock(&self.0.runtime);
        // The lock is held while it joins, so that a second caller waits too.
        if let Some(runtime) = runtime.take() {
            runtime.join()?;
        }
        Ok(self.0.shared.unfinished.get().copied().unwrap_or_default())
    }

    /// The worker's failure if it has had one, which is the better account of `error`.
    #[cold]
    pub(crate) fn explain(&self, error: Error) -> Error {
        let ended = block_on(Duration::ZERO, async { Ok(self.0.handle.stopped_async().await) });
        ended.ok().filter(|cause| cause.kind() != ErrorKind::Disconnected).unwrap_or(error)
    }

    pub(crate) fn downgrade(&self) -> Weak<Inner> {
        Arc::downgrade(&self.0)
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Node").field(self.device()).finish()
    }
}

/// The first address, of `like`'s family if there is one, with IPv4 in its own form.
pub(crate) fn resolve(address: impl ToSocketAddrs, like: Option<SocketAddr>) -> Result<SocketAddr> {
    let mut found = address.to_query()?.resolve()?.map(|mut address| {
        address.set_ip(address.ip().to_canonical());
        address
    });
    let first =
        found.next().ok_or_else(|| Error::new(ErrorKind::NotFound, "the name has no address"))?;
    let fits = |address: &SocketAddr| like.is_none_or(|like| like.is_ipv4() == address.is_ipv4());
    Ok(if fits(&first) { first } else { found.find(fits).unwrap_or(first) })
}

pub(crate) fn check_unicast(address: IpAddr) -> Result<()> {
    let is_broadcast = matches!(address, IpAddr::V4(v4) if v4.is_broadcast());
    if address.is_unspecified() || address.is_multicast() || is_broadcast {
        return Err(Error::invalid_input("RDS needs the address of one host"));
    }
    Ok(())
}
