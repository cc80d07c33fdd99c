//! The RDMA extensions: regions that are lent for a cookie, and reads and writes through one.
//!
//! A region is an MR of its own, whose rkey works on every connection of the node. A transfer's
//! state has its own lock, as its caller, its message and the device each hold a part of it. That
//! lock and a region's may be taken under the protocol's, never the other way round.

use std::{
    fmt,
    future::poll_fn,
    mem,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
    time::Duration,
};

use pinwise::{Access, Buffer, Error, ErrorKind, Exposed, Remote, Result};
use pinwise_runtime::block_on;

use crate::{lock, node::Shared};

/// An rkey and an offset, which name a region to a peer.
///
/// As a number it is Linux's `rds_rdma_cookie_t`: the rkey in the low half,
/// and the offset of the region's first byte in the high half.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias("rkey", "rds_rdma_cookie_t"))]
pub struct Cookie(pub u64);

impl Cookie {
    pub(crate) fn new(key: u32, offset: u32) -> Self {
        Self(u64::from(offset) << 32 | u64::from(key))
    }

    pub(crate) fn key(self) -> u32 {
        self.0 as u32
    }

    pub(crate) fn offset(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// The terms on which a buffer is [lent](crate::Socket::lend).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct LendOptions {
    pub(crate) access: Access,
    pub(crate) once: bool,
    pub(crate) on_demand: bool,
}

impl LendOptions {
    /// Peers may read it, write it, or both, until it is revoked.
    pub fn new(access: Access) -> Self {
        Self { access, once: false, on_demand: false }
    }

    /// The key ends as soon as a peer tells the lending socket that it has used it, which is before
    /// that message can be read.
    pub fn once(self, once: bool) -> Self {
        Self { once, ..self }
    }

    /// Pins nothing if the device has [on-demand paging](pinwise::Features::ON_DEMAND_PAGING). Another
    /// device pins it as usual.
    pub fn on_demand(self, on_demand: bool) -> Self {
        Self { on_demand, ..self }
    }
}

enum Holding {
    Open(Exposed),
    Ended(Result<Buffer>),
    Taken,
}

/// A lent buffer, which its [`Region`] and the protocol share.
#[derive(Clone)]
pub(crate) struct Lease {
    holding: Arc<Mutex<Holding>>,
    access: Access,
    pub(crate) once: bool,
}

impl Lease {
    pub(crate) fn new(exposed: Exposed, terms: LendOptions) -> Self {
        let holding = Arc::new(Mutex::new(Holding::Open(exposed)));
        Self { holding, access: terms.access, once: terms.once }
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.holding, &other.holding)
    }

    /// Ends the key, if it has not ended.
    pub(crate) fn end(&self) {
        let mut holding = lock(&self.holding);
        *holding = match mem::replace(&mut *holding, Holding::Taken) {
            Holding::Open(exposed) => Holding::Ended(exposed.revoke().map_err(Error::from)),
            other => other,
        };
    }

    /// Ends the key, and takes the buffer.
    pub(crate) fn take(&self) -> Result<Buffer> {
        self.end();
        match mem::replace(&mut *lock(&self.holding), Holding::Taken) {
            Holding::Ended(buffer) => buffer,
            _ => Err(Error::invalid_input("the region was revoked already")),
        }
    }
}

/// An MR with remote access. Any peer with its [`Cookie`] can reach it, over any connection and
/// across reconnects. Dropping it ends that and frees the buffer.
#[must_use = "dropping a region revokes it"]
#[doc(alias("MR", "RDS_GET_MR"))]
pub struct Region {
    pub(crate) lease: Lease,
    pub(crate) cookie: Cookie,
    pub(crate) node: Arc<Shared>,
}

impl Region {
    /// What a peer needs to reach it. Send it in a message's
    /// [header](crate::SendOptions::cookie), or as a number in its bytes.
    pub fn cookie(&self) -> Cookie {
        self.cookie
    }

    /// Whether its key still works. It does not once it was [used](LendOptions::once), or the node
    /// has ended.
    pub fn is_open(&self) -> bool {
        matches!(*lock(&self.lease.holding), Holding::Open(_))
    }

    /// Copies the bytes at `offset` into `out`. A copy that races with a peer's write may see old and
    /// new bytes mixed.
    pub fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        match &*lock(&self.lease.holding) {
            Holding::Open(exposed) => exposed.read_at(offset, out),
            _ => Err(ended()),
        }
    }

    /// Copies `bytes` to `offset`.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        match &*lock(&self.lease.holding) {
            Holding::Open(exposed) => exposed.write_at(offset, bytes),
            _ => Err(ended()),
        }
    }

    /// Revokes the rkey and returns the buffer. A peer that is still using it loses its connection,
    /// and is told that its transfer failed.
    #[doc(alias("RDS_FREE_MR", "ibv_dereg_mr"))]
    pub fn revoke(self) -> Result<Buffer> {
        self.node.release(self.cookie, &self.lease);
        self.lease.take()
    }
}

fn ended() -> Error {
    Error::invalid_input("the region's key has ended")
        .with_help("`Region::revoke` returns its buffer")
}

impl Drop for Region {
    fn drop(&mut self) {
        self.node.release(self.cookie, &self.lease);
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("is_open", &self.is_open()).finish_non_exhaustive()
    }
}

/// An RDMA Read or Write of a peer's region, to [start](crate::Socket::send_rdma). It moves as many
/// bytes as its buffer's length.
#[derive(Debug)]
#[must_use]
#[doc(alias("RDS_CMSG_RDMA_ARGS", "IBV_WR_RDMA_READ", "IBV_WR_RDMA_WRITE"))]
pub struct Rdma {
    pub(crate) buffer: Buffer,
    cookie: Cookie,
    offset: u64,
    write: bool,
}

