//! Sockets, with their blocking and `async` calls.
//!
//! Every call runs on its caller's thread. It locks the node's protocol briefly, copies outside
//! that lock, and sleeps on its port's events. The worker does all I/O.

use std::{
    fmt,
    future::poll_fn,
    net::{IpAddr, SocketAddr},
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    task::Poll,
    time::{Duration, Instant},
};

use event_listener::{Event, listener};
use pinwise::{
    Buffer, ByteSize, Error, ErrorKind, Features, Refused, RegionOptions, Result, ToSocketAddrs,
    page_size,
};
use pinwise_runtime::block_on;

use crate::{
    Cookie, Datagram, LendOptions, MAX_MESSAGE, Node, Rdma, Region, Transfer,
    node::{check_unicast, resolve},
    protocol::{Blocked, Bound, PortId, Protocol, QueuedMessage, Wakers},
    rdma::Lease,
    wire::FRAGMENT,
};

/// What one message may have beside its bytes.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct SendOptions {
    tos: Option<u8>,
    cookie: Option<Cookie>,
}

impl SendOptions {
    /// Nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// A type of service in place of the socket's. Messages keep their order only within one.
    pub fn tos(self, tos: u8) -> Self {
        Self { tos: Some(tos), ..self }
    }

    /// A [region's](Region::cookie) cookie, which Linux hands over as `RDS_CMSG_RDMA_DEST`.
    pub fn cookie(self, cookie: Cookie) -> Self {
        Self { cookie: Some(cookie), ..self }
    }
}

/// The limit of a blocking call, which any thread may set. It is kept in nanoseconds, and no limit is
/// the most of those: 584 years.
struct Timeout(AtomicU64);

impl Timeout {
    fn unlimited() -> Self {
        Self(u64::MAX.into())
    }

    fn set(&self, limit: Option<Duration>) {
        let nanos = limit.and_then(|limit| limit.as_nanos().try_into().ok());
        self.0.store(nanos.unwrap_or(u64::MAX), Ordering::Relaxed);
    }

    fn get(&self) -> Duration {
        Duration::from_nanos(self.0.load(Ordering::Relaxed))
    }
}

/// A port of an RDS address, used as a `UdpSocket` is. Threads and tasks may share it.
///
/// A send returns once its message is queued, and waits only while the send buffer is full or the
/// destination is congested. The message is then sent until it is acknowledged or
/// [cancelled](Self::cancel), however often the connection must be made again.
///
/// Calls block for up to the socket's timeouts, and then fail with [`ErrorKind::TimedOut`]. Those that
/// end in `_async` work under any runtime and have no limit: drop the future, which loses nothing.
pub struct Socket {
    node: Node,
    id: PortId,
    address: SocketAddr,
    wakers: Arc<Wakers>,
    read_timeout: Timeout,
    write_timeout: Timeout,
}

/// Its making and its settings.
impl Socket {
    pub(crate) fn new(node: Node, Bound { id, address, wakers }: Bound) -> Self {
        Self {
            node,
            id,
            address,
            wakers,
            read_timeout: Timeout::unlimited(),
            write_timeout: Timeout::unlimited(),
        }
    }

    /// [Binds](Node::bind) on the [process's node](Node::process) for the card that has the address.
    /// That ends with the process and waits for nothing, so [`flush`](Self::flush) first.
    pub fn bind(address: impl ToSocketAddrs) -> Result<Self> {
        let address = resolve(address, None)?;
        Node::process_for(address)?.bind(address)
    }

    /// Its node.
    pub fn node(&self) -> &Node {
        &self.node
    }

    /// What it is bound to, with the port filled in.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Limits the blocking receives. By default there is no limit, and with zero they never wait.
    pub fn set_read_timeout(&self, limit: Option<Duration>) {
        self.read_timeout.set(limit);
    }

    /// Likewise for the blocking sends, [`send_rdma`](Self::send_rdma) and [`flush`](Self::flush).
    pub fn set_write_timeout(&self, limit: Option<Duration>) {
        self.write_timeout.set(limit);
    }

    /// The type of service of later messages; 0 by default. Each has a connection of its own, whose
    /// service level is its low four bits. A socket receives from all of them.
    pub fn set_tos(&self, tos: u8) {
        self.with(|protocol| protocol.port(self.id).tos = tos);
    }

