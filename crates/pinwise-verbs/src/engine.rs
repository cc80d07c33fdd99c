//! The [`Engine`] trait: one thread's CQs, SRQs, QPs and listeners on one device. Its doc comments
//! are the contract that the conformance suite tests. This module only declares it.

use std::{fmt, net::SocketAddr, os::fd::BorrowedFd, sync::Arc, time::Instant};

use crate::{
    Address, Binding, Completion, ConnectOptions, Cq, CqId, Domain, Endpoints, Error, ErrorKind,
    Event, GidEntry, ListenerId, Path, Qp, QpId, QpSpec, RecvRequest, Request, Result, Segment,
    SendFlags, SendRequest, Srq, SrqId, Window,
};

/// The epoll token of descriptors that the caller adds to [`Engine::descriptor`].
pub const CALLER_TOKEN: u64 = u64::MAX;

/// Which completions end a sleep (`solicited_only` of `ibv_req_notify_cq`).
#[doc(alias = "solicited_only")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Wake {
    /// Any.
    #[default]
    Any,
    /// Failures, and receives of solicited messages. Others may end it too.
    Solicited,
}

/// One thread's completion queues, queue pairs and listeners on one device.
///
/// No call blocks. In the steady state, posting, [`flush`](Self::flush),
/// [`progress`](Self::progress), [`poll`](Self::poll) and [`arm`](Self::arm) do not allocate, and
/// their cost does not grow with the number of idle queue pairs. An id that names nothing is the
/// caller's bug: a provider may panic, but stays memory-safe. Dropping an engine destroys
/// everything in it.
///
/// A queue pair takes receives from its creation, and sends once it is
/// [established](Event::Established). Posts after it has failed are accepted and never carried
/// out. Requests of one queue complete in order. A send queue's slot is free again once that
/// request's completion, or a later one's, has been polled.
///
/// # Safety
///
/// The provider touches a request's segments only between its post and the earliest of: its
/// completion; the completion of a later request on the same send queue; and the successful
/// destruction of its queue. It writes only to the segments of receives, reads and atomics. Every
/// completion carries the id of an outstanding request, at most once, and a successful receive's
/// length does not exceed its segments unless it reports a write. A poll returns no more than the
/// room that it is given.
pub unsafe trait Engine: fmt::Debug + Send {
    /// Makes a CQ (`ibv_create_cq`) of at least `entries`, whose wake-ups use interrupt `vector`.
    #[doc(alias = "ibv_create_cq")]
    fn create_cq(&mut self, entries: u32, vector: u32) -> Result<Cq>;

    /// Destroys a CQ that no queue pair uses (`ibv_destroy_cq`).
    #[doc(alias = "ibv_destroy_cq")]
    fn destroy_cq(&mut self, cq: CqId) -> Result<()>;

    /// Makes an SRQ (`ibv_create_srq`).
    #[doc(alias = "ibv_create_srq")]
    fn create_srq(&mut self, domain: &Arc<dyn Domain>, depth: u32, segments: u32) -> Result<Srq>;

    /// Destroys an SRQ that no queue pair uses (`ibv_destroy_srq`), releasing its receives.
    #[doc(alias = "ibv_destroy_srq")]
    fn destroy_srq(&mut self, srq: SrqId) -> Result<()>;

    /// Whether messages have taken every receive of a shared queue, at some time since the last
    /// call. Completions cannot tell that, as a message takes its receive when it begins.
    ///
    /// The first call starts the watch, and a queue that runs dry ends a sleep. Only the first
    /// call, and one that returns true, may make a system call.
    fn take_ran_dry(&mut self, _srq: SrqId) -> bool {
        false
    }

    /// Makes a QP (`ibv_create_qp`). A size that does not fit is an error naming the limit.
    #[doc(alias = "ibv_create_qp")]
    fn create_qp(&mut self, spec: &QpSpec) -> Result<Qp>;

    /// Destroys a QP in any state (`ibv_destroy_qp`), ending its connection and releasing its
    /// requests. No event names it afterwards; completions already in a queue may stay there. Sends
    /// that have completed still reach a peer that keeps polling. It may fail while a window is
    /// bound to it.
    #[doc(alias = "ibv_destroy_qp")]
    fn destroy_qp(&mut self, qp: QpId) -> Result<()>;

