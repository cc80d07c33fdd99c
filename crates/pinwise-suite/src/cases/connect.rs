//! The connection manager.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    thread,
    time::{Duration, Instant},
};

use crate::harness::*;

cases! {
    by_ipv4,
    by_ipv6,
    to_a_wildcard_listener,
    from_a_chosen_source,
    private_data_arrives_up_to_its_limits,
    a_rejection_carries_its_data,
    too_much_request_data_is_an_error,
    too_much_accept_data_rejects,
    too_much_reject_data_rejects_without_it,
    the_acceptor_may_send_first,
    receives_may_be_posted_before,
    nothing_listening_is_unreachable,
    an_unanswered_request_times_out,
    accepting_a_peer_that_has_gone_closes,
    a_port_has_one_listener,
    a_port_can_be_listened_on_again,
    a_port_can_be_listened_on_again_beside_its_connections,
    a_taken_request_outlives_its_listener,
    an_untaken_request_is_refused_with_its_listener,
    a_dropped_request_is_rejected,
    another_engine_accepts_on_another_thread,
    a_request_outlives_its_engine,
    one_listener_serves_many,
}

/// Connects, and checks that the request and both ends agree on the addresses.
fn connect_by(listen: IpAddr, dial: IpAddr, source: Option<SocketAddr>) -> SocketAddr {
    let mut rig = Rig::new();
    let (listener, address) = rig[B].engine.listen((listen, 0).into()).unwrap();
    assert!(address.ip() == listen && address.port() != 0, "{address}");
    let dialled = SocketAddr::new(dial, address.port());
    let qp = rig[A].qp.id;
    rig[A].engine.connect(qp, source, dialled, &[], &options()).unwrap();
    let event = rig.until("a request", |rig| rig[B].take_request());
    let Event::Request { listener: at, request, local, peer, .. } = event else { unreachable!() };
    assert_eq!((at, local), (listener, dialled));
    rig.accept(request, &[], &options()).unwrap();
    rig.established(A);
    rig.established(B);
    rig.exchange();

    let ends = |rig: &Rig| [A, B].map(|side| rig[side].endpoints()).map(|e| (e.local, e.peer));
    let expected = [(Some(peer), Some(dialled)), (Some(dialled), Some(peer))];
    assert_eq!(ends(&rig), expected);
    rig[A].disconnect();
    rig.closed(A);
    rig.closed(B);
    assert_eq!(ends(&rig), expected, "after the close");
    peer
}

fn by_ipv4() {
    assert_eq!(connect_by(ipv4(), ipv4(), None).ip(), ipv4());
}

fn by_ipv6() {
    assert_eq!(connect_by(ipv6(), ipv6(), None).ip(), ipv6());
}

fn to_a_wildcard_listener() {
    connect_by(Ipv4Addr::UNSPECIFIED.into(), ipv4(), None);
}

fn from_a_chosen_source() {
    let source = free_address();
    assert_eq!(connect_by(ipv4(), ipv4(), Some(source)), source);
}

/// An address that was free a moment ago.
fn free_address() -> SocketAddr {
    Rig::new().listen().1
}

fn private_data_arrives_up_to_its_limits() {
    let limits = capabilities();
    for (asked, answered) in [(0, 0), (1, 3), (limits.max_request_data, limits.max_accept_data)] {
        let asked = pattern(1, asked.into());
        let answered = pattern(2, answered.into());
        let mut rig = Rig::new();
        let (_, address) = rig.listen();
        rig.dial(address, &asked, &options()).unwrap();
        let (request, data) = rig.request();
        assert_private_data(&data, &asked);
        rig.accept(request, &answered, &options()).unwrap();
        assert_private_data(&rig.established(A), &answered);
        rig.established(B);
        rig.exchange();
    }
}

fn requested() -> (Rig, ListenerId, Box<dyn Request>) {
    let mut rig = Rig::new();
    let (listener, address) = rig.listen();
    rig.dial(address, &[], &options()).unwrap();
    let (request, _) = rig.request();
    (rig, listener, request)
}

