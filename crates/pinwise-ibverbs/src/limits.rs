//! Tells which limit stands behind a bare `ENOMEM`: the process's or the device's. It reads
//! `/proc`, and only after a failure.

use std::{fs, io};

use pinwise_base::{
    ByteSize,
    system::{
        MAPPINGS_PER_QUEUE_PAIR, ProcessStatus, RAISE_DESCRIPTORS, RAISE_LOCKED_MEMORY,
        RAISE_MAPPINGS, locked_memory_limit,
    },
};
use pinwise_verbs::{Error, ErrorKind, Result};
use rustix::process::{Resource, getrlimit};

/// An object that a device refused to make.
pub(crate) struct Refusal<'a> {
    /// What was tried, as `cannot ...`.
    pub(crate) attempt: String,
    /// The bytes that it would have pinned.
    pub(crate) pins: u64,
    /// What such objects are called.
    pub(crate) objects: &'a str,
    /// How many of them the device says that it holds.
    pub(crate) stated: u32,
}

impl Refusal<'_> {
    /// The error for `cause`, judged by what the process holds now.
    #[cold]
    pub(crate) fn explain(self, cause: io::Error) -> Error {
        self.explain_with(cause, &Usage::now())
    }

    fn explain_with(self, cause: io::Error, usage: &Usage) -> Error {
        let Self { attempt, pins, objects, stated } = self;
        let errno = cause.raw_os_error().unwrap_or(0);
        let short = matches!(errno, libc::ENOMEM | libc::EAGAIN | libc::ENOSPC);
        let over_lock = usage.may_lock.filter(|&limit| pins > limit.saturating_sub(usage.pinned));
        let (kind, limit, reason, help) = match (over_lock, usage.may_map) {
            // The errno is `EPERM` when the limit is 0, and libraries overwrite it as they undo
            // their earlier steps. Only a bad address is surely another matter.
            (Some(limit), _) if errno != libc::EFAULT => (
                ErrorKind::SystemLimit,
                "locked_memory",
                format!(
                    "that pins {}, this process may lock {}, and {} is in use",
                    ByteSize(pins),
                    ByteSize(limit),
                    ByteSize(usage.pinned)
                ),
                RAISE_LOCKED_MEMORY,
            ),
            (_, Some(limit)) if short && usage.mappings + MAPPINGS_PER_QUEUE_PAIR > limit => (
                ErrorKind::SystemLimit,
                "mappings",
                format!("this process may have {limit} mappings, and has {}", usage.mappings),
                RAISE_MAPPINGS,
            ),
            _ if short => (
                ErrorKind::DeviceLimit,
                "device",
                format!(
                    "the device is out of room; it holds at most {stated} {objects} for all \
                     processes, as far as the kernel's memory lasts"
                ),
                "ask for fewer or smaller ones; `rdma resource` shows who holds the rest",
            ),
            _ => return descriptor_error(&attempt, cause),
        };
        Error::os(format!("{attempt}: {reason}"), cause)
            .with_kind(kind)
            .with_limit(limit)
            .with_help(help)
    }
}

/// The error of a failed call that may have run out of descriptors.
#[cold]
pub(crate) fn descriptor_error(attempt: &str, cause: impl Into<io::Error>) -> Error {
    let cause = cause.into();
    match (cause.raw_os_error(), getrlimit(Resource::Nofile).current) {
        (Some(libc::EMFILE), Some(limit)) => {
            Error::os(format!("{attempt}: this process may have {limit} descriptors"), cause)
                .with_kind(ErrorKind::SystemLimit)
                .with_limit("descriptors")
                .with_help(RAISE_DESCRIPTORS)
        }
        (Some(libc::ENFILE), _) => Error::os(attempt, cause)
            .with_kind(ErrorKind::SystemLimit)
            .with_help("raise the machine's limit with `sysctl fs.file-max`"),
        _ => Error::os(attempt, cause),
    }
}