    /// Sends wait while this many bytes are unacknowledged, so it can be passed by one message. The
    /// default is 1 MiB, or a sixteenth of the budget if that is less. Messages that are held back for a
    /// congested port do not count.
    pub fn set_send_buffer(&self, bytes: usize) {
        self.with(|protocol| {
            protocol.port(self.id).send_buffer = bytes;
            protocol.resize(self.id);
        });
    }

    /// With more than this many bytes unread, peers are told to hold back until half of that is left.
    /// The default is 4 MiB, or a sixteenth of the budget if that is less.
    pub fn set_receive_buffer(&self, bytes: usize) {
        self.with(|protocol| {
            protocol.port(self.id).receive_buffer = bytes;
            protocol.resize(self.id);
        });
    }

    fn with<T>(&self, call: impl FnOnce(&mut Protocol) -> T) -> T {
        self.node.0.shared.with(call)
    }

    fn attempt<T>(&self, call: impl FnOnce(&mut Protocol) -> Result<T>) -> Result<T> {
        self.with(call).map_err(|error| self.node.explain(error))
    }
}

/// Repeats `attempt` whenever `event` is notified, until it gives something.
async fn until<T>(event: &Event, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    loop {
        if let Some(done) = attempt()? {
            return Ok(done);
        }
        // The second attempt catches what happened before the listener was there.
        listener!(event => notified);
        match attempt()? {
            Some(done) => return Ok(done),
            None => notified.await,
        }
    }
}

/// Runs a future for up to `limit`, and gives none if that was not enough.
fn within<T>(limit: Duration, future: impl Future<Output = Result<T>>) -> Option<Result<T>> {
    block_on(limit, async { Ok(future.await) }).ok()
}

/// Receiving.
impl Socket {
    /// Takes the next message, with no copy.
    pub fn recv(&self) -> Result<Datagram> {
        self.recv_within(MAX_MESSAGE)
    }

    /// Copies the next message, and returns its length and its sender. One that is longer than `buffer`
    /// is an error, and stays in the queue.
    pub fn recv_from(&self, buffer: &mut [u8]) -> Result<(usize, SocketAddr)> {
        Ok(copy_out(&self.recv_within(buffer.len())?, buffer))
    }

    /// Takes the next message if there is one.
    pub fn try_recv(&self) -> Result<Option<Datagram>> {
        self.take(MAX_MESSAGE)
    }

    /// As [`recv`](Self::recv).
    pub async fn recv_async(&self) -> Result<Datagram> {
        until(&self.wakers.readable, || self.try_recv()).await
    }

    /// As [`recv_from`](Self::recv_from).
    pub async fn recv_from_async(&self, buffer: &mut [u8]) -> Result<(usize, SocketAddr)> {
        let room = buffer.len();
        Ok(copy_out(&until(&self.wakers.readable, || self.take(room)).await?, buffer))
    }

    fn take(&self, room: usize) -> Result<Option<Datagram>> {
        self.attempt(|protocol| protocol.receive(self.id, room))
    }

    fn recv_within(&self, room: usize) -> Result<Datagram> {
        if let Some(datagram) = self.take(room)? {
            return Ok(datagram);
        }
        let limit = self.read_timeout.get();
        within(limit, until(&self.wakers.readable, || self.take(room))).unwrap_or_else(|| {
            Err(self
                .timed_out(format!("no message came to {} within {limit:?}", self.address), None))
        })
    }
}

fn copy_out(datagram: &Datagram, buffer: &mut [u8]) -> (usize, SocketAddr) {
    buffer[..datagram.len()].copy_from_slice(datagram);
    (datagram.len(), datagram.source)
}

/// Sending.
impl Socket {
    /// Queues a message of up to [`MAX_MESSAGE`] bytes, and returns its length. One to port 0 is a
    /// ping, which the peer's host answers with an empty message. One to a port with no socket is
    /// dropped there.
    pub fn send_to(&self, bytes: &[u8], to: impl ToSocketAddrs) -> Result<usize> {
        self.send_with(bytes, to, SendOptions::new())
    }

    /// As [`send_to`](Self::send_to), with options.
    pub fn send_with(
        &self,
        bytes: &[u8],
        to: impl ToSocketAddrs,
        options: SendOptions,
    ) -> Result<usize> {
        let mut request = self.draft(bytes, resolve(to, Some(self.address))?, options)?;
        self.post_blocking(bytes, &mut request).map(|()| bytes.len())
    }

