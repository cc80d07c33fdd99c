//! The life of one connection's calls at the server, with no clock and no I/O.
//!
//! Inputs are `handle_*`, outputs are `poll_*`, and time is an argument. The rules never look into a
//! call (`C`) or a reply (`R`), so they also run in a simulation.
//!
//! | A call | Until |
//! |---|---|
//! | arrives, and gets a [`Ticket`] | |
//! | waits, if it has chunks or memory is short | [`Rules::poll_start`] gives it |
//! | has its Read chunks fetched | [`Rules::handle_fetched`] |
//! | is with the service | its ticket comes back in [`Rules::handle_reply`] |
//! | has its reply queued | [`Rules::handle_posted`], which returns its credit |
//! | has its Write chunks on the wire | [`Rules::handle_sent`], which returns its memory |

mod backchannel;
mod credits;
mod memory;
#[cfg(test)]
mod tests;

use std::{collections::VecDeque, mem, task::Waker, time::Instant};

use pinwise::Result;
use pinwise_runtime::{Share, Take};

use self::credits::Credits;
pub(crate) use self::{
    backchannel::Backchannel,
    credits::LEAST,
    memory::{Memory, Records},
};

/// Receives that each connection holds whatever happens: one credit, and the one to spare.
pub(crate) const GUARANTEED: u32 = 2;

/// What a call must be given before it starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Needs {
    /// The buffers for its chunks.
    pub(crate) chunks: usize,
    /// The heap for its chunk lists.
    pub(crate) lists: usize,
}

/// Stands for a call from its arrival to its reply. Every one must come back.
#[derive(Debug)]
#[must_use]
pub(crate) struct Ticket {
    arrived: Instant,
    /// What it has been given.
    holds: Needs,
}

impl Ticket {
    fn cost(&self) -> usize {
        self.holds.chunks + self.holds.lists
    }
}

/// What the driver is to do about the oldest call that waits.
#[derive(Debug)]
pub(crate) enum Start<C> {
    /// Start it, or give it back to [`Rules::handle_shortage`].
    Call(Ticket, C),
    /// Post an RDMA Read that shows whether the client runs, and report [`Rules::handle_progress`].
    Probe,
    /// Ask again once the budget has room.
    WaitForMemory,
}

/// A reply to post.
#[derive(Debug)]
pub(crate) struct Transmit<'a, R> {
    pub(crate) reply: &'a mut R,
    /// The grant for its header.
    pub(crate) credits: u32,
    /// Whether its Send must be signalled, and its completion reported to [`Rules::handle_sent`].
    pub(crate) is_signalled: bool,
}

#[derive(Debug)]
struct Waiting<C> {
    ticket: Ticket,
    needs: Needs,
    call: C,
}

#[derive(Debug)]
struct Queued<R> {
    ticket: Ticket,
    reply: R,
}

/// One client's connection.
#[derive(Debug)]
pub(crate) struct Rules<C, R> {
    credits: Credits,
    share: Share,
    waiting: VecDeque<Waiting<C>>,
    outbox: VecDeque<Queued<R>>,
    /// Replies at the front of the outbox whose receives have been asked for.
    covered: u32,
    /// Tickets that the driver or the service has.
    tickets_out: u32,
    /// Calls whose Read chunks are being fetched.
    fetching: u32,
    /// The cost of each signalled Send that has not completed. A QP completes them in this order.
    unfinished: VecDeque<usize>,
    /// Whether the oldest call that waits was refused memory.
    is_pressed: bool,
    /// Whether the last sweep found replies that could not leave.
    was_blocked: bool,
    is_draining: bool,
    is_closed: bool,
    /// The window whose records are paid for.
    paid_window: u32,
    /// What it is charged in each of the [`Memory`]'s accounts.
    for_credits: usize,
    for_lists: usize,
}

impl<C, R> Rules<C, R> {
    /// The heap that the rules keep for each credit. Queues grow by doubling, so each entry counts twice.
    pub(crate) const CREDIT_BYTES: usize = 2 * (size_of::<Waiting<C>>() + size_of::<Queued<R>>());

    /// Lets a client in with [`GUARANTEED`] receives, or fails for want of memory. `waker` is woken
    /// when other connections have made room for a call that waits.
    pub(crate) fn new(
        memory: &mut Memory,
        most_credits: u32,
        waker: Waker,
        now: Instant,
    ) -> Result<Self> {
        let mut rules = Self {
            credits: Credits::new(most_credits, GUARANTEED, now),
            share: memory.admission.admit(waker)?,
            waiting: VecDeque::new(),
            outbox: VecDeque::new(),
            covered: 0,
            tickets_out: 0,
            fetching: 0,
            unfinished: VecDeque::new(),
            is_pressed: false,
            was_blocked: false,
            is_draining: false,
            is_closed: false,
            paid_window: 0,
            for_credits: 0,
            for_lists: 0,
        };
        rules.pay_for_window(memory, GUARANTEED)?;
        Ok(rules)
    }

