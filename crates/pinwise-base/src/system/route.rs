//! Asks the kernel's routing table which local address reaches a peer. It sends no packet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

/// The source address of the route to `peer`, or `None` if there is no route.
pub fn route_source(peer: IpAddr) -> Option<IpAddr> {
    const DISCARD_PORT: u16 = 9;
    let peer = peer.to_canonical();
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    // Connecting a UDP socket only looks the route up.
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((peer, DISCARD_PORT)).ok()?;
    Some(socket.local_addr().ok()?.ip())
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
