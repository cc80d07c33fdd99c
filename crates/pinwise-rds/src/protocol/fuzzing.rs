//! What the fuzz target checks of the wire and the state machine.

use std::{
    net::SocketAddr,
    slice,
    sync::LazyLock,
    time::{Duration, Instant},
};

use pinwise::{Budget, Device, Error, ErrorKind, Pool};

use super::{Action, Frame, PathConnection, PortId, Protocol, QueuedMessage, cost, simulation};
use crate::{
    Cookie, MAX_MESSAGE, NodeInfo, Rdma,
    config::Limits,
    wire::{CONGESTION_MAP, FRAGMENT, HEADER, Header, MAP, Offering, PING_PORT, PrivateData},
};

const PORTS: [u16; 2] = [4000, 4001];
const PEERS: usize = 4;
const BUFFER: usize = 12_000;
const ALLOWANCE: usize = 40_000;
const LONGEST: usize = 40_000;

/// Small enough for peers to exhaust.
static POOL: LazyLock<Pool> = LazyLock::new(|| {
    let device = Device::open("soft").unwrap().charged_to(&Budget::new(320 << 10).owner("node"));
    Pool::new(device.domain()).unwrap()
});

/// Whatever parses lies within its limits, and is written as it was read.
pub fn wire(bytes: &[u8]) {
    let mut unsummed = bytes.to_vec();
    for byte in unsummed.iter_mut().take(32).skip(30) {
        *byte = 0;
    }
    for (header, payload) in [bytes, &unsummed].into_iter().flat_map(Header::parse) {
        assert!(header.len as usize <= MAX_MESSAGE && payload.len() == bytes.len() - HEADER);
        assert_eq!(Header::parse(&header.emit()).unwrap().0, header);
    }
    for ipv6 in [false, true] {
        if let Ok(private_data) = PrivateData::parse(bytes, ipv6) {
            let again = PrivateData::parse(&private_data.emit(), ipv6).unwrap();
            assert_eq!(PrivateData { version: private_data.version, ..again }, private_data);
        }
    }
}

/// Two honest ends deliver once and in order, whatever the network does.
pub fn two_ends(schedule: &[u8]) {
    static ROOMY: LazyLock<Pool> = LazyLock::new(simulation::pool);
    simulation::follow(&ROOMY, schedule);
}

/// The node is host 2, so that it wins some races and loses others.
fn address(host: u8, port: u16) -> SocketAddr {
    ([192, 0, 2, host], port).into()
}

fn host(peer: usize) -> u8 {
    [1, 3, 4, 5][peer]
}

#[derive(Clone, Copy, Default)]
struct Peer {
    conn: Option<PathConnection>,
    is_up: bool,
    sequence: u64,
    /// The message that it is sending, and how much of that has gone.
    sending: Option<(Header, usize)>,
    /// The last message that the node has finished on this connection, and what the present one lacks.
    heard: u64,
    lacking: usize,
}

struct World<'a> {
    script: slice::Iter<'a, u8>,
    node: Protocol,
    now: Instant,
    ports: [Option<PortId>; 2],
    peers: [Peer; PEERS],
}

