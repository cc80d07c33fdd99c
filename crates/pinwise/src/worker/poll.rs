//! Polling: from the device's completions and events to the caller's.
//!
//! This is the hot path, and it never blocks. Completions stay as the device gave them until the
//! caller asks for the next event. Then the usual one is retired and returned in one step, which is
//! inlined into the caller. Any other goes through the queue of events. If it makes several there,
//! all that wait are [settled](Worker::settle) behind them.
//!
//! No completion is left waiting behind an older event, so a poll looks at them first. Only the end
//! of a loan may be queued meanwhile, which comes in no order with them.
//!
//! This is part of the memory core.

use std::ptr::NonNull;

use pinwise_verbs::{self as verbs, CqId, Engine};

use super::{
    Event, Worker,
    request::{Opcode, WrId},
};
use crate::{Device, Features, Result};

/// Completions taken from one CQ in one call.
const POLL_BATCH: usize = 64;

/// The completions that quick polls may find before a full one is due. Only a full poll, or a quick
/// one that finds nothing, looks at the clock and at the device's other events.
const QUICK_COMPLETIONS: usize = 64;

/// Each poll's completions follow the last one's, until a full poll starts from the front again.
type Entries = [verbs::Completion; QUICK_COMPLETIONS + POLL_BATCH];

/// Completions that have been taken from the device, and whose requests are not retired yet.
// Invariant: `start` is a leaked box of `Entries`, and `start <= next <= end` lie in it or at its end.
pub(super) struct Polled {
    start: NonNull<verbs::Completion>,
    /// Those from `next` up to `end` wait.
    next: NonNull<verbs::Completion>,
    end: NonNull<verbs::Completion>,
    /// While `end` is below this, `only_cq` is the worker's one CQ and a quick poll will do. It is
    /// `start`, or [`QUICK_COMPLETIONS`] beyond.
    quick_until: NonNull<verbs::Completion>,
    only_cq: CqId,
    /// The device does nothing unless it is given the processor.
    pub(super) needs_host: bool,
}

// SAFETY: it owns its entries, as a box would.
unsafe impl Send for Polled {}

impl Polled {
    /// What it takes from the heap.
    pub(super) const BYTES: usize = size_of::<Entries>();

    pub(super) fn new(device: &Device) -> Self {
        let entries: Box<Entries> = Box::new([verbs::Completion::default(); _]);
        let start = NonNull::from(Box::leak(entries)).cast();
        Self {
            start,
            next: start,
            end: start,
            quick_until: start,
            only_cq: CqId(0),
            needs_host: device.supports(Features::HOST_PROGRESS),
        }
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.next == self.end
    }

    #[inline]
    fn len(&self) -> usize {
        // SAFETY: the invariant.
        unsafe { self.end.offset_from_unsigned(self.next) }
    }

    /// The oldest that waits.
    ///
    /// # Safety
    ///
    /// It is not empty.
    #[inline(always)]
    pub(super) unsafe fn front(&self) -> &verbs::Completion {
        // SAFETY: `next` is below `end`.
        unsafe { self.next.as_ref() }
    }

    /// Takes the oldest that waits.
    ///
    /// # Safety
    ///
    /// It is not empty.
    #[inline(always)]
    pub(super) unsafe fn advance(&mut self) -> &verbs::Completion {
        let front = self.next;
        // SAFETY: `next` is below `end`.
        unsafe {
            self.next = front.add(1);
            front.as_ref()
        }
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<verbs::Completion> {
        // SAFETY: that is checked first.
        (!self.is_empty()).then(|| unsafe { *self.advance() })
    }

    /// Lets quick polls serve a worker that has this one CQ.
    fn begin_quick_polls(&mut self, only_cq: CqId) {
        self.only_cq = only_cq;
        // SAFETY: the box is longer than that.
        self.quick_until = unsafe { self.start.add(QUICK_COMPLETIONS) };
    }

    /// Makes the next poll of the device a full one.
    #[inline]
    pub(super) fn end_quick_polls(&mut self) {
        self.quick_until = self.start;
    }

    /// Whether a whole batch fits behind those that wait.
    #[inline]
    fn has_room(&self) -> bool {
        // SAFETY: the invariant.
        self.is_empty() || unsafe { self.end.offset_from_unsigned(self.start) } <= QUICK_COMPLETIONS
    }

    /// Adds a CQ's completions behind those that wait, and returns how many. It
    /// [has room](Self::has_room).
    fn append(&mut self, engine: &mut dyn Engine, cq: CqId) -> Result<usize> {
        assert!(self.has_room());
        if self.is_empty() {
            self.next = self.start;
            self.end = self.start;
        }
        // SAFETY: the room was just checked, and a device fills no more than it is given.
        unsafe {
            let count = engine.poll(cq, self.end.cast::<[_; POLL_BATCH]>().as_mut())?;
            self.end = self.end.add(count);
            Ok(count)
        }
    }
}

impl Drop for Polled {
    fn drop(&mut self) {
        // SAFETY: it is the box that `new` leaked.
        drop(unsafe { Box::from_raw(self.start.cast::<Entries>().as_ptr()) });
    }
}

impl Worker {
    /// The next event, without waiting. It stands for `ibv_poll_cq` and `rdma_get_cm_event`.
    ///
    /// Events are collected in batches. When none is left, this sends what was posted, lets the
    /// device make progress and collects more, so replies that are posted while a batch is handled
    /// go out together. An error here is the device's, never one connection's.
    #[doc(alias("ibv_poll_cq", "rdma_get_cm_event", "ibv_get_async_event"))]
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Option<Event>> {
        self.handle_drops();
        if !self.polled.is_empty() || self.events.is_empty() && self.poll_device()? {
            // SAFETY: either condition says that a completion waits.
            if let Some(event) = unsafe { self.retire_plain() } {
                return Ok(Some(event));
            }
            self.settle_or_poll()?;
        }
        Ok(self.events.pop_front())
    }