    /// Queues work requests (`ibv_post_send`), each taking its share of `segments` in order. A card
    /// starts on them at once; software may wait for [`flush`](Self::flush).
    ///
    /// After an error some of them may be queued, and the caller gives the queue pair up.
    ///
    /// # Safety
    ///
    /// The queue pair is established, the operations suit its kind and the device's features, and
    /// the batch fits the granted sizes, the free slots and the completion queue. `segments` has
    /// all that the requests count. Each segment lies in a region of the queue pair's domain (or is
    /// readable, if inline) that stays registered until the request is released. Until then no Rust
    /// reference exists to bytes that the provider writes, and no mutable one to bytes that it
    /// reads.
    #[doc(alias = "ibv_post_send")]
    unsafe fn post_send(
        &mut self,
        qp: QpId,
        requests: &[SendRequest],
        segments: &[Segment],
    ) -> Result<()>;

    /// Queues receives on a QP's own queue (`ibv_post_recv`). Errors as in
    /// [`post_send`](Self::post_send).
    ///
    /// # Safety
    ///
    /// As for [`post_send`](Self::post_send), except that it need not be established. mlx5's
    /// driver copies a small message to a segment's address with the processor, so that address
    /// must be valid in this process, unless `MLX5_SCATTER_TO_CQE=0` is set.
    #[doc(alias = "ibv_post_recv")]
    unsafe fn post_recv(
        &mut self,
        qp: QpId,
        requests: &[RecvRequest],
        segments: &[Segment],
    ) -> Result<()>;

    /// Queues receives on an SRQ (`ibv_post_srq_recv`). After an error some of them may be queued.
    ///
    /// # Safety
    ///
    /// As for [`post_recv`](Self::post_recv), with the shared queue's domain.
    #[doc(alias = "ibv_post_srq_recv")]
    unsafe fn post_shared_recv(
        &mut self,
        srq: SrqId,
        requests: &[RecvRequest],
        segments: &[Segment],
    ) -> Result<()>;

    /// Queues the binding of an MW (`ibv_bind_mw`), which takes one slot of the send queue, and
    /// returns the new rkey. The key works for every later request of this queue, so it may be sent
    /// at once.
    ///
    /// # Safety
    ///
    /// As for [`post_send`](Self::post_send). The window and the region belong to the queue pair's
    /// domain, and outlive the request unless the queue pair is disconnected first. No Rust
    /// reference to the range exists while it is bound.
    #[doc(alias = "ibv_bind_mw")]
    unsafe fn bind(
        &mut self,
        qp: QpId,
        id: u64,
        flags: SendFlags,
        window: &mut dyn Window,
        binding: &Binding<'_>,
    ) -> Result<u32>;

    /// Starts every queued request, as far as the network takes them.
    fn flush(&mut self);

    /// Flushes, then does what is due: moves received bytes, serves peers, advances handshakes and
    /// runs timers. A call does a bounded amount of work, and takes no connection's failure for its
    /// own. When it is called in a tight loop, rare work may be put off by a few milliseconds,
    /// but the first call after [`arm`](Self::arm) puts off nothing.
    fn progress(&mut self) -> Result<()>;

    /// Whether [`progress`](Self::progress) has moved bytes with the processor since the last call. No
    /// completion tells of a peer's reads and writes, and they are a reason to go on polling.
    fn take_served(&mut self) -> bool {
        false
    }

    /// Moves completions into `out` and returns how many (`ibv_poll_cq`). It makes no progress by
    /// itself.
    ///
    /// Once a send queue has given a completion that is no success, its later ones prove nothing
    /// about earlier requests.
    #[doc(alias = "ibv_poll_cq")]
    fn poll(&mut self, cq: CqId, out: &mut [Completion]) -> Result<usize>;

    /// [`progress`](Self::progress) and then [`poll`](Self::poll) in one call, for a loop that spins.
    ///
    /// It may put off any of that progress if it has completions to give, so the caller must still
    /// call `progress` now and then. Without [`HOST_PROGRESS`](crate::Features::HOST_PROGRESS) it
    /// may always leave it out.
    fn progress_and_poll(&mut self, cq: CqId, out: &mut [Completion]) -> Result<usize> {
        self.progress()?;
        self.poll(cq, out)
    }

