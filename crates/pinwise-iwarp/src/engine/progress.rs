//! The event loop. It decides which connection is served when, and runs the timers. Sockets are
//! edge-triggered, so a connection whose turn ends with work left goes on the `ready` list.
//! That serves light connections first, and only a few bulk ones between two looks at the sockets.

use std::{os::fd::AsFd, time::Instant};

use pinwise_base::turns::QUANTUM;
use pinwise_verbs::{Event, QpId, Result};
use rustix::event::{PollFd, PollFlags, Timespec, epoll::EventFlags};

use super::{SoftEngine, State, poller::Token};
use crate::{queues::Receives, stream::Context};

/// A connection becomes hot when it alone has brought data this many times with no sleep between.
const HOT_AFTER: u32 = 16;
/// It cools after this many reads in a row that find nothing.
const COLD_AFTER: u32 = 4096;
/// The most calls that may pass between looks at the other sockets, if the clock does not tick.
const MOST_SKIPPED: u64 = 64;
/// The same on `shm`, whose calls are far shorter. There each cache line that is moved counts as a call.
const MOST_SKIPPED_ON_SHM: u64 = 1024;

/// A caller that spins on one busy connection is best served by reading that socket directly. It
/// then leaves the epoll set, whose wake-up would cost the sender time on every message, and the
/// set is consulted less and less often while it has nothing to say.
#[derive(Debug, Default)]
pub(super) struct BusyPoll {
    hot: Option<usize>,
    /// Its latest turn that moved anything was a large one.
    is_bulk: bool,
    empty_reads: u32,
    /// The connection that last brought data.
    last_slot: usize,
    /// How many times in a row it has done so.
    streak: u32,
    /// Looks at the epoll set in a row that found nothing, and calls since the last.
    empty_polls: u64,
    skipped: u64,
}

/// What came of one turn.
#[derive(Clone, Copy, Default)]
pub(super) struct Served {
    has_received: bool,
    /// Read and sent.
    bytes: usize,
    /// It has work left, which its socket will not announce again.
    has_more: bool,
}

impl BusyPoll {
    /// Counts the work on records of `shm` towards the next look at the epoll set.
    #[inline(always)]
    pub(super) fn count_lines(&mut self, bytes: usize) {
        self.skipped += bytes as u64 / 64;
    }

    pub(super) fn forget(&mut self, slot: usize) {
        if self.hot == Some(slot) {
            self.hot = None;
        }
    }
}

impl SoftEngine {
    /// Sends what was posted. A caller that is `polling` will be back, so TCP may wait for more.
    #[inline(never)]
    pub(super) fn flush_posts(&mut self, polling: bool) {
        if !polling {
            self.clock.update();
        }
        // Serving adds nothing to the list.
        let mut kept = 0;
        for index in 0..self.unflushed.len() {
            let slot = self.unflushed[index] as usize;
            let Some(qp) = self.qps.get_mut(slot).filter(|qp| qp.unflushed) else { continue };
            qp.unflushed = false;
            if let State::Open(stream) = &mut qp.state {
                // The new posts stand behind others, which wait for their turn.
                if stream.has_backlog && qp.ready {
                    continue;
                }
                stream.cork.begin_flush(polling);
            }
            self.serve(slot, false);
            let qp = &mut self.qps[slot];
            if let State::Open(stream) = &mut qp.state
                && stream.cork.end_flush(&stream.socket)
            {
                qp.unflushed = true;
                self.unflushed[kept] = slot as u32;
                kept += 1;
            }
        }
        self.unflushed.truncate(kept);
    }

    #[inline(always)]
    pub(super) fn turn(&mut self) -> Result<()> {
        self.clock.update();
        if !self.unflushed.is_empty() {
            self.flush_posts(true);
        }
        self.poll_rings();
        self.busy_poll.skipped += 1;
        let asks_epoll = self.clock.ticked || self.is_epoll_due();
        // While rings are polled, most turns have nothing else to do. Timers wait for the next tick.
        if asks_epoll || self.replenished || self.busy_poll.hot.is_some() || !self.ready.is_empty()
        {
            return self.finish_turn(asks_epoll);
        }
        Ok(())
    }

