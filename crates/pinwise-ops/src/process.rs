//! What the kernel says of a process.

use pinwise::Result;
use pinwise_base::system::ProcessStatus;
use serde::Serialize;

/// A process's memory as the kernel counts it.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct KernelMemory {
    /// `VmPin`: the pages that registrations, and on most cards queues, have pinned.
    pub(crate) vm_pin_bytes: u64,
    /// `VmRSS` plus huge pages from the system's pools.
    pub(crate) resident_bytes: u64,
}

impl KernelMemory {
    /// Reads it from `/proc`.
    pub(crate) fn of(pid: u32) -> Result<Self> {
        ProcessStatus::of(pid).map(|status| Self::in_status(&status))
    }

    pub(crate) fn in_status(status: &ProcessStatus) -> Self {
        Self { vm_pin_bytes: status.pinned(), resident_bytes: status.resident() }
    }
}
