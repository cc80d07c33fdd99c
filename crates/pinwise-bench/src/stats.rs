//! Turning timestamps into figures, in memory that does not grow with the run.
//!
//! It reads no clock. What records during a run has its memory from the start, and does not
//! allocate.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use crate::{Bucket, Latency};

/// Round trips. The extremes, the mean and the deviation are exact; percentiles are within 0.1%.
#[derive(Debug)]
pub(crate) struct Samples {
    histogram: Histogram<u64>,
    least: u64,
    most: u64,
    sum: u128,
    squares: u128,
    began: Option<Instant>,
    /// Every sample, as far as there is room.
    kept: Vec<u64>,
}

impl Samples {
    /// With room to keep that many samples one by one.
    pub(crate) fn new(kept: Option<u64>) -> Self {
        const HOUR: u64 = 3600 * 1_000_000_000;
        let histogram = Histogram::new_with_bounds(1, HOUR, 3).expect("the bounds are valid");
        // Written once, so that no page fault falls into a sample.
        let mut kept = vec![1; kept.unwrap_or(0) as usize];
        kept.clear();
        Self { histogram, least: u64::MAX, most: 0, sum: 0, squares: 0, began: None, kept }
    }

    pub(crate) fn record(&mut self, began: Instant, trip: Duration) {
        let nanos = trip.as_nanos() as u64;
        self.began.get_or_insert(began);
        if self.kept.len() < self.kept.capacity() {
            self.kept.push(nanos);
        }
        self.histogram.saturating_record(nanos);
        self.least = self.least.min(nanos);
        self.most = self.most.max(nanos);
        self.sum += u128::from(nanos);
        self.squares += u128::from(nanos) * u128::from(nanos);
    }

