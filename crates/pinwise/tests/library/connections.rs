//! Making connections.

use std::{net::SocketAddr, thread};

use pinwise::{
    Address, ConnectionConfig, Device, ErrorKind, Event, Features, Inline, Request, Worker,
};

use crate::pair::{Pair, TIMEOUT, connect_directly, device, lacks, local_ip};

#[test]
fn blocking_calls_carry_private_data_between_threads() {
    let device = device();
    let mut server = Worker::new(&device).unwrap();
    let listener = server.listen(SocketAddr::new(local_ip(), 0)).unwrap();
    let address = listener.local_addr();
    let serving = thread::spawn(move || {
        let first = server.wait_incoming(&listener, TIMEOUT).unwrap();
        assert!(first.data().starts_with(b"v1"));
        server.reject(first, b"too old").unwrap();
        drop(server.wait_incoming(&listener, TIMEOUT).unwrap());
        let third = server.wait_incoming(&listener, TIMEOUT).unwrap();
        let connection = server.create(&ConnectionConfig::new()).unwrap();
        server.accept(third, &connection, b"welcome").unwrap();
        server.wait_connected(&connection).unwrap();
        assert!(server.info(&connection).unwrap().peer_data.starts_with(b"v3"));
        server.wait_completion(&connection, TIMEOUT).unwrap_err()
    });

    let mut client = Worker::new(&device).unwrap();
    let mut dial = |data: &[u8]| {
        let connection = client.create(&ConnectionConfig::new()).unwrap();
        client.connect(&connection, address, data).unwrap();
        (client.wait_connected(&connection), client.info(&connection).unwrap())
    };
    let (rejected, info) = dial(b"v1");
    let rejected = rejected.unwrap_err();
    assert_eq!(rejected.kind(), ErrorKind::Rejected);
    assert!(rejected.to_string().contains(&address.to_string()), "{rejected}");
    assert!(info.peer_data.starts_with(b"too old"));
    assert!(dial(b"v2").0.is_err());
    let (accepted, info) = dial(b"v3");
    accepted.unwrap();
    assert!(info.peer_data.starts_with(b"welcome"));
    assert_eq!(info.peer_addr, Some(address));
    drop(client);
    assert_eq!(serving.join().unwrap().kind(), ErrorKind::Disconnected);
}

#[test]
fn a_carried_address_connects_and_names_the_chosen_gid() {
    if lacks(Features::DIRECT_CONNECT) {
        return;
    }
    let mut pair = Pair::unconnected(&ConnectionConfig::new());
    let early = pair.a.worker.connect_direct(&pair.to_b, &Address::default());
    assert_eq!(early.unwrap_err().kind(), ErrorKind::InvalidInput);
    connect_directly(&mut pair.a, &pair.to_b, &mut pair.b, &pair.to_a);
    let chosen = pair.a.worker.info(&pair.to_b).unwrap().gid.map(|entry| entry.gid.ip());
    // Within its subnet, InfiniBand goes by LIDs.
    let has_lid = pair.device.port(1).unwrap().lid != 0;
    assert_eq!(chosen, (!has_lid).then(local_ip));
    pair.receive(64);
    pair.post(Request::send(b"direct"));
    assert_eq!(&pair.done_at_b().into_buffer().unwrap()[..], b"direct");
}

#[test]
fn connections_spread_over_completion_queues_and_give_them_back() {
    let mut worker = Worker::new(&device()).unwrap();
    let config = ConnectionConfig::new().send_depth(1000).receive_depth(0);
    let connections: Vec<_> = (0..80).map(|_| worker.create(&config).unwrap()).collect();
    assert!((2..=10).contains(&worker.completion_queues()), "{}", worker.completion_queues());
    assert_eq!(worker.info(&connections[79]).unwrap().send_depth, 1000);
    for connection in &connections {
        worker.disconnect(connection).unwrap();
    }
    for _ in &connections {
        assert!(matches!(worker.wait(TIMEOUT).unwrap(), Some(Event::Closed(..))));
    }
    assert!(worker.completion_queues() <= 1);
}

#[test]
fn a_size_that_does_not_fit_names_the_limit() {
    let device = device();
    let mut worker = Worker::new(&device).unwrap();
    let limit =
        device.capabilities().max_queue_depth.min(device.capabilities().max_completion_entries);
    let error = worker.create(&ConnectionConfig::new().send_depth(limit + 1)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DeviceLimit);
    assert!(error.to_string().ends_with(&format!("allows {limit}")), "{error}");
    let error =
        worker.create(&ConnectionConfig::new().inline(Inline::Require(1 << 20))).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DeviceLimit, "{error}");
    let stepped = worker.create(&ConnectionConfig::new().inline(Inline::UpTo(1 << 20))).unwrap();
    assert!(worker.info(&stepped).unwrap().inline < 1 << 20);
    let vectors = device.capabilities().completion_vectors;
    assert_eq!(Worker::with_vector(&device, vectors).unwrap_err().kind(), ErrorKind::DeviceLimit);
}

#[test]
fn misuse_is_an_error() {
    let mut pair = Pair::unconnected(&ConnectionConfig::new());
    let early = pair.a.worker.post(&pair.to_b, Request::send(())).unwrap_err();
    assert!(early.to_string().contains("not up yet"), "{early}");
    assert!(pair.a.worker.wait_connected(&pair.to_b).is_err());
    let foreign = ConnectionConfig::new().domain(device().domain());
    assert!(
        pair.a.worker.create(&foreign).unwrap_err().to_string().contains("another open device")
    );
    let stale = pair.to_b.id();
    drop(pair.to_b);
    while pair.a.worker.info(stale).is_ok() {
        pair.a.pump();
    }
    let successor = pair.a.worker.create(&ConnectionConfig::new()).unwrap();
    assert_eq!(successor.id().index(), stale.index());
    assert!(pair.a.worker.receive(stale, (), 0).is_err());
}

#[test]
fn an_unknown_device_lists_the_known_ones() {
    let error = Device::open("mlx9_9\x1b[2J").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotFound);
    assert!(!error.to_string().contains('\x1b'));
    assert!(error.help().unwrap().ends_with("soft"));
    let names = Device::list().unwrap();
    assert_eq!(Device::open_default().unwrap().name() == "soft", names == ["soft"]);
}
