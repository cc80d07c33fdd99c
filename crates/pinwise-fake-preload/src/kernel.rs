//! The process's connection to the fake kernel.

use std::{
    ffi::{CStr, c_int},
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    process, ptr,
    sync::{Mutex, OnceLock, PoisonError},
};

use crate::{
    doorbells, netlink,
    protocol::{self, Reply, Request},
    sys::{self, errno},
};

/// The machine's directory, unless the program runs outside one.
pub(crate) fn root() -> Option<&'static [u8]> {
    static ROOT: OnceLock<Option<([u8; 96], usize)>> = OnceLock::new();
    // Nothing is allocated, since an allocator may open files as it starts.
    let root = ROOT.get_or_init(|| {
        let mut name = [0_u8; protocol::ROOT_VARIABLE.len() + 1];
        name[..protocol::ROOT_VARIABLE.len()].copy_from_slice(protocol::ROOT_VARIABLE.as_bytes());
        // SAFETY: the name ends with a zero, and so does a value.
        let value = unsafe { CStr::from_ptr(sys::getenv(name.as_ptr().cast()).as_ref()?) };
        let value = value.to_bytes();
        let mut copy = [0; 96];
        copy.get_mut(..value.len())?.copy_from_slice(value);
        Some((copy, value.len()))
    });
    root.as_ref().map(|(bytes, len)| &bytes[..*len])
}

/// Sends a request, and waits for the reply and the descriptor that may come with it.
pub(crate) fn call(request: Request) -> Result<(Reply, Option<OwnedFd>), c_int> {
    /// With the id of the process that made it, since a child needs its own.
    static CONNECTION: Mutex<Option<(u32, OwnedFd)>> = Mutex::new(None);
    let mut connection = CONNECTION.lock().unwrap_or_else(PoisonError::into_inner);
    let pid = process::id();
    let (_, socket) = match &mut *connection {
        Some(connection) if connection.0 == pid => connection,
        stale => {
            // A child may have closed its parent's descriptor, and used the number again.
            std::mem::forget(stale.take());
            stale.insert((pid, connect()?))
        }
    };
    exchange(socket, request)
}

fn connect() -> Result<OwnedFd, c_int> {
    let mut address = sys::UnixAddress { family: sys::AF_UNIX as u16, path: [0; 108] };
    let path = root().ok_or(sys::EIO)?.iter().chain(b"/").chain(protocol::SOCKET.as_bytes());
    for (to, from) in address.path.iter_mut().zip(path) {
        *to = *from;
    }
    // SAFETY: each pointer is to a local of the stated size, and the descriptor is new.
    let socket = unsafe {
        let fd = netlink::socket(sys::AF_UNIX, sys::SOCK_SEQPACKET | sys::SOCK_CLOEXEC, 0);
        if fd < 0 {
            return Err(errno());
        }
        let socket = OwnedFd::from_raw_fd(fd);
        if sys::connect(fd, &address, size_of_val(&address) as u32) != 0 {
            return Err(errno());
        }
        // Where Yama is on, only an ancestor may otherwise reach this process's memory.
        let mut credentials = [0_u32; 3];
        let mut len = size_of_val(&credentials) as u32;
        let value = credentials.as_mut_ptr().cast();
        sys::getsockopt(fd, sys::SOL_SOCKET, sys::SO_PEERCRED, value, &mut len);
        sys::prctl(sys::PR_SET_PTRACER, u64::from(credentials[0]), 0_u64, 0_u64, 0_u64);
        socket
    };
    let (_, memory) = exchange(&socket, Request { kind: protocol::ATTACH, ..Request::default() })?;
    doorbells::attach(&memory.ok_or(sys::EIO)?)?;
    Ok(socket)
}

fn exchange(socket: &OwnedFd, request: Request) -> Result<(Reply, Option<OwnedFd>), c_int> {
    let fd = socket.as_raw_fd();
    let mut reply = Reply::default();
    let mut rights = sys::Rights::default();
    let mut vector = sys::IoVec { base: (&raw mut reply).cast(), len: size_of::<Reply>() };
    let mut message = sys::Message {
        name: ptr::null_mut(),
        name_len: 0,
        vectors: &mut vector,
        vector_count: 1,
        control: (&raw mut rights).cast(),
        control_len: size_of::<sys::Rights>(),
        flags: 0,
    };
    let request = (&raw const request).cast();
    // SAFETY: the request is a local of that size.
    transfer(|| unsafe { sys::send(fd, request, size_of::<Request>(), sys::MSG_NOSIGNAL) })?;
    // SAFETY: the message points at locals of the stated sizes.
    transfer(|| unsafe { sys::recvmsg(fd, &mut message, sys::MSG_CMSG_CLOEXEC) })?;
    if message.flags & sys::MSG_CTRUNC != 0 {
        return Err(sys::EMFILE);
    }
    // SAFETY: a descriptor that has just been received has no other owner.
    let received = (message.control_len != 0).then(|| unsafe { OwnedFd::from_raw_fd(rights.fd) });
    if reply.errno != 0 {
        return Err(reply.errno);
    }
    Ok((reply, received))
}

/// A kernel that has gone is reported as a device that has gone.
fn transfer(mut attempt: impl FnMut() -> isize) -> Result<(), c_int> {
    loop {
        match attempt() {
            1.. => return Ok(()),
            -1 if errno() == sys::EINTR => {}
            _ => return Err(sys::EIO),
        }
    }
}
