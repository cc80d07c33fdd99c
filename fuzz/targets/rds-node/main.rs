//! A whole RDS node on `soft`, whose socket sends, lends and transfers while a scripted peer lies to it.

#![no_main]

mod connection;

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use pinwise::{Access, Charge, Device, Exposed, Remote, Request};
use pinwise_fuzz::{Input, PATIENCE, Peer, assert_printable, audited, pattern, squeeze};
use pinwise_rds::{
    Cookie, LendOptions, Node, NodeConfig, Rdma, Region, SendOptions, Socket, Transfer,
};

use self::connection::{Header, RdsConnection, hello};

const PEER: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const NODE: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 2));
const BYSTANDER: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 3));
/// The node's socket, and the ports that the peer claims to have.
const PORT: u16 = 4000;
const PEER_PORTS: [u16; 2] = [9, 10];
const REGION: usize = 6000;
const LONGEST: usize = 40_000;
/// Only the bystander sends this, and the peer may not be shown it.
const SECRET: &[u8] = b"\xfe\xed\xfa\xce\xfe\xed\xfa\xce\xfe\xed\xfa\xce\xfe\xed\xfa\xce";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    audited(64 << 20, |device| run(device, &mut Input::new(bytes)));
});

struct World<'a> {
    input: &'a mut Input,
    peer: Peer,
    conns: Vec<RdsConnection>,
    /// Where the node listens.
    address: SocketAddr,
    socket: Socket,
    /// What the node has lent, with whether the peer may write it.
    regions: Vec<(Region, bool)>,
    /// The peer's own, which always holds the pattern.
    memory: Exposed,
    transfers: Vec<Transfer>,
    squeezed: Option<Charge>,
}

/// Every message of either end is the pattern that its length gives.
fn message(len: usize) -> Vec<u8> {
    pattern(len, len)
}

impl World<'_> {
    fn connect(&mut self) {
        let mut data = hello(PEER, NODE, self.input.pick(&[0, 4]), self.input.or(0) as u32);
        self.input.damage(&mut data);
        match self.peer.callers.pop_front() {
            Some(caller) if self.input.byte() > 200 => self.peer.reject(caller, &data),
            Some(caller) => self.conns.push(RdsConnection::new(self.peer.accept(caller, &data))),
            None => self.conns.push(RdsConnection::new(self.peer.dial(self.address, &data))),
        }
    }

    fn region(&mut self) -> Option<Cookie> {
        let index = usize::from(self.input.byte()) % (self.regions.len() + 1);
        self.regions.get(index).map(|(region, _)| region.cookie())
    }

    fn peer_sends(&mut self, conn: usize) {
        let used = self.region();
        let input = &mut *self.input;
        let payload = message(input.size(LONGEST));
        let mut extensions = Vec::new();
        if let Some(cookie) = used {
            extensions.push(2);
            extensions.extend((input.or(cookie.0) as u32).to_be_bytes());
        }
        if input.flag() {
            extensions.push(3);
            extensions.extend(input.or(u64::from(self.memory.remote().key()) << 32).to_be_bytes());
        }
        let header = Header {
            ports: [input.pick(&PEER_PORTS), input.pick(&[PORT, PORT, 0, 1])],
            flags: input.pick(&[0, 2, 6]),
            extensions,
        };
        self.conns[conn].send(&mut self.peer, &header, &payload, input);
    }

    fn peer_congests(&mut self, conn: usize) {
        let mut map = vec![0; 8192];
        map[1] = self.input.byte();
        map[self.input.size(8191)] = self.input.byte();
        let header = Header { flags: 1, ..Header::default() };
        self.conns[conn].send(&mut self.peer, &header, &map, self.input);
    }

    /// Reads a region or writes zeros to it, or to something near one.
    fn peer_transfers(&mut self, conn: usize) {
        let Some(Cookie(cookie)) = self.region() else { return };
        let offset = self.input.size(REGION);
        let len = self.input.size(REGION - offset) + usize::from(self.input.misbehaves());
        let address = self.input.or((cookie >> 32) + offset as u64);
        let remote = Remote::new(address, self.input.or(cookie) as u32, len);
        let buffer = self.peer.buffer(&vec![0; len]);
        let request = if self.input.flag() { Request::read } else { Request::write };
        self.peer.post(self.conns[conn].id, request(buffer, remote));
    }

    fn send(&mut self) {
        let mut options = SendOptions::new().tos(self.input.pick(&[0, 4]));
        if let Some(cookie) = self.region() {
            options = options.cookie(cookie);
        }
        let to = SocketAddr::new(PEER, self.input.pick(&PEER_PORTS));
        for _ in 0..self.input.pick(&[1, 1, 5]) {
            let _ = self.socket.try_send(&message(self.input.size(LONGEST)), to, options);
        }
    }

    fn lend(&mut self) {
        let is_writable = self.input.flag();
        let access = if is_writable { Access::READ | Access::WRITE } else { Access::READ };
        let terms = LendOptions::new(access).once(self.input.flag());
        let lent = self.socket.lend(pattern(0, REGION).into(), terms);
        self.regions.extend(lent.ok().map(|region| (region, is_writable)));
    }

    fn revoke(&mut self) {
        let Some((region, is_writable)) = self.regions.pop() else { return };
        let buffer = region.revoke().unwrap();
        assert!(is_writable || *buffer == pattern(0, REGION), "a region was written");
    }

    /// Reads a message, and follows its cookie.
    fn receive(&mut self) {
        let Some(datagram) = self.socket.try_recv().unwrap() else { return };
        assert_eq!(datagram.source().ip(), PEER);
        assert!(self.input.faults > 0 || *datagram == message(datagram.len()), "a wrong message");
        let Some(cookie) = datagram.cookie() else { return };
        let len = self.input.size(REGION);
        let address = self.memory.remote().address();
        let rdma = if self.input.flag() {
            Rdma::read(cookie, address, vec![0; len].into())
        } else {
            Rdma::write(cookie, address, pattern(0, len).into())
        };
        self.transfers.extend(self.socket.send_rdma(rdma, &message(3), datagram.source()).ok());
    }

    /// Has the peer take in what the node has sent.
    fn listen(&mut self) {
        self.conns.iter_mut().for_each(|conn| conn.listen(&mut self.peer));
    }

    fn step(&mut self, device: &Device, step: u8) {
        self.conns.retain(|conn| self.peer.is_open(conn.id));
        let conn = usize::from(self.input.byte()).checked_rem(self.conns.len());
        match (step, conn) {
            (0, _) | (1..10, None) => self.connect(),
            (1..5, Some(conn)) => self.peer_sends(conn),
            (5, Some(conn)) => self.peer_congests(conn),
            (6..8, Some(conn)) => self.conns[conn].acknowledge(&mut self.peer, self.input),
            (8, Some(conn)) => self.peer_transfers(conn),
            (9, Some(conn)) => self.peer.close(self.conns[conn].id),
            (10..12, _) => self.send(),
            (12, _) => self.lend(),
            (13, _) => self.revoke(),
            (14..17, _) => self.receive(),
            (17, _) => _ = self.socket.cancel((PEER, self.input.pick(&PEER_PORTS)).into()),
            (18, _) => _ = self.socket.node().reset(Some(PEER)),
            _ if self.input.misbehaves() => squeeze(device, &mut self.squeezed),
            _ => {}
        }
        self.peer.settle();
        self.listen();
    }

    /// A connection on which the peer was honest answers a ping, unless it has been closed.
    fn check_connections(&mut self) {
        let honest = &mut Input::new(&[]);
        for conn in self.conns.iter_mut().filter(|_| self.input.faults == 0) {
            conn.send(&mut self.peer, &Header { ports: [77, 0], ..Header::default() }, &[], honest);
            self.peer.until("the answer to a ping", |peer| {
                conn.listen(peer);
                conn.acknowledge(peer, honest);
                conn.last_port == 77 || !peer.is_open(conn.id)
            });
        }
    }
}

