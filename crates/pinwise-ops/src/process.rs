//! What the kernel says of a process, and how its limits are raised.

use std::{fs, io};

use pinwise::{Error, ErrorKind, Result};
use serde::Serialize;

pub(crate) const RAISE_LOCKED_MEMORY: &str =
    "raise the limit with `ulimit -l unlimited`, or LimitMEMLOCK= in a systemd unit";
pub(crate) const RAISE_DESCRIPTORS: &str =
    "raise the limit with `ulimit -n`, or LimitNOFILE= in a systemd unit";
pub(crate) const RAISE_MAPPINGS: &str = "raise the limit with `sysctl vm.max_map_count=1048576`";

/// A queue pair maps up to two rings and a doorbell.
pub(crate) const MAPPINGS_PER_QUEUE_PAIR: u64 = 3;

/// A process's `/proc/PID/status`.
pub(crate) struct Status(String);

impl Status {
    pub(crate) fn of(pid: u32) -> Result<Self> {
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

    pub(crate) fn command(&self) -> &str {
        self.field("Name")
    }

    pub(crate) fn effective_user(&self) -> Option<u64> {
        self.numbers("Uid").nth(1)
    }

    /// The id that it knows itself by, which differs in a container.
    pub(crate) fn own_pid(&self) -> Option<u64> {
        self.numbers("NSpid").last()
    }

    pub(crate) fn memory(&self) -> KernelMemory {
        let bytes = |name| self.numbers(name).next().unwrap_or(0) << 10;
        KernelMemory {
            vm_pin_bytes: bytes("VmPin"),
            resident_bytes: bytes("VmRSS") + bytes("HugetlbPages"),
        }
    }
}

/// A process's memory as the kernel counts it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct KernelMemory {
    /// `VmPin`: the pages that registrations, and on most cards queues, have pinned.
    pub vm_pin_bytes: u64,
    /// `VmRSS` plus huge pages from the system's pools.
    pub resident_bytes: u64,
}

impl KernelMemory {
    /// Reads it from `/proc`.
    pub fn of(pid: u32) -> Result<Self> {
        Ok(Status::of(pid)?.memory())
    }
}
