//! Polling: from the device's completions and events to the caller's.
//!
//! This is the hot path, and it never blocks. Completions stay as the device gave them until the
//! caller asks for the next event. Then the usual one is retired and returned in one step, which is
//! inlined into the caller. Anything else [settles](Worker::settle) all of them into the queue of
//! events.
//!
//! No completion is left waiting behind an older event, so a poll looks at them first. Only the end
//! of a loan may be queued meanwhile, which comes in no order with them.
//!
//! This is part of the memory core.

use pinwise_verbs::{self as verbs, CqId, Engine};

use super::{Event, Worker};
use crate::{Device, Features, Result};

/// Completions taken from one CQ in one call.
pub(super) const POLL_BATCH: usize = 64;

/// The completions that quick polls may find before a full one is due. Only a full poll, or a quick
/// one that finds nothing, looks at the clock and at the device's other events.
const QUICK_COMPLETIONS: isize = 64;

const ENTRY: usize = size_of::<verbs::Completion>();

/// Completions that have been taken from the device, and whose requests are not retired yet.
pub(super) struct Polled {
    entries: Box<[verbs::Completion; POLL_BATCH]>,
    /// Those from `next` up to `end` wait. Both are in bytes, so that a step multiplies nothing.
    next: usize,
    end: usize,
    /// While this is positive, `only_cq` is the worker's one CQ and a quick poll will do.
    quick_left: isize,
    only_cq: CqId,
    /// The device does nothing unless it is given the processor.
    needs_host: bool,
}

impl Polled {
    pub(super) fn new(device: &Device) -> Self {
        Self {
            entries: Box::new([verbs::Completion::default(); POLL_BATCH]),
            next: 0,
            end: 0,
            quick_left: 0,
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
        (self.end - self.next) / ENTRY
    }

    /// The oldest that waits.
    ///
    /// # Safety
    ///
    /// It is not empty.
    #[inline(always)]
    pub(super) unsafe fn front(&self) -> &verbs::Completion {
        // SAFETY: `next` is below `end`, and a device fills no more entries than it is given.
        unsafe { &*self.entries.as_ptr().byte_add(self.next) }
    }

    #[inline(always)]
    pub(super) fn advance(&mut self) {
        self.next += ENTRY;
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<verbs::Completion> {
        // SAFETY: that was just checked.
        let front = (!self.is_empty()).then(|| unsafe { *self.front() })?;
        self.advance();
        Some(front)
    }

    /// Makes the next poll of the device a full one.
    #[inline]
    pub(super) fn end_quick_polls(&mut self) {
        self.quick_left = 0;
    }

    /// Adds a CQ's completions behind those that wait, and returns how many.
    fn append(&mut self, engine: &mut dyn Engine, cq: CqId) -> Result<usize> {
        if self.is_empty() {
            self.next = 0;
            self.end = 0;
        }
        let count = engine.poll(cq, &mut self.entries[self.end / ENTRY..])?;
        self.end += count * ENTRY;
        Ok(count)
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
        if polled.quick_left <= 0 {
            return self.poll_fully();
        }
        if polled.needs_host {
            self.engine.progress()?;
        }
        let count = self.engine.poll(polled.only_cq, &mut polled.entries[..])?;
        if count == 0 {
            self.use_lull()?;
            return Ok(false);
        }
        polled.next = 0;
        polled.end = count * ENTRY;
        polled.quick_left -= count as isize;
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
            self.polled.only_cq = self.queues.id(0);
            self.polled.quick_left = QUICK_COMPLETIONS;
        }
        self.gather()?;
        Ok(!self.polled.is_empty())
    }

    /// Queues the next event, when the oldest completion that waits is not a plain one.
    #[cold]
    #[inline(never)]
    fn settle_or_poll(&mut self) -> Result<()> {
        self.settle();
        // A poll that gives nothing must have sent what was posted, and have asked the device.
        if self.events.is_empty() {
            self.poll_fully()?;
            self.settle();
        }
        Ok(())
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
            // No CQ is crowded out by those before it.
            if self.polled.end / ENTRY > POLL_BATCH / 2 {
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
