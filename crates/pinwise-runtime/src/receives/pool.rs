//! One pool's buffers and the queues that they are posted on.
//!
//! A queue aims to have `owed + target` receives available. `owed` is what its connections' credits
//! need, and `target` is the rest: at least the pool's floor, and in an oversubscribed pool twice the
//! recent bursts. Buffers for `owed + floor` never go back to the budget, so a pool needs no new memory
//! to make progress.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use pinwise::{Buffer, ConnectionId, Error, ErrorKind, Features, Result, SharedReceives, Worker};
use slab::Slab;

use super::{
    Message, ReceiveConfig, ReceiveStats, counts::ReceiveCounts, depths::Depths, members::Member,
    message::Returns, refill::Refill,
};

/// After memory is refused, the pool does not ask for any that it can do without for this long.
const PAUSE: Duration = Duration::from_millis(50);

pub(super) enum QueueKind {
    Shared(SharedReceives),
    Own(ConnectionId),
}

pub(super) struct Queue {
    pub(super) kind: QueueKind,
    pub(super) depth: u32,
    pub(super) counts: ReceiveCounts,
    /// Buffers of messages that the handler has yet to finish with.
    pub(super) with_handler: u32,
    /// Its connections' unspent credits.
    pub(super) credits: u32,
    /// Those credits, and the guaranteed ones that are not granted.
    pub(super) owed: u32,
    pub(super) connections: u32,
    pub(super) target: u32,
    /// Messages in the present turn.
    burst: u32,
    /// The most in one turn since the last upkeep.
    largest_burst: u32,
    /// The next buffer is posted whatever the count says: the message that settled a doubt may have
    /// begun before the close, and only a newer receive proves that the queue is not dry.
    probe: bool,
    pub(super) refill: Refill,
}

pub(crate) struct ReceivePool {
    pub(super) config: ReceiveConfig,
    pub(super) shared: bool,
    /// A connection that closes may take a receive with it.
    pub(super) lossy: bool,
    /// Quiet connections' receives may be lent to others.
    pub(super) lends: bool,
    /// When it last looked for such connections.
    pub(super) lent_at: Option<Instant>,
    pub(super) depths: Depths,
    /// The receives that each queue keeps posted beyond its credits.
    pub(super) floor: u32,
    pub(super) queues: Slab<Queue>,
    pub(super) members: Slab<Member>,
    /// Buffers that are posted, with the handler, or kept. Invariant: at most the cap.
    pub(super) held: u32,
    pub(super) kept: u32,
    /// The sum of the members' claims.
    pub(super) claimed: u32,
    /// Members that were left with no credit, longest first.
    pub(super) starved: Vec<usize>,
    /// A buffer was posted or freed since those members were last checked.
    pub(super) changed: bool,
    /// A connection was refused at the cap.
    pub(super) full: bool,
    paused_until: Option<Instant>,
    pub(super) returns: Arc<Returns>,
    pub(super) returned: Vec<(usize, Buffer)>,
    peak: u32,
    refusals: u64,
}

impl ReceivePool {
    pub(super) fn new(
        worker: &mut Worker,
        config: ReceiveConfig,
        returns: Arc<Returns>,
    ) -> Result<Self> {
        let shared = config.shares_queue(worker.device());
        let limits = worker.device().capabilities();
        let (depths, floor) = if shared {
            let limit = limits.max_shared_receives.min(limits.max_completion_entries);
            let most = config.cap.min(limit);
            let share = config.share.max(config.reserve);
            let growing = config.credits.map(|credits| Depths::growing(most, credits, share));
            (growing.unwrap_or(Depths::fixed(most)), config.reserve)
        } else {
            (Depths::fixed(config.share.saturating_add(1).min(config.cap)), 1)
        };
        let lends = config.lends && shared && worker.device().supports(Features::RNR_RETRY);
        let mut pool = Self {
            lends,
            lent_at: None,
            config,
            shared,
            lossy: shared && worker.device().supports(Features::LOSES_SHARED_RECEIVES),
            depths,
            floor,
            queues: Slab::new(),
            members: Slab::new(),
            held: 0,
            kept: 0,
            claimed: 0,
            starved: Vec::new(),
            changed: false,
            full: false,
            paused_until: None,
            returns,
            returned: Vec::new(),
            peak: 0,
            refusals: 0,
        };
        if shared {
            pool.open_shared(worker)?;
        }
        Ok(pool)
    }

    pub(super) fn open(&mut self, kind: QueueKind, depth: u32) -> usize {
        self.queues.insert(Queue {
            kind,
            depth,
            counts: ReceiveCounts::default(),
            with_handler: 0,
            credits: 0,
            owed: 0,
            connections: 0,
            target: self.floor,
            burst: 0,
            largest_burst: 0,
            probe: false,
            refill: Refill::default(),
        })
    }

