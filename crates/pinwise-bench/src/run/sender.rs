//! The end of a bandwidth test that posts the requests.

use std::{collections::VecDeque, time::Instant};

use pinwise::{Remote, Request, Result};

use super::{CREDIT_IN, EVENTS_PER_TURN, Mark, Run, Stream, by_the_clock, quota, window};
use crate::{
    Row, Verb,
    lanes::completion,
    stats::{Timeline, peak_rate},
};

/// A tag holds the low half of its queue pair's count of messages, then this, then the queue pair.
const FENCE: u64 = 1 << 32;
const LANE_SHIFT: u32 = 33;

/// The parts into which fences cut a counted run, so that it has windows for a peak.
const PARTS: u64 = 8;

/// One queue pair's counts of messages.
#[derive(Clone, Copy, Default)]
struct Progress {
    sent: u64,
    done: u64,
    /// Known to have arrived.
    placed: u64,
    /// `sent` when the last fence was posted.
    fenced: u64,
    /// The message after which posting pauses for a fence, or stops.
    limit: u64,
    /// Requests since the last signalled one.
    unsignalled: u32,
    /// Of the next message.
    offset: usize,
    /// Whether it is in the queue of those that may have room.
    ready: bool,
}

struct Sender<'a> {
    run: Run<'a>,
    progress: Vec<Progress>,
    ready: VecDeque<usize>,
    quota: u64,
    /// Whether a completion is no proof of arrival, so that only an empty read counts as one.
    fences: bool,
    /// Messages between fences.
    part: u64,
    credits: bool,
    /// Signalled requests that have not completed.
    awaited: u64,
    sent: u64,
    done: u64,
    placed: u64,
    posts: Timeline,
    arrivals: Timeline,
}

/// The last part takes in the remainder, so that none is short.
fn end_of_part(start: u64, part: u64, quota: u64) -> u64 {
    if quota - start < 2 * part { quota } else { start + part }
}

impl<'a> Sender<'a> {
    fn new(run: Run<'a>) -> Self {
        let (settings, count) = (run.settings, run.lanes.len());
        let total = quota(settings).map(|each| each * count as u64);
        // Stock perftest's queue pairs serve no reads in these tests.
        let fences = completes_early(&run) && run.peer_is_pinwise;
        let quota = quota(settings).unwrap_or(u64::MAX);
        // Longer than the queue, so that it never holds two fences.
        let part = (quota / PARTS).max(2 * u64::from(settings.tx_depth));
        let part = part.next_multiple_of(settings.post_list.into());
        let limit = if fences { end_of_part(0, part, quota) } else { quota };
        Self {
            progress: vec![Progress { limit, ready: true, ..Progress::default() }; count],
            ready: (0..count).collect(),
            quota,
            fences,
            part,
            credits: run.bench.credit_step().is_some(),
            awaited: 0,
            sent: 0,
            done: 0,
            placed: 0,
            posts: Timeline::new(total),
            arrivals: Timeline::new(total),
            run,
        }
    }

    /// The sends that the receiver has posted receives for.
    fn credit(&self, index: usize) -> Result<u64> {
        let (sent, at) = (self.progress[index].sent, self.run.layout.extra() + CREDIT_IN);
        let behind = (sent as u32).wrapping_sub(self.run.lanes[index].memory.load_u32(at)?);
        // A count from the future is the last one of the previous size.
        Ok(u64::from(self.run.settings.rx_depth).saturating_sub(u64::from(behind).min(sent)))
    }

    /// Posts as many whole lists as a queue pair has room for, and returns how many messages.
    #[inline(always)]
    fn fill(&mut self, index: usize) -> Result<u64> {
        let (settings, progress) = (self.run.settings, &self.progress[index]);
        let free = u64::from(settings.tx_depth) - (progress.sent - progress.done);
        let mut room = free.min(progress.limit - progress.sent);
        let mut starved = false;
        if self.credits {
            let credit = self.credit(index)?;
            (starved, room) = (credit < room, room.min(credit));
        }
        if settings.post_list > 1 {
            room -= room % u64::from(settings.post_list);
        }
        if room > 0 {
            self.posts.pass(self.sent, Instant::now);
            match settings.test.verb {
                _ if settings.validate => self.post_validated(index, room),
                Verb::Write => self.post(index, room, Verb::Write, false),
                Verb::Read => self.post(index, room, Verb::Read, false),
                Verb::Send => self.post(index, room, Verb::Send, false),
                Verb::Atomic => self.post(index, room, Verb::Atomic, false),
            }?;
            self.sent += room;
        }
        let progress = &mut self.progress[index];
        // No completion announces a credit, so a queue pair that lacks one is asked again.
        progress.ready = starved;
        if starved {
            self.ready.push_back(index);
        }
        if progress.sent == progress.limit && self.fences {
            progress.limit = end_of_part(progress.limit, self.part, self.quota);
            self.fence(index)?;
        }
        Ok(room)
    }

    #[inline(never)]
    fn post_validated(&mut self, index: usize, count: u64) -> Result<()> {
        self.post(index, count, self.run.settings.test.verb, true)
    }

