//! Says why a queue pair has the GID that it has. A wrong GID is the commonest reason why RoCE does not
//! work, or takes another path than the one that was to be tested.

use std::net::IpAddr;

use pinwise::{GidEntry, GidKind, LinkLayer};

use crate::Settings;

/// `source` is the source address of the route to `peer`.
pub(crate) fn gid_reason(
    settings: &Settings,
    chosen: &GidEntry,
    peer: IpAddr,
    source: Option<IpAddr>,
) -> String {
    let ip = chosen.gid.ip();
    if settings.gid_index.is_some() {
        "-x names it".into()
    } else if settings.connection_manager {
        format!("the connection manager chose it for the route to {peer}")
    } else if chosen.kind == GidKind::InfiniBand {
        let forced = settings.link == Some(LinkLayer::Ethernet);
        if forced { "--force-link asks for one" } else { "the port's packets need one" }.into()
    } else if source == Some(ip) {
        format!("it is the source address of the route to {peer}")
    } else if settings.prefer_ipv6 && ip.is_ipv6() {
        "--ipv6 asks for an IPv6 one".into()
    } else {
        format!(
            "the route to {peer} has none of this port's addresses, and this is its best; -x names another"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Options;

    #[test]
    fn a_route_that_misses_the_port_is_pointed_out() {
        let settings = Settings::new("write-bw".parse().unwrap(), &Options::default()).unwrap();
        let [own, other, peer] = [1, 2, 3].map(|last| IpAddr::from([192, 0, 2, last]));
        let entry = GidEntry::new(3, own.into(), GidKind::RoceV2, None);
        let reason = |source| gid_reason(&settings, &entry, peer, Some(source));
        assert_eq!(reason(own), "it is the source address of the route to 192.0.2.3");
        assert!(reason(other).contains("none of this port's addresses"));
    }
}
