//! The order of a connection's callbacks (RFC 8167).
//!
//! One receive is to spare for a callback's reply, so they go one at a time.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// Callbacks of type `B`, each with its XID.
#[derive(Debug)]
pub(crate) struct Backchannel<B> {
    waiting: VecDeque<(u32, B)>,
    /// The callback that is not answered yet, and when it went out.
    awaited: Option<(u32, Instant)>,
}

impl<B> Backchannel<B> {
    pub(crate) fn new() -> Self {
        Self { waiting: VecDeque::new(), awaited: None }
    }

    pub(crate) fn handle_callback(&mut self, xid: u32, callback: B) {
        self.waiting.push_back((xid, callback));
    }

    /// The callback to post. It stays the next until [`handle_posted`](Self::handle_posted).
    #[inline]
    pub(crate) fn poll_callback(&self) -> Option<&(u32, B)> {
        self.waiting.front().filter(|_| self.awaited.is_none())
    }

    pub(crate) fn handle_posted(&mut self, now: Instant) {
        self.awaited = self.waiting.pop_front().map(|(xid, _)| (xid, now));
    }

    /// Says whether this answers the callback that is out.
    pub(crate) fn handle_reply(&mut self, xid: u32) -> bool {
        self.awaited.take_if(|(awaited, _)| *awaited == xid).is_some()
    }

    /// Gives up on a callback that has had no answer for `limit`.
    pub(crate) fn handle_sweep(&mut self, now: Instant, limit: Duration) {
        self.awaited.take_if(|(_, since)| now.duration_since(*since) >= limit);
    }
}
