//! Starts one size's measuring threads and collects their results.
//!
//! The caller's thread watches the control connection meanwhile, and passes on what it learns
//! through `SharedFlags`. So no measuring thread makes a system call for it.

use std::{
    collections::VecDeque,
    sync::{
        atomic::Ordering::Relaxed,
        mpsc::{self, RecvTimeoutError},
    },
    thread::{self, ScopedJoinHandle},
    time::Duration,
};

use pinwise::{Error, Result};

use super::{
    bandwidth::BandwidthLoop,
    context::{Plan, Run},
    latency::latency,
    tally::{self, ThreadResult},
    watchdog::SharedFlags,
};
use crate::{
    Kind, Row,
    control::Control,
    placement,
    qps::{Fence, TestQps, WorkerQps},
    usage::Meter,
};

/// How often the control connection is looked at, and a heartbeat sent.
const TICK: Duration = Duration::from_millis(200);

/// A thread's result for one row.
struct Report {
    thread: usize,
    result: Result<ThreadResult>,
    is_last: bool,
}

/// The threads of one size. Each goes on serving the peer, once it has measured, until this is dropped.
pub(crate) struct MeasuringThreads<'scope> {
    plan: Plan<'scope>,
    flags: &'scope SharedFlags,
    threads: Vec<ScopedJoinHandle<'scope, ()>>,
    reports: mpsc::Receiver<Report>,
    /// Each thread's results that no row has used yet. A row takes one from every thread.
    results: Vec<VecDeque<ThreadResult>>,
    /// The threads that have not sent their last result.
    measuring: usize,
    told_done: bool,
    meter: Meter<'scope>,
}

/// Measures, and then serves the peer. Failures of the first are reported; those of the second are
/// returned.
fn work(run: &mut Run<'_>, report: &dyn Fn(Result<ThreadResult>, bool)) -> Result<()> {
    let finish = |last: Result<ThreadResult>| {
        let succeeded = last.is_ok();
        report(last, true);
        succeeded
    };
    if run.bench.is_passive(run.leads) {
        return run.serve();
    }
    if run.settings.test.kind == Kind::Latency {
        return if finish(latency(run)) { run.serve() } else { Ok(()) };
    }
    let mut bandwidth = BandwidthLoop::new(run);
    let succeeded = finish(bandwidth.measure(&|result| report(Ok(result), false)));
    if succeeded && bandwidth.is_needed() { bandwidth.linger() } else { Ok(()) }
}

/// The whole life of a measuring thread.
fn thread_main(
    plan: Plan<'_>,
    flags: &SharedFlags,
    index: usize,
    group: &mut WorkerQps,
    reports: &mpsc::Sender<Report>,
) {
    let report = |result, is_last| {
        // The receiver has gone only if the test has already failed.
        let _ = reports.send(Report { thread: index, result, is_last });
    };
    let settings = &plan.bench.settings;
    let core = settings.cores.iter().cycle().nth(index).filter(|_| settings.threads > 1);
    match core.map(|&core| placement::confine(&[core])).transpose() {
        Ok(_placed) => {
            if let Err(failure) = work(&mut Run::new(plan, group, flags), &report) {
                group.failure.get_or_insert(failure);
            }
        }
        Err(error) => report(Err(error), true),
    }
    // The thread stays until it is released, as `next_row` takes one that has ended for a panic.
    while !flags.release.load(Relaxed) {
        thread::park();
    }
}

/// Runs `lead` while a thread works for each worker.
pub(crate) fn with_threads<T>(
    plan: Plan<'_>,
    qps: &mut TestQps,
    meter: Meter<'_>,
    lead: impl FnOnce(&mut MeasuringThreads<'_>) -> Result<T>,
) -> Result<T> {
    let flags = &SharedFlags::default();
    let count = qps.workers.len();
    let (sender, reports) = mpsc::channel();
    thread::scope(|scope| {
        let mut measuring = MeasuringThreads {
            plan,
            flags,
            threads: Vec::new(),
            reports,
            results: (0..count).map(|_| VecDeque::new()).collect(),
            measuring: if plan.bench.is_passive(plan.leads) { 0 } else { count },
            told_done: false,
            meter,
        };
        for (index, group) in qps.workers.iter_mut().enumerate() {
            let sender = sender.clone();
            let thread = thread::Builder::new()
                .name(format!("measure-{index}"))
                .spawn_scoped(scope, move || thread_main(plan, flags, index, group, &sender));
            measuring
                .threads
                .push(thread.map_err(|cause| Error::os("cannot start a thread", cause))?);
        }
        lead(&mut measuring)
    })
}

impl<'scope> MeasuringThreads<'scope> {
    /// Passes news between the control connection and the threads, in both directions.
    fn poll_control(&mut self, control: &mut Control) {
        control.catch_up();
        control.send_heartbeat();
        let done = self.flags.done_sending.load(Relaxed) as usize == self.threads.len();
        if done && !self.told_done {
            control.say_done();
            self.told_done = true;
        }
        self.flags.peer_done.store(control.peer_is_done(), Relaxed);
        self.flags.halt.store(control.is_stopping(), Relaxed);
        if let Some(error) = control.ended() {
            self.flags.peer_gone.get_or_init(|| error.clone());
        }
    }

    /// Whether any thread has more to report.
    pub(crate) fn has_more(&self) -> bool {
        self.measuring > 0 || self.results.iter().any(|results| !results.is_empty())
    }

    /// What the run has cost since it began, or since the last row.
    pub(crate) fn meter(&mut self) -> &mut Meter<'scope> {
        &mut self.meter
    }

    /// Waits for the next row. A run that was stopped at once has none.
    pub(crate) fn next_row(&mut self, control: &mut Control) -> Result<Option<Row>> {
        while self.measuring > 0 && self.results.iter().any(VecDeque::is_empty) {
            match self.reports.recv_timeout(TICK) {
                Ok(Report { thread, result, is_last }) => {
                    self.results[thread].push_back(result?);
                    self.measuring -= usize::from(is_last);
                }
                Err(RecvTimeoutError::Timeout) if !self.threads.iter().any(|t| t.is_finished()) => {
                    self.poll_control(control);
                }
                Err(_) => panic!("a measuring thread panicked"),
            }
        }
        if self.measuring == 0 {
            self.poll_control(control);
        }
        let Plan { bench, size, start, fence, .. } = self.plan;
        let usage = self.meter.lap()?;
        let mut tallies = Vec::new();
        for result in self.results.iter_mut().filter_map(VecDeque::pop_front) {
            match result {
                ThreadResult::Bandwidth(tally) => tallies.push(*tally),
                ThreadResult::Latency(row) => {
                    return Ok(row.map(|row| Row::Latency(crate::Latency { usage, ..*row })));
                }
            }
        }
        let proven = fence != Fence::None || !bench.completes_early();
        let row = crate::Bandwidth { usage, ..tally::row(bench, size, start, proven, &tallies) };
        Ok((row.iterations > 0 || !row.cut_short).then_some(Row::Bandwidth(row)))
    }
}

impl Drop for MeasuringThreads<'_> {
    fn drop(&mut self) {
        self.flags.halt.store(true, Relaxed);
        self.flags.release.store(true, Relaxed);
        for thread in &self.threads {
            thread.thread().unpark();
        }
    }
}