    fn open_shared(&mut self, worker: &mut Worker) -> Result<usize> {
        let sound = self.queues.iter().filter(|&(index, _)| !self.is_depleted(index));
        let depth = self.depths.after(sound.map(|(_, queue)| queue.depth).max());
        let queue = worker.create_shared_receives(&self.config.domain, depth, 1)?;
        if self.config.credits.is_none() {
            // A card tells only of what happens after the first question.
            worker.shared_receives_ran_dry(&queue)?;
        }
        let index = self.open(QueueKind::Shared(queue), depth);
        self.fill(worker, index, self.floor).inspect_err(|_| self.discard(index))?;
        Ok(index)
    }

    /// Lets go of a queue that has no connections. The worker frees what is posted there.
    pub(super) fn discard(&mut self, index: usize) {
        let outstanding = self.queues.remove(index).counts.outstanding();
        self.let_go(outstanding);
    }

    fn let_go(&mut self, buffers: u32) {
        self.held -= buffers;
        self.changed = true;
        if let Some(joint) = &self.config.joint_cap {
            joint.remove(buffers);
        }
    }

    /// Whether the cap that it has in common with other pools leaves it another buffer.
    fn has_joint_room(&self) -> bool {
        let Some(joint) = &self.config.joint_cap else { return true };
        let guaranteed = self.members.len() as u32 * self.config.credits.unwrap_or(0);
        let floors = self.floor * self.queues.len() as u32;
        let own = self.config.share.saturating_mul(2).min(joint.buffers / 8);
        self.held < guaranteed + floors + own || joint.held() < joint.buffers
    }

    /// Whether an SRQ has lost a quarter of its receives. It then takes no new connections, and is
    /// destroyed with its last one.
    pub(super) fn is_depleted(&self, index: usize) -> bool {
        let queue = &self.queues[index];
        queue.counts.lost() >= queue.depth.div_ceil(4)
    }

    /// The shared queue for a new connection.
    pub(super) fn choose_shared(&mut self, worker: &mut Worker) -> Result<usize> {
        let choices = self.queues.iter().map(|(index, queue)| {
            let is_full = queue.connections >= self.depths.seats(queue.depth);
            (is_full || self.is_depleted(index), queue.counts.lost(), index)
        });
        match choices.min() {
            Some((false, _, index)) => Ok(index),
            Some((true, _, index)) => self.open_shared(worker).or(Ok(index)),
            None => self.open_shared(worker),
        }
    }

    fn post(&mut self, worker: &mut Worker, index: usize, buffer: Buffer) -> Result<()> {
        let Queue { kind, counts, .. } = &mut self.queues[index];
        match kind {
            QueueKind::Shared(queue) => worker.receive_shared(queue, buffer, counts.next_number()),
            QueueKind::Own(connection) => worker.receive(*connection, buffer, counts.next_number()),
        }?;
        counts.post();
        self.changed = true;
        Ok(())
    }

    pub(super) fn take(&mut self) -> Result<Buffer> {
        self.config.pool.take(self.config.size).inspect_err(|_| self.refusals += 1)
    }

    fn has_room(&self, index: usize) -> bool {
        let queue = &self.queues[index];
        self.held < self.config.cap && queue.counts.outstanding() + queue.with_handler < queue.depth
    }

    /// Posts new buffers until `goal` receives are available.
    pub(super) fn fill(&mut self, worker: &mut Worker, index: usize, goal: u32) -> Result<()> {
        while self.queues[index].counts.available() < goal {
            if !self.has_room(index) {
                let cap = self.config.cap;
                let held = self.held;
                let count = self.members.len();
                let message = format!(
                    "the pool of receives is capped at {cap}, and holds {held} for {count} connections"
                );
                return Err(Error::new(ErrorKind::OverBudget, message)
                    .with_help("raise `ReceiveConfig::cap`"));
            }
            let buffer = self.take()?;
            self.post(worker, index, buffer)?;
            self.held += 1;
            if let Some(joint) = &self.config.joint_cap {
                joint.add(1);
            }
            self.peak = self.peak.max(self.held);
        }
        Ok(())
    }

    /// As [`fill`](Self::fill), for receives that the pool can do without.
    pub(super) fn try_fill(&mut self, worker: &mut Worker, now: Instant, index: usize, goal: u32) {
        while let available = self.queues[index].counts.available()
            && available < goal
            && self.has_room(index)
            && self.has_joint_room()
            && self.paused_until.is_none_or(|until| now >= until)
        {
            let refusals = self.refusals;
            if self.fill(worker, index, available + 1).is_err() {
                if self.refusals > refusals {
                    self.paused_until = Some(now + PAUSE);
                    // Whoever else is short of memory gets some of what is posted now.
                    let queue = &mut self.queues[index];
                    queue.target =
                        ((available + queue.with_handler).min(queue.target) / 2).max(self.floor);
                }
                return;
            }
        }
    }

    /// Counts a receive as used. Returns its queue if it is the first there in this turn.
    pub(super) fn arrive(&mut self, message: &Message) -> Option<usize> {
        let index = self.members[message.membership().member].queue?;
        let queue = &mut self.queues[index];
        queue.probe |= queue.counts.complete(message.completion().tag());
        queue.with_handler += 1;
        queue.burst += u32::from(message.succeeded());
        (message.succeeded() && queue.burst == 1).then_some(index)
    }

