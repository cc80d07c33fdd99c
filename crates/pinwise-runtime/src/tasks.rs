//! Futures that run on a handler's loop.
//!
//! This is a small executor. A task's waker notifies the handler's inbox, and the task is polled in
//! the next turn, after the other inputs and before `handle_turn_end`.

use std::{
    mem,
    pin::Pin,
    task::{self, Waker},
};

use pinwise::Result;
use slab::Slab;

use crate::{Context, HeapAccount, inbox::Woken};

/// What a task costs beside its future: its entry, in a table that doubles, and its waker.
const RECORDS: usize = 2 * size_of::<Entry>() + 96;

/// A future that was [spawned](Context::spawn), by which to cancel it. Dropping this does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Task {
    index: usize,
    serial: u64,
}

struct Entry {
    future: Pin<Box<dyn Future<Output = ()> + Send>>,
    waker: Waker,
    serial: u64,
    charged: usize,
}

#[derive(Default)]
pub(crate) struct Tasks {
    table: Slab<Entry>,
    /// Those to poll. A stale place costs another task a poll, which is harmless.
    ready: Vec<usize>,
    made: u64,
    /// Made for the first task that is charged.
    account: Option<HeapAccount>,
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
            if let Some(Entry { future, waker, .. }) = self.table.get_mut(index)
                && future.as_mut().poll(&mut task::Context::from_waker(waker)).is_ready()
            {
                self.remove(index);
            }
        }
        self.ready = ready;
        true
    }

    fn remove(&mut self, index: usize) {
        let entry = self.table.remove(index);
        if let Some(account) = &mut self.account {
            account.release(entry.charged);
        }
        // Nothing pays for the table of a burst that is over.
        if self.table.is_empty() && self.table.capacity() > 64 {
            self.table.shrink_to_fit();
        }
    }
}

/// Futures.
impl Context<'_> {
    /// Runs a future on this loop, until it ends, is [cancelled](Self::cancel_task) or the handler ends.
    ///
    /// It is first polled in this turn, before [`handle_turn_end`](crate::Handler::handle_turn_end),
    /// and reaches the handler through a [`Mailbox`](crate::Mailbox) or a [`Handle`](crate::Handle). It
    /// must not block, nor need another runtime's context. Its panic is the handler's.
    pub fn spawn(&mut self, future: impl Future<Output = ()> + Send + 'static) -> Task {
        self.add_task(Box::pin(future), 0)
    }

    /// As [`spawn`](Self::spawn), for a future that a peer has caused. The endpoint's owner is charged
    /// for its size while it lives, though not for what it allocates.
    pub fn spawn_charged(
        &mut self,
        future: impl Future<Output = ()> + Send + 'static,
    ) -> Result<Task> {
        let owner = self.state.endpoint.owner();
        let account = self.state.tasks.account.get_or_insert_with(|| HeapAccount::new(owner));
        let mut charged = 0;
        account.resize(&mut charged, size_of_val(&future) + RECORDS)?;
        Ok(self.add_task(Box::pin(future), charged))
    }

    fn add_task(
        &mut self,
        future: Pin<Box<dyn Future<Output = ()> + Send>>,
        charged: usize,
    ) -> Task {
        let tasks = &mut self.state.tasks;
        let index = tasks.table.vacant_key();
        let waker = self.state.inbox.waker_of(Woken::Task(index));
        tasks.made += 1;
        tasks.table.insert(Entry { future, waker, serial: tasks.made, charged });
        tasks.make_ready(index);
        Task { index, serial: tasks.made }
    }

    /// Drops a task's future, and says whether it was still running.
    pub fn cancel_task(&mut self, task: Task) -> bool {
        let tasks = &mut self.state.tasks;
        let is_running = tasks.table.get(task.index).is_some_and(|it| it.serial == task.serial);
        if is_running {
            tasks.remove(task.index);
        }
        is_running
    }
}
