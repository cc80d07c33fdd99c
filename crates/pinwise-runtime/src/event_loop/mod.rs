//! One thread's loop: poll the workers, give each handler that has an input its turn, spin a little,
//! sleep.
//!
//! | Module | Job |
//! |---|---|
//! | `workers` | One `Worker` for each card, and which handler each connection belongs to |
//! | `sleep` | The descriptors and the time that end a sleep |
//! | `spin` | Whether to poll on, or to sleep |
//! | `threads`, `tokio` | Running a loop, and finding the one that a client shares |
//!
//! The loop is the only code that polls a CQ or sleeps. It reads the clock once a turn, and
//! `Context::now` gives that time. A handler with nothing to do costs a turn nothing.

pub(crate) mod current;
mod sleep;
mod threads;
#[cfg(feature = "tokio")]
mod tokio;
mod workers;

use std::{
    collections::BTreeSet,
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::{Duration, Instant},
};

use pinwise::{DeviceEvent, Error, ErrorKind, Event, Result};
pub(crate) use pinwise_base::spin::Spin;

use self::threads::Thread;
pub(crate) use self::{sleep::SourceId, threads::join_shared, workers::LoopWorkers};
use crate::{
    hosted::Hosted,
    inbox::Bell,
    runtime::{Launcher, panicked},
    stopper::Enrolment,
};

/// How often pools age and budgets are maintained, and the longest sleep.
const UPKEEP: Duration = Duration::from_secs(1);
/// A worker that reports this many events at once may have more.
const FULL_BATCH: usize = 64;

/// A handler on its way to a shared loop, with what starts it there.
pub(crate) struct Newcomer {
    hosted: Box<Hosted>,
    start: Start,
}

type Start = Box<dyn FnOnce(&mut Hosted, &mut LoopWorkers) -> Result<()> + Send>;

/// A loop's handlers, by their keys.
#[derive(Default)]
struct Handlers {
    table: Vec<Option<Box<Hosted>>>,
    count: usize,
    /// Those that get the next turn.
    active: Vec<usize>,
    /// When each of the others needs one.
    alarms: BTreeSet<(Instant, usize)>,
    /// Those that have listeners, descriptors or receives, which a sleep must see to.
    attended: BTreeSet<usize>,
    /// Those that have had work since they were last trimmed.
    untrimmed: Vec<usize>,
}

impl Handlers {
    /// Gives a handler the next turn.
    #[inline]
    fn activate(&mut self, key: usize) -> Option<&mut Hosted> {
        let hosted = self.table.get_mut(key)?.as_deref_mut()?;
        if !mem::replace(&mut hosted.is_active, true) {
            self.active.push(key);
        }
        Some(hosted)
    }

    /// Gives a handler no more turns until it has an input, or its time has come.
    fn deactivate(&mut self, key: usize) {
        let Some(Some(hosted)) = self.table.get_mut(key) else { return };
        hosted.is_active = false;
        let alarm = hosted.next_turn();
        if alarm != hosted.alarm {
            if let Some(old) = mem::replace(&mut hosted.alarm, alarm) {
                self.alarms.remove(&(old, key));
            }
            self.alarms.extend(alarm.map(|alarm| (alarm, key)));
        }
    }

    fn activate_due(&mut self, now: Instant) {
        while let Some(&(_, key)) = self.alarms.first().filter(|&&(at, _)| at <= now) {
            self.alarms.pop_first();
            if let Some(hosted) = self.activate(key) {
                hosted.alarm = None;
            }
        }
    }

    /// Trims those that have been quiet for a while, so that an idle one is small whatever its past.
    fn trim_quiet(&mut self, now: Instant) {
        self.untrimmed.retain(|&key| {
            let Some(hosted) = &mut self.table[key] else { return false };
            if hosted.worked_at.take_if(|at| now >= *at + UPKEEP).is_some() {
                hosted.trim();
            }
            hosted.worked_at.is_some()
        });
    }

    fn insert(&mut self, hosted: Box<Hosted>) {
        let key = hosted.key();
        self.table.resize_with(self.table.len().max(key + 1), || None);
        self.table[key] = Some(hosted);
        self.count += 1;
        self.activate(key);
    }

    fn remove(&mut self, key: usize) -> Option<Box<Hosted>> {
        let hosted = self.table.get_mut(key)?.take()?;
        self.count -= 1;
        self.attended.remove(&key);
        self.untrimmed.retain(|&other| other != key);
        if let Some(alarm) = hosted.alarm {
            self.alarms.remove(&(alarm, key));
        }
        Some(hosted)
    }
}

