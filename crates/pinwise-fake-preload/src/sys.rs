//! The part of the C library that this one uses, for 64-bit Linux.

use std::ffi::{c_char, c_int, c_ulong, c_void};

pub(crate) const RTLD_NEXT: *mut c_void = usize::MAX as *mut c_void;
pub(crate) const MAP_FAILED: *mut c_void = usize::MAX as *mut c_void;

pub(crate) const EINTR: c_int = 4;
pub(crate) const EIO: c_int = 5;
pub(crate) const EBADF: c_int = 9;
pub(crate) const EAGAIN: c_int = 11;
pub(crate) const EFAULT: c_int = 14;
pub(crate) const EMFILE: c_int = 24;
pub(crate) const ECONNREFUSED: c_int = 111;

pub(crate) const AF_UNIX: c_int = 1;
pub(crate) const AF_NETLINK: c_int = 16;
pub(crate) const SOCK_SEQPACKET: c_int = 5;
pub(crate) const SOCK_CLOEXEC: c_int = 0o2_000_000;
pub(crate) const SOL_SOCKET: c_int = 1;
pub(crate) const SO_PROTOCOL: c_int = 38;
pub(crate) const NETLINK_USERSOCK: c_int = 2;
pub(crate) const NETLINK_RDMA: c_int = 20;
pub(crate) const MSG_CTRUNC: c_int = 8;
pub(crate) const MSG_NOSIGNAL: c_int = 0x4000;
pub(crate) const MSG_CMSG_CLOEXEC: c_int = 0x4000_0000;

pub(crate) const F_GETFL: c_int = 3;
pub(crate) const O_NONBLOCK: c_int = 0o4000;
pub(crate) const POLLIN: i16 = 1;
pub(crate) const PROT_READ_WRITE: c_int = 3;
pub(crate) const MAP_SHARED: c_int = 1;
pub(crate) const MADV_POPULATE_READ: c_int = 22;
pub(crate) const MADV_POPULATE_WRITE: c_int = 23;
pub(crate) const PR_SET_PTRACER: c_int = 0x5961_6d61;
pub(crate) const SO_PEERCRED: c_int = 17;

pub(crate) const S_IFMT: u32 = 0o170_000;
pub(crate) const S_IFIFO: u32 = 0o010_000;
pub(crate) const S_IFCHR: u32 = 0o020_000;

/// `struct stat`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Stat {
    _device: u64,
    pub(crate) inode: u64,
    #[cfg(target_arch = "x86_64")]
    _links: u64,
    pub(crate) mode: u32,
    _rest: [u32; 29],
}

#[repr(C)]
pub(crate) struct IoVec {
    pub(crate) base: *mut c_void,
    pub(crate) len: usize,
}

/// `struct msghdr`.
#[repr(C)]
pub(crate) struct Message {
    pub(crate) name: *mut c_void,
    pub(crate) name_len: u32,
    pub(crate) vectors: *mut IoVec,
    pub(crate) vector_count: usize,
    pub(crate) control: *mut c_void,
    pub(crate) control_len: usize,
    pub(crate) flags: c_int,
}

/// A `struct cmsghdr` with one descriptor.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Rights {
    _len: usize,
    _level: c_int,
    _kind: c_int,
    pub(crate) fd: c_int,
}

#[repr(C)]
pub(crate) struct UnixAddress {
    pub(crate) family: u16,
    pub(crate) path: [u8; 108],
}

#[repr(C)]
pub(crate) struct PollFd {
    pub(crate) fd: c_int,
    pub(crate) events: i16,
    pub(crate) returned: i16,
}

unsafe extern "C" {
    pub(crate) fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
    pub(crate) fn getenv(name: *const c_char) -> *const c_char;
    pub(crate) fn connect(fd: c_int, address: *const UnixAddress, len: u32) -> c_int;
    pub(crate) fn send(fd: c_int, data: *const c_void, len: usize, flags: c_int) -> isize;
    pub(crate) fn sendto(
        fd: c_int,
        data: *const c_void,
        len: usize,
        flags: c_int,
        address: *const c_void,
        address_len: u32,
    ) -> isize;
    pub(crate) fn recvmsg(fd: c_int, message: *mut Message, flags: c_int) -> isize;
    pub(crate) fn getsockname(fd: c_int, address: *mut c_void, len: *mut u32) -> c_int;
    pub(crate) fn getsockopt(
        fd: c_int,
        level: c_int,
        name: c_int,
        value: *mut c_void,
        len: *mut u32,
    ) -> c_int;
    pub(crate) fn poll(fds: *mut PollFd, count: c_ulong, timeout: c_int) -> c_int;
    pub(crate) fn madvise(address: *mut c_void, len: usize, advice: c_int) -> c_int;
    pub(crate) fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    pub(crate) fn prctl(option: c_int, ...) -> c_int;
    safe fn __errno_location() -> *mut c_int;
}

pub(crate) fn errno() -> c_int {
    // SAFETY: the location is this thread's own.
    unsafe { *__errno_location() }
}

pub(crate) fn set_errno(errno: c_int) {
    // SAFETY: the location is this thread's own.
    unsafe { *__errno_location() = errno }
}

/// An outcome in C's manner: the value, or `failure` with `errno` set.
pub(crate) fn returned<T>(outcome: Result<T, c_int>, failure: T) -> T {
    outcome.unwrap_or_else(|errno| {
        set_errno(errno);
        failure
    })
}
