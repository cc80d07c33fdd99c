//! The state of one thread's QPs, CQs, SRQs and listeners on a card, and its side of the provider
//! contract. The submodules add methods to [`CardEngine`], one job each.

mod close;
mod connect;
mod copies;
mod datagrams;
mod direct;
mod listen;
mod nudge;
mod order;
mod poll;
mod post;
mod progress;
mod queue_pairs;
mod queues;

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    fmt,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::Instant,
};

use pinwise_verbs::{
    Address, Binding, Completion, ConnectOptions, Cq, CqId, Domain, Endpoints, Engine, Error,
    Event, Features, GidEntry, ListenerId, Path, Qp, QpId, QpKind, QpSpec, RecvRequest, Request,
    Result, Segment, SendFlags, SendRequest, Srq, SrqId, Wake, Window,
};
use slab::Slab;

pub(crate) use self::copies::MOST_COPIED_BYTES;
use self::{
    connect::Dial,
    direct::{GidChoice, LocalEnd},
    post::DataPath,
    progress::EventSources,
    queue_pairs::QueuePair,
    queues::{CompletionQueue, SharedQueue},
};
use crate::{cm, device::Context, listening::Listening, options::Settings};

/// Where a queue pair is in its life. It only moves down this list, except that a request whose
/// port was taken goes back to `Resolving`.
enum State {
    New,
    /// Its end of a direct connection has been chosen.
    Addressed(LocalEnd),
    /// The connection manager is finding the peer's address and the route to it.
    Resolving(Box<Dial>),
    /// The request has been sent.
    Requesting(Settings),
    /// The acceptance has been sent.
    Accepting,
    Established,
    /// It has been stopped, and the device may still be completing shared receives.
    Closing {
        cause: Error,
        /// The private data of the peer's rejection, kept for the `Closed` event.
        data: Vec<u8>,
    },
    Closed,
    /// The caller has destroyed it, but the kernel still holds it for a handshake.
    Abandoned,
}

/// What a connection-manager id belongs to.
#[derive(Clone, Copy)]
enum Owner {
    Listener(ListenerId),
    Qp(QpId),
}

/// Fields are dropped in order, so everything here comes before what it was made from.
pub(crate) struct CardEngine {
    listeners: Slab<Listening>,
    qps: Slab<QueuePair>,
    srqs: Slab<SharedQueue>,
    cqs: Slab<CompletionQueue>,
    data: DataPath,
    sources: EventSources,
    /// Opened when first needed, so that direct connections work without librdmacm.
    cm: Option<Arc<cm::Channel>>,
    /// By [`cm::Id::key`].
    owners: HashMap<usize, Owner>,
    /// Completions and asynchronous events name a QP by its QPN.
    by_number: HashMap<u32, QpId>,
    /// Each queue pair's deadline, if it has one, earliest first. The `u32` is its `QpId`.
    timers: BTreeSet<(Instant, u32)>,
    events: VecDeque<Event>,
    /// The last GID choice for a direct connection, and the port and GID of the last managed one.
    /// Reading GIDs takes system calls, so both are kept until the device reports a change.
    last_choice: Option<GidChoice>,
    last_gid: Option<(u8, GidEntry)>,
    context: Arc<Context>,
}

// SAFETY: its raw pointers are to rdma-core's objects, which belong to no thread, or are scratch.
unsafe impl Send for CardEngine {}

impl fmt::Debug for CardEngine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "engine of {} with {} queue pairs", self.context.name(), self.by_number.len())
    }
}

impl Drop for CardEngine {
    fn drop(&mut self) {
        // Dropping the fields would not do: some devices keep a QP while a window is bound to it,
        // and only `free_qp` then ends those windows and tries again.
        for id in self.qps_where(|_| true) {
            if self.free_qp(id).is_err() {
                // It has been stopped, but it and its queues still name the mailbox in their
                // events.
                std::mem::forget(self.sources.mailbox.clone());
            }
        }
    }
}

impl CardEngine {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self> {
        Ok(Self {
            listeners: Slab::new(),
            qps: Slab::new(),
            srqs: Slab::new(),
            cqs: Slab::new(),
            data: DataPath::new(context)?,
            sources: EventSources::new(context)?,
            cm: None,
            owners: HashMap::new(),
            by_number: HashMap::new(),
            timers: BTreeSet::new(),
            events: VecDeque::new(),
            last_choice: None,
            last_gid: None,
            context: context.clone(),
        })
    }

    #[inline]
    fn qp(&self, id: QpId) -> &QueuePair {
        &self.qps[id.0 as usize]
    }

    fn qp_mut(&mut self, id: QpId) -> &mut QueuePair {
        &mut self.qps[id.0 as usize]
    }

