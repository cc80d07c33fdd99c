//! Replacing the receives of messages that have begun and not ended.
//!
//! A message takes its receive when it begins, and a pool learns of that from the next completion. If
//! unfinished messages take every receive of a shared queue, no completion comes. So a queue that has
//! gone quiet is asked whether it ran dry, and gets more receives until a message comes through.
//!
//! Credits need none of this, as each has a receive behind it, and nor does a connection's own queue.

use std::time::{Duration, Instant};

use pinwise::Worker;

use super::pool::{QueueKind, ReceivePool};

/// A queue is asked only after this long without a message. A busy one runs dry in the normal course,
/// and on a card each such answer costs a system call.
const QUIET: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Refill {
    last_message: Option<Instant>,
    /// The receives that were added since then. Each step doubles them.
    added: u32,
    /// The queue ran dry, and nothing could be added yet.
    owed: bool,
}

impl Refill {
    pub(super) fn after_message(now: Instant) -> Self {
        Self { last_message: Some(now), ..Self::default() }
    }
}

impl ReceivePool {
    /// Adds receives to the quiet queues that have run dry. Returns when the worker must next have a
    /// turn: now if it added any, or else when a queue will have been quiet for long enough.
    pub(super) fn refill_dry_queues(
        &mut self,
        worker: &mut Worker,
        now: Instant,
    ) -> Option<Instant> {
        if !self.shared || self.config.credits.is_some() {
            return None;
        }
        (0..self.queues.capacity()).filter_map(|index| self.refill_queue(worker, now, index)).min()
    }

    fn refill_queue(&mut self, worker: &mut Worker, now: Instant, index: usize) -> Option<Instant> {
        let queue = self.queues.get_mut(index)?;
        let QueueKind::Shared(shared) = &queue.kind else { return None };
        let available = queue.counts.available();
        // A connection is in the middle of one message at most.
        if queue.connections <= available {
            return None;
        }
        let refill = &mut queue.refill;
        if let Some(quiet) = refill.last_message.map(|at| at + QUIET).filter(|&at| at > now) {
            return Some(quiet);
        }
        refill.owed |= worker.shared_receives_ran_dry(shared).unwrap_or(false);
        if !refill.owed {
            return None;
        }
        let goal = queue.connections.min(available + refill.added.max(1));
        self.try_fill(worker, now, index, goal);

        let queue = &mut self.queues[index];
        let added = queue.counts.available() - available;
        queue.refill.added += added;
        queue.refill.owed = added == 0;
        (added > 0).then_some(now)
    }
}
