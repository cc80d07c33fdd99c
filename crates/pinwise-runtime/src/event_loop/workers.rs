//! A loop's workers: one for each card and owner that its handlers use.
//!
//! A worker that is in use is *hot*, and is polled in every turn. Where there are several, one that
//! has been idle for a while is *parked*: it is armed and left in an epoll set, and costs nothing until
//! its descriptor is readable, its time has come or a handler that uses it has a turn.

use std::{
    collections::BTreeSet,
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, Instant},
};

use pinwise::{ConnectionId, Device, Error, Result, Wake, Worker};
use slab::Slab;

use super::sleep::SourceId;
use crate::{Ready, descriptors::Descriptors};

/// Parking and waking a worker cost three system calls, so it must have been idle for this long.
const PARK_AFTER: Duration = Duration::from_millis(5);

pub(crate) struct Slot {
    pub(crate) worker: Worker,
    /// By a connection's index: its id, and the key of its handler.
    routes: Vec<Option<(ConnectionId, usize)>>,
    /// The keys of the handlers that use it.
    pub(crate) users: BTreeSet<usize>,
    last_used: Instant,
    is_parked: bool,
    /// When a parked worker must be polled again.
    due: Option<Instant>,
    /// The device has failed, and the handlers have yet to hear of it.
    pub(crate) failure: Option<Error>,
    pub(super) source: SourceId,
}

impl Slot {
    pub(crate) fn is_for(&self, device: &Device) -> bool {
        let ours = self.worker.device();
        ours == device && ours.domain().owner() == device.domain().owner()
    }

    pub(crate) fn set_route(&mut self, id: ConnectionId, handler: usize) {
        if self.routes.len() <= id.index() {
            self.routes.resize(id.index() + 1, None);
        }
        self.routes[id.index()] = Some((id, handler));
    }

    /// The key of the handler that a connection belongs to.
    #[inline]
    pub(crate) fn route(&self, id: ConnectionId) -> Option<usize> {
        match self.routes.get(id.index()) {
            Some(&Some((known, handler))) if known == id => Some(handler),
            // A handler that has the worker to itself may also make connections on it directly.
            _ => self.sole_user(),
        }
    }

    pub(crate) fn sole_user(&self) -> Option<usize> {
        self.users.first().copied().filter(|_| self.users.len() == 1)
    }
}

pub(crate) struct LoopWorkers {
    pub(crate) slots: Slab<Slot>,
    pub(super) hot: Vec<usize>,
    parked: Descriptors,
    /// The parked workers that have a time.
    due: BTreeSet<(Instant, usize)>,
    /// The loop's number, which picks the completion vector.
    index: usize,
}

impl LoopWorkers {
    pub(super) fn new(index: usize) -> Self {
        Self {
            slots: Slab::new(),
            hot: Vec::new(),
            parked: Descriptors::default(),
            due: BTreeSet::new(),
            index,
        }
    }

    /// Finds or makes the worker for `device`, and counts `handler` among its users.
    ///
    /// Only handlers of one owner share a worker, so each owner pays for all that it uses and for
    /// nothing else.
    pub(crate) fn join(&mut self, device: &Device, handler: usize) -> Result<usize> {
        let mut slots = self.slots.iter();
        let found = slots.find(|(_, slot)| slot.is_for(device)).map(|(index, _)| index);
        let index = found.map_or_else(|| self.open(device), Ok)?;
        self.slots[index].users.insert(handler);
        self.touch(index, Instant::now());
        Ok(index)
    }

    fn open(&mut self, device: &Device) -> Result<usize> {
        let vector = self.index as u32 % device.capabilities().completion_vectors;
        let index = self.slots.insert(Slot {
            worker: Worker::with_vector(device, vector)?,
            routes: Vec::new(),
            users: BTreeSet::new(),
            last_used: Instant::now(),
            is_parked: false,
            due: None,
            failure: None,
            source: SourceId::new(),
        });
        self.hot.push(index);
        Ok(index)
    }

    /// Takes `handler` off a worker's users. The last one ends the worker.
    pub(crate) fn leave(&mut self, index: usize, handler: usize) {
        self.touch(index, Instant::now());
        let slot = &mut self.slots[index];
        slot.users.remove(&handler);
        if slot.users.is_empty() {
            self.hot.retain(|&hot| hot != index);
            self.slots.remove(index);
            return;
        }
        for route in &mut slot.routes {
            route.take_if(|&mut (_, owner)| owner == handler);
        }
    }

    /// Notes that a worker is in use.
    #[inline]
    pub(crate) fn touch(&mut self, index: usize, now: Instant) {
        let slot = &mut self.slots[index];
        slot.last_used = now;
        if slot.is_parked {
            self.unpark(index);
        }
    }

    #[cold]
    fn unpark(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        slot.is_parked = false;
        // It cannot fail, as the descriptor is in the set.
        let _ = self.parked.unwatch(slot.worker.as_fd());
        if let Some(due) = slot.due.take() {
            self.due.remove(&(due, index));
        }
        self.hot.push(index);
    }

    /// Parks the workers that have been idle for long enough, but never the last hot one.
    pub(super) fn park_idle(&mut self, now: Instant) {
        let mut at = 0;
        while at < self.hot.len() && self.hot.len() > 1 {
            if self.try_park(self.hot[at], now) {
                self.hot.swap_remove(at);
            } else {
                at += 1;
            }
        }
    }

    fn try_park(&mut self, index: usize, now: Instant) -> bool {
        let slot = &mut self.slots[index];
        if now < slot.last_used + PARK_AFTER {
            return false;
        }
        // One that cannot be parked stays hot. If its device has failed, the next poll says so.
        slot.last_used = now;
        let Ok(due) = slot.worker.arm(Wake::Any) else { return false };
        if due.is_some_and(|due| due <= Instant::now())
            || self.parked.watch(slot.worker.as_fd(), index as u64, Ready::READ).is_err()
        {
            return false;
        }
        slot.is_parked = true;
        slot.due = due;
        self.due.extend(due.map(|due| (due, index)));
        true
    }

    pub(super) fn has_parked(&self) -> bool {
        self.hot.len() < self.slots.len()
    }

    /// What is readable when a parked worker is.
    pub(super) fn parked_set(&self) -> Option<(SourceId, BorrowedFd<'_>)> {
        self.parked.set().filter(|_| self.has_parked())
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.due.first().map(|&(due, _)| due)
    }

    pub(super) fn unpark_readable(&mut self, now: Instant) -> Result<()> {
        let mut ready = Vec::new();
        self.parked.poll(&mut ready)?;
        for (index, _) in ready {
            self.touch(index as usize, now);
        }
        Ok(())
    }

    pub(super) fn unpark_due(&mut self, now: Instant) {
        while let Some(&(_, index)) = self.due.first().filter(|&&(due, _)| due <= now) {
            self.touch(index, now);
        }
    }
}
