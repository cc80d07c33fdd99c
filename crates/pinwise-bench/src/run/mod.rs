//! The measuring loops. None allocates, and the bandwidth loops seldom read the clock.

mod latency;
mod receiver;
mod sender;
mod watch;

use std::time::{Duration, Instant};

pub(crate) use latency::latency;
use pinwise::{Error, ErrorKind, Result, Worker};
pub(crate) use receiver::receive;
pub(crate) use sender::send;
use watch::Watch;

use crate::{
    Bandwidth, Bench, Length, Role, Row, Settings, Verb,
    control::Control,
    lanes::{Lane, Lanes},
    layout::{Layout, Slots},
    pattern::Pattern,
};

/// Events that a loop takes before it attends to anything else.
const EVENTS_PER_TURN: u32 = 256;

/// Where the sender finds its credit, and where the receiver keeps the one that it is writing, from
/// [`Layout::extra`].
const CREDIT_IN: usize = 0;
const CREDIT_OUT: usize = 64;

/// One end's part in a test, at one size.
pub(crate) struct Run<'a> {
    bench: &'a Bench,
    settings: &'a Settings,
    worker: &'a mut Worker,
    lanes: &'a [Lane],
    layout: Layout,
    slots: Slots,
    size: usize,
    role: Role,
    peer_is_pinwise: bool,
    watch: Watch<'a>,
}

impl<'a> Run<'a> {
    pub(crate) fn new(
        bench: &'a Bench,
        lanes: &'a mut Lanes,
        control: &'a mut Control,
        peer_is_pinwise: bool,
        size: usize,
    ) -> Self {
        Self {
            bench,
            settings: &bench.settings,
            worker: &mut lanes.worker,
            lanes: &lanes.all,
            layout: lanes.layout,
            slots: lanes.layout.slots(size),
            size,
            role: control.role,
            peer_is_pinwise,
            watch: Watch::new(control, &bench.settings),
        }
    }

    /// Makes ready for validation the operand of a message that is about to be posted: new bytes to
    /// send, or wrong ones for a fetch to replace.
    #[cold]
    fn prepare(&self, lane: usize, number: u64) -> Result<()> {
        let pattern = Pattern::message(lane, self.size, number);
        pattern.fill(&self.lanes[lane].memory, self.slots.of(number), self.size)
    }

    /// Checks what a completed fetch brought, or a write's echo.
    #[cold]
    fn verify_completed(&self, lane: usize, number: u64) -> Result<()> {
        let (memory, at) = (&self.lanes[lane].memory, self.slots.of(number));
        let checked = match self.settings.test.verb {
            Verb::Read => Pattern::initial(lane).skip(at).check(memory, at, self.size),
            Verb::Write if self.settings.reads_back() => Pattern::message(lane, self.size, number)
                .check(memory, self.layout.extra() + at, self.size),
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
            true => {
                Pattern::message(lane, len, number).check(&self.lanes[lane].memory, at, patterned)
            }
            false => Err(mismatch(format!("{len} bytes arrived"))),
        };
        checked.map_err(|why| self.invalid(lane, number, why))
    }

    fn invalid(&self, lane: usize, number: u64, why: Error) -> Error {
        why.context(format_args!(
            "data validation failed at message {number} of {} bytes on queue pair {lane}",
            self.size
        ))
    }
}

fn mismatch(what: String) -> Error {
    Error::new(ErrorKind::Protocol, what)
}

/// Messages on each queue pair, where that is known.
fn quota(settings: &Settings) -> Option<u64> {
    match settings.length {
        Length::Count { iterations } => Some(iterations),
        _ => None,
    }
}

#[inline(always)]
fn post_receive(worker: &mut Worker, lane: &Lane, at: usize, size: usize, tag: u64) -> Result<()> {
    Ok(worker.receive(&lane.connection, lane.memory.part(at..at + size)?, tag)?)
}

/// Readies a send test for its starting barrier: fills the receive queues, or clears the credits.
///
/// A counted run posts as many receives in all as messages will come, so none is left for the next
/// size.
pub(crate) fn prepare_receives(
    bench: &Bench,
    lanes: &mut Lanes,
    role: Role,
    size: usize,
) -> Result<()> {
    let (layout, slots) = (lanes.layout, lanes.layout.slots(size));
    for (index, lane) in lanes.all.iter().enumerate() {
        if role == Role::Server || bench.settings.test.is_ping_pong() {
            for number in 0..bench.settings.rx_depth.into() {
                let at = layout.target() + slots.of(number);
                post_receive(&mut lanes.worker, lane, at, size, index as u64)?;
            }
        } else if bench.credit_step().is_some() {
            lane.memory.store_u32(layout.extra() + CREDIT_IN, 0)?;
        }
    }
    Ok(())
}

/// A count of messages, and when it held.
type Mark = (u64, Instant);

/// An end of a bandwidth test, as the clock drives it.
trait Stream {
    /// Moves messages until `deadline`. Returns false if the run is over before that.
    fn advance(&mut self, deadline: Instant) -> Result<bool>;

    /// The messages that are known to have arrived.
    fn mark(&mut self) -> Result<Mark>;
}

fn window(size: usize, from: Mark, to: Mark) -> Bandwidth {
    Bandwidth::new(size as u32, to.0 - from.0, to.1.saturating_duration_since(from.1))
}

fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}

/// Measures a run that goes by the clock: the middle of a timed one, or each period of an endless
/// one.
fn by_the_clock(
    stream: &mut impl Stream,
    length: Length,
    size: usize,
    emit: &mut dyn FnMut(Row),
) -> Result<()> {
    let start = Instant::now();
    match length {
        Length::Timed { seconds: whole, margin_seconds: margin } => {
            let mut mark_at = |time| {
                stream.advance(start + seconds(time))?;
                stream.mark()
            };
            let row = window(size, mark_at(margin)?, mark_at(whole - margin)?);
            mark_at(whole)?;
            emit(Row::Bandwidth(row));
        }
        Length::Endless { period_seconds } => {
            let mut from = stream.mark()?;
            while stream.advance(Instant::now() + seconds(period_seconds))? {
                let to = stream.mark()?;
                emit(Row::Bandwidth(window(size, from, to)));
                from = to;
            }
        }
        Length::Count { .. } => unreachable!("a counted run does not go by the clock"),
    }
    Ok(())
}
