//! A peer that breaks the protocol, written with the plain library.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use pinwise::{
    Budget, Connection, ConnectionConfig, ErrorKind, Event, Pool, Request, Result, Worker,
};
use pinwise_rds::{MAX_MESSAGE, Node, NodeConfig};
use pinwise_runtime::RuntimeConfig;

use crate::{PATIENCE, bind, lone, own_host, soft, until};

fn hello(from: IpAddr, to: IpAddr, major: u8) -> Vec<u8> {
    let [IpAddr::V4(from), IpAddr::V4(to)] = [from, to] else { unreachable!() };
    [&from.octets()[..], &to.octets(), &[major, 1, 0, 3], &[0; 20]].concat()
}

/// One Send to `port`, with no checksum.
fn fragment(sequence: u8, len: u32, port: u16, payload: usize) -> Vec<u8> {
    let mut bytes = vec![0; 48 + payload];
    bytes[7] = sequence;
    bytes[21] = 9;
    bytes[16..20].copy_from_slice(&len.to_be_bytes());
    bytes[22..24].copy_from_slice(&port.to_be_bytes());
    bytes
}

fn with(mut bytes: Vec<u8>, at: usize, byte: u8) -> Vec<u8> {
    bytes[at] = byte;
    bytes
}

struct Peer {
    worker: Worker,
    pool: Pool,
    connection: Connection,
}

impl Peer {
    fn connect(from: IpAddr, to: IpAddr, data: &[u8]) -> Result<Self> {
        let device = soft();
        let mut worker = Worker::new(&device)?;
        let pool = Pool::new(device.domain())?;
        let connection =
            worker.create(&ConnectionConfig::new().source(SocketAddr::new(from, 0)))?;
        (0..8).try_for_each(|_| {
            Result::<()>::Ok(worker.receive(&connection, pool.take(4144)?, 0)?)
        })?;
        worker.connect(&connection, SocketAddr::new(to, 18634), data)?;
        worker.wait_connected(&connection)?;
        Ok(Self { worker, pool, connection })
    }

    fn send(&mut self, sends: &[Vec<u8>]) {
        for bytes in sends {
            let mut buffer = self.pool.take(bytes.len()).unwrap();
            buffer.copy_from(bytes).unwrap();
            self.worker.post(&self.connection, Request::send(buffer)).unwrap();
        }
        self.worker.flush();
    }

    fn send_until_closed(mut self, sends: &[Vec<u8>]) {
        self.send(sends);
        while !matches!(self.worker.wait(PATIENCE).unwrap().unwrap(), Event::Closed(..)) {}
    }
}

#[test]
fn a_broken_message_costs_its_connection_only() {
    let server = lone(NodeConfig::new().peer_timeout(Duration::from_secs(2)));
    let client = lone(NodeConfig::new());
    let to = server.local_addr().ip();
    let port = server.local_addr().port();
    let cases = [
        ("bad checksum", vec![with(fragment(1, 0, port, 0), 30, 1)]),
        ("47 bytes, and a header has 48", vec![vec![0; 47]]),
        ("a length of 1048577", vec![fragment(1, (1 << 20) + 1, port, 4096)]),
        ("a length of 4294967295", vec![fragment(1, u32::MAX, port, 4096)]),
        ("of 99 bytes where 100 were due", vec![fragment(1, 100, port, 99)]),
        ("of 4097 bytes where 4096 were due", vec![fragment(1, 4096, port, 4097)]),
        ("another message", vec![fragment(1, 5000, port, 4096), fragment(2, 5000, port, 904)]),
        ("a congestion map of 10 bytes", vec![with(fragment(0, 10, 0, 10), 24, 1)]),
        ("unfinished for 2s", vec![fragment(1, 1 << 20, port, 4096)]),
    ];
    for (cause, sends) in cases {
        let from = own_host();
        Peer::connect(from, to, &hello(from, to, 4)).unwrap().send_until_closed(&sends);
        let last_error = || {
            let connections = server.node().info().unwrap().connections;
            connections.into_iter().find(|it| it.remote == from).unwrap().last_error
        };
        until("the close", || last_error().is_some());
        assert!(last_error().unwrap().contains(cause), "{:?}", last_error());
        client.send_to(cause.as_bytes(), server.local_addr()).unwrap();
        assert_eq!(&*server.recv().unwrap(), cause.as_bytes());
    }
    assert_eq!(client.node().info().unwrap().connections[0].connects, 1);
    assert_eq!(server.node().info().unwrap().counters.recv_drop_malformed, 8);
}

#[test]
fn a_request_that_is_false_or_not_allowed_is_rejected() {
    let from = own_host();
    let other = own_host();
    let server = lone(NodeConfig::new().runtime(RuntimeConfig::new().allow([from.into()])));
    let to = server.local_addr().ip();
    let requests = [
        (from, Vec::new()),
        (from, hello(from, to, 5)),
        (from, hello(other, to, 4)),
        (from, hello(from, other, 4)),
        (other, hello(other, to, 4)),
    ];
    for (source, data) in requests {
        assert_eq!(Peer::connect(source, to, &data).err().unwrap().kind(), ErrorKind::Rejected);
    }
    let info = server.node().info().unwrap();
    assert_eq!((info.counters.conn_rejected, info.connections.len()), (5, 0));
    assert!(Peer::connect(from, to, &hello(from, to, 3)).is_ok());
}

#[test]
fn lengths_that_are_only_claimed_leave_the_budget_to_others() {
    let device = soft().charged_to(&Budget::new(12 << 20).owner("server"));
    let node = Node::start(&device, NodeConfig::new().peer_timeout(PATIENCE)).unwrap();
    let server = bind(&node, (own_host(), 4000));
    let client = lone(NodeConfig::new());
    let to = server.local_addr().ip();
    let _stalled = [(); 20].map(|()| {
        let from = own_host();
        let mut peer = Peer::connect(from, to, &hello(from, to, 4)).unwrap();
        peer.send(&[fragment(1, 1 << 20, 4000, 4096)]);
        peer
    });
    client.send_to(&vec![1; MAX_MESSAGE], server.local_addr()).unwrap();
    assert_eq!(server.recv().unwrap().len(), MAX_MESSAGE);
    let counters = node.info().unwrap().counters;
    assert_eq!((counters.recv_refused, counters.conn_reset), (0, 0));
}

#[test]
fn unfinished_messages_give_their_memory_up_to_others() {
    let device = soft().charged_to(&Budget::new(12 << 20).owner("server"));
    let node = Node::start(&device, NodeConfig::new().peer_timeout(2 * PATIENCE)).unwrap();
    let server = bind(&node, (own_host(), 4000));
    let client = lone(NodeConfig::new());
    let to = server.local_addr().ip();
    let stall = |_| {
        let from = own_host();
        let mut peer = Peer::connect(from, to, &hello(from, to, 4)).ok()?;
        peer.send(&vec![fragment(1, 1 << 20, 4000, 4096); 33]);
        Some(peer)
    };
    client.send_to(&[], (to, 0)).unwrap();
    client.recv().unwrap();
    let mut stalled = Vec::from_iter((0..14).filter_map(stall));
    let end = std::time::Instant::now() + Duration::from_millis(1100);
    until("them to be overdue", || {
        for peer in &mut stalled {
            let _ = peer.worker.poll();
        }
        std::time::Instant::now() > end
    });
    for _ in 0..3 {
        client.send_to(&vec![1; MAX_MESSAGE], server.local_addr()).unwrap();
        assert_eq!(server.recv().unwrap().len(), MAX_MESSAGE);
    }
}