pub(crate) struct EventLoop {
    // Handlers are dropped before the workers that they use.
    handlers: Handlers,
    workers: LoopWorkers,
    bell: Arc<Bell>,
    now: Instant,
    spin: Spin,
    /// When a loop that does not sleep next looks at its listeners and parked workers.
    next_glance: Instant,
    next_upkeep: Instant,
    /// Scratch for one turn.
    keys: Vec<usize>,
    is_shared: bool,
    thread: Thread,
    /// That of the last handler. It is given up when all else of the loop has gone.
    last: Option<Enrolment>,
}

impl EventLoop {
    pub(crate) fn new(launcher: &Launcher, index: usize, is_shared: bool) -> Result<Self> {
        let now = Instant::now();
        Ok(Self {
            handlers: Handlers::default(),
            workers: LoopWorkers::new(index),
            bell: Bell::new(launcher.endpoint.has_threads())?,
            now,
            spin: Spin::new(launcher.config.spin, now),
            next_glance: now,
            next_upkeep: now + UPKEEP,
            keys: Vec::new(),
            is_shared,
            thread: Thread::default(),
            last: None,
        })
    }

    pub(crate) fn bell(&self) -> &Arc<Bell> {
        &self.bell
    }

    /// Starts the only handler of a loop that is not running yet.
    pub(crate) fn host(
        &mut self,
        mut hosted: Box<Hosted>,
        start: impl FnOnce(&mut Hosted, &mut LoopWorkers) -> Result<()>,
    ) -> Result<()> {
        start(&mut hosted, &mut self.workers)?;
        self.handlers.insert(hosted);
        Ok(())
    }

    fn welcome(&mut self, Newcomer { mut hosted, start }: Newcomer) {
        let started = catch_unwind(AssertUnwindSafe(|| start(&mut hosted, &mut self.workers)));
        if let Err(error) = started.unwrap_or_else(|panic| Err(panicked(&*panic))) {
            hosted.end(&mut self.workers, Some(error));
        }
        self.handlers.insert(hosted);
    }

    /// Whether its last handler has gone.
    fn is_over(&self) -> bool {
        self.last.is_some()
    }

    /// Takes each kind of input once, and says whether a handler was given any, or a peer was served.
    fn turn(&mut self) -> bool {
        let mut has_failed = false;
        let mut has_served = false;
        for at in 0..self.workers.hot.len() {
            let slot = self.workers.hot[at];
            self.gather(slot);
            has_served |= self.workers.slots[slot].worker.take_served();
            has_failed |= self.workers.slots[slot].failure.is_some();
        }
        let now = Instant::now();
        self.now = now;
        if has_failed {
            self.give_up_failed_workers();
        }
        if let Some(newcomers) = self.bell.answer(&mut self.keys) {
            // Another thread is likely to be waiting for what follows.
            self.spin.warm_up();
            for newcomer in newcomers {
                self.welcome(newcomer);
            }
            for key in self.keys.drain(..) {
                self.handlers.activate(key);
            }
        }
        self.handlers.activate_due(now);
        if now >= self.next_glance {
            self.glance();
        }
        let worked = self.run_active() || has_served;
        current::wake_deferred();
        worked
    }

    /// Hands a worker's events to their handlers.
    ///
    /// All that has arrived is taken before any is handled, so that receive pools see the size of a
    /// burst, and no credit is granted for a message that was sent before.
    #[inline]
    fn gather(&mut self, index: usize) {
        let mut taken = 0;
        loop {
            let slot = &mut self.workers.slots[index];
            let event = match slot.worker.poll() {
                Ok(Some(event)) => event,
                Ok(None) => return,
                Err(error) => {
                    slot.failure.get_or_insert(error);
                    return;
                }
            };
            let key = match &event {
                Event::Completed(done) => slot.route(done.connection()),
                Event::Connected(id) | Event::Writable(id) | Event::Closed(id, _) => {
                    slot.route(*id)
                }
                Event::Device(event) => {
                    self.spread(index, *event);
                    None
                }
                _ => slot.sole_user(),
            };
            if let Some(hosted) = key.and_then(|key| self.handlers.activate(key)) {
                hosted.admit(&mut self.workers, index, event);
            }
            taken += 1;
            if taken < FULL_BATCH && self.workers.slots[index].worker.queued_events() == 0 {
                return;
            }
        }
    }

    /// Tells all of a worker's handlers what has happened to its device.
    #[cold]
    fn spread(&mut self, index: usize, event: DeviceEvent) {
        let slot = &mut self.workers.slots[index];
        if event == DeviceEvent::Fatal {
            let message = format!("{} has failed or was removed", slot.worker.device().name());
            let failure = Error::new(ErrorKind::System, message).with_help("see the kernel's log");
            slot.failure.get_or_insert(failure);
            return;
        }
        for key in slot.users.clone() {
            if let Some(hosted) = self.handlers.activate(key) {
                hosted.admit(&mut self.workers, index, Event::Device(event));
            }
        }
    }