    /// How many events are collected and not yet taken, at most: a completion that the worker asked
    /// for counts too, and makes none. While there are any, [`poll`](Self::poll) gives one without
    /// asking the device.
    #[inline]
    pub fn queued_events(&self) -> usize {
        self.events.len() + self.polled.len()
    }

    /// Asks the device, when nothing is collected. Says whether a completion now waits.
    #[inline(always)]
    fn poll_device(&mut self) -> Result<bool> {
        self.submit();
        let polled = &mut self.polled;
        if polled.end >= polled.quick_until {
            return self.poll_fully();
        }
        // SAFETY: a whole batch fits behind `quick_until`.
        let room = unsafe { polled.end.cast::<[_; POLL_BATCH]>().as_mut() };
        let count = self.engine.progress_and_poll(polled.only_cq, room)?;
        if count == 0 {
            self.use_lull()?;
            return Ok(false);
        }
        // SAFETY: a device fills no more than it is given.
        polled.end = unsafe { polled.end.add(count) };
        Ok(true)
    }

    /// Does what a quick poll has left out, as it found nothing.
    #[inline(never)]
    fn use_lull(&mut self) -> Result<()> {
        if self.keepalive.is_due() {
            self.send_keepalives();
        }
        if !self.polled.needs_host {
            self.engine.progress()?;
        }
        self.gather_rare();
        Ok(())
    }

    /// As [`poll_device`](Self::poll_device), leaving nothing out.
    #[cold]
    #[inline(never)]
    fn poll_fully(&mut self) -> Result<bool> {
        self.progress()?;
        if self.queues.len() == 1 {
            self.polled.begin_quick_polls(self.queues.id(0));
        }
        self.gather()?;
        Ok(!self.polled.is_empty())
    }

    /// Queues the next event, when the oldest completion that waits is not a plain one.
    #[cold]
    #[inline(never)]
    fn settle_or_poll(&mut self) -> Result<()> {
        self.settle_next_event();
        // A poll that gives nothing must have sent what was posted, and have asked the device.
        if self.events.is_empty() {
            self.poll_fully()?;
            self.settle_next_event();
        }
        Ok(())
    }

    /// Settles completions until one makes an event, and leaves the rest for the short way if it can.
    fn settle_next_event(&mut self) {
        let mut is_shared = false;
        while self.events.is_empty()
            && let Some(done) = self.polled.pop()
        {
            is_shared = WrId::unpack(done.id).is_some_and(|id| id.opcode == Opcode::SharedReceive);
            self.settle_one(&done);
        }
        // More of an SRQ's are likely to follow, and none of them is plain.
        if is_shared || self.events.len() > 1 {
            self.settle();
        }
    }

    /// Sends what is due, and lets the device work. It queues no event.
    #[inline]
    pub(super) fn progress(&mut self) -> Result<()> {
        self.drop_queue.disarm();
        self.submit();
        if self.keepalive.is_due() {
            self.send_keepalives();
        }
        self.engine.progress()
    }

    /// Takes in what the device has to report, and says whether there was anything. Completions
    /// may be left waiting.
    #[inline]
    pub(super) fn gather(&mut self) -> Result<bool> {
        let mut found = false;
        for index in 0..self.queues.len() {
            if !self.polled.has_room() {
                self.settle();
            }
            found |= self.polled.append(&mut *self.engine, self.queues.id(index))? > 0;
            if !self.events.is_empty() {
                self.settle();
            }
        }
        Ok(found | self.gather_rare())
    }

    /// Turns everything that a CQ holds now into events. One that cannot be polled has nothing to
    /// give.
    pub(super) fn drain(&mut self, cq: CqId) {
        self.settle();
        // The rounds are bounded, as other connections may keep filling the CQ.
        for _ in 0..=self.queues.taken(cq) as usize / POLL_BATCH {
            let found = self.polled.append(&mut *self.engine, cq);
            self.settle();
            if !matches!(found, Ok(POLL_BATCH)) {
                break;
            }
        }
    }

    /// Takes in all but completions, and says whether the device had any event.
    #[inline(always)]
    fn gather_rare(&mut self) -> bool {
        match self.engine.next_event() {
            None if self.pending_revocations.is_empty() => false,
            None => self.handle_rare(None),
            Some(first) => self.handle_rare(Some(first)),
        }
    }

    #[cold]
    #[inline(never)]
    fn handle_rare(&mut self, mut next: Option<verbs::Event>) -> bool {
        let found = next.is_some();
        // The completions came first, and a connection that closes may take its CQ with it.
        self.settle();
        self.polled.end_quick_polls();
        while let Some(event) = next {
            self.handle_event(event);
            next = self.engine.next_event();
        }
        // Only now, as no connection may close while a request is staged.
        while let Some(id) = self.pending_revocations.pop() {
            self.post_revocations(id);
            self.submit();
        }
        found
    }
}
