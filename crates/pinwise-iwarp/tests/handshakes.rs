//! Setting connections up with peers that are slow, strange or not pinwise.

mod support;

use std::{
    io::Read,
    sync::Mutex,
    time::{Duration, Instant},
};

use pinwise_verbs::*;
use support::{raw::*, *};

/// Two tests with hundreds of sockets each would together pass the usual limit on descriptors.
static CROWD: Mutex<()> = Mutex::new(());

fn quick() -> ConnectOptions {
    ConnectOptions { connect_timeout: Duration::from_millis(200), ..Default::default() }
}

/// An end that has dialled a peer which is not pinwise.
fn with_stranger() -> (End, Raw) {
    let mut end = End::new();
    let mut raw = Raw::dialled_by(&mut end, &ConnectOptions::default());
    raw.put(&mut end, &startup("MPA ID Rep Frame", false, true));
    raw.answer_empty_read(&mut end);
    assert!(matches!(until(|| end.try_event()), Event::Established { .. }));
    (end, raw)
}

#[test]
fn garbage_and_silent_sockets_do_not_keep_a_good_peer_out() {
    let _alone = CROWD.lock();
    let mut client = End::new();
    let mut server = End::new();
    let address = server.listen();
    let too_long = b"MPA ID Req Frame\0\x02\xff\xff";
    for garbage in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0; 100], too_long] {
        let mut raw = Raw::dial(address);
        raw.put(&mut server, garbage);
        assert_eq!(raw.take(&mut server, 1), None);
    }
    let mut silent: Vec<Raw> = (0..260).map(|_| Raw::dial(address)).collect();
    silent[0].put(&mut server, b"MPA ID");
    connect(&mut client, &mut server, address, &ConnectOptions::default());
    assert_eq!(silent[0].take(&mut server, 1), None);
}

#[test]
fn silent_sockets_grow_old_in_the_kernels_queue() {
    let _alone = CROWD.lock();
    let mut end = End::new();
    let address = end.listen();
    let _silent: Vec<Raw> = (0..300).map(|_| Raw::dial(address)).collect();
    let mut honest = std::net::TcpStream::connect(address).unwrap();
    std::io::Write::write_all(&mut honest, b"MPA ID Req Frame\0\x01\0\0").unwrap();
    std::thread::sleep(Duration::from_millis(1100));
    // These take far less than the second that the first 256 would get if it began now.
    let event = (0..200).find_map(|_| {
        std::thread::sleep(Duration::from_millis(1));
        end.try_event()
    });
    assert!(matches!(event, Some(Event::Request { .. })));
}

#[test]
fn a_request_may_come_a_byte_at_a_time_in_revision_1() {
    let mut end = End::new();
    let mut raw = Raw::dial(end.listen());
    for &byte in b"MPA ID Req Frame\x40\x01\0\x02hi".iter() {
        raw.put(&mut end, &[byte]);
    }
    let Event::Request { request, data, .. } = until(|| end.try_event()) else { panic!() };
    assert_eq!(data, b"hi");
    end.engine.accept(request, end.qp, b"ho", &quick()).unwrap();
    assert_eq!(raw.take(&mut end, 22).unwrap(), b"MPA ID Rep Frame\x40\x01\0\x02ho");
}

#[test]
fn markers_are_rejected() {
    let mut end = End::new();
    let mut raw = Raw::dial(end.listen());
    raw.put(&mut end, b"MPA ID Req Frame\x80\x01\0\0");
    assert_eq!(raw.take(&mut end, 20).unwrap(), b"MPA ID Rep Frame\x20\x01\0\0");
    assert!(end.try_event().is_none());
}

#[test]
fn a_dial_fails_on_silence_and_on_garbage() {
    let reply = startup("MPA ID Rep Frame", false, true);
    for (answer, kind, words) in [
        (&b""[..], ErrorKind::TimedOut, "after 200ms waiting for the peer to accept"),
        (&reply, ErrorKind::TimedOut, "200ms"),
        (b"SSH-2.0", ErrorKind::Protocol, "does not speak iWARP"),
    ] {
        let mut end = End::new();
        let options = if kind == ErrorKind::TimedOut { quick() } else { ConnectOptions::default() };
        let mut raw = Raw::dialled_by(&mut end, &options);
        raw.put(&mut end, answer);
        let cause = end.closed();
        assert!(cause.kind() == kind && cause.to_string().contains(words), "{cause:?}");
    }
}

#[test]
fn an_initiator_repeats_empty_writes_until_it_is_answered() {
    let mut end = End::new();
    let mut raw = Raw::dialled_by(&mut end, &ConnectOptions::default());
    raw.put(&mut end, &startup("MPA ID Rep Frame", false, true));
    assert_eq!(raw.expect(&mut end, 0)[6..], *b"pinwise\x01");
    raw.expect(&mut end, 1);
    assert!((0..3).all(|_| raw.expect(&mut end, 0).len() == 14));
    assert!(end.try_event().is_none());
}

