//! Running loops on threads, and the list of the loops that clients share.
//!
//! This is the only module that makes threads. The list's lock is taken only when a client starts or
//! ends.

use std::{
    sync::{Arc, Mutex, mpsc},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use pinwise::{Error, Result};
use pinwise_base::sync::lock;
use rustix::{
    io::Errno,
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};

use super::{EventLoop, Newcomer, Start, current};
use crate::{hosted::Hosted, inbox::Bell, runtime::Launcher, stopper::Enrolment};

/// The thread of a loop, if it has one.
#[derive(Default)]
pub(super) struct Thread {
    /// The loop has been handed to a thread or to tokio.
    pub(super) has_started: bool,
    handle: Arc<Mutex<Option<JoinHandle<()>>>>,
}

impl Thread {
    /// Has the runtime of the loop's last handler wait for the thread's exit.
    pub(super) fn hand_to(&self, last: &Enrolment) {
        if let Some(handle) = lock(&self.handle).take() {
            last.adopt(handle);
        }
    }
}

impl EventLoop {
    /// Runs the loop, on the `index`th of the cores, until its last handler has ended.
    pub(crate) fn launch(mut self, launcher: &Launcher, index: usize) -> Result<()> {
        #[cfg(feature = "tokio")]
        if let Some(runtime) = &launcher.endpoint.tokio {
            self.thread.has_started = true;
            runtime.spawn(self.into_task());
            return Ok(());
        }
        let core = launcher.config.core(index);
        // Later workers start under load, when nobody is there to be told. So the first checks for all.
        let to_check = if index == 0 { launcher.config.cores.clone() } else { Vec::new() };
        let name = format!("pinwise-{}{index}", if self.is_shared { "c" } else { "" });
        // The thread pins itself, and gets the loop only if it could.
        let (report, pinned) = mpsc::channel();
        let (give, given) = mpsc::channel::<Self>();
        let run = move || {
            let _ = report.send(confine(&to_check).and_then(|()| confine(core.as_slice())));
            if let Ok(event_loop) = given.recv() {
                event_loop.run();
            }
        };
        let handle = (thread::Builder::new().name(name).spawn(run))
            .map_err(|cause| Error::os("cannot start a worker's thread", cause))?;
        if core.is_some() {
            pinned.recv().unwrap_or(Ok(()))?;
        }
        *lock(&self.thread.handle) = Some(handle);
        self.thread.has_started = true;
        let _ = give.send(self);
        Ok(())
    }

    fn run(mut self) {
        let _entered = current::enter(&self.bell, self.is_shared);
        loop {
            let worked = self.turn();
            if self.is_over() {
                return;
            } else if worked {
                let now = Instant::now();
                self.spin.note_work(now);
                if !current::take_has_woken() {
                    self.spin.keep_core(now);
                }
            } else if !self.spin.goes_on(self.now) {
                self.sleep();
                self.spin.note_sleep(self.now);
            }
        }
    }
}

/// Confines this thread to `cores`, if there are any, and fails unless it may run on each of them.
///
/// Only trying tells: a core that is outside the inherited mask, as an isolated one is, may be allowed.
fn confine(cores: &[usize]) -> Result<()> {
    let Some(&first) = cores.first() else { return Ok(()) };
    let refusal = |core: usize, errno: Errno| {
        Error::os(format_args!("cannot pin a worker to processor {core}"), errno)
            .with_help("choose among those in Cpus_allowed_list of /proc/self/status")
    };
    let mut set = CpuSet::new();
    for &core in cores {
        // `set` would panic.
        if core >= CpuSet::MAX_CPU {
            return Err(refusal(core, Errno::INVAL));
        }
        set.set(core);
    }
    // The kernel leaves out those that it does not allow, and fails only if none is left.
    let granted = sched_setaffinity(None, &set).and_then(|()| sched_getaffinity(None));
    let granted = granted.map_err(|errno| refusal(first, errno))?;
    match cores.iter().find(|&&core| !granted.is_set(core)) {
        Some(&core) => Err(refusal(core, Errno::INVAL)),
        None => Ok(()),
    }
}

/// Clients share a loop only if they agree on all of this.
#[derive(Clone, PartialEq)]
struct Kind {
    endpoint: u64,
    cores: Vec<usize>,
    spin: Option<Duration>,
    #[cfg(feature = "tokio")]
    tokio: Option<tokio::runtime::Id>,
}

struct SharedLoop {
    kind: Kind,
    /// Its number among the loops of its kind.
    index: usize,
    bell: Arc<Bell>,
    /// Its handlers, with those that are on their way to it.
    handlers: usize,
}

static SHARED: Mutex<Vec<SharedLoop>> = Mutex::new(Vec::new());

/// A place on a shared loop, which keeps that loop running until a handler is [sent](Self::send).
pub(crate) struct Place {
    bell: Arc<Bell>,
}

impl Place {
    pub(crate) fn bell(&self) -> &Arc<Bell> {
        &self.bell
    }

    pub(crate) fn send(self, hosted: Box<Hosted>, start: Start) {
        self.bell.send(Newcomer { hosted, start });
    }
}

/// Takes a place on a new loop while there may be more, and else on the one with the fewest handlers.
pub(crate) fn join_shared(launcher: &Launcher) -> Result<Place> {
    let Launcher { endpoint, config, .. } = launcher;
    let kind = Kind {
        endpoint: endpoint.group(),
        cores: config.cores.clone(),
        spin: config.spin,
        #[cfg(feature = "tokio")]
        tokio: endpoint.tokio.as_ref().map(tokio::runtime::Handle::id),
    };

    let mut shared = lock(&SHARED);
    let taken: Vec<_> = shared.iter().filter(|it| it.kind == kind).map(|it| it.index).collect();
    // The first loop is always allowed, and counting the cores takes as long as to start it.
    let cores = || if taken.is_empty() { 1 } else { endpoint.parallelism() };
    let limit = config.chosen_workers().unwrap_or_else(cores);
    let Some(index) = (0..limit).find(|index| !taken.contains(index)) else {
        let loops = shared.iter_mut().filter(|it| it.kind == kind && it.index < limit);
        let emptiest = loops.min_by_key(|it| it.handlers).expect("the limit is at least 1");
        emptiest.handlers += 1;
        return Ok(Place { bell: emptiest.bell.clone() });
    };
    let event_loop = EventLoop::new(launcher, index, true)?;
    let bell = event_loop.bell.clone();
    shared.push(SharedLoop { kind, index, bell: bell.clone(), handlers: 1 });
    // A loop that cannot start takes itself off the list, and fails those who have joined it since.
    drop(shared);
    event_loop.launch(launcher, index)?;
    Ok(Place { bell })
}

/// Gives up a handler's place, and says whether it was the last. Then no other can be taken.
pub(super) fn leave_shared(bell: &Arc<Bell>) -> bool {
    let mut shared = lock(&SHARED);
    let Some(at) = shared.iter().position(|it| Arc::ptr_eq(&it.bell, bell)) else { return true };
    shared[at].handlers -= 1;
    let is_last = shared[at].handlers == 0;
    if is_last {
        shared.swap_remove(at);
    }
    is_last
}

pub(super) fn forget_shared(bell: &Arc<Bell>) {
    lock(&SHARED).retain(|it| !Arc::ptr_eq(&it.bell, bell));
}