    #[inline(never)]
    fn finish_turn(&mut self, asks_epoll: bool) -> Result<()> {
        if asks_epoll {
            self.clock.ticked = false;
            let (count, _) = self.poll_events()?;
            self.busy_poll.skipped = 0;
            self.busy_poll.empty_polls = if count > 0 { 0 } else { self.busy_poll.empty_polls + 1 };
            self.serve_other_sockets();
        }
        if std::mem::take(&mut self.replenished) {
            self.share_receives();
        }
        if let Some(slot) = self.busy_poll.hot {
            self.serve_hot(slot);
        }
        if !self.ready.is_empty() {
            self.serve_ready();
        }
        if self.next_sweep.is_some_and(|at| at <= self.clock.now()) {
            self.sweep();
        }
        Ok(())
    }

    /// Whether to ask epoll before the clock's next tick. While a socket is read directly or rings
    /// are polled, it is asked less often the longer it has had nothing.
    #[inline(always)]
    fn is_epoll_due(&self) -> bool {
        let BusyPoll { hot, skipped, empty_polls, .. } = self.busy_poll;
        match self.polled.slots.len() {
            0 => hot.is_none() || skipped > (empty_polls / 4).min(MOST_SKIPPED),
            // No connection has a doorbell to ring.
            polled if polled == self.qps.len() => false,
            _ => skipped > (16 * empty_polls).min(MOST_SKIPPED_ON_SHM),
        }
    }

    /// One round of turns. A QP that is made ready meanwhile may have to wait for the next call.
    fn serve_ready(&mut self) {
        while let Some(slot) = self.ready.pop() {
            self.qps[slot].ready = false;
            let served = self.serve_once(slot, true);
            self.ready.spend(served.bytes);
            if served.has_more {
                self.make_ready(slot);
            }
            if served.has_received && !self.medium.is_shm() {
                self.count_arrival(slot);
            }
            // The hot connection has a turn in every call, which is more than its share beside this one.
            if served.bytes >= QUANTUM && self.busy_poll.is_bulk && self.busy_poll.hot != Some(slot)
            {
                self.end_busy_poll();
            }
        }
    }

    pub(super) fn prepare_to_sleep(&mut self) -> Result<Option<Instant>> {
        self.flush_posts(false);
        // The hot socket is out of the epoll set, and could not end the sleep.
        self.end_busy_poll();
        self.busy_poll = BusyPoll::default();
        self.stop_polling_all();
        // A sleep that ends at a deadline must find that deadline passed, even within the same
        // tick.
        self.clock.expire();
        let (_, more) = self.poll_events()?;
        let busy =
            more || self.replenished || !self.ready.is_empty() || !self.poller.due.is_empty();
        Ok(if busy { Some(Instant::now()) } else { self.next_sweep })
    }

    /// Records the epoll set's events, and acts on none of them. Returns how many there were, and
    /// whether more may be waiting.
    fn poll_events(&mut self) -> Result<(usize, bool)> {
        let (count, more) = self.poller.poll_events()?;
        let now = self.clock.now();
        for index in 0..count {
            let (token, flags) = self.poller.event(index);
            let Token::Qp(number) = token else {
                self.poller.due.push(token);
                continue;
            };
            // The QP may have been destroyed since the kernel queued the event.
            let Some((slot, qp)) = self.by_number(number) else { continue };
            if let State::Open(stream) = &mut qp.state {
                let ended = flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
                if ended {
                    stream.hang_up(now);
                }
                stream.readable |= flags.contains(EventFlags::IN);
                // A stalled stream cannot use new bytes. Posting a receive makes it ready.
                let unblocked =
                    flags.contains(EventFlags::OUT) && std::mem::take(&mut stream.blocked);
                // A doorbell may mean room, which a stalled stream can use.
                stream.has_rung = stream.rings.is_some();
                if !(ended
                    || unblocked
                    || stream.has_rung
                    || stream.readable && !stream.is_stalled())
                {
                    continue;
                }
            }
            self.make_ready(slot);
        }
        Ok((count, more))
    }

