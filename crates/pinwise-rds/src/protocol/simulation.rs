//! Two ends in virtual time, on a network that breaks connections and delays news of that.

use std::{
    collections::VecDeque,
    net::SocketAddr,
    time::{Duration, Instant},
};

use pinwise::{Device, Error, ErrorKind, Pool};
use pinwise_runtime::AdmissionConfig;

use super::{Action, Frame, PathConnection, PortId, Protocol, QueuedMessage};
use crate::{
    Counters,
    config::Limits,
    wire::{ACK_REQUIRED, Header, PrivateData, RETRANSMITTED},
};

const LIMITS: Limits = Limits {
    credits: None,
    has_rnr_retry: true,
    transient: false,
    send_buffer: 12_000,
    receive_buffer: 6000,
    unacknowledged: 11_000,
    window: 1 << 20,
    overrun: 20_000,
    connections: 8,
    resting_paths: 8,
    histories: 8,
    histories_per_host: 8,
    admission: AdmissionConfig::new(1 << 30, 1),
    peer_timeout: Duration::from_secs(10),
    linger: Duration::from_secs(10),
};
/// Messages to the first must all arrive. Those to the second may be cancelled.
const PORTS: [u16; 2] = [4000, 4001];

enum Packet {
    Request(PrivateData),
    Accepted(u32),
    Confirmed,
    Fragment(Vec<u8>),
    Closed,
}

/// One connection, with what is on its way to each end.
#[derive(Default)]
struct Wire {
    conns: [Option<PathConnection>; 2],
    coming: [VecDeque<Packet>; 2],
    is_cut: bool,
    /// The Sends that each end has been granted and has not used.
    credits: [i64; 2],
}

impl Wire {
    fn send(&mut self, to: usize, packet: Packet) {
        if !self.is_cut {
            self.coming[to].push_back(packet);
        }
    }

    /// Each end gets only some of what was on its way.
    fn cut(&mut self, random: &mut fastrand::Rng) {
        if !std::mem::replace(&mut self.is_cut, true) {
            for coming in &mut self.coming {
                coming.truncate(random.usize(..=coming.len()));
                coming.push_back(Packet::Closed);
            }
        }
    }
}

struct End {
    protocol: Protocol,
    ports: [PortId; 2],
    /// By destination port: the messages that it has sent, and the number that it expects.
    sent: [u32; 2],
    expected: [u32; 2],
}

fn address(side: usize, port: u16) -> SocketAddr {
    ([192, 0, 2, 1 + side as u8], port).into()
}

fn message(number: u32) -> Vec<u8> {
    let mut bytes = vec![number as u8; [4, 100, 4096, 4097, 9000][number as usize % 5]];
    bytes[..4].copy_from_slice(&number.to_be_bytes());
    bytes
}

impl End {
    fn new(pool: &Pool, limits: Limits, side: usize, first_sequence: u64, seed: u64) -> Self {
        let mut protocol =
            Protocol::new(limits, [pool.clone(), pool.clone()], first_sequence, seed);
        let ports =
            PORTS.map(|port| protocol.bind(Instant::now(), address(side, port)).unwrap().id);
        Self { protocol, ports, sent: [0; 2], expected: [0; 2] }
    }
}

struct World {
    now: Instant,
    pool: Pool,
    ends: [End; 2],
    wires: Vec<Wire>,
    random: fastrand::Rng,
}

impl World {
    fn new(pool: &Pool, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut limits = Limits { credits: random.bool().then(|| random.u32(4..12)), ..LIMITS };
        if random.u8(..3) == 0 {
            // Deep queues and a narrow window, so that messages are held back.
            limits.send_buffer = 40_000;
            limits.unacknowledged = 30_000;
            limits.receive_buffer = 200;
            limits.window = random.usize(1..6000);
        }
        let ends =
            [0, 1].map(|side| End::new(pool, limits, side, random.u64(1..1 << 62), random.u64(..)));
        Self { now: Instant::now(), pool: pool.clone(), ends, wires: Vec::new(), random }
    }

