//! Which peers a server has room for, and whose work may start.
//!
//! One `Admission` serves all workers of a server, and each connection has a `Share` of it. They do no
//! I/O and read no clock. Small work takes no lock, and large work takes one to start and one to end.

mod config;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    fmt, mem,
    sync::{Arc, Mutex, MutexGuard},
    task::Waker,
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Result};
use pinwise_base::sync::lock;

pub use self::config::AdmissionConfig;
use crate::time::after;

/// A peer that has waited this long with no sign of life must give one before it gets memory.
const SILENCE: Duration = Duration::from_millis(100);
/// However short the stall timeout, connections are not looked at more often than this.
const SHORTEST_SWEEP: Duration = Duration::from_millis(5);

/// A connection that waits for memory.
struct Waiting {
    cost: usize,
    waker: Waker,
}

#[derive(Default)]
struct State {
    connections: usize,
    /// The cost of all work in progress.
    held: usize,
    /// The connections that wait and hold nothing, by ticket. They go before all others.
    line: BTreeMap<u64, Waiting>,
    /// Those that wait for more than they hold, by ticket.
    second_line: BTreeMap<u64, Waiting>,
    tickets: u64,
    /// Until then the budget counts as short.
    short_until: Option<Instant>,
}

impl State {
    fn leave_lines(&mut self, ticket: u64) -> bool {
        self.line.remove(&ticket).or_else(|| self.second_line.remove(&ticket)).is_some()
    }

    /// Whether `cost` fits under `most` once those `ahead` have had theirs.
    fn fits<'a>(&self, ahead: impl Iterator<Item = &'a Waiting>, cost: usize, most: usize) -> bool {
        let mut total = self.held.saturating_add(cost);
        let mut is_alone = self.held == 0;
        for waiting in ahead {
            total = total.saturating_add(waiting.cost);
            is_alone = false;
            if total > most {
                break;
            }
        }
        is_alone || total <= most
    }

    /// The waker of the connection whose turn is next, if its work fits now. When that one leaves the
    /// line it wakes the next, and so on.
    fn next_to_wake(&self, limit: usize) -> Option<Waker> {
        let (next, most) = match self.line.values().next() {
            Some(first) => (first, limit + limit / 2),
            None => (self.second_line.values().next()?, limit),
        };
        self.fits([].iter(), next.cost, most).then(|| next.waker.clone())
    }
}

struct Shared {
    config: AdmissionConfig,
    /// Guards the sums and the lines. No waker is woken while it is held.
    state: Mutex<State>,
}

/// Shares a server's memory between its connections, on all of its workers. Clones are the same.
///
/// A piece of work, such as a call, has a *cost*: the bytes that it holds while in progress. The *limit*
/// on all of them is a third of what idle connections leave.
///
/// - A newcomer is refused unless connections would still leave 8 MiB, or half of a smaller budget.
/// - A connection gets up to a quarter of the limit, while no connection that holds nothing waits.
/// - One that holds nothing may take the total to 1.5 × the limit. These go in the order of asking.
/// - Work that would be the only work always starts.
/// - Memory goes only to a peer that has shown within 100 ms that it runs. So however many peers have
///   stopped, others wait for one timeout, and not for one each.
///
/// ```
/// use std::{task::Waker, time::Instant};
/// use pinwise_runtime::{Admission, AdmissionConfig, Take};
///
/// let admission = Admission::new(AdmissionConfig::new(48 << 20, 64 << 10));
/// let mut share = admission.admit(Waker::noop().clone())?;
/// while share.take(Instant::now(), 1 << 20) == Take::Granted {}
/// assert_eq!(share.held(), 3 << 20);
/// # Ok::<(), pinwise::Error>(())
/// ```
#[derive(Clone)]
pub struct Admission(Arc<Shared>);

