//! Capped pools of receives that many connections draw on.
//!
//! A pool posts its buffers on SRQs, or on each QP's own receive queue. `pool` posts and reposts
//! them, `members` divides them between connections, `counts` tracks which are still usable, and
//! `refill` replaces those that unfinished messages hold. All of it runs on the worker's thread,
//! with the time as an argument.

mod config;
mod counts;
mod depths;
mod joint;
mod members;
mod message;
mod pool;
mod refill;

use std::{fmt, sync::Arc, time::Instant};

use pinwise::{Connection, ConnectionConfig, ConnectionId, Error, Result, Worker};
use slab::Slab;

pub use self::{
    config::ReceiveConfig,
    joint::JointCap,
    message::{Kept, Message},
};
use self::{message::Returns, pool::ReceivePool};
use crate::inbox::Inbox;

/// A capped pool of receives (usually an SRQ) that one worker's connections draw on, made by
/// [`Context::create_receives`](crate::Context::create_receives).
///
/// It posts its buffers by itself, grows with demand, and shrinks only by not posting a buffer again.
/// It is freed within a second of the end of this handle, its connections and its kept messages.
#[doc(alias("SRQ", "ibv_srq", "ibv_post_srq_recv"))]
#[must_use]
pub struct Receives {
    index: usize,
    /// Tells it from another worker's, and keeps it alive.
    returns: Arc<Returns>,
}

impl fmt::Debug for Receives {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Receives").field(&self.index).finish()
    }
}

/// The counters of a pool of [`Receives`]. Counts are of buffers unless they say otherwise.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReceiveStats {
    /// Connections that draw on it.
    pub connections: usize,
    /// Shared receive queues in use; none where each connection has its own.
    pub shared_queues: usize,
    /// With the device.
    pub posted: u32,
    /// Of those, promised to peers as credits.
    pub credits: u32,
    /// Further credits, whose receives are [lent](ReceiveConfig::lend_quiet) to other connections.
    pub lent: u32,
    /// Of those posted, at most this many were half filled by connections that have closed. None
    /// unless the device [loses them](pinwise::Features::LOSES_SHARED_RECEIVES).
    pub lost: u32,
    /// With the handler, as [`Kept`].
    pub kept: u32,
    /// The most that it has held at once.
    pub peak: u32,
    /// Times that it wanted one more and memory was refused.
    pub refusals: u64,
}

/// A connection's place in a pool.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Membership {
    pool: usize,
    pub(crate) member: usize,
}

/// One worker's pools.
pub(crate) struct Pools {
    table: Slab<ReceivePool>,
    /// The pools and queues that have had messages since the last [`grow`](Self::grow).
    touched: Vec<(usize, usize)>,
    inbox: Arc<Inbox>,
}

impl Pools {
    pub(crate) fn new(inbox: &Arc<Inbox>) -> Self {
        Self { table: Slab::new(), touched: Vec::new(), inbox: inbox.clone() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub(crate) fn has(&mut self, receives: &Receives) -> bool {
        self.find(receives).is_ok()
    }

    pub(crate) fn create(
        &mut self,
        worker: &mut Worker,
        config: &ReceiveConfig,
    ) -> Result<Receives> {
        config.check(worker.device())?;
        let returns = Returns::new(&self.inbox);
        let index = self.table.insert(ReceivePool::new(worker, config.clone(), returns.clone())?);
        Ok(Receives { index, returns })
    }

    fn find(&mut self, receives: &Receives) -> Result<&mut ReceivePool> {
        let pool = self.table.get_mut(receives.index);
        pool.filter(|pool| Arc::ptr_eq(&pool.returns, &receives.returns))
            .ok_or_else(|| Error::invalid_input("the pool of receives belongs to another worker"))
    }

    #[inline]
    pub(crate) fn at(&mut self, membership: Membership) -> &mut ReceivePool {
        &mut self.table[membership.pool]
    }

    pub(crate) fn stats(
        &mut self,
        worker: &mut Worker,
        receives: &Receives,
    ) -> Result<ReceiveStats> {
        let pool = self.find(receives)?;
        pool.collect(worker);
        Ok(pool.stats())
    }

    pub(crate) fn join(
        &mut self,
        worker: &mut Worker,
        receives: &Receives,
        config: &ConnectionConfig,
    ) -> Result<(Connection, Membership)> {
        let (connection, member) = self.find(receives)?.join(worker, config)?;
        Ok((connection, Membership { pool: receives.index, member }))
    }

    pub(crate) fn leave(&mut self, membership: Membership) {
        self.at(membership).leave(membership.member);
    }

    /// Accounts for a message that the handler has yet to see. It fails if that had no credit.
    pub(crate) fn arrive(&mut self, message: &Message) -> Result<()> {
        let membership = message.membership();
        let pool = &mut self.table[membership.pool];
        if let Some(queue) = pool.arrive(message) {
            self.touched.push((membership.pool, queue));
        }
        pool.spend(message)
    }

    /// Fits the queues to the bursts that have just arrived.
    pub(crate) fn grow(&mut self, worker: &mut Worker, now: Instant) {
        for (index, queue) in self.touched.drain(..) {
            self.table[index].grow(worker, now, queue);
        }
    }

    /// Replaces the receives that unfinished messages hold. Returns when the next turn is due.
    pub(crate) fn refill_dry_queues(
        &mut self,
        worker: &mut Worker,
        now: Instant,
    ) -> Option<Instant> {
        self.table.iter_mut().filter_map(|(_, pool)| pool.refill_dry_queues(worker, now)).min()
    }

    /// Takes back the kept messages that have been dropped.
    pub(crate) fn collect(&mut self, worker: &mut Worker) {
        for (_, pool) in &mut self.table {
            pool.collect(worker);
        }
    }

    pub(crate) fn may_have_credit(&self) -> bool {
        self.table.iter().any(|(_, pool)| pool.may_have_credit())
    }

    /// The connections that were left with no credit and could have one now.
    pub(crate) fn take_credited(&mut self) -> Vec<ConnectionId> {
        let mut credited = Vec::new();
        for (_, pool) in &mut self.table {
            pool.take_credited(&mut credited);
        }
        credited
    }

    /// Does what is due once a second, and returns connections that must be closed.
    pub(crate) fn upkeep(
        &mut self,
        worker: &mut Worker,
        now: Instant,
    ) -> Vec<(ConnectionId, Error)> {
        // The handle and every kept message share `returns`, so a count of 1 means that all are gone.
        self.table
            .retain(|_, pool| Arc::strong_count(&pool.returns) > 1 || !pool.members.is_empty());
        self.table.iter_mut().flat_map(|(_, pool)| pool.upkeep(worker, now)).collect()
    }
}
