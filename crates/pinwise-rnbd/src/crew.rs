//! The threads that do one export's I/O, and the one that syncs it.
//!
//! A change that must be durable goes on from its I/O thread to the syncing one, where a single sync
//! serves all that have gathered during the last (group commit).

use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering::SeqCst},
        mpsc::{self, Receiver, Sender},
    },
    thread,
};

use pinwise::{Error, Result};
use pinwise_base::sync::lock;
use pinwise_rtrs::Request;

use crate::{
    Backend,
    failures::FailureLog,
    refusal,
    wire::{Io, Op},
};

/// A writer's place on an export. It is counted by its clones: the session has one, and so has each of its
/// requests, so the next writer is let in only once the last one's writes have landed.
pub(crate) type Seat = Arc<()>;

pub(crate) struct Job {
    pub(crate) io: Io,
    pub(crate) offset: u64,
    pub(crate) request: Request,
    pub(crate) seat: Option<Seat>,
}

/// A job that is answered after the next sync.
struct Unsynced {
    job: Job,
    /// How many syncs had failed before it began.
    failures: u64,
}

/// The way to the syncing thread.
#[derive(Clone)]
struct Syncer {
    waiting: Sender<Unsynced>,
    /// How many of its syncs have failed.
    failures: Arc<AtomicU64>,
}

impl Job {
    fn run(self, backend: &dyn Backend, syncer: &Syncer, log: &FailureLog) {
        let failures = syncer.failures.load(SeqCst);
        let Self { io, offset, ref request, .. } = self;
        let done = match io.op {
            Op::Read => backend.read(offset, request.data()),
            Op::Write => backend.write(offset, request.data()),
            Op::Discard if io.len > 0 => backend.discard(offset, io.len.into()),
            Op::WriteZeroes if io.len > 0 => backend.write_zeroes(offset, io.len.into()),
            _ => Ok(()),
        };
        if let Err(error) = &done {
            log.record(error);
        }
        match done {
            Ok(()) if io.fua && io.op.is_change() => {
                let _ = syncer.waiting.send(Unsynced { job: self, failures });
            }
            done => self.finish(done),
        }
    }

    fn finish(self, done: Result<()>) {
        drop(self.seat);
        self.request.respond(done);
    }
}

#[derive(Default)]
struct State {
    /// At most one for each of the server's chunks.
    jobs: VecDeque<Job>,
    asleep: usize,
    /// A thread has been woken, and has yet to look.
    called: bool,
    closed: bool,
}

/// One thread is woken at a time, and wakes the next if it leaves a job behind. So no job waits for a slow
/// one while a thread is free, and a batch of quick ones wakes few.
#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    bell: Condvar,
}

impl Queue {
    fn call(&self, mut state: MutexGuard<'_, State>) {
        if !state.jobs.is_empty() && state.asleep > 0 && !state.called {
            state.called = true;
            drop(state);
            self.bell.notify_one();
        }
    }

    fn next(&self) -> Option<Job> {
        let mut state = lock(&self.state);
        while state.jobs.is_empty() && !state.closed {
            state.asleep += 1;
            state = self.bell.wait(state).unwrap_or_else(PoisonError::into_inner);
            state.asleep = state.asleep - 1;
            state.called = false;
        }
        let job = state.jobs.pop_front();
        self.call(state);
        job
    }
}

/// Its threads end after it, once their jobs are done.
pub(crate) struct Crew {
    queue: Arc<Queue>,
    syncer: Syncer,
}

impl Crew {
    pub(crate) fn start(
        backend: &Arc<dyn Backend>,
        threads: usize,
        log: FailureLog,
    ) -> Result<Self> {
        let log = Arc::new(log);
        let sync_log = log.clone();
        let (sender, waiting) = mpsc::channel();
        let syncer = Syncer { waiting: sender, failures: Arc::default() };
        let synced = backend.clone();
        let failures = syncer.failures.clone();
        let crew = Self { queue: Arc::default(), syncer };
        spawn("pinwise-sync", move || sync_in_batches(&*synced, &waiting, &failures, &sync_log))?;
        for _ in 0..threads {
            let queue = crew.queue.clone();
            let syncer = crew.syncer.clone();
            let backend = backend.clone();
            let log = log.clone();
            spawn("pinwise-disk", move || {
                while let Some(job) = queue.next() {
                    survive(|| job.run(&*backend, &syncer, &log));
                }
            })?;
        }
        Ok(crew)
    }

    /// Queues a job, for the next [`wake`](Self::wake).
    pub(crate) fn push(&self, job: Job) {
        match job.io.op {
            Op::Flush => {
                let failures = self.syncer.failures.load(SeqCst);
                let _ = self.syncer.waiting.send(Unsynced { job, failures });
            }
            _ => lock(&self.queue.state).jobs.push_back(job),
        }
    }

    pub(crate) fn wake(&self) {
        self.queue.call(lock(&self.queue.state));
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        lock(&self.queue.state).closed = true;
        self.queue.bell.notify_all();
    }
}

/// Each sync serves all who asked before it began.
///
/// A sync that fails may have lost a change that ran beside it, and Linux reports such a loss only once. So
/// that change fails too, even if its own sync succeeds.
fn sync_in_batches(
    backend: &dyn Backend,
    waiting: &Receiver<Unsynced>,
    failures: &AtomicU64,
    log: &FailureLog,
) {
    let mut batch = Vec::new();
    let mut last_failure = Ok(());
    for first in waiting {
        batch.push(first);
        batch.extend(waiting.try_iter());
        let synced = catch_unwind(AssertUnwindSafe(|| backend.sync()))
            .unwrap_or_else(|_| Err(refusal("a sync has panicked", libc::EIO)));
        if let Err(error) = &synced {
            log.record(error);
            last_failure = synced;
            failures.fetch_add(1, SeqCst);
        }
        let failed = failures.load(SeqCst);
        for Unsynced { job, failures } in batch.drain(..) {
            job.finish(if failures == failed { Ok(()) } else { last_failure.clone() });
        }
    }
}

/// A panic drops the work's requests, which answers them with EIO.
fn survive(work: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(work));
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    (thread::Builder::new().name(name.into()).spawn(work).map(drop))
        .map_err(|cause| Error::os("cannot start a disk's thread", cause))
}