    #[inline]
    fn serve_other_sockets(&mut self) {
        // In order of arrival; what is added meanwhile waits for the next call.
        let count = self.poller.due.len();
        for index in 0..count {
            match self.poller.due[index] {
                Token::Listener(slot) => self.accept_sockets(slot),
                Token::Incoming(id) => self.read_request(id),
                Token::Lingering(slot) => self.drain_lingering(slot),
                Token::Qp(_) => {}
            }
        }
        self.poller.due.drain(..count);
        self.adopt_orphans();
    }

    /// Gives a queue pair one turn, and lines it up for another if it needs that. Without `receive`, it
    /// only sends.
    #[inline]
    pub(super) fn serve(&mut self, slot: usize, receive: bool) -> Served {
        let served = self.serve_once(slot, receive);
        if served.has_more {
            self.make_ready(slot);
        }
        served
    }

    fn serve_once(&mut self, slot: usize, receive: bool) -> Served {
        let qp = &mut self.qps[slot];
        let State::Open(stream) = &mut qp.state else {
            self.advance_dial(slot);
            return Served::default();
        };
        let keys = self.keys.guard(qp.attrs.accessor);
        let now = self.clock.now();
        let mut cx = Context { attrs: &mut qp.attrs, queues: &mut self.queues, keys, now };
        stream.turn_limit = self.slices.limit(slot, now);
        let received = if receive { stream.receive(&mut cx, &mut self.buffers) } else { Ok(false) };
        let outcome = received
            .and_then(|received| Ok((received, stream.transmit(&mut cx, &mut self.buffers)?)));
        drop(cx);

        // This comes before a failure of the same turn, so that `Established` precedes `Closed`.
        if qp.unannounced.is_some() && stream.is_established() {
            let data = qp.unannounced.take().unwrap_or_default();
            self.events.push_back(Event::Established { qp: QpId(slot as u32), data });
        }
        let (received, unsent) = match outcome {
            Ok(outcome) => outcome,
            Err(failure) => {
                self.close(slot, failure, Vec::new());
                return Served::default();
            }
        };
        let bytes = std::mem::take(&mut stream.moved);
        self.slices.note(slot, &mut stream.bulk_at, bytes, now);
        stream.has_backlog = unsent;
        self.has_served |= receive && bytes > 0;
        let is_shm = stream.rings.is_some();
        if is_shm {
            self.busy_poll.count_lines(bytes);
        } else if bytes >= QUANTUM {
            // That took long enough for the other sockets to be worth a look.
            self.busy_poll.skipped = MOST_SKIPPED;
        }
        let stalled = stream.is_stalled();
        let wants_tuning = stream.receive_buffer.bytes_until_tuning == 0;
        let unread = stream.readable && !stalled && self.busy_poll.hot != Some(slot);
        if let Receives::Shared(index) = qp.attrs.receives
            && stalled
            && !std::mem::replace(&mut qp.queued_for_receive, true)
        {
            self.queues.shared[index].waiting.push_back(slot as u32);
        }
        if wants_tuning {
            self.tune_receive_buffer(slot);
        }
        if is_shm {
            self.keep_polling(slot);
        }
        self.schedule(slot);
        Served { has_received: received, bytes, has_more: unsent || unread }
    }

