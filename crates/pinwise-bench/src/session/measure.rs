//! The steps around each size, and those that end a test.
//!
//! It uses the control connection while the measuring threads have the queue pairs.

use std::{
    mem, thread,
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Result};

use super::connect::Session;
use crate::{
    Bandwidth, Bench, Key, Kind, Length, Observer, Row, Verb,
    control::{Background, Control},
    run::{self, MeasuringThreads, Plan, with_threads},
    settings::Sizing,
    usage::Meter,
    wire::KeyForm,
};

/// In place of the read depth in a barrier between two pinwise ends: this size is the last.
const STOPPING: u16 = u16::MAX;

const LOSSES: &str = "check the MTU of every link on the path, the GIDs, and the counters in \
    `pinwise doctor --watch 60`";

/// This end's side of the conversation, while other threads have the queue pairs.
struct Coordinator<'a> {
    bench: &'a Bench,
    control: &'a mut Control,
    out: &'a mut dyn Observer,
    form: KeyForm,
    barrier_key: Key,
    leads: bool,
    pinwise: bool,
    /// Whether one end does all the work, and runs every size without a word.
    solo: bool,
    /// The latest row, for the peer.
    latest: Bandwidth,
    /// The first size of which nothing arrived, on UC or UD. The test fails once it has ended in order.
    silence: Option<Error>,
}

impl Coordinator<'_> {
    /// Returns whether the test is to end early, on which both ends then agree.
    fn barrier(&mut self, background: &mut dyn Background, what: &str) -> Result<bool> {
        let form = self.form;
        let stopping = self.pinwise && self.control.is_stopping();
        let ours = Key {
            reads: if stopping { STOPPING } else { self.barrier_key.reads },
            ..self.barrier_key
        };
        let parse = |bytes: &[u8]| Key::parse(bytes, form);
        let theirs = self.control.exchange_while(background, what, &ours.emit(form), parse)?;
        Ok(stopping || (self.pinwise && theirs.reads == STOPPING))
    }

    /// Waits for as long as the peer runs. A pinwise peer shows that by heartbeats, and a stock one
    /// only by keeping the connection.
    fn while_peer_runs<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        // A peer that receives measures too, by its own -D, and then works out its figures.
        let may_run = !self.leads || !self.solo;
        let peer_timeout = self.control.peer_timeout.filter(|_| self.pinwise || !may_run);
        let usual = mem::replace(&mut self.control.peer_timeout, peer_timeout);
        let outcome = step(self);
        self.control.peer_timeout = usual;
        outcome
    }

    fn await_end(&mut self) -> Result<bool> {
        self.while_peer_runs(|this| this.barrier(&mut (), "end of the peer's run"))
    }

    /// Sends the latest row and returns the peer's, one 64-bit word to an exchange.
    fn exchange_report(&mut self) -> Result<Option<Bandwidth>> {
        let settings = &self.bench.settings;
        let mut words = self.latest.to_words(settings.gigabits, settings.per_port);
        for word in &mut words {
            let parse = |bytes: &[u8]| Ok(bytes.iter().fold(0, |n, &b| n << 8 | u64::from(b)));
            *word = self.control.exchange("report", &word.to_be_bytes(), parse)?;
        }
        Ok(Bandwidth::from_words(&words))
    }

    fn show(&mut self, row: &Row) {
        self.out.measured(row);
        let (size, count) = match row {
            Row::Bandwidth(row) => (row.size, row.iterations),
            Row::Latency(row) => (row.size, row.iterations),
        };
        if let Row::Bandwidth(Bandwidth { lost: Some(lost @ 1..), .. }) = row {
            let settings = &self.bench.settings;
            if settings.quota().map(|each| each * u64::from(settings.queue_pairs)) == Some(*lost) {
                let message = format!("none of the {lost} messages of {size} bytes arrived");
                self.silence
                    .get_or_insert(Error::new(ErrorKind::TimedOut, message).with_help(LOSSES));
            } else {
                self.out.note(&format!("{lost} messages of {size} bytes were lost: {LOSSES}"));
            }
        }
        if self.bench.settings.validation_details {
            self.out.note(&format!("data validation: {count} messages of {size} bytes were right"));
        }
    }

    /// Ends a test in which one end did the work: the other prints its last row.
    fn finish_solo(&mut self, measuring: &mut MeasuringThreads<'_>) -> Result<()> {
        let cut_short = self.await_end()?;
        if self.bench.settings.test.kind == Kind::Latency {
            return Ok(());
        }
        let usage = measuring.meter().lap()?;
        let theirs = self.exchange_report()?;
        if !self.leads {
            let row = Bandwidth { usage, cut_short, ..theirs.ok_or_else(bad_report)? };
            // A client that was stopped at once has nothing to report.
            if row.size > 0 {
                self.show(&Row::Bandwidth(row));
            }
        }
        self.barrier(&mut (), "peer to finish").map(drop)
    }

    /// Takes one size's rows and the steps that follow them, and says whether the test has ended.
    fn run_size(&mut self, measuring: &mut MeasuringThreads<'_>, mut last: bool) -> Result<bool> {
        let settings = &self.bench.settings;
        let test = settings.test;
        let counted = settings.quota().is_some();
        let endless = matches!(settings.length, Length::Endless { .. });
        let sums = settings.bidirectional && !endless && (counted || !settings.is_two_sided());
        // With -b, this end's row is held back until the peer's can be added to it.
        let mut held = None;
        while measuring.has_more() {
            let Some(row) = measuring.next_row(self.control)? else { continue };
            if let Row::Bandwidth(row) = &row {
                self.latest = row.clone();
            }
            match row {
                Row::Bandwidth(row) if sums => held = Some(row),
                _ => self.show(&row),
            }
        }
        if self.solo {
            last |= self.control.is_stopping();
            return if last { self.finish_solo(measuring).map(|()| true) } else { Ok(false) };
        }
        // Stock perftest cannot be told to stop, and would wait for the rest of the messages.
        if !self.pinwise && self.control.is_stopping() {
            if let Some(row) = held {
                self.show(&Row::Bandwidth(row));
            }
            return Ok(true);
        }
        if self.pinwise || (settings.sizing == Sizing::All && test.kind == Kind::Bandwidth) {
            last |= self.await_end()?;
        }
        if sums {
            let theirs = self.while_peer_runs(Self::exchange_report)?.ok_or_else(bad_report)?;
            if let Some(ours) = held {
                let same = theirs.size == ours.size;
                self.show(&Row::Bandwidth(if same { ours.with_remote(theirs) } else { ours }));
            }
        }
        if last && test.verb == Verb::Write && test.kind == Kind::Latency && !self.pinwise {
            // Stock `write-lat` ends without a word, so its last write is given time to be acknowledged.
            self.control.linger();
        } else if last {
            self.await_end()?;
        }
        Ok(last)
    }
}

