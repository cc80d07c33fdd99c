//! The half of a bandwidth test that posts the work requests and counts their completions.
//!
//! Three things limit what a queue pair may post: the depth of its send queue, the receiver's
//! credits on iWARP, and `--rate_limit`.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use pinwise::{Remote, Request, Result, Worker};

use super::{
    context::{EVENTS_PER_TURN, Operation, Run, with_constant},
    pacer::Pacer,
    tag::Tag,
};
use crate::{
    layout::{CREDIT_IN, FENCE_SINK, Slots},
    qps::{Fence, TestQp},
    stats::Timeline,
};

/// The parts into which fences cut a counted run, so that it has windows for a peak.
const PARTS: u64 = 8;

/// One queue pair's counts of messages.
#[derive(Clone, Copy, Default)]
struct Progress {
    /// Posted.
    sent: u64,
    /// Completed.
    done: u64,
    /// Known to have arrived.
    placed: u64,
    /// `sent` when the last fence was posted.
    fenced: u64,
    /// The message after which posting pauses for a fence, or stops.
    limit: u64,
    /// `sent` at the last signalled request.
    signalled: u64,
    /// Of the next message.
    offset: usize,
    /// Whether it is in the queue of those that may have room.
    ready: bool,
}

pub(super) struct Sender {
    progress: Vec<Progress>,
    /// The queue pairs that may have room, so that a turn does not visit every one.
    ready: VecDeque<usize>,
    /// The count of messages at which each queue pair stops.
    quota: u64,
    /// The quotas of all queue pairs together.
    pub goal: u64,
    /// Whether a completion is no proof of arrival, so that only a fence counts as one.
    pub fences: bool,
    /// Messages between fences.
    part: u64,
    credits: bool,
    pacer: Option<Pacer>,
    /// Messages that may be posted before the pacer is asked again.
    allowed: u64,
    /// The requests for each doorbell.
    list: u64,
    /// The sums of the queue pairs' counts.
    pub sent: u64,
    pub done: u64,
    pub placed: u64,
    pub posts: Timeline,
    pub arrivals: Timeline,
}

/// The last part takes in the remainder, so that none is short.
fn end_of_part(start: u64, part: u64, quota: u64) -> u64 {
    if quota - start < 2 * part { quota } else { start + part }
}

impl Sender {
    /// One with nothing to send yet.
    pub(super) fn new(run: &Run<'_>) -> Self {
        let settings = run.settings;
        let count = run.qps.len();
        let share = count as f64 / f64::from(settings.queue_pairs);
        let pacer = settings.pace.map(|pace| {
            let each = pace.seconds(run.size as u32) / f64::from(pace.burst) / share;
            Pacer::new(pace.burst, settings.post_list, each)
        });
        Self {
            progress: vec![Progress::default(); count],
            ready: VecDeque::with_capacity(count),
            quota: 0,
            goal: 0,
            fences: run.fence != Fence::None,
            part: 1,
            credits: run.bench.credit_step().is_some(),
            allowed: if pacer.is_some() { 0 } else { u64::MAX },
            pacer,
            // A device in software has no doorbell. It starts on what is queued when it is polled.
            list: match settings.post_list {
                1 if run.is_in_software() => u64::MAX,
                list => list.into(),
            },
            sent: 0,
            done: 0,
            placed: 0,
            posts: Timeline::new(None),
            arrivals: Timeline::new(None),
        }
    }

    /// Lets each queue pair send this many more messages, or any number.
    pub(super) fn allow(&mut self, run: &Run<'_>, each: Option<u64>) {
        let settings = run.settings;
        let before = self.quota;
        self.quota = each.map_or(u64::MAX, |each| before + each);
        self.goal = self.quota.saturating_mul(self.progress.len() as u64);
        if let Some(pacer) = &mut self.pacer {
            pacer.restart();
        }
        // Longer than the queue, so that it never holds two such fences.
        let part = ((self.quota - before) / PARTS).max(2 * u64::from(settings.tx_depth));
        self.part = part.next_multiple_of(settings.post_list.into());
        let limit =
            if self.fences { end_of_part(before, self.part, self.quota) } else { self.quota };
        for progress in &mut self.progress {
            progress.limit = limit;
            progress.ready = true;
        }
        self.ready.clear();
        self.ready.extend(0..self.progress.len());
        let total = each.filter(|_| settings.peak).map(|each| each * self.progress.len() as u64);
        self.posts = Timeline::new(total);
        self.arrivals = Timeline::new(total);
    }

