//! The event loop: which connection is served when, and the timers.

use std::{os::fd::AsFd, time::Instant};

use pinwise_verbs::{Event, QpId, Result};
use rustix::event::{PollFd, PollFlags, Timespec, epoll::EventFlags};

use super::{SoftEngine, State, poller::Token};
use crate::{queues::Receives, stream::Context};

/// A connection becomes hot when it alone has brought data this many times with no sleep between.
const HOT_AFTER: u32 = 16;
/// It cools after this many reads in a row that find nothing.
const COLD_AFTER: u32 = 4096;
/// The most calls that may pass between looks at the other sockets, if the clock does not tick.
const MOST_SKIPPED: u32 = 64;

/// A caller that spins on one busy connection is best served by reading that socket directly. It
/// then leaves the epoll set, whose wake-up would cost the sender time on every message, and the
/// set is consulted less and less often while it has nothing to say.
#[derive(Debug, Default)]
pub(super) struct Heat {
    hot: Option<usize>,
    empty_reads: u32,
    /// The connection that last brought data, and how many times in a row.
    streak: (usize, u32),
    /// Looks at the epoll set in a row that found nothing, and calls since the last.
    empty_looks: u32,
    skipped: u32,
}

impl Heat {
    pub(super) fn forget(&mut self, slot: usize) {
        self.hot = self.hot.filter(|&hot| hot != slot);
    }
}

impl SoftEngine {
    /// Sends what was posted. A caller that is `polling` will be back, so TCP may wait for more.
    #[inline]
    pub(super) fn flush_posts(&mut self, polling: bool) {
        // Serving adds nothing to the list.
        let mut kept = 0;
        for index in 0..self.unflushed.len() {
            let slot = self.unflushed[index] as usize;
            let Some(qp) = self.qps.get_mut(slot).filter(|qp| qp.unflushed) else { continue };
            qp.unflushed = false;
            if let State::Open(stream) = &mut qp.state {
                stream.gather.begin_flush(polling);
            }
            self.serve(slot, false);
            let qp = &mut self.qps[slot];
            if let State::Open(stream) = &mut qp.state
                && stream.gather.end_flush(&stream.socket)
            {
                qp.unflushed = true;
                self.unflushed[kept] = slot as u32;
                kept += 1;
            }
        }
        self.unflushed.truncate(kept);
    }

    pub(super) fn turn(&mut self) -> Result<()> {
        self.clock.update();
        self.flush_posts(true);

        let heat = &mut self.heat;
        heat.skipped += 1;
        let look = std::mem::take(&mut self.clock.ticked)
            || heat.hot.is_none()
            || heat.skipped > (heat.empty_looks / 4).min(MOST_SKIPPED);
        if look {
            let (count, _) = self.look()?;
            self.heat.skipped = 0;
            self.heat.empty_looks =
                if count > 0 { 0 } else { self.heat.empty_looks.saturating_add(1) };
            self.attend_to_others();
        }
        if std::mem::take(&mut self.replenished) {
            self.share_receives();
        }
        if let Some(slot) = self.heat.hot {
            self.serve_hot(slot);
        }
        for _ in 0..self.ready.len() {
            let Some(slot) = self.ready.pop_front().map(|slot| slot as usize) else { break };
            if self.qps.get_mut(slot).is_some_and(|qp| std::mem::take(&mut qp.ready))
                && self.serve(slot, true)
            {
                self.warm(slot);
            }
        }
        if self.next_sweep.is_some_and(|at| at <= self.clock.now()) {
            self.sweep();
        }
        Ok(())
    }

    pub(super) fn prepare_to_sleep(&mut self) -> Result<Option<Instant>> {
        self.clock.update();
        self.flush_posts(false);
        self.cool();
        self.heat = Heat::default();
        self.clock.expire();
        let (_, more) = self.look()?;
        let busy =
            more || self.replenished || !self.ready.is_empty() || !self.poller.due.is_empty();
        Ok(if busy { Some(Instant::now()) } else { self.next_sweep })
    }

    /// Notes what the epoll set has to say, and acts on none of it.
    fn look(&mut self) -> Result<(usize, bool)> {
        let (count, more) = self.poller.look()?;
        let now = self.clock.now();
        for index in 0..count {
            let (token, flags) = self.poller.event(index);
            let Token::Qp(number) = token else {
                self.poller.due.push(token);
                continue;
            };
            let Some((slot, qp)) = self.by_number(number) else { continue };
            if let State::Open(stream) = &mut qp.state {
                let ended = flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
                if ended {
                    stream.hang_up(now);
                }
                stream.readable |= flags.contains(EventFlags::IN);
                let unblocked =
                    flags.contains(EventFlags::OUT) && std::mem::take(&mut stream.blocked);
                if !(ended || unblocked || stream.readable && !stream.is_stalled()) {
                    continue;
                }
            }
            self.make_ready(slot);
        }
        Ok((count, more))
    }

