//! Turns the tasks' counters into rows with rds-stress's columns. It reads the clock and, with
//! `-c`, `/proc/stat`.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Instant,
};

use pinwise_base::system::CpuTicks;
use serde::Serialize;

use super::task::Tally;

pub(super) const HEADS: &str =
    "tsks    tx/s    rx/s  tx+rx K/s    mbi K/s    mbo K/s tx us/c   rtt us  cpu %\n";

/// All tasks' sums at one moment.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    at: Instant,
    sent: u64,
    received: u64,
    bytes: u64,
    rdma_in: u64,
    rdma_out: u64,
    send_nanos: u64,
    round_trips: u64,
    round_trip_nanos: u64,
    cpu: Option<CpuTicks>,
}

impl Sample {
    pub(super) fn take(tallies: &[Tally], cpu: bool) -> Self {
        let sum = |field: fn(&Tally) -> &AtomicU64| {
            tallies.iter().map(|it| field(it).load(Ordering::Relaxed)).sum()
        };
        Self {
            at: Instant::now(),
            sent: sum(|it| &it.sent),
            received: sum(|it| &it.received),
            bytes: sum(|it| &it.bytes),
            rdma_in: sum(|it| &it.rdma_in),
            rdma_out: sum(|it| &it.rdma_out),
            send_nanos: sum(|it| &it.send_nanos),
            round_trips: sum(|it| &it.round_trips),
            round_trip_nanos: sum(|it| &it.round_trip_nanos),
            cpu: cpu.then(CpuTicks::now).flatten(),
        }
    }

    pub(super) fn since(&self, earlier: &Self, tasks: usize) -> Row {
        let seconds = (self.at - earlier.at).as_secs_f64().max(1e-9);
        let rise = |field: fn(&Self) -> u64| (field(self) - field(earlier)) as f64;
        let sent = rise(|it| it.sent);
        let round_trips = rise(|it| it.round_trips);
        Row {
            tasks,
            seconds,
            tx_per_second: sent / seconds,
            rx_per_second: rise(|it| it.received) / seconds,
            bytes_per_second: rise(|it| it.bytes) / seconds,
            rdma_in_bytes_per_second: rise(|it| it.rdma_in) / seconds,
            rdma_out_bytes_per_second: rise(|it| it.rdma_out) / seconds,
            send_us: rise(|it| it.send_nanos) / 1e3 / sent.max(1.0),
            round_trip_us: rise(|it| it.round_trip_nanos) / 1e3 / round_trips.max(1.0),
            cpu_percent: self
                .cpu
                .zip(earlier.cpu)
                .and_then(|(now, then)| now.busy_percent_since(then)),
        }
    }
}

#[derive(Serialize)]
pub(super) struct Row {
    tasks: usize,
    seconds: f64,
    tx_per_second: f64,
    rx_per_second: f64,
    bytes_per_second: f64,
    rdma_in_bytes_per_second: f64,
    rdma_out_bytes_per_second: f64,
    send_us: f64,
    round_trip_us: f64,
    cpu_percent: Option<f64>,
}

impl Row {
    pub(super) fn line(&self) -> String {
        format!(
            "{:4} {:7.0} {:7.0} {:10.2} {:10.2} {:10.2} {:7.2} {:8.2} {:6.2}",
            self.tasks,
            self.tx_per_second,
            self.rx_per_second,
            self.bytes_per_second / 1024.0,
            self.rdma_in_bytes_per_second / 1024.0,
            self.rdma_out_bytes_per_second / 1024.0,
            self.send_us,
            self.round_trip_us,
            self.cpu_percent.unwrap_or(-1.0),
        )
    }
}