    /// Takes the next event that earlier calls have found.
    fn next_event(&mut self) -> Option<Event>;

    /// Flushes and prepares for a sleep on [`descriptor`](Self::descriptor), and returns the time
    /// by which [`progress`](Self::progress) must run even if that stays quiet.
    ///
    /// Completions and events that are already queued do not end the sleep: poll every queue and
    /// take the events between this call and sleeping, with no `progress` between. If the
    /// descriptor may already be readable, the returned time is the present, so that an
    /// edge-triggered sleeper misses nothing.
    #[doc(alias = "ibv_req_notify_cq")]
    fn arm(&mut self, wake: Wake) -> Result<Option<Instant>>;

    /// Becomes readable, after [`arm`](Self::arm), when any completion queue or anything else of
    /// the engine needs [`progress`](Self::progress). It is the same for the engine's whole life.
    ///
    /// It is an epoll instance. The caller may add descriptors of its own with the token
    /// [`CALLER_TOKEN`], which the engine ignores.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Listens through the connection manager (`rdma_listen`), and returns the address with its
    /// port filled in. Each request is reported as it comes, and is then the caller's to bound.
    #[doc(alias = "rdma_listen")]
    fn listen(&mut self, address: SocketAddr) -> Result<(ListenerId, SocketAddr)>;

    /// As [`listen`](Self::listen), for peers that [connect](Self::connect) a UD queue pair. Its
    /// ports are apart from those of connections.
    fn listen_datagrams(&mut self, address: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        let message = format!("cannot listen on {address}: the device has no UD queue pairs");
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    /// Answers a request for datagrams with the number of a new UD queue pair, which
    /// [`connect_direct`](Self::connect_direct) must still start. After an error the request is
    /// over.
    fn answer(&mut self, _request: Box<dyn Request>, _qp: QpId) -> Result<()> {
        Err(Error::invalid_input("only a request for datagrams is answered"))
    }

    /// Stops listening, so that the port can be listened on again at once. Requests that were
    /// already taken with [`next_event`](Self::next_event) can still be answered; others are
    /// refused.
    fn close_listener(&mut self, listener: ListenerId);

    /// Starts to connect a new QP through the connection manager (`rdma_connect`). Bad arguments
    /// are an error here; whatever the network or the peer does ends in [`Event::Established`] or
    /// [`Event::Closed`] within the options' `connect_timeout`.
    #[doc(alias = "rdma_connect")]
    fn connect(
        &mut self,
        qp: QpId,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        data: &[u8],
        options: &ConnectOptions,
    ) -> Result<()>;

    /// Accepts a request with a new QP (`rdma_accept`), whichever listener of this card it came to.
    /// It ends as [`connect`](Self::connect) does, also when the peer has gone since it asked.
    /// After an error the request has been rejected.
    #[doc(alias = "rdma_accept")]
    fn accept(
        &mut self,
        request: Box<dyn Request>,
        qp: QpId,
        data: &[u8],
        options: &ConnectOptions,
    ) -> Result<()>;

    /// Chooses a new queue pair's end of a direct connection, and returns what the peer must be
    /// told, with the GID that was chosen. Needs
    /// [`DIRECT_CONNECT`](crate::Features::DIRECT_CONNECT).
    fn local_address(&mut self, qp: QpId, path: &Path) -> Result<(Address, Option<GidEntry>)>;

    /// Connects a queue pair, after [`local_address`](Self::local_address), to the address that
    /// the peer gave. Both ends call this, in either order. It ends as
    /// [`connect`](Self::connect) does, but a card reports success without hearing from the peer.
    #[doc(alias = "ibv_modify_qp")]
    fn connect_direct(&mut self, qp: QpId, peer: &Address, options: &ConnectOptions) -> Result<()>;

    /// The two ends of a queue pair's connection. They stay known after it has closed.
    fn endpoints(&self, qp: QpId) -> Endpoints;

    /// Stops a QP in any state (`rdma_disconnect`), and tells the peer where the connection has a
    /// way to. [`Event::Closed`] follows within a second, unless it has already been queued.
    #[doc(alias = "rdma_disconnect")]
    fn disconnect(&mut self, qp: QpId);
}
