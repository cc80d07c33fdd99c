//! Which loop this thread is running, and the wake-ups that wait for the end of its turn.

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
    task::Waker,
};

use crate::inbox::Bell;

#[derive(Clone, Copy)]
struct Running {
    /// The address of its bell.
    bell: usize,
    /// Others need this thread: it is shared by clients, or belongs to tokio.
    is_shared: bool,
}

thread_local! {
    static RUNNING: Cell<Option<Running>> = const { Cell::new(None) };
    static HAS_DEFERRED: Cell<bool> = const { Cell::new(false) };
    static HAS_WOKEN: Cell<bool> = const { Cell::new(false) };
    static DEFERRED: RefCell<Vec<Waker>> = const { RefCell::new(Vec::new()) };
}

/// Marks this thread as running a loop, until it is dropped.
pub(super) struct Entered(Option<Running>);

pub(super) fn enter(bell: &Arc<Bell>, is_shared: bool) -> Entered {
    Entered(RUNNING.replace(Some(Running { bell: Arc::as_ptr(bell).addr(), is_shared })))
}

impl Drop for Entered {
    fn drop(&mut self) {
        wake_deferred();
        RUNNING.set(self.0);
    }
}

pub(crate) fn is_loop() -> bool {
    RUNNING.get().is_some()
}

pub(crate) fn is_shared() -> bool {
    RUNNING.get().is_some_and(|running| running.is_shared)
}

pub(crate) fn is(bell: &Arc<Bell>) -> bool {
    RUNNING.get().is_some_and(|running| running.bell == Arc::as_ptr(bell).addr())
}

/// Wakes `waker` at the end of the handler's turn, or at once outside a handler.
///
/// A thread that is woken for the first answer of a batch often takes the loop's core, and then
/// sleeps again before the second. Woken together, its tasks cost one switch.
pub fn wake_soon(waker: Waker) {
    if is_loop() {
        HAS_DEFERRED.set(true);
        DEFERRED.with_borrow_mut(|deferred| deferred.push(waker));
    } else {
        waker.wake();
    }
}

/// Whether this thread has carried out a deferred wake-up since the last call.
pub(super) fn take_has_woken() -> bool {
    HAS_WOKEN.replace(false)
}

#[inline]
pub(crate) fn wake_deferred() {
    // A waker runs foreign code, which may defer more.
    while HAS_DEFERRED.replace(false) {
        HAS_WOKEN.set(true);
        let mut wakers = DEFERRED.take();
        for waker in wakers.drain(..) {
            waker.wake();
        }
        if !HAS_DEFERRED.get() {
            DEFERRED.set(wakers);
        }
    }
}
