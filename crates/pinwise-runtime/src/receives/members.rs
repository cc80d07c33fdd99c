//! What each connection may have of a pool: its credits and its kept messages.
//!
//! Credits are granted here. Each has a receive posted before it is granted, and none is taken
//! back, though a quiet connection's receives may be lent to others. Every change to a member goes through `update`, which keeps the sums of its queue and its
//! pool true.

use std::{
    mem,
    sync::LazyLock,
    time::{Duration, Instant},
};

use pinwise::{
    Buffer, Connection, ConnectionConfig, ConnectionId, Error, ErrorKind, Result, Worker,
};

use super::{
    Kept, Message,
    pool::{QueueKind, ReceivePool},
};

/// No limit on retries, 0.32 ms apart: long enough for a worker to wake and post.
const RNR_RETRIES: u8 = 7;
const RNR_TIMER: u8 = 10;

/// A connection that has asked for no credit for this long is quiet.
const QUIET: Duration = Duration::from_millis(100);

/// One connection's part of a pool. It outlives the connection while it has kept messages.
pub(super) struct Member {
    pub(super) connection: ConnectionId,
    /// None once the connection has closed.
    pub(super) queue: Option<usize>,
    /// Buffers that are its own for its whole life, as credits or kept messages.
    guaranteed: u32,
    /// Granted and not spent, each with a receive.
    credits: u32,
    /// Granted and not spent, with no receive set aside.
    pub(super) lent: u32,
    /// When it last asked for credits.
    asked_at: Option<Instant>,
    /// Messages that have spent a credit, which the handler has yet to see and so counts as unspent.
    unseen: u32,
    kept: u32,
    /// It was left with no credit, and is in the pool's list of those.
    starved: bool,
}

impl Member {
    fn unspent(&self) -> u32 {
        self.credits + self.lent
    }

    /// The receives that its queue must have for it.
    fn owed(&self) -> u32 {
        self.guaranteed.saturating_sub(self.kept).max(self.credits)
    }

    /// The buffers that no other can have.
    fn claim(&self) -> u32 {
        self.owed() + self.kept
    }
}

impl ReceivePool {
    /// Applies a change to one member, and keeps the sums true.
    fn update(&mut self, index: usize, change: impl FnOnce(&mut Member)) {
        let member = &mut self.members[index];
        let claim = member.claim();
        let owed = member.owed();
        let credits = member.credits;
        let kept = member.kept;
        change(member);
        self.claimed = self.claimed - claim + member.claim();
        self.kept = self.kept - kept + member.kept;
        if let Some(queue) = member.queue.map(|queue| &mut self.queues[queue]) {
            queue.owed = queue.owed - owed + member.owed();
            queue.credits = queue.credits - credits + member.credits;
        }
    }

    /// The most that a member may claim: `(3/4 × cap − others' claims) / 2`, within its share. With a
    /// cap of 1024 and 168 claimed by others, that is 300. The last quarter of the cap is for newcomers.
    fn allowance(&self, index: usize) -> u32 {
        let member = &self.members[index];
        let cap = self.config.cap;
        let others = self.claimed - member.claim() + self.floor * self.queues.len() as u32;
        let mut free = (cap - cap / 4).saturating_sub(others);
        // The same holds of an SRQ that is smaller than the cap.
        if let Some(queue) = member.queue.map(|queue| &self.queues[queue])
            && queue.depth < self.depths.most
        {
            let others = queue.owed - member.owed() + self.floor;
            free = free.min((queue.depth - queue.depth / 4).saturating_sub(others));
        }
        (free / 2).min(self.config.share).max(member.guaranteed)
    }

