//! The entries of an allow list, and which addresses are this host's.
//!
//! Only `is_this_host` does I/O: it lists the host's interfaces.

use std::{fmt, net::IpAddr, str::FromStr};

use ipnet::IpNet;
use pinwise::{Error, Result};

/// A range of addresses to [allow](crate::RuntimeConfig::allow). It parses from `192.0.2.0/24`,
/// `fd00::/64`, or an address alone, which is a network of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Network(IpNet);

impl Network {
    /// The addresses that share their first `prefix` bits with `address`.
    pub fn new(address: IpAddr, prefix: u8) -> Result<Self> {
        (IpNet::new(address, prefix).map(Self))
            .map_err(|_| Error::invalid_input(format!("{address} has fewer than {prefix} bits")))
    }

    /// Whether `address` is in it. An IPv4 address matches in its own form and mapped into IPv6.
    pub fn contains(&self, address: IpAddr) -> bool {
        let mapped = match address {
            IpAddr::V4(v4) => v4.to_ipv6_mapped().into(),
            v6 => v6,
        };
        // `::/0` is not meant to take in IPv4, so only a network within the mapped range does.
        self.0.contains(&address.to_canonical())
            || self.0.network().to_canonical().is_ipv4() && self.0.contains(&mapped)
    }
}

/// Whether `peer`, which has dialled the address `local`, is on this host.
///
/// A card has no loopback address, so a local client comes from the address that it dials, or from
/// another of the host's. Those are looked up each time, as an address can move to another host.
pub(crate) fn is_this_host(peer: IpAddr, local: IpAddr) -> bool {
    let peer = peer.to_canonical();
    if peer.is_loopback() || peer == local.to_canonical() {
        return true;
    }
    // A link-local address of ours may also be a stranger's on another link.
    let is_peer = |ours: &if_addrs::Interface| ours.ip() == peer && !ours.is_link_local();
    if_addrs::get_if_addrs().is_ok_and(|interfaces| interfaces.iter().any(is_peer))
}

impl From<IpAddr> for Network {
    fn from(address: IpAddr) -> Self {
        Self(address.into())
    }
}

impl FromStr for Network {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim().replace(['[', ']'], "");
        (text.parse().map(Self).or_else(|_| text.parse::<IpAddr>().map(Self::from))).map_err(|_| {
            Error::invalid_input("not a network such as 192.0.2.0/24, 192.0.2.7 or fd00::/64")
        })
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