    /// Inlined with a constant `verb`, this is the whole cost of a request here.
    #[inline(always)]
    fn post(&mut self, index: usize, count: u64, verb: Verb, validate: bool) -> Result<()> {
        let run = &mut self.run;
        let (lane, size, slots) = (&run.lanes[index], run.size, run.slots);
        let (every, list, id) =
            (run.settings.signal_every, run.settings.post_list, lane.connection.id());
        let Progress { mut sent, mut offset, mut unsignalled, .. } = self.progress[index];
        let (end, mut listed) = (sent + count, 0);
        while sent < end {
            if validate {
                run.prepare(index, sent)?;
            }
            sent += 1;
            unsignalled += 1;
            let signal = unsignalled == every || sent == self.quota;
            if signal {
                unsignalled = 0;
                self.awaited += 1;
            }
            let tag = (index as u64) << LANE_SHIFT | u64::from(sent as u32);
            let (local, remote) = (lane.memory.part(offset..offset + size)?, lane.at(offset, size));
            let request = match verb {
                Verb::Write if validate => {
                    run.worker.post(id, Request::write(local, remote).signalled(false))?;
                    let echo = run.layout.extra() + offset;
                    Request::read(lane.memory.part(echo..echo + size)?, remote)
                }
                Verb::Write => Request::write(local, remote),
                Verb::Read => Request::read(local, remote),
                Verb::Send => Request::send(local),
                Verb::Atomic => Request::fetch_add(local, remote, 1),
            };
            run.worker.post(id, request.tag(tag).signalled(signal))?;
            offset = slots.after(offset);
            listed += 1;
            if listed == list {
                listed = 0;
                run.worker.submit();
            }
        }
        let progress = &mut self.progress[index];
        (progress.sent, progress.offset, progress.unsignalled) = (sent, offset, unsignalled);
        Ok(())
    }

    /// Posts an empty read, which completes once the peer has placed all that came before it.
    fn fence(&mut self, index: usize) -> Result<()> {
        let progress = &mut self.progress[index];
        if progress.fenced < progress.sent {
            (progress.fenced, progress.unsignalled) = (progress.sent, 0);
            let tag = (index as u64) << LANE_SHIFT | FENCE | u64::from(progress.sent as u32);
            let request = Request::read((), Remote::default()).tag(tag);
            self.run.worker.post(&self.run.lanes[index].connection, request)?;
            self.awaited += 1;
        }
        Ok(())
    }

    /// Takes the completions that are there. The first poll sends what was posted.
    #[inline(always)]
    fn reap(&mut self) -> Result<()> {
        for _ in 0..EVENTS_PER_TURN {
            let Some(event) = self.run.worker.poll()? else { break };
            let Some(tag) = completion(event)?.map(|done| done.tag()) else { continue };
            let index = (tag >> LANE_SHIFT) as usize;
            let before = self.progress[index].done;
            let done = before + u64::from((tag as u32).wrapping_sub(before as u32));
            if self.run.settings.validate {
                (before..done).try_for_each(|number| self.run.verify_completed(index, number))?;
            }
            let progress = &mut self.progress[index];
            progress.done = done;
            self.done += done - before;
            if !self.fences || tag & FENCE != 0 {
                self.placed += done - progress.placed;
                progress.placed = done;
                self.arrivals.pass(self.placed, Instant::now);
            }
            if !progress.ready {
                progress.ready = true;
                self.ready.push_back(index);
            }
            self.awaited -= 1;
            if self.awaited == 0 {
                break;
            }
        }
        Ok(())
    }

    /// Keeps the queues full until `deadline`, or until `goal` messages have arrived.
    fn pump(&mut self, goal: u64, deadline: Option<Instant>) -> Result<()> {
        while self.placed < goal {
            let mut posted = 0;
            for _ in 0..self.ready.len() {
                let Some(index) = self.ready.pop_front() else { break };
                posted += self.fill(index)? as u32;
                if posted >= EVENTS_PER_TURN {
                    break;
                }
            }
            self.reap()?;
            if self.run.watch.turn(posted, self.done, deadline)? {
                break;
            }
        }
        Ok(())
    }
}

/// Whether requests complete when TCP has their bytes.
fn completes_early(run: &Run<'_>) -> bool {
    run.bench.is_iwarp() && !run.settings.test.verb.fetches() && !run.settings.reads_back()
}

impl Stream for Sender<'_> {
    fn advance(&mut self, deadline: Instant) -> Result<bool> {
        if Instant::now() < deadline {
            self.pump(u64::MAX, Some(deadline))?;
        }
        Ok(true)
    }

    fn mark(&mut self) -> Result<Mark> {
        if self.fences {
            (0..self.progress.len()).try_for_each(|index| self.fence(index))?;
            while self.placed < self.sent {
                self.reap()?;
                self.run.watch.turn(0, self.done, None)?;
            }
        }
        Ok((self.placed, Instant::now()))
    }
}

pub(crate) fn send(run: Run<'_>, emit: &mut dyn FnMut(Row)) -> Result<()> {
    let (settings, size) = (run.settings, run.size);
    let mut sender = Sender::new(run);
    let Some(each) = quota(settings) else {
        return by_the_clock(&mut sender, settings.length, size, emit);
    };
    let start = sender.mark()?;
    sender.pump(each * u64::from(settings.queue_pairs), None)?;
    let mut row = window(size, start, (sender.placed, Instant::now()));
    // A peak from early completions would be the speed of filling a socket's buffer.
    if sender.fences || !completes_early(&sender.run) {
        let rate = peak_rate(&sender.posts, &sender.arrivals).max(row.messages_per_second);
        row.peak_bytes_per_second = Some(rate * size as f64);
    }
    emit(Row::Bandwidth(row));
    Ok(())
}
