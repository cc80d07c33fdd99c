//! RDMA's netlink, by which libibverbs lists devices and learns their drivers.
//!
//! The program gets a real netlink socket of the family that no kernel listens to. What it sends
//! there is refused, and the fake's answer is then sent to the socket's own address.

use std::ffi::c_int;

use crate::{
    kernel,
    protocol::{self, Request},
    sys::{self, Message, errno},
};

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn socket(family: c_int, kind: c_int, mut protocol: c_int) -> c_int {
    if family == sys::AF_NETLINK && protocol == sys::NETLINK_RDMA && kernel::root().is_some() {
        protocol = sys::NETLINK_USERSOCK;
    }
    // SAFETY: the call takes only numbers.
    unsafe { next!(socket(family: c_int, kind: c_int, protocol: c_int) -> c_int) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sendmsg(fd: c_int, message: *const Message, flags: c_int) -> isize {
    // SAFETY: the caller keeps the contract of the C function.
    let sent = unsafe { next!(sendmsg(fd: c_int, message: *const Message, flags: c_int) -> isize) };
    if sent >= 0 || errno() != sys::ECONNREFUSED {
        return sent;
    }
    let Some(address) = own_address(fd) else { return sent };
    // SAFETY: the kernel has read the message, and libnl puts all of it in one vector.
    let question = unsafe { &*(*message).vectors };
    let mut answer = [0_u8; protocol::NETLINK_BYTES];
    let reply = kernel::call(Request {
        kind: protocol::NETLINK,
        address: question.base as u64,
        len: question.len as u64,
        argument: answer.as_mut_ptr() as u64,
        ..Request::default()
    });
    let outcome = reply.map(|(reply, _)| {
        let len = reply.len as usize;
        let address_len = size_of_val(&address) as u32;
        // SAFETY: the answer has `len` bytes.
        unsafe {
            sys::sendto(fd, answer.as_ptr().cast(), len, 0, address.as_ptr().cast(), address_len)
        };
        question.len as isize
    });
    sys::returned(outcome, -1)
}

/// The `sockaddr_nl` of a socket that stands for one of RDMA's.
fn own_address(fd: c_int) -> Option<[u16; 6]> {
    let mut address = [0_u16; 6];
    let mut address_len = size_of_val(&address) as u32;
    let mut protocol: c_int = 0;
    let mut protocol_len = size_of::<c_int>() as u32;
    // SAFETY: each pointer is to a local of the stated size.
    unsafe {
        sys::getsockname(fd, address.as_mut_ptr().cast(), &mut address_len);
        let value = (&raw mut protocol).cast();
        sys::getsockopt(fd, sys::SOL_SOCKET, sys::SO_PROTOCOL, value, &mut protocol_len);
    }
    let is_ours = c_int::from(address[0]) == sys::AF_NETLINK && protocol == sys::NETLINK_USERSOCK;
    is_ours.then_some(address)
}
