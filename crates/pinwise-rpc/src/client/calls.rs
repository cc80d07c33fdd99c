//! Which calls wait and which are in flight: credits, deadlines and sending again. It has no clock
//! and does no I/O.

use std::{collections::VecDeque, time::Instant};

/// What the order of calls depends on.
pub(super) trait Tracked {
    fn xid(&self) -> u32;
    fn deadline(&self) -> Instant;
    /// Whether nobody waits for it any more.
    fn is_abandoned(&self) -> bool;
}

#[derive(Debug)]
pub(super) struct Calls<C> {
    waiting: VecDeque<C>,
    /// In the order of sending, which is roughly that of the replies. An abandoned call stays, as it
    /// holds a credit and the server may still use its chunks.
    in_flight: VecDeque<C>,
    /// The server's latest grant, within `depth`.
    credits: u32,
    depth: u32,
}

impl<C: Tracked> Calls<C> {
    pub(super) fn new(depth: u32) -> Self {
        Self { waiting: VecDeque::new(), in_flight: VecDeque::new(), credits: 1, depth }
    }

    pub(super) fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub(super) fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// The most calls to send together. If all went as one batch, the two ends would take turns at
    /// being idle.
    pub(super) fn batch(&self) -> u32 {
        (self.credits / 2).max(16)
    }

    pub(super) fn push(&mut self, call: C) {
        self.waiting.push_back(call);
    }

    /// The next call that there is a credit for. Give it to `sent` or `put_back`, unless it has failed.
    #[inline]
    pub(super) fn next(&mut self) -> Option<C> {
        if self.in_flight.len() >= self.credits as usize {
            return None;
        }
        std::iter::from_fn(|| self.waiting.pop_front()).find(|call| !call.is_abandoned())
    }

    pub(super) fn sent(&mut self, call: C) {
        self.in_flight.push_back(call);
    }

    pub(super) fn put_back(&mut self, call: C) {
        self.waiting.push_front(call);
    }

    /// The call that a reply is for. A grant of 0 would stop the connection for good, so it counts as 1.
    #[inline]
    pub(super) fn answered(&mut self, xid: u32, credits: u32) -> Option<C> {
        let index = self.in_flight.iter().position(|call| call.xid() == xid)?;
        self.credits = credits.clamp(1, self.depth);
        self.in_flight.remove(index)
    }

    /// Lines the calls in flight up again, ahead of the rest. A new connection starts with one credit
    /// (RFC 8166, section 3.3.3).
    pub(super) fn disconnected(&mut self) {
        while let Some(call) = self.in_flight.pop_back() {
            self.waiting.push_front(call);
        }
        self.waiting.retain(|call| !call.is_abandoned());
        self.credits = 1;
    }

    /// Frees its queues if it has no call, and says so.
    pub(super) fn shrink_if_empty(&mut self) -> bool {
        let is_empty = self.waiting.is_empty() && self.in_flight.is_empty();
        if is_empty {
            self.waiting.shrink_to_fit();
            self.in_flight.shrink_to_fit();
        }
        is_empty
    }

    pub(super) fn all(&mut self) -> impl Iterator<Item = &mut C> {
        self.in_flight.iter_mut().chain(&mut self.waiting)
    }

    /// Has `expire` abandon each call whose time is up, and returns the next deadline.
    pub(super) fn expire(&mut self, now: Instant, expire: impl FnMut(&mut C)) -> Option<Instant> {
        self.all().filter(|call| call.deadline() <= now).for_each(expire);
        self.waiting.retain(|call| !call.is_abandoned());
        self.all().map(|call| call.deadline()).filter(|&deadline| deadline > now).min()
    }

    /// Whether the server has let every call in flight pass its deadline. Only a new connection gets
    /// their credits and their memory back.
    pub(super) fn is_stuck(&self, now: Instant) -> bool {
        !self.in_flight.is_empty() && self.in_flight.iter().all(|call| call.deadline() <= now)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    struct Call(u32, Instant, bool);

    impl Tracked for Call {
        fn xid(&self) -> u32 {
            self.0
        }
        fn deadline(&self) -> Instant {
            self.1
        }
        fn is_abandoned(&self) -> bool {
            self.2
        }
    }

    fn send(calls: &mut Calls<Call>) -> Vec<u32> {
        let mut sent = Vec::new();
        while let Some(call) = calls.next() {
            sent.push(call.0);
            calls.sent(call);
        }
        sent
    }

    #[test]
    fn calls_keep_to_their_credits_and_their_order() {
        let start = Instant::now();
        let mut calls = Calls::new(3);
        let at = |second| start + Duration::from_secs(second);
        for xid in 0..8 {
            calls.push(Call(xid, at(10 + u64::from(xid)), xid == 2));
        }
        assert_eq!(send(&mut calls), [0]);
        assert!(calls.answered(99, 64).is_none() && send(&mut calls).is_empty());
        assert!(calls.answered(0, 64).is_some());
        assert_eq!(send(&mut calls), [1, 3, 4], "the depth caps the grant");
        assert!(calls.answered(3, 0).is_some() && send(&mut calls).is_empty());

        assert_eq!(calls.expire(at(11), |call| call.2 = true), Some(at(14)));
        assert_eq!(
            (calls.in_flight(), calls.is_stuck(at(11)), calls.is_stuck(at(14))),
            (2, false, true)
        );
        calls.disconnected();
        assert_eq!(send(&mut calls), [4]);
        assert!(calls.answered(4, 2).is_some());
        assert_eq!(send(&mut calls), [5, 6]);
    }
}
