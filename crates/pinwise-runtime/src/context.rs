//! What a handler can do.
//!
//! `Context` borrows the worker and the loop's `State` for one call of the handler. Its methods for
//! timers, descriptors and receives are here, and those for connections are in `connections`.

use std::{fmt, os::fd::AsFd, sync::Arc, task::Waker, time::Instant};

use pinwise::{Buffer, ConnectionId, Error, Result, Worker};

use crate::{
    Kept, Message, Ready, ReceiveConfig, ReceiveStats, Receives, RuntimeConfig, Stopper, Timer,
    connections::Connections,
    descriptors::Descriptors,
    inbox::Inbox,
    receives::Pools,
    timers::{TimerKind, Timers},
};

/// All that a loop keeps beside its worker and its handler.
pub(crate) struct State {
    pub(crate) now: Instant,
    pub(crate) connections: Connections,
    pub(crate) pools: Pools,
    pub(crate) timers: Timers,
    pub(crate) descriptors: Descriptors,
    pub(crate) inbox: Arc<Inbox>,
    pub(crate) config: RuntimeConfig,
    pub(crate) stopper: Stopper,
}

impl State {
    pub(crate) fn new(config: RuntimeConfig, stopper: Stopper) -> Result<Self> {
        let inbox = Inbox::new()?;
        Ok(Self {
            now: Instant::now(),
            connections: Connections::default(),
            pools: Pools::new(&inbox),
            timers: Timers::default(),
            descriptors: Descriptors::default(),
            inbox,
            config,
            stopper,
        })
    }
}

/// A [`Handler`](crate::Handler)'s access to its worker and its loop.
///
/// A `token` is any number of the handler's choosing, which comes back with the input that it names.
pub struct Context<'a> {
    pub(crate) worker: &'a mut Worker,
    pub(crate) state: &'a mut State,
}

/// The loop.
impl Context<'_> {
    /// Borrows the context as a new `Context` with a shorter lifetime.
    ///
    /// A transport that gives its users a context of its own can then hold this by value, as
    /// `struct MyContext<'a>(Context<'a>)`. Holding a `&mut Context` would take two lifetimes.
    #[inline]
    pub fn reborrow(&mut self) -> Context<'_> {
        Context { worker: self.worker, state: self.state }
    }

    /// The worker, to post and lend on. The loop sends what is posted at the end of the turn. Leave
    /// polling and waiting to the loop, or it misses those events.
    #[inline]
    pub fn worker(&mut self) -> &mut Worker {
        self.worker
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
    /// Makes a pool of receives (an SRQ, with its buffers) for this worker's [connections](Self::create).
    #[doc(alias("ibv_create_srq", "SRQ"))]
    pub fn create_receives(&mut self, config: &ReceiveConfig) -> Result<Receives> {
        self.state.pools.create(self.worker, config)
    }

    /// A pool's counters.
    pub fn receive_stats(&mut self, receives: &Receives) -> Result<ReceiveStats> {
        self.state.pools.stats(self.worker, receives)
    }

    /// Tops a connection's unspent [credits](ReceiveConfig::credits) up towards `wanted`, and returns how
    /// many it has now, each with a receive posted. Tell the peer no more than that.
    ///
    /// Every message spends one, and none is ever taken back. Beyond its guaranteed credits a
    /// connection gets what its share, the cap and the budget allow. If it is left with none,
    /// [`handle_credit`](crate::Handler::handle_credit) says when to ask again.
    pub fn grant(&mut self, connection: ConnectionId, wanted: u32) -> Result<u32> {
        let membership = self.state.connections.membership(connection).ok_or_else(|| {
            let message = "cannot grant credits: the connection is closed, or draws on no pool";
            Error::invalid_input(message)
        })?;
        self.state.pools.at(membership).grant(
            self.worker,
            self.state.now,
            membership.member,
            wanted,
        )
    }

    /// Takes a message's buffer for as long as it is needed. It counts against the pool's cap and its
    /// connection's share until it is dropped, on any thread. The message is left empty.
    ///
    /// It fails with [`ErrorKind::OverBudget`](pinwise::ErrorKind::OverBudget) if the connection
    /// has had its share, or the pool would be left too few receives. A message that spent a credit
    /// can always be kept, before a new one is [granted](Self::grant).
    pub fn keep(&mut self, message: &mut Message) -> Result<Kept> {
        self.state.pools.at(message.membership()).keep(self.worker, self.state.now, message)
    }

    /// Takes a message's buffer for good, to post or to freeze, if the budget has room for another in
    /// its place. From then on only the budget counts it. The message is left empty.
    pub fn detach(&mut self, message: &mut Message) -> Result<Buffer> {
        self.state.pools.at(message.membership()).detach(message)
    }
}

impl fmt::Debug for Context<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.worker).finish()
    }
}
