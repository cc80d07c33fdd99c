//! What one measuring thread works with during one size: its worker, its queue pairs and their
//! layout. The checks of `--data_validation` are here too, as every loop shares them.

use std::{
    thread,
    time::{Duration, Instant},
};

use pinwise::{Error, Features, Remote, Request, Result, Sink, Source, Worker};

use super::{
    receives::ReceiveSlots,
    watchdog::{SharedFlags, Watchdog},
};
use crate::{
    Bench, Settings, Verb,
    layout::{Layout, Slots},
    pattern::Pattern,
    qps::{Fence, TestQp, TestQps, WorkerQps, completion},
};

/// Events that a loop takes before it attends to anything else.
pub(super) const EVENTS_PER_TURN: u32 = 256;

/// The request that a test posts.
#[derive(Clone, Copy)]
pub(super) enum Operation {
    Write,
    WriteImmediate,
    Read,
    Send,
    SendImmediate,
    Add,
    Swap,
}

/// Evaluates `$body` with `$name` as a closure that gives `$operation`. Each operation has a closure
/// of its own type, so a function that takes it is compiled for each, and its loop does not ask
/// which test it is in.
macro_rules! with_constant {
    ($operation:expr, |$name:ident| $body:expr) => {
        with_constant!(
            $operation, $name, $body, Write WriteImmediate Read Send SendImmediate Add Swap
        )
    };
    ($operation:expr, $name:ident, $body:expr, $($variant:ident)*) => {
        match $operation {
            $(Operation::$variant => {
                let $name = || Operation::$variant;
                $body
            })*
        }
    };
}

pub(super) use with_constant;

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

    /// Whether the peer's card answers it, and not the peer.
    #[inline(always)]
    pub(super) fn fetches(self) -> bool {
        matches!(self, Self::Read | Self::Add | Self::Swap)
    }

    /// Whether it uses up one of the peer's receives.
    #[inline(always)]
    pub(super) fn takes_receive(self) -> bool {
        matches!(self, Self::WriteImmediate | Self::Send | Self::SendImmediate)
    }

    /// `number` is the immediate data. With validation, `held` is the value that the remote word
    /// must hold, and a swap adds 1 to it. Otherwise a swap replaces 0 with 0.
    #[inline(always)]
    pub(super) fn request<M: Source + Sink>(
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

/// One size of a test, as all of an end's threads see it.
#[derive(Clone, Copy)]
pub(crate) struct Plan<'a> {
    pub bench: &'a Bench,
    pub layout: Layout,
    pub fence: Fence,
    pub leads: bool,
    pub peer_is_pinwise: bool,
    pub size: u32,
    pub start: Instant,
}

impl<'a> Plan<'a> {
    /// A plan whose clock starts now.
    pub(crate) fn now(
        bench: &'a Bench,
        qps: &TestQps,
        leads: bool,
        pinwise: bool,
        size: u32,
    ) -> Self {
        let layout = qps.layout;
        let fence = qps.fence;
        let start = Instant::now();
        Self { bench, layout, fence, leads, peer_is_pinwise: pinwise, size, start }
    }
}

/// One thread's part in a test, at one size.
pub(super) struct Run<'a> {
    pub bench: &'a Bench,
    pub settings: &'a Settings,
    pub worker: &'a mut Worker,
    pub qps: &'a [TestQp],
    /// The index of its first queue pair among all.
    pub first: usize,
    pub receive_slots: ReceiveSlots<'a>,
    pub layout: Layout,
    pub slots: Slots,
    pub size: usize,
    pub operation: Operation,
    pub fence: Fence,
    pub leads: bool,
    pub peer_is_pinwise: bool,
    pub start: Instant,
    pub watchdog: Watchdog<'a>,
}