    /// The figures for one of the `legs` that make a round trip, if there is any sample.
    pub(crate) fn summary(&self, size: u32, legs: u32, start: Instant) -> Option<Latency> {
        let count = self.histogram.len();
        let micros = |nanos: f64| nanos / 1e3 / f64::from(legs);
        let quantile =
            |q| micros(self.histogram.value_at_quantile(q).clamp(self.least, self.most) as f64);
        let mean = self.sum as f64 / count as f64;
        let variance = self.squares as f64 / count as f64 - mean * mean;
        self.began.map(|began| Latency {
            start_seconds: began.saturating_duration_since(start).as_secs_f64(),
            distribution: self.buckets(micros),
            samples_us: self.kept.iter().map(|&nanos| micros(nanos as f64)).collect(),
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

    /// Sixteen buckets to each doubling.
    fn buckets(&self, micros: impl Fn(f64) -> f64) -> Vec<Bucket> {
        let mut buckets: Vec<Bucket> = Vec::new();
        for bin in self.histogram.iter_recorded() {
            let nanos = bin.value_iterated_to().clamp(self.least, self.most).max(1) as f64;
            let up_to_us = micros(((nanos.log2() * 16.0).ceil() / 16.0).exp2());
            match buckets.last_mut() {
                Some(last) if last.up_to_us == up_to_us => last.count += bin.count_at_value(),
                _ => buckets.push(Bucket { up_to_us, count: bin.count_at_value() }),
            }
        }
        buckets
    }
}

/// A count, and when it was reached.
#[derive(Clone, Copy, Debug)]
struct Stamp {
    count: u64,
    at: Instant,
}

/// The times at which a count passed evenly spaced marks, so that the clock is read at most
/// [`MARKS`](Self::MARKS) times however long the run is.
#[derive(Debug)]
pub(crate) struct Timeline {
    stamps: Vec<Stamp>,
    /// The count at which the next stamp is due.
    next: u64,
    step: u64,
}

impl Timeline {
    const MARKS: u64 = 512;

    /// For a count that will reach `total`. With `None` it records nothing.
    pub(crate) fn new(total: Option<u64>) -> Self {
        let stamps = Vec::with_capacity(total.map_or(0, |_| Self::MARKS as usize + 1));
        let step = total.map_or(0, |total| total.div_ceil(Self::MARKS));
        Self { stamps, next: if total.is_some() { 0 } else { u64::MAX }, step }
    }

    #[inline]
    pub(crate) fn pass(&mut self, count: u64, now: impl FnOnce() -> Instant) {
        if count >= self.next {
            self.stamps.push(Stamp { count, at: now() });
            self.next = count + self.step;
        }
    }
}

/// The best rate, in messages a second, over any window from a post to a later completion, given each
/// thread's posts and completions. Its cost does not grow with the run.
///
/// Posts are stamped before posting and completions after completing, so at least the difference of
/// the two counts both began and ended within the window.
pub(crate) fn peak_rate(threads: &[(&Timeline, &Timeline)]) -> f64 {
    let times = |pick: for<'a> fn(&(&'a Timeline, &'a Timeline)) -> &'a Timeline| {
        let each = threads
            .iter()
            .flat_map(move |thread| pick(thread).stamps.iter().step_by(threads.len()));
        each.map(|stamp| stamp.at)
    };
    // A thread's count only rises, so a later stamp never understates what it had begun.
    let begun = |at| {
        let counts = threads.iter().map(|(posted, done)| {
            let later = posted.stamps.get(posted.stamps.partition_point(|stamp| stamp.at < at));
            later.or(done.stamps.last()).map_or(0, |stamp| stamp.count)
        });
        (counts.sum::<u64>(), at)
    };
    let ended = |at| {
        let counts = threads.iter().map(|(posted, done)| {
            let earlier = done.stamps[..done.stamps.partition_point(|stamp| stamp.at <= at)].last();
            earlier.or(posted.stamps.first()).map_or(0, |stamp| stamp.count)
        });
        (counts.sum::<u64>(), at)
    };
    let starts: Vec<_> = times(|thread| thread.0).map(begun).collect();
    let rates = times(|thread| thread.1).map(ended).flat_map(|(finished, end)| {
        let earlier = starts.iter().filter(move |&&(n, at)| n < finished && at < end);
        earlier.map(move |&(before, at)| (finished - before) as f64 / (end - at).as_secs_f64())
    });
    rates.fold(0.0, f64::max)
}

/// A count over a time of unknown length. When it is full, every other point goes.
#[derive(Debug)]
pub(crate) struct CountHistory {
    points: Vec<Stamp>,
    step: Duration,
}

impl CountHistory {
    const POINTS: usize = 1024;

    pub(crate) fn new() -> Self {
        Self { points: Vec::with_capacity(Self::POINTS), step: Duration::from_micros(10) }
    }

    #[inline]
    pub(crate) fn pass(&mut self, now: Instant, count: u64) {
        if self.points.last().is_none_or(|last| now >= last.at + self.step) {
            self.pin(now, count);
        }
    }

    /// Adds a point however close the last one is, in place of any that are later.
    pub(crate) fn pin(&mut self, at: Instant, count: u64) {
        if self.points.len() == Self::POINTS {
            let mut keep = [true, false].into_iter().cycle();
            self.points.retain(|_| keep.next() == Some(true));
            self.step = (at.saturating_duration_since(self.points[0].at) / Self::POINTS as u32) * 2;
        }
        self.points.truncate(self.points.partition_point(|point| point.at < at));
        self.points.push(Stamp { count, at });
    }

    /// The count at any time, interpolated between the two nearest points.
    fn count_at(&self, at: Instant) -> f64 {
        let next = self.points.partition_point(|point| point.at <= at);
        match (self.points[..next].last(), self.points.get(next)) {
            (Some(a), Some(b)) => {
                let part = (at - a.at).div_duration_f64(b.at - a.at);
                a.count as f64 + b.count.saturating_sub(a.count) as f64 * part
            }
            (a, b) => a.or(b).map_or(0.0, |point| point.count as f64),
        }
    }
}

/// The rate of all the counts together in up to 100 equal stretches, with the end of each.
pub(crate) fn rates_over_time(all: &[&CountHistory]) -> Vec<(Instant, f64)> {
    let times = || all.iter().flat_map(|history| &history.points).map(|point| point.at);
    let Some((from, to)) = times().min().zip(times().max()) else { return Vec::new() };
    let points = all.iter().map(|history| history.points.len()).max().unwrap_or(0);
    let stretches = (points / 4).clamp(1, 100) as u32;
    let step = (to - from) / stretches;
    let count = |at| all.iter().map(|history| history.count_at(at)).sum::<f64>();
    let ends = (1..=stretches).map(|n| from + step * n).filter(|_| !step.is_zero());
    ends.map(|end| (end, (count(end) - count(end - step)) / step.as_secs_f64())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn latency_figures_match_known_samples() {
        let mut samples = Samples::new(Some(1000));
        let start = Instant::now();
        assert!(samples.summary(2, 2, start).is_none());
        for n in (1..=1000).rev() {
            samples.record(start, Duration::from_nanos(2 * n));
        }
        let l = samples.summary(2, 2, start).unwrap();
        assert_eq!((l.iterations, l.min_us, l.max_us, l.mean_us), (1000, 0.001, 1.0, 0.5005));
        assert_eq!((l.median_us, l.p99_us, l.p99_9_us), (0.5, 0.99, 0.999));
        // Of 1..=n it is the root of (n² - 1) / 12.
        assert!((l.stdev_us - 0.288_674_99).abs() < 1e-8);
        assert_eq!((l.samples_us.len(), l.samples_us[0], l.samples_us[999]), (1000, 1.0, 0.001));
        let up_to =
            |us| l.distribution.iter().filter(|b| b.up_to_us <= us).map(|b| b.count).sum::<u64>();
        assert_eq!((up_to(0.2561), up_to(1.1)), (256, 1000));
    }

    #[test]
    fn the_maximum_is_the_worst_sample() {
        let mut samples = Samples::new(Some(1000));
        let start = Instant::now();
        for _ in 0..5000 {
            samples.record(start, Duration::from_micros(3));
        }
        samples.record(start, Duration::from_secs(7200));
        let l = samples.summary(2, 1, start).unwrap();
        assert_eq!(l.max_us, 7200e6);
        assert!((l.p99_9_us - 3.0).abs() <= 0.003);
    }

    #[test]
    fn the_peak_is_the_fastest_window() {
        let start = Instant::now();
        let mut posted = Timeline::new(Some(30));
        let mut done = Timeline::new(Some(30));
        for (count, from, to) in [(0, 0, 4), (10, 4, 6), (20, 6, 11)] {
            posted.pass(count, || start + Duration::from_secs(from));
            done.pass(count + 10, || start + Duration::from_secs(to));
        }
        assert_eq!(peak_rate(&[(&posted, &done)]), 5.0);
        assert!((5.4..=10.0).contains(&peak_rate(&[(&posted, &done); 2])));
    }

    #[test]
    fn a_timeline_never_outgrows_its_marks() {
        let mut timeline = Timeline::new(Some(1_000_001));
        let room = timeline.stamps.capacity();
        for count in 0..=1_000_001 {
            timeline.pass(count, Instant::now);
        }
        assert!((500..=room).contains(&timeline.stamps.len()));
        assert_eq!(timeline.stamps.capacity(), room);
    }

    #[test]
    fn rates_over_time_show_a_stall_in_fixed_memory() {
        let start = Instant::now();
        let mut history = CountHistory::new();
        let count = |ms: u64| ms.min(40_000) + ms.saturating_sub(60_000);
        for ms in 0..100_000 {
            history.pass(start + Duration::from_millis(ms), count(ms));
        }
        history.pin(start + Duration::from_secs(100), count(100_000));
        assert_eq!(history.points.capacity(), CountHistory::POINTS);
        let rates = rates_over_time(&[&history, &history]);
        assert_eq!((rates.len(), rates[99].0 - start), (100, Duration::from_secs(100)));
        assert_eq!([10, 50, 90].map(|n| rates[n].1.round()), [2000.0, 0.0, 2000.0]);
    }
}
