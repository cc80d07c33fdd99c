//! Connects QPs without the connection manager, on InfiniBand and RoCE. The user carries each end's
//! address to the other, and `ibv_modify_qp` takes the QP through RTR to RTS.

use std::{
    hash::{BuildHasher, RandomState},
    io,
    time::{Duration, Instant},
};

use pinwise_base::system::route_source;
use pinwise_verbs::{
    Address, ConnectOptions, Error, ErrorKind, Features, GidEntry, LinkLayer, Mtu, Path, Port,
    PortState, QpId, QpKind, Result,
};

use super::{CardEngine, State};
use crate::{
    device::describe_port,
    gid, options,
    options::{ConnectMethod, Settings},
    sys::{Owned, verbs::*},
};

/// Queue pair numbers and sequence numbers have 24 bits.
const MAX_NUMBER: u32 = (1 << 24) - 1;
/// How long a choice of GID serves further queue pairs: reading a table takes a call per entry.
const CHOICE_LIFETIME: Duration = Duration::from_secs(1);
/// The IP time to live on RoCE v2.
const HOP_LIMIT: u8 = 255;

/// A port and the GID chosen on it for a path.
#[derive(Clone)]
pub(super) struct GidChoice {
    path: Path,
    made: Instant,
    port: Port,
    partition_keys: u16,
    gid: Option<GidEntry>,
}

/// One end of a direct connection that has yet to hear of the other.
#[derive(Clone)]
pub(super) struct LocalEnd {
    choice: GidChoice,
    psn: u32,
}

/// Where a UD queue pair's sends go.
pub(super) struct Destination {
    ah: Owned<Ah>,
    qp_number: u32,
    qkey: u32,
    pub(super) mtu: Mtu,
}

impl Destination {
    pub(super) fn ud(&self) -> Ud {
        Ud { ah: self.ah.raw(), remote_qpn: self.qp_number, remote_qkey: self.qkey }
    }
}

impl CardEngine {
    pub(super) fn choose_local(
        &mut self,
        id: QpId,
        path: &Path,
    ) -> Result<(Address, Option<GidEntry>)> {
        self.context
            .require(Features::DIRECT_CONNECT, "connections without the connection manager")
            .map_err(|error| error.with_help("connect through the connection manager"))?;
        self.require_new(id)?;
        let number = self.qp(id).control.port;
        let choice = self.choose(number, path).map_err(|error| {
            error.context(format!("cannot use port {number} of {}", self.context.name()))
        })?;
        let control = &mut self.qp_mut(id).control;
        // A random PSN keeps late packets of an earlier connection with this QPN from being taken.
        let psn = RandomState::new().hash_one(control.number) as u32 & MAX_NUMBER;
        let gid = choice.gid.clone();
        let mut address =
            Address::new(choice.port.lid, gid.as_ref().map(|e| e.gid), control.number, psn);
        address.mtu = Some(choice.port.mtu);
        control.endpoints.gid = gid.clone();
        control.state = State::Addressed(LocalEnd { choice, psn });
        Ok((address, gid))
    }

    fn choose(&mut self, number: u8, path: &Path) -> Result<GidChoice> {
        let serves = |last: &&GidChoice| {
            last.port.number == number
                && last.path == *path
                && last.made.elapsed() < CHOICE_LIFETIME
        };
        if let Some(last) = self.last_choice.as_ref().filter(serves) {
            return Ok(last.clone());
        }
        let attr = self.context.port_attr(number)?;
        let port = describe_port(number, &attr, self.context.info.transport);
        if port.state != PortState::Active {
            let help = match port.state {
                PortState::Down => "check its cable and network interface",
                _ => "check that a subnet manager is running",
            };
            let message = format!("it is {}", port.state);
            return Err(Error::new(ErrorKind::Unreachable, message).with_help(help));
        }
        let source = path.peer.and_then(route_source);
        let gid = gid::choose(&self.context.gids(number)?, port.needs_gid, path, source)?.cloned();
        let choice = GidChoice {
            path: *path,
            made: Instant::now(),
            port,
            partition_keys: attr.pkey_tbl_len,
            gid,
        };
        Ok(self.last_choice.insert(choice).clone())
    }

