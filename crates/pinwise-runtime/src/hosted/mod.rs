//! One handler in a loop, from its start to its end.
//!
//! The loop knows its handlers only as `Hosted`, whatever their types. An error or a panic in one is
//! caught here, and ends that handler's runtime and no other. `turn` has the calls of the handler.

mod turn;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::{Duration, Instant},
};

use pinwise::{ConnectionId, Device, Error, Event, Result, Unreturned};

pub(crate) use self::turn::Commands;
use self::turn::{Driver, Input, Typed};
use crate::{
    Context, Handler, Message,
    context::{NO_WORKER, State},
    event_loop::LoopWorkers,
    runtime::panicked,
    stopper::Enrolment,
};

/// The longest sleep in a shutdown: a loan that another thread drops does not wake the handler.
const SHUTDOWN_POLL: Duration = Duration::from_millis(20);
/// The longest wait for the connections of an ended handler to close. A device takes a second at most.
const CLOSING: Duration = Duration::from_secs(2);
/// A server's extra worker may end once it has had no connection for this long.
const RETIRE_AFTER: Duration = Duration::from_secs(5);

pub(crate) struct Hosted {
    /// None before it has started, and once it has ended.
    driver: Option<Box<dyn Driver>>,
    /// What has arrived for the next turn, each with its worker.
    inputs: Vec<(usize, Input)>,
    pub(crate) state: State,
    /// It has ended, and waits until then for its connections on shared workers to close.
    closing_until: Option<Instant>,
    // The loop's own marks.
    pub(crate) is_active: bool,
    pub(crate) is_attended: bool,
    pub(crate) alarm: Option<Instant>,
    /// When it last had work, unless it has been trimmed since.
    pub(crate) worked_at: Option<Instant>,
    /// Last, so that the runtime learns of the end when all else has been freed.
    enrolment: Enrolment,
}

impl Hosted {
    pub(crate) fn new(state: State) -> Box<Self> {
        Box::new(Self {
            driver: None,
            inputs: Vec::new(),
            closing_until: None,
            is_active: false,
            is_attended: false,
            alarm: None,
            worked_at: None,
            enrolment: state.stopper.enrol(&state.inbox),
            state,
        })
    }

    /// Its place in the loop.
    pub(crate) fn key(&self) -> usize {
        self.state.inbox.key()
    }