    /// Takes every handler off the workers whose devices have failed, which ends those workers.
    #[cold]
    fn give_up_failed_workers(&mut self) {
        let slots = self.workers.slots.iter();
        let failed = slots.filter_map(|(index, slot)| Some((index, slot.failure.clone()?)));
        for (index, cause) in failed.collect::<Vec<_>>() {
            let Some(slot) = self.workers.slots.get(index) else { continue };
            let users = slot.users.clone();
            let device = slot.worker.device().name();
            tracing::warn!(device, error = %cause, "lost a device");
            // Each step may make the worker report more: flushed requests, then revoked loans.
            for step in [
                Hosted::close_all_on,
                Hosted::report_closed,
                Hosted::forget_all_on,
                Hosted::abandon,
            ] {
                for &key in &users {
                    if let Some(hosted) = self.handlers.activate(key) {
                        step(hosted, &mut self.workers, index, &cause);
                    }
                }
                // The last of its users may have ended, and the worker with it.
                if self.workers.slots.get(index).is_none_or(|slot| slot.failure.is_none()) {
                    break;
                }
                self.gather(index);
            }
        }
    }

    fn run_active(&mut self) -> bool {
        let mut worked = false;
        let mut at = 0;
        while let Some(&key) = self.handlers.active.get(at) {
            let Some(Some(hosted)) = self.handlers.table.get_mut(key) else {
                self.handlers.active.swap_remove(at);
                continue;
            };
            let had_work = hosted.turn(&mut self.workers, self.now);
            worked |= had_work;
            if had_work && hosted.worked_at.replace(self.now).is_none() {
                self.handlers.untrimmed.push(key);
            }
            if !hosted.is_attended && hosted.needs_attention() {
                hosted.is_attended = true;
                self.handlers.attended.insert(key);
            }
            if hosted.is_gone() {
                self.handlers.active.swap_remove(at);
                self.dismiss(key);
            } else if had_work || hosted.is_polled() {
                at += 1;
            } else {
                self.handlers.active.swap_remove(at);
                self.handlers.deactivate(key);
            }
        }
        worked
    }

    /// Frees all that an ended handler had, and only then lets its runtime know.
    #[cold]
    fn dismiss(&mut self, key: usize) {
        let Some(hosted) = self.handlers.remove(key) else { return };
        let slots = hosted.slots();
        let enrolment = hosted.dissolve();
        for &slot in &slots {
            self.workers.leave(slot, key);
            // A worker that others still use frees what was dropped when it is next polled.
            if self.workers.slots.contains(slot) {
                self.gather(slot);
            }
        }
        self.bell.release_key(key);
        if !self.is_shared || threads::leave_shared(&self.bell) {
            self.last = Some(enrolment);
        }
    }

    /// Does what is due once a second.
    fn upkeep(&mut self) {
        self.next_upkeep = self.now + UPKEEP;
        self.handlers.trim_quiet(self.now);
        for key in self.handlers.attended.clone() {
            if let Some(hosted) = self.handlers.activate(key) {
                hosted.upkeep(&mut self.workers, self.now);
            }
        }
        // A loop's handlers all have the same cards.
        if let Some(hosted) = self.handlers.table.iter().flatten().next() {
            hosted.state.endpoint.cards().maintain();
        }
        // A budget ignores all calls but the first of a period, however many loops it has.
        for (_, slot) in &self.workers.slots {
            slot.worker.device().domain().owner().budget().maintain_every(UPKEEP / 2);
        }
    }

    /// Ends every handler, as the loop cannot go on.
    #[cold]
    fn fail(&mut self, failure: &Error) {
        for hosted in self.handlers.table.iter_mut().flatten() {
            hosted.end(&mut self.workers, Some(failure.clone()));
        }
        for key in 0..self.handlers.table.len() {
            self.handlers.activate(key);
        }
    }
}

/// A loop that still has handlers has never run, has panicked, or was a task of a tokio runtime that
/// has shut down.
impl Drop for EventLoop {
    fn drop(&mut self) {
        if self.is_shared {
            threads::forget_shared(&self.bell);
        }
        let newcomers = self.bell.close();
        if self.thread.has_started && !self.is_over() {
            let failure = Error::new(ErrorKind::Disconnected, "the worker's loop has gone");
            self.fail(&failure);
            for mut newcomer in newcomers {
                newcomer.hosted.end(&mut self.workers, Some(failure.clone()));
            }
        }
        if let Some(last) = &self.last {
            self.thread.hand_to(last);
        }
    }
}
