//! Waiting for memory, by trying again whenever some is freed or falls idle.
//!
//! A waiter listens, makes an attempt, and sleeps only if that was refused. So a wake-up during the
//! attempt is never lost. This module reads the clock and blocks threads, and runs the caller's
//! closure with no lock held.

use std::{
    mem,
    pin::Pin,
    sync::{
        Arc, Condvar, Mutex, PoisonError, Weak,
        atomic::{AtomicUsize, Ordering},
    },
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use event_listener::{Event, EventListener, Listener};
use pinwise_base::sync::lock;

use super::{
    Budget, Shared,
    attempt::{self, Finally, Kind, Record, Watched},
};
use crate::{Error, ErrorKind, Result};

/// After this long an attempt loses its turn, as it may itself be waiting for the next in line.
const LONGEST_TURN: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Waiters {
    /// Waiters and followers. While it is 0, whoever frees memory pays one load and no more.
    count: AtomicUsize,
    freed: Event,
    /// Other budgets, whose waiters want locked memory and are to hear of the next wake-up here.
    followers: Mutex<Vec<Weak<Shared>>>,
    /// Not held during an attempt.
    turns: Mutex<Turns>,
    turn_ended: Condvar,
}

/// Attempts take turns, so that none is refused for what another holds only in passing. Where two
/// overlap all the same, the counts show it and they are made again.
#[derive(Default)]
struct Turns {
    /// The number of the latest turn.
    number: u64,
    /// When that began, unless it is over.
    since: Option<Instant>,
    counts: Counts,
}

/// How many attempts have ended in a refusal, and how many gave memory back.
#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    refused: u64,
    gave_back: u64,
}

impl Waiters {
    fn join(&self) -> Finally<impl FnMut()> {
        self.count.fetch_add(1, Ordering::SeqCst);
        Finally(|| {
            self.count.fetch_sub(1, Ordering::SeqCst);
        })
    }

    /// Waits for the turn, though not past `deadline`, and returns its number.
    fn take_turn(&self, deadline: Option<Instant>) -> (u64, Counts) {
        let mut turns = lock(&self.turns);
        while let Some(since) = turns.since {
            let due = since + LONGEST_TURN;
            let left = deadline.unwrap_or(due).min(due).saturating_duration_since(Instant::now());
            if left.is_zero() {
                break;
            }
            let waited = self.turn_ended.wait_timeout(turns, left);
            turns = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        turns.number += 1;
        turns.since = Some(Instant::now());
        (turns.number, turns.counts)
    }

    fn end_turn(&self, number: u64) {
        let mut turns = lock(&self.turns);
        // A turn that ran too long has been taken over, and must not end its successor's.
        if turns.number == number {
            turns.since = None;
            self.turn_ended.notify_one();
        }
    }

    #[cold]
    fn notify(&self) {
        self.freed.notify(usize::MAX);
        let followers = mem::take(&mut *lock(&self.followers));
        self.count.fetch_sub(followers.len(), Ordering::SeqCst);
        for follower in followers.iter().filter_map(Weak::upgrade) {
            follower.waiters.freed.notify(usize::MAX);
        }
    }
}

/// Passes on the wake-ups that an attempt has held back, as far as they are news to anyone.
fn settle(record: &Record, was_refused: bool) {
    for Watched { budget, counts: before, gave_back } in &record.watched {
        let mut turns = lock(&budget.0.waiters.turns);
        // Another attempt was refused while this one held memory that it has now given back.
        let hindered_another = *gave_back && turns.counts.refused != before.refused;
        // This attempt was refused while another held memory that is now free again.
        let was_hindered = was_refused && turns.counts.gave_back != before.gave_back;
        turns.counts.refused += u64::from(was_refused);
        turns.counts.gave_back += u64::from(*gave_back);
        drop(turns);
        let has_freed = *gave_back && (!was_refused || record.has_freed());
        if hindered_another || was_hindered || has_freed {
            budget.0.waiters.notify();
        }
    }
}

impl Budget {
    /// Tells waiters that memory was freed or has fallen idle. The caller has just released the
    /// lock, or done the sequentially consistent write, through which an attempt would see that.
    #[inline]
    pub(crate) fn wake(&self) {
        if self.0.waiters.count.load(Ordering::SeqCst) > 0 && !attempt::holds_back_wake(self) {
            self.0.waiters.notify();
        }
    }