    /// The messages of one queue pair that are known to have arrived.
    pub(super) fn placed_on(&self, index: usize) -> u64 {
        self.progress[index].placed
    }

    /// When to come back even if nothing completes.
    pub(super) fn wakes_at(&self) -> Option<Instant> {
        let paced = self.pacer.as_ref().filter(|_| self.allowed == 0);
        let paced = paced.and_then(|pacer| pacer.due(self.goal - self.sent));
        // No completion announces a credit.
        let starved = || Instant::now() + Duration::from_millis(1);
        paced.or_else(|| (!self.ready.is_empty()).then(starved))
    }

    /// Posts on the queue pairs that have room, and returns how many messages.
    #[inline(always)]
    pub(super) fn post_round(&mut self, run: &mut Run<'_>) -> Result<u32> {
        if self.allowed == 0 {
            self.pace();
        }
        let mut posted = 0;
        for _ in 0..self.ready.len() {
            if posted >= EVENTS_PER_TURN || self.allowed == 0 {
                break;
            }
            let Some(index) = self.ready.pop_front() else { break };
            posted += self.fill(run, index)? as u32;
        }
        Ok(posted)
    }

    #[inline(never)]
    fn pace(&mut self) {
        let left = self.goal - self.sent;
        if let Some(pacer) = &mut self.pacer {
            self.allowed = pacer.grant(Instant::now(), left);
        }
    }

    /// The sends that the receiver has posted receives for.
    fn credit(&self, run: &Run<'_>, index: usize) -> Result<u64> {
        let sent = self.progress[index].sent;
        let at = run.layout.extra() + CREDIT_IN;
        let behind = (sent as u32).wrapping_sub(run.qps[index].memory.load_u32(at)?);
        // A count from the future is the last one of the previous size.
        Ok(u64::from(run.settings.rx_depth).saturating_sub(u64::from(behind).min(sent)))
    }

    /// Posts as many whole lists as a queue pair has room for, and returns how many messages.
    #[inline(always)]
    fn fill(&mut self, run: &mut Run<'_>, index: usize) -> Result<u64> {
        let settings = run.settings;
        let progress = &self.progress[index];
        let free = u64::from(settings.tx_depth) - (progress.sent - progress.done);
        let room = free.min(progress.limit - progress.sent);
        let mut permitted = self.allowed;
        if self.credits {
            permitted = permitted.min(self.credit(run, index)?);
        }
        let starved = permitted < room;
        let mut room = room.min(permitted);
        if settings.post_list > 1 {
            room -= room % u64::from(settings.post_list);
        }
        if room > 0 {
            self.posts.pass(self.sent, Instant::now);
            self.post(run, index, room)?;
            self.sent += room;
            self.allowed -= room;
        }
        let progress = &mut self.progress[index];
        // No completion announces a credit or a burst, so a queue pair that lacks one is asked again.
        progress.ready = starved;
        if starved {
            self.ready.push_back(index);
        }
        if progress.sent == progress.limit && self.fences {
            progress.limit = end_of_part(progress.limit, self.part, self.quota);
            self.fence(run, index)?;
        }
        Ok(room)
    }

    /// Posts `count` messages on a queue pair.
    #[inline(always)]
    fn post(&mut self, run: &mut Run<'_>, index: usize, count: u64) -> Result<()> {
        let progress = &mut self.progress[index];
        let qp = &run.qps[index];
        let every = u64::from(run.settings.signal_every);
        let end = progress.sent + count;
        let validate = run.settings.validate;
        let singly = self.list == 1 && !validate;
        let mut submit_at = if singly { u64::MAX } else { progress.sent.saturating_add(self.list) };
        while progress.sent < end {
            // The last request is always signalled, or the run could not tell that it has ended.
            let signal_at = (progress.signalled + every).min(self.quota);
            let signalled = progress.sent + 1 == signal_at;
            let alike_until = if every == 1 { end } else { signal_at - u64::from(!signalled) };
            let last = alike_until.min(end).min(submit_at);
            let stretch = Stretch { index, last, size: run.size, slots: run.slots };
            if validate {
                stretch.post_validated(run, progress, signalled)?;
            } else {
                let worker = &mut *run.worker;
                with_constant!(run.operation, |it| match (signalled, singly) {
                    (false, false) => stretch.post::<false, false>(worker, qp, progress, it),
                    (false, true) => stretch.post::<false, true>(worker, qp, progress, it),
                    (true, false) => stretch.post::<true, false>(worker, qp, progress, it),
                    (true, true) => stretch.post::<true, true>(worker, qp, progress, it),
                })?;
            }
            if signalled {
                progress.signalled = last;
            }
            if last == submit_at {
                submit_at += self.list;
                run.worker.submit();
            }
        }
        Ok(())
    }