impl World<'_> {
    fn byte(&mut self) -> u8 {
        self.script.next().copied().unwrap_or(0)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()]
    }

    fn lose(&mut self, peer: usize, cause: Error) {
        self.peers[peer].is_up = false;
        if let Some(conn) = self.peers[peer].conn.take() {
            self.node.handle_closed(self.now, conn, cause);
        }
    }

    fn begin(&mut self, peer: usize, conn: PathConnection) {
        self.peers[peer] =
            Peer { conn: Some(conn), sequence: self.peers[peer].sequence, ..Peer::default() };
    }

    fn connect(&mut self, peer: usize) {
        let credit = self.pick(&[0, 16, 2, u32::MAX]);
        if let Peer { conn: Some(conn), is_up: false, .. } = self.peers[peer] {
            match self.node.handle_connected(conn, credit) {
                Ok(()) => self.peers[peer].is_up = true,
                Err(cause) => self.lose(peer, cause),
            }
        }
    }

    fn ask(&mut self, peer: usize) {
        let sender = address(host(peer), 0).ip();
        let receiver = address(2, 0).ip();
        let private_data = PrivateData {
            sender,
            receiver,
            version: PrivateData::LATEST,
            tos: 0,
            credit: self.pick(&[16, 0, 1]),
        };
        if let Ok(Some((conn, _))) = self.node.handle_request(self.now, private_data) {
            self.begin(peer, conn);
        }
    }

    /// The next fragment of a peer's, whose payload is its host's number. It may be wrong in one byte.
    fn fragment(&mut self, peer: usize) {
        let Peer { conn: Some(conn), is_up: true, sequence, sending, heard, .. } = self.peers[peer]
        else {
            return;
        };
        let (mut header, sent) = sending.unwrap_or_else(|| {
            let flags = self.pick(&[0, 2, 4, 6, CONGESTION_MAP]);
            let len = self.pick(&[1, 0, 100, FRAGMENT, 9000, LONGEST, MAX_MESSAGE]);
            let header = Header {
                sequence: self.pick(&[sequence.wrapping_add(1), sequence, 1, u64::MAX]),
                len: if flags == CONGESTION_MAP { MAP } else { len } as u32,
                source: self.pick(&[9, PING_PORT]),
                destination: self.pick(&[PORTS[0], PORTS[1], PING_PORT, 1]),
                flags,
                cookie: self.pick(&[None, Some(Cookie(7))]),
                used_key: self.pick(&[None, Some(7)]),
                ..Header::default()
            };
            (header, 0)
        });
        header.ack = self.pick(&[0, heard, heard.wrapping_sub(1), heard.wrapping_add(1), u64::MAX]);
        header.credit = self.pick(&[0, 1, 255]);
        let longest = if header.flags == CONGESTION_MAP {
            FRAGMENT
        } else {
            self.pick(&[FRAGMENT, self.node.limits.longest_fragment()])
        };
        let len = longest.min(header.len as usize - sent);
        let fill = if header.flags == CONGESTION_MAP { self.pick(&[0, 255]) } else { host(peer) };
        let mut send = [&header.emit()[..], &vec![fill; len]].concat();
        self.peers[peer].sequence = header.sequence;
        self.peers[peer].sending =
            Some((header, sent + len)).filter(|_| sent + len < header.len as usize);
        match self.byte() {
            240.. => {
                // With no checksum, so that the damage gets past it.
                send[30..32].fill(0);
                send[usize::from(self.byte()) % HEADER] = self.byte();
                send[HEADER..].fill(host(peer));
            }
            236.. => send.resize(usize::from(self.byte()) * 17, host(peer)),
            220.. => {
                let offering = Offering::Rest { address: u64::MAX, key: 7 };
                send = Header { offering, cookie: None, used_key: None, ..header }.emit().into();
                self.peers[peer].sending = None;
            }
            _ => {}
        }
        if let Err(cause) = self.node.handle_fragment(self.now, conn, &send) {
            self.lose(peer, cause);
        }
    }

    fn send(&mut self, port: PortId, peer: usize) {
        let len = self.pick(&[0, 1, FRAGMENT + 1, LONGEST]);
        let Ok(mut payload) = POOL.take(len) else { return };
        payload.set_len(len).unwrap();
        let to =
            address(if self.byte() > 240 { 2 } else { host(peer) }, self.pick(&[9, PING_PORT]));
        let transfer = || Rdma::read(Cookie(1), 0, Vec::new().into()).into_parts().0;
        let rdma = (self.byte() > 200).then(transfer);
        let mut request = QueuedMessage {
            to,
            tos: None,
            payload: Some(payload),
            is_draft: false,
            cookie: None,
            rdma,
        };
        let _ = self.node.send(port, &mut request);
    }

    fn read(&mut self, port: PortId) {
        if let Ok(Some(datagram)) = self.node.receive(port, MAX_MESSAGE) {
            let is_from = |&byte| address(byte, 0).ip() == datagram.source().ip();
            let is_map = |&byte| byte == 0 || byte == 255;
            assert!(
                datagram.iter().all(|byte| is_from(byte) || is_map(byte)),
                "another peer's bytes"
            );
        }
    }

    /// One turn of a driver whose send queues have `room`. What the node sends is always well formed.
    fn drive(&mut self, room: u8) {
        if self.node.poll_timeout().is_some_and(|time| time <= self.now) {
            self.node.handle_timeout(self.now);
        }
        let mut full = Vec::new();
        while let Some(action) = self.node.poll_action(self.now) {
            let conn = match action {
                Action::Dial(conn, private_data) => {
                    let peer = (0..PEERS)
                        .find(|&peer| address(host(peer), 0).ip() == private_data.receiver);
                    self.begin(peer.expect("it dials only its peers"), conn);
                    continue;
                }
                Action::Close(conn, _) | Action::Transmit(conn) => conn,
            };
            let Some(peer) = self.peers.iter_mut().find(|peer| peer.conn == Some(conn)) else {
                continue;
            };
            if let Action::Close(..) = action {
                peer.conn = None;
                peer.is_up = false;
                continue;
            }
            for _ in 0..room {
                let (header, payload) = match self.node.poll_frame(self.now, conn) {
                    Some(Frame::Send { header, payload, .. }) => (header, payload),
                    Some(Frame::Fetch(mut fetch)) => {
                        let byte = fetch.buffer[0];
                        fetch.buffer[fetch.filled..].fill(byte);
                        self.node.handle_fetched(self.now, conn, Ok(fetch.buffer));
                        continue;
                    }
                    _ => continue,
                };
                assert_eq!(Header::parse(&header.emit()).unwrap().0, header);
                let len = payload.map_or(0, |payload| payload.len());
                if header.sequence == 0 && len == 0 {
                    continue;
                }
                if peer.lacking == 0 {
                    assert!(
                        header.sequence > peer.heard || header.flags == CONGESTION_MAP,
                        "out of order"
                    );
                    peer.lacking = header.len as usize;
                }
                assert_eq!(len, peer.lacking.min(FRAGMENT));
                peer.lacking -= len;
                if peer.lacking == 0 {
                    peer.heard = peer.heard.max(header.sequence);
                }
            }
            full.push(conn);
        }
        for conn in full {
            self.node.handle_writable(conn);
        }
    }

    fn step(&mut self, step: u8) {
        let peer = usize::from(step >> 6);
        let side = usize::from(step >> 5 & 1);
        match (step & 31, self.ports[side]) {
            (0..2, _) => self.ask(peer),
            (2..5, _) => self.connect(peer),
            (5..14, _) => (0..self.pick(&[1, 3, 12, 40])).for_each(|_| self.fragment(peer)),
            (14..17, Some(port)) => self.send(port, peer),
            (17..19, Some(port)) => self.read(port),
            (19, Some(port)) => {
                self.node.cancel(port, (peer > 0).then(|| address(host(peer), 9)));
            }
            (20, Some(port)) if side == 1 => {
                self.node.close(self.now, port);
                self.ports[side] = None;
            }
            (20, None) => {
                self.ports[side] =
                    self.node.bind(self.now, address(2, PORTS[side])).ok().map(|it| it.id)
            }
            (21, _) => {
                let kind = self.pick(&[ErrorKind::Disconnected, ErrorKind::Unreachable]);
                self.lose(peer, Error::new(kind, "lost"));
            }
            (22..24, _) => {
                let pause = self.pick(&[1, 25, 1100, 11_000]);
                self.now += Duration::from_millis(pause);
            }
            (24, _) if step == 24 => self.node.handle_shutdown(self.now),
            _ => self.drive(1 + (step >> 5) * 3),
        }
    }

    /// The sums are true, and within their limits.
    fn audit(&self) {
        let Protocol { paths, ports, limits, .. } = &self.node;
        assert!(paths.len() <= limits.connections);
        let messages = || paths.iter().flat_map(|(_, path)| path.outbox.messages());
        assert_eq!(messages().map(|message| message.charged).sum::<usize>(), ports.unacknowledged);
        let held = messages().filter(|message| message.is_held).map(|message| message.charged);
        assert!(held.sum::<usize>() == ports.held && ports.held <= limits.unacknowledged);
        assert!(
            ports.unacknowledged <= 2 * limits.unacknowledged + cost(LONGEST) + PEERS * 8 * cost(0)
        );
        for (_, path) in paths {
            let replies = path.outbox.queue.iter().filter(|message| message.source == PING_PORT);
            assert_eq!(replies.count(), path.outbox.replies);
        }
        for (_, port) in &ports.table {
            assert_eq!(
                port.queue.iter().map(|datagram| datagram.cost()).sum::<usize>(),
                port.queued
            );
            // Each peer may be within one message when the port fills.
            assert!(port.queued <= BUFFER + ALLOWANCE + PEERS * cost(MAX_MESSAGE));
            assert!(port.congested || port.queued <= BUFFER);
        }
    }
}

