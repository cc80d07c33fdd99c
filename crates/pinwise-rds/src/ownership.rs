//! Which process owns an address.
//!
//! The owner listens on an abstract Unix socket that is named after the address. The kernel lets one
//! process do that, frees the name when it ends, and tells anyone who connects which process it is.

use std::{fs, io, net::IpAddr, os::fd::OwnedFd};

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use pinwise::{Error, ErrorKind, Result};
use pinwise_base::{system::abstract_sockets, text::printable};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

const PREFIX: &str = "pinwise-rds/";
const BACKLOG: i32 = 128;

fn socket(address: IpAddr) -> io::Result<(OwnedFd, SocketAddrUnix)> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let name = format!("{PREFIX}{}", address.to_canonical());
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    Ok((socket, SocketAddrUnix::new_abstract_name(name.as_bytes())?))
}

/// The owner's process and user. The process is 0 if it lies outside this one's namespace.
pub(crate) fn holder(address: IpAddr) -> Option<(u32, u32)> {
    let (socket, name) = socket(address).ok()?;
    net::connect(&socket, &name).ok()?;
    let holder = getsockopt(&socket, PeerCredentials).ok()?;
    Some((holder.pid().try_into().ok()?, holder.uid()))
}

/// The addresses that have an owner in this network namespace.
pub(crate) fn claimed() -> Result<Vec<IpAddr>> {
    let address = |name: &String| name.strip_prefix(PREFIX)?.parse().ok();
    Ok(abstract_sockets(PREFIX)?.iter().filter_map(address).collect())
}

/// Takes an address for as long as the result lives. Call [`drain_claim`] whenever that is readable.
pub(crate) fn claim(address: IpAddr) -> Result<OwnedFd> {
    let claimed = socket(address).and_then(|(socket, name)| {
        net::bind(&socket, &name)?;
        net::listen(&socket, BACKLOG)?;
        Ok(socket)
    });
    claimed.map_err(|cause| match cause.kind() {
        io::ErrorKind::AddrInUse => taken(address),
        _ => Error::os(format_args!("cannot claim {address}"), cause),
    })
}

/// Accepts and closes the connections of those who asked who the owner is, and says whether it could.
pub(crate) fn drain_claim(claim: &OwnedFd) -> bool {
    let failure = (0..BACKLOG).find_map(|_| net::accept_with(claim, SocketFlags::CLOEXEC).err());
    failure.is_none_or(|errno| errno == rustix::io::Errno::AGAIN)
}

fn taken(address: IpAddr) -> Error {
    let who = match holder(address) {
        Some((0, user)) => format!("a process of user {user} in another container"),
        Some((pid, user)) => {
            let command = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
            let command = printable(String::from_utf8_lossy(&command).trim_end());
            format!("process {pid} ({command}) of user {user}")
        }
        None => "a process that does not answer".into(),
    };
    Error::new(ErrorKind::AddressInUse, format!("{who} owns the RDS address {address}")).with_help(
        "one process owns an address and all of its ports; `pinwise rds ping` and `info` work through it",
    )
}

/// Explains a connection-manager port that is taken although no pinwise process owns the address.
pub(crate) fn port_taken(cause: Error, is_card: bool) -> Error {
    if is_card && fs::exists("/sys/module/rds_rdma").unwrap_or(false) {
        (cause.context("the kernel's RDS owns this host's addresses"))
            .with_help("unload it with `modprobe -r rds_rdma`")
    } else {
        (cause.context("a program other than pinwise has RDS's port"))
            .with_help("`rdma resource show cm_id` or `ss -ltnp` names it")
    }
}