#[track_caller]
fn assert_rejected(rig: &mut Rig, sent: &[u8]) {
    let (cause, data) = rig.closed(A);
    assert_kind(&cause, ErrorKind::Rejected);
    assert_private_data(&data, sent);
}

fn a_rejection_carries_its_data() {
    for len in [1, capabilities().max_reject_data, 0] {
        let (mut rig, _, request) = requested();
        let reason = pattern(3, len.into());
        request.reject(&reason).unwrap();
        assert_rejected(&mut rig, &reason);
    }
}

fn too_much_request_data_is_an_error() {
    let mut rig = Rig::new();
    let limit = capabilities().max_request_data;
    let (_, address) = rig.listen();
    assert_names_limit(rig.dial(address, &pattern(1, usize::from(limit) + 1), &options()), limit);
    rig.idle();
    assert!(rig[B].events.is_empty(), "{:?}", rig[B].events);
}

fn too_much_accept_data_rejects() {
    let (mut rig, _, request) = requested();
    let limit = capabilities().max_accept_data;
    assert_names_limit(rig.accept(request, &pattern(1, usize::from(limit) + 1), &options()), limit);
    assert_rejected(&mut rig, &[]);
}

fn too_much_reject_data_rejects_without_it() {
    let (mut rig, _, request) = requested();
    let limit = capabilities().max_reject_data;
    assert_names_limit(request.reject(&pattern(1, usize::from(limit) + 1)), limit);
    assert_rejected(&mut rig, &[]);
}

fn the_acceptor_may_send_first() {
    Rig::connected().message(B, 1000);
}

/// The connector sends as soon as it may, whatever the acceptor has been told by then.
fn receives_may_be_posted_before() {
    let (mut rig, _, request) = requested();
    let source = rig[A].local(b"early");
    let sink = rig[B].local(&[0; 5]);
    let receive = rig[B].expect(sink.all());
    rig.accept(request, &[], &options()).unwrap();
    rig.established(A);
    rig.run(A, Work::send(source.all()));
    rig.received(B, receive);
    rig.established(B);
    assert_bytes(&sink.bytes(), b"early");
}

fn nothing_listening_is_unreachable() {
    let mut rig = Rig::new();
    rig.dial(free_address(), &[], &options()).unwrap();
    assert_kind(&rig.closed(A).0, ErrorKind::Unreachable);
}

fn an_unanswered_request_times_out() {
    let mut rig = Rig::new();
    rig.sleep_in_waits();
    let (_, address) = rig.listen();
    let connect_timeout = Duration::from_millis(300);
    let start = Instant::now();
    rig.dial(address, &[], &ConnectOptions { connect_timeout, ..options() }).unwrap();
    assert_kind(&rig.closed(A).0, ErrorKind::TimedOut);
    // The kernel's own limit for an iWARP handshake is 10 s, and must not be what ended it.
    assert!((connect_timeout..Duration::from_secs(9)).contains(&start.elapsed()));
}

fn accepting_a_peer_that_has_gone_closes() {
    let (mut rig, _, request) = requested();
    rig[A].destroy_qp();
    rig.idle();
    let options = ConnectOptions { connect_timeout: Duration::from_secs(1), ..options() };
    rig.accept(request, &[], &options).unwrap();
    rig.closed(B);
}

fn a_port_has_one_listener() {
    let mut rig = Rig::new();
    let (_, address) = rig.listen();
    assert_kind(&rig[A].engine.listen(address).unwrap_err(), ErrorKind::AddressInUse);
    rig.connect_to(address, &options(), &options()).unwrap();
}

fn listen_again(between: impl Fn(&mut Rig)) {
    let mut rig = Rig::new();
    let (mut listener, address) = rig.listen();
    for _ in 0..3 {
        rig.connect_to(address, &options(), &options()).unwrap();
        rig.exchange();
        between(&mut rig);
        rig[B].engine.close_listener(listener);
        listener = rig[B].engine.listen(address).unwrap().0;
        rig[A].next_qp();
        rig[B].next_qp();
    }
}

