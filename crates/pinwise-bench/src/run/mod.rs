//! The measuring loops. None allocates, and the bandwidth loops seldom read the clock.

mod bandwidth;
mod inbox;
mod latency;
mod pacer;
mod receiver;
mod sender;
mod tally;
mod team;
mod watch;

use std::{
    thread,
    time::{Duration, Instant},
};

use inbox::Inbox;
pub(crate) use inbox::prepare;
use pinwise::{Completion, Error, Features, Remote, Request, Result, Sink, Source, Worker};
pub(crate) use team::{Team, with_team};
use watch::{Signals, Watch};

use crate::{
    Bench, Latency, Settings, Verb,
    lanes::{Crew, Fence, Lane, Lanes, completion},
    layout::{Layout, Slots},
    pattern::Pattern,
};

/// Events that a loop takes before it attends to anything else.
const EVENTS_PER_TURN: u32 = 256;

/// Where a tag that also counts messages holds its queue pair.
const LANE_SHIFT: u32 = 33;

/// From [`Layout::extra`]: where the sender finds its credit, where the receiver keeps the one that it
/// is writing, and where a fence's byte lands.
const CREDIT_IN: usize = 0;
const CREDIT_OUT: usize = 64;
const FENCE_SINK: usize = 128;

/// The request that a test posts.
#[derive(Clone, Copy)]
enum Operation {
    Write,
    WriteImmediate,
    Read,
    Send,
    SendImmediate,
    Add,
    Swap,
}

impl Operation {
    fn of(settings: &Settings) -> Self {
        match settings.test.verb {
            Verb::Write if settings.immediate => Self::WriteImmediate,
            Verb::Write => Self::Write,
            Verb::Read => Self::Read,
            Verb::Send if settings.immediate => Self::SendImmediate,
            Verb::Send => Self::Send,
            Verb::Atomic if settings.compare_swap => Self::Swap,
            Verb::Atomic => Self::Add,
        }
    }

    /// A validated swap knows what its word holds, and counts it up. Any other swaps 0 for 0.
    #[inline(always)]
    fn request<M: Source + Sink>(
        self,
        local: M,
        remote: Remote,
        number: u32,
        held: Option<u64>,
    ) -> Request<M> {
        match self {
            Self::Write => Request::write(local, remote),
            Self::WriteImmediate => Request::write_with_immediate(local, remote, number),
            Self::Read => Request::read(local, remote),
            Self::Send => Request::send(local),
            Self::SendImmediate => Request::send_with_immediate(local, number),
            Self::Add => Request::fetch_add(local, remote, 1),
            Self::Swap => {
                Request::compare_swap(local, remote, held.unwrap_or(0), held.map_or(0, |n| n + 1))
            }
        }
    }
}

/// What one thread measured.
enum Part {
    Bandwidth(Box<tally::Tally>),
    Latency(Option<Box<Latency>>),
}

/// One size of a test, as all of an end's threads see it.
#[derive(Clone, Copy)]
pub(crate) struct Plan<'a> {
    bench: &'a Bench,
    layout: Layout,
    fence: Fence,
    leads: bool,
    peer_is_pinwise: bool,
    size: u32,
    start: Instant,
}

impl<'a> Plan<'a> {
    pub(crate) fn now(
        bench: &'a Bench,
        lanes: &Lanes,
        leads: bool,
        pinwise: bool,
        size: u32,
    ) -> Self {
        let layout = lanes.layout;
        let fence = lanes.fence;
        let start = Instant::now();
        Self { bench, layout, fence, leads, peer_is_pinwise: pinwise, size, start }
    }
}

/// One thread's part in a test, at one size.
struct Run<'a> {
    bench: &'a Bench,
    settings: &'a Settings,
    worker: &'a mut Worker,
    lanes: &'a [Lane],
    /// The index of its first queue pair among all.
    first: usize,
    inbox: Inbox<'a>,
    layout: Layout,
    slots: Slots,
    size: usize,
    operation: Operation,
    fence: Fence,
    leads: bool,
    peer_is_pinwise: bool,
    start: Instant,
    watch: Watch<'a>,
}