    /// Fails unless a queue pair has yet to be given a peer.
    fn require_new(&self, id: QpId) -> Result<()> {
        match self.qp(id).control.state {
            State::New | State::Addressed(_) => Ok(()),
            _ => Err(Error::invalid_input("the queue pair has already been connected or closed")),
        }
    }

    fn establish(&mut self, id: QpId, data: Vec<u8>) {
        self.qp_mut(id).control.state = State::Established;
        // The connect timeout no longer applies.
        self.set_deadline(id, None);
        self.events.push_back(Event::Established { qp: id, data });
    }
}

// SAFETY: the device touches a request's segments only until its completion or the destruction of
// its queue, and completes each request once. An abandoned queue pair is in the error state, and
// has no connection that could make the device touch memory.
unsafe impl Engine for CardEngine {
    fn create_cq(&mut self, entries: u32, vector: u32) -> Result<Cq> {
        self.make_cq(entries, vector)
    }

    fn destroy_cq(&mut self, cq: CqId) -> Result<()> {
        self.remove_cq(cq)
    }

    fn create_srq(&mut self, domain: &Arc<dyn Domain>, depth: u32, segments: u32) -> Result<Srq> {
        self.make_srq(domain, depth, segments)
    }

    fn destroy_srq(&mut self, srq: SrqId) -> Result<()> {
        self.remove_srq(srq)
    }

    fn take_ran_dry(&mut self, srq: SrqId) -> bool {
        self.watch_srq(srq)
    }

    fn create_qp(&mut self, spec: &QpSpec) -> Result<Qp> {
        self.make_qp(spec)
    }

    fn destroy_qp(&mut self, qp: QpId) -> Result<()> {
        self.remove_qp(qp)
    }

    unsafe fn post_send(
        &mut self,
        qp: QpId,
        requests: &[SendRequest],
        segments: &[Segment],
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.send(qp, requests, segments) }
    }

    unsafe fn post_recv(
        &mut self,
        qp: QpId,
        requests: &[RecvRequest],
        segments: &[Segment],
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.receive(qp, requests, segments) }
    }

    unsafe fn post_shared_recv(
        &mut self,
        srq: SrqId,
        requests: &[RecvRequest],
        segments: &[Segment],
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.receive_shared(srq, requests, segments) }
    }

    unsafe fn bind(
        &mut self,
        qp: QpId,
        id: u64,
        flags: SendFlags,
        window: &mut dyn Window,
        binding: &Binding<'_>,
    ) -> Result<u32> {
        // SAFETY: the caller's promise.
        unsafe { self.bind_window(qp, id, flags, window, binding) }
    }

    /// Posting has already rung the device's doorbell.
    fn flush(&mut self) {}

    fn progress(&mut self) -> Result<()> {
        // Looking for events is a system call, which a polling loop must not pay on every turn.
        if self.sources.is_due() { self.handle_events() } else { Ok(()) }
    }

    fn poll(&mut self, cq: CqId, out: &mut [Completion]) -> Result<usize> {
        self.completions(cq, out)
    }

    /// Progress only finds events, for which the caller has time when it finds nothing here.
    fn progress_and_poll(&mut self, cq: CqId, out: &mut [Completion]) -> Result<usize> {
        self.completions(cq, out)
    }

    fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    fn arm(&mut self, wake: Wake) -> Result<Option<Instant>> {
        self.prepare_sleep(wake)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.sources.as_fd()
    }

    fn listen(&mut self, address: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        self.start_listening(address, QpKind::Reliable)
    }

    fn listen_datagrams(&mut self, address: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        self.context.require(Features::UNRELIABLE_DATAGRAM, "UD queue pairs")?;
        self.start_listening(address, QpKind::Datagram)
    }

    fn answer(&mut self, request: Box<dyn Request>, qp: QpId) -> Result<()> {
        self.answer_request(request, qp)
    }

    fn close_listener(&mut self, listener: ListenerId) {
        self.stop_listening(listener);
    }

    fn connect(
        &mut self,
        qp: QpId,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        data: &[u8],
        options: &ConnectOptions,
    ) -> Result<()> {
        self.dial(qp, source, peer, data, options)
    }

    fn accept(
        &mut self,
        request: Box<dyn Request>,
        qp: QpId,
        data: &[u8],
        options: &ConnectOptions,
    ) -> Result<()> {
        self.accept_request(request, qp, data, options)
    }

    fn local_address(&mut self, qp: QpId, path: &Path) -> Result<(Address, Option<GidEntry>)> {
        self.choose_local(qp, path)
    }

    fn connect_direct(&mut self, qp: QpId, peer: &Address, options: &ConnectOptions) -> Result<()> {
        self.join(qp, peer, options)
    }

    fn endpoints(&self, qp: QpId) -> Endpoints {
        self.qp(qp).control.endpoints.clone()
    }

    fn disconnect(&mut self, qp: QpId) {
        self.close(qp, close::disconnected("this end closed the connection"));
    }
}
