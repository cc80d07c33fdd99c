//! The rows, and one figure of a row as a line of the table or as JSON. It does no I/O.

use std::fmt;

use clap::ValueEnum;
use pinwise::ByteSize;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub(super) enum Row {
    /// Taking and returning a buffer, against malloc and against registering
    Take,
    /// Slot bytes over requested bytes
    Slots,
    /// Mappings and registrations after warm-up, counted by strace
    Steady,
    /// Registered bytes after a burst has aged
    Burst,
    /// Resident memory of an idle connection
    Idle,
    /// One busy connection beside 10,000 idle ones
    Crowd,
}

/// Whether a figure could be taken. It says nothing of the value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Verdict {
    Measured,
    /// A limit or a missing feature is in the way.
    Skipped,
    Failed,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Unit {
    Ratio,
    Count,
    Bytes,
}

impl Unit {
    fn show(self, value: f64) -> String {
        match self {
            Self::Ratio if value < 100.0 => format!("{value:.2}x"),
            Self::Ratio => format!("{value:.0}x"),
            Self::Count => format!("{value:.0}"),
            Self::Bytes if value < 0.0 => format!("-{}", ByteSize(-value as u64)),
            Self::Bytes => ByteSize(value as u64).to_string(),
        }
    }
}

#[derive(Debug, Serialize)]
struct Reading {
    value: f64,
    unit: Unit,
}

#[derive(Debug, Serialize)]
pub(super) struct Figure {
    row: Option<Row>,
    device: String,
    name: String,
    #[serde(flatten)]
    reading: Option<Reading>,
    pub(super) verdict: Verdict,
    /// The numbers behind the reading, or why there is none.
    detail: String,
}

impl Figure {
    pub(super) fn new(name: &str, value: f64, unit: Unit, detail: String) -> Self {
        Self {
            reading: Some(Reading { value, unit }),
            ..Self::absent(name, Verdict::Measured, detail)
        }
    }

    pub(super) fn absent(name: &str, verdict: Verdict, detail: String) -> Self {
        Self { row: None, device: String::new(), name: name.into(), reading: None, verdict, detail }
    }

    pub(super) fn of(self, row: Row, device: &str) -> Self {
        Self { row: Some(row), device: device.into(), ..self }
    }

    pub(super) fn titles() -> String {
        line("row", "device", "what", "figure")
    }
}

fn line(row: &str, device: &str, name: &str, value: &str) -> String {
    format!("{row:<7} {device:<8} {name:<46} {value:>10}\n")
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = match self.reading {
            Some(Reading { value, unit }) => unit.show(value),
            None => format!("{:?}", self.verdict).to_lowercase(),
        };
        let row = self.row.map(|row| format!("{row:?}").to_lowercase()).unwrap_or_default();
        f.write_str(&line(&row, &self.device, &self.name, &value))?;
        self.detail.lines().try_for_each(|detail| writeln!(f, "{:19}{detail}", ""))
    }
}

pub(super) fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