    /// Creates a QP on this pool, and posts the receives that it is guaranteed.
    pub(super) fn join(
        &mut self,
        worker: &mut Worker,
        config: &ConnectionConfig,
    ) -> Result<(Connection, usize)> {
        let mut config = config.clone().domain(&self.config.domain);
        if self.config.credits.is_none() || self.lends {
            config = config.rnr_retries(RNR_RETRIES).rnr_timer(RNR_TIMER);
        }
        let shared = self.shared.then(|| self.choose_shared(worker)).transpose()?;
        let connection = worker.create(&match shared.map(|index| &self.queues[index].kind) {
            Some(QueueKind::Shared(queue)) => config.shared_receives(queue),
            _ => config.receive_depth(self.depths.most),
        })?;
        let index =
            shared.unwrap_or_else(|| self.open(QueueKind::Own(connection.id()), self.depths.most));

        let guaranteed = self.config.credits.unwrap_or(0);
        let queue = &self.queues[index];
        // Receives that are in doubt will do for the floor, though not for a credit.
        let goal = queue.owed + guaranteed + self.floor.saturating_sub(queue.counts.doubtful());
        let needs_more = guaranteed > 0 || !self.shared;
        if needs_more && let Err(error) = self.fill(worker, index, goal) {
            self.full |= self.held >= self.config.cap;
            if !self.shared {
                self.discard(index);
            }
            return Err(error.context("cannot take another connection"));
        }
        self.queues[index].connections += 1;
        let member = self.members.insert(Member {
            connection: connection.id(),
            queue: Some(index),
            guaranteed: 0,
            credits: 0,
            lent: 0,
            asked_at: None,
            unseen: 0,
            kept: 0,
            starved: false,
        });
        self.update(member, |member| member.guaranteed = guaranteed);
        Ok((connection, member))
    }

    pub(super) fn leave(&mut self, index: usize) {
        // A peer with no credit had no right to be in the middle of a message.
        let may_have_sent = self.config.credits.is_none() || self.members[index].unspent() > 0;
        self.update(index, |member| {
            member.guaranteed = 0;
            member.credits = 0;
            member.lent = 0;
        });
        let member = &mut self.members[index];
        if member.starved {
            self.starved.retain(|&other| other != index);
        }
        let Some(queue_index) = member.queue.take() else { return };
        if member.kept == 0 {
            self.members.remove(index);
        }
        let queue = &mut self.queues[queue_index];
        queue.connections -= 1;
        if self.lossy && may_have_sent {
            queue.counts.close();
        }
        // With nobody on it, a queue that may have lost much is cheaper to replace than to make up for.
        let waste = queue.counts.lost() + queue.counts.doubtful();
        if queue.connections == 0 && (waste >= self.floor || self.queues.len() > 1 || !self.shared)
        {
            self.discard(queue_index);
        }
        self.changed = true;
    }

    /// Counts a message against its sender's credits. It fails if the sender had none.
    pub(super) fn spend(&mut self, message: &Message) -> Result<()> {
        let index = message.membership().member;
        if self.config.credits.is_none() || !message.succeeded() {
            return Ok(());
        }
        if self.members[index].unspent() == 0 {
            return Err(Error::protocol("the peer sent more messages than it had credits for"));
        }
        self.update(index, |member| match member.lent {
            0 => member.credits -= 1,
            _ => member.lent -= 1,
        });
        self.members[index].unseen += 1;
        Ok(())
    }

    /// Notes that the handler's turn has come for a message.
    pub(crate) fn mark_seen(&mut self, message: &Message) {
        let member = &mut self.members[message.membership().member];
        member.unseen = member.unseen.saturating_sub(1);
    }

    /// The most credits that a member could have from the receives that are posted now.
    fn backed(&self, index: usize) -> u32 {
        let member = &self.members[index];
        let Some(queue) = member.queue.map(|queue| &self.queues[queue]) else { return 0 };
        let available = queue.counts.available();
        // Its guaranteed ones may borrow from the floor, as its own buffer may still be with the handler.
        let mut own = member.owed();
        // Where lent credits may have drained the queue, peers retry, and the guarantee still holds.
        if !self.lends {
            own = own.min(available.saturating_sub(queue.credits - member.credits));
        }
        let spare = available.saturating_sub(queue.owed - member.owed() + self.floor);
        own.max(spare.min(self.allowance(index).saturating_sub(member.kept))).max(member.credits)
    }