impl<'a> Run<'a> {
    fn new(plan: Plan<'a>, crew: &'a mut Crew, signals: &'a Signals) -> Self {
        let Plan { bench, layout, fence, leads, peer_is_pinwise, start, .. } = plan;
        let size = plan.size as usize;
        Self {
            bench,
            settings: &bench.settings,
            worker: &mut crew.worker,
            lanes: &crew.lanes,
            first: crew.first,
            inbox: Inbox::new(bench, layout, crew.shared.as_ref(), size),
            layout,
            slots: layout.slots(size),
            size,
            operation: Operation::of(&bench.settings),
            fence,
            leads,
            peer_is_pinwise,
            start,
            watch: Watch::new(bench, signals),
        }
    }

    fn is_in_software(&self) -> bool {
        self.bench.device.supports(Features::HOST_PROGRESS)
    }

    /// Lets the device answer the peer, which a card does by itself.
    fn serve(&mut self) -> Result<()> {
        let in_software = self.is_in_software();
        while !self.watch.is_released() {
            match self.worker.poll()? {
                Some(event) => drop(completion(event)?),
                None if !in_software => thread::park_timeout(Duration::from_millis(100)),
                None if self.settings.events => self.watch.sleep(self.worker, None)?,
                None => {}
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn check_immediate(&self, done: &Completion) -> Result<()> {
        if self.settings.immediate && done.immediate().is_none() {
            return Err(mismatch("a message came without immediate data".to_owned()));
        }
        Ok(())
    }

    /// Makes ready for validation the operand of a message that is about to be posted: new bytes to
    /// send, or wrong ones for a fetch to replace. Returns how often its slot was used before.
    #[cold]
    fn prepare(&self, lane: usize, number: u64) -> Result<u64> {
        let pattern = Pattern::message(self.first + lane, self.size, number);
        pattern.fill(&self.lanes[lane].memory, self.slots.of(number), self.size)?;
        Ok(number / self.slots.count())
    }

    /// Checks what a completed fetch brought, or a write's echo.
    #[cold]
    fn verify_completed(&self, lane: usize, number: u64) -> Result<()> {
        let memory = &self.lanes[lane].memory;
        let at = self.slots.of(number);
        let checked = match self.settings.test.verb {
            Verb::Read => {
                self.compare(Pattern::initial(self.first + lane).skip(at), lane, at, self.size)
            }
            Verb::Write if self.settings.reads_back() => {
                let pattern = Pattern::message(self.first + lane, self.size, number);
                self.compare(pattern, lane, self.layout.extra() + at, self.size)
            }
            // Each word has been added to once in every earlier round of the slots.
            Verb::Atomic => match (memory.load_u64(at)?, number / self.slots.count()) {
                (found, expected) if found == expected => Ok(()),
                (found, expected) => Err(mismatch(format!("it fetched {found}, not {expected}"))),
            },
            Verb::Write | Verb::Send => Ok(()),
        };
        checked.map_err(|why| self.invalid(lane, number, why))
    }

    /// Checks a message from the peer, of which `len` bytes arrived and the first `patterned` are
    /// the pattern's.
    #[cold]
    fn verify_arrived(&self, lane: usize, number: u64, len: usize, patterned: usize) -> Result<()> {
        let at = self.layout.target() + self.slots.of(number);
        let checked = match len == self.size {
            // The writer may be ahead by now. It reads its own bytes back.
            true if self.settings.reads_back() => Ok(()),
            true => {
                self.compare(Pattern::message(self.first + lane, len, number), lane, at, patterned)
            }
            false => Err(mismatch(format!("{len} bytes arrived"))),
        };
        checked.map_err(|why| self.invalid(lane, number, why))
    }

    fn compare(&self, pattern: Pattern, lane: usize, at: usize, len: usize) -> Result<()> {
        pattern.check(&self.lanes[lane].memory, at, len, self.settings.validation_details)
    }

    fn invalid(&self, lane: usize, number: u64, why: Error) -> Error {
        let lane = self.first + lane;
        why.context(format_args!(
            "data validation failed at message {number} of {} bytes on queue pair {lane}",
            self.size
        ))
    }
}

fn mismatch(what: String) -> Error {
    Error::protocol(what)
}

fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}
