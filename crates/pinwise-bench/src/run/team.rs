//! The measuring threads of one size, and the caller's thread, which minds the control connection
//! meanwhile.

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

use super::{Part, Plan, Run, bandwidth::Flow, latency::latency, tally, watch::Signals};
use crate::{
    Kind, Row,
    control::Control,
    lanes::{Crew, Fence, Lanes},
    placement,
    usage::Meter,
};

/// How often the control connection is looked at, and a heartbeat sent.
const TICK: Duration = Duration::from_millis(200);

/// A thread's index, what it measured, and whether that was its last.
type Report = (usize, Result<Part>, bool);

/// The threads of one size. Each goes on serving the peer, once it has measured, until this is dropped.
pub(crate) struct Team<'scope> {
    plan: Plan<'scope>,
    signals: &'scope Signals,
    threads: Vec<ScopedJoinHandle<'scope, ()>>,
    reports: mpsc::Receiver<Report>,
    parts: Vec<VecDeque<Part>>,
    measuring: usize,
    told_done: bool,
    meter: Meter<'scope>,
}

/// Measures, and then serves the peer. Failures of the first are reported; those of the second are
/// returned.
fn work(run: &mut Run<'_>, report: &dyn Fn(Result<Part>, bool)) -> Result<()> {
    let finish = |last: Result<Part>| {
        let well = last.is_ok();
        report(last, true);
        well
    };
    if run.bench.is_passive(run.leads) {
        return run.serve();
    }
    if run.settings.test.kind == Kind::Latency {
        return if finish(latency(run)) { run.serve() } else { Ok(()) };
    }
    let mut flow = Flow::new(run);
    let well = finish(flow.measure(&|part| report(Ok(part), false)));
    if well && flow.is_needed() { flow.linger() } else { Ok(()) }
}

fn member(
    plan: Plan<'_>,
    signals: &Signals,
    index: usize,
    crew: &mut Crew,
    reports: &mpsc::Sender<Report>,
) {
    let report = |part, last| _ = reports.send((index, part, last));
    let settings = &plan.bench.settings;
    let core = settings.cores.iter().cycle().nth(index).filter(|_| settings.threads > 1);
    match core.map(|&core| placement::confine(&[core])).transpose() {
        Ok(_placed) => {
            if let Err(failure) = work(&mut Run::new(plan, crew, signals), &report) {
                crew.failure.get_or_insert(failure);
            }
        }
        Err(error) => report(Err(error), true),
    }
    while !signals.release.load(Relaxed) {
        thread::park();
    }
}

/// Runs `lead` while a thread works for each crew.
pub(crate) fn with_team<T>(
    plan: Plan<'_>,
    lanes: &mut Lanes,
    meter: Meter<'_>,
    lead: impl FnOnce(&mut Team<'_>) -> Result<T>,
) -> Result<T> {
    let signals = &Signals::default();
    let count = lanes.crews.len();
    let (sender, reports) = mpsc::channel();
    thread::scope(|scope| {
        let mut team = Team {
            plan,
            signals,
            threads: Vec::new(),
            reports,
            parts: (0..count).map(|_| VecDeque::new()).collect(),
            measuring: if plan.bench.is_passive(plan.leads) { 0 } else { count },
            told_done: false,
            meter,
        };
        for (index, crew) in lanes.crews.iter_mut().enumerate() {
            let sender = sender.clone();
            let thread = thread::Builder::new()
                .name(format!("measure-{index}"))
                .spawn_scoped(scope, move || member(plan, signals, index, crew, &sender));
            team.threads.push(thread.map_err(|cause| Error::os("cannot start a thread", cause))?);
        }
        lead(&mut team)
    })
}

impl<'scope> Team<'scope> {
    fn mind(&mut self, control: &mut Control) {
        control.catch_up();
        control.beat();
        let done = self.signals.done_sending.load(Relaxed) as usize == self.threads.len();
        if done && !self.told_done {
            control.say_done();
            self.told_done = true;
        }
        self.signals.peer_done.store(control.peer_is_done(), Relaxed);
        self.signals.halt.store(control.is_stopping(), Relaxed);
        if let Some(error) = control.ended() {
            self.signals.peer_gone.get_or_init(|| error.clone());
        }
    }

    /// Whether any thread has more to report.
    pub(crate) fn has_more(&self) -> bool {
        self.measuring > 0 || self.parts.iter().any(|parts| !parts.is_empty())
    }

    /// What the run has cost since it began, or since the last row.
    pub(crate) fn meter(&mut self) -> &mut Meter<'scope> {
        &mut self.meter
    }

    /// Waits for the next row. A run that was stopped at once has none.
    pub(crate) fn next_row(&mut self, control: &mut Control) -> Result<Option<Row>> {
        while self.measuring > 0 && self.parts.iter().any(VecDeque::is_empty) {
            match self.reports.recv_timeout(TICK) {
                Ok((index, part, last)) => {
                    self.parts[index].push_back(part?);
                    self.measuring -= usize::from(last);
                }
                Err(RecvTimeoutError::Timeout) if !self.threads.iter().any(|t| t.is_finished()) => {
                    self.mind(control);
                }
                Err(_) => panic!("a measuring thread panicked"),
            }
        }
        if self.measuring == 0 {
            self.mind(control);
        }
        let Plan { bench, size, start, fence, .. } = self.plan;
        let usage = self.meter.lap()?;
        let mut tallies = Vec::new();
        for part in self.parts.iter_mut().filter_map(VecDeque::pop_front) {
            match part {
                Part::Bandwidth(tally) => tallies.push(*tally),
                Part::Latency(row) => {
                    return Ok(row.map(|row| Row::Latency(crate::Latency { usage, ..*row })));
                }
            }
        }
        let proven = fence != Fence::None || !bench.completes_early();
        let row = crate::Bandwidth { usage, ..tally::row(bench, size, start, proven, &tallies) };
        Ok((row.iterations > 0 || !row.cut_short).then_some(Row::Bandwidth(row)))
    }
}

impl Drop for Team<'_> {
    fn drop(&mut self) {
        self.signals.halt.store(true, Relaxed);
        self.signals.release.store(true, Relaxed);
        self.threads.iter().for_each(|thread| thread.thread().unpark());
    }
}