    fn serve_hot(&mut self, slot: usize) {
        if let State::Open(stream) = &mut self.qps[slot].state {
            stream.readable = true;
            // No epoll event will say that this socket has room again.
            if stream.blocked {
                let mut room = [PollFd::new(&stream.socket, PollFlags::OUT)];
                let now = Timespec { tv_sec: 0, tv_nsec: 0 };
                stream.blocked = rustix::event::poll(&mut room, Some(&now)) == Ok(0);
            }
        }
        let served = self.serve(slot, true);
        if served.bytes > 0 {
            self.busy_poll.is_bulk = served.bytes >= QUANTUM;
        }
        if served.has_received {
            self.busy_poll.empty_reads = 0;
            self.busy_poll.last_slot = slot;
            self.busy_poll.streak = 0;
        } else {
            self.busy_poll.empty_reads += 1;
            if self.busy_poll.empty_reads > COLD_AFTER {
                self.end_busy_poll();
            }
        }
    }

    /// Counts a turn that brought data towards making its connection hot.
    fn count_arrival(&mut self, slot: usize) {
        if self.busy_poll.last_slot != slot {
            self.busy_poll.last_slot = slot;
            self.busy_poll.streak = 0;
        }
        self.busy_poll.streak = self.busy_poll.streak.saturating_add(1);
        if self.busy_poll.streak >= HOT_AFTER && self.busy_poll.hot != Some(slot) {
            self.end_busy_poll();
            if let State::Open(stream) = &self.qps[slot].state {
                self.poller.forget(stream.socket.as_fd());
                self.busy_poll = BusyPoll { hot: Some(slot), ..BusyPoll::default() };
            }
        }
    }

    /// Puts the hot connection back in the epoll set.
    fn end_busy_poll(&mut self) {
        let Some(slot) = self.busy_poll.hot.take() else { return };
        let qp = &self.qps[slot];
        if let State::Open(stream) = &qp.state
            && let Err(cause) = self.poller.watch(stream.socket.as_fd(), Token::Qp(qp.attrs.number))
        {
            self.fail(slot, cause);
        }
    }

    /// Serves the Sends that wait on shared queues, in turn, while receives last.
    fn share_receives(&mut self) {
        for index in 0..self.queues.shared.capacity() {
            while let Some(shared) = self.queues.shared.get_mut(index)
                && !shared.receives.is_empty()
                && let Some(slot) = shared.waiting.pop_front()
            {
                self.qps[slot as usize].queued_for_receive = false;
                self.serve(slot as usize, true);
            }
        }
    }

    /// Runs every timer that is due, and finds the next.
    #[cold]
    fn sweep(&mut self) {
        self.next_sweep = None;
        let count = self.timed.len();
        for index in 0..count {
            let slot = self.timed[index] as usize;
            if self.qps.get_mut(slot).is_some_and(|qp| std::mem::take(&mut qp.timed)) {
                self.expire(slot);
                self.schedule(slot);
            }
        }
        // QPs that still have a deadline were appended behind these.
        self.timed.drain(..count);
        self.sweep_listeners();
        self.sweep_lingering();
        self.sweep_rings();
    }

    fn expire(&mut self, slot: usize) {
        let now = self.clock.now();
        let due = |engine: &Self| engine.qps[slot].deadline().is_some_and(|at| at <= now);
        if !due(self) {
            return;
        }
        // Try the socket once more: if this thread was late to poll, the peer is not at fault.
        if let State::Open(stream) = &mut self.qps[slot].state {
            stream.readable = true;
            stream.blocked = false;
        }
        self.serve(slot, true);
        if !due(self) {
            return;
        }
        let qp = &mut self.qps[slot];
        let cause = match &mut qp.state {
            State::Open(stream) => {
                let keys = self.keys.guard(qp.attrs.accessor);
                let mut cx = Context { attrs: &mut qp.attrs, queues: &mut self.queues, keys, now };
                let outcome = stream.expire(&mut cx);
                drop(cx);
                match outcome {
                    Ok(()) => {
                        self.serve(slot, false);
                    }
                    Err(failure) => self.close(slot, failure, Vec::new()),
                }
                return;
            }
            State::Dialing(dial) => dial.timeout_error(),
            State::Direct(direct) => direct.timeout_error(),
            State::New | State::Closed => return,
        };
        self.fail(slot, cause);
    }
}
