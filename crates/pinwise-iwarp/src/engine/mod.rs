//! The state of one thread's QPs, CQs and listeners, and the ways in which a QP opens and closes.
//! The submodules add methods to [`SoftEngine`], one job each. An engine owns its sockets and its
//! clock, and shares only the key table and the orphaned sockets with other engines.

mod calls;
mod dial;
mod direct;
mod linger;
mod listen;
mod poller;
mod progress;
mod receive_buffers;
mod rings;
mod slices;

use std::{
    collections::{BTreeMap, VecDeque},
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::Instant,
};

use pinwise_base::turns::Turns;
use pinwise_verbs::{Endpoints, Error, Event, Path, QpId, QpSizes, Result};
use slab::Slab;

pub(crate) use self::linger::Orphans;
use self::{
    dial::Dial,
    direct::Direct,
    linger::Lingering,
    listen::{Incoming, Listener},
    poller::{Clock, Poller},
    progress::BusyPoll,
    receive_buffers::Allowance,
    rings::PolledRings,
    slices::Slices,
};
use crate::{
    device::{HostAddress, MAX_QUEUE_PAIRS, Medium},
    keys::{KeyCache, KeyTable},
    queues::{QpAttrs, Queues, Receives},
    stream::{Buffers, Context, Failure, Stream, earliest},
};

/// Where a queue pair is in its life.
#[derive(Debug)]
#[expect(
    clippy::large_enum_variant,
    reason = "nearly every queue pair is open, and hot when it is"
)]
enum State {
    New,
    /// It has an address for a direct connection.
    Direct(Box<Direct>),
    /// It has dialled, and awaits the MPA reply.
    Dialing(Box<Dial>),
    Open(Stream),
    Closed,
}

#[derive(Debug)]
struct QueuePair {
    state: State,
    attrs: QpAttrs,
    /// Which of the engine's lists it is on: `unflushed`, `ready`, `timed`, and its shared queue's.
    unflushed: bool,
    ready: bool,
    timed: bool,
    queued_for_receive: bool,
    /// On `shm`, how long its rings stay polled without work, in the engine's count of looks. It is 0
    /// while they are not polled.
    polled_until: u64,
    /// The private data of an `Established` event that has yet to be queued.
    unannounced: Option<Vec<u8>>,
    sizes: QpSizes,
    endpoints: Endpoints,
}

impl QueuePair {
    #[inline]
    fn deadline(&self) -> Option<Instant> {
        match &self.state {
            State::Open(stream) => stream.deadline(),
            State::Dialing(dial) => Some(dial.settings.deadline),
            State::Direct(direct) => direct.deadline(),
            State::New | State::Closed => None,
        }
    }
}

#[derive(Debug)]
pub(crate) struct SoftEngine {
    medium: Medium,
    qps: Slab<QueuePair>,
    queues: Queues,
    buffers: Buffers,
    allowance: Allowance,
    keys: KeyCache,
    events: VecDeque<Event>,

    poller: Poller,
    clock: Clock,
    busy_poll: BusyPoll,
    polled: PolledRings,
    /// Queue pairs with posts that no flush has seen, or that TCP has been asked to hold.
    unflushed: Vec<u32>,
    /// Queue pairs with work to do that their sockets will not announce again.
    ready: Turns<usize>,
    slices: Slices,
    /// Whether a shared queue that Sends wait on has been given receives.
    replenished: bool,
    /// A turn has moved bytes since the caller last asked.
    has_served: bool,
    /// Queue pairs that may have a deadline. An idle one has none.
    timed: Vec<u32>,
    /// No deadline of anything is earlier than this.
    next_sweep: Option<Instant>,

    listeners: Slab<Listener>,
    /// Accepted sockets with no queue pair yet, oldest first.
    incoming: BTreeMap<u64, Incoming>,
    arrivals: u64,
    /// A descriptor to give up when there is no other, so that the shortage can be reported.
    reserve: Option<OwnedFd>,
    /// The last choice of a local address: thousands of queue pairs ask the same question.
    last_path: Option<(Path, HostAddress, Instant)>,
    lingering: Slab<Lingering>,
    /// Whether a dial has held its MPA request back, because too many sockets linger.
    dials_delayed: bool,
    orphans: Arc<Orphans>,
}

/// The slot of the queue pair that has, or had, this number.
fn slot_of(number: u32) -> usize {
    // The low bits are the slot plus 1. A peer's 0 wraps to a slot that does not exist.
    ((number & MAX_QUEUE_PAIRS) as usize).wrapping_sub(1)
}

impl SoftEngine {
    /// An engine with no queues, whatever its peers do.
    pub(crate) const BYTES: usize =
        size_of::<Self>() + Buffers::BYTES + Poller::BYTES + linger::MOST_BYTES;
    pub(crate) const LISTENER_BYTES: usize = listen::MOST_BYTES;

    /// A queue pair's own state, and the record of its socket once it has closed.
    pub(crate) const QUEUE_PAIR_BYTES: usize =
        size_of::<QueuePair>() + size_of::<Lingering>() + Turns::<usize>::BYTES_EACH;