    /// Only growth can fail, and then changes nothing.
    fn pay_for_window(&mut self, memory: &mut Memory, window: u32) -> Result<()> {
        memory.credits.resize(&mut self.for_credits, memory.records.of_window(window))?;
        self.paid_window = window;
        Ok(())
    }

    /// A message that is owed a reply has spent a credit, and has `requested` that many. One that needs
    /// nothing may start at once, and any other is [queued](Self::handle_needs).
    #[inline]
    pub(crate) fn handle_call(&mut self, now: Instant, requested: u32) -> Ticket {
        self.credits.handle_call(now, requested);
        // It has spent one of the receives that were counted for the replies that wait.
        self.covered = 0;
        self.tickets_out += 1;
        Ticket { arrived: now, holds: Needs::default() }
    }

    /// The call that has just arrived is a [probe](crate::wire::probe). Answer it at once.
    pub(crate) fn handle_demand(&mut self, demand: u32) {
        self.credits.handle_demand(demand);
    }

    /// A call has to wait for its turn, and for what it `needs`. Calls start in their order, or short
    /// ones could starve a long one.
    pub(crate) fn handle_needs(&mut self, ticket: Ticket, needs: Needs, call: C) {
        self.tickets_out -= 1;
        self.waiting.push_back(Waiting { ticket, needs, call });
    }

    /// None if no call waits, or if it waits for other calls to end. Ask again after any input.
    #[inline]
    pub(crate) fn poll_start(&mut self, memory: &mut Memory, now: Instant) -> Option<Start<C>> {
        let needs = self.waiting.front()?.needs;
        let cost = needs.chunks + needs.lists;
        self.is_pressed = true;
        match self.share.take(now, cost) {
            Take::Granted => {}
            Take::Wait => return None,
            Take::Probe => return Some(Start::Probe),
        }
        let lists = self.for_lists + needs.lists;
        if memory.lists.resize(&mut self.for_lists, lists).is_err() {
            self.share.give_back(cost);
            memory.admission.note_shortage(now);
            return Some(Start::WaitForMemory);
        }
        let Waiting { mut ticket, call, .. } = self.waiting.pop_front()?;
        ticket.holds.chunks += needs.chunks;
        ticket.holds.lists += needs.lists;
        self.is_pressed = false;
        self.tickets_out += 1;
        Some(Start::Call(ticket, call))
    }

    /// The budget has no buffer for a call that was to start. It keeps its place and what it was given.
    pub(crate) fn handle_shortage(
        &mut self,
        memory: &Memory,
        now: Instant,
        ticket: Ticket,
        call: C,
    ) {
        memory.admission.note_shortage(now);
        self.is_pressed = true;
        self.tickets_out -= 1;
        self.waiting.push_front(Waiting { ticket, needs: Needs::default(), call });
    }

    /// The oldest call that waits.
    pub(crate) fn next_waiting(&self) -> Option<&C> {
        self.waiting.front().map(|waiting| &waiting.call)
    }

    /// A call that has started must read its chunks first.
    pub(crate) fn handle_fetching(&mut self) {
        self.fetching += 1;
    }

    pub(crate) fn handle_fetched(&mut self) {
        self.fetching -= 1;
        self.handle_progress();
    }

    /// The client has shown that it runs.
    pub(crate) fn handle_progress(&mut self) {
        self.share.note_progress();
    }

    /// A call is answered, with `written` bytes for its Write and Reply chunks. The rest of what it
    /// was given is free at once, so a generous bound on a reply holds up no other call.
    #[inline]
    pub(crate) fn handle_reply(
        &mut self,
        memory: &mut Memory,
        mut ticket: Ticket,
        written: usize,
        reply: R,
    ) {
        if self.is_closed {
            return self.handle_abandoned(memory, ticket);
        }
        self.tickets_out -= 1;
        if written < ticket.holds.chunks {
            let granted = ticket.cost();
            ticket.holds.chunks = written;
            self.share.reduce(granted, ticket.cost());
        }
        self.outbox.push_back(Queued { ticket, reply });
    }

    /// Whether a reply is queued.
    #[inline]
    pub(crate) fn has_replies(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// The receives to post before the next reply can leave, with room for `send_room` Sends. Report
    /// how many there are to [`handle_receives`](Self::handle_receives).
    ///
    /// One answer serves all the replies that are sure to go now. It asks for no credit whose records
    /// the budget has refused.
    #[inline]
    pub(crate) fn poll_receives(
        &mut self,
        memory: &mut Memory,
        now: Instant,
        send_room: impl FnOnce() -> usize,
    ) -> Option<u32> {
        if self.covered > 0 || self.outbox.is_empty() {
            return None;
        }
        self.covered = self.outbox.len().min(send_room()).max(1) as u32;
        let staying = self.credits.in_progress() - self.covered;
        let wanted = self.credits.wanted(now, self.covered, self.is_pressed);
        let window = staying + wanted;
        if window > self.paid_window && self.pay_for_window(memory, window).is_err() {
            return Some(self.paid_window.saturating_sub(staying));
        }
        Some(wanted)
    }

    /// The client has `unspent` receives.
    #[inline]
    pub(crate) fn handle_receives(&mut self, unspent: u32) {
        self.credits.handle_receives(unspent);
    }

    /// A message that is no call has used the receive to spare. Returns the receives to post.
    pub(crate) fn handle_other_message(&self) -> u32 {
        self.credits.unspent().max(1)
    }

    /// The reply to post. It stays the next until [`handle_posted`](Self::handle_posted).
    #[inline]
    pub(crate) fn poll_reply(&mut self) -> Option<Transmit<'_, R>> {
        let credits = self.credits.grant(self.covered.checked_sub(1)?);
        let is_signalled = self.is_next_signalled();
        Some(Transmit { reply: &mut self.outbox.front_mut()?.reply, credits, is_signalled })
    }

