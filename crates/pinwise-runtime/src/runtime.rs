//! Starting and stopping workers' threads.
//!
//! This is the only module that makes threads. The `Stopper` is all that a runtime's workers share.

use std::{
    fmt,
    sync::{Arc, Mutex, Weak, mpsc},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use pinwise::{Device, Error, Result, Unreturned, Worker};
use pinwise_base::sync::lock;
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::{
    Context, Handle, Handler, RuntimeConfig, context::State, event_loop::EventLoop, inbox::Inbox,
    queue::Queue, time::after,
};

/// Workers on one device, each with a thread and a [`Handler`] of its own.
///
/// They end together: by a shutdown, or when one of them fails. Dropping the runtime ends them without
/// waiting for work in flight.
pub struct Runtime {
    device: Device,
    config: RuntimeConfig,
    stopper: Stopper,
    threads: Vec<JoinHandle<Vec<Unreturned>>>,
}

impl Runtime {
    /// A runtime with no workers yet. They are charged to the device's owner, whose budget the first
    /// of them [maintains](pinwise::Budget::maintain).
    pub fn new(device: &Device, config: RuntimeConfig) -> Self {
        let stopper = Stopper(Arc::default());
        Self { device: device.clone(), config, stopper, threads: Vec::new() }
    }

    /// Adds a worker, on the device's next completion vector and the next of the
    /// [cores](RuntimeConfig::cores). `start` runs on this thread: it listens or connects, and makes
    /// the handler.
    pub fn spawn<H: Handler>(
        &mut self,
        start: impl FnOnce(&mut Context<'_>) -> Result<H>,
    ) -> Result<Handle<H::Command>> {
        let index = self.threads.len();
        let config = &self.config;
        if config.max_commands == 0 {
            return Err(Error::invalid_input("a worker needs room for at least 1 command"));
        }
        let vector = index as u32 % self.device.capabilities().completion_vectors;
        let core = config.cores.iter().copied().cycle().nth(index);
        let mut worker = Worker::with_vector(&self.device, vector)?;
        let mut state = State::new(config.clone(), self.stopper.clone())?;
        let handler = start(&mut Context { worker: &mut worker, state: &mut state })?;

        let commands = Arc::new(Queue::new(config.max_commands));
        let handle = Handle { queue: commands.clone(), inbox: state.inbox.clone() };
        lock(&self.stopper.0).inboxes.push(Arc::downgrade(&state.inbox));
        let budget = (index == 0).then(|| self.device.domain().owner().budget().clone());
        let event_loop = EventLoop::new(state, handler, commands, budget);
        // A thread pins itself, and the caller must learn if that fails.
        let (report, pinned) = mpsc::channel();
        let run = move || {
            let result = core.map_or(Ok(()), pin_to);
            let _ = report.send(result.clone());
            result.map(|()| event_loop.run(worker)).unwrap_or_default()
        };
        let thread = (thread::Builder::new().name(format!("pinwise-{index}")).spawn(run))
            .map_err(|cause| Error::os("cannot start a worker's thread", cause))?;
        pinned.recv().unwrap_or(Ok(()))?;
        self.threads.push(thread);
        Ok(handle)
    }

    /// What shuts it down from another thread, such as one that waits for signals.
    pub fn stopper(&self) -> &Stopper {
        &self.stopper
    }

    /// [Stops](Stopper::stop) the workers and [waits](Self::join) for them.
    pub fn shutdown(self, timeout: Duration) -> Result<Vec<Unreturned>> {
        self.stopper.stop(timeout);
        self.join()
    }

    /// Waits until the workers have ended. It returns the first failure, or else the loans that were
    /// still open at the shutdown's deadline.
    pub fn join(mut self) -> Result<Vec<Unreturned>> {
        let unreturned = self.join_threads();
        lock(&self.stopper.0).failure.clone().map_or(Ok(unreturned), Err)
    }

    fn join_threads(&mut self) -> Vec<Unreturned> {
        // A handler may own its runtime's last reference, and its thread cannot wait for itself.
        let others = self.threads.drain(..).filter(|t| t.thread().id() != thread::current().id());
        others.flat_map(|thread| thread.join().unwrap_or_default()).collect()
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.stopper.stop(Duration::ZERO);
        self.join_threads();
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime")
            .field("device", &self.device)
            .field("workers", &self.threads.len())
            .finish()
    }
}

fn pin_to(core: usize) -> Result<()> {
    let mut set = CpuSet::new();
    // `set` would panic beyond that. The kernel refuses the empty set instead.
    if core < CpuSet::MAX_CPU {
        set.set(core);
    }
    sched_setaffinity(None, &set).map_err(|errno| {
        Error::os(format_args!("cannot pin a worker to processor {core}"), errno)
            .with_help("choose among those in Cpus_allowed_list of /proc/self/status")
    })
}

/// Shuts a [`Runtime`] down, from any thread.
#[derive(Clone, Debug)]
pub struct Stopper(Arc<Mutex<Stop>>);

#[derive(Debug, Default)]
struct Stop {
    deadline: Option<Instant>,
    failure: Option<Error>,
    inboxes: Vec<Weak<Inbox>>,
}

impl Stopper {
    /// Starts a shutdown, and returns at once. Each worker stops listening and taking new commands,
    /// waits up to `timeout` in all for its handler to [drain](Handler::is_drained) and its loans to
    /// come back, and then ends its connections. A second call can only bring the deadline forward.
    pub fn stop(&self, timeout: Duration) {
        let mut stop = lock(&self.0);
        let deadline = after(Instant::now(), timeout);
        stop.deadline = Some(stop.deadline.map_or(deadline, |earlier| earlier.min(deadline)));
        for inbox in stop.inboxes.iter().filter_map(Weak::upgrade) {
            inbox.notify();
        }
    }

    pub(crate) fn fail(&self, failure: Error) {
        lock(&self.0).failure.get_or_insert(failure);
        self.stop(Duration::ZERO);
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        lock(&self.0).deadline
    }

    pub(crate) fn failure(&self) -> Option<Error> {
        lock(&self.0).failure.clone()
    }
}
