//! A handler's waits for memory.
//!
//! The budget wakes a waiter whenever memory is freed. But a handler that is refused often gives back
//! what it took on the way, which would wake it again at once. So its retry runs as an attempt of a
//! [`Waiter`], which tells those apart. A handler that waits for nothing costs the budget nothing.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Wake, Waker},
};

use pinwise::{Budget, Result, Waiter};

use crate::{Context, inbox::Inbox};

/// Says that a retry is due, and brings on a turn.
struct Signal {
    is_set: AtomicBool,
    inbox: Arc<Inbox>,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.is_set.store(true, Ordering::Release);
        self.inbox.notify();
    }
}

/// All that one handler awaits of one budget.
pub(crate) struct MemoryWait {
    budget: Budget,
    tokens: Vec<u64>,
    signal: Arc<Signal>,
    /// None until the first retry, and during each.
    waiter: Option<Waiter>,
}

/// Waiting for memory.
impl Context<'_> {
    /// Has [`handle_wake`](crate::Handler::handle_wake) called once with `token` when `budget` may have
    /// room: some of it has been freed or has fallen idle, on any thread.
    ///
    /// Call this after an [`OverBudget`](pinwise::ErrorKind::OverBudget). Try again in `handle_wake`, or
    /// in the [`handle_turn_end`](crate::Handler::handle_turn_end) that follows it, and call this again
    /// if that is refused too. The first call is answered at once, as memory may have been freed since
    /// the refusal.
    pub fn wait_for_memory(&mut self, budget: &Budget, token: u64) {
        let waits = &mut self.state.memory_waits;
        if let Some(wait) = waits.iter_mut().find(|wait| wait.budget.is(budget)) {
            if !wait.tokens.contains(&token) {
                wait.tokens.push(token);
            }
            return;
        }
        let signal = Arc::new(Signal { is_set: false.into(), inbox: self.state.inbox.clone() });
        signal.wake_by_ref();
        waits.push(MemoryWait {
            budget: budget.clone(),
            tokens: vec![token],
            signal,
            waiter: None,
        });
    }

    /// Calls `retry` with the tokens of each wait that is due, and says whether any was.
    #[cold]
    pub(crate) fn retry_for_memory(
        &mut self,
        mut retry: impl FnMut(&mut Self, Vec<u64>) -> Result<()>,
    ) -> Result<bool> {
        let mut any = false;
        // A retry may add waits behind these, but removes none.
        for at in 0..self.state.memory_waits.len() {
            let wait = &mut self.state.memory_waits[at];
            if !wait.signal.is_set.swap(false, Ordering::Acquire) {
                continue;
            }
            any = true;
            let tokens = mem::take(&mut wait.tokens);
            let waker = Waker::from(wait.signal.clone());
            let mut waiter = wait.waiter.take().unwrap_or_else(|| Waiter::new(&wait.budget));
            let mut outcome = Ok(());
            let was_refused = waiter.attempt(&waker, || {
                outcome = retry(self, tokens);
                !self.state.memory_waits[at].tokens.is_empty()
            });
            outcome?;
            let wait = &mut self.state.memory_waits[at];
            wait.waiter = Some(waiter);
            // Nothing listens for it now, and the retry for another budget may yet add a token.
            if !was_refused {
                wait.signal.is_set.store(true, Ordering::Relaxed);
            }
        }
        self.state.memory_waits.retain(|wait| !wait.tokens.is_empty());
        Ok(any)
    }
}