    fn send(&mut self, side: usize, port: usize) {
        let end = &mut self.ends[side];
        let bytes = message(end.sent[port]);
        let mut payload = self.pool.take(bytes.len()).unwrap();
        payload.copy_from(&bytes).unwrap();
        let to = address(1 - side, PORTS[port]);
        let mut request = QueuedMessage {
            to,
            tos: None,
            payload: Some(payload),
            is_draft: false,
            cookie: None,
            rdma: None,
        };
        end.sent[port] +=
            u32::from(end.protocol.send(end.ports[0], &mut request).unwrap().is_none());
    }

    fn read(&mut self, side: usize) -> bool {
        let end = &mut self.ends[side];
        let mut any = false;
        for port in 0..2 {
            while let Some(datagram) = end.protocol.receive(end.ports[port], usize::MAX).unwrap() {
                let number = u32::from_be_bytes(*datagram.first_chunk().unwrap());
                let due = end.expected[port];
                assert!(
                    number == due || port == 1 && number > due,
                    "{number} came where {due} was due"
                );
                assert!(*datagram == message(number));
                end.expected[port] = number + 1;
                any = true;
            }
        }
        any
    }

    /// One turn of a driver whose send queues have `room`.
    fn drive(&mut self, side: usize, room: usize) -> bool {
        let protocol = &mut self.ends[side].protocol;
        let mut full = Vec::new();
        let mut any = false;
        if protocol.poll_timeout().is_some_and(|time| time <= self.now) {
            protocol.handle_timeout(self.now);
        }
        while let Some(action) = protocol.poll_action(self.now) {
            let conn = match action {
                Action::Dial(conn, private_data) => {
                    let mut wire = Wire::default();
                    wire.conns[side] = Some(conn);
                    wire.credits[1 - side] = private_data.credit.into();
                    wire.send(1 - side, Packet::Request(private_data));
                    self.wires.push(wire);
                    any = true;
                    continue;
                }
                Action::Close(conn, _) | Action::Transmit(conn) => conn,
            };
            let Some(wire) = self.wires.iter_mut().find(|wire| wire.conns[side] == Some(conn))
            else {
                continue;
            };
            if let Action::Close(..) = action {
                wire.cut(&mut self.random);
                any = true;
                continue;
            }
            let mut posted = 0;
            while posted < room
                && let Some(Frame::Send { header, payload, .. }) =
                    protocol.poll_frame(self.now, conn)
            {
                wire.credits[side] -= 1;
                assert!(protocol.limits.credits.is_none() || wire.credits[side] >= 0, "overdrawn");
                let bytes = [&header.emit(), payload.as_deref().unwrap_or_default()].concat();
                wire.send(1 - side, Packet::Fragment(bytes));
                posted += 1;
                any = true;
            }
            if posted == room {
                full.push(conn);
            }
        }
        for conn in full {
            protocol.handle_writable(conn);
        }
        any
    }

    fn deliver(&mut self, index: usize, side: usize) -> bool {
        let wire = &mut self.wires[index];
        let protocol = &mut self.ends[side].protocol;
        let now = self.now;
        let Some(packet) = wire.coming[side].pop_front() else { return false };
        match (packet, wire.conns[side]) {
            (Packet::Request(private_data), _) => {
                match protocol.handle_request(now, private_data).unwrap() {
                    Some((conn, reply)) => {
                        wire.conns[side] = Some(conn);
                        wire.credits[1 - side] = reply.credit.into();
                        wire.send(1 - side, Packet::Accepted(reply.credit));
                    }
                    None => wire.cut(&mut self.random),
                }
            }
            (Packet::Accepted(credit), Some(conn)) => {
                protocol.handle_connected(conn, credit).unwrap();
                wire.send(1 - side, Packet::Confirmed);
            }
            (Packet::Confirmed, Some(conn)) => protocol.handle_connected(conn, 0).unwrap(),
            (Packet::Fragment(bytes), Some(conn)) => {
                wire.credits[side] += i64::from(bytes[25]);
                if let Err(error) = protocol.handle_fragment(now, conn, &bytes) {
                    assert_eq!(error.kind(), ErrorKind::OverBudget, "{error}");
                    protocol.handle_closed(now, conn, error);
                    wire.cut(&mut self.random);
                }
            }
            (Packet::Closed, Some(conn)) => {
                protocol.handle_closed(now, conn, Error::new(ErrorKind::Disconnected, "cut"));
            }
            (_, None) => {}
        }
        true
    }

