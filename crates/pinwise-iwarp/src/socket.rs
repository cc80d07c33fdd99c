//! The socket calls that need raw pointers or unusual options, and socket errors in words. No call
//! blocks, and the module keeps no state.

use std::{
    fmt, io,
    net::SocketAddr,
    os::fd::{AsRawFd, BorrowedFd},
    time::Duration,
};

use pinwise_base::system::RAISE_DESCRIPTORS;
use pinwise_verbs::{Error, ErrorKind, Result};
use rustix::{
    io::Errno,
    net::{RecvFlags, SendFlags},
    process::{Resource, getrlimit},
};
use socket2::{Domain, SockAddr, Socket, Type};

/// A failed call. Running out of descriptors names the limit.
pub(crate) fn failure(attempt: impl fmt::Display, cause: impl Into<io::Error>) -> Error {
    let error = Error::os(&attempt, cause);
    if error.raw_os_error() != Some(libc::EMFILE) {
        return error;
    }
    let limit = getrlimit(Resource::Nofile);
    let soft = limit.current.unwrap_or(u64::MAX);
    let hard = limit.maximum.unwrap_or(u64::MAX);
    let message = format!(
        "{attempt}: this process has reached its limit of {soft} open file descriptors (hard limit \
         {hard}), and each connection takes one"
    );
    Error::new(ErrorKind::SystemLimit, message)
        .with_limit("descriptors")
        .with_help(RAISE_DESCRIPTORS)
}

/// A non-blocking TCP socket of `address`'s family.
pub(crate) fn open(address: SocketAddr) -> Result<Socket> {
    Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
        .map_err(|cause| failure("cannot open a socket", cause))
}

/// An address with IPv4 in its plain form.
pub(crate) fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

pub(crate) fn ip_address(address: io::Result<SockAddr>) -> Option<SocketAddr> {
    address.ok()?.as_socket().map(canonical)
}

/// Makes a later `bind` to port 0 leave the choice of port to `connect`, which can then share
/// ports between peers and need not search for one that is wholly free.
pub(crate) fn defer_port(socket: &Socket) {
    // Failure costs only speed.
    try_set(socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
}

/// Turns pacing off for a connection within this host, where there is no link to congest. Under BBR its
/// timers would cost a sixth of the rate.
pub(crate) fn unpace_if_local(socket: &Socket) {
    let ends = ip_address(socket.local_addr()).zip(ip_address(socket.peer_addr()));
    if ends.is_some_and(|(own, peer)| own.ip() == peer.ip() || peer.ip().is_loopback()) {
        // Every kernel has Reno, and lets any user choose it. Failure costs only speed.
        let _ = socket.set_tcp_congestion(b"reno");
    }
}

/// Sets an option that the caller can do without, and says whether that worked.
fn try_set(socket: &Socket, level: libc::c_int, name: libc::c_int, value: libc::c_int) -> bool {
    // SAFETY: the option's value is an `int` that outlives the call.
    unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), 4) == 0 }
}

/// A receive buffer as the kernel counts it, with its overhead for each packet.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ReceiveMemory {
    /// `SK_MEMINFO_RMEM_ALLOC`: what unread bytes take.
    pub(crate) used: u32,
    /// `SK_MEMINFO_RCVBUF`: the most that they may take.
    pub(crate) limit: u32,
}

pub(crate) fn receive_memory(socket: &Socket) -> Option<ReceiveMemory> {
    let mut memory = ReceiveMemory::default();
    let mut len = size_of_val(&memory) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes, which are the first two words of its array.
    let status = unsafe {
        let at = (&raw mut memory).cast();
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_MEMINFO, at, &mut len)
    };
    // qemu-user gives only the first word. A limit of 0 would shrink the buffer until TCP stalls.
    (status == 0 && len as usize == size_of_val(&memory)).then_some(memory)
}

/// Locks the receive buffer at about `bytes`, and returns the size that the kernel has set.
pub(crate) fn set_receive_buffer(socket: &Socket, bytes: u32) -> Option<u32> {
    /// From Linux 5.14 on, this option takes a set of locks. Only SPARC numbers it differently.
    const SO_BUF_LOCK: libc::c_int = if cfg!(target_arch = "sparc64") { 0x51 } else { 72 };
    const SOCK_RCVBUF_LOCK: libc::c_int = 2;

    let set = |name, value| try_set(socket, libc::SOL_SOCKET, name, value);
    let size = || receive_memory(socket).map(|memory| memory.limit);
    // Both options below take a number of payload bytes, and the kernel adds its overhead.
    let payload = (bytes / 2) as libc::c_int;
    // `net.core.rmem_max` limits `SO_RCVBUF`, often to 416 KiB. But TCP also grows an unlocked
    // buffer to fit a low-water mark, up to `net.ipv4.tcp_rmem`, and keeps that size afterwards.
    let mut has_grown = false;
    if bytes > size()? && set(SO_BUF_LOCK, 0) {
        set(libc::SO_RCVLOWAT, payload);
        set(libc::SO_RCVLOWAT, 1);
        set(SO_BUF_LOCK, SOCK_RCVBUF_LOCK);
        // A tiny `tcp_rmem` must not keep a whole frame out. And TCP adds the overhead that it has
        // seen, which a peer can inflate with tiny segments.
        let size = size()?;
        has_grown = size >= (bytes / 2).min(256 << 10) && size / 2 <= bytes;
    }
    if !has_grown {
        set(libc::SO_RCVBUF, payload);
    }
    // The largest window that TCP offers follows the buffer only under TCP's own tuning.
    let size = size()?;
    try_set(socket, libc::IPPROTO_TCP, libc::TCP_WINDOW_CLAMP, size as libc::c_int);
    Some(size)
}