    /// As [`send_with`](Self::send_with), but it fails where that would wait: with
    /// [`ErrorKind::QueueFull`], or with [`ErrorKind::OverBudget`] if there is no memory to copy it to.
    pub fn try_send(&self, bytes: &[u8], to: SocketAddr, options: SendOptions) -> Result<usize> {
        let mut request = self.draft(bytes, to, options)?;
        match self.offer(bytes, &mut request)? {
            None => Ok(bytes.len()),
            Some(why) => Err(Error::new(ErrorKind::QueueFull, blocked_text(to, why))),
        }
    }

    /// Ends when a [`try_send`](Self::try_send) that is refused after this call is worth another try. So
    /// call this first. It does not tell of memory that others free, as the budget does.
    pub fn sendable(&self) -> impl Future<Output = ()> + Send + Unpin + use<> {
        self.wakers.writable.listen()
    }

    /// As [`send_to`](Self::send_to).
    pub async fn send_to_async(&self, bytes: &[u8], to: SocketAddr) -> Result<usize> {
        self.send_with_async(bytes, to, SendOptions::new()).await
    }

    /// As [`send_with`](Self::send_with).
    pub async fn send_with_async(
        &self,
        bytes: &[u8],
        to: SocketAddr,
        options: SendOptions,
    ) -> Result<usize> {
        let mut request = self.draft(bytes, to, options)?;
        self.post(bytes, &mut request, &mut Blocked::Memory).await.map(|()| bytes.len())
    }

    /// Waits until none of its messages is unacknowledged. Each has then reached its socket's queue, or
    /// been dropped for want of a socket, or been cancelled.
    pub fn flush(&self) -> Result<()> {
        let limit = self.write_timeout.get();
        within(limit, self.flush_async()).unwrap_or_else(|| {
            let left = ByteSize::from(self.with(|protocol| protocol.port(self.id).unacknowledged));
            Err(self.timed_out(
                format!("{left} of the send buffer is unacknowledged after {limit:?}"),
                None,
            ))
        })
    }

    /// As [`flush`](Self::flush).
    pub async fn flush_async(&self) -> Result<()> {
        let flushed = || Ok(self.attempt(|protocol| protocol.is_flushed(self.id))?.then_some(()));
        until(&self.wakers.writable, flushed).await
    }

    /// Gives up its unacknowledged messages to one destination, and returns how many there were. Those
    /// that had left may still arrive.
    pub fn cancel(&self, to: SocketAddr) -> usize {
        let to = SocketAddr::new(to.ip().to_canonical(), to.port());
        self.with(|protocol| protocol.cancel(self.id, Some(to)))
    }

    /// As [`cancel`](Self::cancel), for every destination.
    pub fn cancel_all(&self) -> usize {
        self.with(|protocol| protocol.cancel(self.id, None))
    }

    fn draft(
        &self,
        bytes: &[u8],
        mut to: SocketAddr,
        options: SendOptions,
    ) -> Result<QueuedMessage> {
        to.set_ip(to.ip().to_canonical());
        let invalid = |why: String| Err(Error::invalid_input(why));
        let checked = if bytes.len() > MAX_MESSAGE {
            invalid(format!("the message has {} bytes, and RDS allows {MAX_MESSAGE}", bytes.len()))
        } else if to.is_ipv4() != self.address.is_ipv4() {
            invalid(format!("the socket's address, {}, is of another IP version", self.address))
        } else {
            check_unicast(to.ip())
        };
        checked.map_err(|error| error.context(format_args!("cannot send to {to}")))?;
        Ok(QueuedMessage {
            to,
            tos: options.tos,
            payload: None,
            is_draft: true,
            cookie: options.cookie,
            rdma: None,
        })
    }

    fn submit(&self, request: &mut QueuedMessage) -> Result<Option<Blocked>> {
        self.attempt(|protocol| protocol.send(self.id, request))
    }

