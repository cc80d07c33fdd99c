//! `--plot`: which chart a run's results make.
//!
//! It keeps a bounded summary of the rows, and returns SVG text. The caller writes the file.

mod axis;
mod chart;

use axis::Axis;
use chart::{BLUE, Chart, GREEN, GREY, Mark, ORANGE, RED, SKY, Series};
use pinwise::{ByteSize, Error, ErrorKind, Result};
use pinwise_bench::{Bandwidth, Latency, Length, Row, Setup};

use super::rows::Unit;

/// An endless run's points are merged in pairs whenever there are more than this.
const MOST_POINTS: usize = 1000;
/// A histogram bucket's lower edge as a part of its upper one, rounded down so that bars touch.
const BUCKET: f64 = 0.955;

/// What is kept of a run, to draw it at the end.
#[derive(Default)]
pub(super) struct Plot {
    /// The latest row of each size.
    bandwidths: Vec<Bandwidth>,
    latencies: Vec<Latency>,
    /// For stretches that follow one another, when each ended and its bytes a second.
    stretches: Vec<(f64, f64)>,
}

fn bandwidth_title(setup: &Setup) -> &'static str {
    if setup.settings.gigabits { "Bandwidth (Gbit/s)" } else { "Bandwidth (MiB/s)" }
}

fn latency_title(setup: &Setup) -> String {
    let unit = if setup.cycles_per_second.is_some() { "cycles" } else { "µs" };
    let trip = if setup.settings.test.is_ping_pong() { "Half round trip" } else { "Round trip" };
    format!("{trip} ({unit})")
}

fn subtitle(setup: &Setup) -> String {
    let s = &setup.settings;
    let host = setup.peer_host.clone().unwrap_or_else(|| setup.peer.ip().to_string());
    let peer = setup.peer_device.as_ref().unwrap_or(&setup.peer_program);
    let service = s.service_name();
    let pairs = s.queue_pairs;
    let depth = s.tx_depth;
    let both = if s.bidirectional { " -b" } else { "" };
    let ends = format!("{} on {}, with {peer} on {host}", setup.device, setup.host);
    format!("{ends}; -c {service} -q {pairs} -t {depth}{both}")
}

/// Halves the number of stretches, keeping the bytes.
fn merge(stretches: &[(f64, f64)]) -> Vec<(f64, f64)> {
    let mut now = 0.0;
    let merged = stretches.chunks(2).map(|pair| {
        let start = now;
        let mut bytes = 0.0;
        for &(end, rate) in pair {
            bytes += (end - now) * rate;
            now = end;
        }
        (now, if now > start { bytes / (now - start) } else { 0.0 })
    });
    merged.collect()
}

impl Plot {
    pub(super) fn add(&mut self, row: &Row) {
        match row {
            Row::Bandwidth(row) => {
                if self.bandwidths.pop_if(|last| last.size == row.size).is_none() {
                    self.stretches.clear();
                }
                self.stretches
                    .extend(row.over_time.iter().map(|i| (i.seconds, i.bytes_per_second)));
                if self.stretches.len() > MOST_POINTS {
                    self.stretches = merge(&self.stretches);
                }
                self.bandwidths.push(row.clone());
            }
            Row::Latency(row) if row.samples > 0 => {
                let mut row = row.clone();
                row.samples_us = Vec::new();
                self.latencies.push(row);
            }
            Row::Latency(_) => {}
        }
    }

    fn bandwidth_by_size(&self, setup: &Setup, factor: f64) -> Chart {
        let series = |name: &str, colour, value: fn(&Bandwidth) -> Option<f64>| {
            let point = |row: &Bandwidth| Some((row.size.into(), value(row)? * factor));
            Series::new(name, colour, Mark::Dots, self.bandwidths.iter().filter_map(point))
        };
        let series = vec![
            series("peak", ORANGE, |row| row.peak_bytes_per_second),
            series("average", BLUE, |row| Some(row.bytes_per_second)),
        ];
        Chart {
            title: "bandwidth by message size".into(),
            x: Axis::sizes("Message size", Series::xs(&series)),
            y: Axis::linear(bandwidth_title(setup), Series::ys(&series)).with_headroom(),
            series,
        }
    }

