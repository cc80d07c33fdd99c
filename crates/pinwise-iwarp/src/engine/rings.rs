//! Watching the rings of `shm`'s connections.
//!
//! A connection that has lately had work is *polled*: every turn looks at its rings, which takes no
//! system call. A flush reaches only those, so one that writes becomes polled. Any other has asked its peer for the doorbell, and costs a turn nothing.

use std::time::{Duration, Instant};

use pinwise_verbs::{Completion, CqId, Segment, SendFlags, SendRequest, Status};

use super::{QueuePair, SoftEngine, State};
use crate::device::MAX_INLINE;

/// A connection stays polled until the engine has looked at rings this many times since its last
/// work. For one connection that is about a millisecond, and for many it is as long in all.
const COLD_AFTER: u64 = 1 << 16;
/// How often idle rings give their pages back.
const TRIM_EVERY: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct PolledRings {
    pub(super) slots: Vec<u32>,
    /// How many times any ring has been looked at.
    looks: u64,
    /// When pages are next given back, unless no ring has any.
    trim_at: Option<Instant>,
}

impl PolledRings {
    pub(super) fn forget(&mut self, slot: usize) {
        self.slots.retain(|&polled| polled as usize != slot);
    }
}

impl SoftEngine {
    /// Takes note that an open connection on `shm` has had work.
    #[inline(always)]
    pub(super) fn keep_polling(&mut self, slot: usize) {
        let until = self.polled.looks + COLD_AFTER;
        if std::mem::replace(&mut self.qps[slot].polled_until, until) == 0 {
            self.start_polling(slot);
        }
    }

    #[cold]
    #[inline(never)]
    fn start_polling(&mut self, slot: usize) {
        self.polled.slots.push(slot as u32);
        if let State::Open(stream) = &mut self.qps[slot].state
            && let Some(rings) = &mut stream.rings
        {
            rings.withdraw_wish();
        }
        let at = *self.polled.trim_at.get_or_insert(self.clock.now() + TRIM_EVERY);
        self.wake_by(at);
    }

    /// Puts a request straight into its connection's ring and completes it, if that can be done.
    ///
    /// # Safety
    ///
    /// The segment is readable, or a GPU's.
    #[inline(always)]
    pub(super) unsafe fn post_to_ring(
        &mut self,
        slot: usize,
        request: &SendRequest,
        segment: &Segment,
    ) -> bool {
        let Some(QueuePair { state: State::Open(stream), attrs, polled_until, .. }) =
            self.qps.get_mut(slot)
        else {
            return false;
        };
        if segment.len as usize > MAX_INLINE && request.flags.contains(SendFlags::INLINE) {
            return false;
        }
        // SAFETY: the caller's promise.
        if !unsafe { stream.post_to_ring(request, segment) } {
            return false;
        }
        let was_polled = std::mem::replace(polled_until, self.polled.looks + COLD_AFTER) != 0;
        if request.flags.contains(SendFlags::SIGNALLED) {
            self.queues.end(attrs.send_cq, attrs, request.id, Status::Success);
        }
        if !was_polled {
            self.start_polling(slot);
        }
        true
    }

    /// Lets the peer see what has gone straight into a connection's ring.
    #[inline(always)]
    pub(super) fn flush_ring(&mut self, slot: u32) {
        if let Some(QueuePair { state: State::Open(stream), .. }) = self.qps.get_mut(slot as usize)
        {
            stream.flush_ring();
        }
    }

