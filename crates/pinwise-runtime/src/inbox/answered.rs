//! The callers that a loop has answered, and has yet to wake.
//!
//! The thread that is woken for the first of them often takes the loop's core. If it then found only
//! that one task, it would sleep again, and each answer would cost two or three switches. So a caller
//! that has its answer takes the rest of the list over. On another core that is cheaper too, as the
//! tasks are in its cache and not in the loop's.

use std::{
    collections::VecDeque,
    mem,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Wake, Waker},
};

use pinwise_base::sync::lock;

use crate::wake_soon;

#[derive(Default)]
pub(crate) struct Answered {
    /// No waker is woken while this is held.
    list: Mutex<List>,
    /// A thread is going through the list. It is only a hint, as that thread needs no help to finish.
    is_waking: AtomicBool,
}

#[derive(Default)]
struct List {
    callers: VecDeque<Waker>,
    /// How often a thread has begun to wake them. Only the latest goes on.
    takeovers: u64,
    /// The loop will begin to at the end of its turn.
    is_due: bool,
}

impl Answered {
    /// Has `caller` woken at the end of the turn. Only the loop's thread may call this.
    #[inline]
    pub(crate) fn push(self: &Arc<Self>, caller: Waker) {
        let mut list = lock(&self.list);
        list.callers.push_back(caller);
        // Also if a caller is going through the list, since that may be kept from running for long.
        let was_due = mem::replace(&mut list.is_due, true);
        drop(list);
        if !was_due {
            wake_soon(self.clone().into());
        }
    }

    /// Wakes those that are left, if the turn is over.
    #[inline]
    pub(crate) fn help(&self) {
        if self.is_waking.load(Relaxed) {
            self.wake_all(lock(&self.list));
        }
    }

    /// It takes one at a time, since this thread too may lose its core at any of them.
    fn wake_all<'a>(&'a self, mut list: MutexGuard<'a, List>) {
        list.takeovers += 1;
        let takeover = list.takeovers;
        while list.takeovers == takeover
            && let Some(caller) = list.callers.pop_front()
        {
            let is_last = list.callers.is_empty();
            self.is_waking.store(!is_last, Relaxed);
            drop(list);
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| caller.wake())) {
                // The thread that this one took over from will not come back for the rest.
                self.wake_all(lock(&self.list));
                resume_unwind(panic);
            }
            if is_last {
                return;
            }
            list = lock(&self.list);
        }
    }
}

impl Wake for Answered {
    fn wake(self: Arc<Self>) {
        let mut list = lock(&self.list);
        list.is_due = false;
        self.wake_all(list);
    }
}

#[cfg(test)]
mod tests {
    use std::{
        sync::{Barrier, mpsc},
        thread,
    };

    use super::*;

    /// A caller that runs as soon as it is woken, as one that takes the loop's core does.
    struct Eager {
        number: usize,
        answered: Arc<Answered>,
        log: Arc<Mutex<Vec<String>>>,
    }

    impl Wake for Eager {
        fn wake(self: Arc<Self>) {
            lock(&self.log).push(format!("woken {}", self.number));
            if self.number == 0 {
                self.answered.help();
                lock(&self.log).push("0 sleeps".into());
            }
        }
    }

    #[test]
    fn a_caller_that_takes_the_core_wakes_the_rest_once_each() {
        let answered = Arc::new(Answered::default());
        let log = Arc::new(Mutex::new(Vec::new()));
        for number in 0..3 {
            let eager = Eager { number, answered: answered.clone(), log: log.clone() };
            lock(&answered.list).callers.push_back(Arc::new(eager).into());
        }
        answered.help();
        assert!(lock(&log).is_empty(), "a caller was woken before the end of the turn");
        answered.wake_by_ref();
        assert_eq!(*lock(&log), ["woken 0", "woken 1", "woken 2", "0 sleeps"]);
    }

    struct Hook<F>(F);

    impl<F: Fn()> Wake for Hook<F> {
        fn wake(self: Arc<Self>) {
            self.0();
        }
    }

    fn waker(hook: impl Fn() + Send + Sync + 'static) -> Waker {
        Arc::new(Hook(hook)).into()
    }

    #[test]
    fn a_caller_that_fails_while_it_helps_strands_nobody() {
        let answered = Arc::new(Answered::default());
        let (woken, has_been_woken) = mpsc::channel();
        let caller = |number| {
            let woken = woken.clone();
            waker(move || woken.send(number).unwrap())
        };
        let helped = answered.clone();
        let helper = waker(move || thread::scope(|it| drop(it.spawn(|| helped.help()).join())));
        lock(&answered.list).callers.extend([helper, waker(|| panic!("a bad waker")), caller(2)]);
        answered.wake_by_ref();
        assert_eq!(has_been_woken.try_recv(), Ok(2));
        answered.push(caller(3));
        assert_eq!(has_been_woken.try_recv(), Ok(3));
    }

    #[test]
    fn later_answers_do_not_wait_for_a_caller_that_stalls_while_it_helps() {
        let answered = Arc::new(Answered::default());
        let (woken, has_been_woken) = mpsc::channel();
        let caller = |number| {
            let woken = woken.clone();
            waker(move || woken.send(number).unwrap())
        };
        let stall = Arc::new(Barrier::new(2));
        let stalled = stall.clone();
        let stalling = waker(move || {
            stalled.wait();
            stalled.wait();
        });
        lock(&answered.list).callers.extend([stalling, caller(1)]);
        let meanwhile: Vec<_> = thread::scope(|scope| {
            scope.spawn(|| answered.wake_by_ref());
            stall.wait();
            answered.push(caller(2));
            let meanwhile = has_been_woken.try_iter().collect();
            stall.wait();
            meanwhile
        });
        assert_eq!(meanwhile, [1, 2]);
    }
}
