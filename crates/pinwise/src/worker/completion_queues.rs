//! Spreads connections over as many completion queues as they need.
//!
//! Every request that can be outstanding has an entry set aside for it, so no queue can overflow.

use pinwise_verbs::{Cq, CqId, Engine};

use super::handles::SharedId;
use crate::{Error, ErrorKind, Result};

/// Each new queue is as large as all before it together, from this size up to the next, so that
/// there are few to poll and at most half of their entries go unused. Both are one less than a power
/// of two, as devices add an entry and round up.
const SMALLEST: u32 = 255;
const LARGEST_UNASKED: u32 = 65_535;

/// Entries that a send or receive queue has set aside.
#[derive(Clone, Copy, Debug)]
pub(super) struct Seat {
    pub(super) cq: CqId,
    entries: u32,
    shared: Option<SharedId>,
}

struct Queue {
    cq: Cq,
    taken: u32,
    seats: u32,
    /// The shared receive queues that complete here, each counted once in `taken`, and how many
    /// seats are theirs.
    shared: Vec<(SharedId, u32)>,
}

impl Queue {
    fn cost(&self, entries: u32, shared: Option<SharedId>) -> u32 {
        if self.shared.iter().any(|&(id, _)| Some(id) == shared) { 0 } else { entries }
    }
}

pub(super) struct CompletionQueues {
    queues: Vec<Queue>,
    vector: u32,
    limit: u32,
}

impl CompletionQueues {
    pub(super) fn new(vector: u32, limit: u32) -> Self {
        Self { queues: Vec::new(), vector, limit }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.queues.len()
    }

    #[inline]
    pub(super) fn id(&self, index: usize) -> CqId {
        self.queues[index].cq.id
    }

    /// The most completions that `cq` can be holding.
    pub(super) fn taken(&self, cq: CqId) -> u32 {
        self.queues.iter().find(|queue| queue.cq.id == cq).map_or(0, |queue| queue.taken)
    }

    /// Sets `entries` aside. If that takes a new queue, it also has room for `soon` more.
    pub(super) fn reserve(
        &mut self,
        engine: &mut dyn Engine,
        entries: u32,
        soon: u32,
        shared: Option<SharedId>,
    ) -> Result<Seat> {
        let fits = |queue: &&Queue| queue.cost(entries, shared) <= queue.cq.entries - queue.taken;
        let found = self.queues.iter().enumerate().filter(|(_, queue)| fits(queue));
        let index = match found.min_by_key(|(_, queue)| queue.cost(entries, shared)) {
            Some((index, _)) => index,
            None => self.grow(engine, entries, soon)?,
        };
        let queue = &mut self.queues[index];
        queue.taken += queue.cost(entries, shared);
        queue.seats += 1;
        if let Some(id) = shared {
            match queue.shared.iter_mut().find(|(known, _)| *known == id) {
                Some((_, seats)) => *seats += 1,
                None => queue.shared.push((id, 1)),
            }
        }
        Ok(Seat { cq: queue.cq.id, entries, shared })
    }

    fn grow(&mut self, engine: &mut dyn Engine, entries: u32, soon: u32) -> Result<usize> {
        if entries > self.limit {
            let message = format!(
                "a queue of {entries} requests needs as many completion entries, and the device \
                 allows {} in one completion queue",
                self.limit
            );
            return Err(Error::new(ErrorKind::DeviceLimit, message).with_help("lower the depth"));
        }
        let so_far =
            self.queues.iter().fold(0, |sum: u32, queue| sum.saturating_add(queue.cq.entries));
        let wanted = so_far.clamp(SMALLEST, LARGEST_UNASKED).max(entries.saturating_add(soon));
        let size = (u32::MAX >> wanted.leading_zeros()).min(self.limit);
        let cq = engine.create_cq(size, self.vector)?;
        self.queues.push(Queue { cq, taken: 0, seats: 0, shared: Vec::new() });
        Ok(self.queues.len() - 1)
    }

    /// Gives a seat up, once its queue pair is gone. A queue that nothing uses goes too, unless it is
    /// the only one.
    pub(super) fn release(&mut self, engine: &mut dyn Engine, seat: Seat) {
        let Some(index) = self.queues.iter().position(|queue| queue.cq.id == seat.cq) else {
            return;
        };
        let queue = &mut self.queues[index];
        queue.seats -= 1;
        queue.shared.retain_mut(|(id, seats)| {
            *seats -= u32::from(Some(*id) == seat.shared);
            *seats > 0
        });
        queue.taken -= queue.cost(seat.entries, seat.shared);
        if queue.seats == 0 && self.queues.len() > 1 && engine.destroy_cq(seat.cq).is_ok() {
            self.queues.remove(index);
        }
    }
}
