//! The path of an id, and the attributes that take a QP along it.

use rustix::io::Errno;

use super::{Id, State, addresses::encode};
use crate::{
    card::{Link, gid_of},
    kernel::{
        Kernel, Result,
        abi::{
            cm::{PathRecord, QpAttributes, RouteResponse, UDP_QKEY},
            verbs::{AhAttributes, access, mask::*, qp_state},
        },
        drivers::active_mtu,
    },
};

/// What Linux's path gives on RoCE: 4.096 µs × 2^17.
const ACK_TIMEOUT: u8 = 17;
const HOP_LIMIT: u8 = 64;

/// The first PSN that an id's QP sends. Linux draws it at random.
pub(super) fn first_psn(number: u32) -> u32 {
    number.wrapping_mul(0x9e_3779) & 0xff_ffff
}

impl Kernel {
    pub(super) fn link_of(&self, id: &Id) -> Option<Link> {
        Some(self.setup.adapters[id.card?].card.link())
    }

    fn pkey_index(&self) -> u16 {
        self.setup.pkeys().len() as u16 - 1
    }

    /// The way to an id's peer, once that has been resolved.
    pub(super) fn path(&self, id: &Id) -> Option<AhAttributes> {
        let (remote, target) = id.remote?;
        let adapter = &self.setup.adapters[id.card?];
        let target = &self.setup.adapters[target];
        let mut path = AhAttributes { port_num: 1, dlid: target.lid(1), ..Default::default() };
        if adapter.card.link() == Link::Roce {
            let own = gid_of(id.local?.ip());
            // RoCE v2 is the default, and comes last.
            let index = adapter.gids(1).iter().rposition(|entry| entry.gid == own)?;
            path.is_global = 1;
            path.grh.dgid = gid_of(remote.ip());
            path.grh.sgid_index = index as u8;
            path.grh.hop_limit = HOP_LIMIT;
            path.grh.traffic_class = id.tos;
        } else {
            path.grh.dgid = target.gids(1)[0].gid;
        }
        Some(path)
    }

    pub(super) fn route(&self, id: &Id) -> RouteResponse {
        let mut route = RouteResponse {
            src_addr: encode(id.local),
            dst_addr: encode(id.remote.map(|(address, _)| address)),
            ibdev_index: u32::MAX,
            ..Default::default()
        };
        let Some(adapter) = id.card.map(|card| &self.setup.adapters[card]) else { return route };
        route.node_guid = adapter.guid();
        route.port_num = 1;
        route.ibdev_index = adapter.index as u32;
        let path = self.path(id).unwrap_or_default();
        route.ib_route[0] = PathRecord {
            dgid: path.grh.dgid,
            sgid: match (adapter.card.link(), id.local) {
                (Link::Roce, Some(local)) => gid_of(local.ip()),
                _ => adapter.gids(1)[0].gid,
            },
            dlid: path.dlid.to_be_bytes(),
            slid: adapter.lid(1).to_be_bytes(),
            reversible: 1,
            mtu: active_mtu(adapter.card).into(),
            pkey: self.setup.pkeys()[usize::from(self.pkey_index())].to_be_bytes(),
            hop_limit: path.grh.hop_limit,
            traffic_class: path.grh.traffic_class,
            numb_path: 1,
            ..Default::default()
        };
        let has_path = id.remote.is_some() && id.state != State::AddressResolved;
        route.num_paths = (has_path && adapter.card.link() != Link::Iwarp).into();
        route
    }

    /// What takes the QP of id `number` to `state`.
    pub(super) fn qp_attributes(&self, number: u32, state: u8) -> Result<QpAttributes> {
        let id = &self.ids[number];
        let card = self.setup.adapters[id.card.ok_or(Errno::INVAL)?].card;
        let offer = &id.offer;
        let is_negotiated = matches!(
            id.state,
            State::Confirming | State::Requested | State::Accepting | State::Established
        );
        let mut set = QpAttributes {
            qp_state: state.into(),
            pkey_index: self.pkey_index(),
            port_num: 1,
            ..Default::default()
        };
        set.qp_attr_mask = match state {
            _ if card.link() == Link::Iwarp => {
                set.qp_access_flags = access::REMOTE_WRITE | access::REMOTE_READ;
                if state == qp_state::RTS { PORT } else { STATE | ACCESS_FLAGS | PORT }
            }
            _ if id.is_datagram => {
                set.qkey = UDP_QKEY;
                STATE | PKEY_INDEX | PORT | QKEY
            }
            qp_state::INIT if id.state != State::Ended => {
                if is_negotiated {
                    set.qp_access_flags = access::REMOTE_WRITE;
                }
                if is_negotiated && offer.responder_resources != 0 {
                    set.qp_access_flags |= access::REMOTE_READ | access::REMOTE_ATOMIC;
                }
                STATE | ACCESS_FLAGS | PKEY_INDEX | PORT
            }
            qp_state::RTR if is_negotiated => {
                set.ah_attr = self.path(id).ok_or(Errno::INVAL)?;
                set.path_mtu = active_mtu(card).into();
                set.dest_qp_num = offer.qp_num;
                set.rq_psn = id.peer_psn;
                set.max_dest_rd_atomic = offer.responder_resources;
                // As in Linux, the RNR timer is left at 0, which is the longest: 655 ms.
                STATE | AV | PATH_MTU | DEST_QPN | RQ_PSN | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER
            }
            qp_state::RTS if is_negotiated => {
                set.sq_psn = first_psn(number);
                set.max_rd_atomic = offer.initiator_depth;
                set.timeout = id.ack_timeout.unwrap_or(ACK_TIMEOUT);
                set.retry_cnt = id.retry_count.min(7);
                set.rnr_retry = offer.rnr_retry_count.min(7);
                STATE | SQ_PSN | MAX_QP_RD_ATOMIC | TIMEOUT | RETRY_CNT | RNR_RETRY
            }
            _ => return Err(Errno::INVAL),
        };
        Ok(set)
    }
}