#[test]
fn a_responder_holds_its_frames_for_an_initiator_that_stays_silent_but_not_for_ever() {
    let start = Instant::now();
    let mut end = End::new();
    let mut raw = Raw::initiator(&mut end, &ConnectOptions::default());
    end.post(1, Op::Send, &[]);
    raw.expect(&mut end, 3);
    assert!(start.elapsed() >= Duration::from_millis(500));
}

#[test]
fn immediate_data_completes_only_once_a_stranger_has_survived_it() {
    let (mut end, mut raw) = with_stranger();
    end.post(1, Op::WriteImmediate(Target::default(), 0x0102_0304), &[]);
    assert_eq!(raw.expect(&mut end, 8)[18..], [1, 2, 3, 4, 0, 0, 0, 0]);
    assert_eq!(end.try_completion(), None);
    raw.answer_empty_read(&mut end);
    assert_eq!(end.completion().status, Status::Success);
}

#[test]
fn a_stranger_without_the_extensions_is_reported_however_it_closes() {
    for terminate in [&b"\x02\x06\0\0"[..], b"\x20\x06\0\0", b""] {
        let at = Target::default();
        for (op, opcode, words) in
            [(Op::WriteImmediate(at, 1), 8, "immediate data"), (Op::FetchAdd(at, 1), 10, "atomics")]
        {
            let (mut end, mut raw) = with_stranger();
            end.post(1, op, &[end.memory(&[0; 8], Access::empty()).all()]);
            raw.expect(&mut end, opcode);
            if !terminate.is_empty() {
                raw.put(&mut end, &untagged(7, true, [0, 2, 1, 0], terminate));
            }
            drop(raw);
            assert_eq!(end.completion().status, Status::RemoteUnsupported);
            let cause = end.closed();
            assert_eq!(cause.kind(), ErrorKind::Unsupported);
            assert!(cause.to_string().contains(&format!("does not support {words}")), "{cause}");
        }
    }
}

#[test]
fn a_direct_dial_must_present_the_nonce() {
    let mut end = End::new();
    let path = Path { peer: Some([127, 0, 0, 1].into()), ..Path::default() };
    let (own, _) = end.engine.local_address(end.qp, &path).unwrap();
    end.engine
        .connect_direct(end.qp, &Address::new(1, own.gid, 5, 6), &Default::default())
        .unwrap();
    for (nonce, from, flags) in [(own.psn ^ 1, 6, 0x20), (own.psn, 7, 0x20), (own.psn, 6, 0)] {
        let mut raw = Raw::dial((own.gid.unwrap().ip(), own.lid).into());
        let words = [own.qp_number, nonce, 5, from].map(u32::to_be_bytes);
        raw.put(
            &mut end,
            &[b"MPA ID Req Frame\0\x01\0\x18pinwiseD", words.as_flattened()].concat(),
        );
        assert_eq!(raw.take(&mut end, 20).unwrap()[16], flags);
    }
    assert!(matches!(until(|| end.try_event()), Event::Established { .. }));
}

#[test]
fn only_the_mtu_option_caps_frames_and_not_the_peers_port() {
    for (mtu, payload) in [(None, 64_704), (Mtu::new(1024), 1024)] {
        let mut end = End::new();
        let path = Path { peer: Some([127, 0, 0, 1].into()), ..Path::default() };
        let (own, _) = end.engine.local_address(end.qp, &path).unwrap();
        let mut peer = Address::new(1, own.gid, 5, 6);
        peer.mtu = Some(Mtu::MAX);
        end.engine
            .connect_direct(end.qp, &peer, &ConnectOptions { mtu, ..Default::default() })
            .unwrap();
        let mut raw = Raw::dial((own.gid.unwrap().ip(), own.lid).into());
        let words = [own.qp_number, own.psn, 5, 6].map(u32::to_be_bytes);
        raw.put(
            &mut end,
            &[b"MPA ID Req Frame\0\x01\0\x18pinwiseD", words.as_flattened()].concat(),
        );
        raw.take(&mut end, 20).unwrap();
        raw.put(&mut end, &write(Target::default(), b""));
        end.post(1, Op::Send, &[end.memory(&vec![0; 70_000], Access::empty()).all()]);
        assert_eq!(raw.expect(&mut end, 3).len(), 18 + payload);
    }
}

#[test]
fn a_waiting_send_lets_the_engine_sleep_and_ends_if_its_sender_has_gone() {
    let mut end = End::new();
    let options = ConnectOptions { peer_timeout: Duration::from_secs(1), ..Default::default() };
    let mut raw = Raw::initiator(&mut end, &options);
    raw.put(&mut end, &[send(1, &[0; 40_000]), send(2, &[0; 40_000])].concat());
    until(|| {
        assert!(end.try_event().is_none());
        let wake = end.engine.arm(Wake::Any).unwrap();
        wake.is_none_or(|at| at > Instant::now() + Duration::from_secs(1)).then_some(())
    });
    assert!(raw.0.read(&mut [0]).is_err(), "the connection is still open");
    drop(raw);
    assert!(end.closed().to_string().contains("no receive was posted"));
}
