//! Sums what the threads counted into one row. It runs on the caller's thread, after the measuring.

use std::time::Instant;

use pinwise::ServiceType;

use crate::{
    Bandwidth, Bench, Interval, Latency, PortShare,
    stats::{CountHistory, Timeline, peak_rate, rates_over_time},
};

/// What one thread measured.
pub(super) enum ThreadResult {
    Bandwidth(Box<Tally>),
    /// `None` if the run was stopped before any round trip.
    Latency(Option<Box<Latency>>),
}

/// A count of messages, and when it held.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    pub count: u64,
    /// Those of them on the second port, which are counted only for `--report-per-port`.
    pub on_second_port: u64,
    pub at: Instant,
}

/// The two ends of a measured window.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub from: Mark,
    pub to: Mark,
}

/// One thread's share of a row.
pub(super) struct Tally {
    pub sent: Option<Span>,
    pub received: Option<Span>,
    pub posts: Timeline,
    pub arrivals: Timeline,
    pub history: CountHistory,
    pub largest_poll: u32,
    pub cut_short: bool,
    /// Messages of a counted run that came before its clock could start.
    pub uncounted: u64,
}

/// The window from the earliest start to the latest end.
fn window(
    per_port: bool,
    size: u32,
    start: Instant,
    spans: impl Iterator<Item = Span> + Clone,
) -> Option<Bandwidth> {
    let from = spans.clone().map(|span| span.from.at).min()?;
    let to = spans.clone().map(|span| span.to.at).max()?;
    let count = spans.clone().map(|span| span.to.count - span.from.count).sum();
    let mut row = Bandwidth::new(size, count, to.saturating_duration_since(from));
    row.start_seconds = from.saturating_duration_since(start).as_secs_f64();
    if per_port {
        let second: u64 = spans.map(|span| span.to.on_second_port - span.from.on_second_port).sum();
        let each = row.messages_per_second / count.max(1) as f64;
        row.ports = Some([count - second, second].map(|n| PortShare::new(size, each * n as f64)));
    }
    Some(row)
}

/// The row of a run that began at `start`. With `proven`, a completion shows that a message arrived.
pub(super) fn row(
    bench: &Bench,
    size: u32,
    start: Instant,
    proven: bool,
    all: &[Tally],
) -> Bandwidth {
    let settings = &bench.settings;
    let bytes = f64::from(size);
    let cut_short = all.iter().any(|tally| tally.cut_short);
    let mut sent =
        window(settings.per_port, size, start, all.iter().filter_map(|tally| tally.sent));
    let mut received =
        window(settings.per_port, size, start, all.iter().filter_map(|tally| tally.received));
    let mut lost = None;
    if let Some(each) = settings.quota() {
        // A peak from early completions would be the speed of filling a socket's buffer.
        if let Some(row) = sent.as_mut().filter(|_| settings.peak && proven) {
            let timelines: Vec<_> =
                all.iter().map(|tally| (&tally.posts, &tally.arrivals)).collect();
            let rate = peak_rate(&timelines).max(row.messages_per_second);
            row.peak_bytes_per_second = Some(rate * bytes);
        }
        if let Some(row) = &mut received {
            row.iterations += all.iter().map(|tally| tally.uncounted).sum::<u64>();
            let arrived =
                all.iter().filter_map(|tally| tally.received).map(|span| span.to.count).sum();
            lost = (settings.service != ServiceType::Reliable && !cut_short)
                .then(|| (each * u64::from(settings.queue_pairs)).saturating_sub(arrived));
        }
    }
    let row = match (sent, received) {
        // No report is exchanged after a run by the clock, where both directions are seen here.
        (Some(local), Some(remote)) if settings.quota().is_none() => {
            let iterations = local.iterations + remote.iterations;
            Bandwidth { iterations, ..local.with_remote(remote) }
        }
        (sent, received) => sent.or(received).unwrap_or_default(),
    };
    let history: Vec<_> = all.iter().map(|tally| &tally.history).collect();
    let over_time = rates_over_time(&history).into_iter().map(|(end, rate)| Interval {
        seconds: end.saturating_duration_since(start).as_secs_f64(),
        bytes_per_second: rate * bytes,
    });
    let largest_poll = all.iter().map(|tally| tally.largest_poll).max().unwrap_or(0);
    Bandwidth { cut_short, lost, largest_poll, over_time: over_time.collect(), ..row }
}
