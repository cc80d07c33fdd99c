//! Asks the kernel's routing table, and hears of changes to this host's addresses. Nothing is sent.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::{
    io::Errno,
    net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType, netlink::SocketAddrNetlink},
};

use crate::{Error, Result};

/// The source address of the route to `peer`, if there is a route.
pub fn route_source(peer: IpAddr) -> Option<IpAddr> {
    routed_address(SocketAddr::new(peer, 0)).map(|source| source.ip())
}

/// As [`route_source`], with port 0 and with the interface of a link-local address.
pub fn routed_address(mut peer: SocketAddr) -> Option<SocketAddr> {
    const DISCARD_PORT: u16 = 9;
    peer.set_ip(peer.ip().to_canonical());
    peer.set_port(DISCARD_PORT);
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    // Connecting a UDP socket only looks the route up.
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(peer).ok()?;
    let mut source = socket.local_addr().ok()?;
    source.set_port(0);
    Some(source)
}

/// A netlink socket that is readable once an IP address of this host has come or gone. The kernel
/// puts its message there before the change returns.
#[derive(Debug)]
pub struct AddressWatch(OwnedFd);

impl AddressWatch {
    /// Watches from now on.
    pub fn new() -> Result<Self> {
        /// `RTMGRP_IPV4_IFADDR` and `RTMGRP_IPV6_IFADDR`.
        const GROUPS: u32 = 0x10 | 0x100;
        let open = || {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
            net::bind(&socket, &SocketAddrNetlink::new(0, GROUPS))?;
            Ok(Self(socket))
        };
        open().map_err(|errno: Errno| Error::os("cannot watch this host's addresses", errno))
    }

    /// Takes the news, and says whether there was any.
    pub fn take_any(&self) -> bool {
        self.take(|_| true)
    }

    /// Takes the news, and says whether `ip` may have been removed from an interface.
    pub fn take_removal(&self, ip: IpAddr) -> bool {
        const RTM_DELADDR: u16 = 21;
        let octets = match ip {
            IpAddr::V4(v4) => v4.octets().to_vec(),
            IpAddr::V6(v6) => v6.octets().to_vec(),
        };
        // The type follows the header's length, and attributes start at multiples of 4 bytes.
        self.take(|message| {
            message.get(4..6) == Some(&RTM_DELADDR.to_ne_bytes())
                && message.windows(octets.len()).step_by(4).any(|bytes| bytes == octets)
        })
    }

    fn take(&self, matters: impl Fn(&[u8]) -> bool) -> bool {
        let mut found = false;
        let mut message = [0; 256];
        loop {
            match net::recv(&self.0, &mut message[..], RecvFlags::empty()) {
                Ok((len, _)) => found |= matters(&message[..len]),
                // It stands for messages that did not fit.
                Err(Errno::NOBUFS) => found = true,
                Err(_) => return found,
            }
        }
    }
}

impl AsFd for AddressWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_routing_table_is_asked_for_either_spelling_of_ipv4() {
        for peer in ["127.0.0.1", "::ffff:127.0.0.1"] {
            assert_eq!(route_source(peer.parse().unwrap()), Some(Ipv4Addr::LOCALHOST.into()));
        }
    }
}
