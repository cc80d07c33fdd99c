//! Which addresses an engine names, and which of its own it pairs with a peer's.
//!
//! Only [`Host::survey`] does I/O: it lists the host's interfaces.

use std::net::{IpAddr, SocketAddr};

use if_addrs::IfAddr;
use pinwise::{Cards, Error, ErrorKind, Result};
use pinwise_base::system::{outward, wildcard_of};
use pinwise_runtime::Network;

/// A way to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rail {
    /// Without one, the route chooses the card.
    pub(crate) source: Option<IpAddr>,
    pub(crate) peer: SocketAddr,
}

struct Interface {
    ip: IpAddr,
    subnet: Network,
    /// A card of the engine has it, and a peer can dial it.
    is_usable: bool,
}

/// This host's addresses, as they were when the engine started.
pub(crate) struct Host {
    interfaces: Vec<Interface>,
    /// Those that the engine listens on.
    pub(crate) sources: Vec<IpAddr>,
    has_cards: bool,
}

impl Host {
    pub(crate) fn survey(cards: &Cards, has_cards: bool) -> Result<Self> {
        cards.check_connection_manager()?;
        let found = if_addrs::get_if_addrs();
        let found = found.map_err(|cause| Error::os("cannot list the host's addresses", cause))?;
        let mut interfaces = Vec::new();
        for interface in found {
            let prefix = match &interface.addr {
                IfAddr::V4(v4) => v4.prefixlen,
                IfAddr::V6(v6) => v6.prefixlen,
            };
            let ip = interface.ip();
            // A card has no loopback address, though the connection manager binds to one.
            let is_dialled = !(interface.is_link_local() || has_cards && ip.is_loopback());
            let is_usable = is_dialled && cards.has_address(ip);
            interfaces.push(Interface { ip, subnet: Network::new(ip, prefix)?, is_usable });
        }
        Ok(Self { interfaces, sources: Vec::new(), has_cards })
    }

    /// The wildcard to listen on by default: IPv4's, unless only IPv6 leads off the host.
    pub(crate) fn wildcard(&self) -> SocketAddr {
        SocketAddr::new(wildcard_of(self.usable(true).chain(self.usable(false))), 0)
    }

    fn usable(&self, is_ipv4: bool) -> impl Iterator<Item = IpAddr> {
        let usable = self.interfaces.iter().filter(|interface| interface.is_usable);
        usable.map(|interface| interface.ip).filter(move |ip| ip.is_ipv4() == is_ipv4)
    }

    /// The addresses at which a listener is reached. A wildcard is loopback only if there is no other.
    pub(crate) fn expand(&self, bound: SocketAddr) -> Result<Vec<SocketAddr>> {
        if !bound.ip().is_unspecified() {
            return Ok(vec![bound]);
        }
        let ips = outward(self.usable(bound.is_ipv4()));
        if ips.is_empty() {
            let message = format!("cannot listen on {}: no card has such an address", bound.ip());
            return Err(Error::new(ErrorKind::NotFound, message).with_help(
                "give the card's network interface an IP address; see `pinwise doctor`",
            ));
        }
        Ok(ips.into_iter().map(|ip| SocketAddr::new(ip, bound.port())).collect())
    }

    fn is_own(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.interfaces.iter().any(|interface| interface.ip == ip)
    }

    /// Whether a peer with these addresses may be on this host.
    pub(crate) fn may_hold(&self, addresses: &[SocketAddr]) -> bool {
        addresses.iter().all(|address| self.is_own(address.ip()))
    }

    fn are_neighbours(&self, source: IpAddr, peer: IpAddr) -> bool {
        let holds = |it: &Interface| it.subnet.contains(source) && it.subnet.contains(peer);
        self.interfaces.iter().any(holds)
    }

