//! What a run costs: processor time, memory, and the port's counters.

use serde::Serialize;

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