impl Admission {
    /// With no connections.
    pub fn new(config: AdmissionConfig) -> Self {
        Self(Arc::new(Shared { config, state: Mutex::default() }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0.state)
    }

    /// Unlocks after memory or a place in line was given up, and wakes whoever gains by that.
    fn pass_on(&self, state: MutexGuard<'_, State>) {
        let next = state.next_to_wake(self.limit_with(state.connections));
        drop(state);
        if let Some(waker) = next {
            waker.wake();
        }
    }

    /// Lets a connection in, or fails with [`ErrorKind::OverBudget`]. The `waker` is woken when a
    /// [`Take::Wait`] of that connection is worth trying again.
    pub fn admit(&self, waker: Waker) -> Result<Share> {
        let mut state = self.state();
        self.0.config.check_newcomer(state.connections)?;
        state.connections += 1;
        Ok(Share {
            admission: self.clone(),
            waker,
            held: 0,
            is_open: true,
            place: None,
            has_progressed: false,
            stalled_since: None,
        })
    }

    /// The connections that are in.
    pub fn connections(&self) -> usize {
        self.state().connections
    }

    /// The cost of all work in progress.
    pub fn held(&self) -> usize {
        self.state().held
    }

    /// The limit on that.
    pub fn limit(&self) -> usize {
        self.limit_with(self.connections())
    }

    /// What the limit is with this many connections.
    pub fn limit_with(&self, connections: usize) -> usize {
        self.0.config.limit(connections)
    }

    /// Notes that the budget has refused memory for work that was granted. For a while, stalled peers
    /// then get the short timeout, as they do while there is a line.
    pub fn note_shortage(&self, now: Instant) {
        self.state().short_until = Some(after(now, self.0.config.stall_timeout / 5));
    }

    /// How soon to [check](Share::check_progress) the connections again.
    pub fn sweep_period(&self) -> Duration {
        let sweeps = if self.held() > 0 { 100 } else { 20 };
        SHORTEST_SWEEP.max(self.0.config.stall_timeout / sweeps)
    }
}

impl fmt::Debug for Admission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = self.state();
        (f.debug_struct("Admission").field("connections", &state.connections))
            .field("held", &state.held)
            .finish()
    }
}

/// The answer of [`Share::take`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Take {
    /// The work may start. [Give its cost back](Share::give_back) when it ends.
    Granted,
    /// Ask again when the waker is woken, or when the connection has made progress or given back.
    Wait,
    /// As `Wait`, but first post something that completes only if the peer runs: a signalled RDMA Read
    /// of no bytes. The connection gets nothing until it [makes progress](Share::note_progress).
    Probe,
}

/// A connection's place in line, which it keeps while it is being probed.
#[derive(Clone, Copy, Debug)]
struct Place {
    ticket: u64,
    /// When the peer was last known to run.
    heard: Instant,
    /// A probe is unanswered.
    is_probed: bool,
}

/// One connection's part of an [`Admission`]. Dropping it gives everything back.
#[derive(Debug)]
pub struct Share {
    admission: Admission,
    waker: Waker,
    held: usize,
    is_open: bool,
    place: Option<Place>,
    /// The peer has done its part since `take` last looked.
    has_progressed: bool,
    /// When it was first found to await its peer, since the peer last did its part.
    stalled_since: Option<Instant>,
}

impl Share {
    /// The cost of its work in progress.
    pub fn held(&self) -> usize {
        self.held
    }

    /// Asks to start work of this `cost`. A connection has one place in line, so ask for its oldest work
    /// until that is granted.
    #[inline]
    pub fn take(&mut self, now: Instant, cost: usize) -> Take {
        if cost <= self.admission.0.config.small {
            Take::Granted
        } else {
            self.take_large(now, cost)
        }
    }

    fn take_large(&mut self, now: Instant, cost: usize) -> Take {
        let has_progressed = mem::take(&mut self.has_progressed);
        if let Some(place) = &mut self.place {
            if has_progressed {
                place.heard = now;
                place.is_probed = false;
            } else if place.is_probed {
                return Take::Wait;
            } else if now.saturating_duration_since(place.heard) >= SILENCE {
                place.is_probed = true;
                let mut state = self.admission.state();
                state.leave_lines(place.ticket);
                self.admission.pass_on(state);
                return Take::Probe;
            }
        }

        let mut state = self.admission.state();
        let limit = self.admission.limit_with(state.connections);
        let ticket = self.place.map_or(state.tickets, |place| place.ticket);
        let is_within_share = self.held == 0 || self.held + cost <= limit / 4;
        let fits = if self.held == 0 {
            let ahead = state.line.range(..ticket).map(|(_, waiting)| waiting);
            state.fits(ahead, cost, limit + limit / 2)
        } else {
            let ahead = state.second_line.range(..ticket).map(|(_, waiting)| waiting);
            is_within_share && state.line.is_empty() && state.fits(ahead, cost, limit)
        };
        let was_in_line = self.place.is_some() && state.leave_lines(ticket);
        if fits {
            state.held += cost;
            self.held += cost;
            self.place = None;
        } else if is_within_share {
            if self.place.is_none() {
                state.tickets += 1;
                self.place = Some(Place { ticket, heard: now, is_probed: false });
            }
            let line = if self.held == 0 { &mut state.line } else { &mut state.second_line };
            line.insert(ticket, Waiting { cost, waker: self.waker.clone() });
            return Take::Wait;
        } else {
            // It waits only for its own work, so it needs no place.
            self.place = None;
        }
        if was_in_line {
            self.admission.pass_on(state);
        }
        if fits { Take::Granted } else { Take::Wait }
    }