    /// Raises a member's unspent credits towards `wanted`, and returns how many it has.
    ///
    /// Invariant: every unspent credit has a posted receive, unless that was lent. So receives are posted first, and only
    /// what they cover is granted. `wanted` and the result both count the `unseen` messages, whose
    /// credits the handler takes to be unspent.
    ///
    /// For example, a member has 3 credits, 1 unseen message and 2 kept ones, and wants 16. Its
    /// allowance is 12, which leaves room for 12 − 2 − 1 = 9 credits. The queue owes 20 receives to
    /// others and has a floor of 8, so it is filled towards 20 + 9 + 8 = 37. If the budget stops
    /// that at 34, then 34 − 20 − 8 = 6 credits are backed, and the result is 6 + 1 = 7.
    pub(crate) fn grant(
        &mut self,
        worker: &mut Worker,
        now: Instant,
        index: usize,
        wanted: u32,
    ) -> Result<u32> {
        if self.config.credits.is_none() {
            let message = "cannot grant credits: the pool of receives is oversubscribed";
            return Err(Error::invalid_input(message).with_help("use `ReceiveConfig::credits`"));
        }
        self.collect(worker);
        if wanted > 0 {
            self.members[index].asked_at = Some(now);
        }
        let member = &self.members[index];
        // Unseen messages have used their receives already. They are left out until the result.
        let wanted = wanted.saturating_sub(member.unseen);
        let unseen = member.unseen;
        // The allowance limits buffers, and each kept or unseen message holds one.
        let allowed = wanted.min(self.allowance(index).saturating_sub(member.kept + unseen));
        if let Some(queue) = member.queue.filter(|_| allowed > member.credits) {
            // The new credits come on top of what others are owed, and of the floor. The cap or the
            // budget may stop the filling short of that.
            let goal = self.queues[queue].owed - member.owed() + allowed + self.floor;
            self.try_fill(worker, now, queue, goal);
        }
        // Grant only what posted receives back, but never fewer than it has: the peer may know of
        // those already.
        let credits = allowed.min(self.backed(index)).max(self.members[index].credits);
        self.update(index, |member| {
            // New receives go behind the credits that it has already, before it gets more.
            member.lent = member.lent.saturating_sub(credits - member.credits);
            member.credits = credits;
        });
        let member = &self.members[index];
        let is_short = credits < wanted && credits + member.kept + unseen < self.config.share;
        let credits = member.unspent();
        if is_short && self.lends {
            self.lend_quiet(now);
        }
        // A peer with no credit can send nothing that would prompt another grant. So it is listed,
        // for `handle_credit` to be called once a receive is there for it.
        if wanted > 0
            && credits + unseen == 0
            && !mem::replace(&mut self.members[index].starved, true)
        {
            self.starved.push(index);
        }
        Ok(credits + unseen)
    }

    /// Frees for others the receives behind all quiet members' credits, save their guaranteed ones.
    #[cold]
    fn lend_quiet(&mut self, now: Instant) {
        // It visits every member, and a pool may be short for long.
        if self.lent_at.is_some_and(|at| now < at + QUIET / 2) {
            return;
        }
        self.lent_at = Some(now);
        for index in 0..self.members.capacity() {
            let Some(member) = self.members.get(index) else { continue };
            let spare = member.credits.saturating_sub(member.guaranteed);
            if spare > 0 && member.asked_at.is_none_or(|at| now >= at + QUIET) {
                self.update(index, |member| {
                    member.credits -= spare;
                    member.lent += spare;
                });
                self.changed = true;
            }
        }
    }