    pub(super) fn join(
        &mut self,
        id: QpId,
        peer: &Address,
        options: &ConnectOptions,
    ) -> Result<()> {
        self.context
            .require(Features::DIRECT_CONNECT, "connections without the connection manager")?;
        self.require_new(id)?;
        let control = &self.qp(id).control;
        let State::Addressed(local) = &control.state else {
            return Err(Error::invalid_input(
                "a direct connection starts by choosing this end's address",
            ));
        };
        let route_header = local.choice.gid.is_some() && peer.gid.is_some();
        options::check(
            options,
            ConnectMethod::Direct { kind: control.kind, route_header },
            self.context.name(),
        )?;
        let (mut attr, mtu) = path_attributes(local, peer, options)?;
        attr.pkey_index = options.pkey_index.unwrap_or(control.pkey_index);
        let settings = Settings::new(options, &self.context);
        settings.apply(&mut attr);
        // `apply` leaves this to the peer's CM message, and a direct connection has none.
        attr.rnr_retry = settings.rnr_retries;

        let endpoints = &mut self.qp_mut(id).control.endpoints;
        endpoints.mtu = Some(mtu);
        if !route_header {
            endpoints.gid = None;
        }
        match self.start(id, attr, mtu) {
            Ok(()) => self.establish(id, Vec::new()),
            // On RoCE the kernel looks for the peer's Ethernet address here.
            Err(cause) => {
                let attempt = format!("no RDMA route leads from {:?} to the peer", self.context);
                self.close(id, Error::os(attempt, cause).with_kind(ErrorKind::Unreachable));
            }
        }
        Ok(())
    }

    /// Takes a queue pair to the state in which it can send.
    pub(super) fn start(&mut self, id: QpId, mut attr: QpAttr, mtu: Mtu) -> io::Result<()> {
        const CONNECTED: i32 = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        let qp = &mut self.qps[id.0 as usize];
        let verbs = self.context.verbs;
        let (to_receive, to_send) = match qp.control.kind {
            QpKind::Reliable => (
                CONNECTED | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
                IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
            ),
            // A UD QP has no path of its own. Each send names an address handle.
            QpKind::Datagram => {
                // SAFETY: the domain outlives the handle.
                let ah = unsafe {
                    Owned::create(
                        || (verbs.ibv_create_ah)(qp.control.domain.pd.raw(), &mut attr.ah_attr),
                        verbs.ibv_destroy_ah,
                    )
                }?;
                let qp_number = attr.dest_qp_num;
                let qkey = qp.control.qkey;
                qp.control.destination = Some(Destination { ah, qp_number, qkey, mtu });
                (0, 0)
            }
            _ => (CONNECTED, 0),
        };
        let steps =
            [(IBV_QPS_RTR, to_receive | IBV_QP_PKEY_INDEX), (IBV_QPS_RTS, to_send | IBV_QP_SQ_PSN)];
        for (qp_state, mask) in steps {
            self.context.modify(qp, QpAttr { qp_state, ..attr }, IBV_QP_STATE | mask)?;
        }
        Ok(())
    }
}