    /// Posts a read, which completes once the peer has placed all that came before it.
    pub(super) fn fence(&mut self, run: &mut Run<'_>, index: usize) -> Result<()> {
        let progress = &mut self.progress[index];
        let qp = &run.qps[index];
        if progress.fenced < progress.sent {
            progress.fenced = progress.sent;
            progress.signalled = progress.sent;
            let tag = Tag::fence(index, progress.sent as u32);
            if run.fence == Fence::Empty {
                run.worker.post(&qp.connection, Request::read((), Remote::default()).tag(tag.0))?;
            } else {
                let at = run.layout.extra() + FENCE_SINK;
                let request = Request::read(qp.memory.part(at..=at)?, qp.remote);
                run.worker.post(&qp.connection, request.tag(tag.0))?;
            }
        }
        Ok(())
    }

    /// Takes the completion of one of its requests, which stands for all before it.
    pub(super) fn completed(&mut self, run: &Run<'_>, tag: Tag) -> Result<()> {
        let index = tag.qp();
        let progress = &mut self.progress[index];
        let before = progress.done;
        let done = before + tag.messages_since(before);
        if run.settings.validate {
            (before..done).try_for_each(|number| run.verify_completed(index, number))?;
        }
        progress.done = done;
        self.done += done - before;
        if !self.fences || tag.is_fence() {
            self.placed += done - progress.placed;
            progress.placed = done;
            self.arrivals.pass(self.placed, Instant::now);
        }
        if !progress.ready {
            progress.ready = true;
            self.ready.push_back(index);
        }
        Ok(())
    }
}

/// A queue pair's next messages, which are all signalled or all not.
struct Stretch {
    index: usize,
    /// The number of the last, counted from 1.
    last: u64,
    size: usize,
    slots: Slots,
}

impl Stretch {
    /// With `SINGLY`, each rings a doorbell. The worker and the queue pair are arguments so that the
    /// compiler knows that nothing else changes them.
    #[inline(never)]
    fn post<const SIGNALLED: bool, const SINGLY: bool>(
        self,
        worker: &mut Worker,
        qp: &TestQp,
        progress: &mut Progress,
        operation: impl Fn() -> Operation,
    ) -> Result<()> {
        let Self { index, last, size, slots, .. } = self;
        let id = qp.connection.id();
        let mut offset = progress.offset;
        let mut number = progress.sent as u32;
        let mut left = last - progress.sent;
        while left > 0 {
            left -= 1;
            number = number.wrapping_add(1);
            let local = qp.memory.part(offset..offset + size)?;
            let request = operation().request(local, qp.at(offset, size), number, None);
            let tag = Tag::message(index, number);
            worker.post(id, request.tag(tag.0).signalled(SIGNALLED))?;
            if SINGLY {
                worker.submit();
            }
            offset = slots.after(offset);
        }
        progress.sent = last;
        progress.offset = offset;
        Ok(())
    }

    /// Gives each message bytes that can be checked.
    #[cold]
    fn post_validated(
        self,
        run: &mut Run<'_>,
        progress: &mut Progress,
        signalled: bool,
    ) -> Result<()> {
        let qp = &run.qps[self.index];
        let size = run.size;
        while progress.sent < self.last {
            let round = run.prepare(self.index, progress.sent)?;
            let offset = run.slots.of(progress.sent);
            progress.sent += 1;
            let number = progress.sent as u32;
            let local = qp.memory.part(offset..offset + size)?;
            let remote = qp.at(offset, size);
            let mut request = run.operation.request(local, remote, number, Some(round));
            if run.settings.reads_back() {
                // The target cannot tell when a write has landed, so the writer reads it back.
                run.worker.post(&qp.connection, request.signalled(false))?;
                let echo = run.layout.extra() + offset;
                request = Request::read(qp.memory.part(echo..echo + size)?, remote);
            }
            let tag = Tag::message(self.index, number);
            run.worker.post(&qp.connection, request.tag(tag.0).signalled(signalled))?;
        }
        Ok(())
    }
}