impl Rdma {
    /// Fills `buffer` from `offset` bytes into the region.
    pub fn read(cookie: Cookie, offset: u64, buffer: Buffer) -> Self {
        Self { buffer, cookie, offset, write: false }
    }

    /// Writes `buffer` at `offset` bytes into the region.
    pub fn write(cookie: Cookie, offset: u64, buffer: Buffer) -> Self {
        Self { buffer, cookie, offset, write: true }
    }

    pub(crate) fn into_parts(self) -> (Box<Operation>, Transfer) {
        let Self { buffer, cookie, offset, write } = self;
        let progress = SharedProgress::default();
        let address = offset.wrapping_add(cookie.offset().into());
        let remote = Remote::new(address, cookie.key(), buffer.len());
        let work = Work { buffer, remote, write, in_flight: InFlight(progress.clone()) };
        (
            Box::new(Operation { cookie, work: Some(work), progress: progress.clone() }),
            Transfer(progress),
        )
    }
}

/// A transfer ends once its buffer is out of the device's hands and its outcome is known.
#[derive(Default)]
struct Progress {
    /// The device no longer has the buffer.
    is_returned: bool,
    buffer: Option<Buffer>,
    outcome: Option<Result<()>>,
    waker: Option<Waker>,
}

#[derive(Clone, Default)]
struct SharedProgress(Arc<Mutex<Progress>>);

impl SharedProgress {
    fn update(&self, change: impl FnOnce(&mut Progress)) {
        let mut progress = lock(&self.0);
        change(&mut progress);
        let is_over = progress.is_returned && progress.outcome.is_some();
        let waker = progress.waker.take_if(|_| is_over);
        drop(progress);
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

/// Stands for a buffer that the device has. If it is dropped unreturned, the buffer is gone.
pub(crate) struct InFlight(SharedProgress);

impl InFlight {
    /// The device's own failure is the best account of what happened, so it replaces any other.
    pub(crate) fn complete(self, buffer: Option<Buffer>, result: Result<()>) {
        self.0.update(|progress| {
            progress.buffer = buffer;
            if result.is_err() {
                progress.outcome = Some(result);
            }
        });
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.update(|progress| progress.is_returned = true);
    }
}

/// What the device is to do.
pub(crate) struct Work {
    pub(crate) buffer: Buffer,
    pub(crate) remote: Remote,
    pub(crate) write: bool,
    pub(crate) in_flight: InFlight,
}

/// The part of a transfer that goes with its message.
pub(crate) struct Operation {
    pub(crate) cookie: Cookie,
    /// None once it has started.
    work: Option<Work>,
    progress: SharedProgress,
}

impl Operation {
    pub(crate) fn start(&mut self) -> Option<Work> {
        self.work.take()
    }

    /// The first outcome stands.
    pub(crate) fn end(&mut self, outcome: Result<()>) {
        self.progress.update(|progress| {
            progress.outcome.get_or_insert(outcome);
        });
        // If it never started, its buffer goes straight back.
        if let Some(work) = self.start() {
            work.in_flight.complete(Some(work.buffer), Ok(()));
        }
    }

    /// Does it by copying, for a region of this node's own, and says whether it succeeded.
    pub(crate) fn run_locally(&mut self, lease: Option<&Lease>) -> bool {
        let Some(Work { buffer, remote, write, .. }) = &mut self.work else { return false };
        let needed = if *write { Access::WRITE } else { Access::READ };
        let lease = lease.filter(|lease| lease.access.contains(needed));
        let outcome = match lease.map(|lease| lock(&lease.holding)).as_deref() {
            Some(Holding::Open(exposed)) => {
                let offset = remote.address().wrapping_sub(exposed.remote().address());
                let offset = usize::try_from(offset).unwrap_or(usize::MAX);
                if *write {
                    exposed.write_at(offset, buffer)
                } else {
                    exposed.read_at(offset, buffer)
                }
            }
            _ => Err(Error::new(ErrorKind::Request, "no region is lent for that under the cookie")),
        };
        let succeeded = outcome.is_ok();
        self.end(outcome);
        succeeded
    }
}

/// How a [`Transfer`] ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct Notification {
    /// Success means that the bytes have moved and that the peer has the message. After a failure any
    /// part of that may have happened, and nothing is tried again.
    pub result: Result<()>,
    /// The transfer's buffer, unless the node ended while the device had it.
    pub buffer: Option<Buffer>,
}

impl Notification {
    /// The buffer of a transfer that succeeded.
    pub fn into_buffer(self) -> Result<Buffer> {
        let gone = || Error::new(ErrorKind::Disconnected, "the RDS node has shut down");
        self.result.and_then(|()| self.buffer.ok_or_else(gone))
    }
}

/// A read or write that has been started. Await it, or [`wait`](Self::wait), for its [`Notification`].
/// Dropping it does not stop the transfer, whose buffer is then freed at its end.
pub struct Transfer(SharedProgress);

impl Transfer {
    /// Blocks for up to `timeout`. After that it fails with [`ErrorKind::TimedOut`], and can be
    /// called again.
    pub fn wait(&mut self, timeout: Duration) -> Result<Notification> {
        block_on(timeout, poll_fn(|cx| Pin::new(&mut *self).poll(cx).map(Ok)))
    }
}

impl Future for Transfer {
    type Output = Notification;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Notification> {
        let mut progress = lock(&self.0.0);
        match progress.outcome.clone().filter(|_| progress.is_returned) {
            Some(result) => Poll::Ready(Notification { result, buffer: progress.buffer.take() }),
            None => {
                progress.waker = Some(cx.waker().clone());
                Poll::Pending
            }
        }
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").finish_non_exhaustive()
    }
}