    /// Makes the handler, with `device` as its home.
    pub(crate) fn start<H: Handler>(
        &mut self,
        workers: &mut LoopWorkers,
        device: &Device,
        commands: Commands<H::Command>,
        start: impl FnOnce(&mut Context<'_>) -> Result<H>,
    ) -> Result<()> {
        let cx = &mut Context::at_home(workers, &mut self.state);
        let handler = cx.set_device(device).and_then(|()| start(cx));
        let handler = handler.inspect_err(|error| self.state.inbox.close(Some(error.clone())))?;
        self.driver = Some(Box::new(Typed::new(handler, commands)));
        Ok(())
    }

    /// Lines an event up for the handler, and accounts for it if it used a pool's receive.
    #[inline]
    pub(crate) fn admit(&mut self, workers: &mut LoopWorkers, slot: usize, event: Event) {
        if let Event::Closed(id, _) = event {
            self.state.connections.note_closed(id);
        }
        let Some(driver) = &self.driver else { return };
        let cx = &mut Context { workers, state: &mut self.state, slot };
        let input = match event {
            Event::Completed(done)
                if Message::is_receive(&done)
                    && let Some(membership) = (cx.state.connections)
                        .note_message(done.connection(), || !driver.has_long_handshakes()) =>
            {
                let message = Message::new(done, membership);
                if let Err(overrun) = cx.pools().0.arrive(&message) {
                    cx.close(message.connection(), overrun);
                }
                Input::Message(message)
            }
            event => Input::Event(event),
        };
        self.inputs.push((slot, input));
    }

    /// Gives the handler all that has come for it, and says whether there was anything.
    pub(crate) fn turn(&mut self, workers: &mut LoopWorkers, now: Instant) -> bool {
        self.state.now = now;
        for &(slot, _) in &self.state.pools {
            workers.touch(slot, now);
        }
        let worked = self.call(workers, |driver, cx, inputs| driver.turn(cx, inputs));
        let worked = worked.unwrap_or(false);
        if worked {
            self.state.load.note_work(now);
        }
        if self.state.deadline.is_some() && self.is_drained(workers) {
            self.end(workers, None);
        }
        worked
    }

    /// Calls the handler, if it has not ended. It ends if that fails.
    #[inline]
    fn call<T>(
        &mut self,
        workers: &mut LoopWorkers,
        call: impl FnOnce(&mut dyn Driver, &mut Context<'_>, &mut Vec<(usize, Input)>) -> Result<T>,
    ) -> Option<T> {
        let driver = self.driver.as_deref_mut()?;
        let cx = &mut Context::at_home(workers, &mut self.state);
        let result = catch_unwind(AssertUnwindSafe(|| call(driver, cx, &mut self.inputs)));
        match result.unwrap_or_else(|panic| Err(panicked(&*panic))) {
            Ok(value) => Some(value),
            Err(failure) => {
                self.end(workers, Some(failure));
                None
            }
        }
    }

    /// Whether a shutdown has nothing left to wait for, or no more time.
    fn is_drained(&mut self, workers: &mut LoopWorkers) -> bool {
        if self.state.deadline.is_some_and(|deadline| self.state.now >= deadline) {
            return true;
        }
        self.call(workers, |driver, _, _| Ok(driver.is_drained())) == Some(true)
            && self.unreturned(workers).is_empty()
    }

    fn unreturned(&self, workers: &LoopWorkers) -> Vec<Unreturned> {
        let of_worker = |&(slot, _): &(usize, _)| {
            let slot = &workers.slots[slot];
            slot.worker.unreturned().filter(|loan| slot.route(loan.connection) == Some(self.key()))
        };
        self.state.pools.iter().flat_map(of_worker).collect()
    }

    /// Ends the handler, by a shutdown or a `failure`, and fails every call that still waits.
    #[cold]
    pub(crate) fn end(&mut self, workers: &mut LoopWorkers, failure: Option<Error>) {
        if self.closing_until.is_some() {
            return;
        }
        self.closing_until = Some(Instant::now() + CLOSING);
        let stopper = self.enrolment.stopper();
        match failure {
            Some(failure) => {
                // A client's callers get the error. A server may have nobody who waits for it.
                if !self.state.listeners.is_empty() || self.state.index > 0 {
                    crate::log::failed(&failure);
                }
                stopper.fail(failure);
            }
            None => self.enrolment.report(self.unreturned(workers)),
        }
        // Before the handler goes, so that the calls whose replies it holds learn the cause.
        self.state.inbox.close(stopper.failure());
        self.inputs.clear();
        let parts = (self.driver.take(), self.state.take_foreign_parts());
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| drop(parts))) {
            stopper.fail(panicked(&*panic));
        }
        // A worker of its own is about to be dropped, which ends its connections at once.
        let connections = &mut self.state.connections;
        for (id, slot) in connections.list() {
            let slot = &mut workers.slots[slot];
            if slot.sole_user().is_some() || slot.worker.disconnect(id).is_err() {
                connections.note_closed(id);
            }
        }
    }

    /// Whether it has ended, and no device has any more of its memory.
    #[inline]
    pub(crate) fn is_gone(&self) -> bool {
        self.closing_until
            .is_some_and(|until| self.state.now >= until || self.state.connections.all_closed())
    }

    pub(crate) fn slots(&self) -> Vec<usize> {
        self.state.pools.iter().map(|&(slot, _)| slot).collect()
    }

    /// Frees all but its place in its runtime.
    pub(crate) fn dissolve(self: Box<Self>) -> Enrolment {
        self.enrolment
    }

    /// Whether it needs every turn of a loop that is awake, as it watches descriptors.
    #[inline]
    pub(crate) fn is_polled(&self) -> bool {
        self.state.descriptors.set().is_some()
    }

    /// Whether something has come for it since its last turn.
    pub(crate) fn has_input(&self) -> bool {
        !self.inputs.is_empty()
            || self.state.listeners.is_readable()
            || self.state.descriptors.is_readable()
    }

    /// Whether it has anything that a sleep or the upkeep must see to.
    #[inline]
    pub(crate) fn needs_attention(&self) -> bool {
        self.is_polled()
            || self.state.load.is_measured()
            || !self.state.listeners.is_empty()
            || self.state.pools.iter().any(|(_, pools)| !pools.is_empty())
    }

