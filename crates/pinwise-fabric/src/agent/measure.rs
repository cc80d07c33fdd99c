//! Measures one direction of a link, with RDMA Reads and Writes alone, so the peer only has to be there.
//!
//! Links run from a few Mbit/s to 400 Gbit/s, so everything is done for a time. A fast link may end
//! sooner, by a count of bytes.
//! Writes go in *slices*. A small read ends each, because on iWARP a write completes before its bytes
//! arrive.

use std::{
    collections::VecDeque,
    thread,
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Event, Operation, Request, Result};

use super::{control::Control, link::Link};
use crate::wire::{Measured, Pace, Trouble, explain};

/// The part of a buffer that is written and compared, and the largest message.
pub(super) const AREA_BYTES: usize = 512 << 10;
/// The small message, which follows the area.
const PROBE_BYTES: usize = 8;
pub(super) const BUFFER_BYTES: usize = AREA_BYTES + PROBE_BYTES;

/// More than a jumbo frame, so the first slice already tries the path's MTU.
const LEAST_SLICE: usize = 16 << 10;
/// At 400 Gbit/s the slices in flight then last 2.7 ms, which outlasts a late wake-up.
const MOST_SLICE: usize = 32 * AREA_BYTES;
const SLICES_IN_FLIGHT: usize = 8;
/// A slice has its writes, one more where it wraps around the area, and its read.
pub(super) const SEND_DEPTH: u32 = (SLICES_IN_FLIGHT * (MOST_SLICE / AREA_BYTES + 2)) as u32;
/// Slices grow until one takes this long to complete, and shrink at eight times that. So the link
/// stays busy while this thread sleeps, and a window ends soon after its last post.
const SLICE_TIME: Duration = Duration::from_millis(4);

/// The bandwidth is the median of this many windows, so one stall of a processor does not count.
const WINDOWS: u32 = 5;
const LEAST_PROBES: usize = 3;
const MOST_PROBES: usize = 1000;

/// The longest that [`run`] can take for each link.
pub(crate) fn longest(pace: Pace) -> Duration {
    // The probes, the time by which windows may overrun, and the slices of the last window.
    let waits = (LEAST_PROBES + 3) + 1 + (SLICES_IN_FLIGHT + 1);
    pace.duration * 2 + pace.patience * waits as u32
}

/// The sending end of one link.
struct Sender<'a> {
    link: &'a mut Link,
    pace: Pace,
    slice_bytes: usize,
    /// Where in the area the next write goes.
    offset: usize,
    /// The bytes that are known to have arrived.
    arrived: u64,
}

fn unreachable(error: Error) -> Trouble {
    Trouble::Unreachable(explain(&error))
}

/// Measures `links` one after another. With `spins` it polls for the answers to small messages, which
/// keeps interrupts out of the latency.
pub(super) fn run<'a>(
    links: impl Iterator<Item = Result<&'a mut Link, Trouble>>,
    control: &mut Control<'_>,
    pace: Pace,
    spins: bool,
) -> Vec<Result<Measured, Trouble>> {
    let start = |link| Sender { link, pace, slice_bytes: LEAST_SLICE, offset: 0, arrived: 0 };
    let mut senders: Vec<_> = links.map(|link| link.map(start)).collect();
    // No bulk is sent before the peer has answered, which only the real one can.
    try_together(&mut senders, control, pace, Sender::post_read, unreachable);
    try_together(&mut senders, control, pace, Sender::post_slice, |_| Trouble::LargeLost);
    let measure = |sender: Result<Sender<'_>, Trouble>| {
        let mut sender = sender?;
        sender.arrived = LEAST_SLICE as u64;
        sender.measure(control, spins).map_err(unreachable)
    };
    senders.into_iter().map(measure).collect()
}

