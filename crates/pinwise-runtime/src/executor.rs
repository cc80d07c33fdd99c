//! Telling a blocking call that would stop the very loop that it waits for.
//!
//! A loop that is a task needs its tokio runtime's threads. `block_on` cannot see what its future waits
//! for, so it marks the thread, and whatever waits for a loop asks that loop's `Executor`.

use std::cell::Cell;

use pinwise::Result;

use crate::Endpoint;

thread_local! {
    static IS_BLOCKING: Cell<bool> = const { Cell::new(false) };
}

/// Marks this thread as being in a blocking call, until it is dropped.
pub(crate) struct Blocking {
    was_blocking: bool,
}

impl Blocking {
    pub(crate) fn begin() -> Self {
        Self { was_blocking: IS_BLOCKING.replace(true) }
    }
}

impl Drop for Blocking {
    fn drop(&mut self) {
        IS_BLOCKING.set(self.was_blocking);
    }
}

/// What runs an endpoint's loops: a tokio runtime, or else threads of their own.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Executor {
    #[cfg(feature = "tokio")]
    tokio: Option<tokio::runtime::Id>,
}

#[cfg(not(feature = "tokio"))]
impl Executor {
    pub(crate) fn of(_: &Endpoint) -> Self {
        Self {}
    }

    pub(crate) fn check_wait(self) -> Result<()> {
        Ok(())
    }
}

#[cfg(feature = "tokio")]
impl Executor {
    pub(crate) fn of(endpoint: &Endpoint) -> Self {
        Self { tokio: endpoint.tokio.as_ref().map(tokio::runtime::Handle::id) }
    }

    /// Fails within a blocking call on a thread that the loops need.
    #[inline]
    pub(crate) fn check_wait(self) -> Result<()> {
        match self.tokio {
            Some(runtime) if IS_BLOCKING.get() && runs_tasks_of(runtime) => {
                let message = "cannot block a thread of the tokio runtime that is to run the call";
                let help = "await the call's `_async` form, or make the call in `spawn_blocking`";
                Err(pinwise::Error::invalid_input(message).with_help(help))
            }
            _ => Ok(()),
        }
    }
}

/// Whether this thread is one that runs the tasks of `runtime`.
#[cfg(feature = "tokio")]
fn runs_tasks_of(runtime: tokio::runtime::Id) -> bool {
    use std::{
        pin::pin,
        sync::{
            Arc,
            atomic::{AtomicBool, Ordering::Relaxed},
        },
        task::{Context, Wake, Waker},
    };

    #[derive(Default)]
    struct Probe(AtomicBool);

    impl Wake for Probe {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Relaxed);
        }
    }

    if !tokio::runtime::Handle::try_current().is_ok_and(|current| current.id() == runtime) {
        return false;
    }
    // The runtime is also current in `spawn_blocking` and `block_in_place`, which may block. There a
    // yield wakes its caller at once, where a scheduler leaves that until it has run its other tasks.
    let probe = Arc::new(Probe::default());
    let waker = Waker::from(probe.clone());
    let _ = pin!(tokio::task::yield_now()).poll(&mut Context::from_waker(&waker));
    !probe.0.load(Relaxed)
}