/// The acceptor closes first, which on TCP leaves its port in TIME_WAIT.
fn a_port_can_be_listened_on_again() {
    listen_again(|rig| {
        rig[B].destroy_qp();
        rig.closed(A);
        rig[A].destroy_qp();
    });
}

fn a_port_can_be_listened_on_again_beside_its_connections() {
    listen_again(|_| {});
}

fn a_taken_request_outlives_its_listener() {
    let (mut rig, listener, request) = requested();
    rig[B].engine.close_listener(listener);
    rig.accept(request, &[], &options()).unwrap();
    rig.established(A);
    rig.established(B);
    rig.exchange();
}

fn an_untaken_request_is_refused_with_its_listener() {
    let mut rig = Rig::new();
    let (listener, address) = rig.listen();
    rig.dial(address, &[], &options()).unwrap();
    let mut acceptor = rig.split(B);
    for _ in 0..3 {
        rig.idle();
        acceptor[B].engine.progress().unwrap();
    }
    acceptor[B].engine.close_listener(listener);
    rig.join(acceptor);
    let (cause, _) = rig.closed(A);
    assert_ne!(cause.kind(), ErrorKind::TimedOut, "{cause}");
    assert!(rig[B].events.is_empty(), "{:?}", rig[B].events);
}

/// The listener's engine is not polled meanwhile.
fn a_dropped_request_is_rejected() {
    let (mut rig, _, request) = requested();
    let _idle = rig.split(B);
    thread::spawn(move || drop(request)).join().unwrap();
    assert_rejected(&mut rig, &[]);
}

/// A rig whose A has dialled, and whose B is not the engine that listens, which is returned.
fn requested_elsewhere() -> (Rig, Rig, Box<dyn Request>) {
    let (mut rig, _, request) = requested();
    let listening = rig.split(B);
    rig.join(Rig::new().split(B));
    (rig, listening, request)
}

fn another_engine_accepts_on_another_thread() {
    let (mut rig, mut listening, request) = requested_elsewhere();
    let qp = rig[B].qp.id;
    let engine = &mut rig[B].engine;
    thread::scope(|scope| {
        scope.spawn(|| engine.accept(request, qp, b"here", &options()).unwrap());
    });
    assert_private_data(&rig.established(A), b"here");
    rig.established(B);
    rig.exchange();
    rig[A].disconnect();
    assert_kind(&rig.closed(B).0, ErrorKind::Disconnected);
    listening.idle();
    assert!(listening[B].events.is_empty(), "{:?}", listening[B].events);
}

fn a_request_outlives_its_engine() {
    let (mut rig, listening, request) = requested_elsewhere();
    drop(listening);
    rig.accept(request, &[], &options()).unwrap();
    rig.established(A);
    rig.established(B);
    rig.exchange();

    let (mut rig, listening, request) = requested_elsewhere();
    drop(listening);
    request.reject(b"no").unwrap();
    assert_rejected(&mut rig, b"no");
}

fn one_listener_serves_many() {
    let mut rig = Rig::with(|_, spec| {
        spec.send_depth = 4;
        spec.recv_depth = 4;
    });
    let (_, address) = rig.listen();
    let mut connectors = Vec::new();
    for index in 0..12 {
        rig.dial(address, &[index], &options()).unwrap();
        connectors.push(rig[A].next_qp());
    }
    let mut pairs = Vec::new();
    for _ in &connectors {
        let (request, data) = rig.request();
        rig.accept(request, &[], &options()).unwrap();
        pairs.push((connectors[usize::from(data[0])], rig[B].next_qp()));
    }
    for (connector, acceptor) in pairs {
        rig[A].qp = connector;
        rig[B].qp = acceptor;
        rig.established(A);
        rig.established(B);
        rig.exchange();
    }
}