/// Checks a peer's address against this end's, and returns the path between them and its MTU.
fn path_attributes(
    local: &LocalEnd,
    peer: &Address,
    options: &ConnectOptions,
) -> Result<(QpAttr, Mtu)> {
    let GidChoice { port, gid, partition_keys, .. } = &local.choice;
    let bad_peer =
        |flaw: &str| Err(Error::invalid_input(format!("cannot connect to {peer}: {flaw}")));
    // QPs 0 and 1 are reserved for management.
    if !(2..=MAX_NUMBER).contains(&peer.qp_number) || peer.psn > MAX_NUMBER {
        return bad_peer("its queue pair number or sequence number is out of range");
    }
    if port.link == LinkLayer::InfiniBand && peer.lid == 0 {
        return bad_peer("it has no LID, and this port is on InfiniBand");
    }
    let largest = peer.mtu.map_or(port.mtu, |mtu| mtu.min(port.mtu));
    let mtu = options.mtu.unwrap_or(largest);
    if mtu > largest {
        let asked = mtu.bytes();
        let limit = largest.bytes();
        let whose = if largest == port.mtu { "this port's" } else { "the peer's" };
        let message = format!("cannot use an MTU of {asked} bytes: {whose} is {limit}");
        return Err(Error::new(ErrorKind::DeviceLimit, message));
    }
    let pkey_index = options.pkey_index.unwrap_or(0);
    if pkey_index >= *partition_keys.max(&1) {
        let message = format!(
            "the port has no partition key {pkey_index}: it has {partition_keys}, counted from 0"
        );
        return Err(Error::invalid_input(message));
    }

    let mut ah_attr = AhAttr { dlid: peer.lid, port_num: port.number, ..AhAttr::default() };
    match (gid, peer.gid) {
        (Some(ours), Some(theirs)) => {
            if port.link == LinkLayer::Ethernet && ours.gid.ip().is_ipv4() != theirs.ip().is_ipv4()
            {
                let flaw = format!("this end's GID, {}, is of the other IP version", ours.gid);
                return bad_peer(&flaw)
                    .map_err(|e| e.with_help("choose GIDs of one version at both ends"));
            }
            let Ok(sgid_index) = ours.index.try_into() else {
                return Err(Error::invalid_input(format!(
                    "GID index {} is above 255, the last that can send",
                    ours.index
                )));
            };
            ah_attr.is_global = 1;
            ah_attr.grh.dgid.bytes = theirs.0;
            ah_attr.grh.sgid_index = sgid_index;
            ah_attr.grh.hop_limit = HOP_LIMIT;
            ah_attr.grh.traffic_class = options.tos.unwrap_or(0);
            ah_attr.grh.flow_label = options.flow_label.unwrap_or(0);
        }
        _ if port.needs_gid => return bad_peer("it has no GID, and this port's packets need one"),
        _ => {}
    }
    let attr = QpAttr {
        path_mtu: mtu.code().into(),
        dest_qp_num: peer.qp_number,
        rq_psn: peer.psn,
        sq_psn: local.psn,
        ah_attr,
        ..QpAttr::default()
    };
    Ok((attr, mtu))
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use pinwise_verbs::{Gid, GidKind};

    use super::*;

    fn gid(ip: &str) -> Gid {
        ip.parse::<IpAddr>().unwrap().into()
    }

    fn local(layer: LinkLayer, needs_gid: bool, ip: Option<&str>) -> LocalEnd {
        let mut port = Port::default();
        port.number = 2;
        port.link = layer;
        port.needs_gid = needs_gid;
        port.mtu = Mtu::default();
        let gid = ip.map(|ip| GidEntry::new(3, gid(ip), GidKind::RoceV2, None));
        let choice =
            GidChoice { path: Path::default(), made: Instant::now(), port, partition_keys: 1, gid };
        LocalEnd { choice, psn: 5 }
    }

    fn route(local: &LocalEnd, lid: u16, ip: Option<&str>) -> Result<AhAttr> {
        let peer = Address::new(lid, ip.map(gid), 17, 9);
        path_attributes(local, &peer, &ConnectOptions::default()).map(|(attr, _)| attr.ah_attr)
    }

    #[test]
    fn a_route_header_is_used_when_both_ends_have_a_gid_and_demanded_where_needed() {
        let plain = local(LinkLayer::InfiniBand, false, None);
        assert_eq!(route(&plain, 7, None).map(|ah| (ah.dlid, ah.is_global)).unwrap(), (7, 0));
        assert!(route(&plain, 0, None).is_err());

        let demanding = local(LinkLayer::InfiniBand, true, Some("fe80::1"));
        let ah = route(&demanding, 7, Some("fe80::2")).unwrap();
        assert_eq!((ah.is_global, ah.port_num, ah.grh.sgid_index), (1, 2, 3));
        assert_eq!(ah.grh.dgid.bytes, gid("fe80::2").0);
        assert!(route(&demanding, 7, None).is_err());

        let roce = local(LinkLayer::Ethernet, true, Some("192.0.2.1"));
        assert!(route(&roce, 0, Some("192.0.2.2")).is_ok());
        assert!(route(&roce, 0, Some("2001:db8::2")).is_err());
    }

    #[test]
    fn the_mtu_is_the_smaller_end_s_and_is_never_raised() {
        let mtu = |peer_bytes, asked| {
            let mut peer = Address::new(7, None, 17, 9);
            peer.mtu = Mtu::new(peer_bytes);
            let options = ConnectOptions { mtu: Mtu::new(asked), ..Default::default() };
            let path = path_attributes(&local(LinkLayer::InfiniBand, false, None), &peer, &options);
            path.map(|(_, mtu)| mtu.bytes()).ok()
        };
        assert_eq!(
            [mtu(0, 0), mtu(4096, 0), mtu(512, 0), mtu(0, 256)],
            [1024, 1024, 512, 256].map(Some)
        );
        assert_eq!([mtu(4096, 2048), mtu(512, 1024)], [None, None]);
    }
}