    /// A completion is needed to free the next reply's buffers, and for a shutdown to know that the
    /// last reply has left.
    #[inline]
    fn is_next_signalled(&self) -> bool {
        let has_written = self.outbox.front().is_some_and(|next| next.ticket.holds.chunks > 0);
        has_written || self.is_draining && self.outbox.len() == 1
    }

    /// The reply of [`poll_reply`](Self::poll_reply) is on the send queue. Returns when its call arrived.
    #[inline]
    pub(crate) fn handle_posted(&mut self, memory: &mut Memory) -> Instant {
        let is_signalled = self.is_next_signalled();
        let Queued { ticket, .. } = self.outbox.pop_front().expect("a reply was polled");
        self.covered -= 1;
        self.credits.handle_posted(self.credits.grant(self.covered));
        self.refund_lists(memory, ticket.holds.lists);
        // While a signalled request is outstanding, only a completion shows that the client reads.
        if self.was_blocked && self.unfinished.is_empty() && self.fetching == 0 {
            self.was_blocked = false;
            self.handle_progress();
        }
        if is_signalled {
            self.unfinished.push_back(ticket.cost());
        } else {
            self.share.give_back(ticket.cost());
        }
        ticket.arrived
    }

    /// The oldest signalled Send has completed.
    pub(crate) fn handle_sent(&mut self) {
        if let Some(cost) = self.unfinished.pop_front() {
            self.share.give_back(cost);
        }
        self.handle_progress();
    }

    #[inline]
    fn refund_lists(&mut self, memory: &mut Memory, bytes: usize) {
        let left = self.for_lists - bytes;
        memory.lists.resize(&mut self.for_lists, left).expect("only growth can fail");
    }

    /// Frees the room that its queues no longer need, and fails if the client has stalled. Call it once
    /// in each [sweep period](pinwise_runtime::Admission::sweep_period).
    pub(crate) fn handle_sweep(&mut self, memory: &mut Memory, now: Instant) -> Result<()> {
        let window = self.credits.window().max(GUARANTEED);
        // A busy client's window wavers, and its queues would only grow again.
        if self.is_idle() || window <= self.paid_window / 2 {
            self.waiting.shrink_to_fit();
            self.outbox.shrink_to_fit();
            self.unfinished.shrink_to_fit();
            self.pay_for_window(memory, window.min(self.paid_window))?;
        }
        self.was_blocked = self.has_replies();
        let awaits_client = self.was_blocked || self.fetching > 0 || !self.unfinished.is_empty();
        self.share.check_progress(now, awaits_client)
    }

    /// The server is shutting down.
    pub(crate) fn handle_shutdown(&mut self) {
        self.is_draining = true;
    }

    /// The connection has ended. What its calls hold at the service stays until their tickets are back.
    /// No completion is expected after this.
    pub(crate) fn handle_closed(&mut self, memory: &mut Memory) {
        self.is_closed = true;
        self.share.close();
        let waiting = mem::take(&mut self.waiting).into_iter().map(|waiting| waiting.ticket);
        let queued = mem::take(&mut self.outbox).into_iter().map(|queued| queued.ticket);
        for ticket in waiting.chain(queued) {
            self.release(memory, &ticket);
        }
        for cost in mem::take(&mut self.unfinished) {
            self.share.give_back(cost);
        }
        self.refund_if_finished(memory);
    }

    /// A call of a connection that has ended will get no reply.
    pub(crate) fn handle_abandoned(&mut self, memory: &mut Memory, ticket: Ticket) {
        self.tickets_out -= 1;
        self.release(memory, &ticket);
        self.refund_if_finished(memory);
    }

    fn release(&mut self, memory: &mut Memory, ticket: &Ticket) {
        self.share.give_back(ticket.cost());
        self.refund_lists(memory, ticket.holds.lists);
    }

    fn refund_if_finished(&mut self, memory: &mut Memory) {
        if self.is_finished() {
            memory.credits.release(mem::take(&mut self.for_credits));
        }
    }

    /// Whether it has ended and holds nothing, so that it can be dropped.
    pub(crate) fn is_finished(&self) -> bool {
        self.is_closed && self.tickets_out == 0
    }

    /// Whether every call has been answered, and every reply has left.
    pub(crate) fn is_idle(&self) -> bool {
        self.credits.in_progress() == 0 && self.unfinished.is_empty()
    }
}
