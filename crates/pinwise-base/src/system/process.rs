//! Reads a process's name, user and memory from `/proc/PID/status`.

use std::{fs, io};

use crate::{Error, ErrorKind, Result};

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

    /// Its umask. `umask(2)` would have to change that for a moment, under the feet of other threads.
    pub fn umask(&self) -> Option<u32> {
        u32::from_str_radix(self.field("Umask"), 8).ok()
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