fn bind(node: &Node, address: IpAddr, port: u16) -> Socket {
    let socket = node.bind((address, port)).unwrap();
    socket.set_read_timeout(Some(PATIENCE));
    socket.set_write_timeout(Some(Duration::ZERO));
    socket
}

fn run(device: &Device, input: &mut Input) {
    let mut peer = Peer::default();
    let address = SocketAddr::new(NODE, peer.listen().port());
    let config = NodeConfig::new().port(address.port()).flow_control(input.flag());
    let node = Node::start(device, config.clone().send_depth(input.pick(&[126, 1, 3]))).unwrap();
    let socket = bind(&node, NODE, PORT);
    let private = bind(&node, NODE, 50_000);
    socket.set_receive_buffer(input.pick(&[1 << 20, 5000]));
    socket.set_send_buffer(input.pick(&[1 << 20, 5000]));
    let bystander =
        bind(&Node::start(Device::open("soft").unwrap(), config).unwrap(), BYSTANDER, PORT);
    let confide = || {
        bystander.send_to(&SECRET.repeat(300), private.local_addr()).unwrap();
        let mut heard = std::iter::repeat_with(|| private.recv().unwrap());
        assert!(*heard.find(|it| it.source().ip() == BYSTANDER).unwrap() == SECRET.repeat(300));
    };
    confide();

    let memory = peer.expose(pattern(0, REGION));
    let mut world = World {
        input,
        peer,
        conns: Default::default(),
        address,
        socket,
        regions: Default::default(),
        memory,
        transfers: Default::default(),
        squeezed: Default::default(),
    };
    for _ in 0..40 {
        let Some(step) = world.input.step(20) else { break };
        world.step(device, step);
    }
    world.squeezed = None;
    world.check_connections();
    confide();
    let info = node.info().unwrap();
    for connection in &info.connections {
        assert!(connection.remote == PEER || connection.connects == 1, "{connection:?}");
        assert_printable(connection.last_error.as_deref().unwrap_or_default());
    }

    (0..world.regions.len()).for_each(|_| world.revoke());
    node.shutdown(Duration::ZERO).unwrap();
    bystander.node().shutdown(Duration::ZERO).unwrap();
    for mut transfer in world.transfers {
        let notification = transfer.wait(Duration::ZERO).expect("a transfer outlived its node");
        if let Ok(buffer) = notification.into_buffer() {
            assert!(world.input.faults > 0 || *buffer == pattern(0, buffer.len()), "a wrong read");
        }
    }
}