impl<'a> Run<'a> {
    pub(super) fn new(plan: Plan<'a>, group: &'a mut WorkerQps, flags: &'a SharedFlags) -> Self {
        let Plan { bench, layout, fence, leads, peer_is_pinwise, start, .. } = plan;
        let size = plan.size as usize;
        Self {
            bench,
            settings: &bench.settings,
            worker: &mut group.worker,
            qps: &group.qps,
            first: group.first,
            receive_slots: ReceiveSlots::new(bench, layout, group.shared.as_ref(), size),
            layout,
            slots: layout.slots(size),
            size,
            operation: Operation::of(&bench.settings),
            fence,
            leads,
            peer_is_pinwise,
            start,
            watchdog: Watchdog::new(bench, flags),
        }
    }

    pub(super) fn is_in_software(&self) -> bool {
        self.bench.device.supports(Features::HOST_PROGRESS)
    }

    /// Lets the device answer the peer, which a card does by itself.
    pub(super) fn serve(&mut self) -> Result<()> {
        let in_software = self.is_in_software();
        while !self.watchdog.is_released(self.worker, 0)? {
            match self.worker.poll()? {
                Some(event) => {
                    completion(event)?;
                }
                None if !in_software => thread::park_timeout(Duration::from_millis(100)),
                None if self.settings.events => self.watchdog.sleep(self.worker, None)?,
                None => {}
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn check_immediate(&self, has_immediate: bool) -> Result<()> {
        if self.settings.immediate && !has_immediate {
            return Err(Error::protocol("a message came without immediate data"));
        }
        Ok(())
    }

    /// Fills a message's local buffer before a validated post: with new bytes to send, or with wrong
    /// ones for a fetch to replace. Returns how often its slot was used before.
    #[cold]
    pub(super) fn prepare(&self, index: usize, number: u64) -> Result<u64> {
        let pattern = Pattern::message(self.first + index, self.size, number);
        pattern.fill(&self.qps[index].memory, self.slots.of(number), self.size)?;
        Ok(number / self.slots.count())
    }

    /// Checks what a completed fetch brought, or a write's echo.
    #[cold]
    pub(super) fn verify_completed(&self, index: usize, number: u64) -> Result<()> {
        let memory = &self.qps[index].memory;
        let at = self.slots.of(number);
        let checked = match self.settings.test.verb {
            Verb::Read => {
                self.compare(Pattern::initial(self.first + index).skip(at), index, at, self.size)
            }
            Verb::Write if self.settings.reads_back() => {
                let pattern = Pattern::message(self.first + index, self.size, number);
                self.compare(pattern, index, self.layout.extra() + at, self.size)
            }
            // Each word has been added to once in every earlier round of the slots.
            Verb::Atomic => match (memory.load_u64(at)?, number / self.slots.count()) {
                (found, expected) if found == expected => Ok(()),
                (found, expected) => {
                    Err(Error::protocol(format!("it fetched {found}, not {expected}")))
                }
            },
            Verb::Write | Verb::Send => Ok(()),
        };
        checked.map_err(|why| self.invalid(index, number, why))
    }

    /// Checks a message from the peer, of which `len` bytes arrived and the first `patterned` are
    /// the pattern's.
    #[cold]
    pub(super) fn verify_arrived(
        &self,
        index: usize,
        number: u64,
        len: usize,
        patterned: usize,
    ) -> Result<()> {
        let at = self.layout.target() + self.slots.of(number);
        let checked = if len != self.size {
            Err(Error::protocol(format!("{len} bytes arrived")))
        } else if self.settings.reads_back() {
            // The writer may be ahead by now. It reads its own bytes back.
            Ok(())
        } else {
            self.compare(Pattern::message(self.first + index, len, number), index, at, patterned)
        };
        checked.map_err(|why| self.invalid(index, number, why))
    }

    fn compare(&self, pattern: Pattern, index: usize, at: usize, len: usize) -> Result<()> {
        pattern.check(&self.qps[index].memory, at, len, self.settings.validation_details)
    }

    fn invalid(&self, index: usize, number: u64, why: Error) -> Error {
        let index = self.first + index;
        why.context(format_args!(
            "data validation failed at message {number} of {} bytes on queue pair {index}",
            self.size
        ))
    }
}

pub(super) fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}
