//! Whom a served client may make the server talk to, and the place of another protocol's client.

use std::net::{IpAddr, SocketAddr};

use pinwise::{Cards, Device, Error, Features, Gid, LinkLayer, Result};
use pinwise_runtime::RuntimeConfig;

use super::config::refusal;
use crate::{Bench, Key, Monitor};

/// InfiniBand's LIDs from here on are multicast groups.
const FIRST_MULTICAST_LID: u16 = 0xc000;

/// The allow list, as it applies to the addresses that one client names.
#[derive(Clone, Debug)]
pub(crate) struct Confinement {
    pub(super) admission: RuntimeConfig,
    /// The address that the client has dialled.
    pub(super) local: IpAddr,
}

impl Confinement {
    fn admits(&self, ip: IpAddr) -> bool {
        let ip = ip.to_canonical();
        let is_broadcast = matches!(ip, IpAddr::V4(v4) if v4.is_broadcast());
        let is_one_host = !ip.is_multicast() && !ip.is_unspecified() && !is_broadcast;
        is_one_host && self.admission.admits(ip, self.local)
    }

    pub(crate) fn check(&self, ip: IpAddr) -> Result<()> {
        if self.admits(ip) {
            return Ok(());
        }
        let message = format!("a queue pair of the client is at {ip}, which is not admitted");
        Err(refusal(
            "allow",
            message,
            "add the network of the client's card to the server's --allow",
        ))
    }

    /// Checks the address in a client's key for the queue pair with this index, before anything is sent there.
    pub(crate) fn check_key(&self, bench: &Bench, index: usize, key: &Key) -> Result<()> {
        let link = bench.port_of(index).port.link;
        let ip = address_to_admit(&bench.device, link, key.lid, key.gid)?;
        ip.map_or(Ok(()), |ip| self.check(ip))
    }
}

/// The address that an allow list must admit before a port of `device` sends to a peer's LID and GID.
///
/// A LID and a link-local GID are no addresses that an allow list can hold. They lead no further
/// than the card's own link, where they are taken on trust. `soft` would dial them over TCP.
pub fn address_to_admit(
    device: &Device,
    link: LinkLayer,
    lid: u16,
    gid: Option<Gid>,
) -> Result<Option<IpAddr>> {
    let ip = gid.map(|gid| gid.ip());
    if link == LinkLayer::InfiniBand {
        if lid >= FIRST_MULTICAST_LID || ip.is_some_and(|ip| ip.is_multicast()) {
            return Err(Error::protocol("the peer names a multicast group"));
        }
        return Ok(None);
    }
    let on_card = !device.supports(Features::HOST_PROGRESS);
    match ip {
        Some(IpAddr::V6(v6)) if on_card && v6.is_unicast_link_local() => Ok(None),
        // Connecting fails without one.
        _ => Ok(ip),
    }
}

/// What a server gives the handler of [another protocol](super::ServerConfig::add_protocol).
#[derive(Debug)]
pub struct Guest {
    pub(super) peer: SocketAddr,
    pub(super) cards: Cards,
    pub(super) confinement: Confinement,
    pub(super) monitor: Monitor,
}

impl Guest {
    /// The client's address.
    pub fn peer(&self) -> SocketAddr {
        self.peer
    }

    /// The server's cards, charged to an owner whose cap is this client's share of the budget.
    pub fn cards(&self) -> &Cards {
        &self.cards
    }

    /// Whether the allow list admits an address that the client says to send to, or to accept from.
    pub fn admits(&self, ip: IpAddr) -> bool {
        self.confinement.admits(ip)
    }

    /// Whether the handler is to return, as the server is stopping or the client has had its time.
    pub fn is_stopped(&self) -> bool {
        self.monitor.check().is_err()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_list_admits_a_group_of_hosts() {
        let everyone = ["0.0.0.0/0", "::/0"].map(|network| network.parse().unwrap());
        let admission = RuntimeConfig::new().allow(everyone);
        let confinement = Confinement { admission, local: [192, 0, 2, 1].into() };
        assert!(confinement.admits("::ffff:192.0.2.2".parse().unwrap()));
        for ip in ["224.0.0.1", "::ffff:224.0.0.1", "ff02::1", "255.255.255.255", "0.0.0.0", "::"] {
            assert!(!confinement.admits(ip.parse().unwrap()), "{ip}");
        }
    }
}
