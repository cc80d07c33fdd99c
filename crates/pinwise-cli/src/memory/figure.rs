//! One result, beside its target.

use std::fmt;

use pinwise::ByteSize;
use serde::Serialize;

use super::Row;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Verdict {
    Met,
    Missed,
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

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Target {
    AtMost(f64),
    AtLeast(f64),
}

#[derive(Debug, Serialize)]
struct Reading {
    value: f64,
    unit: Unit,
    target: Target,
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
    pub(super) fn new(name: &str, value: f64, unit: Unit, target: Target, detail: String) -> Self {
        let met = match target {
            Target::AtMost(most) => value <= most,
            Target::AtLeast(least) => value >= least,
        };
        let verdict = if met { Verdict::Met } else { Verdict::Missed };
        Self {
            reading: Some(Reading { value, unit, target }),
            ..Self::absent(name, verdict, detail)
        }
    }

    pub(super) fn absent(name: &str, verdict: Verdict, detail: String) -> Self {
        Self { row: None, device: String::new(), name: name.into(), reading: None, verdict, detail }
    }

    pub(super) fn of(self, row: Row, device: &str) -> Self {
        Self { row: Some(row), device: device.into(), ..self }
    }

    pub(super) fn titles() -> String {
        line(["row", "device", "what", "figure", "target", "verdict"])
    }
}

fn line([row, device, name, value, target, verdict]: [&str; 6]) -> String {
    format!("{row:<7} {device:<8} {name:<46} {value:>10}  {target:<12} {verdict}\n")
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (value, target) = match self.reading {
            Some(Reading { value, unit, target: Target::AtMost(most) }) => {
                (unit.show(value), format!("<= {}", unit.show(most)))
            }
            Some(Reading { value, unit, target: Target::AtLeast(least) }) => {
                (unit.show(value), format!(">= {}", unit.show(least)))
            }
            None => Default::default(),
        };
        let row = self.row.map(|row| format!("{row:?}").to_lowercase()).unwrap_or_default();
        let verdict = format!("{:?}", self.verdict).to_lowercase();
        f.write_str(&line([&row, &self.device, &self.name, &value, &target, &verdict]))?;
        self.detail.lines().try_for_each(|detail| writeln!(f, "{:19}{detail}", ""))
    }
}

pub(super) fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
