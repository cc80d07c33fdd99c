//! The life of a client's calls, with no clock and no I/O.
//!
//! Inputs are `handle_*`, and time is an argument. After any of them the driver sends what
//! [`Rules::poll_transmit`] offers, carries out what [`Rules::poll_action`] asks, and sets its
//! timer by [`Rules::poll_timeout`].
//!
//! | A call is | Until |
//! |---|---|
//! | Waiting | A connection has a credit for it, and the budget has its memory |
//! | In flight | Its reply comes. If the connection ends first, it waits again |
//! | Revoking | The chunks that the server has written are closed |
//!
//! Its caller is told once, at its deadline at the latest.

mod call;
mod sending;
mod window;

use std::{
    collections::VecDeque,
    net::SocketAddr,
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind};
use pinwise_runtime::Backoff;

use self::{
    call::Revoking,
    window::{Answered, Window},
};
pub(crate) use self::{
    call::{Call, Parts, Terms},
    sending::{Obstacle, Transmit},
};
use super::ClientStats;

/// The most calls that wait for a credit.
const MOST_WAITING: usize = 4096;
/// The bounds of the pause between attempts to connect.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// What the driver must do.
pub(crate) enum Action<P: Parts> {
    /// Start a connection. It ends in `handle_closed`, whether or not it comes up.
    Dial { allow_invalidation: bool },
    /// End the connection for this cause.
    Close(Error),
    /// Tell a caller that its call has failed.
    Fail(P::Caller, Error),
    /// Call `handle_room` once memory has been freed.
    WaitForMemory,
}

/// What a message from the server turns out to be.
pub(crate) enum Reply<P: Parts> {
    /// The reply to this call. If it must wait for revocations, give it to `handle_revoking`.
    Call(Call<P>),
    /// The reply to a probe, of which only the grant matters.
    Probe,
    /// It answers nothing in flight, so its receive must be posted again.
    Stray,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// Nothing is tried until there is a call.
    Down,
    BackingOff {
        until: Instant,
    },
    Dialling,
    Up,
    /// Replies are still taken, but nothing is sent.
    Closing,
}

pub(crate) struct Rules<P: Parts> {
    server: SocketAddr,
    state: State,
    allow_invalidation: bool,
    backoff: Backoff,
    /// Why the last connection ended, until a call has been answered on another.
    failure: Option<Error>,
    has_connected: bool,

    waiting: VecDeque<Call<P>>,
    window: Window<P>,
    revoking: VecDeque<Revoking<P>>,
    next_tag: u32,

    /// The first waiting call could not be sent, and nothing has changed since.
    is_blocked: bool,
    /// When calls stop waiting for memory that no reply is going to free.
    starved_until: Option<Instant>,
    /// No deadline is earlier. It stays when its call ends, so that a call costs no search.
    next_deadline: Option<Instant>,
    actions: VecDeque<Action<P>>,
    stats: ClientStats,
}

/// The connection.
impl<P: Parts> Rules<P> {
    /// A client that is not connected. `seed` decides the pauses between its attempts.
    pub(crate) fn new(server: SocketAddr, depth: u32, allow_invalidation: bool, seed: u64) -> Self {
        Self {
            server,
            state: State::Down,
            allow_invalidation,
            backoff: Backoff::new(FIRST_PAUSE, LONGEST_PAUSE).seed(seed),
            failure: None,
            has_connected: false,
            waiting: VecDeque::new(),
            window: Window::new(depth),
            revoking: VecDeque::new(),
            next_tag: 0,
            is_blocked: false,
            starved_until: None,
            next_deadline: None,
            actions: VecDeque::new(),
            stats: ClientStats::default(),
        }
    }

    /// Connects, although no call waits.
    pub(crate) fn handle_connect(&mut self) {
        if self.state == State::Down {
            self.state = State::Dialling;
            self.actions.push_back(Action::Dial { allow_invalidation: self.allow_invalidation });
        }
    }

    pub(crate) fn handle_connected(&mut self) {
        self.state = State::Up;
        self.stats.reconnects += u64::from(self.has_connected);
        self.has_connected = true;
    }

    /// The connection has ended, or has failed to come up.
    pub(crate) fn handle_closed(&mut self, now: Instant, cause: Error) {
        // Calls that were in flight go again, in their order and ahead of the rest.
        for mut call in self.window.reset().into_iter().rev() {
            if call.terms.at_most_once
                && let Some(caller) = call.caller.take()
            {
                let lost = cause.clone().context("the server may or may not have run the call");
                self.actions
                    .push_back(Action::Fail(caller, lost.with_kind(ErrorKind::Disconnected)));
            }
            self.waiting.push_front(call);
        }
        self.drop_abandoned();
        for call in &mut self.waiting {
            // Chunks are lent to one connection. A call that is sent again lends new ones.
            call.loans = None;
        }
        self.is_blocked = false;
        self.starved_until = None;
        let delay = self.backoff.next_delay();
        self.state = State::BackingOff { until: now + delay };
        if !self.waiting.is_empty() {
            let calls = self.waiting.len();
            tracing::debug!(peer = %self.server, error = %cause, calls, ?delay, "retrying calls");
        }
        self.failure = Some(cause);
    }

    fn close(&mut self, cause: Error) {
        if self.state == State::Up {
            self.state = State::Closing;
            self.actions.push_back(Action::Close(cause));
        }
    }

    #[inline]
    fn close_if_stuck(&mut self, now: Instant) {
        if self.window.is_stuck(now) {
            let cause = "the server let every call in flight pass its deadline";
            self.close(Error::new(ErrorKind::TimedOut, cause));
        }
    }

