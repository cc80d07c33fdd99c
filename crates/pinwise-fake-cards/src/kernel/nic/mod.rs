//! The fake mlx5 card: it carries out send queues, and writes completions.
//!
//! A doorbell runs a send queue until it is empty, or a request must wait for a retry. Each request
//! is carried out whole, on both ends, so there are no packets. Their number still moves the PSNs.
//!
//! Where InfiniBand's specification and a real card differ, this takes the stricter of the two.

mod completions;
mod datagrams;
mod keys;
mod receives;
mod requests;
mod responder;
mod wqe;

use std::time::{Duration, Instant};

pub(crate) use completions::CqProgress;
pub(crate) use keys::Binding;
pub(crate) use receives::SrqProgress;
use rustix::io::Errno;

use super::{
    Kernel, Result,
    abi::{
        mlx5::Syndrome,
        verbs::{async_event, kind, qp_state},
    },
    process::{Memory, Process, Watch},
    verbs::Qp,
};

/// An `rnr_retry` that never gives up.
const FOR_EVER: u8 = 7;
/// The least pause between such retries, so that a peer that never receives costs little.
const LEAST_ENDLESS_PAUSE: Duration = Duration::from_millis(1);
/// libmlx5's own record of a QP, with its locks, is at most this long.
const QP_RECORD_BYTES: u64 = 1536;

/// How far the card has come with a QP.
#[derive(Default)]
pub(crate) struct QpProgress {
    /// The next block of the send queue.
    sends: u16,
    /// The next receive, and the end of those that are known to be posted.
    receives: u16,
    receives_posted: u16,
    /// The packets that it has sent, and those that it has taken.
    packets_sent: u32,
    packets_taken: u32,
    /// How often the first request has had no answer, and how often the answer "not ready" (RNR).
    timeouts: u8,
    refusals: u8,
    /// Whether the first request waits, and when it is tried again, unless that is never.
    pause: Option<Option<Instant>>,
    watch: Option<Watch>,
}

impl QpProgress {
    pub(super) fn is_paused(&self) -> bool {
        self.pause.is_some()
    }
}

/// Why a request has not completed.
#[derive(Clone, Copy, Debug)]
enum Setback {
    Failed(Syndrome),
    NoAnswer,
    /// The responder has no receive. This is its `min_rnr_timer`.
    NotReady(u8),
}

impl From<Syndrome> for Setback {
    fn from(syndrome: Syndrome) -> Self {
        Self::Failed(syndrome)
    }
}

/// 4.096 µs × 2^`code`, where 0 means no limit.
fn ack_timeout(code: u8) -> Option<Duration> {
    (code != 0).then(|| Duration::from_nanos(4096 << code))
}

/// The codes from 1 to 31 stand for 10, 20, 30, 40, 60, 80, 120, ... µs, and 0 for the next step.
fn rnr_pause(code: u8) -> Duration {
    let code = if code == 0 { 32 } else { code };
    let steps = match code {
        1 => 1,
        _ if code % 2 == 0 => 1 << (code / 2),
        _ => 3 << (code / 2 - 1),
    };
    Duration::from_micros(10 * steps)
}

/// Reads a doorbell record, which its process may be changing.
fn read_record(memory: &Memory, address: u64) -> Result<u32> {
    let mut seen = memory.get(address)?;
    loop {
        let again = memory.get(address)?;
        if again == seen {
            return Ok(u32::from_be_bytes(seen));
        }
        seen = again;
    }
}

impl Kernel {
    pub(super) fn qps_where(&self, test: impl Fn(&Qp) -> bool) -> Vec<u32> {
        self.qps.iter().filter(|(_, qp)| test(qp)).map(|(number, _)| number).collect()
    }

    /// The value of an access to a ring, which fails if its process has ended or has unmapped it.
    fn reached<T>(&self, access: Result<T>) -> Option<T> {
        if access.as_ref().is_err_and(|&errno| errno != Errno::SRCH) {
            self.fault("the ring or the doorbell record of a live queue is not mapped".into());
        }
        access.ok()
    }

    pub(super) fn ring_doorbell(&mut self, process: &Process, number: u32) {
        // Another thread may have destroyed the QP since.
        let Some(qp) = self.qps.get(number) else { return };
        if self.contexts[&qp.context].process.pid == process.pid {
            self.run_sends(number);
        }
    }

    /// Flushes what may have been posted under the lock at `address`.
    pub(super) fn on_unlock(&mut self, process: &Process, address: u64) {
        let has_lock = |watch: &Watch| watch.covers(process, address);
        for number in self.qps_where(|qp| qp.progress.watch.as_ref().is_some_and(has_lock)) {
            self.flush_receives(number);
        }
    }