    fn step(&mut self) {
        let side = self.random.usize(..2);
        let wire = self.random.usize(..self.wires.len().max(1));
        match self.random.u8(..32) {
            0..5 => self.send(side, 0),
            5 => self.send(side, 1),
            6..13 => {
                self.drive(side, 1 + wire * 3 % 5 + side * 4);
            }
            13..25 if !self.wires.is_empty() => {
                for _ in 0..self.random.u8(1..6) {
                    self.deliver(wire, side);
                }
            }
            25 if !self.wires.is_empty() => self.wires[wire].cut(&mut self.random),
            26 if self.random.bool() => {
                self.ends[side].protocol.reset(self.now, None);
            }
            26 => {
                let End { protocol, ports, .. } = &mut self.ends[side];
                protocol.cancel(ports[0], Some(address(1 - side, PORTS[1])));
            }
            27 => {
                self.read(side);
            }
            _ => self.now += Duration::from_millis(self.random.u64(..12)),
        }
        self.wires.retain(|wire| !wire.is_cut || wire.coming.iter().any(|it| !it.is_empty()));
    }

    /// Runs with no more faults until nothing moves.
    fn settle(&mut self) {
        for _ in 0..1000 {
            let mut moved = false;
            for side in 0..2 {
                moved |= self.drive(side, 16) | self.read(side);
                for index in 0..self.wires.len() {
                    while self.deliver(index, 1 - side) {
                        moved = true;
                    }
                }
            }
            match self.ends.iter().filter_map(|end| end.protocol.poll_timeout()).min() {
                _ if moved => {}
                Some(time) => self.now = self.now.max(time),
                None => return,
            }
        }
        panic!("the ends never came to rest");
    }

    fn assert_delivered(&mut self) {
        for side in 0..2 {
            assert_eq!(self.ends[side].expected[0], self.ends[1 - side].sent[0]);
            let End { protocol, ports, .. } = &mut self.ends[side];
            assert!(protocol.is_flushed(ports[0]).unwrap() && protocol.is_drained());
            assert_eq!(protocol.ports.held, 0);
        }
    }
}

/// Takes each step from two bytes of `schedule`, so that a fuzzer can change one and keep the rest.
#[cfg(fuzzing)]
pub(super) fn follow(pool: &Pool, schedule: &[u8]) {
    let mut seeds = schedule.as_chunks().0.iter().map(|&seed| u16::from_le_bytes(seed).into());
    let mut world = World::new(pool, seeds.next().unwrap_or(0));
    for seed in seeds {
        world.random.seed(seed);
        world.step();
    }
    world.settle();
    world.assert_delivered();
}

pub(super) fn pool() -> Pool {
    Pool::new(Device::open("soft").unwrap().domain()).unwrap()
}

/// Says which schedule it was, if one fails.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the seed was {}", self.0);
        }
    }
}

fn run_schedules(seeds: std::ops::Range<u64>) {
    let pool = pool();
    let mut seen = Vec::new();
    for seed in seeds.map(Seed) {
        let mut world = World::new(&pool, seed.0);
        for _ in 0..150 {
            world.step();
        }
        world.settle();
        world.assert_delivered();
        seen.extend(world.ends.map(|end| end.protocol.counters));
    }
    let counters: [fn(&Counters) -> u64; 8] = [
        |it| it.ib_connect_raced,
        |it| it.ib_listen_closed_stale,
        |it| it.send_retransmitted,
        |it| it.recv_drop_old_seq,
        |it| it.cong_send_blocked,
        |it| it.cong_send_held,
        |it| it.recv_refused,
        |it| it.ib_tx_throttle,
    ];
    let sums = counters.map(|counter| seen.iter().map(counter).sum::<u64>());
    println!("{sums:?}");
    assert!(sums.iter().all(|&sum| sum >= 20), "the schedules miss a case: {sums:?}");
}

#[test]
fn five_thousand_schedules_deliver_once_and_in_order() {
    run_schedules(0..5000);
}

#[test]
fn five_thousand_more_do() {
    run_schedules(5000..10_000);
}

#[test]
fn a_race_leaves_one_connection_at_the_first_attempt() {
    let mut world = World::new(&pool(), 1);
    for side in 0..2 {
        world.send(side, 0);
        world.drive(side, 16);
    }
    assert!(world.deliver(0, 1) && world.deliver(1, 0));
    world.settle();
    world.assert_delivered();
    assert_eq!((world.wires.len(), world.wires.iter().filter(|wire| !wire.is_cut).count()), (2, 1));
}

