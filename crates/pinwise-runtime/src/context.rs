//! What a handler can do.
//!
//! `Context` borrows the loop's workers and the handler's `State` for one call of the handler. Its methods for
//! timers, descriptors and receives are here, and the others in `connections`, `listeners`,
//! `devices` and `tasks`.

use std::{fmt, mem, os::fd::AsFd, sync::Arc, task::Waker, time::Instant};

use pinwise::{Buffer, ConnectionId, Error, Result, Worker};

use crate::{
    Endpoint, Kept, Message, Ready, ReceiveConfig, ReceiveStats, Receives, RuntimeConfig, Stopper,
    Timer,
    connections::Connections,
    descriptors::Descriptors,
    devices::no_card,
    event_loop::LoopWorkers,
    inbox::Inbox,
    listeners::Listeners,
    memory::MemoryWait,
    receives::Pools,
    runtime::Launcher,
    server::LoadMeter,
    tasks::Tasks,
    timers::{TimerKind, Timers},
};

/// The slot of a handler that is on no card.
pub(crate) const NO_WORKER: usize = usize::MAX;

/// All that a loop keeps for one handler. An idle client has one, so its parts start empty.
pub(crate) struct State {
    pub(crate) now: Instant,
    pub(crate) connections: Connections,
    /// The slot of each of the loop's workers that it uses, with its receives there.
    pub(crate) pools: Vec<(usize, Pools)>,
    /// The slot for the calls that are about no connection.
    pub(crate) home: usize,
    pub(crate) timers: Timers,
    pub(crate) descriptors: Descriptors,
    pub(crate) listeners: Listeners,
    pub(crate) tasks: Tasks,
    pub(crate) memory_waits: Vec<MemoryWait>,
    pub(crate) inbox: Arc<Inbox>,
    pub(crate) load: LoadMeter,
    /// The shutdown's deadline, once that has begun.
    pub(crate) deadline: Option<Instant>,
    /// The deadline of a shutdown of this handler alone.
    pub(crate) own_deadline: Option<Instant>,
    pub(crate) index: usize,
    pub(crate) endpoint: Endpoint,
    pub(crate) config: Arc<RuntimeConfig>,
    pub(crate) stopper: Stopper,
}

impl State {
    pub(crate) fn new(launcher: &Launcher, inbox: &Arc<Inbox>, index: usize) -> Self {
        Self {
            now: Instant::now(),
            connections: Connections::default(),
            pools: Vec::with_capacity(1),
            home: NO_WORKER,
            timers: Timers::default(),
            descriptors: Descriptors::default(),
            listeners: Listeners::default(),
            tasks: Tasks::default(),
            memory_waits: Vec::new(),
            inbox: inbox.clone(),
            load: LoadMeter::default(),
            deadline: None,
            own_deadline: None,
            index,
            endpoint: launcher.endpoint.clone(),
            config: launcher.config.clone(),
            stopper: launcher.stopper.clone(),
        }
    }

    /// Takes what must go with the handler: its inputs, and whatever may hold its user's values.
    pub(crate) fn take_foreign_parts(&mut self) -> impl Sized + use<> {
        self.connections.reject_postponed();
        (
            mem::take(&mut self.tasks),
            mem::take(&mut self.memory_waits),
            mem::take(&mut self.listeners),
            mem::take(&mut self.descriptors),
        )
    }
}

/// A [`Handler`](crate::Handler)'s access to its worker and its loop.
///
/// A `token` is any number of the handler's choosing, which comes back with the input that it names.
pub struct Context<'a> {
    pub(crate) workers: &'a mut LoopWorkers,
    pub(crate) state: &'a mut State,
    /// The worker of the card that it is on.
    pub(crate) slot: usize,
}

impl<'a> Context<'a> {
    pub(crate) fn at_home(workers: &'a mut LoopWorkers, state: &'a mut State) -> Self {
        Self { slot: state.home, workers, state }
    }

    #[inline]
    pub(crate) fn go_home(&mut self) -> &mut Self {
        self.slot = self.state.home;
        self
    }

    /// The handler's receives on this card, and the worker that they are posted on.
    #[inline]
    pub(crate) fn pools(&mut self) -> (&mut Pools, &mut Worker) {
        self.pools_on(self.slot)
    }

    #[inline]
    pub(crate) fn pools_on(&mut self, slot: usize) -> (&mut Pools, &mut Worker) {
        let found = self.state.pools.iter_mut().find(|(on, _)| *on == slot);
        let (_, pools) = found.unwrap_or_else(|| no_card());
        (pools, &mut self.workers.slots[slot].worker)
    }

    /// The slot of a connection's worker. One that the handler made on the worker itself is taken to
    /// be on this card.
    #[inline]
    pub(crate) fn slot_of(&self, connection: ConnectionId) -> usize {
        self.state.connections.slot(connection).unwrap_or(self.slot)
    }
}