/// Posts on all links and then waits for all, so a host with eight dead rails costs one wait and not eight.
fn try_together<'a>(
    senders: &mut [Result<Sender<'a>, Trouble>],
    control: &mut Control<'_>,
    pace: Pace,
    post: fn(&mut Sender<'a>) -> Result<()>,
    trouble: fn(Error) -> Trouble,
) {
    let mut each = |step: &mut dyn FnMut(&mut Sender<'a>) -> Result<()>| {
        for slot in senders.iter_mut() {
            if let Ok(sender) = slot
                && let Err(error) = step(sender)
            {
                *slot = Err(trouble(error));
            }
        }
    };
    each(&mut |sender| post(sender).map(|()| sender.link.worker.flush()));
    let deadline = Instant::now() + pace.patience;
    each(&mut |sender| sender.await_read(control, deadline, false));
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

impl Sender<'_> {
    fn measure(&mut self, control: &mut Control<'_>, spins: bool) -> Result<Measured> {
        let latency_us = self.latency_us(control, spins)?;
        let start = Instant::now();
        let bytes_per_second = match self.bandwidth(control) {
            // A link that moves and then stalls is slow.
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                self.arrived as f64 / start.elapsed().as_secs_f64()
            }
            outcome => outcome?,
        };
        let written = self.arrived.min(AREA_BYTES as u64) as u32;
        Ok(Measured { bytes_per_second, latency_us, written })
    }

    fn latency_us(&mut self, control: &mut Control<'_>, spins: bool) -> Result<f64> {
        // Only a card on a bus does without processors. `soft`, rxe and siw may need this very core.
        let spins = spins && self.link.worker.device().pins_queues();
        let mut halves = Vec::with_capacity(MOST_PROBES);
        let end = Instant::now() + self.pace.duration / 20;
        while halves.len() < LEAST_PROBES || halves.len() < MOST_PROBES && Instant::now() < end {
            let start = Instant::now();
            self.post_read()?;
            self.await_read(control, start + self.pace.patience, spins)?;
            halves.push(start.elapsed().as_secs_f64() * 1e6 / 2.0);
        }
        Ok(median(halves))
    }

    fn bandwidth(&mut self, control: &mut Control<'_>) -> Result<f64> {
        let length = self.pace.duration / WINDOWS;
        // On a link that only trickles, each window overruns. The whole round would wait for that.
        let latest = Instant::now() + self.pace.duration + self.pace.patience;
        // The first window finds the size of a slice, and uses up a shaper's burst.
        let first = self.window(control, length)?;
        let mut rates = Vec::new();
        while rates.len() < WINDOWS as usize && Instant::now() < latest {
            rates.push(self.window(control, length)?);
        }
        Ok(if rates.is_empty() { first } else { median(rates) })
    }

    /// Bytes a second, from the first post to the last arrival. Nothing is in flight before or after,
    /// so a late wake-up can lower the figure and never raise it.
    fn window(&mut self, control: &mut Control<'_>, length: Duration) -> Result<f64> {
        let start = Instant::now();
        let before = self.arrived;
        let mut in_flight = VecDeque::with_capacity(SLICES_IN_FLIGHT);
        let mut is_open = true;
        let mut left = self.pace.window_bytes;
        loop {
            while is_open && left > 0 && in_flight.len() < SLICES_IN_FLIGHT {
                in_flight.push_back((Instant::now(), self.slice_bytes));
                left = left.saturating_sub(self.slice_bytes as u64);
                self.post_slice()?;
            }
            let Some((posted, bytes)) = in_flight.pop_front() else { break };
            self.await_read(control, Instant::now() + self.pace.patience, false)?;
            self.arrived += bytes as u64;
            self.resize(bytes, posted.elapsed());
            is_open = start.elapsed() < length;
        }
        Ok((self.arrived - before) as f64 / start.elapsed().as_secs_f64())
    }

    fn resize(&mut self, bytes: usize, took: Duration) {
        if bytes != self.slice_bytes {
            return;
        }
        if took < SLICE_TIME {
            self.slice_bytes = (bytes * 2).min(MOST_SLICE);
        } else if took > SLICE_TIME * 8 {
            self.slice_bytes = (bytes / 2).max(LEAST_SLICE);
        }
    }

    fn post_slice(&mut self) -> Result<()> {
        let Link { worker, connection, buffer, remote, .. } = &mut *self.link;
        let mut left = self.slice_bytes;
        while left > 0 {
            let range = self.offset..AREA_BYTES.min(self.offset + left);
            left -= range.len();
            self.offset = range.end % AREA_BYTES;
            let write = Request::write(buffer.part(range.clone())?, remote.slice(range)?);
            worker.post(&*connection, write.signalled(false))?;
        }
        self.post_read()
    }

    fn post_read(&mut self) -> Result<()> {
        let Link { worker, connection, buffer, remote, .. } = &mut *self.link;
        let probe = AREA_BYTES..BUFFER_BYTES;
        worker
            .post(&*connection, Request::read(buffer.part(probe.clone())?, remote.slice(probe)?))?;
        Ok(())
    }

    /// Waits for the oldest read.
    fn await_read(
        &mut self,
        control: &mut Control<'_>,
        deadline: Instant,
        spins: bool,
    ) -> Result<()> {
        loop {
            // The clock is read first, so an answer that came while this thread was paused counts.
            let now = Instant::now();
            control.attend(now)?;
            match self.link.worker.poll()? {
                Some(Event::Completed(done)) => {
                    done.result()?;
                    if done.operation() == Operation::Read {
                        return Ok(());
                    }
                }
                Some(Event::Closed(_, cause)) => return Err(cause),
                Some(_) => {}
                None if now >= deadline => {
                    let message = format!("a read had no answer within {:?}", self.pace.patience);
                    return Err(Error::new(ErrorKind::TimedOut, message));
                }
                // Rank 0's leader may need this core.
                None if spins => thread::yield_now(),
                None => control.sleep([&mut self.link.worker], Some(deadline))?,
            }
        }
    }
}
