//! Shows a run in every form that was asked for, and holds it to `-w` and `-y`.

use std::{
    fs::{self, OpenOptions},
    io::{self, IsTerminal},
    net::SocketAddr,
    path::Path,
};

use pinwise::{Error, ErrorKind, Result};
use pinwise_bench::{Monitor, Observer, Row, Setup, Test};

use super::{
    json::Json,
    perftest_json,
    plot::Plot,
    progress::Bar,
    report::{Ending, Persona, Report},
    rows::Unit,
    table::Table,
};
use crate::{
    bench::args::Flags,
    output::{cannot_write, print, remark},
};

/// Notes and held warnings beyond these are dropped.
const MOST_NOTES: usize = 32;

/// The best averages of any row so far.
#[derive(Clone, Copy, Default)]
struct Best {
    bytes_per_second: f64,
    messages_per_second: f64,
}

pub(in crate::bench) struct Console<'a> {
    flags: &'a Flags,
    persona: Persona,

    report: Box<dyn Report + 'a>,
    plot: Plot,
    bar: Option<Bar>,
    setup: Option<Setup>,
    notes: Vec<String>,
    /// Under perftest's names these are shown only if the run fails, as scripts take anything on
    /// standard error for a failure.
    held_warnings: Vec<Error>,
    cut_short: bool,
    best: Option<Best>,
    /// The first failure to write a file, which does not stop the run.
    unwritten: Result<()>,
}

/// Finds out now, not after a long run, that a file cannot be written. It changes nothing.
fn check_writable(path: &Path) -> Result<()> {
    let probed = match fs::metadata(path) {
        Ok(kind) if !kind.is_file() && !kind.is_dir() => Ok(()),
        Ok(_) => OpenOptions::new().write(true).open(path).map(drop),
        // Both ends may be probing, or writing, the same path.
        Err(_) => {
            let folder = path.parent().filter(|folder| *folder != "").unwrap_or(".".as_ref());
            rustix::fs::access(folder, rustix::fs::Access::WRITE_OK).map_err(Into::into)
        }
    };
    probed.map_err(|cause| cannot_write(path, cause))
}

impl<'a> Console<'a> {
    pub(in crate::bench) fn new(test: Test, flags: &'a Flags, persona: Persona) -> Self {
        Self {
            flags,
            persona,

            report: if flags.reporting.json {
                Box::new(Json::new(test))
            } else {
                Box::new(Table::new(&flags.reporting, persona))
            },
            plot: Plot::default(),
            bar: None,
            setup: None,
            notes: Vec::new(),
            held_warnings: Vec::new(),
            cut_short: false,
            best: None,
            unwritten: Ok(()),
        }
    }

    /// Whether the two ends got as far as running.
    pub(in crate::bench) fn began(&self) -> bool {
        self.setup.is_some()
    }

    /// Checks the files that will be written, and starts the progress bar.
    pub(in crate::bench) fn prepare(&mut self, monitor: Monitor) -> Result<()> {
        let reporting = &self.flags.reporting;
        let json = reporting.perftest_json_file();
        reporting.plot.iter().chain(&json).try_for_each(|path| check_writable(path))?;
        if self.persona == Persona::Pinwise {
            self.bar = Bar::start(monitor);
        }
        Ok(())
    }

    fn check_limits(&self) -> Result<()> {
        let Some(best) = self.best else { return Ok(()) };
        let Some(setup) = &self.setup else { return Ok(()) };
        let reporting = &self.flags.reporting;
        let unit = Unit::of_bandwidth(&setup.settings);
        for (limit, flag, what, found, label) in [
            (
                reporting.limit_bw,
                "-w",
                "bandwidth",
                best.bytes_per_second * unit.factor,
                unit.label,
            ),
            (reporting.limit_msgrate, "-y", "message rate", best.messages_per_second / 1e6, "Mpps"),
        ] {
            if let Some(limit) = limit.map(|limit| limit.value).filter(|&limit| found < limit) {
                let message =
                    format!("the {what}, {found:.6} {label}, is below the limit of {flag} {limit}");
                return Err(Error::new(ErrorKind::System, message));
            }
        }
        Ok(())
    }

    fn draw(&mut self) -> Result<()> {
        let Some(path) = &self.flags.reporting.plot else { return Ok(()) };
        let Some(setup) = &self.setup else { return Ok(()) };
        match self.plot.svg(setup)? {
            Some(svg) => return fs::write(path, svg).map_err(|cause| cannot_write(path, cause)),
            None => self.note(&format!("this end measured nothing to draw in {path:?}")),
        }
        Ok(())
    }

    /// Completes the output, and returns the first thing that went wrong.
    pub(in crate::bench) fn finish(
        &mut self,
        outcome: Result<()>,
        interrupted: bool,
    ) -> Result<()> {
        self.bar = None;
        let outcome = outcome.and(self.check_limits()).and(self.unwritten.clone()).and(self.draw());
        let error = outcome.as_ref().err();
        let cut_short = self.cut_short || interrupted;
        self.report.finish(self.setup.as_ref(), &Ending { error, cut_short, notes: &self.notes });
        if outcome.is_err() {
            for why in &self.held_warnings {
                remark("warning", why);
            }
        }
        outcome
    }
}

impl Observer for Console<'_> {
    fn listening(&mut self, address: SocketAddr) {
        if self.flags.connection.port == Some(0) {
            let text = format!("listening on port {}", address.port());
            match self.persona {
                Persona::Perftest if !self.flags.reporting.json => print(&format!(" {text}\n")),
                _ => remark("note", text),
            }
        }
        self.report.waiting();
    }

    fn turned_away(&mut self, why: &Error) {
        match self.persona {
            Persona::Pinwise => remark("warning", why),
            Persona::Perftest if self.held_warnings.len() < MOST_NOTES => {
                self.held_warnings.push(why.clone());
            }
            Persona::Perftest => {}
        }
    }

    fn connected(&mut self, setup: &Setup) {
        self.report.connected(setup);
        self.setup = Some(setup.clone());
    }

    fn measured(&mut self, row: &Row) {
        let Some(setup) = &self.setup else { return };
        let reporting = &self.flags.reporting;
        // The file comes first, for a script that reads it on seeing the row.
        if let Some(path) = reporting.perftest_json_file()
            && self.unwritten.is_ok()
        {
            self.unwritten = perftest_json::write(&path, setup, reporting, row);
        }
        Bar::suspend(self.bar.as_ref(), || self.report.measured(setup, row));
        if reporting.plot.is_some() {
            self.plot.add(row);
        }
        self.cut_short |= match row {
            Row::Latency(row) => row.cut_short,
            Row::Bandwidth(row) => {
                let best = self.best.get_or_insert_default();
                best.bytes_per_second = best.bytes_per_second.max(row.bytes_per_second);
                best.messages_per_second = best.messages_per_second.max(row.messages_per_second);
                row.cut_short
            }
        };
    }

    fn note(&mut self, text: &str) {
        // Scripts take anything on standard error for a failure, and a person should know.
        if self.persona == Persona::Pinwise || io::stderr().is_terminal() {
            Bar::suspend(self.bar.as_ref(), || remark("note", text));
        }
        if self.notes.len() < MOST_NOTES {
            self.notes.push(text.to_owned());
        }
    }
}