fn bad_report() -> Error {
    Error::protocol("the peer's report is not numbers")
}

pub(super) fn measure(session: &mut Session<'_>, out: &mut dyn Observer) -> Result<()> {
    let barrier_key = session.barrier_key;
    let form = session.form_of(&barrier_key);
    let Session { bench, control, handshake, qps, .. } = session;
    let bench = *bench;
    let leads = session.leads;
    let pinwise = handshake.peer.pinwise;
    let settings = &bench.settings;
    let solo = bench.is_passive(false);
    let endless = matches!(settings.length, Length::Endless { .. });
    control.heartbeats = pinwise;
    control.stops_gently = pinwise || (solo && leads);
    if endless && settings.bidirectional && !settings.is_two_sided() {
        out.note("the rows count this end's requests alone: add the peer's for both directions");
    }
    let latest = Bandwidth::default();
    let mut coordinator = Coordinator {
        bench,
        control,
        out,
        form,
        barrier_key,
        leads,
        pinwise,
        solo,
        latest,
        silence: None,
    };

    let passive = bench.is_passive(leads);
    for (index, &size) in settings.sizes.iter().enumerate() {
        const READY: &str = "peer to be ready to run";
        // A passive server is not told where one size ends, and serves them all as one.
        let last = passive || index + 1 == settings.sizes.len();
        let meter;
        if settings.is_two_sided() {
            run::prepare(bench, qps, leads, size)?;
            meter = Meter::start(&bench.device, settings)?;
            // The peer's first message may overtake its answer, so the queue pairs are left alone.
            coordinator.barrier(&mut (), READY)?;
        } else {
            if settings.bidirectional && !endless {
                // Stock perftest warms up first.
                qps.serving = true;
                coordinator.barrier(qps, READY)?;
            }
            meter = Meter::start(&bench.device, settings)?;
        }
        if !passive {
            bench.monitor.begin(settings, index);
        }
        let plan = Plan::now(bench, qps, leads, pinwise, size);
        if with_threads(plan, qps, meter, |measuring| coordinator.run_size(measuring, last))? {
            break;
        }
    }

    let start = Instant::now();
    let wait = Duration::from_secs(settings.wait_destroy_seconds.into());
    while start.elapsed() < wait && !bench.monitor.is_stopped() {
        thread::sleep(Duration::from_millis(50));
    }
    coordinator.silence.map_or(Ok(()), Err)
}
