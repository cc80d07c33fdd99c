//! Answers on their way from any thread to a handler.
//!
//! A mailbox is a locked list and a waker. Unlike the command queue it never refuses or waits, so an
//! answer can be posted from a `Drop`.

use std::{
    mem,
    sync::{Arc, Mutex},
    task::Waker,
};

use pinwise_base::sync::lock;

use crate::Context;

/// Where a service's answers wait for the handler's thread.
///
/// Any thread [posts](Self::post), and the handler [collects](Self::collect) in
/// [`handle_turn_end`](crate::Handler::handle_turn_end). It has no limit of its own, so use it for
/// what the protocol bounds, such as one reply for each credit.
#[derive(Debug)]
pub struct Mailbox<T> {
    pending: Mutex<Pending<T>>,
    waker: Waker,
}

#[derive(Debug)]
struct Pending<T> {
    items: Vec<T>,
    /// The handler will collect without being woken again.
    will_collect: bool,
}

impl<T> Mailbox<T> {
    /// Makes one for this handler. It wakes the handler with the [token](Context::waker) 0, which
    /// [`handle_wake`](crate::Handler::handle_wake) can ignore.
    pub fn new(cx: &Context<'_>) -> Arc<Self> {
        let pending = Pending { items: Vec::new(), will_collect: false };
        Arc::new(Self { pending: Mutex::new(pending), waker: cx.waker(0) })
    }

    /// Adds an item, and wakes the handler unless it will collect anyway.
    #[inline]
    pub fn post(&self, item: T) {
        let mut pending = lock(&self.pending);
        pending.items.push(item);
        if !mem::replace(&mut pending.will_collect, true) {
            self.waker.wake_by_ref();
        }
    }

    /// Promises a [`collect`](Self::collect) in this turn. Call it before running a service that may
    /// answer at once, so that the handler does not wake itself.
    pub fn expect(&self) {
        lock(&self.pending).will_collect = true;
    }

    /// Swaps the items, oldest first, with an `empty` list. Keep that list from turn to turn, and
    /// nothing is allocated.
    pub fn collect(&self, empty: &mut Vec<T>) {
        let mut pending = lock(&self.pending);
        mem::swap(&mut pending.items, empty);
        pending.will_collect = false;
    }
}
