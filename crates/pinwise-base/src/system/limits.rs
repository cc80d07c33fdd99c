//! The kernel's limits on a process, and the advice that errors give when one is reached. This
//! module reads limits and never changes them.

use std::{fs, sync::LazyLock};

use rustix::{
    process::{Resource, getrlimit},
    thread::{CapabilitySet, capabilities},
};

/// The remedy for too low a locked-memory limit.
pub const RAISE_LOCKED_MEMORY: &str =
    "raise the limit with `ulimit -l unlimited`, or LimitMEMLOCK= in a systemd unit";
/// The remedy for too few descriptors.
pub const RAISE_DESCRIPTORS: &str =
    "raise the limit with `ulimit -n`, or LimitNOFILE= in a systemd unit";
/// The remedy for too few mappings.
pub const RAISE_MAPPINGS: &str = "raise the limit with `sysctl vm.max_map_count=1048576`";

/// A card's queue pair maps up to two rings and a doorbell. No other object maps more.
pub const MAPPINGS_PER_QUEUE_PAIR: u64 = 3;

/// The bytes that this process may pin, or `None` if it has no limit or is exempt from it.
pub fn locked_memory_limit() -> Option<usize> {
    // The capability lifts the limit only in the first user namespace. That one maps every id, and
    // a kernel without user namespaces has no map.
    static IN_FIRST_NAMESPACE: LazyLock<bool> = LazyLock::new(|| {
        fs::read_to_string("/proc/self/uid_map").ok().is_none_or(|map| map.contains("4294967295"))
    });
    let limit = getrlimit(Resource::Memlock).current?;
    let capable =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    (!(capable && *IN_FIRST_NAMESPACE)).then(|| usize::try_from(limit).unwrap_or(usize::MAX))
}