    /// As [`wake`](Self::wake), even from within an attempt.
    pub(super) fn wake_now(&self) {
        self.0.waiters.notify();
    }

    /// Whether a [`wake`](Self::wake) is needed, for a caller who still holds the lock through
    /// which an attempt would see what it frees.
    #[inline]
    pub(crate) fn has_waiters(&self) -> bool {
        self.0.waiters.count.load(Ordering::Relaxed) > 0
    }

    /// If this thread is in an attempt on this budget, has the next wake-up of `other` reach it
    /// too.
    pub(super) fn follow(&self, other: &Self) {
        if !attempt::is_running_for(self) {
            return;
        }
        let waiters = &other.0.waiters;
        let counts = lock(&waiters.turns).counts;
        attempt::watch(self, other, counts);
        let this = Arc::downgrade(&self.0);
        let mut followers = lock(&waiters.followers);
        if !followers.iter().any(|follower| follower.ptr_eq(&this)) {
            followers.push(this);
            waiters.count.fetch_add(1, Ordering::SeqCst);
        }
    }

    /// Runs `make` with its wake-ups held back, and then passes on those that are news. There is no
    /// record if the thread is ending.
    fn record<T>(
        &self,
        kind: Kind,
        counts: Counts,
        make: impl FnOnce() -> T,
        is_refusal: impl FnOnce(&T) -> bool,
    ) -> (T, Option<Record>) {
        if !attempt::begin(self, kind, counts) {
            return (make(), None);
        }
        // If `make` panics, the record must still be closed and its held-back wake-ups passed on.
        let on_panic = Finally(|| settle(&attempt::end(), false));
        let made = make();
        mem::forget(on_panic);
        let record = attempt::end();
        settle(&record, is_refusal(&made));
        (made, Some(record))
    }

    /// One attempt. If it is worth another, also what to wait on first.
    fn try_once<T>(
        &self,
        deadline: Option<Instant>,
        make: impl FnOnce() -> Result<T>,
    ) -> (Result<T>, Option<EventListener>) {
        // A wait within an attempt is part of that attempt, and leaves the waiting to it.
        if attempt::waits_for_caller(self) {
            return (make(), None);
        }
        let waiters = &self.0.waiters;
        // Listening comes first, so that memory which is freed during the attempt ends the sleep.
        let listener = waiters.freed.listen();
        let (turn, counts) = waiters.take_turn(deadline);
        let _turn = Finally(|| waiters.end_turn(turn));
        let is_refusal = |result: &Result<T>| {
            result.as_ref().is_err_and(|it| it.kind() == ErrorKind::OverBudget)
        };
        let (result, record) = self.record(Kind::Call, counts, make, is_refusal);
        let Some(record) = record else { return (result, None) };
        let was_refused = is_refusal(&result);
        if was_refused && record.is_hopeless {
            let never = |error: Error| {
                let context = "the steps of one attempt can never fit together";
                error.context(context).with_kind(ErrorKind::SystemLimit)
            };
            return (result.map_err(never), None);
        }
        (result, was_refused.then_some(listener))
    }

