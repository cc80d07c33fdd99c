//! What the preloaded library and the fake kernel say to each other. Both compile this file.
//!
//! A process has one `SOCK_SEQPACKET` connection, on which each [`Request`] gets one [`Reply`].
//! Neither carries data: like a real kernel, the fake reads and writes the caller's memory.

// Each side uses only its half.
#![allow(dead_code)]

/// The variable that names the machine's directory, which has [`SOCKET`], `sys` and `dev` in it.
pub(crate) const ROOT_VARIABLE: &str = "PINWISE_FAKE_ROOT";
pub(crate) const SOCKET: &str = "kernel";

/// Opens the device node whose name is at `address`. The reply has its descriptor.
pub(crate) const OPEN: u32 = 1;
/// `write(2)` on `file`. `argument` is 1 once a [`POPULATE`] has been done.
pub(crate) const WRITE: u32 = 2;
/// `RDMA_VERBS_IOCTL` on `file`.
pub(crate) const IOCTL: u32 = 3;
/// `mmap(2)` of `file` at the offset `argument`. The reply has a descriptor and an offset to map.
pub(crate) const MMAP: u32 = 4;
/// Answers the netlink message at `address` into the [`NETLINK_BYTES`] at `argument`.
pub(crate) const NETLINK: u32 = 5;
/// Asks for the descriptor of the process's [`Doorbells`].
pub(crate) const ATTACH: u32 = 6;
/// libmlx5 has rung the doorbell of the QP whose number is `argument`.
pub(crate) const DOORBELL: u32 = 7;
/// libmlx5 has released the lock at `address`, which is [watched](Doorbells::watched).
pub(crate) const UNLOCKED: u32 = 8;
/// A test's question or order, as JSON at `address`. The reply has a file with the answer.
pub(crate) const CONTROL: u32 = 9;
/// Opens `/proc/PID/status` of the process `argument`, with the fake's count as its `VmPin`.
pub(crate) const STATUS: u32 = 10;

pub(crate) const NETLINK_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Request {
    pub(crate) kind: u32,
    /// The caller's descriptor of `file`.
    pub(crate) fd: i32,
    /// The inode of a fake device node.
    pub(crate) file: u64,
    pub(crate) address: u64,
    pub(crate) len: u64,
    pub(crate) argument: u64,
}

/// Store the number of the reply's descriptor at `address`.
pub(crate) const INSTALL: u32 = 1;
/// Fault in `len` bytes at `address` for reading, and ask again.
pub(crate) const POPULATE: u32 = 2;
/// The same, for writing.
pub(crate) const POPULATE_WRITABLE: u32 = 3;
/// Unless the file is non-blocking, wait until it is readable, and ask again.
pub(crate) const WAIT: u32 = 4;
/// Call `fake_card_mark`, at which a profiler can cut its profile.
pub(crate) const MARK: u32 = 5;

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Reply {
    pub(crate) errno: i32,
    /// What the library must do before it returns, or 0.
    pub(crate) action: u32,
    pub(crate) address: u64,
    pub(crate) len: u64,
}

/// A fake device node is the reading end of a pipe that has this bit in its mode. So it can be
/// polled, the kernel sees it close, and `write` and `mmap` fail on it until they are diverted.
pub(crate) const NODE_MARK: u32 = 0o1000;

/// The mlx5 devices that one process can have open.
pub(crate) const MAX_CONTEXTS: usize = 1024;
/// A multiple of every page size.
pub(crate) const UAR_BYTES: usize = 1 << 16;
/// The blue-flame register that every QP is given.
pub(crate) const REGISTER: u32 = 1;
pub(crate) const REGISTER_BYTES: u32 = 512;
/// Where in a UAR page that register's two halves are. The library writes to each in turn.
pub(crate) const REGISTER_HALVES: [usize; 2] = [0xa00, 0xb00];

const WATCH_BUCKETS: usize = 1 << 16;
/// The bytes of address space that share a bucket.
pub(crate) const WATCH_GRAIN: u64 = 128;

/// Memory that a process shares with the fake card.
#[repr(C)]
pub(crate) struct Doorbells {
    /// How many of `uars` may be in use.
    pub(crate) contexts: std::sync::atomic::AtomicU32,
    _padding: [u8; UAR_BYTES - 4],
    /// By [`watch_bucket`], whether the kernel wants to hear of a lock's release. Posting a receive
    /// rings no doorbell, but on a failed QP it must be flushed.
    pub(crate) watched: [std::sync::atomic::AtomicU8; WATCH_BUCKETS],
    /// The page of registers (UAR) of each open device.
    pub(crate) uars: [[std::sync::atomic::AtomicU64; UAR_BYTES / 8]; MAX_CONTEXTS],
}

pub(crate) fn watch_bucket(address: u64) -> usize {
    (address / WATCH_GRAIN) as usize % WATCH_BUCKETS
}

/// Lets a message be sent as its bytes.
macro_rules! plain {
    ($($message:ident),*) => {$(
        impl $message {
            pub(crate) fn to_bytes(self) -> [u8; size_of::<Self>()] {
                // SAFETY: the struct is made of integers, and has no padding.
                unsafe { std::mem::transmute(self) }
            }

            pub(crate) fn from_bytes(bytes: [u8; size_of::<Self>()]) -> Self {
                // SAFETY: the struct is made of integers.
                unsafe { std::mem::transmute(bytes) }
            }
        }
    )*};
}

plain!(Request, Reply);