/// The loop.
impl Context<'_> {
    /// Borrows the context as a new `Context` with a shorter lifetime.
    ///
    /// A transport that gives its users a context of its own can then hold this by value, as
    /// `struct MyContext<'a>(Context<'a>)`. Holding a `&mut Context` would take two lifetimes.
    #[inline]
    pub fn reborrow(&mut self) -> Context<'_> {
        Context { workers: self.workers, state: self.state, slot: self.slot }
    }

    /// The worker of the [card](Self::device) that this context is on, to post and lend on. The loop
    /// sends what is posted at the end of the turn. Leave polling and waiting to the loop, or it misses
    /// those events.
    ///
    /// # Panics
    ///
    /// If the handler has [carried on](crate::Handler::handle_device_lost) after the loss of its last
    /// card, and has taken no other since.
    #[inline]
    pub fn worker(&mut self) -> &mut Worker {
        &mut self.workers.slots.get_mut(self.slot).unwrap_or_else(|| no_card()).worker
    }

    /// When the loop's present turn began. It costs no reading of the clock.
    #[inline]
    pub fn now(&self) -> Instant {
        self.state.now
    }

    /// Has [`handle_timer`](crate::Handler::handle_timer) called once, at `deadline` or soon after.
    /// Timers that are due together fire in the order of their deadlines, then of their setting. One
    /// that is set while timers fire waits for the next turn, even if its deadline has passed.
    pub fn set_timer(&mut self, deadline: Instant, token: u64) -> Timer {
        self.state.timers.set(deadline, TimerKind::Handler(token))
    }

    /// Has [`handle_timer`](crate::Handler::handle_timer) called no later than `deadline`. However often
    /// this is asked, a token has one such timer, for the earliest deadline since it last fired.
    #[inline]
    pub fn set_timer_by(&mut self, deadline: Instant, token: u64) {
        self.state.timers.set_by(deadline, token);
    }

    /// Makes sure that a timer does not fire, and says whether it was still to.
    pub fn cancel_timer(&mut self, timer: Timer) -> bool {
        self.state.timers.cancel(timer)
    }

    /// Has [`handle_ready`](crate::Handler::handle_ready) called for as long as a non-blocking
    /// descriptor is ready for what is `wanted`. A second call changes its token and what is wanted.
    pub fn watch(&mut self, descriptor: impl AsFd, token: u64, wanted: Ready) -> Result<()> {
        self.state.descriptors.watch(descriptor.as_fd(), token, wanted)
    }

    /// Stops watching a descriptor, as closing its last copy does. Its token may come once more in the
    /// present turn.
    pub fn unwatch(&mut self, descriptor: impl AsFd) -> Result<()> {
        self.state.descriptors.unwatch(descriptor.as_fd())
    }

    /// A waker with which any thread has [`handle_wake`](crate::Handler::handle_wake) called. Give it
    /// to a disk thread, or poll a future with it, such as [`pinwise::Budget::wait_async`].
    pub fn waker(&self, token: u64) -> Waker {
        self.state.inbox.waker(token)
    }

    /// What shuts the whole runtime down.
    pub fn stopper(&self) -> &Stopper {
        &self.state.stopper
    }
}

/// Shared receives.
impl Context<'_> {
    /// Makes a pool of receives (an SRQ, with its buffers) for this handler's [connections](Self::create)
    /// on this card.
    #[doc(alias("ibv_create_srq", "SRQ"))]
    pub fn create_receives(&mut self, config: &ReceiveConfig) -> Result<Receives> {
        let (pools, worker) = self.pools();
        pools.create(worker, config)
    }

    /// A pool's counters.
    pub fn receive_stats(&mut self, receives: &Receives) -> Result<ReceiveStats> {
        let mut all = self.state.pools.iter_mut();
        let slot = all.find_map(|(slot, pools)| pools.has(receives).then_some(*slot));
        let slot = slot.ok_or_else(|| {
            Error::invalid_input("the pool of receives belongs to another worker")
        })?;
        let (pools, worker) = self.pools_on(slot);
        pools.stats(worker, receives)
    }

    /// Tops a connection's unspent [credits](ReceiveConfig::credits) up towards `wanted`, and returns how
    /// many it has now, each with a receive posted. Tell the peer no more than that.
    ///
    /// Every message spends one, and none is ever taken back, though the pool may
    /// [lend](ReceiveConfig::lend_quiet) a quiet connection's receives. Beyond its guaranteed credits a
    /// connection gets what its share, the cap and the budget allow. If it is left with none,
    /// [`handle_credit`](crate::Handler::handle_credit) says when to ask again.
    pub fn grant(&mut self, connection: ConnectionId, wanted: u32) -> Result<u32> {
        let (slot, membership) =
            self.state.connections.membership(connection).ok_or_else(|| {
                let message = "cannot grant credits: the connection is closed, or draws on no pool";
                Error::invalid_input(message)
            })?;
        let now = self.state.now;
        let (pools, worker) = self.pools_on(slot);
        pools.at(membership).grant(worker, now, membership.member, wanted)
    }

    /// Takes a message's buffer for as long as it is needed. It counts against the pool's cap and its
    /// connection's share until it is dropped, on any thread. The message is left empty.
    ///
    /// It fails with [`ErrorKind::OverBudget`](pinwise::ErrorKind::OverBudget) if the connection
    /// has had its share, or the pool would be left too few receives. A message that spent a credit
    /// can always be kept, before a new one is [granted](Self::grant).
    pub fn keep(&mut self, message: &mut Message) -> Result<Kept> {
        let now = self.state.now;
        let (pools, worker) = self.pools_on(self.slot_of(message.connection()));
        pools.at(message.membership()).keep(worker, now, message)
    }

    /// Takes a message's buffer for good, to post or to freeze, if the budget has room for another in
    /// its place. From then on only the budget counts it. The message is left empty.
    pub fn detach(&mut self, message: &mut Message) -> Result<Buffer> {
        let (pools, _) = self.pools_on(self.slot_of(message.connection()));
        pools.at(message.membership()).detach(message)
    }
}

impl fmt::Debug for Context<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let worker = self.workers.slots.get(self.slot).map(|slot| &slot.worker);
        f.debug_tuple("Context").field(&worker).finish()
    }
}