    #[inline]
    fn attend_to_others(&mut self) {
        // In order of arrival; what is added meanwhile waits for the next call.
        let count = self.poller.due.len();
        for index in 0..count {
            match self.poller.due[index] {
                Token::Listener(slot) => self.accept_sockets(slot),
                Token::Incoming(id) => self.read_request(id),
                Token::Lingering(slot) => self.tend_lingering(slot),
                Token::Qp(_) => {}
            }
        }
        self.poller.due.drain(..count);
        self.adopt_orphans();
    }

    /// Gives a queue pair one turn, and says whether it received anything. Without `receive`, it
    /// only sends.
    pub(super) fn serve(&mut self, slot: usize, receive: bool) -> bool {
        let qp = &mut self.qps[slot];
        let State::Open(stream) = &mut qp.state else {
            self.advance_dial(slot);
            return false;
        };
        let keys = self.keys.pass(qp.home.holder);
        let now = self.clock.now();
        let mut cx = Context { home: &mut qp.home, queues: &mut self.queues, keys, now };
        let received = if receive { stream.receive(&mut cx, &mut self.buffers) } else { Ok(false) };
        let outcome = received
            .and_then(|received| Ok((received, stream.transmit(&mut cx, &mut self.buffers)?)));
        drop(cx);

        if qp.unannounced.is_some() && stream.is_established() {
            let data = qp.unannounced.take().unwrap_or_default();
            self.events.push_back(Event::Established { qp: QpId(slot as u32), data });
        }
        let (received, unsent) = match outcome {
            Ok(outcome) => outcome,
            Err(failure) => {
                self.close(slot, failure, Vec::new());
                return false;
            }
        };
        let stalled = stream.is_stalled();
        let wants_tuning = stream.receive_buffer.bytes_until_tuning == 0;
        let unread = stream.readable && !stalled && self.heat.hot != Some(slot);
        if let Receives::Shared(index) = qp.home.receives
            && stalled
            && !std::mem::replace(&mut qp.queued_for_receive, true)
        {
            self.queues.shared[index].waiting.push_back(slot as u32);
        }
        if unsent || unread {
            self.make_ready(slot);
        }
        if wants_tuning {
            self.tune_receive_buffer(slot);
        }
        self.schedule(slot);
        received
    }

    fn serve_hot(&mut self, slot: usize) {
        if let State::Open(stream) = &mut self.qps[slot].state {
            stream.readable = true;
            if stream.blocked {
                let mut room = [PollFd::new(&stream.socket, PollFlags::OUT)];
                let now = Timespec { tv_sec: 0, tv_nsec: 0 };
                stream.blocked = rustix::event::poll(&mut room, Some(&now)) == Ok(0);
            }
        }
        if self.serve(slot, true) {
            self.heat.empty_reads = 0;
            self.heat.streak = (slot, 0);
        } else {
            self.heat.empty_reads += 1;
            if self.heat.empty_reads > COLD_AFTER {
                self.cool();
            }
        }
    }

    /// Counts a turn that brought data towards making its connection hot.
    fn warm(&mut self, slot: usize) {
        let (last, count) = self.heat.streak;
        self.heat.streak = (slot, if last == slot { count.saturating_add(1) } else { 1 });
        if self.heat.streak.1 >= HOT_AFTER && self.heat.hot != Some(slot) {
            self.cool();
            if let State::Open(stream) = &self.qps[slot].state {
                self.poller.forget(stream.socket.as_fd());
                self.heat = Heat { hot: Some(slot), ..Heat::default() };
            }
        }
    }

    /// Puts the hot connection back in the epoll set.
    fn cool(&mut self) {
        let Some(slot) = self.heat.hot.take() else { return };
        let qp = &self.qps[slot];
        if let State::Open(stream) = &qp.state
            && let Err(cause) = self.poller.watch(stream.socket.as_fd(), Token::Qp(qp.home.number))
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
        self.timed.drain(..count);
        self.sweep_listeners();
        self.sweep_lingering();
    }

    fn expire(&mut self, slot: usize) {
        let now = self.clock.now();
        let due = |engine: &Self| engine.qps[slot].deadline().is_some_and(|at| at <= now);
        if !due(self) {
            return;
        }
        // The peer is not to blame for news that we have yet to collect.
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
                let keys = self.keys.pass(qp.home.holder);
                let mut cx = Context { home: &mut qp.home, queues: &mut self.queues, keys, now };
                let outcome = stream.expire(&mut cx);
                drop(cx);
                match outcome {
                    Ok(()) => drop(self.serve(slot, false)),
                    Err(failure) => self.close(slot, failure, Vec::new()),
                }
                return;
            }
            State::Dialing(dial) => dial.too_late(),
            State::Direct(direct) => direct.too_late(),
            State::New | State::Closed => return,
        };
        self.fail(slot, cause);
    }
}