    /// Queues a copy in `buffer`. If it is blocked the copy is freed, so that waiting takes no memory.
    fn submit_copy(
        &self,
        bytes: &[u8],
        mut buffer: Option<Buffer>,
        request: &mut QueuedMessage,
    ) -> Result<Option<Blocked>> {
        if let Some(buffer) = &mut buffer {
            buffer.copy_from(bytes)?;
        }
        request.payload = buffer;
        request.is_draft = false;
        let blocked = self.submit(request);
        request.payload = None;
        request.is_draft = true;
        blocked
    }

    /// Queues a message without waiting. A long one is first checked as a draft, so that it is not copied
    /// in vain.
    fn offer(&self, bytes: &[u8], request: &mut QueuedMessage) -> Result<Option<Blocked>> {
        if bytes.len() > FRAGMENT
            && let Some(why) = self.submit(request)?
        {
            return Ok(Some(why));
        }
        let buffer = (!bytes.is_empty()).then(|| self.node.pool().take(bytes.len())).transpose()?;
        self.submit_copy(bytes, buffer, request)
    }

    /// Waits for room, and queues a copy. `blocked` is left with what it last waited for, for the text
    /// of a timeout.
    async fn post(
        &self,
        bytes: &[u8],
        request: &mut QueuedMessage,
        blocked: &mut Blocked,
    ) -> Result<()> {
        loop {
            let ask = || {
                let why = match self.submit(request) {
                    // There was no room for the record of a new path.
                    Err(error) if error.kind() == ErrorKind::OverBudget => Some(Blocked::Memory),
                    other => other?,
                };
                *blocked = why.unwrap_or(Blocked::Memory);
                // Only these two end the wait for the socket's own event.
                Ok(matches!(why, None | Some(Blocked::Memory)).then_some(why))
            };
            if until(&self.wakers.writable, ask).await?.is_some() {
                self.wait_for_memory(request).await?;
                continue;
            }
            let buffer = match bytes.len() {
                0 => None,
                len => Some(self.node.pool().take_async(len).await?),
            };
            if self.submit_copy(bytes, buffer, request)?.is_none() {
                return Ok(());
            }
        }
    }

    /// Waits for either cure of [`Blocked::Memory`]: a message leaves its queue, or the budget has
    /// room for the queue to grow.
    async fn wait_for_memory(&self, request: &mut QueuedMessage) -> Result<()> {
        let mut dequeued = self.wakers.writable.listen();
        let budget = self.node.pool().owner().budget();
        let mut freed = pin!(budget.wait_async(|| match self.submit(request)? {
            Some(Blocked::Memory) =>
                Err(Error::new(ErrorKind::OverBudget, "the budget has no room for a longer queue")),
            _ => Ok(()),
        }));
        poll_fn(|cx| match freed.as_mut().poll(cx) {
            Poll::Pending => Pin::new(&mut dequeued).poll(cx).map(Ok),
            ready => ready,
        })
        .await
    }

    fn post_blocking(&self, bytes: &[u8], request: &mut QueuedMessage) -> Result<()> {
        if let Ok(None) = self.offer(bytes, request) {
            return Ok(());
        }
        let limit = self.write_timeout.get();
        let mut blocked = Blocked::Memory;
        let posted = within(limit, self.post(bytes, request, &mut blocked));
        posted.unwrap_or_else(|| {
            let message = format!("{} after {limit:?}", blocked_text(request.to, blocked));
            Err(self.timed_out(message, None))
        })
    }

    /// A timeout, with the failure of a connection that holds this socket's messages up.
    pub(crate) fn timed_out(&self, message: String, peer: Option<IpAddr>) -> Error {
        match self.with(|protocol| protocol.connection_failure(self.id, peer)) {
            Some((peer, cause)) => cause
                .context(format_args!("{message}; the connection to {peer} is down"))
                .with_kind(ErrorKind::TimedOut),
            None => Error::new(ErrorKind::TimedOut, message),
        }
    }
}

fn blocked_text(to: SocketAddr, why: Blocked) -> String {
    match why {
        Blocked::Congested => format!("cannot send to {to}: that port is congested"),
        Blocked::Full(size) => {
            format!("cannot send to {to}: the send buffer of {} is full", ByteSize::from(size))
        }
        Blocked::NodeFull | Blocked::Memory => {
            format!("cannot send to {to}: the memory budget has no room for the message")
        }
    }
}

