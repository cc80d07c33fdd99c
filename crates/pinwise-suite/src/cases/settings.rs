//! The options of a connection.

use std::time::Duration;

use crate::harness::*;

cases! {
    each_works_or_is_unsupported,
    each_works_or_is_unsupported_directly: DIRECT_CONNECT,
    tos_and_service_level_reach_the_socket: HOST_PROGRESS,
    one_out_of_range_is_an_error,
    depths_step_down,
    a_small_mtu_carries_large_messages: DIRECT_CONNECT,
    either_end_may_ask_for_crc: OPTIONAL_CRC,
    retries_end_when_the_peer_is_silent: DIRECT_CONNECT,
    a_silent_program_times_out_only_under_work: KEEPALIVE | HOST_PROGRESS,
}

/// Tries each setting. Only those that the contract does not promise here may be unsupported.
fn try_each(direct: bool) {
    // A kernel iWARP device leaves timers and priorities to its TCP.
    let own_transport = is_infiniband() || has(Features::HOST_PROGRESS);
    let direct_card = direct && is_infiniband();
    let has_packets = !has(Features::SHARED_MEMORY);
    let settings = [
        (own_transport && has_packets, ConnectOptions { tos: Some(0x68), ..options() }),
        (
            direct_card || has(Features::HOST_PROGRESS) && has_packets,
            ConnectOptions { service_level: Some(3), ..options() },
        ),
        (own_transport, ConnectOptions { ack_timeout: Some(20), ..options() }),
        (own_transport, ConnectOptions { retries: Some(5), ..options() }),
        (has(Features::RNR_RETRY), ConnectOptions { rnr_retries: Some(6), ..options() }),
        (has(Features::RNR_RETRY), ConnectOptions { rnr_timer: Some(1), ..options() }),
        (direct_card, ConnectOptions { pkey_index: Some(0), ..options() }),
        (direct_card, ConnectOptions { flow_label: Some(0xf_1234), ..options() }),
        (direct, ConnectOptions { mtu: Mtu::new(512), ..options() }),
    ];
    for (promised, options) in settings {
        let mut rig = Rig::new();
        let result = if direct {
            rig.connect_directly(&options)
        } else {
            rig.connect_with(&options, &options)
        };
        match result {
            Ok(()) => rig.exchange(),
            Err(error) => {
                assert!(!promised, "{options:?}: {error}");
                assert_kind(&error, ErrorKind::Unsupported);
            }
        }
    }
}

fn each_works_or_is_unsupported() {
    try_each(false);
}

fn each_works_or_is_unsupported_directly() {
    try_each(true);
}

fn tos_and_service_level_reach_the_socket() {
    let marked =
        |tos, level| ConnectOptions { tos: Some(tos), service_level: Some(level), ..options() };
    for ip in [ipv4(), ipv6()] {
        let mut rig = Rig::new();
        let (_, address) = rig[B].engine.listen((ip, 0).into()).unwrap();
        let connected = rig.connect_to(address, &marked(0x68, 3), &marked(0x28, 5));
        if has(Features::SHARED_MEMORY) {
            // With no packet to mark, they must not be taken and ignored.
            assert_kind(&connected.unwrap_err(), ErrorKind::Unsupported);
            continue;
        }
        connected.unwrap();
        assert_eq!(socket_marks(&rig[A].endpoints()), Some((0x68, 3)));
        assert_eq!(socket_marks(&rig[B].endpoints()), Some((0x28, 5)));
    }
}

fn one_out_of_range_is_an_error() {
    for options in [
        ConnectOptions { service_level: Some(16), ..options() },
        ConnectOptions { ack_timeout: Some(32), ..options() },
        ConnectOptions { retries: Some(8), ..options() },
        ConnectOptions { rnr_retries: Some(8), ..options() },
        ConnectOptions { rnr_timer: Some(32), ..options() },
        ConnectOptions { flow_label: Some(1 << 20), ..options() },
    ] {
        let mut rig = Rig::new();
        let (_, address) = rig.listen();
        let error = rig.dial(address, &[], &options).expect_err(&format!("{options:?}"));
        assert!(
            matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported),
            "{error}"
        );
    }
}