    pub(crate) fn new(medium: Medium, table: Arc<KeyTable>, orphans: Arc<Orphans>) -> Result<Self> {
        Ok(Self {
            poller: Poller::new(&medium)?,
            medium,
            qps: Slab::new(),
            queues: Queues::default(),
            buffers: Buffers::new(),
            allowance: Allowance::default(),
            keys: KeyCache::new(table),
            events: VecDeque::new(),
            clock: Clock::new(),
            busy_poll: BusyPoll::default(),
            polled: PolledRings::default(),
            unflushed: Vec::new(),
            ready: Turns::new(),
            slices: Slices::default(),
            replenished: false,
            has_served: false,
            timed: Vec::new(),
            next_sweep: None,
            listeners: Slab::new(),
            incoming: BTreeMap::new(),
            arrivals: 0,
            reserve: None,
            last_path: None,
            lingering: Slab::new(),
            dials_delayed: false,
            orphans,
        })
    }

    fn by_number(&mut self, number: u32) -> Option<(usize, &mut QueuePair)> {
        let slot = slot_of(number);
        self.qps.get_mut(slot).filter(|qp| qp.attrs.number == number).map(|qp| (slot, qp))
    }

    fn expect_new(&self, slot: usize) -> Result<()> {
        match self.qps[slot].state {
            State::New => Ok(()),
            _ => Err(Error::invalid_input("the queue pair has already been used for a connection")),
        }
    }

    #[inline]
    fn make_ready(&mut self, slot: usize) {
        if !std::mem::replace(&mut self.qps[slot].ready, true) {
            self.ready.push(slot);
        }
    }

    fn wake_by(&mut self, deadline: Instant) {
        self.next_sweep = earliest(self.next_sweep, Some(deadline));
    }

    /// Makes sure that a queue pair's deadline, if it has one, is met.
    #[inline]
    fn schedule(&mut self, slot: usize) {
        let qp = &mut self.qps[slot];
        if let Some(deadline) = qp.deadline() {
            if !std::mem::replace(&mut qp.timed, true) {
                self.timed.push(slot as u32);
            }
            self.wake_by(deadline);
        }
    }

    /// Gives a queue pair its stream. `data` is for its `Established` event.
    fn open(&mut self, slot: usize, stream: Stream, data: Vec<u8>) {
        let qp = &mut self.qps[slot];
        qp.endpoints.mtu = stream.settings.mtu;
        qp.state = State::Open(stream);
        // The event waits until the stream is established, which may take the peer's first frame.
        qp.unannounced = Some(data);
        self.serve(slot, true);
    }

    fn fail(&mut self, slot: usize, cause: Error) {
        self.close(slot, Failure::new(cause), Vec::new());
    }

    /// Stops a queue pair and reports that, unless it has stopped already.
    #[cold]
    fn close(&mut self, slot: usize, failure: Box<Failure>, data: Vec<u8>) {
        if !matches!(self.qps[slot].state, State::Closed) {
            self.stop(slot, Some(&failure));
            let qp = QpId(slot as u32);
            self.events.push_back(Event::Closed { qp, cause: failure.cause, data });
        }
    }

    /// Ends a queue pair's connection and requests, with completions if there is a `failure`.
    fn stop(&mut self, slot: usize, failure: Option<&Failure>) {
        self.busy_poll.forget(slot);
        self.ready.remove(slot);
        let qp = &mut self.qps[slot];
        qp.ready = false;
        if std::mem::take(&mut qp.polled_until) != 0 {
            self.polled.forget(slot);
        }
        if let Receives::Shared(index) = qp.attrs.receives
            && std::mem::take(&mut qp.queued_for_receive)
        {
            self.queues.shared[index].waiting.retain(|&waiter| waiter as usize != slot);
        }
        match std::mem::replace(&mut qp.state, State::Closed) {
            State::Open(stream) => {
                self.allowance.release(&stream);
                let timeout = stream.settings.peer_timeout;
                let keys = self.keys.guard(qp.attrs.accessor);
                let now = self.clock.now();
                let mut cx = Context { attrs: &mut qp.attrs, queues: &mut self.queues, keys, now };
                let closed = stream.close(&mut cx, &mut self.buffers, failure);
                // The context holds the key cache's lock, and borrows the engine.
                drop(cx);
                self.linger(closed, timeout);
            }
            State::Direct(direct) => self.abandon_direct(&direct),
            State::Dialing(dial) => self.poller.forget(dial.socket.as_fd()),
            State::New | State::Closed => {}
        }
        self.queues.flush_receives(&mut self.qps[slot].attrs, failure.is_some());
    }
}

impl Drop for SoftEngine {
    fn drop(&mut self) {
        let slots: Vec<usize> = self.qps.iter().map(|(slot, _)| slot).collect();
        for slot in slots {
            self.stop(slot, None);
        }
        self.finish_lingering();
    }
}
