//! Datagrams (UD), and the route header that their receives start with.

use std::net::Ipv6Addr;

use super::{
    Setback,
    keys::Source,
    receives::Notice,
    requests::{Done, mtu_bytes},
    wqe::{Request, Segments},
};
use crate::{
    card::{GidEntry, Link},
    kernel::{
        Kernel, Result,
        abi::{
            mlx5::{AddressVector, Syndrome},
            verbs::kind,
        },
        drivers::active_mtu,
    },
    state::Route,
};

const HEADER_BYTES: usize = 40;
/// What stands in the header's bytes that a card leaves undefined.
const UNDEFINED: u8 = 0xdb;
/// In a request's Q_Key: send the QP's own.
const OWN_QKEY: u32 = 1 << 31;
/// In a CQE's `flags_rqpn`.
const HAS_HEADER: u32 = 1 << 28;
/// The protocols that follow a route header: UDP on RoCE v2, and else InfiniBand's transport.
const UDP: u8 = 17;
const TRANSPORT: u8 = 0x1b;

fn route(vector: &AddressVector, link: Link) -> Route {
    let word = vector.grh_gid_fl.get();
    let is_roce = link == Link::Roce;
    Route {
        is_global: is_roce || word >> 30 != 0,
        dgid: vector.rgid,
        sgid_index: (word >> 20) as u8,
        flow_label: word & 0xf_ffff,
        hop_limit: vector.hop_limit,
        traffic_class: vector.tclass,
        dlid: vector.rlid.get(),
        sl: if is_roce { 0 } else { vector.stat_rate_sl & 0xf },
    }
}

/// The header of a datagram of `len` bytes. An IPv4 header takes only its second half.
fn header(source: GidEntry, route: &Route, len: u16) -> [u8; HEADER_BYTES] {
    let mut header = [UNDEFINED; HEADER_BYTES];
    if !route.is_global {
        return header;
    }
    // The transport's two headers and its checksum, and before them UDP's header.
    let payload = len.next_multiple_of(4) + 24 + if source.is_roce_v2 { 8 } else { 0 };
    if source.is_roce_v2 && Ipv6Addr::from(source.gid).to_ipv4_mapped().is_some() {
        let [high, low] = (20 + payload).to_be_bytes();
        let fixed =
            [0x45, route.traffic_class, high, low, 0, 0, 0x40, 0, route.hop_limit, UDP, 0, 0];
        let mut ip = [&fixed[..], &source.gid[12..], &route.dgid[12..]].concat();
        let sum: u32 = ip.chunks(2).map(|b| u32::from(u16::from_be_bytes([b[0], b[1]]))).sum();
        let sum = (sum & 0xffff) + (sum >> 16);
        ip[10..12].copy_from_slice(&(!((sum + (sum >> 16)) as u16)).to_be_bytes());
        header[20..].copy_from_slice(&ip);
        return header;
    }
    let first = 6 << 28 | u32::from(route.traffic_class) << 20 | route.flow_label;
    header[..4].copy_from_slice(&first.to_be_bytes());
    header[4..6].copy_from_slice(&payload.to_be_bytes());
    header[6] = if source.is_roce_v2 { UDP } else { TRANSPORT };
    header[7] = route.hop_limit;
    header[8..24].copy_from_slice(&source.gid);
    header[24..].copy_from_slice(&route.dgid);
    header
}

impl Kernel {
    pub(super) fn send_datagram(
        &mut self,
        number: u32,
        request: &Request,
        mut segments: Segments<'_>,
    ) -> Result<Done, Setback> {
        let qp = &self.qps[number];
        let adapter = &self.setup.adapters[qp.card];
        let vector: AddressVector = segments.take()?;
        let route = route(&vector, adapter.card.link());
        let port = qp.attributes.port_num;
        let source = adapter.gids(port).get(usize::from(route.sgid_index)).copied();
        let source = source.ok_or(Syndrome::LocalOperation)?;
        let data = self.gather(qp.pd, segments.payload()?)?;
        let len = data.len();
        if len > mtu_bytes(active_mtu(adapter.card)) {
            return Err(Syndrome::LocalLength.into());
        }
        let data = self.load(&data, 0, len).map_err(|_| Syndrome::LocalProtection)?;

        let qkey = vector.key[0].get();
        let qkey = if qkey & OWN_QKEY != 0 { qp.attributes.qkey } else { qkey };
        let target = vector.dqp_dct.get() & 0xff_ffff;
        let arrives = self.qps.get(target).is_some_and(|peer| {
            peer.kind == kind::UD
                && peer.is_receiving()
                && Self::share_partition(qp, peer)
                && peer.attributes.qkey == qkey
                && self.leads(qp, &route, peer)
        });
        let flags = u32::from(route.sl) << 24 | if route.is_global { HAS_HEADER } else { 0 };
        let sender = (flags | number, adapter.lid(port));
        if arrives && self.has_receive(target).unwrap_or(false) {
            let packet = [&header(source, &route, len as u16)[..], &data].concat();
            let notice = Notice { sender, ..request.notice().unwrap_or_default() };
            // Nothing tells the sender what became of it.
            let _ = self.deliver(target, &Source::Bytes(packet), notice);
        }
        Ok(Done { len, ..Done::default() })
    }
}