    pub(super) fn may_have_credit(&self) -> bool {
        self.changed && !self.starved.is_empty()
    }

    pub(super) fn take_credited(&mut self, credited: &mut Vec<ConnectionId>) {
        if !mem::take(&mut self.changed) {
            return;
        }
        let mut starved = mem::take(&mut self.starved);
        starved.retain(|&index| {
            let still = self.backed(index) == 0;
            let member = &mut self.members[index];
            member.starved = still;
            if !still && member.unspent() == 0 {
                credited.push(member.connection);
            }
            still
        });
        self.starved = starved;
    }

    pub(crate) fn keep(
        &mut self,
        worker: &mut Worker,
        now: Instant,
        message: &mut Message,
    ) -> Result<Kept> {
        message.check_whole()?;
        self.collect(worker);
        let index = message.membership().member;
        let member = &self.members[index];
        let paid = self.config.credits.is_some();
        let share = if paid { self.config.share } else { self.allowance(index) };
        let within_share = member.credits + member.unseen + member.kept < share;
        let queue_index = member.queue.filter(|_| within_share).ok_or_else(over_share)?;

        let owed = member.owed();
        self.update(index, |member| member.kept += 1);
        // A guaranteed buffer is the member's own, whether it is posted or kept.
        let own = self.members[index].owed() < owed;
        let queue = &mut self.queues[queue_index];
        queue.with_handler -= 1;
        // Credits may live on the floor for a while, but a queue with none needs it to go on.
        let margin = if paid { 0 } else { self.floor };
        let needed = (queue.owed + margin).saturating_sub(queue.with_handler);
        let goal = (queue.owed + queue.target).saturating_sub(queue.with_handler);
        self.try_fill(worker, now, queue_index, goal);
        // A credit may be kept even if its receive was lent. Others then retry until it is back.
        let is_assured = own || paid && self.lends;
        if !is_assured && self.queues[queue_index].counts.available() < needed {
            self.queues[queue_index].with_handler += 1;
            self.update(index, |member| member.kept -= 1);
            return Err(too_few());
        }
        message.taken = true;
        Ok(Kept { buffer: message.buffer.take(), member: index, returns: self.returns.clone() })
    }

    pub(crate) fn detach(&mut self, message: &mut Message) -> Result<Buffer> {
        message.check_whole()?;
        let mut buffer = self.take()?;
        // The new buffer is posted in its place when the message is recycled.
        if let Some(own) = &mut message.buffer {
            mem::swap(own, &mut buffer);
        }
        message.taken = true;
        Ok(buffer)
    }

    /// Takes back the kept messages that have been dropped.
    pub(super) fn collect(&mut self, worker: &mut Worker) {
        if self.kept == 0 {
            return;
        }
        let mut returned = mem::take(&mut self.returned);
        self.returns.swap(&mut returned);
        for (index, buffer) in returned.drain(..) {
            self.update(index, |member| member.kept -= 1);
            let Member { queue, kept, .. } = self.members[index];
            if queue.is_none() && kept == 0 {
                self.members.remove(index);
            }
            self.offer(worker, queue, buffer);
        }
        self.returned = returned;
    }
}

// Under pressure these are part of the steady state, so reporting them allocates nothing.

fn over_share() -> Error {
    static ERROR: LazyLock<Error> = LazyLock::new(|| {
        Error::new(
            ErrorKind::OverBudget,
            "cannot keep the message: its connection has had its share of the receives",
        )
        .with_help("copy it, drop earlier ones, or raise `ReceiveConfig::share` and `cap`")
    });
    ERROR.clone()
}

fn too_few() -> Error {
    static ERROR: LazyLock<Error> = LazyLock::new(|| {
        Error::new(
            ErrorKind::OverBudget,
            "cannot keep the message: there is no room for a receive in its place",
        )
        .with_help("drop earlier ones, or raise `ReceiveConfig::cap` or the budget")
    });
    ERROR.clone()
}
