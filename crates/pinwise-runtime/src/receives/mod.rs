//! Capped pools of receives that many connections draw on.

mod config;
mod members;
mod message;
mod relief;
mod stock;
mod tally;

use std::{fmt, sync::Arc, time::Instant};

use pinwise::{Connection, ConnectionConfig, ConnectionId, Error, Result, Worker};
use slab::Slab;

pub use self::{
    config::ReceiveConfig,
    message::{Kept, Message},
};
use self::{message::Returns, stock::Stock};
use crate::inbox::Inbox;

/// A capped pool of receives that one worker's connections draw on, made by
/// [`Context::create_receives`](crate::Context::create_receives).
///
/// It posts its buffers by itself, grows with demand, and shrinks only by not posting a buffer again.
/// It is freed within a second of the end of this handle, its connections and its kept messages.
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

/// How a pool of [`Receives`] stands. Counts are of buffers unless they say otherwise.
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
pub(crate) struct Seat {
    pool: usize,
    pub(crate) member: usize,
}

/// One worker's pools.
pub(crate) struct Pools {
    stocks: Slab<Stock>,
    /// The pools and queues that have had messages since the last [`grow`](Self::grow).
    touched: Vec<(usize, usize)>,
    inbox: Arc<Inbox>,
}

impl Pools {
    pub(crate) fn new(inbox: &Arc<Inbox>) -> Self {
        Self { stocks: Slab::new(), touched: Vec::new(), inbox: inbox.clone() }
    }

    pub(crate) fn create(
        &mut self,
        worker: &mut Worker,
        config: &ReceiveConfig,
    ) -> Result<Receives> {
        config.check(worker.device())?;
        let returns = Returns::new(&self.inbox);
        let index = self.stocks.insert(Stock::new(worker, config.clone(), returns.clone())?);
        Ok(Receives { index, returns })
    }

    fn find(&mut self, receives: &Receives) -> Result<&mut Stock> {
        let stock = self.stocks.get_mut(receives.index);
        stock
            .filter(|stock| Arc::ptr_eq(&stock.returns, &receives.returns))
            .ok_or_else(|| Error::invalid_input("the pool of receives belongs to another worker"))
    }

    #[inline]
    pub(crate) fn at(&mut self, seat: Seat) -> &mut Stock {
        &mut self.stocks[seat.pool]
    }

    pub(crate) fn stats(
        &mut self,
        worker: &mut Worker,
        receives: &Receives,
    ) -> Result<ReceiveStats> {
        let stock = self.find(receives)?;
        stock.collect(worker);
        Ok(stock.stats())
    }

    pub(crate) fn join(
        &mut self,
        worker: &mut Worker,
        receives: &Receives,
        config: &ConnectionConfig,
    ) -> Result<(Connection, Seat)> {
        let (connection, member) = self.find(receives)?.join(worker, config)?;
        Ok((connection, Seat { pool: receives.index, member }))
    }

    pub(crate) fn leave(&mut self, seat: Seat) {
        self.at(seat).leave(seat.member);
    }

    /// Accounts for a message that the handler has yet to see. It fails if that had no credit.
    pub(crate) fn arrive(&mut self, message: &Message) -> Result<()> {
        let seat = message.seat();
        let stock = &mut self.stocks[seat.pool];
        self.touched.extend(stock.arrive(message).map(|queue| (seat.pool, queue)));
        stock.spend(message)
    }

    /// Fits the queues to the bursts that have just arrived.
    pub(crate) fn grow(&mut self, worker: &mut Worker, now: Instant) {
        for (pool, queue) in self.touched.drain(..) {
            self.stocks[pool].grow(worker, now, queue);
        }
    }

    /// Replaces the receives that unfinished messages hold. Returns when the next turn is due.
    pub(crate) fn relieve(&mut self, worker: &mut Worker, now: Instant) -> Option<Instant> {
        self.stocks.iter_mut().filter_map(|(_, stock)| stock.relieve(worker, now)).min()
    }

    /// Takes back the kept messages that have been dropped.
    pub(crate) fn collect(&mut self, worker: &mut Worker) {
        self.stocks.iter_mut().for_each(|(_, stock)| stock.collect(worker));
    }

    pub(crate) fn may_have_credit(&self) -> bool {
        self.stocks.iter().any(|(_, stock)| stock.may_have_credit())
    }

    /// The connections that were left with no credit and could have one now.
    pub(crate) fn take_credited(&mut self) -> Vec<ConnectionId> {
        let mut credited = Vec::new();
        self.stocks.iter_mut().for_each(|(_, stock)| stock.take_credited(&mut credited));
        credited
    }

    /// Does what is due once a second, and returns connections that must be closed.
    pub(crate) fn upkeep(
        &mut self,
        worker: &mut Worker,
        now: Instant,
    ) -> Vec<(ConnectionId, Error)> {
        self.stocks
            .retain(|_, stock| Arc::strong_count(&stock.returns) > 1 || !stock.members.is_empty());
        self.stocks.iter_mut().flat_map(|(_, stock)| stock.upkeep(worker, now)).collect()
    }
}
