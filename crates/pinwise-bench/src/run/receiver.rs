//! The half of a bandwidth test that counts arrivals and replaces the receives that they used.
//!
//! iWARP has no RNR retry, so a Send that finds no receive ends the connection. There the receiver
//! grants credits: it writes its count of messages into the sender's memory, as perftest does.

use std::collections::HashMap;

use pinwise::{ConnectionId, Request, Result};

use super::{batch::Alike, context::Run, tag::Tag};
use crate::layout::CREDIT_OUT;

/// One queue pair's counts of receives.
#[derive(Clone, Copy, Default)]
struct Progress {
    received: u64,
    posted: u64,
    /// Of the next receive to post.
    offset: usize,
    /// `received` modulo the queue's depth, and what that will be at the next credit.
    round: u32,
    credit_at: u32,
    /// The word that a credit is written from must not change while its write is in flight.
    writing_credit: bool,
    owes_credit: bool,
}

pub(super) struct Receiver {
    progress: Vec<Progress>,
    /// A shared receive's tag does not say whose message took it.
    by_connection: Option<HashMap<ConnectionId, usize>>,
    quota: u64,
    depth: u64,
    credit_step: Option<u32>,
    pub credits_in_flight: u32,
    pub received: u64,
}

impl Receiver {
    /// For queues that [`prepare`](super::receives::prepare) has filled.
    pub(super) fn new(run: &Run<'_>) -> Self {
        let depth = run.bench.receives_each().into();
        let credit_step = run.bench.credit_step();
        let first = Progress {
            posted: depth,
            offset: run.receive_slots.slots.of(depth),
            credit_at: credit_step.unwrap_or(0),
            ..Progress::default()
        };
        let ids = run.qps.iter().map(|qp| qp.connection.id());
        Self {
            progress: vec![first; run.qps.len()],
            by_connection: run.settings.shared_receives.then(|| ids.zip(0..).collect()),
            quota: run.settings.quota().unwrap_or(u64::MAX),
            depth,
            credit_step,
            credits_in_flight: 0,
            received: 0,
        }
    }

    /// The messages that one queue pair has received.
    pub(super) fn received_on(&self, index: usize) -> u64 {
        self.progress[index].received
    }

    /// Takes the completions of receives.
    #[inline(never)]
    pub(super) fn take(&mut self, run: &mut Run<'_>, alike: Alike) -> Result<()> {
        let index = match &self.by_connection {
            Some(qps) => qps[&alike.connection],
            None => alike.tag.qp(),
        };
        let progress = &mut self.progress[index];
        run.check_immediate(alike.has_immediate)?;
        if run.settings.validate {
            run.verify_arrived(index, progress.received, alike.bytes, alike.bytes)?;
        }
        progress.received += u64::from(alike.count);
        self.received += u64::from(alike.count);
        if let Some(step) = self.credit_step {
            progress.round += alike.count;
            while progress.round >= progress.credit_at {
                if progress.credit_at == self.depth as u32 {
                    progress.round -= progress.credit_at;
                    progress.credit_at = 0;
                }
                progress.credit_at = (progress.credit_at + step).min(self.depth as u32);
                progress.owes_credit = true;
            }
        }
        // A credit promises that every used receive has been replaced.
        let wanted = (progress.received + self.depth).min(self.quota);
        let mut due = wanted - progress.posted;
        let list = u64::from(run.settings.receive_list);
        if list > 1 && !progress.owes_credit && wanted < self.quota {
            due -= due % list;
        }
        let qp = &run.qps[index];
        run.receive_slots.post(run.worker, qp, index, &mut progress.offset, due, list)?;
        progress.posted += due;
        if progress.owes_credit { self.write_credit(run, index) } else { Ok(()) }
    }

    /// Takes the completion of a credit's write, and sends any credit that fell due meanwhile.
    pub(super) fn credit_written(&mut self, run: &mut Run<'_>, index: usize) -> Result<()> {
        self.credits_in_flight -= 1;
        self.progress[index].writing_credit = false;
        self.write_credit(run, index)
    }

    /// Writes the count of messages to the sender, unless the last such write is still under way.
    fn write_credit(&mut self, run: &mut Run<'_>, index: usize) -> Result<()> {
        let progress = &mut self.progress[index];
        let qp = &run.qps[index];
        if progress.owes_credit && !progress.writing_credit {
            progress.owes_credit = false;
            progress.writing_credit = true;
            let at = run.layout.extra() + CREDIT_OUT;
            qp.memory.store_u32(at, progress.received as u32)?;
            let request = Request::write(qp.memory.part(at..at + 4)?, qp.remote);
            run.worker.post(&qp.connection, request.tag(Tag::credit(index).0))?;
            self.credits_in_flight += 1;
        }
        Ok(())
    }

    /// Tells the next size what this one leaves posted.
    pub(super) fn finish(&self, run: &Run<'_>) {
        for (qp, progress) in run.qps.iter().zip(&self.progress) {
            qp.unused_receives.set(progress.posted.saturating_sub(progress.received));
        }
    }
}
