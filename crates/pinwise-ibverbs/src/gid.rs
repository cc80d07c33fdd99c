//! Chooses the GID that a direct connection sends from. It is given the table, and does no I/O.

use std::{cmp::Reverse, net::IpAddr};

use pinwise_verbs::{Error, ErrorKind, GidEntry, GidKind, Path, Result};

/// The entry of `table` that [`Path`] describes, or none where packets need no route header.
/// `source` is the source address of the route to the path's peer.
pub(crate) fn choose<'a>(
    table: &'a [GidEntry],
    needs_gid: bool,
    path: &Path,
    source: Option<IpAddr>,
) -> Result<Option<&'a GidEntry>> {
    if let Some(index) = path.gid_index {
        let entry = table.iter().find(|entry| entry.index == index);
        return entry.map(Some).ok_or_else(|| no_such_entry(table, index));
    }
    if !needs_gid {
        return Ok(None);
    }
    let routed = |entry: &GidEntry| Some(entry.gid.ip()) == source;
    // Where IPv6 is preferred to an IPv4 route, the GID should still be of that route's interface.
    let interface = table.iter().find(|e| routed(e)).and_then(|e| e.interface.as_ref());
    // The highest key wins, and earlier elements of it matter more.
    let best = table.iter().max_by_key(|entry| {
        let ip = entry.gid.ip();
        let link_local = match ip {
            IpAddr::V4(v4) => v4.is_link_local(),
            IpAddr::V6(v6) => v6.is_unicast_link_local(),
        };
        (
            path.prefer_ipv6 && ip.is_ipv6(),
            routed(entry),
            interface.is_some() && entry.interface.as_ref() == interface,
            ip.is_ipv4(),
            !link_local,
            entry.kind == GidKind::RoceV2,
            Reverse(entry.index),
        )
    });
    best.map(Some).ok_or_else(|| {
        Error::new(ErrorKind::NotFound, "its packets need a GID, and its table is empty")
            .with_help("bring its network interface up and give that an IP address")
    })
}

fn no_such_entry(table: &[GidEntry], index: u16) -> Error {
    let entries: Vec<_> =
        table.iter().map(|e| format!("{} ({}, {})", e.index, e.gid, e.kind)).collect();
    let error = Error::new(ErrorKind::NotFound, format!("it has no GID at index {index}"));
    if entries.is_empty() {
        return error;
    }
    error.with_help(format!("choose one of {}", entries.join(", ")))
}

#[cfg(test)]
mod tests {
    use GidKind::{InfiniBand, RoceV1, RoceV2};

    use super::*;

    fn table(entries: &[(&str, GidKind, &str)]) -> Vec<GidEntry> {
        let entry = |(index, &(ip, kind, interface)): (u16, &(&str, GidKind, &str))| {
            GidEntry::new(index, ip.parse::<IpAddr>().unwrap().into(), kind, Some(interface.into()))
        };
        (0..).zip(entries).map(entry).collect()
    }

    fn roce() -> Vec<GidEntry> {
        table(&[
            ("fe80::1", RoceV1, "eth0"),
            ("fe80::1", RoceV2, "eth0"),
            ("192.0.2.1", RoceV1, "eth0"),
            ("192.0.2.1", RoceV2, "eth0"),
            ("2001:db8::1", RoceV1, "eth0"),
            ("2001:db8::1", RoceV2, "eth0"),
            ("198.51.100.1", RoceV1, "eth0.7"),
            ("198.51.100.1", RoceV2, "eth0.7"),
            ("2001:db8:7::1", RoceV2, "eth0.7"),
        ])
    }

    fn pick(table: &[GidEntry], prefer_ipv6: bool, source: Option<&str>) -> u16 {
        let path = Path { prefer_ipv6, ..Path::default() };
        choose(table, true, &path, source.map(|ip| ip.parse().unwrap())).unwrap().unwrap().index
    }

    #[test]
    fn the_route_s_source_wins_as_roce_v2() {
        assert_eq!(pick(&roce(), false, Some("198.51.100.1")), 7);
        assert_eq!(pick(&roce(), false, Some("2001:db8::1")), 5);
        assert_eq!(pick(&roce(), false, Some("fe80::1")), 1);
        assert_eq!(pick(&roce()[..7], false, Some("198.51.100.1")), 6);
    }

    #[test]
    fn a_route_that_misses_the_device_leaves_perftest_s_order() {
        for source in [None, Some("127.0.0.1"), Some("2001:db8:9::1")] {
            assert_eq!(pick(&roce(), false, source), 3);
            assert_eq!(pick(&roce(), true, source), 5);
        }
        assert_eq!(pick(&roce()[..3], false, None), 2, "IPv4 matters more than the version");
        assert_eq!(pick(&roce()[..5], true, None), 4, "so does not being link-local");
        assert_eq!(pick(&roce()[..2], false, None), 1);
    }

    #[test]
    fn preferring_ipv6_keeps_to_the_route_s_interface() {
        assert_eq!(pick(&roce(), true, Some("198.51.100.1")), 8);
        assert_eq!(pick(&roce()[2..4], true, None), 3, "it is only a preference");
    }

    #[test]
    fn infiniband_uses_a_gid_only_when_required_or_told() {
        let table =
            table(&[("fe80::2:c903:0:1", InfiniBand, ""), ("fe80::2:c903:0:2", InfiniBand, "")]);
        let told = Path { gid_index: Some(1), ..Path::default() };
        assert_eq!(choose(&table, false, &Path::default(), None).unwrap(), None);
        assert_eq!(choose(&table, true, &Path::default(), None).unwrap(), Some(&table[0]));
        assert_eq!(choose(&table, false, &told, None).unwrap(), Some(&table[1]));
    }

    #[test]
    fn a_missing_entry_is_an_error_that_lists_the_others() {
        let path = Path { gid_index: Some(40), ..Path::default() };
        let error = choose(&roce(), true, &path, None).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotFound);
        assert!(error.help().unwrap().contains("3 (192.0.2.1, RoCE v2)"));
        assert!(choose(&[], true, &Path::default(), None).is_err());
    }
}
