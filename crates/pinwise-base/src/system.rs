//! What the providers and the library both ask of the kernel.

use std::{fs, io, sync::LazyLock, time::Duration};

use rustix::{
    process::{Resource, getrlimit},
    thread::{CapabilitySet, capabilities},
    time::{ClockId, clock_gettime},
};

use crate::{Error, ErrorKind, Result};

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

/// The time since boot, as of the kernel's last tick. It costs a few instructions, so a polling loop
/// may read it at every turn.
#[inline]
pub fn coarse_time() -> Duration {
    let time = clock_gettime(ClockId::MonotonicCoarse);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// A time that [`coarse_time`] never shows.
pub const NEVER: Duration = Duration::MAX;

/// The bytes that this process may pin, or `None` if it has no limit or is exempt from it.
pub fn locked_memory_limit() -> Option<usize> {
    // The capability lifts the limit only in the first user namespace. That one maps every id, and a
    // kernel without user namespaces has no map.
    static IN_FIRST_NAMESPACE: LazyLock<bool> = LazyLock::new(|| {
        fs::read_to_string("/proc/self/uid_map").ok().is_none_or(|map| map.contains("4294967295"))
    });
    let limit = getrlimit(Resource::Memlock).current?;
    let capable =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    (!(capable && *IN_FIRST_NAMESPACE)).then(|| usize::try_from(limit).unwrap_or(usize::MAX))
}

/// A process's `/proc/PID/status`.
#[derive(Debug)]
pub struct ProcessStatus(String);

impl ProcessStatus {
    /// This process's.
    pub fn own() -> Result<Self> {
        Self::read("self")
    }

    /// That of any process.
    pub fn of(pid: u32) -> Result<Self> {
        Self::read(&pid.to_string())
    }

    fn read(pid: &str) -> Result<Self> {
        match fs::read(format!("/proc/{pid}/status")) {
            Ok(bytes) => Ok(Self(String::from_utf8_lossy(&bytes).into())),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                Err(Error::new(ErrorKind::NotFound, format!("there is no process {pid}")))
            }
            Err(cause) => Err(Error::os(format_args!("cannot look at process {pid}"), cause)),
        }
    }

    fn field(&self, name: &str) -> &str {
        let value = self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap_or_default().trim()
    }

    fn numbers(&self, name: &str) -> impl Iterator<Item = u64> {
        self.field(name).split_whitespace().map_while(|word| word.parse().ok())
    }

    fn bytes(&self, name: &str) -> u64 {
        self.numbers(name).next().unwrap_or(0) << 10
    }

    /// The name of its program.
    pub fn command(&self) -> &str {
        self.field("Name")
    }

    /// The user whose rights it has.
    pub fn effective_user(&self) -> Option<u64> {
        self.numbers("Uid").nth(1)
    }

    /// The id that it knows itself by, which differs in a container.
    pub fn own_pid(&self) -> Option<u64> {
        self.numbers("NSpid").last()
    }

    /// `VmPin` in bytes.
    pub fn pinned(&self) -> u64 {
        self.bytes("VmPin")
    }

    /// `VmRSS` plus huge pages from the system's pools, in bytes.
    pub fn resident(&self) -> u64 {
        self.bytes("VmRSS") + self.bytes("HugetlbPages")
    }
}
