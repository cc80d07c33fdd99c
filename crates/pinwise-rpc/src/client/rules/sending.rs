//! What the client sends next, and what becomes of a call that cannot be sent.
//!
//! Calls leave in the order of their submission. One that is on offer stays first in line until the
//! driver says how its sending went, and keeps what it has lent meanwhile.

use std::time::{Duration, Instant};

use pinwise::{Error, ErrorKind};

use super::{Action, Call, Parts, Rules, State};

/// How long a call that the budget refuses waits while no other call is in flight. The memory may be
/// held by its own caller.
const MEMORY_TIMEOUT: Duration = Duration::from_secs(1);
/// The fewest Sends that go to the device together, while there are more.
const LEAST_BATCH: u32 = 16;

/// A Send that there is a credit for.
pub(crate) struct Transmit<'a, P: Parts> {
    pub(crate) xid: u32,
    /// A receive must be posted first, so that the reply always finds one.
    pub(crate) needs_receive: bool,
    /// If set, a probe goes in the call's place, and says that the client has this many calls.
    pub(crate) probe: Option<u32>,
    pub(crate) call: &'a mut Call<P>,
}

/// Why a Send was not posted.
pub(crate) enum Obstacle {
    /// The send queue is full.
    Queue,
    /// The budget has refused its memory.
    Memory(Error),
    /// One of its chunks is an MR, and this connection lets the server invalidate keys. That fails on
    /// some devices, and ruins the MR on others.
    Invalidation,
    /// The connection is sound, so the fault is this call's alone.
    Call(Error),
    Connection(Error),
}

impl<P: Parts> Rules<P> {
    /// The next thing to send. Answer with
    /// [`handle_receive_posted`](Self::handle_receive_posted), [`handle_sent`](Self::handle_sent) or
    /// [`handle_unsent`](Self::handle_unsent).
    #[inline]
    pub(crate) fn poll_transmit(&mut self, now: Instant) -> Option<Transmit<'_, P>> {
        if self.state != State::Up || self.is_blocked || !self.window.has_credit() {
            return None;
        }
        while self.waiting.pop_front_if(|call| call.is_abandoned()).is_some() {}
        let demand = self.waiting.len() + self.window.spent();
        let Some(call) = self.waiting.front_mut() else {
            self.starved_until = None;
            return None;
        };
        let xid = call.terms.xid;
        let needs_receive = self.window.needs_receive();
        // Its reply could not be told from that to the older call.
        if !needs_receive && self.window.expects(xid) {
            return None;
        }
        let probe_xid = self.window.probe_before(now, call);
        Some(Transmit {
            xid: probe_xid.unwrap_or(xid),
            needs_receive,
            probe: probe_xid.map(|_| demand as u32),
            call,
        })
    }

    /// The most Sends to hand to the device together. If all went as one batch, the two ends would
    /// take turns at being idle.
    #[inline]
    pub(crate) fn batch(&self) -> u32 {
        (self.window.grant() / 2).max(LEAST_BATCH)
    }

    #[inline]
    pub(crate) fn handle_receive_posted(&mut self) {
        self.window.add_receive();
    }

    /// What was on offer has been posted, with this XID.
    #[inline]
    pub(crate) fn handle_sent(&mut self, xid: u32) {
        self.starved_until = None;
        if let Some(mut call) = self.waiting.pop_front_if(|call| call.terms.xid == xid) {
            self.stats.resent += u64::from(call.attempts > 0);
            call.attempts += 1;
            self.window.add_call(call);
        } else if let Some(call) = self.waiting.front() {
            self.window.add_probe(xid, call.deadline());
        }
    }

    /// What was on offer has not been posted.
    pub(crate) fn handle_unsent(&mut self, now: Instant, obstacle: Obstacle) {
        match obstacle {
            Obstacle::Queue => self.block(),
            // A reply frees memory, so there is no limit on this wait but the call's deadline.
            Obstacle::Memory(_) if self.window.spent() + self.revoking.len() > 0 => {
                self.block();
                self.actions.push_back(Action::WaitForMemory);
            }
            Obstacle::Memory(refusal) => self.starve(now, refusal),
            // Calls in flight end first, or the server would run them twice.
            Obstacle::Invalidation if self.window.spent() > 0 => self.block(),
            Obstacle::Invalidation => {
                self.allow_invalidation = false;
                let cause = "a chunk has no window, so remote invalidation has to end";
                self.close(Error::new(ErrorKind::Unsupported, cause));
            }
            Obstacle::Call(error) => self.fail_first(error),
            Obstacle::Connection(error) => self.close(error),
        }
    }

    /// The send queue or the budget may have room again.
    #[inline]
    pub(crate) fn handle_room(&mut self) {
        self.is_blocked = false;
    }

    fn block(&mut self) {
        self.is_blocked = true;
        self.starved_until = None;
    }

    /// The calls behind one that has starved fail at once, unless the budget has room for them.
    fn starve(&mut self, now: Instant, refusal: Error) {
        if self.starved_until.is_none() {
            tracing::debug!(peer = %self.server, error = %refusal, "a call waits for memory");
        }
        if now < *self.starved_until.get_or_insert(now + MEMORY_TIMEOUT) {
            self.is_blocked = true;
            self.actions.push_back(Action::WaitForMemory);
        } else {
            self.fail_first(refusal);
        }
    }

    fn fail_first(&mut self, error: Error) {
        if let Some(caller) = self.waiting.pop_front().and_then(|call| call.caller) {
            self.actions.push_back(Action::Fail(caller, error.context("cannot send the call")));
        }
    }
}
