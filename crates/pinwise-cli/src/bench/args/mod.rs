//! The options of a test, and their conversion to `pinwise_bench::Options`. This module prints
//! nothing and opens nothing.

mod abbreviations;
mod getopt;
mod groups;
mod rate;

use std::path::PathBuf;

pub(super) use abbreviations::spell_out;
pub(super) use getopt::read_like_perftest;
use pinwise::{Error, Result};
use pinwise_bench::{Kind, Options, RateUnit, Test};

use self::groups::{Connection, Pacing, Payload, Placement, Queues, Verbs, Work, words};
use self::rate::Rate;

#[derive(Debug, clap::Args)]
#[command(args_override_self = true)]
pub(crate) struct Flags {
    /// The server, as HOST or HOST:PORT. Without it, this end is the server
    pub(super) host: Option<String>,
    /// Run both ends on this machine, as two processes
    #[arg(long, conflicts_with = "host")]
    pub(super) local: bool,
    #[command(flatten, next_help_heading = "Connection")]
    pub(super) connection: Connection,
    #[command(flatten, next_help_heading = "Work")]
    work: Work,
    #[command(flatten, next_help_heading = "Queues")]
    queues: Queues,
    #[command(flatten, next_help_heading = "Verbs")]
    verbs: Verbs,
    #[command(flatten, next_help_heading = "Pacing")]
    pacing: Pacing,
    #[command(flatten, next_help_heading = "Placement")]
    placement: Placement,
    #[command(flatten, next_help_heading = "Memory and payload")]
    payload: Payload,
    #[command(flatten, next_help_heading = "Reporting")]
    pub(super) reporting: Reporting,
    /// Whether the program has one of perftest's names.
    #[arg(skip)]
    pub(super) like_perftest: bool,
}

/// The one figure that `--output` prints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Figure {
    Bandwidth,
    MessageRate,
    Latency,
}

#[derive(Debug, Default, clap::Args)]
pub(super) struct Reporting {
    /// Print JSON in place of the table
    #[arg(long)]
    pub json: bool,
    /// Draw the results by size with -a, or else the latency distribution or bandwidth over time
    #[arg(long, value_name = "FILE.svg", value_parser = crate::output::svg_path())]
    pub plot: Option<PathBuf>,
    /// Show bandwidth in 10^9 bits a second, not 2^20 bytes
    #[arg(long = "report_gbits")]
    report_gbits: bool,
    /// Print only this figure of each result
    #[arg(long, value_name = "FIGURE", ignore_case = true, conflicts_with = "json")]
    #[arg(value_parser = words([
        ("bandwidth", Figure::Bandwidth),
        ("message_rate", Figure::MessageRate),
        ("latency", Figure::Latency),
    ]))]
    pub output: Option<Figure>,
    /// Also write the last result to a file, with perftest's keys
    #[arg(long = "out_json")]
    out_json: bool,
    /// That file; implies --out_json [default: perftest_out.json]
    #[arg(long = "out_json_file", value_name = "FILE")]
    out_json_file: Option<PathBuf>,
    /// Do not look for the peak bandwidth
    #[arg(short = 'N', long = "noPeak")]
    no_peak: bool,
    /// Show latency in cycles of the processor's counter
    #[arg(short = 'C', long)]
    report_cycles: bool,
    /// Print every latency sample, sorted
    #[arg(short = 'H', long = "report-histogram", visible_alias = "report-histogrm")]
    pub sorted: bool,
    /// Print every latency sample, in the order taken
    #[arg(short = 'U', long = "report-unsorted")]
    pub unsorted: bool,
    /// With -b, also show each direction
    #[arg(long = "report-both")]
    pub both: bool,
    /// With -O and -D, add columns for each port
    #[arg(long)]
    report_per_port: bool,
    /// Add a column: how busy the whole machine was, system time included
    #[arg(long = "cpu_util")]
    pub cpu_util: bool,
    /// Show the rise of these counters of the port, such as counters/port_xmit_data
    #[arg(short = 'W', long, value_name = "NAME,...")]
    report_counters: Option<String>,
    /// Fail if the average bandwidth, in the unit shown, stays below this
    #[arg(short = 'w', long = "limit_bw", value_name = "LEAST", value_parser = Rate::parse)]
    pub limit_bw: Option<Rate>,
    /// Fail if the message rate stays below this
    #[arg(short = 'y', long = "limit_msgrate", value_name = "MPPS", value_parser = Rate::parse)]
    pub limit_msgrate: Option<Rate>,
    /// Does nothing: it silences a warning of perftest's that does not exist here
    #[arg(short = 'F', long = "CPU-freq")]
    _cpu_freq: bool,
}

