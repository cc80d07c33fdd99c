//! How a client appears to the server's duplicate request cache (DRC).
//!
//! A server recognises a repeated call by its source address and port, its XID and its arguments. The
//! port from which an RDMA client reconnects is arbitrary, and with `nconnect` nothing tells its
//! connections apart. So the source port is a function of addresses alone, which also needs nothing to
//! be stored for a restart. **That function must not change between versions**, or calls that are
//! repeated across an upgrade run twice.

use std::{
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
};

use pinwise::Result;
use pinwise_rpc::{CallHeader, Decoder};

use crate::PROGRAM;

/// Where a call has the flavor of its credential.
const FLAVOR_AT: usize = 24;
const AUTH_NONE: [u8; 4] = 0_u32.to_be_bytes();
const AUTH_SYS: [u8; 4] = 1_u32.to_be_bytes();

/// What stands for one client host at the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Origin {
    pub(super) port: u16,
    /// Tells apart the hosts that have the same port.
    pub(super) id: u64,
}

impl Origin {
    /// `gateway` is the address that the client connects to. It keeps two gateways on one host from
    /// wanting the same ports.
    pub(super) fn new(client: IpAddr, gateway: SocketAddr, ports: &RangeInclusive<u16>) -> Self {
        let client = bits(client);
        let seed = mix(fold(bits(gateway.ip())) ^ u64::from(gateway.port()));
        // Neighbours get neighbouring ports, so a subnet no larger than the range has no collision.
        let count = ports.len() as u128;
        let offset = (client % count + u128::from(seed) % count) % count;
        Self { port: ports.start() + offset as u16, id: mix(fold(client) ^ seed) }
    }

    /// The XID under which the server sees `message`, whose own is `xid`.
    ///
    /// Two hosts that share a port and count from the same XID would else be answered from each other's
    /// cache entries. Other flavors keep theirs, since RPCSEC_GSS signs it.
    pub(super) fn xid(&self, xid: u32, message: &[u8]) -> u32 {
        match message.get(FLAVOR_AT..).and_then(<[u8]>::first_chunk) {
            Some(&AUTH_NONE | &AUTH_SYS) => xid ^ self.id as u32,
            _ => xid,
        }
    }
}

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

fn fold(bits: u128) -> u64 {
    mix(mix((bits >> 64) as u64) ^ bits as u64)
}

/// SplitMix64's finalizer. The standard library's hashes may change with the compiler.
fn mix(mut word: u64) -> u64 {
    word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

/// Whether only the server's DRC keeps a call from taking effect twice. What is unknown counts as such.
pub(super) fn needs_cache(call: CallHeader, mut args: Decoder<'_>) -> bool {
    match (call.program, call.version, call.procedure) {
        // NULL
        (_, _, 0) => false,
        // All but SETATTR (2), and WRITE (7) to LINK (15), may run any number of times.
        (PROGRAM, 3, procedure) => matches!(procedure, 2 | 7..=15),
        // Sessions have a reply cache of their own, and are bound to their connections.
        (PROGRAM, 4, _) => matches!(minor_version(&mut args), Ok(0)),
        _ => true,
    }
}

fn minor_version(compound: &mut Decoder<'_>) -> Result<u32> {
    let _tag = compound.opaque(usize::MAX)?;
    compound.u32()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use pinwise_rpc::Encode;

    use super::*;
    use crate::gateway::{PRIVILEGED_SOURCE_PORTS, SOURCE_PORTS};

    fn origin(client: &str, ports: &RangeInclusive<u16>) -> Origin {
        Origin::new(client.parse().unwrap(), "192.0.2.1:20049".parse().unwrap(), ports)
    }

    #[test]
    fn an_origin_is_the_same_in_every_version() {
        assert_eq!(
            origin("192.0.2.7", &SOURCE_PORTS),
            Origin { port: 61394, id: 0xb193_5355_62c4_a260 }
        );
        assert_eq!(
            origin("2001:db8::7", &PRIVILEGED_SOURCE_PORTS),
            Origin { port: 859, id: 0x201_1be2_d36a_69c9 }
        );
        assert_eq!(origin("::ffff:192.0.2.7", &SOURCE_PORTS), origin("192.0.2.7", &SOURCE_PORTS));
    }

    #[test]
    fn the_hosts_of_a_subnet_have_a_port_each() {
        for (ports, hosts) in [(SOURCE_PORTS, 4096), (PRIVILEGED_SOURCE_PORTS, 256)] {
            let port = |host| origin(&format!("198.18.{}.{}", host / 256, host % 256), &ports).port;
            let taken: HashSet<_> = (0..hosts).map(port).collect();
            assert_eq!(taken.len(), hosts);
            assert!(taken.iter().all(|port| ports.contains(port)));
        }
    }

    #[test]
    fn a_signed_call_keeps_its_xid() {
        let origin = origin("192.0.2.7", &SOURCE_PORTS);
        let xid = |flavor| origin.xid(5, Vec::new().raw(&[0; FLAVOR_AT]).u32(flavor));
        assert_eq!(xid(6), 5);
        assert_ne!(xid(1), 5);
    }

    #[test]
    fn changes_without_a_session_need_the_cache() {
        let needs = |version, procedure, args: &[u8]| {
            needs_cache(CallHeader::new(0, PROGRAM, version, procedure), Decoder::new(args))
        };
        let changes: Vec<_> = (0..22).filter(|&procedure| needs(3, procedure, &[])).collect();
        assert_eq!(changes, [2, 7, 8, 9, 10, 11, 12, 13, 14, 15]);
        let compound = |minor| needs(4, 1, Vec::new().opaque(b"tag").u32(minor));
        assert_eq!([0, 1, 2].map(compound), [true, false, false]);
    }
}