/// Refuses a size above a device's stated limit.
pub(crate) fn within(device: &str, what: &str, asked: u32, limit: u32) -> Result<()> {
    if asked <= limit {
        return Ok(());
    }
    let message = format!("cannot have {asked} {what}: {device} allows at most {limit}");
    Err(Error::new(ErrorKind::DeviceLimit, message).with_help(format!("ask for {limit} or fewer")))
}

/// The bytes of the pages that a range touches, which is what pinning it is charged.
pub(crate) fn pinned_bytes(start: u64, len: u64) -> u64 {
    let page = rustix::param::page_size() as u64;
    (start % page).saturating_add(len).checked_next_multiple_of(page).unwrap_or(u64::MAX)
}

/// What the process holds, and may hold.
struct Usage {
    may_lock: Option<u64>,
    pinned: u64,
    may_map: Option<u64>,
    mappings: u64,
}

impl Usage {
    fn now() -> Self {
        // Counted in pieces: at the limit, a large buffer could not be mapped.
        let maps = fs::File::open("/proc/self/maps").map(io::BufReader::new);
        let mappings =
            maps.map_or(0, |maps| io::BufRead::split(maps, b'\n').map_while(Result::ok).count());
        Self {
            may_lock: locked_memory_limit().map(|limit| limit as u64),
            pinned: ProcessStatus::own().map_or(0, |status| status.pinned()),
            may_map: fs::read_to_string("/proc/sys/vm/max_map_count")
                .ok()
                .and_then(|limit| limit.trim().parse().ok()),
            mappings: mappings as u64,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const USAGE: Usage =
        Usage { may_lock: Some(8 << 20), pinned: 1 << 20, may_map: Some(65530), mappings: 100 };

    fn explain(pins: u64, errno: i32, usage: &Usage) -> (ErrorKind, String) {
        let refusal = Refusal { attempt: "cannot".into(), pins, objects: "regions", stated: 512 };
        let error = refusal.explain_with(io::Error::from_raw_os_error(errno), usage);
        assert_eq!(error.raw_os_error(), Some(errno));
        (error.kind(), format!("{error:#}"))
    }

    #[test]
    fn the_locked_memory_limit_is_blamed_only_when_it_is_passed() {
        for errno in [libc::ENOMEM, libc::EPERM] {
            let (kind, text) = explain(32 << 20, errno, &USAGE);
            assert_eq!(kind, ErrorKind::SystemLimit);
            assert!(text.contains("32 MiB, this process may lock 8 MiB, and 1 MiB is in use"));
            assert!(text.contains("ulimit -l"));
        }
        assert_eq!(explain((7 << 20) + 4096, libc::ENOMEM, &USAGE).0, ErrorKind::SystemLimit);
        let (kind, text) = explain(7 << 20, libc::ENOMEM, &USAGE);
        assert_eq!(kind, ErrorKind::DeviceLimit);
        assert!(text.contains("512 regions"));
        let unlimited = Usage { may_lock: None, ..USAGE };
        assert_eq!(explain(1 << 40, libc::ENOMEM, &unlimited).0, ErrorKind::DeviceLimit);
        assert_eq!(explain(32 << 20, libc::EFAULT, &USAGE).0, ErrorKind::System);
    }

    #[test]
    fn mappings_and_descriptors_are_the_process_s_limits() {
        let (kind, text) = explain(4096, libc::ENOMEM, &Usage { mappings: 65530, ..USAGE });
        assert_eq!(kind, ErrorKind::SystemLimit);
        assert!(text.contains("65530 mappings") && text.contains("vm.max_map_count"));
        let (kind, text) = explain(0, libc::EMFILE, &USAGE);
        assert_eq!(kind, ErrorKind::SystemLimit);
        assert!(text.contains("ulimit -n"));
    }

    #[test]
    fn pinning_is_charged_by_the_page() {
        let page = rustix::param::page_size() as u64;
        assert_eq!(pinned_bytes(page, 1), page);
        assert_eq!(pinned_bytes(page - 1, 2), 2 * page);
        assert_eq!(pinned_bytes(1, u64::MAX), u64::MAX);
    }
}
