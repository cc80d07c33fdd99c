//! Finds RDMA's parts of `/sys` and `/dev` in the machine's directory.
//!
//! `open` and `openat` are variadic in C. On x86-64 and AArch64 Linux such arguments travel like
//! any others.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    os::fd::IntoRawFd,
};

use crate::{
    kernel,
    protocol::{self, Request},
    sys::{self, Stat},
};

const NODES: &[u8] = b"/dev/infiniband/";
const DIVERTED: [&[u8]; 3] =
    [b"/sys/class/infiniband", b"/sys/class/misc/rdma_cm", b"/dev/infiniband"];

/// Calls `call` with the path that stands for `path`.
///
/// # Safety
///
/// `path` is null, or a C string.
unsafe fn diverted<T>(path: *const c_char, call: impl FnOnce(*const c_char) -> T) -> T {
    if path.is_null() {
        return call(path);
    }
    // SAFETY: the caller's promise.
    let bytes = unsafe { CStr::from_ptr(path) }.to_bytes();
    if !DIVERTED.iter().any(|prefix| bytes.starts_with(prefix)) {
        return call(path);
    }
    match kernel::root() {
        Some(root) => call([root, bytes, b"\0"].concat().as_ptr().cast()),
        None => call(path),
    }
}

/// The request that opens `path`, if the fake kernel makes that file.
fn request_for(path: &CStr) -> Option<Request> {
    if let Some(node) = path.to_bytes().strip_prefix(NODES).filter(|node| !node.is_empty()) {
        let address = node.as_ptr() as u64;
        let len = node.len() as u64;
        return Some(Request { kind: protocol::OPEN, address, len, ..Request::default() });
    }
    let pid = match path.to_str().ok()?.strip_prefix("/proc/")?.strip_suffix("/status")? {
        "self" => std::process::id(),
        pid => pid.parse().ok()?,
    };
    Some(Request { kind: protocol::STATUS, argument: pid.into(), ..Request::default() })
}

/// Has the fake kernel open `path` if it makes that file, and else `call` open what stands for it.
///
/// # Safety
///
/// As for [`diverted`].
unsafe fn opened(path: *const c_char, call: impl FnOnce(*const c_char) -> c_int) -> c_int {
    // SAFETY: the caller's promise.
    let name = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) });
    let Some(request) = name.and_then(request_for).filter(|_| kernel::root().is_some()) else {
        // SAFETY: the caller's promise.
        return unsafe { diverted(path, call) };
    };
    let fd = kernel::call(request).and_then(|(_, fd)| fd.ok_or(sys::EIO));
    sys::returned(fd.map(IntoRawFd::into_raw_fd), -1)
}

/// Replaces C functions by ones that pass their `path` through a function above.
macro_rules! replace {
    ($($how:ident($path:ident): $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the caller keeps the contract of the C function.
            unsafe { $how($path, |$path| next!($name($($argument: $type),*) -> $result)) }
        }
    )*};
}

type Path = *const c_char;

replace! {
    opened(path): open(path: Path, flags: c_int, mode: c_uint) -> c_int;
    opened(path): open64(path: Path, flags: c_int, mode: c_uint) -> c_int;
    opened(path): __open_2(path: Path, flags: c_int) -> c_int;
    opened(path): __open64_2(path: Path, flags: c_int) -> c_int;
    opened(path): openat(at: c_int, path: Path, flags: c_int, mode: c_uint) -> c_int;
    opened(path): openat64(at: c_int, path: Path, flags: c_int, mode: c_uint) -> c_int;
    diverted(path): fopen(path: Path, mode: *const c_char) -> *mut c_void;
    diverted(path): fopen64(path: Path, mode: *const c_char) -> *mut c_void;
    diverted(path): opendir(path: Path) -> *mut c_void;
    diverted(path): access(path: Path, mode: c_int) -> c_int;
    diverted(path): readlink(path: Path, target: *mut c_char, len: usize) -> isize;
    diverted(path): realpath(path: Path, resolved: *mut c_char) -> *mut c_char;
    diverted(path): stat(path: Path, status: *mut Stat) -> c_int;
    diverted(path): stat64(path: Path, status: *mut Stat) -> c_int;
    diverted(path): lstat(path: Path, status: *mut Stat) -> c_int;
    diverted(path): lstat64(path: Path, status: *mut Stat) -> c_int;
    diverted(path): __xstat(version: c_int, path: Path, status: *mut Stat) -> c_int;
    diverted(path): statx(at: c_int, path: Path, flags: c_int, mask: c_uint, to: *mut u8) -> c_int;
}