    /// The rails to a peer: one to each of its addresses, and one from each card that is left over.
    pub(crate) fn rails(&self, addresses: &[SocketAddr]) -> Vec<Rail> {
        let mut peers = addresses.to_vec();
        // Another host may have an address that this one has too, as that of a container bridge.
        if !self.may_hold(addresses) {
            peers.retain(|peer| !self.is_own(peer.ip()));
        }
        let mut rails: Vec<Rail> = Vec::new();
        for &peer in &peers {
            // Cards in one subnet all have the same route, so they must be told apart by their sources.
            let near =
                self.sources.iter().filter(|&&source| self.are_neighbours(source, peer.ip()));
            let uses =
                |&source: &IpAddr| rails.iter().filter(|it| it.source == Some(source)).count();
            rails.push(Rail { source: near.copied().min_by_key(uses), peer });
        }
        if !self.has_cards || self.sources.len() < 2 {
            return rails;
        }
        for &source in &self.sources {
            if rails.iter().any(|rail| rail.source == Some(source)) {
                continue;
            }
            let rank = |peer: &SocketAddr| {
                let uses = rails.iter().filter(|rail| rail.peer == *peer).count();
                (!self.are_neighbours(source, peer.ip()), uses)
            };
            let alike = peers.iter().copied().filter(|peer| peer.is_ipv4() == source.is_ipv4());
            if let Some(peer) = alike.min_by_key(rank) {
                rails.push(Rail { source: Some(source), peer });
            }
        }
        rails
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(has_cards: bool, interfaces: &[&str]) -> Host {
        let interface = |text: &&str| {
            let ip = text.split('/').next().unwrap().parse().unwrap();
            Interface { ip, subnet: text.parse().unwrap(), is_usable: true }
        };
        let interfaces: Vec<_> = interfaces.iter().map(interface).collect();
        Host { sources: interfaces.iter().map(|it| it.ip).collect(), interfaces, has_cards }
    }

    fn rails(host: &Host, peers: &[&str]) -> Vec<String> {
        let peers: Vec<_> =
            peers.iter().map(|ip| SocketAddr::new(ip.parse().unwrap(), 1)).collect();
        let show = |rail: Rail| {
            let source = rail.source.map_or("route".into(), |source| source.to_string());
            format!("{source} {}", rail.peer.ip())
        };
        host.rails(&peers).into_iter().map(show).collect()
    }

    #[test]
    fn cards_in_one_subnet_each_get_a_rail() {
        let host = host(true, &["192.0.2.1/24", "192.0.2.2/24"]);
        let two = rails(&host, &["192.0.2.8", "192.0.2.9"]);
        assert_eq!(two, ["192.0.2.1 192.0.2.8", "192.0.2.2 192.0.2.9"]);
        assert_eq!(rails(&host, &["192.0.2.8"]), ["192.0.2.1 192.0.2.8", "192.0.2.2 192.0.2.8"]);
    }

    #[test]
    fn subnets_pair_whatever_their_order() {
        let host = host(true, &["192.0.2.1/24", "198.51.100.1/24"]);
        let paired = rails(&host, &["198.51.100.9", "192.0.2.9"]);
        assert_eq!(paired, ["198.51.100.1 198.51.100.9", "192.0.2.1 192.0.2.9"]);
    }

    #[test]
    fn an_address_that_both_hosts_have_is_no_rail() {
        let host = host(false, &["192.0.2.1/24", "198.51.100.1/24"]);
        assert_eq!(rails(&host, &["203.0.113.9", "198.51.100.1"]), ["route 203.0.113.9"]);
        assert_eq!(rails(&host, &["198.51.100.1"]), ["198.51.100.1 198.51.100.1"]);
    }

    #[test]
    fn a_wildcard_is_loopback_only_if_there_is_nothing_else() {
        let any = "0.0.0.0:7".parse().unwrap();
        let expand = |interfaces| host(false, interfaces).expand(any).unwrap()[0].to_string();
        assert_eq!(expand(&["127.0.0.1/8", "192.0.2.1/24"]), "192.0.2.1:7");
        assert_eq!(expand(&["127.0.0.1/8"]), "127.0.0.1:7");
        assert!(host(false, &["127.0.0.1/8", "2001:db8::1/64"]).wildcard().is_ipv6());
    }
}
