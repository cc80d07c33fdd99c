//! What a run costs: processor time, memory, and the port's counters.
//!
//! A reading takes several system calls, so it is made between runs and never by a measuring
//! thread.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use pinwise::{Device, Error, ErrorKind, Result};
use pinwise_base::system::{CpuTicks, ProcessStatus};
use serde::Serialize;

use crate::Settings;

/// What one size, or one period of an endless run, cost this end.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Usage {
    /// Processor time.
    pub cpu: Cpu,
    /// Memory.
    pub memory: Memory,
    /// The counters that `-W` names.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub counters: Vec<Counter>,
}

/// Processor time over a whole run, margins included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Cpu {
    /// The time that passed.
    pub elapsed_seconds: f64,
    /// This process's time outside the kernel.
    pub user_seconds: f64,
    /// Its time in the kernel.
    pub system_seconds: f64,
    /// Both, where 100 is one core.
    pub process_percent: f64,
    /// How busy the whole machine was, with system and interrupt time, where 100 is every core. A
    /// run shorter than the kernel's tick has none.
    pub machine_percent: Option<f64>,
}

/// The memory that the process holds for RDMA.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Memory {
    /// In buffers.
    pub in_use_bytes: usize,
    /// Known to the device.
    pub registered_bytes: usize,
    /// What the kernel reports as `VmPin`.
    pub pinned_bytes: usize,
    /// Mapped from the pools of huge pages.
    pub huge_page_bytes: usize,
    /// The queues when full, by the library's estimate.
    pub queue_bytes: usize,
}

/// One of the port's counters.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Counter {
    /// As it was given.
    pub name: String,
    /// How far it rose.
    pub increase: u64,
}

/// The running totals of processor time at one moment.
struct Reading {
    at: Instant,
    user: f64,
    system: f64,
    ticks: Option<CpuTicks>,
}

fn counter(device: &Device, port: u8, name: &str) -> Result<u64> {
    let path = format!("/sys/class/infiniband/{}/ports/{port}/{name}", device.name());
    let text = fs::read_to_string(&path)
        .map_err(|cause| Error::os(format_args!("cannot read {path:?} for -W"), cause))?;
    let wrong = |_| Error::invalid_input(format!("{path:?}, named by -W, is no counter"));
    text.trim().parse().map_err(wrong)
}

/// Reads the counters that `-W` names.
fn counters(device: &Device, settings: &Settings) -> Result<Vec<u64>> {
    settings.counters.iter().map(|name| counter(device, settings.device_port, name)).collect()
}

/// The kernel answers for a driver's counters from a cache, for `lifespan` milliseconds after anyone has
/// read one. Without this wait the end of a run is missed, and all of a short one.
fn outwait_counter_cache(device: &Device, settings: &Settings) {
    /// The kernel counts the lifespan in ticks, of which this is the longest.
    const TICK: Duration = Duration::from_millis(10);
    if settings.counters.iter().any(|name| name.starts_with("hw_counters/"))
        && let Ok(lifespan) = counter(device, settings.device_port, "hw_counters/lifespan")
    {
        thread::sleep(Duration::from_millis(lifespan) + TICK);
    }
}

impl Reading {
    fn take() -> Result<Self> {
        let times = getrusage(UsageWho::RUSAGE_SELF).map_err(|errno| {
            Error::os("cannot read the processor time", std::io::Error::from(errno))
        })?;
        Ok(Self {
            at: Instant::now(),
            user: times.user_time().num_microseconds() as f64 / 1e6,
            system: times.system_time().num_microseconds() as f64 / 1e6,
            ticks: CpuTicks::now(),
        })
    }

    fn cpu_since(&self, before: &Self) -> Cpu {
        let elapsed_seconds = (self.at - before.at).as_secs_f64();
        let user_seconds = self.user - before.user;
        let system_seconds = self.system - before.system;
        let ticks = self.ticks.zip(before.ticks);
        Cpu {
            elapsed_seconds,
            user_seconds,
            system_seconds,
            process_percent: 100.0 * (user_seconds + system_seconds) / elapsed_seconds.max(1e-9),
            machine_percent: ticks.and_then(|(now, then)| now.busy_percent_since(then)),
        }
    }
}

/// Measures what successive stretches of a run cost.
pub(crate) struct Meter<'a> {
    device: &'a Device,
    settings: &'a Settings,
    last: Reading,
    last_counters: Vec<u64>,
}

impl<'a> Meter<'a> {
    pub(crate) fn start(device: &'a Device, settings: &'a Settings) -> Result<Self> {
        let last_counters = counters(device, settings)?;
        Ok(Self { device, settings, last: Reading::take()?, last_counters })
    }

    /// The cost since the start, or since the last lap.
    pub(crate) fn lap(&mut self) -> Result<Usage> {
        let before = std::mem::replace(&mut self.last, Reading::take()?);
        // After the times, so that the wait is no part of them.
        outwait_counter_cache(self.device, self.settings);
        let counted = counters(self.device, self.settings)?;
        let counted_before = std::mem::replace(&mut self.last_counters, counted);
        let held = self.device.domain().owner().budget().ledger().total;
        let rises = self
            .last_counters
            .iter()
            .zip(&counted_before)
            .map(|(now, then)| now.saturating_sub(*then));
        let names = self.settings.counters.iter().cloned();
        Ok(Usage {
            cpu: self.last.cpu_since(&before),
            memory: Memory {
                in_use_bytes: held.in_use + held.other,
                registered_bytes: held.registered,
                pinned_bytes: ProcessStatus::own().map_or(held.pinned, |own| own.pinned() as usize),
                huge_page_bytes: held.huge_pages,
                queue_bytes: held.queues,
            },
            counters: names.zip(rises).map(|(name, increase)| Counter { name, increase }).collect(),
        })
    }
}

/// The rate of the processor's cycle counter, against the system's clock.
pub(crate) fn cycles_per_second() -> Result<f64> {
    let clock = quanta::Clock::new();
    let many = 1u64 << 32;
    // Without a steady counter, the clock counts nanoseconds in its place.
    match clock.delta(0, many) {
        time if time == Duration::from_nanos(many) && !cfg!(target_arch = "aarch64") => {
            let message = "this processor has no cycle counter of a steady rate";
            Err(Error::new(ErrorKind::Unsupported, message).with_help("leave out -C"))
        }
        time => Ok(many as f64 / time.as_secs_f64()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processor_time_includes_the_kernels() {
        let start = Instant::now();
        let reading = |seconds, user, system, stat| Reading {
            at: start + Duration::from_secs(seconds),
            user,
            system,
            ticks: CpuTicks::parse(stat),
        };
        let before = reading(0, 1.0, 1.0, "cpu  5 0 5 90 0 0 0 0 0 0\ncpu0 1");
        let cpu = reading(4, 2.0, 3.0, "cpu  15 0 35 130 10 4 6 0 7 0\n").cpu_since(&before);
        assert_eq!((cpu.system_seconds, cpu.process_percent), (2.0, 75.0));
        assert_eq!(cpu.machine_percent, Some(50.0));
    }
}