    /// Does all that is urgent in a turn and a poll, if that is to take small Sends from the ring of
    /// the engine's only connection. Returns how many completions it has put in `out`. It reads no
    /// clock.
    #[inline(always)]
    pub(super) fn poll_only_ring(&mut self, cq: CqId, out: &mut [Completion]) -> usize {
        let [slot] = self.polled.slots[..] else { return 0 };
        if self.qps.len() != 1 || !self.unflushed.is_empty() || out.is_empty() {
            return 0;
        }
        let Some(QueuePair {
            state: State::Open(stream), attrs, polled_until, ready: false, ..
        }) = self.qps.get_mut(slot as usize)
        else {
            return 0;
        };
        stream.flush_ring();
        // Nothing may overtake a completion that is queued.
        if !stream.has_record()
            || stream.blocked
            || attrs.recv_cq != cq.0 as usize
            || !self.queues.completions[attrs.recv_cq].entries.is_empty()
        {
            return 0;
        }
        let mut count = 0;
        stream.deliver_small_sends(
            attrs,
            &mut self.queues,
            #[inline(always)]
            |_, done| {
                out[count] = done;
                count += 1;
                count < out.len()
            },
        );
        if count > 0 {
            *polled_until = self.polled.looks + COLD_AFTER;
            self.has_served = true;
        }
        count
    }

    /// Flushes each polled connection, and looks at its rings once.
    #[inline(always)]
    pub(super) fn poll_rings(&mut self) {
        let mut index = self.polled.slots.len();
        self.polled.looks += index as u64;
        // From the back, so that one which leaves the list moves none that is still to come.
        while let Some(&slot) = self.polled.slots.get(index.wrapping_sub(1)) {
            index -= 1;
            let qp = &mut self.qps[slot as usize];
            let State::Open(stream) = &mut qp.state else { continue };
            stream.flush_ring();
            let has_record = stream.has_record();
            if has_record && !qp.ready {
                let bytes =
                    stream.deliver_small_sends(&mut qp.attrs, &mut self.queues, |cq, done| {
                        cq.push_back(done);
                        true
                    });
                if bytes > 0 {
                    qp.polled_until = self.polled.looks + COLD_AFTER;
                    self.has_served = true;
                    self.busy_poll.count_lines(bytes as usize);
                    // What else it has waits for the next call, as it has had its turn.
                    if !stream.blocked {
                        continue;
                    }
                }
            }
            if (has_record || stream.blocked) && stream.rings_have_news() {
                self.serve_polled(slot as usize);
            } else if qp.polled_until < self.polled.looks {
                self.stop_polling(index);
            }
        }
    }

    #[inline(never)]
    fn serve_polled(&mut self, slot: usize) {
        if self.polled.slots.len() == 1 && !self.qps[slot].ready {
            // It has nobody to take turns with.
            self.serve(slot, true);
        } else {
            self.make_ready(slot);
        }
    }

    /// Leaves every connection to its doorbell, except those that turn out to have news.
    pub(super) fn stop_polling_all(&mut self) {
        for index in (0..self.polled.slots.len()).rev() {
            self.stop_polling(index);
        }
    }

    #[inline(never)]
    fn stop_polling(&mut self, index: usize) {
        let slot = self.polled.slots.swap_remove(index) as usize;
        let qp = &mut self.qps[slot];
        qp.polled_until = 0;
        if let State::Open(stream) = &mut qp.state {
            stream.ask_for_doorbell();
            // What came just before the peer could see the wish rings no doorbell.
            if stream.rings_have_news() {
                self.make_ready(slot);
            }
        }
    }

    /// Frees the pages of idle rings, if that is due.
    pub(super) fn sweep_rings(&mut self) {
        let now = self.clock.now();
        if self.polled.trim_at.take_if(|at| *at <= now).is_some() {
            // One that is polled may write again without starting the timer.
            let mut goes_on = !self.polled.slots.is_empty();
            for (_, qp) in &mut self.qps {
                if let State::Open(stream) = &mut qp.state
                    && let Some(rings) = &mut stream.rings
                {
                    goes_on |= rings.trim();
                }
            }
            self.polled.trim_at = goes_on.then(|| now + TRIM_EVERY);
        }
        if let Some(at) = self.polled.trim_at {
            self.wake_by(at);
        }
    }
}
