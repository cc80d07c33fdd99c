//! Names for drafts that say which process made them, so that a later copy can remove those of a dead one.
//!
//! Each name ends in a checksum, so a user's file does not have one by chance. It reads `/proc` and the
//! machine's id.

use std::{
    ffi::OsStr,
    fs,
    hash::{BuildHasher, RandomState},
    io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    time::{Duration, SystemTime},
};

use crc_fast::CrcAlgorithm;
use rustix::{
    process::geteuid,
    system::uname,
    time::{ClockId, clock_gettime},
};

const PREFIX: &str = ".pinwise-";

/// A process that makes drafts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Maker {
    /// Stands for the machine and the user.
    host: u64,
    boot: u64,
    /// The PID namespace.
    namespace: u64,
    pid: u64,
    /// In ticks since the boot. It tells the process from a later one with the same PID.
    start: u64,
}

fn checksum(bytes: &[u8]) -> u64 {
    crc_fast::checksum(CrcAlgorithm::Crc64Nvme, bytes)
}

fn random() -> u64 {
    RandomState::new().hash_one(())
}

fn sealed(text: &str) -> String {
    format!("{PREFIX}{text}-{:08x}", checksum(text.as_bytes()) as u32)
}

fn unsealed(name: &OsStr) -> Option<&str> {
    let (text, _) = name.to_str()?.strip_prefix(PREFIX)?.rsplit_once('-')?;
    (*name == *sealed(text)).then_some(text)
}

/// When a process started, or `None` if it has ended.
fn start_of(pid: u64) -> io::Result<Option<u64>> {
    let stat = match fs::read(format!("/proc/{pid}/stat")) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        stat => stat?,
    };
    // The command's name comes first, and may hold any byte. The state is field 3, and the start 22.
    let stat = String::from_utf8_lossy(&stat);
    let mut fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    if matches!(fields.next(), Some("Z" | "X")) {
        return Ok(None);
    }
    let start = fields.nth(18).and_then(|start| start.parse().ok());
    start.map(Some).ok_or_else(|| io::ErrorKind::InvalidData.into())
}

fn boot_time() -> SystemTime {
    let up = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
    SystemTime::now() - up
}

impl Maker {
    /// This process. Without `/proc` it is one that no other recognizes, and that recognizes no other.
    pub fn own() -> Self {
        let unknown = || Self { host: random(), boot: 0, namespace: 0, pid: 0, start: 0 };
        Self::from_proc().unwrap_or_else(unknown)
    }

    fn from_proc() -> Option<Self> {
        let pid = u64::from(std::process::id());
        // A `/proc` of another PID namespace would show other processes under our numbers.
        if fs::read_link("/proc/self").ok()?.as_os_str() != pid.to_string().as_str() {
            return None;
        }
        // Containers often have no machine id, and then the host's name must do.
        let mut host = fs::read("/etc/machine-id").unwrap_or_default();
        host.extend(uname().nodename().to_bytes());
        host.extend(geteuid().as_raw().to_be_bytes());
        Some(Self {
            host: checksum(&host),
            boot: checksum(&fs::read("/proc/sys/kernel/random/boot_id").ok()?),
            namespace: fs::metadata("/proc/self/ns/pid").ok()?.ino(),
            pid,
            start: start_of(pid).ok()??,
        })
    }

    /// A name that no other copy takes, and that nobody can take beforehand.
    pub fn draft_name(&self) -> String {
        let Self { host, boot, namespace, pid, start } = self;
        sealed(&format!("{host:x}-{boot:x}-{namespace:x}-{pid:x}-{start:x}-{:x}", random()))
    }

    fn of(name: &OsStr) -> Option<Self> {
        let mut fields = unsealed(name)?.split('-');
        let mut next = || u64::from_str_radix(fields.next()?, 16).ok();
        Some(Self {
            host: next()?,
            boot: next()?,
            namespace: next()?,
            pid: next()?,
            start: next()?,
        })
    }

    /// Whether `name`, last `changed` at that time, is a draft of this user and host whose process has
    /// ended. Nothing is known of the processes of other hosts and containers.
    pub fn is_stale(&self, name: &OsStr, changed: SystemTime) -> bool {
        let Some(maker) = Self::of(name).filter(|maker| maker.host == self.host) else {
            return false;
        };
        if maker.boot != self.boot {
            // A later one is that of a clone of this machine, which has the same id and name.
            return changed < boot_time();
        }
        maker.namespace == self.namespace
            && start_of(maker.pid).is_ok_and(|start| start != Some(maker.start))
    }

    /// The name that marks a folder as an unfinished copy of one named `source`.
    pub fn mark_name(source: &OsStr) -> String {
        sealed(&format!("unfinished-{:x}", checksum(source.as_bytes())))
    }

    /// Whether `name` is any maker's draft or mark.
    pub fn has_made(name: &OsStr) -> bool {
        unsealed(name).is_some()
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    fn is_stale(maker: Maker, changed: SystemTime) -> bool {
        Maker::own().is_stale(maker.draft_name().as_ref(), changed)
    }

    #[test]
    fn a_draft_is_stale_once_its_process_has_ended() {
        let now = SystemTime::now();
        let own = Maker::own();
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let pid = child.id().into();
        let other = Maker { pid, start: start_of(pid).unwrap().unwrap(), ..own };
        assert!(!is_stale(own, now));
        assert!(!is_stale(other, now));
        assert!(is_stale(Maker { start: other.start + 1, ..other }, now), "its PID was reused");
        child.wait().unwrap();
        assert!(is_stale(other, now));
        assert!(!is_stale(Maker { host: 1, ..other }, now));
        assert!(!is_stale(Maker { namespace: 1, ..other }, now));
    }

    #[test]
    fn a_draft_of_another_boot_is_stale_if_it_is_older_than_this_one() {
        let earlier = Maker { boot: 1, ..Maker::own() };
        assert!(is_stale(earlier, SystemTime::UNIX_EPOCH));
        assert!(!is_stale(earlier, SystemTime::now()));
    }

    #[test]
    fn a_name_that_only_looks_like_a_draft_is_a_users() {
        let name = Maker::own().draft_name();
        assert!(Maker::has_made(name.as_ref()));
        let renamed = [name.replacen('-', "-1", 1), format!("{name}.saved"), format!("{name}0")];
        for name in renamed.into_iter().chain([crate::rules::draft_name()]) {
            assert!(!Maker::has_made(name.as_ref()), "{name}");
        }
    }
}