    #[inline]
    pub(crate) fn poll_action(&mut self) -> Option<Action<P>> {
        if !self.waiting.is_empty() {
            self.handle_connect();
        }
        self.actions.pop_front()
    }

    pub(crate) fn stats(&self) -> &ClientStats {
        &self.stats
    }
}

/// Calls and replies.
impl<P: Parts> Rules<P> {
    /// Takes a call in, with or without a connection, so that its deadline runs.
    #[inline]
    pub(crate) fn handle_call(
        &mut self,
        now: Instant,
        terms: Terms,
        caller: P::Caller,
        message: P::Message,
    ) {
        if self.waiting.len() >= MOST_WAITING {
            self.drop_abandoned();
        }
        if self.waiting.len() >= MOST_WAITING {
            let server = self.server;
            let what = format!("cannot send the call: {MOST_WAITING} are waiting for {server}");
            self.actions.push_back(Action::Fail(caller, Error::new(ErrorKind::QueueFull, what)));
            return;
        }
        // The call that was in the way may have been cancelled since.
        if self.is_blocked && self.waiting.front().is_none_or(Call::is_abandoned) {
            self.is_blocked = false;
        }
        let call =
            Call { terms, caller: Some(caller), message, loans: None, began: now, attempts: 0 };
        let deadline = call.deadline();
        if self.next_deadline.is_none_or(|next| deadline < next) {
            self.next_deadline = Some(deadline);
        }
        self.waiting.push_back(call);
    }

    /// The server has sent a reply, or an `RDMA_ERROR`, with this header.
    #[inline]
    pub(crate) fn handle_reply(&mut self, now: Instant, xid: u32, grant: u32) -> Reply<P> {
        let Some(answered) = self.window.answer(now, xid, grant) else { return Reply::Stray };
        self.stats.credits = grant;
        self.is_blocked = false;
        self.close_if_stuck(now);
        let Answered::Call(call) = answered else { return Reply::Probe };
        self.stats.calls += 1;
        // Only an answered call resets the backoff. Otherwise a server that accepts and then closes
        // would always be redialled at the shortest interval.
        if self.failure.take().is_some() {
            self.backoff.reset();
        }
        Reply::Call(call)
    }

    /// What the revocations of the call that is answered next must be tagged with.
    pub(crate) fn next_tag(&self) -> u32 {
        self.next_tag
    }

    /// Keeps an answered call until `awaited` revocations with the [next tag](Self::next_tag) have
    /// completed. They complete even if the connection ends.
    pub(crate) fn handle_revoking(&mut self, call: Call<P>, awaited: u32) {
        self.revoking.push_back(Revoking { tag: self.next_tag, awaited, call });
        self.next_tag = self.next_tag.wrapping_add(1);
    }

    /// A revocation has completed, and `take_back` gives its memory to its call. After a call's last
    /// one this returns the call, whose reply can now be read.
    pub(crate) fn handle_revoked(
        &mut self,
        tag: u32,
        take_back: impl FnOnce(&mut Call<P>),
    ) -> Option<Call<P>> {
        let index = self.revoking.iter().position(|revoking| revoking.tag == tag)?;
        self.is_blocked = false;
        let revoking = &mut self.revoking[index];
        take_back(&mut revoking.call);
        revoking.awaited -= 1;
        if revoking.awaited > 0 {
            return None;
        }
        self.revoking.remove(index).map(|revoking| revoking.call)
    }

    /// How many calls it holds, a probe included.
    #[inline]
    pub(crate) fn calls(&self) -> usize {
        self.waiting.len() + self.window.spent() + self.revoking.len()
    }

    fn drop_abandoned(&mut self) {
        self.waiting.retain(|call| !call.is_abandoned());
    }
}

/// Time.
impl<P: Parts> Rules<P> {
    /// When [`handle_timeout`](Self::handle_timeout) is next needed.
    #[inline]
    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        let redial = match self.state {
            State::BackingOff { until } => Some(until),
            _ => None,
        };
        let starved = self.starved_until.filter(|_| self.is_blocked);
        [self.next_deadline, redial, starved].into_iter().flatten().min()
    }

    /// Does what is due. It may be called early.
    pub(crate) fn handle_timeout(&mut self, now: Instant) {
        if matches!(self.state, State::BackingOff { until } if until <= now) {
            self.state = State::Down;
        }
        self.is_blocked = false;
        if self.next_deadline.is_some_and(|deadline| deadline <= now) {
            self.expire(now);
            self.close_if_stuck(now);
        }
        if self.calls() == 0 {
            self.waiting.shrink_to_fit();
            self.window.shrink_to_fit();
            self.revoking.shrink_to_fit();
        }
    }

    /// Fails the calls whose time is up, and finds the next deadline.
    fn expire(&mut self, now: Instant) {
        let mut next = self.window.probe_deadline().filter(|&deadline| deadline > now);
        let revoking = self.revoking.iter_mut().map(|revoking| &mut revoking.call);
        for call in self.window.calls_mut().chain(revoking).chain(&mut self.waiting) {
            let deadline = call.deadline();
            let timeout = call.terms.timeout;
            if deadline > now {
                next = Some(next.map_or(deadline, |next| next.min(deadline)));
            } else if let Some(caller) = call.caller.take() {
                let what = format!("{} did not answer the call within {timeout:?}", self.server);
                let error = match &self.failure {
                    Some(cause) => cause.clone().context(what).with_kind(ErrorKind::TimedOut),
                    None => Error::new(ErrorKind::TimedOut, what),
                };
                self.actions.push_back(Action::Fail(caller, error));
            }
        }
        self.next_deadline = next;
        self.drop_abandoned();
    }
}
