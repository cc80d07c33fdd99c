//! The latencies that the transports' commands report, kept in a histogram so that memory does not
//! grow with the run.

use std::{fmt, time::Duration};

use hdrhistogram::Histogram;
use serde::Serialize;
use serde_json::{Value, json};

/// From a request's start to its answer. The keys are those of `pinwise bench`.
#[derive(Debug, Serialize)]
pub(crate) struct Latency {
    min_us: f64,
    median_us: f64,
    p99_us: f64,
    max_us: f64,
}

/// Nanoseconds, to three figures.
pub(crate) struct Times(pub Histogram<u64>);

impl Times {
    pub(crate) fn new() -> Self {
        Self(Histogram::new(3).expect("three figures are allowed"))
    }

    pub(crate) fn record(&mut self, time: Duration) {
        self.0 += time.as_nanos() as u64;
    }

    pub(crate) fn latency(&self) -> Latency {
        let at = |quantile| self.0.value_at_quantile(quantile) as f64 / 1e3;
        Latency { min_us: at(0.0), median_us: at(0.5), p99_us: at(0.99), max_us: at(1.0) }
    }
}

impl Latency {
    pub(crate) fn add_to(&self, fields: &mut Value) {
        for (key, value) in json!(self).as_object().into_iter().flatten() {
            fields[key] = value.clone();
        }
    }
}

impl fmt::Display for Latency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { min_us: min, median_us: median, p99_us: p99, max_us: max } = self;
        write!(f, "latency in µs: min {min:.1}, median {median:.1}, 99% {p99:.1}, max {max:.1}")
    }
}
