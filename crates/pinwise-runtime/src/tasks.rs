//! Futures that run on a handler's loop.
//!
//! This is a small executor. A task's waker notifies the handler's inbox, and the task is polled in
//! the next turn, after the other inputs and before `handle_turn_end`.

use std::{
    mem,
    pin::Pin,
    task::{self, Waker},
};

use slab::Slab;

use crate::{Context, inbox::Woken};

struct Entry {
    future: Pin<Box<dyn Future<Output = ()> + Send>>,
    waker: Waker,
}

#[derive(Default)]
pub(crate) struct Tasks {
    table: Slab<Entry>,
    /// Those to poll. A stale place costs another task a poll, which is harmless.
    ready: Vec<usize>,
}

impl Tasks {
    pub(crate) fn make_ready(&mut self, index: usize) {
        self.ready.push(index);
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    #[inline]
    pub(crate) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Polls the tasks that are new or were woken, and says whether there were any.
    #[inline]
    pub(crate) fn poll_ready(&mut self) -> bool {
        if !self.has_ready() {
            return false;
        }
        let mut ready = mem::take(&mut self.ready);
        for index in ready.drain(..) {
            if let Some(Entry { future, waker }) = self.table.get_mut(index)
                && future.as_mut().poll(&mut task::Context::from_waker(waker)).is_ready()
            {
                self.remove(index);
            }
        }
        self.ready = ready;
        true
    }

    fn remove(&mut self, index: usize) {
        self.table.remove(index);
        // The table of a burst goes once that is over.
        if self.table.is_empty() && self.table.capacity() > 64 {
            self.table.shrink_to_fit();
        }
    }
}

/// Futures.
impl Context<'_> {
    /// Runs a future on this loop, until it or the handler ends.
    ///
    /// It is first polled in this turn, before [`handle_turn_end`](crate::Handler::handle_turn_end),
    /// and reaches the handler through a [`Mailbox`](crate::Mailbox) or a [`Handle`](crate::Handle). It
    /// must not block, nor need another runtime's context. Its panic is the handler's.
    pub fn spawn(&mut self, future: impl Future<Output = ()> + Send + 'static) {
        let tasks = &mut self.state.tasks;
        let index = tasks.table.vacant_key();
        let waker = self.state.inbox.waker_of(Woken::Task(index));
        tasks.table.insert(Entry { future: Box::pin(future), waker });
        tasks.make_ready(index);
    }
}