    pub(super) fn grow(&mut self, worker: &mut Worker, now: Instant, index: usize) {
        let cap = self.config.cap;
        let queue = &mut self.queues[index];
        let burst = std::mem::take(&mut queue.burst);
        queue.largest_burst = queue.largest_burst.max(burst);
        queue.refill = Refill::after_message(now);
        if self.config.credits.is_none() && self.paused_until.is_none_or(|until| now >= until) {
            // The rest of the cap is for kept messages, and for queues to come: what is posted on one
            // queue can never be moved to another.
            let most = if self.shared {
                queue.depth - queue.depth / 4
            } else {
                self.config.share.min(queue.target + (cap / 2).saturating_sub(self.held) / 2)
            };
            queue.target = queue.target.max(most.min(2 * burst));
        }
        let goal = (queue.owed + queue.target).saturating_sub(queue.with_handler);
        self.try_fill(worker, now, index, goal);
    }

    /// Posts a buffer that the pool holds again if its queue wants it, and else frees it.
    pub(super) fn offer(&mut self, worker: &mut Worker, index: Option<usize>, mut buffer: Buffer) {
        let wanting = index.filter(|&index| {
            let queue = &mut self.queues[index];
            std::mem::take(&mut queue.probe) || queue.counts.available() < queue.owed + queue.target
        });
        let posted = wanting.is_some_and(|index| {
            // A receive may stay posted for long, and must not keep an emptying arena mapped.
            self.config.pool.relocate(&mut buffer);
            self.post(worker, index, buffer).is_ok()
        });
        if !posted {
            self.let_go(1);
        }
    }

    /// Takes a message back from the handler.
    pub(crate) fn recycle(&mut self, worker: &mut Worker, message: Message) {
        let index = self.members[message.membership().member].queue;
        if let (Some(index), Some(buffer)) = (index, message.buffer) {
            self.queues[index].with_handler -= 1;
            self.offer(worker, Some(index), buffer);
        }
    }

    /// Lets each queue's target decay, and frees unused queues. It returns the connections of any SRQ
    /// that has lost so many receives that it must be replaced.
    pub(super) fn upkeep(
        &mut self,
        worker: &mut Worker,
        now: Instant,
    ) -> Vec<(ConnectionId, Error)> {
        let full = std::mem::take(&mut self.full);
        let mut evicted = Vec::new();
        for index in 0..self.queues.capacity() {
            let Some(queue) = self.queues.get_mut(index) else { continue };
            let recent = 2 * std::mem::take(&mut queue.largest_burst);
            queue.target = queue.target.min(recent.max(queue.target / 2)).max(self.floor);
            if queue.connections == 0 {
                // Destroying a queue is the one way to get idle receives back.
                if queue.counts.outstanding() > self.floor || queue.counts.doubtful() > 0 {
                    self.discard(index);
                }
                continue;
            }
            // Peers that can wait need only one sure receive, whose completion settles every doubt.
            let in_doubt = self.config.credits.is_none() && queue.counts.doubtful() > 0;
            let goal = if in_doubt { 1 } else { queue.owed + self.floor };
            self.try_fill(worker, now, index, goal);

            let Queue { counts, depth, .. } = &self.queues[index];
            let waste = counts.lost() + counts.doubtful();
            let dry = counts.available() == 0;
            let stuck = dry && !self.has_room(index) && waste >= depth / 4;
            if self.shared && (stuck || full && (self.is_depleted(index) || waste >= depth / 2)) {
                let message = format!(
                    "the shared receive queue must be replaced: connections that closed may have taken {waste} of its {depth} receives with them"
                );
                let error = Error::new(ErrorKind::Disconnected, message);
                let on_it = self.members.iter().filter(|(_, member)| member.queue == Some(index));
                evicted.extend(on_it.map(|(_, member)| (member.connection, error.clone())));
            }
        }
        // A loop that never sleeps has no other occasion for this.
        self.refill_dry_queues(worker, now);
        evicted
    }

    pub(super) fn stats(&self) -> ReceiveStats {
        let sum = |count: fn(&Queue) -> u32| {
            self.queues.iter().map(|(_, queue)| count(queue)).sum::<u32>()
        };
        ReceiveStats {
            connections: sum(|queue| queue.connections) as usize,
            shared_queues: if self.shared { self.queues.len() } else { 0 },
            posted: sum(|queue| queue.counts.outstanding()),
            credits: sum(|queue| queue.credits),
            lent: self.members.iter().map(|(_, member)| member.lent).sum(),
            lost: sum(|queue| queue.counts.lost()),
            kept: self.kept,
            peak: self.peak,
            refusals: self.refusals,
        }
    }
}

impl Drop for ReceivePool {
    fn drop(&mut self) {
        self.let_go(self.held);
    }
}