/// One node, with sockets that send, read, cancel and close, among peers that send anything.
pub fn hostile_peers(script: &[u8]) {
    let Some((&settings, script)) = script.split_first() else { return };
    let limits = Limits {
        credits: (settings & 3 != 0).then_some(8),
        has_rnr_retry: settings & 3 != 3,
        transient: settings & 4 != 0,
        least_offer: None,
        takes_offers: settings & 16 == 0,
        takes_long_fragments: settings & 32 != 0,
        send_buffer: BUFFER,
        receive_buffer: BUFFER,
        unacknowledged: 2 * BUFFER,
        window: [BUFFER, 1][usize::from(settings >> 3 & 1)],
        overrun: ALLOWANCE,
        connections: PEERS - 1,
        resting_paths: PEERS,
        histories: PEERS,
        histories_per_host: PEERS,
        admission: pinwise_runtime::AdmissionConfig::new(2 * PEERS, 1),
        peer_timeout: Duration::from_secs(10),
        linger: Duration::from_secs(10),
    };
    let mut node = Protocol::new(limits, [POOL.clone(), POOL.clone()], 100, 0);
    let now = Instant::now();
    let ports = PORTS.map(|port| node.bind(now, address(2, port)).ok().map(|bound| bound.id));
    let mut world = World { script: script.iter(), node, now, ports, peers: Default::default() };
    while let Some(&step) = world.script.next() {
        world.step(step);
        world.node.poll_wakeups(&mut Vec::new());
        world.audit();
    }
    world.node.report(&mut NodeInfo::default(), |tos| tos, |_| 0);
    world.node.handle_stopped();
    drop(world);
    assert_eq!(POOL.owner().budget().ledger().total.in_use, 0, "a buffer was lost");
}