/// TCP's statistics. They are all zero if the kernel does not give them.
fn tcp_info(socket: &Socket) -> libc::tcp_info {
    // SAFETY: all zeros is a valid `tcp_info`, and the kernel writes at most `len` bytes of it.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let at = (&raw mut info).cast();
        let mut len = size_of_val(&info) as libc::socklen_t;
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, at, &mut len);
        info
    }
}

/// The most that this end has read in one round trip. TCP measures that for a locked buffer too.
pub(crate) fn bytes_per_round_trip(socket: &Socket) -> u32 {
    tcp_info(socket).tcpi_rcv_space
}

/// The MTU by which TCP sizes its packets, if it is resending one that is never acknowledged. That
/// tells a path that loses packets from a peer that does not read, whose host still answers.
pub(crate) fn mtu_while_resending(socket: &Socket) -> Option<u32> {
    let info = tcp_info(socket);
    (info.tcpi_retransmits >= 2).then_some(info.tcpi_pmtu)
}

/// The time since the kernel made a connection on which this end has sent nothing.
pub(crate) fn age(socket: &Socket) -> Duration {
    Duration::from_millis(tcp_info(socket).tcpi_last_data_sent.into())
}

#[inline]
pub(crate) fn send(socket: BorrowedFd<'_>, bytes: &[u8]) -> Result<usize, Errno> {
    rustix::net::send(socket, bytes, SendFlags::NOSIGNAL)
}

#[inline]
pub(crate) fn receive(socket: BorrowedFd<'_>, bytes: &mut [u8]) -> Result<usize, Errno> {
    rustix::net::recv(socket, bytes, RecvFlags::empty()).map(|(len, _)| len)
}

/// As [`receive`], but the bytes stay in the socket.
pub(crate) fn peek(socket: BorrowedFd<'_>, bytes: &mut [u8]) -> Result<usize, Errno> {
    rustix::net::recv(socket, bytes, RecvFlags::PEEK).map(|(len, _)| len)
}

/// Takes `count` bytes that a [`peek`] has shown out of the socket.
pub(crate) fn skip(socket: BorrowedFd<'_>, count: usize) -> Result<(), Errno> {
    // Only urgent data, which MPA does not have, can stop it early.
    if discard(socket, count)? == count { Ok(()) } else { Err(Errno::PROTO) }
}

fn message(pieces: &[libc::iovec]) -> libc::msghdr {
    // SAFETY: all zeros is a message with no address, data or control part.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = pieces.as_ptr().cast_mut();
    message.msg_iovlen = pieces.len() as _;
    message
}

fn outcome(count: isize) -> Result<usize, Errno> {
    usize::try_from(count)
        .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}

/// Gathers from memory that others may be changing, and so cannot be a slice.
///
/// # Safety
///
/// Every piece is readable.
pub(crate) unsafe fn send_pieces(
    socket: BorrowedFd<'_>,
    pieces: &[libc::iovec],
    flags: SendFlags,
) -> Result<usize, Errno> {
    let flags = (flags | SendFlags::NOSIGNAL).bits() as libc::c_int;
    // SAFETY: the caller vouches for the pieces.
    outcome(unsafe { libc::sendmsg(socket.as_raw_fd(), &message(pieces), flags) })
}

/// Scatters into memory that others may be using.
///
/// # Safety
///
/// Every piece is writable, and no Rust reference to it is in use.
pub(crate) unsafe fn receive_pieces(
    socket: BorrowedFd<'_>,
    pieces: &[libc::iovec],
) -> Result<usize, Errno> {
    // SAFETY: the caller vouches for the pieces, and the kernel does not change the list.
    outcome(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message(pieces), 0) })
}

/// Throws away up to `most` of the bytes that have arrived, without copying them.
pub(crate) fn discard(socket: BorrowedFd<'_>, most: usize) -> Result<usize, Errno> {
    // SAFETY: with `MSG_TRUNC`, TCP writes nothing to the buffer.
    outcome(unsafe { libc::recv(socket.as_raw_fd(), std::ptr::null_mut(), most, libc::MSG_TRUNC) })
}

/// A part of a socket's send queue.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Backlog {
    /// What has not left yet.
    Unsent,
    /// That, and what is in flight.
    Unacknowledged,
}

/// The bytes in a part of the send queue. A FIN counts as one.
pub(crate) fn backlog(socket: BorrowedFd<'_>, part: Backlog) -> usize {
    let request = match part {
        Backlog::Unsent => libc::SIOCOUTQNSD as _,
        Backlog::Unacknowledged => libc::TIOCOUTQ,
    };
    let mut bytes: libc::c_int = 0;
    // SAFETY: both requests store one `int`. After a failure it is still 0.
    unsafe { libc::ioctl(socket.as_raw_fd(), request, &raw mut bytes) };
    bytes as usize
}
