//! Connections from an address that the user carries, and the unreliable services.

use crate::harness::*;

cases! {
    either_end_may_go_first: DIRECT_CONNECT,
    the_gid_follows_the_route_or_the_choice: DIRECT_CONNECT,
    many_pairs_find_their_own_peers: DIRECT_CONNECT,
    reads_and_writes_work: DIRECT_CONNECT,
    unreliable_connections_send_and_write: DIRECT_CONNECT | UNRELIABLE_CONNECTED,
    datagrams_arrive_behind_a_header: DIRECT_CONNECT | UNRELIABLE_DATAGRAM,
}

fn route() -> Path {
    Path { peer: Some(ipv4()), ..Path::default() }
}

fn either_end_may_go_first() {
    for (first, sender) in [(A, A), (A, B), (B, A), (B, B)] {
        let mut rig = Rig::new();
        let addresses = rig.addresses(&route());
        for side in [first, 1 - first] {
            assert_eq!(addresses[side].qp_number, rig[side].qp.number);
            assert!(addresses[side].psn < 1 << 24);
            rig.aim(side, &addresses[1 - side], &options()).unwrap();
            rig.idle();
        }
        rig.established(A);
        rig.established(B);
        rig.message(sender, 5000);
        rig.message(1 - sender, 5000);
    }
}

fn the_gid_follows_the_route_or_the_choice() {
    let connect = |path: Path| {
        let mut rig = Rig::new();
        let a = rig[A].qp.id;
        let b = rig[B].qp.id;
        let (ours, chosen) = rig[A].engine.local_address(a, &path).unwrap();
        let (theirs, _) = rig[B].engine.local_address(b, &path).unwrap();
        assert_eq!(ours.gid, chosen.as_ref().map(|entry| entry.gid));
        rig.aim(A, &theirs, &options()).unwrap();
        rig.aim(B, &ours, &options()).unwrap();
        rig.established(A);
        rig.established(B);
        rig.exchange();
        assert_eq!(rig[A].endpoints().gid, chosen);
        chosen
    };
    let gids = gids();
    if port().link == LinkLayer::Ethernet {
        for ip in [ipv4(), ipv6()] {
            let routed = connect(Path { peer: Some(ip), ..Path::default() }).unwrap();
            assert!(routed.gid.ip() == ip && gids.contains(&routed), "{routed:?} for {ip}");
            assert_eq!(connect(Path { gid_index: Some(routed.index), ..route() }), Some(routed));
        }
        let mut end = End::new(|_, _| {});
        let mut choose = |path| {
            end.next_qp();
            end.engine.local_address(end.qp.id, &path).unwrap().1.unwrap().gid.ip()
        };
        assert!(choose(Path::default()).is_ipv4());
        assert!(choose(Path { prefer_ipv6: true, ..route() }).is_ipv6());
    } else {
        assert_eq!(
            connect(Path { gid_index: Some(gids[0].index), ..route() }),
            Some(gids[0].clone())
        );
    }

    let mut end = End::new(|_, _| {});
    let missing = Path { gid_index: Some(u16::MAX), ..route() };
    assert_kind(&end.engine.local_address(end.qp.id, &missing).unwrap_err(), ErrorKind::NotFound);
}

fn many_pairs_find_their_own_peers() {
    let mut rig = Rig::with(|_, spec| {
        spec.send_depth = 4;
        spec.recv_depth = 4;
    });
    let pairs: Vec<_> =
        (0..24).map(|_| (rig.addresses(&route()), [rig[A].next_qp(), rig[B].next_qp()])).collect();
    let forwards = pairs.iter().map(|pair| (A, pair));
    for (side, (addresses, qps)) in forwards.chain(pairs.iter().rev().map(|pair| (B, pair))) {
        rig[side].qp = qps[side];
        rig.aim(side, &addresses[1 - side], &options()).unwrap();
    }
    for (_, qps) in pairs {
        [rig[A].qp, rig[B].qp] = qps;
        rig.established(A);
        rig.established(B);
        rig.exchange();
    }
}

fn reads_and_writes_work() {
    let mut rig = Rig::new();
    rig.connect_directly(&options()).unwrap();
    rig.write_and_read_back(A, 70_000);
    rig.write_and_read_back(B, 70_000);
}

fn unreliable(kind: QpKind, tos: Option<u8>) -> Rig {
    let mut rig = Rig::with(|_, spec| spec.kind = kind);
    rig.connect_directly(&ConnectOptions { tos, ..ConnectOptions::default() }).unwrap();
    rig
}

/// Nothing is lost between two queue pairs of one port, a few packets at a time.
fn unreliable_connections_send_and_write() {
    let mut rig = unreliable(QpKind::Unreliable, None);
    let bytes = pattern(1, 10_000);
    let source = rig[A].local(&bytes);
    let sink = rig[B].exposed(&[0; 10_000], Access::WRITE);
    rig.run(A, Work::new(Op::Write(sink.target(0)), source.all()));
    rig.message(A, 10_000);
    assert_bytes(&sink.bytes(), &bytes);
    rig.message(B, 1);
}

fn datagrams_arrive_behind_a_header() {
    let mut rig = unreliable(QpKind::Datagram, Some(0x68));
    let mtu = port().mtu.bytes() as usize;
    for (from, len) in [(A, 1), (B, 100), (A, mtu), (B, 0)] {
        let bytes = pattern(1, mtu);
        let total = UD_HEADER_BYTES + len;
        let source = rig[from].local(&bytes);
        let sink = rig[1 - from].local(&vec![0; total]);
        let receive = rig[1 - from].expect(sink.all());
        rig.run(from, Work::send(source.span(0..len)));
        assert_eq!(rig.received(1 - from, receive).len as usize, total);
        assert_bytes(&sink.read(UD_HEADER_BYTES..total), &bytes[..len]);
        if rig[from].endpoints().gid.is_some_and(|entry| entry.kind == GidKind::RoceV2) {
            // The last 20 bytes of the space hold the IPv4 header, which shows the ToS on the wire.
            assert_eq!(sink.read(20..22), [0x45, 0x68]);
        }
    }
}
