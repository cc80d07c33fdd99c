//! The end of `send-bw` that takes the messages.

use std::time::Instant;

use pinwise::{Operation, Request, Result};

use super::{
    CREDIT_OUT, EVENTS_PER_TURN, Mark, Run, Stream, by_the_clock, post_receive, quota, window,
};
use crate::{Row, lanes::completion};

#[derive(Clone, Copy, Default)]
struct Progress {
    received: u64,
    /// Of the next receive to post.
    offset: usize,
    /// `received` modulo the queue's depth, and what that will be at the next credit.
    round: u32,
    credit_at: u32,
    writing_credit: bool,
    owes_credit: bool,
}

struct Receiver<'a> {
    run: Run<'a>,
    progress: Vec<Progress>,
    quota: u64,
    credit_step: Option<u32>,
    credits_in_flight: u32,
    received: u64,
}

impl Receiver<'_> {
    #[inline(always)]
    fn take(&mut self, index: usize, len: usize) -> Result<()> {
        let (run, progress) = (&mut self.run, &mut self.progress[index]);
        let depth = run.settings.rx_depth;
        if run.settings.validate {
            run.verify_arrived(index, progress.received, len, len)?;
        }
        progress.received += 1;
        self.received += 1;
        if progress.received + u64::from(depth) <= self.quota {
            let at = run.layout.target() + progress.offset;
            post_receive(run.worker, &run.lanes[index], at, run.size, index as u64)?;
            progress.offset = run.slots.after(progress.offset);
        }
        let Some(step) = self.credit_step else { return Ok(()) };
        progress.round += 1;
        if progress.round != progress.credit_at {
            return Ok(());
        }
        progress.round %= depth;
        progress.credit_at = (progress.round + step).min(depth);
        progress.owes_credit = true;
        self.write_credit(index)
    }

    /// Writes the count of messages to the sender, unless the last such write is still under way.
    fn write_credit(&mut self, index: usize) -> Result<()> {
        let (progress, lane) = (&mut self.progress[index], &self.run.lanes[index]);
        if progress.owes_credit && !progress.writing_credit {
            (progress.owes_credit, progress.writing_credit) = (false, true);
            let at = self.run.layout.extra() + CREDIT_OUT;
            lane.memory.store_u32(at, progress.received as u32)?;
            let request = Request::write(lane.memory.part(at..at + 4)?, lane.remote);
            self.run.worker.post(&lane.connection, request.tag(index as u64))?;
            self.credits_in_flight += 1;
        }
        Ok(())
    }

    /// Takes messages until `more` says no or `deadline` passes.
    #[inline(always)]
    fn pump(&mut self, deadline: Option<Instant>, more: impl Fn(&Self) -> bool) -> Result<()> {
        while more(self) {
            let before = self.received;
            for _ in 0..EVENTS_PER_TURN {
                let Some(event) = self.run.worker.poll()? else { break };
                let Some(done) = completion(event)? else { continue };
                let index = done.tag() as usize;
                if done.operation() == Operation::Receive {
                    self.take(index, done.bytes())?;
                } else {
                    self.credits_in_flight -= 1;
                    self.progress[index].writing_credit = false;
                    self.write_credit(index)?;
                }
            }
            let taken = (self.received - before) as u32;
            if self.run.watch.turn(taken, self.received, deadline)? {
                break;
            }
        }
        Ok(())
    }
}

impl Stream for Receiver<'_> {
    fn advance(&mut self, deadline: Instant) -> Result<bool> {
        if Instant::now() < deadline {
            self.pump(Some(deadline), |this| !this.run.watch.peer_is_done())?;
        }
        Ok(!self.run.watch.peer_is_done())
    }

    /// Once the sender has finished, the time since its last message is no part of any window.
    fn mark(&mut self) -> Result<Mark> {
        let watch = &self.run.watch;
        Ok((self.received, if watch.peer_is_done() { watch.progressed() } else { Instant::now() }))
    }
}

pub(crate) fn receive(run: Run<'_>, emit: &mut dyn FnMut(Row)) -> Result<()> {
    let (settings, size, credit_step) = (run.settings, run.size, run.bench.credit_step());
    let offset = run.slots.of(settings.rx_depth.into());
    let first = Progress { offset, credit_at: credit_step.unwrap_or(0), ..Progress::default() };
    let mut receiver = Receiver {
        progress: vec![first; run.lanes.len()],
        quota: quota(settings).unwrap_or(u64::MAX),
        credit_step,
        credits_in_flight: 0,
        received: 0,
        run,
    };
    // pinwise starts at the barrier. Stock perftest may first spend a while on its clock.
    if !receiver.run.peer_is_pinwise {
        receiver.pump(None, |this| this.received == 0)?;
    }
    let Some(each) = quota(settings) else {
        by_the_clock(&mut receiver, settings.length, size, emit)?;
        return receiver.pump(None, |this| !this.run.watch.peer_is_done());
    };
    let (start, total) = (Instant::now(), each * u64::from(settings.queue_pairs));
    let early = receiver.received;
    receiver.pump(None, |this| this.received < total)?;
    let mut row = window(size, (early, start), (total, Instant::now()));
    row.iterations = total;
    receiver.pump(None, |this| this.credits_in_flight > 0)?;
    emit(Row::Bandwidth(row));
    Ok(())
}
