//! The calls that a program makes on an open device node.
//!
//! Each is tried on the real kernel first, so other descriptors cost nothing more.

use std::{
    ffi::{c_int, c_ulong, c_void},
    os::fd::{AsRawFd, IntoRawFd},
};

use crate::{
    kernel,
    protocol::{self, Request},
    sys::{self, Stat, errno},
};

const RDMA_VERBS_IOCTL: u32 = 0xc018_1b01;

fn is_node(mode: u32) -> bool {
    mode & sys::S_IFMT == sys::S_IFIFO && mode & protocol::NODE_MARK != 0
}

/// The start of a request on `fd`, if that is a fake device node.
fn request_on(fd: c_int, kind: u32) -> Option<Request> {
    let errno = errno();
    let mut status = Stat::default();
    let to = &raw mut status;
    // SAFETY: `status` is at least as large as a `struct stat`.
    let found = unsafe { next!(fstat(fd: c_int, to: *mut Stat) -> c_int) } == 0;
    sys::set_errno(errno);
    let request = Request { kind, fd, file: status.inode, ..Request::default() };
    (found && is_node(status.mode)).then_some(request)
}

/// rdma-core takes only a character device for a node.
///
/// # Safety
///
/// If `code` is 0, `status` has been filled.
unsafe fn disguise(code: c_int, status: *mut Stat) -> c_int {
    // SAFETY: the caller's promise. No reference is made, since `Stat` may be the longer struct.
    unsafe {
        if code == 0 && is_node((*status).mode) {
            (*status).mode = sys::S_IFCHR | 0o666;
        }
    }
    code
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fstat(fd: c_int, status: *mut Stat) -> c_int {
    // SAFETY: the caller keeps the contract of the C function.
    unsafe { disguise(next!(fstat(fd: c_int, status: *mut Stat) -> c_int), status) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __fxstat(_version: c_int, fd: c_int, status: *mut Stat) -> c_int {
    // SAFETY: the caller keeps the contract of the C function.
    unsafe { fstat(fd, status) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn write(fd: c_int, data: *const c_void, len: usize) -> isize {
    let errno_before = errno();
    // SAFETY: the caller keeps the contract of the C function.
    let written = unsafe { next!(write(fd: c_int, data: *const c_void, len: usize) -> isize) };
    if written >= 0 || errno() != sys::EBADF {
        return written;
    }
    let Some(request) = request_on(fd, protocol::WRITE) else { return written };
    let outcome = command(Request { address: data as u64, len: len as u64, ..request });
    // A call that succeeds leaves `errno` alone, and a library that forgets to set it shows that.
    sys::set_errno(errno_before);
    sys::returned(outcome.map(|()| len as isize), -1)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(fd: c_int, code: c_ulong, argument: *mut c_void) -> c_int {
    if code as u32 == RDMA_VERBS_IOCTL
        && let Some(request) = request_on(fd, protocol::IOCTL)
    {
        let outcome = command(Request { address: argument as u64, ..request });
        return sys::returned(outcome.map(|()| 0), -1);
    }
    // SAFETY: the caller keeps the contract of the C function.
    unsafe { next!(ioctl(fd: c_int, code: c_ulong, argument: *mut c_void) -> c_int) }
}

/// Runs a command, and does for the kernel what only this process can do.
fn command(mut request: Request) -> Result<(), c_int> {
    loop {
        let (reply, fd) = kernel::call(request)?;
        match reply.action {
            protocol::INSTALL => {
                let fd = fd.ok_or(sys::EIO)?.into_raw_fd();
                // SAFETY: the address is in the response of the caller's command.
                unsafe { (reply.address as *mut c_int).write_unaligned(fd) };
                return Ok(());
            }
            protocol::POPULATE | protocol::POPULATE_WRITABLE => {
                let writable = reply.action == protocol::POPULATE_WRITABLE;
                let advice =
                    if writable { sys::MADV_POPULATE_WRITE } else { sys::MADV_POPULATE_READ };
                // SAFETY: faulting pages in changes none of their bytes.
                if unsafe { sys::madvise(reply.address as _, reply.len as usize, advice) } != 0 {
                    return Err(sys::EFAULT);
                }
                request.argument = 1;
            }
            protocol::WAIT => wait_until_readable(request.fd)?,
            _ => return Ok(()),
        }
    }
}

fn wait_until_readable(fd: c_int) -> Result<(), c_int> {
    let mut watched = sys::PollFd { fd, events: sys::POLLIN, returned: 0 };
    // SAFETY: `F_GETFL` takes no argument, and `watched` is one entry.
    unsafe {
        if sys::fcntl(fd, sys::F_GETFL) & sys::O_NONBLOCK != 0 {
            return Err(sys::EAGAIN);
        }
        if sys::poll(&mut watched, 1, -1) < 0 {
            return Err(errno());
        }
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn mmap(
    at: *mut c_void,
    len: usize,
    rights: c_int,
    flags: c_int,
    fd: c_int,
    offset: u64,
) -> *mut c_void {
    // SAFETY: the caller keeps the contract of the C function.
    let map = |fd, offset| unsafe {
        next!(mmap(at: *mut c_void, len: usize, rights: c_int, flags: c_int, fd: c_int, offset: u64)
            -> *mut c_void)
    };
    let errno_before = errno();
    let mapping = map(fd, offset);
    if mapping != sys::MAP_FAILED {
        return mapping;
    }
    let Some(request) = request_on(fd, protocol::MMAP) else { return mapping };
    sys::set_errno(errno_before);
    let reply = kernel::call(Request { len: len as u64, argument: offset, ..request });
    let mapping = reply.and_then(|(reply, memory)| {
        let memory = memory.ok_or(sys::EIO)?;
        Ok(map(memory.as_raw_fd(), reply.address))
    });
    sys::returned(mapping, sys::MAP_FAILED)
}
