//! Turning timestamps into figures, in memory that does not grow with the run.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use crate::Latency;

/// Round trips. The extremes, the mean and the deviation are exact; percentiles are within 0.1%.
#[derive(Debug)]
pub(crate) struct Samples {
    histogram: Histogram<u64>,
    least: u64,
    most: u64,
    sum: u128,
    squares: u128,
}

impl Samples {
    pub(crate) fn new() -> Self {
        const HOUR: u64 = 3600 * 1_000_000_000;
        let histogram = Histogram::new_with_bounds(1, HOUR, 3).expect("the bounds are valid");
        Self { histogram, least: u64::MAX, most: 0, sum: 0, squares: 0 }
    }

    pub(crate) fn record(&mut self, trip: Duration) {
        let nanos = trip.as_nanos() as u64;
        self.histogram.saturating_record(nanos);
        self.least = self.least.min(nanos);
        self.most = self.most.max(nanos);
        self.sum += u128::from(nanos);
        self.squares += u128::from(nanos) * u128::from(nanos);
    }

    /// The figures for one of the `legs` that make a round trip, if there is any sample.
    pub(crate) fn summary(&self, size: u32, legs: u32) -> Option<Latency> {
        let count = self.histogram.len();
        let micros = |nanos: f64| nanos / 1e3 / f64::from(legs);
        let quantile =
            |q| micros(self.histogram.value_at_quantile(q).clamp(self.least, self.most) as f64);
        let mean = self.sum as f64 / count as f64;
        let variance = self.squares as f64 / count as f64 - mean * mean;
        (count > 0).then(|| Latency {
            size,
            iterations: count,
            samples: count,
            seconds: self.sum as f64 / 1e9,
            min_us: micros(self.least as f64),
            max_us: micros(self.most as f64),
            median_us: quantile(0.5),
            mean_us: micros(mean),
            stdev_us: micros(variance.max(0.0).sqrt()),
            p99_us: quantile(0.99),
            p99_9_us: quantile(0.999),
            ..Latency::default()
        })
    }
}

/// The times at which a count passed evenly spaced marks, so that the clock is read at most
/// [`MARKS`](Self::MARKS) times however long the run is.
#[derive(Debug)]
pub(crate) struct Timeline {
    stamps: Vec<(u64, Instant)>,
    next: u64,
    step: u64,
}

impl Timeline {
    const MARKS: u64 = 512;

    /// For a count that will reach `total`. With `None` it records nothing.
    pub(crate) fn new(total: Option<u64>) -> Self {
        let stamps = Vec::with_capacity(Self::MARKS as usize + 1);
        let step = total.map_or(0, |total| total.div_ceil(Self::MARKS));
        Self { stamps, next: if total.is_some() { 0 } else { u64::MAX }, step }
    }

    #[inline]
    pub(crate) fn pass(&mut self, count: u64, now: impl FnOnce() -> Instant) {
        if count >= self.next {
            self.stamps.push((count, now()));
            self.next = count + self.step;
        }
    }
}

/// The best rate, in messages a second, over any window from a post to a later completion.
///
/// `posted` is stamped before posting and `done` after completing, so at least the difference of
/// the two counts both began and ended within the window.
pub(crate) fn peak_rate(posted: &Timeline, done: &Timeline) -> f64 {
    let rates = done.stamps.iter().flat_map(|&(finished, end)| {
        let earlier = posted.stamps.iter().take_while(move |&&(n, at)| n < finished && at < end);
        earlier.map(move |&(before, at)| (finished - before) as f64 / (end - at).as_secs_f64())
    });
    rates.fold(0.0, f64::max)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn latency_figures_match_known_samples() {
        let mut samples = Samples::new();
        assert!(samples.summary(2, 2).is_none());
        (1..=1000).rev().for_each(|n| samples.record(Duration::from_nanos(2 * n)));
        let l = samples.summary(2, 2).unwrap();
        assert_eq!((l.iterations, l.min_us, l.max_us, l.mean_us), (1000, 0.001, 1.0, 0.5005));
        assert_eq!((l.median_us, l.p99_us, l.p99_9_us), (0.5, 0.99, 0.999));
        // Of 1..=n it is the root of (n² - 1) / 12.
        assert!((l.stdev_us - 0.288_674_99).abs() < 1e-8);
    }

    #[test]
    fn the_maximum_is_the_worst_sample() {
        let mut samples = Samples::new();
        (0..5000).for_each(|_| samples.record(Duration::from_micros(3)));
        samples.record(Duration::from_secs(7200));
        let l = samples.summary(2, 1).unwrap();
        assert_eq!(l.max_us, 7200e6);
        assert!((l.p99_9_us - 3.0).abs() <= 0.003);
    }

    #[test]
    fn the_peak_is_the_fastest_window() {
        let start = Instant::now();
        let (mut posted, mut done) = (Timeline::new(Some(30)), Timeline::new(Some(30)));
        for (count, from, to) in [(0, 0, 4), (10, 4, 6), (20, 6, 11)] {
            posted.pass(count, || start + Duration::from_secs(from));
            done.pass(count + 10, || start + Duration::from_secs(to));
        }
        assert_eq!(peak_rate(&posted, &done), 5.0);
    }

    #[test]
    fn a_timeline_never_outgrows_its_marks() {
        let mut timeline = Timeline::new(Some(1_000_001));
        let room = timeline.stamps.capacity();
        (0..=1_000_001).for_each(|count| timeline.pass(count, Instant::now));
        assert!((500..=room).contains(&timeline.stamps.len()));
        assert_eq!(timeline.stamps.capacity(), room);
    }
}