/// Far more reads than either end's depth wait in the send queue, whichever end allows fewer.
fn depths_step_down() {
    let depth = |initiator_depth, responder_depth| ConnectOptions {
        initiator_depth,
        responder_depth,
        ..options()
    };
    for (a, b) in [
        (depth(1, 1), depth(1, 1)),
        (depth(255, 255), depth(255, 255)),
        (depth(16, 16), depth(2, 2)),
        (depth(2, 2), depth(16, 16)),
    ] {
        let mut rig = Rig::new();
        rig.connect_with(&a, &b).unwrap();
        for side in [A, B] {
            let count = 80;
            let len = 3000;
            let bytes = pattern(1, count * len);
            let remote = rig[1 - side].exposed(&bytes, Access::READ);
            let sink = rig[side].local(&vec![0; count * len]);
            let read = |at| Work::new(Op::Read(remote.target(at)), sink.span(at..at + len));
            for id in rig[side].post_all((0..count).map(|index| read(index * len))) {
                rig.sent(side, id);
            }
            assert_bytes(&sink.bytes(), &bytes);
        }
    }
}

fn a_small_mtu_carries_large_messages() {
    let mut rig = Rig::new();
    let mtu = Mtu::new(256);
    rig.connect_directly(&ConnectOptions { mtu, ..options() }).unwrap();
    assert_eq!([rig[A].endpoints().mtu, rig[B].endpoints().mtu], [mtu; 2]);
    for len in [255, 256, 257, 100_001] {
        rig.message(A, len);
        rig.write_and_read_back(B, len);
    }
}

fn either_end_may_ask_for_crc() {
    let crc = |crc| ConnectOptions { crc, ..options() };
    for (a, b) in [(true, false), (false, true), (true, true)] {
        let mut rig = Rig::new();
        rig.connect_with(&crc(a), &crc(b)).unwrap();
        for len in [1, 2, 3, 4, 64 * KIB + 1, MIB + 3] {
            rig.message(A, len);
            rig.write_and_read_back(B, len);
        }
    }
}

fn retries_end_when_the_peer_is_silent() {
    let mut rig = Rig::new();
    rig.connect_directly(&ConnectOptions { ack_timeout: Some(15), retries: Some(2), ..options() })
        .unwrap();
    let remote = rig[B].exposed(&[1; 8], Access::READ);
    let sink = rig[A].local(&[0; 8]);
    // Software is silent while it is not polled, and a card once its queue pair is gone.
    let mut silent = rig.split(B);
    if !has(Features::HOST_PROGRESS) {
        silent[B].destroy_qp();
    }
    rig.sleep_in_waits();
    let id = rig[A].post(Work::new(Op::Read(remote.target(0)), sink.all()));
    rig.closed(A);
    let completion = rig[A].sent.pop_front().unwrap();
    assert_eq!((completion.id, completion.status), (id, Status::RetriesExceeded));
}

fn a_silent_program_times_out_only_under_work() {
    let mut rig = Rig::new();
    let peer_timeout = Duration::from_secs(1);
    rig.connect_with(&ConnectOptions { peer_timeout, ..options() }, &options()).unwrap();
    let remote = rig[B].exposed(&[1; 8], Access::READ);
    let sink = rig[A].local(&[0; 8]);
    let _silent = rig.split(B);
    rig.idle_for(peer_timeout * 3 / 2);
    assert!(!rig[A].is_closed(), "{:?}", rig[A].events);

    rig.sleep_in_waits();
    let start = std::time::Instant::now();
    rig[A].post(Work::new(Op::Read(remote.target(0)), sink.all()));
    assert_kind(&rig.closed(A).0, ErrorKind::TimedOut);
    assert!(start.elapsed() >= peer_timeout / 2, "idle time counted against the read");
}