/// The RDMA extensions. A call that fails gives its buffer back, or an empty one if the device would not
/// let go of it.
impl Socket {
    /// Registers a buffer's bytes in use as an MR, with an rkey of their own. Any peer that learns
    /// the cookie can reach them, and nothing else. It needs [`Features::CHOSEN_ADDRESS`], as RDS
    /// counts from 0.
    #[doc(alias("RDS_GET_MR", "ibv_reg_mr"))]
    pub fn lend(&self, buffer: Buffer, options: LendOptions) -> Result<Region, Refused<Buffer>> {
        let device = self.node.device();
        let offset = buffer.as_ptr().addr() % page_size();
        let on_demand = options.on_demand && device.supports(Features::ON_DEMAND_PAGING);
        let region = RegionOptions::new().address(offset as u64).on_demand(on_demand);
        let exposed =
            (buffer.expose_with(device.domain(), options.access, region)).map_err(|refused| {
                Refused::new(refused.error.context("cannot lend the buffer"), refused.value)
            })?;
        let cookie = Cookie::new(exposed.remote().key(), offset as u32);
        let lease = Lease::new(exposed, options);
        match self.attempt(|protocol| protocol.add_lease(self.id, cookie.key(), lease.clone())) {
            Ok(()) => Ok(Region { lease, cookie, node: self.node.0.shared.clone() }),
            Err(error) => Err(refused(error, lease.take().ok())),
        }
    }

    /// Queues a read or write of a region at `to`'s host, and behind it a message to `to`, which arrives
    /// only once the bytes have moved. It waits as a send does. A buffer that is not from a pool of the
    /// device is registered first.
    pub fn send_rdma(
        &self,
        rdma: Rdma,
        bytes: &[u8],
        to: SocketAddr,
    ) -> Result<Transfer, Refused<Buffer>> {
        let (mut request, transfer) = self.prepare(rdma, bytes, to)?;
        let posted = self.post_blocking(bytes, &mut request);
        posted.map(|()| transfer).map_err(|error| unsent(error, request))
    }

    /// As [`send_rdma`](Self::send_rdma). Dropping the future frees the buffer.
    pub async fn send_rdma_async(
        &self,
        rdma: Rdma,
        bytes: &[u8],
        to: SocketAddr,
    ) -> Result<Transfer, Refused<Buffer>> {
        let (mut request, transfer) = self.prepare(rdma, bytes, to)?;
        let posted = self.post(bytes, &mut request, &mut Blocked::Memory).await;
        posted.map(|()| transfer).map_err(|error| unsent(error, request))
    }

    fn prepare(
        &self,
        mut rdma: Rdma,
        bytes: &[u8],
        to: SocketAddr,
    ) -> Result<(QueuedMessage, Transfer), Refused<Buffer>> {
        let device = self.node.device();
        let len = rdma.buffer.len();
        let most = device.capabilities().max_message_bytes as usize;
        let request = if len <= most {
            rdma.buffer.register(device.domain())
        } else {
            let message =
                format!("cannot move {len} bytes at once: {} allows {most}", device.name());
            Err(Error::new(ErrorKind::DeviceLimit, message))
        };
        match request.and_then(|()| self.draft(bytes, to, SendOptions::new())) {
            Ok(request) => {
                let (operation, transfer) = rdma.into_parts();
                Ok((QueuedMessage { rdma: Some(operation), ..request }, transfer))
            }
            Err(error) => Err(Refused::new(error, rdma.buffer)),
        }
    }
}

/// A buffer that the device would not let go of comes back empty.
fn refused(error: Error, buffer: Option<Buffer>) -> Refused<Buffer> {
    Refused::new(error, buffer.unwrap_or_else(|| Vec::new().into()))
}

fn unsent(error: Error, request: QueuedMessage) -> Refused<Buffer> {
    refused(error, request.rdma.and_then(|mut rdma| rdma.start()).map(|work| work.buffer))
}

/// Unread messages are dropped. Those that it sent are still delivered, unless their peer stays down
/// for the [linger time](crate::NodeConfig::linger) or the node ends.
impl Drop for Socket {
    fn drop(&mut self) {
        let holds_acks = self.with(|protocol| {
            protocol.close(Instant::now(), self.id);
            protocol.holds_acks()
        });
        // The process may be about to end, and its peers would keep their last messages for ever.
        if holds_acks {
            self.node.release_acks();
        }
    }
}

impl fmt::Debug for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Socket").field(&self.address).finish()
    }
}