    fn latency_by_size(&self, setup: &Setup, factor: f64) -> Chart {
        let series = |name: &str, colour, value: fn(&Latency) -> f64| {
            let points = self.latencies.iter().map(|row| (row.size.into(), value(row) * factor));
            Series::new(name, colour, Mark::Dots, points)
        };
        let series = vec![
            series("worst", RED, |row| row.max_us),
            series("99th percentile", ORANGE, |row| row.p99_us),
            series("best", GREY, |row| row.min_us),
            series("median", BLUE, |row| row.median_us),
        ];
        Chart {
            title: "latency by message size".into(),
            x: Axis::sizes("Message size", Series::xs(&series)),
            y: Axis::logarithmic(&latency_title(setup), Series::ys(&series)),
            series,
        }
    }

    fn distribution(setup: &Setup, row: &Latency, factor: f64) -> Chart {
        let buckets = row.distribution.iter().map(|b| (b.up_to_us * factor, b.count as f64));
        let name = format!("{} samples", row.samples);
        let mut series = vec![Series::new(&name, SKY, Mark::Bars(BUCKET), buckets)];
        let y = Axis::logarithmic("Samples", Series::ys(&series).chain([1.0, 10.0])).counting();
        for (name, colour, value) in [
            ("median", GREEN, row.median_us),
            ("99%", ORANGE, row.p99_us),
            ("99.9%", GREY, row.p99_9_us),
            ("worst", RED, row.max_us),
        ] {
            let x = value * factor;
            let ends = [y.range.start, y.range.end];
            series.push(Series::new(
                &format!("{name} {x:.2}"),
                colour,
                Mark::Dashes,
                ends.map(|y| (x, y)),
            ));
        }
        Chart {
            title: format!("latency distribution at {}", ByteSize(row.size.into())),
            x: Axis::logarithmic(&latency_title(setup), Series::xs(&series)),
            y,
            series,
        }
    }

    fn over_time(&self, setup: &Setup, row: &Bandwidth, factor: f64) -> Chart {
        let mut start = 0.0;
        let steps = self.stretches.iter().flat_map(|&(end, rate)| {
            [(std::mem::replace(&mut start, end), rate * factor), (end, rate * factor)]
        });
        // The stretches count only what this end sends.
        let (name, own) = match &row.directions {
            Some(both) => ("from this end", &both.local),
            None => ("bandwidth", row),
        };
        let mut series = vec![Series::new(name, BLUE, Mark::Line, steps)];
        if !matches!(setup.settings.length, Length::Endless { .. }) {
            let average = own.bytes_per_second * factor;
            let window = [own.start_seconds, own.start_seconds + own.seconds];
            let name = format!("average of the measured window, {average:.2}");
            series.push(Series::new(&name, ORANGE, Mark::Dashes, window.map(|x| (x, average))));
        }
        Chart {
            title: format!("bandwidth over time at {}", ByteSize(row.size.into())),
            x: Axis::linear("Time (s)", Series::xs(&series)),
            y: Axis::linear(bandwidth_title(setup), Series::ys(&series)).with_headroom(),
            series,
        }
    }

    /// The picture, if this end measured anything.
    pub(super) fn svg(&self, setup: &Setup) -> Result<Option<String>> {
        let factor = Unit::of(setup).factor;
        let mut chart = match (&self.bandwidths[..], &self.latencies[..]) {
            ([_, _, ..], _) => self.bandwidth_by_size(setup, factor),
            (_, [_, _, ..]) => self.latency_by_size(setup, factor),
            ([row], _) if !self.stretches.is_empty() => self.over_time(setup, row, factor),
            (_, [row]) => Self::distribution(setup, row, factor),
            _ => return Ok(None),
        };
        chart.title = format!("{}: {}", setup.settings.test, chart.title);
        let failed =
            |cause| Error::new(ErrorKind::System, format!("cannot draw the plot: {cause}"));
        chart.svg(&subtitle(setup)).map(Some).map_err(failed)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn merged_stretches_are_weighted_by_their_lengths() {
        let merged = super::merge(&[(1.0, 10.0), (4.0, 2.0), (6.0, 7.0)]);
        assert_eq!(merged, [(4.0, 4.0), (6.0, 7.0)]);
    }
}
