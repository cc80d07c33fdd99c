//! Reads how busy the whole machine is from `/proc/stat`.

use std::fs;

/// The processor time of all cores since boot, in the kernel's ticks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuTicks {
    busy: u64,
    total: u64,
}

impl CpuTicks {
    /// The totals at this moment, or `None` if `/proc/stat` cannot be read.
    pub fn now() -> Option<Self> {
        Self::parse(&fs::read_to_string("/proc/stat").ok()?)
    }

    /// The totals in the text of `/proc/stat`.
    pub fn parse(stat: &str) -> Option<Self> {
        // The ninth and tenth fields are guests' time, which the first two already include.
        let fields = stat.lines().next()?.split_whitespace().skip(1).take(8);
        let ticks: Vec<u64> = fields.map(|field| field.parse().ok()).collect::<Option<_>>()?;
        let total = ticks.iter().sum();
        let idle = ticks.get(3)?;
        let iowait = ticks.get(4)?;
        Some(Self { busy: total - idle - iowait, total })
    }

    /// How busy the machine was since `earlier`, where 100 is every core. It is `None` if no tick
    /// has passed.
    pub fn busy_percent_since(self, earlier: Self) -> Option<f64> {
        let busy = self.busy.saturating_sub(earlier.busy);
        let total = self.total.saturating_sub(earlier.total);
        (total > 0).then(|| 100.0 * busy as f64 / total as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_for_a_disk_is_idle_and_guests_count_once() {
        let before = CpuTicks::parse("cpu  5 0 5 90 0 0 0 0 0 0\ncpu0 1").unwrap();
        let after = CpuTicks::parse("cpu  15 0 35 130 10 4 6 0 7 0\n").unwrap();
        assert_eq!(after.busy_percent_since(before), Some(50.0));
        assert_eq!(after.busy_percent_since(after), None);
        assert_eq!(CpuTicks::parse("cpu  1 2 3"), None);
    }
}