    pub(super) fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|&(time, _)| time)
    }

    pub(super) fn run_timers(&mut self) {
        let now = Instant::now();
        while let Some(&(time, number)) = self.timers.first().filter(|&&(time, _)| time <= now) {
            self.timers.pop_first();
            // The QP may have failed or gone since.
            if self.qps.get(number).is_some_and(|qp| qp.progress.pause == Some(Some(time))) {
                self.qps[number].progress.pause = None;
                self.run_sends(number);
            }
        }
    }

    /// Carries out, or flushes, what has been posted to a send queue.
    pub(super) fn run_sends(&mut self, number: u32) {
        let Some(posted) = self.sends_posted(number) else { return };
        while self.qps[number].progress.sends != posted {
            let qp = &self.qps[number];
            let is_flushing = matches!(qp.attributes.state, qp_state::SQE | qp_state::ERR);
            let is_held = qp.progress.is_paused() || self.conditions[qp.card].is_stalled;
            if !is_flushing && (is_held || qp.attributes.state != qp_state::RTS) {
                return;
            }
            let Some(request) = self.fetch_request(number) else { return };
            let outcome = if is_flushing {
                Err(Syndrome::Flushed)
            } else {
                match self.attempt(number, &request) {
                    Some(outcome) => outcome,
                    None => return,
                }
            };
            let progress = &mut self.qps[number].progress;
            progress.sends = progress.sends.wrapping_add(request.blocks());
            progress.timeouts = 0;
            progress.refusals = 0;
            self.complete_send(number, &request, &outcome);
            if let (Err(syndrome), false) = (outcome, is_flushing) {
                self.log(format_args!("QP {number:#x}: a request has failed: {syndrome:?}"));
                if self.qps[number].kind == kind::RC {
                    self.stop(number);
                } else {
                    self.qps[number].attributes.state = qp_state::SQE;
                }
            }
        }
    }

    /// Tries a request once. If it must be tried again, sets a timer and returns nothing.
    fn attempt(
        &mut self,
        number: u32,
        request: &wqe::Request,
    ) -> Option<Result<requests::Done, Syndrome>> {
        let qp = &self.qps[number];
        // The last retry has had its time.
        if qp.progress.timeouts > qp.attributes.retry_cnt {
            return Some(Err(Syndrome::RetriesExceeded));
        }
        let outcome = self.execute(number, request);
        let Qp { attributes, progress, .. } = &mut self.qps[number];
        let pause = match outcome {
            Ok(done) => return Some(Ok(done)),
            Err(Setback::Failed(syndrome)) => return Some(Err(syndrome)),
            Err(Setback::NoAnswer) => {
                progress.timeouts += 1;
                ack_timeout(attributes.timeout)
            }
            Err(Setback::NotReady(code)) if attributes.rnr_retry == FOR_EVER => {
                Some(rnr_pause(code).max(LEAST_ENDLESS_PAUSE))
            }
            Err(Setback::NotReady(_)) if progress.refusals == attributes.rnr_retry => {
                return Some(Err(Syndrome::RnrRetriesExceeded));
            }
            Err(Setback::NotReady(code)) => {
                progress.refusals += 1;
                Some(rnr_pause(code))
            }
        };
        let time = pause.map(|pause| Instant::now() + pause);
        progress.pause = Some(time);
        self.timers.extend(time.map(|time| (time, number)));
        None
    }

    /// Moves a QP to the error state. It is flushed by [`flush_stopped`](Self::flush_stopped), so
    /// that a request that stops its own QP completes first.
    pub(super) fn stop(&mut self, number: u32) {
        let qp = &mut self.qps[number];
        if std::mem::replace(&mut qp.attributes.state, qp_state::ERR) != qp_state::ERR
            && qp.layout.mlx5.is_some()
        {
            qp.progress.pause = None;
            self.stopped.push_back(number);
        }
    }

    /// Stops a QP for a reason that no completion of its own tells.
    fn stop_with_event(&mut self, number: u32, event: u32) {
        self.raise_on_qp(number, event);
        self.stop(number);
    }

    pub(super) fn flush_stopped(&mut self) {
        while let Some(number) = self.stopped.pop_front() {
            self.run_sends(number);
            if self.qps[number].srq.is_some() {
                self.raise_on_qp(number, async_event::QP_LAST_WQE_REACHED);
            } else {
                self.qps[number].progress.watch = Some(self.watch_receives(number));
                self.flush_receives(number);
            }
        }
    }

    /// Has the process report its posts to a QP's receive queue.
    fn watch_receives(&self, number: u32) -> Watch {
        let qp = &self.qps[number];
        let start = qp.async_events.element;
        // A CQ's lock is released at every poll, so one that follows the QP's record is left out.
        let cqs = self.cqs.values().filter(|cq| cq.context == qp.context);
        let following = cqs.map(|cq| cq.async_events.element).filter(|&element| element > start);
        let end = following.fold(start + QP_RECORD_BYTES, u64::min);
        self.contexts[&qp.context].process.watch(start..end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rnr_codes_are_those_of_ibv_modify_qp_s_manual() {
        let micros = [1, 2, 3, 4, 5, 12, 13, 31, 0].map(|code| rnr_pause(code).as_micros());
        assert_eq!(micros, [10, 20, 30, 40, 60, 640, 960, 491_520, 655_360]);
    }
}
