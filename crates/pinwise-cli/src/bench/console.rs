//! Shows a run in every form that was asked for, and holds it to `-w` and `-y`.

use std::{
    fs::{self, OpenOptions},
    net::SocketAddr,
    path::Path,
};

use pinwise::{Error, ErrorKind, Result};
use pinwise_bench::{Monitor, Observer, Row, Setup, Test};

use super::{
    Flags, json::Json, local, perftest_json, plot::Plot, progress::Bar, rows::Unit, table::Table,
};
use crate::output::{print, remark};

/// Whose name the program was called by.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Persona {
    Pinwise,
    /// Its output has nothing added, and standard error stays empty unless it fails.
    Perftest,
}

/// A form of standard output.
pub(super) trait Report {
    fn waiting(&mut self) {}
    fn connected(&mut self, setup: &Setup);
    fn measured(&mut self, setup: &Setup, row: &Row);
    fn finish(&mut self, setup: Option<&Setup>, ending: &Ending<'_>);
}

pub(super) struct Ending<'a> {
    pub error: Option<&'a Error>,
    /// Whether either end was stopped early.
    pub cut_short: bool,
    pub notes: &'a [String],
}

/// Notes and held warnings beyond these are dropped.
const MOST_NOTES: usize = 32;

pub(super) struct Console<'a> {
    flags: &'a Flags,
    persona: Persona,
    is_child: bool,
    report: Box<dyn Report + 'a>,
    plot: Plot,
    bar: Option<Bar>,
    setup: Option<Setup>,
    notes: Vec<String>,
    held_warnings: Vec<Error>,
    cut_short: bool,
    /// The best average so far, in bytes and in messages a second.
    best: Option<[f64; 2]>,
    /// The first failure to write a file, which does not stop the run.
    unwritten: Result<()>,
}

pub(super) fn cannot_write(path: &Path, cause: std::io::Error) -> Error {
    Error::os(format_args!("cannot write {path:?}"), cause)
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
    pub(super) fn new(test: Test, flags: &'a Flags, persona: Persona) -> Result<Self> {
        Ok(Self {
            flags,
            persona,
            is_child: flags.local && local::is_server()?,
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
        })
    }

    /// Whether this is the server of `--local`, which shows nothing.
    pub(super) fn is_child(&self) -> bool {
        self.is_child
    }

    /// Whether the two ends got as far as running.
    pub(super) fn began(&self) -> bool {
        self.setup.is_some()
    }

    pub(super) fn prepare(&mut self, monitor: Monitor) -> Result<()> {
        let reporting = &self.flags.reporting;
        let json = reporting.perftest_json_file();
        reporting.plot.iter().chain(&json).try_for_each(|path| check_writable(path))?;
        if self.persona == Persona::Pinwise {
            self.bar = Bar::start(monitor);
        }
        Ok(())
    }

    fn check_limits(&self) -> Result<()> {
        let (Some([bytes, messages]), Some(setup)) = (self.best, &self.setup) else {
            return Ok(());
        };
        let reporting = &self.flags.reporting;
        let unit = Unit::of_bandwidth(&setup.settings);
        for (limit, flag, what, found, label) in [
            (reporting.limit_bw, "-w", "bandwidth", bytes * unit.factor, unit.label),
            (reporting.limit_msgrate, "-y", "message rate", messages / 1e6, "Mpps"),
        ] {
            if let Some(limit) = limit.filter(|&limit| found < limit) {
                let message =
                    format!("the {what}, {found:.6} {label}, is below the limit of {flag} {limit}");
                return Err(Error::new(ErrorKind::System, message));
            }
        }
        Ok(())
    }

    fn draw(&mut self) -> Result<()> {
        let (Some(path), Some(setup)) = (&self.flags.reporting.plot, &self.setup) else {
            return Ok(());
        };
        match self.plot.svg(setup)? {
            Some(svg) => return fs::write(path, svg).map_err(|cause| cannot_write(path, cause)),
            None => self.note(&format!("this end measured nothing to draw in {path:?}")),
        }
        Ok(())
    }

    /// Completes the output, and returns the first thing that went wrong.
    pub(super) fn finish(&mut self, outcome: Result<()>, interrupted: bool) -> Result<()> {
        if self.is_child {
            return outcome;
        }
        self.bar = None;
        let outcome = outcome.and(self.check_limits()).and(self.unwritten.clone()).and(self.draw());
        let error = outcome.as_ref().err();
        let cut_short = self.cut_short || interrupted;
        self.report.finish(self.setup.as_ref(), &Ending { error, cut_short, notes: &self.notes });
        if outcome.is_err() {
            self.held_warnings.iter().for_each(|why| remark("warning", why));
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
        let (Some(setup), reporting) = (&self.setup, &self.flags.reporting) else { return };
        // The file comes first, for a script that reads it on seeing the row.
        if let (Some(path), Ok(())) = (reporting.perftest_json_file(), &self.unwritten) {
            self.unwritten = perftest_json::write(&path, setup, reporting, row);
        }
        Bar::suspend(self.bar.as_ref(), || self.report.measured(setup, row));
        if reporting.plot.is_some() {
            self.plot.add(row);
        }
        self.cut_short |= match row {
            Row::Latency(row) => row.cut_short,
            Row::Bandwidth(row) => {
                let [bytes, messages] = self.best.unwrap_or_default();
                self.best =
                    Some([bytes.max(row.bytes_per_second), messages.max(row.messages_per_second)]);
                row.cut_short
            }
        };
    }

    fn note(&mut self, text: &str) {
        if self.persona == Persona::Pinwise {
            Bar::suspend(self.bar.as_ref(), || remark("note", text));
        }
        if self.notes.len() < MOST_NOTES {
            self.notes.push(text.to_owned());
        }
    }
}