    /// When it needs a turn, if no input comes before.
    pub(crate) fn next_turn(&self) -> Option<Instant> {
        let state = &self.state;
        if self.closing_until.is_some() {
            return self.closing_until;
        }
        let shutdown = state.deadline.map(|deadline| deadline.min(state.now + SHUTDOWN_POLL));
        let due = [state.timers.next(), shutdown, state.listeners.due(), state.connections.due()];
        due.into_iter().flatten().min()
    }

    /// Replaces the receives that unfinished messages hold. Returns when the next turn is due.
    pub(crate) fn refill_dry_queues(
        &mut self,
        workers: &mut LoopWorkers,
        now: Instant,
    ) -> Option<Instant> {
        let mut next = None;
        for (slot, pools) in self.state.pools.iter_mut().filter(|_| self.driver.is_some()) {
            let due = pools.refill_dry_queues(&mut workers.slots[*slot].worker, now);
            if due == Some(now) {
                // Receives were posted, which a parked worker would never send to its device.
                workers.touch(*slot, now);
            }
            next = next.into_iter().chain(due).min();
        }
        next
    }

    /// Frees the room that its last burst has left.
    pub(crate) fn trim(&mut self) {
        self.inputs.shrink_to_fit();
        if let Some(driver) = &mut self.driver {
            driver.trim();
        }
    }

    /// Does what is due once a second.
    pub(crate) fn upkeep(&mut self, workers: &mut LoopWorkers, now: Instant) {
        self.state.now = now;
        self.call(workers, |driver, cx, _| {
            for at in 0..cx.state.pools.len() {
                cx.slot = cx.state.pools[at].0;
                cx.workers.touch(cx.slot, now);
                let (pools, worker) = cx.pools();
                for (id, cause) in pools.upkeep(worker, now) {
                    cx.close(id, cause);
                }
            }
            if cx.state.load.has_been_unused(now, RETIRE_AFTER)
                && driver.may_retire()
                && cx.state.load.retire()
            {
                tracing::debug!(worker = cx.state.index, "an idle worker ends");
                cx.state.own_deadline = Some(now + RETIRE_AFTER);
                cx.state.inbox.notify();
            }
            Ok(())
        });
    }
}

/// The steps in which a handler gives up a worker whose device has failed.
impl Hosted {
    fn connections_on(&self, slot: usize) -> Vec<ConnectionId> {
        let all = self.state.connections.list().into_iter();
        all.filter(|&(_, on)| on == slot).map(|(id, _)| id).collect()
    }

    pub(crate) fn close_all_on(&mut self, workers: &mut LoopWorkers, slot: usize, cause: &Error) {
        if self.state.endpoint.ends_with(workers.slots[slot].worker.device()) {
            return self.end(workers, Some(cause.clone()));
        }
        for id in self.connections_on(slot) {
            Context::at_home(workers, &mut self.state).close(id, cause.clone());
        }
    }

    /// Reports the ends that the device has. The next turn destroys those connections, so the loans that
    /// the handler revokes now must be gathered before it.
    pub(crate) fn report_closed(&mut self, workers: &mut LoopWorkers, _: usize, _: &Error) {
        self.turn(workers, Instant::now());
    }

    /// Reports the ends that the device has not.
    pub(crate) fn forget_all_on(&mut self, workers: &mut LoopWorkers, slot: usize, cause: &Error) {
        for id in self.connections_on(slot) {
            self.admit(workers, slot, Event::Closed(id, cause.clone()));
        }
        self.turn(workers, Instant::now());
    }

    pub(crate) fn abandon(&mut self, workers: &mut LoopWorkers, slot: usize, cause: &Error) {
        self.turn(workers, Instant::now());
        let device = workers.slots[slot].worker.device().clone();
        let state = &mut self.state;
        state.connections.drop_all_on(slot);
        state.pools.retain(|&(on, _)| on != slot);
        if state.home == slot {
            state.home = state.pools.first().map_or(NO_WORKER, |&(other, _)| other);
        }
        workers.leave(slot, state.inbox.key());
        self.call(workers, |driver, cx, _| driver.handle_device_lost(cx, &device, cause.clone()));
    }
}