    /// Calls `attempt` until it does not fail with [`ErrorKind::OverBudget`], sleeping in between
    /// until memory is freed or falls idle. After `timeout` it returns the last refusal. An attempt
    /// whose steps together need more than their owner can ever have fails with
    /// [`ErrorKind::SystemLimit`].
    ///
    /// The attempts of all waiters take turns, so keep them short. Nothing is freed by a thread
    /// that sleeps here: do not wait for memory that only this thread's worker can give back.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # fn main() -> pinwise::Result<()> {
    /// let owner = pinwise::Budget::new(1000).owner("cache");
    /// let all = owner.charge(1000)?;
    /// std::thread::spawn(move || drop(all));
    /// let some = owner.budget().wait_timeout(Duration::from_secs(10), || owner.charge(600))?;
    /// # Ok(()) }
    /// ```
    pub fn wait_timeout<T>(
        &self,
        timeout: Duration,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let deadline = Instant::now().checked_add(timeout);
        let _waiting = self.0.waiters.join();
        loop {
            let (result, listener) = self.try_once(deadline, &mut attempt);
            let Some(listener) = listener else { return result };
            match deadline {
                None => listener.wait(),
                Some(deadline)
                    if Instant::now() < deadline && listener.wait_deadline(deadline).is_some() => {}
                Some(_) => {
                    return result.map_err(|e| e.context(format_args!("waited {timeout:?}")));
                }
            }
        }
    }

    /// As [`wait_timeout`](Self::wait_timeout), under any runtime. Drop the future to give up, as
    /// the runtime's own timeout does.
    pub async fn wait_async<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        let _waiting = self.0.waiters.join();
        loop {
            let listener = match self.try_once(None, &mut attempt) {
                (_, Some(listener)) => listener,
                (result, None) => return result,
            };
            listener.await;
        }
    }
}

/// Waits for memory on behalf of an event loop, which can neither block nor await.
///
/// While it exists, whoever frees memory of its budget looks for someone to wake. So make it after a
/// refusal, [attempt](Self::attempt) again at once, and drop it when that succeeds.
#[derive(Debug)]
pub struct Waiter {
    budget: Budget,
    listener: Option<EventListener>,
}

impl Waiter {
    /// Begins to wait on `budget`.
    pub fn new(budget: &Budget) -> Self {
        budget.0.waiters.count.fetch_add(1, Ordering::SeqCst);
        Self { budget: budget.clone(), listener: None }
    }

    /// Runs `attempt`, which returns whether it was refused memory, and returns that too. After a
    /// refusal `waker` is woken once memory is freed or falls idle, even if that happened meanwhile on
    /// another thread. What the attempt itself took and gave back wakes nobody.
    pub fn attempt(&mut self, waker: &Waker, attempt: impl FnOnce() -> bool) -> bool {
        let waiters = &self.budget.0.waiters;
        self.listener = None;
        let mut listener = waiters.freed.listen();
        // It takes no turn, as that could block. The counts show where it has overlapped another.
        let counts = lock(&waiters.turns).counts;
        let (was_refused, _) =
            self.budget.record(Kind::EventLoop, counts, attempt, |&was_refused| was_refused);
        if was_refused {
            match Pin::new(&mut listener).poll(&mut Context::from_waker(waker)) {
                Poll::Ready(()) => waker.wake_by_ref(),
                Poll::Pending => self.listener = Some(listener),
            }
        }
        was_refused
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.budget.0.waiters.count.fetch_sub(1, Ordering::SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use super::*;

    #[test]
    fn a_waiter_that_follows_another_budget_hears_of_what_is_freed_there() {
        let ours = Budget::new(1);
        let theirs = Budget::new(1);
        let held = theirs.owner("pins").charge(1).unwrap();
        let mut attempts = 0;
        let mut waiting = pin!(ours.wait_async(|| {
            ours.follow(&theirs);
            attempts += 1;
            match attempts {
                1 => Err(Error::new(ErrorKind::OverBudget, "as at the locked-memory limit")),
                _ => Ok(()),
            }
        }));
        let mut is_ready =
            || waiting.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready();
        assert!(!is_ready() && !is_ready());
        drop(held);
        assert!(is_ready());
    }
}