#[test]
fn a_restarted_end_is_heard_and_gets_what_was_not_acknowledged() {
    for first_sequence in [1, u64::MAX / 2] {
        let pool = pool();
        let mut world = World::new(&pool, 2);
        for side in 0..2 {
            world.send(side, 0);
        }
        world.settle();
        world.send(0, 0);
        world.drive(0, 16);
        world.wires.iter_mut().for_each(|wire| {
            wire.conns[1] = None;
            wire.is_cut = true;
        });
        world.ends[1] = End {
            sent: [1, 0],
            expected: [1, 0],
            ..End::new(&pool, world.ends[0].protocol.limits, 1, first_sequence, 0)
        };
        // The other end has not noticed, and takes the new request for a replacement.
        world.send(1, 0);
        world.settle();
        world.assert_delivered();
        assert_eq!([0, 1].map(|side| world.ends[side].expected[0]), [2, 2]);
    }
}

/// One end, with a connection to a peer that the test plays.
fn connected(limits: Limits) -> (End, PathConnection, Instant) {
    let mut end = End::new(&pool(), limits, 0, 100, 0);
    let now = Instant::now();
    let sender = address(1, 0).ip();
    let receiver = address(0, 0).ip();
    let private_data = PrivateData { sender, receiver, version: [3, 1], tos: 0, credit: 0 };
    let (conn, _) = end.protocol.handle_request(now, private_data).unwrap().unwrap();
    end.protocol.handle_connected(conn, 0).unwrap();
    (end, conn, now)
}

fn headers(end: &mut End, conn: PathConnection, now: Instant) -> Vec<Header> {
    let header =
        |frame| if let Frame::Send { header, .. } = frame { header } else { unreachable!() };
    std::iter::from_fn(|| end.protocol.poll_frame(now, conn)).map(header).collect()
}

#[test]
fn a_message_that_asks_for_no_acknowledgement_gets_one_later() {
    let (mut end, conn, now) = connected(LIMITS);
    headers(&mut end, conn, now);
    let header = Header { sequence: 7, source: 9, destination: PORTS[0], ..Header::default() };
    end.protocol.handle_fragment(now, conn, &header.emit()).unwrap();
    assert_eq!(headers(&mut end, conn, now), []);
    let later = end.protocol.poll_timeout().unwrap();
    assert_eq!(headers(&mut end, conn, later), [Header { ack: 7, ..Header::default() }]);
}

#[test]
fn pings_that_are_never_acknowledged_are_bounded_and_then_given_up() {
    let (mut end, conn, now) = connected(Limits { unacknowledged: 1 << 20, ..LIMITS });
    for sequence in 1..5000 {
        let ping = Header {
            sequence,
            source: 9,
            flags: ACK_REQUIRED | RETRANSMITTED,
            ack: u64::MAX,
            ..Header::default()
        };
        end.protocol.handle_fragment(now, conn, &ping.emit()).unwrap();
        headers(&mut end, conn, now);
    }
    assert_eq!(end.protocol.paths[0].outbox.queue.len(), 1024);
    let later = now + LIMITS.linger;
    end.protocol.handle_closed(later, conn, Error::new(ErrorKind::Disconnected, "cut"));
    assert!(end.protocol.poll_action(later + LIMITS.linger).is_none(), "it is dialled for nothing");
}

#[test]
fn only_a_path_that_is_down_and_idle_makes_way_for_another() {
    let (mut end, conn, now) = connected(Limits { connections: 1, ..LIMITS });
    let sender = address(2, 0).ip();
    let receiver = address(0, 0).ip();
    let private_data = PrivateData { sender, receiver, version: [4, 1], tos: 0, credit: 0 };
    assert_eq!(
        end.protocol.handle_request(now, private_data).unwrap_err().kind(),
        ErrorKind::SystemLimit
    );
    end.protocol.handle_closed(now, conn, Error::new(ErrorKind::Disconnected, "cut"));
    assert!(end.protocol.poll_action(now).is_none());
    assert!(end.protocol.handle_request(now, private_data).unwrap().is_some());
}