impl Reporting {
    pub(super) fn perftest_json_file(&self) -> Option<PathBuf> {
        self.out_json_file.clone().or_else(|| self.out_json.then(|| "perftest_out.json".into()))
    }

    /// Refuses output that `test` cannot give, and limits that it would never check.
    fn check(&self, test: Test, timed: bool) -> Result<()> {
        let unit = if self.report_gbits { RateUnit::Gigabits } else { RateUnit::Mebibytes };
        self.limit_bw.map_or(Ok(()), |limit| limit.check_unit("-w", unit, "--report_gbits"))?;
        self.limit_msgrate.map_or(Ok(()), Rate::check_millions)?;
        let latency = test.kind == Kind::Latency;
        let samples = self.sorted || self.unsorted;
        let limited = self.limit_bw.or(self.limit_msgrate).is_some();
        let other_figure = self.output.is_some_and(|figure| (figure == Figure::Latency) != latency);
        let measure = if latency { "it measures latency" } else { "it measures bandwidth" };
        let wrong = [
            (other_figure, "that --output", measure),
            (latency && limited, "-w or -y", measure),
            (!latency && (samples || self.report_cycles), "-C, -H or -U", measure),
            (samples && timed, "-H or -U with -D", "a run by the clock keeps no single samples"),
        ];
        wrong.into_iter().find(|(given, ..)| *given).map_or(Ok(()), |(_, flag, reason)| {
            let message = format!("{test} does not take {flag}: {reason}");
            Err(Error::invalid_input(message))
        })
    }

    fn apply(&self, options: &mut Options) {
        options.gigabits = self.report_gbits;
        options.per_port = self.report_per_port;
        options.no_peak = self.no_peak;
        options.cycles = self.report_cycles;
        options.keep_samples = self.sorted || self.unsorted;
        let names = self.report_counters.iter().flat_map(|list| list.split(','));
        options.counters = names.map(|name| name.trim().to_owned()).collect();
    }
}

impl Flags {
    /// Clears the reporting that perftest overlooks in this test, and returns a note of each.
    pub(super) fn overlook(&mut self, test: Test) -> Vec<String> {
        let reporting = &mut self.reporting;
        let mut notes = Vec::new();
        if test.kind == Kind::Latency {
            if reporting.limit_bw.take().or(reporting.limit_msgrate.take()).is_some() {
                notes.push(
                    "-w and -y have no effect, as in perftest: this is a latency test".into(),
                );
            }
            if self.work.duration.is_some() && (reporting.sorted || reporting.unsorted) {
                reporting.sorted = false;
                reporting.unsorted = false;
                notes.push("-H and -U have no effect, as in perftest: -D is given".into());
            }
        }
        notes
    }

    pub(super) fn options(&self, test: Test) -> Result<Options> {
        let mut options = Options::default();
        options.like_perftest = self.like_perftest;
        self.connection.apply(&mut options);
        self.work.apply(&mut options);
        self.queues.apply(&mut options);
        self.verbs.apply(&mut options);
        self.pacing.apply(&mut options)?;
        self.placement.apply(&mut options);
        self.payload.apply(&mut options);
        self.reporting.apply(&mut options);
        self.reporting.check(test, options.seconds.is_some())?;
        Ok(options)
    }
}
