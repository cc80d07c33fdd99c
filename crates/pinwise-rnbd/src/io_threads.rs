//! The threads that do one export's I/O, and the one that syncs it.
//!
//! A change that must be durable goes on from its I/O thread to the syncing one, where a single sync
//! serves all that have gathered during the last (group commit).
//!
//! The server's workers only queue jobs and wake a thread. Every call that may block is made here.

use std::{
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
use rustix::io::Errno;

use crate::{
    Backend,
    session_queues::{SessionKey, SessionQueues},
    thin,
    wire::{self, Io, Op},
};

/// The right to write an export. It is taken while it has clones: the session holds one, and so does each of
/// its requests. So the next writer is let in only once the last one's writes have ended.
pub(crate) type WriterSlot = Arc<()>;

pub(crate) struct Job {
    pub(crate) io: Io,
    pub(crate) offset: u64,
    pub(crate) request: Request,
    pub(crate) writer_slot: Option<WriterSlot>,
}

/// A job that is answered after the next sync.
struct Unsynced {
    job: Job,
    /// How many syncs had failed before it began.
    failures: u64,
}

/// A handle on the syncing thread.
#[derive(Clone)]
struct Syncer {
    waiting: Sender<Unsynced>,
    /// How many of its syncs have failed.
    failures: Arc<AtomicU64>,
}

impl Job {
    fn run(self, backend: &dyn Backend, size: u64, syncer: &Syncer, export: &str) {
        // Before the change begins: see `sync_in_batches`.
        let failures = syncer.failures.load(SeqCst);
        let Self { io, offset, ref request, .. } = self;
        let done = match io.op {
            Op::Read => backend.read(offset, request.data()),
            Op::Write => backend.write(offset, request.data()),
            Op::Discard if io.len > 0 => backend.discard(offset, io.len.into()),
            Op::WriteZeroes if io.len > 0 => backend.write_zeroes(offset, io.len.into()),
            Op::ZeroThinly if io.len > 0 => backend.zero_thinly(offset, io.len.into()),
            Op::Map => thin::map(backend, offset, size)
                .and_then(|extents| request.data().write_at(0, &wire::emit_map(&extents))),
            Op::Checksum => thin::checksum(backend, offset, io.len as usize)
                .and_then(|sum| request.data().write_at(0, &sum.to_le_bytes())),
            _ => Ok(()),
        };
        match &done {
            // A backend need not have checksums.
            Err(error)
                if io.op == Op::Checksum && error.raw_os_error() == Some(libc::EOPNOTSUPP) => {}
            Err(error) => log_failure(export, error),
            Ok(()) => {}
        }
        match done {
            Ok(()) if io.fua && io.op.is_change() => {
                let _ = syncer.waiting.send(Unsynced { job: self, failures });
            }
            done => self.finish(done),
        }
    }

    fn finish(self, done: Result<()>) {
        // First, so that a client that has its answer and closes can be followed by another at once.
        drop(self.writer_slot);
        self.request.respond(done);
    }
}

#[derive(Default)]
struct State {
    /// At most one for each of the server's chunks.
    jobs: SessionQueues<Job>,
    asleep: usize,
    /// A thread has been woken, and has yet to look.
    is_waking: bool,
    closed: bool,
}

/// One thread is woken at a time, and wakes the next if it leaves a job behind. So no job waits for a slow
/// one while a thread is free, and a batch of quick ones wakes few.
#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    wakeup: Condvar,
}

impl Queue {
    fn wake_one(&self, mut state: MutexGuard<'_, State>) {
        if !state.jobs.is_empty() && state.asleep > 0 && !state.is_waking {
            state.is_waking = true;
            drop(state);
            self.wakeup.notify_one();
        }
    }

    fn next(&self) -> Option<Job> {
        let mut state = lock(&self.state);
        while state.jobs.is_empty() && !state.closed {
            state.asleep += 1;
            state = self.wakeup.wait(state).unwrap_or_else(PoisonError::into_inner);
            state.asleep -= 1;
            state.is_waking = false;
        }
        let job = state.jobs.pop();
        self.wake_one(state);
        job
    }
}

/// One export's threads. They end after it is dropped, once their jobs are done.
pub(crate) struct IoThreadPool {
    queue: Arc<Queue>,
    syncer: Syncer,
}

impl IoThreadPool {
    pub(crate) fn start(
        backend: &Arc<dyn Backend>,
        size: u64,
        threads: usize,
        export: &str,
    ) -> Result<Self> {
        let export = Arc::<str>::from(export);
        let synced_export = export.clone();
        let (sender, waiting) = mpsc::channel();
        let syncer = Syncer { waiting: sender, failures: Arc::default() };
        let synced = backend.clone();
        let failures = syncer.failures.clone();
        let pool = Self { queue: Arc::default(), syncer };
        spawn("pinwise-sync", move || {
            sync_in_batches(&*synced, &waiting, &failures, &synced_export)
        })?;
        for _ in 0..threads {
            let queue = pool.queue.clone();
            let syncer = pool.syncer.clone();
            let backend = backend.clone();
            let export = export.clone();
            spawn("pinwise-disk", move || {
                while let Some(job) = queue.next() {
                    catch_panic(|| job.run(&*backend, size, &syncer, &export));
                }
            })?;
        }
        Ok(pool)
    }

    /// Queues a job, for the next [`wake`](Self::wake).
    pub(crate) fn push(&self, session: SessionKey, job: Job) {
        match job.io.op {
            Op::Flush => {
                let failures = self.syncer.failures.load(SeqCst);
                let _ = self.syncer.waiting.send(Unsynced { job, failures });
            }
            _ => {
                // A map names no length, and may take as long as the largest request.
                let bytes = if job.io.op == Op::Map { usize::MAX } else { job.io.len as usize };
                lock(&self.queue.state).jobs.push(session, job, bytes);
            }
        }
    }

    pub(crate) fn wake(&self) {
        self.queue.wake_one(lock(&self.queue.state));
    }
}

impl Drop for IoThreadPool {
    fn drop(&mut self) {
        lock(&self.queue.state).closed = true;
        self.queue.wakeup.notify_all();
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
    export: &str,
) {
    let mut batch = Vec::new();
    let mut last_failure = Ok(());
    for first in waiting {
        batch.push(first);
        batch.extend(waiting.try_iter());
        let synced = catch_unwind(AssertUnwindSafe(|| backend.sync()))
            .unwrap_or_else(|_| Err(Error::os("a sync has panicked", Errno::IO)));
        if let Err(error) = &synced {
            log_failure(export, error);
            last_failure = synced;
            failures.fetch_add(1, SeqCst);
        }
        let failed = failures.load(SeqCst);
        for Unsynced { job, failures } in batch.drain(..) {
            job.finish(if failures == failed { Ok(()) } else { last_failure.clone() });
        }
    }
}

fn log_failure(export: &str, error: &Error) {
    tracing::warn!(export, %error, "a disk has failed");
}

/// A panic drops the work's requests, which answers them with EIO.
fn catch_panic(work: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(work));
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    (thread::Builder::new().name(name.into()).spawn(work).map(drop))
        .map_err(|cause| Error::os("cannot start a disk's thread", cause))
}