/// Connects as the peer on `side`, sends empty messages with these numbers and flags, and hangs up
/// before any acknowledgement. It returns the numbers that reached the socket.
fn visit(end: &mut End, side: usize, messages: &[(u64, u8)]) -> pinwise::Result<Vec<u64>> {
    let now = Instant::now();
    let sender = address(side, 0).ip();
    let private_data =
        PrivateData { sender, receiver: address(0, 0).ip(), version: [4, 1], tos: 0, credit: 0 };
    let (conn, _) = end.protocol.handle_request(now, private_data)?.unwrap();
    end.protocol.handle_connected(conn, 0)?;
    for &(sequence, flags) in messages {
        let header =
            Header { sequence, flags, source: 9, destination: PORTS[0], ..Header::default() };
        end.protocol.handle_fragment(now, conn, &header.emit())?;
    }
    end.protocol.handle_closed(now, conn, Error::new(ErrorKind::Disconnected, "cut"));
    assert!(end.protocol.poll_action(now).is_none());
    let read = || end.protocol.receive(end.ports[0], 0).unwrap();
    Ok(std::iter::from_fn(read).map(|datagram| datagram.sequence).collect())
}

#[test]
fn a_path_that_has_made_way_delivers_nothing_twice() {
    for limits in [Limits { connections: 1, ..LIMITS }, Limits { resting_paths: 1, ..LIMITS }] {
        let mut end = End::new(&pool(), limits, 0, 100, 0);
        for side in 1..=5 {
            assert_eq!(visit(&mut end, side, &[(1, 0), (2, 0)]).unwrap(), [1, 2]);
        }
        for side in 1..=5 {
            let again = [1, 2, 3].map(|sequence| (sequence, RETRANSMITTED));
            assert_eq!(visit(&mut end, side, &again).unwrap(), [3]);
        }
        assert_eq!(end.protocol.paths.len(), 1);
    }
}

#[test]
fn a_path_that_is_down_and_idle_for_a_minute_leaves_only_its_history() {
    let mut end = End::new(&pool(), LIMITS, 0, 100, 0);
    let start = Instant::now();
    assert_eq!(visit(&mut end, 1, &[(1, 0)]).unwrap(), [1]);
    end.protocol.handle_timeout(start + Duration::from_secs(59));
    assert_eq!(end.protocol.paths.len(), 1);
    let due = end.protocol.poll_timeout().unwrap();
    end.protocol.handle_timeout(due);
    assert_eq!((end.protocol.paths.len(), end.protocol.poll_timeout()), (0, None));
    assert_eq!(visit(&mut end, 1, &[(1, RETRANSMITTED), (2, 0)]).unwrap(), [2]);
}

#[test]
fn a_node_that_can_remember_no_more_peers_refuses_only_new_ones() {
    let mut end = End::new(&pool(), Limits { connections: 1, histories: 2, ..LIMITS }, 0, 100, 0);
    // One that sent nothing leaves no history.
    assert_eq!(visit(&mut end, 9, &[]).unwrap(), [0_u64; 0]);
    for side in 1..=3 {
        assert_eq!(visit(&mut end, side, &[(1, 0)]).unwrap(), [1]);
    }
    let refusal = visit(&mut end, 4, &[(1, 0)]).unwrap_err();
    assert!(refusal.to_string().contains("2 earlier peers"), "{refusal}");
    for side in 1..=3 {
        assert_eq!(visit(&mut end, side, &[(1, RETRANSMITTED), (2, 0)]).unwrap(), [2]);
    }
}

#[test]
fn a_peer_that_restarts_with_lower_numbers_is_not_taken_to_repeat_itself() {
    let mut end = End::new(&pool(), LIMITS, 0, 100, 0);
    assert_eq!(visit(&mut end, 1, &[(500, 0), (501, 0)]).unwrap(), [500, 501]);
    // Its first connection broke before any message came, so all are marked as sent again.
    let restarted = [(1, RETRANSMITTED), (2, RETRANSMITTED)];
    assert_eq!(visit(&mut end, 1, &restarted).unwrap(), [1, 2]);
    assert_eq!(visit(&mut end, 1, &restarted).unwrap(), [0_u64; 0]);
}

