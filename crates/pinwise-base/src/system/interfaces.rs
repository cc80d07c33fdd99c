//! This host's network interfaces: which IP version they offer, and what they tell of a failure to
//! connect or to listen. Nothing is sent.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use if_addrs::IfAddr;
use ipnet::IpNet;

use super::routed_address;
use crate::{Error, ErrorKind, text::printable};

/// One address of an interface.
struct Assigned {
    interface: String,
    /// The address, with the length of its subnet's prefix.
    address: IpNet,
    /// The interface is up and has a carrier.
    is_running: bool,
}

/// Empty if the kernel does not tell. IPv6's link-local addresses are left out.
fn assigned() -> Vec<Assigned> {
    let convert = |found: if_addrs::Interface| {
        let prefix = match &found.addr {
            IfAddr::V4(v4) => v4.prefixlen,
            IfAddr::V6(v6) => v6.prefixlen,
        };
        let address = IpNet::new(found.ip(), prefix).ok()?;
        Some(Assigned { is_running: found.is_oper_up(), interface: found.name, address })
    };
    if_addrs::get_if_addrs().unwrap_or_default().into_iter().filter_map(convert).collect()
}

/// This host's addresses, but for IPv6's link-local ones.
pub fn host_addresses() -> Vec<IpAddr> {
    assigned().iter().map(|it| it.address.addr()).collect()
}

/// `127.0.0.1`, or `::1` on a host that has only that.
pub fn loopback() -> IpAddr {
    let ipv4 = Ipv4Addr::LOCALHOST.into();
    let ipv6 = Ipv6Addr::LOCALHOST.into();
    let addresses = host_addresses();
    if !addresses.contains(&ipv4) && addresses.contains(&ipv6) { ipv6 } else { ipv4 }
}

/// The address that stands for all: `0.0.0.0`, or `::` where only IPv6 leads off the host.
///
/// `::` cannot serve for both, as the connection manager gives it no IPv4 peers on iWARP.
pub fn wildcard() -> IpAddr {
    wildcard_of(host_addresses())
}

/// The same for a host that had only these addresses.
pub fn wildcard_of(addresses: impl IntoIterator<Item = IpAddr>) -> IpAddr {
    let addresses = outward(addresses);
    let has_only_ipv6 = !addresses.is_empty() && addresses.iter().all(IpAddr::is_ipv6);
    if has_only_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() }
}

/// Those of `addresses` that lead off the host, or all if there are only loopback addresses.
pub fn outward(addresses: impl IntoIterator<Item = IpAddr>) -> Vec<IpAddr> {
    let (loopback, others): (Vec<_>, Vec<_>) = addresses.into_iter().partition(IpAddr::is_loopback);
    if others.is_empty() { loopback } else { others }
}

/// Puts `fault` before the message, unless an earlier call has done so.
fn blame(error: Error, fault: String, remedy: String) -> Error {
    if error.help() == Some(&remedy) { error } else { error.context(fault).with_help(remedy) }
}

fn blame_link(error: Error, down: &Assigned) -> Error {
    let name = printable(&down.interface);
    let remedy = format!(
        "bring it up with `ip link set {name} up`; if it is up, check its cable and the switch's port"
    );
    blame(error, format!("the link of {name} is down"), remedy)
}

/// The interface that would lead to `peer`, if its link is down. `source` is the route's address.
fn link_down(all: &[Assigned], peer: IpAddr, source: Option<IpAddr>) -> Option<&Assigned> {
    let routed = all.iter().find(|it| Some(it.address.addr()) == source);
    match routed {
        Some(routed) if !routed.is_running => Some(routed),
        Some(routed) if routed.address.contains(&peer) => None,
        // An interface that is set down loses its routes, and the default route takes their place.
        _ => all.iter().find(|it| !it.is_running && it.address.contains(&peer)),
    }
}

/// Adds the cause and the remedy to a failure to connect to `peer`, by TCP or by RDMA.
///
/// `if_refused` is the help where the peer's host answered that nothing listens. A fault of this
/// host replaces any other help. Errors that are not about reaching the peer stay as they are.
pub fn explain_unreachable(error: Error, peer: SocketAddr, if_refused: &str) -> Error {
    let errno = error.raw_os_error();
    if error.kind() == ErrorKind::Unreachable && errno == Some(libc::ECONNREFUSED) {
        return error.with_help(if_refused);
    }
    // The second is what `connect` says if the host has no address of the peer's IP version.
    let lacks_route = matches!(errno, Some(libc::ENETDOWN | libc::EADDRNOTAVAIL));
    if !lacks_route && !matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::TimedOut) {
        return error;
    }

    let ip = peer.ip().to_canonical();
    let source = routed_address(peer).map(|source| source.ip());
    if let Some(down) = link_down(&assigned(), ip, source) {
        return blame_link(error, down);
    }
    if source.is_none() {
        let remedy = "check the address, and that the interface for its network is up and has an \
            address: see `ip -brief address` and `ip route`";
        return blame(error, format!("this host has no route to {ip}"), remedy.into());
    }
    match errno {
        _ if error.help().is_some() => error,
        Some(libc::EHOSTUNREACH | libc::ENETUNREACH) => error.with_help(format!(
            "no host answers at {ip}: check the address, and that the host and its link are up"
        )),
        _ if error.kind() == ErrorKind::TimedOut || errno == Some(libc::ETIMEDOUT) => error
            .with_help(format!(
                "nothing came back from {ip}: check that the host and its link are up, that its \
                server is not stopped, and that no firewall drops the traffic"
            )),
        _ => error,
    }
}

/// Adds the cause and the remedy to a failure to bind to `local`, if the address is to blame.
pub fn explain_unbound(error: Error, local: IpAddr) -> Error {
    if !matches!(error.raw_os_error(), Some(libc::EADDRNOTAVAIL | libc::ENODEV)) {
        return error;
    }
    let local = local.to_canonical();
    let is_link_local = matches!(local, IpAddr::V6(v6) if v6.is_unicast_link_local());
    match assigned().iter().find(|it| it.address.addr() == local) {
        Some(holder) if !holder.is_running => blame_link(error, holder),
        None if !is_link_local && !local.is_unspecified() => error.with_help(format!(
            "no interface of this host has {local}: `ip -brief address` lists those that it has"
        )),
        _ => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_link_on_the_way_to_the_peer_is_blamed() {
        let all = [
            ("eth0", "192.0.2.1/24", true),
            ("rail0", "198.51.100.1/24", false),
            ("rail1", "198.51.100.2/24", true),
            ("docker0", "203.0.113.1/24", false),
        ]
        .map(|(interface, address, is_running)| Assigned {
            interface: interface.into(),
            address: address.parse().unwrap(),
            is_running,
        });
        for (peer, source, blamed) in [
            ("192.0.2.9", Some("192.0.2.1"), None),
            ("198.18.0.9", Some("192.0.2.1"), None),
            ("198.18.0.9", None, None),
            ("198.51.100.9", Some("198.51.100.2"), None),
            ("198.51.100.9", Some("198.51.100.1"), Some("rail0")),
            ("203.0.113.9", Some("192.0.2.1"), Some("docker0")),
            ("203.0.113.9", None, Some("docker0")),
        ] {
            let source = source.map(|source| source.parse().unwrap());
            let found = link_down(&all, peer.parse().unwrap(), source);
            assert_eq!(found.map(|it| &*it.interface), blamed, "{peer} from {source:?}");
        }
    }
}
