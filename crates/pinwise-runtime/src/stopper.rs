//! How the handlers of one runtime end together.
//!
//! This is all that they share: the shutdown's deadline, the first failure, the count of handshakes,
//! and what `Runtime::join` waits for.

use std::{
    mem,
    sync::{Arc, Mutex},
    thread::JoinHandle,
    time::{Duration, Instant},
};

use event_listener::Event;
use pinwise::{Error, Result, Unreturned};
use pinwise_base::sync::lock;

use crate::{count::Count, inbox::Inbox, time::after};

/// Shuts a [`Runtime`](crate::Runtime) down, from any thread.
#[derive(Clone, Debug)]
pub struct Stopper(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    stop: Mutex<Stop>,
    /// Notified when the last handler has ended.
    emptied: Event,
    handshakes: Count,
    unproven: Count,
}

#[derive(Debug, Default)]
struct Stop {
    deadline: Option<Instant>,
    failure: Option<Error>,
    /// The handlers that have yet to end.
    running: Vec<Arc<Inbox>>,
    unreturned: Vec<Unreturned>,
    /// Threads that have had their last handler, and are about to exit.
    threads: Vec<JoinHandle<()>>,
}

impl Stopper {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    /// Starts a shutdown, and returns at once. Each worker stops listening and taking new commands,
    /// waits up to `timeout` in all for its handler to [drain](crate::Handler::is_drained) and its
    /// loans to come back, and then ends its connections. A second call can only bring the deadline
    /// forward.
    pub fn stop(&self, timeout: Duration) {
        let mut stop = lock(&self.0.stop);
        let deadline = after(Instant::now(), timeout);
        stop.deadline = Some(stop.deadline.map_or(deadline, |earlier| earlier.min(deadline)));
        for inbox in &stop.running {
            inbox.notify();
        }
    }

    pub(crate) fn fail(&self, failure: Error) {
        lock(&self.0.stop).failure.get_or_insert(failure);
        self.stop(Duration::ZERO);
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        lock(&self.0.stop).deadline
    }

    pub(crate) fn failure(&self) -> Option<Error> {
        lock(&self.0.stop).failure.clone()
    }

    /// The unfinished handshakes of all handlers.
    pub(crate) fn handshakes(&self) -> &Count {
        &self.0.handshakes
    }

    /// The accepted connections of all handlers that have yet to show that they are clients.
    pub(crate) fn unproven(&self) -> &Count {
        &self.0.unproven
    }

    pub(crate) fn others_than(&self, own: &Arc<Inbox>) -> Vec<Arc<Inbox>> {
        let running = &lock(&self.0.stop).running;
        running.iter().filter(|inbox| !Arc::ptr_eq(inbox, own)).cloned().collect()
    }

    /// Counts a handler as running until the result is dropped.
    pub(crate) fn enrol(&self, inbox: &Arc<Inbox>) -> Enrolment {
        lock(&self.0.stop).running.push(inbox.clone());
        Enrolment { stopper: self.clone(), inbox: inbox.clone() }
    }

    pub(crate) fn running(&self) -> usize {
        lock(&self.0.stop).running.len()
    }

    /// Whether this thread runs one of the handlers.
    pub(crate) fn runs_here(&self) -> bool {
        lock(&self.0.stop).running.iter().any(|inbox| inbox.is_served_here())
    }

    pub(crate) async fn wait_until_ended(&self) {
        loop {
            // Listen before looking, or an end between the two would be missed.
            let emptied = self.0.emptied.listen();
            if self.running() == 0 {
                return;
            }
            emptied.await;
        }
    }

    /// Joins the threads that have ended with their handlers, which takes no time to speak of.
    pub(crate) fn outcome(&self) -> Result<Vec<Unreturned>> {
        let threads = mem::take(&mut lock(&self.0.stop).threads);
        for thread in threads {
            // A loop's panic has been recorded as a failure already.
            let _ = thread.join();
        }
        let mut stop = lock(&self.0.stop);
        let unreturned = mem::take(&mut stop.unreturned);
        stop.failure.clone().map_or(Ok(unreturned), Err)
    }
}

/// One handler's place in its runtime. The loop drops it last, when the handler's memory is free.
pub(crate) struct Enrolment {
    stopper: Stopper,
    inbox: Arc<Inbox>,
}

impl Enrolment {
    pub(crate) fn stopper(&self) -> &Stopper {
        &self.stopper
    }

    pub(crate) fn report(&self, unreturned: Vec<Unreturned>) {
        lock(&self.stopper.0.stop).unreturned.extend(unreturned);
    }

    /// Has the runtime wait for a thread whose last handler this was.
    pub(crate) fn adopt(&self, thread: JoinHandle<()>) {
        let threads = &mut lock(&self.stopper.0.stop).threads;
        // A server's extra workers may come and go for years.
        threads.retain(|thread| !thread.is_finished());
        threads.push(thread);
    }
}

impl Drop for Enrolment {
    fn drop(&mut self) {
        // This matters only for a handler that never ran: the others have closed their inboxes.
        self.inbox.close(self.stopper.failure());
        let shared = &self.stopper.0;
        let mut stop = lock(&shared.stop);
        stop.running.retain(|inbox| !Arc::ptr_eq(inbox, &self.inbox));
        let is_last = stop.running.is_empty();
        drop(stop);
        if is_last {
            shared.emptied.notify(usize::MAX);
        }
    }
}