#[test]
fn the_records_of_empty_messages_stay_within_the_budget() {
    const BUDGET: usize = 256 << 10;
    let owner = pinwise::Budget::new(BUDGET).owner("node");
    let pool = Pool::new(&Device::open("soft").unwrap().domain().charged_to(&owner)).unwrap();
    let roomy = 1 << 30;
    let limits =
        Limits { send_buffer: roomy, receive_buffer: roomy, unacknowledged: roomy, ..LIMITS };
    let flood = Vec::from_iter((1..100_000).map(|sequence| (sequence, 0)));

    let heap = allocation_counter::measure(|| {
        let mut end = End::new(&pool, limits, 0, 100, 0);
        let refusal = visit(&mut end, 1, &flood).unwrap_err();
        assert!(refusal.to_string().contains("budget"), "{refusal}");
    });
    assert!(heap.bytes_max <= BUDGET as u64, "unread messages took {}", heap.bytes_max);

    // To a peer, and to a socket of the same node.
    for to in [address(1, PORTS[1]), address(0, PORTS[1])] {
        let heap = allocation_counter::measure(|| {
            let mut end = End::new(&pool, limits, 0, 100, 0);
            let mut request = QueuedMessage {
                to,
                tos: None,
                payload: None,
                is_draft: false,
                cookie: None,
                rdma: None,
            };
            let blocked =
                flood.iter().find_map(|_| end.protocol.send(end.ports[0], &mut request).unwrap());
            assert_eq!(blocked, Some(super::Blocked::Memory));
        });
        assert!(heap.bytes_max <= BUDGET as u64, "messages to {to} took {}", heap.bytes_max);
    }
}

/// Connects as the peer on `side`, and stays.
fn arrive(end: &mut End, now: Instant, side: usize, tos: u8) -> pinwise::Result<PathConnection> {
    let sender = address(side, 0).ip();
    let private_data =
        PrivateData { sender, receiver: address(0, 0).ip(), version: [4, 1], tos, credit: 0 };
    let (conn, _) = end.protocol.handle_request(now, private_data)?.unwrap();
    end.protocol.handle_connected(conn, 0)?;
    headers(end, conn, now);
    Ok(conn)
}

#[test]
fn a_newcomer_is_refused_until_the_host_with_most_idle_connections_can_give_one_up() {
    // Connections may take half of so small a budget: four.
    let limits = Limits { admission: AdmissionConfig::new(800, 100), ..LIMITS };
    let mut end = End::new(&pool(), limits, 0, 100, 0);
    let start = Instant::now();
    let modest = arrive(&mut end, start, 1, 0).unwrap();
    let greedy = [0, 1, 2].map(|tos| arrive(&mut end, start, 2, tos).unwrap());
    let refusal = arrive(&mut end, start, 3, 0).unwrap_err();
    assert_eq!((refusal.kind(), refusal.limit()), (ErrorKind::OverBudget, Some("memory")));
    // An established peer may always replace its connection.
    let replaced = arrive(&mut end, start, 2, 0).unwrap();
    assert!(!end.protocol.is_current(greedy[0]));

    let later = start + LIMITS.peer_timeout;
    end.protocol.handle_fragment(later, replaced, &Header::default().emit()).unwrap();
    arrive(&mut end, later, 3, 0).unwrap();
    let are_up = [modest, replaced, greedy[1], greedy[2]].map(|it| end.protocol.is_current(it));
    assert_eq!(are_up, [true, true, false, true]);
}

#[test]
fn one_host_cannot_fill_the_histories() {
    let limits = Limits { resting_paths: 1, histories_per_host: 3, ..LIMITS };
    let mut end = End::new(&pool(), limits, 0, 100, 0);
    let now = Instant::now();
    let mut call = |side, tos| {
        let conn = arrive(&mut end, now, side, tos)?;
        let header = Header { sequence: 1, source: 9, destination: 9, ..Header::default() };
        end.protocol.handle_fragment(now, conn, &header.emit())?;
        end.protocol.handle_closed(now, conn, Error::new(ErrorKind::Disconnected, "cut"));
        while end.protocol.poll_action(now).is_some() {}
        pinwise::Result::<()>::Ok(())
    };
    assert_eq!((0..=u8::MAX).filter(|&tos| call(1, tos).is_ok()).count(), 3);
    assert!(call(1, 3).unwrap_err().to_string().contains("the most for one host"));
    for (side, tos) in [(1, 0), (1, 2), (2, 0), (3, 7)] {
        call(side, tos).unwrap();
    }
}