    /// As [`take`](Self::take), for work that only gains by the memory: it takes no place in line, and
    /// gets at most half of what the other connections leave.
    pub fn try_take(&mut self, cost: usize) -> bool {
        if cost <= self.admission.0.config.small {
            return true;
        }
        let mut state = self.admission.state();
        let left =
            self.admission.limit_with(state.connections).saturating_sub(state.held - self.held);
        let fits = state.line.is_empty() && self.held + cost <= left / 2;
        if fits {
            state.held += cost;
            self.held += cost;
        }
        fits
    }

    /// Ends work that was granted at this `cost`.
    #[inline]
    pub fn give_back(&mut self, cost: usize) {
        self.reduce(cost, 0);
    }

    /// Work that was `granted` at one cost now has only a lower `cost`, which is what to give back.
    #[inline]
    pub fn reduce(&mut self, granted: usize, cost: usize) {
        let small = self.admission.0.config.small;
        let counted = |cost| if cost > small { cost } else { 0 };
        let freed = counted(granted).saturating_sub(counted(cost));
        if freed > 0 {
            self.held -= freed;
            let mut state = self.admission.state();
            state.held -= freed;
            self.admission.pass_on(state);
        }
    }

    /// Notes that the peer has done its part: a request of the send queue has completed.
    #[inline]
    pub fn note_progress(&mut self) {
        self.has_progressed = true;
        self.stalled_since = None;
    }

    /// Fails with [`ErrorKind::TimedOut`] if the peer has made no progress for the
    /// [stall timeout](AdmissionConfig::stall_timeout). Close its connection then. Call it once in each
    /// [sweep period](Admission::sweep_period), and say whether anything `awaits_peer`.
    pub fn check_progress(&mut self, now: Instant, awaits_peer: bool) -> Result<()> {
        if !awaits_peer && !self.place.is_some_and(|place| place.is_probed) {
            self.stalled_since = None;
            return Ok(());
        }
        let stalled = now.saturating_duration_since(*self.stalled_since.get_or_insert(now));
        if stalled >= SILENCE {
            self.step_aside();
        }
        let state = self.admission.state();
        let is_in_the_way = self.held > 0 && !state.line.is_empty()
            || awaits_peer && state.short_until.is_some_and(|until| now < until);
        drop(state);
        let timeout = self.admission.0.config.stall_timeout;
        let limit = if is_in_the_way { timeout / 10 } else { timeout };
        if stalled < limit {
            return Ok(());
        }
        let message = format!("the peer has taken no reply and served no chunk for {limit:?}");
        Err(Error::new(ErrorKind::TimedOut, message).with_limit("stall_timeout"))
    }

    /// Leaves the line, but keeps its ticket. A stalled connection may be unable to ask again, as when
    /// its send queue is full, and must not hold up those behind it. It is woken in case it can.
    fn step_aside(&self) {
        let Some(place) = self.place else { return };
        let mut state = self.admission.state();
        if state.leave_lines(place.ticket) {
            self.admission.pass_on(state);
            self.waker.wake_by_ref();
        }
    }

    /// The connection has ended, and gives up its place. What it holds stays until that is given back.
    pub fn close(&mut self) {
        if !mem::replace(&mut self.is_open, false) {
            return;
        }
        let mut state = self.admission.state();
        state.connections -= 1;
        if let Some(place) = self.place.take() {
            state.leave_lines(place.ticket);
        }
        self.admission.pass_on(state);
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.close();
        self.give_back(self.held);
    }
}
